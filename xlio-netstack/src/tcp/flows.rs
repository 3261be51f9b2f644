//! Connections' indices by the hash of their flow.
//!
//! A lookup reads one cache line, which can be asked for beforehand. That is what a general table
//! does not offer, and with many connections the misses are most of a packet's cost.

/// Linear probing, at most half full. An entry is 0, or an index plus one below bits of the hash.
pub(super) struct Flows {
    entries: Vec<u32>,
}

impl Default for Flows {
    fn default() -> Self {
        Self {
            entries: vec![0; 2],
        }
    }
}

impl Flows {
    #[inline(always)]
    fn mask(&self) -> u32 {
        self.entries.len() as u32 - 1
    }

    /// Where the search for `hash` starts, and the bits that its entry has above the index.
    #[inline(always)]
    fn split(&self, hash: u64) -> (u32, u32) {
        (
            hash as u32 & self.mask(),
            (hash >> 32) as u32 & !self.mask(),
        )
    }

    #[inline(always)]
    pub fn prefetch(&self, hash: u64) {
        xlio_ring::prefetch(&self.entries[self.split(hash).0 as usize]);
    }

    /// The first index that may have this hash and that `accept` takes, after its position.
    #[inline(always)]
    fn search(&self, hash: u64, accept: impl Fn(u32) -> bool) -> Option<(u32, u32)> {
        let (mask, (mut at, tag)) = (self.mask(), self.split(hash));
        loop {
            let entry = self.entries[at as usize];
            let index = (entry & mask).checked_sub(1)?;
            if entry & !mask == tag && accept(index) {
                return Some((at, index));
            }
            at = (at + 1) & mask;
        }
    }

    #[inline(always)]
    pub fn find(&self, hash: u64, accept: impl Fn(u32) -> bool) -> Option<u32> {
        self.search(hash, accept).map(|(_, index)| index)
    }

    /// Adds an index that is not in it.
    pub fn insert(&mut self, index: u32, hash_of: impl Fn(u32) -> u64) {
        let needed = 2 * (index as usize + 1);
        if needed > self.entries.len() {
            let mask = self.mask();
            let old = std::mem::replace(&mut self.entries, vec![0; needed.next_power_of_two()]);
            for index in old.iter().filter_map(|entry| (entry & mask).checked_sub(1)) {
                self.place(index, hash_of(index));
            }
        }
        self.place(index, hash_of(index));
    }

    fn place(&mut self, index: u32, hash: u64) {
        let (mut at, tag) = self.split(hash);
        while self.entries[at as usize] != 0 {
            at = (at + 1) & self.mask();
        }
        self.entries[at as usize] = tag | (index + 1);
    }

    /// Returns whether it was there. `hash_of` is asked only about others.
    pub fn remove(&mut self, index: u32, hash: u64, hash_of: impl Fn(u32) -> u64) -> bool {
        let Some((mut hole, _)) = self.search(hash, |found| found == index) else {
            return false;
        };
        let (mask, mut at) = (self.mask(), hole);
        loop {
            at = (at + 1) & mask;
            let entry = self.entries[at as usize];
            let Some(other) = (entry & mask).checked_sub(1) else {
                self.entries[hole as usize] = 0;
                return true;
            };
            // It moves up unless its search starts behind the hole.
            let home = self.split(hash_of(other)).0;
            if at.wrapping_sub(home) & mask >= at.wrapping_sub(hole) & mask {
                (self.entries[hole as usize], hole) = (entry, at);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_what_a_list_would() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            // Few bits make long runs, which also wrap around the end.
            let bits = [0, 7 | 1 << 63, u64::MAX][seed as usize % 3];
            let hashes: [u64; 64] = std::array::from_fn(|_| !(rng.u64(..) & bits));
            let hash_of = |index: u32| hashes[index as usize];
            let (mut flows, mut model) = (Flows::default(), [false; 64]);
            for step in 0..200 {
                let index = rng.u32(..=step.min(63));
                let present = &mut model[index as usize];
                if *present || rng.u8(..4) == 0 {
                    assert_eq!(flows.remove(index, hash_of(index), hash_of), *present);
                    *present = false;
                } else {
                    flows.insert(index, hash_of);
                    *present = true;
                }
                for (index, present) in (0..).zip(model) {
                    let found = flows.find(hash_of(index), |found| found == index);
                    assert_eq!(found, present.then_some(index), "seed {seed}");
                }
            }
        }
    }
}
