//! A queue that mostly holds one item or none.

use std::collections::VecDeque;

pub(crate) struct Fifo<T> {
    len: usize,
    /// Stale while it is empty.
    first: T,
    rest: VecDeque<T>,
}

impl<T: Copy> Fifo<T> {
    /// An empty queue. `filler` is never given out.
    pub fn new(filler: T) -> Self {
        Self {
            len: 0,
            first: filler,
            rest: VecDeque::with_capacity(64),
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn push_back(&mut self, item: T) {
        if self.len == 0 {
            (self.first, self.len) = (item, 1);
        } else {
            self.push_behind(item);
        }
    }

    #[inline(never)]
    #[cold]
    fn push_behind(&mut self, item: T) {
        self.rest.push_back(item);
        self.len += 1;
    }

    #[inline(always)]
    pub fn pop_front(&mut self) -> Option<T> {
        self.len = self.len.checked_sub(1)?;
        let item = self.first;
        if self.len > 0 {
            self.move_up();
        }
        Some(item)
    }

    #[inline(never)]
    #[cold]
    fn move_up(&mut self) {
        self.first = self.rest.pop_front().unwrap_or(self.first);
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        if self.len > 0 {
            self.rest.retain(&mut keep);
            self.len = 1 + self.rest.len();
            if !keep(&self.first) {
                self.pop_front();
            }
        }
    }
}
