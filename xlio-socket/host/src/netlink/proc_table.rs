//! The other end of a connection within this host, for a process that may not open netlink sockets.
//!
//! `/proc/net/tcp` lists the same sockets as sock_diag(7), but only all at once, which takes a
//! millisecond or more. So one reading serves every connection that it shows, and readings are rationed.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;
use std::time::Instant;

use super::LocalPeer;
use crate::route_probe::RouteProbe;
use crate::sync::lock;
use crate::tcp_info::ESTABLISHED;
use crate::{Shadow, canonical, clock};

/// The next reading waits this many times as long as the last one took.
const PAUSE_FACTOR: u32 = 10;

static LAST: Mutex<Option<Reading>> = Mutex::new(None);

/// One line of `/proc/net/tcp`, `udp` or their IPv6 forms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcSocket {
    /// In the socket's own family.
    pub local: SocketAddr,
    /// Its port is 0 if the socket is not connected.
    pub remote: SocketAddr,
    /// One of Linux's `TCP_*` states.
    pub state: u8,
    /// Its owner.
    pub uid: u32,
    /// The number of its inode, or 0 if no process has it.
    pub inode: u64,
}

impl ProcSocket {
    /// `None` for the heading.
    pub fn parse(line: &str) -> Option<Self> {
        let mut fields = line.split_ascii_whitespace();
        Some(Self {
            local: address(fields.nth(1)?)?,
            remote: address(fields.next()?)?,
            state: u8::from_str_radix(fields.next()?, 16).ok()?,
            uid: fields.nth(3)?.parse().ok()?,
            inode: fields.nth(1)?.parse().ok()?,
        })
    }
}

/// Hexadecimal words in the host's byte order, and a port.
fn address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let word = |at| {
        Some(
            u32::from_str_radix(words.get(at..at + 8)?, 16)
                .ok()?
                .to_ne_bytes(),
        )
    };
    let ip = match words.len() {
        8 => IpAddr::from(word(0)?),
        _ => IpAddr::from(
            <[u8; 16]>::try_from([word(0)?, word(8)?, word(16)?, word(24)?].as_flattened()).ok()?,
        ),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

struct Reading {
    /// By the inode of each socket, its other end.
    peers: BTreeMap<u64, Option<ProcSocket>>,
    next: Instant,
}

impl Reading {
    fn take() -> io::Result<Self> {
        let read = |name| std::fs::read_to_string(format!("/proc/thread-self/net/{name}"));
        let ([ipv4, ipv6], cost) = clock::cost_of(|| ["tcp", "tcp6"].map(read));
        // A kernel without IPv6 lacks the second.
        let tables = [ipv4?, ipv6.unwrap_or_default()];
        let sockets = tables
            .iter()
            .flat_map(|it| it.lines())
            .filter_map(ProcSocket::parse);
        let by_ends: BTreeMap<_, _> = sockets
            .map(|it| ([it.local, it.remote].map(canonical), it))
            .collect();
        let peer = |(&[local, remote], it): (&[SocketAddr; 2], &ProcSocket)| {
            (it.inode, by_ends.get(&[remote, local]).copied())
        };
        Ok(Self {
            peers: by_ends.iter().map(peer).collect(),
            next: Instant::now() + cost * PAUSE_FACTOR,
        })
    }
}

impl Shadow<'_> {
    /// The socket at the other end, or `None` if that is on another host.
    pub fn local_peer(self) -> io::Result<Option<LocalPeer>> {
        match self.listed_peer() {
            Err(error) if super::is_denied(&error) => local_peer(self),
            listed => listed,
        }
    }
}

/// Until the next reading is due, the peer seems not to be accepted yet.
fn local_peer(shadow: Shadow<'_>) -> io::Result<Option<LocalPeer>> {
    if !RouteProbe::default().is_local(shadow.remote()?) {
        return Ok(None);
    }
    let inode = rustix::fs::fstat(shadow)?.st_ino;
    let mut last = lock(&LAST);
    // The table changes while it is read, so a socket that is missing may be there at the next try.
    let find = |reading: &Reading| {
        reading
            .peers
            .get(&inode)
            .copied()
            .flatten()
            .filter(|it| it.inode != 0)
    };
    let is_due = |reading: &Reading| find(reading).is_none() && reading.next <= Instant::now();
    if last.as_ref().is_none_or(is_due) {
        let reading = Reading::take().map_err(|_| {
            io::Error::other("the process can neither open netlink sockets nor read /proc/net/tcp")
        });
        *last = Some(reading?);
    }
    let peer = last.as_ref().and_then(find);
    let is_missing = last
        .as_ref()
        .is_some_and(|it| it.peers.get(&inode) == Some(&None));
    if is_missing && let Some(reading) = last.as_mut() {
        // Its address is this host's, but was translated.
        reading.peers.remove(&inode);
        return Ok(None);
    }
    // The table has no buffer sizes. Most ends have the same.
    let size = |name| shadow.get(libc::SOL_SOCKET, name).unwrap_or(0);
    Ok(Some(LocalPeer {
        cookie: 0,
        uid: peer.map(|it| it.uid),
        inode: peer.map_or(0, |it| it.inode),
        established: peer.is_some_and(|it| it.state == ESTABLISHED),
        receive_buffer: size(libc::SO_RCVBUF),
        send_buffer: size(libc::SO_SNDBUF),
        options: None,
    }))
}

#[test]
fn it_finds_the_peer_that_netlink_finds() -> io::Result<()> {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;
    for (listens, connects) in [
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.0.2", "::ffff:127.0.0.2"),
    ] {
        let listener = TcpListener::bind((listens, 0))?;
        let client = TcpStream::connect((connects, listener.local_addr()?.port()))?;
        let (_server, shadow) = (listener.accept()?, Shadow(client.as_fd()));
        let found = (0..10_000).find_map(|_| {
            std::thread::sleep(std::time::Duration::from_millis(1));
            local_peer(shadow).unwrap().filter(|it| it.established)
        });
        let identity = |it: LocalPeer| (it.uid, it.inode);
        assert_eq!(found.map(identity), shadow.local_peer()?.map(identity));
    }
    Ok(())
}
