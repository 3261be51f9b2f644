//! From a queue and a position in it to a slot of the shared pool.

const BANKS: usize = 4;
const MULTIPLIERS: [u64; BANKS] = [
    0x9e37_79b9_7f4a_7c15,
    0xc2b2_ae3d_27d4_eb4f,
    0xd6e8_feb8_6659_fd93,
    0xff51_afd7_ed55_8ccd,
];
const MAX_MOVES: usize = 128;

#[derive(Clone, Copy)]
struct Entry {
    key: u32,
    value: u16,
    is_used: bool,
}

/// Four banks that are at most half full, so a look-up reads at most four entries.
pub struct Table {
    /// The banks, and then what could not be placed: at this load nothing, but no insertion may fail.
    entries: Vec<Entry>,
    /// A bank has two to this power.
    bits: u32,
}

impl Table {
    /// `values` is a power of two, and at least 4.
    pub fn new(values: usize) -> Self {
        let entries = vec![
            Entry {
                key: 0,
                value: 0,
                is_used: false
            };
            2 * values
        ];
        Self {
            entries,
            bits: (2 * values / BANKS).ilog2(),
        }
    }

    #[inline]
    fn place(&self, bank: usize, key: u32) -> usize {
        bank << self.bits
            | (u64::from(key).wrapping_mul(MULTIPLIERS[bank]) >> (64 - self.bits)) as usize
    }

    /// The key's place, which holds until the next insertion, and its value.
    #[inline(always)]
    pub fn find(&self, key: u32) -> Option<(usize, u16)> {
        self.value(self.place(0, key), key)
            .or_else(|| self.find_displaced(key))
    }

    #[inline(always)]
    fn value(&self, at: usize, key: u32) -> Option<(usize, u16)> {
        let entry = &self.entries[at];
        (entry.key == key && entry.is_used).then_some((at, entry.value))
    }

    #[inline(never)]
    fn find_displaced(&self, key: u32) -> Option<(usize, u16)> {
        (1..BANKS)
            .map(|bank| self.place(bank, key))
            .chain(BANKS << self.bits..self.entries.len())
            .find_map(|at| self.value(at, key))
    }

    /// The key is new.
    #[inline(always)]
    pub fn insert(&mut self, key: u32, value: u16) {
        let at = self.place(0, key);
        match &mut self.entries[at] {
            entry if entry.is_used => self.displace(key, value),
            entry => {
                *entry = Entry {
                    key,
                    value,
                    is_used: true,
                }
            }
        }
    }

    #[inline(never)]
    fn displace(&mut self, key: u32, value: u16) {
        let mut homeless = Entry {
            key,
            value,
            is_used: true,
        };
        for step in 0..MAX_MOVES {
            let free = (0..BANKS)
                .map(|bank| self.place(bank, homeless.key))
                .find(|&at| !self.entries[at].is_used);
            let at = free.unwrap_or_else(|| self.place(step % BANKS, homeless.key));
            std::mem::swap(&mut self.entries[at], &mut homeless);
            if !homeless.is_used {
                return;
            }
        }
        let stash = &mut self.entries[BANKS << self.bits..];
        match stash.iter_mut().find(|entry| !entry.is_used) {
            Some(entry) => *entry = homeless,
            None => self.entries.push(homeless),
        }
    }

    /// Removes what was [found](Self::find) at a place.
    #[inline(always)]
    pub fn remove(&mut self, at: usize) {
        self.entries[at].is_used = false;
    }
}
