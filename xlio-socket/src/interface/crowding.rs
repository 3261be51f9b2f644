//! Whether an interface has room for another ring that copies. Each runs its filter on every frame, which costs
//! a sixteenth or so of what it saves on a call of its own process.

use std::sync::atomic::Ordering::Relaxed;

use xlio_host::sync::lock;
use xlio_host::{Link, received_frames};

use super::Interface;
use crate::Reason;

/// So many rings are open to any process, such as a quiet one whose latency matters.
const UNCONDITIONAL_RINGS: usize = 4;
/// The lowest limit on an interface's rings.
const MIN_LIMIT: usize = 8;
/// A further ring needs a call for so many of the interface's frames.
const FRAMES_PER_CALL: u64 = 16;
/// Fewer calls say nothing, and after more the count starts again, since the traffic may have changed.
const FEWEST_CALLS: u64 = 32;
const MOST_CALLS: u64 = 8192;

/// The process's calls on sockets that are due for adoption, against the frames that an interface receives.
#[derive(Default)]
pub(super) struct TrafficShare {
    calls: u64,
    /// The interface's count of frames when `calls` was 0.
    start: Option<u64>,
}

impl TrafficShare {
    fn repays_ring(&mut self, frames: u64) -> bool {
        let received = self.start.and_then(|start| frames.checked_sub(start));
        let repays = self.calls >= FEWEST_CALLS
            && received.is_some_and(|frames| frames <= self.calls * FRAMES_PER_CALL);
        if !repays && (received.is_none() || self.calls >= MOST_CALLS) {
            (self.calls, self.start) = (0, Some(frames));
        }
        repays
    }
}

impl Interface {
    /// Counts calls that a socket has made on the kernel, whatever its interface.
    pub(crate) fn count_kernel_calls(&self, calls: u32) {
        lock(&self.traffic_share).calls += u64::from(calls);
    }

    /// Refuses a process's first ring on an interface that has many.
    pub(crate) fn check_room(&self, link: &Link) -> Result<(), Reason> {
        if self.has_first_ring() || self.check_limit(link)? < UNCONDITIONAL_RINGS {
            return Ok(());
        }
        self.check_share()
    }

    /// Refuses a process's first ring if that would cost the other traffic more than it saves.
    pub(crate) fn check_share(&self) -> Result<(), Reason> {
        let repays = |frames| lock(&self.traffic_share).repays_ring(frames);
        let is_allowed = !self.context.options.prefers_faster_path()
            || self.has_first_ring()
            || received_frames(&self.name.name).is_none_or(repays)
            || !self.copies();
        is_allowed.then_some(()).ok_or(Reason::SmallShare)
    }

    /// Whether it is open or on its way.
    fn has_first_ring(&self) -> bool {
        self.siblings.rings.load(Relaxed) > 0 || self.context.has_announced_ring()
    }

    /// Refuses any ring beyond the limit. Otherwise gives the number that count towards it.
    pub(super) fn check_limit(&self, link: &Link) -> Result<usize, Reason> {
        if !self.context.options.prefers_faster_path() {
            return Ok(0);
        }
        // SAFETY: it only returns a number.
        let processors = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as usize;
        match link.packet_sockets() {
            1.. if !self.copies() => Ok(0),
            // A server with a process for each processor has two sets during a reload.
            rings if rings >= MIN_LIMIT.max(2 * processors) => Err(Reason::TooManyRings),
            rings => Ok(rings),
        }
    }
}
