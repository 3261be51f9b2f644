//! The epoll calls.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use libc::{epoll_event, sigset_t, timespec};
use xlio_socket::Reason;

use super::{
    array_mut, can_read, can_read_mask, descriptors, fast_path, hand_back_permanently,
    milliseconds, time_limit,
};
use crate::epoll::{self, Change, Set, WaitRequest, change_in_place, reset_kernel_backoffs};
use crate::inside::Inside;
use crate::real::{self, check, finish};
use crate::table::with_socket;
use crate::table::{self, Entry, Tag};

#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_create(size: c_int) -> c_int {
    created(real::epoll_create(size))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_create1(flags: c_int) -> c_int {
    created(real::epoll_create1(flags))
}

fn created(fd: c_int) -> c_int {
    descriptors::track(fd, |_| {
        let set = Arc::new(Set::default());
        set.duplicated(fd);
        Some(Entry::Epoll(set))
    })
}

/// `kernel` makes the program's own call.
#[inline(always)]
unsafe fn wait(
    fd: c_int,
    events: *mut epoll_event,
    count: c_int,
    timeout: Option<Duration>,
    mask: *const sigset_t,
    kernel: impl Fn() -> c_int + Copy,
) -> c_int {
    if table::tag(fd) != Tag::Epoll || count <= 0 || events.is_null() || !can_read_mask(mask) {
        return kernel();
    }
    match epoll::wait_directly(events, kernel) {
        Some(result) => result,
        None => wait_inside(fd, events, count, timeout, mask, kernel),
    }
}

#[inline(never)]
unsafe fn wait_inside(
    fd: c_int,
    events: *mut epoll_event,
    count: c_int,
    timeout: Option<Duration>,
    mask: *const sigset_t,
    kernel: impl FnOnce() -> c_int,
) -> c_int {
    real::pthread_testcancel();
    let Some((set, inside)) = Inside::enter().and_then(|inside| Some((table::epoll(fd)?, inside)))
    else {
        return kernel();
    };
    let events = array_mut(events, count as usize);
    epoll::wait(
        inside,
        set,
        WaitRequest {
            fd,
            events,
            timeout,
            mask,
        },
        kernel,
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_ctl(
    set: c_int,
    operation: c_int,
    fd: c_int,
    event: *mut epoll_event,
) -> c_int {
    epoll_ctl_with(set, operation, fd, event, || {
        real::epoll_ctl(set, operation, fd, event)
    })
}

#[inline]
pub(super) unsafe fn epoll_ctl_with(
    set: c_int,
    operation: c_int,
    fd: c_int,
    event: *mut epoll_event,
    call: impl Fn() -> c_int + Copy,
) -> c_int {
    let call = || {
        let result = call();
        reset_kernel_backoffs();
        result
    };
    let deletes = operation == libc::EPOLL_CTL_DEL;
    if !deletes && !can_read(event, 1) {
        return call();
    }
    if matches!(table::tag(fd), Tag::Socket | Tag::KernelOnly) && (deletes || !event.is_null()) {
        let event = if deletes {
            epoll_event { events: 0, u64: 0 }
        } else {
            event.read_unaligned()
        };
        let request = Change {
            operation,
            fd,
            event,
        };
        if fast_path::change_watcher(fd, |watcher| change_in_place(watcher, set, request)) {
            return 0;
        }
        let ours = with_socket(fd, |inside, endpoint| {
            Some(table::epoll(set)?.control(inside, endpoint, request, || check(call())))
        });
        if let Some(result) = ours.flatten() {
            return finish(result);
        }
    }
    if !event.is_null() {
        hand_back_permanently(
            fd,
            Reason::permanent("it is in an epoll set that we did not see made"),
        );
    }
    call()
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "xlio_hot_text")]
unsafe extern "C" fn epoll_wait(
    set: c_int,
    events: *mut epoll_event,
    count: c_int,
    timeout: c_int,
) -> c_int {
    epoll_wait_with(
        set,
        events,
        count,
        timeout,
        #[inline(always)]
        move || real::epoll_wait(set, events, count, timeout),
    )
}

#[inline(always)]
pub(super) unsafe fn epoll_wait_with(
    set: c_int,
    events: *mut epoll_event,
    count: c_int,
    timeout: c_int,
    call: impl Fn() -> c_int + Copy,
) -> c_int {
    wait(
        set,
        events,
        count,
        milliseconds(timeout),
        std::ptr::null(),
        call,
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_pwait(
    set: c_int,
    events: *mut epoll_event,
    count: c_int,
    timeout: c_int,
    mask: *const sigset_t,
) -> c_int {
    epoll_pwait_with(set, events, count, timeout, mask, || {
        real::epoll_pwait(set, events, count, timeout, mask)
    })
}

#[inline]
pub(super) unsafe fn epoll_pwait_with(
    set: c_int,
    events: *mut epoll_event,
    count: c_int,
    timeout: c_int,
    mask: *const sigset_t,
    call: impl Fn() -> c_int + Copy,
) -> c_int {
    wait(set, events, count, milliseconds(timeout), mask, call)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_pwait2(
    set: c_int,
    events: *mut epoll_event,
    count: c_int,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    let call = || real::epoll_pwait2(set, events, count, timeout, mask);
    time_limit(timeout).map_or_else(call, |limit| wait(set, events, count, limit, mask, call))
}
