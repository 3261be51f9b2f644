//! Leases: a peer copies to or from our memory only while a word in the segment holds its ticket.
//!
//! The protocol is written over a trait so that loom can check it.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

pub trait Word {
    fn get(&self, order: Ordering) -> u64;
    fn set(&self, value: u64, order: Ordering);
    fn fence();
}

macro_rules! word {
    ($atomic:ident) => {
        impl Word for $atomic::sync::atomic::AtomicU64 {
            fn get(&self, order: Ordering) -> u64 {
                self.load(order)
            }
            fn set(&self, value: u64, order: Ordering) {
                self.store(value, order);
            }
            fn fence() {
                $atomic::sync::atomic::fence(SeqCst);
            }
        }
    };
}
word!(std);
#[cfg(test)]
word!(loom);

/// Runs `copy` if `lease` still holds `ticket`, in such a way that a revoker notices.
pub fn under_lease<W: Word, T>(
    copying: &W,
    lease: &W,
    ticket: u64,
    copy: impl FnOnce() -> T,
) -> Option<T> {
    let copies = copying.get(Relaxed) | 1;
    copying.set(copies, Release);
    W::fence();
    let result = (lease.get(Relaxed) == ticket).then(copy);
    copying.set(copies.wrapping_add(1), Release);
    result
}

/// Ends a lease. The memory is free of the peer once the `current_copy` of that moment is over.
pub fn end_lease<W: Word>(lease: &W) {
    lease.set(0, Relaxed);
    W::fence();
}

/// The number of the copy that the peer is in, if any. Later ones see the lease's end.
pub fn current_copy<W: Word>(copying: &W) -> Option<u64> {
    Some(copying.get(Acquire)).filter(|copies| copies % 2 == 1)
}

#[cfg(test)]
mod tests {
    use loom::sync::Arc;
    use loom::sync::atomic::AtomicU64;

    use super::*;

    #[test]
    fn no_copy_overlaps_the_reuse_of_revoked_memory() {
        loom::model(|| {
            let shared = Arc::new((
                AtomicU64::new(0),
                AtomicU64::new(7),
                loom::cell::UnsafeCell::new(0),
            ));
            let theirs = shared.clone();
            let peer = loom::thread::spawn(move || {
                under_lease(&theirs.0, &theirs.1, 7, || theirs.2.with_mut(|_| ()))
            });
            end_lease(&shared.1);
            if current_copy(&shared.0).is_none() {
                shared.2.with_mut(|_| ());
            }
            peer.join().unwrap();
        });
    }
}
