//! Measures what open rings cost a flow that stays on the kernel, between namespaces that it makes.
//!
//! `cargo run --release -p xlio-ring --example kernel_cost`
//!
//! One thread sends and receives, so it also does all of the kernel's work.

#[path = "../tests/conformance/link.rs"]
#[expect(dead_code, reason = "the tests use more of it")]
mod link;

use std::error::Error;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};

use link::{FAR, IFINDEX, Link, NEAR, address};
use rustix::time::{ClockId, clock_gettime};
use xlio_ring::{AnyRing, Backend, Flow, Ring, RingOptions, Transport};

const ROUNDS: usize = 101;
const FRAMES: u32 = 500;
const FLOWS_PER_RING: u16 = 16;
const SMALL: usize = 64;
const LARGE: usize = 44 * 1448;

/// A link with rings on its near end, and kernel sockets that send from the far end.
struct Case {
    name: String,
    datagrams: [UdpSocket; 2],
    stream: [TcpStream; 2],
    /// Nanoseconds for a small and for a large frame, in each round.
    times: [Vec<f64>; 2],
    _rings: Vec<AnyRing>,
    _link: Link,
}

fn open_ring(backend: Backend, number: u16) -> Result<AnyRing, Box<dyn Error>> {
    let mut options = RingOptions::new(IFINDEX[0]);
    options.backend = Some(backend);
    let mut ring = AnyRing::open(&options)?;
    for port in number * FLOWS_PER_RING..(number + 1) * FLOWS_PER_RING {
        ring.steer(&Flow {
            transport: Transport::Tcp,
            local: SocketAddr::new(address(NEAR, false), 80),
            remote: Some(SocketAddr::new(address(FAR, false), 40_000 + port)),
        })?;
    }
    Ok(ring)
}

impl Case {
    fn new(backend: Backend, rings: u16) -> Result<Self, Box<dyn Error>> {
        let link = Link::new(1);
        let near = SocketAddr::new(address(NEAR, false), 7);
        let (receiver, listener) = (UdpSocket::bind(near)?, TcpListener::bind(near)?);
        let sender = link.far(|| UdpSocket::bind((address(FAR, false), 8)))?;
        sender.connect(near)?;
        let writer = link.far(|| TcpStream::connect(near))?;
        writer.set_nodelay(true)?;
        socket2::SockRef::from(&writer).set_send_buffer_size(4 * LARGE)?;
        socket2::SockRef::from(&writer).set_tcp_congestion(b"cubic")?;
        let open = (0..rings).map(|number| open_ring(backend, number));
        Ok(Self {
            name: format!("{rings} {backend}"),
            datagrams: [sender, receiver],
            stream: [writer, listener.accept()?.0],
            times: Default::default(),
            _rings: open.collect::<Result<_, _>>()?,
            _link: link,
        })
    }

    fn measure(&mut self) -> io::Result<()> {
        let mut bytes = vec![0; LARGE];
        self.times[0].push(time(|| {
            self.datagrams[0].send(&bytes[..SMALL])?;
            self.datagrams[1].recv(&mut bytes).map(drop)
        })?);
        self.times[1].push(time(|| {
            self.stream[0].write_all(&bytes)?;
            self.stream[1].read_exact(&mut bytes)
        })?);
        Ok(())
    }
}

fn time(mut frame: impl FnMut() -> io::Result<()>) -> io::Result<f64> {
    let start = cpu_nanoseconds();
    (0..FRAMES).try_for_each(|_| frame())?;
    Ok(((cpu_nanoseconds() - start) / i64::from(FRAMES)) as f64)
}

/// This thread's, so that the machine's other work does not count.
fn cpu_nanoseconds() -> i64 {
    let now = clock_gettime(ClockId::ThreadCPUTime);
    now.tv_sec * 1_000_000_000 + now.tv_nsec
}

fn main() -> Result<(), Box<dyn Error>> {
    link::become_root()?;
    let packet = [0, 1, 2, 8, 60].map(|rings| (Backend::Packet, rings));
    let cases = packet.into_iter().chain([(Backend::Xdp, 1)]);
    let cases = cases.map(|(backend, rings)| Case::new(backend, rings));
    let mut cases = cases.collect::<Result<Vec<_>, _>>()?;
    for _ in 0..ROUNDS {
        cases.iter_mut().try_for_each(Case::measure)?;
    }
    println!(
        "Nanoseconds to send and receive one frame: the median of {ROUNDS} alternating rounds"
    );
    println!("{:12}{:>12}{:>12}", "Rings", "64 B UDP", "64 kB TCP");
    for case in cases {
        let [small, large] = case.times.map(|mut times| {
            times.sort_by(f64::total_cmp);
            times[ROUNDS / 2]
        });
        println!("{:12}{small:>12}{large:>12}", case.name);
    }
    Ok(())
}
