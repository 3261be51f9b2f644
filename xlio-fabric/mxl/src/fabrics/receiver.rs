//! Putting what has arrived, by either protocol, into a target's flow.

use std::net::SocketAddr;

use xlio_fabric::Address;
use zerocopy::FromBytes;

use super::info::Bounce;
use super::{ENTRY_HEADER, EntryHeader, Statistics};
use crate::flow::Grains;
use crate::layout::Slot;
use crate::{Flow, Result, Ring, Writer};

/// What a target has committed to its flow, or learned.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Arrival {
    /// A grain, or more of it.
    #[non_exhaustive]
    Grain {
        /// Its index.
        index: u64,
        /// How many slices are there now.
        valid_slices: u16,
        /// It is marked invalid.
        is_invalid: bool,
    },
    /// Samples.
    #[non_exhaustive]
    Samples {
        /// One past the newest.
        head: u64,
        /// How many.
        count: u64,
    },
    /// An initiator has connected by the native protocol.
    Connected(Address),
    /// An initiator has begun to write by the SDK's protocol. `shm` and EFA do not say from where.
    ConnectedBySdk(Option<SocketAddr>),
    /// An initiator was turned away, for this reason.
    Refused(String),
    /// The initiator has gone.
    Disconnected,
}

/// Who moves the flow's head.
pub enum Committer {
    Target(Writer),
    /// The application, which has a writer of its own.
    Application(Flow),
}

pub struct Receiver {
    committer: Committer,
    pub bounce: Option<Bounce>,
    /// The newest index that arrived, and whether that grain has been counted, as whole or as lost.
    newest: Option<(u64, bool)>,
    pub statistics: Statistics,
}

impl Receiver {
    pub fn new(committer: Committer) -> Self {
        let mut receiver = Self {
            committer,
            bounce: None,
            newest: None,
            statistics: Statistics::default(),
        };
        let layout = receiver.flow().layout();
        if let Ring::Samples { length, .. } = layout.ring {
            let samples = (layout.sync_batch as usize).clamp(length / 64, length / 2);
            receiver.bounce = Some(Bounce {
                entry_count: length.div_ceil(samples) as u64,
                entry_size: (ENTRY_HEADER + samples * layout.ring.unit_size()) as u64,
            });
        }
        receiver
    }

    pub fn flow(&self) -> &Flow {
        match &self.committer {
            Committer::Target(writer) => writer,
            Committer::Application(flow) => flow,
        }
    }

    /// Where the flow has got to. An application's commits may lag.
    pub fn position(&self) -> Result<u64> {
        let head = self.flow().head()?;
        Ok(self.newest.map_or(head, |(index, _)| index))
    }

    /// Takes a grain whose payload is in its slot. `stamp` is when the source committed it, if
    /// that is known. Gives `None` if it does not fit the flow.
    pub fn grain(&mut self, slot: Slot, stamp: Option<u64>) -> Result<Option<Arrival>> {
        let (flow, index, last) = (self.flow(), slot.index, self.position()?);
        let Some(Grains { count, slices, .. }) =
            flow.grains().ok().filter(|it| slot.valid <= it.slices)
        else {
            return Ok(None);
        };
        if index != last {
            flow.media.iter().try_for_each(|grain| grain.check())?;
            let found = flow.slot(last);
            // Its other slices will never come.
            if last != 0 && found.index == last && found.valid < slices {
                flow.set_slot(Slot::invalid(last));
            }
            // These never arrived, whatever an initiator that was cut off left in their headers.
            let skipped = last.saturating_add(1).max(index.saturating_sub(count - 1))..index;
            (skipped.filter(|&skipped| flow.slot(skipped).index == skipped))
                .for_each(|skipped| flow.set_slot(Slot::invalid(skipped)));
        }
        flow.store_grain(slot)?;
        let stamp = stamp.unwrap_or_else(|| flow.definition().rate().time_of(index));
        if let Committer::Target(writer) = &mut self.committer {
            writer.publish_grain(index);
        }
        let was_counted = self.newest == Some((index, true));
        if let Some((newest, is_counted)) = self.newest.filter(|(newest, _)| *newest != index) {
            let skipped = index.saturating_sub(newest).saturating_sub(1);
            self.statistics.lose(skipped + u64::from(!is_counted));
        }
        self.newest = Some((
            index,
            was_counted || slot.is_invalid || slot.valid == slices,
        ));
        if !was_counted && slot.is_invalid {
            self.statistics.lose(1);
        } else if !was_counted && slot.valid == slices {
            self.statistics.count(1, stamp);
        }
        Ok(Some(Arrival::Grain {
            index,
            valid_slices: slot.valid,
            is_invalid: slot.is_invalid,
        }))
    }

    /// Takes a bounce entry. Gives `None` if it is empty, or says more than it holds.
    pub fn samples(&mut self, entry: &[u8], stamp: Option<u64>) -> Result<Option<Arrival>> {
        let Ok((EntryHeader { head, count }, rest)) = EntryHeader::read_from_prefix(entry) else {
            return Ok(None);
        };
        let flow = self.flow();
        let len = (count as usize).saturating_mul(flow.layout().ring.unit_size());
        let Some(planar) = rest.get(..len).filter(|_| count != 0) else {
            return Ok(None);
        };
        flow.store_samples(head, planar, self.position()?)?;
        let stamp = stamp.unwrap_or_else(|| flow.definition().rate().time_of(head));
        if let Committer::Target(writer) = &self.committer {
            writer.publish(head);
        }
        if let Some((newest, _)) = self.newest.replace((head, true)) {
            self.statistics
                .lose(head.saturating_sub(count).saturating_sub(newest));
        }
        self.statistics.count(count, stamp);
        Ok(Some(Arrival::Samples { head, count }))
    }
}
