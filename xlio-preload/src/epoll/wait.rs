//! `epoll_wait`.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use libc::{epoll_event, pollfd, sigset_t};
use smallvec::SmallVec;
use xlio_host::sync::lock;
use xlio_socket::{Caller, Place, Readiness, Wait, Woken};

use super::Set;
use super::own_data::is_own;
use crate::arguments::can_write;
use crate::inside::{Inside, conclude, outside};
use crate::real::{self, check};

/// The arguments of `epoll_pwait2`.
pub(crate) struct WaitRequest<'a> {
    pub(crate) fd: RawFd,
    pub(crate) events: &'a mut [epoll_event],
    pub(crate) timeout: Option<Duration>,
    pub(crate) mask: *const sigset_t,
}

/// Counts a thread that waits on a set in the kernel alone.
struct KernelWaiter(Arc<Set>);

impl Drop for KernelWaiter {
    fn drop(&mut self) {
        // A `fork` from a signal handler has reset the count.
        let _ = self
            .0
            .kernel_waiters
            .fetch_update(SeqCst, SeqCst, |waiters| waiters.checked_sub(1));
    }
}

/// `kernel` makes the program's own call.
///
/// # Safety
/// `mask` is null or readable.
pub(crate) unsafe fn wait(
    mut inside: Inside,
    mut set: Arc<Set>,
    request: WaitRequest<'_>,
    kernel: impl FnOnce() -> c_int,
) -> c_int {
    let WaitRequest {
        fd,
        events,
        mut timeout,
        mask,
    } = request;
    if set.outside.load(SeqCst) == 0 {
        set.kernel_waiters.fetch_add(1, SeqCst);
        let waiter = KernelWaiter(set.clone());
        if set.outside.load(SeqCst) == 0 {
            let began = timeout.filter(|it| !it.is_zero()).map(|_| Instant::now());
            let (result, woken) = outside(inside, (waiter, set), |(_, set)| {
                let result = kernel();
                let is_woken = events[..result.max(0) as usize].iter().any(is_own);
                (result, is_woken.then(|| set.clone()))
            });
            // A socket wants to leave the kernel, so the rest of the wait is ours.
            let Some(again) = woken.and_then(|set| Some((set, Inside::enter_anyway()?))) else {
                return result;
            };
            (set, inside) = again;
            let found = &mut events[..result as usize];
            if let count @ 1.. = set.take_own_events(&inside, found) {
                drop(set);
                return conclude(inside, Ok(count));
            }
            timeout = timeout.map(|it| it.saturating_sub(began.map_or(it, |at| at.elapsed())));
        }
    }

    set.engines.attend(&inside);
    inside.runtime.drive(&inside);
    let (skips, ours) = (
        set.kernel_backoff.allows_skipping(),
        set.outside.load(Relaxed),
    );
    let mut result = set.collect(&inside, fd, events, !skips);
    if result == Ok(0) && timeout != Some(Duration::ZERO) {
        // SAFETY: the caller's mask.
        unsafe { inside.guard.wait_with(mask) };
        result = set.block(&inside, events, timeout);
    } else if result == Ok(0) {
        inside.runtime.deliver_pending_events(&inside, !skips);
        result = set.collect(&inside, fd, events, false);
        // A socket that was handed back meanwhile has its events in the kernel's set.
        if result == Ok(0) && (skips || set.outside.load(Relaxed) < ours) {
            result = set.collect(&inside, fd, events, true);
        }
    }
    drop(set);
    conclude(inside, result)
}

impl Set {
    fn block(
        &self,
        inside: &Inside,
        events: &mut [epoll_event],
        timeout: Option<Duration>,
    ) -> Result<usize, c_int> {
        lock(&self.names).blocked += 1;
        self.waiters.subscribe(inside.thread(), Readiness::READABLE);
        let mut wait = Wait::multiplexed(inside.runtime, inside, timeout);
        if self.kernel_backoff.is_on() {
            wait.expect_nothing_from_kernel();
        }
        let result = loop {
            let mut kernel = [pollfd {
                fd: self.descriptor(),
                events: libc::POLLIN,
                revents: 0,
            }];
            self.engines.attend(inside);
            let woken = wait.next(&mut kernel);
            // No call ends empty-handed without having asked the kernel.
            let asks = kernel[0].revents != 0 || woken != Woken::Retry;
            match (self.collect(inside, self.descriptor(), events, asks), woken) {
                (Ok(0), Woken::Retry) => {}
                (Ok(0), Woken::Interrupted) => break Err(libc::EINTR),
                (result, _) => break result,
            }
        };
        self.waiters.unsubscribe(inside.thread());
        let mut names = lock(&self.names);
        names.blocked = names.blocked.saturating_sub(1);
        self.end_if_unused(inside, names);
        result
    }

    /// Fills `events` from both places.
    fn collect(
        &self,
        inside: &Inside,
        fd: RawFd,
        events: &mut [epoll_event],
        ask_kernel: bool,
    ) -> Result<usize, c_int> {
        let pause = inside.runtime.options().multiplex_kernel_pause;
        let from_kernel = |events: &mut [epoll_event]| match ask_kernel && !events.is_empty() {
            // SAFETY: the array is valid.
            true => check(unsafe {
                real::epoll_wait(fd, events.as_mut_ptr(), events.len() as c_int, 0)
            })
            .map(|count| self.take_own_events(inside, &mut events[..count as usize]))
            .inspect(|&count| self.kernel_backoff.looked(count, pause)),
            false => Ok(0),
        };
        let mut in_both = SmallVec::<[usize; 8]>::new();
        let (ours, theirs) = if self.kernel_first.load(Relaxed) {
            let theirs = from_kernel(events)?;
            (
                theirs
                    ..theirs
                        + self
                            .harvest(inside, &mut events[theirs..], &mut in_both)
                            .or_else(|errno| if theirs > 0 { Ok(0) } else { Err(errno) })?,
                0..theirs,
            )
        } else {
            let ours = self.harvest(inside, events, &mut in_both)?;
            let theirs = from_kernel(&mut events[ours..])
                .or_else(|errno| if ours > 0 { Ok(0) } else { Err(errno) })?;
            (0..ours, ours..ours + theirs)
        };
        if (events[theirs.clone()].iter()).any(|event| event.events & libc::EPOLLERR as u32 != 0) {
            xlio_socket::note_reported_error();
        }
        let mut count = ours.len() + theirs.len();
        if count == events.len() && ask_kernel {
            self.kernel_first.fetch_xor(true, Relaxed);
        }
        // A UDP socket that is ready in both places makes one event.
        let mut merged = false;
        for index in in_both.into_iter().map(|index| ours.start + index) {
            let event = events[index];
            if let Some(twin) = events[theirs.clone()]
                .iter_mut()
                .find(|other| { other.u64 } == { event.u64 })
            {
                twin.events |= event.events;
                events[index].events = 0;
                merged = true;
            }
        }
        if merged {
            let total = std::mem::take(&mut count);
            for index in 0..total {
                events[count] = events[index];
                count += usize::from(events[count].events != 0);
            }
        }
        Ok(count)
    }

    /// Looks at each queued entry once. A level-triggered one that is ready goes to the back.
    fn harvest(
        &self,
        caller: &Caller,
        events: &mut [epoll_event],
        in_both: &mut SmallVec<[usize; 8]>,
    ) -> Result<usize, c_int> {
        let (mut count, mut has_faulted) = (0, false);
        let queued = lock(&self.ready).len();
        let mut again = SmallVec::<[_; 16]>::new();
        for _ in 0..queued {
            // SAFETY: the array is this call's.
            has_faulted =
                (events.get_mut(count)).is_some_and(|slot| !unsafe { can_write(slot, 1) });
            let Some(interest) = (count < events.len() && !has_faulted)
                .then(|| lock(&self.ready).pop_front())
                .flatten()
            else {
                break;
            };
            // Cleared first: an event from here on queues it again.
            interest.queued.store(false, SeqCst);
            let mut locked = interest.endpoint.lock(caller);
            if interest.events() != 0 {
                locked.move_if_due();
            }
            let wanted = interest.events();
            let Some((mut event, level)) = interest.fire(locked.readiness()) else {
                continue;
            };
            if locked.place() == Place::Both {
                // An edge reports all that holds, and only the shadow says that there is room.
                event.events |= wanted & (libc::EPOLLOUT | libc::EPOLLWRNORM) as u32;
                in_both.push(count);
            }
            drop(locked);
            events[count] = event;
            count += 1;
            if level && !interest.queued.swap(true, SeqCst) {
                again.push(interest);
            }
        }
        caller.thread().expect_replies(count);
        if !again.is_empty() {
            lock(&self.ready).extend(again);
            self.waiters.notify(Readiness::READABLE);
        }
        match count {
            0 if has_faulted => Err(libc::EFAULT),
            count => Ok(count),
        }
    }
}
