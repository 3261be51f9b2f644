//! Descriptors coming and going, and the last close.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use xlio_host::PrivateFd;
use xlio_netstack::Readiness;

use super::{Held, Locked, Path};
use crate::Reason;

impl Locked<'_> {
    /// The program has one more descriptor for it.
    ///
    /// # Safety
    /// `fd` stays open until [`closing`](Self::closing) is told.
    pub unsafe fn duplicated(&mut self, fd: RawFd) {
        self.held.descriptors.push(fd);
    }

    /// One of its descriptors turns out to have been closed unannounced.
    pub fn vanished(&mut self, fd: RawFd) {
        let held = &mut self.held;
        held.descriptors.retain(|other| *other != fd);
        held.endpoint
            .watchers
            .remove(|watcher| watcher.descriptor() == fd);
        if !held.descriptors.is_empty() {
            return;
        }
        held.leave();
        // With no shadow left, a connection can still send what it has and close.
        held.begin_close();
    }

    /// The program is about to close one of its descriptors.
    pub fn closing(&mut self, fd: RawFd) {
        let watchers = &self.held.endpoint.watchers;
        if self.held.descriptors.len() > 1 {
            // The kernel would go on reporting it under a number that we could no longer use.
            if watchers.any(|watcher| watcher.descriptor() == fd) {
                self.hand_back(Reason::lasting(
                    "an epoll set watches it through a closed descriptor",
                ));
                watchers.remove(|watcher| watcher.descriptor() == fd);
            }
        } else {
            self.held.last_close();
            watchers.remove(|_| true);
        }
        self.held.descriptors.retain(|other| *other != fd);
    }
}

impl Held<'_> {
    fn last_close(&mut self) {
        if self.is_shared() {
            self.hand_back(Reason::SHARED, true);
        }
        let lingers = matches!(&self.path, Path::Stream(stream) if stream.lingers());
        if lingers {
            self.hand_back(Reason::lasting("its close waits for SO_LINGER"), true);
        }
        // Blocked calls and our own close both need the shadow after the number is gone.
        if self.blocked > 0 || matches!(self.path, Path::Stream(_)) {
            self.orphan = self
                .shadow()
                .and_then(|shadow| PrivateFd::copy_of(shadow).ok());
            if self.orphan.is_none() {
                self.hand_back(Reason::lasting("the process is out of descriptors"), true);
            }
        }
        self.leave();
        if self.blocked == 0 {
            self.begin_close();
        }
    }

    /// Nobody can use it any more.
    pub(super) fn begin_close(&mut self) {
        let record = self.final_record();
        if self.endpoint.closed.swap(true, Relaxed) {
            return;
        }
        self.endpoint.runtime.file_socket(record);
        let finished = match &mut self.path {
            Path::Stream(stream) => stream.close(),
            _ => true,
        };
        if finished {
            self.finish_close();
        }
    }

    /// Lets go of the shadow, if the program has.
    pub(super) fn finish_close(&mut self) {
        if !self.endpoint.is_closed() {
            return;
        }
        if let Some((shadow, Path::Local(stream), _)) = self.split() {
            stream.hand_back(shadow, true);
        } else if let Path::Local(stream) = &self.path {
            stream.abandon();
        }
        self.offer = Default::default();
        if self.path.is_ours() {
            self.holders
                .iter()
                .for_each(|holders| holders.set_adopted(false));
        }
        match &mut self.path {
            Path::Stream(stream) => stream.finish(),
            Path::Datagrams(datagrams) => drop(datagrams.detach(false)),
            _ => {}
        }
        self.path = Path::Kernel(Reason::lasting("it is closed"));
        self.endpoint.pinned.store(true, Relaxed);
        self.orphan = None;
        // A thread that polls its number would hear of it no more.
        self.endpoint.watchers.notify(Readiness::HANG_UP);
    }
}
