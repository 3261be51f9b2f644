//! What two processes share for all the streams between them: inboxes and doorbells.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, Ordering::Relaxed};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use xlio_host::PrivateFd;
use xlio_shm::{PeerSocket, Shareable, Shared, unix};

use crate::protocol::Inbox;

/// Streams in one process.
pub(crate) const SLOTS: usize = 32_768;
/// How many [`PollSet`](crate::PollSet)s a process has.
pub const POLL_SETS: usize = 16;

/// Twice the messages and late signals that an honest peer sends for one stream.
const CREDIT: i64 = 8;

#[repr(C)]
pub(crate) struct Inboxes {
    joined: AtomicU32,
    /// By the poll set, and then by the side that owns them. Most processes touch only the first pages.
    inboxes: [[Inbox<{ SLOTS / 64 }>; 2]; POLL_SETS],
}

// SAFETY: only atomics.
unsafe impl Shareable for Inboxes {}

/// Where one end of a stream wants to be told of news.
#[derive(Clone, Copy)]
pub(crate) struct Signal {
    pub(crate) poll_set: usize,
    /// Its bit in that set's inbox.
    pub(crate) index: usize,
}

impl Signal {
    /// Never 0.
    pub(crate) fn to_word(self) -> u32 {
        (self.poll_set * SLOTS + self.index + 1) as u32
    }

    #[inline]
    pub(crate) fn from_word(word: u32) -> Option<Self> {
        let number = (word as usize).checked_sub(1)?;
        Some(Self {
            poll_set: number / SLOTS,
            index: number % SLOTS,
        })
    }
}

/// Two connections to a peer, for a [`Link`] if one is needed. The peer has never held our ends. If it had,
/// it could keep them locked, or change their options.
pub(crate) struct Sockets {
    pub(crate) control: PeerSocket<PrivateFd>,
    pub(crate) doorbell: PeerSocket<PrivateFd>,
}

/// Moves a new socket to a peer out of the program's range of numbers.
pub(crate) fn private(socket: OwnedFd) -> io::Result<PeerSocket<PrivateFd>> {
    PeerSocket::new(socket).renumber(|it| PrivateFd::one_of_many(it))
}

pub(crate) struct Link {
    pub(crate) id: u64,
    /// The process at the other end, where the kernel can name it to us.
    pub(crate) process: Option<u64>,
    /// 0 for the side that made it.
    pub(crate) side: usize,
    memory: Shared<Inboxes>,
    /// Wakes threads that sleep for data. Sockets, because a send to one can be told not to block.
    pub(crate) doorbell: PeerSocket<PrivateFd>,
    /// Carries the slots that the peer's housekeeping should look at. It ends when the peer does.
    pub(crate) control: Arc<PeerSocket<PrivateFd>>,
    /// Whether the kernel lets no further descriptor into the doorbell.
    refuses_files: bool,
    /// Whether the doorbell has also been found empty since.
    has_no_files: AtomicBool,
    broken: AtomicBool,
    /// How many more announcements, and signals for streams that are not its own, the peer may send.
    credit: AtomicI64,
}

impl Link {
    pub(crate) fn new(
        id: u64,
        process: Option<u64>,
        side: usize,
        memory: Shared<Inboxes>,
        Sockets { control, doorbell }: Sockets,
    ) -> Self {
        let refuses_files = unix::allow_files(&doorbell, false);
        unix::allow_files(&control, false);
        memory.joined.fetch_or(side as u32, Relaxed);
        Self {
            id,
            process,
            side,
            memory,
            doorbell,
            control: Arc::new(control),
            refuses_files,
            has_no_files: AtomicBool::new(false),
            broken: AtomicBool::new(false),
            credit: AtomicI64::new(0),
        }
    }

    pub(crate) fn expect_stream(&self) {
        self.credit.fetch_add(CREDIT, Relaxed);
    }

    /// Counts work that the peer has caused. One that causes too much is treated as dead.
    #[cold]
    pub(crate) fn charge(&self) {
        if self.credit.fetch_sub(1, Relaxed) == 0 {
            self.end();
        }
    }

    #[cold]
    fn end(&self) {
        if !self.broken.swap(true, Relaxed) {
            // That also wakes our own housekeeping.
            for socket in [&*self.control, &self.doorbell] {
                let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Both);
            }
        }
    }

    /// Whether the peer has been [charged](Self::charge) too much.
    #[inline]
    pub(crate) fn is_abused(&self) -> bool {
        self.credit.load(Relaxed) < 0
    }

    /// Whether the invited side has taken it up.
    pub(crate) fn is_joined(&self) -> bool {
        self.memory.joined.load(Relaxed) != 0
    }

    #[inline]
    pub(crate) fn inbox(&self, poll_set: usize) -> &Inbox<{ SLOTS / 64 }> {
        &self.memory.inboxes[poll_set % POLL_SETS][self.side % 2]
    }

    /// Tells the peer's threads to look at a stream.
    #[inline]
    pub(crate) fn signal(&self, Signal { poll_set, index }: Signal) {
        if self.memory.inboxes[poll_set % POLL_SETS][(self.side + 1) % 2].post(index) {
            let _ = unix::send(&self.doorbell, 0, &[]);
        }
    }

    /// Tells the peer's housekeeping to look at a stream. If it is far behind, a stall tells it later.
    pub(crate) fn announce(&self, slot: usize) {
        let _ = unix::send(&self.control, slot as u64, &[]);
    }

    /// Takes one message from one of its sockets. A message with descriptors ends the link, as the
    /// socket's end does.
    pub(crate) fn receive(&self, socket: &PeerSocket<PrivateFd>) -> Option<usize> {
        let message = unix::receive_number(socket, 0);
        let (number, _) = message.inspect_err(|_| self.end()).ok()??;
        Some(number as usize)
    }

    /// Each poll set gets at most one message for each sleep. Some may be left over: any further one is
    /// a new edge, and one that finds the socket full comes while an edge is pending.
    pub(crate) fn drain_doorbell(&self) {
        if self.has_no_files.load(Relaxed) {
            return unix::discard(&self.doorbell);
        }
        let is_empty = (0..8).any(|_| self.receive(&self.doorbell).is_none()) && !self.is_broken();
        self.has_no_files
            .store(is_empty && self.refuses_files, Relaxed);
    }

    pub(crate) fn is_broken(&self) -> bool {
        self.broken.load(Relaxed)
    }

    /// Waits a little, and says whether the peer is gone.
    pub(crate) fn pause(&self, nanos: i64) -> bool {
        let mut set = [PollFd::from_borrowed_fd(
            self.control.as_fd(),
            PollFlags::RDHUP,
        )];
        self.is_broken()
            || poll(
                &mut set,
                Some(&Timespec {
                    tv_sec: 0,
                    tv_nsec: nanos,
                }),
            ) == Ok(1)
    }
}
