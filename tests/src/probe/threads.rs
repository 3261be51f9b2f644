//! Loads for programs with several busy threads.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::endpoint::Endpoint;

pub fn serve(address: SocketAddr) -> Result<()> {
    let listener = TcpListener::bind(address)?;
    println!("ready");
    loop {
        let (mut stream, _) = listener.accept()?;
        stream.set_nodelay(true)?;
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = stream.read(&mut buffer) {
                stream.write_all(&buffer[..length])?;
            }
            io::Result::Ok(())
        });
    }
}

/// The two calls of an exchange, for callgrind to count.
#[inline(never)]
fn counted(mut stream: &TcpStream, message: &mut [u8; 64], sends: bool) -> io::Result<()> {
    match sends {
        true => stream.write_all(message),
        false => stream.read_exact(message),
    }
}

/// Each answer is awaited outside [`counted`], which thus does the same work however threads are scheduled.
pub fn exchange(threads: usize, messages: u32, address: SocketAddr) -> Result<()> {
    let (has_begun, ended) = (AtomicBool::new(false), Barrier::new(threads + 1));
    let talk = || {
        let (mut stream, mut message) = (Endpoint::Ip(address).connect()?, [1; 64]);
        while !has_begun.load(Relaxed) {
            stream.write_all(&message)?;
            // Enough calls to count as busy, and enough sleep to give the library's thread its turns under valgrind.
            (0..16).try_for_each(|_| stream.peek(&mut message).map(drop))?;
            stream.read_exact(&mut message)?;
            thread::sleep(Duration::from_millis(5));
        }
        for _ in 0..messages {
            counted(&stream, &mut message, true)?;
            stream.peek(&mut message)?;
            counted(&stream, &mut message, false)?;
        }
        io::Result::Ok(stream)
    };
    thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                let _stream = talk().unwrap_or_else(|error| {
                    eprintln!("threads: {error}");
                    std::process::exit(1)
                });
                ended.wait();
                ended.wait();
            });
        }
        let mut lines = io::stdin().lines();
        lines.next();
        has_begun.store(true, Relaxed);
        ended.wait();
        println!("done");
        // The rings stay until the input ends, so that their counters can be read.
        lines.for_each(drop);
        ended.wait();
    });
    Ok(())
}

pub fn memcached(time: Duration, endpoint: &Endpoint) -> Result<()> {
    /// Time for the server's threads to get their rings.
    const WARM_UP: Duration = Duration::from_secs(3);
    const ANSWER: &[u8] = b"VALUE k 0 5\r\nvalue\r\nEND\r\n";
    let mut streams = (0..32)
        .map(|_| endpoint.connect())
        .collect::<io::Result<Vec<_>>>()?;
    streams[0].write_all(b"set k 0 0 5\r\nvalue\r\n")?;
    streams[0].read_exact(&mut [0; b"STORED\r\n".len()])?;
    (streams.iter_mut()).try_for_each(|stream| stream.write_all(b"get k\r\n"))?;
    let mut rate = |time| {
        let (start, mut gets, mut answer) = (Instant::now(), 0, [0; ANSWER.len()]);
        while start.elapsed() < time {
            for stream in &mut streams {
                stream.read_exact(&mut answer)?;
                ensure!(answer == ANSWER, "the answer is {answer:?}");
                stream.write_all(b"get k\r\n")?;
            }
            gets += streams.len();
        }
        Ok(gets as f64 / start.elapsed().as_secs_f64())
    };
    rate(WARM_UP)?;
    println!("per_second={:.0}", rate(time)?);
    Ok(())
}
