//! The one message in which an end gives the other the memory.
//!
//! Its number names a [`Link`](crate::link::Link). Its descriptors are the rings; then, for a new link, the inboxes; then the
//! handle of the sender's socket, unless the daemon has introduced the two.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use xlio_shm::{PassedFile, unix};

const MAX_FILES: usize = 3;
/// The rings, in a transparent huge page. Whoever unmaps a file last has to free it.
const MAX_MEMORY: u64 = 2 << 20;

pub(crate) struct Invitation {
    pub(crate) link: u64,
    pub(crate) rings: OwnedFd,
    pub(crate) inboxes: Option<OwnedFd>,
}

/// The number and the descriptors of a message, or `None` if it is still to come.
pub(crate) fn receive(socket: BorrowedFd<'_>) -> io::Result<Option<(u64, Vec<PassedFile>)>> {
    let room = if PassedFile::has_room() { MAX_FILES } else { 0 };
    unix::receive_number(socket, room)
}

impl Invitation {
    /// `None` unless `files` are one or two small memory files.
    pub(crate) fn new(link: u64, files: Vec<PassedFile>) -> Option<Self> {
        let mut files = files.into_iter().map(|it| it.into_memory(MAX_MEMORY));
        let (rings, inboxes) = (files.next()??, files.next());
        let is_valid = !matches!(inboxes, Some(None)) && files.next().is_none();
        is_valid.then_some(Self {
            link,
            rings,
            inboxes: inboxes.flatten(),
        })
    }

    pub(crate) fn has_new_link(&self) -> bool {
        self.inboxes.is_some()
    }
}
