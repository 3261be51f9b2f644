//! Counters that are written to files: a socket's when it ends, and the process's at exit.

use xlio_stats::Record;

use super::Runtime;
use crate::files::write;
use crate::{Caller, Report};

const MEMORY: &str = "packet memory ran out: raise core.resources.memory_limit";
/// Counters that mean a shortage, and what to do about each.
const ADVICE: [(&str, &str); 4] = [
    ("no_memory", MEMORY),
    (
        "rx_drops",
        "frames came faster than they were taken: call the library oftener, or lower performance.completion_queue.periodic_drain_msec",
    ),
    (
        "udp_overflows",
        "a UDP socket's queue was full: raise SO_RCVBUF or performance.override_rcvbuf_limit",
    ),
    (
        "tx_dropped",
        "the interface took frames more slowly than they were sent",
    ),
];

impl Runtime {
    /// Keeps the counters of a socket that has left its path.
    pub(crate) fn file_socket(&self, record: Option<Record>) {
        if let (Some(path), Some(record)) = (&self.options().monitoring.socket_file, record) {
            let record = record.number("pid", std::process::id());
            write(path, &format!("{record}\n"));
        }
    }

    /// Writes the report that [`Monitoring::report`](crate::Monitoring::report) asks for. Call it at exit.
    pub fn write_report(&self, _caller: &Caller) {
        let (path, always) = match &self.options().monitoring.report {
            Report::Never => return,
            Report::OnShortage(path) => (path, false),
            Report::Always(path) => (path, true),
        };
        let records = self.records();
        let total = |name| -> u64 { records.iter().filter_map(|it| it.count(name)).sum() };
        let advice: Vec<_> = ADVICE
            .iter()
            .filter(|(name, _)| total(name) > 0)
            .map(|(name, advice)| format!("advice: {name}={}: {advice}", total(name)))
            .collect();
        if always || !advice.is_empty() {
            let lines = records.iter().map(Record::to_string).chain(advice);
            let title = format!("XLIO report of process {}\n", std::process::id());
            write(path, &lines.fold(title, |text, line| text + &line + "\n"));
        }
    }
}
