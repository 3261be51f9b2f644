//! An initiator's connection to one target: choosing the protocol, and trying again.
//!
//! A target of ours is called by the native protocol. If that gets no answer, as behind a firewall
//! that opens only the SDK's port, the SDK's endpoint is called too. Media goes there only when a
//! native call has failed while that connection was up, which a mere restart cannot bring about.

use std::time::{Duration, Instant};

use super::info::network_namespace;
use super::link::{Event, Failure};
use super::sender::Sender;
use super::source::{Opening, Source};
use super::{TargetInfo, native, sdk};

const RETRY: Duration = Duration::from_millis(200);

/// How things stand with a target.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// The first attempt is under way.
    Connecting,
    /// It takes what is sent.
    Connected,
    /// It refused or cannot be reached, for this reason. It is tried again until it is removed.
    Down(String),
    /// The same, because its flow has another format or rate.
    Mismatched(String),
}

/// What an initiator and a target speak.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// Our own, over `xlio-fabric`.
    Native,
    /// The MXL SDK's, over the system's libfabric.
    Sdk,
}

pub struct Route {
    pub info: TargetInfo,
    pub status: Status,
    /// What carries the media now.
    pub protocol: Option<Protocol>,
    pub sender: Sender,
    pub native: Option<native::Link>,
    pub sdk: Option<sdk::Link>,
    opening: Option<Opening>,
    /// The SDK's link was up when the present native call began.
    was_sdk_up: bool,
    retry_at: Instant,
}

/// Whether the SDK's endpoint of one of our targets may be in reach when the native one is not.
pub fn has_fallback(info: &TargetInfo) -> bool {
    let is_elsewhere = |namespace: &Option<String>| *namespace != network_namespace();
    info.sdk_address().is_some()
        && (info.extension.as_ref()).is_some_and(|extension| match info.provider() {
            "shm" => is_elsewhere(&extension.namespace),
            // No firewall tells the ports of an RDMA network apart.
            provider => provider == "tcp",
        })
}

impl Route {
    pub fn new(info: TargetInfo) -> Self {
        Self {
            info,
            status: Status::Connecting,
            protocol: None,
            sender: Sender::default(),
            native: None,
            sdk: None,
            opening: None,
            was_sdk_up: false,
            retry_at: Instant::now(),
        }
    }

    /// Whether it is connected to a target that has stopped answering. That holds up no other.
    fn is_stalled(&self) -> bool {
        self.protocol.is_some() && self.status != Status::Connected
    }

    pub fn is_full(&self) -> bool {
        !self.is_stalled() && self.sender.is_full()
    }

    pub fn is_idle(&self) -> bool {
        self.is_stalled() || self.status != Status::Connecting && self.sender.is_idle()
    }

    /// Whether it has work that waits for the transport, and not only for an acknowledgement.
    pub fn is_busy(&self) -> bool {
        !self.is_stalled()
            && (self.status == Status::Connecting || self.sender.is_busy() || self.waits_for_sdk())
    }

    pub fn waits_for_sdk(&self) -> bool {
        self.sdk.is_some() && self.native.is_none() && !self.is_idle()
    }

    /// Ends both links, and leaves the next attempt to `progress`.
    fn disconnect(&mut self, failure: Failure) {
        (self.native, self.sdk, self.protocol) = (None, None, None);
        self.sender.disconnect();
        self.retry_at = Instant::now() + RETRY;
        self.status = match failure {
            Failure::Lost(reason) | Failure::Refused(reason) => Status::Down(reason),
            Failure::Mismatch(reason) => Status::Mismatched(reason),
        };
    }

    /// The source's writer has restarted, so the two flows have to be compared again.
    pub fn on_source_replaced(&mut self, source: &mut Source) {
        // The SDK's target listens on a new port once its connection closes, and so would be lost.
        let Some(link) = self.sdk.as_mut().filter(|_| self.info.flow.is_none()) else {
            return self.disconnect(Failure::Lost("the source has restarted".into()));
        };
        link.forget_flow();
        self.sender.disconnect();
        self.protocol = None;
        if link.is_connected() {
            self.use_sdk(source)
                .unwrap_or_else(|failure| self.disconnect(failure));
        }
    }

    /// Connects, takes the SDK's link's events, and sends what may be sent.
    pub fn progress(&mut self, source: &mut Source) {
        if let Err(failure) = self.progress_sdk(source) {
            match (self.info.flow, self.protocol) {
                (Some(_), None) => self.sdk = None,
                _ => self.disconnect(failure),
            }
        }
        if let Err(failure) = self.progress_native(source) {
            self.on_native_failure(failure, source);
        }
    }

    fn progress_sdk(&mut self, source: &mut Source) -> Result<(), Failure> {
        let is_only_choice = self.info.flow.is_none();
        if is_only_choice && self.sdk.is_none() && Instant::now() >= self.retry_at {
            let opening =
                (self.opening.take()).map_or_else(|| source.open_sdk_link(&self.info), Ok)?;
            match opening.try_recv() {
                Ok(link) => self.sdk = Some(link?),
                Err(_) => self.opening = Some(opening),
            }
        }
        while let Some(link) = &mut self.sdk {
            self.sender.transmit(link, &source.reader)?;
            match link.poll()? {
                Some(Event::Connected) if is_only_choice => self.use_sdk(source)?,
                Some(Event::Connected) => {}
                Some(Event::Landed) => self.sender.on_landed(link, &source.reader)?,
                Some(Event::Acknowledged) => self.sender.on_acknowledged(),
                None if is_only_choice && link.is_overdue() => {
                    self.status = Status::Down("the target does not answer".into());
                    break;
                }
                None if self.is_stalled() => self.status = Status::Connected,
                None => break,
            }
        }
        Ok(())
    }

    /// Starts to send on the SDK's link. If the flow does not fit, the link is kept for one that does.
    fn use_sdk(&mut self, source: &mut Source) -> Result<(), Failure> {
        let Some(link) = &mut self.sdk else {
            return Ok(());
        };
        match source.sdk()?.check(&self.info) {
            Ok(ring) => {
                link.set_flow(ring, source.sdk_grains()?);
                self.sender.connect(ring, true);
                (self.status, self.protocol) = (Status::Connected, Some(Protocol::Sdk));
            }
            Err(Failure::Mismatch(reason)) => self.status = Status::Mismatched(reason),
            Err(failure) => return Err(failure),
        }
        Ok(())
    }

    fn progress_native(&mut self, source: &Source) -> Result<(), Failure> {
        let is_due = self.protocol.is_none() && Instant::now() >= self.retry_at;
        if self.info.flow.is_some() && self.native.is_none() && is_due {
            self.was_sdk_up = self.sdk.as_ref().is_some_and(sdk::Link::is_connected);
            self.native = Some(source.native.connect(&self.info, &source.reader)?);
        }
        let Some(link) = &mut self.native else {
            return Ok(());
        };
        self.sender.transmit(link, &source.reader)?;
        if !self.sender.is_writing() {
            link.keep_alive(self.sender.is_idle())?;
        }
        Ok(())
    }

    pub fn on_native_event(&mut self, event: native::Event, source: &mut Source) {
        let Some(link) = &mut self.native else { return };
        let handled = link.on_event(event, &source.reader).and_then(|event| {
            match event {
                Some(Event::Connected) => {
                    self.sender.connect(link.ring, false);
                    self.sdk = None;
                    (self.status, self.protocol) = (Status::Connected, Some(Protocol::Native));
                }
                Some(Event::Landed) => self.sender.on_landed(link, &source.reader)?,
                Some(Event::Acknowledged) => self.sender.on_acknowledged(),
                None => {}
            }
            Ok(())
        });
        if let Err(failure) = handled {
            self.on_native_failure(failure, source);
        }
    }

    fn on_native_failure(&mut self, failure: Failure, source: &mut Source) {
        let is_unanswered = self.protocol.is_none() && matches!(failure, Failure::Lost(_));
        let sdk = self.sdk.take();
        self.disconnect(failure);
        if !is_unanswered || !has_fallback(&self.info) {
            return;
        }
        let is_confirmed = self.was_sdk_up && sdk.as_ref().is_some_and(sdk::Link::is_connected);
        match sdk.map_or_else(|| source.sdk()?.connect(&self.info), Ok) {
            Ok(link) => self.sdk = Some(link),
            Err(Failure::Mismatch(reason)) => self.status = Status::Mismatched(reason),
            Err(_) => {}
        }
        if is_confirmed {
            tracing::warn!("{} does not answer; using the SDK's protocol", self.info);
            self.use_sdk(source)
                .unwrap_or_else(|failure| self.disconnect(failure));
        }
    }
}
