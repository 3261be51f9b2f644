//! The ring and the real libmlx5 post the same generated requests, and the adapter records both.

use std::fmt::Write as _;
use std::io::Write as _;
use std::process::{Command, Stdio};
use std::ptr::NonNull;

use xlio_ring::{Offload, Ring, Transport, TxFrame};
use xlio_software_adapter::{Doorbell, compile};

use crate::Rig;
use crate::support::*;

const BLOCKS: usize = 4096;

/// The doorbell that announces `count` descriptors.
fn doorbell(rig: &Rig, count: usize) -> Doorbell {
    let is_whole = |doorbells: &[Doorbell]| {
        doorbells
            .last()
            .is_some_and(|last| last.descriptors.len() == count)
    };
    until(|| rig.adapters().look(0, |record| is_whole(&record.doorbells)));
    let mut doorbells = rig
        .adapters()
        .look(0, |record| std::mem::take(&mut record.doorbells));
    assert_eq!(doorbells.len(), 1);
    // Neither writes the padding, so it has what an earlier lap left there.
    for descriptor in &mut doorbells[0].descriptors {
        let mut end = 30 + usize::from(descriptor[29]);
        if end == 48 && descriptor[48] == 0x80 {
            end = 52 + usize::from(descriptor[51]);
        }
        descriptor[end..end.next_multiple_of(16)].fill(0);
    }
    doorbells.remove(0)
}

pub fn wqes_and_doorbells_are_libmlx5s(rig: Rig) {
    let program = compile(
        "reference",
        include_str!("mlx5_reference.c"),
        &["-libverbs"],
    )
    .unwrap();
    let mut reference = Command::new(program).stdin(Stdio::piped()).spawn().unwrap();
    let (mut input, mut ring) = (reference.stdin.take().unwrap(), rig.near());
    rig.adapters().inject(0, |faults| faults.dry = true);
    let (memory, mut random) = (noise(1 << 16), fastrand::Rng::with_seed(8));
    let (mut blocks, mut unsignaled, mut wrapped) = (0, 0, 0);

    // Until the 16-bit counter has wrapped.
    while blocks < 70_000 {
        let count = random.usize(1..=20).min(64 - unsignaled);
        let (mut lines, mut as_segmentation, mut has_pointers) = (String::new(), Vec::new(), false);
        let mut segmenting = random.usize(..=count);
        for index in 0..count {
            // libmlx5 misplaces what follows a segmentation header that wraps, and drops part of
            // a segmented payload that follows a plain send in one call.
            segmenting *= usize::from((blocks + 1) % BLOCKS != 0);
            let form = random.u8(..2) + if index < segmenting { 2 } else { 0 };
            let mut head = noise(random.usize(19..=204));
            head[12..14].copy_from_slice(&[8, 0]);
            match form {
                0 => {}
                1 => head.truncate(18),
                _ => head.resize(random.usize(54..=94), 7),
            }
            let (spans, most) = (
                if form == 0 { 0 } else { random.usize(1..=16) },
                if form == 3 { 4000 } else { 80 },
            );
            let (mut pointers, mut bufs) = (String::new(), Vec::new());
            for _ in 0..spans {
                let (bytes, key) = (
                    &memory[random.usize(..60_000)..][..random.usize(2..=most)],
                    random.u32(..),
                );
                write!(pointers, " {} {} {key}", bytes.as_ptr().addr(), bytes.len()).unwrap();
                // SAFETY: the memory outlives the ring's use of it.
                bufs.push(unsafe { ring.pool_mut().borrow(NonNull::from(bytes), key) }.unwrap());
            }
            let payload: Vec<_> = bufs.iter().map(|buf| buf.span()).collect();
            let len: usize = payload.iter().map(|span| span.len()).sum();
            let segment_size = if form == 3 {
                random.usize(1..len.min(1400)) as u16
            } else {
                0
            };
            let header_len = head.len() as u16;
            let offload = Offload::new(Transport::Tcp, false, 34, header_len, segment_size);
            let offload = (form == 3 || header_len >= 54 && random.bool()).then_some(offload);
            ring.transmit(&TxFrame::new(&head, &payload, offload))
                .unwrap();
            bufs.into_iter()
                .for_each(|buf| ring.pool_mut().release(buf));

            (has_pointers, unsignaled) = (has_pointers || spans > 0, unsignaled + 1);
            let is_last = index + 1 == count;
            let signaled = is_last && (has_pointers || unsignaled == 64);
            unsignaled *= usize::from(!signaled);
            let [checksums, signaled, is_last] =
                [offload.is_some(), signaled, is_last].map(u8::from);
            let hex: String = head.iter().map(|byte| format!("{byte:02x}")).collect();
            writeln!(
                lines,
                "{} {checksums} {signaled} {is_last} {segment_size} {hex} {spans}{pointers}",
                form.min(2)
            )
            .unwrap();
            as_segmentation.push(form == 2);
            let size = if form == 0 {
                34 + head.len()
            } else {
                (30 + head.len()).next_multiple_of(16) + 16 * spans
            };
            wrapped += usize::from(blocks % BLOCKS + size.div_ceil(64) > BLOCKS);
            blocks += size.div_ceil(64);
        }
        ring.flush();
        let ours = doorbell(&rig, count);
        poll(&mut ring);
        input.write_all(lines.as_bytes()).unwrap();
        let mut theirs = doorbell(&rig, count);

        // libmlx5 inlines a whole header only to segment, so these differ in their opcode alone.
        for (descriptor, _) in theirs
            .descriptors
            .iter_mut()
            .zip(&as_segmentation)
            .filter(|(_, differs)| **differs)
        {
            assert_eq!(std::mem::replace(&mut descriptor[3], 0x0a), 0x0e);
        }
        if as_segmentation[count - 1] {
            assert_eq!(std::mem::replace(&mut theirs.value[3], 0x0a), 0x0e);
        }
        assert_eq!(ours, theirs, "before block {blocks}");
    }
    assert!(wrapped >= 8, "only {wrapped} descriptors ran off the end");
    drop(input);
    assert!(reference.wait().unwrap().success());
}

/// A frame with one span of the pool's takes a short way, and with an empty one added, the way above.
pub fn the_fast_paths_write_the_same(rig: Rig) {
    let mut ring = rig.near();
    rig.adapters().inject(0, |faults| faults.dry = true);
    let (mut random, mut memory) = (
        fastrand::Rng::with_seed(9),
        ring.pool_mut().alloc(1300).unwrap(),
    );
    ring.pool_mut().append(&mut memory, &noise(1300));
    for _ in 0..400 {
        let mut head = noise(random.usize(30..=128));
        head[12..14].copy_from_slice(&[8, 0]);
        let offload = (head.len() >= 54 && random.bool()).then(|| {
            Offload::new(
                Transport::Tcp,
                false,
                34,
                head.len() as u16,
                random.u16(..2) * 700,
            )
        });
        for _ in 0..4 {
            let most = if random.bool() { 200 } else { 1200 };
            let span = memory
                .span()
                .slice(random.usize(..100), random.usize(..most));
            for payload in [&[span][..], &[span, span.slice(0, 0)]] {
                ring.transmit(&TxFrame::new(&head, payload, offload))
                    .unwrap();
            }
        }
        ring.flush();
        let mut descriptors = doorbell(&rig, 8).descriptors;
        for descriptor in &mut descriptors {
            // The counter, and the request for a completion.
            (descriptor[1], descriptor[2], descriptor[11]) = (0, 0, 0);
        }
        descriptors
            .chunks(2)
            .for_each(|pair| assert_eq!(pair[0], pair[1]));
        poll(&mut ring);
    }
    ring.pool_mut().release(memory);
    until_all_is_sent(&mut ring);
}
