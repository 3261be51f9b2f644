//! Connections by id and by flow.

use arrayvec::ArrayVec;
use xlio_ring::{Ring, RxPiece};

use super::flows::Flows;
use super::{Connection, Owner};
use crate::env::Env;
use crate::store::{Key, NIL, Slab};
use crate::wire::FlowKey;
use crate::wire::plain::{self, ENDS_V4, ENDS_V6, Plain};
use crate::{OpenError, Path, TcpOptions, TcpState};

/// Most released connections in TIME-WAIT, like Linux's `tcp_max_tw_buckets`.
const MAX_LINGERING: u32 = 32_768;
/// How many connections of a batch are fetched ahead. More would not fit the first-level cache.
const LOOK_AHEAD: usize = 32;

#[derive(Default)]
pub(crate) struct Table {
    pub slab: Slab<Connection>,
    /// Indices into the slab. A flow names its newest connection.
    flows: Flows,
    lingering: u32,
    /// The last plain frame's ends, for each family, and their connection. A flow's frames come in bursts.
    recent: [Recent; 2],
}

struct Recent {
    ends: [u8; ENDS_V6],
    index: u32,
}

impl Default for Recent {
    fn default() -> Self {
        Self {
            ends: [0; _],
            index: NIL,
        }
    }
}

impl Table {
    /// The connection of that flow, which may be closed.
    #[inline(always)]
    pub fn find(&mut self, env: &Env<impl Ring>, flow: &FlowKey) -> Option<&mut Connection> {
        let index = self.index_of(env, flow)?;
        self.slab.at_mut(index)
    }

    #[inline(always)]
    fn index_of(&self, env: &Env<impl Ring>, flow: &FlowKey) -> Option<u32> {
        let same = |index| {
            self.slab.prefetch(index, Connection::HOT);
            self.slab.at(index).is_some_and(|found| found.flow == *flow)
        };
        self.flows.find(env.secret.hash(flow), same)
    }

    /// Before a write, prefetches the connection, and the flow table's entry that its reply will need.
    #[inline(always)]
    pub fn prefetch_for_send(&self, env: &Env<impl Ring>, index: u32) {
        if self.slab.outgrows_cache() && self.recent.iter().all(|recent| recent.index != index) {
            self.prefetch_with_flow(env, index);
        }
    }

    #[inline(never)]
    fn prefetch_with_flow(&self, env: &Env<impl Ring>, index: u32) {
        self.slab.prefetch(index, Connection::HOT);
        self.flows.prefetch(hash_of(&self.slab, env)(index));
    }

    /// Prefetches for a whole batch, so that its cache misses overlap: first the entries of the flow
    /// table, then the connections.
    #[inline(never)]
    pub fn prefetch(&self, env: &Env<impl Ring>, batch: &[RxPiece]) {
        let mut hashes = ArrayVec::<u64, LOOK_AHEAD>::new();
        for piece in batch.iter().take(LOOK_AHEAD) {
            let frame = env.pool().bytes(piece.buf.span());
            let flow =
                Plain::<ENDS_V4>::guess_flow(frame).or_else(|| Plain::<ENDS_V6>::guess_flow(frame));
            if let Some(hash) = flow.map(|flow| env.secret.hash(&flow))
                && hashes.last() != Some(&hash)
            {
                self.flows.prefetch(hash);
                hashes.push(hash);
            }
        }
        for index in hashes
            .iter()
            .filter_map(|&hash| self.flows.find(hash, |_| true))
        {
            self.slab.prefetch(index, Connection::HOT);
        }
    }

    /// The same, by the ends of a plain frame.
    #[inline(always)]
    pub fn find_ends<const ENDS: usize>(
        &mut self,
        env: &Env<impl Ring>,
        ends: &[u8; ENDS],
    ) -> Option<&mut Connection> {
        let recent = &self.recent[usize::from(ENDS == ENDS_V6)];
        let index = if recent.ends.first_chunk() == Some(ends) {
            recent.index
        } else {
            self.look_up(env, ends)
        };
        self.slab.at_mut(index)
    }

    #[inline(never)]
    fn look_up<const ENDS: usize>(&mut self, env: &Env<impl Ring>, ends: &[u8; ENDS]) -> u32 {
        let Some(index) = plain::flow(ends).and_then(|flow| self.index_of(env, &flow)) else {
            return NIL;
        };
        let recent = &mut self.recent[usize::from(ENDS == ENDS_V6)];
        recent.ends[..ENDS].copy_from_slice(ends);
        recent.index = index;
        index
    }

    /// Adds a closed connection. It may take over the flow of one that has finished.
    pub fn insert(
        &mut self,
        env: &mut Env<impl Ring>,
        flow: FlowKey,
        path: &Path,
        options: &TcpOptions,
    ) -> Result<&mut Connection, OpenError> {
        if let Some(old) = self.find(env, &flow) {
            if !old.is_finished() {
                return Err(OpenError::AddressInUse);
            }
            if old.state == TcpState::TimeWait {
                old.terminate(env, None);
            }
            let key = old.key;
            self.unhash(env, &flow, key);
            self.reap(env, key);
        }
        let key = self
            .slab
            .insert(|key| Connection::new(key, flow, path, options, env.now))
            .key;
        env.wheel.reserve(key.index);
        self.flows.insert(key.index, hash_of(&self.slab, env));
        self.slab.get_mut(key).ok_or(OpenError::Invalid)
    }

    /// Forgets a released connection that is closed, or for which TIME-WAIT has no room.
    pub fn reap(&mut self, env: &mut Env<impl Ring>, key: Key) {
        let Some(connection) = self.slab.get_mut(key) else {
            return;
        };
        match (connection.owner, connection.state) {
            (Owner::Released, TcpState::TimeWait) if self.lingering < MAX_LINGERING => {
                connection.owner = Owner::TimeWait;
                self.lingering += 1;
            }
            (Owner::Released, TcpState::TimeWait)
            | (Owner::Released | Owner::TimeWait, TcpState::Closed) => {
                // The last ACK may still be due. If the ring is full, it is lost as on the wire.
                let _ = connection.transmit(env);
                self.remove(env, key);
            }
            _ => {}
        }
    }

    pub fn remove(&mut self, env: &mut Env<impl Ring>, key: Key) {
        if let Some(connection) = self.slab.remove(key) {
            self.lingering -= u32::from(connection.owner == Owner::TimeWait);
            connection.drop_transfers(env);
            connection.rcv.queue.clear(&mut env.memory());
            connection.held_text = None;
            let flow = connection.flow;
            self.unhash(env, &flow, key);
        }
    }

    /// Lets arriving segments find a connection, or stops that.
    pub fn set_reachable(&mut self, env: &Env<impl Ring>, key: Key, is_reachable: bool) {
        let Some(flow) = self.slab.get(key).map(|connection| connection.flow) else {
            return;
        };
        if !is_reachable {
            self.unhash(env, &flow, key);
        } else if self.index_of(env, &flow).is_none() {
            self.flows.insert(key.index, hash_of(&self.slab, env));
        }
    }

    fn unhash(&mut self, env: &Env<impl Ring>, flow: &FlowKey, key: Key) {
        if self
            .flows
            .remove(key.index, env.secret.hash(flow), hash_of(&self.slab, env))
        {
            self.recent = Default::default();
        }
    }
}

fn hash_of(slab: &Slab<Connection>, env: &Env<impl Ring>) -> impl Fn(u32) -> u64 {
    |index| {
        slab.at(index)
            .map_or(0, |found| env.secret.hash(&found.flow))
    }
}
