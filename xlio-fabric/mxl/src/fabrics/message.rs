//! The messages around the media, and the endpoint that carries both.
//!
//! For each grain the initiator writes the slot's header, which withdraws the old grain, and then
//! the payload. When that has landed and the source still holds the grain, it sends `Grain`, and
//! the target commits. A slot is not written again until the target has acknowledged that.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use xlio_fabric::{
    Access, AddressVector, Completion, CompletionQueue, Domain, Endpoint, Fabric, Kind, MAX_INJECT,
    Peer, Receive, Region, Transmit,
};

use super::Config;
use crate::time::Rate;
use crate::{Format, Result};

pub const VERSION: u32 = 1;
/// Room for the target info of the longest ring.
const MAX_MESSAGE: usize = 96 << 10;
const INBOXES: u64 = 8;
/// A bounce entry begins with room for a head and a count, as upstream's does.
pub const ENTRY_HEADER: usize = 16;

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// `flow` and `keys` are the ids in the target info that the initiator has. It is repeated while an
    /// answer is overdue.
    Hello {
        version: u32,
        address: String,
        flow: String,
        keys: u64,
        format: Format,
        rate: Rate,
    },
    /// With the target info, if the initiator's is out of date.
    Welcome {
        info: Option<String>,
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
pub fn new_session() -> u64 {
    crate::domain::random().max(INBOXES)
}

pub struct Station {
    pub endpoint: Endpoint,
    pub domain: Domain,
    pub peers: AddressVector,
    queue: CompletionQueue,
    inboxes: Region,
}

impl Station {
    /// Tries `preferred` if the configuration names no service.
    pub fn open(config: &Config, preferred: Option<&str>) -> Result<Self> {
        let domain = Fabric::open(&config.interface).domain(config.options.clone())?;
        let (peers, queue) = (domain.address_vector()?, domain.completion_queue(4096)?);
        let open = |service| domain.endpoint(service, &peers, &queue, &queue);
        let endpoint = match config.service.as_deref() {
            None => open(preferred).or_else(|_| open(None)),
            service => open(service),
        }?;
        let inboxes = domain.allocate(INBOXES as usize * MAX_MESSAGE, Access::empty())?;
        let station = Self {
            endpoint,
            domain,
            peers,
            queue,
            inboxes,
        };
        (0..INBOXES).try_for_each(|inbox| station.post(inbox))?;
        Ok(station)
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
