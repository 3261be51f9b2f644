//! What a group keeps for each socket.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use slab::Slab;
use xlio_engine::{Listener, Opening};
use xlio_host::{LinuxHost, RouteKey, Shadow, address};
use xlio_netstack::{Instant, TcpId};

use crate::home::Exclusion;
use crate::outbox::Outbox;
use crate::settings::Settings;
use crate::{Admitted, Errno, Error, Group, SocketId};

pub(crate) struct Entry {
    pub(crate) id: SocketId,
    pub(crate) token: u64,
    pub(crate) ipv6: bool,
    /// Reserves the port, and keeps the kernel from answering. Sockets that were accepted in
    /// user space need none. On the kernel it is the connection itself.
    pub(crate) shadow: Option<OwnedFd>,
    pub(crate) settings: Settings,
    pub(crate) state: State,
    pub(crate) error: Option<Errno>,
    pub(crate) told: Told,
    pub(crate) closing: bool,
    /// Bytes of packet memory that the caller holds of what it received.
    pub(crate) held: usize,
    pub(crate) outbox: Outbox,
    pub(crate) exclusion: Option<Exclusion>,
    /// Whether it is on the group's list of that name.
    pub(crate) ready: bool,
    pub(crate) waiting: bool,
    pub(crate) dirty: bool,
    pub(crate) throttled: bool,
}

/// The events that come only once.
#[derive(Clone, Copy, Default)]
pub(crate) struct Told {
    pub(crate) established: bool,
    pub(crate) closed: bool,
    pub(crate) failed: bool,
}

pub(crate) enum State {
    Fresh,
    /// The kernel is looking for the next hop, or an adapter is making the steering rule.
    Resolving {
        admitted: Box<Admitted>,
        until: Instant,
        /// The port that its flow is steered to.
        steered: Option<usize>,
    },
    Connected(Connection),
    OnKernel(OnKernel),
    Listening(Vec<Binding>),
    /// The kernel makes its handshakes. These are the connections that it had accepted in user space
    /// by then, and has yet to announce.
    KernelListening(VecDeque<SocketId>),
    Over,
}

#[derive(Clone, Copy)]
pub(crate) struct Connection {
    pub(crate) port: usize,
    pub(crate) id: TcpId,
    pub(crate) key: RouteKey,
    /// The listener whose rule brings its frames to the ring, if it has none of its own.
    pub(crate) listener: Option<SocketId>,
}

/// A connection on its kernel socket.
#[derive(Clone, Copy)]
pub(crate) struct OnKernel {
    /// Its received data lies in this port's pool.
    pub(crate) port: usize,
    pub(crate) key: RouteKey,
    pub(crate) is_shut_down: bool,
    /// When to try adoption next, and the pause after that.
    pub(crate) retry_at: Instant,
    pub(crate) pause: Duration,
}

/// A listener at one address.
pub(crate) struct Binding {
    pub(crate) port: usize,
    pub(crate) listener: Listener<LinuxHost>,
}

#[inline]
pub(crate) fn find(sockets: &mut Slab<Entry>, id: SocketId) -> Result<&mut Entry, Errno> {
    let entry = sockets.get_mut(id.index as usize);
    entry.filter(|entry| entry.id == id).ok_or(Errno::BADF)
}

/// The id of the next socket that is inserted.
pub(crate) fn next_id(sockets: &Slab<Entry>) -> SocketId {
    static SERIAL: AtomicU32 = AtomicU32::new(0);
    SocketId {
        index: sockets.vacant_key() as u32,
        serial: SERIAL.fetch_add(1, Relaxed),
    }
}

impl Entry {
    pub(crate) fn new(id: SocketId, ipv6: bool, settings: Settings) -> Self {
        Self {
            id,
            token: 0,
            ipv6,
            shadow: None,
            settings,
            state: State::Fresh,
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

    /// What its connection or listener starts with in an engine.
    pub(crate) fn opening(&self, admitted: Admitted) -> Opening<LinuxHost> {
        Opening {
            admitted,
            path: self.settings.path,
            tcp: self.settings.tcp(),
            token: self.id.index.into(),
        }
    }

    pub(crate) fn shadow(&self) -> Result<Shadow<'_>, Errno> {
        let shadow = self.shadow.as_ref().ok_or(Errno::INVAL)?;
        Ok(Shadow(shadow.as_fd()))
    }

    #[inline]
    pub(crate) fn queue(&mut self, ready: &mut VecDeque<SocketId>) {
        if !std::mem::replace(&mut self.ready, true) {
            ready.push_back(self.id);
        }
    }

    /// Has the next poll look at it again.
    pub(crate) fn wait(&mut self, waiting: &mut Vec<SocketId>) {
        if !std::mem::replace(&mut self.waiting, true) {
            waiting.push(self.id);
        }
    }

    /// An address from the wire, as this socket's family writes it.
    pub(crate) fn present(&self, wire: SocketAddr, interface: u32) -> SocketAddr {
        match self.ipv6 {
            true => address::scoped((address::mapped(wire.ip()), wire.port()).into(), interface),
            false => wire,
        }
    }

    fn key(&self) -> Option<&RouteKey> {
        match &self.state {
            State::Resolving { admitted, .. } => Some(&admitted.request().key),
            State::Connected(connection) => Some(&connection.key),
            State::OnKernel(on_kernel) => Some(&on_kernel.key),
            _ => None,
        }
    }

    pub(crate) fn local_addr(&self) -> Result<SocketAddr, Error> {
        match self.key() {
            Some(key) => Ok(self.present(key.local, key.interface)),
            None => Ok(self.shadow()?.local()?),
        }
    }

    pub(crate) fn peer_addr(&self) -> Result<SocketAddr, Error> {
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
