//! The native protocol, which two of our own ends speak over `xlio-fabric`.
//!
//! For each grain the initiator writes the slot's header, which withdraws the old grain, and then
//! the payload. When that has landed and the source still holds the grain, it sends `Grain`, and
//! the target commits. A slot is not written again until the target has acknowledged that.

mod link;
mod listener;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use xlio_fabric::{
    Access, AddressVector, Completion, CompletionQueue, Domain, Endpoint, Fabric, Kind, MAX_INJECT,
    Peer, Receive, Region, Transmit,
};

pub use self::link::{Link, Source};
pub use self::listener::Listener;
use super::Config;
use crate::time::Rate;
use crate::{Format, Result};

const VERSION: u32 = 2;
/// Room for the target info of the longest ring.
const MAX_MESSAGE: usize = 96 << 10;
const INBOXES: u64 = 8;

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// It is repeated while an answer is overdue. Target info of release 0.1.0 has no `secret`.
    Hello {
        version: u32,
        address: String,
        secret: Option<String>,
        format: Format,
        rate: Rate,
    },
    /// Target info whose regions have this session's keys.
    Welcome {
        info: String,
    },
    Refusal {
        reason: String,
        is_mismatch: bool,
    },
    /// `stamp` is when the source committed it.
    Grain {
        index: u64,
        valid: u16,
        is_invalid: bool,
        stamp: u64,
    },
    Samples {
        entry: u64,
        stamp: u64,
    },
    /// For one `Grain` or `Samples`.
    Acknowledge,
    /// The initiator is there, and has nothing to send.
    Beat,
    Goodbye,
}

pub enum Event {
    /// A message, and the session that it belongs to.
    Message(u64, Message),
    Done(Completion),
}

/// Names one connection to a target. It is also the context of its operations, so it is no inbox.
fn new_session() -> u64 {
    crate::random().max(INBOXES)
}

/// An endpoint, with buffers posted for control messages.
pub struct Control {
    pub endpoint: Endpoint,
    pub domain: Domain,
    pub peers: AddressVector,
    queue: CompletionQueue,
    inboxes: Region,
}

impl Control {
    /// Without a `service` it tries `preferred`, and then takes any.
    pub fn open(config: &Config, service: Option<&str>, preferred: Option<&str>) -> Result<Self> {
        let domain = Fabric::open(&config.interface).domain(config.options.clone())?;
        let (peers, queue) = (domain.address_vector()?, domain.completion_queue(4096)?);
        let open = |service| domain.endpoint(service, &peers, &queue, &queue);
        let endpoint = match service {
            None => open(preferred).or_else(|_| open(None)),
            service => open(service),
        }?;
        let inboxes = domain.allocate(INBOXES as usize * MAX_MESSAGE, Access::empty())?;
        let control = Self {
            endpoint,
            domain,
            peers,
            queue,
            inboxes,
        };
        (0..INBOXES).try_for_each(|inbox| control.post(inbox))?;
        Ok(control)
    }

    fn post(&self, inbox: u64) -> Result<()> {
        let start = inbox as usize * MAX_MESSAGE;
        Ok(self.endpoint.receive(
            self.inboxes.slice(start..start + MAX_MESSAGE)?,
            Receive::new(inbox),
        )?)
    }

    /// Asks for a failed completion when `peer` dies. Nobody sends tagged messages.
    pub fn watch(&self, peer: Peer, session: u64) -> Result<()> {
        Ok(self.endpoint.receive(
            xlio_fabric::Buffer::empty(),
            Receive::new(session).tag(0, 0).from(peer),
        )?)
    }

    pub fn send(&self, to: Peer, session: u64, message: &Message) -> Result<()> {
        let (json, how) = (
            serde_json::json!(message).to_string(),
            Transmit::new(session).report(false).data(session),
        );
        if json.len() <= MAX_INJECT {
            return Ok(self.endpoint.inject(to, json.as_bytes(), how)?);
        }
        let region = self.domain.allocate(json.len(), Access::empty())?;
        region.write(0, json.as_bytes())?;
        Ok(self.endpoint.send(to, region.slice(..)?, how)?)
    }

    /// The next event. What cannot be understood is dropped.
    pub fn next(&self, timeout: Duration) -> Result<Option<Event>> {
        let Some(done) = self.queue.wait(Some(timeout))? else {
            return Ok(None);
        };
        if done.kind != Kind::Receive || done.context >= INBOXES {
            return Ok(Some(Event::Done(done)));
        }
        let start = done.context as usize * MAX_MESSAGE;
        let json = self.inboxes.to_vec(start..start + done.len)?;
        self.post(done.context)?;
        let message = done.data.zip(serde_json::from_slice(&json).ok());
        Ok(Some(
            message.map_or(Event::Done(done), |(session, message)| {
                Event::Message(session, message)
            }),
        ))
    }
}
