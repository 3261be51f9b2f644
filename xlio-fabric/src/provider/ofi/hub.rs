//! Byte streams over libfabric's messages. Each is numbered, since providers such as EFA complete
//! out of order, and a window keeps the provider from buffering without bound.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind, IoSlice};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::station::{Event, Station};
use crate::address::Place;
use crate::provider::{
    Direct, Link, Mechanism, Port, Started, Transfer, Watch, gather, random, total,
};
use crate::{Address, Counters, Fault};

/// How many messages of a stream may be unread.
const WINDOW: u64 = 16;
/// The most streams that wait to be accepted, and the most peers that are remembered.
const MAX_PEERS: usize = 4096;
/// How long to sleep when the provider cannot wake us.
const NAP: Duration = Duration::from_micros(250);

/// The first message of a stream; its body is the sender's address.
const OPEN: u64 = u64::from_le_bytes(*b"XLIOOFI\x01");
const DATA: u64 = 1;
const ACKNOWLEDGE: u64 = 2;
const CLOSE: u64 = 3;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Label {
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
    is_dialler: bool,
    is_broken: bool,
    unfinished_sends: usize,
    is_transferring: bool,
    outcome: Option<bool>,
}

struct Hub {
    station: Station,
    streams: HashMap<u64, Stream>,
    peers: HashMap<Vec<u8>, u64>,
    callers: VecDeque<(u64, Vec<u8>)>,
    /// libfabric said "not now", and will not say when.
    must_retry: bool,
}

impl Hub {
    fn peer(&mut self, name: &[u8], is_dialling: bool) -> io::Result<u64> {
        if let Some(&peer) = self.peers.get(name) {
            // With no stream left, the entry may describe a process that has since restarted.
            if !is_dialling
                || self.streams.values().any(|stream| stream.peer == peer)
                || !self.station.is_idle()
            {
                return Ok(peer);
            }
            self.peers.remove(name);
            self.station.remove(peer);
        }
        if self.peers.len() >= MAX_PEERS {
            let is_used = |peer: &u64| self.streams.values().any(|stream| stream.peer == *peer);
            self.peers
                .extract_if(|_, peer| !is_used(peer))
                .for_each(|(_, peer)| self.station.remove(peer));
        }
        let peer = self.station.insert(name)?;
        self.peers.insert(name.into(), peer);
        Ok(peer)
    }

    /// Sends one message with as much of `parts` as fits after `skip`. `None` means "not now".
    fn emit(&mut self, id: u64, kind: u64, parts: &[IoSlice<'_>], skip: usize) -> Option<usize> {
        let stream = self
            .streams
            .get_mut(&id)
            .filter(|stream| !stream.is_broken)?;
        let label = Label {
            kind: kind.into(),
            stream: (id ^ 1).into(),
            number: stream.sent.into(),
            read: stream.read.into(),
        };
        let mut len = 0;
        let taken = self.station.send(stream.peer, id, |message| {
            let (head, body) = message.split_at_mut(size_of::<Label>());
            head.copy_from_slice(label.as_bytes());
            len = gather(parts, skip, body);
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
            station,
            streams,
            callers,
            ..
        } = self;
        station.poll(|event| match event {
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
                let Ok((label, body)) = Label::read_from_prefix(message) else {
                    return;
                };
                match streams.get_mut(&label.stream.get()) {
                    Some(stream) => stream.take(&label, body),
                    None if label.kind == OPEN && callers.len() < MAX_PEERS => {
                        callers.push_back((label.stream.get(), body.into()))
                    }
                    None => {}
                }
            }
        });
    }
}

impl Stream {
    fn take(&mut self, label: &Label, body: &[u8]) {
        let number = label.number.get();
        self.acknowledged = self.acknowledged.max(label.read.get().min(self.sent));
        match label.kind.get() {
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
struct Shared(Arc<Mutex<Hub>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Hub> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn link(&self, id: u64, stream: Stream) -> Box<dyn Link> {
        self.lock().streams.insert(id, stream);
        Box::new(OfiLink {
            hub: self.clone(),
            id,
        })
    }
}

pub fn port(station: Station) -> Box<dyn Port> {
    let hub = Hub {
        station,
        streams: HashMap::new(),
        peers: HashMap::new(),
        callers: VecDeque::new(),
        must_retry: false,
    };
    Box::new(Shared(Arc::new(Mutex::new(hub))))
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
                is_dialler: true,
                ..Stream::default()
            },
        ))
    }

    fn accept(&mut self) -> Option<Box<dyn Link>> {
        let mut hub = self.lock();
        let (id, name) = hub
            .callers
            .pop_front()
            .filter(|(id, _)| !hub.streams.contains_key(id))?;
        let peer = hub.peer(&name, false).ok()?;
        drop(hub);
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
        let mut hub = self.lock();
        hub.must_retry = false;
        hub.poll();
        !hub.callers.is_empty()
    }

    fn arm(&mut self, watch: &mut Watch) {
        let mut hub = self.lock();
        match hub.station.try_wait() {
            Some(None) => watch.at_most(Duration::ZERO),
            Some(Some(descriptor)) => watch.read(descriptor),
            None => watch.at_most(NAP),
        }
        if hub.must_retry || !hub.station.is_idle() {
            watch.at_most(NAP);
        }
    }
}

impl Drop for Hub {
    /// Gives the last `CLOSE` messages a moment to leave.
    fn drop(&mut self) {
        let start = Instant::now();
        while !self.station.is_idle() && start.elapsed() < Duration::from_millis(20) {
            self.poll();
        }
    }
}

struct OfiLink {
    hub: Shared,
    id: u64,
}

impl Link for OfiLink {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let hub = &mut *self.hub.lock();
        let mut sent = 0;
        loop {
            let stream = &hub.streams[&self.id];
            if stream.is_broken && sent == 0 {
                return Err(ErrorKind::BrokenPipe.into());
            }
            if stream.is_dialler && stream.acknowledged == 0 {
                // Data must not overtake this.
                if stream.sent == 0 {
                    hub.emit(self.id, OPEN, &[IoSlice::new(&hub.station.name.clone())], 0);
                }
                return Ok(0);
            }
            let may_send = sent < total(parts) && stream.sent - stream.acknowledged < WINDOW;
            match may_send
                .then(|| hub.emit(self.id, DATA, parts, sent))
                .flatten()
            {
                Some(len) => sent += len,
                None => return Ok(sent),
            }
        }
    }

    fn receive(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let hub = &mut *self.hub.lock();
        let stream = hub
            .streams
            .get_mut(&self.id)
            .ok_or(ErrorKind::NotConnected)?;
        let next = &mut stream.inbox[(stream.read % WINDOW) as usize];
        let len = match next {
            Some(message) => {
                let len = gather(&[IoSlice::new(message)], stream.offset, into);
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
            hub.emit(self.id, ACKNOWLEDGE, &[], 0);
        }
        Ok(len)
    }

    fn is_flushed(&mut self) -> bool {
        self.hub.lock().streams[&self.id].unfinished_sends == 0
    }

    fn direct(&mut self) -> Option<&mut dyn Direct> {
        Some(self)
    }
}

impl Direct for OfiLink {
    /// One transfer at a time, since few providers order large writes.
    fn start(&mut self, transfer: Transfer<'_>, counters: &mut Counters) -> io::Result<Started> {
        let hub = &mut *self.hub.lock();
        let stream = hub
            .streams
            .get_mut(&self.id)
            .ok_or(ErrorKind::NotConnected)?;
        let local = transfer
            .local
            .memory()
            .and_then(|memory| memory.registration.as_ref());
        let Some(local) = local.filter(|_| {
            transfer.prefer != Mechanism::Mapping && hub.station.can_transfer(transfer.local.len())
        }) else {
            return Ok(Started::Unable);
        };
        if stream.is_transferring {
            return Ok(Started::Busy);
        }
        if !hub
            .station
            .transfer(stream.peer, self.id, &transfer, local)?
        {
            hub.must_retry = true;
            return Ok(Started::Busy);
        }
        stream.is_transferring = true;
        counters.bulk_bytes += transfer.local.len() as u64;
        Ok(Started::Pending)
    }

    fn finished(&mut self) -> Option<Result<(), Fault>> {
        let mut hub = self.hub.lock();
        let stream = hub.streams.get_mut(&self.id)?;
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
        let mut hub = self.hub.lock();
        if hub
            .streams
            .get(&self.id)
            .is_some_and(|stream| stream.last.is_none() && stream.read != 0)
        {
            hub.emit(self.id, CLOSE, &[], 0);
        }
        hub.streams.remove(&self.id);
    }
}
