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

/// The most bytes that are copied without a call.
pub const SHORT: usize = 128;

const SEND: u32 = 0x0a;
const TSO: u32 = 0x0e;
const HEADER_AT: usize = 30;
const INLINE: u32 = 1 << 31;

/// What the adapter does to a frame.
#[derive(Clone, Copy)]
pub struct Work {
    pub checksums: bool,
    /// Payload in each TCP segment, or 0 for one packet.
    pub segment_size: u16,
}

/// Where the segments after an Ethernet segment with `header` bytes start.
#[inline(always)]
pub const fn after(header: usize) -> usize {
    (HEADER_AT + header + UNIT - 1) & !(UNIT - 1)
}

#[inline(always)]
pub const fn blocks(size: usize) -> u32 {
    (size as u32 + (BLOCK as u32 - 1)) >> BLOCK.ilog2()
}

/// The size of a descriptor that holds all `len` bytes of a frame.
#[inline(always)]
pub const fn inline_size(len: usize) -> usize {
    (after(MIN_HEADER) + 4 + len - MIN_HEADER + UNIT - 1) & !(UNIT - 1)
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

    /// Up to [`SHORT`] bytes are copied without a call.
    #[inline(always)]
    fn copy(self, at: usize, bytes: &[u8]) {
        // SAFETY: each arm is for at least as many bytes as it asks for.
        unsafe {
            match bytes.len() {
                32..=64 => self.ends::<32>(at, bytes),
                65..=SHORT => self.ends::<64>(at, bytes),
                16..32 => self.ends::<16>(at, bytes),
                8..16 => self.ends::<8>(at, bytes),
                4..8 => self.ends::<4>(at, bytes),
                2..4 => self.ends::<2>(at, bytes),
                1 => self.ends::<1>(at, bytes),
                0 => {}
                len => self.0.add(at).copy_from_nonoverlapping(bytes.as_ptr(), len),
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

    /// `queue` is the queue's number, shifted up by a byte.
    #[inline(always)]
    pub fn control(self, counter: u16, queue: u32, size: usize, work: Work) {
        let opcode = if work.segment_size == 0 { SEND } else { TSO };
        self.put(0, (u32::from(counter) << 8 | opcode).to_be_bytes());
        self.put(4, (queue | (size / UNIT) as u32).to_be_bytes());
        self.put(8, [0; 8]);
        let checksums = if work.checksums { 0xc0 << 24 } else { 0 };
        self.put(16, (checksums | u64::from(work.segment_size)).to_be_bytes());
    }

    /// `header` has at most 255 bytes.
    #[inline(always)]
    pub fn header(self, header: &[u8]) {
        self.put(24, ((header.len() as u64) << 40).to_le_bytes());
        self.copy(HEADER_AT, header);
    }

    /// Starts a frame of `len` bytes that is all inside, and says where its next bytes go.
    #[inline(always)]
    pub fn inline(self, header: &[u8; MIN_HEADER], rest: &[u8], len: usize) -> usize {
        self.header(header);
        self.put(
            after(MIN_HEADER),
            (INLINE | (len - MIN_HEADER) as u32).to_be_bytes(),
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
