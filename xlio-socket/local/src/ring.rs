//! A stream's two byte rings. Each end keeps its own position, and checks the other's.

use std::io::{IoSlice, IoSliceMut};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use xlio_shm::{Bytes, Shareable, Shared, access};

use crate::protocol::{Cursors, Published};

/// Shows in `/proc/PID/maps`.
pub(crate) const FILE_NAME: &std::ffi::CStr = c"xlio-local";
/// What is left in a ring must fit the kernel's send buffer, whose default ceiling is 416 kB.
pub(crate) const CAPACITY: usize = 256 << 10;
/// A writer is told of room only once there is this much, as with the kernel.
pub(crate) const ROOM: usize = CAPACITY / 3;
const PAGE: usize = 4096;
const LINE: usize = 64;
/// Small writes take this much from the reader's cache at a time. It divides a page.
const STRETCH: usize = 2048;
const SMALL: usize = 512;

/// All that the two ends of a stream share.
#[repr(C)]
pub(crate) struct Rings {
    /// By the side that writes.
    pub(crate) cursors: [Cursors; 2],
    /// One more than each side's slot in its set of streams, or 0 until that side has attached.
    pub(crate) slots: [AtomicU32; 2],
    /// Each side's [`Signal`](crate::link::Signal), or 0 until it has one.
    pub(crate) signals: [AtomicU32; 2],
    /// One more than the side that connected, or 0 until either is sure.
    pub(crate) opener: AtomicU32,
    /// The number of each side's socket when it attached.
    pub(crate) descriptors: [AtomicU32; 2],
    data: Data,
}

/// The two rings' bytes, by the side that writes. They start on a page, so that they can be freed.
#[repr(C, align(4096))]
struct Data(Bytes<{ 2 * CAPACITY }>);

// SAFETY: only atomics and `Bytes`.
unsafe impl Shareable for Rings {}

pub(crate) type Memory = Arc<Shared<Rings>>;

/// The peer's position is impossible.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Corrupt;

/// Where `len` bytes at a position lie: an offset, and how many come before the wrap.
#[inline]
fn locate(position: u64, origin: u64, len: usize) -> (usize, usize) {
    let offset = position.wrapping_sub(origin) as usize % CAPACITY;
    (offset, len.min(CAPACITY - offset))
}

#[inline(always)]
fn read(memory: &Memory, side: usize, position: u64, origin: u64, bytes: &mut [u8]) {
    let (offset, first) = locate(position, origin, bytes.len());
    let (head, tail) = bytes.split_at_mut(first);
    memory.data.0.read(side * CAPACITY + offset, head);
    if !tail.is_empty() {
        memory.data.0.read(side * CAPACITY, tail);
    }
}

/// Fetches where the next message will be, so that it comes with the news of it and not after.
#[inline]
pub(crate) fn prefetch(memory: &Memory, side: usize, position: u64) {
    let offset = locate(position, memory.cursors[side % 2].origin(), 0).0;
    memory.data.0.load_line(side * CAPACITY + offset);
}

pub(crate) struct Writer {
    memory: Memory,
    side: usize,
    written: u64,
    origin: u64,
    /// The reader's position when we last looked.
    taken: u64,
    /// Whether pages beyond the first hold memory.
    spread: bool,
}

impl Writer {
    pub(crate) fn new(memory: Memory, side: usize) -> Self {
        Self {
            memory,
            side,
            written: 0,
            origin: 0,
            taken: 0,
            spread: false,
        }
    }

    #[inline]
    pub(crate) fn cursors(&self) -> &Cursors {
        &self.memory.cursors[self.side % 2]
    }

    pub(crate) fn written(&self) -> u64 {
        self.written
    }

    /// Bytes that the reader has yet to take.
    pub(crate) fn pending(&mut self) -> Result<usize, Corrupt> {
        self.accept(self.cursors().taken())
    }

    fn accept(&mut self, taken: u64) -> Result<usize, Corrupt> {
        self.taken = Some(taken)
            .filter(|taken| (self.taken..=self.written).contains(taken))
            .ok_or(Corrupt)?;
        Ok((self.written - taken) as usize)
    }

    /// Free bytes. It costs a cache miss only if fewer than `wanted` are known to be free.
    #[inline]
    pub(crate) fn room(&mut self, wanted: usize) -> Result<usize, Corrupt> {
        let known = CAPACITY - (self.written - self.taken) as usize;
        if known >= wanted {
            Ok(known)
        } else {
            Ok(CAPACITY - self.pending()?)
        }
    }

    /// Copies `len` bytes of `data` from `skip` on, for which there is room, and publishes them.
    #[inline(always)]
    pub(crate) fn write(
        &mut self,
        data: &[IoSlice<'_>],
        mut skip: usize,
        mut len: usize,
    ) -> Published {
        // Starting afresh whenever the ring is empty keeps light traffic on one warm page.
        let offset = locate(self.written, self.origin, 0).0;
        if offset % PAGE + len >= PAGE {
            if offset != 0 && self.pending() == Ok(0) {
                self.rewind();
            }
            self.spread |= locate(self.written, self.origin, 0).0 + len >= PAGE;
        }
        let start = locate(self.written, self.origin, 0).0;
        if len <= SMALL && (start == 0 || start % STRETCH + len >= STRETCH) {
            self.claim(start, len);
        }
        for slice in data {
            let bytes = slice.get(skip..).unwrap_or_default();
            skip = skip.saturating_sub(slice.len());
            let bytes = &bytes[..bytes.len().min(len)];
            let (offset, first) = locate(self.written, self.origin, bytes.len());
            self.memory
                .data
                .0
                .write(self.side * CAPACITY + offset, &bytes[..first]);
            if first < bytes.len() {
                self.memory
                    .data
                    .0
                    .write(self.side * CAPACITY, &bytes[first..]);
            }
            self.written += bytes.len() as u64;
            len -= bytes.len();
        }
        self.cursors().publish(self.written)
    }

    /// [`write`](Self::write) of a few bytes that need no look at the reader. `None` for all others.
    #[inline(always)]
    pub(crate) fn write_small(&mut self, bytes: &[u8]) -> Option<Published> {
        let (offset, len) = (locate(self.written, self.origin, 0).0, bytes.len());
        let is_simple = offset != 0
            && offset % STRETCH + len < STRETCH
            && (self.written - self.taken) as usize + len <= CAPACITY;
        if !is_simple || !access::is_readable(bytes.as_ptr(), len) {
            return None;
        }
        self.memory
            .data
            .0
            .write(self.side * CAPACITY + offset, bytes);
        self.written += len as u64;
        Some(self.cursors().publish(self.written))
    }

    /// Dirties the free lines from a write's end to that of its stretch. The fence in `publish` then
    /// waits for them all at once, and not for one at each write. A prefetch has no such effect.
    fn claim(&self, start: usize, len: usize) {
        let free = CAPACITY - (self.written - self.taken) as usize;
        let end = (start + len + 1).next_multiple_of(STRETCH);
        let lines = (start + len).next_multiple_of(LINE)..end.min(start + free).min(CAPACITY);
        for line in lines.step_by(LINE) {
            self.memory.data.0.clear(self.side * CAPACITY + line);
        }
    }

    fn rewind(&mut self) {
        self.origin = self.written;
        self.cursors().set_origin(self.origin);
    }

    /// Gives back the memory of an empty ring.
    pub(crate) fn trim(&mut self) {
        if self.spread && self.pending() == Ok(0) {
            self.spread = false;
            self.rewind();
            let start = std::mem::offset_of!(Rings, data) + self.side * CAPACITY;
            self.memory.discard(start + PAGE, CAPACITY - PAGE);
        }
    }

    /// Frees the memory for good, since a peer could keep it mapped at our expense. What the reader
    /// has not taken must be with the kernel, or the connection reset.
    pub(crate) fn release(&mut self) {
        if std::mem::take(&mut self.spread) {
            self.cursors().revoke();
            self.cursors().set_released();
            let start = std::mem::offset_of!(Rings, data) + self.side * CAPACITY;
            self.memory.discard(start, CAPACITY);
        }
    }

    /// Ends the ring's use, and returns what the reader had not taken.
    pub(crate) fn revoke(&mut self) -> Result<Vec<u8>, Corrupt> {
        let mut left = vec![0; self.accept(self.cursors().revoke())?];
        read(&self.memory, self.side, self.taken, self.origin, &mut left);
        Ok(left)
    }
}

/// Watches one ring for bytes, without its channel.
pub struct RingPoller(Reader);

impl RingPoller {
    /// Spins for at most this many looks. It may say yes for bytes that are gone by then.
    #[inline]
    pub fn sees_bytes(&self, looks: u32) -> bool {
        let Self(reader) = self;
        (0..looks).any(|_| {
            std::hint::spin_loop();
            prefetch(&reader.memory, reader.side, reader.taken);
            reader.available() != Ok(0)
        })
    }
}

#[derive(Clone)]
pub(crate) struct Reader {
    memory: Memory,
    /// The writer's side.
    side: usize,
    taken: u64,
}

impl Reader {
    pub(crate) fn new(memory: Memory, side: usize) -> Self {
        Self {
            memory,
            side,
            taken: 0,
        }
    }

    #[inline]
    pub(crate) fn cursors(&self) -> &Cursors {
        &self.memory.cursors[self.side % 2]
    }

    pub(crate) fn taken(&self) -> u64 {
        self.taken
    }

    #[inline]
    pub(crate) fn ring_poller(&self) -> RingPoller {
        RingPoller(self.clone())
    }

    #[inline]
    pub(crate) fn available(&self) -> Result<usize, Corrupt> {
        usize::try_from(self.cursors().written().wrapping_sub(self.taken))
            .ok()
            .filter(|&len| len <= CAPACITY)
            .ok_or(Corrupt)
    }

    /// Copies `len` available bytes to `into` from `skip` on, and leaves them in the ring.
    #[inline(always)]
    pub(crate) fn copy(&self, into: &mut [IoSliceMut<'_>], mut skip: usize, mut len: usize) {
        let (mut position, origin) = (self.taken, self.cursors().origin());
        for slice in into {
            let start = skip.min(slice.len());
            skip -= start;
            let count = (slice.len() - start).min(len);
            read(
                &self.memory,
                self.side,
                position,
                origin,
                &mut slice[start..start + count],
            );
            position += count as u64;
            len -= count;
        }
    }

    /// Claims bytes. False if the ring was retired first.
    #[inline]
    pub(crate) fn take(&mut self, len: usize) -> bool {
        let claimed = self.cursors().take(self.taken, self.taken + len as u64);
        self.taken += if claimed { len as u64 } else { 0 };
        claimed
    }

    /// Passes over bytes of a ring that has been revoked.
    pub(crate) fn skip(&mut self, len: usize) {
        self.taken += len as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_arrive_in_order_across_wraps_rewinds_trims_and_revocation() {
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let memory: Memory = Arc::new(Shared::create(c"test").unwrap().0);
            let (mut writer, mut reader) = (Writer::new(memory.clone(), 1), Reader::new(memory, 1));
            let (mut sent, mut received) = (Vec::new(), Vec::new());
            for _ in 0..200 {
                let len = random.usize(..1 << random.clone().usize(..18));
                if random.bool() {
                    let len = len.min(writer.room(len).unwrap());
                    let mut bytes = vec![0; len + 3];
                    random.fill(&mut bytes);
                    let (first, second) = bytes.split_at(random.usize(..=len));
                    if random.bool() || writer.write_small(&bytes[3..]).is_none() {
                        writer.write(&[IoSlice::new(first), IoSlice::new(second)], 3, len);
                    }
                    sent.extend_from_slice(&bytes[3..]);
                } else {
                    let len = len.min(reader.available().unwrap());
                    let mut bytes = vec![0; len + 2];
                    let (first, second) = bytes.split_at_mut(random.usize(..=len));
                    reader.copy(
                        &mut [IoSliceMut::new(first), IoSliceMut::new(second)],
                        2,
                        len,
                    );
                    assert!(reader.take(len));
                    received.extend_from_slice(&bytes[2..]);
                    writer.trim();
                }
            }
            received.extend(writer.revoke().unwrap());
            assert!(sent == received, "seed {seed}");
            assert!(!reader.take(0));
        }
    }
}
