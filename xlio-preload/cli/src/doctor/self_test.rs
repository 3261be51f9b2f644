//! `xlio doctor --self-test`: two `mlx5` rings on one adapter, and frames from one to the other.
//!
//! The frames go from the interface's Ethernet address to the same, which the adapter loops back
//! and no switch forwards. Their IP addresses are from the range for benchmarks (RFC 2544).

use std::io::{Write, stdout};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::process::ExitCode;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use xlio_ring::checksum::{self, Checksum};
use xlio_ring::{AnyRing, Backend, Flow, Offload, Ring, RingOptions, Transport, TxFrame};
use xlio_verbs::topology::Topology;
use xlio_verbs::{Device, mlx5};

use super::links;

const ADDRESSES: [Ipv4Addr; 2] = [
    Ipv4Addr::new(198, 19, 255, 1),
    Ipv4Addr::new(198, 19, 255, 2),
];
const PORT: u16 = 9;
const HEADERS: usize = 54;
const SEGMENT: usize = 1000;
const PATIENCE: Duration = Duration::from_secs(5);

pub fn run(interface: &str, release: &str) -> Result<ExitCode> {
    let link = links::all()?
        .into_iter()
        .find(|link| link.name == interface);
    let link = link.with_context(|| format!("there is no interface {interface:?}"))?;
    let topology = Topology::of(interface)?;
    ensure!(
        topology.is_mlx5(),
        "{interface} is not on an NVIDIA adapter that has an RDMA device"
    );
    let (mut out, version, machine) = (stdout(), env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
    writeln!(
        out,
        "xlio {version} on Linux {release}, {machine}\n{interface}: MTU {}, {topology:?}",
        link.mtu
    )?;

    let mut failures = 0;
    let mut report = |name: &str, result: Result<String>| {
        failures += usize::from(result.is_err());
        match result {
            Ok(details) => writeln!(out, "ok      {name}: {details}"),
            Err(error) => writeln!(out, "FAILED  {name}: {error:#}"),
        }
    };
    for port in topology
        .members
        .iter()
        .filter_map(|member| member.port.as_ref())
    {
        let describe = || {
            let device = Device::open(&port.device)?;
            Ok(format!(
                "{:?}, {:?}, {:?}",
                device.attributes(),
                device.port(port.number)?,
                mlx5::striding(&device)?
            ))
        };
        report(&port.device, describe())?;
    }
    for (variant, striding, relaxed) in [
        ("striding", true, false),
        ("plain", false, false),
        ("relaxed ordering", true, true),
    ] {
        let mut options = RingOptions::new(link.index);
        (options.backend, options.mlx5.relaxed_ordering) = (Some(Backend::Mlx5), relaxed);
        options.mlx5.striding.take_if(|_| !striding);
        let mut pair = match Pair::open(&options, link.address) {
            Ok(pair) => pair,
            Err(error) => {
                report(&format!("{variant}, opening"), Err(error))?;
                continue;
            }
        };
        for (name, check) in CHECKS {
            let result = check(&mut pair);
            let has_failed = result.is_err();
            report(&format!("{variant}, {name}"), result)?;
            // What follows would only find this one's frames.
            if has_failed {
                break;
            }
        }
    }
    writeln!(
        out,
        "{failures} failed. Please attach this report to an issue, whatever it says."
    )?;
    Ok(ExitCode::from(u8::from(failures > 0)))
}

type Check = fn(&mut Pair) -> Result<String>;

const CHECKS: [(&str, Check); 7] = [
    ("inline", |pair| pair.exchange(64, 1)),
    ("scatter-gather", |pair| pair.exchange(SEGMENT, 1)),
    ("segmentation", |pair| {
        match pair.sender.capabilities().max_tso {
            0 => Ok("the adapter has none".into()),
            most => pair.exchange(most.min(60_000) - HEADERS, 1),
        }
    }),
    ("wrap-around", |pair| pair.exchange(SEGMENT, 5000)),
    ("sleeping", Pair::sleep),
    ("timestamps", Pair::timestamps),
    ("pacing", |pair| match pair.sender.pace(1_000_000) {
        Err(error) if error.kind() == std::io::ErrorKind::Unsupported => {
            Ok("the adapter has none".into())
        }
        paced => paced
            .map_err(Into::into)
            .and_then(|()| pair.exchange(SEGMENT, 100)),
    }),
];

struct Pair {
    sender: AnyRing,
    receiver: AnyRing,
    mac: [u8; 6],
    tag: Option<u32>,
    /// Of the last frame.
    timestamp: u64,
}

impl Pair {
    fn open(options: &RingOptions, mac: [u8; 6]) -> Result<Self> {
        let (sender, mut receiver) = (AnyRing::open(options)?, AnyRing::open(options)?);
        let [remote, local] = ADDRESSES.map(|ip| SocketAddr::from((ip, PORT)));
        let flow = Flow {
            transport: Transport::Tcp,
            local,
            remote: Some(remote),
        };
        receiver.steer(&flow)?;
        Ok(Self {
            tag: receiver.flow_tag(&flow),
            sender,
            receiver,
            mac,
            timestamp: 0,
        })
    }

    fn send(&mut self, payload: &[u8]) -> Result<()> {
        let [from, to] = ADDRESSES;
        let [high, low] = ((40 + payload.len()) as u16).to_be_bytes();
        let mut ip = [
            &[0x45, 0, high, low, 0, 0, 0x40, 0, 1, 6, 0, 0][..],
            &from.octets(),
            &to.octets(),
        ]
        .concat();
        let sum = checksum::of(&ip);
        ip[10..12].copy_from_slice(&sum.to_be_bytes());
        let pseudo =
            Checksum::pseudo_header(from.into(), to.into(), 6, 20 + payload.len() as u32).fold();
        let tcp = [PORT, PORT, 0, 0, 0, 0, 0x5010, 0xffff, pseudo, 0].map(u16::to_be_bytes);
        let head = [&self.mac[..], &self.mac, &[8, 0], &ip, tcp.as_flattened()].concat();

        let (pool, mut bufs) = (self.sender.pool_mut(), Vec::new());
        for piece in payload.chunks(payload.len() / 3 + 1) {
            let mut buf = pool.alloc(piece.len()).context("out of memory")?;
            pool.append(&mut buf, piece);
            bufs.push(buf);
        }
        let spans: Vec<_> = bufs.iter().map(|buf| buf.span()).collect();
        let offload = Offload::new(Transport::Tcp, false, 34, HEADERS as u16, SEGMENT as u16);
        let sent = self
            .sender
            .transmit(&TxFrame::new(&head, &spans, Some(offload)));
        self.sender.flush();
        bufs.into_iter()
            .for_each(|buf| self.sender.pool_mut().release(buf));
        sent.map_err(|error| anyhow::anyhow!("the ring refused a frame: {error:?}"))
    }

    fn expect(&mut self, payload: &[u8]) -> Result<()> {
        let (start, mut arrived, mut batch) =
            (Instant::now(), Vec::<u8>::new(), Vec::with_capacity(64));
        while arrived.len() < payload.len() || self.sender.pool().in_use() > 0 {
            if start.elapsed() > PATIENCE {
                let failure = self.sender.failure().or(self.receiver.failure());
                let (sender, receiver, bytes) =
                    (self.sender.stats(), self.receiver.stats(), arrived.len());
                anyhow::bail!(
                    "{bytes} of {} bytes came back; sender {sender:?}, receiver {receiver:?}, failure {failure:?}",
                    payload.len()
                );
            }
            self.sender.receive(&mut batch);
            self.receiver.receive(&mut batch);
            for piece in batch.drain(..) {
                ensure!(
                    piece.checksum_ok,
                    "the adapter did not confirm the checksums that it computed"
                );
                ensure!(
                    Some(piece.flow_tag) == self.tag,
                    "the flow tag is {}, not {:?}",
                    piece.flow_tag,
                    self.tag
                );
                let frame = self.receiver.pool().bytes(piece.buf.span());
                arrived.extend(frame.get(HEADERS..).context("a frame was cut short")?);
                self.timestamp = piece.timestamp;
                self.receiver.pool_mut().release(piece.buf);
            }
            std::thread::yield_now();
        }
        ensure!(arrived == payload, "other bytes came back than were sent");
        Ok(())
    }

    fn exchange(&mut self, len: usize, times: usize) -> Result<String> {
        let start = Instant::now();
        for round in 0..times {
            let payload: Vec<_> = (round..round + len)
                .map(|index| (index % 251) as u8)
                .collect();
            self.send(&payload).and_then(|()| self.expect(&payload))?;
        }
        Ok(format!("{times} x {len} bytes in {:?}", start.elapsed()))
    }

    /// More often than an arming's sequence number has values.
    fn sleep(&mut self) -> Result<String> {
        for round in 0..6 {
            let alarm = self
                .receiver
                .arm()
                .context("an idle ring would not sleep")?;
            self.send(&[round; 64])?;
            // SAFETY: the ring owns it.
            let alarm = unsafe { BorrowedFd::borrow_raw(alarm) };
            let woken = poll(
                &mut [PollFd::new(&alarm, PollFlags::IN)],
                Some(&PATIENCE.try_into()?),
            )?;
            ensure!(woken == 1, "no interrupt in round {round}");
            self.expect(&[round; 64])?;
        }
        Ok("woken 6 times".into())
    }

    fn timestamps(&mut self) -> Result<String> {
        self.receiver.tend();
        self.exchange(64, 1)?;
        let error = SystemTime::UNIX_EPOCH
            .elapsed()?
            .abs_diff(Duration::from_nanos(self.timestamp));
        ensure!(
            error < PATIENCE,
            "a frame was stamped {error:?} away from the system's time"
        );
        Ok(format!("stamped {error:?} from when it was read"))
    }
}
