//! The software adapter fetches from the bus view, and must find what a plain ring carries.

use std::time::Instant;

use etherparse::PacketBuilder;
use xlio_flex::{Bus, Model, Pipeline, Transmit};
use xlio_ring::checksum::Checksum;
use xlio_ring::memory::{MemoryOptions, MemoryRing};
use xlio_ring::{Offload, Ring, Transport, TxFrame};
use xlio_software_adapter::{self as adapter, CompletionQueue, Faults, SendQueue};

use crate::queues::{Idle, arrivals};

const QUEUES: u16 = 6;

struct Slot(Bus);

impl adapter::Bus for Slot {
    fn read(&mut self, address: u64, bytes: &mut [u8]) -> bool {
        // In two odd parts, since any address must do.
        let (front, back) = bytes.split_at_mut(bytes.len() / 3);
        self.0.read(address, front) && self.0.read(address + front.len() as u64, back)
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> bool {
        self.0.write(address, bytes)
    }

    fn permits(&self, _: u32, key: u32, _: std::ops::Range<u64>, writing: bool) -> bool {
        key == Bus::KEY && !writing
    }
}

fn attach(bus: &Bus) -> (Vec<SendQueue>, CompletionQueue) {
    let queue = |index| {
        let (ring, record) = bus.addresses(index);
        SendQueue::new(index.into(), 0, ring, bus.entries(), record)
    };
    (
        (0..QUEUES).map(queue).collect(),
        CompletionQueue::new(Bus::COMPLETIONS, bus.entries(), Bus::COMPLETION_RECORD),
    )
}

/// Its first byte is its queue.
fn frame(queue: u16, random: &mut fastrand::Rng) -> (Vec<u8>, Option<Offload>) {
    let most = [200, 200, 200, 1500, 1500, 16_384 - 42][random.usize(..6)];
    let mut payload = vec![
        0;
        if random.u8(..8) == 0 {
            random.usize(..=most)
        } else {
            random.usize(..300)
        }
    ];
    random.fill(&mut payload);
    let (mut frame, from, to) = (Vec::new(), [198, 18, 0, 1], [198, 18, 0, 2]);
    PacketBuilder::ethernet2([2; 6], [queue as u8; 6])
        .ipv4(from, to, 64)
        .udp(1, 2)
        .write(&mut frame, &payload)
        .unwrap();
    let offload = random.bool().then(|| {
        let sum = Checksum::pseudo_header(from.into(), to.into(), 17, 8 + payload.len() as u32);
        frame[40..42].copy_from_slice(&sum.fold().to_be_bytes());
        Offload::new(Transport::Udp, false, 34, 42, 0)
    });
    (frame, offload)
}

#[test]
fn the_bus_and_a_pipeline_carry_what_a_plain_ring_does() {
    // In the last, a queue's 16-bit positions wrap.
    for (seed, gbps, steps) in [(1, 1.0, 3000), (2, 100.0, 3000), (3, 10.0, 25_000)] {
        let (model, mut random) = (
            Model::new(gbps, QUEUES.into()).unwrap(),
            fastrand::Rng::with_seed(seed),
        );
        let [(mut plain, mut plain_peer), (ring, mut piped_peer)] =
            [(); 2].map(|()| MemoryRing::pair(&MemoryOptions::default()));
        let (mut pipeline, mut slot) = (
            Pipeline::new(ring, &model).unwrap(),
            Slot(Bus::new(Transmit::new(&model))),
        );
        let (mut senders, mut completions) = attach(&slot.0);
        let [mut expected, mut piped, mut fetched] = [(); 3].map(|()| Vec::new());
        for step in 0..=steps {
            for _ in 0..random.u8(..12) {
                let queue = random.u16(..3 * QUEUES).saturating_sub(2 * QUEUES);
                let (frame, offload) = frame(queue, &mut random);
                if slot
                    .0
                    .transmit()
                    .push(queue.into(), &frame, offload)
                    .is_ok()
                {
                    plain.transmit(&TxFrame::new(&frame, &[], offload)).unwrap();
                    while pipeline
                        .transmit()
                        .push(queue.into(), &frame, offload)
                        .is_err()
                    {
                        pipeline.poll(&mut Idle, Instant::now());
                    }
                }
            }
            plain.flush();
            if random.bool() || step == steps {
                pipeline.poll(&mut Idle, Instant::now());
                while let Some((queue, doorbell)) = slot.0.next_doorbell() {
                    assert_eq!(doorbell[4..], [0, 0, queue as u8, 4]);
                    senders[usize::from(queue)].ring(&mut slot).unwrap();
                }
            }
            for sender in &mut senders {
                for _ in 0..if step == steps {
                    usize::MAX
                } else {
                    random.usize(..14)
                } {
                    let Some(sent) =
                        sender.step(&mut slot, &mut completions, &mut Faults::default())
                    else {
                        break;
                    };
                    assert_eq!(sent.violation, None);
                    fetched.extend(sent.packets);
                }
            }
            expected.extend(arrivals(&mut plain_peer));
            piped.extend(arrivals(&mut piped_peer));
        }
        for frames in [&mut expected, &mut piped, &mut fetched] {
            frames.sort_by_key(|frame| frame[0]);
        }
        assert!(expected == fetched && expected == piped, "seed {seed}");
        assert!(expected.iter().filter(|frame| frame[0] == 0).count() > 3 * steps);
        assert_eq!(
            (slot.0.transmit().pending(), pipeline.transmit().pending()),
            (0, 0)
        );
    }
}

#[test]
fn errors_are_reported_and_stray_accesses_refused() {
    let mut slot = Slot(Bus::new(Transmit::new(
        &Model::new(1.0, QUEUES.into()).unwrap(),
    )));
    let (mut senders, mut completions) = attach(&slot.0);
    let ((ring, _), mut descriptor) = (slot.0.addresses(2), [1; 64]);
    assert_eq!(
        [(); 2].map(|()| slot.0.transmit().push_reported(2, &[7; 60], None)),
        [Ok(0), Ok(1)]
    );
    assert!(slot.0.read(ring, &mut descriptor) && descriptor == [0; 64]);
    assert!(!slot.0.write(Bus::COMPLETIONS, &[0; 64]) && !slot.0.write(ring, &[0]));
    slot.0.next_doorbell().unwrap();
    assert!(slot.0.read(ring, &mut descriptor));
    let data = u64::from_be_bytes(descriptor[56..].try_into().unwrap());
    assert!(slot.0.read(data, &mut [0; 42]) && !slot.0.read(data, &mut [0; 43]));
    assert!(
        [0, u64::MAX, slot.0.addresses(QUEUES).0]
            .iter()
            .all(|&address| !slot.0.read(address, &mut [0]))
    );

    senders[2].ring(&mut slot).unwrap();
    for (failing_sends, syndrome) in [(0, 0), (1, 4)] {
        senders[2]
            .step(
                &mut slot,
                &mut completions,
                &mut Faults {
                    failing_sends,
                    ..Faults::default()
                },
            )
            .unwrap();
        let done = slot.0.transmit().next_completion().unwrap();
        assert_eq!(
            (done.queue, done.position, done.syndrome),
            (2, failing_sends as u16, syndrome)
        );
    }
    assert!(!slot.0.read(data, &mut [0]));
}
