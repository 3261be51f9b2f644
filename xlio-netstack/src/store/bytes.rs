//! A queue of bytes that lie in the ring's pool.

use std::io::IoSliceMut;

use xlio_ring::{Buf, Pool, Span};

use super::{Arena, List, NIL};

/// The block that small payloads are packed into. It bounds the room wasted behind one.
const PACKED: usize = 2048;

pub(crate) type Chunks = Arena<Option<Buf>>;

/// How far a queue may draw the pool down. The ring must always be left room to receive, or no
/// acknowledgment could ever free anything.
#[derive(Clone, Copy, PartialEq, Eq)]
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
    #[inline]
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

#[derive(Default)]
pub(crate) struct ByteQueue {
    list: List,
    len: u32,
    /// Where the last [`Self::seek`] ended: a chunk and its offset. Void while the offset is 0.
    cursor: (u32, u32),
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

    /// Copies in as much of `data` as memory allows. `expected` bytes are about to be pushed in all.
    #[inline]
    pub fn write(
        &mut self,
        memory: &mut Memory<'_>,
        data: &[u8],
        expected: usize,
        need: Need,
    ) -> usize {
        let mut done = 0;
        if let Some(Some(tail)) = memory.chunks.get_mut(self.list.tail) {
            done = memory.pool.append(tail, data);
            self.len += done as u32;
        }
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
    /// besides, or if `lend` insists, and otherwise packed.
    #[inline]
    pub fn take(&mut self, memory: &mut Memory<'_>, span: Span, need: Need, lend: bool) -> usize {
        let buf = memory.pool.retain(span);
        let footprint = memory.pool.footprint(&buf);
        let thrifty = footprint <= 4 * span.len() || (self.is_empty() && footprint <= PACKED);
        if (thrifty || lend) && !memory.pool.is_low() {
            self.push(memory, buf);
            return span.len();
        }
        memory.pool.release(buf);
        self.pack(memory, span, need)
    }

    fn pack(&mut self, memory: &mut Memory<'_>, span: Span, need: Need) -> usize {
        let mut done = 0;
        if let Some(Some(tail)) = memory.chunks.get_mut(self.list.tail) {
            done = memory.pool.append_span(tail, span);
            self.len += done as u32;
        }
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
        }
        done
    }

    #[inline]
    pub fn push(&mut self, memory: &mut Memory<'_>, buf: Buf) {
        self.len += buf.len() as u32;
        memory.chunks.push(&mut self.list, Some(buf));
    }

    /// Moves all of `other` to the end. Short queues are packed, so that a sender cannot make
    /// each byte pin a block by leaving gaps.
    pub fn append(&mut self, memory: &mut Memory<'_>, mut other: Self, lend: bool) {
        while !lend && other.len as usize <= PACKED / 2 {
            let Some(span) = other.spans(memory.chunks).next() else {
                break;
            };
            let packed = self.pack(memory, span, Need::Essential);
            other.advance(memory, packed as u32);
            if packed < span.len() {
                break;
            }
        }
        self.len += other.len;
        memory.chunks.append(&mut self.list, other.list);
    }

    /// Takes the first chunk out.
    pub fn pop(&mut self, chunks: &mut Chunks) -> Option<Buf> {
        let buf = chunks.pop(&mut self.list)??;
        self.len -= buf.len() as u32;
        self.cursor.1 = 0;
        Some(buf)
    }

    /// Drops up to `count` bytes from the front.
    #[inline]
    pub fn advance(&mut self, memory: &mut Memory<'_>, count: u32) {
        let mut count = count.min(self.len);
        self.len -= count;
        self.cursor.1 = self.cursor.1.saturating_sub(count);
        while count > 0 {
            let Some(Some(head)) = memory.chunks.get_mut(self.list.head) else {
                break;
            };
            let Some(rest) = count.checked_sub(head.len() as u32) else {
                return head.advance(count as usize);
            };
            count = rest;
            if let Some(Some(buf)) = memory.chunks.pop(&mut self.list) {
                memory.pool.release(buf);
            }
        }
    }

    pub fn clear(&mut self, memory: &mut Memory<'_>) {
        self.advance(memory, self.len);
    }

    #[inline]
    pub fn spans<'a>(&self, chunks: &'a Chunks) -> impl Iterator<Item = Span> + use<'a> {
        spans_from(chunks, self.list.head)
    }

    /// The `len` bytes at `offset`. Seeking forwards takes constant time.
    #[inline]
    pub fn seek<'a>(
        &mut self,
        chunks: &'a Chunks,
        offset: u32,
        len: u32,
    ) -> impl Iterator<Item = Span> + use<'a> {
        let (mut node, mut start) = self.cursor;
        if start == 0 || start > offset {
            (node, start) = (self.list.head, 0);
        }
        while let Some(Some(buf)) = chunks.get(node)
            && offset - start >= buf.len() as u32
            && chunks.next(node) != NIL
        {
            (node, start) = (chunks.next(node), start + buf.len() as u32);
        }
        self.cursor = (node, start);
        slice_spans(
            spans_from(chunks, node),
            (offset - start) as usize,
            len as usize,
        )
    }

    /// Copies at most `limit` bytes from the front, and leaves them queued.
    #[inline]
    pub fn read(&self, memory: &Memory<'_>, into: &mut [IoSliceMut<'_>], limit: u32) -> u32 {
        let mut spans = self.spans(memory.chunks);
        let mut from: &[u8] = &[];
        let mut left = limit.min(self.len) as usize;
        let wanted = left;
        for buffer in into {
            let room = buffer.len().min(left);
            left -= room;
            let mut to = &mut buffer[..room];
            while !to.is_empty() {
                if from.is_empty() {
                    let Some(span) = spans.next() else { break };
                    from = memory.pool.bytes(span);
                }
                let count = to.len().min(from.len());
                let (now, later) = to.split_at_mut(count);
                now.copy_from_slice(&from[..count]);
                (to, from) = (later, &from[count..]);
            }
        }
        (wanted - left) as u32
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
    chunks
        .iter(node)
        .map_while(|(_, buf)| buf.as_ref().map(Buf::span))
}
