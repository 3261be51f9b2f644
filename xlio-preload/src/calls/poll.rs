//! `poll` over sockets in both places, which `select` also uses.

use std::ffi::c_int;
use std::mem::offset_of;
use std::sync::Arc;
use std::time::Duration;

use libc::{POLLERR, POLLHUP, nfds_t, pollfd, sigset_t, timespec};
use smallvec::SmallVec;
use xlio_socket::{Endpoint, KernelCall, Place, Readiness, Wait, Woken};

use super::{array_mut, can_read, can_read_mask, can_write, milliseconds, time_limit};
use crate::arguments::poll_bits;
use crate::inside::{Inside, conclude, outside};
use crate::real;
use crate::table::{self, Entry, Tag};

#[inline]
pub(super) fn concerns_us(fd: c_int) -> bool {
    matches!(table::tag(fd), Tag::Socket | Tag::Epoll)
}

/// The sockets in a set that are or may be accelerated, by position.
pub(super) struct Members(SmallVec<[(usize, Arc<Endpoint>); 8]>);

/// Keeps a set's sockets on the kernel while it does the waiting.
pub(super) type KernelCalls = SmallVec<[KernelCall; 4]>;

impl Members {
    /// `Err` if the kernel has them all.
    pub(super) fn of(inside: &Inside, set: &[pollfd]) -> Result<Self, KernelCalls> {
        let (mut members, mut calls) = (SmallVec::<[_; 8]>::new(), KernelCalls::new());
        // Exposing a set moves sockets, so it comes first.
        set.iter()
            .filter(|entry| table::tag(entry.fd) == Tag::Epoll)
            .filter_map(|entry| table::epoll(entry.fd))
            .for_each(|epoll| epoll.expose(inside));
        for (index, entry) in set
            .iter()
            .enumerate()
            .filter(|(_, entry)| table::tag(entry.fd) == Tag::Socket)
        {
            if let Some(Entry::Socket(endpoint)) = table::get(entry.fd) {
                let mut locked = endpoint.lock(inside);
                locked.note_polled();
                locked.move_if_due();
                // A wait moves no bytes.
                calls.extend(locked.kernel_call().inspect(|call| _ = call.counted(0)));
                drop(locked);
                members.push((index, endpoint));
            }
        }
        if calls.len() == members.len() {
            Err(calls)
        } else {
            Ok(Self(members))
        }
    }

    /// Fills in `set` and counts what is ready. `counts` says which results end the wait.
    pub(super) unsafe fn poll(
        &self,
        inside: &mut Inside,
        set: &mut [pollfd],
        timeout: Option<Duration>,
        mask: *const sigset_t,
        counts: impl Fn(&pollfd) -> bool,
    ) -> Result<usize, c_int> {
        let mut kernel: SmallVec<[pollfd; 8]> = SmallVec::from_slice(set);
        inside.runtime.drive(inside);
        let ready = self.look(inside, set, &mut kernel, true, &counts)?;
        if ready > 0 || (timeout == Some(Duration::ZERO) && mask.is_null()) {
            return Ok(ready);
        }
        inside.guard.wait_with(mask);
        for (index, endpoint) in &self.0 {
            let wants = |bits, flag| {
                if set[*index].events & bits != 0 {
                    flag
                } else {
                    Readiness::empty()
                }
            };
            let interest = wants(
                libc::POLLIN | libc::POLLRDNORM | libc::POLLRDHUP,
                Readiness::READABLE | Readiness::READ_HANG_UP,
            ) | wants(libc::POLLOUT | libc::POLLWRNORM, Readiness::WRITABLE);
            endpoint.watchers().subscribe(inside.thread(), interest);
        }
        let mut wait = Wait::multiplexed(inside.runtime, inside, timeout);
        let result = loop {
            // A hang-up that does not count would end every sleep at once.
            let mut watched: SmallVec<[pollfd; 8]> = kernel
                .iter()
                .filter(|entry| entry.fd >= 0 && entry.revents == 0)
                .copied()
                .collect();
            let woken = wait.next(&mut watched);
            match (
                self.look(
                    inside,
                    set,
                    &mut kernel,
                    watched.iter().any(|entry| entry.revents != 0),
                    &counts,
                ),
                woken,
            ) {
                (Ok(0), Woken::Retry) => {}
                (Ok(0), Woken::Interrupted) => break Err(libc::EINTR),
                (result, _) => break result,
            }
        };
        self.0
            .iter()
            .for_each(|(_, endpoint)| endpoint.watchers().unsubscribe(inside.thread()));
        result
    }

    /// One look at both places. `kernel` is `set` without the sockets that have left it.
    fn look(
        &self,
        inside: &Inside,
        set: &mut [pollfd],
        kernel: &mut [pollfd],
        ask_kernel: bool,
        counts: impl Fn(&pollfd) -> bool,
    ) -> Result<usize, c_int> {
        set.iter_mut().for_each(|entry| entry.revents = 0);
        for (index, endpoint) in &self.0 {
            let (entry, mut locked) = (&mut set[*index], endpoint.lock(inside));
            entry.revents = poll_bits(locked.readiness()) & (entry.events | POLLERR | POLLHUP);
            kernel[*index].fd = if locked.place() == Place::User {
                -1
            } else {
                entry.fd
            };
        }
        if ask_kernel && kernel.iter().any(|entry| entry.fd >= 0) {
            // A signal is found again by the wait.
            xlio_host::sync::poll(kernel, Some(Duration::ZERO)).or_else(|errno| {
                if errno == libc::EINTR {
                    Ok(0)
                } else {
                    Err(errno)
                }
            })?;
            set.iter_mut()
                .zip(&*kernel)
                .for_each(|(entry, answer)| entry.revents |= answer.revents);
            // A shadow hangs up for a moment while another thread adopts its connection.
            for (index, endpoint) in &self.0 {
                if kernel[*index].revents & POLLHUP != 0 {
                    let (entry, mut locked) = (&mut set[*index], endpoint.lock(inside));
                    kernel[*index].revents = 0;
                    if locked.place() == Place::User {
                        kernel[*index].fd = -1;
                    } else {
                        let _ = xlio_host::sync::poll(
                            &mut kernel[*index..=*index],
                            Some(Duration::ZERO),
                        );
                    }
                    entry.revents = kernel[*index].revents
                        | poll_bits(locked.readiness()) & (entry.events | POLLERR | POLLHUP);
                }
            }
        } else if ask_kernel {
            kernel.iter_mut().for_each(|entry| entry.revents = 0);
        }
        Ok(set.iter().filter(|entry| counts(entry)).count())
    }
}

unsafe fn wait(
    set: *mut pollfd,
    count: nfds_t,
    timeout: Option<Duration>,
    mask: *const sigset_t,
    kernel: impl FnOnce() -> c_int,
) -> c_int {
    // The kernel refuses more entries than a process may have descriptors.
    let set = if table::covers(count.try_into().unwrap_or(-1)) && can_read(set, count as usize) {
        array_mut(set, count as usize)
    } else {
        &mut []
    };
    if !set.iter().any(|entry| concerns_us(entry.fd)) || !can_read_mask(mask) {
        return kernel();
    }
    let results = offset_of!(pollfd, revents);
    if !can_write(
        set.as_mut_ptr().cast::<u8>().add(results),
        size_of_val(set) - results,
    ) {
        return real::fail(libc::EFAULT);
    }
    real::pthread_testcancel();
    let Some(mut inside) = Inside::enter() else {
        return kernel();
    };
    let result = match Members::of(&inside, set) {
        Ok(members) => members.poll(&mut inside, set, timeout, mask, |entry| entry.revents != 0),
        Err(calls) => return outside(inside, calls, |_| kernel()),
    };
    if set.iter().any(|entry| entry.revents & libc::POLLERR != 0) {
        xlio_socket::note_reported_error();
    }
    conclude(inside, result)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn poll(set: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
    poll_with(set, count, timeout, || real::poll(set, count, timeout))
}

#[inline]
pub(super) unsafe fn poll_with(
    set: *mut pollfd,
    count: nfds_t,
    timeout: c_int,
    call: impl Fn() -> c_int + Copy,
) -> c_int {
    wait(set, count, milliseconds(timeout), std::ptr::null(), call)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ppoll(
    set: *mut pollfd,
    count: nfds_t,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    ppoll_with(set, count, timeout, mask, || {
        real::ppoll(set, count, timeout, mask)
    })
}

#[inline]
pub(super) unsafe fn ppoll_with(
    set: *mut pollfd,
    count: nfds_t,
    timeout: *const timespec,
    mask: *const sigset_t,
    call: impl Fn() -> c_int + Copy,
) -> c_int {
    time_limit(timeout).map_or_else(call, |limit| wait(set, count, limit, mask, call))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __poll_chk(
    set: *mut pollfd,
    count: nfds_t,
    timeout: c_int,
    room: usize,
) -> c_int {
    if count as usize > room / size_of::<pollfd>() {
        real::__chk_fail()
    } else {
        poll(set, count, timeout)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __ppoll_chk(
    set: *mut pollfd,
    count: nfds_t,
    timeout: *const timespec,
    mask: *const sigset_t,
    room: usize,
) -> c_int {
    if count as usize > room / size_of::<pollfd>() {
        real::__chk_fail()
    } else {
        ppoll(set, count, timeout, mask)
    }
}
