//! The kernel's table of sockets (sock_diag(7)): the other end of a connection within this host,
//! and a socket's cgroup.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use netlink_packet_core::NLM_F_DUMP;
use rustix::net::netlink;
use xlio_ring::Transport;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Request, RouteKey, family, find, open, padded, protocol, read};
use crate::tcp_info::{ESTABLISHED, LISTEN};
use crate::{KernelTcpInfo, PrivateFd, Shadow, canonical};

pub(super) const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_INFO: u16 = 2;
const INET_DIAG_TOS: u16 = 5;
const INET_DIAG_TCLASS: u16 = 6;
const INET_DIAG_SKMEMINFO: u16 = 7;
const INET_DIAG_MARK: u16 = 15;
/// It comes with `INET_DIAG_TCLASS`, and is `SO_PRIORITY` unless a cgroup gives the socket a class.
const INET_DIAG_CLASS_ID: u16 = 17;
const INET_DIAG_CGROUP_ID: u16 = 21;
const INET_DIAG_SOCKOPT: u16 = 22;

/// `struct inet_diag_sockid`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketId {
    ports: [u16; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

/// `struct inet_diag_req_v2`.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
struct Question {
    family: u8,
    protocol: u8,
    extensions: u8,
    padding: u8,
    states: u32,
    id: SocketId,
}

/// `struct inet_diag_msg`.
#[derive(FromBytes)]
#[repr(C)]
struct Answer {
    family: u8,
    state: u8,
    timer: u16,
    id: SocketId,
    expires_and_queues: [u32; 3],
    uid: u32,
    inode: u32,
}

impl Question {
    /// About the socket that would receive a packet from `key.remote` to `key.local`.
    fn new(key: &RouteKey) -> Self {
        // For historical reasons, UDP takes the two ends the other way round.
        let ends = match key.transport {
            Transport::Tcp => [key.local, key.remote],
            Transport::Udp => [key.remote, key.local],
        };
        Self {
            family: family(key.local.ip()),
            protocol: protocol(key.transport),
            extensions: 1 << (INET_DIAG_SKMEMINFO - 1),
            padding: 0,
            states: u32::MAX,
            id: SocketId {
                ports: ends.map(|end| end.port().to_be()),
                addresses: ends.map(|end| padded(end.ip())),
                interface: key.interface,
                cookie: [u32::MAX; 2],
            },
        }
    }

    /// Shows `each` the sockets that were found, and their attributes.
    fn ask(
        &self,
        socket: impl AsFd,
        flags: u16,
        mut each: impl FnMut(Answer, &[u8]),
    ) -> io::Result<()> {
        let asked = Request::new(SOCK_DIAG_BY_FAMILY, flags, self).ask(socket, |body| {
            if let Ok((answer, attributes)) = Answer::read_from_prefix(body) {
                each(answer, attributes);
            }
        });
        match asked {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            asked => asked,
        }
    }
}

impl Answer {
    fn cookie(&self) -> u64 {
        u64::from(self.id.cookie[1]) << 32 | u64::from(self.id.cookie[0])
    }
}

fn options(attributes: &[u8]) -> Option<u16> {
    (find(attributes, INET_DIAG_SOCKOPT).and_then(read)).map(u16::from_le_bytes)
}

/// A TCP socket in this network namespace that is connected to one of ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LocalPeer {
    /// Its `SO_COOKIE`, or 0 for a process that may not use netlink.
    pub cookie: u64,
    /// Its owner, once it has been accepted.
    pub uid: Option<u32>,
    /// The number of its inode, or 0 until it has been accepted.
    pub inode: u64,
    /// Whether neither end has begun to close.
    pub established: bool,
    /// Its `SO_RCVBUF`.
    pub receive_buffer: u32,
    /// Its `SO_SNDBUF`.
    pub send_buffer: u32,
    /// The bits of its `struct inet_diag_sockopt`, or `None` for a process that may not use netlink.
    pub options: Option<u16>,
    /// For such a process instead: its [`ProcSocket::keepalive`](super::ProcSocket::keepalive).
    pub keepalive: Option<std::time::Duration>,
}

/// Where a UDP socket is bound.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UdpBinding {
    /// In the socket's own family.
    pub(crate) local: SocketAddr,
    pub(crate) is_connected: bool,
}

/// The cookie of the socket that would get a unicast datagram from `key.remote`, on this processor.
pub(crate) fn udp_receiver(key: &RouteKey) -> io::Result<Option<u64>> {
    let (socket, mut cookie) = (open(Some(netlink::SOCK_DIAG))?, None);
    Question::new(key).ask(socket, 0, |answer, _| cookie = Some(answer.cookie()))?;
    Ok(cookie)
}

impl Shadow<'_> {
    /// The other UDP sockets that are bound to its port.
    pub(crate) fn others_on_udp_port(self) -> io::Result<Vec<UdpBinding>> {
        let (local, cookie, mut others) = (self.local()?, self.cookie()?, Vec::new());
        let mut question = Question::new(&RouteKey::new(Transport::Udp, local, local));
        question.id.ports[1] = 0;
        let socket = open(Some(netlink::SOCK_DIAG))?;
        for family in [libc::AF_INET as u8, libc::AF_INET6 as u8] {
            Question { family, ..question }.ask(&socket, NLM_F_DUMP, |answer, _| {
                let ip = match answer.id.addresses[0] {
                    [a, b, c, d, ..] if family == libc::AF_INET as u8 => [a, b, c, d].into(),
                    octets => octets.into(),
                };
                others.extend((answer.cookie() != cookie).then_some(UdpBinding {
                    local: SocketAddr::new(ip, local.port()),
                    is_connected: answer.id.ports[1] != 0,
                }));
            })?;
        }
        Ok(others)
    }

    /// [`local_peer`](Self::local_peer) through netlink.
    pub(super) fn listed_peer(self) -> io::Result<Option<LocalPeer>> {
        let remote = self.remote()?;
        let mut key = RouteKey::new(Transport::Tcp, canonical(remote), canonical(self.local()?));
        if let SocketAddr::V6(remote) = remote {
            key.interface = remote.scope_id();
        }
        let mut peer = None;
        Question::new(&key).ask(open(Some(netlink::SOCK_DIAG))?, 0, |answer, attributes| {
            let memory = find(attributes, INET_DIAG_SKMEMINFO).and_then(read::<[u32; 4]>);
            let size = |index: libc::c_int| memory.map_or(u32::MAX, |it| it[index as usize]);
            // With no such connection the kernel answers with a wildcard listener on the port.
            peer = (answer.id.ports[1] != 0).then(|| LocalPeer {
                cookie: answer.cookie(),
                uid: (answer.inode != 0).then_some(answer.uid),
                inode: answer.inode.into(),
                established: answer.state == ESTABLISHED,
                receive_buffer: size(libc::SK_MEMINFO_RCVBUF),
                send_buffer: size(libc::SK_MEMINFO_SNDBUF),
                options: options(attributes),
                keepalive: None,
            });
        })?;
        Ok(peer)
    }
}

/// An established TCP socket, which may be another process's.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ListedSocket {
    /// What routing sees of it. The mark shows only with CAP_NET_ADMIN.
    pub key: RouteKey,
    /// Its `SO_COOKIE`.
    pub cookie: u64,
    /// The number of its inode.
    pub inode: u64,
    /// Its `SO_PRIORITY`.
    pub priority: u32,
    /// The bits of its `struct inet_diag_sockopt`.
    pub options: Option<u16>,
    /// Its `TCP_INFO`.
    pub info: KernelTcpInfo,
}

/// A view of one network namespace's sockets.
#[derive(Debug)]
pub struct Sockets(PrivateFd);

impl Sockets {
    /// The view of the calling thread's namespace.
    pub fn open() -> io::Result<Self> {
        PrivateFd::copy_of(open(Some(netlink::SOCK_DIAG))?).map(Self)
    }

    /// The established TCP socket with the addresses and the interface of `key`.
    pub fn established(&self, key: &RouteKey) -> io::Result<Option<ListedSocket>> {
        let mut question = Question::new(key);
        question.extensions =
            1 << (INET_DIAG_INFO - 1) | 1 << (INET_DIAG_TOS - 1) | 1 << (INET_DIAG_TCLASS - 1);
        let tos = match key.remote {
            SocketAddr::V4(_) => INET_DIAG_TOS,
            SocketAddr::V6(_) => INET_DIAG_TCLASS,
        };
        let mut found = None;
        question.ask(&self.0, 0, |answer, attributes| {
            let number = |kind| find(attributes, kind).and_then(read).unwrap_or(0);
            let info = find(attributes, INET_DIAG_INFO).and_then(read);
            let info = info.filter(|_| answer.state == ESTABLISHED);
            found = info.map(|info| ListedSocket {
                key: RouteKey {
                    interface: answer.id.interface,
                    mark: number(INET_DIAG_MARK),
                    uid: Some(answer.uid),
                    tos: find(attributes, tos).and_then(read).unwrap_or(0),
                    ..*key
                },
                cookie: answer.cookie(),
                inode: answer.inode.into(),
                priority: number(INET_DIAG_CLASS_ID),
                options: options(attributes),
                info,
            });
        })?;
        Ok(found)
    }

    /// The id of the cgroup of the socket with this cookie, which carries the flow `key`.
    pub(crate) fn cgroup(&self, key: &RouteKey, cookie: u64) -> Option<u64> {
        let ask = |question: Question, flags| {
            let mut found = None;
            let asked = question.ask(&self.0, flags, |answer, attributes| {
                if answer.cookie() == cookie {
                    found = find(attributes, INET_DIAG_CGROUP_ID).and_then(read);
                }
            });
            asked.ok().and(found)
        };
        let mut question = Question::new(key);
        ask(question, 0).or_else(|| {
            // Other sockets share its port, so list all that are there.
            question.id.ports = [key.local.port().to_be(), 0];
            if key.transport == Transport::Tcp {
                question.states = 1 << LISTEN;
            }
            // An IPv6 socket may carry IPv4.
            let family = libc::AF_INET6 as u8;
            ask(question, NLM_F_DUMP).or_else(|| ask(Question { family, ..question }, NLM_F_DUMP))
        })
    }
}
