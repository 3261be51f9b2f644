//! Sockets by number. A number that outlives its socket names nothing.

/// About how much of a core's second-level cache the stack can count on.
const CACHED_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub index: u32,
    generation: u32,
}

/// With its generation. The representation keeps the tag next to the start of the value.
#[repr(u32)]
enum Slot<T> {
    Taken(u32, T),
    Vacant(u32),
}

pub(crate) struct Slab<T> {
    slots: Vec<Slot<T>>,
    free: Vec<u32>,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self {
            slots: Vec::new(),
            free: Vec::new(),
        }
    }
}

impl<T> Slot<T> {
    #[inline(always)]
    fn value_mut(&mut self) -> Option<&mut T> {
        match self {
            Self::Taken(_, value) => Some(value),
            Self::Vacant(_) => None,
        }
    }
}

impl<T> Slab<T> {
    pub fn insert(&mut self, make: impl FnOnce(Key) -> T) -> &mut T {
        let index = self.free.pop().unwrap_or_else(|| {
            super::reserve_one(&mut self.slots);
            self.slots.push(Slot::Vacant(0));
            self.slots.len() as u32 - 1
        });
        let slot = &mut self.slots[index as usize];
        let (Slot::Taken(generation, _) | Slot::Vacant(generation)) = *slot;
        *slot = Slot::Taken(generation, make(Key { index, generation }));
        slot.value_mut().expect("it was just filled")
    }

    pub fn remove(&mut self, key: Key) -> Option<T> {
        self.get(key)?;
        self.free.push(key.index);
        let vacant = Slot::Vacant(key.generation.wrapping_add(1));
        match std::mem::replace(&mut self.slots[key.index as usize], vacant) {
            Slot::Taken(_, value) => Some(value),
            Slot::Vacant(_) => None,
        }
    }

    #[inline(always)]
    pub fn get(&self, key: Key) -> Option<&T> {
        match self.slots.get(key.index as usize) {
            Some(Slot::Taken(generation, value)) if *generation == key.generation => Some(value),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        match self.slots.get_mut(key.index as usize) {
            Some(Slot::Taken(generation, value)) if *generation == key.generation => Some(value),
            _ => None,
        }
    }

    /// Whether there are too many slots for the cache to hold.
    #[inline(always)]
    pub fn outgrows_cache(&self) -> bool {
        self.slots.len() > CACHED_BYTES / size_of::<Slot<T>>()
    }

    /// Fetches the cache lines of a value's first `bytes` side by side, if it is likely to be worth it.
    #[inline(always)]
    pub fn prefetch(&self, index: u32, bytes: usize) {
        if self.outgrows_cache()
            && let Some(slot) = self.slots.get(index as usize)
        {
            xlio_ring::prefetch_front(slot, size_of::<Slot<T>>() - size_of::<T>() + bytes);
        }
    }

    /// Whatever lives at `index` now.
    #[inline]
    pub fn at(&self, index: u32) -> Option<&T> {
        match self.slots.get(index as usize)? {
            Slot::Taken(_, value) => Some(value),
            Slot::Vacant(_) => None,
        }
    }

    #[inline]
    pub fn at_mut(&mut self, index: u32) -> Option<&mut T> {
        self.slots.get_mut(index as usize)?.value_mut()
    }

    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().filter_map(Slot::value_mut)
    }
}
