//! The contents of completion queues and counters.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::event::EventfdFlags;

use crate::completion::Completion;
use crate::options::Options;

/// How many entries a queue of fixed size may hold because of operations that reserved none.
const MAX_UNRESERVED: usize = 65536;

/// Counts a connection's completions that nobody reserved room for, as they are read. Its peer
/// gets the credit for them only then, which bounds how many there can be.
pub type ReadCount = Arc<AtomicU64>;

pub fn eventfd() -> io::Result<OwnedFd> {
    Ok(rustix::event::eventfd(
        0,
        EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK,
    )?)
}

/// An eventfd that is readable for as long as its queue or counter has something to read.
pub struct WaitObject {
    descriptor: Arc<OwnedFd>,
    is_readable: bool,
}

impl WaitObject {
    /// Makes the object if there is none yet.
    pub fn descriptor_of(object: &mut Option<Self>) -> io::Result<Arc<OwnedFd>> {
        let object = match object {
            Some(object) => object,
            None => object.insert(Self {
                descriptor: Arc::new(eventfd()?),
                is_readable: false,
            }),
        };
        Ok(object.descriptor.clone())
    }

    fn set(&mut self, is_readable: bool) {
        if std::mem::replace(&mut self.is_readable, is_readable) != is_readable {
            // Neither can fail: the eventfd's value is only ever 0 or 1.
            let _ = match is_readable {
                true => rustix::io::write(&self.descriptor, &1u64.to_ne_bytes()),
                false => rustix::io::read(&self.descriptor, &mut [0; 8]),
            };
        }
    }
}

pub struct Queue {
    /// Those before `head` have been read. A queue that is read to its end starts again in the
    /// same cache lines, which a ring would not.
    entries: Vec<(Completion, Option<ReadCount>)>,
    head: usize,
    /// How many entries it may hold or have reserved.
    pub limit: usize,
    reserved: usize,
    pub signalled: bool,
    pub wait_object: Option<WaitObject>,
}

impl Queue {
    pub fn new(size: usize, options: &Options) -> Self {
        Self {
            entries: Vec::new(),
            head: 0,
            limit: match options.cq_overcommit {
                // Room for an endpoint's transmits and receives, and for those that have ended.
                true => size.max(4 * options.max_operations),
                false => size,
            },
            reserved: 0,
            signalled: false,
            wait_object: None,
        }
    }

    /// Whether one more operation may start. A silent one takes room only by failing.
    #[inline]
    pub fn has_room(&self, silent: bool) -> bool {
        let used = self.entries.len() - self.head + self.reserved;
        used < self.limit || (silent && used < self.limit + MAX_UNRESERVED)
    }

    #[inline]
    pub fn reserve(&mut self) {
        self.reserved += 1;
    }

    #[inline]
    pub fn release(&mut self) {
        self.reserved -= 1;
    }

    #[inline(always)]
    pub fn push(&mut self, completion: Completion, read_count: Option<ReadCount>) {
        self.entries.push((completion, read_count));
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Takes entries, oldest first, for as long as `take` accepts them.
    #[inline(always)]
    pub fn pop_while(&mut self, mut take: impl FnMut(&Completion) -> bool) {
        while let Some((completion, read_count)) = self.entries.get(self.head)
            && take(completion)
        {
            if let Some(read_count) = read_count {
                read_count.fetch_add(1, Ordering::Relaxed);
            }
            self.head += 1;
        }
        if self.head == self.entries.len() {
            self.entries.clear();
            self.head = 0;
        } else if self.head > self.entries.len() / 2 {
            self.entries.drain(..std::mem::take(&mut self.head));
        }
    }

    pub fn update_wait_object(&mut self) {
        if let Some(object) = &mut self.wait_object {
            object.set(self.signalled || !self.entries.is_empty());
        }
    }
}

/// How many operations have ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    /// Those that succeeded.
    pub successes: u64,
    /// Those that failed.
    pub errors: u64,
}

#[derive(Default)]
pub struct CounterState {
    pub count: Count,
    /// What the program last read.
    pub seen: Count,
    pub wait_object: Option<WaitObject>,
}

impl CounterState {
    pub fn record(&mut self, succeeded: bool) {
        let value = match succeeded {
            true => &mut self.count.successes,
            false => &mut self.count.errors,
        };
        *value = value.wrapping_add(1);
    }

    pub fn update_wait_object(&mut self) {
        if let Some(object) = &mut self.wait_object {
            object.set(self.count != self.seen);
        }
    }
}
