//! What has arrived and what was lost.

use std::time::Duration;

use crate::time;

/// Counts since the start. A unit is a whole grain, or one sample of every channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Grains, or batches of samples.
    pub transfers: u64,
    /// Units that arrived.
    pub units: u64,
    /// Units that did not, or were invalid.
    pub lost: u64,
    /// The sum over all transfers of the time from the source's commit to the target's. Between
    /// hosts it is only as good as their clocks. The SDK's protocol does not carry the time of the
    /// commit, so there a target counts from the time of the index.
    pub latency: Duration,
    /// The longest of those times.
    pub worst_latency: Duration,
}

impl Statistics {
    pub(super) fn count(&mut self, units: u64, stamp: u64) {
        let latency = Duration::from_nanos(time::now().saturating_sub(stamp));
        self.transfers += 1;
        self.units += units;
        self.latency = self.latency.saturating_add(latency);
        self.worst_latency = self.worst_latency.max(latency);
    }

    pub(super) fn lose(&mut self, units: u64) {
        self.lost = self.lost.saturating_add(units);
    }
}
