//! Settings, kinds of adapter, and faults.

use super::*;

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
        near.transmit(&TxFrame::new(head, &[buf.span()], None))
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
    near.maintain();
    assert_eq!(moderation(), (2, 900));
    near.maintain();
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

pub fn completion_queues_are_spread_over_the_vectors(rig: Rig) {
    let _rings = [(); 4].map(|()| rig.near());
    let mut vectors = rig.adapters().record(0).vectors;
    vectors.sort();
    assert!(vectors.into_iter().eq(0..xlio_software_adapter::VECTORS));
}

pub fn memory_that_cannot_be_pinned_is_sent_through_bounce_buffers(rig: Rig) {
    let (mut far, mut near) = (listening(rig.far(), FAR), rig.near());
    near.rules().prepare_to_drop_privileges().unwrap();
    rig.adapters().inject(0, |faults| {
        faults.refuse = Some((Operation::Register, libc::ENOMEM))
    });
    // These use up what is registered.
    let _held = [2048, Pool::MAX_BLOCK].map(|size| [(); 40].map(|()| near.pool_mut().alloc(size)));
    for round in 0..60 {
        let payloads: Vec<_> = (0..20)
            .map(|index| noise(300 + 17 * round + index))
            .collect();
        payloads
            .iter()
            .for_each(|payload| queue_offloaded(&mut near, &outbound(payload), 0));
        near.flush();
        expect_payloads(
            &mut far,
            &payloads.iter().map(Vec::as_slice).collect::<Vec<_>>(),
        );
        poll(&mut near);
    }
    assert!(near.failure().is_none() && near.stats().tx_drops == 0);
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
