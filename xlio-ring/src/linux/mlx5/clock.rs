//! Converts the timestamps of CQEs, which count the adapter's ticks, to the system's time.

use std::time::Duration;

use xlio_verbs::mlx5::Adapter;
use xlio_verbs::{CompletionChannel, Result};

use super::Timestamps;
use super::clock_queue::{ClockQueue, system_time};

/// How long to wait for a [`ClockQueue`]: for the first reading, and for later ones.
const FIRST_READING: Duration = Duration::from_millis(200);
const LATER_READING: Duration = Duration::from_micros(100);

/// A linear map from ticks to nanoseconds, which is exact at the last reading of both clocks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conversion {
    ticks: u64,
    nanoseconds: u64,
    /// Nanoseconds in a tick, times 2^32.
    slope: i64,
    /// Its value at tick 0.
    offset: u64,
}

impl Conversion {
    /// Ticks count as signed, so the map goes wrong only after 2^63 of them, and until the next reading.
    #[inline(always)]
    pub fn nanoseconds(&self, ticks: u64) -> u64 {
        let scaled = i128::from(ticks as i64) * i128::from(self.slope);
        self.offset.wrapping_add((scaled >> 32) as u64)
    }
}

pub struct Clock {
    pub conversion: Conversion,
    /// The slope that the adapter claims, if the clock follows the system's.
    nominal: Option<i64>,
    /// Present where the clock's register cannot be read.
    queue: Option<ClockQueue>,
}

impl Clock {
    pub fn new(
        adapter: &impl Adapter,
        port: u8,
        channel: &CompletionChannel,
        wanted: Timestamps,
    ) -> Result<Self> {
        let slope = (1_000_000u64 << 32)
            .checked_div(adapter.attributes().clock_khz)
            .map(|slope| slope as i64);
        let mut clock = Self {
            conversion: Conversion::default(),
            nominal: None,
            queue: None,
        };
        match (wanted, slope) {
            (Timestamps::Adapter, Some(slope)) => clock.conversion.slope = slope,
            (Timestamps::System, Some(_)) => clock.nominal = slope,
            _ => {}
        }
        if clock.nominal.is_some() && adapter.ticks().is_err() {
            clock.queue = Some(ClockQueue::new(adapter, port, channel)?);
        }
        clock.read(adapter, FIRST_READING);
        Ok(clock)
    }

    /// Reads both clocks.
    pub fn follow(&mut self, adapter: &impl Adapter) {
        self.read(adapter, LATER_READING);
    }

    fn read(&mut self, adapter: &impl Adapter, limit: Duration) {
        let from_register = |_| {
            let (before, ticks) = (system_time(), adapter.ticks().ok()?);
            let took = system_time().checked_sub(before)?;
            Some((took, (ticks, before + took / 2)))
        };
        let reading = match (&mut self.queue, self.nominal) {
            (Some(queue), _) => queue.read(limit),
            // The quickest was disturbed least.
            (None, Some(_)) => (0..5).filter_map(from_register).min().map(|(_, pair)| pair),
            (None, None) => None,
        };
        if let Some((ticks, nanoseconds)) = reading {
            self.step(ticks, nanoseconds);
        }
    }

    fn step(&mut self, ticks: u64, nanoseconds: u64) {
        const LEAST_SPAN: u64 = 100_000_000;
        let (Some(nominal), last) = (self.nominal, self.conversion) else {
            return;
        };
        let span = nanoseconds.wrapping_sub(last.nanoseconds);
        let measured = (u128::from(span) << 32).checked_div(ticks.wrapping_sub(last.ticks).into());
        // No crystal or slew is off by a thousandth: beyond that, a clock was set.
        let slope = match measured.and_then(|slope| i64::try_from(slope).ok()) {
            Some(slope) if span >= LEAST_SPAN && (slope - nominal).abs() < nominal / 1000 => slope,
            _ if last.slope == 0 => nominal,
            _ => last.slope,
        };
        self.conversion = Conversion {
            ticks,
            nanoseconds,
            slope,
            offset: 0,
        };
        self.conversion.offset = nanoseconds.wrapping_sub(self.conversion.nanoseconds(ticks));
    }
}

#[test]
fn drift_is_learned_and_a_set_clock_is_not_taken_for_drift() {
    const SECOND: u64 = 1_000_000_000;
    // Nominally 250 MHz, and 200 ppm fast.
    let ticks = |seconds: u64| (u64::MAX - 1000).wrapping_add(seconds * 250_050_000);
    let mut clock = Clock {
        conversion: Conversion::default(),
        nominal: Some(4 << 32),
        queue: None,
    };
    clock.step(ticks(0), 1000 * SECOND);
    assert_eq!(
        clock.conversion.nanoseconds(ticks(1)),
        1001 * SECOND + 200_000
    );
    clock.step(ticks(1), 1001 * SECOND);
    assert!(
        clock
            .conversion
            .nanoseconds(ticks(2))
            .abs_diff(1002 * SECOND)
            <= 1
    );
    clock.step(ticks(2), 500 * SECOND);
    assert!(
        clock
            .conversion
            .nanoseconds(ticks(3))
            .abs_diff(501 * SECOND)
            <= 1
    );
    assert!(
        clock
            .conversion
            .nanoseconds(ticks(1))
            .abs_diff(499 * SECOND)
            <= 1
    );
}
