//! Connection tracking's entries, over ctnetlink (linux/netfilter/nfnetlink_conntrack.h).
//!
//! The kernel no longer sees a bypassed flow, so we do for its entry what the packets would have
//! done, as Linux's flowtable does: keep it from expiring, and end it with the flow.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use netlink_packet_core::{NLA_F_NESTED, NLM_F_ACK};
use xlio_ring::Transport;

use crate::netlink::{Request, attribute, be32, family, find, ip, nested, octets, protocol, read};
use crate::{PrivateFd, RouteKey};

const SUBSYSTEM: u16 = 1 << 8;
/// Without `NLM_F_CREATE`, `IPCTNL_MSG_CT_NEW` changes an entry.
const CHANGE: u16 = SUBSYSTEM;
const GET: u16 = SUBSYSTEM | 1;

const TUPLE_ORIGINAL: u16 = 1;
const STATUS: u16 = 3;
const PROTOCOL_INFO: u16 = 4;
const HELPER: u16 = 5;
const TIMEOUT: u16 = 7;
const MARK: u16 = 8;
const ID: u16 = 12;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTOCOL: u16 = 2;
const PROTOCOL_NUMBER: u16 = 1;
const SOURCE_PORT: u16 = 2;
const DESTINATION_PORT: u16 = 3;
const INFO_TCP: u16 = 1;
const TCP_STATE: u16 = 1;
const TCP_FLAGS_ORIGINAL: u16 = 4;
const TCP_FLAGS_REPLY: u16 = 5;

// From linux/netfilter/nf_conntrack_tcp.h.
const TCP_ESTABLISHED: u8 = 3;
const TCP_TIME_WAIT: u8 = 7;
const TCP_BE_LIBERAL: u8 = 0x08;
const TCP_MAXACK_SET: u8 = 0x20;

// `IPS_*`, from linux/netfilter/nf_conntrack_common.h.
const EXPECTED: u32 = 1 << 0;
pub(super) const SEEN_REPLY: u32 = 1 << 1;
pub(super) const ASSURED: u32 = 1 << 2;
const NAT_MASK: u32 = 1 << 4 | 1 << 5;
const SEQ_ADJUST: u32 = 1 << 6;

const SYSCTLS: &str = "/proc/sys/net/netfilter";
/// How long, in seconds, a leased entry outlives whoever refreshes it.
const LEASE: u32 = 300;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Entry {
    /// Tells it from a later entry with the same addresses.
    pub id: u32,
    pub status: u32,
    pub mark: u32,
    /// Whether our end sent the first packet.
    pub began_here: bool,
    has_helper: bool,
    /// Whether it is of TCP, and has seen a FIN or a reset.
    is_closing: bool,
}

impl Entry {
    /// What a survey assumes of every flow.
    pub const ESTABLISHED: Self = Self {
        id: 0,
        status: SEEN_REPLY | ASSURED,
        mark: 0,
        began_here: true,
        has_helper: false,
        is_closing: false,
    };

    /// What a peer's first packet would make.
    pub const BEGUN_BY_PEER: Self = Self {
        status: 0,
        began_here: false,
        ..Self::ESTABLISHED
    };

    pub fn has_seen_reply(&self) -> bool {
        self.status & SEEN_REPLY != 0
    }

    pub fn is_translated(&self) -> bool {
        self.status & NAT_MASK != 0
    }

    /// Whether a helper, such as FTP's, or a SYN proxy works on its packets.
    pub fn needs_its_packets(&self) -> bool {
        self.has_helper || self.status & (EXPECTED | SEQ_ADJUST) != 0
    }
}

/// The host's timeouts, in seconds.
#[derive(Clone, Copy)]
pub(super) struct Timeouts {
    tcp_established: u32,
    tcp_time_wait: u32,
    udp: u32,
    udp_stream: u32,
}

impl Timeouts {
    pub fn read() -> io::Result<Self> {
        let read = |name: &str| {
            let text = std::fs::read_to_string(format!("{SYSCTLS}/nf_conntrack_{name}"))?;
            text.trim().parse().map_err(io::Error::other)
        };
        Ok(Self {
            tcp_established: read("tcp_timeout_established")?,
            tcp_time_wait: read("tcp_timeout_time_wait")?,
            udp: read("udp_timeout")?,
            udp_stream: read("udp_timeout_stream")?,
        })
    }

    /// For an entry that would stay established for days if we were killed.
    pub fn leased(self) -> Self {
        Self {
            tcp_established: self.tcp_established.min(LEASE),
            ..self
        }
    }
}

/// Whether the conntrack module is loaded. Asking over netlink would load it.
pub(super) fn is_loaded() -> bool {
    std::fs::metadata(format!("{SYSCTLS}/nf_conntrack_max")).is_ok()
}

fn address_attribute(source: SocketAddr) -> u16 {
    if source.is_ipv4() { 1 } else { 3 }
}

/// The kernel finds an entry by the tuple of either direction.
fn request(kind: u16, flags: u16, key: &RouteKey) -> Request {
    let source = address_attribute(key.local);
    let addresses = [
        attribute(source, &octets(key.local.ip())),
        attribute(source + 1, &octets(key.remote.ip())),
    ];
    let ports = [
        attribute(PROTOCOL_NUMBER, &[protocol(key.transport)]),
        attribute(SOURCE_PORT, &key.local.port().to_be_bytes()),
        attribute(DESTINATION_PORT, &key.remote.port().to_be_bytes()),
    ];
    let tuple = [nested(TUPLE_IP, &addresses), nested(TUPLE_PROTOCOL, &ports)].concat();
    Request::new(kind, flags, &[family(key.local.ip()), 0, 0, 0])
        .with(TUPLE_ORIGINAL | NLA_F_NESTED, &tuple[..])
}

pub(super) fn find_entry(socket: &PrivateFd, key: &RouteKey) -> io::Result<Option<Entry>> {
    let mut entry = None;
    match request(GET, 0, key).ask(socket, |body| entry = parse(body, key.local)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
        Ok(()) => Ok(Some(entry.ok_or(io::ErrorKind::InvalidData)?)),
    }
}

fn parse(body: &[u8], local: SocketAddr) -> Option<Entry> {
    let entry = body.get(4..)?;
    let tuple = find(entry, TUPLE_ORIGINAL)?;
    let source = SocketAddr::new(
        ip(find(find(tuple, TUPLE_IP)?, address_attribute(local))?)?,
        u16::from_be_bytes(read(find(find(tuple, TUPLE_PROTOCOL)?, SOURCE_PORT)?)?),
    );
    let tcp = find(entry, PROTOCOL_INFO).and_then(|info| find(info, INFO_TCP));
    let state = tcp.and_then(|tcp| read::<u8>(find(tcp, TCP_STATE)?));
    Some(Entry {
        is_closing: state.is_some_and(|state| state > TCP_ESTABLISHED),
        id: be32(entry, ID)?,
        status: be32(entry, STATUS)?,
        mark: be32(entry, MARK).unwrap_or(0),
        began_here: source == local,
        has_helper: find(entry, HELPER).is_some(),
    })
}

/// Restarts an entry's timer, and says how long that now runs.
///
/// A TCP entry stops checking windows, since the sequence numbers will have moved on by the time
/// that it sees the connection again. Shared memory leaves them alone.
pub(super) fn refresh(
    socket: &PrivateFd,
    flow: &super::Request,
    entry: &Entry,
    timeouts: &Timeouts,
) -> io::Result<Duration> {
    let key = &flow.key;
    let mut change = request(CHANGE, NLM_F_ACK, key);
    let seconds = if key.transport == Transport::Tcp {
        let flags_and_mask = [TCP_BE_LIBERAL, TCP_BE_LIBERAL | TCP_MAXACK_SET];
        let tcp = [
            attribute(TCP_FLAGS_ORIGINAL, &flags_and_mask),
            attribute(TCP_FLAGS_REPLY, &flags_and_mask),
        ];
        if !flow.is_same_host() {
            change = change.with(PROTOCOL_INFO | NLA_F_NESTED, &nested(INFO_TCP, &tcp)[..]);
        }
        match entry.is_closing {
            true => timeouts.tcp_time_wait,
            false => timeouts.tcp_established,
        }
    } else if entry.has_seen_reply() {
        // A full table evicts entries that are not assured.
        change = change.with(STATUS, &(entry.status | ASSURED).to_be_bytes());
        timeouts.udp_stream
    } else {
        timeouts.udp
    };
    (change.with(TIMEOUT, &seconds.to_be_bytes())).ask(socket, |_| ())?;
    Ok(Duration::from_secs(seconds.into()))
}

/// Gives the entry of a TCP connection that goes on the host's whole timeout.
pub(super) fn end_lease(
    socket: &PrivateFd,
    key: &RouteKey,
    entry: &Entry,
    timeouts: &Timeouts,
) -> io::Result<()> {
    if entry.is_closing {
        return Ok(());
    }
    request(CHANGE, NLM_F_ACK, key)
        .with(TIMEOUT, &timeouts.tcp_established.to_be_bytes())
        .ask(socket, |_| ())
}

/// Puts the entry of a TCP connection that has ended in TIME-WAIT, as its last segments would have.
pub(super) fn end(socket: &PrivateFd, key: &RouteKey, timeouts: &Timeouts) -> io::Result<()> {
    let tcp = nested(INFO_TCP, &[attribute(TCP_STATE, &[TCP_TIME_WAIT])]);
    request(CHANGE, NLM_F_ACK, key)
        .with(PROTOCOL_INFO | NLA_F_NESTED, &tcp[..])
        .with(TIMEOUT, &timeouts.tcp_time_wait.to_be_bytes())
        .ask(socket, |_| ())
}
