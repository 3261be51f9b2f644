//! Data that arrived ahead of a gap, and the SACK blocks that report it (RFC 2018, RFC 2883).

use xlio_ring::Span;

use crate::store::{Arena, ByteQueue, List, Memory, NIL, Need, slice_spans};
use crate::wire::Seq;
use crate::wire::tcp::SackBlocks;

/// Most stretches of data between gaps. A segment that would make another is dropped.
const MAX_RUNS: u32 = 256;

/// Contiguous bytes. Runs are sorted, and never touch.
#[derive(Default)]
pub(crate) struct Run {
    start: Seq,
    bytes: ByteQueue,
    /// Orders runs by their last arrival.
    stamp: u32,
}

impl Run {
    fn end(&self) -> Seq {
        self.start + self.bytes.len()
    }
}

#[derive(Default)]
pub(crate) struct Reassembly {
    list: List,
    runs: u32,
    stamp: u32,
    /// Where the stream ends, if the FIN came early.
    pub fin: Option<Seq>,
    /// Bytes that came twice, to report once.
    pub duplicate: Option<(Seq, Seq)>,
}

impl Reassembly {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// Stores the first `len` bytes of `data`, which belong at `start`. False if any were dropped.
    pub fn insert(
        &mut self,
        arena: &mut Arena<Run>,
        memory: &mut Memory<'_>,
        start: Seq,
        data: &[Span],
        len: u32,
        lend: bool,
    ) -> bool {
        let end = start + len;
        // Most segments extend the last run.
        let (before, mut node) = match arena.get(self.list.tail) {
            Some(last) if start.within(last.start, last.end()) => (NIL, self.list.tail),
            _ => {
                let passed = arena
                    .iter(self.list.head)
                    .take_while(|(_, run)| run.end() < start);
                let before = passed.last().map_or(NIL, |(node, _)| node);
                (
                    before,
                    if before == NIL {
                        self.list.head
                    } else {
                        arena.next(before)
                    },
                )
            }
        };
        let next_start = arena.get(node).map(|run| run.start);
        let fresh = next_start.is_none_or(|next| start < next);
        if fresh {
            if self.runs >= MAX_RUNS && next_start.is_none_or(|next| end < next) {
                return false;
            }
            node = arena.insert(
                &mut self.list,
                before,
                Run {
                    start,
                    ..Run::default()
                },
            );
            self.runs += 1;
        }
        self.stamp = self.stamp.wrapping_add(1);
        let run = &mut arena[node];
        run.stamp = self.stamp;
        if start < run.end() {
            self.duplicate = Some((start, end.min(run.end())));
        }
        let (skip, wanted) = (run.end() - start, end.beyond(run.end()));
        let mut spans = slice_spans(data.iter().copied(), skip as usize, wanted as usize);
        let stored =
            spans.all(|span| run.bytes.take(memory, span, Need::Optional, lend) == span.len());
        if run.bytes.is_empty() {
            self.remove(arena, before);
            return false;
        }
        let mut joined = std::mem::take(run);
        while let Some(next) = self.take_if_reached(arena, memory, node, joined.end()) {
            joined.bytes.append(memory, next, lend);
        }
        arena[node] = joined;
        stored
    }

    /// The stored bytes that continue the stream from `next`.
    pub fn take(
        &mut self,
        arena: &mut Arena<Run>,
        memory: &mut Memory<'_>,
        next: Seq,
    ) -> Option<ByteQueue> {
        self.take_if_reached(arena, memory, NIL, next)
    }

    /// Removes the run behind `before` if it starts by `reached`, less the bytes before that.
    fn take_if_reached(
        &mut self,
        arena: &mut Arena<Run>,
        memory: &mut Memory<'_>,
        before: u32,
        reached: Seq,
    ) -> Option<ByteQueue> {
        let node = if before == NIL {
            self.list.head
        } else {
            arena.next(before)
        };
        arena.get(node).filter(|run| run.start <= reached)?;
        let mut run = self.remove(arena, before)?;
        if run.start < reached {
            self.duplicate
                .get_or_insert((run.start, reached.min(run.end())));
            run.bytes.advance(memory, reached - run.start);
        }
        Some(run.bytes)
    }

    fn remove(&mut self, arena: &mut Arena<Run>, before: u32) -> Option<Run> {
        let run = arena.remove(&mut self.list, before)?;
        self.runs -= 1;
        Some(run)
    }

    /// Whether an acknowledgment has anything to report.
    #[inline]
    pub fn has_blocks(&self) -> bool {
        !self.is_empty() || self.fin.is_some() || self.duplicate.is_some()
    }

    /// The duplicate, then the runs that changed last (RFC 2018 section 4, RFC 2883 section 4).
    pub fn blocks(&self, arena: &Arena<Run>, limit: usize) -> SackBlocks {
        let mut blocks: SackBlocks = self.duplicate.into_iter().collect();
        let age = |run: &Run| self.stamp.wrapping_sub(run.stamp);
        let mut newer_than = 0;
        let mut lone_fin = self.fin;
        while blocks.len() < limit {
            let runs = arena.iter(self.list.head).map(|(_, run)| run);
            let Some(run) = runs
                .filter(|run| age(run) >= newer_than)
                .min_by_key(|run| age(run))
            else {
                blocks.extend(lone_fin.map(|fin| (fin, fin + 1)));
                break;
            };
            let fin = lone_fin.take_if(|fin| *fin == run.end());
            blocks.push((run.start, run.end() + u32::from(fin.is_some())));
            newer_than = age(run).saturating_add(1);
        }
        blocks
    }

    pub fn clear(&mut self, arena: &mut Arena<Run>, memory: &mut Memory<'_>) {
        while let Some(mut run) = self.remove(arena, NIL) {
            run.bytes.clear(memory);
        }
        self.fin = None;
    }
}

#[cfg(test)]
mod tests {
    use xlio_ring::OwnedPool;

    use super::*;

    #[test]
    fn it_agrees_with_a_flag_for_each_byte() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut pool, mut chunks, arena) = (
                OwnedPool::new(1 << 24),
                Arena::default(),
                &mut Arena::default(),
            );
            let memory = &mut Memory {
                pool: &mut pool,
                chunks: &mut chunks,
            };
            let (mut reassembly, base) = (Reassembly::default(), Seq(u32::MAX - 999));
            let stream: Vec<u8> = (0..4000).map(|_| rng.u8(..)).collect();
            let (mut held, mut next) = ([false; 4001], 0);
            while next < 3900 {
                let start = rng.usize(next + 1..4000);
                let end = (start + 1 + (rng.usize(..1500) >> rng.u32(..8))).min(4000);
                let mut frame = memory.pool.alloc(end - start).unwrap();
                memory.pool.append(&mut frame, &stream[start..end]);
                let (span, cut) = (frame.span(), rng.usize(..=end - start));
                let data = [span.slice(0, cut), span.slice(cut, usize::MAX)];
                let (seq, len) = (base + start as u32, span.len() as u32);
                assert!(reassembly.insert(arena, memory, seq, &data, len, rng.bool()));
                memory.pool.release(frame);
                assert_eq!(
                    reassembly.duplicate.take().is_some(),
                    held[start..end].contains(&true)
                );
                held[start..end].fill(true);

                let blocks = reassembly.blocks(arena, 4);
                let runs = held[next..]
                    .split(|held| !held)
                    .filter(|run| !run.is_empty());
                assert_eq!(blocks.len(), runs.count().min(4));
                assert!(blocks[0].0 <= base + start as u32 && base + end as u32 <= blocks[0].1);
                for (from, to) in blocks
                    .iter()
                    .map(|&(from, to)| ((from - base) as usize, (to - base) as usize))
                {
                    assert!(!held[from - 1] && !held[from..to].contains(&false) && !held[to]);
                }

                next += rng.usize(..60);
                while let Some(mut bytes) = reassembly.take(arena, memory, base + next as u32) {
                    assert!(
                        bytes.to_vec(memory.pool, memory.chunks)
                            == stream[next..][..bytes.len() as usize]
                    );
                    next += bytes.len() as usize;
                    bytes.clear(memory);
                }
                assert!(!held[next]);
                held[..next].fill(false);
                reassembly.duplicate = None;
            }
            reassembly.clear(arena, memory);
            assert_eq!(pool.in_use(), 0);
        }
    }
}
