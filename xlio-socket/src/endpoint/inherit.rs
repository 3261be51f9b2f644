//! A socket that several processes hold after `fork`.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use xlio_host::{PrivateFd, repair};
use xlio_netstack::Readiness;

use super::{Endpoint, Held, Locked, Path};
use crate::holders::Holders;
use crate::{Caller, Place, Reason, Runtime};

/// How long a `vfork` child waits for its parent's housekeeping.
const DELEGATION_TRIES: u32 = 50_000;
const DELEGATION_PAUSE: Duration = Duration::from_micros(100);

impl Endpoint {
    pub(crate) fn has_holders(self: &Arc<Self>) -> bool {
        self.hold().holders.is_some()
    }

    /// Counts the child that is about to be made.
    pub(crate) fn add_holder(self: &Arc<Self>, fresh: &mut impl Iterator<Item = Holders>) {
        let mut held = self.hold();
        if held.holders.is_none() {
            held.holders = fresh.next().inspect(|holders| {
                holders.join();
                holders.set_adopted(held.path.is_ours());
            });
        }
        if !held.left {
            held.holders.iter().for_each(Holders::join);
        }
    }

    pub(crate) fn pin_at_fork(self: &Arc<Self>, reason: Reason) {
        self.hold().hand_back(reason, true);
    }

    /// In the child, where only the forking thread lives on and the engines are the parent's.
    pub(crate) fn inherit(self: &Arc<Self>, line: Option<&Arc<PrivateFd>>) {
        let mut held = self.hold();
        self.in_kernel.store(0, SeqCst);
        self.watchers.forget_threads();
        held.blocked = 0;
        held.orphan = None;
        held.offer = Default::default();
        if held.path.is_ours() {
            held.path = Path::Foreign(held.path.place(), line.cloned());
            // An epoll set that the child waits on must look at it, and so recall it.
            self.watchers.notify(Readiness::all());
        }
    }

    /// In the adopter.
    pub(crate) fn answer_recall(self: &Arc<Self>) {
        let mut held = self.hold();
        if held.holders.as_ref().is_some_and(Holders::is_wanted) {
            held.hand_back(Reason::SHARED, true);
        }
    }

    /// [`Locked::hand_back`] for a `vfork` child, whose descriptors may no longer be the parent's.
    #[doc(hidden)]
    pub fn hand_back_in_parent(self: &Arc<Self>, caller: &Caller, reason: Reason) {
        let mut locked = self.lock(caller);
        if !locked.held.path.is_ours() {
            return locked.hand_back(reason);
        }
        drop(locked);
        self.runtime.attend_to(self.clone(), Some(reason));
        for _ in 0..DELEGATION_TRIES {
            let pause = DELEGATION_PAUSE.try_into().unwrap_or_default();
            let _ = caller.outside(|| rustix::thread::nanosleep(&pause));
            if self.hold().path.place() == Place::Kernel {
                return;
            }
        }
    }
}

impl Locked<'_> {
    /// Has the process that adopted it hand it back, if that is another.
    pub(super) fn recall(&mut self) {
        let held = &mut self.held;
        held.rejoin();
        let (Path::Foreign(_, line), Some(holders)) = (&held.path, &held.holders) else {
            return;
        };
        if !holders.recall(|| line.as_deref().is_some_and(Runtime::remind)) {
            tracing::error!("a socket is lost: the process that accelerated it died");
            match held.endpoint.transport {
                xlio_ring::Transport::Tcp => held.shadow().into_iter().for_each(repair::abandon),
                xlio_ring::Transport::Udp => held
                    .shadow()
                    .into_iter()
                    .for_each(xlio_host::filter::detach),
            }
            return held.stay(Reason::lasting("the process that accelerated it died"));
        }
        held.countdown = held.endpoint.runtime.options.adopt_after;
        held.stay(Reason::SHARED);
    }

    /// The process is about to let go by `exit` or `exec`, so the other holders need not wait for it.
    pub fn leave(&mut self) {
        self.held.leave();
    }

    /// Whether another process holds it too.
    pub fn is_shared(&self) -> bool {
        self.held.is_shared()
    }

    /// Undoes [`leave`](Self::leave), after `exec` has failed.
    pub fn rejoin(&mut self) {
        self.held.rejoin();
    }
}

impl Held<'_> {
    pub(super) fn is_shared(&self) -> bool {
        self.holders.as_ref().is_some_and(Holders::is_shared)
    }

    pub(super) fn leave(&mut self) {
        // A pinned socket may live on where we cannot see it: on descriptor 1, say, or in another program.
        if let (Some(holders), false) = (&self.holders, self.left || self.endpoint.is_pinned()) {
            holders.leave();
            self.left = true;
        }
    }

    /// `exec` failed, or a destructor runs late. Another holder may have adopted it meanwhile.
    fn rejoin(&mut self) {
        if std::mem::take(&mut self.left) {
            self.holders.iter().for_each(Holders::join);
        }
    }
}
