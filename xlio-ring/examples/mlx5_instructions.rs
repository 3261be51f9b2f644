//! Posts and polls on an `mlx5` ring inside functions called `measured_*`, for callgrind to count.
//!
//! `cargo xtask bench mlx5` runs it, with an interface's index and address, a payload's size and the
//! frames in a burst. The frames go to the same address, so the adapter loops them back.

use std::net::SocketAddr;
use std::time::Duration;

use xlio_ring::{AnyRing, Backend, Flow, Offload, Ring, RingOptions, RxPiece, Transport, TxFrame};

const ROUNDS: usize = 256;

#[inline(never)]
#[unsafe(no_mangle)]
fn measured_post(ring: &mut AnyRing, frames: &[TxFrame<'_>]) {
    for frame in frames {
        assert!(ring.transmit(frame).is_ok());
    }
    ring.flush();
}

#[inline(never)]
#[unsafe(no_mangle)]
fn measured_poll(ring: &mut AnyRing, batch: &mut Vec<RxPiece>) {
    ring.receive(batch);
}

/// Frees what was sent. Nothing arrives on this ring.
#[inline(never)]
#[unsafe(no_mangle)]
fn measured_reap(ring: &mut AnyRing, batch: &mut Vec<RxPiece>) {
    ring.receive(batch);
    // Or the compiler makes one function of this and the last.
    std::hint::black_box(());
}

#[inline(never)]
#[unsafe(no_mangle)]
fn measured_refill(ring: &mut AnyRing, batch: &mut Vec<RxPiece>) {
    batch
        .drain(..)
        .for_each(|piece| ring.pool_mut().release(piece.buf));
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [index, mac, size, burst] = &arguments[..] else {
        return Err("usage: mlx5_instructions IFINDEX MAC PAYLOAD BURST".into());
    };
    let mac = mac
        .split(':')
        .map(|byte| u8::from_str_radix(byte, 16))
        .collect::<Result<Vec<_>, _>>()?;
    let (size, burst): (usize, usize) = (size.parse()?, burst.parse()?);
    let mut options = RingOptions::new(index.parse()?);
    options.backend = Some(Backend::Mlx5);
    let (mut sender, mut receiver) = (AnyRing::open(&options)?, AnyRing::open(&options)?);
    let local = SocketAddr::from(([198, 19, 0, 2], 9));
    receiver.steer(&Flow {
        transport: Transport::Tcp,
        local,
        remote: None,
    })?;

    let [high, low] = (40 + size as u16).to_be_bytes();
    let ip = [
        0x45, 0, high, low, 0, 0, 0, 0, 1, 6, 0, 0, 198, 19, 0, 1, 198, 19, 0, 2,
    ];
    let tcp = [9, 9, 0, 0, 0, 0, 0x5010, 0, 0, 0].map(u16::to_be_bytes);
    let head = [&mac[..], &mac, &[8, 0], &ip, tcp.as_flattened()].concat();
    let mut payload = sender.pool_mut().alloc(size).ok_or("no memory")?;
    sender.pool_mut().append(&mut payload, &vec![7; size]);
    let offload = Offload::new(Transport::Tcp, false, 34, 54, 0);
    let spans = [payload.span()];
    let frame = TxFrame::new(&head, &spans, Some(offload));

    let (frames, mut batch, mut polled) = (vec![frame; burst], Vec::with_capacity(64), 0);
    for round in 0..=ROUNDS {
        // The first round registers memory, and grows the pool's records.
        if round == 0 {
            frames.iter().for_each(|frame| _ = sender.transmit(frame));
            sender.flush();
        } else {
            measured_post(&mut sender, &frames);
        }
        std::thread::sleep(Duration::from_millis(5));
        if round > 0 {
            measured_poll(&mut receiver, &mut batch);
            polled += batch.len();
        }
        while batch.len() < burst {
            receiver.receive(&mut batch);
        }
        if round == 0 {
            sender.receive(&mut batch);
            batch
                .drain(..)
                .for_each(|piece| receiver.pool_mut().release(piece.buf));
        } else {
            measured_reap(&mut sender, &mut batch);
            measured_refill(&mut receiver, &mut batch);
        }
    }
    println!("post={} poll={polled}", ROUNDS * burst);
    Ok(())
}
