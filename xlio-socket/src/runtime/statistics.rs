//! Answering `xlio stats`.
//!
//! Counters stay where they are counted. Housekeeping copies them out when a reader asks.

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use slab::Slab;
use xlio_host::sync::lock;
use xlio_host::{PrivateFd, clock};
use xlio_netstack::Instant;
use xlio_stats::{Board, Record, Request};

use super::Runtime;
use crate::Reason;

/// A group that is being polled looks for requests more often than this.
const GROUP_TIMEOUT: Duration = Duration::from_millis(400);

#[derive(Default)]
pub(crate) struct Statistics {
    /// With the process that made it, since a `vfork` child may have another file at that number.
    board: Mutex<Option<(u32, Board<PrivateFd>)>>,
    pub(super) spun_nanos: AtomicU64,
    /// Each Ultra group's records, or `None` while it owes them to a reader.
    pub(crate) groups: Mutex<Slab<Option<Vec<Record>>>>,
    /// A request, and until when its answer waits for the groups.
    pending: Mutex<Option<(Request, Instant)>>,
}

impl Statistics {
    pub(crate) fn count_spin(&self, time: Duration) {
        self.spun_nanos.fetch_add(time.as_nanos() as u64, Relaxed);
    }

    /// In a new process.
    pub(crate) fn disown(&self) {
        *lock(&self.board) = None;
        self.spun_nanos.store(0, Relaxed);
    }
}

impl Runtime {
    /// Says why a socket is on the kernel.
    pub(crate) fn note_reason(&self, shadow: BorrowedFd<'_>, reason: &Reason) {
        if let Some((pid, board)) = &*lock(&self.statistics.board)
            && *pid == std::process::id()
        {
            let _ = board.note(shadow, &format!("{reason:#}"));
        }
    }

    /// Housekeeping's turn to give back what closed sockets have left.
    pub(crate) fn trim_board(&self) {
        // SAFETY: it takes no pointer, and changes nothing.
        let is_open = |fd: RawFd| unsafe { libc::syscall(libc::SYS_fcntl, fd, libc::F_GETFD) } >= 0;
        if let Some((_, board)) = &mut *lock(&self.statistics.board) {
            board.trim(is_open);
        }
    }

    /// Starts to publish. It takes a descriptor, so only the program's own threads call it.
    pub fn open_board(&self) {
        let mut board = lock(&self.statistics.board);
        if board.is_none() && self.options().monitoring.group.is_some() {
            *board = Board::create(PrivateFd::copy_of)
                .ok()
                .map(|board| (std::process::id(), board));
            drop(board);
            self.set_answering(false);
        }
    }

    /// Tells readers whether housekeeping or a group is there to answer them.
    pub(crate) fn set_answering(&self, housekeeping: bool) {
        let answering = housekeeping || !lock(&self.statistics.groups).is_empty();
        if let (Some((_, board)), Some(group)) = (
            &*lock(&self.statistics.board),
            &self.options().monitoring.group,
        ) {
            let names: Vec<_> = self
                .options()
                .interfaces
                .iter()
                .map(|it| &*it.name)
                .collect();
            let about = Record::new("process").text("group", group);
            let _ = board.describe(about.text("interfaces", names.join(",")), answering);
        }
    }

    /// Housekeeping's turn. Says whether a reader had asked.
    pub(crate) fn serve_reader(&self) -> bool {
        let request = lock(&self.statistics.board)
            .as_mut()
            .and_then(|(_, board)| board.take_request());
        let mut pending = lock(&self.statistics.pending);
        let mut groups = lock(&self.statistics.groups);
        if let Some(request) = request {
            groups.iter_mut().for_each(|(_, records)| *records = None);
            *pending = Some((request, clock::after(clock::now(), GROUP_TIMEOUT)));
        }
        let complete = || groups.iter().all(|(_, records)| records.is_some());
        let Some((request, _)) = pending.take_if(|(_, until)| complete() || clock::now() >= *until)
        else {
            return pending.is_some();
        };
        let theirs = groups
            .iter_mut()
            .filter_map(|(_, records)| records.replace(Vec::new()));
        let theirs: Vec<_> = theirs.flatten().collect();
        drop((pending, groups));
        let records = [self.records(), theirs].concat();
        self.obey(&request, &records);
        if let Some((_, board)) = &*lock(&self.statistics.board) {
            let _ = board.answer(&records);
        }
        true
    }

    fn obey(&self, request: &Request, records: &[Record]) {
        if request.log_level.is_some() || request.log_details.is_some() {
            self.context
                .frontend
                .change_log(request.log_level.as_deref(), request.log_details);
        }
        let Some(kind) = &request.dump else { return };
        let fd = request.dump_fd.map(u64::from);
        for record in records.iter().chain(&self.network_records()) {
            if record.kind() == kind && (fd.is_none() || record.count("fd") == fd) {
                // The one level that the default shows.
                tracing::warn!("asked for: {record}");
            }
        }
    }
}
