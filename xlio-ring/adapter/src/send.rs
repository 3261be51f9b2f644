//! Executing send WQEs.

use crate::bus::number;
use crate::completion::{FLUSHED, LENGTH, MALFORMED, PROTECTION, Violation};
use crate::packet::{Parsed, TCP};
use crate::{Bus, CompletionQueue, Faults};

const NOP: u8 = 0x00;
const SEND: u8 = 0x0a;
const TSO: u8 = 0x0e;
const MAX_FRAME: usize = 256 << 10;

/// A ring of 64-byte blocks.
#[derive(Debug)]
pub struct SendQueue {
    pub(crate) number: u32,
    domain: u32,
    pub(crate) user_index: u32,
    entries: u64,
    count: u32,
    pub(crate) record: u64,
    announced: u16,
    executed: u16,
    /// The adapter's clock, for its CQEs.
    pub(crate) ticks: u64,
    /// After an error it only flushes.
    pub(crate) has_failed: bool,
}

/// What became of one WQE.
#[derive(Debug, Default)]
pub struct Sent {
    /// Its bytes.
    pub descriptor: Vec<u8>,
    /// What goes on the wire.
    pub packets: Vec<Vec<u8>>,
    /// The addresses in its pointers.
    pub pointers: Vec<u64>,
    /// Whether a completion was written.
    pub completed: bool,
    /// What was wrong with it.
    pub violation: Option<String>,
}

impl SendQueue {
    /// Queue `number` of `domain`, with `count` blocks at `entries` and its doorbell record at `record`.
    pub fn new(number: u32, domain: u32, entries: u64, count: u32, record: u64) -> Self {
        Self {
            number,
            domain,
            entries,
            count,
            record,
            user_index: 0,
            announced: 0,
            executed: 0,
            ticks: 0,
            has_failed: false,
        }
    }

    pub(crate) fn reset(&mut self) {
        (self.announced, self.executed, self.has_failed) = (0, 0, false);
    }

    /// Its doorbell was rung: reads how far it may go.
    pub fn ring(&mut self, bus: &mut impl Bus) -> Result<(), String> {
        let announced = bus
            .word(self.record + 4)
            .ok_or("a send queue's record is not mapped")?;
        if announced > 0xffff
            || u32::from((announced as u16).wrapping_sub(self.executed)) > self.count
        {
            return Err(format!(
                "a send queue overran: {announced} announced, {} executed",
                self.executed
            ));
        }
        self.announced = announced as u16;
        Ok(())
    }

    /// Executes the next WQE, if one was announced.
    pub fn step(
        &mut self,
        bus: &mut impl Bus,
        completions: &mut CompletionQueue,
        faults: &mut Faults,
    ) -> Option<Sent> {
        if self.executed == self.announced {
            return None;
        }
        let (counter, mut sent) = (self.executed, Sent::default());
        let result = self
            .fetch(bus, &mut sent.descriptor)
            .and_then(|()| match faults {
                _ if self.has_failed => Err((FLUSHED, String::new())),
                _ if sent.descriptor[3] == NOP => Ok(()),
                Faults {
                    failing_sends: left @ 1..,
                    ..
                } => {
                    *left -= 1;
                    Err((PROTECTION, String::new()))
                }
                Faults { dry: true, .. } => Ok(()),
                _ => self.execute(bus, &mut sent),
            });
        let mut entry = [0; 64];
        entry[32..36].copy_from_slice(&self.user_index.to_be_bytes());
        entry[48..56].copy_from_slice(&self.ticks.to_be_bytes());
        entry[56..60].copy_from_slice(&self.number.to_be_bytes());
        entry[56] = sent.descriptor[3];
        entry[60..62].copy_from_slice(&counter.to_be_bytes());
        let opcode = result.map_or_else(
            |(syndrome, cause)| {
                (self.has_failed, entry[55]) = (true, syndrome);
                sent.violation =
                    (!cause.is_empty()).then(|| format!("descriptor {counter}: {cause}"));
                13
            },
            |()| 0,
        );
        sent.completed = opcode != 0 || sent.descriptor[11] & 0x08 != 0;
        if sent.completed
            && let Err(cause) = completions.push(bus, opcode, entry)
        {
            sent.violation = Some(cause);
        }
        Some(sent)
    }

    fn fetch(&mut self, bus: &mut impl Bus, descriptor: &mut Vec<u8>) -> Result<(), Violation> {
        let counter = self.executed;
        while descriptor.is_empty() || descriptor.len() < usize::from(descriptor[7] & 0x3f) * 16 {
            if self.executed == self.announced {
                return Err((MALFORMED, "it goes beyond the doorbell record".into()));
            }
            let (at, address) = (
                descriptor.len(),
                self.entries + u64::from(u32::from(self.executed) % self.count) * 64,
            );
            descriptor.resize(at + 64, 0);
            self.executed = self.executed.wrapping_add(1);
            if !bus.read(address, &mut descriptor[at..]) {
                return Err((PROTECTION, "the queue is not mapped".into()));
            }
        }
        let units = usize::from(descriptor[7]);
        let is_ours = number(&descriptor[..3]) == u64::from(counter)
            && number(&descriptor[4..7]) == u64::from(self.number);
        let least = if descriptor[3] == NOP { 1 } else { 2 };
        if !is_ours || !(least..64).contains(&units) {
            return Err((
                MALFORMED,
                format!("its control segment is {:02x?}", &descriptor[..16]),
            ));
        }
        descriptor.truncate(units * 16);
        Ok(())
    }

    fn execute(&self, bus: &mut impl Bus, sent: &mut Sent) -> Result<(), Violation> {
        let descriptor = &sent.descriptor;
        let malformed = |cause: &str| (MALFORMED, cause.to_owned());
        let (opcode, checksums) = (descriptor[3], descriptor[20]);
        let (size, header) = (
            number(&descriptor[22..24]) as usize,
            number(&descriptor[28..30]) as usize,
        );
        let mut reserved = (8..11).chain(12..20).chain([21]).chain(24..28);
        if reserved.any(|at| descriptor[at] != 0)
            || descriptor[11] & !0x08 != 0
            || !matches!(checksums, 0 | 0xc0)
        {
            return Err(malformed("a reserved field is set"));
        }
        if !matches!((opcode, size), (SEND, 0) | (TSO, 1..)) {
            return Err(malformed("its opcode and segment size disagree"));
        }
        // As on ConnectX-4.
        let inline = descriptor.get(30..30 + header).filter(|_| header >= 18);
        let mut frame = inline
            .ok_or_else(|| malformed("its inline header is too short or too long"))?
            .to_vec();
        let mut at = (30 + header).next_multiple_of(16);
        while let Some(segment) = descriptor.get(at..at + 16) {
            let len = (number(&segment[..4]) & 0x7fff_ffff) as usize;
            if len == 0 || frame.len() + len > MAX_FRAME {
                return Err((LENGTH, format!("a segment has {len} bytes")));
            }
            if segment[0] & 0x80 != 0 {
                frame.extend(
                    descriptor
                        .get(at + 4..at + 4 + len)
                        .ok_or_else(|| malformed("its inline data is cut short"))?,
                );
                at += (4 + len).next_multiple_of(16);
                continue;
            }
            let (key, address, start) = (
                number(&segment[4..8]) as u32,
                number(&segment[8..]),
                frame.len(),
            );
            frame.resize(start + len, 0);
            if !bus.permits(
                self.domain,
                key,
                address..address.wrapping_add(len as u64),
                false,
            ) || !bus.read(address, &mut frame[start..])
            {
                return Err((
                    PROTECTION,
                    format!("key {key:#x} does not cover {len} bytes at {address:#x}"),
                ));
            }
            sent.pointers.push(address);
            at += 16;
        }
        let parsed = Parsed::new(&frame).filter(|_| checksums != 0);
        if opcode == TSO {
            let whole = parsed.filter(|parsed| {
                parsed.protocol == TCP
                    && parsed.headers(&frame) == Some(header)
                    && frame.len() > header
            });
            let packets = whole.and_then(|parsed| parsed.segment(&frame, size));
            sent.packets = packets.ok_or_else(|| {
                malformed(
                    "segmentation needs checksums, just the TCP headers inline, and a payload",
                )
            })?;
        } else {
            parsed.inspect(|parsed| parsed.finish(&mut frame));
            sent.packets.push(frame);
        }
        Ok(())
    }
}
