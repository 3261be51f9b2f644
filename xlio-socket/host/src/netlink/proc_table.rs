//! The other end of a connection within this host, for a process that may not open netlink sockets.
//!
//! `/proc/net/tcp` lists the same sockets as sock_diag(7), but only all at once, which takes a
//! millisecond or more. So one reading serves every connection that it shows, and readings are rationed.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::LocalPeer;
use crate::route_probe::RouteProbe;
use crate::sync::lock;
use crate::tcp_info::ESTABLISHED;
use crate::{Shadow, canonical, clock};

/// A reading is made up for by a pause this many times as long as it took.
const PAUSE_FACTOR: u32 = 10;
/// Readings that may follow each other at once. Pairing one connection takes three.
const BURST: u32 = 4;
/// Quick readings may go on for this long. Many busy connections take more, since each hides some of their timers.
const BURST_TIME: Duration = Duration::from_millis(60);
/// From `USER_HZ`.
const TICK: Duration = Duration::from_millis(10);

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
    /// What is left of its keepalive timer, which is zero only without one. `None` while it waits for an acknowledgement
    /// or a window, since that timer then shows instead.
    pub keepalive: Option<Duration>,
}

impl ProcSocket {
    /// `None` for the heading.
    pub fn parse(line: &str) -> Option<Self> {
        let mut fields = line.split_ascii_whitespace();
        Some(Self {
            local: address(fields.nth(1)?)?,
            remote: address(fields.next()?)?,
            state: u8::from_str_radix(fields.next()?, 16).ok()?,
            keepalive: match fields.nth(1)?.split_once(':')? {
                ("00", _) => Some(Duration::ZERO),
                ("02", ticks) => Some(TICK * u32::from_str_radix(ticks, 16).ok()?.max(1)),
                _ => None,
            },
            uid: fields.nth(1)?.parse().ok()?,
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

/// The sockets of one table, by their own and their peers' addresses.
type Sockets = BTreeMap<[SocketAddr; 2], ProcSocket>;

fn read_table(name: &str) -> io::Result<Sockets> {
    const PAGE: usize = 4096;
    /// Linux gives as many lines as fit into a page, so a read that is shorter than this is the last.
    const FULL_READ: usize = PAGE - 256;
    let mut file = File::open(format!("/proc/thread-self/net/{name}"))?;
    let (mut text, mut page) = (Vec::new(), vec![0; PAGE]);
    // A read at the end of the file would walk the kernel's whole hash table once more.
    loop {
        let len = file.read(&mut page)?;
        text.extend_from_slice(&page[..len]);
        if len < FULL_READ {
            break;
        }
    }
    let text = String::from_utf8_lossy(&text);
    let sockets = text.lines().filter_map(ProcSocket::parse);
    Ok((sockets.map(|it| ([it.local, it.remote].map(canonical), it))).collect())
}

/// Each socket's other end, from as few tables as show both ends of all `wanted` connections.
fn read_peers(wanted: &[Key]) -> io::Result<BTreeMap<Key, Option<ProcSocket>>> {
    let has_both_ends = |sockets: &Sockets, it: &Key| {
        sockets.contains_key(&[it.local, it.remote]) && sockets.contains_key(&[it.remote, it.local])
    };
    let mut sockets = read_table("tcp").map_err(|_| {
        io::Error::other("the process can neither open netlink sockets nor read /proc/net/tcp")
    })?;
    let reads_all = !wanted.iter().all(|it| has_both_ends(&sockets, it));
    if reads_all {
        // A kernel without IPv6 lacks it.
        sockets.append(&mut read_table("tcp6").unwrap_or_default());
    }
    let peers = sockets.iter().map(|(&[local, remote], it)| {
        let key = Key {
            local,
            remote,
            inode: it.inode,
        };
        (key, sockets.get(&[remote, local]).copied())
    });
    // The other end of an IPv4 connection may be an IPv6 socket.
    Ok((peers.filter(|(_, peer)| reads_all || peer.is_some())).collect())
}

/// Names a socket. Its addresses may have been another's when the table was read, and inode numbers repeat.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    local: SocketAddr,
    remote: SocketAddr,
    inode: u64,
}

impl Key {
    fn of(shadow: Shadow<'_>) -> io::Result<Self> {
        // The table shows neither scopes nor flow labels.
        let bare = |it: SocketAddr| canonical(SocketAddr::new(it.ip(), it.port()));
        Ok(Self {
            local: bare(shadow.local()?),
            remote: bare(shadow.remote()?),
            inode: rustix::fs::fstat(shadow)?.st_ino,
        })
    }
}

/// Lasts until its socket has seen what it waits for, or is closed.
struct TimerWatch {
    /// Only a hint, since the program may have closed it.
    number: RawFd,
    /// The peer as of the last reading in which its timer showed, and when that began.
    seen: Option<(ProcSocket, Instant)>,
}

impl TimerWatch {
    /// The peer's timer shows only when we have acknowledged its bytes, which Linux does on request once they
    /// are read. False if the socket has gone.
    fn acknowledge(&self, key: Key) -> bool {
        // SAFETY: a number that is no longer this socket's fails the check.
        let shadow = Shadow(unsafe { BorrowedFd::borrow_raw(self.number) });
        Key::of(shadow).is_ok_and(|found| found == key)
            && (shadow.set(libc::IPPROTO_TCP, libc::TCP_QUICKACK, &1)).is_ok()
    }
}

struct Reading {
    /// Each socket's other end.
    peers: BTreeMap<Key, Option<ProcSocket>>,
    /// The sockets that wait to see their peer's keepalive timer.
    watches: BTreeMap<Key, TimerWatch>,
    /// When this and all earlier readings will have been made up for.
    repaid: Instant,
    next: Instant,
}

impl Reading {
    fn take(mut last: Option<&mut Self>, asking: Key) -> io::Result<Self> {
        let watches = last.as_mut().map(|it| std::mem::take(&mut it.watches));
        let mut watches = watches.unwrap_or_default();
        watches.retain(|&key, watch| watch.acknowledge(key));
        let began = Instant::now();
        let wanted: Vec<_> = watches.keys().copied().chain([asking]).collect();
        let (peers, cost) = clock::cost_of(|| read_peers(&wanted));
        let peers = peers?;
        let repaid = last.map_or(began, |it| it.repaid.max(began)) + cost * PAUSE_FACTOR;
        let credit = (cost * BURST).max(BURST_TIME) * PAUSE_FACTOR;
        for (key, watch) in &mut watches {
            let shown = (peers.get(key).copied().flatten()).filter(|it| it.keepalive.is_some());
            watch.seen = shown.map(|it| (it, began)).or(watch.seen);
        }
        Ok(Self {
            peers,
            watches,
            repaid,
            next: repaid.checked_sub(credit).unwrap_or(began),
        })
    }

    /// The table changes while it is read, so a socket that is missing may be there at the next try.
    fn peer_of(&self, key: Key) -> Option<ProcSocket> {
        (*self.peers.get(&key)?).filter(|it| it.inode != 0)
    }

    fn is_due(last: Option<&Self>) -> bool {
        last.is_none_or(|it| it.next <= Instant::now())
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

    /// The peer, if `/proc/net/tcp` as read after `since` shows its keepalive timer and that it passes `test`.
    /// Otherwise the next readings look for it too, whichever socket they are taken for. The first call takes
    /// none, so that connections which come together share one.
    pub fn peer_in_proc(
        self,
        since: Instant,
        test: impl Fn(&LocalPeer) -> bool,
    ) -> io::Result<Option<LocalPeer>> {
        let (key, mut last) = (Key::of(self)?, lock(&LAST));
        let reading = match &mut *last {
            Some(reading) => reading,
            none => none.insert(Reading::take(None, key)?),
        };
        let find = |reading: &mut Reading| {
            let number = self.0.as_raw_fd();
            let watch = (reading.watches.entry(key)).or_insert(TimerWatch { number, seen: None });
            watch.number = number;
            let (peer, _) = watch.seen.filter(|&(_, began)| began > since)?;
            let peer = Some(describe(self, Some(peer))).filter(&test)?;
            reading.watches.remove(&key).map(|_| peer)
        };
        let is_first_call = !reading.watches.contains_key(&key);
        let found = find(reading);
        if found.is_some()
            || is_first_call
            || !Reading::is_due(Some(reading))
            || rustix::io::ioctl_fionread(self)? > 0
        {
            return Ok(found);
        }
        *reading = Reading::take(Some(reading), key)?;
        Ok(find(reading))
    }
}

/// Until the next reading is due, the peer seems not to be accepted yet.
fn local_peer(shadow: Shadow<'_>) -> io::Result<Option<LocalPeer>> {
    if !RouteProbe::default().is_local(shadow.remote()?) {
        return Ok(None);
    }
    let key = Key::of(shadow)?;
    let mut last = lock(&LAST);
    let find = |reading: &Reading| reading.peer_of(key);
    if last.as_ref().and_then(find).is_none() && Reading::is_due(last.as_ref()) {
        *last = Some(Reading::take(last.as_mut(), key)?);
    }
    let peer = last.as_ref().and_then(find);
    let is_missing = last
        .as_ref()
        .is_some_and(|it| it.peers.get(&key) == Some(&None));
    if is_missing && let Some(reading) = last.as_mut() {
        // Its address is this host's, but was translated.
        reading.peers.remove(&key);
        return Ok(None);
    }
    Ok(Some(describe(shadow, peer)))
}

fn describe(shadow: Shadow<'_>, peer: Option<ProcSocket>) -> LocalPeer {
    // The table has no buffer sizes. Most ends have the same.
    let size = |name| shadow.get(libc::SOL_SOCKET, name).unwrap_or(0);
    LocalPeer {
        cookie: 0,
        uid: peer.map(|it| it.uid),
        inode: peer.map_or(0, |it| it.inode),
        established: peer.is_some_and(|it| it.state == ESTABLISHED),
        receive_buffer: size(libc::SO_RCVBUF),
        send_buffer: size(libc::SO_SNDBUF),
        options: None,
        keepalive: peer.and_then(|it| it.keepalive),
    }
}

#[test]
fn it_finds_the_peer_that_netlink_finds() -> io::Result<()> {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;
    for (listens, connects) in [
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.0.2", "::ffff:127.0.0.2"),
        ("::ffff:127.0.0.3", "127.0.0.3"),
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

#[test]
fn a_table_of_several_pages_is_read_whole() -> io::Result<()> {
    use std::net::{TcpListener, TcpStream};
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let server = listener.local_addr()?;
    let clients: Vec<_> = (0..60).map(|_| TcpStream::connect(server)).collect();
    for client in &clients {
        let ends = [client.as_ref().unwrap().local_addr()?, server];
        // A line may be skipped while other sockets come and go.
        assert!((0..5).any(|_| read_table("tcp").unwrap().contains_key(&ends)));
    }
    Ok(())
}
