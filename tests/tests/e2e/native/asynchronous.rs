//! `xlio_socket::tokio`, on both of tokio's runtimes.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Builder;
use tokio::time::{sleep, timeout};
use xlio_socket::tokio::{TcpListener, TcpStream, UdpSocket};
use xlio_tests::{Family, Path};

use super::{Ends, PATHS, WARM_UP, blocking};
use crate::PORT;

/// Runs `test` on each path and on each kind of tokio runtime, by its number of workers.
pub fn each_setup(paths: &[Path], test: impl Fn(&Ends, usize) -> Result<()>) -> Result<()> {
    (paths.iter()).try_for_each(|&path| {
        [0, 2]
            .into_iter()
            .try_for_each(|it| test(&Ends::new(path)?, it))
    })
}

fn tokio(workers: usize) -> io::Result<tokio::runtime::Runtime> {
    match workers {
        0 => Builder::new_current_thread().enable_all().build(),
        _ => Builder::new_multi_thread()
            .worker_threads(workers)
            .enable_all()
            .build(),
    }
}

/// A lost wake-up fails the test, instead of hanging it.
pub fn block_on(workers: usize, task: impl Future<Output = Result<()>>) -> Result<()> {
    tokio(workers)?.block_on(async { timeout(Duration::from_secs(60), task).await? })
}

async fn echo(mut stream: TcpStream) -> io::Result<u64> {
    let (mut reader, mut writer) = stream.split();
    tokio::io::copy(&mut reader, &mut writer).await
}

async fn ping(stream: &mut TcpStream, round_trips: usize) -> io::Result<()> {
    for round in 0..round_trips as u64 {
        stream.write_u64(round).await?;
        assert_eq!(stream.read_u64().await?, round);
    }
    Ok(())
}

/// Runs a client against a server that echoes this many connections.
pub fn against_echo(
    ends: &Ends,
    workers: usize,
    connections: usize,
    client: impl Future<Output = Result<()>> + Send,
) -> Result<()> {
    let bind = || xlio_socket::net::TcpListener::bind_in(ends.address(), ends.server);
    let listener = ends.net.server.enter(bind)?;
    let server = async {
        let (listener, mut tasks) = (TcpListener::new(listener)?, tokio::task::JoinSet::new());
        for _ in 0..connections {
            tasks.spawn(echo(listener.accept().await?.0));
        }
        Ok(tasks
            .join_all()
            .await
            .into_iter()
            .try_for_each(|it| it.map(drop))?)
    };
    ends.run(|| block_on(workers, server), || block_on(workers, client))
}

#[test]
fn many_connections_take_each_path() -> Result<()> {
    each_setup(&PATHS, |ends, workers| {
        against_echo(ends, workers, 4, async {
            let mut tasks = tokio::task::JoinSet::new();
            for _ in 0..4 {
                let mut stream = TcpStream::connect_in(ends.address(), ends.client).await?;
                tasks.spawn(async move { ping(&mut stream, 1000).await.map(|()| stream.path()) });
            }
            for path in tasks.join_all().await {
                ends.assert_path(path?);
            }
            Ok(())
        })?;
        ends.assert_counters(4000);
        Ok(())
    })
}

/// Polls a future once, and cancels it unless it is done.
async fn once<T>(future: impl Future<Output = T>) -> Option<T> {
    let mut future = std::pin::pin!(future);
    let polled = std::future::poll_fn(|context| future.as_mut().poll(context).into()).await;
    match polled {
        std::task::Poll::Ready(result) => Some(result),
        std::task::Poll::Pending => None,
    }
}

#[test]
fn cancelled_calls_move_no_bytes() -> Result<()> {
    let sent = Vec::from_iter((0..4 << 20).map(|offset| (offset % 251) as u8));
    each_setup(&PATHS, |ends, workers| {
        against_echo(ends, workers, 1, async {
            let mut stream = TcpStream::connect_in(ends.address(), ends.client).await?;
            ping(&mut stream, WARM_UP).await?;
            ends.assert_path(stream.path());
            let (mut written, mut echoed, mut cancelled) = (0, Vec::<u8>::new(), 0);
            let mut buffer = vec![0; 30_000];
            while echoed.len() < sent.len() {
                let rest = &sent[written..];
                written += once(stream.write(&rest[..rest.len().min(50_000)]))
                    .await
                    .unwrap_or(Ok(0))?;
                match timeout(Duration::ZERO, stream.read(&mut buffer)).await {
                    Ok(len) => echoed.extend(&buffer[..len?]),
                    Err(_) => cancelled += 1,
                }
                cancelled += usize::from(once(stream.peek(&mut [0])).await.is_none());
            }
            assert!(cancelled > 0 && echoed == sent);
            Ok(())
        })
    })
}

#[test]
fn halves_in_two_tasks_go_on_when_the_connection_returns_to_the_kernel() -> Result<()> {
    each_setup(&[Path::Local, Path::Packet], |ends, workers| {
        against_echo(ends, workers, 1, async {
            let mut stream = TcpStream::connect_in(ends.address(), ends.client).await?;
            ping(&mut stream, WARM_UP).await?;
            ends.assert_path(stream.path());
            let (mut reader, mut writer) = stream.into_split();
            let reading =
                tokio::spawn(
                    async move { tokio::io::copy(&mut reader, &mut tokio::io::sink()).await },
                );
            writer.write_all(&vec![1; 2 << 20]).await?;
            sleep(Duration::from_millis(20)).await;
            ends.client.shutdown();
            writer.write_all(&vec![2; 8 << 20]).await?;
            drop(writer);
            assert_eq!(reading.await??, 10 << 20);
            Ok(())
        })
    })
}

/// How often the calling thread has slept, and its processor time.
fn usage() -> (i64, Duration) {
    // SAFETY: zeros are valid, and the structure is the call's.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage
    };
    let time =
        |it: libc::timeval| Duration::from_micros((it.tv_sec * 1_000_000 + it.tv_usec) as u64);
    (usage.ru_nvcsw, time(usage.ru_utime) + time(usage.ru_stime))
}

#[test]
fn an_idle_connection_sleeps_and_is_woken() -> Result<()> {
    for path in [Path::Local, Path::Packet] {
        let ends = Ends::new(path)?;
        against_echo(&ends, 0, 1, async {
            let mut stream = TcpStream::connect_in(ends.address(), ends.client).await?;
            ping(&mut stream, WARM_UP).await?;
            let before = usage();
            assert!(
                timeout(Duration::from_millis(500), stream.read_u8())
                    .await
                    .is_err()
            );
            let (sleeps, time) = (usage().0 - before.0, usage().1 - before.1);
            assert!(
                sleeps < 30 && time < Duration::from_millis(50),
                "{sleeps} sleeps, {time:?}"
            );
            for _ in 0..20 {
                sleep(Duration::from_millis(2)).await;
                ping(&mut stream, 1).await?;
            }
            ends.assert_path(stream.path());
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_tokio_runtime_that_is_not_running_holds_nobody_up() -> Result<()> {
    let ends = Ends::new(Path::Local)?;
    let [(first_server, first), (server, client)] = [ends.connect()?, ends.connect()?];
    let serve = || {
        blocking::echo(&first_server, WARM_UP)?;
        blocking::echo(&server, WARM_UP)?;
        // By now the client is asleep.
        std::thread::sleep(Duration::from_millis(50));
        Ok(blocking::echo(&server, 1)?)
    };
    ends.run(serve, || {
        let paused = tokio(0)?;
        let _asleep = paused.block_on(async {
            let mut stream = TcpStream::new(first)?;
            ping(&mut stream, WARM_UP).await?;
            sleep(Duration::from_millis(20)).await;
            io::Result::Ok(stream)
        })?;
        client.set_read_timeout(Some(Duration::from_secs(30)))?;
        let start = std::time::Instant::now();
        blocking::ping(&client, WARM_UP + 1)?;
        assert!(start.elapsed() < Duration::from_secs(30));
        ends.assert_path(client.path());
        Ok(())
    })
}

#[test]
fn a_task_that_blocks_its_worker_stalls_no_other_socket() -> Result<()> {
    for path in [Path::Local, Path::Packet] {
        let ends = Ends::new(path)?;
        against_echo(&ends, 4, 2, async {
            let connect = || TcpStream::connect_in(ends.address(), ends.client);
            let (mut slow, mut other) = (connect().await?, connect().await?);
            ping(&mut slow, WARM_UP).await?;
            ping(&mut other, WARM_UP).await?;
            // Tokio's own sockets, too, need some worker to be watching its epoll set.
            tokio::spawn(async {
                loop {
                    sleep(Duration::from_millis(1)).await;
                }
            });
            for _ in 0..10 {
                let (has_read, is_blocked) = std::sync::mpsc::channel();
                let (release, released) = std::sync::mpsc::channel();
                let blocker = tokio::spawn(async move {
                    ping(&mut slow, 3).await?;
                    has_read.send(())?;
                    released.recv_timeout(Duration::from_secs(20))?;
                    anyhow::Ok(slow)
                });
                is_blocked.recv()?;
                for _ in 0..3 {
                    // It wakes a worker from outside, in case the blocked one had the epoll set.
                    tokio::spawn(async {}).await?;
                    ping(&mut other, 1).await?;
                }
                release.send(())?;
                slow = blocker.await??;
            }
            ends.assert_path(other.path());
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn clones_wait_together_and_are_readable_only_with_data() -> Result<()> {
    for path in PATHS {
        let ends = Ends::new(path)?;
        let (server, client) = blocking::warm(&ends, WARM_UP)?;
        let clients = async {
            let first = TcpStream::new(client.try_clone()?)?;
            let second = TcpStream::new(client.try_clone()?)?;
            assert!(once(first.readable()).await.is_none());
            assert!(once(second.readable()).await.is_none());
            drop(first);
            ends.net.server.enter(|| (&server).write_all(b"x"))?;
            second.readable().await?;
            assert_eq!(second.peek(&mut [0; 8]).await?, 1);
            let late = TcpStream::new(client.try_clone()?)?;
            assert!(once(late.readable()).await.is_some());
            assert_eq!(late.try_read(&mut [0; 8])?, 1);
            assert_eq!(late.try_read_vectored(&mut [])?, 0);
            ends.assert_path(late.path());
            Ok(())
        };
        ends.client_host().enter(|| block_on(0, clients))?;
    }
    Ok(())
}

#[test]
fn halves_reunite_and_a_descriptor_outlives_its_socket() -> Result<()> {
    for path in PATHS {
        let ends = Ends::new(path)?;
        let (server, client) = blocking::warm(&ends, WARM_UP)?;
        let client = async {
            let (reader, writer) = TcpStream::new(client)?.into_split();
            let stream = reader.reunite(writer)?;
            stream.set_linger(Some(Duration::from_secs(3)))?;
            assert_eq!(stream.linger()?, Some(Duration::from_secs(3)));
            stream.set_linger(None)?;
            stream.set_quickack(true)?;
            assert!(stream.quickack()?);
            let (reader, writer) = stream.into_split();
            writer.writable().await?;
            assert_eq!(writer.try_write(b"ab")?, 2);
            writer.forget();
            assert_eq!(reader.as_ref().try_write(b"c")?, 1);
            ends.net.server.enter(|| {
                (&server).write_all(b"d")?;
                let mut server = std::net::TcpStream::from(OwnedFd::try_from(server)?);
                let mut received = [0; 3];
                server.read_exact(&mut received)?;
                assert_eq!(&received, b"abc");
                server.write_all(b"e")
            })?;
            let (mut reader, mut received) = (reader, String::new());
            assert!(reader.peek(&mut [0]).await? == 1);
            reader.read_to_string(&mut received).await?;
            assert_eq!(received, "de");
            Ok(())
        };
        ends.client_host().enter(|| block_on(0, client))?;
    }
    Ok(())
}

#[test]
fn tasks_share_a_udp_socket_and_hear_of_errors() -> Result<()> {
    each_setup(&[Path::Kernel, Path::Packet], |ends, workers| {
        let bind = || xlio_socket::net::UdpSocket::bind_in(ends.address(), ends.server);
        let socket = ends.net.server.enter(bind)?;
        let server = async {
            let (socket, mut tasks) = (
                Arc::new(UdpSocket::new(socket)?),
                tokio::task::JoinSet::new(),
            );
            for socket in [socket.clone(), socket] {
                tasks.spawn(async move {
                    let mut buffer = [0; 8];
                    for _ in 0..1000 {
                        let (len, peer) = socket.recv_from(&mut buffer).await?;
                        socket.send_to(&buffer[..len], peer).await?;
                    }
                    io::Result::Ok(())
                });
            }
            Ok(tasks
                .join_all()
                .await
                .into_iter()
                .collect::<io::Result<()>>()?)
        };
        let client = async {
            let socket =
                UdpSocket::bind_in(ends.net.client.address(Family::V4, PORT), ends.client).await?;
            socket.connect(ends.address()).await?;
            assert!(once(socket.readable()).await.is_none());
            socket.bind_device(None)?;
            socket.set_tos(0x20)?;
            assert_eq!(socket.tos()?, 0x20);
            let mut reply = [0; 8];
            for round in 0..2000u64 {
                socket.send(&round.to_be_bytes()).await?;
                assert_eq!(socket.peek_sender().await?, ends.address());
                assert_eq!(
                    (socket.recv(&mut reply).await?, reply),
                    (8, round.to_be_bytes())
                );
            }
            ends.assert_path(socket.path());
            socket.connect((ends.address().ip(), PORT + 1)).await?;
            socket.send(b"anyone?").await?;
            assert_eq!(
                socket.recv(&mut reply).await.unwrap_err().kind(),
                ErrorKind::ConnectionRefused
            );
            Ok(())
        };
        ends.run(|| block_on(workers, server), || block_on(workers, client))?;
        ends.assert_counters(2000);
        Ok(())
    })
}
