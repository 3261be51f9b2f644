//! Counters as records.

use std::sync::atomic::Ordering::Relaxed;

use xlio_netstack::TcpInfo;
use xlio_ring::Ring;
use xlio_stats::Record;

use crate::engine::EngineStack;
use crate::{Runtime, clock, lock};

/// What a UDP socket has carried since its adoption.
#[derive(Default)]
pub(crate) struct Traffic {
    pub(crate) rx_bytes: u64,
    pub(crate) rx_packets: u64,
    pub(crate) tx_bytes: u64,
    pub(crate) tx_packets: u64,
    pub(crate) drops: u32,
}

/// Adds fields that have the names of the members that they come from.
macro_rules! copy {
    ($record:expr, $from:expr => $($field:ident)+) => {{
        let from = $from;
        $record$(.number(stringify!($field), from.$field))+
    }};
}

impl Traffic {
    pub(crate) fn record(&self, record: Record) -> Record {
        copy!(record, self => rx_bytes tx_bytes rx_packets tx_packets drops)
    }
}

pub(crate) fn tcp_record(record: Record, info: &TcpInfo) -> Record {
    let sent = info.bytes_acked + u64::from(info.unacked.saturating_sub(info.unsent));
    let record = record
        .number("rx_bytes", info.bytes_received)
        .number("tx_bytes", sent)
        .number("rx_packets", info.segments_in)
        .number("tx_packets", info.segments_out)
        .number("rtt_usec", info.srtt.as_micros() as u64);
    copy!(record, info => retransmitted unread unacked mss cwnd snd_wnd rcv_wnd)
}

/// A ring's, its pool's and its stack's counters. `id` tells it from the process's others.
pub(crate) fn stack_record(
    stack: &EngineStack,
    id: usize,
    interface: &str,
    sockets: usize,
) -> Record {
    let ring = stack.ring();
    let record = Record::new("engine")
        .number("id", id as u64)
        .text("interface", interface)
        .text("path", ring.backend())
        .number("sockets", sockets as u64)
        .number("pool_bytes", ring.pool().in_use() as u64);
    let record = copy!(record, ring.stats() => rx_frames tx_frames rx_drops tx_drops);
    copy!(record, stack.counters() =>
            coalesced malformed bad_checksum unsupported no_socket no_memory ring_full tx_dropped
            fragments_dropped reassembled udp_overflows tcp_rejected tcp_out_of_order
            tcp_retransmitted tcp_timeouts tcp_recoveries tcp_loss_probes tcp_undone
            listen_overflows syn_cookies)
}

impl Runtime {
    /// The process, its engines, and its sockets outside the kernel. No lock may be held.
    pub(super) fn records(&self) -> Vec<Record> {
        let options = &self.options.monitoring;
        let mut process = Record::new("process")
            .number("time_usec", clock::now().as_nanos() / 1000)
            .number("pool_limit_bytes", self.options.memory_limit as u64);
        if options.count_spinning {
            process = process.number("spin_usec", self.monitor.spun_nanos.load(Relaxed) / 1000);
        }
        let mut records = vec![process];
        for (id, interface) in self.interfaces.iter().enumerate() {
            let engine = interface.engine();
            records.extend(engine.map(|engine| {
                let record =
                    stack_record(&engine.stack, id, &interface.name.name, engine.owners.len());
                let record = interface.label_worker(record);
                (engine.dispatcher.iter()).fold(record, |record, dispatcher| {
                    record.number("queue_full", dispatcher.overflows())
                })
            }));
        }
        let mut sockets = self.adopted();
        // A UDP socket may be on several engines.
        sockets.sort_unstable_by_key(std::sync::Arc::as_ptr);
        sockets.dedup_by_key(|socket| std::sync::Arc::as_ptr(socket));
        let mut sockets: Vec<_> = sockets.iter().filter_map(|it| it.record()).collect();
        sockets.sort_by_key(|socket| socket.count("fd").unwrap_or(u64::MAX));
        for socket in sockets.iter_mut().skip(options.max_sockets) {
            *socket = without_counters(socket);
        }
        records.extend(sockets);
        records
    }

    /// The next hops in use, and the links that they are on.
    pub(super) fn network_records(&self) -> Vec<Record> {
        let network = lock(&self.network);
        let neighbours = network.iter().flat_map(|network| &network.neighbours);
        neighbours
            .map(|(&(index, ip), address)| {
                let address = address.map(|byte| format!("{byte:02x}")).join(":");
                Record::new("neighbour")
                    .number("ifindex", index)
                    .text("ip", ip)
                    .text("address", address)
            })
            .collect()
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
