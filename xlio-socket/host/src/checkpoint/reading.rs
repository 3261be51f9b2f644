//! The keeper's side. It maps nothing, and bounds whatever it reads.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use xlio_netstack::{TcpSnapshot, TcpState};

use super::{Handshake, PlainRecord, RECORD_LEN, SACK, TIMESTAMPS, WINDOW_SCALE, milliseconds};
use crate::repair::Ends;

/// As many as a process may have admitted.
const MAX_RECORDS: usize = 1 << 18;
/// As much as a live process may hand back.
const MAX_QUEUED: u64 = 600 << 20;
/// The default ceiling of `tcp_rmem`.
const MAX_WINDOW: u32 = 6 << 20;
/// The peer drops a segment whose timestamp is older than the last (RFC 7323 section 5.3), and both
/// clocks were rounded.
const TIMESTAMP_MARGIN: u32 = 2;

pub(crate) struct Reader {
    file: File,
    /// With their offsets.
    records: BTreeMap<u64, (u64, PlainRecord)>,
}

fn read_record(file: &File, offset: u64) -> Option<(u64, PlainRecord)> {
    let mut bytes = [0; RECORD_LEN];
    file.read_exact_at(&mut bytes, offset).ok()?;
    Some((offset, crate::netlink::read(&bytes)?))
}

impl Reader {
    /// Reads every record as it is now.
    pub fn new(file: OwnedFd) -> io::Result<Self> {
        // Only a file in memory has seals. Reading any other might never end.
        rustix::fs::fcntl_get_seals(&file)?;
        let file = File::from(file);
        let records = std::iter::successors(read_record(&file, 0), |(_, record)| {
            let next = Some(record.next).filter(|&next| next != 0)?;
            read_record(&file, u64::from(next) * RECORD_LEN as u64)
        })
        .take(MAX_RECORDS)
        .map(|(offset, record)| (record.cookie, (offset, record)))
        .collect();
        Ok(Self { file, records })
    }

    pub fn has(&self, cookie: u64) -> bool {
        self.records.contains_key(&cookie)
    }

    /// The connection of a stopped process, which keeps what it has received. `None` if it has woken,
    /// since it may then have moved its queue.
    pub fn snapshot_of_stopped(&self, cookie: u64, ends: Ends) -> Option<TcpSnapshot> {
        let found @ (offset, record) = self.records.get(&cookie)?;
        let mut snapshot = self.snapshot(record, ends, record.rcv_nxt)?;
        if record.is_shut_down != 0 {
            (snapshot.state, snapshot.fin_sent) = (TcpState::FinWait1, true);
        }
        (read_record(&self.file, *offset)? == *found).then_some(snapshot)
    }

    /// The connection of a dead process, which receives from where its program had read.
    pub fn snapshot_of_dead(&self, cookie: u64, ends: Ends) -> Option<TcpSnapshot> {
        let (_, record) = self.records.get(&cookie)?;
        self.snapshot(record, ends, record.unread)
    }

    /// Its numbers may be behind, which the peer's next acknowledgment mends, and all of its queue
    /// counts as sent, since any of it may have been.
    fn snapshot(&self, record: &PlainRecord, ends: Ends, recv_seq: u32) -> Option<TcpSnapshot> {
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
            recv_seq,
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
        snapshot.rcv_wnd = handshake.rcv_wnd.clamp(snapshot.rcv_wnd, MAX_WINDOW);
        snapshot.mss = handshake.mss;
        snapshot.window_scale =
            has(WINDOW_SCALE).then_some((handshake.shifts & 0xf, handshake.shifts >> 4));
        snapshot.sack = has(SACK);
        let clock = milliseconds().wrapping_add(handshake.timestamp_offset);
        snapshot.timestamp = has(TIMESTAMPS).then_some(clock.wrapping_add(TIMESTAMP_MARGIN));
        Some(snapshot)
    }
}
