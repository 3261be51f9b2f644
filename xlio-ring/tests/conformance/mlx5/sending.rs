//! The send queue.

use super::*;

/// Lengths that share no factor with the queue's start each form at every distance from its end.
pub fn every_form_of_wqe_wraps(rig: Rig) {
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

pub fn the_fast_paths_never_overrun_the_queue(rig: Rig) {
    for len in [64, 1000] {
        let (mut near, frame) = (rig.near(), outbound(&noise(len)));
        let (head, data) = frame.split_at(frame.len() - len);
        let mut memory = near.pool_mut().alloc(len).unwrap();
        near.pool_mut().append(&mut memory, data);
        let spans = [memory.span()];
        let frame = TxFrame::new(head, &spans, None);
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
