//! The two atomic protocols of a link, written over a trait so that loom can check them.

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

/// Publishes `value`, and says whether the other side sleeps and must be woken.
pub fn publish<W: Word>(word: &W, value: u64, asleep: &W) -> bool {
    word.set(value, Release);
    W::fence();
    let must_wake = asleep.get(Relaxed) != 0;
    if must_wake {
        asleep.set(0, Relaxed);
    }
    must_wake
}

/// Asks to be woken. The caller must look for work once more before it sleeps.
pub fn announce_sleep<W: Word>(asleep: &W) {
    asleep.set(1, Relaxed);
    W::fence();
}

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
    fn a_sleeper_sees_the_work_or_is_woken() {
        loom::model(|| {
            let words = Arc::new([AtomicU64::new(0), AtomicU64::new(0)]);
            let theirs = words.clone();
            let writer = loom::thread::spawn(move || publish(&theirs[0], 1, &theirs[1]));
            announce_sleep(&words[1]);
            let seen = words[0].load(Acquire) == 1;
            assert!(writer.join().unwrap() || seen);
        });
    }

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
