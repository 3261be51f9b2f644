//! The initiator's end of the native protocol.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xlio_fabric::{Access, Kind, Peer, Provider, Region, Remote, Transmit};

use super::{Control, Event, Message, VERSION, new_session};
use crate::fabrics::info::RemoteRegion;
use crate::fabrics::link::{self, Failure, RemoteRing, WINDOW};
use crate::fabrics::{Config, TargetInfo};
use crate::layout::{Slot, grain_header};
use crate::mapped::Mapped;
use crate::{Flow, Result};

const HEARTBEAT: Duration = Duration::from_millis(500);

/// An initiator's endpoint, and each grain's file, which is sent from where it lies.
pub struct Source {
    grains: Arc<[Region]>,
    control: Arc<Control>,
}

impl Source {
    pub fn open(config: &Config, flow: &Flow) -> Result<Self> {
        let mut source = Self {
            grains: Arc::default(),
            control: Arc::new(Control::open(config, config.service.as_deref(), None)?),
        };
        source.register(flow).map(|()| source)
    }

    /// Before Linux 6.2 an adapter cannot pin a shared mapping that is read-only, and before
    /// libfabric 2.5 EFA cannot. So for those the files are opened for writing, where that is allowed.
    pub fn register(&mut self, flow: &Flow) -> Result<()> {
        let domain = &self.control.domain;
        let register = |grain: &Mapped| {
            let map = |file: &File| domain.map_file(file, grain.len(), Access::empty());
            let writable = || File::options().read(true).write(true).open(&grain.path);
            // `ofi` would not fail, but copy.
            if domain.interface().provider == Provider::Ofi
                && let Ok(file) = writable()
            {
                return map(&file);
            }
            map(&grain.file).or_else(|error| map(&writable().map_err(|_| error)?))
        };
        let grains = flow.media.iter().filter(|_| flow.grains().is_ok());
        self.grains = grains.map(register).collect::<xlio_fabric::Result<_>>()?;
        Ok(())
    }

    pub fn next_event(&self, timeout: Duration) -> Result<Option<Event>> {
        self.control.next(timeout)
    }

    pub fn connect(&self, info: &TargetInfo, flow: &Flow) -> Result<Link> {
        let (control, definition) = (&self.control, flow.definition());
        let mut link = Link {
            peer: control.peers.insert(&info.address)?,
            session: new_session(),
            hello: Message::Hello {
                version: VERSION,
                address: control.endpoint.address().to_string(),
                secret: info.extension.as_ref().map(|it| it.secret.clone()),
                format: definition.format(),
                rate: definition.rate(),
            },
            last_sent: Instant::now(),
            ring: RemoteRing::default(),
            regions: Vec::new(),
            entry_stride: 0,
            staging: None,
            grains: self.grains.clone(),
            control: control.clone(),
        };
        control.watch(link.peer, link.session)?;
        link.greet().map(|()| link)
    }
}

pub struct Link {
    peer: Peer,
    session: u64,
    hello: Message,
    last_sent: Instant,
    pub ring: RemoteRing,
    /// Empty until the target has welcomed us.
    regions: Vec<RemoteRegion>,
    /// The distance between bounce entries, which share one region.
    entry_stride: u64,
    /// Room for a window of bounce entries, and how many have been sent from it.
    staging: Option<(Region, usize)>,
    grains: Arc<[Region]>,
    control: Arc<Control>,
}

impl Link {
    pub fn owns(&self, event: &Event) -> bool {
        match event {
            Event::Message(session, _) => *session == self.session,
            Event::Done(done) => done.context == self.session,
        }
    }

    fn greet(&mut self) -> Result<()> {
        self.last_sent = Instant::now();
        self.control.send(self.peer, self.session, &self.hello)
    }

    fn send(&mut self, message: &Message) -> Result<()> {
        self.last_sent = Instant::now();
        self.control.send(self.peer, self.session, message)
    }

    /// Shows that we are there, if nothing else has for a while.
    pub fn keep_alive(&mut self, is_idle: bool) -> Result<()> {
        if self.last_sent.elapsed() < HEARTBEAT {
            Ok(())
        } else if is_idle && !self.regions.is_empty() {
            self.send(&Message::Beat)
        } else {
            // A target that closed while it owed an answer fails nothing here. This fails if it is
            // still gone, and is answered if it is back. One that is only slow ignores it.
            self.greet()
        }
    }

    pub fn on_event(
        &mut self,
        event: Event,
        flow: &Flow,
    ) -> std::result::Result<Option<link::Event>, Failure> {
        let message = match event {
            Event::Message(_, message) => message,
            Event::Done(done) => {
                return match done.fault {
                    Some(fault) => Err(Failure::Lost(fault.to_string())),
                    None => Ok((done.kind == Kind::Write).then_some(link::Event::Landed)),
                };
            }
        };
        match message {
            Message::Acknowledge => Ok(Some(link::Event::Acknowledged)),
            Message::Welcome { info } if self.regions.is_empty() => {
                let TargetInfo {
                    regions, bounce, ..
                } = TargetInfo::parse(&info)?;
                self.ring = RemoteRing::new(flow.layout().ring, &regions, bounce)?;
                if let Some(bounce) = bounce {
                    let (domain, len) = (&self.control.domain, WINDOW * self.ring.entry_size);
                    let staging = domain.allocate(len, Access::empty());
                    self.staging = Some((staging.map_err(crate::Error::from)?, 0));
                    self.entry_stride = bounce.entry_size;
                }
                self.regions = regions;
                Ok(Some(link::Event::Connected))
            }
            Message::Refusal {
                reason,
                is_mismatch,
            } => {
                let reason = reason.replace(char::is_control, " ");
                Err(match is_mismatch {
                    true => Failure::Mismatch(reason),
                    false => Failure::Refused(reason),
                })
            }
            _ => Err(Failure::Refused("the target has closed".into())),
        }
    }

    fn in_slot(&self, index: u64, offset: usize) -> Remote {
        Remote {
            key: self.regions[(index % self.ring.count) as usize].rkey,
            offset: offset as u64,
        }
    }
}

impl link::Link for Link {
    fn open_grain(&mut self, flow: &Flow, index: u64) -> Result<()> {
        let size = flow.layout().ring.unit_size();
        let header = grain_header(Slot::opened(index), size, flow.grains()?.slices);
        let (at, how) = (
            self.in_slot(index, 0),
            Transmit::new(self.session).report(false),
        );
        Ok((self.control.endpoint).inject_write(self.peer, &header, at, how)?)
    }

    fn write_grain(
        &mut self,
        _: &Flow,
        index: u64,
        bytes: Range<usize>,
        is_last: bool,
    ) -> Result<()> {
        let at = self.in_slot(index, bytes.start);
        let bytes = self.grains[(index % self.grains.len() as u64) as usize].slice(bytes)?;
        let how = Transmit::new(self.session).report(is_last);
        Ok(self.control.endpoint.write(self.peer, bytes, at, how)?)
    }

    fn commit_grain(&mut self, _: &Flow, slot: Slot, stamp: u64) -> Result<()> {
        self.send(&Message::Grain {
            index: slot.index,
            valid: slot.valid,
            is_invalid: slot.is_invalid,
            stamp,
        })
    }

    fn write_samples(&mut self, entry: u64, bytes: Vec<u8>) -> Result<()> {
        let Some((staging, sent)) = &mut self.staging else {
            return Ok(());
        };
        let start = *sent % WINDOW * self.ring.entry_size;
        *sent += 1;
        staging.write(start, &bytes)?;
        let at = Remote {
            key: self.regions[0].rkey,
            offset: entry.saturating_mul(self.entry_stride),
        };
        let bytes = staging.slice(start..start + bytes.len())?;
        Ok((self.control.endpoint).write(self.peer, bytes, at, Transmit::new(self.session))?)
    }

    fn commit_samples(&mut self, entry: u64, stamp: u64) -> Result<()> {
        self.send(&Message::Samples { entry, stamp })
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if !self.regions.is_empty() {
            let _ = self.send(&Message::Goodbye);
        }
        let _ = self.control.peers.remove(self.peer);
    }
}
