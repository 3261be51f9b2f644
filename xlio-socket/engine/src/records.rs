//! Counters as records, for `xlio stats`.

use xlio_host::Host;
use xlio_netstack::TcpInfo;
use xlio_ring::Ring;
use xlio_stats::Record;

use crate::Engine;

/// Adds fields that have the names of the members that they come from.
macro_rules! copy {
    ($record:expr, $from:expr => $($field:ident)+) => {{
        let from = $from;
        $record$(.number(stringify!($field), from.$field))+
    }};
}

/// Adds a connection's counters.
pub fn connection(record: Record, info: &TcpInfo) -> Record {
    let sent = info.bytes_acked + u64::from(info.unacked.saturating_sub(info.unsent));
    let record = record
        .number("rx_bytes", info.bytes_received)
        .number("tx_bytes", sent)
        .number("rx_packets", info.segments_in)
        .number("tx_packets", info.segments_out)
        .number("rtt_usec", info.srtt.as_micros() as u64);
    copy!(record, info => retransmitted unread unacked mss cwnd snd_wnd rcv_wnd)
}

/// Adds the counters of an engine's pool, ring and stack.
pub fn engine<R: Ring, H: Host>(record: Record, engine: &Engine<R, H>) -> Record {
    let record = record.number("pool_bytes", engine.ring().pool().in_use() as u64);
    let record = copy!(record, engine.ring().stats() => rx_frames tx_frames rx_drops tx_drops);
    copy!(record, engine.stack().counters() =>
        coalesced malformed bad_checksum unsupported no_socket no_memory ring_full tx_dropped
        fragments_dropped reassembled udp_overflows tcp_rejected tcp_out_of_order tcp_retransmitted
        tcp_timeouts tcp_recoveries tcp_loss_probes tcp_undone listen_overflows syn_cookies)
}

/// An Ethernet address as `ip neighbour` shows it.
pub fn link_address(address: [u8; 6]) -> String {
    address.map(|byte| format!("{byte:02x}")).join(":")
}
