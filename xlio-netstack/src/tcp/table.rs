//! Connections by id and by flow.

use hashbrown::HashTable;
use xlio_ring::Ring;

use super::{Connection, Custody};
use crate::env::Env;
use crate::store::{Key, NIL, Slab};
use crate::wire::FlowKey;
use crate::wire::plain::{self, ENDS_V6};
use crate::{OpenError, Path, TcpOptions, TcpState};

/// Most released connections in TIME-WAIT, like Linux's `tcp_max_tw_buckets`.
const MAX_LINGERING: u32 = 32_768;

#[derive(Default)]
pub(crate) struct Table {
    pub slab: Slab<Connection>,
    /// Indices into the slab. A flow names its newest connection.
    flows: HashTable<u32>,
    lingering: u32,
    /// The last plain frame's ends, for each family, and their connection. Frames come in trains.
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
        let same = |&index: &u32| {
            self.slab.prefetch(index);
            self.slab.at(index).is_some_and(|found| found.flow == *flow)
        };
        self.flows.find(env.secret.hash(flow), same).copied()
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
        let rehash = |&index: &u32| {
            self.slab
                .at(index)
                .map_or(0, |found| env.secret.hash(&found.flow))
        };
        self.flows
            .insert_unique(env.secret.hash(&flow), key.index, rehash);
        self.slab.get_mut(key).ok_or(OpenError::Invalid)
    }

    /// Forgets a released connection that is closed, or for which TIME-WAIT has no room.
    pub fn reap(&mut self, env: &mut Env<impl Ring>, key: Key) {
        let Some(connection) = self.slab.get_mut(key) else {
            return;
        };
        match (connection.custody, connection.state) {
            (Custody::Released, TcpState::TimeWait) if self.lingering < MAX_LINGERING => {
                connection.custody = Custody::Lingering;
                self.lingering += 1;
            }
            (Custody::Released, TcpState::TimeWait)
            | (Custody::Released | Custody::Lingering, TcpState::Closed) => {
                // The last ACK may still be due. If the ring is full, it is lost as on the wire.
                let _ = connection.transmit(env);
                self.remove(env, key);
            }
            _ => {}
        }
    }

    pub fn remove(&mut self, env: &mut Env<impl Ring>, key: Key) {
        if let Some(mut connection) = self.slab.remove(key) {
            self.lingering -= u32::from(connection.custody == Custody::Lingering);
            connection.drop_transfers(env);
            connection.rcv.queue.clear(&mut env.memory());
            self.unhash(env, &connection.flow, key);
        }
    }

    fn unhash(&mut self, env: &Env<impl Ring>, flow: &FlowKey, key: Key) {
        if let Ok(entry) = self
            .flows
            .find_entry(env.secret.hash(flow), |&index| index == key.index)
        {
            entry.remove();
            self.recent = Default::default();
        }
    }
}
