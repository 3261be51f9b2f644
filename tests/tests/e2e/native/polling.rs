//! The `poll_*` and `try_*` methods of `xlio_socket::tokio`, which hand-written futures and readiness loops use.

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::SocketAddr;
use std::sync::mpsc;
use std::task::{Context, Poll};

use anyhow::Result;
use tokio::io::ReadBuf;
use xlio_socket::net;
use xlio_socket::tokio::{TcpListener, TcpStream, UdpSocket};
use xlio_tests::{Family, Path};

use super::asynchronous::{against_echo, block_on, each_setup};
use super::{PATHS, WARM_UP, blocking};
use crate::PORT;

/// `None` in place of `WouldBlock`.
fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}

/// Makes `attempt` each time that `ready` allows, until it does not block.
async fn when_ready<T>(
    ready: impl Fn(&mut Context<'_>) -> Poll<io::Result<()>>,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    loop {
        poll_fn(&ready).await?;
        if let Some(result) = unless_blocked(attempt())? {
            return Ok(result);
        }
    }
}

/// Requires that `poll` is pending, and then does `cause`, which has to wake the task.
async fn woken_by<T>(
    cause: impl FnOnce() -> io::Result<()>,
    mut poll: impl FnMut(&mut Context<'_>) -> Poll<io::Result<T>>,
) -> io::Result<T> {
    let mut cause = Some(cause);
    poll_fn(|context| {
        let polled = poll(context);
        if let Some(cause) = cause.take() {
            assert!(polled.is_pending());
            cause()?;
        }
        polled
    })
    .await
}

#[test]
fn a_listener_wakes_its_poller() -> Result<()> {
    each_setup(&PATHS, |ends, workers| {
        let server = async {
            let listener = TcpListener::bind_in(ends.address(), ends.server).await?;
            let mut client = None;
            let connect = || {
                let connect = || net::TcpStream::connect_in(ends.address(), ends.client);
                client = Some(ends.client_host().enter(connect)?);
                Ok(())
            };
            let (_, peer) = woken_by(connect, |context| listener.poll_accept(context)).await?;
            assert_eq!(peer, client.expect("it has connected").local_addr()?);
            Ok(())
        };
        ends.net.server.enter(|| block_on(workers, server))
    })
}

#[test]
fn a_readiness_loop_follows_a_connection_out_of_the_kernel() -> Result<()> {
    each_setup(&PATHS, |ends, workers| {
        against_echo(ends, workers, 1, async {
            let stream = TcpStream::connect_in(ends.address(), ends.client).await?;
            for round in 0..1000u64 {
                let sent = round.to_be_bytes();
                let write =
                    || stream.try_write_vectored(&[&sent[..3], &sent[3..]].map(IoSlice::new));
                assert_eq!(
                    when_ready(|it| stream.poll_write_ready(it), write).await?,
                    8
                );
                if round % 2 == 0 {
                    let mut room = [0; 5];
                    let mut peeked = ReadBuf::new(&mut room);
                    peeked.put_slice(b"x");
                    let len = poll_fn(|it| stream.poll_peek(it, &mut peeked)).await?;
                    assert_eq!((len, &peeked.filled()[1..]), (4, &sent[..4]));
                }
                let (mut head, mut tail) = ([0; 6], [0; 6]);
                let read = || {
                    stream.try_read_vectored(&mut [&mut head[..], &mut tail].map(IoSliceMut::new))
                };
                assert_eq!(when_ready(|it| stream.poll_read_ready(it), read).await?, 8);
                assert_eq!([&head[..], &tail[..2]].concat(), sent);
            }
            ends.assert_path(stream.path());
            Ok(())
        })?;
        ends.assert_counters(1000);
        Ok(())
    })
}

#[test]
fn a_poller_is_woken_by_data_by_room_and_by_the_end() -> Result<()> {
    each_setup(&PATHS, |ends, workers| {
        let (server, client) = blocking::warm(ends, WARM_UP)?;
        let (order, orders) = mpsc::channel();
        let serve = move || {
            let mut server = server;
            orders.recv()?;
            server.write_all(b"a")?;
            orders.recv()?;
            server.write_all(b"b")?;
            let mut queued = vec![0; orders.recv()?];
            server.read_exact(&mut queued)?;
            assert!(queued.iter().all(|&byte| byte == 7));
            orders.recv()?;
            Ok(())
        };
        let client = async move {
            let (mut stream, mut room) = (TcpStream::new(client)?, [0; 8]);
            let next_step = |count| order.send(count).map_err(io::Error::other);
            woken_by(|| next_step(0), |it| stream.poll_read_ready(it)).await?;
            let len = when_ready(
                |it| stream.poll_read_ready(it),
                || stream.try_read(&mut room),
            )
            .await?;
            assert_eq!(room[..len], *b"a");

            let (reader, writer) = stream.split();
            let mut peeked = ReadBuf::new(&mut room);
            woken_by(|| next_step(0), |it| reader.poll_peek(it, &mut peeked)).await?;
            assert_eq!(peeked.filled(), b"b");
            assert_eq!((reader.try_read(&mut room)?, room[0]), (1, b'b'));
            assert_eq!(unless_blocked(reader.try_read(&mut room))?, None);
            ends.assert_path(reader.as_ref().path());

            let (block, mut queued) = (vec![7; 1 << 16], 0);
            while let Some(len) = unless_blocked(writer.try_write(&block))? {
                queued += len;
            }
            next_step(queued)?;
            poll_fn(|it| stream.poll_write_ready(it)).await?;

            // A hand-back may make it look readable before the end has come.
            assert_eq!(unless_blocked(stream.try_read(&mut room))?, None);
            next_step(0)?;
            let read = || stream.try_read(&mut room);
            assert_eq!(when_ready(|it| stream.poll_read_ready(it), read).await?, 0);
            Ok(())
        };
        ends.run(serve, || block_on(workers, client))
    })
}

/// Looks at a datagram and then takes it, with the methods whose turn it is.
async fn receive(socket: &UdpSocket, round: u64) -> io::Result<(u64, SocketAddr)> {
    let (mut peeked, mut taken) = ([0; 2], [0; 8]);
    let peer = if round.is_multiple_of(2) {
        let peer = poll_fn(|it| socket.poll_peek_sender(it)).await?;
        let (mut start, mut whole) = (ReadBuf::new(&mut peeked), ReadBuf::new(&mut taken));
        if round.is_multiple_of(4) {
            assert_eq!(
                poll_fn(|it| socket.poll_peek_from(it, &mut start)).await?,
                peer
            );
            assert_eq!(
                poll_fn(|it| socket.poll_recv_from(it, &mut whole)).await?,
                peer
            );
        } else {
            poll_fn(|it| socket.poll_peek(it, &mut start)).await?;
            poll_fn(|it| socket.poll_recv(it, &mut whole)).await?;
        }
        assert_eq!((start.filled().len(), whole.filled().len()), (2, 8));
        peer
    } else {
        let peer = when_ready(|it| socket.poll_recv_ready(it), || socket.try_peek_sender()).await?;
        if round % 4 == 1 {
            assert_eq!(socket.try_peek_from(&mut peeked)?, (2, peer));
            assert_eq!(socket.try_recv_from(&mut taken)?, (8, peer));
        } else {
            assert_eq!(socket.try_peek(&mut peeked)?, 2);
            assert_eq!(socket.try_recv(&mut taken)?, 8);
        }
        peer
    };
    assert_eq!(peeked, taken[..2]);
    assert_eq!(unless_blocked(socket.try_peek(&mut peeked))?, None);
    Ok((u64::from_le_bytes(taken), peer))
}

#[test]
fn datagrams_are_polled_peeked_and_tried() -> Result<()> {
    const ROUNDS: u64 = 1000;
    each_setup(&[Path::Kernel, Path::Packet], |ends, workers| {
        let socket =
            (ends.net.server).enter(|| net::UdpSocket::bind_in(ends.address(), ends.server))?;
        let client_address = ends.net.client.address(Family::V4, PORT);
        let server = async {
            let socket = UdpSocket::new(socket)?;
            for round in 0..ROUNDS {
                assert_eq!(receive(&socket, round).await?, (round, client_address));
                let (bytes, to) = (round.to_le_bytes(), client_address);
                let sent = match round % 2 {
                    0 => poll_fn(|it| socket.poll_send_to(it, &bytes, to)).await?,
                    _ => {
                        when_ready(
                            |it| socket.poll_send_ready(it),
                            || socket.try_send_to(&bytes, to),
                        )
                        .await?
                    }
                };
                assert_eq!(sent, 8);
            }
            ends.assert_path(socket.path());
            Ok(())
        };
        let client = async {
            let socket = UdpSocket::bind_in(client_address, ends.client).await?;
            socket.connect(ends.address()).await?;
            for round in 0..ROUNDS {
                let bytes = round.to_le_bytes();
                let sent = match round % 2 {
                    0 => poll_fn(|it| socket.poll_send(it, &bytes)).await?,
                    _ => {
                        when_ready(|it| socket.poll_send_ready(it), || socket.try_send(&bytes))
                            .await?
                    }
                };
                assert_eq!(sent, 8);
                assert_eq!(receive(&socket, round).await?, (round, ends.address()));
            }
            ends.assert_path(socket.path());
            socket.connect((ends.address().ip(), PORT + 1)).await?;
            socket.try_send(b"anyone?")?;
            let refusal = when_ready(
                |it| socket.poll_recv_ready(it),
                || socket.try_recv(&mut [0]),
            )
            .await;
            assert_eq!(refusal.unwrap_err().kind(), ErrorKind::ConnectionRefused);
            Ok(())
        };
        ends.run(|| block_on(workers, server), || block_on(workers, client))?;
        ends.assert_counters(ROUNDS as usize);
        Ok(())
    })
}
