//! The other end of the cable: kernel sockets that check what an echo server sends back.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use xlio_tests::Host;
use xlio_tests::probe::{digest, payload};

/// Allows for TCP's back-off over a link reset, on a loaded machine.
const LIMIT: Duration = Duration::from_secs(60);

/// The bytes in each request of [`Connection::exchange`].
pub const REQUEST: usize = 400;

pub struct Connection(pub TcpStream, u32);

impl Connection {
    pub fn new(host: &Host, address: SocketAddr) -> Result<Self> {
        let mut stream = None;
        // A link that has just come up may have no neighbour yet.
        xlio_tests::wait_until("it connects", || {
            stream = host
                .enter(|| TcpStream::connect_timeout(&address, LIMIT))
                .ok();
            Ok(stream.is_some())
        })?;
        let stream = stream.expect("it was waited for");
        stream.set_read_timeout(Some(LIMIT))?;
        stream.set_write_timeout(Some(LIMIT))?;
        stream.set_nodelay(true)?;
        Ok(Self(stream, 0))
    }

    pub fn exchange(&mut self, times: u32) -> Result<()> {
        for _ in 0..times {
            self.1 += 1;
            let (request, mut reply) = (self.1.to_be_bytes().repeat(REQUEST / 4), [0; REQUEST]);
            self.0.write_all(&request)?;
            self.0.read_exact(&mut reply)?;
            ensure!(reply == *request, "reply {} differs", self.1);
        }
        Ok(())
    }

    /// Sends random bytes, and meanwhile checks that the same come back.
    pub fn stream(&self, bytes: u64) -> Result<()> {
        std::thread::scope(|scope| {
            let sender = scope.spawn(|| payload(&self.0, bytes, 17));
            let received = digest((&self.0).take(bytes))?;
            let sent = sender
                .join()
                .map_err(|_| anyhow!("the sender panicked"))??;
            ensure!(sent == received, "sent {sent}, received {received}");
            Ok(())
        })
    }
}

pub struct Datagrams {
    pub socket: UdpSocket,
    to: SocketAddr,
    sent: u32,
}

impl Datagrams {
    /// Sends to `to` from `port`, or from any with 0.
    pub fn new(host: &Host, port: u16, to: SocketAddr) -> Result<Self> {
        let any = if to.is_ipv4() { "0.0.0.0" } else { "::" };
        let socket = host.enter(|| UdpSocket::bind((any, port)))?;
        socket.set_read_timeout(Some(Duration::from_secs(1)))?;
        Ok(Self {
            socket,
            to,
            sent: 0,
        })
    }

    /// Sends each datagram until it is answered, and says how often that took another try.
    pub fn exchange(&mut self, times: u32, len: usize) -> Result<u32> {
        let (mut reply, mut repeats) = (vec![0; len + 1], 0);
        for _ in 0..times {
            self.sent += 1;
            let request = self.sent.to_be_bytes().repeat(len / 4);
            self.socket.send_to(&request, self.to)?;
            loop {
                match self.socket.recv(&mut reply) {
                    Ok(len) if reply[..len] == request => break,
                    // The late answer to an earlier one.
                    Ok(4..) if reply[..4] < request[..4] => {}
                    Ok(_) => bail!("reply {} differs", self.sent),
                    Err(error)
                        if error.kind() == ErrorKind::WouldBlock
                            && repeats < LIMIT.as_secs() as u32 =>
                    {
                        repeats += 1;
                        self.socket.send_to(&request, self.to)?;
                    }
                    Err(error) => bail!("datagram {} got no answer: {error}", self.sent),
                }
            }
        }
        Ok(repeats)
    }
}
