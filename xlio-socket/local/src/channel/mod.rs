//! One end of a connection: the kernel's bytes first, then the ring's.

mod filler;
mod kernel;
mod pace;
mod retire;
mod stand_in;

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::Errno;
use xlio_host::Shadow;
use xlio_netstack::{Readiness, RecvMode};
use xlio_shm::access;

pub use retire::Activity;

use crate::Obstacle;
use crate::daemon::Ticket;
use crate::link::{Link, Signal};
use crate::protocol::Published;
use crate::ring::{CAPACITY, Corrupt, Memory, ROOM, Reader, RingPoller, Writer};
use crate::wait_budget::WaitBudget;

/// A long write is published in pieces, so that the reader copies while the writer does.
const PIECE: usize = 64 << 10;
/// Calls through the kernel after which a peer that has not attached is given up.
const MAX_KERNEL_CALLS: u32 = 4096;
/// With more than this still in the kernel's queue, the ring's bytes might not fit behind it.
const BACKLOG: usize = 64 << 10;

/// Why a call on a [`Channel`] did nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallError {
    /// It failed, or with [`Errno::AGAIN`] would block.
    Failed(Errno),
    /// Call [`Channel::retire`], and use the kernel.
    Over,
}

impl From<Corrupt> for CallError {
    fn from(_: Corrupt) -> Self {
        Self::Over
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sending {
    /// The peer has not attached yet.
    Kernel,
    /// Nothing may be written until the reader has caught up.
    Paused,
    Ring,
    /// Through the kernel again, while there is still something to read from the ring.
    FellBack,
}

/// One end of a connection on shared memory. No call blocks, and each is given the kernel's socket.
pub struct Channel {
    pub(crate) memory: Memory,
    pub(crate) link: Arc<Link>,
    pub(crate) slot: usize,
    /// Its place in its poll set.
    pub(crate) poll_index: usize,
    pub(crate) ticket: Option<Ticket>,
    writer: Writer,
    reader: Reader,
    sending: Sending,
    /// Bytes read from the kernel, until the ring's turn comes.
    kernel_read: Option<u64>,
    /// Bytes written to the kernel before the ring, once that is settled.
    kernel_written: Option<u64>,
    accepted: bool,
    kernel_calls: u32,
    /// The kernel has had no room, so a writer may be waiting to hear of some.
    kernel_was_full: bool,
    pace: pace::Pace,
    retirement: retire::Retirement,
    wait_budget: Arc<WaitBudget>,
}

impl Channel {
    pub(crate) fn new(memory: Memory, link: Arc<Link>, wait_budget: Arc<WaitBudget>) -> Self {
        Self {
            writer: Writer::new(memory.clone(), link.side),
            reader: Reader::new(memory.clone(), 1 - link.side),
            memory,
            link,
            slot: 0,
            poll_index: 0,
            ticket: None,
            sending: Sending::Kernel,
            kernel_read: None,
            kernel_written: None,
            accepted: false,
            kernel_calls: 0,
            kernel_was_full: false,
            pace: pace::Pace::default(),
            retirement: retire::Retirement::default(),
            wait_budget,
        }
    }

    pub(crate) fn attach(
        &mut self,
        shadow: Shadow<'_>,
        slot: usize,
        accepted: bool,
    ) -> io::Result<()> {
        if self.writer.cursors().is_retired() {
            return Err(io::Error::other("its peer has withdrawn"));
        }
        (self.kernel_read, self.slot, self.accepted) =
            (Some(kernel::bytes_read(shadow)?), slot, accepted);
        self.kernel_was_full = !kernel::readiness(shadow).contains(Readiness::WRITABLE);
        self.memory.descriptors[self.link.side].store(shadow.0.as_raw_fd() as u32, SeqCst);
        self.memory.slots[self.link.side].store(slot as u32 + 1, SeqCst);
        self.advance(shadow);
        self.peer_slot()
            .into_iter()
            .for_each(|slot| self.link.announce(slot));
        Ok(())
    }

    #[inline]
    fn peer_slot(&self) -> Option<usize> {
        (self.memory.slots[(self.link.side + 1) % 2].load(SeqCst) as usize).checked_sub(1)
    }

    #[inline]
    fn signal(&self) {
        let word = self.memory.signals[(self.link.side + 1) % 2].load(SeqCst);
        if let Some(signal) = Signal::from_word(word) {
            self.link.signal(signal);
        }
    }

    /// Whether both ends have attached.
    pub fn is_shared(&self) -> bool {
        self.peer_slot().is_some()
    }

    /// Whether the daemon found its peer, and so holds it against the host's policy.
    pub fn is_introduced(&self) -> bool {
        self.ticket.as_ref().is_some_and(|it| it.needs_peer)
    }

    /// Whether a daemon was asked to judge it.
    pub fn is_watched(&self) -> bool {
        self.ticket.as_ref().is_some_and(|it| it.is_registered)
    }

    /// Why the daemon wants it back on the kernel, if it does.
    pub fn revocation(&self) -> Option<Obstacle> {
        self.ticket.as_ref()?.revocation()
    }

    /// Bytes sent and received through the rings.
    pub fn totals(&self) -> (u64, u64) {
        (self.writer.written(), self.reader.taken())
    }

    /// Moves each direction to its ring when its time has come.
    #[inline]
    fn advance(&mut self, shadow: Shadow<'_>) {
        if self.sending != Sending::Ring || self.kernel_read.is_some() {
            self.advance_slowly(shadow);
        }
    }

    #[cold]
    fn advance_slowly(&mut self, shadow: Shadow<'_>) {
        if self.sending == Sending::Kernel
            && self.is_shared()
            && let Some((written, queued)) = self.bytes_written(shadow)
        {
            self.writer.cursors().set_switch(written);
            self.kernel_written = Some(written);
            if queued > 0 {
                kernel::push(shadow);
            }
            self.sending = if queued > BACKLOG {
                Sending::Paused
            } else {
                Sending::Ring
            };
        }
        if self.sending == Sending::Paused {
            self.writer.cursors().want_room();
            if self.writer.cursors().is_caught_up() {
                self.sending = Sending::Ring;
            }
        }
        if self.kernel_read.is_some() && self.kernel_read == self.reader.cursors().switch() {
            self.kernel_read = None;
            kernel::acknowledge(shadow);
            self.reader.cursors().set_caught_up();
            self.grant_room();
        }
        if self.retirement.is_draining {
            self.reconcile(shadow);
        }
    }

    /// An end whose own counts agree knows which of the two connected, and tells the other.
    fn bytes_written(&mut self, shadow: Shadow<'_>) -> Option<(u64, usize)> {
        let (ours, theirs) = (self.link.side as u32 + 1, 2 - self.link.side as u32);
        let opener = self.memory.opener.load(SeqCst);
        if opener != 0 {
            self.accepted = opener != ours;
        }
        let counts = kernel::bytes_written(shadow, self.accepted, opener != 0)?;
        (self.memory.opener).store(if self.accepted { theirs } else { ours }, SeqCst);
        Some(counts)
    }

    #[inline]
    fn grant_room(&self) {
        if self.reader.cursors().grant_room() {
            self.signal();
        }
    }

    /// Free bytes in the ring. If there are fewer than `wanted`, the reader will tell us of more.
    #[inline]
    fn room(&mut self, wanted: usize) -> Result<usize, Corrupt> {
        match self.writer.room(wanted)? {
            room if room >= wanted => Ok(room),
            _ => {
                self.writer.cursors().want_room();
                self.writer.room(wanted)
            }
        }
    }

    /// Sends as much as fits.
    #[inline(always)]
    pub fn send(&mut self, shadow: Shadow<'_>, data: &[IoSlice<'_>]) -> Result<usize, CallError> {
        if let ([bytes], Sending::Ring) = (data, self.sending)
            && !bytes.is_empty()
            && !self.is_over()
            && let Some(published) = self.writer.write_small(bytes)
        {
            self.pace.sent();
            self.follow_up(shadow, &published);
            return Ok(bytes.len());
        }
        self.send_any(shadow, data)
    }

    #[inline(always)]
    fn follow_up(&mut self, shadow: Shadow<'_>, published: &Published) {
        if published.retired {
            // The reader is not waiting for these, so they must be with the kernel before we return.
            self.fall_back(shadow);
        } else if published.signal {
            self.signal();
        }
    }

    fn send_any(&mut self, shadow: Shadow<'_>, data: &[IoSlice<'_>]) -> Result<usize, CallError> {
        self.advance(shadow);
        match self.sending {
            _ if self.is_over() => return Err(CallError::Over),
            Sending::Ring => {}
            Sending::Paused => return Err(CallError::Failed(Errno::AGAIN)),
            Sending::Kernel | Sending::FellBack => {
                self.kernel_calls += u32::from(self.sending == Sending::Kernel);
                let sent = kernel::send(shadow, data);
                self.kernel_was_full |= sent != Ok(data.iter().map(|slice| slice.len()).sum());
                return sent.map_err(CallError::Failed);
            }
        }
        self.pace.sent();
        let (total, mut sent) = (data.iter().map(|slice| slice.len()).sum::<usize>(), 0);
        while sent < total {
            let wanted = (total - sent).min(PIECE);
            let len = match self.room(wanted) {
                Ok(room) => room.min(wanted),
                Err(Corrupt) if sent == 0 => return Err(CallError::Over),
                Err(Corrupt) => 0,
            };
            if len == 0 || !access::can_gather(data, sent, len) {
                return match (sent, len) {
                    (0, 0) => Err(CallError::Failed(Errno::AGAIN)),
                    (0, _) => Err(CallError::Failed(Errno::FAULT)),
                    _ => Ok(sent),
                };
            }
            let published = self.writer.write(data, sent, len);
            sent += len;
            self.follow_up(shadow, &published);
            if published.retired {
                if sent < total {
                    sent += kernel::send_rest(shadow, data, sent);
                }
                break;
            }
        }
        Ok(sent)
    }

    /// Takes what has arrived. 0 is the end of the stream, unless `into` is empty.
    #[inline(always)]
    pub fn recv(
        &mut self,
        shadow: Shadow<'_>,
        into: &mut [IoSliceMut<'_>],
        mode: RecvMode,
    ) -> Result<usize, CallError> {
        // The commonest read gets a copy of `take` without its loops and choices.
        if let ([_], RecvMode::Consume, Sending::Ring, None) =
            (&*into, mode, self.sending, self.kernel_read)
            && !self.is_over()
        {
            return self.take(into, 0, RecvMode::Consume);
        }
        self.recv_any(shadow, into, mode)
    }

    #[inline(never)]
    fn recv_any(
        &mut self,
        shadow: Shadow<'_>,
        into: &mut [IoSliceMut<'_>],
        mode: RecvMode,
    ) -> Result<usize, CallError> {
        self.advance(shadow);
        if self.is_over() {
            return Err(CallError::Over);
        }
        let Some(before) = self.kernel_read else {
            return self.take(into, 0, mode);
        };
        self.kernel_calls += u32::from(!self.is_shared());
        let len = self.recv_from_kernel(shadow, into, mode, before)?;
        let read = Some(before + len as u64);
        let has_reached_ring = if mode == RecvMode::Peek {
            read == self.reader.cursors().switch()
        } else {
            self.kernel_read = read;
            self.advance(shadow);
            self.kernel_read.is_none()
        };
        // Programs take a short read to mean that there is no more.
        match has_reached_ring {
            true => Ok(len + self.take(into, len, mode).unwrap_or(0)),
            false => Ok(len),
        }
    }

    #[inline(always)]
    fn take(
        &mut self,
        into: &mut [IoSliceMut<'_>],
        skip: usize,
        mode: RecvMode,
    ) -> Result<usize, CallError> {
        self.pace.before_read();
        let available = self.reader.available()?;
        if available == 0 {
            return Err(CallError::Failed(Errno::AGAIN));
        }
        let mut len = available.min(into.iter().map(|slice| slice.len()).sum::<usize>() - skip);
        if mode != RecvMode::Discard {
            // As Linux does with its packets, this gives the whole pieces that lie before a bad page.
            while !access::can_scatter(into, skip, len) {
                len = (len - 1) / PIECE * PIECE;
                if len == 0 {
                    return Err(CallError::Failed(Errno::FAULT));
                }
            }
            self.reader.copy(into, skip, len);
        }
        if mode != RecvMode::Peek {
            if !self.reader.take(len) {
                self.take_revoked(len)?;
            }
            if len == available {
                self.pace.emptied(len);
            }
            // If the writer has added more since, there is another take to come.
            if CAPACITY - (available - len) >= ROOM {
                self.grant_room();
            }
        } else {
            self.check_not_released()?;
        }
        Ok(len)
    }

    /// What `poll` would report.
    #[inline]
    pub fn readiness(&mut self, shadow: Shadow<'_>) -> Readiness {
        self.advance(shadow);
        let ring_sends = matches!(self.sending, Sending::Ring | Sending::Paused);
        let mut readiness = if ring_sends && self.kernel_read.is_none() {
            Readiness::empty()
        } else {
            kernel::readiness(shadow)
        };
        self.kernel_was_full |= !ring_sends && !readiness.contains(Readiness::WRITABLE);
        if ring_sends {
            readiness.set(
                Readiness::WRITABLE,
                self.sending == Sending::Ring && !matches!(self.room(ROOM), Ok(..ROOM)),
            );
        }
        if self.kernel_read.is_none() && self.reader.available() != Ok(0) {
            readiness |= Readiness::READABLE;
        }
        readiness
    }

    /// A way to wait for the ring's next bytes while others use the channel.
    #[inline]
    pub fn ring_poller(&self) -> RingPoller {
        self.reader.ring_poller()
    }

    /// Bytes waiting to be read.
    pub fn unread(&mut self, shadow: Shadow<'_>) -> usize {
        self.advance(shadow);
        let in_kernel = rustix::io::ioctl_fionread(shadow).unwrap_or(0);
        let before_ring = match (self.kernel_read, self.reader.cursors().switch()) {
            (Some(read), Some(switch)) => switch.saturating_sub(read).min(in_kernel),
            (Some(_), None) => in_kernel,
            (None, _) => 0,
        };
        // What follows those in the kernel begins with the ring's bytes, resent.
        let after = ((in_kernel - before_ring) as usize).saturating_sub(self.bytes_to_discard());
        before_ring as usize + after.max(self.reader.available().unwrap_or(0))
    }
}
