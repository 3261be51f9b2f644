//! A group's counters, for `xlio stats`.

use std::net::SocketAddr;
use std::os::fd::AsFd;

use xlio_engine::records;
use xlio_host::Shadow;
use xlio_netstack::TcpStack;
use xlio_stats::Record;

use crate::entry::State;
use crate::port::Port;
use crate::{Group, Process};

/// Engines are numbered from 0, and a group's from this times its page's number plus one.
const ENGINES: usize = 10_000;

/// Where a group leaves its records for whoever answers a reader.
pub(crate) struct Page {
    process: &'static dyn Process,
    number: usize,
}

impl Page {
    pub(crate) fn new(process: &'static dyn Process) -> Self {
        let number = process.add_group();
        Self { process, number }
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        self.process.remove_group(self.number);
    }
}

impl Group {
    /// Costs one system call unless a reader is asking.
    pub(crate) fn publish(&mut self) {
        if let Some(page) = &self.page {
            page.process.publish(page.number, &|| self.records(page));
        }
    }

    fn records(&self, page: &Page) -> Vec<Record> {
        let ports = self.ports.iter().enumerate().map(|(index, port)| {
            let id = (page.number + 1) * ENGINES + index;
            let record = Record::new("engine")
                .number("id", id as u64)
                .text("interface", &port.interface.name)
                .text("path", port.engine.ring().backend())
                .number("sockets", port.engine.stack().connections() as u64);
            records::engine(record, &port.engine).number("group", page.number as u64)
        });
        let port_record = |port: &Port, local: SocketAddr| {
            Record::new("socket")
                .text("protocol", "tcp")
                .text("local", local)
                .text("path", port.engine.ring().backend())
                .text("interface", &port.interface.name)
                .number("group", page.number as u64)
        };
        let sockets = self.sockets.iter().filter_map(|(_, entry)| {
            let State::Connected(connection) = &entry.state else {
                return None;
            };
            let port = &self.ports[connection.port];
            let record =
                port_record(port, connection.key.local).text("remote", connection.key.remote);
            Some(records::connection(
                record,
                &port.engine.stack().tcp_info(self.now, connection.id)?,
            ))
        });
        let listeners = self.sockets.iter().filter_map(|(_, entry)| {
            let (State::Listening(bindings), Some(shadow)) = (&entry.state, &entry.shadow) else {
                return None;
            };
            let port = &self.ports[bindings.first()?.port];
            Some(
                port_record(port, Shadow(shadow.as_fd()).local().ok()?)
                    .text("remote", "*")
                    .text("state", "listen"),
            )
        });
        let on_kernel = self.sockets.iter().filter_map(|(_, entry)| {
            let reason = self.kernel.reason(entry.id)?;
            let record = Record::new("socket")
                .number(
                    "inode",
                    rustix::fs::fstat(entry.shadow().ok()?).ok()?.st_ino,
                )
                .text("protocol", "tcp")
                .text("local", entry.local_addr().ok()?)
                .text("path", "kernel")
                .text("reason", reason)
                .number("group", page.number as u64);
            Some(match entry.peer_addr() {
                Ok(remote) => record.text("remote", remote),
                Err(_) => record.text("remote", "*"),
            })
        });
        (ports.chain(listeners).chain(sockets).chain(on_kernel)).collect()
    }
}
