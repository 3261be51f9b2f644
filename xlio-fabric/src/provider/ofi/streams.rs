//! Byte streams over libfabric's messages. Each is numbered, since providers such as EFA complete
//! out of order, and a window keeps the provider from buffering without bound.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::endpoint::{Event, RdmEndpoint};
use crate::address::Place;
use crate::provider::{Direct, Link, Mechanism, Port, Started, Transfer, Watch, random};
use crate::span::{Span, SpanMut, total};
use crate::{Address, Counters, Fault};

/// How many messages of a stream may be unread.
const WINDOW: u64 = 16;
/// The most streams that wait to be accepted, and the most peers that are remembered.
const MAX_PEERS: usize = 4096;
/// How long to sleep when the provider cannot wake us.
const POLL_INTERVAL: Duration = Duration::from_micros(250);

/// The first message of a stream; its body is the sender's address.
const OPEN: u64 = u64::from_le_bytes(*b"XLIOOFI\x01");
const DATA: u64 = 1;
const ACKNOWLEDGE: u64 = 2;
const CLOSE: u64 = 3;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct StreamHeader {
    kind: U64,
    /// The receiver's name for the stream. The two ends' names differ in the lowest bit.
    stream: U64,
    number: U64,
    /// How many of the receiver's messages the sender has read.
    read: U64,
}

#[derive(Default)]
struct Stream {
    peer: u64,
    sent: u64,
    /// How many of those the peer has read.
    acknowledged: u64,
    read: u64,
    /// What the peer knows of `read`.
    told: u64,
    inbox: [Option<Vec<u8>>; WINDOW as usize],
    offset: usize,
    /// How many messages the peer sent before it closed.
    last: Option<u64>,
    is_active: bool,
    is_broken: bool,
    unfinished_sends: usize,
    is_transferring: bool,
    outcome: Option<bool>,
}

/// All the streams on one endpoint.
struct Multiplexer {
    endpoint: RdmEndpoint,
    streams: HashMap<u64, Stream>,
    peers: HashMap<Vec<u8>, u64>,
    /// Streams that wait to be accepted, each with its peer's address.
    requests: VecDeque<(u64, Vec<u8>)>,
    /// libfabric said "not now", and will not say when.
    must_retry: bool,
}

impl Multiplexer {
    fn peer(&mut self, name: &[u8], is_connecting: bool) -> io::Result<u64> {
        if let Some(&peer) = self.peers.get(name) {
            // With no stream left, the entry may describe a process that has since restarted.
            if !is_connecting
                || self.streams.values().any(|stream| stream.peer == peer)
                || !self.endpoint.is_idle()
            {
                return Ok(peer);
            }
            self.peers.remove(name);
            self.endpoint.remove(peer);
        }
        if self.peers.len() >= MAX_PEERS {
            let is_used = |peer: &u64| self.streams.values().any(|stream| stream.peer == *peer);
            self.peers
                .extract_if(|_, peer| !is_used(peer))
                .for_each(|(_, peer)| self.endpoint.remove(peer));
        }
        let peer = self.endpoint.insert(name)?;
        self.peers.insert(name.into(), peer);
        Ok(peer)
    }

    /// Sends one message with as much of `parts` as fits after `skip`. `None` means "not now".
    fn emit(&mut self, id: u64, kind: u64, parts: &[Span<'_>], skip: usize) -> Option<usize> {
        let stream = self
            .streams
            .get_mut(&id)
            .filter(|stream| !stream.is_broken)?;
        let header = StreamHeader {
            kind: kind.into(),
            stream: (id ^ 1).into(),
            number: stream.sent.into(),
            read: stream.read.into(),
        };
        let mut len = 0;
        let taken = self.endpoint.send(stream.peer, id, |message| {
            let (head, body) = message.split_at_mut(size_of::<StreamHeader>());
            head.copy_from_slice(header.as_bytes());
            len = SpanMut::from(body).gather(parts, skip);
            head.len() + len
        });
        stream.is_broken = taken.is_err();
        if !matches!(taken, Ok(true)) {
            self.must_retry = true;
            return None;
        }
        stream.sent += u64::from(kind == DATA || kind == OPEN);
        stream.told = stream.read;
        stream.unfinished_sends += 1;
        Some(len)
    }

    fn poll(&mut self) {
        let Self {
            endpoint,
            streams,
            requests,
            ..
        } = self;
        endpoint.poll(|event| match event {
            Event::Ended {
                link,
                is_send,
                succeeded,
            } => {
                let Some(stream) = streams.get_mut(&link) else {
                    return;
                };
                if is_send {
                    stream.unfinished_sends = stream.unfinished_sends.saturating_sub(1);
                    stream.is_broken |= !succeeded;
                } else {
                    stream.outcome = Some(succeeded);
                }
            }
            Event::Received(message) => {
                let Ok((header, body)) = StreamHeader::read_from_prefix(message) else {
                    return;
                };
                match streams.get_mut(&header.stream.get()) {
                    Some(stream) => stream.take(&header, body),
                    None if header.kind == OPEN && requests.len() < MAX_PEERS => {
                        requests.push_back((header.stream.get(), body.into()))
                    }
                    None => {}
                }
            }
        });
    }
}

impl Stream {
    fn take(&mut self, header: &StreamHeader, body: &[u8]) {
        let number = header.number.get();
        self.acknowledged = self.acknowledged.max(header.read.get().min(self.sent));
        match header.kind.get() {
            DATA if number.wrapping_sub(self.read) < WINDOW && !body.is_empty() => {
                self.inbox[(number % WINDOW) as usize].get_or_insert_with(|| body.into());
            }
            ACKNOWLEDGE => {}
            CLOSE => self.last = Some(number),
            _ => self.is_broken = true,
        }
    }
}

#[derive(Clone)]
struct Shared(Arc<Mutex<Multiplexer>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Multiplexer> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn link(&self, id: u64, stream: Stream) -> Box<dyn Link> {
        self.lock().streams.insert(id, stream);
        Box::new(OfiLink {
            mux: self.clone(),
            id,
        })
    }
}

pub fn port(endpoint: RdmEndpoint) -> Box<dyn Port> {
    let mux = Multiplexer {
        endpoint,
        streams: HashMap::new(),
        peers: HashMap::new(),
        requests: VecDeque::new(),
        must_retry: false,
    };
    Box::new(Shared(Arc::new(Mutex::new(mux))))
}

impl Port for Shared {
    fn connect(&mut self, to: &Address) -> io::Result<Box<dyn Link>> {
        let Place::Ofi(name) = &to.0 else {
            return Err(ErrorKind::InvalidInput.into());
        };
        let peer = self.lock().peer(name, true)?;
        Ok(self.link(
            random(),
            Stream {
                peer,
                is_active: true,
                ..Stream::default()
            },
        ))
    }

    fn accept(&mut self) -> Option<Box<dyn Link>> {
        let mut mux = self.lock();
        let (id, name) = mux
            .requests
            .pop_front()
            .filter(|(id, _)| !mux.streams.contains_key(id))?;
        let peer = mux.peer(&name, false).ok()?;
        drop(mux);
        Some(self.link(
            id,
            Stream {
                peer,
                read: 1,
                ..Stream::default()
            },
        ))
    }

    fn carries_links(&self) -> bool {
        true
    }

    fn drive(&mut self) -> bool {
        let mut mux = self.lock();
        mux.must_retry = false;
        mux.poll();
        !mux.requests.is_empty()
    }

    fn arm(&mut self, watch: &mut Watch) {
        let mut mux = self.lock();
        match mux.endpoint.try_wait() {
            Some(None) => watch.at_most(Duration::ZERO),
            Some(Some(descriptor)) => watch.read(descriptor),
            None => watch.at_most(POLL_INTERVAL),
        }
        if mux.must_retry || !mux.endpoint.is_idle() {
            watch.at_most(POLL_INTERVAL);
        }
    }
}

impl Drop for Multiplexer {
    /// Gives the last `CLOSE` messages a moment to leave.
    fn drop(&mut self) {
        let start = Instant::now();
        while !self.endpoint.is_idle() && start.elapsed() < Duration::from_millis(20) {
            self.poll();
        }
    }
}

struct OfiLink {
    mux: Shared,
    id: u64,
}

impl Link for OfiLink {
    fn send(&mut self, parts: &[Span<'_>]) -> io::Result<usize> {
        let mux = &mut *self.mux.lock();
        let mut sent = 0;
        loop {
            let stream = &mux.streams[&self.id];
            if stream.is_broken && sent == 0 {
                return Err(ErrorKind::BrokenPipe.into());
            }
            if stream.is_active && stream.acknowledged == 0 {
                // Data must not overtake this.
                if stream.sent == 0 {
                    mux.emit(self.id, OPEN, &[mux.endpoint.name.clone()[..].into()], 0);
                }
                return Ok(0);
            }
            let may_send = sent < total(parts) && stream.sent - stream.acknowledged < WINDOW;
            match may_send
                .then(|| mux.emit(self.id, DATA, parts, sent))
                .flatten()
            {
                Some(len) => sent += len,
                None => return Ok(sent),
            }
        }
    }

    fn receive(&mut self, mut into: SpanMut<'_>) -> io::Result<usize> {
        let mux = &mut *self.mux.lock();
        let stream = mux
            .streams
            .get_mut(&self.id)
            .ok_or(ErrorKind::NotConnected)?;
        let next = &mut stream.inbox[(stream.read % WINDOW) as usize];
        let len = match next {
            Some(message) => {
                let len = into.fill(&message[stream.offset..]);
                stream.offset += len;
                if stream.offset == message.len() {
                    (*next, stream.offset) = (None, 0);
                    stream.read += 1;
                }
                len
            }
            None if stream.is_broken || stream.last == Some(stream.read) => {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            None => 0,
        };
        if stream.read - stream.told >= WINDOW / 2 {
            mux.emit(self.id, ACKNOWLEDGE, &[], 0);
        }
        Ok(len)
    }

    fn is_flushed(&mut self) -> bool {
        self.mux.lock().streams[&self.id].unfinished_sends == 0
    }

    fn direct(&mut self) -> Option<&mut dyn Direct> {
        Some(self)
    }
}

impl Direct for OfiLink {
    /// One transfer at a time, since few providers order large writes.
    fn start(&mut self, transfer: Transfer<'_>, counters: &mut Counters) -> io::Result<Started> {
        let mux = &mut *self.mux.lock();
        let stream = mux
            .streams
            .get_mut(&self.id)
            .ok_or(ErrorKind::NotConnected)?;
        let local = transfer
            .local
            .memory()
            .and_then(|memory| memory.registration.as_ref());
        let Some(local) = local.filter(|_| {
            transfer.prefer != Mechanism::Mapping && mux.endpoint.can_transfer(transfer.local.len())
        }) else {
            return Ok(Started::Unable);
        };
        if stream.is_transferring {
            return Ok(Started::Busy);
        }
        if !mux
            .endpoint
            .transfer(stream.peer, self.id, &transfer, local)?
        {
            mux.must_retry = true;
            return Ok(Started::Busy);
        }
        stream.is_transferring = true;
        counters.bulk_bytes += transfer.local.len() as u64;
        Ok(Started::Pending)
    }

    fn finished(&mut self) -> Option<Result<(), Fault>> {
        let mut mux = self.mux.lock();
        let stream = mux.streams.get_mut(&self.id)?;
        let succeeded = stream.outcome.take()?;
        stream.is_transferring = false;
        Some(if succeeded {
            Ok(())
        } else {
            Err(Fault::PeerLost)
        })
    }
}

impl Drop for OfiLink {
    fn drop(&mut self) {
        let mut mux = self.mux.lock();
        if mux
            .streams
            .get(&self.id)
            .is_some_and(|stream| stream.last.is_none() && stream.read != 0)
        {
            mux.emit(self.id, CLOSE, &[], 0);
        }
        mux.streams.remove(&self.id);
    }
}
