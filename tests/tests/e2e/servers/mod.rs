//! Servers that fork, daemonize, drop privileges, pass descriptors or exec, against a kernel peer.

/// Makes one test of each scenario, for those in which the back end plays no part.
macro_rules! on_packet {
    ($($scenario:ident)+) => {
        mod packet {$(
            #[test]
            fn $scenario() -> anyhow::Result<()> {
                use $crate::matrix::{Case, Preloaded};
                Case::run(super::$scenario, xlio_tests::Path::Packet, xlio_tests::Family::V4, Preloaded::Server)
            }
        )+}
    };
}

mod activation;
mod frameworks;
mod holders;
mod installed;
mod nginx;
mod postgres;
mod runtimes;
mod services;

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream, UdpSocket};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xlio_tests::{Process, wait_until};

use crate::PORT;
use crate::matrix::Case;

impl Case {
    /// Starts a preloaded server, and waits for its port.
    fn serve(&self, program: &str, arguments: &str) -> Result<Process> {
        let mut server = self
            .server(self.net.server.command(program).words(arguments))
            .spawn()?;
        server.wait_for_port(PORT)?;
        Ok(server)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        Ok(std::fs::write(self.net.server.dir().join(name), contents)?)
    }

    fn connect(&self) -> Result<TcpStream> {
        let stream = self
            .net
            .client
            .enter(|| TcpStream::connect(self.address()))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(Duration::from_secs(30)))?;
        Ok(stream)
    }

    /// Of several processes only one can have `xdp`, so the log need only show that one did.
    fn accelerated(&self, traffic: impl FnOnce() -> Result<()>) -> Result<()> {
        self.bypasses_kernel(traffic)?;
        self.server_logged_its_path()
    }

    fn bypasses_kernel(&self, traffic: impl FnOnce() -> Result<()>) -> Result<()> {
        let before = self.net.server.counters()?;
        let result = traffic();
        let sent = self.net.server.counters()? - before;
        ensure!(
            result.is_ok() && sent.bypassed(),
            "{result:?} {sent:?}\n{}",
            self.server_log()
        );
        Ok(())
    }

    fn pinger(&self) -> Result<UdpSocket> {
        let socket = self.net.client.enter(|| UdpSocket::bind("0.0.0.0:0"))?;
        socket.connect(self.address())?;
        socket.set_read_timeout(Some(Duration::from_secs(30)))?;
        Ok(socket)
    }

    /// Repeats traffic, which must never fail, until it is accelerated.
    fn becomes_accelerated(&self, mut traffic: impl FnMut() -> Result<()>) -> Result<()> {
        let moved = wait_until("it is accelerated", || {
            let before = self.net.server.counters()?;
            traffic()?;
            Ok((self.net.server.counters()? - before).bypassed())
        });
        moved.with_context(|| self.server_log())
    }

    /// Four connections at once, each of which is echoed and then closed cleanly.
    fn echoes(&self) -> Result<()> {
        in_parallel(4, |_| {
            let mut stream = self.connect()?;
            echo(&mut stream)?;
            close(stream)
        })
    }
}

fn in_parallel(threads: usize, job: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    let job = &job;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..threads)
            .map(|index| scope.spawn(move || job(index)))
            .collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap())
    })
}

/// Sends a request and requires exactly this reply.
fn ask(
    stream: &mut TcpStream,
    request: impl AsRef<[u8]>,
    expected: impl AsRef<[u8]>,
) -> Result<()> {
    stream.write_all(request.as_ref())?;
    let mut reply = vec![0; expected.as_ref().len()];
    stream.read_exact(&mut reply)?;
    ensure!(
        reply == expected.as_ref(),
        "unexpected reply {}",
        reply.escape_ascii()
    );
    Ok(())
}

const ECHOES: usize = 1000;

fn echo(stream: &mut TcpStream) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(0);
    (0..ECHOES).try_for_each(|_| {
        let mut message = vec![0; random.usize(1..1400)];
        random.fill(&mut message);
        ask(stream, &message, &message)
    })
}

fn ping(socket: &UdpSocket) -> Result<()> {
    (0..ECHOES).try_for_each(|_| {
        socket.send(b"ping")?;
        ensure!(socket.recv(&mut [0; 9])? == 4);
        Ok(())
    })
}

fn close(mut stream: TcpStream) -> Result<()> {
    stream.shutdown(Shutdown::Write)?;
    ensure!(stream.read(&mut [0])? == 0, "bytes after the last reply");
    Ok(())
}
