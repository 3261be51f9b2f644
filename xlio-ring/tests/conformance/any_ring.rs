//! What holds for any two connected rings. The first is the far one, and sends.

use std::io::ErrorKind;

use xlio_ring::{Offload, Ring, Span, Transport, TxError, TxFrame};

use crate::link::{FAR, GHOST};
use crate::support::*;

pub fn frames_arrive_whole_and_in_order<R: Ring>((mut far, mut near): (R, R)) {
    let (from, to) = (at(FAR, false, 1), at(GHOST, false, 2));
    near.steer(&udp_flow(to, None)).unwrap();
    // Enough to wrap every queue, in batches that overfill the transmit queue.
    for _ in 0..12 {
        let frames: Vec<_> = (0..=1472)
            .step_by(4)
            .map(|len| udp(from, to, &noise(len)))
            .collect();
        for head in &frames {
            far.transmit(&TxFrame::new(head, &[], None)).unwrap();
        }
        far.flush();
        let arrived = expect(&mut near, frames.len());
        assert!(arrived.iter().map(|frame| &frame.bytes).eq(&frames));
        assert!(arrived.iter().all(|frame| frame.segment_size == 0));
    }
    assert_eq!(near.pool().in_use(), 0);
    until_all_is_sent(&mut far);
}

pub fn checksums_are_finished<R: Ring>((mut far, mut near): (R, R)) {
    for ipv6 in [false, true] {
        let (from, to) = (at(FAR, ipv6, 1), at(GHOST, ipv6, 2));
        near.steer(&udp_flow(to, None)).unwrap();
        near.steer(&tcp_flow(to, from)).unwrap();
        for payload in [0, 1, 64, 457, 1001, 1400].map(noise) {
            queue_offloaded(&mut far, &udp(from, to, &payload), 0);
            queue_offloaded(&mut far, &tcp(from, to, 1, 1, &payload), 1400);
            far.flush();
            expect_payloads(&mut near, &[&payload, &payload]);
        }
    }
}

pub fn large_frames_are_segmented<R: Ring>(rings: (R, R)) {
    segment_behind(&[], rings);
}

/// With a priority tag, which leaves the frames on the link's own network.
pub fn tagged_frames_are_segmented<R: Ring>(rings: (R, R)) {
    segment_behind(&[0x81, 0x00, 0x20, 0x00], rings);
}

fn segment_behind<R: Ring>(tag: &[u8], (mut far, mut near): (R, R)) {
    for ipv6 in [false, true] {
        let (from, to) = (at(FAR, ipv6, 1), at(GHOST, ipv6, 2));
        near.steer(&tcp_flow(to, from)).unwrap();
        let largest = far.capabilities().max_tso - if ipv6 { 60 } else { 40 };
        // Small frames between large ones, and sequence numbers that wrap.
        let (first, mut sent) = (u32::MAX - 70_000, Vec::new());
        for payload in [10, 1401, 20, largest, 2800, 30, 20_001, 40].map(noise) {
            let sequence = first.wrapping_add(sent.len() as u32);
            let frame = tcp(from, to, sequence, 1, &payload);
            queue_offloaded(&mut far, &[&frame[..12], tag, &frame[12..]].concat(), 1400);
            sent.extend(payload);
        }
        // The ring holds its own references: this must not land on a queued payload.
        let mut other = far.pool_mut().alloc(usize::MAX).unwrap();
        far.pool_mut().append(&mut other, &[0; 1 << 16]);
        far.flush();
        far.pool_mut().release(other);

        let mut arrived = Vec::<u8>::new();
        until(|| {
            for frame in poll(&mut near) {
                assert_eq!(
                    frame.tcp().sequence_number,
                    first.wrapping_add(arrived.len() as u32)
                );
                assert!(matches!(frame.segment_size, 0 | 1400));
                arrived.extend(frame.payload());
            }
            arrived.len() >= sent.len()
        });
        assert!(arrived == sent);
    }
    until_all_is_sent(&mut far);
}

pub fn held_pieces_do_not_stall<R: Ring>((mut far, mut near): (R, R)) {
    let (from, to) = (at(FAR, false, 1), at(GHOST, false, 2));
    near.steer(&udp_flow(to, None)).unwrap();
    let frame = |number: usize| udp(from, to, &number.to_be_bytes().repeat(100));
    for _ in 0..2 {
        let mut held = Vec::with_capacity(5100);
        for number in 0..5000 {
            send(&mut far, &frame(number));
            until(|| {
                near.receive(&mut held);
                held.len() > number
            });
        }
        for (number, piece) in held.into_iter().enumerate() {
            assert_eq!(near.pool().bytes(piece.buf.span()), frame(number));
            near.pool_mut().release(piece.buf);
        }
        assert_eq!(near.pool().in_use(), 0);
    }
}

pub fn bad_frames_are_refused<R: Ring>((mut far, _): (R, R)) {
    let spans = vec![Span::default(); far.capabilities().max_tx_spans + 1];
    let mut refusal = |len, payload, offload| {
        far.transmit(&TxFrame::new(&vec![0; len], payload, offload))
            .unwrap_err()
    };
    let good = Offload::new(Transport::Tcp, false, 34, 54, 1000);
    assert_eq!(refusal(60, &spans, None), TxError::TooLarge);
    assert_eq!(refusal(70_000, &[], None), TxError::TooLarge);
    assert_eq!(
        refusal(
            3000,
            &[],
            Some(Offload::new(Transport::Udp, false, 34, 54, 1000))
        ),
        TxError::TooLarge
    );
    assert_eq!(refusal(13, &[], None), TxError::Malformed);
    assert_eq!(refusal(53, &[], Some(good)), TxError::Malformed);
    assert_eq!(
        refusal(
            60,
            &[],
            Some(Offload::new(Transport::Tcp, true, 34, 54, 1000))
        ),
        TxError::Malformed
    );
    assert_eq!(
        refusal(
            60,
            &[],
            Some(Offload::new(Transport::Tcp, false, 40, 54, 1000))
        ),
        TxError::Malformed
    );
}

pub fn steering_is_counted<R: Ring>((mut far, mut near): (R, R)) {
    let (from, to) = (at(FAR, true, 1), at(GHOST, true, 2));
    let flow = udp_flow(to, Some(from));
    near.steer(&flow).unwrap();
    near.steer(&flow).unwrap();
    near.unsteer(&flow).unwrap();
    send(&mut far, &udp(from, to, b"still steered"));
    expect_payloads(&mut near, &[b"still steered"]);
    near.unsteer(&flow).unwrap();
    assert_eq!(near.unsteer(&flow).unwrap_err().kind(), ErrorKind::NotFound);
}
