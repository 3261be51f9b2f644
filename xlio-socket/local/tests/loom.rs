//! Every interleaving of the shared-memory protocol.

use loom::sync::Arc;
use loom::{model, thread};

mod atomic {
    pub use loom::sync::atomic::*;

    pub use crate::wake::WakeFlag;

    pub fn fence_after_update() {
        fence(Ordering::SeqCst);
    }
}

#[path = "../../shm/src/wake.rs"]
mod wake;

#[allow(dead_code)]
#[path = "../src/protocol.rs"]
mod protocol;

use protocol::{Cursors, Inbox};

#[test]
fn a_reader_that_goes_to_sleep_sees_the_bytes_or_is_woken() {
    model(|| {
        let shared = Arc::new((Cursors::default(), Inbox::<1>::default()));
        let theirs = shared.clone();
        let writer = thread::spawn(move || theirs.0.publish(1).signal && theirs.1.post(5));
        let (cursors, inbox) = &*shared;
        inbox.set_asleep(true);
        let mut seen = false;
        inbox.drain(|slot| seen = slot == 5);
        seen |= cursors.arm() == 1;
        assert!(writer.join().unwrap() || seen);
    });
}

#[test]
fn an_armed_stream_is_found_in_the_inbox_or_rings_the_bell() {
    model(|| {
        let shared = Arc::new((Cursors::default(), Inbox::<1>::default()));
        shared.0.arm();
        let theirs = shared.clone();
        let writer = thread::spawn(move || theirs.0.publish(1).signal && theirs.1.post(5));
        let (cursors, inbox) = &*shared;
        inbox.set_asleep(true);
        let mut seen = false;
        inbox.drain(|_| seen = cursors.written() == 1);
        assert!(writer.join().unwrap() || seen);
    });
}

#[test]
fn a_writer_that_waits_sees_the_room_or_is_signalled() {
    model(|| {
        let cursors = Arc::new(Cursors::default());
        cursors.publish(8);
        let theirs = cursors.clone();
        let reader = thread::spawn(move || theirs.take(0, 8) && theirs.grant_room());
        cursors.want_room();
        let seen = cursors.taken() == 8;
        assert!(reader.join().unwrap() || seen);
    });
}

#[test]
fn each_byte_is_taken_or_resent_and_never_both() {
    model(|| {
        let cursors = Arc::new(Cursors::default());
        cursors.publish(8);
        let theirs = cursors.clone();
        let reader = thread::spawn(move || theirs.take(0, 8));
        let resent = 8 - cursors.revoke();
        assert_eq!(resent, if reader.join().unwrap() { 0 } else { 8 });
    });
}

#[test]
fn a_last_write_is_awaited_by_the_reader_or_resent_at_once() {
    model(|| {
        let cursors = Arc::new(Cursors::default());
        let theirs = cursors.clone();
        let writer = thread::spawn(move || theirs.publish(8).retired);
        cursors.revoke();
        let awaited = cursors.written() == 8;
        assert!(writer.join().unwrap() || awaited);
    });
}
