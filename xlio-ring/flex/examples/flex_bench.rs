//! Prints, as JSON, the memory that 512 queues at 100 Gb/s really take, and their rate beside one
//! plain ring's: on the `memory` ring, and on `packet` through the interface whose index is given.
//! It also compares their pool with the one that sockets use, in what it holds and in speed.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use xlio_flex::{Model, Pipeline, Stage, Transmit};
use xlio_ring::memory::{MemoryOptions, MemoryRing};
use xlio_ring::{AnyRing, Buf, OwnedPool, Ring, RingOptions, TxFrame};

const QUEUES: usize = 512;
const BURST: usize = 64;
const HEADERS: usize = 54;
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
    let mut waiting: [Buf; BURST] = std::array::from_fn(|_| Buf::default());
    for _ in 0..ROUNDS {
        let start = Instant::now();
        for _ in 0..bursts {
            for _ in 0..BURST {
                plain
                    .transmit(&TxFrame::new(&frame, &[], None))
                    .ok()
                    .context("the ring is full")?;
            }
            plain.flush();
            plain.receive(&mut batch);
            drain_plain();
        }
        let (direct, start) = (rate(start), Instant::now());
        // As a socket sends: the payload waits in the ring's pool.
        for _ in 0..bursts {
            let (head, payload) = frame.split_at(HEADERS);
            for buf in &mut waiting {
                *buf = (plain.pool_mut().store_if_plenty(payload)).context("the pool is full")?;
            }
            for buf in waiting.iter_mut().map(std::mem::take) {
                let sent = plain.transmit(&TxFrame::new(head, &[buf.span()], None));
                plain.pool_mut().release(buf);
                sent.ok().context("the ring is full")?;
            }
            plain.flush();
            plain.receive(&mut batch);
            drain_plain();
        }
        let (pooled, start) = (rate(start), Instant::now());
        for burst in 0..bursts {
            (0..BURST).try_for_each(|index| {
                flex.transmit()
                    .push((burst * BURST + index) % QUEUES, &frame, None)
            })?;
            flex.poll(&mut Idle, Instant::now());
            drain_flex();
        }
        samples.push([rate(start), direct, pooled]);
    }
    let mut median = |of: fn(&[f64; 3]) -> f64| {
        samples.sort_by(|a, b| of(a).total_cmp(&of(b)));
        of(&samples[ROUNDS / 2])
    };
    Ok(json!({
        "bytes": len,
        "flex": median(|[flex, ..]| *flex),
        "plain": median(|[_, plain, _]| *plain),
        "ratio": median(|[flex, plain, _]| flex / plain),
        "pooled_ratio": median(|[flex, _, pooled]| flex / pooled),
    }))
}

/// How many payloads the blocks for 100 Gb/s hold, and the socket path's pool in as many bytes.
fn capacities(len: usize) -> Result<Value> {
    const BLOCK_BYTES: usize = 2441 * 256;
    // A queue for each, so that none is held to its share.
    let (mut transmit, payload) = (Transmit::new(&Model::new(100.0, 4096)?), vec![2; len]);
    let blocks = (0..).take_while(|&queue| transmit.push(queue, &payload, None).is_ok());
    let mut pool = OwnedPool::new(BLOCK_BYTES);
    let held = std::iter::from_fn(|| pool.alloc(len)).count();
    Ok(json!({"bytes": len, "pool": held, "blocks": blocks.count()}))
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

    let sockets = [64, 300, 1448, 9000]
        .into_iter()
        .map(capacities)
        .collect::<Result<Vec<_>>>()?;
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
