//! The format of send descriptors: a control segment, an Ethernet segment with the first bytes of
//! the frame, and then pointers or more bytes. Sizes count in units of 16 bytes.

pub const UNIT: usize = 16;
/// The queue's entries. A descriptor takes whole ones.
pub const BLOCK: usize = 64;
/// The largest descriptor, which is 63 units, in whole blocks.
pub const MAX_BYTES: usize = 1024;
/// What ConnectX-4 needs in the Ethernet segment: the link header with a VLAN tag.
pub const MIN_HEADER: usize = 18;
/// The offset of the byte that asks for a completion, and its value then.
pub const SIGNAL: (usize, u8) = (11, 0x08);

/// The lengths of a [`Head`].
const SHORT: std::ops::RangeInclusive<usize> = 32..=128;
/// The most bytes of a descriptor that starts with a [`Head`], and the longest frame inside one.
pub const SHORT_BYTES: usize = 4 * BLOCK;
pub const SHORT_INLINE: usize = SHORT_BYTES - after(MIN_HEADER) - 4 + MIN_HEADER;

const SEND: u64 = 0x0a;
const TSO: u8 = 0x0e;
const HEADER_AT: usize = 30;
const INLINE: u32 = 1 << 31;

/// What the adapter does to a frame.
#[derive(Clone, Copy)]
pub struct Work {
    pub checksums: bool,
    /// Payload in each TCP segment, or 0 for one packet.
    pub segment_size: u16,
}

/// What the first eight bytes of a queue's descriptors have in common.
pub fn queue(number: u32) -> u64 {
    SEND << 32 | u64::from(number << 8)
}

/// The start of an Ethernet segment with `header` bytes, which overwrite its last two.
#[inline(always)]
pub fn ethernet(work: Work, header: usize) -> [u8; UNIT] {
    let checksums = if work.checksums { 0xc0 << 24 } else { 0 };
    ((checksums | u128::from(work.segment_size)) << 64 | (header as u128) << 16).to_be_bytes()
}

/// Where the segments after an Ethernet segment with `header` bytes start.
#[inline(always)]
pub const fn after(header: usize) -> usize {
    (HEADER_AT + header + UNIT - 1) & !(UNIT - 1)
}

/// The bytes of the queue that a descriptor takes.
#[inline(always)]
pub const fn footprint(size: usize) -> usize {
    (size + BLOCK - 1) & !(BLOCK - 1)
}

/// The size of a descriptor that holds all `len` bytes of a frame.
#[inline(always)]
pub const fn inline_size(len: usize) -> usize {
    (after(MIN_HEADER) + 4 + len - MIN_HEADER + UNIT - 1) & !(UNIT - 1)
}

/// Headers of the usual lengths, which take few instructions to copy.
#[derive(Clone, Copy)]
pub struct Head<'a>(&'a [u8]);

impl<'a> Head<'a> {
    #[inline(always)]
    pub fn new(bytes: &'a [u8]) -> Option<Self> {
        SHORT.contains(&bytes.len()).then_some(Self(bytes))
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        // SAFETY: `new` has checked it.
        unsafe { std::hint::assert_unchecked(SHORT.contains(&self.0.len())) };
        self.0.len()
    }
}

/// A descriptor's memory.
#[derive(Clone, Copy)]
pub struct Writer(*mut u8);

impl Writer {
    /// # Safety
    /// `start` is writable for the size of the descriptor that the calls describe.
    #[inline(always)]
    pub unsafe fn new(start: *mut u8) -> Self {
        Self(start)
    }

    #[inline(always)]
    fn put<const N: usize>(self, at: usize, bytes: [u8; N]) {
        // SAFETY: see `new`.
        unsafe { self.0.add(at).cast::<[u8; N]>().write(bytes) }
    }

    #[inline(always)]
    fn copy(self, at: usize, bytes: &[u8]) {
        // SAFETY: see `new`.
        unsafe {
            self.0
                .add(at)
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        }
    }

    /// Copies up to 192 bytes without a call, which would cost its caller registers.
    #[inline(always)]
    fn copy_short(self, at: usize, bytes: &[u8]) {
        // SAFETY: each arm is for at least as many bytes as it asks for.
        unsafe {
            match bytes.len() {
                32..=64 => self.ends::<32>(at, bytes),
                65..=128 => self.ends::<64>(at, bytes),
                129.. => self.ends::<96>(at, bytes),
                16..32 => self.ends::<16>(at, bytes),
                8..16 => self.ends::<8>(at, bytes),
                4..8 => self.ends::<4>(at, bytes),
                2..4 => self.ends::<2>(at, bytes),
                1 => self.ends::<1>(at, bytes),
                0 => {}
            }
        }
    }

    #[inline(always)]
    fn copy_head(self, at: usize, head: Head<'_>) {
        // SAFETY: a head has at least 32 bytes.
        unsafe {
            match head.len() {
                ..=64 => self.ends::<32>(at, head.0),
                _ => self.ends::<64>(at, head.0),
            }
        }
    }

    /// # Safety
    /// There are at least `N` bytes.
    #[inline(always)]
    unsafe fn ends<const N: usize>(self, at: usize, bytes: &[u8]) {
        for offset in [0, bytes.len() - N] {
            // SAFETY: passed on to the caller.
            self.put(at + offset, unsafe {
                bytes.as_ptr().add(offset).cast::<[u8; N]>().read()
            });
        }
    }

    /// `written` counts the queue's bytes before this descriptor, and `queue` is from [`queue`].
    #[inline(always)]
    pub fn control(self, written: usize, queue: u64, units: u64) {
        // The low 16 bits of the count of blocks.
        let counter = (written as u64) << (48 - BLOCK.ilog2()) >> 8;
        self.put(0, (counter + queue + units).to_be_bytes());
        self.put(8, [0; 8]);
    }

    /// Follows [`Self::control`], and leaves the header's length alone.
    #[inline(always)]
    pub fn work(self, work: Work) {
        if work.segment_size != 0 {
            self.put(3, [TSO]);
        }
        self.put(16, *ethernet(work, 0).first_chunk::<8>().unwrap_or(&[0; _]));
    }

    /// `header` has at most 255 bytes.
    #[inline(always)]
    pub fn header(self, header: &[u8]) {
        self.put(24, ((header.len() as u64) << 40).to_le_bytes());
        self.copy(HEADER_AT, header);
    }

    /// As [`Self::work`] and [`Self::header`], given what [`ethernet`] makes of them.
    #[inline(always)]
    pub fn head(self, ethernet: [u8; UNIT], head: Head<'_>) {
        self.put(16, ethernet);
        self.copy_head(HEADER_AT, head);
    }

    /// A whole frame of at most [`SHORT_INLINE`] bytes.
    #[inline(always)]
    pub fn inline_short(self, ethernet: [u8; UNIT], head: Head<'_>, payload: &[u8]) {
        // Where the frame would start, if its first bytes were not apart. They are overwritten.
        const FRAME: usize = after(MIN_HEADER) + 4 - MIN_HEADER;
        const { assert!(SHORT_INLINE - *SHORT.start() <= 192) };
        self.put(16, ethernet);
        self.copy_head(FRAME, head);
        self.inline(
            head.0.first_chunk().unwrap_or(&[0; _]),
            &[],
            head.len() + payload.len(),
        );
        self.copy_short(FRAME + head.len(), payload);
    }

    /// Starts a frame of `len` bytes that is all inside, and says where its next bytes go.
    #[inline(always)]
    pub fn inline(self, header: &[u8; MIN_HEADER], rest: &[u8], len: usize) -> usize {
        self.header(header);
        self.put(
            after(MIN_HEADER),
            (INLINE - MIN_HEADER as u32)
                .wrapping_add(len as u32)
                .to_be_bytes(),
        );
        self.more(after(MIN_HEADER) + 4, rest)
    }

    #[inline(always)]
    pub fn more(self, at: usize, bytes: &[u8]) -> usize {
        self.copy(at, bytes);
        at + bytes.len()
    }

    /// `len` is not 0, which would mean 2 GiB.
    #[inline(always)]
    pub fn pointer(self, at: usize, address: *const u8, len: usize, key: [u8; 4]) {
        self.put(at, (len as u32).to_be_bytes());
        self.put(at + 4, key);
        self.put(at + 8, (address as u64).to_be_bytes());
    }
}
