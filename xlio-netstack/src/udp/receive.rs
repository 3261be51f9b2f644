//! Finds the queues that are bound to a datagram's address, and keeps it until it is read.

use std::io::IoSliceMut;

use hashbrown::HashTable;
use xlio_ring::{Ring, Span};

use crate::counters::Discard;
use crate::env::{Env, Source};
use crate::store::{Arena, ByteQueue, Key, Keyed, List, Need, Slab, scatter, slice_spans};
use crate::time::MILLISECOND;
use crate::wire::FlowKey;
use crate::{Datagram, Event, OpenError, Readiness, RecvMode};

/// What a datagram is charged besides its bytes, so that empty ones fill a queue too.
const OVERHEAD: u32 = 128;

/// Linux's limits on a `UDP_GRO` batch, which programs size their buffers and tables by.
const MAX_GRO_DATAGRAMS: usize = 64;
const MAX_GRO_BYTES: usize = 65_507;
/// A batch has one timestamp, so it must not have taken long to arrive.
const MAX_GRO_SPREAD: u64 = MILLISECOND;

/// What the headers and the ring say of a datagram.
#[derive(Clone, Copy, Default)]
pub(crate) struct Arrival {
    pub flow: FlowKey,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub timestamp: u64,
}

impl Arrival {
    /// By the ring's clock if it has one.
    #[inline]
    fn time(&self, now: u64) -> u64 {
        if self.timestamp == 0 {
            now
        } else {
            self.timestamp
        }
    }
}

#[derive(Default)]
struct Queued {
    arrival: Arrival,
    bytes: ByteQueue,
    drops: u32,
    /// When it came, by the ring's clock if it has one.
    at: u64,
}

impl Queued {
    /// Whether all that a reader is told of `first` is also true of this.
    fn came_with(&self, first: &Self) -> bool {
        let metadata = |Self { arrival, drops, .. }: &Self| {
            (
                arrival.flow,
                arrival.hop_limit,
                arrival.traffic_class,
                *drops,
            )
        };
        metadata(self) == metadata(first) && self.at.abs_diff(first.at) <= MAX_GRO_SPREAD
    }
}

struct Queue {
    key: Key,
    token: u64,
    events: Readiness,
    datagrams: List,
    charged: u32,
    limit: u32,
    drops: u32,
    bound: Vec<FlowKey>,
}

impl Keyed for Queue {
    #[inline(always)]
    fn key(&self) -> Key {
        self.key
    }
}

impl Queue {
    fn raise(&mut self, env: &mut Env<impl Ring>, what: Readiness) {
        if self.events.is_empty() {
            env.events.push_back(Source::Udp(self.key));
        }
        self.events |= what;
    }
}

/// The queues bound to one address, oldest first.
struct Binding {
    flow: FlowKey,
    queues: Vec<Key>,
}

#[derive(Default)]
pub(crate) struct Receivers {
    queues: Slab<Queue>,
    bindings: HashTable<Binding>,
    datagrams: Arena<Queued>,
}

impl Receivers {
    pub fn open(&mut self, limit: u32, token: u64) -> Key {
        let queue = self.queues.insert(|key| Queue {
            key,
            token,
            events: Readiness::empty(),
            datagrams: List::default(),
            charged: 0,
            limit,
            drops: 0,
            bound: Vec::new(),
        });
        queue.key
    }

    pub fn len(&self) -> usize {
        self.queues.len()
    }

    pub fn contains(&self, key: Key) -> bool {
        self.queues.get(key).is_some()
    }

    pub fn bind(&mut self, env: &Env<impl Ring>, key: Key, flow: FlowKey) -> Result<(), OpenError> {
        let queue = self.queues.get_mut(key).ok_or(OpenError::Invalid)?;
        if !queue.bound.contains(&flow) {
            queue.bound.push(flow);
            let rehash = |binding: &Binding| env.secret.hash(&binding.flow);
            let entry = self.bindings.entry(
                env.secret.hash(&flow),
                |binding| binding.flow == flow,
                rehash,
            );
            entry
                .or_insert(Binding {
                    flow,
                    queues: Vec::new(),
                })
                .get_mut()
                .queues
                .push(key);
        }
        Ok(())
    }

    pub fn unbind(&mut self, env: &Env<impl Ring>, key: Key, flow: FlowKey) {
        if let Some(queue) = self.queues.get_mut(key) {
            queue.bound.retain(|bound| *bound != flow);
        }
        if let Ok(mut entry) = self
            .bindings
            .find_entry(env.secret.hash(&flow), |binding| binding.flow == flow)
        {
            entry.get_mut().queues.retain(|&queue| queue != key);
            if entry.get().queues.is_empty() {
                entry.remove();
            }
        }
    }

    pub fn set_limit(&mut self, key: Key, limit: u32) {
        if let Some(queue) = self.queues.get_mut(key) {
            queue.limit = limit;
        }
    }

    pub fn remove(&mut self, env: &mut Env<impl Ring>, key: Key) {
        let Some(queue) = self.queues.remove(key) else {
            return;
        };
        while let Some(mut datagram) = self.datagrams.pop(&mut queue.datagrams) {
            datagram.bytes.clear(&mut env.memory());
        }
        std::mem::take(&mut queue.bound)
            .into_iter()
            .for_each(|flow| self.unbind(env, key, flow));
    }

    /// Queues a datagram of `len` bytes, which start `skip` bytes into `spans`.
    pub fn deliver(
        &mut self,
        env: &mut Env<impl Ring>,
        arrival: &Arrival,
        spans: &[Span],
        skip: usize,
        len: usize,
        to_all: bool,
    ) -> Result<(), Discard> {
        let find = |flow: FlowKey| {
            let binding = self
                .bindings
                .find(env.secret.hash(&flow), |binding| binding.flow == flow);
            binding.map_or(&[][..], |binding| &binding.queues)
        };
        let (connected, open) = (find(arrival.flow), find(arrival.flow.any_remote()));
        if connected.is_empty() && open.is_empty() {
            return Err(Discard::NoSocket);
        }
        // As in Linux, the socket that was bound last wins among equals.
        let others = open.iter().rev().filter(|key| !connected.contains(key));
        for &key in connected
            .iter()
            .rev()
            .chain(others)
            .take(if to_all { usize::MAX } else { 1 })
        {
            let Some(queue) = self.queues.get_mut(key) else {
                continue;
            };
            let charged = queue.charged.saturating_add(len as u32 + OVERHEAD);
            let need = if queue.datagrams.is_empty() {
                Need::Promised
            } else {
                Need::Optional
            };
            if charged > queue.limit.min(1 << 31) && !queue.datagrams.is_empty() {
                queue.drops = queue.drops.wrapping_add(1);
                env.counters.udp_overflows += 1;
                continue;
            }
            let mut bytes = ByteQueue::default();
            let mut parts = slice_spans(spans.iter().copied(), skip, len);
            if !parts.all(|span| bytes.take(&mut env.memory(), span, need, false) == span.len()) {
                bytes.clear(&mut env.memory());
                queue.drops = queue.drops.wrapping_add(1);
                env.counters.no_memory += 1;
                continue;
            }
            queue.charged = charged;
            self.datagrams.push(
                &mut queue.datagrams,
                Queued {
                    arrival: *arrival,
                    bytes,
                    drops: queue.drops,
                    at: arrival.time(env.now),
                },
            );
            queue.raise(env, Readiness::READABLE);
        }
        Ok(())
    }

    pub fn recv(
        &mut self,
        env: &mut Env<impl Ring>,
        key: Key,
        into: &mut [IoSliceMut<'_>],
        mode: RecvMode,
    ) -> Option<Datagram> {
        let queue = self.queues.get_mut(key)?;
        let Queued {
            arrival,
            bytes,
            drops,
            ..
        } = self.datagrams.get_mut(queue.datagrams.head)?;
        let datagram = Datagram {
            len: bytes.len() as usize,
            segment_size: 0,
            source: arrival.flow.remote(),
            destination: arrival.flow.local(),
            hop_limit: arrival.hop_limit,
            traffic_class: arrival.traffic_class,
            timestamp: arrival.timestamp,
            drops: *drops,
        };
        if mode != RecvMode::Discard {
            bytes.read(&env.memory(), into);
        }
        if mode != RecvMode::Peek {
            queue.charged -= bytes.len() + OVERHEAD;
            bytes.clear(&mut env.memory());
            self.datagrams.pop(&mut queue.datagrams);
        }
        Some(datagram)
    }

    pub fn requeue(
        &mut self,
        env: &mut Env<impl Ring>,
        key: Key,
        datagram: &Datagram,
        payload: &[u8],
    ) {
        let flow = FlowKey::new(datagram.destination, datagram.source);
        let Some((queue, flow)) = self.queues.get_mut(key).zip(flow) else {
            return;
        };
        let (mut bytes, len) = (ByteQueue::default(), payload.len());
        if bytes.write(&mut env.memory(), payload, len, Need::Essential) < len {
            bytes.clear(&mut env.memory());
            queue.drops = queue.drops.wrapping_add(1);
            env.counters.no_memory += 1;
            return;
        }
        queue.charged += len as u32 + OVERHEAD;
        let arrival = Arrival {
            flow,
            hop_limit: datagram.hop_limit,
            traffic_class: datagram.traffic_class,
            timestamp: datagram.timestamp,
        };
        let queued = Queued {
            arrival,
            bytes,
            drops: datagram.drops,
            at: arrival.time(env.now),
        };
        self.datagrams.push(&mut queue.datagrams, queued);
    }

    /// Coalescing waits for the read, when the room is known, so it never causes truncation.
    pub fn recv_coalesced(
        &mut self,
        env: &mut Env<impl Ring>,
        key: Key,
        into: &mut [IoSliceMut<'_>],
        mode: RecvMode,
    ) -> Option<Datagram> {
        let head = self.queues.get(key)?.datagrams.head;
        let room = into.iter().map(|slice| slice.len()).sum::<usize>();
        let (count, len) = self.measure_batch(head, room.min(MAX_GRO_BYTES))?;
        if count == 1 {
            return self.recv(env, key, into, mode);
        }
        if mode != RecvMode::Discard {
            let gro_batch = self.datagrams.iter(head).take(count);
            let spans = gro_batch.flat_map(|(_, queued)| queued.bytes.spans(&env.chunks));
            scatter(env.pool(), spans, into);
        }
        let first = self.recv(env, key, &mut [], mode)?;
        if mode != RecvMode::Peek {
            for _ in 1..count {
                self.recv(env, key, &mut [], RecvMode::Discard);
            }
        }
        Some(Datagram {
            len,
            segment_size: first.len as u16,
            ..first
        })
    }

    /// How many datagrams from `head` on make a `UDP_GRO` batch within `room`, and their length.
    fn measure_batch(&self, head: u32, room: usize) -> Option<(usize, usize)> {
        let mut queued = self.datagrams.iter(head).map(|(_, queued)| queued);
        let first = queued.next()?;
        let size = first.bytes.len() as usize;
        let (mut count, mut total) = (1, size);
        for next in queued.take(MAX_GRO_DATAGRAMS - 1) {
            let len = next.bytes.len() as usize;
            if !(1..=size).contains(&len) || total + len > room || !next.came_with(first) {
                break;
            }
            (count, total) = (count + 1, total + len);
            if len < size {
                break;
            }
        }
        Some((count, total))
    }

    pub fn pending(&self, key: Key) -> Option<usize> {
        let datagram = self.datagrams.get(self.queues.get(key)?.datagrams.head)?;
        Some(datagram.bytes.len() as usize)
    }

    pub fn raise_all(&mut self, env: &mut Env<impl Ring>, what: Readiness) {
        self.queues
            .iter_mut()
            .for_each(|queue| queue.raise(env, what));
    }

    pub fn take_event(&mut self, key: Key) -> Option<Event> {
        let queue = self.queues.get_mut(key)?;
        Some(Event {
            token: queue.token,
            what: std::mem::take(&mut queue.events),
        })
    }
}
