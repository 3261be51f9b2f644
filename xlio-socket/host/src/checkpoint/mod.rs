//! What the keeper needs to give the kernel the connections of a process that has died or stopped.
//!
//! Each connection has a [`Record`] and a circular copy of its send queue, in one memory file for the
//! process. The process may die between any two instructions, so bytes are stored before the count
//! that covers them, and that count before the stack can send them.

mod arena;
mod reading;

use std::cell::Cell;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, compiler_fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use xlio_netstack::TcpSnapshot;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use arena::{Arena, Block};
pub(crate) use reading::Reader;

/// The size of a connection's queue until it needs more.
const SMALLEST_QUEUE: usize = 2048;
/// Records stay for good. Kept together, they do not hold on to the pages of former queues.
const RECORDS_BLOCK: usize = 4096;
/// The small queues of fewer connections are not worth giving back.
const CROWD: usize = 64;

/// One connection. The process has it with atomic words, and the keeper reads it with plain ones.
#[derive(FromBytes, PartialEq)]
#[repr(C)]
struct Record<Word, Half> {
    /// The next record's offset in the file, counted in records, or 0. The list begins at offset 0, and only grows.
    next: Half,
    /// 1 once the program has ended its direction.
    is_shut_down: Half,
    /// The socket's `SO_COOKIE`, or 0 while the record is free.
    cookie: Word,
    /// The queue's offset in the file, above a byte that holds the logarithm of its size.
    queue: Word,
    /// Bytes since adoption that the program has written, and of those, some that the peer has acknowledged.
    written: Word,
    acked: Word,
    /// The sequence number of the first byte that the program has not read.
    unread: Half,
    /// RCV.NXT, which the stack stores before it acknowledges anything.
    rcv_nxt: Half,
    /// A [`Handshake`].
    handshake: [Word; 2],
}

/// What stays the same from adoption on.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Handshake {
    /// The sequence number from which the counts of bytes run.
    send_seq: u32,
    /// The window that was open at adoption.
    rcv_wnd: u32,
    /// What to add to [`milliseconds`] for the connection's timestamp clock.
    timestamp_offset: u32,
    mss: u16,
    /// The peer's window shift and, in the high half, ours.
    shifts: u8,
    options: u8,
}

// The bits of `Handshake::options`.
const WINDOW_SCALE: u8 = 1;
const SACK: u8 = 2;
const TIMESTAMPS: u8 = 4;

fn milliseconds() -> u32 {
    (crate::clock::now().as_nanos() / 1_000_000) as u32
}

impl Handshake {
    fn of(snapshot: &TcpSnapshot) -> Self {
        let (peer_shift, our_shift) = snapshot.window_scale.unwrap_or_default();
        Self {
            send_seq: snapshot.send_seq,
            rcv_wnd: snapshot.rcv_wnd,
            timestamp_offset: snapshot.timestamp.unwrap_or(0).wrapping_sub(milliseconds()),
            mss: snapshot.mss,
            shifts: our_shift << 4 | peer_shift,
            options: snapshot.window_scale.map_or(0, |_| WINDOW_SCALE)
                | (u8::from(snapshot.sack) * SACK)
                | snapshot.timestamp.map_or(0, |_| TIMESTAMPS),
        }
    }
}

type SharedRecord = &'static Record<AtomicU64, AtomicU32>;
type PlainRecord = Record<u64, u32>;
const RECORD_LEN: usize = size_of::<PlainRecord>();
const _: () = assert!(RECORDS_BLOCK.is_multiple_of(RECORD_LEN));

struct Store {
    arena: Arena,
    last: Option<SharedRecord>,
    free: Vec<SharedRecord>,
    /// The block that new records are cut from, and how much of it they have taken.
    newest: Option<(Block, usize)>,
    /// Checkpoints now, and the most since the arena was last trimmed.
    count: usize,
    peak: usize,
}

impl Store {
    fn take_record(&mut self) -> io::Result<SharedRecord> {
        if let Some(record) = self.free.pop() {
            return Ok(record);
        }
        let (block, at) = match self.newest {
            Some((block, taken)) if taken < block.len => (block, taken),
            // It may be a former queue, so it need not be zeros.
            _ => (self.arena.allocate(RECORDS_BLOCK)?, 0),
        };
        self.newest = Some((block, at + RECORD_LEN));
        // SAFETY: the place is in the block, aligned and ours for good, and any bytes are valid atomics.
        let record: SharedRecord = unsafe { block.start.add(at).cast().as_ref() };
        record.next.store(0, Relaxed);
        record.cookie.store(0, Relaxed);
        if let Some(last) = self.last.replace(record) {
            (last.next).store(
                ((block.offset + at as u64) / RECORD_LEN as u64) as u32,
                Release,
            );
        }
        Ok(record)
    }
}

/// A process's checkpoints.
#[derive(Clone)]
pub(crate) struct Checkpoints(Arc<Mutex<Store>>);

impl std::fmt::Debug for Checkpoints {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Checkpoints")
    }
}

impl Checkpoints {
    /// `share` passes their file to the keeper.
    pub fn open(share: impl FnOnce(BorrowedFd<'_>)) -> io::Result<Self> {
        let arena = Arena::new()?;
        share(arena.file.as_fd());
        let mut store = Store {
            arena,
            last: None,
            free: Vec::new(),
            newest: None,
            count: 0,
            peak: 0,
        };
        // This maps the file's start, which would otherwise hold up the first adoption.
        let first = store.take_record();
        store.free.extend(first);
        Ok(Self(Arc::new(Mutex::new(store))))
    }

    fn lock(&self) -> MutexGuard<'_, Store> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, cookie: u64, snapshot: &TcpSnapshot) -> io::Result<Checkpoint> {
        let mut store = self.lock();
        let record = store.take_record()?;
        let len = snapshot.send_queue.len();
        let queue = store
            .arena
            .allocate(queue_size(len))
            .inspect_err(|_| store.free.push(record))?;
        store.count += 1;
        store.peak = store.peak.max(store.count);
        let handshake: [u64; 2] = zerocopy::transmute!(Handshake::of(snapshot));
        (record.handshake.iter().zip(handshake))
            .for_each(|(word, value)| word.store(value, Relaxed));
        record.written.store(0, Relaxed);
        record.acked.store(0, Relaxed);
        record.is_shut_down.store(0, Relaxed);
        record.unread.store(snapshot.recv_seq, Relaxed);
        let rcv_nxt = (snapshot.recv_seq).wrapping_add(snapshot.recv_queue.len() as u32);
        record.rcv_nxt.store(rcv_nxt, Relaxed);
        let checkpoint = Checkpoint {
            all: self.clone(),
            record,
            queue: Cell::new(queue),
            written_at_trim: Cell::new(0),
        };
        checkpoint.use_queue(queue);
        checkpoint.append(&[IoSlice::new(&snapshot.send_queue)], len);
        record.cookie.store(cookie, Release);
        Ok(checkpoint)
    }
}

fn queue_size(bytes: usize) -> usize {
    bytes.next_power_of_two().max(SMALLEST_QUEUE)
}

impl Block {
    /// Stores the stream's bytes from `position` on, wrapping at the end of the block.
    #[inline]
    fn store(&self, position: u64, bytes: &[u8]) {
        let at = position as usize & (self.len - 1);
        let (first, second) = bytes.split_at(bytes.len().min(self.len - at));
        // SAFETY: both pieces end within the block, which nothing else in this process touches.
        unsafe {
            let start = self.start.as_ptr();
            start
                .add(at)
                .copy_from_nonoverlapping(first.as_ptr(), first.len());
            if !second.is_empty() {
                start.copy_from_nonoverlapping(second.as_ptr(), second.len().min(self.len));
            }
        }
    }
}

/// One connection's checkpoint. Dropping it does nothing, since a child drops its parent's.
pub struct Checkpoint {
    all: Checkpoints,
    record: SharedRecord,
    queue: Cell<Block>,
    written_at_trim: Cell<u64>,
}

impl std::fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Checkpoint")
    }
}

impl Checkpoint {
    /// Bytes that are written, and not known to be acknowledged.
    #[inline]
    pub fn queued(&self) -> usize {
        (self.record.written.load(Relaxed) - self.record.acked.load(Relaxed)) as usize
    }

    /// Whether `len` more bytes fit as it is.
    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        len <= self.queue.get().len - self.queued()
    }

    /// The peer has acknowledged this many bytes since adoption.
    #[inline]
    pub fn acknowledge(&self, total: u64) {
        self.record
            .acked
            .fetch_max(total.min(self.record.written.load(Relaxed)), Relaxed);
        // Their room must not be reused before this is stored.
        compiler_fence(SeqCst);
    }

    /// Makes room for `len` more bytes.
    pub fn reserve(&self, len: usize) -> io::Result<()> {
        match self.has_room(len) {
            true => Ok(()),
            false => self.resize(queue_size(self.queued() + len)),
        }
    }

    /// Adds the first `len` bytes of `data`, if they fit. Call before the stack can send them.
    #[inline]
    pub fn append(&self, data: &[IoSlice<'_>], len: usize) {
        let (queue, mut written) = (self.queue.get(), self.record.written.load(Relaxed));
        let mut left = if self.has_room(len) { len } else { 0 };
        for slice in data {
            let part = &slice[..slice.len().min(left)];
            queue.store(written, part);
            (written, left) = (written + part.len() as u64, left - part.len());
        }
        self.record.written.store(written, Release);
    }

    /// Takes back the last `len` bytes, which a worker did not accept.
    #[inline]
    pub fn retract(&self, len: usize) {
        let written = &self.record.written;
        written.store(
            written.load(Relaxed) - len.min(self.queued()) as u64,
            Relaxed,
        );
        compiler_fence(SeqCst);
    }

    /// The program has read `len` more bytes.
    #[inline]
    pub fn count_read(&self, len: usize) {
        let unread = &self.record.unread;
        unread.store(unread.load(Relaxed).wrapping_add(len as u32), Relaxed);
    }

    /// Where the stack is to [publish](xlio_netstack::TcpControl::publish_rcv_nxt) RCV.NXT.
    pub fn rcv_nxt(&self) -> &'static AtomicU32 {
        &self.record.rcv_nxt
    }

    /// The program has ended its direction. Call before the stack can send the FIN.
    pub fn shut_down(&self) {
        self.record.is_shut_down.store(1, Release);
    }

    /// Gives memory back, if nothing was written since the last call.
    pub fn trim(&self) {
        let (written, size) = (self.record.written.load(Relaxed), queue_size(self.queued()));
        if self.written_at_trim.replace(written) == written && size < self.queue.get().len {
            let _ = self.resize(size);
        }
    }

    /// The keeper is to leave the connection alone.
    pub fn remove(self) {
        self.record.cookie.store(0, SeqCst);
        let mut store = self.all.lock();
        store.arena.free(self.queue.get());
        store.free.push(self.record);
        store.count -= 1;
        if store.peak >= CROWD && store.count <= store.peak / 4 {
            store.peak = store.count;
            store.arena.trim();
        }
    }

    #[cold]
    fn resize(&self, size: usize) -> io::Result<()> {
        let mut store = self.all.lock();
        let (old, new) = (self.queue.get(), store.arena.allocate(size)?);
        // SAFETY: the block is ours, and is not written while this lives.
        let bytes = unsafe { std::slice::from_raw_parts(old.start.as_ptr(), old.len) };
        let acked = self.record.acked.load(Relaxed);
        let (second, first) = bytes.split_at(acked as usize & (old.len - 1));
        let first = &first[..first.len().min(self.queued())];
        new.store(acked, first);
        new.store(
            acked + first.len() as u64,
            &second[..self.queued() - first.len()],
        );
        self.use_queue(new);
        store.arena.free(old);
        Ok(())
    }

    fn use_queue(&self, queue: Block) {
        self.record
            .queue
            .store(queue.offset << 8 | u64::from(queue.len.ilog2()), SeqCst);
        self.queue.set(queue);
    }
}

#[cfg(test)]
mod tests;
