//! The single-producer, single-consumer queues that an AF_XDP socket shares with the kernel.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::linux::mapping::{self, Mapping};
use crate::linux::sys::Fd;

/// Which of a socket's queues, in the order of `struct xdp_mmap_offsets`.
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
        let option = match self {
            Kind::Rx => libc::XDP_RX_RING,
            Kind::Tx => libc::XDP_TX_RING,
            Kind::Fill => libc::XDP_UMEM_FILL_RING,
            Kind::Completion => libc::XDP_UMEM_COMPLETION_RING,
        };
        socket.set(libc::SOL_XDP, option, &(len.next_power_of_two() as u32))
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
        let page = match kind {
            Kind::Rx => 0,
            Kind::Tx => 0x8000_0000,
            Kind::Fill => 0x1_0000_0000,
            Kind::Completion => 0x1_8000_0000,
        };
        let len = len.next_power_of_two();
        let offsets = socket.get::<u64, 16>(libc::SOL_XDP, libc::XDP_MMAP_OFFSETS)?;
        let [producer, consumer, entries, flags] =
            offsets.as_chunks().0[kind as usize].map(|offset| offset as usize);
        let mapping = mapping::shared(socket, page, entries + len * size_of::<T>())?;
        let at = |offset| mapping.start().wrapping_add(offset);
        Ok(Self {
            producer: at(producer).cast(),
            consumer: at(consumer).cast(),
            flags: at(flags).cast(),
            entries: at(entries).cast(),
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
