//! Writes that get no answer: how fast they go, and how long the last of a burst takes.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::time::{ClockId, clock_gettime};

use super::echo::percentiles;
use super::endpoint::Endpoint;

/// As iperf3's.
const READ_SIZE: usize = 128 << 10;
const MESSAGE: usize = 64;
/// After each burst. It is longer than any time for which the library holds a write.
const PAUSE: Duration = Duration::from_millis(1);
/// Time for a ring to open. Its bursts are not timed.
const WARM_UP: Duration = Duration::from_millis(200);

/// Reads one connection to its end, `size` bytes at a time, and answers with the count.
pub fn sink(size: usize, endpoint: &Endpoint) -> Result<()> {
    let mut stream = endpoint.listen()?.accept()?;
    let (mut buffer, mut bytes) = (vec![0; size], 0u64);
    while let length @ 1.. = stream.read(&mut buffer)? {
        bytes += length as u64;
    }
    Ok(stream.write_all(&bytes.to_le_bytes())?)
}

/// The time ends when the [`sink`] has read everything.
pub fn flood(size: usize, time: Duration, endpoint: &Endpoint) -> Result<()> {
    /// Writes for each reading of the clock.
    const BATCH: u64 = 64;
    let (mut stream, message) = (endpoint.connect()?, vec![1; size]);
    // Nagle's algorithm makes the kernel's TCP faster at this, as in sockperf and iperf3.
    if matches!(endpoint, Endpoint::Ip(_)) {
        stream.set_nodelay(false)?;
    }
    let (start, mut writes, mut count) = (Instant::now(), 0, [0; 8]);
    while start.elapsed() < time {
        (0..BATCH).try_for_each(|_| stream.write_all(&message))?;
        writes += BATCH;
    }
    stream.shutdown(std::net::Shutdown::Write)?;
    stream.read_exact(&mut count)?;
    let rate = writes as f64 / start.elapsed().as_secs_f64();
    let count = u64::from_le_bytes(count);
    ensure!(count == writes * size as u64, "{count} bytes arrived");
    println!("per_second={rate:.0}");
    Ok(())
}

/// The same in every process and network namespace.
fn monotonic_nanos() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// Writes bursts of 2 to `most` messages, and makes no socket call between them. The last of each
/// begins with the time at which it was written, and the others with zero.
pub fn write_bursts(most: u32, sleeps: bool, time: Duration, endpoint: &Endpoint) -> Result<()> {
    let mut stream = endpoint.listen()?.accept()?;
    let (start, mut random) = (Instant::now(), fastrand::Rng::with_seed(0));
    while start.elapsed() < WARM_UP + time {
        let mut message = [0; MESSAGE];
        (1..random.u32(2..=most)).try_for_each(|_| stream.write_all(&message))?;
        if start.elapsed() > WARM_UP {
            message[..8].copy_from_slice(&monotonic_nanos().to_le_bytes());
        }
        stream.write_all(&message)?;
        let written = Instant::now();
        if sleeps {
            std::thread::sleep(PAUSE);
        }
        while written.elapsed() < PAUSE {}
    }
    Ok(())
}

/// Times the last message of each of [`write_bursts`]'s bursts.
pub fn read_bursts(endpoint: &Endpoint) -> Result<()> {
    let mut stream = endpoint.connect()?;
    let (mut buffer, mut kept, mut delays) = (vec![0; READ_SIZE], 0, Vec::new());
    while let length @ 1.. = stream.read(&mut buffer[kept..])? {
        let (now, end) = (monotonic_nanos(), kept + length);
        let messages = buffer[..end].as_chunks::<MESSAGE>().0.iter();
        let times = messages.map(|message| u64::from_le_bytes(message.as_chunks().0[0]));
        delays.extend((times.filter(|&time| time != 0)).map(|at| Duration::from_nanos(now - at)));
        kept = end % MESSAGE;
        buffer.copy_within(end - kept..end, 0);
    }
    ensure!(!delays.is_empty(), "no burst arrived");
    println!("bursts={} {}", delays.len(), percentiles(delays));
    Ok(())
}
