//! Poll groups, and the callbacks that a poll makes.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use xlio_host::sync::lock;
use xlio_socket::Errno;
use xlio_socket::ultra::{Event, EventKind};

use super::handles::{PollGroup, Socket, State};
use super::types::*;
use super::{call, guarded, library};
use crate::inside::Inside;

/// A call into the application.
enum Callback {
    Memory(xlio_memory_cb_t, *const [u8]),
    Event(xlio_socket_event_cb_t, xlio_socket_t, c_int, c_int),
    Completion(xlio_socket_comp_cb_t, xlio_socket_t, usize),
    Data(
        xlio_socket_rx_cb_t,
        xlio_socket_t,
        *const [u8],
        *mut xlio_buf,
    ),
    Accept(xlio_socket_accept_cb_t, xlio_socket_t, xlio_socket_t),
}

impl State {
    #[inline]
    fn next_callback(&mut self, handle: xlio_poll_group_t) -> Option<Callback> {
        while let Some(region) = self.memory_cb.and_then(|_| self.group.next_region()) {
            if !self.reported.contains(&region.addr()) {
                return Some(Callback::Memory(self.memory_cb, region));
            }
        }
        loop {
            let event = self.group.next_event()?;
            if let Some(callback) = self.translate(handle, event) {
                return Some(callback);
            }
        }
    }

    #[inline]
    fn translate(&mut self, handle: xlio_poll_group_t, event: Event) -> Option<Callback> {
        let (attr, socket) = (&self.attr, event.token as xlio_socket_t);
        let report = |event, value| Callback::Event(attr.socket_event_cb, socket, event, value);
        Some(match event.kind {
            EventKind::Received(data) => {
                let bytes = std::ptr::from_ref(&*data);
                Callback::Data(
                    Some(attr.socket_rx_cb?),
                    socket,
                    bytes,
                    self.spares.lend(data),
                )
            }
            EventKind::Completed(tag) => {
                Callback::Completion(attr.socket_comp_cb, socket, tag as usize)
            }
            EventKind::Established => report(XLIO_SOCKET_EVENT_ESTABLISHED, 0),
            EventKind::Closed => report(XLIO_SOCKET_EVENT_CLOSED, 0),
            EventKind::Failed(errno) => report(XLIO_SOCKET_EVENT_ERROR, documented(errno)),
            EventKind::Terminated => {
                self.sockets.remove(&socket);
                report(XLIO_SOCKET_EVENT_TERMINATED, 0)
            }
            EventKind::Accepted(id) => {
                let accept = attr.socket_accept_cb;
                Callback::Accept(accept, Socket::create(self, handle, id, 0), socket)
            }
            _ => return None,
        })
    }
}

/// The nearest of the four errors that programs expect.
fn documented(errno: Errno) -> c_int {
    match errno {
        Errno::CONNREFUSED => libc::ECONNREFUSED,
        Errno::CONNRESET | Errno::PIPE => libc::ECONNRESET,
        Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH => libc::ETIMEDOUT,
        _ => libc::ECONNABORTED,
    }
}

impl Callback {
    #[inline]
    unsafe fn run(self) {
        let userdata =
            |socket| Socket::of(socket).map_or(0, |socket| socket.userdata.load(Relaxed));
        match self {
            Self::Memory(Some(call), region) => call(region.cast_mut().cast(), region.len(), 0),
            Self::Event(Some(call), socket, event, value) => {
                call(socket, userdata(socket), event, value);
                if event == XLIO_SOCKET_EVENT_TERMINATED {
                    guarded(|| Socket::free(socket));
                }
            }
            Self::Completion(Some(call), socket, tag) => call(socket, userdata(socket), tag),
            Self::Data(Some(call), socket, bytes, buf) => call(
                socket,
                userdata(socket),
                bytes.cast_mut().cast(),
                bytes.len(),
                buf,
            ),
            Self::Accept(Some(call), socket, parent) => call(socket, parent, userdata(parent)),
            _ => {}
        }
    }
}

unsafe fn checked(attr: *const xlio_poll_group_attr) -> Result<xlio_poll_group_attr, Errno> {
    let attr = attr.as_ref().filter(|attr| attr.socket_event_cb.is_some());
    attr.copied().ok_or(Errno::INVAL)
}

/// Makes a group. Errors: EINVAL, ENOMEM, EMFILE, ENODEV (no interface is accelerated).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_poll_group_create(
    attr: *const xlio_poll_group_attr,
    group_out: *mut xlio_poll_group_t,
) -> c_int {
    if let Some(inside) = Inside::enter() {
        inside.runtime.expect_group(&inside);
    }
    call(|| {
        let (attr, out) = (checked(attr)?, group_out.as_mut().ok_or(Errno::INVAL)?);
        let group = library::new_group()?;
        library::with(|library| {
            let state = State {
                group,
                attr,
                sockets: BTreeSet::new(),
                spares: Arc::default(),
                memory_cb: library.memory_cb,
                reported: (library.block.as_ref()).map_or(0..0, |block| block.range.clone()),
            };
            *out = Box::into_raw(Box::new(PollGroup(Mutex::new(Some(state))))).expose_provenance();
            library.groups.push(*out);
        });
        Ok(0)
    })
}

/// Replaces a group's callbacks. Its flags cannot change. Errors: EINVAL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_poll_group_update(
    group: xlio_poll_group_t,
    attr: *const xlio_poll_group_attr,
) -> c_int {
    call(|| {
        PollGroup::of(group)?.with(|state| {
            let same_flags = |attr: &xlio_poll_group_attr| attr.flags == state.attr.flags;
            state.attr = Some(checked(attr)?)
                .filter(same_flags)
                .ok_or(Errno::INVAL)?;
            Ok(0)
        })
    })
}

/// Resets a group's connections and frees their handles. Not for use from one of its callbacks.
///
/// Sockets that were destroyed get their TERMINATED event. Held buffers stay valid until freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_poll_group_destroy(group: xlio_poll_group_t) -> c_int {
    let Ok(this) = PollGroup::of(group) else {
        return crate::real::fail(libc::EINVAL);
    };
    let remains = guarded(|| {
        library::with(|library| library.groups.retain(|&other| other != group));
        let state = lock(&this.0).take()?;
        state.spares.close();
        Some((state.sockets, state.attr.socket_event_cb))
    });
    if let Some((mut sockets, report)) = remains {
        while let Some(socket) = guarded(|| sockets.pop_first()) {
            if Socket::of(socket).is_ok_and(Socket::is_destroyed) {
                Callback::Event(report, socket, XLIO_SOCKET_EVENT_TERMINATED, 0).run();
            } else {
                guarded(|| Socket::free(socket));
            }
        }
        guarded(|| drop(sockets));
    }
    guarded(|| {
        drop(Box::from_raw(std::ptr::with_exposed_provenance_mut::<
            PollGroup,
        >(group)))
    });
    0
}

/// Destroys the groups that are left. Sockets of the C library go on working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_exit() -> c_int {
    while let Some(group) = guarded(library::pop_group) {
        xlio_poll_group_destroy(group);
    }
    library::end();
    0
}

/// Receives, runs timers and makes the callbacks that are due. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_poll_group_poll(group: xlio_poll_group_t) {
    let Ok(this) = PollGroup::of(group) else {
        return;
    };
    let mut polled = false;
    let mut next = || {
        let mut state = lock(&this.0);
        let state = state.as_mut()?;
        if !std::mem::replace(&mut polled, true) {
            state.group.poll();
        }
        state.next_callback(group)
    };
    while let Some(callback) = guarded(&mut next) {
        callback.run();
    }
}

/// A descriptor to sleep on after `xlio_poll_group_arm`, with poll, select or epoll. It is the
/// group's: do not read or close it. Only in this implementation.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_poll_group_fd(group: xlio_poll_group_t) -> c_int {
    call(|| PollGroup::of(group)?.with(|state| Ok(state.group.as_fd().as_raw_fd())))
}

/// Prepares to sleep until the group's descriptor is readable. Any other call on the group undoes it.
///
/// Returns 0, or 1 if there is work for `xlio_poll_group_poll` already. Only in this implementation.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_poll_group_arm(group: xlio_poll_group_t) -> c_int {
    call(|| PollGroup::of(group)?.with(|state| Ok((!state.group.arm()?).into())))
}
