//! A hierarchical timer wheel with one deadline for each index.

use super::NIL;
use crate::time::NEVER;

/// A tick is 2^16 ns, about 66 µs. Deadlines are rounded up to it.
const TICK_BITS: u32 = 16;
const SLOT_BITS: u32 = 6;
const SLOTS: usize = 1 << SLOT_BITS;
/// Enough for the whole range of the clock, so the wheel never wraps.
const LEVELS: usize = 8;

#[derive(Clone, Copy)]
struct Entry {
    tick: u64,
    next: u32,
    previous: u32,
    slot: u32,
}

const IDLE: Entry = Entry {
    tick: 0,
    next: NIL,
    previous: NIL,
    slot: NIL,
};

pub(crate) struct Wheel {
    heads: Box<[u32; LEVELS * SLOTS]>,
    occupied: [u64; LEVELS],
    entries: Vec<Entry>,
    /// The tick that entries are placed relative to.
    elapsed: u64,
    earliest: u64,
}

impl Wheel {
    pub fn new(now: u64) -> Self {
        Self {
            heads: Box::new([NIL; LEVELS * SLOTS]),
            occupied: [0; LEVELS],
            entries: Vec::new(),
            elapsed: now >> TICK_BITS,
            earliest: NEVER,
        }
    }

    /// Nothing is due before this.
    #[inline]
    pub fn earliest(&self) -> u64 {
        self.earliest
    }

    /// Makes room for `index`.
    pub fn reserve(&mut self, index: u32) {
        while self.entries.len() <= index as usize {
            super::reserve_one(&mut self.entries);
            self.entries.push(IDLE);
        }
    }

    #[cold]
    pub fn schedule(&mut self, index: u32, deadline: u64) {
        self.cancel(index);
        let tick = deadline
            .div_ceil(1 << TICK_BITS)
            .clamp(self.elapsed, NEVER >> TICK_BITS);
        self.earliest = self.earliest.min(tick << TICK_BITS);
        self.link(index, tick);
    }

    pub fn cancel(&mut self, index: u32) {
        let entry = std::mem::replace(&mut self.entries[index as usize], IDLE);
        if entry.slot == NIL {
            return;
        }
        if let Some(next) = self.entries.get_mut(entry.next as usize) {
            next.previous = entry.previous;
        }
        if let Some(previous) = self.entries.get_mut(entry.previous as usize) {
            previous.next = entry.next;
            return;
        }
        let slot = entry.slot as usize;
        self.heads[slot] = entry.next;
        if entry.next == NIL {
            self.occupied[slot / SLOTS] &= !(1 << (slot % SLOTS));
        }
    }

    /// Removes one entry that is due.
    pub fn pop(&mut self, now: u64) -> Option<u32> {
        while let Some(level) = self.occupied.iter().position(|&slots| slots != 0) {
            let position = self.occupied[level].trailing_zeros();
            let shift = level as u32 * SLOT_BITS;
            let start =
                (self.elapsed >> shift & !(SLOTS as u64 - 1) | u64::from(position)) << shift;
            if start > now >> TICK_BITS {
                self.earliest = start << TICK_BITS;
                return None;
            }
            self.elapsed = start;
            let slot = level * SLOTS + position as usize;
            while self.heads[slot] != NIL {
                let index = self.heads[slot];
                let tick = self.entries[index as usize].tick;
                self.cancel(index);
                if level == 0 {
                    return Some(index);
                }
                self.link(index, tick);
            }
        }
        self.earliest = NEVER;
        None
    }

    /// What is due in the same tick as the last entry that was removed, or `NIL`.
    #[inline]
    pub fn peek(&self) -> u32 {
        self.heads[self.elapsed as usize % SLOTS]
    }

    fn link(&mut self, index: u32, tick: u64) {
        let level = ((tick ^ self.elapsed) | 1).ilog2() / SLOT_BITS;
        let position = (tick >> (level * SLOT_BITS)) as usize % SLOTS;
        let slot = level as usize * SLOTS + position;
        let next = std::mem::replace(&mut self.heads[slot], index);
        if let Some(next) = self.entries.get_mut(next as usize) {
            next.previous = index;
        }
        self.entries[index as usize] = Entry {
            tick,
            next,
            previous: NIL,
            slot: slot as u32,
        };
        self.occupied[level as usize] |= 1 << position;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_fires_what_a_list_of_deadlines_would() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut now = rng.u64(..1 << 60);
            let (mut wheel, mut model) = (Wheel::new(now), [None::<u64>; 40]);
            wheel.reserve(39);
            for _ in 0..500 {
                let (index, distance) = (rng.usize(..40), rng.u64(..) >> rng.u32(12..60));
                match rng.u8(..4) {
                    0 => {
                        wheel.cancel(index as u32);
                        model[index] = None;
                    }
                    1 => {
                        now += distance;
                        while let Some(index) = wheel.pop(now) {
                            assert!(model[index as usize].take().unwrap() <= now);
                        }
                        assert!(wheel.earliest() > now);
                    }
                    _ => {
                        wheel.schedule(index as u32, now + distance);
                        model[index] = Some((now + distance).next_multiple_of(1 << TICK_BITS));
                    }
                }
                assert!(model.iter().flatten().all(|&due| wheel.earliest() <= due));
            }
        }
    }
}
