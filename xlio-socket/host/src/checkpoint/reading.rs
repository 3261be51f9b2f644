//! The keeper's side. It maps nothing, and bounds whatever it reads.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use xlio_netstack::TcpSnapshot;

use super::{Handshake, Record, SACK, TIMESTAMPS, WINDOW_SCALE, milliseconds};
use crate::repair::Ends;

/// As many as a process may have admitted.
const MAX_RECORDS: usize = 1 << 18;
/// As much as a live process may hand back.
const MAX_QUEUED: u64 = 600 << 20;
/// The peer drops a segment whose timestamp is older than the last (RFC 7323 section 5.3), and both
/// clocks were rounded.
const TIMESTAMP_MARGIN: u32 = 2;

pub(crate) struct Reader {
    file: File,
    records: BTreeMap<u64, Record<u64>>,
}

impl Reader {
    /// Call once the process is dead.
    pub fn new(file: OwnedFd) -> io::Result<Self> {
        // Only a file in memory has seals. Reading any other might never end.
        rustix::fs::fcntl_get_seals(&file)?;
        let file = File::from(file);
        let read = |offset| {
            let mut bytes = [0; size_of::<Record<u64>>()];
            file.read_exact_at(&mut bytes, offset).ok()?;
            crate::netlink::read::<Record<u64>>(&bytes)
        };
        let records = std::iter::successors(read(0), |record| {
            read(Some(record.next).filter(|&next| next != 0)?)
        })
        .take(MAX_RECORDS)
        .map(|record| (record.cookie, record))
        .collect();
        Ok(Self { file, records })
    }

    /// The connection as far as it is known. Its numbers may be behind, which the peer's next
    /// acknowledgment mends, and all of its queue counts as sent, since any of it may have been.
    pub fn snapshot(&self, cookie: u64, ends: Ends) -> Option<TcpSnapshot> {
        let record = self.records.get(&cookie)?;
        let handshake: Handshake = zerocopy::transmute!(record.handshake);
        let (offset, size) = (
            record.queue >> 8,
            1u64.checked_shl(record.queue as u8 as u32)?,
        );
        let len = (record.written.checked_sub(record.acked))
            .filter(|&len| len <= size.min(MAX_QUEUED))?;
        let mut snapshot = TcpSnapshot::new(
            ends.local,
            ends.remote,
            handshake.send_seq.wrapping_add(record.acked as u32),
            handshake.recv_seq.wrapping_add(record.read as u32),
        );
        let at = record.acked % size;
        snapshot.send_queue = vec![0; len as usize];
        let (first, second) = snapshot
            .send_queue
            .split_at_mut(len.min(size - at) as usize);
        self.file
            .read_exact_at(first, offset.checked_add(at)?)
            .ok()?;
        self.file.read_exact_at(second, offset).ok()?;
        let has = |option| handshake.options & option != 0;
        snapshot.sent = len as usize;
        // An acknowledgment that is owed makes the hand-back send a probe.
        snapshot.rcv_wup = snapshot.recv_seq.wrapping_sub(1);
        snapshot.mss = handshake.mss;
        snapshot.window_scale =
            has(WINDOW_SCALE).then_some((handshake.shifts & 0xf, handshake.shifts >> 4));
        snapshot.sack = has(SACK);
        let clock = milliseconds().wrapping_add(handshake.timestamp_offset);
        snapshot.timestamp = has(TIMESTAMPS).then_some(clock.wrapping_add(TIMESTAMP_MARGIN));
        Some(snapshot)
    }
}
