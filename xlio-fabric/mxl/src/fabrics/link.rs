//! What an initiator needs of a connection to a target, in either protocol.

use std::ops::Range;

use super::ENTRY_HEADER;
use super::info::{Bounce, RemoteRegion};
use crate::layout::{PAYLOAD, Slot};
use crate::{Error, Flow, Result, Ring};

/// The most batches that are on their way or unacknowledged.
pub const WINDOW: usize = 8;
/// Batches of samples are cut to this size, whatever the target would take.
const MAX_ENTRY: u64 = 1 << 20;

/// Nothing here blocks. A batch is first written, and once it has landed it is committed.
pub trait Link {
    /// Withdraws the old grain from the target's slot.
    fn open_grain(&mut self, flow: &Flow, index: u64) -> Result<()>;

    /// Writes part of a grain's file. The last part of a batch gives [`Event::Landed`].
    fn write_grain(
        &mut self,
        flow: &Flow,
        index: u64,
        bytes: Range<usize>,
        is_last: bool,
    ) -> Result<()>;

    /// Gives [`Event::Acknowledged`]. `stamp` is when the source committed the batch.
    fn commit_grain(&mut self, flow: &Flow, slot: Slot, stamp: u64) -> Result<()>;

    /// Fills an entry of the target's bounce ring. Gives [`Event::Landed`].
    fn write_samples(&mut self, entry: u64, bytes: Vec<u8>) -> Result<()>;

    /// Gives [`Event::Acknowledged`].
    fn commit_samples(&mut self, entry: u64, stamp: u64) -> Result<()>;
}

pub enum Event {
    Connected,
    Landed,
    Acknowledged,
}

/// Why a link has ended.
pub enum Failure {
    /// The target cannot be reached, or has gone.
    Lost(String),
    Refused(String),
    /// Its flow has another format or rate.
    Mismatch(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Lost(error.to_string())
    }
}

/// The target's ring, as far as the initiator uses it.
#[derive(Clone, Copy, Default)]
pub struct RemoteRing {
    /// Slots for grains, or entries for samples.
    pub count: u64,
    /// The bytes of an entry.
    pub entry_size: usize,
}

impl RemoteRing {
    /// Checks that a target's regions fit the flow. Bounce entries share the regions evenly.
    pub fn new(
        ring: Ring,
        regions: &[RemoteRegion],
        bounce: Option<Bounce>,
    ) -> std::result::Result<Self, Failure> {
        let mismatch = |text: String| Err(Failure::Mismatch(format!("the flows differ: {text}")));
        let (unit, count) = (ring.unit_size() as u64, regions.len() as u64);
        match (ring, bounce) {
            (Ring::Grains { .. }, None) => {
                match (regions.iter()).find(|region| region.len != PAYLOAD as u64 + unit) {
                    Some(other) => mismatch(format!(
                        "the source's grains have {unit} bytes, the target's {}",
                        other.len.saturating_sub(PAYLOAD as u64)
                    )),
                    None => Ok(Self {
                        count,
                        entry_size: 0,
                    }),
                }
            }
            (
                Ring::Samples { .. },
                Some(Bounce {
                    entry_count,
                    entry_size,
                }),
            ) => {
                let samples = entry_size.saturating_sub(ENTRY_HEADER as u64);
                if samples == 0 || samples % unit != 0 {
                    return mismatch(format!(
                        "the target takes batches of {samples} bytes, and a sample of the source has {unit}"
                    ));
                }
                let len = (entry_count / count).saturating_mul(entry_size);
                if len == 0 || entry_count % count != 0 || regions.iter().any(|it| it.len < len) {
                    let reason = "the target info's regions do not hold its bounceBufferInfo";
                    return Err(Failure::Mismatch(reason.into()));
                }
                Ok(Self {
                    count: entry_count,
                    entry_size: entry_size.min(MAX_ENTRY) as usize,
                })
            }
            _ => mismatch("only one of them is audio".into()),
        }
    }
}
