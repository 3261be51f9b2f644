//! Prints, as JSON, the memory that 512 queues at 100 Gb/s really take, and their rate beside one
//! plain ring's: on the `memory` ring, and on `packet` through the interface whose index is given.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use xlio_flex::{Model, Pipeline, Stage, Transmit};
use xlio_ring::memory::{MemoryOptions, MemoryRing};
use xlio_ring::{AnyRing, Pool, Ring, RingOptions, TxFrame};

const QUEUES: usize = 512;
const BURST: usize = 64;
const ROUNDS: usize = 9;

static ALLOCATED: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it only passes the calls on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.fetch_add(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        ALLOCATED.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Idle;

impl Stage for Idle {
    fn process(&mut self, _: usize, _: &[u8], _: &mut Transmit) {}
}

/// Medians of alternating rounds. `open` gives a ring, and what empties its far end.
fn rates<R: Ring, F: FnMut()>(
    len: usize,
    bursts: usize,
    open: impl Fn() -> Result<(R, F)>,
) -> Result<Value> {
    // For nobody's address, with the EtherType for experiments.
    let mut frame = vec![2; len];
    frame[12..14].copy_from_slice(&[0x88, 0xb5]);
    let ((mut plain, mut drain_plain), (ring, mut drain_flex)) = (open()?, open()?);
    let (mut flex, mut batch) = (
        Pipeline::new(ring, &Model::new(100.0, QUEUES as u32)?)?,
        Vec::with_capacity(64),
    );
    let (mut samples, rate) = (Vec::new(), |start: Instant| {
        (bursts * BURST) as f64 / start.elapsed().as_secs_f64()
    });
    for _ in 0..ROUNDS {
        let start = Instant::now();
        for _ in 0..bursts {
            for _ in 0..BURST {
                plain
                    .transmit(&TxFrame {
                        head: &frame,
                        payload: &[],
                        offload: None,
                    })
                    .ok()
                    .context("the ring is full")?;
            }
            plain.flush();
            plain.receive(&mut batch);
            drain_plain();
        }
        let (plain, start) = (rate(start), Instant::now());
        for burst in 0..bursts {
            (0..BURST).try_for_each(|index| {
                flex.transmit()
                    .push((burst * BURST + index) % QUEUES, &frame, None)
            })?;
            flex.poll(&mut Idle, Instant::now());
            drain_flex();
        }
        samples.push((rate(start), plain));
    }
    samples.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
    let (flex, plain) = samples[ROUNDS / 2];
    Ok(json!({"bytes": len, "plain": plain, "flex": flex, "ratio": flex / plain}))
}

fn memory_link() -> Result<(MemoryRing, impl FnMut())> {
    let ((near, mut far), mut batch) = (
        MemoryRing::pair(&MemoryOptions::default()),
        Vec::with_capacity(BURST),
    );
    Ok((near, move || {
        far.receive(&mut batch);
        batch
            .drain(..)
            .for_each(|piece| far.pool_mut().release(piece.buf));
    }))
}

fn main() -> Result<()> {
    let options = RingOptions::new(
        std::env::args()
            .nth(1)
            .context("usage: flex_bench IFINDEX")?
            .parse()?,
    );
    let (ring, before) = (AnyRing::open(&options)?, ALLOCATED.load(Relaxed));
    let mut pipeline = Pipeline::new(ring, &Model::new(100.0, QUEUES as u32)?)?;
    // Whatever grows with use has done so once the pool has been full.
    for len in [256, 1024] {
        let _ = (0..).try_for_each(|index| {
            pipeline
                .transmit()
                .push(index % QUEUES, &vec![2; len], None)
        });
        while pipeline.transmit().pending() > 0 {
            pipeline.poll(&mut Idle, Instant::now());
        }
    }
    let allocated = ALLOCATED.load(Relaxed) - before;
    drop(pipeline);

    // What the socket path's pool takes for a payload, beside whole blocks of 256 bytes.
    let sockets = [64usize, 300, 1448, 65_000].map(|len| {
        let mut pool = Pool::new(Pool::MAX_BLOCK);
        let taken = pool.alloc(len).map(|buf| pool.footprint(&buf));
        json!({"bytes": len, "pool": taken, "blocks": len.next_multiple_of(256)})
    });
    let packet = || Ok((AnyRing::open(&options)?, || ()));
    let rates = json!({
        "packet": [rates(256, 500, packet)?, rates(1500, 500, packet)?],
        "memory": [rates(256, 10_000, memory_link)?, rates(1500, 5000, memory_link)?],
    });
    println!(
        "{}",
        json!({"allocated": allocated, "rates": rates, "sockets": sockets})
    );
    Ok(())
}
