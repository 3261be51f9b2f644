//! Descriptors coming and going, and the last close.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use xlio_host::PrivateFd;
use xlio_netstack::Readiness;

use super::Locked;
use super::attempts::Attempts;
use super::state::State;
use crate::Reason;
use crate::owner::IfRefused;

impl Locked<'_> {
    /// The program has one more descriptor for it.
    ///
    /// # Safety
    /// `fd` stays open until [`closing`](Self::closing) is told.
    pub unsafe fn duplicated(&mut self, fd: RawFd) {
        self.inner.descriptors.push(fd);
    }

    /// One of its descriptors turns out to have been closed unannounced.
    pub fn vanished(&mut self, fd: RawFd) {
        self.end_direct_calls();
        self.inner.descriptors.retain(|other| *other != fd);
        self.endpoint
            .watchers
            .remove(|watcher| watcher.descriptor() == fd);
        if !self.inner.descriptors.is_empty() {
            return;
        }
        self.leave();
        // With no shadow left, a connection can still send what it has and close.
        self.begin_close();
    }

    /// The program is about to close one of its descriptors.
    pub fn closing(&mut self, fd: RawFd) {
        self.end_direct_calls();
        let watchers = &self.endpoint.watchers;
        if self.inner.descriptors.len() > 1 {
            self.suspend_offer();
            // The kernel would go on reporting it under a number that we could no longer use.
            if watchers.any(|watcher| watcher.descriptor() == fd) {
                self.hand_back(Reason::WatchedAfterClose);
                watchers.remove(|watcher| watcher.descriptor() == fd);
            }
        } else {
            self.last_close();
            watchers.remove(|_| true);
        }
        self.inner.descriptors.retain(|other| *other != fd);
        // They may be sleeping on this number.
        if self.inner.blocked_calls > 0 {
            watchers.wake_threads();
        }
    }

    /// Keeps the socket open until [`end_call`](Self::end_call), for a call that takes several steps. As in
    /// Linux, that call outlives a `close` by another thread.
    #[inline]
    pub fn begin_call(&mut self) {
        self.inner.blocked_calls += 1;
    }

    /// Undoes one [`begin_call`](Self::begin_call).
    #[inline]
    pub fn end_call(&mut self) {
        // A `fork` has reset the count.
        self.inner.blocked_calls = self.inner.blocked_calls.saturating_sub(1);
        if self.inner.blocked_calls == 0 && self.inner.descriptors.is_empty() {
            self.begin_close();
        }
    }

    /// Whether only such calls keep it open.
    #[inline]
    pub fn is_closed_under_call(&self) -> bool {
        self.inner.descriptors.is_empty() && self.inner.blocked_calls > 0
    }

    /// The process is about to let go by `exit`, `exec` or `close`, so the other holders need not wait for
    /// it. Any later use undoes this.
    pub fn leave(&mut self) {
        self.end_direct_calls();
        self.inner.has_left = true;
        if let State::Kernel(on_kernel) = &mut self.inner.state {
            on_kernel.offer = Default::default();
        }
        // A kernel-only socket may live on where we cannot see it: on descriptor 1, say, or in another program.
        if !self.endpoint.is_kernel_only() {
            (self.inner).with_holders(|holders, socket| holders.set_holding(socket, false));
        }
    }

    /// Undoes [`leave`](Self::leave).
    pub fn stay(&mut self) {
        self.inner.has_left = false;
        (self.inner).with_holders(|holders, socket| holders.set_holding(socket, true));
    }

    fn last_close(&mut self) {
        let (endpoint, inner) = (self.endpoint, &*self.inner);
        if matches!(inner.state, State::Stream(_))
            || self.reason() == Some(&Reason::ShortConnections)
        {
            let calls = endpoint.calls_since_due(&inner.config, inner.state.calls());
            endpoint.runtime.lifetimes.count(calls);
        }
        if self.is_shared() {
            self.try_hand_back(Reason::SharedWithProcess, IfRefused::Reset);
        }
        let lingers = matches!(&self.inner.state, State::Stream(stream) if stream.lingers());
        if lingers {
            self.try_hand_back(Reason::Linger, IfRefused::Reset);
        }
        // Blocked calls and our own close both need the shadow after the number is gone.
        if self.inner.blocked_calls > 0 || matches!(self.inner.state, State::Stream(_)) {
            self.inner.orphan = self
                .inner
                .shadow()
                .and_then(|shadow| PrivateFd::copy_of(shadow).ok());
            if self.inner.orphan.is_none() {
                self.try_hand_back(Reason::OutOfDescriptors, IfRefused::Reset);
            }
        }
        self.leave();
        if self.inner.blocked_calls == 0 {
            self.begin_close();
        }
    }

    /// Nobody can use it any more.
    pub(super) fn begin_close(&mut self) {
        self.abandon_direct_calls();
        let record = self.final_record();
        if self.endpoint.closed.swap(true, Relaxed) {
            return;
        }
        self.endpoint.runtime.file_socket(record);
        let finished = match &mut self.inner.state {
            State::Stream(stream) => stream.close(),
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
        if let Some((shadow, State::Local(stream), _)) = self.inner.split() {
            stream.hand_back(shadow, true);
        } else if let State::Local(stream) = &mut self.inner.state {
            stream.abandon();
        }
        if self.inner.state.is_adopted() {
            self.inner
                .holders
                .iter()
                .for_each(|holders| holders.set_adopted(false));
        }
        match &mut self.inner.state {
            State::Stream(stream) => stream.finish(),
            State::Datagrams(datagrams) => datagrams.close(),
            _ => {}
        }
        self.inner.state = State::kernel(Reason::Closed, Attempts::default());
        self.endpoint.kernel_only.store(true, Relaxed);
        self.inner.orphan = None;
        // A thread that polls its number would hear of it no more.
        self.endpoint.watchers.notify(Readiness::HANG_UP);
    }
}
