//! Writing a flow.

use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::{Result, require};
use crate::files::{LAST_READ, LAST_WRITE, PAYLOAD, Slot};
use crate::{Flow, Ring, domain, time};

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
        self.set_slot(Slot {
            index,
            is_invalid: false,
            valid: 0,
        });
        Ok(OpenGrain {
            writer: self,
            index,
        })
    }

    /// Publishes a slot. Readers of upstream's SDK do not look at a slot's index, so every grain
    /// that the new head makes readable and that is not there is marked invalid first.
    pub(crate) fn commit(&mut self, slot: Slot) -> Result<()> {
        let (count, slices, _) = self.grains()?;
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
                // Beyond the old head, a grain without slices was opened and never committed.
                if found.index != index || (index > head && found.valid == 0) {
                    self.set_slot(Slot {
                        index,
                        is_invalid: true,
                        valid: 0,
                    });
                }
            }
        }
        self.set_slot(slot);
        let (now, accessed) = (time::now(), accessed(self));
        self.data.field::<AtomicU64>(LAST_WRITE).store(now, Relaxed);
        if std::mem::replace(&mut self.accessed, accessed) != accessed {
            self.data.field::<AtomicU64>(LAST_READ).store(now, Relaxed);
        }
        self.publish(slot.index);
        Ok(())
    }

    /// Commits the samples before `head`: those of channel 0, then of channel 1 and so on, at most
    /// half the ring. Samples that were skipped become silence.
    pub fn write_samples(&mut self, head: u64, planar: &[u8]) -> Result<()> {
        let (count, pieces) = self.pieces(head, planar.len())?;
        let (start, earlier) = (head - count, self.head()?);
        if let Ring::Samples { length, .. } = self.layout().ring
            && earlier != 0
            && (start > earlier || head < earlier)
        {
            let readable = length as u64 / 2;
            let gap = start.checked_sub(earlier).unwrap_or(start).min(readable);
            let silence = vec![0; gap as usize * self.layout().ring.unit_size()];
            self.pieces(start, silence.len())?
                .1
                .for_each(|(offset, range)| self.media[0].write(offset, &silence[range]));
        }
        pieces.for_each(|(offset, range)| self.media[0].write(offset, &planar[range]));
        self.publish(head);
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
            let _ = domain::remove(&self.directory);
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
    /// The payload, plane after plane. It still holds an older grain's bytes.
    pub fn payload(&mut self) -> &mut [u8] {
        let len = self.writer.layout().ring.unit_size();
        // SAFETY: the range is inside this writer's own mapping, which is borrowed exclusively.
        // Writers that share a flow agree among themselves who writes which grain.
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
        self.writer.commit(Slot {
            index: self.index,
            is_invalid: true,
            valid: 0,
        })
    }
}
