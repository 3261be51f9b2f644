//! A link's way through rdmacm, from the address to the disconnection.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Weak};
use std::time::Duration;

use xlio_verbs::ProtectionDomain;
use xlio_verbs::cm::{EventKind, Id};

use super::pair::Pair;
use crate::address::Address;
use crate::error::Fault;
use crate::provider::{Direct, Link, Started, Transfer, Watch};
use crate::span::{Span, SpanMut};
use crate::statistics::Counters;

pub struct VerbsLink {
    pair: Option<Pair>,
    id: Id,
    events: Receiver<EventKind>,
    domain: ProtectionDomain,
    timeout: Duration,
    is_established: bool,
    ended: Option<ErrorKind>,
    life: Arc<()>,
}

impl VerbsLink {
    pub fn new(
        id: Id,
        events: Receiver<EventKind>,
        domain: &ProtectionDomain,
        timeout: Duration,
        is_active: bool,
    ) -> io::Result<Self> {
        let mut pair = None;
        if !is_active {
            pair = Some(Pair::new(&id, domain)?);
            id.accept(&[])?;
        }
        Ok(Self {
            pair,
            id,
            events,
            domain: domain.clone(),
            timeout,
            is_established: false,
            ended: None,
            life: Arc::new(()),
        })
    }

    /// Lasts as long as the link.
    pub fn life(&self) -> Weak<()> {
        Arc::downgrade(&self.life)
    }

    fn follow(&mut self, event: EventKind) -> io::Result<()> {
        match event {
            EventKind::AddressResolved => self.id.resolve_route(self.timeout)?,
            EventKind::RouteResolved => {
                self.pair = Some(Pair::new(&self.id, &self.domain)?);
                self.id.connect(&[])?;
            }
            EventKind::Established => self.is_established = true,
            EventKind::Rejected | EventKind::Disconnected => {
                return Err(ErrorKind::ConnectionReset.into());
            }
            EventKind::Failed(error) => return Err(error.into()),
            _ => {}
        }
        Ok(())
    }
}

impl Link for VerbsLink {
    fn path(&self) -> &'static str {
        "verbs"
    }

    fn send(&mut self, parts: &[Span<'_>]) -> io::Result<usize> {
        match (&mut self.pair, self.ended) {
            (_, Some(kind)) => Err(kind.into()),
            (Some(pair), _) if self.is_established => pair.send(parts),
            _ => Ok(0),
        }
    }

    fn receive(&mut self, into: SpanMut<'_>) -> io::Result<usize> {
        while let Ok(event) = self.events.try_recv() {
            if let Err(error) = self.follow(event) {
                tracing::debug!(%error, "RDMA connection ended");
                self.ended = Some(ErrorKind::ConnectionReset);
            }
        }
        match (
            self.pair
                .as_mut()
                .map_or(Ok(0), |pair| pair.receive(into))?,
            self.ended,
        ) {
            (0, Some(kind)) => Err(kind.into()),
            (len, _) => {
                // Data can overtake the event that the connection is up.
                self.is_established |= len != 0;
                Ok(len)
            }
        }
    }

    fn descriptor(&self) -> Option<RawFd> {
        Some(self.pair.as_ref()?.channel.as_fd().as_raw_fd())
    }

    fn on_readable(&mut self) {
        while self
            .pair
            .as_ref()
            .is_some_and(|pair| pair.channel.take_event().is_some())
        {}
    }

    fn arm(&mut self, _sending: bool, watch: &mut Watch) {
        if self.pair.as_mut().is_some_and(|pair| !pair.arm()) {
            watch.at_most(Duration::ZERO);
        }
    }

    fn is_flushed(&mut self) -> bool {
        self.pair.as_ref().is_none_or(Pair::is_flushed)
    }

    fn comes_from(&self, address: &Address) -> bool {
        address.socket_address().map(|address| address.ip())
            == self.id.peer_address().map(|address| address.ip())
    }

    fn direct(&mut self) -> Option<&mut dyn Direct> {
        Some(self)
    }
}

impl Direct for VerbsLink {
    fn start(&mut self, transfer: Transfer<'_>, counters: &mut Counters) -> io::Result<Started> {
        self.pair
            .as_mut()
            .ok_or(ErrorKind::NotConnected)?
            .start(&transfer, counters)
    }

    fn finished(&mut self) -> Option<Result<(), Fault>> {
        self.pair.as_mut()?.finished()
    }
}

impl Drop for VerbsLink {
    fn drop(&mut self) {
        let _ = self.id.disconnect();
    }
}
