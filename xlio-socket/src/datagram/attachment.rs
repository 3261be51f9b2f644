//! A UDP socket's receive queue on one engine, and the filters that the kernel would apply there.

use std::io::IoSliceMut;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use xlio_engine::Usage;
use xlio_host::address::{self, field};
use xlio_host::{Link, RouteKey, Routes, Shadow};
use xlio_netstack::{Datagram, Readiness, RecvMode, UdpId, UdpStack};
use xlio_ring::{Flow, Transport};

use super::options::GROUP_OFFSET;
use crate::interface::{Interface, SocketEngine};

/// A longer source filter is left to the kernel.
const MAX_SOURCES: usize = 64;
const SOCKADDR_STORAGE: usize = 128;

/// A socket's receive queue on one engine.
pub(super) struct Attachment {
    pub(super) interface: &'static Interface,
    pub(super) index: u32,
    pub(super) id: UdpId,
    pub(super) token: usize,
    pub(super) flows: Vec<Flow>,
    /// Further flows, which the program still gets from the shadow, and the queue for the ring's copies of them.
    pub(super) listening: Vec<Flow>,
    pub(super) held: Option<UdpId>,
    pub(super) filters: Vec<SourceFilter>,
    /// What `IP_PKTINFO` gives as the local address of a multicast datagram.
    pub(super) primary: Option<IpAddr>,
    pub(super) martians: Martians,
    /// Which thread sends and receives through it.
    pub(super) usage: Usage,
    /// Whether its ring keeps unicast from the kernel.
    pub(super) is_exclusive: bool,
}

/// A datagram that has been taken out of an attachment's queue.
pub(super) struct Unread {
    pub(super) datagram: Datagram,
    pub(super) payload: Vec<u8>,
    pub(super) interface: u32,
    /// Whether the kernel got it too.
    pub(super) is_copied: bool,
}

impl Attachment {
    pub(super) fn is_for(&self, share: &Share) -> bool {
        self.interface.name_index() == share.interface.name_index()
    }

    /// Drops what the source filters refuse from the front of the queue.
    #[inline]
    pub(super) fn skip_refused(&self, engine: &mut SocketEngine) {
        self.skip_refused_in(engine, self.id);
    }

    #[inline]
    fn skip_refused_in(&self, engine: &mut SocketEngine, id: UdpId) {
        while !self.filters.is_empty()
            && let Some(next) = engine.stack_mut().udp_recv(id, &mut [], RecvMode::Peek)
            && self
                .filters
                .iter()
                .any(|filter| filter.refuses(next.destination.ip(), next.source.ip()))
        {
            engine.stack_mut().udp_recv(id, &mut [], RecvMode::Discard);
        }
    }

    /// Empties its queue.
    pub(super) fn take_queued(&self, engine: &mut SocketEngine, unread: &mut Vec<Unread>) {
        self.take_from(engine, self.id, unread);
    }

    /// The ring's copies so far of the flows that it listens to.
    pub(super) fn take_held(&self, engine: &mut SocketEngine) -> Vec<Unread> {
        let mut copies = Vec::new();
        if let Some(id) = self.held {
            engine.wait_for_frames();
            engine.drain();
            self.take_from(engine, id, &mut copies);
        }
        copies
    }

    fn take_from(&self, engine: &mut SocketEngine, id: UdpId, unread: &mut Vec<Unread>) {
        let next = || {
            self.skip_refused_in(engine, id);
            let mut payload = vec![0; engine.stack().udp_pending(id)?];
            let into = &mut [IoSliceMut::new(&mut payload)];
            let datagram = (engine.stack_mut()).udp_recv(id, into, RecvMode::Consume)?;
            Some(Unread {
                datagram,
                payload,
                interface: self.index,
                is_copied: self.is_copied(datagram.destination),
            })
        };
        unread.extend(std::iter::from_fn(next));
    }

    /// Puts those of `unread` that are its own back at the front of its queue.
    pub(super) fn put_back(&self, unread: &[Unread]) {
        let Some(mut engine) = self.interface.engine() else {
            return;
        };
        let mut later = Vec::new();
        self.take_queued(&mut engine, &mut later);
        for it in (unread.iter().chain(&later)).filter(|it| it.interface == self.index) {
            (engine.stack_mut()).udp_requeue(self.id, &it.datagram, &it.payload);
        }
    }

    /// Wakes those who wait for a datagram, since putting one back does not.
    pub(super) fn notify(&self) {
        if let Some(engine) = self.interface.engine()
            && let Some(owner) = engine.owners.get(self.token)
        {
            owner.notify(Readiness::READABLE);
        }
    }

    /// All the flows that its ring gets.
    pub(super) fn steered(&self) -> impl Iterator<Item = Flow> {
        self.flows.iter().chain(&self.listening).copied()
    }

    /// Whether datagrams to this address reach both the ring and the kernel.
    #[inline]
    pub(super) fn is_copied(&self, local: SocketAddr) -> bool {
        !self.is_exclusive || local.ip().is_multicast()
    }

    /// Its flows of that kind.
    pub(super) fn copied(&self) -> impl Iterator<Item = (u32, Flow)> {
        let flows = self.flows.iter().filter(|flow| self.is_copied(flow.local));
        flows.map(|&flow| (self.index, flow))
    }

    /// The multicast groups that it hears.
    pub(super) fn groups(&self) -> impl Iterator<Item = String> {
        let addresses = self.steered().map(|flow| flow.local.ip());
        addresses
            .filter(IpAddr::is_multicast)
            .map(|ip| ip.to_string())
    }
}

/// RFC 3678 section 3.
pub(super) struct SourceFilter {
    pub(super) group: IpAddr,
    pub(super) include: bool,
    pub(super) sources: Vec<IpAddr>,
}

impl SourceFilter {
    pub(super) fn refuses(&self, group: IpAddr, source: IpAddr) -> bool {
        group == self.group && self.sources.contains(&source) != self.include
    }

    /// The socket's membership of a group on an interface, if it has one.
    pub(super) fn read(shadow: Shadow<'_>, interface: u32, group: IpAddr) -> Option<Self> {
        // `struct group_filter`.
        const MODE: usize = GROUP_OFFSET + SOCKADDR_STORAGE;
        const SOURCES: usize = MODE + 8;
        let mut bytes = vec![0; SOURCES + MAX_SOURCES * SOCKADDR_STORAGE];
        let name = address::encode(SocketAddr::new(group, 0));
        bytes[..4].copy_from_slice(&interface.to_ne_bytes());
        bytes[GROUP_OFFSET..][..name.len()].copy_from_slice(&name);
        bytes[MODE + 4..SOURCES].copy_from_slice(&(MAX_SOURCES as u32).to_ne_bytes());
        let level = if group.is_ipv4() {
            libc::IPPROTO_IP
        } else {
            libc::IPPROTO_IPV6
        };
        shadow
            .get_bytes(level, libc::MCAST_MSFILTER, &mut bytes)
            .ok()?;
        let count = u32::from_ne_bytes(field(&bytes, MODE + 4)?) as usize;
        let sources = bytes[SOURCES..]
            .chunks(SOCKADDR_STORAGE)
            .take(count)
            .filter_map(address::parse);
        let include = i32::from_ne_bytes(field(&bytes, MODE)?) == libc::MCAST_INCLUDE;
        (count <= MAX_SOURCES).then(|| Self {
            group,
            include,
            sources: sources.map(|source| source.ip()).collect(),
        })
    }
}

/// The sources that Linux drops on one interface as martians, unless it is told otherwise.
#[derive(Clone, Copy, Default)]
pub(super) struct Martians {
    pub(super) own: bool,
    pub(super) loopback: bool,
}

impl Martians {
    /// Asks about `accept_local` and `route_localnet` by routing such packets to `primary`.
    pub(super) fn probe(routes: &Routes, interface: u32, primary: Option<IpAddr>) -> Self {
        let refuses = |source: Option<IpAddr>| {
            source.zip(primary).is_none_or(|(source, primary)| {
                let key = RouteKey::new(Transport::Udp, (primary, 0).into(), (source, 0).into());
                !routes.delivers(&key, interface)
            })
        };
        Self {
            own: refuses(primary),
            loopback: refuses(Some(Ipv4Addr::LOCALHOST.into())),
        }
    }
}

/// What one engine should take.
pub(super) struct Share {
    /// The interface's first engine, which need not be the one that takes it.
    pub(super) interface: &'static Interface,
    pub(super) link: Link,
    pub(super) flows: Vec<Flow>,
    pub(super) filters: Vec<SourceFilter>,
    pub(super) primary: Option<IpAddr>,
    pub(super) martians: Martians,
}
