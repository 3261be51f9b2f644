//! A queue of bytes that lie in the ring's pool.

use std::io::IoSliceMut;

use xlio_ring::{Buf, Pool, Span};

use super::{Arena, List, NIL};

/// The block that small payloads are packed into. It bounds the room wasted behind one.
pub(crate) const PACKED: usize = 2048;

pub(crate) type Chunks = Arena<Buf>;

/// How far a queue may draw the pool down. The ring must always be left room to receive, or no
/// acknowledgment could ever free anything.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Need {
    /// Until the pool is low.
    Optional,
    /// Bytes inside a window that we offered, and the first of a send queue: until two large
    /// frames are left.
    Promised,
    /// Bytes that a reader waits for: until one jumbo frame is left. They outrank all that is sent,
    /// or two hosts with full send queues would wait for each other for ever.
    Essential,
}

pub(crate) struct Memory<'a> {
    pub pool: &'a mut Pool,
    pub chunks: &'a mut Chunks,
}

impl Memory<'_> {
    #[inline(always)]
    fn alloc(&mut self, size: usize, need: Need) -> Option<Buf> {
        if let Some(buf) = self.pool.alloc(size) {
            if !self.pool.is_low() {
                return Some(buf);
            }
            self.pool.release(buf);
        }
        self.alloc_scarce(size, need)
    }

    #[cold]
    fn alloc_scarce(&mut self, size: usize, need: Need) -> Option<Buf> {
        let buf = self.pool.alloc(size.min(PACKED))?;
        let allowed = !self.pool.is_low()
            || match need {
                Need::Optional => false,
                Need::Promised => self.has_spare(2, Pool::MAX_BLOCK),
                Need::Essential => self.has_spare(1, 16 << 10),
            };
        if allowed {
            return Some(buf);
        }
        self.pool.release(buf);
        None
    }

    fn has_spare(&mut self, frames: u32, size: usize) -> bool {
        let Some(buf) = self.pool.alloc(size) else {
            return false;
        };
        let enough = frames == 1 || self.has_spare(frames - 1, size);
        self.pool.release(buf);
        enough
    }

    /// Whether a push of this need would take anything.
    pub fn can_take(&mut self, need: Need) -> bool {
        self.alloc(PACKED, need)
            .map(|buf| self.pool.release(buf))
            .is_some()
    }
}

/// `len` bytes of `spans` from `skip` on, without empty spans.
#[inline]
pub(crate) fn slice_spans(
    spans: impl IntoIterator<Item = Span>,
    mut skip: usize,
    mut len: usize,
) -> impl Iterator<Item = Span> {
    let mut spans = spans.into_iter();
    std::iter::from_fn(move || {
        while len > 0 {
            let span = spans.next()?;
            let part = span.slice(skip, len);
            skip = skip.saturating_sub(span.len());
            len -= part.len();
            if !part.is_empty() {
                return Some(part);
            }
        }
        None
    })
}

/// Copies as much of `spans` as fits, and says how much that was.
pub(crate) fn scatter(
    pool: &Pool,
    mut spans: impl Iterator<Item = Span>,
    into: &mut [IoSliceMut<'_>],
) -> u32 {
    let (mut from, mut done): (&[u8], _) = (&[], 0);
    for buffer in into {
        let mut to = &mut buffer[..];
        while !to.is_empty() {
            if from.is_empty() {
                let Some(span) = spans.next() else {
                    return done;
                };
                from = pool.bytes(span);
            }
            let count = to.len().min(from.len());
            let (now, later) = to.split_at_mut(count);
            now.copy_from_slice(&from[..count]);
            (to, from, done) = (later, &from[count..], done + count as u32);
        }
    }
    done
}

/// A chunk after the first, and where in the queue it starts. It means nothing while that is 0.
#[derive(Clone, Copy, Debug, Default)]
struct Cursor {
    node: u32,
    offset: u32,
}

#[derive(Default)]
pub(crate) struct ByteQueue {
    /// The first chunk is kept here, because it is usually the only one. No chunk is empty,
    /// but an empty queue has a handle that holds nothing.
    first: Buf,
    rest: List,
    len: u32,
    /// Where the last [`Self::seek`] ended.
    cursor: Cursor,
}

impl ByteQueue {
    #[inline]
    pub fn len(&self) -> u32 {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first chunk.
    #[inline]
    pub fn front(&self) -> Span {
        self.first.span()
    }

    /// Whether the first chunk is all of it.
    #[inline(always)]
    pub fn is_whole(&self) -> bool {
        self.rest.is_empty()
    }

    /// Gives an empty queue its first chunk.
    #[inline(always)]
    pub fn start(&mut self, buf: Buf) {
        (self.len, self.first) = (buf.len() as u32, buf);
    }

    /// Empties a queue that [is whole](Self::is_whole).
    #[inline(always)]
    pub fn take_whole(&mut self) -> Buf {
        self.len = 0;
        std::mem::take(&mut self.first)
    }

    #[inline]
    fn last<'a>(&'a mut self, chunks: &'a mut Chunks) -> &'a mut Buf {
        chunks.get_mut(self.rest.tail).unwrap_or(&mut self.first)
    }

    /// Copies in as much of `data` as memory allows. `expected` bytes are about to be pushed in all.
    #[inline(always)]
    pub fn write(
        &mut self,
        memory: &mut Memory<'_>,
        data: &[u8],
        expected: usize,
        need: Need,
    ) -> usize {
        if !self.is_empty() || !(1..=PACKED).contains(&expected) || data.is_empty() {
            return self.write_chunks(memory, data, expected, need);
        }
        let Some(mut buf) = memory.alloc(expected, Need::Promised) else {
            return 0;
        };
        let done = memory.pool.append(&mut buf, data);
        (self.first, self.len) = (buf, done as u32);
        done
    }

    #[inline(never)]
    fn write_chunks(
        &mut self,
        memory: &mut Memory<'_>,
        data: &[u8],
        expected: usize,
        need: Need,
    ) -> usize {
        let mut done = memory.pool.append(self.last(memory.chunks), data);
        self.len += done as u32;
        while done < data.len() {
            // Blocks grow with the queue, so that a TSO frame needs few spans.
            let size = (expected - done).max(self.len as usize);
            let need = if self.is_empty() {
                Need::Promised
            } else {
                need
            };
            let Some(mut buf) = memory.alloc(size, need) else {
                break;
            };
            done += memory.pool.append(&mut buf, &data[done..]);
            self.push(memory, buf);
        }
        done
    }

    /// Takes as much of a received span as memory allows: by reference if that pins little
    /// besides, or if `lend` insists, and otherwise packed. The span is not empty.
    #[inline(always)]
    pub fn take(&mut self, memory: &mut Memory<'_>, span: Span, need: Need, lend: bool) -> usize {
        let buf = memory.pool.retain(span);
        let footprint = memory.pool.footprint(&buf);
        let thrifty = (self.is_empty() && footprint <= PACKED) || footprint <= 4 * span.len();
        if (thrifty || lend) && !memory.pool.is_low() {
            self.push(memory, buf);
            return span.len();
        }
        memory.pool.release(buf);
        self.pack(memory, span, need)
    }

    #[inline(never)]
    fn pack(&mut self, memory: &mut Memory<'_>, span: Span, mut need: Need) -> usize {
        let mut done = memory.pool.append_span(self.last(memory.chunks), span);
        self.len += done as u32;
        while done < span.len() {
            let rest = span.slice(done, usize::MAX);
            let size = match rest.len() {
                8192.. => 16 << 10,
                len if self.is_empty() => len.min(PACKED),
                _ => PACKED,
            };
            let Some(mut buf) = memory.alloc(size, need) else {
                break;
            };
            done += memory.pool.append_span(&mut buf, rest);
            self.push(memory, buf);
            // One block lets the reader move. The last reserve is kept for other readers.
            need = need.min(Need::Promised);
        }
        done
    }

    #[inline(always)]
    pub fn push(&mut self, memory: &mut Memory<'_>, buf: Buf) {
        let was_empty = self.is_empty();
        self.len += buf.len() as u32;
        if was_empty {
            self.first = buf;
        } else {
            memory.chunks.push(&mut self.rest, buf);
        }
    }

    /// Moves all of `other` to the end. Short queues are packed, so that a sender cannot make
    /// each byte pin a block by leaving gaps.
    pub fn append(&mut self, memory: &mut Memory<'_>, mut other: Self, lend: bool) {
        while !lend && (1..=PACKED / 2).contains(&(other.len as usize)) {
            let span = other.front();
            let packed = self.pack(memory, span, Need::Essential);
            other.advance(memory, packed as u32);
            if packed < span.len() {
                break;
            }
        }
        if !other.is_empty() {
            let first = other.first;
            let rest_len = other.len - first.len() as u32;
            self.push(memory, first);
            self.len += rest_len;
            memory.chunks.append(&mut self.rest, other.rest);
        }
    }

    /// Takes the first chunk out.
    #[inline(always)]
    pub fn pop(&mut self, chunks: &mut Chunks) -> Option<Buf> {
        if self.is_empty() {
            return None;
        }
        let buf = std::mem::take(&mut self.first);
        self.len -= buf.len() as u32;
        if self.len > 0 {
            self.first = chunks.pop(&mut self.rest).unwrap_or_default();
            self.cursor.offset = self.cursor.offset.saturating_sub(buf.len() as u32);
        }
        Some(buf)
    }

    /// Drops up to `count` bytes from the front.
    #[inline(always)]
    pub fn advance(&mut self, memory: &mut Memory<'_>, count: u32) {
        if count >= self.len && self.rest.is_empty() {
            memory.pool.release(self.take_whole());
        } else {
            self.advance_chunks(memory, count);
        }
    }

    #[inline(never)]
    fn advance_chunks(&mut self, memory: &mut Memory<'_>, mut count: u32) {
        while !self.is_empty() {
            let first = &mut self.first;
            let Some(left) = count.checked_sub(first.len() as u32) else {
                first.advance(count as usize);
                self.len -= count;
                self.cursor.offset = self.cursor.offset.saturating_sub(count);
                return;
            };
            count = left;
            if let Some(buf) = self.pop(memory.chunks) {
                memory.pool.release(buf);
            }
        }
    }

    pub fn clear(&mut self, memory: &mut Memory<'_>) {
        self.advance(memory, self.len);
    }

    #[inline]
    pub fn spans<'a>(&self, chunks: &'a Chunks) -> impl Iterator<Item = Span> + use<'a> {
        (!self.is_empty())
            .then(|| self.front())
            .into_iter()
            .chain(spans_from(chunks, self.rest.head))
    }

    /// The `len` bytes at `offset`. Seeking forwards takes constant time.
    pub fn seek<'a>(
        &mut self,
        chunks: &'a Chunks,
        offset: u32,
        len: u32,
    ) -> impl Iterator<Item = Span> + use<'a> {
        let front = self.front();
        let Cursor {
            mut node,
            offset: mut start,
        } = self.cursor;
        if start == 0 || start > offset {
            (node, start) = (self.rest.head, front.len() as u32);
        }
        while let Some(buf) = chunks.get(node)
            && offset >= start + buf.len() as u32
            && chunks.next(node) != NIL
        {
            (node, start) = (chunks.next(node), start + buf.len() as u32);
        }
        self.cursor = Cursor {
            node,
            offset: if node == NIL { 0 } else { start },
        };
        let spans = std::iter::once(front.slice(offset as usize, usize::MAX))
            .chain(spans_from(chunks, node));
        slice_spans(spans, offset.saturating_sub(start) as usize, len as usize)
    }

    /// Copies from the front, and leaves the bytes queued.
    #[inline(always)]
    pub fn read(&self, memory: &Memory<'_>, into: &mut [IoSliceMut<'_>]) -> u32 {
        let ([buffer], true) = (&mut *into, self.rest.is_empty()) else {
            return self.read_chunks(memory, into);
        };
        let bytes = memory.pool.bytes(self.front());
        let count = bytes.len().min(buffer.len());
        buffer[..count].copy_from_slice(&bytes[..count]);
        count as u32
    }

    #[inline(never)]
    fn read_chunks(&self, memory: &Memory<'_>, into: &mut [IoSliceMut<'_>]) -> u32 {
        scatter(memory.pool, self.spans(memory.chunks), into)
    }

    pub fn to_vec(&self, pool: &Pool, chunks: &Chunks) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.len as usize);
        self.spans(chunks)
            .for_each(|span| bytes.extend_from_slice(pool.bytes(span)));
        bytes
    }
}

#[inline]
fn spans_from(chunks: &Chunks, node: u32) -> impl Iterator<Item = Span> {
    chunks.iter(node).map(|(_, buf)| buf.span())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_what_a_vector_would() {
        for seed in 0..100 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut pool, mut chunks) = (xlio_ring::OwnedPool::new(1 << 20), Chunks::default());
            let memory = &mut Memory {
                pool: &mut pool,
                chunks: &mut chunks,
            };
            let (mut queue, mut model) = (ByteQueue::default(), Vec::<u8>::new());
            for _ in 0..100 {
                let mut data = vec![0; 1 + (rng.usize(..60_000) >> rng.u32(..14))];
                rng.fill(&mut data);
                match rng.u8(..3) {
                    0 => model
                        .extend(&data[..queue.write(memory, &data, data.len(), Need::Optional)]),
                    1 => {
                        let mut frame = memory.pool.alloc(data.len()).unwrap();
                        memory.pool.append(&mut frame, &data);
                        model.extend(
                            &data[..queue.take(memory, frame.span(), Need::Optional, rng.bool())],
                        );
                        memory.pool.release(frame);
                    }
                    _ => {
                        let len = queue.read(memory, &mut [IoSliceMut::new(&mut data)]);
                        assert!(
                            model
                                .drain(..len as usize)
                                .eq(data[..len as usize].iter().copied())
                        );
                        queue.advance(memory, len);
                    }
                }
                let (offset, len) = (rng.usize(..=model.len()), rng.usize(..3000));
                let found = queue.seek(memory.chunks, offset as u32, len as u32);
                assert!(
                    found
                        .flat_map(|span| memory.pool.bytes(span))
                        .eq(model[offset..].iter().take(len))
                );
            }
            assert!(queue.to_vec(memory.pool, memory.chunks) == model);
            queue.clear(memory);
            assert_eq!(pool.in_use(), 0);
        }
    }
}
