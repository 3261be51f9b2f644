//! The words in shared memory, and the order in which the two processes touch them.
//!
//! Each hand-over is a store, a full fence and a load on both sides, so at least one side sees the
//! other. All zeros is the starting state. Loom checks this same file.

use xlio_shm::CacheAligned;

use crate::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::atomic::{AtomicU32, AtomicU64, WakeFlag, fence_after_update};

/// The reader wants to be told of the next bytes.
const ARMED: u32 = 1;
/// The writer wants to be told of room.
const WANTS_ROOM: u32 = 2;
/// The ring is out of use.
const RETIRED: u32 = 4;
/// The reader has had everything that came through the kernel before the ring.
const CAUGHT_UP: u32 = 8;
/// The writer has given the kernel what was left in the ring.
const RESENT: u32 = 16;
/// The writer has been signalled for room, and not for data.
const ROOM_GRANTED: u32 = 32;
/// The reader has left, and sends the writer one byte to discard.
const FILLER: u32 = 64;
/// The writer is freeing the ring's pages.
const RELEASED: u32 = 128;
/// In `resender`: the writer; the reader, which is at it; and the reader, plus the bytes that it has
/// resent. A stray write is unlikely to look like the second, for which the writer waits.
const BY_WRITER: u64 = 1;
const READER_IS_BUSY: u64 = 0x7374_616e_645f_696e;
const BY_READER: u64 = 2;
/// In `taken`: no more may be taken.
const REVOKED: u64 = 1 << 63;

/// One direction's positions, in bytes since its ring came into use.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Cursors {
    /// How much is written, and the position that lies at the ring's start.
    written: CacheAligned<[AtomicU64; 2]>,
    taken: CacheAligned<AtomicU64>,
    /// Rarely changed, so both sides read it from their own cache.
    flags: CacheAligned<AtomicU32>,
    /// One more than the count of bytes that went through the kernel first, or 0 until that is known.
    switch: CacheAligned<AtomicU64>,
    /// Who resends what is left in the ring, or 0 until one of the two has begun.
    resender: CacheAligned<AtomicU64>,
}

/// What a writer must do after publishing.
pub(crate) struct Published {
    pub(crate) signal: bool,
    pub(crate) retired: bool,
}

impl Cursors {
    #[inline(always)]
    pub(crate) fn publish(&self, written: u64) -> Published {
        self.written[0].swap(written, AcqRel);
        fence_after_update();
        let flags = self.flags.load(Relaxed);
        Published {
            signal: flags & ARMED != 0 && self.clear(ARMED),
            retired: flags & RETIRED != 0,
        }
    }

    #[inline]
    pub(crate) fn written(&self) -> u64 {
        self.written[0].load(Acquire)
    }

    /// Writer, only while the ring is empty. The next `publish` makes it visible.
    pub(crate) fn set_origin(&self, origin: u64) {
        self.written[1].store(origin, Relaxed);
    }

    #[inline]
    pub(crate) fn origin(&self) -> u64 {
        self.written[1].load(Relaxed)
    }

    /// Reader: asks for a signal. Bytes beyond the result will bring one.
    pub(crate) fn arm(&self) -> u64 {
        self.raise(ARMED);
        self.written()
    }

    /// Reader: claims bytes that it has copied. False if they were revoked, and will come again.
    #[inline]
    pub(crate) fn take(&self, from: u64, to: u64) -> bool {
        self.taken
            .compare_exchange(from, to, AcqRel, Relaxed)
            .is_ok()
    }

    #[inline]
    pub(crate) fn taken(&self) -> u64 {
        self.taken.load(Acquire) & !REVOKED
    }

    /// Writer: asks for a signal. Look at `taken` afterwards.
    pub(crate) fn want_room(&self) {
        self.raise(WANTS_ROOM);
    }

    /// Reader, after a `take` or `set_caught_up` that made enough room: whether to signal the writer.
    #[inline]
    pub(crate) fn grant_room(&self) -> bool {
        fence_after_update();
        let granted = self.flags.load(Relaxed) & WANTS_ROOM != 0 && self.clear(WANTS_ROOM);
        if granted {
            self.raise(ROOM_GRANTED);
        }
        granted
    }

    /// Writer, after a signal: whether it was for room.
    pub(crate) fn take_room(&self) -> bool {
        self.has(ROOM_GRANTED) && self.clear(ROOM_GRANTED)
    }

    /// Reader: asks the writer to revoke the ring. It may go on taking until that happens.
    pub(crate) fn retire(&self) {
        self.raise(RETIRED);
    }

    /// Either side: ends the use of the ring, and says how much of it was taken.
    pub(crate) fn revoke(&self) -> u64 {
        self.retire();
        self.taken.fetch_or(REVOKED, AcqRel) & !REVOKED
    }

    #[inline]
    pub(crate) fn is_retired(&self) -> bool {
        self.has(RETIRED)
    }

    /// Writer: how many bytes the reader has resent for it, or `None` while the reader is at it.
    pub(crate) fn begin_resending(&self) -> Option<u64> {
        match self
            .resender
            .compare_exchange(0, BY_WRITER, AcqRel, Acquire)
        {
            Ok(_) | Err(BY_WRITER) => Some(0),
            Err(READER_IS_BUSY) => None,
            Err(resent) => Some(resent - BY_READER),
        }
    }

    /// Reader. False if the writer has begun first.
    pub(crate) fn begin_standing_in(&self) -> bool {
        (self
            .resender
            .compare_exchange(0, READER_IS_BUSY, AcqRel, Acquire))
        .is_ok()
    }

    pub(crate) fn end_standing_in(&self, resent: u32) {
        self.resender.store(BY_READER + u64::from(resent), Release);
    }

    /// Writer. True if it must discard a filler.
    pub(crate) fn set_resent(&self) -> bool {
        self.flags.fetch_or(RESENT, AcqRel) & FILLER != 0
    }

    /// Reader: announces a filler. False if the writer has resent first, and expects none.
    pub(crate) fn set_filler(&self) -> bool {
        self.flags.fetch_or(FILLER, AcqRel) & RESENT == 0
    }

    pub(crate) fn set_released(&self) {
        self.flags.fetch_or(RESENT | RELEASED, AcqRel);
    }

    pub(crate) fn is_released(&self) -> bool {
        self.has(RELEASED)
    }

    pub(crate) fn is_resent(&self) -> bool {
        self.has(RESENT)
    }

    pub(crate) fn set_caught_up(&self) {
        self.raise(CAUGHT_UP);
    }

    pub(crate) fn is_caught_up(&self) -> bool {
        self.has(CAUGHT_UP)
    }

    pub(crate) fn set_switch(&self, kernel_bytes: u64) {
        self.switch.store(kernel_bytes + 1, Release);
    }

    pub(crate) fn switch(&self) -> Option<u64> {
        self.switch.load(Acquire).checked_sub(1)
    }

    #[inline]
    fn has(&self, flag: u32) -> bool {
        self.flags.load(Acquire) & flag != 0
    }

    fn raise(&self, flag: u32) {
        self.flags.fetch_or(flag, AcqRel);
        fence_after_update();
    }

    fn clear(&self, flag: u32) -> bool {
        self.flags.fetch_and(!flag, AcqRel) & flag != 0
    }
}

/// Which of a process's streams one peer has signalled. `WORDS` is at most 512.
#[repr(C, align(128))]
pub(crate) struct Inbox<const WORDS: usize> {
    /// A bit for each group of words that may have a bit set.
    summary: AtomicU64,
    asleep: WakeFlag,
    words: [AtomicU64; WORDS],
}

const GROUP: usize = 8;

impl<const WORDS: usize> Default for Inbox<WORDS> {
    fn default() -> Self {
        Self {
            summary: AtomicU64::new(0),
            asleep: WakeFlag::default(),
            words: std::array::from_fn(|_| AtomicU64::new(0)),
        }
    }
}

impl<const WORDS: usize> Inbox<WORDS> {
    /// Peer: signals a stream. True if the owner must be woken.
    pub(crate) fn post(&self, slot: usize) -> bool {
        let word = slot / 64 % WORDS;
        self.words[word].fetch_or(1 << (slot % 64), AcqRel);
        self.summary.fetch_or(1 << (word / GROUP), AcqRel);
        fence_after_update();
        self.asleep.take()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.summary.load(Relaxed) == 0
    }

    /// Owner: takes the signals.
    #[inline]
    pub(crate) fn drain(&self, mut each: impl FnMut(usize)) {
        if self.is_empty() {
            return;
        }
        for group in bits(self.summary.swap(0, AcqRel)) {
            for (index, word) in self
                .words
                .iter()
                .enumerate()
                .skip(group * GROUP)
                .take(GROUP)
            {
                if word.load(Relaxed) != 0 {
                    bits(word.swap(0, AcqRel)).for_each(|bit| each(index * 64 + bit));
                }
            }
        }
    }

    /// Owner: asks to be woken, or stops asking. Drain before sleeping.
    pub(crate) fn set_asleep(&self, asleep: bool) {
        if asleep {
            self.asleep.raise();
        } else {
            self.asleep.lower();
        }
    }
}

fn bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(bit)
    })
}
