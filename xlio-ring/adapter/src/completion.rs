//! Writing completions, and deciding when to interrupt.

use std::time::{Duration, Instant};

use crate::Bus;

/// Why the adapter refuses something: the syndrome of its error completion, and the cause.
pub type Violation = (u8, String);

pub const LENGTH: u8 = 1;
pub const MALFORMED: u8 = 2;
pub const PROTECTION: u8 = 4;
pub const FLUSHED: u8 = 5;

/// A ring of 64-byte completions.
#[derive(Debug)]
pub struct CompletionQueue {
    entries: u64,
    count: u32,
    record: u64,
    produced: u32,
    /// The consumer index of an arming that is waiting.
    armed: Option<u32>,
    events: u32,
    pub(crate) moderation: (u64, u64),
    /// When the first completion came that an event is due for.
    due_since: Option<Instant>,
}

impl CompletionQueue {
    /// A queue of `count` entries, whose doorbell record is at `record`.
    pub fn new(entries: u64, count: u32, record: u64) -> Self {
        Self {
            entries,
            count,
            record,
            produced: 0,
            armed: None,
            events: 0,
            moderation: (0, 0),
            due_since: None,
        }
    }

    /// Writes an entry, its last byte last.
    pub fn push(
        &mut self,
        bus: &mut impl Bus,
        opcode: u8,
        mut entry: [u8; 64],
    ) -> Result<(), String> {
        let consumed = bus
            .word(self.record)
            .ok_or("a completion queue's record is not mapped")?;
        if self.produced.wrapping_sub(consumed) & 0x00ff_ffff >= self.count {
            return Err(format!(
                "a completion queue overran: {} produced, {consumed} consumed",
                self.produced
            ));
        }
        entry[63] = opcode << 4 | u8::from(self.produced & self.count != 0);
        let address = self.entries + u64::from(self.produced % self.count) * 64;
        self.produced = self.produced.wrapping_add(1);
        let is_written = bus.write(address, &entry[..63]) && bus.write(address + 63, &entry[63..]);
        is_written
            .then_some(())
            .ok_or("a completion queue is not mapped".into())
    }

    /// All queues share the register, so a write to it sends the adapter to every record.
    pub(crate) fn read_arming(&mut self, bus: &mut impl Bus) {
        // As in hardware, an arming that does not know of the last event is ignored.
        if let Some(request) = bus
            .word(self.record + 4)
            .filter(|request| request >> 24 == (self.events & 3) << 4)
        {
            self.armed = Some(request);
        }
    }

    pub(crate) fn takes_event(&mut self) -> bool {
        let waiting = self.armed.map_or(0, |consumed| {
            self.produced.wrapping_sub(consumed) & 0x00ff_ffff
        });
        if waiting == 0 {
            self.due_since = None;
            return false;
        }
        let held = self.due_since.get_or_insert_with(Instant::now).elapsed();
        let fires = u64::from(waiting) >= self.moderation.0
            || held >= Duration::from_micros(self.moderation.1);
        if fires {
            (self.armed, self.due_since, self.events) = (None, None, self.events + 1);
        }
        fires
    }
}
