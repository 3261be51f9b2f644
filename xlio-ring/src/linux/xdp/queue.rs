//! The single-producer, single-consumer queues that an AF_XDP socket shares with the kernel.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::net::{sockopt, xdp};

use crate::linux::sys::Fd;
use crate::pool::mapping::{self, Mapping};

/// Which of a socket's queues.
#[derive(Clone, Copy)]
pub enum Kind {
    Rx,
    Tx,
    Fill,
    Completion,
}

impl Kind {
    /// Creates a queue of at least `len` entries.
    pub fn create(self, socket: &Fd, len: usize) -> io::Result<()> {
        let entries = len.next_power_of_two() as u32;
        Ok(match self {
            Kind::Rx => sockopt::set_xdp_rx_ring_size(socket, entries),
            Kind::Tx => sockopt::set_xdp_tx_ring_size(socket, entries),
            Kind::Fill => sockopt::set_xdp_umem_fill_ring_size(socket, entries),
            Kind::Completion => sockopt::set_xdp_umem_completion_ring_size(socket, entries),
        }?)
    }
}

/// Our end of a queue of plain `T`. Use either the producer's methods or the consumer's.
pub struct Queue<T> {
    producer: *mut u32,
    consumer: *mut u32,
    flags: *mut u32,
    entries: *mut T,
    mask: u32,
    /// Our index, which runs ahead of the shared one until it is published.
    position: u32,
    _mapping: Mapping,
}

// SAFETY: the pointers lead into the mapping, which moves with them.
unsafe impl<T> Send for Queue<T> {}

impl<T: Copy> Queue<T> {
    /// Maps a queue that was created with this `len` and is unused. Once the socket is bound, that
    /// needs Linux 6.4.
    pub fn map(socket: &Fd, kind: Kind, len: usize) -> io::Result<Self> {
        let all = sockopt::xdp_mmap_offsets(socket)?;
        let (page, offsets) = match kind {
            Kind::Rx => (xdp::XDP_PGOFF_RX_RING, all.rx),
            Kind::Tx => (xdp::XDP_PGOFF_TX_RING, all.tx),
            Kind::Fill => (xdp::XDP_UMEM_PGOFF_FILL_RING, all.fr),
            Kind::Completion => (xdp::XDP_UMEM_PGOFF_COMPLETION_RING, all.cr),
        };
        let len = len.next_power_of_two();
        let mapping = mapping::shared(socket, page, offsets.desc as usize + len * size_of::<T>())?;
        let at = |offset: u64| mapping.start().wrapping_add(offset as usize);
        Ok(Self {
            producer: at(offsets.producer).cast(),
            consumer: at(offsets.consumer).cast(),
            flags: at(offsets.flags.ok_or(io::ErrorKind::Unsupported)?).cast(),
            entries: at(offsets.desc).cast(),
            mask: len as u32 - 1,
            position: 0,
            _mapping: mapping,
        })
    }

    #[inline]
    fn word(&self, word: *mut u32) -> &AtomicU32 {
        // SAFETY: one of the three aligned words in the mapping, which both sides access whole.
        unsafe { AtomicU32::from_ptr(word) }
    }

    #[inline]
    fn entry(&self, ahead: usize) -> *mut T {
        self.entries
            .wrapping_add((self.position.wrapping_add(ahead as u32) & self.mask) as usize)
    }

    /// Whether the kernel waits for a system call before it looks at this queue.
    #[inline]
    pub fn needs_wakeup(&self) -> bool {
        self.word(self.flags).load(Ordering::Relaxed) & libc::XDP_RING_NEED_WAKEUP != 0
    }

    /// Consumer: how many entries wait.
    #[inline]
    pub fn available(&self) -> usize {
        self.word(self.producer)
            .load(Ordering::Acquire)
            .wrapping_sub(self.position) as usize
    }

    /// Consumer: one of the available entries.
    #[inline]
    pub fn peek(&self, ahead: usize) -> T {
        // SAFETY: the index is masked, and the kernel leaves available entries alone.
        unsafe { self.entry(ahead).read() }
    }

    /// Consumer: gives entries back.
    #[inline]
    pub fn consume(&mut self, count: usize) {
        self.position = self.position.wrapping_add(count as u32);
        self.word(self.consumer)
            .store(self.position, Ordering::Release);
    }

    /// Producer: adds an entry. There is room, since a queue has an entry for each of its chunks.
    #[inline]
    pub fn push(&mut self, entry: T) {
        // SAFETY: the index is masked, and the kernel does not read it until it is published.
        unsafe { self.entry(0).write(entry) };
        self.position = self.position.wrapping_add(1);
    }

    /// Producer: shows the kernel what was pushed.
    #[inline]
    pub fn publish(&mut self) {
        self.word(self.producer)
            .store(self.position, Ordering::Release);
    }

    /// Producer: how many entries the kernel has yet to take.
    #[inline]
    pub fn outstanding(&self) -> usize {
        self.position
            .wrapping_sub(self.word(self.consumer).load(Ordering::Acquire)) as usize
    }
}
