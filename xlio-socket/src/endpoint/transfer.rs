//! Sending and receiving, blocking where the program asked for that.

use std::cell::Cell;
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use libc::{MSG_DONTWAIT, MSG_OOB, MSG_PEEK, MSG_WAITALL, MSG_ZEROCOPY, c_int, pollfd};
use rustix::io::Errno;
use xlio_host::Shadow;
use xlio_host::sync::sleep;
use xlio_local::RingPoller;
use xlio_netstack::Readiness;
use xlio_ring::Transport;

use super::control::Blocking;
use super::state::State;
use super::{Endpoint, Locked};
use crate::data_path::{DataPath, Stop};
use crate::datagram::ControlWriter;
use crate::{Caller, Incoming, Outgoing, Place, Queue, Reason, Received, Wait, Woken, kernel};

/// How often a call looks at a shadow that `poll` cannot wait for.
const ERROR_QUEUE_PAUSE: Duration = Duration::from_millis(1);

/// How a send or a receive ended.
pub enum Outcome<T> {
    /// As the system call would have.
    Done(Result<T, Errno>),
    /// A signal came before anything was transferred.
    Interrupted {
        /// Whether `SA_RESTART` applies: it does not to a call with a time limit.
        restartable: bool,
    },
    /// The socket is on the kernel: make the call there for what is left of the message.
    Kernel {
        /// Bytes transferred before it moved. [`Endpoint`]'s own calls finish what they have begun, so
        /// they give 0.
        done: usize,
        /// To be held until that call returns.
        call: KernelCall,
    },
}

/// Keeps a socket on the kernel while a call is waiting there. Drop it with a [`Caller`] at hand.
pub struct KernelCall {
    endpoint: Arc<Endpoint>,
    /// Whether it may move bytes that have not been [counted](Self::counted).
    is_uncounted: Cell<bool>,
}

impl KernelCall {
    /// The endpoint is locked, and on the kernel.
    #[inline]
    fn new(endpoint: &Arc<Endpoint>) -> Self {
        endpoint.in_kernel.fetch_add(1, SeqCst);
        Self {
            endpoint: endpoint.clone(),
            is_uncounted: Cell::new(true),
        }
    }

    /// Records what the call returned: a count of bytes, or -1. If the kernel's count for the socket
    /// exceeds our total, some I/O has bypassed the frontend, and the socket is not adopted.
    #[inline]
    pub fn counted(&self, result: isize) -> isize {
        self.is_uncounted.set(false);
        self.endpoint
            .kernel_bytes
            .fetch_add(result.max(0) as u64, SeqCst);
        result
    }
}

impl Drop for KernelCall {
    fn drop(&mut self) {
        /// More than any socket carries before its first try at adoption.
        const UNKNOWN_BYTES: u64 = 1 << 62;
        if self.is_uncounted.get() {
            self.endpoint.kernel_bytes.fetch_or(UNKNOWN_BYTES, SeqCst);
        }
        self.endpoint.end_kernel_call();
    }
}

impl Locked<'_> {
    /// [`move_if_due`](Self::move_if_due)s it for a call that counts towards adoption.
    #[inline]
    pub fn begin_data_call(&mut self) {
        self.end_direct_calls();
        self.move_if_due();
        if let Some(attempts) = self.inner.state.attempts() {
            attempts.count_calls(1);
        }
    }

    /// Announces a call to the kernel, if that is where the socket is.
    pub fn kernel_call(&self) -> Option<KernelCall> {
        (self.place() == Place::Kernel).then(|| KernelCall::new(self.endpoint))
    }

    /// Whether a send or a receive with these flags would wait.
    #[inline]
    pub fn blocks(&self, flags: c_int) -> bool {
        !self.inner.blocking.nonblocking && flags & (MSG_DONTWAIT | libc::MSG_ERRQUEUE) == 0
    }

    /// Whether it is a connection in user space with no move due.
    #[inline]
    pub fn is_steady_stream(&self) -> bool {
        match &self.inner.state {
            State::Local(stream) => !stream.is_over(),
            state => matches!(state, State::Stream(_)),
        }
    }

    /// One try at a TCP send, which neither waits nor moves the socket. `None` if it would have to move,
    /// or is adopted UDP: [`Endpoint::send`] then has the answer.
    #[inline(always)]
    pub fn try_send(&mut self, message: &Outgoing<'_, '_>) -> Option<Outcome<usize>> {
        match self.inner.split()? {
            (shadow, State::Local(stream), _) => Outcome::of(stream.send(shadow, message)),
            (shadow, State::Stream(stream), _) => Outcome::of(stream.send(shadow, message)),
            _ => self.count_kernel_call().map(Outcome::kernel),
        }
    }

    /// The same for a receive.
    #[inline(always)]
    pub fn try_recv(&mut self, message: &mut Incoming<'_, '_>) -> Option<Outcome<usize>> {
        let len = |received: Received| received.len;
        if self.inner.blocking.recv_lowat > 1 || self.inner.blocking.reports_unread {
            return None;
        }
        match self.inner.split()? {
            (shadow, State::Local(stream), _) => Outcome::of(stream.recv(shadow, message).map(len)),
            (shadow, State::Stream(stream), _) => {
                Outcome::of(stream.recv(shadow, message).map(len))
            }
            _ => self.count_kernel_call().map(Outcome::kernel),
        }
    }

    /// Whether it is a UDP socket on the engines.
    #[inline]
    pub fn has_datagram_path(&self) -> bool {
        matches!(self.inner.state, State::Datagrams(_))
    }

    /// One try at a send on [such a socket](Self::has_datagram_path). `None` if it has to wait or move.
    pub fn try_send_datagram(
        &mut self,
        message: &Outgoing<'_, '_>,
    ) -> Option<Result<usize, Errno>> {
        let blocks = self.blocks(message.flags);
        let (shadow, State::Datagrams(datagrams), _) = self.inner.split()? else {
            return None;
        };
        match datagrams.send(shadow, message) {
            Ok(len) => Some(Ok(len)),
            Err(Stop::Failed(errno)) if errno != Errno::AGAIN || !blocks => Some(Err(errno)),
            Err(_) => None,
        }
    }

    /// The same for a receive.
    pub fn try_recv_datagram(
        &mut self,
        message: &mut Incoming<'_, '_>,
    ) -> Option<Result<Received, Errno>> {
        let blocks = self.blocks(message.flags);
        let (shadow, State::Datagrams(datagrams), _) = self.inner.split()? else {
            return None;
        };
        // A first look at the shadow would cost a system call, which the wait can often save.
        if blocks && !datagrams.skip_kernel_poll() {
            return None;
        }
        match datagrams.recv(shadow, message) {
            Ok(received) => Some(Ok(received)),
            Err(Stop::Failed(errno)) if errno != Errno::AGAIN || !blocks => Some(Err(errno)),
            Err(_) => None,
        }
    }

    /// A call on a socket that is not yet due to leave the kernel.
    #[inline]
    fn count_kernel_call(&mut self) -> Option<KernelCall> {
        self.end_direct_calls();
        let inner = &mut *self.inner;
        let attempts = inner
            .state
            .attempts()
            .filter(|it| it.is_counting() && !inner.has_left)?;
        attempts.count_calls(1);
        self.begin_direct_calls();
        Some(KernelCall::new(self.endpoint))
    }

    /// A way to spin on a same-host peer's bytes without the lock, if blocked calls are to spin.
    #[inline]
    pub fn ring_poller(&self) -> Option<RingPoller> {
        match &self.inner.state {
            State::Local(stream) if !self.endpoint.runtime.options().blocking_spin.is_zero() => {
                Some(stream.ring_poller())
            }
            _ => None,
        }
    }

    fn skip_kernel_poll(&mut self) -> bool {
        match &mut self.inner.state {
            State::Datagrams(socket) => socket.skip_kernel_poll(),
            _ => false,
        }
    }

    /// Why a call with these flags belongs to the kernel, which would keep state for it.
    #[cold]
    fn needs_kernel(&mut self, flags: c_int) -> Option<Reason> {
        if flags & MSG_OOB != 0 {
            return Some(Reason::UrgentData);
        }
        // Without the option, Linux ignores the flag.
        let is_on = (self.inner.shadow()?).flag(libc::SOL_SOCKET, libc::SO_ZEROCOPY);
        is_on.then_some(Reason::Unsupported("MSG_ZEROCOPY"))
    }

    /// Whether a call must not be left to the program's own system call. After it has `begun` to move
    /// bytes, a second call would take the error that the next is owed, and pass the urgent mark. After a
    /// close, the number may name another file.
    #[inline]
    fn finishes_here(&self, begun: bool) -> bool {
        begun || self.is_closed_under_call()
    }

    /// One try, or the call to make instead.
    #[inline]
    fn attempt<T>(
        &mut self,
        yields: bool,
        begun: bool,
        attempt: &mut impl FnMut(&mut State, Shadow<'_>, &Blocking) -> Result<T, Stop>,
    ) -> Outcome<T> {
        loop {
            if (!yields || self.endpoint.is_kernel_only())
                && !self.finishes_here(begun)
                && let Some(call) = self.kernel_call()
            {
                return Outcome::Kernel { done: 0, call };
            }
            let blocking = self.inner.blocking;
            let Some((shadow, path, _)) = self.inner.split() else {
                return Outcome::Done(Err(Errno::BADF));
            };
            match attempt(path, shadow, &blocking) {
                Ok(result) => return Outcome::Done(Ok(result)),
                Err(Stop::Failed(errno)) => return Outcome::Done(Err(errno)),
                Err(Stop::HandBack(reason)) => {
                    let needs_kernel = reason != Reason::PeerLeft;
                    if !self.begin_hand_back(reason) && needs_kernel {
                        let call = KernelCall::new(self.endpoint);
                        return Outcome::Kernel { done: 0, call };
                    }
                }
            }
        }
    }
}

impl Endpoint {
    /// `sendmsg`. It raises no `SIGPIPE`.
    #[inline]
    pub fn send(
        self: &Arc<Self>,
        caller: &Caller,
        message: &mut Outgoing<'_, '_>,
    ) -> Outcome<usize> {
        self.send_rest(caller, message, 0)
    }

    /// The same for a message of which the first `done` bytes are sent. They count in the outcome.
    /// [`Locked::begin_call`] keeps the socket open since then.
    #[inline]
    pub fn send_rest(
        self: &Arc<Self>,
        caller: &Caller,
        message: &mut Outgoing<'_, '_>,
        mut done: usize,
    ) -> Outcome<usize> {
        let total = message.len();
        let begun = Cell::new(done > 0);
        if done > 0 {
            IoSlice::advance_slices(&mut message.data, done);
        }
        let outcome = self.transfer(
            caller,
            Readiness::WRITABLE,
            message.flags,
            &begun,
            |path, shadow, _| {
                // The error is for the next call, as in Linux.
                if done > 0 && has_failed(path, shadow) {
                    return Ok(done);
                }
                let sent = path.send(shadow, message)?;
                done += sent;
                if done >= total {
                    return Ok(done);
                }
                begun.set(done > 0);
                IoSlice::advance_slices(&mut message.data, sent);
                Err(Errno::AGAIN.into())
            },
        );
        outcome.after(done, |done| done)
    }

    /// `recvmsg`.
    #[inline]
    pub fn recv(
        self: &Arc<Self>,
        caller: &Caller,
        message: &mut Incoming<'_, '_>,
    ) -> Outcome<Received> {
        let flags = message.flags;
        let total = message.room();
        let (mut done, mut peeked, mut unread) = (0, 0, None);
        let begun = Cell::new(false);
        let outcome = self.transfer(
            caller,
            Readiness::READABLE,
            flags,
            &begun,
            |path, shadow, blocking| {
                if done > 0 && ends_receive(path, shadow)? {
                    return Ok(Received::bytes(done));
                }
                let received = path.recv(shadow, message)?;
                if blocking.reports_unread {
                    unread = unread_hint(path, shadow);
                }
                let wanted = if flags & MSG_WAITALL != 0 {
                    total
                } else {
                    blocking.recv_lowat.min(total)
                };
                if self.transport == Transport::Udp
                    || received.len == 0
                    || done + received.len >= wanted
                {
                    return Ok(Received {
                        len: done + received.len,
                        ..received
                    });
                }
                if flags & MSG_PEEK == 0 {
                    done += received.len;
                    begun.set(true);
                    IoSliceMut::advance_slices(&mut message.data, received.len);
                } else {
                    peeked = received.len;
                }
                // An end that came with these bytes brings no further event.
                if path.readiness(shadow).contains(Readiness::READ_HANG_UP)
                    && path.queued(shadow, Queue::Unread) == Some(peeked)
                {
                    return Ok(Received::bytes(done + peeked));
                }
                Err(Errno::AGAIN.into())
            },
        );
        let mut outcome = match outcome {
            Outcome::Kernel { call, .. } => Outcome::Kernel { done, call },
            outcome => outcome.after(done + peeked, Received::bytes),
        };
        if let (Outcome::Done(Ok(received)), Some(unread)) = (&mut outcome, unread) {
            let mut control = ControlWriter::new(message.control);
            control.put(libc::SOL_TCP, libc::TCP_CM_INQ, &[&unread.to_ne_bytes()]);
            (received.control_len, received.flags) = control.finish();
        }
        outcome
    }

    /// Repeats `attempt` until it ends the call, and waits for `wanted` in between. `begun` says that it
    /// has moved bytes.
    #[inline]
    fn transfer<T>(
        self: &Arc<Self>,
        caller: &Caller,
        wanted: Readiness,
        flags: c_int,
        begun: &Cell<bool>,
        mut attempt: impl FnMut(&mut State, Shadow<'_>, &Blocking) -> Result<T, Stop>,
    ) -> Outcome<T> {
        let mut locked = self.lock(caller);
        if flags & (MSG_OOB | MSG_ZEROCOPY) != 0
            && let Some(reason) = locked.needs_kernel(flags)
        {
            self.runtime.open_board();
            if !locked.begin_hand_back(reason) {
                let call = KernelCall::new(self);
                return Outcome::Kernel { done: 0, call };
            }
        }
        if !locked.is_closed_under_call() {
            locked.begin_data_call();
        }
        let yields = locked
            .inner
            .state
            .attempts()
            .is_some_and(|it| it.is_yielding())
            && flags & MSG_PEEK == 0;
        if yields {
            locked.read_blocking();
        }
        let blocking = locked.inner.blocking;
        let blocks = locked.blocks(flags);
        let is_shadow_idle = blocks && wanted == Readiness::READABLE && locked.skip_kernel_poll();
        let outcome = locked.attempt(yields, begun.get(), &mut attempt);
        if !(blocks && matches!(outcome, Outcome::Done(Err(Errno::AGAIN)))) {
            return outcome;
        }

        locked.begin_call();
        self.watchers.subscribe(caller.thread(), wanted);
        drop(locked);
        let timeout = if wanted == Readiness::READABLE {
            blocking.recv
        } else {
            blocking.send
        };
        let mut wait = Wait::new(
            self.runtime,
            caller,
            timeout,
            self.runtime.options().blocking_spin,
        );
        if is_shadow_idle {
            wait.expect_nothing_from_kernel();
        }
        let mut kernel = None;
        let (outcome, mut locked) = loop {
            let woken = wait.next(kernel.as_mut_slice());
            let mut locked = self.lock(caller);
            let saw_nothing = kernel.is_none_or(|entry: pollfd| entry.revents == 0);
            if is_shadow_idle && woken == Woken::Retry && saw_nothing {
                locked.skip_kernel_poll();
            }
            let mut pauses = false;
            match (locked.attempt(yields, begun.get(), &mut attempt), woken) {
                // An entry in the error queue would end every sleep at once. The kernel waits past it.
                (Outcome::Done(Err(Errno::AGAIN)), Woken::Retry)
                    if kernel.is_some_and(|entry: pollfd| entry.revents & libc::POLLERR != 0) =>
                {
                    locked.hand_back(Reason::ErrorQueue);
                    pauses = locked.finishes_here(begun.get());
                    if !pauses {
                        break (locked.attempt(false, false, &mut attempt), locked);
                    }
                }
                (Outcome::Done(Err(Errno::AGAIN)), Woken::Retry) => {}
                (Outcome::Done(Err(Errno::AGAIN)) | Outcome::Kernel { .. }, Woken::Interrupted) => {
                    break (
                        Outcome::Interrupted {
                            restartable: timeout.is_none(),
                        },
                        locked,
                    );
                }
                (outcome, _) => break (outcome, locked),
            }
            let shadow = (locked.place() != Place::User)
                .then(|| locked.inner.shadow())
                .flatten();
            let ends_at_mark = begun.get() && wanted == Readiness::READABLE;
            kernel = shadow.map(|shadow| pollfd {
                fd: shadow.0.as_raw_fd(),
                events: wanted.bits() as i16 | if ends_at_mark { libc::POLLPRI } else { 0 },
                revents: 0,
            });
            drop(locked);
            if pauses {
                caller.outside(|| sleep(ERROR_QUEUE_PAUSE));
            }
        };
        self.watchers.unsubscribe(caller.thread());
        let is_closed = locked.inner.descriptors.is_empty();
        locked.end_call();
        match outcome {
            // The number may name another file by now.
            Outcome::Kernel { .. } if is_closed => Outcome::Done(Err(Errno::BADF)),
            outcome => outcome,
        }
    }
}

/// Whether a connection has an error. The kernel also reports a mere entry in the error queue as one.
fn has_failed(path: &mut State, shadow: Shadow<'_>) -> bool {
    let readiness = path.readiness(shadow);
    readiness.contains(Readiness::HANG_UP)
        || (path.is_adopted() && readiness.contains(Readiness::ERROR))
}

/// Whether a receive that has taken bytes must stop: at the urgent mark, or at an error, which is for the
/// next call.
fn ends_receive(path: &mut State, shadow: Shadow<'_>) -> Result<bool, Errno> {
    if path.is_adopted() {
        return Ok(path.queued(shadow, Queue::Unread).unwrap_or(0) == 0
            && path.readiness(shadow).contains(Readiness::ERROR));
    }
    // In this order, whatever arrives meanwhile lies behind the bytes that were counted.
    let has_ended =
        (path.readiness(shadow)).intersects(Readiness::HANG_UP | Readiness::READ_HANG_UP);
    match rustix::io::ioctl_fionread(shadow)? {
        _ if kernel::is_at_urgent_mark(shadow) => Ok(true),
        0 if has_ended => Ok(true),
        0 => Err(Errno::AGAIN),
        _ => Ok(false),
    }
}

/// What `TCP_INQ` reports, or `None` if the kernel has done that.
fn unread_hint(path: &mut State, shadow: Shadow<'_>) -> Option<c_int> {
    let unread = path.queued(shadow, Queue::Unread)?;
    // As in Linux, the end of the stream counts as a byte, so that the program reads once more.
    let has_ended = unread == 0 && path.readiness(shadow).contains(Readiness::READ_HANG_UP);
    Some(unread as c_int + c_int::from(has_ended))
}

impl<T> Outcome<T> {
    #[inline(always)]
    fn kernel(call: KernelCall) -> Self {
        Self::Kernel { done: 0, call }
    }

    #[inline(always)]
    fn of(result: Result<T, Stop>) -> Option<Self> {
        match result {
            Ok(value) => Some(Self::Done(Ok(value))),
            Err(Stop::Failed(errno)) => Some(Self::Done(Err(errno))),
            Err(Stop::HandBack(_)) => None,
        }
    }

    /// A call that has transferred something reports that, whatever stopped it.
    #[inline]
    fn after(self, done: usize, partial: impl FnOnce(usize) -> T) -> Self {
        match self {
            Self::Kernel { call, .. } => Self::Kernel { done, call },
            Self::Done(Err(_)) | Self::Interrupted { .. } if done > 0 => {
                Self::Done(Ok(partial(done)))
            }
            other => other,
        }
    }
}
