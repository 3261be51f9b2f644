//! An endpoint's answers to what engines, shared memory and housekeeping tell it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use xlio_host::policy::{Cause, Review};
use xlio_netstack::Readiness;
use xlio_stats::Record;

use super::state::State;
use super::{Endpoint, Locked};
use crate::owner::{IfRefused, Notice, Owner};
use crate::{Place, Reason, Stopped};

impl Owner for Endpoint {
    fn notify(&self, what: Readiness) -> bool {
        self.watchers.notify(what);
        what.intersects(Readiness::URGENT | Readiness::FINISHED | Readiness::ICMP)
    }

    fn before_parking(&self) {
        self.watchers.moved(crate::Place::User);
    }

    fn handle(self: Arc<Self>, notice: &Notice<'_>) {
        let mut locked = self.hold();
        match notice {
            Notice::Event => locked.on_event(),
            Notice::PeerNews => locked.on_peer_news(),
            Notice::Check => locked.check(),
            Notice::Round => locked.follow_thread(),
            Notice::GracePeriodEnded => locked.after_grace_period(),
            Notice::NetworkChanged => locked.follow_network(),
            Notice::Review(review) => locked.follow_policy(review),
            Notice::HandBack(reason, if_refused) => {
                locked.try_hand_back(reason.clone(), *if_refused)
            }
            Notice::Forked => locked.on_fork(),
        }
    }

    fn record(self: Arc<Self>) -> Option<Record> {
        self.hold().record()
    }
}

impl Endpoint {
    /// In a new process, after [`Runtime::after_fork`](crate::Runtime::after_fork).
    pub fn after_fork(self: &Arc<Self>, stopped: &Stopped) {
        self.lock_alone(stopped).on_fork();
    }
}

impl Locked<'_> {
    fn on_event(&mut self) {
        if let State::Stream(stream) = &self.inner.state {
            stream.judge_icmp();
            if stream.is_in_time_wait() {
                self.try_hand_back(Reason::Ended, IfRefused::Stay);
            }
        }
        let readiness = self.inner.readiness();
        if !self.endpoint.is_closed() {
            if readiness.contains(Readiness::URGENT) {
                self.try_hand_back(Reason::PeerSentUrgentData, IfRefused::Reset);
            }
        } else if readiness.contains(Readiness::FINISHED) || self.inner.shadow().is_none() {
            self.finish_close();
        }
    }

    fn on_peer_news(&mut self) {
        if let Some((shadow, State::Local(stream), _)) = self.inner.split() {
            match stream.attend(shadow) {
                Some(news) => self.endpoint.watchers.notify(news),
                None => _ = self.try_begin_hand_back(Reason::PeerLeft, IfRefused::Reset),
            }
        }
    }

    fn after_grace_period(&mut self) {
        if let Some((shadow, State::Datagrams(datagrams), _)) = self.inner.split() {
            datagrams.continue_switchover(shadow);
        }
    }

    fn check(&mut self) {
        let checked = match self.inner.split() {
            Some((shadow, State::Stream(stream), _)) => stream.check(shadow),
            Some((shadow, State::Local(stream), _)) => stream.check(shadow),
            Some((shadow, State::Datagrams(datagrams), _)) => {
                let has_changed = datagrams.release_idle() || datagrams.has_contested_group(shadow);
                match has_changed || datagrams.awaits_ring() {
                    true => return self.follow_network(),
                    false => Ok(()),
                }
            }
            _ => Ok(()),
        };
        if let Err(reason) = checked {
            self.try_begin_hand_back(reason, IfRefused::Stay);
        }
    }

    /// Counts a socket towards its thread's load, and moves it if that thread has another engine.
    fn follow_thread(&mut self) {
        let (watchers, inner) = (&self.endpoint.watchers, &mut *self.inner);
        let moves = inner.config.moves;
        // A socket that another process holds too could not be adopted again.
        let is_alone = !inner.holders.as_ref().is_some_and(|it| it.is_shared());
        let is_misplaced = match &mut inner.state {
            _ if self.endpoint.is_closed() => false,
            State::Stream(stream) => stream.is_misplaced(watchers, moves) && is_alone,
            State::Datagrams(datagrams) => datagrams.is_misplaced(watchers, moves) && is_alone,
            State::Local(stream) => stream.is_misplaced(watchers, moves),
            _ => false,
        };
        if !is_misplaced {
            return;
        }
        inner.config.moves += 1;
        // The thread that had it before would go on driving its engine.
        watchers.remove(|watcher| watcher.is_dormant());
        match &mut inner.state {
            State::Local(stream) => {
                stream.join_poll_set_of_thread(self.endpoint.clone());
                watchers.set_engines(1 << stream.engine_number());
                watchers.moved(Place::User);
                self.log_path();
            }
            // Its thread's next adoption puts it on that thread's engine.
            _ => self.try_hand_back(Reason::ThreadChanged, IfRefused::Stay),
        }
    }

    fn follow_network(&mut self) {
        let owner: Arc<dyn Owner> = self.endpoint.clone();
        let followed = match self.inner.split() {
            Some((shadow, State::Stream(stream), config)) => stream.reroute(shadow, config),
            Some((shadow, State::Datagrams(datagrams), config)) => {
                datagrams.follow(&owner, shadow, config)
            }
            _ => Ok(()),
        };
        self.follow_attachments();
        if let Err(reason) = followed {
            self.try_hand_back(reason, IfRefused::Stay);
        }
    }

    /// A UDP socket that has come to a further interface may have brought its waiters another engine to drive.
    pub(super) fn follow_attachments(&self) {
        if let State::Datagrams(datagrams) = &self.inner.state
            && self.endpoint.watchers.set_engines(datagrams.engines())
        {
            self.endpoint.watchers.moved(Place::User);
        }
    }

    /// Returns to the kernel whatever a review has refused.
    fn follow_policy(&mut self, review: &Review) {
        let refusal = match &mut self.inner.state {
            State::Stream(stream) => stream.refusal(review),
            State::Local(stream) => stream.refusal(review),
            State::Datagrams(datagrams) => match datagrams.release_refused(review) {
                true => return self.follow_network(),
                false => None,
            },
            _ => None,
        };
        let Some(refusal) = refusal else { return };
        // One that is blocked waits for the policy to allow it, which needs the policy to be readable.
        let if_refused = match refusal.cause {
            Cause::Unreadable => IfRefused::Reset,
            _ => IfRefused::Stay,
        };
        self.try_begin_hand_back(refusal.clone().into(), if_refused);
        if let State::Stream(stream) = &self.inner.state {
            stream.block();
        }
    }

    /// Only the forking thread lives on, and the engines are the parent's.
    fn on_fork(&mut self) {
        self.abandon_direct_calls();
        self.endpoint.in_kernel.store(0, SeqCst);
        self.endpoint.watchers.forget_threads();
        (self.inner.blocked_calls, self.inner.orphan) = (0, None);
        self.inner.config.is_from_parent = true;
        match &mut self.inner.state {
            State::Kernel(on_kernel) => on_kernel.offer = Default::default(),
            state => {
                *state = State::Parent(state.place());
                // An epoll set that the child waits on must look at it, and so recall it.
                self.endpoint.watchers.notify(Readiness::all());
            }
        }
    }
}
