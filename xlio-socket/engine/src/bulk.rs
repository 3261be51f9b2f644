//! Telling bulk transfers from messages.
//!
//! A ring that makes system calls copies each byte more often than the kernel does. It wins by what it
//! saves on each call, so the kernel is faster for a quick flow of large reads or writes.

use std::time::Duration;

use xlio_host::clock;
use xlio_netstack::Instant;

/// The shortest time over which a rate is measured.
const WINDOW: Duration = Duration::from_millis(100);

/// The bytes for each call, and for each second, from which a flow is bulk.
#[derive(Clone, Copy)]
struct Threshold {
    per_call: u64,
    per_second: u64,
}

// The two are far apart, so that no flow keeps changing its path.
const TO_LEAVE_A_RING: Threshold = Threshold {
    per_call: 32 << 10,
    per_second: 250_000_000,
};
const TO_STAY_ON_THE_KERNEL: Threshold = Threshold {
    per_call: 16 << 10,
    per_second: 60_000_000,
};

/// A connection's traffic on one path, as of the last look.
#[derive(Clone, Copy, Debug, Default)]
pub struct BulkMeter {
    bytes: u64,
    calls: u32,
    at: Option<Instant>,
    /// The last whole window on the kernel was not bulk.
    is_light: bool,
}

impl BulkMeter {
    /// For a connection that comes to a ring now.
    pub fn starting(now: Instant) -> Self {
        Self {
            at: Some(now),
            ..Self::default()
        }
    }

    /// Whether a connection on a ring is better off on the kernel. The totals are since it came.
    pub fn outgrows_ring(&mut self, now: Instant, bytes: u64, calls: u32) -> bool {
        self.measure(TO_LEAVE_A_RING, now, bytes, calls) == Some(true)
    }

    /// Whether one on the kernel is better off there, or has calls so large that its rate must be awaited.
    pub fn suits_kernel(&mut self, now: Instant, bytes: u64, calls: u32) -> bool {
        if self.at.is_none() {
            let has_large_calls = self.has_large_calls(TO_STAY_ON_THE_KERNEL, bytes, calls);
            if has_large_calls {
                self.restart(now, bytes, calls);
            }
            return has_large_calls;
        }
        // A try at adoption may fail for another reason, so the verdict stands until the next window's.
        let verdict = self.measure(TO_STAY_ON_THE_KERNEL, now, bytes, calls);
        self.is_light = verdict.map_or(self.is_light, |is_bulk| !is_bulk);
        !self.is_light
    }

    /// `None` until a whole window has passed.
    fn measure(&mut self, least: Threshold, now: Instant, bytes: u64, calls: u32) -> Option<bool> {
        let time = Some(clock::between(self.at?, now)).filter(|&time| time >= WINDOW)?;
        let rate = bytes.saturating_sub(self.bytes) as f64 / time.as_secs_f64();
        let is_bulk = self.has_large_calls(least, bytes, calls) && rate >= least.per_second as f64;
        self.restart(now, bytes, calls);
        Some(is_bulk)
    }

    fn has_large_calls(&self, least: Threshold, bytes: u64, calls: u32) -> bool {
        let calls = u64::from(calls.wrapping_sub(self.calls).max(1));
        bytes.saturating_sub(self.bytes) >= least.per_call * calls
    }

    fn restart(&mut self, now: Instant, bytes: u64, calls: u32) {
        (self.bytes, self.calls, self.at) = (bytes, calls, Some(now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(milliseconds: u64) -> Instant {
        Instant::from_nanos(milliseconds * 1_000_000)
    }

    #[test]
    fn messages_leave_the_kernel_at_once() {
        assert!(!BulkMeter::default().suits_kernel(at(1), 32 * 8000, 32));
    }

    #[test]
    fn large_calls_stay_only_while_they_come_quickly() {
        let mut meter = BulkMeter::default();
        assert!(meter.suits_kernel(at(1), 4 << 20, 32));
        assert!(meter.suits_kernel(at(2), 4 << 20, 33));
        assert!(meter.suits_kernel(at(200), 100 << 20, 800));
        assert!(!meter.suits_kernel(at(2000), 101 << 20, 808));
    }

    #[test]
    fn a_flow_between_the_thresholds_keeps_its_path() {
        for (bytes, calls) in [(100 << 20, 800), (1000 << 20, 50_000)] {
            assert!(!BulkMeter::starting(at(0)).outgrows_ring(at(1000), bytes, calls));
            assert!(BulkMeter::starting(at(0)).suits_kernel(at(1000), bytes, calls));
        }
        assert!(BulkMeter::starting(at(0)).outgrows_ring(at(1000), 1000 << 20, 8000));
    }
}
