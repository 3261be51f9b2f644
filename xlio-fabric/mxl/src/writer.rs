//! Writing a flow.

use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::{Result, require};
use crate::flow::Grains;
use crate::layout::{LAST_READ, LAST_WRITE, PAYLOAD, Slot};
use crate::{Flow, Ring, directory, time};

/// Writes a flow, and keeps it from being collected.
#[derive(Debug)]
pub struct Writer {
    flow: Flow,
    /// When a reader last touched the `access` file.
    accessed: Option<std::time::SystemTime>,
}

impl Writer {
    pub(crate) fn new(flow: Flow) -> Self {
        Self {
            accessed: accessed(&flow),
            flow,
        }
    }

    /// Takes the slot of grain `index`, whose earlier grain can no longer be read.
    pub fn open_grain(&mut self, index: u64) -> Result<OpenGrain<'_>> {
        self.grains()?;
        self.grain_file(index).check()?;
        self.set_slot(Slot::opened(index));
        Ok(OpenGrain {
            writer: self,
            index,
        })
    }

    pub(crate) fn commit(&mut self, slot: Slot) -> Result<()> {
        self.store_grain(slot)?;
        self.publish_grain(slot.index);
        Ok(())
    }

    pub(crate) fn publish_grain(&mut self, index: u64) {
        let (now, accessed) = (time::now(), accessed(self));
        self.data.field::<AtomicU64>(LAST_WRITE).store(now, Relaxed);
        if std::mem::replace(&mut self.accessed, accessed) != accessed {
            self.data.field::<AtomicU64>(LAST_READ).store(now, Relaxed);
        }
        self.publish(index);
    }

    /// Commits the samples before `head`: those of channel 0, then of channel 1 and so on, at most
    /// half the ring. Samples that were skipped become silence.
    pub fn write_samples(&mut self, head: u64, planar: &[u8]) -> Result<()> {
        let count = self.pieces(head, planar.len())?.0;
        require!(count <= head, "{count} samples are more than the head");
        self.store_samples(head, planar, self.head()?)?;
        self.publish(head);
        Ok(())
    }
}

/// The steps of a commit that come before the head moves.
impl Flow {
    /// Readers of upstream's SDK do not look at a slot's index, so every grain that the new head
    /// will make readable and that is not there is marked invalid.
    pub(crate) fn store_grain(&self, slot: Slot) -> Result<()> {
        let Grains { count, slices, .. } = self.grains()?;
        require!(
            slot.valid <= slices,
            "a grain has {slices} slices, not {}",
            slot.valid
        );
        let head = self.head()?;
        if head != slot.index {
            self.media.iter().try_for_each(|grain| grain.check())?;
            for index in slot.index.saturating_sub(count - 1)..slot.index {
                let found = self.slot(index);
                // An initiator may have begun on the slot's next grain, whose header is all that
                // the SDK's protocol says of it.
                let is_arriving = found.index > head && found.index.wrapping_sub(index) == count;
                // Beyond the old head, a grain without slices was opened and never committed.
                let is_missing = found.index != index || (index > head && found.valid == 0);
                if is_missing && !is_arriving {
                    self.set_slot(Slot::invalid(index));
                }
            }
        }
        self.set_slot(slot);
        Ok(())
    }

    /// Also silences whatever lies between the last batch, which ended at `earlier`, and this one.
    pub(crate) fn store_samples(&self, head: u64, planar: &[u8], earlier: u64) -> Result<()> {
        let (count, pieces) = self.pieces(head, planar.len())?;
        let start = head.saturating_sub(count);
        if let Ring::Samples { length, .. } = self.layout().ring
            && earlier != 0
            && (start > earlier || head < earlier)
        {
            let readable = length as u64 / 2;
            // After a step back, only what lies a whole ring before the last batch is another time's.
            let (end, gap) = match start.checked_sub(earlier) {
                Some(gap) => (start, gap.min(readable)),
                None => {
                    let end = start.min(earlier.saturating_sub(length as u64));
                    (end, end.saturating_sub(start.saturating_sub(readable)))
                }
            };
            let silence = vec![0; gap as usize * self.layout().ring.unit_size()];
            self.pieces(end, silence.len())?
                .1
                .for_each(|(offset, range)| self.media[0].write(offset, &silence[range]));
        }
        pieces.for_each(|(offset, range)| self.media[0].write(offset, &planar[range]));
        Ok(())
    }
}

fn accessed(flow: &Flow) -> Option<std::time::SystemTime> {
    flow.access.as_ref()?.metadata().ok()?.accessed().ok()
}

impl Deref for Writer {
    type Target = Flow;

    fn deref(&self) -> &Flow {
        &self.flow
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if self.data.file.try_lock().is_ok() && self.is_current() {
            let _ = directory::remove(&self.directory);
        }
    }
}

/// A grain that is being written.
#[derive(Debug)]
pub struct OpenGrain<'a> {
    writer: &'a mut Writer,
    index: u64,
}

impl OpenGrain<'_> {
    /// Copies bytes into the payload, which has its planes one after the other. The rest of it still
    /// holds an older grain's bytes.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let size = self.writer.layout().ring.unit_size();
        require!(
            offset <= size && bytes.len() <= size - offset,
            "that range is outside a grain of {size} bytes"
        );
        self.writer
            .grain_file(self.index)
            .write(PAYLOAD + offset, bytes);
        Ok(())
    }

    /// The payload in place, for making a picture without a copy.
    ///
    /// # Safety
    /// While the slice lives, nothing else writes to this grain's slot: no other writer of the flow,
    /// in any process, and no target. Readers do no harm.
    pub unsafe fn payload(&mut self) -> &mut [u8] {
        let len = self.writer.layout().ring.unit_size();
        // SAFETY: the range is inside this writer's own mapping, which is borrowed exclusively. The
        // rest is the caller's promise.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.writer.grain_file(self.index).range(PAYLOAD, len),
                len,
            )
        }
    }

    /// Publishes the first `slices` slices and wakes readers. Call it again as more are ready.
    pub fn commit(&mut self, slices: u16) -> Result<()> {
        self.writer.commit(Slot {
            index: self.index,
            is_invalid: false,
            valid: slices,
        })
    }

    /// Publishes the grain as invalid: time moves on, and the payload is not to be used.
    pub fn commit_invalid(self) -> Result<()> {
        self.writer.commit(Slot::invalid(self.index))
    }
}
