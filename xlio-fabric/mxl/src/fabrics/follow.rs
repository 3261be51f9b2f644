//! Sending a flow as it is written.

use std::time::{Duration, Instant};

use super::initiator::{Initiator, Position};
use crate::error::{Error, Result};
use crate::{Domain, Ring};

/// The source's futex and the transport cannot be slept on together. These say how long one is
/// left alone while the other is waited for.
const WHILE_SENDING: Duration = Duration::from_millis(1);
const WHILE_IDLE: Duration = Duration::from_millis(10);

impl Initiator {
    /// For about `duration`, sends whatever is committed to the flow, from its newest grain or
    /// sample on. Partial grains go as they grow. If the flow is removed, it waits for the next
    /// with the same id.
    pub fn follow(&mut self, duration: Duration) -> Result<()> {
        let start = Instant::now();
        loop {
            let is_quiet = self.progress_until(WHILE_SENDING, |route| !route.is_busy())?;
            let timeout = if is_quiet {
                WHILE_IDLE.min(duration)
            } else {
                Duration::ZERO
            };
            match self.forward(timeout) {
                Ok(()) | Err(Error::TooEarly) => {}
                Err(Error::TooLate) => self.position = None,
                Err(Error::NoFlow(_)) => self.reopen(timeout)?,
                Err(error) => return Err(error),
            }
            if start.elapsed() >= duration {
                return Ok(());
            }
        }
    }

    fn forward(&mut self, timeout: Duration) -> Result<()> {
        let reader = &self.source.reader;
        let head = reader.next_head(0, timeout)?;
        // A head that has gone back means a source on another clock.
        let position = self
            .position
            .filter(|position| position.index <= head.saturating_add(1));
        let Position { index, slices } = position.unwrap_or(Position {
            index: head,
            slices: 0,
        });
        self.position = Some(Position { index, slices });
        match reader.layout().ring {
            Ring::Samples { length, .. } => {
                let head = reader.next_head(index, timeout)?;
                let count = head
                    .checked_sub(index)
                    .filter(|&count| count <= length as u64 / 2)
                    .ok_or(Error::TooLate)?;
                self.position = Some(Position {
                    index: head,
                    slices,
                });
                self.send_samples(head, count as usize)
            }
            Ring::Grains { slices: total, .. } => {
                let batch = reader.layout().sync_batch.min(total.into()) as u16;
                let next = Position {
                    index: index.saturating_add(1),
                    slices: 0,
                };
                let grain = match reader.grain(index, slices.saturating_add(batch), timeout) {
                    // The writer has left it unfinished for two grains.
                    Err(Error::TooEarly) if head > next.index => {
                        self.position = Some(next);
                        return Ok(());
                    }
                    grain => grain?,
                };
                let end = grain.valid_slices;
                self.position = Some(if grain.is_invalid || end == total {
                    next
                } else {
                    Position { index, slices: end }
                });
                self.send_grain(index, slices.min(end)..end)
            }
        }
    }

    fn reopen(&mut self, timeout: Duration) -> Result<()> {
        let old = &self.source.reader;
        let domain = Domain::open(old.directory.parent().unwrap_or(&old.directory))?;
        match domain.reader(old.definition().id()) {
            Err(Error::NoFlow(_)) => std::thread::sleep(timeout),
            reader => {
                self.source.replace(reader?)?;
                for route in self.routes.values_mut() {
                    route.on_source_replaced(&mut self.source);
                }
                self.position = None;
            }
        }
        Ok(())
    }
}
