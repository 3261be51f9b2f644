//! `xlio_socket::net`. What holds on the kernel must hold on each path.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::{Ipv4Addr, Shutdown};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Result;
use xlio_socket::net::{TcpListener, TcpStream, UdpSocket};
use xlio_tests::probe::{digest, payload};
use xlio_tests::{Family, Path};

use super::{Ends, PATHS, WARM_UP};
use crate::PORT;

pub fn echo(mut stream: &TcpStream, round_trips: usize) -> io::Result<()> {
    let mut message = [0; 8];
    (0..round_trips).try_for_each(|_| {
        stream
            .read_exact(&mut message)
            .and_then(|()| stream.write_all(&message))
    })
}

pub fn ping(mut stream: &TcpStream, round_trips: usize) -> io::Result<()> {
    for round in 0..round_trips {
        let mut reply = [0; 8];
        stream.write_all(&round.to_be_bytes())?;
        stream.read_exact(&mut reply)?;
        assert_eq!(reply, round.to_be_bytes());
    }
    Ok(())
}

pub fn warm(ends: &Ends, round_trips: usize) -> Result<(TcpStream, TcpStream)> {
    let (server, client) = ends.connect()?;
    ends.run(
        || Ok(echo(&server, round_trips)?),
        || Ok(ping(&client, round_trips)?),
    )?;
    ends.assert_path(server.path());
    ends.assert_path(client.path());
    Ok((server, client))
}

fn kind<T: std::fmt::Debug>(result: io::Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}

#[test]
fn two_runtimes_exchange_messages_and_bulk_on_each_path() -> Result<()> {
    for path in PATHS
        .into_iter()
        .chain([Path::Xdp])
        .filter(|it| it.is_testable())
    {
        let ends = Ends::new(path)?;
        let (server, client) = warm(&ends, 2000)?;
        ends.assert_counters(2000);
        let both_ways = |stream: &TcpStream| {
            let writer = stream.try_clone()?;
            let sender = std::thread::spawn(move || {
                payload(&writer, 8 << 20, 1)
                    .and_then(|sent| writer.shutdown(Shutdown::Write).map(|()| sent))
            });
            assert_eq!(digest(stream)?, sender.join().unwrap()?);
            Ok(())
        };
        ends.run(|| both_ways(&server), || both_ways(&client))?;
    }
    Ok(())
}

#[test]
fn a_stream_has_the_standard_librarys_behaviour() -> Result<()> {
    for path in PATHS {
        let ends = Ends::new(path)?;
        let (mut server, mut client) = warm(&ends, WARM_UP)?;
        let (limit, mut buffer) = (Some(Duration::from_millis(20)), [0; 4]);
        assert_eq!(
            kind(client.set_read_timeout(Some(Duration::ZERO))),
            ErrorKind::InvalidInput
        );
        client.set_read_timeout(limit)?;
        assert_eq!(client.read_timeout()?, limit);
        assert_eq!(kind(client.read(&mut buffer)), ErrorKind::WouldBlock);
        client.set_read_timeout(None)?;
        client.set_nonblocking(true)?;
        assert_eq!(kind(client.read(&mut buffer)), ErrorKind::WouldBlock);
        client.set_nonblocking(false)?;
        client.set_nodelay(true)?;
        client.set_ttl(9)?;
        assert_eq!((client.nodelay()?, client.ttl()?), (true, 9));
        assert!(client.take_error()?.is_none());

        assert_eq!(
            server.write_vectored(&[b"ab", b"cd"].map(|it| IoSlice::new(it)))?,
            4
        );
        assert_eq!((client.peek(&mut buffer)?, &buffer), (4, b"abcd"));
        let (mut head, mut tail) = ([0; 1], [0; 9]);
        let len =
            client.read_vectored(&mut [IoSliceMut::new(&mut head), IoSliceMut::new(&mut tail)])?;
        assert_eq!((len, &head, &tail[..3]), (4, b"a", &b"bcd"[..]));
        ends.assert_path(client.path());

        client.set_write_timeout(limit)?;
        let full = std::iter::repeat_with(|| client.write(&[0; 1 << 16])).find(Result::is_err);
        assert_eq!(kind(full.unwrap()), ErrorKind::WouldBlock);
        // Closing with unread data is a reset.
        ends.net.server.enter(|| drop(server));
        assert_eq!(
            kind(client.read(&mut buffer)),
            ErrorKind::ConnectionReset,
            "{path}"
        );
    }
    Ok(())
}

#[test]
fn connecting_and_binding_fail_as_in_the_standard_library() -> Result<()> {
    let ends = Ends::new(Path::Local)?;
    let (address, runtime) = (ends.address(), ends.server);
    ends.net.server.enter(|| {
        assert_eq!(
            kind(TcpStream::connect_in(address, runtime)),
            ErrorKind::ConnectionRefused
        );
        assert_eq!(
            kind(TcpStream::connect_in(&[][..], runtime)),
            ErrorKind::InvalidInput
        );
        let listener = TcpListener::bind_in(address, runtime)?;
        assert_eq!(
            kind(TcpListener::bind_in(address, runtime)),
            ErrorKind::AddrInUse
        );
        listener.set_nonblocking(true)?;
        assert_eq!(kind(listener.accept()), ErrorKind::WouldBlock);
        // A full backlog leaves a SYN unanswered.
        rustix::net::listen(&listener, 0)?;
        let _queued = TcpStream::connect_in(address, runtime)?;
        let late = TcpStream::connect_timeout(&address, Duration::from_millis(20));
        assert_eq!(kind(late), ErrorKind::TimedOut);
        Ok(())
    })
}

#[test]
fn a_used_connection_of_the_standard_library_can_be_taken_over() -> Result<()> {
    let ends = Ends::new(Path::Local)?;
    ends.net.server.enter(|| {
        let listener = std::net::TcpListener::bind(ends.address())?;
        let mut client = std::net::TcpStream::connect(ends.address())?;
        let (mut server, _) = listener.accept()?;
        client.write_all(b"hello")?;
        server.read_exact(&mut [0; 5])?;
        let server = TcpStream::from_std_in(server, ends.server);
        let client = TcpStream::from_std_in(client, ends.client);
        ends.run(|| Ok(echo(&server, 2000)?), || Ok(ping(&client, 2000)?))?;
        ends.assert_counters(2000);
        Ok(())
    })
}

#[test]
fn a_descriptor_or_a_runtime_that_is_given_up_takes_its_bytes_to_the_kernel() -> Result<()> {
    for path in [Path::Local, Path::Packet] {
        let ends = Ends::new(path)?;
        let (mut server, mut client) = warm(&ends, WARM_UP)?;
        server.write_all(b"one")?;
        client.peek(&mut [0])?;
        let mut plain = ends.client_host().enter(|| {
            client
                .as_fd()
                .try_clone_to_owned()
                .map(std::net::TcpStream::from)
        })?;
        let mut buffer = [0; 3];
        plain.read_exact(&mut buffer)?;
        assert_eq!(&buffer, b"one");
        assert_eq!(
            client.path().to_string(),
            "kernel reason=the program asked for its descriptor"
        );

        client.write_all(b"two")?;
        ends.net.server.enter(|| ends.server.shutdown());
        server.read_exact(&mut buffer)?;
        assert_eq!(&buffer, b"two");
        assert!(server.path().to_string().starts_with("kernel"));
    }
    Ok(())
}

#[test]
fn datagrams_and_groups_bypass_the_kernel() -> Result<()> {
    const GROUP: Ipv4Addr = Ipv4Addr::new(239, 1, 1, 1);
    for (path, to_group) in [
        (Path::Kernel, false),
        (Path::Packet, false),
        (Path::Packet, true),
    ] {
        let ends = Ends::new(path)?;
        let server =
            (ends.net.server).enter(|| UdpSocket::bind_in(("0.0.0.0", PORT), ends.server))?;
        let address = ends.net.client.address(Family::V4, PORT);
        let client = (ends.net.client).enter(|| UdpSocket::bind_in(address, ends.client))?;
        let interface = ends.address().ip().to_string().parse()?;
        server.join_multicast_v4(&GROUP, &interface)?;
        let to = if to_group {
            (GROUP, PORT).into()
        } else {
            ends.address()
        };
        let serve = || {
            let mut buffer = [0; 16];
            for _ in 0..2000 {
                assert_eq!(server.peek_from(&mut buffer)?, (8, address));
                let (len, peer) = server.recv_from(&mut buffer)?;
                server.send_to(&buffer[..len], peer)?;
            }
            Ok(())
        };
        ends.run(serve, || {
            for round in 0..2000u64 {
                let mut reply = [0; 8];
                client.send_to(&round.to_be_bytes(), to)?;
                assert_eq!((client.recv(&mut reply)?, reply), (8, round.to_be_bytes()));
            }
            Ok(())
        })?;
        ends.assert_path(server.path());
        ends.assert_counters(2000);
        let received = ends.net.server.counters()?.udp_in_datagrams;
        assert_eq!(received < 500, path == Path::Packet, "{received}");
        server.leave_multicast_v4(&GROUP, &interface)?;
    }
    Ok(())
}
