//! How engines, shared memory and housekeeping reach the endpoint that owns a flow.

use std::sync::Arc;

use xlio_host::policy::Review;
use xlio_netstack::Readiness;
use xlio_stats::Record;

use crate::Reason;

/// An endpoint that is outside the kernel, as the layers below it see it.
pub(crate) trait Owner: Send + Sync {
    /// Passes an event on to those who wait. It runs under an engine's lock, so it only says whether it
    /// needs a [`Notice::Event`].
    fn notify(&self, what: Readiness) -> bool;

    /// Has those who wait stop watching its shadow, which hangs up for a moment if parking reconnects it.
    fn before_parking(&self);

    /// Acts on a notice. The caller holds no lock.
    fn handle(self: Arc<Self>, notice: &Notice<'_>);

    /// Its counters.
    fn record(self: Arc<Self>) -> Option<Record>;
}

/// What moves a socket from one state to another, apart from the program's calls.
pub(crate) enum Notice<'a> {
    /// Its connection has urgent data or has finished closing, and no call may be there to see that.
    Event,
    /// Its same-host peer or its shadow has news.
    PeerNews,
    /// Time to look for signs that it is better off on the kernel.
    Check,
    /// Time to count it towards its thread's load, and to see whether it should follow that thread.
    Round,
    /// A [grace period](crate::grace_period) that it asked for has ended.
    GracePeriodEnded,
    /// Routes, addresses, links or neighbours have changed.
    NetworkChanged,
    /// The host's policy refuses some flows.
    Review(&'a Review),
    HandBack(Reason, IfRefused),
    /// This is a new process, and the path is its parent's.
    Forked,
}

/// What becomes of a connection that the kernel will not take back now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfRefused {
    /// It stays on its engine.
    Stay,
    Reset,
}
