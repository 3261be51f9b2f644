//! A socket's counters.

use std::os::fd::AsRawFd;
use std::sync::Arc;

use xlio_ring::Transport;
use xlio_stats::Record;

use super::{Endpoint, Held, Locked, Path};

impl Endpoint {
    /// `None` while it is on the kernel.
    pub(crate) fn record(self: &Arc<Self>) -> Option<Record> {
        self.hold().record()
    }
}

impl Locked<'_> {
    /// Its path and its counters, or why it is on the kernel, as one line.
    pub fn describe(&mut self) -> String {
        match (self.held.record(), self.reason()) {
            (Some(record), _) => record.to_string(),
            (None, Some(reason)) => format!("path=kernel reason={reason}"),
            (None, None) => "is accelerated by the parent process".into(),
        }
    }
}

impl Held<'_> {
    /// Its counters, if they are to be kept when it leaves its path.
    pub(super) fn final_record(&mut self) -> Option<Record> {
        let wanted = &self.endpoint.runtime.options.monitoring.socket_file;
        (wanted.is_some() && !self.endpoint.is_closed()).then(|| self.record())?
    }

    fn record(&mut self) -> Option<Record> {
        let mut record = Record::new("socket");
        // One that is closing has no number.
        if let Some(fd) = self.descriptors.first() {
            record = record.number("fd", fd.as_raw_fd() as u32);
        }
        let protocol = match self.endpoint.transport {
            Transport::Tcp => "tcp",
            Transport::Udp => "udp",
        };
        let (shadow, path, _) = self.split().filter(|(_, path, _)| path.is_ours())?;
        let [local, remote] = [shadow.local(), shadow.remote()]
            .map(|address| address.map_or("*".into(), |address| address.to_string()));
        let record = record
            .number("inode", rustix::fs::fstat(shadow).ok()?.st_ino)
            .text("protocol", protocol)
            .text("local", local)
            .text("remote", remote);
        match path {
            Path::Stream(stream) => stream.record(record),
            Path::Datagrams(datagrams) => Some(datagrams.record(record)),
            Path::Local(stream) => Some(stream.record(record)),
            Path::Kernel(_) | Path::Foreign(..) => None,
        }
    }
}
