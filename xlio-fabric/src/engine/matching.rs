//! Matching messages with receives.
//!
//! Each peer has a queue of posted receives and one of unexpected messages, so that a flood from
//! one peer does not slow the others down. Sequence numbers give the order between the queues.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use crate::address::{Address, Peer};
use crate::buffer::Buffer;
use crate::completion::Envelope;
use crate::operation::Receive;

/// A posted buffer, or the piece of a multi-receive buffer that one message gets.
pub struct PostedReceive {
    pub buffer: Buffer,
    pub which: Receive,
    /// Where the piece starts in its multi-receive buffer.
    pub offset: usize,
    /// Shared by the pieces of a multi-receive buffer, so that the last to complete knows it.
    pub pieces: Option<Arc<()>>,
    pub discards: bool,
    sequence: u64,
}

impl PostedReceive {
    #[inline(always)]
    pub fn new(buffer: Buffer, which: Receive) -> Self {
        Self {
            buffer,
            which,
            offset: 0,
            pieces: which.multi.map(|_| Arc::new(())),
            discards: false,
            sequence: 0,
        }
    }

    pub fn discarding() -> Self {
        Self {
            discards: true,
            ..Self::new(Buffer::empty(), Receive::new(0).report(false))
        }
    }

    /// Cuts off `len` bytes, if this is a multi-receive buffer with enough left after that.
    #[inline]
    pub fn split(&mut self, len: usize) -> Option<Self> {
        let least = self.which.multi?;
        let left = self
            .buffer
            .len()
            .checked_sub(len)
            .filter(|&left| left >= least)?;
        let piece = Self {
            buffer: self.buffer.clone().part(0, len),
            pieces: self.pieces.clone(),
            ..*self
        };
        self.buffer = self.buffer.clone().part(len, left);
        self.offset += len;
        Some(piece)
    }

    #[inline]
    pub fn is_piece(&self) -> bool {
        self.pieces.is_some()
    }
}

/// Names a connection, and no later one in the same place.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ConnectionId {
    pub index: u32,
    pub serial: u32,
}

impl ConnectionId {
    pub fn pack(self) -> u64 {
        u64::from(self.serial) << 32 | u64::from(self.index)
    }

    pub fn unpack(packed: u64) -> Self {
        Self {
            index: packed as u32,
            serial: (packed >> 32) as u32,
        }
    }
}

/// Where the bytes of an unexpected message are.
pub enum Payload {
    Eager {
        bytes: Box<[u8]>,
        confirms_delivery: bool,
    },
    /// With the sender, at this address of its own or at 0 if we cannot reach its memory.
    Rendezvous { address: u64 },
}

/// A message that no receive has taken yet.
pub struct Unexpected {
    pub envelope: Envelope,
    pub payload: Payload,
    /// The send's number at the sender.
    pub id: u32,
    pub sender: Arc<Address>,
    pub connection: ConnectionId,
    pub sequence: u64,
}

impl Unexpected {
    /// The memory that it takes.
    pub fn footprint(&self) -> u64 {
        let bytes = match &self.payload {
            Payload::Eager { bytes, .. } => bytes.len(),
            Payload::Rendezvous { .. } => 0,
        };
        (size_of::<Self>() + bytes) as u64
    }
}

#[inline(always)]
fn tags_match(which: &Receive, envelope: &Envelope) -> bool {
    (which.tag.unwrap_or(0) ^ envelope.tag.unwrap_or(0)) & !which.ignore == 0
}

/// A queue for each peer, after one for receives from anyone or messages from unknown senders.
struct ByPeer<T> {
    queues: Vec<VecDeque<T>>,
    len: usize,
}

#[inline(always)]
fn queue_of(peer: Option<Peer>) -> usize {
    peer.map_or(0, |peer| (peer.0 as usize).saturating_add(1))
}

impl<T> Default for ByPeer<T> {
    fn default() -> Self {
        Self {
            queues: Vec::new(),
            len: 0,
        }
    }
}

impl<T> ByPeer<T> {
    #[inline(always)]
    fn push(&mut self, peer: Option<Peer>, item: T) {
        let index = queue_of(peer);
        if index >= self.queues.len() {
            self.add_queues(index + 1);
        }
        self.queues[index].push_back(item);
        self.len += 1;
    }

    #[cold]
    fn add_queues(&mut self, count: usize) {
        self.queues.resize_with(count, VecDeque::new);
    }

    /// The first item of a queue that passes `test`, and its position.
    #[inline(always)]
    fn find(&self, queue: usize, test: impl Fn(&T) -> bool) -> Option<(usize, &T)> {
        let queue = self.queues.get(queue)?;
        match queue.front()? {
            first if test(first) => Some((0, first)),
            _ => queue.iter().enumerate().find(|(_, item)| test(item)),
        }
    }

    #[inline(always)]
    fn remove(&mut self, queue: usize, position: usize) -> Option<T> {
        let queue = &mut self.queues[queue];
        let item = match position {
            0 => queue.pop_front(),
            _ => queue.remove(position),
        };
        self.len -= 1;
        // The memory of a flood is given back when it is over.
        if queue.is_empty() && queue.capacity() > 1024 {
            *queue = VecDeque::new();
        }
        item
    }

    fn take_all(&mut self, peer: Option<Peer>) -> VecDeque<T> {
        let queue = self
            .queues
            .get_mut(queue_of(peer))
            .map(std::mem::take)
            .unwrap_or_default();
        self.len -= queue.len();
        queue
    }
}

#[derive(Default)]
pub struct Matcher {
    /// Untagged, then tagged.
    posted: [ByPeer<PostedReceive>; 2],
    unexpected: [ByPeer<Unexpected>; 2],
    pub claimed: HashMap<u64, Unexpected>,
    sequence: u64,
}

#[inline(always)]
fn class(tag: Option<u64>) -> usize {
    usize::from(tag.is_some())
}

impl Matcher {
    #[inline(always)]
    pub fn next_sequence(&mut self) -> u64 {
        self.sequence += 1;
        self.sequence
    }

    #[inline(always)]
    pub fn post(&mut self, mut receive: PostedReceive) {
        receive.sequence = self.next_sequence();
        self.posted[class(receive.which.tag)].push(receive.which.from, receive);
    }

    pub fn hold(&mut self, message: Unexpected) {
        self.unexpected[class(message.envelope.tag)].push(message.envelope.peer, message);
    }

    /// The oldest posted receive that takes this message.
    pub fn take_posted(&mut self, envelope: &Envelope) -> Option<PostedReceive> {
        let posted = &mut self.posted[class(envelope.tag)];
        let takes_it = |receive: &PostedReceive| tags_match(&receive.which, envelope);
        let own = queue_of(envelope.peer);
        let (queue, position) = match (posted.find(own, takes_it), posted.find(0, takes_it)) {
            (Some((_, directed)), Some((position, any))) if any.sequence < directed.sequence => {
                (0, position)
            }
            (Some((position, _)), _) => (own, position),
            (None, any) => (0, any?.0),
        };
        match posted.queues[queue][position].split(envelope.len) {
            None => posted.remove(queue, position),
            piece => piece,
        }
    }

    /// The same, if that is the first receive of the only queue that could take the message, and a
    /// plain one: reported, contiguous and long enough. It is given to `fill`.
    #[inline(always)]
    pub fn take_first_posted(
        &mut self,
        envelope: &Envelope,
        fill: impl FnOnce(&PostedReceive),
    ) -> Option<()> {
        let ByPeer { queues, len } = &mut self.posted[class(envelope.tag)];
        let (from_anyone, directed) = queues.split_first_mut()?;
        let queue = match envelope
            .peer
            .and_then(|peer| directed.get_mut(peer.0 as usize))
        {
            Some(directed) if from_anyone.is_empty() => directed,
            Some(directed) if !directed.is_empty() => return None,
            _ => from_anyone,
        };
        fill(queue.front().filter(|receive| {
            tags_match(&receive.which, envelope)
                && !receive.is_piece()
                && !receive.which.silent
                && receive.buffer.is_contiguous()
                && envelope.len <= receive.buffer.len()
        })?);
        queue.pop_front();
        *len -= 1;
        Some(())
    }

    #[inline(always)]
    pub fn has_posted(&self) -> bool {
        self.posted[0].len + self.posted[1].len != 0
    }

    #[inline]
    pub fn has_unexpected(&self, which: &Receive) -> bool {
        self.unexpected[class(which.tag)].len != 0
    }

    fn find_unexpected(&self, which: &Receive) -> Option<(usize, usize)> {
        let unexpected = &self.unexpected[class(which.tag)];
        let queues = match which.from {
            _ if unexpected.len == 0 => 0..0,
            None => 0..unexpected.queues.len(),
            peer => queue_of(peer)..queue_of(peer).saturating_add(1),
        };
        let candidates = queues.filter_map(|queue| {
            let (position, message) =
                unexpected.find(queue, |message| tags_match(which, &message.envelope))?;
            Some((message.sequence, (queue, position)))
        });
        candidates.min().map(|(_, place)| place)
    }

    /// The oldest unexpected message that this receive takes.
    pub fn take_unexpected(&mut self, which: &Receive) -> Option<Unexpected> {
        let (queue, position) = self.find_unexpected(which)?;
        self.unexpected[class(which.tag)].remove(queue, position)
    }

    pub fn peek(&self, which: &Receive) -> Option<Envelope> {
        let (queue, position) = self.find_unexpected(which)?;
        Some(self.unexpected[class(which.tag)].queues[queue][position].envelope)
    }

    /// Whether a receive waits for this very peer.
    pub fn expects(&self, peer: Peer) -> bool {
        (self.posted.iter()).any(|posted| posted.find(queue_of(Some(peer)), |_| true).is_some())
    }

    /// The memory of all unexpected messages.
    pub fn footprint(&self) -> u64 {
        let held = self
            .unexpected
            .iter()
            .flat_map(|class| &class.queues)
            .flatten();
        held.chain(self.claimed.values())
            .map(Unexpected::footprint)
            .sum()
    }

    /// Gives the messages of `old` that pass `test` to `new`: the address vector has changed.
    pub fn relabel(
        &mut self,
        old: Option<Peer>,
        new: Option<Peer>,
        test: impl Fn(&Address) -> bool,
    ) {
        let relabel = |message: &mut Unexpected| {
            if message.envelope.peer == old && test(&message.sender) {
                message.envelope.peer = new;
            }
        };
        self.claimed.values_mut().for_each(relabel);
        for unexpected in &mut self.unexpected {
            let mut messages = Vec::from(unexpected.take_all(old));
            messages.extend(unexpected.take_all(new));
            messages.sort_by_key(|message| message.sequence);
            for mut message in messages {
                relabel(&mut message);
                unexpected.push(message.envelope.peer, message);
            }
        }
    }

    /// Takes out the receives that are directed at `peer`, oldest first.
    pub fn take_directed(&mut self, peer: Peer) -> Vec<PostedReceive> {
        let classes = self.posted.iter_mut();
        let mut taken: Vec<_> = classes
            .flat_map(|posted| posted.take_all(Some(peer)))
            .collect();
        taken.sort_by_key(|receive| receive.sequence);
        taken
    }

    pub fn take_all_posted(&mut self) -> impl Iterator<Item = PostedReceive> + use<> {
        let classes = std::mem::take(&mut self.posted).into_iter();
        classes.flat_map(|posted| posted.queues).flatten()
    }

    pub fn take_by_context(&mut self, context: u64) -> Option<PostedReceive> {
        self.posted.iter_mut().find_map(|posted| {
            let (queue, position) = (0..posted.queues.len()).find_map(|queue| {
                let (position, _) =
                    posted.find(queue, |receive| receive.which.context == context)?;
                Some((queue, position))
            })?;
            posted.remove(queue, position)
        })
    }
}
