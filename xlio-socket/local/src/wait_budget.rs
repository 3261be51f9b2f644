//! A bound on the time that one process spends waiting for its peers, who may be stopped or hostile.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use xlio_host::sync::lock;

/// The longest wait.
const MOST: Duration = Duration::from_millis(100);
/// Waits take at most one part in this many of the time.
const SHARE: u32 = 50;

/// Holds the moment by which all waits so far will have been made up for.
#[derive(Default)]
pub(crate) struct WaitBudget(Mutex<Option<Instant>>);

impl WaitBudget {
    pub(crate) fn available(&self) -> Duration {
        let debt = lock(&self.0).map(|repaid| repaid.saturating_duration_since(Instant::now()));
        MOST.saturating_sub(debt.unwrap_or_default() / SHARE)
    }

    pub(crate) fn spend(&self, waited: Duration) {
        let (mut repaid, now) = (lock(&self.0), Instant::now());
        let after = repaid.unwrap_or(now).max(now) + waited * SHARE;
        *repaid = Some(after.min(now + MOST * SHARE));
    }
}
