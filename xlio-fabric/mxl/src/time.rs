//! TAI time, and the indexes of grains and samples (SMPTE ST 2059-1).

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text::Whole;

const SECOND: u128 = 1_000_000_000;

/// Nanoseconds of `CLOCK_TAI`. It equals UTC on a host whose TAI offset was never set.
pub fn now() -> u64 {
    let mut now = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: it stores one `timespec`. (rustix's own way to the vDSO crashes under Valgrind.)
    unsafe { libc::clock_gettime(libc::CLOCK_TAI, &mut now) };
    now.tv_sec as u64 * SECOND as u64 + now.tv_nsec as u64
}

/// Grains, fields or samples a second, in lowest terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Fraction")]
pub struct Rate {
    numerator: u32,
    denominator: u32,
}

#[derive(Deserialize)]
struct Fraction {
    numerator: Whole,
    denominator: Option<Whole>,
}

impl TryFrom<Fraction> for Rate {
    type Error = &'static str;

    fn try_from(fraction: Fraction) -> Result<Self, Self::Error> {
        Self::new(
            fraction.numerator.0,
            fraction.denominator.map_or(1, |whole| whole.0),
        )
        .ok_or("a rate's numerator and denominator must be above 0")
    }
}

impl Rate {
    /// `None` if either is 0.
    pub fn new(numerator: u32, denominator: u32) -> Option<Self> {
        let (mut divisor, mut rest) = (numerator, denominator);
        while rest != 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        (numerator != 0 && denominator != 0).then(|| Self {
            numerator: numerator / divisor,
            denominator: denominator / divisor,
        })
    }

    /// The numerator.
    pub fn numerator(self) -> u32 {
        self.numerator
    }

    /// The denominator.
    pub fn denominator(self) -> u32 {
        self.denominator
    }

    /// The index nearest to a time.
    pub fn index_at(self, time: u64) -> u64 {
        let period = SECOND * u128::from(self.denominator);
        saturate((u128::from(time) * u128::from(self.numerator) + period / 2) / period)
    }

    /// The time of an index.
    pub fn time_of(self, index: u64) -> u64 {
        let numerator = u128::from(self.numerator);
        saturate(
            (u128::from(index) * u128::from(self.denominator) * SECOND + numerator / 2) / numerator,
        )
    }

    /// How many whole ones fit in a time.
    pub(crate) fn count_in(self, time: u64) -> u64 {
        saturate(
            u128::from(time) * u128::from(self.numerator) / (SECOND * u128::from(self.denominator)),
        )
    }
}

fn saturate(value: u128) -> u64 {
    value.try_into().unwrap_or(u64::MAX)
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.numerator, self.denominator)
    }
}
