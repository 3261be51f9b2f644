//! One run: two hosts, a few connections between them, and the clock.

use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;
use xlio_netstack::*;
use xlio_ring::Ring;
use xlio_ring::memory::{MemoryOptions, MemoryRing};

use crate::link::Link;
use crate::program::{Program, stream};

pub type Host = NetStack<MemoryRing>;

/// What the runs must have exercised between them.
pub const TALLIED: [&str; 10] = [
    "migrations",
    "errors",
    "timeouts",
    "recoveries",
    "loss probes",
    "undone reductions",
    "bad checksums",
    "full rings",
    "drops for memory",
    "coalesced frames",
];
const LISTENER: u64 = u64::MAX;
const SECOND: u64 = 1_000_000_000;

struct Side {
    stack: Host,
    path: Path,
    /// Towards the other side.
    link: Link,
    programs: Vec<Program>,
    listener: Option<ListenerId>,
    /// Connections between two stacks, and when they arrive.
    moving: Vec<(u64, usize, TcpSnapshot)>,
    /// The largest frame that the stack may send.
    max_frame: usize,
}

pub struct World {
    rng: Rng,
    now: u64,
    sides: [Side; 2],
    /// The chance of a migration at each step.
    restlessness: f64,
    migrations: u64,
    sabotaged: bool,
    verbose: bool,
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn options(rng: &mut Rng) -> TcpOptions {
    let mut options = TcpOptions::default();
    (options.nodelay, options.ecn) = (rng.bool(), rng.bool());
    (options.cork, options.quickack, options.zero_copy) =
        (rng.u8(..10) == 0, rng.u8(..10) == 0, rng.u8(..6) == 0);
    options.congestion = pick(
        rng,
        &[
            Congestion::Cubic,
            Congestion::Cubic,
            Congestion::NewReno,
            Congestion::None,
        ],
    );
    options.send_buffer = pick(rng, &[300, 5000, 100_000, 1 << 20, 1 << 20]);
    options.recv_buffer = pick(rng, &[7, 1000, 20_000, 200_000, 4 << 20, 4 << 20]);
    options.recv_lowat = pick(rng, &[1, 1, 1, 500, 300_000]);
    options.notsent_lowat = pick(rng, &[u32::MAX, u32::MAX, 1, 4000]);
    options.max_pacing_rate = pick(rng, &[None, None, None, Some(50_000), Some(100_000_000)]);
    // Without it, an end that only reads would never learn that the link is gone.
    options.keepalive = Some(Keepalive {
        idle: Duration::from_secs(300),
        interval: Duration::from_secs(75),
        probes: 20,
    });
    options
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let now = pick(&mut rng, &[0, 1 << 40, (1_000_000 << 32) - SECOND]);
        let (mtu, vlan) = (
            pick(&mut rng, &[1280, 1500, 1500, 9000]),
            pick(&mut rng, &[None, None, Some(7)]),
        );
        let scarce = rng.u8(..8) == 0;
        let sides = [1, 2].map(|host| {
            let mut ring = MemoryOptions::default();
            (ring.max_tso, ring.coalesce) = (pick(&mut rng, &[0, 10_000, 65_535]), rng.bool());
            ring.piece_size = pick(&mut rng, &[256, 4096, 1 << 20, 1 << 20]);
            ring.queue_depth = pick(&mut rng, &[1, 8, 1024, 1024]);
            ring.max_tx_spans = pick(&mut rng, &[1, 2, 8, 64]);
            ring.pool_limit = if scarce { 400_000 } else { 64 << 20 };
            let mut path = Path::new([2, 0, 0, 0, 0, host], [2, 0, 0, 0, 0, 3 - host], mtu);
            path.vlan = vlan;
            let secret = StackOptions::new(rng.u128(..).to_le_bytes());
            Side {
                stack: NetStack::new(MemoryRing::new(&ring), secret, Instant::from_nanos(now)),
                path,
                link: Link::new(&mut rng),
                programs: Vec::new(),
                listener: None,
                moving: Vec::new(),
                max_frame: 18 + (mtu as usize).max(if ring.coalesce { ring.max_tso } else { 0 }),
            }
        });
        let restlessness = if scarce {
            0.0
        } else {
            pick(&mut rng, &[0.0, 0.0, 0.005, 0.1])
        };
        let verbose = std::env::var("SEEDS").is_ok_and(|seeds| !seeds.contains(".."));
        let mut world = Self {
            rng,
            now,
            sides,
            restlessness,
            migrations: 0,
            sabotaged: false,
            verbose,
        };
        for index in 0..if scarce {
            4
        } else {
            pick(&mut world.rng, &[1, 1, 3])
        } {
            world.open(index, scarce);
        }
        world.sabotage();
        world
    }

    fn open(&mut self, index: usize, scarce: bool) {
        let (rng, now) = (&mut self.rng, Instant::from_nanos(self.now));
        let hosts = pick(
            rng,
            &[["198.18.0.1", "198.18.0.2"], ["[fd00::1]", "[fd00::2]"]],
        );
        let addresses: [SocketAddr; 2] =
            hosts.map(|host| format!("{host}:{}", 1000 + index).parse().unwrap());
        let settings = [options(rng), options(rng)];
        let streams = [0, 1].map(|from| {
            let narrowest = settings[from]
                .send_buffer
                .min(settings[1 - from].recv_buffer) as usize;
            let most = if scarce {
                500_000
            } else {
                pick(rng, &[100, 20_000, 100_000, 400_000])
            };
            stream(rng, most.min(60 * narrowest))
        });
        // Near the top, so that most streams wrap.
        let seqs = streams.map(|stream| u32::MAX - rng.u32(..=stream.len() as u32));
        let (scales, sack, ecn, timestamps) = (
            rng.bool().then(|| [rng.u8(..8), rng.u8(..8)]),
            rng.bool(),
            rng.bool(),
            rng.bool(),
        );
        let mss = pick(rng, &[200, 1460, 1460, 65_000]);
        let way = rng.u8(..if index == 0 { 5 } else { 3 });
        for (at, side) in self.sides.iter_mut().enumerate() {
            let mut program = Program::new(rng, settings[at], streams[at], streams[1 - at]);
            let (local, remote, token) = (addresses[at], addresses[1 - at], index as u64);
            match (way, at) {
                (0 | 1, _) => {
                    let mut snapshot = TcpSnapshot::new(local, remote, seqs[at], seqs[1 - at]);
                    (snapshot.sack, snapshot.ecn, snapshot.mss) = (sack, ecn, mss);
                    snapshot.window_scale = scales.map(|scales| (scales[1 - at], scales[at]));
                    snapshot.timestamp = timestamps.then(|| u32::MAX - rng.u32(..5000));
                    snapshot.rcv_wnd = settings[at].recv_buffer.min(65_535);
                    snapshot.snd_wnd = settings[1 - at].recv_buffer.min(65_535);
                    side.moving.push((self.now, index, snapshot));
                }
                (2, _) | (_, 0) => {
                    program.id = Some(
                        side.stack
                            .tcp_connect(now, local, remote, side.path, &settings[at], token)
                            .unwrap(),
                    );
                }
                _ => {
                    side.listener = Some(
                        side.stack
                            .tcp_listen(local, 4, side.path, &settings[at], LISTENER)
                            .unwrap(),
                    )
                }
            }
            side.programs.push(program);
        }
    }

    fn sabotage(&mut self) {
        let at = self.now + self.rng.u64(..20 * self.sides[0].link.delay);
        match self.rng.u8(..20) {
            0 => self.sides.iter_mut().for_each(|side| side.link.cut_at = at),
            1 => self.sides[self.rng.usize(..2)].programs[0].abort_at = at,
            _ => return,
        }
        self.sabotaged = true;
    }

    pub fn run(mut self) -> [u64; 10] {
        let mut steps = 0;
        loop {
            self.step(0);
            self.step(1);
            let Some(next) = self.sides.iter().filter_map(Side::next_step).min() else {
                break;
            };
            self.now = self.now.max(next);
            steps += 1;
            assert!(steps < 3_000_000, "no end: {}", self.describe());
        }
        let mut errors = 0;
        for side in &self.sides {
            for program in &side.programs {
                let progress = program.progress();
                let never_accepted =
                    self.sabotaged && side.listener.is_some() && program.id.is_none();
                assert!(program.done || never_accepted, "stuck: {}", self.describe());
                // The last ACK may be lost until its sender has left TIME-WAIT.
                let complete = progress.unsent + progress.unread == 0 && progress.ended;
                let excused = self.sabotaged && (progress.error.is_some() || never_accepted);
                assert!(complete || excused, "incomplete: {}", self.describe());
                errors += u64::from(progress.error.is_some());
            }
            assert_eq!(
                (side.stack.connections(), side.stack.ring().pool().in_use()),
                (0, 0),
                "leaked"
            );
        }
        let sum = |field: fn(Counters) -> u64| {
            self.sides
                .iter()
                .map(|side| field(side.stack.counters()))
                .sum()
        };
        assert_eq!(sum(|counters| counters.tx_dropped), 0);
        [
            self.migrations,
            errors,
            sum(|counters| counters.tcp_timeouts),
            sum(|counters| counters.tcp_recoveries),
            sum(|counters| counters.tcp_loss_probes),
            sum(|counters| counters.tcp_undone),
            sum(|counters| counters.bad_checksum),
            sum(|counters| counters.ring_full),
            sum(|counters| counters.no_memory),
            sum(|counters| counters.coalesced),
        ]
    }

    fn step(&mut self, at: usize) {
        let now = Instant::from_nanos(self.now);
        let [side, other] = self.sides.get_disjoint_mut([at, 1 - at]).unwrap();
        side.import_due(now);
        while let Some(frame) = other.link.receive(self.now) {
            if self.verbose {
                println!("{:>16} {at} gets  {}", self.now, summary(&frame));
            }
            side.stack.ring_mut().inject(&frame);
        }
        if side.stack.ring().pending() > 0
            || side
                .stack
                .next_deadline()
                .is_some_and(|deadline| deadline <= now)
        {
            side.stack.poll(now);
        }
        side.take_events();
        for program in &mut side.programs {
            if program.next_step().is_some_and(|at| at <= self.now) {
                program.step(&mut side.stack, now);
            }
        }
        if self.rng.f64() < self.restlessness && self.migrations < 200 {
            let away = pick(&mut self.rng, &[0, 0, side.link.delay]);
            self.migrations += u64::from(
                side.export(self.rng.usize(..side.programs.len()), now, away)
                    .is_some(),
            );
        }
        side.stack.flush(now);
        side.take_events();
        while let Some(frame) = side.stack.ring_mut().take_sent() {
            if self.verbose {
                println!("{:>16} {at} sends {}", self.now, summary(&frame));
            }
            assert!(frame.len() <= side.max_frame);
            side.link.send(self.now, frame);
        }
    }

    fn describe(&self) -> String {
        let each = self.sides.iter().flat_map(|side| {
            side.programs.iter().map(|program| {
                let info = program
                    .id
                    .and_then(|id| side.stack.tcp_info(Instant::from_nanos(self.now), id));
                format!(
                    "\n{:?}\n  {info:?}\n  {:?}",
                    program.progress(),
                    program.options
                )
            })
        });
        let pools = self.sides.iter().map(|side| {
            format!(
                "\n{} in use, {:?}",
                side.stack.ring().pool().in_use(),
                side.stack.counters()
            )
        });
        each.chain(pools).collect()
    }
}

impl Side {
    fn next_step(&self) -> Option<u64> {
        let programs = self.programs.iter().filter_map(Program::next_step);
        programs
            .chain(self.moving.iter().map(|moving| moving.0))
            .chain(self.link.next_arrival())
            .chain(self.stack.next_deadline().map(Instant::as_nanos))
            .chain((self.stack.ring().pending() > 0).then_some(0))
            .min()
    }

    fn take_events(&mut self) {
        while let Some(event) = self.stack.next_event() {
            if event.token != LISTENER {
                self.programs[event.token as usize].ready |= event.what;
            } else if let Some((id, _)) = self.stack.tcp_accept(self.listener.unwrap(), 0) {
                (self.programs[0].id, self.programs[0].ready) =
                    (Some(id), self.stack.tcp_readiness(id));
                // A stray copy of the SYN must not open a second connection.
                self.stack
                    .tcp_unlisten(Instant::default(), self.listener.unwrap());
            }
        }
    }

    fn export(&mut self, index: usize, now: Instant, away: u64) -> Option<()> {
        let id = self.programs[index].id?;
        let snapshot = self.stack.tcp_export(now, id)?;
        self.stack.tcp(id).remove();
        self.programs[index].id = None;
        self.moving.push((now.as_nanos() + away, index, snapshot));
        Some(())
    }

    fn import_due(&mut self, now: Instant) {
        for (_, index, snapshot) in self
            .moving
            .extract_if(.., |moving| moving.0 <= now.as_nanos())
        {
            let program = &mut self.programs[index];
            let id = self
                .stack
                .tcp_import(now, &snapshot, self.path, &program.options, index as u64)
                .unwrap();
            let mut again = self.stack.tcp_export(now, id).unwrap();
            if snapshot.cwnd == 0 {
                again.cwnd = 0;
            }
            assert!(again == snapshot, "{again:?}\nis not\n{snapshot:?}");
            (program.id, program.ready) = (Some(id), self.stack.tcp_readiness(id));
        }
    }
}

fn summary(frame: &[u8]) -> String {
    match etherparse::SlicedPacket::from_ethernet(frame).map(|packet| packet.transport) {
        Ok(Some(etherparse::TransportSlice::Tcp(tcp))) => format!(
            "port {} flags {:02x} seq {} len {} ack {} win {} {:?}",
            tcp.source_port(),
            tcp.slice()[13],
            tcp.sequence_number(),
            tcp.payload().len(),
            tcp.acknowledgment_number(),
            tcp.window_size(),
            tcp.options_iterator()
                .flatten()
                .filter(|option| *option != etherparse::TcpOptionElement::Noop)
                .collect::<Vec<_>>(),
        ),
        _ => format!("corrupt: {:02x?}", &frame[..frame.len().min(80)]),
    }
}
