//! What a socket tells of itself: its counters, and the log of its path.

use std::os::fd::AsRawFd;

use xlio_ring::Transport;
use xlio_stats::Record;

use super::Locked;
use super::state::State;

impl Locked<'_> {
    /// Its path and its counters, or why it is on the kernel, as one line.
    pub fn describe(&mut self) -> String {
        match (self.record(), self.reason()) {
            (Some(record), _) => record.to_string(),
            (None, Some(reason)) => format!("path=kernel reason={reason}"),
            (None, None) => "is accelerated by the parent process".into(),
        }
    }

    /// Tells `xlio stats` again why it is on the kernel, in a process that has inherited it.
    pub fn repeat_reason(&mut self) {
        let runtime = self.endpoint.runtime;
        if let Some((shadow, State::Kernel(on_kernel), _)) = self.inner.split() {
            runtime.open_board();
            runtime.note_reason(shadow.0, &on_kernel.reason);
        }
    }

    /// Its counters, if they are to be kept when it leaves its path.
    pub(super) fn final_record(&mut self) -> Option<Record> {
        let wanted = &self.endpoint.runtime.options().monitoring.socket_file;
        (wanted.is_some() && !self.endpoint.is_closed()).then(|| self.record())?
    }

    /// `None` while it is on the kernel.
    pub(crate) fn record(&mut self) -> Option<Record> {
        let mut record = Record::new("socket");
        // One that is closing has no number.
        if let Some(fd) = self.inner.descriptors.first() {
            record = record.number("fd", fd.as_raw_fd() as u32);
        }
        let protocol = protocol_name(self.endpoint.transport);
        let (shadow, state, _) = self
            .inner
            .split()
            .filter(|(_, state, _)| state.is_adopted())?;
        let [local, remote] = [shadow.local(), shadow.remote()]
            .map(|address| address.map_or("*".into(), |address| address.to_string()));
        let record = record
            .number("inode", rustix::fs::fstat(shadow).ok()?.st_ino)
            .text("protocol", protocol)
            .text("local", local)
            .text("remote", remote);
        match state {
            State::Stream(stream) => stream.record(record),
            State::Datagrams(datagrams) => Some(datagrams.record(record)),
            State::Local(stream) => Some(stream.record(record)),
            State::Kernel(_) | State::Parent(_) => None,
        }
    }

    /// Logs the path that it now takes.
    pub(super) fn log_path(&mut self) {
        let transport = protocol_name(self.endpoint.transport);
        if tracing::enabled!(tracing::Level::INFO)
            && let Some((shadow, state, _)) = self.inner.split()
            && let Ok(local) = shadow.local()
        {
            let remote = shadow
                .remote()
                .map_or("*".into(), |remote| remote.to_string());
            let path = match state {
                State::Kernel(on_kernel) => format!("kernel reason={}", on_kernel.reason),
                State::Stream(stream) => stream.interface().describe(),
                State::Datagrams(datagrams) => datagrams.describe(),
                State::Local(stream) => stream.describe(),
                State::Parent(_) => return,
            };
            let fd = shadow.0.as_raw_fd();
            tracing::info!("fd={fd} {transport} local={local} remote={remote} path={path}");
        }
    }
}

fn protocol_name(transport: Transport) -> &'static str {
    match transport {
        Transport::Tcp => "tcp",
        Transport::Udp => "udp",
    }
}
