//! The packet memory that an `xdp` ring's sockets share (the UMEM), and how it is divided.

use std::io;
use std::ops::Range;

use rustix::net::xdp::{XdpUmemReg, XdpUmemRegFlags};

use super::CHUNK;
use super::transmitter::TX_CHUNKS;
use crate::linux::interface::Interface;
use crate::linux::sys::Fd;
use crate::pool::mapping::Mapping;

/// Frames that can wait on all queues together: a 4 MB window fits beside those that are lent.
const RX_ENTRIES: usize = 2048;
const MIN_QUEUE_ENTRIES: usize = 512;
/// For a driver that does not report the size of its receive ring.
const ASSUMED_DRIVER_RING: u32 = 2048;
/// Drivers take chunks in batches, and hold those of a frame that is not complete yet.
const DRIVER_BATCH: usize = 128;

/// The receive chunks of a ring. The transmit chunks follow them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    /// For all queues together.
    pub(super) rx_chunks: usize,
    /// The size of each socket's RX ring.
    pub(super) rx_entries: usize,
    /// The size of each socket's fill ring, which can hold all of its chunks.
    pub(super) fill_entries: usize,
    /// How many chunks of each queue may be lent, if that is not a share of them.
    lendable: Option<usize>,
}

/// One queue's part of the receive chunks.
pub(super) struct QueueChunks {
    pub(super) all: Range<usize>,
    /// How many of them may be on loan to the caller at once.
    pub(super) lendable: usize,
}

impl Layout {
    /// The kernel copies frames into the chunks, so running out of them costs only our own frames.
    pub(super) fn copying(interface: &Interface) -> Self {
        let queues = interface.queues.unwrap_or(1) as usize;
        let rx_chunks = RX_ENTRIES.max(queues * MIN_QUEUE_ENTRIES);
        Self {
            rx_chunks,
            rx_entries: rx_chunks / queues,
            fill_entries: rx_chunks / queues,
            lendable: None,
        }
    }

    /// The device receives all of the host's frames into the chunks, so it must never run out.
    ///
    /// A process that stops reading holds at most a full RX ring and what it has lent. The kernel
    /// drops its further frames and reuses their chunks, and the rest fill the driver's own ring.
    pub(super) fn zero_copy(interface: &Interface, queues: usize) -> Self {
        let rx_entries = 1 << (RX_ENTRIES / queues).max(MIN_QUEUE_ENTRIES).ilog2();
        let lendable = share_to_lend(rx_entries);
        let driver = interface.rx_ring.unwrap_or(ASSUMED_DRIVER_RING) as usize + DRIVER_BATCH;
        let fill_entries = rx_entries + lendable + driver;
        Self {
            rx_chunks: queues * fill_entries,
            rx_entries,
            fill_entries,
            lendable: Some(lendable),
        }
    }

    /// The bytes of the whole UMEM.
    pub(super) fn len(&self) -> usize {
        (self.rx_chunks + TX_CHUNKS) * CHUNK
    }

    /// The chunks of one of so many queues.
    pub(super) fn of_queue(&self, queue: usize, queues: usize) -> QueueChunks {
        let share = self.rx_chunks / queues;
        QueueChunks {
            all: queue * share..(queue + 1) * share,
            lendable: self.lendable.unwrap_or(share_to_lend(share)),
        }
    }
}

fn share_to_lend(chunks: usize) -> usize {
    chunks * 3 / 8
}

pub(super) fn register(socket: &Fd, umem: &Mapping) -> io::Result<()> {
    let registration = XdpUmemReg {
        addr: umem.start() as u64,
        len: umem.len() as u64,
        chunk_size: CHUNK as u32,
        headroom: 0,
        flags: XdpUmemRegFlags::empty(),
        tx_metadata_len: 0,
    };
    Ok(rustix::net::sockopt::set_xdp_umem_reg(
        socket,
        registration,
    )?)
}
