//! Sockets by number. A number that outlives its socket names nothing.

/// About how much of a core's second-level cache the stack can count on.
const CACHED_BYTES: usize = 256 << 10;
/// Allocations that are kept for reuse, so that connections can come and go without the allocator.
const MAX_SPARE: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub index: u32,
    generation: u32,
}

/// A value that remembers the key that [`Slab::insert`] gave it.
pub(crate) trait Keyed {
    fn key(&self) -> Key;
}

/// Each value has its own allocation, so that one that lasts does not keep the memory of its neighbours.
pub(crate) struct Slab<T> {
    slots: Vec<Option<Box<T>>>,
    /// The next key of each vacant slot.
    free: Vec<Key>,
    spare: Vec<Box<T>>,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self {
            slots: Vec::new(),
            free: Vec::new(),
            spare: Vec::new(),
        }
    }
}

impl<T: Keyed> Slab<T> {
    pub fn insert(&mut self, make: impl FnOnce(Key) -> T) -> &mut T {
        let key = self.free.pop().unwrap_or_else(|| {
            super::reserve_one(&mut self.slots);
            self.slots.push(None);
            Key {
                index: self.slots.len() as u32 - 1,
                generation: 0,
            }
        });
        let (slot, value) = (&mut self.slots[key.index as usize], make(key));
        match self.spare.pop() {
            Some(mut spare) => {
                *spare = value;
                slot.insert(spare)
            }
            None => slot.insert(Box::new(value)),
        }
    }

    /// The caller empties the value, which is dropped only when its allocation is reused or freed.
    pub fn remove(&mut self, key: Key) -> Option<&mut T> {
        self.get(key)?;
        self.free.push(Key {
            generation: key.generation.wrapping_add(1),
            ..key
        });
        self.spare.truncate(MAX_SPARE - 1);
        self.spare.extend(self.slots[key.index as usize].take());
        self.spare.last_mut().map(Box::as_mut)
    }

    #[inline(always)]
    pub fn get(&self, key: Key) -> Option<&T> {
        (self.at(key.index)).filter(|value| value.key().generation == key.generation)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        (self.at_mut(key.index)).filter(|value| value.key().generation == key.generation)
    }

    /// Whether there are too many slots for the cache to hold their values.
    #[inline(always)]
    pub fn outgrows_cache(&self) -> bool {
        self.slots.len() > CACHED_BYTES / size_of::<T>()
    }

    /// Fetches the cache lines of a value's first `bytes` side by side, if it is likely to be worth it.
    #[inline(always)]
    pub fn prefetch(&self, index: u32, bytes: usize) {
        if self.outgrows_cache()
            && let Some(value) = self.at(index)
        {
            xlio_ring::prefetch_front(value, bytes);
        }
    }

    /// Whatever lives at `index` now.
    #[inline(always)]
    pub fn at(&self, index: u32) -> Option<&T> {
        self.slots.get(index as usize)?.as_deref()
    }

    #[inline(always)]
    pub fn at_mut(&mut self, index: u32) -> Option<&mut T> {
        self.slots.get_mut(index as usize)?.as_deref_mut()
    }

    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().filter_map(Option::as_deref_mut)
    }
}
