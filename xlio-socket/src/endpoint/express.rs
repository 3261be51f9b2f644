//! The commonest calls, on an accelerated TCP connection or a young socket, with nothing that they do not need.
//!
//! Each gives `None`, having done nothing, where [`Endpoint::send`] or [`Endpoint::recv`] must answer.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};

use libc::{MSG_DONTWAIT, MSG_MORE, MSG_NOSIGNAL, c_int};
use rustix::io::Errno;

use super::{Endpoint, KernelCall, Path, State};
use crate::{Caller, Incoming, Outgoing, Socket, Stop, Watcher, lock};

/// Looks at a same-host ring, of some microseconds in all, before a blocking read starts a full wait.
const LOOKS: u32 = 256;

/// How far a call came.
pub enum AtOnce {
    /// As the system call would have ended.
    Done(Result<usize, Errno>),
    /// It must wait to send more than this: go on with [`Endpoint::send_rest`].
    Part(usize, Arc<Endpoint>),
    /// The socket is on the kernel. Hold this while making the call there.
    Kernel(KernelCall),
}

/// The state, unless the descriptor has been closed since the thread last used the endpoint.
#[inline(always)]
fn hold(endpoint: &Endpoint, fd: RawFd) -> Option<(MutexGuard<'_, State>, BorrowedFd<'_>)> {
    let state = lock(&endpoint.state);
    // SAFETY: the lock keeps a descriptor of the endpoint open, and the two are used together.
    (state.descriptors.contains(&fd)).then(|| (state, unsafe { BorrowedFd::borrow_raw(fd) }))
}

/// Counts a call on a socket that is not yet due to leave the kernel.
#[inline]
fn while_young(endpoint: &Arc<Endpoint>, state: &mut State) -> Option<AtOnce> {
    let is_young = matches!(state.path, Path::Kernel(_)) && state.countdown > 0;
    (is_young && state.yielding == 0 && state.holders.is_none()).then(|| {
        state.countdown -= 1;
        AtOnce::Kernel(KernelCall::new(endpoint))
    })
}

#[inline(always)]
fn conclude(result: Result<usize, Stop>, blocks: bool) -> Option<Result<usize, Errno>> {
    match result {
        Ok(len) => Some(Ok(len)),
        Err(Stop::Failed(errno)) if !(blocks && errno == Errno::AGAIN) => Some(Err(errno)),
        Err(_) => None,
    }
}

impl Caller {
    /// One try at `send`, on the endpoint that `find` gives for `fd`.
    #[inline(always)]
    #[doc(hidden)]
    pub fn send_at_once(
        &mut self,
        (fd, find): (RawFd, impl FnOnce() -> Option<Arc<Endpoint>>),
        bytes: &[u8],
        flags: c_int,
    ) -> Option<AtOnce> {
        if flags & !(MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE) != 0 {
            return None;
        }
        self.with_recent(fd, find, |endpoint| {
            let (mut state, shadow) = hold(endpoint, fd)?;
            let (data, name, control) = (&mut [IoSlice::new(bytes)], &[], &[]);
            let message = Outgoing {
                data,
                name,
                control,
                flags,
            };
            let result = match &mut state.path {
                Path::Local(stream) => stream.send(shadow, &message),
                Path::Stream(stream) => stream.send(shadow, &message),
                _ => return Some(while_young(endpoint, &mut state)),
            };
            let blocks = !state.blocking.nonblocking && flags & MSG_DONTWAIT == 0;
            Some(conclude(result, blocks).map(|result| match result {
                Ok(sent) if blocks && sent < bytes.len() => AtOnce::Part(sent, endpoint.clone()),
                result => AtOnce::Done(result),
            }))
        })?
    }

    /// Offers each watcher of an accelerated connection to `change`, until that takes one.
    #[inline]
    #[doc(hidden)]
    pub fn change_watcher(
        &mut self,
        (fd, find): (RawFd, impl FnOnce() -> Option<Arc<Endpoint>>),
        change: impl Fn(&dyn Watcher) -> bool,
    ) -> bool {
        let changed = self.with_recent(fd, find, |endpoint| {
            let (state, _) = hold(endpoint, fd)?;
            let is_settled = match &state.path {
                Path::Local(stream) => !stream.is_over(),
                path => matches!(path, Path::Stream(_)),
            };
            Some(is_settled && endpoint.watchers.any(change))
        });
        changed == Some(true)
    }

    /// One try at `recv`, and a second if a peer on this host answers within microseconds.
    #[inline(always)]
    #[doc(hidden)]
    pub fn recv_at_once(
        &mut self,
        (fd, find): (RawFd, impl FnOnce() -> Option<Arc<Endpoint>>),
        buffer: &mut [u8],
        flags: c_int,
    ) -> Option<AtOnce> {
        if flags & !(MSG_DONTWAIT | MSG_NOSIGNAL) != 0 || buffer.is_empty() {
            return None;
        }
        let thread = self.thread();
        self.with_recent(fd, find, |endpoint| {
            let mut watched = None;
            loop {
                let (mut state, shadow) = hold(endpoint, fd)?;
                let blocks = !state.blocking.nonblocking && flags & MSG_DONTWAIT == 0;
                let mut message = Incoming {
                    data: &mut [IoSliceMut::new(buffer)],
                    name: &mut [],
                    control: &mut [],
                    flags,
                };
                let State { path, blocking, .. } = &mut *state;
                let result = match path {
                    _ if blocking.recv_lowat > 1 => return Some(None),
                    Path::Local(stream) => stream.recv(shadow, &mut message),
                    Path::Stream(stream) => stream.recv(shadow, &mut message),
                    _ => return Some(while_young(endpoint, &mut state)),
                };
                let result = conclude(result.map(|received| received.len), blocks);
                let spins = || {
                    thread.futile_spins.load(Relaxed) == 0
                        && !endpoint.runtime.options.blocking_spin.is_zero()
                };
                let lookout = match path {
                    Path::Local(stream) if result.is_none() && watched.is_none() && spins() => {
                        stream.lookout()
                    }
                    _ => return Some(result.map(AtOnce::Done)),
                };
                // Another thread may want to send meanwhile.
                drop(state);
                if !watched.insert(lookout).sees_bytes(LOOKS) {
                    return Some(None);
                }
            }
        })?
    }
}
