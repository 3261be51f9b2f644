//! Large transfers, checked by digest.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Instant;

use anyhow::{Result, anyhow};
use xxhash_rust::xxh3::Xxh3;

const MAX_WRITE: usize = 256 << 10;

/// Writes `bytes` seeded random bytes in pieces of varied size, and returns their digest.
pub fn payload(mut sink: impl Write, bytes: u64, seed: u64) -> io::Result<String> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut pool = vec![0; 4 * MAX_WRITE];
    random.fill(&mut pool);
    let mut hash = Xxh3::new();
    let mut left = bytes as usize;
    while left > 0 {
        let largest = if random.u8(..8) == 0 { 2000 } else { MAX_WRITE };
        let piece = &pool[random.usize(..3 * MAX_WRITE)..][..random.usize(1..=largest).min(left)];
        hash.update(piece);
        sink.write_all(piece)?;
        left -= piece.len();
    }
    Ok(format!("{bytes}:{:032x}", hash.digest128()))
}

/// Reads to the end, and returns the length and a hash as `LENGTH:HASH`.
pub fn digest(mut source: impl Read) -> io::Result<String> {
    let mut buffer = vec![0; MAX_WRITE];
    let (mut hash, mut bytes) = (Xxh3::new(), 0);
    while let length @ 1.. = source.read(&mut buffer)? {
        hash.update(&buffer[..length]);
        bytes += length;
    }
    Ok(format!("{bytes}:{:032x}", hash.digest128()))
}

pub fn exchange(stream: &TcpStream, bytes: u64, seed: u64) -> Result<()> {
    let start = Instant::now();
    let (sent, received) = thread::scope(|scope| {
        let sender = scope.spawn(|| {
            let sent = payload(stream, bytes, seed)?;
            stream.shutdown(Shutdown::Write).map(|()| sent)
        });
        let received = digest(stream);
        (sender.join(), received)
    });
    let sent = sent.map_err(|_| anyhow!("the sender panicked"))??;
    println!(
        "sent={sent} received={} seconds={:.3}",
        received?,
        start.elapsed().as_secs_f64()
    );
    Ok(())
}

pub fn serve_http(bytes: u64, address: SocketAddr) -> Result<()> {
    for stream in TcpListener::bind(address)?.incoming() {
        let mut stream = &stream?;
        let mut request = BufReader::new(stream);
        let mut upload = None;
        for line in request.by_ref().lines() {
            let line = line?.to_ascii_lowercase();
            match line.split_once(':') {
                Some(("content-length", length)) => upload = Some(length.trim().parse()?),
                Some(("expect", _)) => stream.write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?,
                _ if line.is_empty() => break,
                _ => {}
            }
        }
        let head = |length| {
            format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n")
        };
        if let Some(length) = upload {
            let received = digest(request.take(length))?;
            stream.write_all((head(received.len() as u64) + &received).as_bytes())?;
        } else {
            stream.write_all(head(bytes).as_bytes())?;
            payload(stream, bytes, 0)?;
        }
    }
    Ok(())
}
