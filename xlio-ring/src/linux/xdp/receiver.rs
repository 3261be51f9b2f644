//! One receive queue: its socket, and the chunks that circle between the kernel and the pool.

use std::{io, slice};

use libc::xdp_desc;
use rustix::net::{RecvFlags, recv, sockopt};

use super::queue::{Kind, Queue};
use super::umem::{Layout, QueueChunks};
use super::{CHUNK, MAX_PIECES};
use crate::checksum::Checksum;
use crate::linux::sys::Fd;
use crate::offload::{ETHERNET, get};
use crate::pool::mapping::Mapping;
use crate::{Buf, Pool, RingStats, RxPiece};

/// A frame up to this length is copied, because it would hold a whole chunk.
const SMALL: usize = 256;

pub struct Receiver {
    rx: Queue<xdp_desc>,
    fill: Queue<u64>,
    /// How many more chunks may be lent before frames are copied instead.
    lendable: usize,
    /// The frames that have been taken from `rx`. It wraps.
    consumed_frames: u32,
    socket: Fd,
}

impl Receiver {
    pub fn map(socket: Fd, layout: &Layout) -> io::Result<Self> {
        Ok(Self {
            rx: Queue::map(&socket, Kind::Rx, layout.rx_entries)?,
            fill: Queue::map(&socket, Kind::Fill, layout.fill_entries)?,
            lendable: 0,
            consumed_frames: 0,
            socket,
        })
    }

    pub fn socket(&self) -> &Fd {
        &self.socket
    }

    pub fn into_socket(self) -> Fd {
        self.socket
    }

    /// Puts the queue's chunks in its fill ring.
    pub fn provide(&mut self, chunks: QueueChunks) {
        self.lendable = chunks.lendable;
        chunks
            .all
            .for_each(|chunk| self.fill.push((chunk * CHUNK) as u64));
        self.refill();
    }

    /// Takes back a chunk that was lent. The kernel gets it at the next [`Self::refill`].
    pub fn take_back(&mut self, chunk: usize) {
        self.lendable += 1;
        self.fill.push((chunk * CHUNK) as u64);
    }

    /// Shows the kernel the chunks that have come back, and wakes a driver that waits for them.
    pub fn refill(&mut self) {
        self.fill.publish();
        if self.fill.needs_wakeup() {
            let _ = recv(&self.socket, &mut [0; 0], RecvFlags::DONTWAIT);
        }
    }

    pub fn kernel_drops(&self) -> u64 {
        sockopt::xdp_statistics(&self.socket).map_or(0, |counts| {
            counts.rx_dropped + counts.rx_ring_full.unwrap_or(0)
        })
    }

    /// The frames that the kernel has ever published in the RX ring. It wraps.
    pub fn published_frames(&self) -> u32 {
        let ends_frame = |&i: &usize| self.rx.peek(i).options & libc::XDP_PKT_CONTD == 0;
        let waiting = (0..self.rx.available()).filter(ends_frame).count() as u32;
        self.consumed_frames.wrapping_add(waiting)
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        self.rx.available() > 0
    }

    pub fn receive(
        &mut self,
        umem: &Mapping,
        generic: bool,
        pool: &mut Pool,
        batch: &mut Vec<RxPiece>,
        stats: &mut RingStats,
    ) {
        let available = self.rx.available();
        let mut taken = 0;
        while let Some(last) =
            (taken..available).find(|&i| self.rx.peek(i).options & libc::XDP_PKT_CONTD == 0)
        {
            let pieces = taken..last + 1;
            let room = batch.capacity() - batch.len();
            if room < pieces.len().min(MAX_PIECES) {
                break;
            }
            taken = pieces.end;
            self.consumed_frames = self.consumed_frames.wrapping_add(1);
            let len: usize = pieces.clone().map(|i| self.rx.peek(i).len as usize).sum();
            let checksum_ok = generic && is_unfinished(bytes(umem, self.rx.peek(pieces.start)));
            let piece = |buf: Buf, more| RxPiece {
                more,
                checksum_ok,
                ..RxPiece::new(buf)
            };

            if len > SMALL
                && pieces.len() <= self.lendable.min(MAX_PIECES)
                && pool.has_room(pieces.len() * CHUNK)
            {
                self.lendable -= pieces.len();
                batch.extend(pieces.filter_map(|i| {
                    let entry = self.rx.peek(i);
                    let address = entry.addr as usize;
                    // SAFETY: the chunk goes on the fill queue only in `take_back`.
                    let buf =
                        unsafe { pool.lend(address / CHUNK, address % CHUNK, entry.len as usize) };
                    Some(piece(buf?, i < last))
                }));
                stats.rx_frames += 1;
                continue;
            }

            let mut copy = (len <= Pool::MAX_BLOCK).then(|| pool.alloc(len)).flatten();
            for entry in pieces.map(|i| self.rx.peek(i)) {
                if let Some(buf) = &mut copy {
                    pool.append(buf, bytes(umem, entry));
                }
                self.fill.push(entry.addr & !(CHUNK as u64 - 1));
            }
            match copy {
                Some(buf) => {
                    batch.push(piece(buf, false));
                    stats.rx_frames += 1;
                }
                None => stats.rx_drops += 1,
            }
        }
        // In this order, a process that stops in between holds no more chunks than the RX ring does.
        self.refill();
        self.rx.consume(taken);
    }
}

/// The bytes of an entry of the receive queue, until its chunk is refilled.
fn bytes(umem: &Mapping, entry: xdp_desc) -> &[u8] {
    // SAFETY: the kernel names bytes of the registered memory, and is done with them.
    unsafe { slice::from_raw_parts(umem.start().add(entry.addr as usize), entry.len as usize) }
}

/// Whether the checksum field holds just the pseudo-header's sum, as a sender on this host leaves it
/// for the device, and as GRO leaves it in a frame that it has verified and coalesced. Generic XDP
/// sees both kinds and marks neither. It takes only TCP.
fn is_unfinished(frame: &[u8]) -> bool {
    let parse = || {
        let ip = frame.get(ETHERNET..).filter(|ip| ip.len() >= 28)?;
        let (addresses, mut protocol, mut start, end) = match get(frame, 12) {
            0x0800 => (
                &ip[12..20],
                ip[9],
                usize::from(ip[0] & 0xf) * 4,
                usize::from(get(ip, 2)),
            ),
            _ => (ip.get(8..40)?, ip[6], 40, 40 + usize::from(get(ip, 4))),
        };
        while matches!(
            protocol.into(),
            libc::IPPROTO_HOPOPTS | libc::IPPROTO_DSTOPTS
        ) {
            protocol = *ip.get(start)?;
            start += 8 + 8 * usize::from(*ip.get(start + 1)?);
        }
        (protocol == libc::IPPROTO_TCP as u8).then_some(())?;
        let field = start + 16;
        let mut sum = Checksum::new();
        sum.add(addresses);
        sum.add_u16(protocol.into());
        sum.add_u32(end.checked_sub(start)? as u32);
        Some(get(ip.get(field..field + 2)?, 0) == sum.fold())
    };
    parse() == Some(true)
}
