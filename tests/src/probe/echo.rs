//! Small exchanges: an echo server and its clients.

use std::ffi::{c_int, c_void};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::endpoint::{Endpoint, Listener};

type Message = [u8; 64];

/// Each address serves one connection at a time.
pub fn serve(endpoints: &[Endpoint]) -> Result<()> {
    let bind = |endpoint: &Endpoint| {
        io::Result::Ok(match endpoint {
            Endpoint::Ip(address) => (endpoint.listen()?, Some(UdpSocket::bind(address)?)),
            Endpoint::Unix(_) => (endpoint.listen()?, None),
        })
    };
    let sockets = endpoints.iter().map(bind).collect::<io::Result<Vec<_>>>()?;
    println!("ready");
    let fail = |error: io::Error| {
        eprintln!("echo: {error}");
        std::process::exit(1)
    };
    thread::scope(|scope| {
        for (listener, socket) in &sockets {
            if let Some(socket) = socket {
                scope.spawn(move || echo_udp(socket).unwrap_or_else(fail));
            }
            scope.spawn(move || echo_tcp(listener).unwrap_or_else(fail));
        }
    });
    Ok(())
}

fn echo_udp(socket: &UdpSocket) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let (length, peer) = socket.recv_from(&mut buffer)?;
        socket.send_to(&buffer[..length], peer)?;
    }
}

pub fn repeat(group: SocketAddrV4) -> Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, group.port()))?;
    socket.join_multicast_v4(group.ip(), &Ipv4Addr::UNSPECIFIED)?;
    socket.set_multicast_loop_v4(false)?;
    println!("ready");
    let mut buffer = vec![0; 1 << 16];
    loop {
        let length = socket.recv(&mut buffer)?;
        socket.send_to(&buffer[..length], (*group.ip(), group.port() + 1))?;
    }
}

fn echo_tcp(listener: &Listener) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let mut stream = listener.accept()?;
        while let Ok(length @ 1..) = stream.read(&mut buffer) {
            stream.write_all(&buffer[..length])?;
        }
    }
}

fn exchange(mut stream: &TcpStream, request: &Message, reply: &mut Message) -> io::Result<()> {
    stream.write_all(request)?;
    stream.read_exact(reply)
}

pub fn ping_tcp(time: Duration, endpoints: &[Endpoint]) -> Result<()> {
    let streams = endpoints
        .iter()
        .map(Endpoint::connect)
        .collect::<io::Result<Vec<_>>>()?;
    measure(time, |request, reply| {
        streams
            .iter()
            .try_for_each(|stream| exchange(stream, request, reply))
    })
}

/// Times each call of a new connection, with a pause after each exchange so that the machine is not short of cores.
pub fn longest_call(time: Duration, address: SocketAddr) -> Result<()> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_nodelay(true)?;
    let (request, mut reply): (Message, Message) = ([1; 64], [0; 64]);
    let (start, mut longest) = (Instant::now(), Duration::ZERO);
    while start.elapsed() < time {
        let began = Instant::now();
        stream.write_all(&request)?;
        let written = Instant::now();
        stream.read_exact(&mut reply)?;
        longest = longest.max(written - began).max(written.elapsed());
        thread::sleep(Duration::from_micros(200));
    }
    println!("longest_us={}", longest.as_micros());
    Ok(())
}

pub fn ping_udp(time: Duration, addresses: &[SocketAddr]) -> Result<()> {
    let connect = |address: &SocketAddr| {
        let socket = match address {
            SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)),
            SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)),
        }?;
        socket.connect(address).map(|()| socket)
    };
    let sockets = addresses
        .iter()
        .map(connect)
        .collect::<io::Result<Vec<_>>>()?;
    measure(time, |request, reply| {
        sockets.iter().try_for_each(|socket| {
            socket.send(request)?;
            match socket.recv(reply)? {
                length if length == reply.len() => Ok(()),
                _ => Err(ErrorKind::UnexpectedEof.into()),
            }
        })
    })
}

fn cycle(
    endpoint: &Endpoint,
    exchanges: u32,
    request: &Message,
    reply: &mut Message,
) -> io::Result<()> {
    let stream = endpoint.connect()?;
    // A reset leaves no TIME-WAIT, so the search for a free port is not what gets measured.
    rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
    (0..exchanges).try_for_each(|_| exchange(&stream, request, reply))
}

pub fn churn(exchanges: u32, time: Duration, endpoint: &Endpoint) -> Result<()> {
    measure(time, |request, reply| {
        cycle(endpoint, exchanges, request, reply)
    })
}

/// Connections made for `exchange` stay open.
pub fn obey(address: SocketAddr) -> Result<()> {
    let (request, mut reply) = ([1; 64], [0; 64]);
    let mut open = Vec::new();
    for order in io::stdin().lines() {
        match order?.split_once(' ') {
            Some(("cycle", count)) => (0..count.parse::<u32>()?)
                .try_for_each(|_| cycle(&Endpoint::Ip(address), 1, &request, &mut reply))?,
            Some(("exchange", count)) => {
                let stream = TcpStream::connect(address)?;
                (0..count.parse::<u32>()?)
                    .try_for_each(|_| exchange(&stream, &request, &mut reply))?;
                open.push(stream);
            }
            Some(("await", "end")) => open
                .iter()
                .for_each(|mut stream| _ = stream.read(&mut reply)),
            other => bail!("unknown order {other:?}"),
        }
        println!("done");
    }
    Ok(())
}

pub fn spawn(time: Duration, program: &str) -> Result<()> {
    let program = crate::programs::find(program).context("no such program")?;
    measure(time, |request, reply| {
        if std::process::Command::new(&program).status()?.success() {
            *reply = *request;
        }
        Ok(())
    })
}

/// What `read` costs beyond the C library's own. They alternate, since the system call's time
/// drifts by more than that.
pub fn ordinary() -> Result<()> {
    type Read = unsafe extern "C" fn(c_int, *mut c_void, usize) -> isize;
    const BATCH: u32 = 1000;
    let file = std::fs::File::open("/dev/null")?;
    let nanos = |read: Read| {
        let (start, mut byte) = (Instant::now(), 0u8);
        for _ in 0..BATCH {
            // SAFETY: the buffer has that length.
            let len = unsafe { read(file.as_raw_fd(), (&raw mut byte).cast(), 1) };
            ensure!(len == 0, "read gave {len}");
        }
        Ok(start.elapsed().as_secs_f64() * 1e9 / f64::from(BATCH))
    };
    // The library would answer `dlsym` with its own function.
    let version = if cfg!(target_arch = "x86_64") {
        c"GLIBC_2.2.5"
    } else {
        c"GLIBC_2.17"
    };
    // SAFETY: the names are C strings, and `Read` is the function's signature.
    let own = unsafe {
        let library = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY);
        ensure!(!library.is_null(), "the C library is not glibc");
        std::mem::transmute::<*mut c_void, Option<Read>>(libc::dlvsym(
            library,
            c"read".as_ptr(),
            version.as_ptr(),
        ))
    };
    let own = own.context("the C library has no read")?;
    let extra = (0..1000).map(|_| Ok(nanos(libc::read)? - nanos(own)?));
    let mut extra = extra.collect::<Result<Vec<_>>>()?;
    extra.sort_by(f64::total_cmp);
    println!("ns={:.2}", extra[extra.len() / 2]);
    Ok(())
}

/// However slow the machine, there are enough rounds for the counters to show the path.
const MIN_ROUNDS: usize = 2000;

fn measure(
    time: Duration,
    mut round: impl FnMut(&Message, &mut Message) -> io::Result<()>,
) -> Result<()> {
    let (mut request, mut reply) = ([0; 64], [0; 64]);
    let mut random = fastrand::Rng::with_seed(0);
    let mut samples = Vec::new();
    let start = Instant::now();
    while start.elapsed() < time || samples.len() < MIN_ROUNDS {
        random.fill(&mut request);
        let sent = Instant::now();
        round(&request, &mut reply).with_context(|| format!("in round {}", samples.len()))?;
        samples.push(sent.elapsed());
        ensure!(
            request == reply,
            "the reply in round {} differs from the request",
            samples.len()
        );
    }
    let rate = samples.len() as f64 / start.elapsed().as_secs_f64();
    let rounds = samples.len();
    println!(
        "rounds={rounds} per_second={rate:.0} {}",
        percentiles(samples)
    );
    Ok(())
}

/// As `name=value` words.
pub fn percentiles(mut samples: Vec<Duration>) -> String {
    samples.sort_unstable();
    let [p50, p99, p999] =
        [500, 990, 999].map(|mille| samples[samples.len() * mille / 1000].as_secs_f64() * 1e6);
    format!("p50_us={p50:.2} p99_us={p99:.2} p999_us={p999:.2}")
}
