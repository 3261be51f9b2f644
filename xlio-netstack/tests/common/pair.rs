//! Two stacks on a link in memory, with connections as Linux would negotiate them.

use std::io::{IoSlice, IoSliceMut};
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::time::Duration;

use xlio_netstack::*;
use xlio_ring::memory::{MemoryOptions, MemoryRing};

pub struct Pair {
    pub stacks: [NetStack<MemoryRing>; 2],
    pub ids: Vec<[TcpId; 2]>,
    pub now: Instant,
}

pub const PATH: Path = Path::new([2; 6], [4; 6], 1500);

impl Pair {
    pub fn new(ring: &MemoryOptions, connections: u32) -> Self {
        let (now, mut options) = (Instant::from_nanos(0), TcpOptions::default());
        options.nodelay = true;
        let rings = <[_; 2]>::from(MemoryRing::pair(ring));
        let mut stacks = rings.map(|ring| NetStack::new(ring, StackOptions::new([7; 16]), now));
        // One stack after the other, so that their connections lie apart as two programs' would.
        let [clients, servers] = [0, 1].map(|side| {
            Vec::from_iter((0..connections).map(|index| {
                let client = SocketAddr::from((
                    Ipv4Addr::from_bits(0xc612_0002 + index / 50_000),
                    (index % 50_000) as u16 + 1024,
                ));
                let ends = [client, ([198, 18, 0, 1], 80).into()];
                let mut snapshot = TcpSnapshot::new(ends[side], ends[1 - side], 0, 0);
                (snapshot.sack, snapshot.timestamp, snapshot.window_scale) =
                    (true, Some(1), Some((7, 7)));
                stacks[side]
                    .tcp_import(now, &snapshot, PATH, &options, index.into())
                    .expect("a new flow")
            }))
        });
        Self {
            ids: clients.into_iter().zip(servers).map(Into::into).collect(),
            stacks,
            now,
        }
    }

    /// One message there and back: two sends and two receives, each found by its event.
    #[inline(never)]
    pub fn exchange(&mut self, connection: usize, message: &mut [u8]) {
        // So short that even 100,000 connections reply before an acknowledgment falls due.
        self.now = self.now + Duration::from_nanos(100);
        self.carry::<0>(connection, message);
        self.carry::<1>(connection, message);
    }

    #[inline(always)]
    fn carry<const FROM: usize>(&mut self, connection: usize, message: &mut [u8]) {
        let (now, sender) = (self.now, &mut self.stacks[FROM]);
        let sent = sender.tcp_send(
            now,
            self.ids[connection][FROM],
            &[IoSlice::new(message)],
            false,
        );
        assert!(sent == Ok(message.len()));
        sender.flush(now);
        let receiver = &mut self.stacks[1 - FROM];
        let event = loop {
            receiver.poll(now);
            if let Some(event) = receiver.next_event() {
                break event;
            }
        };
        let id = self.ids[event.token as usize][1 - FROM];
        let received =
            receiver.tcp_recv(now, id, &mut [IoSliceMut::new(message)], RecvMode::Consume);
        assert!(received == Ok(message.len()));
    }

    /// The same for several connections at once, so that their frames arrive in one batch.
    #[allow(dead_code, reason = "only the benchmark uses it")]
    #[inline(never)]
    pub fn exchange_all(&mut self, connections: Range<usize>, message: &mut [u8]) {
        self.now = self.now + Duration::from_nanos(100 * connections.len() as u64);
        for from in [0, 1] {
            let (now, sender) = (self.now, &mut self.stacks[from]);
            for ids in &self.ids[connections.clone()] {
                let sent = sender.tcp_send(now, ids[from], &[IoSlice::new(message)], false);
                assert!(sent == Ok(message.len()));
            }
            sender.flush(now);
            let (receiver, mut left) = (&mut self.stacks[1 - from], connections.len());
            while left > 0 {
                receiver.poll(now);
                while let Some(event) = receiver.next_event() {
                    let id = self.ids[event.token as usize][1 - from];
                    let into = &mut [IoSliceMut::new(message)];
                    let received = receiver.tcp_recv(now, id, into, RecvMode::Consume);
                    assert!(received == Ok(message.len()));
                    left -= 1;
                }
            }
        }
    }

    /// Has every connection carry a message and fall idle, a few at a time.
    pub fn warm(&mut self) {
        for connection in 0..self.ids.len() {
            self.exchange(connection, &mut [0; 64]);
            if connection % 100 == 0 {
                self.settle();
            }
        }
        self.settle();
    }

    /// Lets the last acknowledgments pass.
    pub fn settle(&mut self) {
        for _ in 0..2 {
            self.now = self.now + Duration::from_millis(41);
            let [a, b] = &mut self.stacks;
            while a.poll(self.now) + b.poll(self.now) + a.poll(self.now) > 0 {}
        }
    }
}
