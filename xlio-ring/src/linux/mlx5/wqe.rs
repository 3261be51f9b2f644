//! The format of send WQEs: a control segment, an Ethernet segment with the first bytes of the frame
//! inline, and then either data segments that point to the rest, or one inline segment that holds it.

/// A WQE's size counts in data segments (DS) of this many bytes.
pub const DS: usize = 16;
/// An SQ's entries are WQE basic blocks of this many bytes. A WQE takes whole ones.
pub const WQEBB: usize = 64;
/// The largest WQE, which has 63 DS, in whole WQEBBs.
pub const MAX_BYTES: usize = 1024;
/// What ConnectX-4 needs in the Ethernet segment: the link header with a VLAN tag.
pub const MIN_HEADER: usize = 18;
/// The offset of the control segment's `fm_ce_se`, and the value there that asks for a CQE.
pub const FM_CE_SE: usize = 11;
pub const CQ_UPDATE: u8 = 0x08;

/// The lengths of a [`Head`].
const SHORT: std::ops::RangeInclusive<usize> = 32..=128;
/// The most bytes of a WQE that starts with a [`Head`], and the longest frame inside one.
pub const FAST_BYTES: usize = 4 * WQEBB;
pub const FAST_INLINE: usize = FAST_BYTES - after(MIN_HEADER) - 4 + MIN_HEADER;

/// Opcodes.
const SEND: u64 = 0x0a;
const TSO: u8 = 0x0e;
/// The offset of the Ethernet segment's inline header.
const HEADER_AT: usize = 30;
/// Marks the byte count of an inline segment.
const INLINE: u32 = 1 << 31;

/// What the adapter does to a frame.
#[derive(Clone, Copy)]
pub struct EthOffloads {
    pub checksums: bool,
    /// Payload in each TCP segment, or 0 for one packet.
    pub segment_size: u16,
}

/// The opcode and the SQ's number, as the first eight bytes of each of its control segments have them.
pub fn queue(number: u32) -> u64 {
    SEND << 32 | u64::from(number << 8)
}

/// The start of an Ethernet segment with `header` bytes, which overwrite its last two.
#[inline(always)]
pub fn ethernet(offloads: EthOffloads, header: usize) -> [u8; DS] {
    let checksums = if offloads.checksums { 0xc0 << 24 } else { 0 };
    ((checksums | u128::from(offloads.segment_size)) << 64 | (header as u128) << 16).to_be_bytes()
}

/// Where the segments after an Ethernet segment with `header` bytes start.
#[inline(always)]
pub const fn after(header: usize) -> usize {
    (HEADER_AT + header + DS - 1) & !(DS - 1)
}

/// The bytes of the queue that a WQE takes.
#[inline(always)]
pub const fn footprint(size: usize) -> usize {
    (size + WQEBB - 1) & !(WQEBB - 1)
}

/// The size of a WQE that holds all `len` bytes of a frame.
#[inline(always)]
pub const fn inline_size(len: usize) -> usize {
    (after(MIN_HEADER) + 4 + len - MIN_HEADER + DS - 1) & !(DS - 1)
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

/// A WQE's memory.
#[derive(Clone, Copy)]
pub struct WqeWriter(*mut u8);

impl WqeWriter {
    /// # Safety
    /// `start` is writable for the size of the WQE that the calls describe.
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

    /// Copies the first and the last `N` bytes, which may overlap.
    ///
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

    /// `written` counts the queue's bytes before this WQE, and `queue` is from [`queue`].
    #[inline(always)]
    pub fn control(self, written: usize, queue: u64, ds_count: u64) {
        // `wqe_index`: the low 16 bits of the count of WQEBBs.
        let counter = (written as u64) << (48 - WQEBB.ilog2()) >> 8;
        self.put(0, (counter + queue + ds_count).to_be_bytes());
        self.put(8, [0; 8]);
    }

    /// Follows [`Self::control`], and leaves the header's length alone.
    #[inline(always)]
    pub fn offloads(self, offloads: EthOffloads) {
        if offloads.segment_size != 0 {
            self.put(3, [TSO]);
        }
        self.put(
            16,
            *ethernet(offloads, 0).first_chunk::<8>().unwrap_or(&[0; _]),
        );
    }

    /// `header` has at most 255 bytes.
    #[inline(always)]
    pub fn header(self, header: &[u8]) {
        self.put(24, ((header.len() as u64) << 40).to_le_bytes());
        self.copy(HEADER_AT, header);
    }

    /// As [`Self::offloads`] and [`Self::header`], given what [`ethernet`] makes of them.
    #[inline(always)]
    pub fn head(self, ethernet: [u8; DS], head: Head<'_>) {
        self.put(16, ethernet);
        self.copy_head(HEADER_AT, head);
    }

    /// A whole frame of at most [`FAST_INLINE`] bytes.
    #[inline(always)]
    pub fn inline_fast(self, ethernet: [u8; DS], head: Head<'_>, payload: &[u8]) {
        // Where the frame would start, if its first bytes were not in the Ethernet segment. Copying the
        // whole head there is quicker, and `inline` then overwrites those.
        const FRAME: usize = after(MIN_HEADER) + 4 - MIN_HEADER;
        const { assert!(FAST_INLINE - *SHORT.start() <= 192) };
        self.put(16, ethernet);
        self.copy_head(FRAME, head);
        self.inline(
            head.0.first_chunk().unwrap_or(&[0; _]),
            &[],
            head.len() + payload.len(),
        );
        self.copy_short(FRAME + head.len(), payload);
    }

    /// Starts a frame of `len` bytes that is all inline, and says where its next bytes go.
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

    /// A data segment. `len` is not 0, which would mean 2 GiB.
    #[inline(always)]
    pub fn data_segment(self, at: usize, address: *const u8, len: usize, key: [u8; 4]) {
        self.put(at, (len as u32).to_be_bytes());
        self.put(at + 4, key);
        self.put(at + 8, (address as u64).to_be_bytes());
    }
}
