//! `epoll_ctl` for a socket that is or may be accelerated.

use std::any::Any;
use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};
use xlio_host::sync::lock;
use xlio_socket::{Caller, Endpoint, Locked, Place, Reason, Watcher};

use super::own_data::own_event;
use super::{EXPOSED, Interest, Set};

const EXCLUSIVE: u32 = libc::EPOLLEXCLUSIVE as u32;
/// epoll_ctl(2): all that may go with `EPOLLEXCLUSIVE`.
const WITH_EXCLUSIVE: u32 = (libc::EPOLLIN
    | libc::EPOLLOUT
    | libc::EPOLLERR
    | libc::EPOLLHUP
    | libc::EPOLLWAKEUP
    | libc::EPOLLET) as u32
    | EXCLUSIVE;

/// The arguments of `epoll_ctl`, less the set.
#[derive(Clone, Copy)]
pub(crate) struct Change {
    pub(crate) operation: c_int,
    pub(crate) fd: RawFd,
    pub(crate) event: epoll_event,
}

/// Does what event loops ask at every request, if `watcher` is the entry in question and nothing is
/// unusual. Its connection is locked and in user space.
#[inline]
pub(crate) fn change_in_place(
    watcher: &dyn Watcher,
    set: RawFd,
    Change {
        operation,
        fd,
        event,
    }: Change,
) -> bool {
    let Some(interest) = (watcher as &dyn Any).downcast_ref::<Interest>() else {
        return false;
    };
    let is_plain = interest.descriptor() == fd
        && set > 0
        && interest.set.first_name.load(SeqCst) == set
        && !interest.set.inherited.load(SeqCst)
        && !interest.set.exposed.load(SeqCst)
        && (interest.events() | event.events) & EXCLUSIVE == 0;
    match (operation, interest.is_dormant()) {
        _ if !is_plain => return false,
        (EPOLL_CTL_DEL, false) => interest.make_dormant(),
        (EPOLL_CTL_ADD, true) | (EPOLL_CTL_MOD, false) => {
            interest.arm(event);
            interest.enqueue();
        }
        _ => return false,
    }
    true
}

impl Set {
    /// `kernel` makes the same call on the real set.
    pub(crate) fn control(
        self: &Arc<Self>,
        caller: &Caller,
        endpoint: &Arc<Endpoint>,
        Change {
            operation,
            fd,
            event,
        }: Change,
        kernel: impl FnOnce() -> Result<c_int, c_int>,
    ) -> Result<c_int, c_int> {
        let mut locked = endpoint.lock(caller);
        let mut existing = lock(&self.interests)
            .get(&fd)
            .filter(|interest| Arc::ptr_eq(&interest.endpoint, endpoint))
            .cloned();
        existing
            .iter()
            .for_each(|interest| interest.rearming.store(operation == EPOLL_CTL_MOD, Relaxed));
        locked.move_if_due();
        if self.inherited.load(SeqCst) && locked.is_shared() {
            locked.hand_back(Reason::permanent(
                "two processes use its entry in one epoll set",
            ));
        }
        existing
            .iter()
            .for_each(|interest| interest.rearming.store(false, Relaxed));
        let kernel =
            |place| match place == Place::Both && event.events & libc::EPOLLONESHOT as u32 != 0 {
                true => self.tell_kernel(operation, fd, own_event(event.events, fd)),
                false => kernel(),
            };

        let ours = locked.place() == Place::User;
        let dormant = existing.take_if(|interest| interest.is_dormant());
        let dormant = dormant.filter(|interest| {
            if !ours {
                locked.unwatch(&**interest);
            }
            ours
        });
        let exclusive = event.events & EXCLUSIVE != 0;
        let verdict = match (operation, &existing) {
            (EPOLL_CTL_MOD, _) if exclusive => Err(libc::EINVAL),
            (EPOLL_CTL_ADD, _) if exclusive && event.events & !WITH_EXCLUSIVE != 0 => {
                Err(libc::EINVAL)
            }
            (EPOLL_CTL_ADD, None) => {
                if let Some(interest) = dormant {
                    interest.arm(event);
                    interest.enqueue();
                    if self.exposed.load(SeqCst) {
                        locked.hand_back(EXPOSED);
                    }
                    return Ok(0);
                }
                return self.add(
                    &mut locked,
                    Interest::new(self, endpoint, fd, event),
                    kernel,
                );
            }
            (EPOLL_CTL_ADD, Some(_)) => Err(libc::EEXIST),
            (EPOLL_CTL_MOD, Some(interest)) if interest.events() & EXCLUSIVE != 0 => {
                Err(libc::EINVAL)
            }
            (EPOLL_CTL_MOD | EPOLL_CTL_DEL, Some(_)) => Ok(0),
            (EPOLL_CTL_MOD | EPOLL_CTL_DEL, None) => Err(libc::ENOENT),
            _ => Err(libc::EINVAL),
        };
        let absent = existing
            .as_ref()
            .is_some_and(|interest| interest.absent.load(Relaxed));
        if ours || absent {
            verdict?
        } else {
            kernel(locked.place())?
        };
        match existing {
            Some(interest) if operation == EPOLL_CTL_DEL && ours => interest.make_dormant(),
            Some(interest) if operation == EPOLL_CTL_DEL => locked.unwatch(&*interest),
            Some(interest) if ours => {
                interest.arm(event);
                interest.enqueue();
            }
            Some(interest) => {
                interest.arm(event);
                if interest.absent.swap(false, Relaxed) {
                    interest.tell_kernel(EPOLL_CTL_ADD, locked.place());
                }
                interest.settle(locked.place());
            }
            None => locked.hand_back(Reason::permanent(
                "it has an epoll entry that we did not see made",
            )),
        }
        Ok(0)
    }

    fn add(
        &self,
        locked: &mut Locked<'_>,
        interest: Arc<Interest>,
        kernel: impl FnOnce(Place) -> Result<c_int, c_int>,
    ) -> Result<c_int, c_int> {
        // In the list first, so that a set being exposed right now finds it.
        lock(&self.interests).insert(interest.descriptor(), interest.clone());
        if self.exposed.load(SeqCst) {
            locked.hand_back(EXPOSED);
        } else if locked.place() != Place::Kernel && !interest.prepare() {
            locked.hand_back(Reason::WaitingInKernel);
        }
        interest.rearming.store(false, Relaxed);
        if locked.place() != Place::User {
            kernel(locked.place()).inspect_err(|_| interest.dropped())?;
        }
        // In this order, the threads that it wakes know which engine to drive.
        locked.watch(interest.clone());
        interest.settle(locked.place());
        Ok(0)
    }
}
