//! Redelivering multicast to one of the sockets that share a port, when the others have had theirs.
//!
//! Linux gives multicast to all of them, but IPv4 tells multicast by a packet's route, not by its header. A
//! packet for the group that is routed to a local address goes to the one socket that suits it best, and
//! `SO_INCOMING_CPU` breaks a tie. IPv6 gives a datagram with no checksum only to sockets that have `UDP_NO_CHECK6_RX`.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::LazyLock;
use std::time::Duration;

use libc::{SO_INCOMING_CPU, SO_REUSEPORT, SOL_SOCKET, SOL_UDP, UDP_NO_CHECK6_RX, c_int};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use xlio_ring::Transport;

use crate::netlink::{UdpBinding, udp_receiver};
use crate::spare::BriefSocket;
use crate::{
    DatagramContents, LOOPBACK_INDEX, RouteKey, Routes, Shadow, canonical, inject, seccomp,
};

/// How long to wait for another socket's [`Preference`], in milliseconds. Anyone can pretend to have one.
const MOST_WAIT: u32 = 500;

/// The other UDP sockets on a socket's port.
#[derive(Debug)]
pub struct SharedPort {
    others: Vec<UdpBinding>,
    local: SocketAddr,
    is_connected: bool,
    is_choice_by_hash: bool,
}

impl SharedPort {
    /// Asks the kernel, unless the socket lets no other have its port.
    pub fn of(shadow: Shadow<'_>) -> io::Result<Self> {
        let is_shared =
            (shadow.flag(SOL_SOCKET, libc::SO_REUSEADDR)) || shadow.flag(SOL_SOCKET, SO_REUSEPORT);
        let others = is_shared.then(|| shadow.others_on_udp_port());
        Ok(Self {
            others: others.transpose()?.unwrap_or_default(),
            local: shadow.local()?,
            is_connected: shadow.remote().is_ok(),
            is_choice_by_hash: is_choice_by_hash(shadow),
        })
    }

    /// Whether a socket that comes later, and is made in the ordinary way, may be [in the way](Self::is_in_the_way).
    pub fn needs_watching(shadow: Shadow<'_>) -> bool {
        is_choice_by_hash(shadow)
    }

    fn hearers(&self, group: IpAddr) -> impl Iterator<Item = &UdpBinding> {
        self.others.iter().filter(move |other| {
            let ip = canonical(other.local).ip();
            ip == group || (ip.is_unspecified() && (other.local.is_ipv6() || group.is_ipv4()))
        })
    }

    /// Whether another socket may get the group's datagrams too.
    pub fn is_heard_by_others(&self, group: IpAddr) -> bool {
        self.hearers(group).next().is_some()
    }

    /// Whether another would keep them from being redelivered, as they are, to this socket alone.
    pub fn is_in_the_way(&self, group: IpAddr) -> bool {
        // The order of `__udp4_lib_lookup` and its `compute_score`.
        let rank = |local: SocketAddr, is_connected| {
            (
                canonical(local).ip() == group,
                is_connected,
                local.is_ipv4(),
            )
        };
        group.is_ipv4()
            && self.hearers(group).any(|other| {
                self.is_choice_by_hash
                    || rank(other.local, other.is_connected) > rank(self.local, self.is_connected)
            })
    }
}

/// Before Linux 6.2, `SO_REUSEPORT` pays no heed to `SO_INCOMING_CPU`.
fn is_choice_by_hash(shadow: Shadow<'_>) -> bool {
    shadow.flag(SOL_SOCKET, SO_REUSEPORT) && {
        let system = rustix::system::uname();
        let release = system.release().to_string_lossy();
        let version = release.split('.').take(2).map(|it| it.parse().unwrap_or(0));
        version.lt([6, 2])
    }
}

/// Has a socket win ties for its port, and take IPv6 with no checksum, until this is dropped.
#[derive(Debug)]
pub struct Preference<'a> {
    shadow: Shadow<'a>,
    before: c_int,
    /// Two sockets that had one at once might tie again, so they take turns at an abstract name.
    _turn: BriefSocket,
}

impl<'a> Preference<'a> {
    /// It may wait for another socket's to end.
    pub fn new(shadow: Shadow<'a>) -> io::Result<Self> {
        let name = format!("xlio-udp-port-{}", shadow.local()?.port());
        let name = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
        let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
        let turn = BriefSocket::open(|| {
            Ok(rustix::net::socket_with(
                family,
                kind,
                SocketFlags::CLOEXEC,
                None,
            )?)
        })?;
        for _ in (0..MOST_WAIT).take_while(|_| rustix::net::bind(&turn, &name).is_err()) {
            let _ = rustix::event::poll(&mut [], Duration::from_millis(1).try_into().ok().as_ref());
        }
        let before = shadow.int(SOL_SOCKET, SO_INCOMING_CPU)?;
        shadow.set(SOL_SOCKET, SO_INCOMING_CPU, &(sched_getcpu() as c_int))?;
        shadow.set(SOL_UDP, UDP_NO_CHECK6_RX, &1)?;
        Ok(Self {
            shadow,
            before,
            _turn: turn,
        })
    }
}

impl Drop for Preference<'_> {
    fn drop(&mut self) {
        let _ = self.shadow.set(SOL_SOCKET, SO_INCOMING_CPU, &self.before);
        // A socket on which the program set it is never adopted.
        let _ = self.shadow.set(SOL_UDP, UDP_NO_CHECK6_RX, &0);
    }
}

/// Keeps the thread on a socket's `SO_INCOMING_CPU`, and has the processors that it had before.
struct Pinned(CpuSet);

impl Pinned {
    fn for_socket(shadow: Shadow<'_>) -> Option<Self> {
        static IS_FATAL: LazyLock<bool> = LazyLock::new(seccomp::is_pinning_fatal);
        let cpu = usize::try_from(shadow.int(SOL_SOCKET, SO_INCOMING_CPU).ok()?).ok();
        let mut only = CpuSet::new();
        only.set(cpu.filter(|&cpu| cpu < CpuSet::MAX_CPU && !*IS_FATAL)?);
        let before = sched_getaffinity(None).ok()?;
        sched_setaffinity(None, &only).ok().map(|()| Self(before))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _ = sched_setaffinity(None, &self.0);
    }
}

/// Sends a group's datagram by the most faithful way on which the kernel says that `shadow` gets it.
pub(crate) fn redeliver(
    shadow: Shadow<'_>,
    from: SocketAddr,
    to: SocketAddr,
    interface: u32,
    contents: &DatagramContents,
) -> io::Result<()> {
    let (from, group) = (canonical(from), canonical(to));
    if group.is_ipv6() {
        return inject::datagram_without_checksum(from, to, interface, contents);
    }
    let loopback = IpAddr::from(Ipv4Addr::LOCALHOST);
    // It seems to arrive on the interface that has the address to which it is routed.
    let mut addresses = Routes::open()?.addresses()?.into_iter();
    let own = addresses.find(|(index, ip)| *index == interface && ip.is_ipv4());
    let routes = || own.into_iter().chain([(LOOPBACK_INDEX, loopback)]);
    let as_multicast = routes().map(|it| (it, group));
    let as_unicast = routes().map(|it| (it, SocketAddr::new(it.1, group.port())));
    let (cookie, _pinned) = (shadow.cookie()?, Pinned::for_socket(shadow));
    for ((interface, via), to) in as_multicast.chain(as_unicast) {
        let key = RouteKey {
            interface,
            ..RouteKey::new(Transport::Udp, to, from)
        };
        if udp_receiver(&key)? == Some(cookie) {
            return inject::datagram_via(from, to, via, contents);
        }
    }
    // UDP may repeat a datagram, so the others had better get it twice than this one not at all.
    inject::datagram(from, to, interface, contents)
}
