//! The queues as an mlx5 adapter would see them across PCIe.

use crate::descriptor::{CHECKSUM, REPORT, SIGNAL};
use crate::{MAX_FRAME, Transmit};

const ENTRY: u64 = 64;
const INLINE: usize = 18;
/// An address is a window's number above this bit, and an offset in it.
const WINDOW: u32 = 48;
const RINGS: u64 = 1;
const RECORDS: u64 = 2;
const DATA: u64 = 3;
const COMPLETIONS: u64 = 4;
const COMPLETION_RECORD: u64 = 5;

/// Shows each queue as a full mlx5 send ring, although none exists.
///
/// A read builds the descriptor or finds the data, and a completion that is written is compressed
/// and acted on at once. Queue N has the number N, and all share one completion queue.
#[derive(Debug)]
pub struct Bus {
    transmit: Transmit,
    /// The completion that is being written, and how many were before it.
    entry: [u8; ENTRY as usize],
    consumed: u32,
}

impl Bus {
    /// The key in every descriptor's pointer.
    pub const KEY: u32 = 0xf1d;
    /// The address of the completion queue, which has [`Self::entries`] entries.
    pub const COMPLETIONS: u64 = COMPLETIONS << WINDOW;
    /// The address of its doorbell record.
    pub const COMPLETION_RECORD: u64 = COMPLETION_RECORD << WINDOW;

    /// Takes over the queues.
    pub fn new(transmit: Transmit) -> Self {
        Self {
            transmit,
            entry: [0; _],
            consumed: 0,
        }
    }

    /// The queues, to push frames and take completions.
    pub fn transmit(&mut self) -> &mut Transmit {
        &mut self.transmit
    }

    /// The 64-byte entries in each ring.
    pub fn entries(&self) -> u32 {
        self.transmit.descriptors.len() as u32
    }

    /// The addresses of a queue's ring and of its doorbell record.
    pub fn addresses(&self, queue: u16) -> (u64, u64) {
        let queue = u64::from(queue);
        (
            RINGS << WINDOW | (queue * u64::from(self.entries()) * ENTRY),
            RECORDS << WINDOW | (queue * 8),
        )
    }

    /// Announces the new frames of the next queue that has some. Gives the queue, and what to write
    /// to its doorbell register.
    pub fn next_doorbell(&mut self) -> Option<(u16, [u8; 8])> {
        let index = self.transmit.active.pop_front()?;
        let queue = &mut self.transmit.queues[usize::from(index)];
        (queue.posted, queue.is_active) = (queue.pushed, false);
        let last = queue.pushed.wrapping_sub(1);
        let slot = self.transmit.slot(index, last)?;
        self.transmit.descriptors[slot].flags |= SIGNAL;
        Some((index, *self.descriptor(index, last)?.first_chunk()?))
    }

    /// The queue of an entry of all rings, and the position that is announced there, if one is.
    fn locate(&self, entry: u64) -> Option<(u16, Option<u16>)> {
        let (index, mask) = (
            entry / u64::from(self.entries()),
            (self.entries() - 1) as u16,
        );
        let queue = self.transmit.queues.get(usize::try_from(index).ok()?)?;
        let distance = (entry as u16).wrapping_sub(queue.completed) & mask;
        Some((
            index as u16,
            (distance < queue.posted.wrapping_sub(queue.completed))
                .then(|| queue.completed.wrapping_add(distance)),
        ))
    }

    fn descriptor(&self, queue: u16, position: u16) -> Option<[u8; ENTRY as usize]> {
        const SEND: u32 = 0x0a;
        let compact = self.transmit.descriptors[self.transmit.slot(queue, position)?];
        let entry = u64::from(queue) * u64::from(self.entries())
            + u64::from(u32::from(position) % self.entries());
        let mut bytes = [0; ENTRY as usize];
        bytes[..4].copy_from_slice(&(u32::from(position) << 8 | SEND).to_be_bytes());
        bytes[4..8].copy_from_slice(&(u32::from(queue) << 8 | 4).to_be_bytes());
        bytes[11] = if compact.flags & (SIGNAL | REPORT) != 0 {
            0x08
        } else {
            0
        };
        bytes[20] = if compact.flags & CHECKSUM != 0 {
            0xc0
        } else {
            0
        };
        bytes[29] = INLINE as u8;
        bytes[30..48].copy_from_slice(&self.transmit.pieces(compact).next()?[..INLINE]);
        bytes[48..52].copy_from_slice(&(u32::from(compact.len) - INLINE as u32).to_be_bytes());
        bytes[52..56].copy_from_slice(&Self::KEY.to_be_bytes());
        bytes[56..].copy_from_slice(
            &(DATA << WINDOW | (entry * MAX_FRAME as u64 + INLINE as u64)).to_be_bytes(),
        );
        Some(bytes)
    }

    /// Answers a read of any length and alignment. False if nothing is at these addresses.
    ///
    /// A ring's entries that are not announced read as zeros.
    pub fn read(&self, mut address: u64, mut into: &mut [u8]) -> bool {
        while !into.is_empty() {
            let Some(count) =
                self.read_some(address >> WINDOW, address & ((1 << WINDOW) - 1), into)
            else {
                return false;
            };
            (address, into) = (address + count as u64, &mut into[count..]);
        }
        true
    }

    fn read_some(&self, window: u64, offset: u64, into: &mut [u8]) -> Option<usize> {
        let mut give = |bytes: &[u8]| {
            let count = bytes.len().min(into.len());
            into[..count].copy_from_slice(&bytes[..count]);
            (count > 0).then_some(count)
        };
        match window {
            RINGS => {
                let (queue, position) = self.locate(offset / ENTRY)?;
                let bytes = position
                    .and_then(|position| self.descriptor(queue, position))
                    .unwrap_or([0; _]);
                give(&bytes[(offset % ENTRY) as usize..])
            }
            RECORDS => {
                let queue = self
                    .transmit
                    .queues
                    .get(usize::try_from(offset / 8).ok()?)?;
                give(&u64::from(queue.posted).to_be_bytes()[offset as usize % 8..])
            }
            DATA => {
                let (queue, position) = self.locate(offset / MAX_FRAME as u64)?;
                let mut skip = (offset % MAX_FRAME as u64) as usize;
                for piece in self
                    .transmit
                    .pieces(self.transmit.descriptors[self.transmit.slot(queue, position?)?])
                {
                    match skip.checked_sub(piece.len()) {
                        Some(rest) => skip = rest,
                        None => return give(&piece[skip..]),
                    }
                }
                None
            }
            COMPLETION_RECORD => give(
                (self.consumed & 0x00ff_ffff)
                    .to_be_bytes()
                    .get(usize::try_from(offset).ok()?..)?,
            ),
            _ => None,
        }
    }

    /// Takes a write to the completion queue, in order. An entry counts once its last byte is there.
    ///
    /// False for any other address, and for a completion of something that was not announced.
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> bool {
        bytes.iter().zip(0..).all(|(&byte, at)| {
            let offset = address.wrapping_add(at).wrapping_sub(Self::COMPLETIONS);
            if offset / ENTRY != u64::from(self.consumed % self.entries()) {
                return false;
            }
            self.entry[(offset % ENTRY) as usize] = byte;
            offset % ENTRY < ENTRY - 1 || self.compress().is_some()
        })
    }

    /// A completion also ends its queue's earlier frames.
    fn compress(&mut self) -> Option<()> {
        let number = |bytes: &[u8]| {
            bytes
                .iter()
                .fold(0, |value, &byte| value << 8 | u64::from(byte))
        };
        let (index, position) = (
            u16::try_from(number(&self.entry[57..60])).ok()?,
            number(&self.entry[60..62]) as u16,
        );
        let (syndrome, ticks) = match self.entry[63] >> 4 {
            0 => (0, number(&self.entry[48..56])),
            13 => (self.entry[55], 0),
            _ => return None,
        };
        let queue = self.transmit.queues.get(usize::from(index))?;
        let earlier = position.wrapping_sub(queue.completed);
        (earlier < queue.posted.wrapping_sub(queue.completed)).then_some(())?;
        (0..earlier).for_each(|_| self.transmit.complete(index, 0, ticks));
        self.transmit.complete(index, syndrome, ticks);
        self.consumed = self.consumed.wrapping_add(1);
        Some(())
    }
}
