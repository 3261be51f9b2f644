//! Sharing, rates and spreading.

use std::io;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use etherparse::PacketBuilder;
use xlio_flex::{MAX_FRAME, Model, Pipeline, PushError, Stage, Transmit, flow_hash};
use xlio_ring::memory::{MemoryOptions, MemoryRing};
use xlio_ring::{Capabilities, Flow, OwnedPool, Pool, Ring, RxPiece, TxError, TxFrame};

pub struct Idle;

impl Stage for Idle {
    fn process(&mut self, _: usize, _: &[u8], _: &mut Transmit) {}
}

impl Stage for Recorder {
    fn process(&mut self, queue: usize, frame: &[u8], _: &mut Transmit) {
        self.0.push((queue, frame.to_vec()));
    }
}

struct Recorder(Vec<(usize, Vec<u8>)>);

pub fn arrivals(ring: &mut MemoryRing) -> Vec<Vec<u8>> {
    let mut batch = Vec::with_capacity(4096);
    ring.receive(&mut batch);
    let take = |piece: RxPiece| {
        let frame = ring.pool().bytes(piece.buf.span()).to_vec();
        ring.pool_mut().release(piece.buf);
        frame
    };
    batch.into_iter().map(take).collect()
}

fn link(
    queues: u32,
    change: impl FnOnce(&mut MemoryOptions),
) -> (Pipeline<MemoryRing>, MemoryRing) {
    let mut options = MemoryOptions::default();
    change(&mut options);
    let (near, far) = MemoryRing::pair(&options);
    (
        Pipeline::new(near, &Model::new(100.0, queues).unwrap()).unwrap(),
        far,
    )
}

fn fill(transmit: &mut Transmit, queue: usize, len: usize) -> usize {
    (0..)
        .take_while(|_| transmit.push(queue, &vec![queue as u8; len], None).is_ok())
        .count()
}

#[test]
fn a_full_pool_pushes_back_and_stuck_queues_leave_room() {
    // Of three quarters of 2,048 descriptors, and of 2,441 blocks.
    for (len, half) in [(60, 768), (1024, 229)] {
        let mut transmit = Transmit::new(&Model::new(100.0, 512).unwrap());
        assert_eq!(fill(&mut transmit, 0, len), half);
        assert_eq!(transmit.push(0, &vec![0; len], None), Err(PushError::Full));
        assert!((1..100).all(|queue| fill(&mut transmit, queue, len) > 0));
        assert!(fill(&mut transmit, 511, len) > 0);
        assert_eq!(transmit.push(512, &[0; 60], None), Err(PushError::NoQueue));
        for len in [0, 18, MAX_FRAME + 1, 65_536 + 60] {
            assert_eq!(transmit.push(1, &vec![0; len], None), Err(PushError::Unfit));
        }
    }
}

#[test]
fn a_slow_ring_is_shared_by_bytes() {
    let (mut pipeline, mut far) = link(3, |options| options.queue_depth = 5);
    let mut bytes = [0; 3];
    for _ in 0..2000 {
        for (queue, len) in [100, 1500, 9000].into_iter().enumerate() {
            fill(pipeline.transmit(), queue, len);
        }
        pipeline.poll(&mut Idle, Instant::now());
        arrivals(&mut far)
            .iter()
            .for_each(|frame| bytes[usize::from(frame[0])] += frame.len());
    }
    assert!(
        bytes
            .iter()
            .all(|share| share.abs_diff(bytes[0]) < 20_000 && *share > 800_000),
        "{bytes:?}"
    );
}

#[test]
fn a_queue_keeps_to_its_rate_and_holds_no_other_back() {
    let ((mut pipeline, mut far), start) = (link(2, |_| ()), Instant::now());
    assert!(!pipeline.limit_sending(0, 8000));
    let mut frames = [0; 2];
    for millis in 0..=1000 {
        fill(pipeline.transmit(), 0, 1000);
        (0..10).for_each(|_| pipeline.transmit().push(1, &[1; 1000], None).unwrap());
        pipeline.poll(&mut Idle, start + Duration::from_millis(millis));
        arrivals(&mut far)
            .iter()
            .for_each(|frame| frames[usize::from(frame[0])] += 1);
    }
    // A burst of 16, and then one a millisecond.
    assert_eq!(frames, [1016, 10_010]);
}

/// The first two of Microsoft's examples for verifying receive-side scaling.
#[test]
fn the_hash_is_toeplitz() {
    for (from, to, ports, hash) in [
        (
            [66, 9, 149, 187],
            [161, 142, 100, 80],
            (2794, 1766),
            0x51cc_c178,
        ),
        (
            [199, 92, 111, 2],
            [65, 69, 140, 83],
            (14230, 4739),
            0xc626_b0ea,
        ),
    ] {
        let mut frame = Vec::new();
        PacketBuilder::ethernet2([2; 6], [2; 6])
            .ipv4(from, to, 64)
            .udp(ports.0, ports.1)
            .write(&mut frame, &[])
            .unwrap();
        assert_eq!(flow_hash(&frame), hash);
        (0..frame.len()).for_each(|len| _ = flow_hash(&frame[..len]));
    }
}

#[test]
fn frames_of_any_size_reach_their_flows_queue_in_order_within_its_rate() {
    let ((mut pipeline, mut far), now) =
        (link(8, |options| options.piece_size = 3000), Instant::now());
    let (mut expected, mut seen) = (Vec::new(), Recorder(Vec::new()));
    for index in 0..300 {
        let (mut frame, payload) = (Vec::new(), vec![index as u8; index * 57]);
        let packet = PacketBuilder::ethernet2([2; 6], [2; 6])
            .ipv6([1; 16], [2; 16], 64)
            .udp(index as u16 % 40, 7);
        packet.write(&mut frame, &payload).unwrap();
        far.transmit(&TxFrame::new(&frame, &[], None)).unwrap();
        expected
            .extend((frame.len() <= MAX_FRAME).then(|| (flow_hash(&frame) as usize % 8, frame)));
    }
    far.flush();
    while pipeline.poll(&mut seen, now) > 0 {}
    assert!(
        seen.0 == expected && (0..8).all(|queue| expected.iter().any(|(other, _)| *other == queue))
    );
    assert_eq!(
        (pipeline.counters().refused, pipeline.ring().pool().in_use()),
        (300 - expected.len() as u64, 0)
    );

    pipeline.limit_receiving(0, 1000);
    (0..100).for_each(|_| far.transmit(&TxFrame::new(&[0; 1024], &[], None)).unwrap());
    far.flush();
    while pipeline.poll(&mut Idle, now) > 0 {}
    assert_eq!(pipeline.counters().over_rate, 100 - 16);
}

#[test]
fn it_does_not_sleep_on_a_full_ring_and_sees_a_failure() {
    let net = xlio_tests::Network::new().unwrap();
    let run = |program, words| net.client.command(program).words(words).run().unwrap();
    run(
        "tc",
        "qdisc add dev veth0 root tbf rate 8bit burst 10k limit 50m",
    );
    let index = run("cat", "/sys/class/net/veth0/ifindex")
        .stdout
        .trim()
        .parse()
        .unwrap();
    let ring = net
        .client
        .enter(|| xlio_ring::AnyRing::open(&xlio_ring::RingOptions::new(index)))
        .unwrap();
    let mut pipeline = Pipeline::new(ring, &Model::new(100.0, 1).unwrap()).unwrap();
    assert!(pipeline.failure().is_none() && pipeline.arm().unwrap().1.is_none());
    let is_stuck = |_| {
        fill(pipeline.transmit(), 0, 1500);
        pipeline.poll(&mut Idle, Instant::now());
        pipeline.transmit().pending() > 0 && pipeline.arm().is_none_or(|(_, due)| due.is_some())
    };
    assert!((0..200).any(is_stuck));
    run("ip", "link set veth0 down");
    assert!(pipeline.failure().is_some());
}

/// Shows another pool once a frame has been lent to the first.
struct TwoPools {
    pools: [OwnedPool; 2],
    has_sent: bool,
}

impl Ring for TwoPools {
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }
    fn pool(&self) -> &Pool {
        &self.pools[usize::from(self.has_sent)]
    }
    fn pool_mut(&mut self) -> &mut Pool {
        &mut self.pools[usize::from(self.has_sent)]
    }
    fn receive(&mut self, _: &mut Vec<RxPiece>) {}
    fn transmit(&mut self, _: &TxFrame<'_>) -> Result<(), TxError> {
        self.has_sent = true;
        Ok(())
    }
    fn flush(&mut self) {}
    fn steer(&mut self, _: &Flow) -> io::Result<()> {
        Ok(())
    }
    fn unsteer(&mut self, _: &Flow) -> io::Result<()> {
        Ok(())
    }
    fn arm(&mut self) -> Option<RawFd> {
        None
    }
    fn failure(&mut self) -> Option<io::Error> {
        None
    }
}

#[test]
#[should_panic(expected = "a ring's pool was replaced")]
fn lent_blocks_are_not_reused_on_the_word_of_another_pool() {
    let ring = TwoPools {
        pools: [OwnedPool::new(0), OwnedPool::new(0)],
        has_sent: false,
    };
    let mut pipeline = Pipeline::new(ring, &Model::new(100.0, 1).unwrap()).unwrap();
    pipeline.transmit().push(0, &[0; 4000], None).unwrap();
    pipeline.poll(&mut Idle, Instant::now());
}
