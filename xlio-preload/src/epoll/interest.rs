//! One socket's entry in one epoll set.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, Weak};

use libc::{EPOLLERR, EPOLLET, EPOLLHUP, EPOLLONESHOT, epoll_event};
use xlio_host::sync::lock;
use xlio_socket::{Endpoint, Place, Readiness, Transport, WatchedEngines, Watcher};

use super::Set;
use super::own_data::own_event;
use crate::arguments::poll_bits;

const ONESHOT: u32 = EPOLLONESHOT as u32;

pub(super) struct Interest {
    me: Weak<Self>,
    pub(super) set: Arc<Set>,
    pub(super) endpoint: Arc<Endpoint>,
    fd: RawFd,
    /// The events to report, and the flags. A one-shot entry loses the events when it fires.
    events: AtomicU32,
    data: AtomicU64,
    /// The program is adding it or re-arming it right now.
    pub(super) rearming: AtomicBool,
    /// How often it has been armed, from 1.
    armings: AtomicU64,
    /// That count at the last try to move it, and when it was last found to have fired in the kernel.
    tried_after: AtomicU64,
    fired_after: AtomicU64,
    pub(super) queued: AtomicBool,
    /// It had fired or was dormant when its socket last moved. The kernel cannot be given such an entry, so it has none.
    pub(super) absent: AtomicBool,
    /// Changed under the endpoint's lock.
    standing: Mutex<Standing>,
}

#[derive(Clone, Copy)]
struct Standing {
    place: Place,
    /// Whether the set counts it as outside the kernel.
    counted: bool,
}

impl Interest {
    pub(super) fn new(
        set: &Arc<Set>,
        endpoint: &Arc<Endpoint>,
        fd: RawFd,
        event: epoll_event,
    ) -> Arc<Self> {
        let interest = Arc::new_cyclic(|me| Self {
            me: me.clone(),
            set: set.clone(),
            endpoint: endpoint.clone(),
            fd,
            events: AtomicU32::new(0),
            data: AtomicU64::new(0),
            rearming: AtomicBool::new(true),
            armings: AtomicU64::new(0),
            tried_after: AtomicU64::new(0),
            fired_after: AtomicU64::new(0),
            queued: AtomicBool::new(false),
            absent: AtomicBool::new(false),
            standing: Mutex::new(Standing {
                place: Place::Kernel,
                counted: false,
            }),
        });
        interest.arm(event);
        interest
    }

    pub(super) fn events(&self) -> u32 {
        self.events.load(Relaxed)
    }

    pub(super) fn arm(&self, event: epoll_event) {
        self.events
            .store(event.events | (EPOLLERR | EPOLLHUP) as u32, Relaxed);
        self.data.store(event.u64, Relaxed);
        // The endpoint's lock keeps other writers away.
        self.armings.store(self.armings() + 1, Release);
    }

    pub(super) fn armings(&self) -> u64 {
        self.armings.load(Acquire)
    }

    /// How the kernel's set lists it.
    pub(super) fn key(&self) -> (RawFd, u64) {
        (self.fd, self.data.load(Relaxed))
    }

    pub(super) fn has_fired_after(&self, armings: u64) {
        self.fired_after.store(armings, Relaxed);
    }

    /// Deletes it as far as the program can tell. Event loops add it again at the next request.
    pub(super) fn make_dormant(&self) {
        self.events.store(0, Relaxed);
    }

    /// Records a place for which the kernel's set is already right, and has the entry looked at.
    pub(super) fn settle(&self, place: Place) {
        lock(&self.standing).place = place;
        if place != Place::Kernel {
            self.count(true);
            self.enqueue();
        }
    }

    pub(super) fn count(&self, outside: bool) {
        if std::mem::replace(&mut lock(&self.standing).counted, outside) != outside {
            if outside {
                super::direct::end_direct_waits();
                self.set.outside.fetch_add(1, SeqCst)
            } else {
                self.set.outside.fetch_sub(1, SeqCst)
            };
        }
    }

    #[inline]
    pub(super) fn enqueue(&self) {
        if !self.queued.swap(true, SeqCst) {
            lock(&self.set.ready).extend(self.me.upgrade());
            self.set.waiters.notify(Readiness::READABLE);
        }
    }

    /// The event to report for this readiness, and whether to look again at the next wait.
    #[inline]
    pub(super) fn fire(&self, readiness: Readiness) -> Option<(epoll_event, bool)> {
        let wanted = self.events();
        let events = u32::from(poll_bits(readiness) as u16) & wanted;
        if events != 0 && wanted & ONESHOT != 0 {
            self.events.store(ONESHOT, Relaxed);
        }
        (events != 0).then(|| {
            (
                epoll_event {
                    events,
                    u64: self.data.load(Relaxed),
                },
                wanted & (EPOLLET as u32 | ONESHOT) == 0,
            )
        })
    }

    /// Gives the kernel's set the entry as it is for a socket in this place.
    pub(super) fn tell_kernel(&self, operation: c_int, place: Place) {
        let (events, u64) = (self.events(), self.data.load(Relaxed));
        let event = match place == Place::Both && events & ONESHOT != 0 {
            true => own_event(events, self.fd),
            false => epoll_event { events, u64 },
        };
        // After `fork` the other process may have done this already.
        let _ = self.set.tell_kernel(operation, self.fd, event);
    }

    /// A one-shot entry moves only when we know whether it has fired.
    fn is_known(&self) -> bool {
        // On an established connection, these have not happened.
        const ENDINGS: u32 = (EPOLLERR | EPOLLHUP | EPOLLET) as u32;
        let awaits_end =
            self.events() & !ENDINGS == ONESHOT && self.endpoint.transport() == Transport::Tcp;
        let is_plain = self.events() & ONESHOT == 0 || self.absent.load(Relaxed);
        if is_plain || awaits_end || self.rearming.load(Relaxed) {
            return true;
        }
        // Most programs re-arm it soon, which is the cheaper moment.
        let armings = self.armings();
        if self.tried_after.swap(armings, Relaxed) == armings
            && self.fired_after.load(Relaxed) != armings
        {
            self.set.find_fired();
        }
        let has_fired = self.fired_after.load(Relaxed) == armings;
        if has_fired {
            self.tell_kernel(libc::EPOLL_CTL_DEL, Place::Kernel);
            self.events.store(ONESHOT, Relaxed);
            self.absent.store(true, Relaxed);
        }
        has_fired
    }
}

impl Watcher for Interest {
    fn descriptor(&self) -> RawFd {
        self.fd
    }

    #[inline]
    fn notify(&self, what: Readiness) {
        // The wait that finds urgent data hands the socket back.
        if u32::from(poll_bits(what) as u16) & self.events() != 0
            || what.contains(Readiness::URGENT)
        {
            self.enqueue();
        }
    }

    fn prepare(&self) -> bool {
        if !self.is_known() {
            return false;
        }
        // A waiter counts itself and then reads `outside`, so one of us sees the other.
        self.count(true);
        self.set.wake_kernel_waiter();
        self.set.kernel_waiters.load(SeqCst) == 0
    }

    fn moved(&self, place: Place) {
        use Place::{Both, Kernel, User};
        let (before, events) = (lock(&self.standing).place, self.events());
        let is_disarmed = events & !ONESHOT == 0;
        match (before, place) {
            (Kernel, User) if self.absent.swap(false, Relaxed) => {}
            (Kernel, User) => self.tell_kernel(libc::EPOLL_CTL_DEL, place),
            (User, Kernel) if is_disarmed => self.absent.store(true, Relaxed),
            (User, Kernel) => self.tell_kernel(libc::EPOLL_CTL_ADD, place),
            _ if events & ONESHOT == 0 || self.absent.load(Relaxed) => {}
            (Both, Kernel) if is_disarmed => {
                self.tell_kernel(libc::EPOLL_CTL_DEL, place);
                self.absent.store(true, Relaxed);
            }
            (Kernel, Both) | (Both, Kernel) => self.tell_kernel(libc::EPOLL_CTL_MOD, place),
            _ => {}
        }
        self.settle(place);
        self.count(place != Place::Kernel);
        if (before, place) == (User, User) {
            // Even if it was queued already, each waiter has another poll set to drive.
            self.set.waiters.notify(Readiness::READABLE);
        }
    }

    fn engines(&self) -> Option<&WatchedEngines> {
        Some(&self.set.engines)
    }

    #[inline]
    fn is_dormant(&self) -> bool {
        self.events() == 0
    }

    fn dropped(&self) {
        self.events.store(0, Relaxed);
        self.count(false);
        let mut interests = lock(&self.set.interests);
        if interests
            .get(&self.fd)
            .is_some_and(|interest| std::ptr::eq(&**interest, self))
        {
            interests.remove(&self.fd);
        }
        let members = interests.len();
        drop(interests);
        // A set that nobody waits on must not collect the dead.
        let mut ready = lock(&self.set.ready);
        if ready.len() > 2 * members {
            ready.retain(|interest| {
                // Whoever arms a dormant entry queues it afterwards.
                interest.queued.store(false, SeqCst);
                !interest.is_dormant() && !interest.queued.swap(true, SeqCst)
            });
        }
    }
}
