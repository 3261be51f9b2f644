//! Counters as records.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use xlio_engine::records;
use xlio_host::clock;
use xlio_stats::Record;

use super::Runtime;

impl Runtime {
    /// The process, its engines, and its sockets outside the kernel. No lock may be held.
    pub(super) fn records(&self) -> Vec<Record> {
        let options = &self.options().monitoring;
        let mut process = Record::new("process")
            .number("time_usec", clock::now().as_nanos() / 1000)
            .number("pool_limit_bytes", self.options().memory_limit as u64);
        if options.count_spinning {
            process = process.number("spin_usec", self.statistics.spun_nanos.load(Relaxed) / 1000);
        }
        if self.same_host.is_used() {
            process = process.number("contended_polls", self.same_host.contended_polls());
        }
        let mut records = vec![process];
        for (id, interface) in self.interfaces.iter().enumerate() {
            let engine = interface.engine();
            records.extend(engine.map(|engine| {
                let record = Record::new("engine")
                    .number("id", id as u64)
                    .text("interface", &interface.name.name)
                    .text("path", engine.ring().backend())
                    .number("sockets", engine.owners.len() as u64)
                    .number("lock_waits", interface.lock_waits.load(Relaxed));
                let record = records::engine(record, &engine.engine);
                let record = interface.label_engine(record);
                (engine.dispatcher.iter()).fold(record, |record, dispatcher| {
                    record.number("queue_full", dispatcher.overflows())
                })
            }));
        }
        let mut sockets = self.adopted();
        // A UDP socket may be on several engines.
        sockets.sort_unstable_by_key(|socket| Arc::as_ptr(socket).addr());
        sockets.dedup_by_key(|socket| Arc::as_ptr(socket).addr());
        let mut sockets: Vec<_> = sockets.into_iter().filter_map(|it| it.record()).collect();
        sockets.sort_by_key(|socket| socket.count("fd").unwrap_or(u64::MAX));
        for socket in sockets.iter_mut().skip(options.max_sockets) {
            *socket = without_counters(socket);
        }
        records.extend(sockets);
        records
    }

    /// The next hops in use, and the links that they are on.
    pub(super) fn network_records(&self) -> Vec<Record> {
        let mut all = std::collections::BTreeMap::new();
        for engine in self.interfaces.iter().filter_map(|it| it.engine()) {
            all.extend(
                (engine.neighbours()).map(|(ip, address)| ((engine.link().index, ip), address)),
            );
        }
        let record = |((index, ip), address)| {
            Record::new("neighbour")
                .number("ifindex", index)
                .text("ip", ip)
                .text("address", records::link_address(address))
        };
        all.into_iter().map(record).collect()
    }
}

fn without_counters(socket: &Record) -> Record {
    socket
        .fields()
        .fold(Record::new("socket"), |record, field| match field {
            (name @ ("fd" | "inode"), &xlio_stats::Value::Number(n)) => record.number(name, n),
            (name, xlio_stats::Value::Text(text)) => record.text(name, text),
            _ => record,
        })
}
