//! Whose datagrams the engines may take.
//!
//! Where nothing filters, they take all that come to the socket's addresses. Elsewhere each sender's
//! first datagrams arrive through the shadow, which shows that the firewall lets them in. The flows
//! that keep coming that way are admitted and steered one by one.

use std::collections::{BTreeMap, BTreeSet};
use std::io::IoSliceMut;
use std::net::{IpAddr, SocketAddr};

use rustix::io::Errno;
use xlio_host::policy::{Cause, Direction, Refusal, Request, Review, anywhere};
use xlio_host::{Shadow, address, canonical, clock};
use xlio_netstack::{Datagram, Instant};
use xlio_ring::{Flow, Ring, Transport};

use super::attachment::{Martians, Share};
use super::{Admitted, Datagrams, IDLE};
use crate::config::route_key;
use crate::interface::Interface;
use crate::{Incoming, Reason, kernel};

/// Flows that one socket has admitted one by one. Further senders are heard through the kernel.
const MAX_FLOWS: usize = 1024;
/// The same where the kernel gets a copy too, since each flow then lengthens the shadow's filter.
const MAX_COPIED_FLOWS: usize = 32;
/// Flows that were sampled once, and are admitted if they are sampled again.
const MAX_CANDIDATES: usize = 4096;
/// Most datagrams between two samples. A sample costs four system calls, and maybe a refusal.
const MAX_PAUSE: u32 = 256;

/// A flow, and the index of the interface that it arrives on.
type Arrival = (u32, Flow);

#[derive(Default)]
pub(super) struct Senders {
    admitted: BTreeMap<Arrival, Heard>,
    /// The socket's addresses that could not be admitted as a whole.
    filtered: Vec<Arrival>,
    candidates: BTreeSet<Flow>,
    /// Datagrams from the shadow until the next sample, and how many to leave after that.
    countdown: u32,
    pause: u32,
    /// The source and destination of the last datagram from an engine.
    last: Option<(SocketAddr, SocketAddr)>,
    /// The host's addresses.
    pub(super) own: Vec<IpAddr>,
}

struct Heard {
    admitted: Admitted,
    /// When a sampled flow was last known to be in use. The others never expire.
    used: Option<Instant>,
    is_active: bool,
}

impl Senders {
    /// Notes a datagram from an engine, and says whether the kernel would have delivered it.
    #[inline]
    pub(super) fn accepts(&mut self, index: u32, martians: Martians, datagram: &Datagram) -> bool {
        self.last == Some((datagram.source, datagram.destination))
            || self.accepts_new(index, martians, datagram.source, datagram.destination)
    }

    fn accepts_new(
        &mut self,
        index: u32,
        martians: Martians,
        source: SocketAddr,
        local: SocketAddr,
    ) -> bool {
        let ip = source.ip();
        if martians.loopback && ip.is_loopback()
            || martians.own && ip.is_ipv4() && self.own.contains(&ip)
        {
            return false;
        }
        if let Some(heard) = self.admitted.get_mut(&(index, flow(local, source))) {
            heard.is_active = true;
        }
        self.last = Some((source, local));
        true
    }

    /// Counts a datagram from the shadow.
    #[inline]
    pub(super) fn count(&mut self) {
        self.countdown = self.countdown.saturating_sub(1);
    }

    #[inline]
    pub(super) fn wants_sample(&self) -> bool {
        !self.filtered.is_empty() && self.countdown == 0
    }

    pub(super) fn clear(&mut self) {
        self.admitted.clear();
    }

    pub(super) fn remove_refused(&mut self, review: &Review) -> Vec<Admitted> {
        let is_refused = |_: &_, heard: &mut Heard| heard.admitted.refusal(review).is_some();
        let refused = self.admitted.extract_if(.., is_refused);
        refused.map(|(_, heard)| heard.admitted).collect()
    }

    /// Says whether any flow was idle.
    pub(super) fn remove_idle(&mut self, now: Instant) -> bool {
        self.last = None;
        let is_idle = |_: &_, heard: &mut Heard| {
            if std::mem::take(&mut heard.is_active) {
                heard.used = heard.used.and(Some(now));
            }
            heard
                .used
                .is_some_and(|used| clock::between(used, now) > IDLE)
        };
        self.admitted.extract_if(.., is_idle).count() > 0
    }
}

pub(super) fn flow(local: SocketAddr, remote: SocketAddr) -> Flow {
    Flow {
        transport: Transport::Udp,
        local,
        remote: Some(remote),
    }
}

/// Whether `flow` is one of those that a socket hears at `binding`.
pub(super) fn covers(binding: &Flow, flow: &Flow) -> bool {
    binding.local == flow.local && (binding.remote.is_none() || binding.remote == flow.remote)
}

impl Datagrams {
    fn admit_arrival(
        &mut self,
        shadow: Shadow<'_>,
        interface: &Interface,
        (index, flow): Arrival,
        is_sampled: bool,
    ) -> Result<Heard, Refusal> {
        let remote = flow.remote.unwrap_or(anywhere(flow.local));
        let key = route_key(shadow, Transport::Udp, flow.local, remote);
        let carrier = interface.name.carrier();
        let mut request = Request::new(shadow, key, index, Direction::Inbound, carrier);
        request.kernel_has_carried = is_sampled;
        Ok(Heard {
            admitted: self.admit(shadow, request)?,
            used: is_sampled.then(clock::now),
            is_active: false,
        })
    }

    /// Narrows a plan to the flows that the host's policy lets the engines take.
    pub(super) fn admit_plan(
        &mut self,
        shadow: Shadow<'_>,
        plan: &mut [Share],
    ) -> Result<(), Reason> {
        let mut before = std::mem::take(&mut self.senders.admitted);
        let mut result = Ok(());
        self.senders.filtered.clear();
        for share in plan {
            let index = share.link.index;
            for binding in std::mem::take(&mut share.flows) {
                let arrival = (index, binding);
                let whole = (before.remove(&arrival).map(Ok))
                    .unwrap_or_else(|| self.admit_arrival(shadow, share.interface, arrival, false));
                let admitted = match whole {
                    Ok(heard) => vec![(arrival, heard)],
                    Err(refusal) => {
                        self.senders.filtered.push(arrival);
                        if refusal.cause == Cause::Unreadable {
                            result = Err(refusal.into());
                        }
                        let is_under = |(on, flow): &Arrival, _: &mut _| {
                            *on == index && covers(&binding, flow)
                        };
                        before.extract_if(.., is_under).collect()
                    }
                };
                share
                    .flows
                    .extend(admitted.iter().map(|((_, flow), _)| flow));
                self.senders.admitted.extend(admitted);
            }
        }
        result
    }

    /// Looks at the shadow's next datagram, and steers its flow if that is a steady one.
    ///
    /// An error is the one that receiving would have given.
    #[cold]
    pub(super) fn sample(&mut self, shadow: Shadow<'_>) -> Result<(), Errno> {
        let flow = peek_flow(shadow)?;
        let senders = &mut self.senders;
        senders.pause = (senders.pause + 1).min(MAX_PAUSE);
        senders.countdown = senders.pause;
        let is_foreign = |ip: IpAddr| !ip.is_loopback() && !senders.own.contains(&ip);
        let Some(flow) = flow.filter(|flow| flow.remote.is_some_and(|it| is_foreign(it.ip())))
        else {
            return Ok(());
        };
        if senders.candidates.len() >= MAX_CANDIDATES {
            senders.candidates.clear();
        }
        if !senders.candidates.insert(flow) {
            for position in 0..self.attachments.len() {
                crate::call_stack::on_large_stack(|| self.take_flow(shadow, position, flow));
            }
        }
        Ok(())
    }

    fn take_flow(&mut self, shadow: Shadow<'_>, position: usize, flow: Flow) {
        let (attachment, senders) = (&self.attachments[position], &self.senders);
        let (interface, arrival) = (attachment.interface, (attachment.index, flow));
        let listening: usize = self.attachments.iter().map(|it| it.listening.len()).sum();
        let is_full = senders.admitted.len() >= MAX_FLOWS
            || attachment.is_copied(flow.local)
                && self.copied().len() + listening >= MAX_COPIED_FLOWS;
        // An adapter steers a datagram's first fragment, which the ring passes on to the kernel through a
        // raw socket. For IPv6, connection tracking would hold it there and never join it to the others.
        let would_lose_fragments = flow.local.is_ipv6()
            && !attachment.is_copied(flow.local)
            && (interface.engine())
                .is_some_and(|engine| engine.ring().capabilities().splits_fragments);
        if is_full
            || would_lose_fragments
            || senders.admitted.contains_key(&arrival)
            || !(senders.filtered.iter()).any(|(on, it)| *on == arrival.0 && covers(it, &flow))
        {
            return;
        }
        let wanted = Vec::from_iter(attachment.steered().chain([flow]));
        let Ok(heard) = self.admit_arrival(shadow, interface, arrival, true) else {
            return;
        };
        self.senders.admitted.insert(arrival, heard);
        self.senders.candidates.remove(&flow);
        (self.senders.countdown, self.senders.pause) = (1, 0);
        if self.rebind(shadow, position, &wanted).is_err() {
            // The flows so far did fit.
            let _ = self.rebind(shadow, position, &wanted[..wanted.len() - 1]);
        }
        self.await_grace_period(shadow);
    }
}

/// The addresses of the shadow's next datagram.
fn peek_flow(shadow: Shadow<'_>) -> Result<Option<Flow>, Errno> {
    /// Both report the header as it is when the datagram is read, so they can be on for just this call.
    const OPTIONS: [(i32, i32); 2] = [
        (libc::IPPROTO_IP, libc::IP_RECVORIGDSTADDR),
        (libc::IPPROTO_IPV6, libc::IPV6_RECVORIGDSTADDR),
    ];
    let (mut name, mut control) = ([0; 28], [0; 512]);
    let mut message = Incoming {
        data: &mut [IoSliceMut::new(&mut [])],
        name: &mut name,
        control: &mut control,
        flags: libc::MSG_PEEK,
    };
    kernel::recv(shadow, &mut message)?;
    let Some(source) = address::parse(message.name).map(canonical) else {
        return Ok(None);
    };
    let (level, option) = OPTIONS[usize::from(source.is_ipv6())];
    let _ = shadow.set(level, option, &1);
    let peeked = kernel::recv(shadow, &mut message);
    let _ = shadow.set(level, option, &0);
    let destination = super::ancillary::messages(&control[..peeked?.control_len])
        .flatten()
        .find(|message| (message.level, message.kind) == (level, option))
        .and_then(|message| address::parse(message.data));
    Ok(destination.map(|destination| flow(canonical(destination), source)))
}
