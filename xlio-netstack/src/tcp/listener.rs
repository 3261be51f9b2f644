//! Listeners and their backlogs (RFC 9293 section 3.10.7.2).

use std::collections::VecDeque;
use std::net::SocketAddr;

use hashbrown::HashTable;
use xlio_ring::{Ring, Span};

use super::{Connection, Owner, Table, cookie};
use crate::counters::Discard;
use crate::env::{Env, Source};
use crate::store::{Key, Keyed, Slab};
use crate::wire::FlowKey;
use crate::wire::tcp::{ACK, FIN, RST, SYN, Segment};
use crate::{Event, OpenError, Path, Readiness, TcpOptions, TcpState};

const MAX_BACKLOG: u32 = 65_535;

/// Says whether a listener may answer this peer.
pub(crate) type PeerFilter = Box<dyn Fn(SocketAddr) -> bool + Send + Sync>;

struct Listener {
    key: Key,
    flow: FlowKey,
    token: u64,
    has_event: bool,
    path: Path,
    options: TcpOptions,
    backlog: u32,
    half_open: u32,
    waiting: VecDeque<Key>,
    /// SYN cookies are accepted only until then, when the last that we sent has expired.
    cookies_until: u64,
    filter: Option<PeerFilter>,
}

impl Keyed for Listener {
    #[inline(always)]
    fn key(&self) -> Key {
        self.key
    }
}

impl Listener {
    fn is_full(&self) -> bool {
        self.waiting.len() >= self.backlog as usize
    }
}

#[derive(Default)]
pub(crate) struct Listeners {
    slab: Slab<Listener>,
    flows: HashTable<(FlowKey, Key)>,
}

impl Listeners {
    pub fn insert(
        &mut self,
        env: &Env<impl Ring>,
        flow: FlowKey,
        backlog: u32,
        path: Path,
        options: &TcpOptions,
        token: u64,
    ) -> Result<Key, OpenError> {
        if self.find(env, &flow).is_some() {
            return Err(OpenError::AddressInUse);
        }
        let listener = self.slab.insert(|key| Listener {
            key,
            flow,
            token,
            has_event: false,
            path,
            options: *options,
            backlog: backlog.clamp(1, MAX_BACKLOG),
            half_open: 0,
            waiting: VecDeque::new(),
            cookies_until: 0,
            filter: None,
        });
        self.flows
            .insert_unique(env.secret.hash(&flow), (flow, listener.key), |(flow, _)| {
                env.secret.hash(flow)
            });
        Ok(listener.key)
    }

    fn find(&mut self, env: &Env<impl Ring>, flow: &FlowKey) -> Option<&mut Listener> {
        let flow = flow.any_remote();
        let &(_, key) = self
            .flows
            .find(env.secret.hash(&flow), |(found, _)| *found == flow)?;
        self.slab.get_mut(key)
    }

    pub fn hears(&mut self, env: &Env<impl Ring>, flow: &FlowKey) -> bool {
        self.find(env, flow).is_some()
    }

    pub fn remove(&mut self, env: &mut Env<impl Ring>, table: &mut Table, key: Key) {
        let Some(listener) = self.slab.remove(key) else {
            return;
        };
        if let Ok(entry) = self
            .flows
            .find_entry(env.secret.hash(&listener.flow), |&(_, found)| found == key)
        {
            entry.remove();
        }
        let mut children = std::mem::take(&mut listener.waiting);
        listener.filter = None;
        if listener.half_open > 0 {
            let half_open = table
                .slab
                .iter_mut()
                .filter(|child| child.owner == Owner::HalfOpen(key));
            children.extend(half_open.map(|child| child.key));
        }
        for child in children {
            if let Some(connection) = table.slab.get_mut(child) {
                connection.abort(env, None);
            }
            table.remove(env, child);
        }
    }

    /// Handles a segment that belongs to no connection. It came from the Ethernet address `sender`.
    pub fn on_segment(
        &mut self,
        env: &mut Env<impl Ring>,
        table: &mut Table,
        flow: &FlowKey,
        sender: [u8; 6],
        segment: &Segment,
        data: &[Span],
    ) -> Result<(), Discard> {
        let listener = self.find(env, flow).ok_or(Discard::NoSocket)?;
        // RFC 9293 section 3.9.2.3.
        if flow.remote.is_group() || flow.remote.ip().is_unspecified() || sender[0] & 1 == 1 {
            return Err(Discard::Malformed);
        }
        let returned = match segment.flags & (SYN | ACK | RST) {
            SYN if !segment.has(FIN) => None,
            ACK if env.now < listener.cookies_until => {
                Some(cookie::check(env, flow, segment).ok_or(Discard::NoSocket)?)
            }
            _ => return Err(Discard::NoSocket),
        };
        if listener.is_full() {
            env.counters.listen_overflows += 1;
            return Ok(());
        }
        if (listener.filter.as_ref()).is_some_and(|allows| !allows(flow.remote())) {
            return Err(Discard::NoSocket);
        }
        let path = Path {
            destination: sender,
            ..listener.path
        };
        if returned.is_none() && listener.half_open >= listener.backlog {
            listener.cookies_until = env.now + 2 * cookie::PERIOD;
            cookie::send(env, flow, &path, &listener.options, segment);
            return Ok(());
        }
        let child = table
            .insert(env, *flow, &path, &listener.options)
            .map_err(|_| Discard::NoSocket)?;
        child.owner = Owner::HalfOpen(listener.key);
        listener.half_open += 1;
        match returned {
            None => child.answer(env, segment),
            Some(options) => {
                child.accept_cookie(env, segment, options);
                child.on_segment(env, segment, data);
                let key = child.key;
                self.review(env, table, key);
            }
        }
        Ok(())
    }

    /// Whether a segment must be dropped, because it could complete a handshake that has no room.
    pub fn blocks(&self, connection: &Connection, segment: &Segment) -> bool {
        let Owner::HalfOpen(key) = connection.owner else {
            return false;
        };
        segment.flags & (ACK | RST) == ACK && self.slab.get(key).is_some_and(Listener::is_full)
    }

    /// Follows up a change of state in a connection that the caller does not hold.
    pub fn review(&mut self, env: &mut Env<impl Ring>, table: &mut Table, key: Key) {
        let Some(connection) = table.slab.get_mut(key) else {
            return;
        };
        if let Owner::HalfOpen(parent) = connection.owner
            && !connection.is_opening()
            && let Some(listener) = self.slab.get_mut(parent)
        {
            listener.half_open -= 1;
            connection.owner = Owner::Released;
            if connection.state != TcpState::Closed {
                connection.owner = Owner::AcceptQueue(parent);
                listener.waiting.push_back(key);
                if !std::mem::replace(&mut listener.has_event, true) {
                    env.events.push_back(Source::Listener(parent));
                }
            }
        }
        table.reap(env, key);
    }

    pub fn set_filter(&mut self, key: Key, filter: PeerFilter) {
        if let Some(listener) = self.slab.get_mut(key) {
            listener.filter = Some(filter);
        }
    }

    pub fn accept(&mut self, key: Key) -> Option<Key> {
        self.slab.get_mut(key)?.waiting.pop_front()
    }

    pub fn waiting(&self, key: Key) -> Option<usize> {
        Some(self.slab.get(key)?.waiting.len())
    }

    pub fn len(&self) -> usize {
        self.slab.len()
    }

    pub fn take_event(&mut self, key: Key) -> Option<Event> {
        let listener = self.slab.get_mut(key)?;
        listener.has_event = false;
        Some(Event {
            token: listener.token,
            what: Readiness::READABLE,
        })
    }
}
