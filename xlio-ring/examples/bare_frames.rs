//! Measures bare rings against the kernel's TCP, between two namespaces that it makes.
//!
//! `cargo run --release -p xlio-ring --example bare_frames [kernel] [packet] [xdp]`
//!
//! Both ends spin, each on a core of its own, and copy each payload in and out as a socket would.

#[path = "../tests/conformance/link.rs"]
#[expect(dead_code, reason = "the tests use more of it")]
mod link;

use std::error::Error;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use link::{FAR, IFINDEX, Link, NEAR, address, mac};
use xlio_ring::checksum::Checksum;
use xlio_ring::{AnyRing, Backend, Flow, Offload, Ring, RingOptions, RxPiece, Transport, TxFrame};

const ROUNDS: usize = 7;
const EXCHANGES: usize = 20_000;
const SMALL: usize = 64;
const LARGE: usize = 44 * 1460;
const LARGE_FRAMES: usize = 10_000;
/// Large frames in flight. A ring has no flow control of its own.
const WINDOW: usize = 4;
const HEADERS: usize = 54;

trait End: Send {
    fn send(&mut self, payload: &[u8]);
    /// Reads what has arrived, without waiting.
    fn poll(&mut self, to: &mut [u8]) -> usize;

    fn receive(&mut self, to: &mut [u8]) {
        let (mut done, mut polls, mut since) = (0, 0u32, None);
        while done < to.len() {
            done += self.poll(&mut to[done..]);
            polls += 1;
            if polls % 4096 == 0 {
                let waited = since.get_or_insert_with(Instant::now).elapsed();
                assert!(waited < Duration::from_secs(5), "a frame was lost");
            }
        }
    }
}

impl End for TcpStream {
    fn send(&mut self, mut payload: &[u8]) {
        while !payload.is_empty() {
            payload = &payload[unless_blocked(self.write(payload))..];
        }
    }

    fn poll(&mut self, to: &mut [u8]) -> usize {
        unless_blocked(self.read(to))
    }
}

fn unless_blocked(result: io::Result<usize>) -> usize {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
        result => result.expect("the connection failed"),
    }
}

struct Bare {
    ring: AnyRing,
    batch: Vec<RxPiece>,
    /// Headers for a small and for a large payload.
    heads: [Vec<u8>; 2],
}

impl Bare {
    fn open(backend: Backend, ifindex: u32, host: u8, peer: u8) -> Result<Self, Box<dyn Error>> {
        let mut options = RingOptions::new(ifindex);
        options.backend = Some(backend);
        let mut ring = AnyRing::open(&options)?;
        let [local, remote] = [host, peer].map(|host| SocketAddr::new(address(host, false), 7));
        ring.steer(&Flow {
            transport: Transport::Tcp,
            local,
            remote: Some(remote),
        })?;
        let heads = [SMALL, LARGE].map(|len| {
            let mut frame = Vec::new();
            etherparse::PacketBuilder::ethernet2(mac(host), mac(peer))
                .ipv4([198, 18, 0, host], [198, 18, 0, peer], 64)
                .tcp(7, 7, 0, 0)
                // A kernel that gets a copy does not answer a reset.
                .rst()
                .write(&mut frame, &vec![0; len])
                .expect("the payload fits");
            frame.truncate(HEADERS);
            let sum = Checksum::pseudo_header(local.ip(), remote.ip(), 6, 20 + len as u32);
            frame[50..52].copy_from_slice(&sum.fold().to_be_bytes());
            frame
        });
        let batch = Vec::with_capacity(ring.capabilities().max_rx_pieces);
        Ok(Self { ring, batch, heads })
    }
}

impl End for Bare {
    fn send(&mut self, payload: &[u8]) {
        let pool = self.ring.pool_mut();
        let mut buf = pool.alloc(payload.len()).expect("the pool has room");
        pool.append(&mut buf, payload);
        let spans = [buf.span()];
        let frame = TxFrame::new(
            &self.heads[usize::from(payload.len() == LARGE)],
            &spans,
            Some(Offload::new(
                Transport::Tcp,
                false,
                34,
                HEADERS as u16,
                1460,
            )),
        );
        self.ring.transmit(&frame).expect("the ring has room");
        self.ring.flush();
        self.ring.pool_mut().release(buf);
    }

    fn poll(&mut self, to: &mut [u8]) -> usize {
        self.ring.receive(&mut self.batch);
        let (mut done, mut skip) = (0, HEADERS);
        for piece in self.batch.drain(..) {
            let bytes = &self.ring.pool().bytes(piece.buf.span())[skip..];
            to[done..][..bytes.len()].copy_from_slice(bytes);
            done += bytes.len();
            skip = if piece.more { 0 } else { HEADERS };
            self.ring.pool_mut().release(piece.buf);
        }
        done
    }
}

type Pair = [Box<dyn End>; 2];

fn connect(link: &Link, path: &str) -> Result<Pair, Box<dyn Error>> {
    let backend = match path {
        "packet" => Backend::Packet,
        "xdp" => Backend::Xdp,
        "kernel" => {
            let listener = link.far(|| TcpListener::bind((address(FAR, false), 0)))?;
            let ends = [
                TcpStream::connect(listener.local_addr()?)?,
                listener.accept()?.0,
            ];
            for end in &ends {
                end.set_nodelay(true)?;
                end.set_nonblocking(true)?;
                socket2::SockRef::from(end).set_tcp_congestion(b"cubic")?;
            }
            return Ok(ends.map(|end| Box::new(end) as _));
        }
        _ => return Err("not one of kernel, packet and xdp".into()),
    };
    let far = link.far(|| Bare::open(backend, IFINDEX[1], FAR, NEAR))?;
    Ok([
        Box::new(Bare::open(backend, IFINDEX[0], NEAR, FAR)?),
        Box::new(far),
    ])
}

/// Pins this thread to the `nth` core that it may use.
fn pin(nth: usize) {
    // SAFETY: the sets are plain bits, of the size that is passed.
    unsafe {
        let [mut allowed, mut one]: [libc::cpu_set_t; 2] = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&allowed), &mut allowed);
        let mut cores =
            (0..libc::CPU_SETSIZE as usize).filter(|&core| libc::CPU_ISSET(core, &allowed));
        libc::CPU_SET(cores.nth(nth).expect("two cores"), &mut one);
        libc::sched_setaffinity(0, size_of_val(&one), &one);
    }
}

fn sorted(mut values: Vec<f64>) -> Vec<f64> {
    values.sort_by(f64::total_cmp);
    values
}

/// The median and 99th percentile of the round trip in µs, and the rate in Gb/s.
fn measure([mut near, mut far]: Pair, window: usize) -> [f64; 3] {
    let received = AtomicUsize::new(0);
    thread::scope(|scope| {
        let server = scope.spawn(|| {
            pin(1);
            let mut bytes = vec![0; LARGE];
            for _ in 0..EXCHANGES {
                far.receive(&mut bytes[..SMALL]);
                far.send(&bytes[..SMALL]);
            }
            for count in 1..=LARGE_FRAMES {
                far.receive(&mut bytes);
                received.store(count, Relaxed);
            }
        });
        let client = scope.spawn(|| {
            pin(0);
            let server = server;
            let mut bytes = vec![1; LARGE];
            let exchange = |_| {
                let start = Instant::now();
                near.send(&bytes[..SMALL]);
                near.receive(&mut bytes[..SMALL]);
                start.elapsed().as_secs_f64() * 1e6
            };
            let times = sorted((0..EXCHANGES).map(exchange).collect());
            let start = Instant::now();
            for count in 0..LARGE_FRAMES {
                while count - received.load(Relaxed) >= window && !server.is_finished() {}
                near.send(&bytes);
            }
            server.join().expect("the far end failed");
            let rate = (8 * LARGE * LARGE_FRAMES) as f64 / start.elapsed().as_secs_f64() / 1e9;
            [times[EXCHANGES / 2], times[EXCHANGES * 99 / 100], rate]
        });
        client.join().expect("the near end failed")
    })
}

fn main() -> Result<(), Box<dyn Error>> {
    link::become_root()?;
    let link = Link::new(1);
    let mut paths: Vec<_> = std::env::args()
        .skip(1)
        .map(|path| (path, Vec::new()))
        .collect();
    if paths.is_empty() {
        paths.extend(["kernel", "packet", "xdp"].map(|path| (path.into(), Vec::new())));
    }
    for _ in 0..ROUNDS {
        paths.retain_mut(|(path, rounds)| {
            let window = if path == "kernel" { usize::MAX } else { WINDOW };
            connect(&link, path)
                .map(|pair| rounds.push(measure(pair, window)))
                .inspect_err(|error| println!("{path}: skipped: {error}"))
                .is_ok()
        });
    }
    println!("Median (least-most) of {ROUNDS} alternating rounds");
    println!(
        "{:8}{:>24}{:>24}{:>24}",
        "", "64 B round trip, µs", "its p99, µs", "64 kB frames, Gb/s"
    );
    for (path, rounds) in paths {
        let [a, b, c] = [0, 1, 2].map(|column| {
            let values = sorted(rounds.iter().map(|round| round[column]).collect());
            format!(
                "{:.2} ({:.2}-{:.2})",
                values[ROUNDS / 2],
                values[0],
                values[ROUNDS - 1]
            )
        });
        println!("{path:8}{a:>24}{b:>24}{c:>24}");
    }
    Ok(())
}
