//! Resending a stopped writer's ring for it, through a duplicate of the writer's own socket.
//!
//! A reader that is about to leave the library gets the bytes that way even if the writer never runs
//! again. `pidfd_getfd` needs the right to trace the writer, and is tried only within one user.

use std::io::IoSliceMut;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, geteuid, pidfd_getfd, pidfd_open};
use xlio_host::{Shadow, seccomp};
use xlio_shm::unix::{self, Credentials};

use super::{Channel, kernel};
use crate::identity::is_mapped;

/// How long a writer waits for a reader that has begun to resend for it.
const PATIENCE: Duration = Duration::from_millis(250);

impl Channel {
    /// The peer, if it is a process of our own user.
    fn own_users_peer(&self) -> Option<Credentials> {
        // The daemon's socket pairs bear the daemon's credentials.
        let peer = unix::credentials(&self.link.control).ok()?;
        (!self.is_introduced() && peer.uid == geteuid().as_raw() && is_mapped(peer.uid))
            .then_some(peer)
    }

    fn writers_socket(&self, shadow: Shadow<'_>) -> Option<OwnedFd> {
        // A filter may kill the process for these calls.
        let pid = self
            .own_users_peer()?
            .pid
            .filter(|_| !seccomp::has_filter())?;
        let process = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
        let number = self.memory.descriptors[1 - self.link.side].load(SeqCst);
        let socket =
            pidfd_getfd(process, number.try_into().ok()?, PidfdGetfdFlags::empty()).ok()?;
        let is_peer = Shadow(socket.as_fd()).cookie().ok()? == shadow.local_peer().ok()??.cookie;
        is_peer.then_some(socket)
    }

    /// Reader. `None` if it cannot begin, and otherwise whether the kernel has taken all of the ring.
    pub(super) fn resend_for_writer(&self, shadow: Shadow<'_>) -> Option<bool> {
        let socket = self.writers_socket(shadow)?;
        let mut left = vec![0; self.reader.available().ok()?];
        let len = left.len();
        self.reader.copy(&mut [IoSliceMut::new(&mut left)], 0, len);
        self.reader.cursors().begin_standing_in().then(|| {
            let is_sent = kernel::send_all(Shadow(socket.as_fd()), &left);
            (self.reader.cursors()).end_standing_in(if is_sent { len as u32 } else { u32::MAX });
            is_sent
        })
    }

    /// Writer, before it resends: how much of the ring the reader has resent for it.
    pub(super) fn claim_resend(&mut self, shadow: Shadow<'_>) -> Option<usize> {
        let resent = |channel: &mut Self| channel.writer.cursors().begin_resending();
        // No other user may make us wait.
        if resent(self).is_none() && self.own_users_peer().is_some() {
            self.wait(shadow, PATIENCE, |channel| resent(channel).is_some());
        }
        resent(self)?.try_into().ok()
    }
}
