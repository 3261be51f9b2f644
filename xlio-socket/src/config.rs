//! A socket's options as all data paths see them. The shadow stores most; the rest are kept here.

use std::cell::RefCell;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, SocketAddr};
use std::sync::LazyLock;

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET, c_int};
use xlio_engine::{PathOptions, SocketOption, extensions};
use xlio_host::{RouteKey, Shadow, canonical};
use xlio_netstack::Congestion;
use xlio_ring::Transport;

use crate::workers::Claim;
use crate::{Options, Reason};

static FLOW_LABELS: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// What the program has done or asked for that cannot be read back from the shadow.
#[derive(Clone, Default)]
pub(crate) struct SocketConfig {
    pub(crate) accepted: bool,
    /// It is from before the `fork` that made this process.
    pub(crate) is_from_parent: bool,
    /// Another process may have given it options.
    pub(crate) is_of_unknown_origin: bool,
    /// An option that it was given, and that only the kernel implements.
    pub(crate) unsupported: Option<SocketOption>,
    /// The program has waited for it through us.
    pub(crate) polled: bool,
    /// A negative `SO_SNDTIMEO` or `SO_RCVTIMEO` means not to wait, yet reads back as no limit.
    pub(crate) never_waits_to_send: bool,
    pub(crate) never_waits_to_receive: bool,
    /// `TCP_CONGESTION`, and whether we have that one. Otherwise the kernel's default gives way to ours.
    pub(crate) congestion: Option<Option<Congestion>>,
    pub(crate) chosen_hop_limits: ChosenHopLimits,
    pub(crate) vlan: Option<u16>,
    /// Connections with the same one get the same worker.
    pub(crate) affinity: Option<u32>,
    /// The worker whose ring is opening, or making its steering rule.
    pub(crate) awaited_worker: RefCell<Option<Claim>>,
    /// How often it has followed its thread to another engine.
    pub(crate) moves: u32,
    /// Its sends and receives before it came to its present path.
    pub(crate) earlier_calls: u32,
    /// Whether to accelerate it when no rule says, instead of the runtime's default.
    pub(crate) default: Option<bool>,
    /// `IP_MULTICAST_IF` by index.
    pub(crate) multicast_interface: u32,
    /// It has read datagrams from an engine, on an earlier stay there.
    pub(crate) has_received_datagrams: bool,
    /// Every group that it has tried to join.
    pub(crate) groups: Vec<IpAddr>,
}

/// Whether the program has set `IP_TTL` and `IPV6_UNICAST_HOPS`. Otherwise they read back as the
/// host's default, which gives way to a route's own limit.
#[derive(Clone, Copy, Default)]
pub(crate) struct ChosenHopLimits {
    pub(crate) v4: bool,
    pub(crate) v6: bool,
}

impl SocketConfig {
    /// For a socket that has come from another process.
    pub(crate) fn of_unknown_origin(shadow: Shadow<'_>, transport: Transport) -> Self {
        let is_tcp = transport == Transport::Tcp;
        let congestion = is_tcp.then(|| shadow.chosen_congestion()).flatten();
        Self {
            is_of_unknown_origin: true,
            accepted: is_tcp && shadow.was_accepted(),
            congestion: congestion.map(|name| extensions::congestion(&name)),
            // No route has this one, so the kernel sends its multicast until the program chooses again.
            multicast_interface: u32::MAX,
            ..Self::default()
        }
    }

    pub(crate) fn accelerates(&self, options: &Options) -> bool {
        self.default.unwrap_or(options.accelerate)
    }
}

/// The `SOL_SOCKET` options that TCP and UDP alike may have outside the kernel.
pub(crate) fn is_common_option(name: c_int) -> bool {
    use libc::*;
    matches!(
        name,
        SO_REUSEADDR
            | SO_REUSEPORT
            | SO_KEEPALIVE
            | SO_LINGER
            | SO_SNDBUF
            | SO_RCVBUF
            | SO_SNDBUFFORCE
            | SO_RCVBUFFORCE
            | SO_RCVLOWAT
            | SO_RCVTIMEO
            | SO_SNDTIMEO
            | SO_BINDTODEVICE
            | SO_BINDTOIFINDEX
            | SO_MARK
            | SO_PRIORITY
            | SO_BROADCAST
            | SO_BUSY_POLL
            | SO_INCOMING_CPU
            | SO_DEBUG
            | SO_ATTACH_REUSEPORT_CBPF
            | SO_ATTACH_REUSEPORT_EBPF
    )
}

/// Refuses a socket on which one of these options is on.
pub(crate) fn refuse_options(shadow: Shadow<'_>, options: &[(c_int, c_int)]) -> Result<(), Reason> {
    let is_on = |&&(level, name): &&(c_int, c_int)| {
        let mut value = [0; 40];
        shadow.get_bytes(level, name, &mut value).is_ok() && value != [0; 40]
    };
    match options.iter().find(is_on) {
        Some(&(level, name)) => Err(Reason::UnsupportedOption(SocketOption(level, name))),
        None => Ok(()),
    }
}

/// What the kernel's routing sees of a socket that sends from `local` to `remote`.
pub(crate) fn route_key(
    shadow: Shadow<'_>,
    transport: Transport,
    local: SocketAddr,
    remote: SocketAddr,
) -> RouteKey {
    let mut key = RouteKey::new(transport, canonical(local), canonical(remote));
    let tos = if key.remote.is_ipv4() {
        shadow.int(IPPROTO_IP, libc::IP_TOS)
    } else {
        shadow.int(IPPROTO_IPV6, libc::IPV6_TCLASS)
    };
    key.tos = tos.unwrap_or(0) as u8;
    key.interface = shadow.get(SOL_SOCKET, libc::SO_BINDTOIFINDEX).unwrap_or(0);
    key.mark = shadow.get(SOL_SOCKET, libc::SO_MARK).unwrap_or(0);
    key.uid = rustix::fs::fstat(shadow).ok().map(|stat| stat.st_uid);
    key
}

/// What a socket's options say about the frames that it sends by this key.
pub(crate) fn path_options(
    shadow: Shadow<'_>,
    key: &RouteKey,
    chosen: ChosenHopLimits,
    options: &Options,
) -> PathOptions {
    let (level, name) = match (key.remote.is_ipv4(), key.remote.ip().is_multicast()) {
        (true, false) => (IPPROTO_IP, libc::IP_TTL),
        (true, true) => (IPPROTO_IP, libc::IP_MULTICAST_TTL),
        (false, false) => (IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS),
        (false, true) => (IPPROTO_IPV6, libc::IPV6_MULTICAST_HOPS),
    };
    let hop_limit = shadow.int(level, name).ok().map(|limit| limit as u8);
    let is_v4 = key.remote.is_ipv4();
    let is_chosen = key.remote.ip().is_multicast() || if is_v4 { chosen.v4 } else { chosen.v6 };
    // RFC 6437 section 3: it is the same throughout a flow, and hard to guess.
    let flow_label = (!is_v4 && shadow.flag(IPPROTO_IPV6, libc::IPV6_AUTOFLOWLABEL))
        .then(|| FLOW_LABELS.hash_one((key.local, key.remote)) as u32 % 0xf_ffff + 1);
    let discovery = (is_v4 && key.transport == Transport::Tcp)
        .then(|| shadow.int(IPPROTO_IP, libc::IP_MTU_DISCOVER).ok());
    PathOptions {
        hop_limit: hop_limit.filter(|_| is_chosen),
        default_hop_limit: hop_limit,
        flow_label: flow_label.unwrap_or(0),
        dont_fragment: (discovery
            .flatten()
            .filter(|&it| it != libc::IP_PMTUDISC_WANT))
        .map(|it| matches!(it, libc::IP_PMTUDISC_DO | libc::IP_PMTUDISC_PROBE)),
        traffic_class: key.tos,
        vlan: None,
        mtu: options.mtu,
    }
}
