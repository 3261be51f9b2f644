//! The same three loads through the C library's sockets and through the Ultra API.
//!
//! `modes_bench posix|INTERFACE serve|rtt|stream|short ADDRESS:PORT SECONDS` prints `name=value` pairs.

use std::alloc::{GlobalAlloc, Layout, System};
use std::error::Error;
use std::io::{IoSlice, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use xlio_socket::ultra::{EventKind, Group, GroupOptions, SendBuf, SocketId};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const SMALL: usize = 64;
const LARGE: usize = 64 << 10;
/// A server echoes messages that start with this, and only takes in the rest.
const ECHO: u8 = 1;
const WARM_UP: Duration = Duration::from_millis(200);

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

struct Counting;

// SAFETY: it passes everything on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [api, load, address, seconds] = &arguments[..] else {
        return Err(
            "usage: modes_bench posix|INTERFACE serve|rtt|stream|short ADDRESS:PORT SECONDS".into(),
        );
    };
    let (address, time) = (address.parse()?, Duration::from_secs(seconds.parse()?));
    if api == "posix" {
        return posix(load, address, time);
    }
    ultra(
        Group::new(GroupOptions::new([api.parse()?]))?,
        load,
        address,
        time,
    )
}

/// Repeats `step` for `time`, after warming up.
fn measure(time: Duration, mut step: impl FnMut() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    while start.elapsed() < WARM_UP {
        step()?;
    }
    println!("warm");
    let mut nanos = Vec::with_capacity(time.as_micros() as usize);
    let (allocations, start) = (ALLOCATIONS.load(Relaxed), Instant::now());
    let mut last = start;
    while last - start < time && nanos.len() < nanos.capacity() {
        step()?;
        let before = std::mem::replace(&mut last, Instant::now());
        nanos.push((last - before).as_nanos() as u32);
    }
    let allocations = ALLOCATIONS.load(Relaxed) - allocations;
    nanos.sort_unstable();
    let micros = |share: f64| f64::from(nanos[(nanos.len() as f64 * share) as usize]) / 1e3;
    println!(
        "per_second={} p50_us={} p99_us={} allocations={}",
        nanos.len() as f64 / (last - start).as_secs_f64(),
        micros(0.5),
        micros(0.99),
        allocations as f64 / nanos.len() as f64,
    );
    Ok(())
}

fn posix(load: &str, address: SocketAddr, time: Duration) -> Result<()> {
    let mut buffer = vec![0; LARGE];
    let connect = || {
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true).map(|()| stream)
    };
    let exchange = |stream: &mut TcpStream| -> Result<()> {
        stream.write_all(&[ECHO; SMALL])?;
        Ok(stream.read_exact(&mut [0; SMALL])?)
    };
    match load {
        "serve" => {
            let listener = TcpListener::bind(address)?;
            println!("ready");
            loop {
                let (mut stream, _) = listener.accept()?;
                stream.set_nodelay(true)?;
                while let Ok(len @ 1..) = stream.read(&mut buffer) {
                    if buffer[0] == ECHO {
                        stream.write_all(&buffer[..len])?;
                    }
                }
            }
        }
        "short" => measure(time, || exchange(&mut connect()?)),
        "rtt" => {
            let mut stream = connect()?;
            measure(time, || exchange(&mut stream))
        }
        _ => {
            let mut stream = connect()?;
            measure(time, || Ok(stream.write_all(&buffer)?))
        }
    }
}

/// Spins until `found` gives something for an event.
fn until<T>(group: &mut Group, mut found: impl FnMut(EventKind) -> Option<T>) -> Result<T> {
    loop {
        match group.next_event().map(|event| event.kind) {
            Some(EventKind::Failed(errno)) => return Err(errno.into()),
            Some(kind) => {
                if let Some(value) = found(kind) {
                    return Ok(value);
                }
            }
            None => group.poll(),
        }
    }
}

fn ultra(mut group: Group, load: &str, address: SocketAddr, time: Duration) -> Result<()> {
    let connect = |group: &mut Group| {
        let socket = group.connect_to(address)?;
        until(group, |kind| {
            matches!(kind, EventKind::Established).then_some(socket)
        })
    };
    let exchange = |group: &mut Group, socket: SocketId| {
        group.send_inline(socket, &[IoSlice::new(&[ECHO; SMALL])])?;
        group.flush(socket);
        until(group, |kind| {
            matches!(kind, EventKind::Received(_)).then_some(())
        })
    };
    match load {
        "serve" => {
            group.listen_on(address)?;
            println!("ready");
            loop {
                group.poll();
                while let Some(event) = group.next_event() {
                    match event.kind {
                        EventKind::Received(data) if data[0] == ECHO => {
                            group.send_inline(event.socket, &[IoSlice::new(&data)])?;
                            group.flush(event.socket);
                        }
                        EventKind::Closed | EventKind::Failed(_) => group.close(event.socket)?,
                        _ => {}
                    }
                }
            }
        }
        "short" => measure(time, || {
            let socket = connect(&mut group)?;
            exchange(&mut group, socket)?;
            Ok(group.close(socket)?)
        }),
        "rtt" => {
            let socket = connect(&mut group)?;
            measure(time, || exchange(&mut group, socket))
        }
        _ => {
            let socket = connect(&mut group)?;
            let mut memory = SendBuf::from(vec![0; 16 * LARGE]);
            let mut free: Vec<_> = (0..16)
                .rev()
                .map(|part| memory.split_off(part * LARGE))
                .collect();
            measure(time, || {
                let buffer = match free.pop() {
                    Some(buffer) => buffer,
                    None => until(&mut group, |kind| match kind {
                        EventKind::Sent(buffer) => Some(buffer),
                        _ => None,
                    })?,
                };
                group
                    .send(socket, buffer, ..)
                    .map_err(|refused| refused.error)?;
                Ok(())
            })
        }
    }
}
