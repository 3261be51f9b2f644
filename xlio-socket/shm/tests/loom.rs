//! Every interleaving of a reader that goes to sleep and a writer.

use loom::sync::Arc;
use loom::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use loom::sync::atomic::{self, AtomicU64, fence};

#[allow(dead_code)]
#[path = "../src/wake.rs"]
mod wake;

#[test]
fn a_sleeper_sees_the_work_or_is_woken() {
    loom::model(|| {
        let shared = Arc::new((AtomicU64::new(0), wake::WakeFlag::default()));
        let theirs = shared.clone();
        let writer = loom::thread::spawn(move || {
            theirs.0.store(1, Release);
            fence(SeqCst);
            theirs.1.take()
        });
        shared.1.raise();
        let seen = shared.0.load(Acquire) == 1;
        assert!(writer.join().unwrap() || seen);
    });
}
