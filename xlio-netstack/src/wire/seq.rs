//! Sequence numbers, which wrap (RFC 9293 section 3.4).

use std::cmp::Ordering;
use std::ops::{Add, AddAssign, Sub};

/// Ordered among numbers less than 2^31 apart. Check a peer's number with [`Seq::within`] first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Seq(pub u32);

impl Seq {
    /// Whether it lies in `first..=last`.
    #[inline]
    pub fn within(self, first: Seq, last: Seq) -> bool {
        self - first <= last - first
    }

    /// How far it lies beyond `other`, or 0.
    #[inline]
    pub fn beyond(self, other: Seq) -> u32 {
        ((self - other) as i32).max(0) as u32
    }

    #[inline]
    pub fn max(self, other: Seq) -> Seq {
        other + self.beyond(other)
    }

    #[inline]
    pub fn min(self, other: Seq) -> Seq {
        self - self.beyond(other)
    }
}

impl PartialOrd for Seq {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(((*self - *other) as i32).cmp(&0))
    }
}

impl Add<u32> for Seq {
    type Output = Seq;

    #[inline]
    fn add(self, count: u32) -> Seq {
        Seq(self.0.wrapping_add(count))
    }
}

impl AddAssign<u32> for Seq {
    #[inline]
    fn add_assign(&mut self, count: u32) {
        *self = *self + count;
    }
}

impl Sub<u32> for Seq {
    type Output = Seq;

    #[inline]
    fn sub(self, count: u32) -> Seq {
        Seq(self.0.wrapping_sub(count))
    }
}

impl Sub for Seq {
    type Output = u32;

    #[inline]
    fn sub(self, earlier: Seq) -> u32 {
        self.0.wrapping_sub(earlier.0)
    }
}
