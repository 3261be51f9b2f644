//! Receive queues and their buffers.

use super::*;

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
    // The adapter reports at most 255 drops, with the next frame that it delivers.
    assert_eq!(near.stats().rx_drops, record.overflowed.min(255));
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

pub fn a_length_error_loses_only_its_frame(rig: Rig) {
    let (mut far, mut near) = (rig.far(), listening(rig.near(), NEAR));
    // Enough of them to end buffers, and far more than a ring forgives of real failures.
    for lost in 1..=200 {
        rig.adapters().inject(0, |faults| faults.length_errors = 1);
        let payload = noise(6 * lost);
        send(&mut far, &inbound(&noise(1400)));
        send(&mut far, &inbound(&payload));
        expect_payloads(&mut near, &[&payload]);
        assert_eq!(near.stats().rx_drops, lost as u64);
        poll(&mut far);
    }
    assert!(near.failure().is_none());
}

pub fn multicast_from_this_host_is_left_to_the_kernel(rig: Rig) {
    let (mut far, mut near, mut neighbour) = (rig.far(), rig.near(), rig.near());
    let group = "239.1.1.1:7".parse().unwrap();
    near.steer(&udp_flow(group, None)).unwrap();
    let from = |host, payload: &[u8]| {
        let mut frame = udp(at(host, false, 8), group, payload);
        frame[..6].copy_from_slice(&[0x01, 0x00, 0x5e, 1, 1, 1]);
        frame
    };
    // Several rounds, since only a frame that follows a returned one can take the short way.
    for round in 1..=4 {
        send(&mut neighbour, &from(NEAR, b"looped back"));
        until(|| rig.adapters().record(0).received == 2 * round - 1);
        send(&mut far, &from(FAR, b"from the wire"));
        expect_payloads(&mut near, &[b"from the wire"]);
    }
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
    let bytes = std::ptr::from_ref(near.pool().bytes(piece.buf.span()));
    let _memory = near.pool().hold_memory();
    drop(near);
    // SAFETY: the piece was never released, and its memory is held.
    assert_eq!(unsafe { &*bytes }, inbound(b"kept"));
    until(|| rig.adapters().record(0).objects == 0);
}

pub fn timestamps_need_no_clock_register(rig: Rig) {
    rig.adapters().inject(0, |faults| faults.large_pages = true);
    timestamps_follow_the_system_clock(rig);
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
    until(|| {
        near.maintain();
        is_now(stamp(&mut near))
    });
    rig.adapters()
        .inject(0, |faults| faults.clock_offset = HOUR / 4);
    assert!(is_now(stamp(&mut near) - HOUR));
    until(|| {
        near.maintain();
        is_now(stamp(&mut near))
    });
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
