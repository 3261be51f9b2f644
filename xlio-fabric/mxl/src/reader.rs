//! Reading a flow.

use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use rustix::fs::{Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};
use rustix::thread::futex;

use crate::error::{Error, Result, require};
use crate::flow::Grains;
use crate::layout::PAYLOAD;
use crate::{Flow, Ring};

/// Follows a flow. It takes no lock, and maps everything read-only.
#[derive(Debug)]
pub struct Reader(Flow);

/// A grain in its slot.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Grain<'a> {
    flow: &'a Flow,
    /// Its index.
    pub index: u64,
    /// It was marked invalid or skipped, and has no usable payload.
    pub is_invalid: bool,
    /// How many slices are ready.
    pub valid_slices: u16,
}

impl Reader {
    pub(crate) fn new(flow: Flow) -> Self {
        Self(flow)
    }

    /// Repeats `attempt` after each commit, for as long as it is too early.
    fn wait<T>(&self, timeout: Duration, mut attempt: impl FnMut(u64) -> Result<T>) -> Result<T> {
        let start = Instant::now();
        loop {
            self.data.check()?;
            let seen = self.counter().load(Relaxed);
            fence(Acquire);
            match attempt(self.head()?) {
                Err(Error::TooEarly) => {}
                result => return result,
            }
            if !self.is_current() {
                return Err(Error::NoFlow(format!(
                    "the flow {} has been removed or replaced",
                    self.definition().id()
                )));
            }
            // A flow's removal wakes nobody.
            let left = timeout
                .saturating_sub(start.elapsed())
                .min(Duration::from_millis(500));
            let limit = Timespec {
                tv_sec: 0,
                tv_nsec: left.subsec_nanos().into(),
            };
            if left.is_zero()
                || futex::wait(self.counter(), futex::Flags::empty(), seen, Some(&limit))
                    == Err(rustix::io::Errno::INTR)
            {
                return Err(Error::TooEarly);
            }
        }
    }

    /// Waits until the head is not `seen` any more, and gives it.
    pub fn next_head(&self, seen: u64, timeout: Duration) -> Result<u64> {
        self.wait(timeout, |head| {
            if head == seen {
                Err(Error::TooEarly)
            } else {
                Ok(head)
            }
        })
    }

    /// Waits until grain `index` has `slices` slices (`u16::MAX` for all) or is invalid.
    pub fn grain(&self, index: u64, slices: u16, timeout: Duration) -> Result<Grain<'_>> {
        let Grains {
            count,
            slices: total,
            ..
        } = self.grains()?;
        let grain = self.wait(timeout, |head| {
            self.grain_file(index).check()?;
            let slot = self.slot(index);
            let is_invalid = slot.is_invalid || slot.index != index;
            if index > head {
                Err(Error::TooEarly)
            } else if head - index >= count || slot.index > index {
                Err(Error::TooLate)
            } else if is_invalid || slot.valid >= slices.min(total) {
                Ok(Grain {
                    flow: self,
                    index,
                    is_invalid,
                    valid_slices: if is_invalid { 0 } else { slot.valid.min(total) },
                })
            } else {
                Err(Error::TooEarly)
            }
        })?;
        if let Some(access) = &self.access {
            let time = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
            let _ = rustix::fs::futimens(
                access,
                &Timestamps {
                    last_access: time(UTIME_NOW),
                    last_modification: time(UTIME_OMIT),
                },
            );
        }
        Ok(grain)
    }

    /// Waits for the samples before `head`, and fills `planar` with those of channel 0, then of
    /// channel 1 and so on.
    pub fn samples(&self, head: u64, planar: &mut [u8], timeout: Duration) -> Result<()> {
        let (count, pieces) = self.pieces(head, planar.len())?;
        require!(count <= head, "{count} samples are more than the head");
        let is_kept = |newest: u64| match self.layout().ring {
            Ring::Samples { length, .. }
                if head - count < newest.saturating_sub(length as u64 / 2) =>
            {
                Err(Error::TooLate)
            }
            _ => Ok(()),
        };
        self.wait(timeout, |newest| {
            if head > newest {
                Err(Error::TooEarly)
            } else {
                is_kept(newest)
            }
        })?;
        pieces.for_each(|(offset, range)| self.media[0].read(offset, &mut planar[range]));
        fence(Acquire);
        is_kept(self.head()?)
    }
}

impl Deref for Reader {
    type Target = Flow;

    fn deref(&self) -> &Flow {
        &self.0
    }
}

impl Grain<'_> {
    /// Copies out payload bytes. [`Error::TooLate`] means that the writer came round meanwhile.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let size = self.flow.layout().ring.unit_size();
        require!(!self.is_invalid, "grain {} is invalid", self.index);
        require!(
            offset <= size && into.len() <= size - offset,
            "that range is outside a grain of {size} bytes"
        );
        self.flow
            .grain_file(self.index)
            .read(PAYLOAD + offset, into);
        if self.is_intact() {
            Ok(())
        } else {
            Err(Error::TooLate)
        }
    }

    /// The payload in place. Ask [`is_intact`](Self::is_intact) after using it.
    pub fn as_ptr(&self) -> *const u8 {
        self.flow.grain_file(self.index).range(PAYLOAD, 0)
    }

    /// Whether its slot still holds it.
    pub fn is_intact(&self) -> bool {
        let slot = self.flow.slot(self.index);
        slot.index == self.index && !slot.is_invalid && slot.valid >= self.valid_slices
    }
}
