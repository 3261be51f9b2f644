//! The target's end of the native protocol.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use subtle::ConstantTimeEq;
use xlio_fabric::{Access, Address, Peer, Region};

use super::{Control, Event, Message, VERSION};
use crate::fabrics::info::{FabricAddress, RemoteRegion, description};
use crate::fabrics::receiver::Receiver;
use crate::fabrics::{Arrival, Config, TAKEOVER, TargetInfo, provider_name};
use crate::layout::Slot;
use crate::{Flow, Result};

/// How many callers' addresses are kept, so that answers to them can leave.
const MAX_CALLERS: usize = 64;

/// An initiator that has been let in. Its keys end with it, so that it cannot write afterwards.
struct Session {
    id: u64,
    peer: Peer,
    heard: Instant,
    regions: Vec<Region>,
}

pub struct Listener {
    session: Option<Session>,
    control: Control,
    callers: VecDeque<Peer>,
    secret: String,
}

impl Listener {
    pub fn open(
        config: &Config,
        service: Option<&str>,
        preferred: &str,
        secret: String,
    ) -> Result<Self> {
        Ok(Self {
            session: None,
            control: Control::open(config, service, Some(preferred))?,
            callers: VecDeque::new(),
            secret,
        })
    }

    /// Target info for this endpoint alone, without keys. Fails if the flow cannot be registered.
    pub fn info(&self, receiver: &Receiver) -> Result<TargetInfo> {
        let mut info = self.describe(receiver, &self.register(receiver)?);
        info.regions.iter_mut().for_each(|region| region.rkey = 0);
        Ok(info)
    }

    fn register(&self, receiver: &Receiver) -> Result<Vec<Region>> {
        let (domain, access) = (&self.control.domain, Access::REMOTE_WRITE);
        Ok(match receiver.bounce {
            Some(ring) => {
                vec![domain.allocate((ring.entry_count * ring.entry_size) as usize, access)?]
            }
            None => (receiver.flow().media.iter())
                .map(|grain| domain.map_file(&grain.file, grain.len(), access))
                .collect::<xlio_fabric::Result<_>>()?,
        })
    }

    fn describe(&self, receiver: &Receiver, regions: &[Region]) -> TargetInfo {
        let (address, interface) = (
            self.control.endpoint.address(),
            self.control.domain.interface(),
        );
        let describe = |region: &Region| RemoteRegion {
            addr: 0,
            len: region.size() as u64,
            rkey: region.key(),
        };
        TargetInfo {
            id: crate::random(),
            provider: provider_name(interface),
            fabric_address: FabricAddress::of_native(address),
            regions: regions.iter().map(describe).collect(),
            bounce: receiver.bounce,
            address: address.clone(),
            flow: Some(receiver.flow().definition().id()),
            node: (interface.node.parse().ok()).filter(|_| interface.ofi_provider.is_some()),
            extension: None,
        }
    }

    /// Whether an initiator is feeding the flow.
    pub fn is_active(&self) -> bool {
        (self.session.as_ref()).is_some_and(|session| session.heard.elapsed() < TAKEOVER)
    }

    /// Gives `None` after `timeout`, or when a signal handler has run. While `is_taken`, the
    /// other protocol has the flow.
    pub fn poll(
        &mut self,
        receiver: &mut Receiver,
        is_taken: bool,
        timeout: Duration,
    ) -> Result<Option<Arrival>> {
        let start = Instant::now();
        while let Some(event) = self.control.next(timeout.saturating_sub(start.elapsed()))? {
            let current = self.session.as_ref().map(|session| session.id);
            let arrival = match event {
                Event::Message(id, message) if Some(id) == current => {
                    self.on_message(message, receiver)?
                }
                Event::Message(id, hello) => self.on_hello(id, &hello, receiver, is_taken)?,
                Event::Done(done) if Some(done.context) == current && done.fault.is_some() => {
                    self.end_session();
                    Some(Arrival::Disconnected)
                }
                Event::Done(_) => None,
            };
            if arrival.is_some() {
                return Ok(arrival);
            }
        }
        Ok(None)
    }

    fn end_session(&mut self) {
        if let Some(session) = self.session.take() {
            let _ = self.control.endpoint.cancel(session.id);
            self.callers.push_back(session.peer);
        }
    }

    /// Tells the initiator too.
    pub fn close_session(&mut self) {
        if let Some(session) = &self.session {
            let _ = self
                .control
                .send(session.peer, session.id, &Message::Goodbye);
        }
        self.end_session();
    }

    /// Why a greeting is refused, and whether that is for its format. A caller without the secret
    /// learns nothing of the flow.
    fn objection(&self, hello: &Message, flow: &Flow) -> Option<(String, bool)> {
        let Message::Hello {
            version,
            secret,
            format,
            rate,
            ..
        } = hello
        else {
            return None;
        };
        let ours = flow.definition();
        let reason = match secret {
            _ if *version != VERSION => {
                format!("the initiator speaks version {version}, and the target {VERSION}")
            }
            None => "the target info is from release 0.1.0, and has no secret: use the info that the target prints now".into(),
            Some(secret) if !bool::from(secret.as_bytes().ct_eq(self.secret.as_bytes())) => {
                "the secret in the target info is not this target's".into()
            }
            Some(_) if (*format, *rate) != (ours.format(), ours.rate()) => {
                let ours = description(ours);
                let reason = format!("the flows differ: the source is {format} at {rate}, the target {ours}");
                return Some((reason, true));
            }
            Some(_) => return None,
        };
        Some((reason, false))
    }

    fn on_hello(
        &mut self,
        id: u64,
        hello: &Message,
        receiver: &Receiver,
        is_taken: bool,
    ) -> Result<Option<Arrival>> {
        let Message::Hello { address, .. } = hello else {
            return Ok(None);
        };
        let current = self.session.as_ref().map(|session| session.peer);
        while self.callers.len() >= MAX_CALLERS {
            if let Some(oldest) = self.callers.pop_front().filter(|&it| Some(it) != current) {
                self.control.peers.remove(oldest)?;
            }
        }
        let insert = |address: Address| Ok((self.control.peers.insert(&address)?, address));
        let Ok((peer, address)) = address.parse().and_then(insert) else {
            return Ok(None);
        };
        let is_taken = is_taken || (self.is_active() && current != Some(peer));
        let objection = (self.objection(hello, receiver.flow()))
            .or(is_taken.then(|| ("the target is taken by another initiator".into(), false)));
        if let Some((reason, is_mismatch)) = objection {
            self.callers.push_back(peer);
            let refusal = Message::Refusal {
                reason: reason.clone(),
                is_mismatch,
            };
            // A caller that does not read its answers gets no more of them.
            let _ = self.control.send(peer, id, &refusal);
            return Ok(Some(Arrival::Refused(reason)));
        }
        self.end_session();
        let regions = self.register(receiver)?;
        let welcome = Message::Welcome {
            info: self.describe(receiver, &regions).to_json(),
        };
        self.session = Some(Session {
            id,
            peer,
            heard: Instant::now(),
            regions,
        });
        let watched = self.control.watch(peer, id);
        if watched
            .and_then(|()| self.control.send(peer, id, &welcome))
            .is_err()
        {
            self.end_session();
            return Ok(Some(Arrival::Disconnected));
        }
        Ok(Some(Arrival::Connected(address)))
    }

    fn on_message(&mut self, message: Message, receiver: &mut Receiver) -> Result<Option<Arrival>> {
        let Some(session) = &mut self.session else {
            return Ok(None);
        };
        session.heard = Instant::now();
        let arrival = match message {
            Message::Grain {
                index,
                valid,
                is_invalid,
                stamp,
            } => receiver.grain(
                Slot {
                    index,
                    is_invalid,
                    valid,
                },
                Some(stamp),
            )?,
            Message::Samples { entry, stamp } => {
                match receiver.bounce.filter(|ring| entry < ring.entry_count) {
                    Some(ring) => {
                        let (start, size) = ((entry * ring.entry_size) as usize, ring.entry_size);
                        let entry = session.regions[0].to_vec(start..start + size as usize)?;
                        receiver.samples(&entry, Some(stamp))?
                    }
                    None => None,
                }
            }
            Message::Beat | Message::Hello { .. } => return Ok(None),
            _ => None,
        };
        let (peer, id) = (session.peer, session.id);
        if arrival.is_none() || self.control.send(peer, id, &Message::Acknowledge).is_err() {
            self.close_session();
        }
        Ok(arrival.or(Some(Arrival::Disconnected)))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.close_session();
    }
}
