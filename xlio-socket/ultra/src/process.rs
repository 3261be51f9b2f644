//! What a group shares with the process's other sockets.

use std::fmt::Debug;

use xlio_engine::EngineOptions;
use xlio_host::LinuxHost;
use xlio_ring::SteeringUpdates;
use xlio_stats::Record;

/// A process that has a runtime for other sockets too. A group without one stands alone.
pub trait Process: Debug + Sync {
    /// The host, whose keeper and admission the group shares.
    fn host(&self) -> &LinuxHost;

    /// The settings of a new engine, such as where its frames are captured.
    fn engine_options(&self) -> EngineOptions;

    /// Has a thread of its own wait for an adapter's firmware.
    fn run_steering_updates(&self, updates: SteeringUpdates);

    /// Gives a new group its number in the statistics.
    fn add_group(&self) -> usize;

    /// Undoes [`add_group`](Self::add_group).
    fn remove_group(&self, group: usize);

    /// Takes a group's records, if a reader is asking for them.
    fn publish(&self, group: usize, records: &dyn Fn() -> Vec<Record>);
}
