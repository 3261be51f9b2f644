//! What a group keeps for each socket.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use slab::Slab;
use xlio_host::{RouteKey, Shadow};
use xlio_netstack::{Instant, TcpId};
use xlio_ring::{Flow, Transport};

use super::kernel::{OnKernel, Unannounced};
use super::listen::Binding;
use super::moves::Exclusion;
use super::options::Settings;
use super::send::Outbox;
use super::{Error, Group, SocketId};
use crate::admission::Admitted;
use crate::{Errno, address};

pub(super) struct Entry {
    pub(super) id: SocketId,
    pub(super) token: u64,
    pub(super) ipv6: bool,
    /// Reserves the port, and keeps the kernel from answering. Sockets that were accepted in
    /// user space need none. On the kernel it is the connection itself.
    pub(super) shadow: Option<OwnedFd>,
    pub(super) settings: Settings,
    pub(super) state: State,
    /// Present while a connection may use its ring.
    pub(super) admitted: Option<Admitted>,
    pub(super) error: Option<Errno>,
    pub(super) told: Told,
    pub(super) closing: bool,
    /// Bytes of packet memory that the caller holds of what it received.
    pub(super) held: usize,
    pub(super) outbox: Outbox,
    pub(super) exclusion: Option<Exclusion>,
    /// Whether it is on the group's list of that name.
    pub(super) ready: bool,
    pub(super) waiting: bool,
    pub(super) dirty: bool,
    pub(super) throttled: bool,
}

/// The events that come only once.
#[derive(Clone, Copy, Default)]
pub(super) struct Told {
    pub(super) established: bool,
    pub(super) closed: bool,
    pub(super) failed: bool,
}

pub(super) enum State {
    Fresh,
    /// The kernel is looking for the next hop, or an adapter is making the steering rule.
    Resolving {
        key: RouteKey,
        until: Instant,
        /// The port that its flow is steered to.
        steered: Option<usize>,
    },
    Connected(Connection),
    OnKernel(OnKernel),
    Listening(Vec<Binding>),
    /// The kernel makes its handshakes.
    KernelListening(Unannounced),
    Over,
}

#[derive(Clone, Copy)]
pub(super) struct Connection {
    pub(super) port: usize,
    pub(super) id: TcpId,
    pub(super) key: RouteKey,
    pub(super) steering: Steering,
}

/// What brings a connection's frames to the ring.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Steering {
    Own,
    Listener(SocketId),
    None,
}

pub(super) fn flow(key: &RouteKey) -> Flow {
    Flow {
        transport: Transport::Tcp,
        local: key.local,
        remote: Some(key.remote),
    }
}

#[inline]
pub(super) fn find(sockets: &mut Slab<Entry>, id: SocketId) -> Result<&mut Entry, Errno> {
    let entry = sockets.get_mut(id.index as usize);
    entry.filter(|entry| entry.id == id).ok_or(Errno::BADF)
}

/// The id of the next socket that is inserted.
pub(super) fn next_id(sockets: &Slab<Entry>) -> SocketId {
    static SERIAL: AtomicU32 = AtomicU32::new(0);
    SocketId {
        index: sockets.vacant_key() as u32,
        serial: SERIAL.fetch_add(1, Relaxed),
    }
}

impl Entry {
    pub(super) fn new(id: SocketId, ipv6: bool, settings: Settings) -> Self {
        Self {
            id,
            token: 0,
            ipv6,
            shadow: None,
            settings,
            state: State::Fresh,
            admitted: None,
            error: None,
            told: Told::default(),
            closing: false,
            held: 0,
            outbox: Outbox::default(),
            exclusion: None,
            ready: false,
            waiting: false,
            dirty: false,
            throttled: false,
        }
    }

    pub(super) fn shadow(&self) -> Result<Shadow<'_>, Errno> {
        let shadow = self.shadow.as_ref().ok_or(Errno::INVAL)?;
        Ok(Shadow(shadow.as_fd()))
    }

    #[inline]
    pub(super) fn queue(&mut self, ready: &mut VecDeque<SocketId>) {
        if !std::mem::replace(&mut self.ready, true) {
            ready.push_back(self.id);
        }
    }

    /// Has the next poll look at it again.
    pub(super) fn wait(&mut self, waiting: &mut Vec<SocketId>) {
        if !std::mem::replace(&mut self.waiting, true) {
            waiting.push(self.id);
        }
    }

    /// An address from the wire, as this socket's family writes it.
    pub(super) fn present(&self, wire: SocketAddr, interface: u32) -> SocketAddr {
        match self.ipv6 {
            true => address::scoped((address::mapped(wire.ip()), wire.port()).into(), interface),
            false => wire,
        }
    }

    fn key(&self) -> Option<&RouteKey> {
        match &self.state {
            State::Resolving { key, .. } | State::Connected(Connection { key, .. }) => Some(key),
            State::OnKernel(on_kernel) => Some(&on_kernel.key),
            _ => None,
        }
    }

    pub(super) fn local_addr(&self) -> Result<SocketAddr, Error> {
        match self.key() {
            Some(key) => Ok(self.present(key.local, key.interface)),
            None => Ok(self.shadow()?.local()?),
        }
    }

    pub(super) fn peer_addr(&self) -> Result<SocketAddr, Error> {
        let key = self.key().filter(|_| self.told.established);
        Ok(key
            .map(|key| self.present(key.remote, key.interface))
            .ok_or(Errno::NOTCONN)?)
    }
}

impl Group {
    /// `getsockname`.
    pub fn local_addr(&mut self, socket: SocketId) -> Result<SocketAddr, Error> {
        find(&mut self.sockets, socket)?.local_addr()
    }

    /// `getpeername`.
    pub fn peer_addr(&mut self, socket: SocketId) -> Result<SocketAddr, Error> {
        find(&mut self.sockets, socket)?.peer_addr()
    }
}
