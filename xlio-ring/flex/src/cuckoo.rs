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
    entries: Box<[Entry]>,
    /// A bank has two to this power.
    bits: u32,
    /// What could not be placed. At this load it stays empty, but no insertion may fail.
    stash: Vec<Entry>,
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
        ]
        .into();
        Self {
            entries,
            bits: (2 * values / BANKS).ilog2(),
            stash: Vec::new(),
        }
    }

    #[inline]
    fn place(&self, bank: usize, key: u32) -> usize {
        bank << self.bits
            | (u64::from(key).wrapping_mul(MULTIPLIERS[bank]) >> (64 - self.bits)) as usize
    }

    #[inline]
    fn find(&self, key: u32) -> Option<usize> {
        (0..BANKS)
            .map(|bank| self.place(bank, key))
            .find(|&at| self.entries[at].key == key && self.entries[at].is_used)
    }

    #[inline]
    pub fn get(&self, key: u32) -> Option<u16> {
        let found = self.find(key).map(|at| &self.entries[at]);
        Some(
            found
                .or_else(|| self.stash.iter().find(|entry| entry.key == key))?
                .value,
        )
    }

    /// The key is new.
    #[inline]
    pub fn insert(&mut self, key: u32, value: u16) {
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
        self.stash.push(homeless);
    }

    #[inline]
    pub fn remove(&mut self, key: u32) -> Option<u16> {
        let Some(at) = self.find(key) else {
            let at = self.stash.iter().position(|entry| entry.key == key)?;
            return Some(self.stash.swap_remove(at).value);
        };
        self.entries[at].is_used = false;
        Some(self.entries[at].value)
    }
}
