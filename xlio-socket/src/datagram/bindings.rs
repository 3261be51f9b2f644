//! Which of a socket's datagrams the engines take.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use xlio_engine::Usage;
use xlio_host::{Link, Preference, Shadow, SharedPort, address, filter};
use xlio_netstack::{Datagram, RecvMode, UdpStack};
use xlio_ring::{Flow, Transport};

use super::Datagrams;
use super::attachment::{Attachment, Martians, Share, SourceFilter, is_copied};
use super::overlap::{self, Arrivals, Peeked};
use crate::config::{SocketConfig, route_key};
use crate::interface::{Interface, SocketEngine};
use crate::owner::Owner;
use crate::{Reason, Role, Thread};

/// Further addresses on one interface are left to the kernel.
const MAX_ADDRESSES: usize = 16;

pub(super) const CONTESTED: &str = "another socket on its port hears the same multicast, and Linux could not \
    give unread datagrams to this one alone; bind and connect them all alike, and before Linux 6.2 use SO_REUSEADDR";

/// A datagram, its interface and its payload.
type Unread = (Datagram, u32, Vec<u8>);

impl Datagrams {
    /// Whether a socket has come to its port that keeps one of its groups from the rings. If so, the caller
    /// must [follow](Self::follow).
    pub(crate) fn has_contested_group(&self, shadow: Shadow<'_>) -> bool {
        let flows = self.attachments.iter().flat_map(|it| &it.flows);
        let mut groups = flows
            .map(|it| it.local.ip())
            .filter(IpAddr::is_multicast)
            .peekable();
        groups.peek().is_some()
            && SharedPort::needs_watching(shadow)
            && SharedPort::of(shadow).is_ok_and(|port| groups.any(|it| port.is_in_the_way(it)))
    }

    /// The interfaces that the socket may use, and what it hears on each.
    pub(super) fn plan(
        &mut self,
        shadow: Shadow<'_>,
        config: &SocketConfig,
    ) -> Result<Vec<Share>, Reason> {
        let (runtime, settings) = (self.runtime, &self.settings);
        let mut links = Vec::from_iter(runtime.links());
        links.retain(|(_, link)| {
            link.running && (settings.device == 0 || settings.device == link.index)
        });
        let addresses = runtime.host().addresses()?;
        self.senders.own = addresses.iter().map(|&(_, ip)| ip).collect();
        let local = settings.local.ip();
        if let Some(remote) = settings.remote {
            runtime
                .context
                .frontend
                .allows(Role::UdpConnect, remote, Some(settings.local))
                .unwrap_or(self.accelerates)
                .then_some(())
                .ok_or(Reason::AccelerationRule)?;
        }
        if let Some(remote) = settings.remote.filter(|remote| !remote.ip().is_multicast()) {
            // It may connect elsewhere later, so nothing here is for good.
            let hop = runtime.hop(&route_key(shadow, Transport::Udp, settings.local, remote));
            let index = hop.map_err(Reason::into_transient)?.link.index;
            links.retain(|(_, link)| link.index == index);
        } else if !local.is_unspecified() && !local.is_multicast() {
            links.retain(|(_, link)| {
                addresses.contains(&(link.index, local)) || (link.loopback && local.is_loopback())
            });
        }
        if links.is_empty() {
            return Err(Reason::InterfaceNotNamed.into_transient());
        }
        let port = (!config.groups.is_empty()).then(|| SharedPort::of(shadow));
        // A hand-back could not give these to this socket alone.
        let port = port.transpose()?;
        let is_contested = |group| port.as_ref().is_some_and(|it| it.is_in_the_way(group));
        let contested = config
            .groups
            .iter()
            .find(|&&group| settings.hears(group) && is_contested(group));
        if let Some(group) = contested.filter(|&&group| self.contested != Some(group)) {
            tracing::info!(
                "udp local={} group={group} path=kernel reason={CONTESTED}",
                settings.local
            );
        }
        self.contested = contested.copied();
        let share = |(interface, link): (&'static Interface, Link)| {
            let own = || {
                addresses
                    .iter()
                    .filter(|(index, _)| *index == link.index)
                    .map(|&(_, ip)| ip)
            };
            let mut heard: Vec<_> = match settings.remote {
                Some(_) if !local.is_multicast() => vec![local],
                // Only the kernel knows which of the port's sockets should get a datagram.
                None if !settings.shared => own()
                    .filter(|&ip| settings.hears(ip))
                    .take(MAX_ADDRESSES)
                    .collect(),
                _ => Vec::new(),
            };
            let groups = config
                .groups
                .iter()
                .filter(|&&group| settings.hears(group) && !link.loopback && !is_contested(group));
            let mut filters: Vec<_> = groups
                .filter_map(|&group| SourceFilter::read(shadow, link.index, group))
                .collect();
            heard.extend(filters.iter().map(|filter| filter.group));
            filters.retain(|filter| filter.include || !filter.sources.is_empty());
            let heard = heard
                .into_iter()
                .map(|ip| SocketAddr::new(ip, settings.local.port()));
            let allowed = heard.filter(|&local| {
                runtime
                    .context
                    .frontend
                    .allows(Role::UdpReceiver, local, None)
                    .unwrap_or(self.accelerates)
            });
            let flows = allowed
                .map(|local| Flow {
                    transport: Transport::Udp,
                    local,
                    remote: settings.remote,
                })
                .collect();
            let primary = own().find(IpAddr::is_ipv4);
            let probe = |routes: &_| Martians::probe(routes, link.index, primary);
            Share {
                interface,
                flows,
                filters,
                primary,
                martians: (runtime.host().with_routes(|routes| Ok(probe(routes))).ok())
                    .filter(|_| !link.loopback)
                    .unwrap_or_default(),
                link,
            }
        };
        let plan: Vec<_> = links.into_iter().map(share).collect();
        // With nothing to hear, it is worth an engine only if it may send.
        let anywhere = settings.remote.unwrap_or(SocketAddr::new(local, 0));
        if plan.iter().all(|share| share.flows.is_empty())
            && !runtime
                .context
                .frontend
                .allows(Role::UdpSender, anywhere, None)
                .unwrap_or(self.accelerates)
        {
            return Err(Reason::AccelerationRule.into_transient());
        }
        if self.attachments.is_empty() {
            (plan.iter()).try_for_each(|it| runtime.expect_socket(it.interface, &it.link))?;
        }
        Ok(plan)
    }

    /// Makes the engines match a plan. Queues that it no longer names keep what they hold.
    pub(super) fn attach(
        &mut self,
        owner: &Arc<dyn Owner>,
        shadow: Shadow<'_>,
        mut plan: Vec<Share>,
    ) -> Result<(), Reason> {
        self.admit_plan(shadow, &mut plan)?;
        let thread = Thread::existing().map_or(0, Thread::id);
        let mut interfaces = Vec::from_iter(plan.iter().map(|share| share.interface));
        if self.attachments.is_empty() {
            // Every ring is begun before the first refusal ends this try.
            let begun = (interfaces.iter_mut().zip(&plan)).map(|(interface, share)| {
                let own = self.runtime.own_engine(interface, &share.link, thread)?;
                *interface = own.unwrap_or(interface);
                match self.runtime.options().prefers_faster_path() {
                    true => interface.open_in_background(&share.link),
                    false => Ok(()),
                }
            });
            begun.fold(Ok(()), Result::and)?;
        }
        let mut refusal = Reason::InterfaceNotNamed;
        for (interface, share) in interfaces.into_iter().zip(&plan) {
            if self.attachments.iter().any(|it| it.is_for(share)) {
                continue;
            }
            match interface.open(&share.link) {
                Ok(mut engine) => {
                    let token = engine.owners.insert(owner.clone());
                    let id = engine
                        .stack_mut()
                        .udp_open(self.settings.buffer, token as u64);
                    self.attachments.push(Attachment {
                        interface,
                        index: share.link.index,
                        id,
                        token,
                        flows: Vec::new(),
                        filters: Vec::new(),
                        primary: None,
                        martians: share.martians,
                        usage: Usage::new(thread),
                    });
                }
                Err(reason) => refusal = reason,
            }
        }
        if self.attachments.is_empty() {
            return Err(refusal);
        }
        for position in 0..self.attachments.len() {
            let attachment = &mut self.attachments[position];
            let share = plan.iter().position(|share| attachment.is_for(share));
            attachment.martians = share.map_or(attachment.martians, |index| plan[index].martians);
            let (flows, filters, primary) = share
                .map(|index| plan.swap_remove(index))
                .map_or_else(Default::default, |share| {
                    (share.flows, share.filters, share.primary)
                });
            (attachment.filters, attachment.primary) = (filters, primary);
            self.rebind(shadow, position, &flows)?;
        }
        Ok(())
    }

    /// The flows that reach both a ring and the kernel, but for those of one attachment.
    pub(super) fn copied(&self, except: Option<usize>) -> Vec<(u32, Flow)> {
        let others = (self.attachments.iter().enumerate()).filter(|&(it, _)| Some(it) != except);
        others
            .filter_map(|(_, other)| Some(other.copied(&*other.interface.engine()?)))
            .flatten()
            .collect()
    }

    pub(super) fn rebind(
        &mut self,
        shadow: Shadow<'_>,
        position: usize,
        wanted: &[Flow],
    ) -> Result<(), Reason> {
        let mut copied = self.copied(Some(position));
        let attachment = &mut self.attachments[position];
        let Some(mut engine) = attachment.interface.engine() else {
            return Ok(());
        };
        engine
            .stack_mut()
            .udp(attachment.id)
            .set_buffer(self.settings.buffer);
        let mut added: BTreeSet<_> = wanted.iter().copied().collect();
        let (kept, dropped): (Vec<_>, Vec<_>) =
            (attachment.flows.iter()).partition(|flow| added.remove(flow));
        let mut added = Vec::from_iter(added);
        // Housekeeping comes back for the flows whose rules are not ready.
        added.retain(|flow| engine.prepare(flow));
        if !added.is_empty() {
            // What the ring has of them so far, the kernel has too.
            engine.drain();
        }
        // A flow that the ring refuses, such as multicast on xdp, is heard through the shadow.
        added.retain(|&flow| engine.steer(shadow, flow).is_ok());
        if added.is_empty() && dropped.is_empty() {
            return Ok(());
        }
        self.awaits_rule |= engine.has_flow_rules();
        attachment.flows = [kept, added.clone()].concat();
        let (twice, once): (Vec<_>, Vec<_>) =
            added.into_iter().partition(|flow| is_copied(&engine, flow));
        let bind = |engine: &mut SocketEngine, flows: Vec<Flow>| {
            flows.into_iter().all(|flow| {
                engine
                    .stack_mut()
                    .udp(attachment.id)
                    .bind(flow.local, flow.remote)
                    .is_ok()
            })
        };
        let mut bound = bind(&mut engine, once);
        // The shadow has its own copy of whatever has come so far.
        let arrivals = (!twice.is_empty()).then(|| Arrivals::from_now(shadow));
        let arrivals = arrivals.flatten();
        match &arrivals {
            Some(arrivals) => drop(arrivals.level_with_ring(|| engine.drain())),
            None => engine.drain(),
        }
        bound &= bind(&mut engine, twice.clone());
        copied.extend(attachment.copied(&engine));
        let filtered = if copied.is_empty() {
            filter::detach(shadow);
            Ok(())
        } else {
            filter::drop_copies(shadow, &copied)
        };
        dropped.iter().for_each(|&flow| engine.unsteer(flow));
        engine.drain();
        dropped.iter().for_each(|flow| {
            engine
                .stack_mut()
                .udp(attachment.id)
                .unbind(flow.local, flow.remote)
        });
        let mut overlap = arrivals.map(|arrivals| arrivals.peek());
        while let Some(overlap) = &mut overlap {
            attachment.skip_refused(&mut engine);
            let next = overlap::next(&mut engine, attachment.id, RecvMode::Peek);
            if !next
                .is_some_and(|(it, payload)| is_of(&twice, &it) && overlap.is_copy(&it, &payload))
            {
                break;
            }
            (engine.stack_mut()).udp_recv(attachment.id, &mut [], RecvMode::Discard);
        }
        self.backlog = true;
        filtered?;
        bound.then_some(()).ok_or(Reason::AddressInUse)
    }

    /// Leaves the engines, and moves unread datagrams to the shadow.
    pub(crate) fn hand_back(&mut self, shadow: Shadow<'_>) {
        let copied = Vec::from_iter(self.copied(None).into_iter().map(|(_, flow)| flow));
        let mut unread = Vec::new();
        self.take_all_unread(&mut unread);
        let arrivals = (!copied.is_empty()).then(|| Arrivals::from_now(shadow));
        let arrivals = arrivals.flatten();
        filter::detach(shadow);
        let mut keep_new = |mut taken: Vec<Unread>, overlap: Option<Peeked>| {
            let mut overlap = overlap.unwrap_or_default();
            taken.retain(|(it, _, payload)| !(is_of(&copied, it) && overlap.is_copy(it, payload)));
            unread.append(&mut taken);
        };
        let mut taken = Vec::new();
        let overlap =
            (arrivals.as_ref()).map(|it| it.level_with_ring(|| self.take_all_unread(&mut taken)));
        keep_new(taken, overlap);
        keep_new(self.detach(true), arrivals.map(|it| it.peek()));
        let port = LazyCell::new(|| SharedPort::of(shadow));
        let is_shared = |datagram: &Datagram| {
            let ip = datagram.destination.ip();
            ip.is_multicast() && (port.as_ref()).map_or(true, |it| it.is_heard_by_others(ip))
        };
        let is_any_shared = unread.iter().any(|(datagram, ..)| is_shared(datagram));
        let _preference = is_any_shared.then(|| Preference::new(shadow));
        for (datagram, index, payload) in unread {
            self.runtime.host().agent().redeliver(
                shadow,
                datagram.source,
                address::scoped(datagram.destination, index),
                index,
                is_shared(&datagram),
                payload,
            );
        }
    }

    /// Leaves the engines. With `keep`, returns the unread datagrams and their interfaces.
    pub(crate) fn detach(&mut self, keep: bool) -> Vec<Unread> {
        let mut unread = Vec::new();
        for attachment in std::mem::take(&mut self.attachments) {
            let Some(mut engine) = attachment.interface.engine() else {
                continue;
            };
            attachment
                .flows
                .iter()
                .for_each(|&flow| engine.unsteer(flow));
            if keep {
                self.take_unread(&attachment, &mut engine, &mut unread);
            } else {
                engine.drain();
                engine.dispatch_events();
            }
            engine.stack_mut().udp(attachment.id).remove();
            engine.owners.try_remove(attachment.token);
        }
        self.destinations.clear();
        self.senders.clear();
        unread
    }

    fn take_all_unread(&self, unread: &mut Vec<Unread>) {
        for attachment in &self.attachments {
            if let Some(mut engine) = attachment.interface.engine() {
                self.take_unread(attachment, &mut engine, unread);
            }
        }
    }

    fn take_unread(
        &self,
        attachment: &Attachment,
        engine: &mut SocketEngine,
        unread: &mut Vec<Unread>,
    ) {
        match self.refusal {
            None => engine.drain_even_if_paused(),
            Some(_) => engine.drain(),
        }
        engine.dispatch_events();
        while let Some((datagram, payload)) =
            overlap::next(engine, attachment.id, RecvMode::Consume)
        {
            unread.push((datagram, attachment.index, payload));
        }
    }
}

fn is_of(flows: &[Flow], datagram: &Datagram) -> bool {
    flows.iter().any(|flow| flow.local == datagram.destination)
}
