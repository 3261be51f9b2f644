//! What only `mlx5` does, seen from the software adapter.

use std::io::ErrorKind;
use std::ptr::NonNull;
use std::time::{Duration, Instant, SystemTime};

use xlio_ring::{
    AnyRing, Backend, Flow, Moderation, Pool, Ring, RingOptions, RxPiece, Strides, Timestamps,
    TxError, TxFrame,
};
use xlio_software_adapter::{Adapters, Operation};

use crate::kernel_peer::is_readable;
use crate::link::{FAR, GHOST, IFINDEX, NEAR};
use crate::support::*;
use crate::{Kind, Rig};

const RELAXED: u32 = 1 << 20;

impl Rig {
    /// Number 0 is the near one.
    pub fn adapters(&self) -> &Adapters {
        self.link.adapters.as_ref().unwrap()
    }

    fn near_with(&self, change: impl FnOnce(&mut RingOptions)) -> AnyRing {
        let mut options = self.options(IFINDEX[0]);
        change(&mut options);
        self.open(&options)
    }
}

fn inbound(payload: &[u8]) -> Vec<u8> {
    udp(at(FAR, false, 8), at(NEAR, false, 7), payload)
}

fn outbound(payload: &[u8]) -> Vec<u8> {
    udp(at(NEAR, false, 7), at(FAR, false, 8), payload)
}

fn listening(mut ring: AnyRing, host: u8) -> AnyRing {
    ring.steer(&udp_flow(
        at(host, false, if host == FAR { 8 } else { 7 }),
        None,
    ))
    .unwrap();
    ring
}

fn next_piece(ring: &mut AnyRing) -> RxPiece {
    let mut batch = Vec::with_capacity(1);
    until(|| {
        ring.receive(&mut batch);
        !batch.is_empty()
    });
    batch.remove(0)
}

fn whole(head: &[u8]) -> TxFrame<'_> {
    TxFrame {
        head,
        payload: &[],
        offload: None,
    }
}

pub fn bursts_arrive_and_overflow_passes(rig: Rig) {
    let (mut far, mut near) = (rig.far(), listening(rig.near(), NEAR));
    let (payload, mut total) = (noise(1400), 0);
    for count in [2000, 3500, 2000] {
        // In steps that a socket's least buffer holds, for the wire is one.
        for _ in 0..count / 50 {
            (0..50).for_each(|_| send(&mut far, &inbound(&payload)));
            total += 50;
            until(|| {
                rig.adapters()
                    .look(0, |record| record.received + record.overflowed)
                    == total
            });
            poll(&mut far);
        }
        let record = rig.adapters().record(0);
        assert_eq!(record.overflowed > 0, total > 2000);
        let waiting = (record.received - near.stats().rx_frames) as usize;
        assert!(
            waiting >= 2000
                && expect(&mut near, waiting)
                    .iter()
                    .all(|frame| frame.payload() == payload)
        );
    }
    let record = rig.adapters().record(0);
    let striding = rig.kind == Kind::Mlx5;
    assert_eq!(
        (record.strided > 0, record.fillers > 0),
        (striding, striding)
    );
}

/// More frames than a completion queue has entries, one by one and in runs, with some held long.
pub fn buffers_are_reused_lap_after_lap(rig: Rig) {
    let mut far = rig.far();
    let near = rig.near_with(|options| {
        options.mlx5.striding = (options.mlx5.striding).map(|_| Strides {
            count: 512,
            bytes: 2048,
        });
    });
    let (mut near, mut random) = (listening(near, NEAR), fastrand::Rng::with_seed(2));
    let (mut held, mut sent) = (Vec::new(), 0u32);
    let lent = near.pool().regions().next().unwrap();
    while sent < 7000 {
        let count = if random.bool() { 1 } else { random.u32(2..30) };
        let frames: Vec<_> = (sent..sent + count)
            .map(|number| inbound(&number.to_be_bytes().repeat(random.usize(8..300))))
            .collect();
        frames.iter().for_each(|frame| send(&mut far, frame));
        sent += count;
        let mut batch = Vec::with_capacity(frames.len());
        until(|| {
            near.receive(&mut batch);
            batch.len() == frames.len()
        });
        for (piece, frame) in batch.into_iter().zip(frames) {
            let at = near.pool().bytes(piece.buf.span()).as_ptr().addr();
            assert!(at.wrapping_sub(lent.addr()) < lent.len(), "it was copied");
            held.push((piece.buf, frame));
        }
        let keep = if random.bool() { 0 } else { 10 };
        while held.len() > keep {
            let (buf, frame) = held.swap_remove(random.usize(..held.len()));
            assert_eq!(near.pool().bytes(buf.span()), frame);
            near.pool_mut().release(buf);
        }
        poll(&mut far);
    }
    held.into_iter()
        .for_each(|(buf, _)| near.pool_mut().release(buf));
    assert_eq!(
        (near.stats().rx_frames, near.pool().in_use()),
        (sent.into(), 0)
    );
}

pub fn an_empty_pool_drops_and_recovers(rig: Rig) {
    let (mut far, mut near) = (
        rig.far(),
        listening(
            rig.near_with(|options| options.pool_limit = Pool::MAX_BLOCK),
            NEAR,
        ),
    );
    let all = near.pool_mut().alloc(usize::MAX).unwrap();
    [10, 1000]
        .map(noise)
        .iter()
        .for_each(|payload| send(&mut far, &inbound(payload)));
    until(|| poll(&mut near).is_empty() && near.stats().rx_drops == 2);
    assert_eq!(
        near.transmit(&whole(&outbound(&noise(1000)))),
        Err(TxError::Full)
    );
    near.pool_mut().release(all);
    send(&mut far, &inbound(b"again"));
    expect_payloads(&mut near, &[b"again"]);
}

pub fn errors_are_recovered_from_until_they_repeat(rig: Rig) {
    let (mut far, mut near) = (listening(rig.far(), FAR), listening(rig.near(), NEAR));
    send(&mut far, &inbound(b"held across the error"));
    let held = next_piece(&mut near).buf;
    rig.adapters()
        .inject(0, |faults| faults.failing_receives = 1);
    send(&mut far, &inbound(b"lost"));
    until(|| poll(&mut near).is_empty() && near.stats().rx_drops == 1);
    for payload in [100, 1400].map(noise) {
        send(&mut far, &inbound(&payload));
        expect_payloads(&mut near, &[&payload]);
    }
    assert_eq!(
        near.pool().bytes(held.span()),
        inbound(b"held across the error")
    );
    near.pool_mut().release(held);

    for round in 1..=3 {
        assert!(near.failure().is_none());
        queue_offloaded(&mut near, &outbound(&noise(900)), 0);
        near.flush();
        expect_payloads(&mut far, &[&noise(900)]);
        rig.adapters().inject(0, |faults| faults.failing_sends = 1);
        (0..5).for_each(|_| queue_offloaded(&mut near, &outbound(&noise(1000)), 0));
        near.flush();
        until_all_is_sent(&mut near);
        assert_eq!(near.stats().tx_drops, 5 * round);
    }
    for _ in 0..2 {
        assert_eq!(near.failure().unwrap().raw_os_error(), Some(libc::EIO));
    }
    send(&mut near, &outbound(b"not sent"));
    assert_eq!(near.stats().tx_drops, 16);
}

pub fn held_pieces_outlive_the_ring(rig: Rig) {
    let (mut far, mut near) = (rig.far(), listening(rig.near(), NEAR));
    send(&mut far, &inbound(b"kept"));
    let piece = next_piece(&mut near);
    let lent = near.pool().regions().next().unwrap();
    let offset = near
        .pool()
        .bytes(piece.buf.span())
        .as_ptr()
        .addr()
        .wrapping_sub(lent.addr());
    assert!(offset < lent.len(), "it was copied");
    let pool = std::mem::replace(near.pool_mut(), Pool::new(0));
    drop(near);
    assert_eq!(pool.bytes(piece.buf.span()), inbound(b"kept"));
    until(|| rig.adapters().record(0).objects == 0);
}

/// Lengths that share no factor with the queue's start each form at every distance from its end.
pub fn every_form_of_descriptor_wraps(rig: Rig) {
    let mut far = rig.far();
    let mut near = rig
        .near_with(|options| (options.mlx5.max_inline, options.mlx5.completion_batch) = (884, 7));
    let mut random = fastrand::Rng::with_seed(1);
    let flows = [false, true].map(|ipv6| (at(NEAR, ipv6, 7), at(FAR, ipv6, 8)));
    flows
        .iter()
        .for_each(|&(from, to)| far.steer(&tcp_flow(to, from)).unwrap());
    // More than 65,536 blocks, so the counter wraps too.
    for _ in 0..500 {
        let mut sent = Vec::new();
        for _ in 0..20 {
            let ((from, to), len) = (
                flows[random.usize(..2)],
                if random.u8(..8) == 0 {
                    random.usize(..3000)
                } else {
                    random.usize(300..800)
                },
            );
            let payload = noise(len);
            match tcp(from, to, 1, 1, &payload) {
                frame if len < 1400 && random.bool() => near.transmit(&whole(&frame)).unwrap(),
                frame => queue_offloaded(&mut near, &frame, 1400),
            }
            sent.extend(payload);
        }
        near.flush();
        let mut arrived = Vec::<u8>::new();
        until(|| {
            poll(&mut far)
                .iter()
                .for_each(|frame| arrived.extend(frame.payload()));
            arrived.len() >= sent.len()
        });
        assert!(arrived == sent && poll(&mut near).is_empty());
    }
    let record = rig.adapters().record(0);
    assert!(
        record.inlined > 8000 && record.segmented > 400 && record.send_completions < 2500,
        "{record:?}"
    );
}

pub fn a_full_queue_pushes_back(rig: Rig) {
    let (mut near, frame) = (rig.near(), outbound(&noise(1000)));
    rig.adapters().inject(0, |faults| faults.paused = true);
    let queued = (0..5000)
        .take_while(|_| near.transmit(&whole(&frame)).is_ok())
        .count() as u64;
    assert_eq!(
        (queued, near.transmit(&whole(&frame))),
        (4096, Err(TxError::Full))
    );
    // Giving pinned pages back would leave the adapter with the old ones.
    assert_eq!(near.pool_mut().trim(), 0);
    let alarm = near.arm().unwrap();
    assert!(!is_readable(alarm, 10));
    rig.adapters().inject(0, |faults| faults.paused = false);
    assert!(is_readable(alarm, 10_000));
    until_all_is_sent(&mut near);
    assert_eq!([near.pool_mut().trim(), near.pool_mut().trim()], [0, 0]);
    let record = rig.adapters().record(0);
    assert_eq!(
        (record.sent, record.send_completions, near.stats().tx_frames),
        (queued, queued / 64, queued)
    );
}

pub fn the_short_ways_never_overrun_the_queue(rig: Rig) {
    for len in [64, 1000] {
        let (mut near, frame) = (rig.near(), outbound(&noise(len)));
        let (head, data) = frame.split_at(frame.len() - len);
        let mut memory = near.pool_mut().alloc(len).unwrap();
        near.pool_mut().append(&mut memory, data);
        let frame = TxFrame {
            head,
            payload: &[memory.span()],
            offload: None,
        };
        let before = rig.adapters().record(0).sent;
        // From the middle of a lap on, nothing completes.
        (0..777).for_each(|_| near.transmit(&frame).unwrap());
        near.flush();
        until(|| rig.adapters().record(0).sent == before + 777);
        poll(&mut near);
        rig.adapters().inject(0, |faults| faults.paused = true);
        let queued = (0..10_000)
            .take_while(|_| near.transmit(&frame).is_ok())
            .count() as u64;
        assert!((1000..=4096).contains(&queued), "{queued}");
        rig.adapters().inject(0, |faults| faults.paused = false);
        near.pool_mut().release(memory);
        until_all_is_sent(&mut near);
        until(|| rig.adapters().record(0).sent == before + 777 + queued);
    }
}

pub fn relaxed_ordering_is_for_the_rings_own_memory(rig: Rig) {
    let peer = rig.link.far(|| kernel_socket(at(FAR, false, 8)));
    for relaxed in [false, true] {
        rig.adapters()
            .look(0, |record| record.registrations.clear());
        let mut near = rig.near_with(|options| options.mlx5.relaxed_ordering = relaxed);
        assert!(near.protection_domain().is_some());
        send(&mut near, &outbound(&noise(1000)));
        assert_eq!(read(&peer), noise(1000));

        // Small enough to be inlined, if it were the pool's.
        let frame = outbound(b"the caller's own");
        let (head, own) = (&frame[..42], NonNull::from(&frame[42..]));
        // SAFETY: the frame outlives the ring, and does not change.
        let (key, buf) = unsafe {
            let key = near.register(own).unwrap();
            (key, near.pool_mut().borrow(own, key).unwrap())
        };
        rig.adapters().inject(0, |faults| faults.paused = true);
        near.transmit(&TxFrame {
            head,
            payload: &[buf.span()],
            offload: None,
        })
        .unwrap();
        near.flush();
        assert!(poll(&mut near).is_empty() && !near.pool().is_sole(&buf));
        let alarm = near.arm().unwrap();
        rig.adapters().inject(0, |faults| faults.paused = false);
        assert!(
            is_readable(alarm, 10_000) && poll(&mut near).is_empty() && near.pool().is_sole(&buf)
        );
        assert_eq!(read(&peer), b"the caller's own");
        near.pool_mut().release(buf);

        let record = rig.adapters().record(0);
        let flags: Vec<_> = record
            .registrations
            .iter()
            .map(|&(_, _, access)| access)
            .collect();
        let ours = if relaxed { RELAXED } else { 0 };
        assert_eq!(
            (flags, record.last_pointer),
            (vec![ours | 1, ours, 0], own.addr().get() as u64)
        );
        near.deregister(key);
        until(|| rig.adapters().record(0).objects == record.objects - 1);
    }
}

pub fn prepared_flows_are_copied_and_then_taken(rig: Rig) {
    let (mut far, mut near) = (rig.far(), rig.near());
    let (local, remote) = (at(GHOST, false, 7), at(FAR, false, 8));
    let flow = tcp_flow(local, remote);
    let rules = || {
        rig.adapters()
            .look(0, |record| (record.copying_rules, record.taking_rules))
    };
    assert!(
        near.chores().is_none()
            && !near.prepare(&flow)
            && !near.prepare(&flow)
            && rules() == (0, 0)
    );
    let chores = near.chores().unwrap();
    std::thread::spawn(|| chores.run()).join().unwrap();
    // The second is for ICMP.
    assert!(near.prepare(&flow) && rules() == (2, 0));

    rig.adapters().inject(0, |faults| {
        faults.refuse = Some((Operation::Rule, libc::EIO))
    });
    near.steer(&flow).expect("this must not reach the firmware");
    rig.adapters().inject(0, |faults| faults.refuse = None);
    assert!(
        !near.takes(&flow) && near.chores().is_none(),
        "it has received nothing yet"
    );
    for taken in [false, true] {
        send(&mut far, &tcp(remote, local, 1, 1, b"once"));
        let piece = next_piece(&mut near);
        assert!(piece.flow_tag != 0 && Some(piece.flow_tag) == near.flow_tag(&flow));
        assert!(near.takes(&flow) == taken && poll(&mut near).is_empty());
        near.chores().into_iter().for_each(xlio_ring::Chores::run);
        assert_eq!(rules(), (1, 1));
    }
    near.unsteer(&flow).unwrap();
    assert_eq!((rules().1, near.flow_tag(&flow)), (0, None));

    // Chores that come too late leave nothing behind, and a refusal reaches whoever steers.
    assert!(!near.prepare(&flow));
    let late = near.chores().unwrap();
    near.steer(&flow)
        .and_then(|()| near.unsteer(&flow))
        .unwrap();
    late.run();
    assert_eq!(rules(), (1, 0));
    rig.adapters().inject(0, |faults| {
        faults.refuse = Some((Operation::Rule, libc::ENOMEM))
    });
    assert!(!near.prepare(&flow));
    near.chores().unwrap().run();
    assert!(near.prepare(&flow));
    assert_eq!(
        near.steer(&flow).unwrap_err().kind(),
        ErrorKind::OutOfMemory
    );
}

pub fn datagrams_are_copied_only_until_the_ring_is_proven(rig: Rig) {
    let (mut far, mut near) = (rig.far(), rig.near());
    let (local, remote) = (at(GHOST, false, 7), at(FAR, false, 8));
    let flow = udp_flow(local, None);
    assert!(!near.prepare(&flow));
    near.chores().unwrap().run();
    assert_eq!(rig.adapters().record(0).copying_rules, 1);
    send(&mut far, &udp(remote, local, b"proof"));
    next_piece(&mut near);
    assert!(near.prepare(&flow));
    assert_eq!(rig.adapters().record(0).copying_rules, 0);
}

pub fn a_connection_beats_another_rings_listener(rig: Rig) {
    let (mut far, mut listener, mut other) = (rig.far(), rig.near(), rig.near());
    let (local, remote) = (at(GHOST, true, 7), at(FAR, true, 8));
    listener
        .steer(&Flow {
            remote: None,
            ..tcp_flow(local, remote)
        })
        .unwrap();
    other.steer(&tcp_flow(local, remote)).unwrap();
    send(&mut far, &tcp(remote, local, 1, 1, b"known"));
    send(&mut far, &tcp(at(FAR, true, 9), local, 1, 1, b"new"));
    expect_payloads(&mut listener, &[b"new"]);
    expect_payloads(&mut other, &[b"known"]);
}

pub fn timestamps_follow_the_system_clock(rig: Rig) {
    const HOUR: u64 = 3_600_000_000_000;
    let mut far = rig.far();
    let mut stamp = |near: &mut AnyRing| {
        send(&mut far, &inbound(b"when"));
        next_piece(near).timestamp
    };
    // The model's clock register lags by as long as its thread is kept waiting.
    let is_now = |time: u64| {
        time.abs_diff(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64) < HOUR / 360
    };
    let mut near = listening(rig.near(), NEAR);
    assert!(is_now(stamp(&mut near)));
    rig.adapters()
        .inject(0, |faults| faults.clock_offset = HOUR / 4);
    assert!(is_now(stamp(&mut near) - HOUR));
    near.tend();
    assert!(is_now(stamp(&mut near)));
    drop(near);
    for (clock, expected) in [
        (Timestamps::Off, 0..1),
        (Timestamps::Adapter, HOUR..HOUR + HOUR / 60),
    ] {
        let mut near = listening(
            rig.near_with(|options| options.mlx5.timestamps = clock),
            NEAR,
        );
        assert!(expected.contains(&stamp(&mut near)));
    }
}

pub fn moderation_and_pacing_reach_the_adapter(rig: Rig) {
    let moderation = || rig.adapters().record(0).moderation;
    drop(rig.near_with(|options| {
        options.mlx5.moderation = Some(Moderation::Fixed {
            frames: 48,
            micros: 50_000,
        })
    }));
    assert_eq!(moderation(), (48, 4095));

    let adaptive = Moderation::Adaptive {
        interrupts_per_second: 1,
        max_frames: 2,
        max_micros: 900,
        interval: Duration::ZERO,
    };
    let (mut far, mut near) = (
        rig.far(),
        listening(
            rig.near_with(|options| options.mlx5.moderation = Some(adaptive)),
            NEAR,
        ),
    );
    (0..100).for_each(|_| send(&mut far, &inbound(b"stream")));
    expect(&mut near, 100);
    near.tend();
    assert_eq!(moderation(), (2, 900));
    near.tend();
    assert_eq!(moderation(), (0, 0));

    assert_eq!(near.pace(999).unwrap_err().kind(), ErrorKind::InvalidInput);
    near.pace(1000).unwrap();
    // A restart forgets the rate, unless the ring sets it again.
    rig.adapters().inject(0, |faults| faults.failing_sends = 1);
    send(&mut near, &outbound(&noise(1000)));
    until_all_is_sent(&mut near);
    let start = Instant::now();
    (0..11).for_each(|_| send(&mut near, &outbound(&noise(1250 - 42))));
    until_all_is_sent(&mut near);
    assert!(start.elapsed() >= Duration::from_millis(100));
}

pub fn a_basic_adapter_works_too(rig: Rig) {
    rig.adapters().inject(0, |faults| faults.basic = true);
    let (mut far, mut near) = (
        listening(rig.far(), FAR),
        listening(rig.near_with(|options| options.backend = None), NEAR),
    );
    assert_eq!(
        (near.backend(), near.capabilities().max_tso),
        (Backend::Mlx5, 0)
    );
    assert_eq!(near.pace(5000).unwrap_err().kind(), ErrorKind::Unsupported);
    queue_offloaded(&mut near, &outbound(&noise(1000)), 0);
    near.flush();
    expect_payloads(&mut far, &[&noise(1000)]);
    send(&mut far, &inbound(b"plain"));
    expect_payloads(&mut near, &[b"plain"]);
    assert_eq!(rig.adapters().record(0).strided, 0);
}

pub fn any_refusal_is_reported_and_leaves_nothing(rig: Rig) {
    use Operation::*;
    let open = || std::fs::read_dir("/proc/thread-self/fd").unwrap().count();
    let before = open();
    for step in [
        Open,
        Query,
        Map,
        Events,
        Channel,
        Domain,
        Register,
        Completions,
        SendQueue,
        SendState,
        ReceiveQueue,
        ReceiveState,
        Table,
        Receiver,
    ] {
        rig.adapters()
            .inject(0, |faults| faults.refuse = Some((step, libc::ENOMEM)));
        let error = AnyRing::open(&rig.options(IFINDEX[0]))
            .unwrap_err()
            .to_string();
        assert!(
            error.starts_with("cannot ") && !error.contains('\n'),
            "{step:?}: {error}"
        );
        assert!(
            step != Register || error.contains("register memory") && error.contains("ulimit -l"),
            "{error}"
        );
        assert_eq!(open(), before, "{step:?}");
        until(|| rig.adapters().record(0).objects == 0);
    }
    assert_eq!(
        rig.near_with(|options| options.backend = None).backend(),
        Backend::Packet
    );
    assert!(matches!(
        AnyRing::open(&rig.options(1)),
        Err(xlio_ring::OpenError::NoAdapter)
    ));
}

pub fn a_fatal_event_or_unregistered_memory_is_a_failure(rig: Rig) {
    let mut near = rig.near();
    rig.adapters().inject(0, |faults| faults.fatal = true);
    until(|| {
        near.failure()
            .is_some_and(|error| error.raw_os_error() == Some(libc::EIO))
    });

    near = rig.near();
    rig.adapters().inject(0, |faults| {
        faults.refuse = Some((Operation::Register, libc::ENOMEM))
    });
    send(&mut near, &outbound(&noise(1000)));
    assert!(near.failure().is_some() && near.pool().in_use() == 0 && near.stats().tx_drops == 1);
}

/// A container's `/sys` may show the host's `eth0`.
pub fn a_namesake_in_another_namespace_is_not_the_adapter(rig: Rig) {
    let device = rig.adapters().dir().join("class/infiniband/mlx5_0");
    let is_found = || AnyRing::mlx5_interfaces() == ["near"];
    for (index, address) in [(10, 1), (10, 9), (2, 1)] {
        std::fs::write(device.join("device/net/near/ifindex"), format!("{index}\n")).unwrap();
        std::fs::write(
            device.join("device/net/near/address"),
            format!("02:00:00:00:00:0{address}\n"),
        )
        .unwrap();
        assert_eq!(is_found(), (index, address) == (10, 1));
    }
    std::fs::remove_dir_all(device.join("device/net/near")).unwrap();
    std::fs::create_dir_all(device.join("ports/1/gid_attrs/ndevs")).unwrap();
    std::fs::write(device.join("ports/1/gid_attrs/ndevs/0"), "near\n").unwrap();
    assert!(!is_found());
}
