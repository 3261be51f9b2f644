//! Putting frames in a receive queue, plain or striding.

use crate::bus::number;
use crate::completion::{LENGTH, PROTECTION, Violation};
use crate::packet::{Parsed, TCP};
use crate::{Bus, CompletionQueue, Faults, Record};

pub const RESET: u64 = 0;
pub const READY: u64 = 1;
pub const FAILED: u64 = 2;

pub struct ReceiveQueue {
    pub domain: u32,
    pub entries: u64,
    pub record: u64,
    pub count: u32,
    /// The bytes in a stride, and the strides in a buffer.
    pub striding: Option<(u64, u64)>,
    pub state: u64,
    /// What the kernel believes, which does not hear of failures.
    pub known_state: u64,
    /// The library's name for it in completions.
    pub user_index: u32,
    pub used: u16,
    pub stride: u64,
    /// Frames that found no WQE since the last CQE.
    pub drops: u8,
}

/// A frame, and what the adapter has found out about it.
pub struct Arrival<'a> {
    pub frame: &'a [u8],
    pub parsed: Parsed,
    pub tag: u32,
    pub ticks: u64,
    pub hash: u32,
}

impl ReceiveQueue {
    pub fn deliver(
        &mut self,
        arrival: &Arrival<'_>,
        bus: &mut impl Bus,
        completions: &mut CompletionQueue,
        faults: &mut Faults,
        record: &mut Record,
    ) -> Result<(), String> {
        if self.state != READY || faults.receives_nothing {
            return Ok(());
        }
        let result = match &mut faults.failing_receives {
            0 => self.place(arrival, bus, completions, faults, record),
            left => {
                *left -= 1;
                Err((PROTECTION, String::new()))
            }
        };
        let Err((syndrome, cause)) = result else {
            return Ok(());
        };
        self.state = FAILED;
        let mut entry = [0; 64];
        entry[55] = syndrome;
        completions.push(bus, 14, entry)?;
        if cause.is_empty() { Ok(()) } else { Err(cause) }
    }

    fn place(
        &mut self,
        arrival: &Arrival<'_>,
        bus: &mut impl Bus,
        completions: &mut CompletionQueue,
        faults: &mut Faults,
        record: &mut Record,
    ) -> Result<(), Violation> {
        let fault = |cause: String| (PROTECTION, cause);
        let posted = bus
            .word(self.record)
            .ok_or_else(|| fault("a receive queue's record is not mapped".into()))?;
        match u32::from((posted as u16).wrapping_sub(self.used)) {
            0 => {
                record.overflowed += 1;
                self.drops = self.drops.saturating_add(1);
                return Ok(());
            }
            free if free > self.count || posted > 0xffff => {
                return Err(fault(format!("a receive queue overran: {free} posted")));
            }
            _ => {}
        }
        let (mut whole, size) = ([0; 32], if self.striding.is_some() { 32 } else { 16 });
        let is_read = bus.read(
            self.entries + u64::from(u32::from(self.used) % self.count) * size as u64,
            &mut whole[32 - size..],
        );
        let (room, key, address) = (
            number(&whole[16..20]),
            number(&whole[20..24]) as u32,
            number(&whole[24..]),
        );
        let (stride, strides) = self.striding.unwrap_or((room, 1));
        if !is_read
            || whole[..16] != [0; 16]
            || room == 0
            || room != stride * strides
            || !bus.permits(self.domain, key, address..address.wrapping_add(room), true)
        {
            return Err(fault(format!(
                "receive descriptor {} is {whole:02x?}",
                self.used
            )));
        }
        let len = (arrival.frame.len() as u64).min(room);

        let (first, is_filler) = (self.stride, self.stride + len.div_ceil(stride) > strides);
        let taken = if is_filler {
            strides - first
        } else {
            len.div_ceil(stride)
        };
        // A length error uses up the WQE or its strides, and leaves the queue ready.
        let is_lost = !is_filler && (len < arrival.frame.len() as u64 || faults.length_errors > 0);
        let mut entry = if is_filler || is_lost {
            [0; 64]
        } else {
            describe(arrival)
        };
        let (count, counter) = match self.striding {
            Some(_) if is_filler => (1 << 31 | taken << 16, first),
            Some(_) => (taken << 16 | len, first),
            None => (len, self.used.into()),
        };
        entry[2..4].copy_from_slice(&self.used.to_be_bytes());
        entry[32..36].copy_from_slice(&self.user_index.to_be_bytes());
        entry[44..48].copy_from_slice(&(count as u32).to_be_bytes());
        entry[60..62].copy_from_slice(&(counter as u16).to_be_bytes());
        if is_lost {
            faults.length_errors = faults.length_errors.saturating_sub(1);
            entry[55] = LENGTH;
        } else {
            entry[56] = std::mem::take(&mut self.drops);
        }
        if !is_filler && !is_lost && !bus.write(address + first * stride, arrival.frame) {
            return Err(fault("a receive buffer is not mapped".into()));
        }
        self.stride = (first + taken) % strides;
        self.used = self.used.wrapping_add(u16::from(self.stride == 0));
        completions
            .push(bus, if is_lost { 14 } else { 2 }, entry)
            .map_err(fault)?;
        if is_lost {
            return Ok(());
        }
        if is_filler {
            record.fillers += 1;
            return self.place(arrival, bus, completions, faults, record);
        }
        record.received += 1;
        record.strided += u64::from(self.striding.is_some());
        Ok(())
    }
}

fn describe(
    &Arrival {
        frame,
        parsed,
        tag,
        ticks,
        hash,
    }: &Arrival<'_>,
) -> [u8; 64] {
    let mut entry = [0; 64];
    let (network, transport) = parsed.verify(frame);
    entry[28] = 1 | u8::from(network) << 1 | u8::from(transport) << 2;
    let kind = parsed
        .transport
        .map_or(0, |_| if parsed.protocol == TCP { 1 } else { 2 });
    entry[29] =
        u8::from(parsed.is_fragment) << 7 | kind << 4 | if parsed.ipv6 { 1 } else { 2 } << 2;
    entry[12..16].copy_from_slice(&hash.to_be_bytes());
    entry[48..56].copy_from_slice(&ticks.to_be_bytes());
    entry[56..60].copy_from_slice(&tag.to_be_bytes());
    entry
}
