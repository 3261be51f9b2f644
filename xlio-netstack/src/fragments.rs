//! Puts IP packets together from fragments (RFC 791, RFC 8200 section 4.5) in bounded memory.

use xlio_ring::{Ring, Span};

use crate::env::Env;
use crate::store::{ByteQueue, Need};
use crate::time::{NEVER, SECOND};
use crate::wire::Address;
use crate::wire::ip::{Fragment, Packet};

const MAX_PACKETS: usize = 64;
/// Enough for the largest datagram over an MTU of 576.
const MAX_FRAGMENTS: usize = 128;
const TIMEOUT: u64 = 30 * SECOND;

/// What the fragments of one packet have in common (RFC 791 section 3.2).
#[derive(Clone, Copy, Default, PartialEq)]
struct PacketId {
    source: Address,
    destination: Address,
    protocol: u8,
    identification: u32,
}

#[derive(Default)]
struct Partial {
    name: PacketId,
    expires: u64,
    /// Sorted by offset, never overlapping. The entry is free while there are none.
    parts: Vec<(u32, ByteQueue)>,
    received: u32,
    total: Option<u32>,
}

impl Partial {
    fn discard(&mut self, env: &mut Env<impl Ring>) {
        env.counters.fragments_dropped += self.parts.len() as u64;
        for (_, mut bytes) in self.parts.drain(..) {
            bytes.clear(&mut env.memory());
        }
    }
}

pub(crate) struct Fragments {
    partials: Vec<Partial>,
    /// Nothing expires before this.
    pub deadline: u64,
}

impl Fragments {
    pub fn new() -> Self {
        Self {
            partials: Vec::new(),
            deadline: NEVER,
        }
    }

    /// Returns the whole payload once `spans` complete it.
    pub fn insert(
        &mut self,
        env: &mut Env<impl Ring>,
        packet: &Packet,
        fragment: Fragment,
        spans: &[Span],
    ) -> Option<ByteQueue> {
        let start = u32::from(fragment.offset);
        let end = start + packet.len as u32;
        if end == start || end > 65_535 || (fragment.more && !end.is_multiple_of(8)) {
            env.counters.malformed += 1;
            return None;
        }
        let partial = self.entry(
            env,
            PacketId {
                source: packet.source,
                destination: packet.destination,
                protocol: packet.protocol,
                identification: fragment.id,
            },
        );
        let end_of = |(start, bytes): &(u32, ByteQueue)| start + bytes.len();
        let at = partial.parts.partition_point(|part| end_of(part) <= start);
        let next = partial.parts.get(at);
        if next.is_some_and(|next| (next.0, end_of(next)) == (start, end)) {
            env.counters.fragments_dropped += 1;
            return None;
        }
        // RFC 5722: an overlap discards the whole packet.
        let consistent = next.is_none_or(|next| fragment.more && next.0 >= end)
            && partial
                .total
                .is_none_or(|total| fragment.more && end <= total)
            && partial.parts.len() < MAX_FRAGMENTS;
        let mut bytes = ByteQueue::default();
        let stored = consistent
            && spans.iter().all(|&span| {
                bytes.take(&mut env.memory(), span, Need::Optional, false) == span.len()
            });
        partial.parts.insert(at, (start, bytes));
        if !stored {
            partial.discard(env);
            return None;
        }
        partial.received += end - start;
        if !fragment.more {
            partial.total = Some(end);
        }
        if partial.total != Some(partial.received) {
            return None;
        }
        env.counters.reassembled += 1;
        let mut whole = ByteQueue::default();
        for (_, bytes) in partial.parts.drain(..) {
            whole.append(&mut env.memory(), bytes, true);
        }
        Some(whole)
    }

    /// The entry of that name, or else a free one, or else the oldest.
    fn entry(&mut self, env: &mut Env<impl Ring>, name: PacketId) -> &mut Partial {
        let rank = |partial: &Partial| match partial.parts.is_empty() {
            false if partial.name == name => (0, 0),
            true => (1, 0),
            false => (2, partial.expires),
        };
        let best = self.partials.iter().map(rank).zip(0..).min();
        let at = match best {
            Some(((0, _), at)) => return &mut self.partials[at],
            Some(((kind, _), at)) if kind == 1 || self.partials.len() == MAX_PACKETS => at,
            _ => {
                self.partials.push(Partial::default());
                self.partials.len() - 1
            }
        };
        let partial = &mut self.partials[at];
        partial.discard(env);
        (partial.name, partial.expires) = (name, env.now + TIMEOUT);
        (partial.received, partial.total) = (0, None);
        self.deadline = self.deadline.min(partial.expires);
        partial
    }

    pub fn expire(&mut self, env: &mut Env<impl Ring>) {
        self.deadline = NEVER;
        for partial in self
            .partials
            .iter_mut()
            .filter(|partial| !partial.parts.is_empty())
        {
            if partial.expires <= env.now {
                partial.discard(env);
            } else {
                self.deadline = self.deadline.min(partial.expires);
            }
        }
    }
}
