//! What the runtime lends to the poll groups of the Ultra API.

use xlio_engine::EngineOptions;
use xlio_host::LinuxHost;
use xlio_host::sync::lock;
use xlio_ring::SteeringUpdates;
use xlio_stats::Record;
use xlio_ultra::{GroupOptions, Process};

use super::Runtime;

/// A runtime's settings, for a group that shows up in its captures and statistics.
impl From<&'static Runtime> for GroupOptions {
    fn from(runtime: &'static Runtime) -> Self {
        let ours = runtime.options();
        let mut options = Self::new(ours.interfaces.clone());
        (options.memory_limit, options.mlx5) = (ours.memory_limit, ours.mlx5.clone());
        (options.mtu, options.congestion) = (ours.mtu, ours.congestion);
        (options.rx_buffers, options.huge_pages) = (ours.rx_buffers, ours.huge_pages);
        options.process = Some(runtime);
        options
    }
}

impl Process for Runtime {
    fn host(&self) -> &LinuxHost {
        &self.context.host
    }

    fn engine_options(&self) -> EngineOptions {
        self.context.engine_options()
    }

    fn run_steering_updates(&self, updates: SteeringUpdates) {
        if !self.has_housekeeping() || self.is_stopping() {
            return updates.run();
        }
        lock(&self.threads.steering_updates).get_or_insert(updates);
        self.wake_housekeeping();
    }

    fn add_group(&self) -> usize {
        self.open_board();
        let group = lock(&self.statistics.groups).insert(Some(Vec::new()));
        self.set_answering(true);
        group
    }

    fn remove_group(&self, group: usize) {
        lock(&self.statistics.groups).try_remove(group);
        self.set_answering(self.has_housekeeping());
    }

    fn publish(&self, group: usize, records: &dyn Fn() -> Vec<Record>) {
        if self.serve_reader() {
            if let Some(owed @ None) = lock(&self.statistics.groups).get_mut(group) {
                *owed = Some(records());
            }
            self.serve_reader();
        }
    }
}
