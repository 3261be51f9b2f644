//! One connection between a peer and a fake host, over a link that may lose frames.

use std::io::{IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use xlio_engine::{Admitted, Adoption, Engine, EngineOptions, Opening, PathOptions, Reason};
use xlio_host::fake::FakeHost;
use xlio_host::{Host, RouteKey, clock};
use xlio_netstack::{
    Instant, NetStack, Path, RecvMode, Stack, StackOptions, TcpId, TcpOpen, TcpOptions, TcpStack,
};
use xlio_ring::memory::{MemoryOptions, MemoryRing};
use xlio_ring::{Ring, Transport};

pub const LOCAL: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(198, 18, 0, 1)), 80);
pub const REMOTE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(198, 18, 0, 2)), 4000);
const HOST_ADDRESS: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const PEER_ADDRESS: [u8; 6] = [2, 0, 0, 0, 0, 2];
/// The host's one socket.
pub const SOCKET: usize = 0;

/// How far one end has come. Each byte of a stream depends on its offset.
#[derive(Default)]
pub struct Progress {
    pub sent: usize,
    pub received: usize,
}

impl Progress {
    fn byte(offset: usize) -> u8 {
        (offset % 251) as u8
    }

    /// Sends up to `len` bytes, and reads and checks up to as many.
    fn exchange(
        &mut self,
        stack: &mut impl TcpStack,
        now: Instant,
        id: TcpId,
        len: usize,
        total: usize,
    ) {
        let data: Vec<_> = (self.sent..total.min(self.sent + len))
            .map(Self::byte)
            .collect();
        self.sent += stack
            .tcp_send(now, id, &[IoSlice::new(&data)], false)
            .unwrap_or(0);
        let mut buffer = vec![0; len];
        let read = stack.tcp_recv(
            now,
            id,
            &mut [IoSliceMut::new(&mut buffer)],
            RecvMode::Consume,
        );
        for &byte in &buffer[..read.unwrap_or(0)] {
            assert_eq!(byte, Self::byte(self.received), "at {}", self.received);
            self.received += 1;
        }
    }
}

pub struct World {
    pub random: fastrand::Rng,
    pub host: FakeHost,
    pub engine: Engine<MemoryRing, FakeHost>,
    /// The connection, while the engine has it.
    pub adopted: Option<TcpId>,
    pub peer: NetStack<MemoryRing>,
    peer_id: TcpId,
    pub ours: Progress,
    pub theirs: Progress,
    /// How many bytes each end is to send.
    pub total: usize,
    pub loss: f64,
    /// The peer's frames miss the ring, as on another interface.
    pub is_asymmetric: bool,
    /// The frames that the engine has sent, and the last one's destination.
    pub engine_frames: usize,
    pub last_next_hop: Vec<u8>,
}

impl World {
    /// The peer has sent its SYN, and nobody listens yet.
    pub fn connecting(seed: u64, exclusive: bool) -> Self {
        let host = FakeHost::new(HOST_ADDRESS);
        host.state().neighbours.insert(REMOTE.ip(), PEER_ADDRESS);
        let (mut ring_options, mut options) = (MemoryOptions::default(), EngineOptions::default());
        let mut peer = NetStack::new(
            MemoryRing::new(&ring_options),
            StackOptions::new([1; 16]),
            host.now(),
        );
        let path = Path::new(PEER_ADDRESS, HOST_ADDRESS, 1500);
        let peer_id = peer.tcp_connect(host.now(), REMOTE, LOCAL, path, &TcpOptions::default(), 0);
        (ring_options.exclusive, options.secret) = (exclusive, [2; 16]);
        let link = host.link("").unwrap();
        Self {
            random: fastrand::Rng::with_seed(seed),
            engine: Engine::new(MemoryRing::new(&ring_options), host.clone(), link, options),
            host,
            adopted: None,
            peer,
            peer_id: peer_id.unwrap(),
            ours: Progress::default(),
            theirs: Progress::default(),
            total: 0,
            loss: 0.0,
            is_asymmetric: false,
            engine_frames: 0,
            last_next_hop: Vec::new(),
        }
    }

    /// The host's kernel has accepted the connection.
    pub fn established(seed: u64, exclusive: bool) -> Self {
        let mut world = Self::connecting(seed, exclusive);
        let path = Path::new(HOST_ADDRESS, PEER_ADDRESS, 1500);
        let listener =
            (world.host.state().kernel).tcp_listen(LOCAL, 1, path, &TcpOptions::default(), 0);
        world.run(5);
        let (mut state, listener) = (world.host.state(), listener.unwrap());
        let (id, _) = state.kernel.tcp_accept(listener, 0).unwrap();
        let now = state.now;
        state.kernel.tcp_unlisten(now, listener);
        state.sockets.push(Some(id));
        drop(state);
        world
    }

    pub fn key() -> RouteKey {
        RouteKey::new(Transport::Tcp, LOCAL, REMOTE)
    }

    pub fn opening(&self, key: RouteKey) -> Result<Opening<FakeHost>, Reason> {
        Ok(Opening {
            admitted: Admitted::new(&self.host, SOCKET, FakeHost::request(key))?,
            path: PathOptions::default(),
            tcp: TcpOptions::default(),
            token: 0,
        })
    }

    pub fn adopt(&mut self) -> Result<TcpId, Reason> {
        let opening = self.opening(Self::key())?;
        let route = xlio_engine::route_on_link(&self.host, &Self::key())?;
        let path = self.engine.path(&route, &opening.path)?;
        let adoption = Adoption {
            path,
            takeover: false,
            max_mss: None,
        };
        Ok(*self
            .adopted
            .insert(self.engine.adopt(SOCKET, opening, adoption)?.id))
    }

    /// Says whether the kernel has the connection now.
    pub fn hand_back(&mut self) -> bool {
        self.adopted.take_if(|id| {
            self.engine
                .hand_back(*id, SOCKET, xlio_host::IfNoRoute::Refuse, |_| ())
                .is_ok()
        });
        self.adopted.is_none()
    }

    /// What a frontend does with a review. Says whether the connection was refused.
    pub fn follow_policy(&mut self) -> bool {
        let (review, Some(id)) = (self.host.review(), self.adopted) else {
            return false;
        };
        let is_refused = self.engine.refusal(id, &review).is_some()
            || self
                .engine
                .admit(id, SOCKET, FakeHost::request(Self::key()))
                .is_err();
        if is_refused && !self.hand_back() {
            self.engine.block(id);
        }
        is_refused
    }

    /// Checks that the engine and the host hold as much as the connection needs, and no more.
    pub fn check_accounts(&self) {
        let state = self.host.state();
        let admitted = self.adopted.and_then(|id| self.engine.admission(id));
        assert_eq!(
            self.engine.ring().steered().count(),
            self.adopted.iter().count()
        );
        assert_eq!(
            self.engine.stack().connections(),
            self.adopted.iter().count()
        );
        assert_eq!(state.admitted.len(), admitted.iter().count());
        assert_eq!(state.sockets[SOCKET].is_none(), self.adopted.is_some());
    }

    /// Each millisecond, both programs send and receive, and each stack's frames cross the link.
    pub fn run(&mut self, milliseconds: usize) {
        for _ in 0..milliseconds {
            let now = clock::after(self.host.now(), Duration::from_millis(1));
            let mut state = self.host.state();
            state.now = now;
            let [ours, theirs] = [(); 2].map(|()| self.random.usize(1..3000));
            match (self.adopted, state.sockets.first()) {
                (Some(id), _) => {
                    self.ours
                        .exchange(self.engine.stack_mut(), now, id, ours, self.total)
                }
                (None, Some(&Some(id))) => {
                    self.ours
                        .exchange(&mut state.kernel, now, id, ours, self.total)
                }
                _ => {}
            }
            self.theirs
                .exchange(&mut self.peer, now, self.peer_id, theirs, self.total);
            self.peer.poll(now);
            state.kernel.poll(now);
            // A listener asks the host for a route as it takes a SYN.
            drop(state);
            self.engine.stack_mut().poll(now);

            let mut state = self.host.state();
            let (ring, mut arrives) = (self.engine.ring_mut(), || self.random.f64() >= self.loss);
            while let Some(frame) = self.peer.ring_mut().take_sent() {
                let is_steered = ring.steered().next().is_some() && !self.is_asymmetric;
                if !arrives() {
                    continue;
                }
                if is_steered {
                    ring.inject(&frame);
                }
                if !(is_steered && ring.capabilities().exclusive) {
                    state.kernel.ring_mut().inject(&frame);
                }
            }
            let mut sent = Vec::from_iter(std::iter::from_fn(|| ring.take_sent()));
            self.engine_frames += sent.len();
            sent.last()
                .inspect(|frame| self.last_next_hop = frame[..6].into());
            sent.extend(std::iter::from_fn(|| state.kernel.ring_mut().take_sent()));
            for frame in sent.iter().filter(|_| arrives()) {
                self.peer.ring_mut().inject(frame);
            }
        }
    }

    /// Has each end send `len` more bytes, and runs until all have arrived.
    pub fn transfer(&mut self, len: usize) {
        self.total += len;
        for _ in 0..20_000 {
            if (self.ours.received, self.theirs.received) == (self.total, self.total) {
                return;
            }
            self.run(10);
        }
        panic!(
            "{} and {} of {} bytes arrived",
            self.ours.received, self.theirs.received, self.total
        );
    }
}
