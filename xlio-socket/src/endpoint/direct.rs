//! Sends and receives that go straight to the kernel, on a socket whose next try at adoption is far off.
//!
//! A server with a process for each connection finds our code and data out of the TLB after every context
//! switch, and each page then costs more than all the instructions of a call. So one socket of a process may
//! have a *grant* of direct calls, which touch only [`GRANT`]. The endpoint counts them when the grant ends.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::Locked;

/// Fewer calls are not worth the process's only grant.
const FEWEST_CALLS: u32 = 64;

/// The parts of [`Grant::state`] below the descriptor.
const CALLS_LEFT: u64 = (1 << 30) - 1;
const IN_CALL: u64 = 1 << 30;
const TAKEN: u64 = 1 << 31;
const DESCRIPTOR_SHIFT: u32 = 32;

struct Grant {
    /// One word, so that a call cannot begin on a grant that has ended. 0 if no socket has it.
    state: AtomicU64,
    /// What the calls have sent and received.
    bytes: AtomicU64,
}

/// The preloaded library keeps what else such a call reads in the same section.
#[unsafe(link_section = "xlio_hot_data")]
static GRANT: Grant = Grant {
    state: AtomicU64::new(0),
    bytes: AtomicU64::new(0),
};

/// Makes a plain send or receive through `kernel`, if `fd` has a direct call left. That needs no
/// [`Caller`](crate::Caller), and signals and cancellation may act meanwhile.
///
/// Only a frontend that [asks for them](crate::Frontend::makes_direct_calls) gets any.
#[inline(always)]
pub fn call_directly(fd: RawFd, kernel: impl FnOnce() -> isize) -> Option<isize> {
    let begin = |state: u64| {
        let is_ours = (state >> DESCRIPTOR_SHIFT) as RawFd == fd;
        (is_ours && state & CALLS_LEFT != 0 && state & IN_CALL == 0).then(|| (state - 1) | IN_CALL)
    };
    GRANT.state.fetch_update(SeqCst, Relaxed, begin).ok()?;
    let result = kernel();
    GRANT.bytes.fetch_add(result.max(0) as u64, SeqCst);
    GRANT.state.fetch_and(!IN_CALL, SeqCst);
    Some(result)
}

impl Locked<'_> {
    /// Takes the grant for all but the last call before the next try, if it is free.
    #[inline]
    pub(super) fn begin_direct_calls(&mut self) {
        let (endpoint, inner) = (self.endpoint, &mut *self.inner);
        let calls = inner.state.attempts().map_or(0, |it| it.calls_before_try());
        if calls > FEWEST_CALLS
            && GRANT.state.load(Relaxed) == 0
            && !endpoint.is_kernel_only()
            && let [fd] = inner.descriptors[..]
            && endpoint.runtime.context.frontend.makes_direct_calls()
        {
            let calls = (calls - 1).min(CALLS_LEFT as u32);
            let state = (fd as u64) << DESCRIPTOR_SHIFT | TAKEN | u64::from(calls);
            if (GRANT.state.compare_exchange(0, state, SeqCst, Relaxed)).is_ok() {
                // The grant keeps the socket on the kernel, as one long call would.
                endpoint.in_kernel.fetch_add(1, SeqCst);
                inner.direct_calls = Some(calls);
            }
        }
    }

    /// Allows no more, and counts those that were made. While one is still in the kernel, the socket keeps
    /// the grant until this is called again.
    #[inline]
    pub(super) fn end_direct_calls(&mut self) {
        let Some(granted) = self.inner.direct_calls else {
            return;
        };
        let state = GRANT.state.fetch_and(!CALLS_LEFT, SeqCst);
        if let Some(attempts) = self.inner.state.attempts() {
            attempts.count_calls(granted - (state & CALLS_LEFT) as u32);
        }
        self.inner.direct_calls = Some(0);
        if state & IN_CALL == 0 {
            self.release_grant();
        }
    }

    /// The same for a call that no longer matters: the socket is closed, or the thread is the parent's.
    pub(super) fn abandon_direct_calls(&mut self) {
        self.end_direct_calls();
        if self.inner.direct_calls.is_some() {
            self.release_grant();
        }
    }

    fn release_grant(&mut self) {
        let bytes = GRANT.bytes.swap(0, SeqCst);
        self.endpoint.kernel_bytes.fetch_add(bytes, SeqCst);
        GRANT.state.store(0, SeqCst);
        self.endpoint.end_kernel_call();
        self.inner.direct_calls = None;
    }
}
