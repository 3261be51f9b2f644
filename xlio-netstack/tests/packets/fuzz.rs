//! Fuzz targets for the frame parser and for sequences of segments and calls. They run on stable:
//! `SEEDS=0..10000000 cargo test -p xlio-netstack --test packets fuzz` keeps them going.

use std::io::{IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::time::Duration;

use fastrand::Rng;
use xlio_netstack::*;
use xlio_ring::memory::MemoryOptions;

use crate::frames::{Host, PATH, mend_ipv4, pattern};
use crate::seeds;
use crate::segment::Wire;
use crate::udp::bound;

fn mutate(rng: &mut Rng, frame: &mut Vec<u8>) {
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..frame.len().min(110));
        match rng.u8(..8) {
            0 => frame.truncate(at + 1),
            1 => drop(frame.splice(
                at..at,
                (0..rng.usize(..16)).map(|_| rng.u8(..)).collect::<Vec<_>>(),
            )),
            2 | 3 => {
                frame[at] =
                    [0, 1, 5, 6, 8, 17, 43, 44, 58, 60, 0x45, 0x4f, 0xf0, 0xff][rng.usize(..14)]
            }
            4 | 5 => frame[at] = rng.u8(..),
            _ => frame[at] ^= 1 << rng.u8(..8),
        }
    }
    if frame.len() >= 34 && frame[12..14] == [8, 0] {
        mend_ipv4(frame);
    }
}

#[test]
fn frames() {
    seeds::each(1000, |seed| {
        let mut rng = Rng::with_seed(seed);
        // A ring that vouches for checksums lets the damage reach the inner parsers.
        let mut ring = MemoryOptions::default();
        (ring.checksum_ok, ring.piece_size) =
            (rng.u8(..4) != 0, if rng.bool() { 256 } else { 1 << 20 });
        let (mut host, wire, options) = (
            Host::new(&ring),
            Wire::new(rng.bool()),
            TcpOptions::default(),
        );
        let ends = wire.ends;
        let mut snapshot = TcpSnapshot::new(ends.ours, ends.peer, wire.ours, wire.theirs);
        (
            snapshot.sack,
            snapshot.timestamp,
            snapshot.send_queue,
            snapshot.sent,
        ) = (true, Some(1), vec![0; 5000], 5000);
        let id = host
            .stack
            .tcp_import(host.now, &snapshot, PATH, &options, 1)
            .unwrap();
        let listener = host
            .stack
            .tcp_listen(ends.ours, 2, PATH, &options, 2)
            .unwrap();
        let (queue, datagram) = (bound(&mut host, ends, 10_000), ends.datagram(&[3; 600]));
        let corpus = [
            wire.build("S -1 mss=1460 sackok scale=7 ts=1"),
            wire.build(". 0:600 ts=1"),
            wire.build(". 600:1200 ts=1"),
            wire.build("FP. 900:1300 ack=100 ts=2 sack=200:300,900:1000 vlan=0"),
            wire.icmp(if ends.ours.is_ipv6() { [2, 0] } else { [3, 4] }, 1300, 0),
            ends.udp(b"data"),
            ends.ip(
                0,
                0,
                &[
                    &[60, 0, 1, 4, 0, 0, 0, 0, 17, 0, 1, 4, 0, 0, 0, 0],
                    &datagram[..],
                ]
                .concat(),
            ),
            ends.fragment(1, 0, true, &datagram[..304]),
            ends.fragment(1, 304, false, &datagram[304..]),
        ];
        for _ in 0..200 {
            let mut frame = corpus[rng.usize(..corpus.len())].clone();
            if rng.u8(..5) != 0 {
                mutate(&mut rng, &mut frame);
            }
            host.stack.ring_mut().inject(&frame);
            if rng.bool() {
                host.stack.poll(host.now);
                host.sent();
            }
        }
        while host.stack.poll(host.now) > 0 {}
        assert_eq!(host.stack.counters().frames_in, 200);
        host.stack.tcp(id).remove();
        host.stack.tcp_unlisten(host.now, listener);
        host.stack.udp(queue).remove();
        host.wait(Duration::from_secs(30));
        assert_eq!((host.in_use(), host.stack.connections()), (0, 0));
    });
}

/// A peer that says anything near the truth. Whatever it says, the bytes that are read and sent must
/// be those of their offsets.
struct Session {
    rng: Rng,
    host: Host,
    wire: Wire,
    id: TcpId,
    options: TcpOptions,
    written: i64,
    read: i64,
}

impl Session {
    fn near(&mut self, value: i64) -> i64 {
        let reach = [0, 0, 0, 0, 2, 1000, 5000, 100_000, 1 << 31][self.rng.usize(..9)];
        value
            + self.rng.i64(-reach..=reach) / 100 * 100
            + self.rng.i64(-1..=1) * i64::from(reach > 0)
    }

    fn segment(&mut self) {
        let info = self.host.stack.tcp_info(self.host.now, self.id).unwrap();
        let (una, in_flight) = (
            info.bytes_acked as i64,
            i64::from(info.unacked - info.unsent),
        );
        let flags = match self.rng.u8(..100) {
            0 => ["R", "R.", "S", "S.", "SF.", "P", "U."][self.rng.usize(..7)],
            1 => "F.",
            2..8 => ["E.", "W."][self.rng.usize(..2)],
            _ => ".",
        };
        let (seq, len) = (
            self.near(info.bytes_received as i64),
            [0, 0, 1, 100, 1000, 9000][self.rng.usize(..6)],
        );
        let ack = una
            + [
                0,
                0,
                0,
                self.rng.i64(0..=in_flight),
                in_flight,
                in_flight + 1,
            ][self.rng.usize(..6)];
        let mut text = format!("{flags} {seq}:{} ack={}", seq + len, self.near(ack));
        text += &format!(
            " win={} urgent=1 class={}",
            [0, 1, 500, 65_535, 65_535][self.rng.usize(..5)],
            self.rng.u8(..4)
        );
        if self.rng.bool() {
            text += &format!(
                " ts={} echo={}",
                self.near(1 << 20),
                self.near(self.wire.clock.into())
            );
        }
        if self.rng.bool() {
            let blocks = (0..self.rng.usize(1..4)).map(|_| {
                let start = una + self.rng.i64(0..=in_flight);
                let end = self.rng.i64(start..=una + in_flight);
                format!("{}:{}", self.near(start), self.near(end))
            });
            text += &format!(" sack={}", blocks.collect::<Vec<_>>().join(","));
        }
        self.host.stack.ring_mut().inject(&self.wire.build(&text));
        if self.rng.u8(..4) != 0 {
            self.host.stack.poll(self.host.now);
        }
    }

    fn step(&mut self) {
        let (stack, now, id, rng) = (&mut self.host.stack, self.host.now, self.id, &mut self.rng);
        let len = [1, 700, 20_000][rng.usize(..3)];
        match rng.u8(..100) {
            0..15 => {
                self.written += stack
                    .tcp_send(
                        now,
                        id,
                        &[IoSlice::new(&pattern(self.written, len))],
                        rng.bool(),
                    )
                    .unwrap_or(0) as i64
            }
            15..25 => {
                let mut bytes = vec![0; len];
                let len = stack
                    .tcp_recv(
                        now,
                        id,
                        &mut [IoSliceMut::new(&mut bytes)],
                        RecvMode::Consume,
                    )
                    .unwrap_or(0);
                assert!(bytes[..len] == pattern(self.read, len));
                self.read += len as i64;
            }
            25..40 => self.host.wait(Duration::from_micros(
                [10, 3000, 300_000, 5_000_000][rng.usize(..4)],
            )),
            40 if rng.bool() => {
                _ = stack
                    .tcp(id)
                    .shutdown(now, [Shutdown::Read, Shutdown::Write][rng.usize(..2)]);
            }
            41..44 => {
                let options = &mut self.options;
                let mut size = || [0, 1, 3000, 1 << 20, u32::MAX][rng.usize(..5)];
                (
                    options.send_buffer,
                    options.recv_buffer,
                    options.recv_lowat,
                    options.notsent_lowat,
                ) = (size(), size(), size(), size());
                (options.nodelay, options.cork, options.zero_copy) =
                    (rng.bool(), rng.bool(), rng.bool());
                options.congestion =
                    [Congestion::Cubic, Congestion::NewReno, Congestion::None][rng.usize(..3)];
                options.max_pacing_rate =
                    [None, None, Some(0), Some(100_000), Some(u64::MAX)][rng.usize(..5)];
                let time = [Duration::ZERO, Duration::from_secs(9), Duration::MAX][rng.usize(..3)];
                options.user_timeout = rng.bool().then_some(time);
                options.keepalive = rng.bool().then_some(Keepalive {
                    idle: time,
                    interval: time,
                    probes: 3,
                });
                stack.tcp(id).set_options(now, options);
            }
            44 => stack.tcp(id).set_path(
                now,
                Path::new(
                    PATH.source,
                    PATH.destination,
                    [0, 600, 9000, u32::MAX][rng.usize(..4)],
                ),
            ),
            45 => {
                let kind = if self.wire.ends.ours.is_ipv6() {
                    [2, 0]
                } else {
                    [3, 4]
                };
                let una = stack.tcp_info(now, id).unwrap().bytes_acked;
                self.host
                    .receive(&self.wire.icmp(kind, rng.u32(..1500), una as i64));
            }
            _ => self.segment(),
        }
        for frame in self.host.sent() {
            self.wire.read(&frame);
        }
    }
}

#[test]
fn segments() {
    seeds::each(1000, |seed| {
        let (mut rng, mut ring) = (Rng::with_seed(seed), MemoryOptions::default());
        (ring.max_tso, ring.coalesce, ring.max_tx_spans) =
            (if rng.bool() { 65_535 } else { 0 }, true, rng.usize(1..4));
        let (mut host, wire, options) = (
            Host::new(&ring),
            Wire::new(rng.bool()),
            TcpOptions::default(),
        );
        let mut snapshot = TcpSnapshot::new(wire.ends.ours, wire.ends.peer, wire.ours, wire.theirs);
        (snapshot.sack, snapshot.ecn, snapshot.timestamp) =
            (rng.bool(), rng.bool(), rng.bool().then(|| rng.u32(..)));
        snapshot.window_scale = rng.bool().then(|| (rng.u8(..15), rng.u8(..15)));
        snapshot.mss = [0, 536, 1460, u16::MAX][rng.usize(..4)];
        let id = host
            .stack
            .tcp_import(host.now, &snapshot, PATH, &options, 1)
            .unwrap();
        let mut session = Session {
            rng,
            host,
            wire,
            id,
            options,
            written: 0,
            read: 0,
        };
        (0..200).for_each(|_| session.step());

        // Whatever state that left, another stack accepts it, and a release ends it.
        let Session { mut host, .. } = session;
        let snapshot = host.stack.tcp_export(host.now, id).unwrap();
        let mut other = Host::default();
        other
            .stack
            .tcp_import(other.now, &snapshot, PATH, &options, 1)
            .unwrap();
        host.stack.tcp(id).release(host.now, false);
        for _ in 0..200 {
            host.stack.poll(host.now);
            host.sent();
            host.wait(Duration::from_secs(1));
        }
        assert_eq!(
            (
                host.in_use(),
                host.stack.connections(),
                host.stack.counters().tx_dropped
            ),
            (0, 0, 0)
        );
    });
}
