//! Closing and duplicating descriptors.

use std::ffi::{c_int, c_uint};
use std::os::fd::RawFd;

use xlio_socket::Reason;

use super::hand_back_permanently;
use crate::inside::Inside;
use crate::real::{self, check, fail, finish};
use crate::signals;
use crate::table::{self, Entry, Tag};

/// The C library reads, writes and closes a stdio stream with calls that we cannot see.
pub(super) fn is_trackable(fd: RawFd) -> bool {
    table::covers(fd) && !table::has_stream(fd)
}

/// Enters a descriptor that the kernel has just made.
pub(super) fn opened(inside: &Inside, fd: RawFd, entry: Option<Entry>) {
    // An entry is left over if the program closed its descriptor past us.
    match table::replace(fd, entry) {
        Some(Entry::Socket(stale)) => stale.lock(inside).vanished(fd),
        Some(Entry::Epoll(stale)) => stale.closing(inside, fd),
        None => {}
    }
}

/// Takes the result of a call that returns a new descriptor, or -1.
#[inline]
pub(super) fn new_descriptor(fd: RawFd) -> RawFd {
    if !matches!(table::tag(fd), Tag::Ordinary | Tag::Private)
        && let Some(inside) = Inside::enter_as_owner()
    {
        opened(&inside, fd, None);
    }
    fd
}

/// Enters a descriptor that the kernel has just made as what `make` gives, if we can follow it.
pub(super) fn track(fd: RawFd, make: impl FnOnce(&Inside) -> Option<Entry>) -> RawFd {
    let Some(inside) = is_trackable(fd).then(Inside::enter).flatten() else {
        return new_descriptor(fd);
    };
    let entry = make(&inside);
    opened(&inside, fd, entry.clone());
    if let Some(Entry::Socket(endpoint)) = entry {
        endpoint.lock(&inside).addresses_changed();
    }
    fd
}

/// Call while the descriptor is still open.
fn closing(inside: &Inside, fd: RawFd) {
    // The entry goes last: until the socket is ready for the kernel, calls must find it.
    match table::get(fd) {
        Some(Entry::Socket(endpoint)) => endpoint.lock(inside).closing(fd),
        Some(Entry::Epoll(set)) => set.closing(inside, fd),
        None => return,
    }
    table::replace(fd, None);
}

/// Gives a descriptor up to code that will use and close it out of our sight.
pub(super) fn forget(fd: RawFd, reason: Reason) {
    hand_back_permanently(fd, reason);
    if let Some(inside) = (table::tag(fd) != Tag::Ordinary)
        .then(Inside::enter_as_owner)
        .flatten()
    {
        closing(&inside, fd);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn close(fd: c_int) -> c_int {
    close_with(fd, || real::close(fd))
}

#[inline]
pub(super) fn close_with(fd: RawFd, call: impl FnOnce() -> c_int) -> c_int {
    match table::tag(fd) {
        Tag::Ordinary => {}
        Tag::Private if !signals::are_deferred() => return fail(libc::EBADF),
        _ => Inside::enter_as_owner()
            .iter()
            .for_each(|inside| closing(inside, fd)),
    }
    call()
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int {
    let call = |first: c_uint, last: c_uint| {
        real::syscall(
            libc::SYS_close_range,
            first as usize,
            last as usize,
            flags as usize,
            0,
            0,
            0,
        ) as c_int
    };
    // Asking about no descriptor shows whether the kernel has the call at all.
    let closes = flags as c_uint & !libc::CLOSE_RANGE_UNSHARE == 0
        && first <= last
        && !signals::are_deferred();
    let Some(start) = RawFd::try_from(first).ok().filter(|&start| {
        closes && table::tagged(start).next().is_some() && call(c_uint::MAX, c_uint::MAX) == 0
    }) else {
        return call(first, last);
    };
    let ours = || table::tagged(start).take_while(|&(fd, _)| fd as c_uint <= last);
    // Closing a socket may make a private descriptor, so those are looked for afterwards.
    if let Some(inside) = Inside::enter_as_owner() {
        ours()
            .filter(|&(_, tag)| tag != Tag::Private)
            .for_each(|(fd, _)| closing(&inside, fd));
    }
    let mut next = first;
    for (private, _) in ours().filter(|&(_, tag)| tag == Tag::Private) {
        if next < private as c_uint {
            call(next, private as c_uint - 1);
        }
        next = private as c_uint + 1;
    }
    if next <= last { call(next, last) } else { 0 }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn closefrom(first: c_int) {
    if close_range(first.max(0) as c_uint, c_uint::MAX, 0) != 0 {
        let end = table::tagged(first.max(0))
            .last()
            .map_or(first, |(fd, _)| fd + 1);
        (first..end).for_each(|fd| _ = close(fd));
        real::closefrom(end);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dup(fd: c_int) -> c_int {
    duplicate(fd, || real::dup(fd))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dup2(fd: c_int, target: c_int) -> c_int {
    duplicate_onto(fd, target, || real::dup2(fd, target))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dup3(fd: c_int, target: c_int, flags: c_int) -> c_int {
    dup3_with(fd, target, flags, || real::dup3(fd, target, flags))
}

#[inline]
pub(super) unsafe fn dup3_with(
    fd: c_int,
    target: c_int,
    flags: c_int,
    call: impl Fn() -> c_int + Copy,
) -> c_int {
    if flags & !libc::O_CLOEXEC == 0 {
        duplicate_onto(fd, target, call)
    } else {
        call()
    }
}

pub(super) unsafe fn duplicate_onto(
    fd: RawFd,
    target: RawFd,
    call: impl FnOnce() -> c_int,
) -> c_int {
    if fd == target || signals::are_deferred() {
        return call();
    }
    // A call that is going to fail must leave the target alone.
    if table::tag(target) != Tag::Ordinary
        && table::tag(fd) != Tag::Private
        && real::fcntl(fd, libc::F_GETFD, 0) >= 0
        && let Some(inside) = Inside::enter_as_owner()
    {
        match table::tag(target) {
            Tag::Private => inside.runtime.vacate(&inside, target),
            _ => closing(&inside, target),
        }
    }
    duplicate(fd, call)
}

/// Runs a call that returns a new descriptor for `fd`.
pub(super) unsafe fn duplicate(fd: RawFd, call: impl FnOnce() -> c_int) -> c_int {
    match table::tag(fd) {
        Tag::Ordinary => return new_descriptor(call()),
        _ if signals::are_deferred() => return call(),
        Tag::Private => return fail(libc::EBADF),
        _ => {}
    }
    let Some(inside) = Inside::enter_as_owner() else {
        hand_back_permanently(fd, Reason::permanent("a child process has duplicated it"));
        return call();
    };
    let result = check(call());
    match (result, table::get(fd)) {
        (Ok(copy), Some(Entry::Socket(endpoint))) if is_trackable(copy) => {
            endpoint.lock(&inside).duplicated(copy);
            opened(&inside, copy, Some(Entry::Socket(endpoint)));
        }
        (Ok(copy), Some(Entry::Epoll(set))) if is_trackable(copy) => {
            set.duplicated(copy);
            opened(&inside, copy, Some(Entry::Epoll(set)));
        }
        (Ok(_), Some(Entry::Socket(endpoint))) => endpoint
            .lock(&inside)
            .hand_back(Reason::permanent("it is under a stdio stream")),
        (Ok(_), Some(Entry::Epoll(set))) => set.expose(&inside),
        _ => {}
    }
    drop(inside);
    finish(result)
}
