// A bounded queue for any number of producers and consumers, after Dmitry Vyukov's. The atomics,
// `UnsafeCell` and `pause` come from the including module, so that loom can check this same text.

/// Keeps producers and consumers off each other's cache line.
#[repr(align(64))]
struct Position(AtomicUsize);

struct Slot<T> {
    /// The position that may be pushed here next, or that position plus one once it has been.
    turn: AtomicUsize,
    value: UnsafeCell<Option<T>>,
}

/// Neither end ever waits for the other: a slot that is in use counts as full or as empty.
pub(crate) struct Queue<T> {
    slots: Box<[Slot<T>]>,
    head: Position,
    tail: Position,
}

// SAFETY: a slot's value is touched only by the thread that won its turn.
unsafe impl<T: Send> Sync for Queue<T> {}

impl<T> Queue<T> {
    /// `capacity` is rounded up to a power of two, of at least two.
    pub(crate) fn new(capacity: usize) -> Self {
        let slot = |turn| Slot {
            turn: AtomicUsize::new(turn),
            value: UnsafeCell::new(None),
        };
        Self {
            slots: (0..capacity.max(2).next_power_of_two()).map(slot).collect(),
            head: Position(AtomicUsize::new(0)),
            tail: Position(AtomicUsize::new(0)),
        }
    }

    /// Takes the next position of one end, if its slot's turn is that position plus `lead`.
    #[inline]
    fn claim(&self, end: &Position, lead: usize) -> Option<(&Slot<T>, usize)> {
        let mut position = end.0.load(Ordering::Relaxed);
        loop {
            let slot = &self.slots[position & (self.slots.len() - 1)];
            let turn = slot.turn.load(Ordering::Acquire);
            if (turn.wrapping_sub(position.wrapping_add(lead)) as isize) < 0 {
                return None;
            }
            // A later turn means that `position` is stale, and then this fails.
            let next = position.wrapping_add(1);
            match end.0.compare_exchange(position, next, Ordering::Relaxed, Ordering::Relaxed) {
                Ok(_) => return Some((slot, position)),
                Err(current) => position = current,
            }
        }
    }

    /// Gives the value back if the queue is full.
    #[inline]
    pub(crate) fn push(&self, value: T) -> Result<(), T> {
        let Some((slot, position)) = self.claim(&self.tail, 0) else {
            return Err(value);
        };
        // SAFETY: the slot is ours until its turn moves on.
        slot.value.with_mut(|cell| unsafe { cell.write(Some(value)) });
        slot.turn.store(position.wrapping_add(1), Ordering::Release);
        Ok(())
    }

    #[inline]
    pub(crate) fn pop(&self) -> Option<T> {
        let (slot, position) = self.claim(&self.head, 1)?;
        // SAFETY: as above.
        let value = slot.value.with_mut(|cell| unsafe { (*cell).take() });
        slot.turn.store(position.wrapping_add(self.slots.len()), Ordering::Release);
        value
    }

    /// Pops everything that this thread knows to have been pushed, even from behind a producer
    /// that is halfway. No other thread may pop meanwhile.
    pub(crate) fn drain(&self, mut each: impl FnMut(T)) {
        let end = self.tail.0.load(Ordering::Relaxed);
        while (end.wrapping_sub(self.head.0.load(Ordering::Relaxed)) as isize) > 0 {
            self.pop().map_or_else(pause, &mut each);
        }
    }

    /// How many values it holds, unless other threads are at work on it.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        let head = self.head.0.load(Ordering::Relaxed);
        self.tail.0.load(Ordering::Relaxed).wrapping_sub(head)
    }
}
