//! The mapped receive ring (`TPACKET_V2`).
//!
//! A frame that fits a slot is copied into the pool, so the slot is free at once. For a larger one
//! the kernel fills a slot with its start and queues the whole on the socket, in the same order;
//! `recvmmsg` then writes it straight into a block.

use std::cell::Cell;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{ptr, slice};

use arrayvec::ArrayVec;
use zerocopy::FromBytes;

use super::{sender, vnet};
use crate::linux::error::{Context, OpenError};
use crate::linux::queue_depth::receive_buffers;
use crate::linux::sys::{self, Fd, errno, syscall};
use crate::pool::mapping::{self, Mapping};
use crate::{Pool, RingOptions, RingStats, RxPiece};

/// Holds a frame of the usual MTU.
const SLOT: usize = 2048;
/// A multiple of every page size, and small enough to find in fragmented memory.
const BLOCK: usize = 64 << 10;
/// Large frames in one batch: few enough to be still in the cache when the caller reads them.
const MAX_LARGE: usize = 4;
/// Slots in a row that processors may be writing at once, one each.
const MAX_WRITERS: usize = 64;
/// Writing one takes microseconds, unless the processor stalls.
const MAX_WAIT: Duration = Duration::from_secs(1);

/// A large frame that waits on the socket.
#[derive(Clone, Copy)]
struct Large {
    /// Its place in the batch, unless it is to be dropped.
    piece: Option<usize>,
    target: libc::iovec,
}

impl Large {
    const DROPPED: Self = Self {
        piece: None,
        target: libc::iovec {
            iov_base: ptr::null_mut(),
            iov_len: 0,
        },
    };
}

pub struct Receiver {
    socket: Fd,
    slots: Mapping,
    /// A power of two.
    count: usize,
    next: usize,
    loopback: bool,
    /// The kernel clears its count when it is read.
    kernel_drops: Cell<u64>,
}

impl Receiver {
    /// How many slots a ring gets that asks for `wanted`.
    pub fn slots_for(wanted: u32) -> usize {
        receive_buffers(wanted, SLOT)
    }

    /// A socket for [`Self::new`] with `count` slots, still to be filtered, [allocated](Self::allocate)
    /// and bound.
    pub fn open(options: &RingOptions, count: usize) -> Result<Fd, OpenError> {
        match &options.receive_socket {
            Some(socket) if Self::slots_for(options.rx_buffers) == count => {
                Fd::with_borrowed(socket.as_fd(), |it| it.copy_above(options.min_fd))
                    .to("copy the receive socket")
            }
            _ => Ok(sender::socket()?.raised(options.min_fd)),
        }
    }

    /// Gives a socket its slots, unless it has them. If another thread is doing that, this waits for it.
    pub fn allocate(socket: &Fd, count: usize) -> Result<(), OpenError> {
        // For the frames that do not fit a slot.
        let queued = (2 * SLOT * count) as _;
        let request = libc::tpacket_req {
            tp_block_size: BLOCK as u32,
            tp_block_nr: (SLOT * count / BLOCK) as u32,
            tp_frame_size: SLOT as u32,
            tp_frame_nr: count as u32,
        };
        let set = |name, value: i32| socket.set(libc::SOL_PACKET, name, &value);
        // Saves a clone of each outgoing frame since Linux 4.20. The filters refuse them anyway.
        let _ = set(libc::PACKET_IGNORE_OUTGOING, 1);
        let version = libc::tpacket_versions::TPACKET_V2 as i32;
        let allocated = set(libc::PACKET_VNET_HDR, 1)
            .and_then(|()| set(libc::PACKET_VERSION, version))
            .and_then(|()| set(libc::PACKET_COPY_THRESH, 1))
            .and_then(|()| socket.set_buffer(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF, queued))
            .and_then(|()| socket.set(libc::SOL_PACKET, libc::PACKET_RX_RING, &request));
        match allocated {
            Err(error) if errno(&error) == libc::EBUSY => Ok(()),
            result => result.to("allocate the receive ring"),
        }
    }

    pub fn new(socket: Fd, count: usize, loopback: bool) -> Result<Self, OpenError> {
        let slots = mapping::shared(&socket, 0, SLOT * count).to("map the receive ring")?;
        Ok(Self {
            socket,
            slots,
            count,
            next: 0,
            loopback,
            kernel_drops: Cell::new(0),
        })
    }

    pub fn socket(&self) -> &Fd {
        &self.socket
    }

    pub fn kernel_drops(&self) -> u64 {
        let mut counts = libc::tpacket_stats {
            tp_packets: 0,
            tp_drops: 0,
        };
        let (socket, mut len) = (self.socket.raw(), size_of_val(&counts) as libc::socklen_t);
        let (level, name) = (libc::SOL_PACKET, libc::PACKET_STATISTICS);
        // SAFETY: the kernel writes at most `len` bytes.
        let _ = unsafe {
            syscall!(
                SYS_getsockopt,
                socket,
                level,
                name,
                &raw mut counts,
                &raw mut len
            )
        };
        self.kernel_drops
            .update(|total| total + u64::from(counts.tp_drops));
        self.kernel_drops.get()
    }

    #[inline]
    fn slot(&self) -> *mut u8 {
        self.slots.start().wrapping_add(self.next * SLOT)
    }

    #[inline]
    fn status(&self) -> &AtomicU32 {
        // SAFETY: each slot starts with its aligned status word, which both sides access whole.
        unsafe { AtomicU32::from_ptr(self.slot().cast()) }
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        self.status().load(Ordering::Acquire) & libc::TP_STATUS_USER != 0
    }

    /// Whether the kernel has filled the slot that comes `offset` after the next.
    fn is_filled(&self, offset: usize) -> bool {
        let index = (self.next + offset) & (self.count - 1);
        let slot = self.slots.start().wrapping_add(index * SLOT);
        // SAFETY: as in `status`.
        let status = unsafe { AtomicU32::from_ptr(slot.cast()) };
        status.load(Ordering::Acquire) & libc::TP_STATUS_USER != 0
    }

    /// Waits for each slot that comes before a filled one. Linux hands them out in order, and
    /// fills them without its lock.
    pub fn wait_for_frames(&self) {
        let (mut end, mut offset) = (0, 0);
        while offset < self.count.min(end + MAX_WRITERS) {
            offset += 1;
            if self.is_filled(offset - 1) {
                end = offset;
            }
        }
        let mut since = None;
        for offset in 0..end {
            while !self.is_filled(offset)
                && since.get_or_insert_with(Instant::now).elapsed() < MAX_WAIT
            {
                std::hint::spin_loop();
            }
        }
    }

    pub fn receive(&mut self, pool: &mut Pool, batch: &mut Vec<RxPiece>, stats: &mut RingStats) {
        let mut large = ArrayVec::<Large, MAX_LARGE>::new();
        let first = batch.len();
        // Dropped frames use up the budget too, so that a flood cannot keep us here.
        for _ in first..batch.capacity() {
            if large.is_full() || !self.is_ready() {
                break;
            }
            // SAFETY: the slot is ours until its status is written below.
            let (header, slot) = unsafe {
                let slot = self.slot();
                (
                    slot.cast::<libc::tpacket2_hdr>().read(),
                    slice::from_raw_parts(slot, SLOT),
                )
            };
            let len = header.tp_len as usize;
            let queued = header.tp_status & libc::TP_STATUS_COPY != 0;
            let (before, bytes) = slot.split_at(usize::from(header.tp_mac).min(SLOT));
            let whole = len <= if queued { Pool::MAX_BLOCK } else { bytes.len() };

            let mut entry = Large::DROPPED;
            if whole
                && let Ok((_, offloads)) = vnet::Header::read_from_suffix(before)
                && let Some(mut buf) = pool.alloc(len)
            {
                if queued {
                    let iov_base = pool.extend(&mut buf, len).as_mut_ptr().cast();
                    let target = libc::iovec {
                        iov_base,
                        iov_len: len,
                    };
                    entry = Large {
                        piece: Some(batch.len()),
                        target,
                    };
                } else {
                    pool.append(&mut buf, &bytes[..len]);
                }
                batch.push(RxPiece {
                    checksum_ok: self.loopback || offloads.checksum_ok(),
                    segment_size: offloads.gso_size,
                    timestamp: u64::from(header.tp_sec) * 1_000_000_000 + u64::from(header.tp_nsec),
                    ..RxPiece::new(buf)
                });
            } else {
                stats.rx_drops += 1;
            }
            if queued {
                large.push(entry);
            }
            self.status()
                .store(libc::TP_STATUS_KERNEL, Ordering::Release);
            self.next = (self.next + 1) & (self.count - 1);
        }

        if !large.is_empty() {
            let arrived = self.fetch(&large);
            for (entry, arrived) in large.iter().zip(arrived).rev() {
                if let (Some(index), false) = (entry.piece, arrived) {
                    pool.release(batch.remove(index).buf);
                    stats.rx_drops += 1;
                }
            }
        }
        stats.rx_frames += (batch.len() - first) as u64;
    }

    /// Takes the large frames off the socket, and says which of them filled their targets.
    fn fetch(&self, large: &[Large]) -> [bool; MAX_LARGE] {
        let mut skipped = [0u8; vnet::LEN];
        let skip = libc::iovec {
            iov_base: skipped.as_mut_ptr().cast(),
            iov_len: vnet::LEN,
        };
        let mut vectors = [[skip; 2]; MAX_LARGE];
        for (pair, entry) in vectors.iter_mut().zip(large) {
            pair[1] = entry.target;
        }
        let mut messages = vectors
            .each_mut()
            .map(|pair| sys::message(pair.as_mut_ptr(), 2));
        let (socket, flags) = (self.socket.raw(), libc::MSG_DONTWAIT | libc::MSG_TRUNC);
        let mut done = 0;
        while done < large.len() {
            let rest = &mut messages[done..large.len()];
            // SAFETY: the targets are blocks that the batch holds and nobody has seen yet.
            match unsafe {
                syscall!(
                    SYS_recvmmsg,
                    socket,
                    rest.as_mut_ptr(),
                    rest.len(),
                    flags,
                    0
                )
            } {
                Ok(count) => done += count,
                // The interface went down at some time. That is reported once, ahead of the frames.
                Err(error) if errno(&error) == libc::ENETDOWN => {}
                Err(_) => break,
            }
        }
        std::array::from_fn(|i| messages[i].msg_len as usize == vnet::LEN + vectors[i][1].iov_len)
    }
}
