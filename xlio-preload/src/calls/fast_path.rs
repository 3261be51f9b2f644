//! A first try at the commonest calls, with nothing that they do not need.
//!
//! It finds the socket in the thread's own cache and makes one try, which neither waits nor moves the
//! socket. It can therefore leave cancellation on. Whatever it does not finish goes to [`super::transfer`].

use std::ffi::c_int;
use std::io::{IoSlice, IoSliceMut};
use std::mem::ManuallyDrop;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use libc::{MSG_DONTWAIT, MSG_MORE, MSG_NOSIGNAL, iovec, msghdr};
use xlio_socket::{
    Caller, Endpoint, Errno, Incoming, KernelCall, Outcome, Outgoing, Received, Watcher,
};

use super::{array, array_mut};
use crate::inside::Inside;
use crate::real::SavedErrno;
use crate::signals::SignalGuard;
use crate::{process, real, recent};

/// Looks at a same-host ring, of some microseconds in all, before a blocking read starts a full wait.
const SPIN_POLLS: u32 = 256;

/// The program cancels threads, which could then be unwound with our locks held.
static CLOSED: AtomicBool = AtomicBool::new(false);

/// Call before the first cancellation.
pub(super) fn close(inside: &Inside) {
    static EMPTY: AtomicBool = AtomicBool::new(false);
    CLOSED.store(true, Ordering::SeqCst);
    if !EMPTY.load(Ordering::Acquire) {
        inside.await_others();
        EMPTY.store(true, Ordering::Release);
    }
}

/// How a try ended.
pub(super) enum Attempt {
    /// With a count of bytes, or as in a raw system call with a negated `errno`.
    Done(isize),
    /// The socket is on the kernel, and the call is to be made [there](on_kernel).
    Kernel(KernelCall),
    Unfinished(SlowPath),
}

impl Attempt {
    #[inline(always)]
    fn new(result: Option<isize>, call: Option<KernelCall>, slow_path: SlowPath) -> Self {
        let attempt = match (call, result) {
            (Some(call), _) => Self::Kernel(call),
            (None, Some(result)) => Self::Done(result),
            (None, None) => return Self::Unfinished(slow_path),
        };
        if let Some(guard) = slow_path.guard {
            guard.lower();
        }
        attempt
    }
}

/// `EAGAIN`, as [`split`] gives it.
const AGAIN: isize = -libc::EAGAIN as isize;

/// An outcome as one word. Passing a whole [`Outcome`] up through the closures costs 50 instructions.
#[inline(always)]
fn split(outcome: Outcome<usize>, kernel_call: &mut Option<KernelCall>) -> Option<isize> {
    match outcome {
        Outcome::Done(Ok(len)) => Some(len as isize),
        Outcome::Done(Err(errno)) => Some(-errno.raw_os_error() as isize),
        Outcome::Interrupted { .. } => Some(-libc::EINTR as isize),
        Outcome::Kernel { call, .. } => {
            *kernel_call = Some(call);
            None
        }
    }
}

/// What the full path takes over from a try that did not end the call.
#[derive(Default)]
pub(super) struct SlowPath {
    pub(super) guard: Option<SignalGuard>,
    /// The bytes that were sent, and the socket that they went to, whatever has its number now. The full
    /// path [ends](xlio_socket::Locked::end_call) that call.
    pub(super) begun: Option<(usize, Arc<Endpoint>)>,
}

#[inline(always)]
fn is_open() -> bool {
    !CLOSED.load(Ordering::Relaxed) && !process::may_be_vfork_child()
}

/// Runs `task` inside the gate. Signals stay deferred until the returned guard drops, so that the full
/// path can go on from here.
#[inline(always)]
fn with_signals_deferred<T>(
    task: impl FnOnce(&Caller, &mut SignalGuard) -> Option<T>,
) -> (Option<T>, Option<SignalGuard>) {
    let Some(mut guard) = SignalGuard::against_signals() else {
        return (None, None);
    };
    let (errno, caller) = (SavedErrno::new(), Caller::enter());
    let result = (!CLOSED.load(Ordering::SeqCst)).then(|| task(&caller, &mut guard));
    drop(errno);
    (result.flatten(), Some(guard))
}

/// Makes the program's own call, with handlers and cancellation free to act.
#[inline]
pub(super) fn on_kernel(call: KernelCall, kernel: impl FnOnce() -> isize) -> isize {
    let mut call = ManuallyDrop::new(Some(call));
    let (result, errno) = (kernel(), real::errno());
    call.iter().for_each(|call| _ = call.counted(result));
    if with_signals_deferred(|_, _| call.take().map(drop))
        .0
        .is_none()
        && let Some(_inside) = Inside::enter_anyway()
    {
        call.take();
    }
    real::set_errno(errno);
    result
}

/// One try at sending a message of one iovec.
#[inline(always)]
pub(super) unsafe fn send(fd: RawFd, iov: Option<&iovec>, name: &[u8], flags: c_int) -> Attempt {
    let is_plain = flags & !(MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE) == 0;
    let Some(iov) = iov.filter(|_| is_plain && is_open()) else {
        return Attempt::Unfinished(SlowPath::default());
    };
    let data = &mut [IoSlice::new(array(iov.iov_base.cast(), iov.iov_len))];
    let (message, mut begun) = (
        Outgoing {
            data,
            name,
            control: &[],
            flags,
        },
        None,
    );
    real::pthread_testcancel();
    let mut call = None;
    let (result, guard) = with_signals_deferred(|caller, guard| {
        recent::with_socket(caller, guard, fd, |endpoint, mut socket| {
            if socket.has_datagram_path() {
                // UDP raises no `SIGPIPE`, which the full path knows.
                let result = socket
                    .try_send_datagram(&message)
                    .filter(|&it| it != Err(Errno::PIPE))?;
                return split(Outcome::Done(result), &mut call);
            }
            match split(socket.try_send(&message)?, &mut call)? {
                sent @ 0.. if (sent as usize) < iov.iov_len && socket.blocks(flags) => {
                    socket.begin_call();
                    begun = Some((sent as usize, endpoint.clone()));
                    None
                }
                AGAIN if socket.blocks(flags) => None,
                result => Some(result),
            }
        })
    });
    Attempt::new(result, call, SlowPath { guard, begun })
}

/// One try at receiving, and a second if a peer on this host answers within microseconds. A datagram's
/// sender and control messages go where `header` says, and their lengths to `received`.
#[inline(always)]
pub(super) unsafe fn receive(
    fd: RawFd,
    iov: Option<&iovec>,
    header: &msghdr,
    flags: c_int,
    received: &mut Received,
) -> Attempt {
    let is_plain = |iov: &&iovec| flags & !(MSG_DONTWAIT | MSG_NOSIGNAL) == 0 && iov.iov_len > 0;
    let Some(iov) = iov.filter(|iov| is_plain(iov) && is_open()) else {
        return Attempt::Unfinished(SlowPath::default());
    };
    let data = &mut [IoSliceMut::new(array_mut(iov.iov_base.cast(), iov.iov_len))];
    let mut message = Incoming {
        data,
        name: array_mut(header.msg_name.cast(), header.msg_namelen as usize),
        control: array_mut(header.msg_control.cast(), header.msg_controllen),
        flags,
    };
    real::pthread_testcancel();
    let mut call = None;
    let (result, guard) = with_signals_deferred(|caller, guard| {
        recent::with_socket(caller, guard, fd, |endpoint, mut socket| {
            if socket.has_datagram_path() {
                let result = socket.try_recv_datagram(&mut message)?;
                let len = result.inspect(|&it| *received = it).map(|it| it.len);
                return split(Outcome::Done(len), &mut call);
            }
            let mut has_spun = false;
            loop {
                match split(socket.try_recv(&mut message)?, &mut call)? {
                    AGAIN if socket.blocks(flags) => {}
                    result => return Some(result),
                }
                let spins =
                    !std::mem::replace(&mut has_spun, true) && caller.thread().spinning_pays();
                let ring_poller = spins.then(|| socket.ring_poller())??;
                // Another thread may want to send meanwhile.
                drop(socket);
                socket = ring_poller
                    .sees_bytes(SPIN_POLLS)
                    .then(|| endpoint.lock_descriptor(caller, fd))??;
            }
        })
    });
    Attempt::new(result, call, SlowPath { guard, begun: None })
}

/// Whether `change` took one of an accelerated connection's watchers.
#[inline]
pub(super) fn change_watcher(fd: RawFd, change: impl Fn(&dyn Watcher) -> bool) -> bool {
    let task = |caller: &Caller, guard: &mut SignalGuard| {
        recent::with_socket(caller, guard, fd, |endpoint, socket| {
            Some(socket.is_steady_stream() && endpoint.watchers().any(change))
        })
    };
    is_open() && with_signals_deferred(task).0 == Some(true)
}
