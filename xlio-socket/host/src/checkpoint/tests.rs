use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use super::*;
use crate::repair::Ends;

fn open() -> (Checkpoints, OwnedFd) {
    let mut file = None;
    let all = Checkpoints::open(|fd| file = fd.try_clone_to_owned().ok());
    (all.unwrap(), file.unwrap())
}

fn ends() -> Ends {
    Ends {
        local: "198.18.0.1:1".parse().unwrap(),
        remote: "198.18.0.2:2".parse().unwrap(),
    }
}

fn read(file: &OwnedFd, cookie: u64) -> Option<TcpSnapshot> {
    Reader::new(file.try_clone().unwrap())
        .unwrap()
        .snapshot_of_dead(cookie, ends())
}

fn random(state: &mut u64, below: usize) -> usize {
    *state = state
        .wrapping_mul(6_364_136_223_846_793_005)
        .wrapping_add(1);
    (*state >> 33) as usize % below
}

#[test]
fn the_keeper_reads_each_queue_as_it_stands_after_every_step() {
    let (all, file) = open();
    let mut start = TcpSnapshot::new(ends().local, ends().remote, u32::MAX - 9, 7);
    (start.send_queue, start.window_scale, start.sack) = (b"first".to_vec(), Some((14, 7)), true);
    let fresh = |cookie| {
        (
            all.add(cookie, &start).unwrap(),
            VecDeque::from(b"first".to_vec()),
            0,
        )
    };
    let mut connections: Vec<_> = (1..=5).map(fresh).collect();
    let seed = &mut 1;
    for _ in 0..3000 {
        let index = random(seed, connections.len());
        let (checkpoint, queue, acked) = &mut connections[index];
        match random(seed, 20) {
            0 => std::mem::replace(&mut connections[index], fresh(99))
                .0
                .remove(),
            1..=3 => checkpoint.trim(),
            4..=11 => {
                let len = random(seed, queue.len() + 1);
                queue.drain(..len);
                *acked += len as u64;
                checkpoint.acknowledge(*acked);
            }
            _ => {
                let most = 1 << random(seed, 18);
                let bytes: Vec<_> = (0..random(seed, most))
                    .map(|_| random(seed, 256) as u8)
                    .collect();
                let (front, back) = bytes.split_at(bytes.len() / 3);
                let refused = random(seed, bytes.len() + 1) / 4;
                checkpoint.reserve(bytes.len()).unwrap();
                checkpoint.append(&[IoSlice::new(front), IoSlice::new(back)], bytes.len());
                checkpoint.retract(refused);
                queue.extend(&bytes[..bytes.len() - refused]);
            }
        }
        let (checkpoint, queue, acked) = &connections[index];
        checkpoint.record.cookie.store(index as u64 + 1, SeqCst);
        let found = read(&file, index as u64 + 1).unwrap();
        assert!(*queue == found.send_queue);
        assert_eq!(found.send_seq, start.send_seq.wrapping_add(*acked as u32));
        assert_eq!(
            (found.window_scale, found.sack, found.timestamp),
            (Some((14, 7)), true, None)
        );
    }
    connections.remove(0).0.remove();
    assert_eq!(read(&file, 1), None);
}

#[test]
fn a_record_that_lies_is_refused() {
    let (all, file) = open();
    let start = TcpSnapshot::new(ends().local, ends().remote, 0, 0);
    let record = all.add(1, &start).unwrap().record;
    record.written.store(100, SeqCst);
    for (word, lie) in [
        (&record.written, u64::MAX),
        (&record.acked, 101),
        (&record.queue, u64::MAX),
        (&record.queue, u64::MAX << 8 | 11),
    ] {
        let truth = word.swap(lie, SeqCst);
        assert_eq!(read(&file, 1), None);
        word.store(truth, SeqCst);
    }
    assert!(read(&file, 1).is_some());
    assert!(Reader::new(std::io::pipe().unwrap().0.into()).is_err());
}

#[test]
fn a_process_that_wakes_during_the_reading_is_left_alone() {
    let (all, file) = open();
    let start = TcpSnapshot::new(ends().local, ends().remote, 0, 7);
    let checkpoint = all.add(1, &start).unwrap();
    checkpoint.rcv_nxt().store(12, SeqCst);
    let reader = Reader::new(file).unwrap();
    assert_eq!(reader.snapshot_of_stopped(1, ends()).unwrap().recv_seq, 12);
    checkpoint.reserve(1 << 20).unwrap();
    assert_eq!(reader.snapshot_of_stopped(1, ends()), None);
}

#[test]
fn a_crowd_that_has_left_keeps_only_the_pages_of_its_records() {
    let (all, file) = open();
    let start = TcpSnapshot::new(ends().local, ends().remote, 0, 0);
    let add = |cookie| {
        let checkpoint = all.add(cookie, &start).unwrap();
        checkpoint.append(&[IoSlice::new(&[1; 2000])], 2000);
        checkpoint
    };
    let crowd = Vec::from_iter((1..=4000).map(add));
    assert_eq!(read(&file, 4000).unwrap().send_queue, [1; 2000]);
    crowd.into_iter().for_each(Checkpoint::remove);
    let kept = rustix::fs::fstat(&file).unwrap().st_blocks as usize * 512;
    assert!(kept < 4000 * RECORD_LEN + CROWD * SMALLEST_QUEUE, "{kept}");

    // The small queues have been joined again, so larger ones fit the same file.
    let size = || rustix::fs::fstat(&file).unwrap().st_size;
    let before = size();
    for cookie in 1..=200 {
        let checkpoint = add(cookie);
        checkpoint.reserve(6000).unwrap();
        checkpoint.append(&[IoSlice::new(&[cookie as u8; 6000])], 6000);
    }
    assert_eq!(size(), before);
    for cookie in [1, 100, 200] {
        assert_eq!(
            read(&file, cookie).unwrap().send_queue[2000..],
            [cookie as u8; 6000]
        );
    }
}
