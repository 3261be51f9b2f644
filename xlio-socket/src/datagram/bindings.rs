//! Which of a socket's datagrams the engines take.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use xlio_engine::Usage;
use xlio_host::{DatagramContents, Link, Preference, Shadow, SharedPort, address, filter};
use xlio_netstack::{Datagram, UdpStack};
use xlio_ring::{Flow, Ring, Transport};

use super::Datagrams;
use super::attachment::{Attachment, Martians, Share, SourceFilter, Unread};
use super::overlap::Overlap;
use crate::config::{SocketConfig, route_key};
use crate::interface::{Interface, SocketEngine};
use crate::owner::Owner;
use crate::{Reason, Role, Thread};

/// Further addresses on one interface are left to the kernel.
const MAX_ADDRESSES: usize = 16;

pub(super) const CONTESTED: &str = "another socket on its port hears the same multicast, and Linux could not \
    give unread datagrams to this one alone; bind and connect them all alike, and before Linux 6.2 use SO_REUSEADDR";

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
        let mut plan: Vec<_> = links.into_iter().map(share).collect();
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
        self.awaits_ring = false;
        if !self.attachments.is_empty() {
            // A ring that has failed will probably fail again, which is not worth a hand-back.
            plan.retain(|share| {
                !self.is_new(share) || !share.interface.has_failed() || self.retry_ring(share)
            });
        }
        (plan.iter().filter(|share| self.is_new(share)))
            .try_for_each(|it| runtime.expect_socket(it.interface, &it.link))?;
        Ok(plan)
    }

    /// Takes the next try for an interface's ring further, and says whether that is over.
    fn retry_ring(&mut self, share: &Share) -> bool {
        let Share {
            interface, link, ..
        } = share;
        let _ = interface.continue_opening();
        let mut tried = self.runtime.expect_socket(interface, link);
        if self.runtime.options().prefers_faster_path() {
            tried = tried.and_then(|()| interface.open_in_background(link));
        }
        self.awaits_ring |= tried == Err(Reason::RingOpening);
        tried.is_ok()
    }

    /// Whether such a try is under way. If so, the caller must [follow](Self::follow).
    pub(crate) fn awaits_ring(&self) -> bool {
        self.awaits_ring
    }

    fn is_new(&self, share: &Share) -> bool {
        !self.attachments.iter().any(|it| it.is_for(share))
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
        // Every ring is begun before the first refusal ends this try, or hands an adopted socket back.
        let begun = (interfaces.iter_mut().zip(&plan)).map(|(interface, share)| {
            if self.attachments.is_empty() {
                let own = self.runtime.own_engine(interface, &share.link, thread)?;
                *interface = own.unwrap_or(interface);
            }
            match self.is_new(share) && self.runtime.options().prefers_faster_path() {
                true => interface.open_in_background(&share.link),
                false => Ok(()),
            }
        });
        begun.fold(Ok(()), Result::and)?;
        let mut refusal = Reason::InterfaceNotNamed;
        for (interface, share) in interfaces.into_iter().zip(&plan) {
            if !self.is_new(share) {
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
                        listening: Vec::new(),
                        held: None,
                        filters: Vec::new(),
                        primary: None,
                        martians: share.martians,
                        usage: Usage::new(thread),
                        is_exclusive: engine.ring().capabilities().exclusive,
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
        self.await_grace_period(shadow);
        self.continue_switchover(shadow);
        Ok(())
    }

    /// The flows that reach both a ring and the kernel, and their interfaces.
    pub(super) fn copied(&self) -> Vec<(u32, Flow)> {
        self.attachments
            .iter()
            .flat_map(Attachment::copied)
            .collect()
    }

    /// Has one attachment take these flows, and no others. Call [`await_grace_period`](Self::await_grace_period) afterwards.
    pub(super) fn rebind(
        &mut self,
        shadow: Shadow<'_>,
        position: usize,
        wanted: &[Flow],
    ) -> Result<(), Reason> {
        let attachment = &self.attachments[position];
        let [old, mut wanted] =
            [&attachment.flows, wanted].map(|it| BTreeSet::from_iter(it.to_vec()));
        let is_copied = |flow: &Flow| attachment.is_copied(flow.local);
        let listening = Vec::from_iter(wanted.difference(&old).copied().filter(is_copied));
        listening.iter().for_each(|flow| _ = wanted.remove(flow));
        match old.difference(&wanted).any(is_copied) {
            true => self.change_copied_flows(shadow, position, wanted)?,
            false => self.change_flows(shadow, position, wanted)?,
        }
        self.listen(shadow, position, &listening);
        Ok(())
    }

    /// For a change that gives the shadow flows of which it has had copies.
    fn change_copied_flows(
        &mut self,
        shadow: Shadow<'_>,
        position: usize,
        wanted: BTreeSet<Flow>,
    ) -> Result<(), Reason> {
        self.finish_switchover(shadow);
        let overlap = Overlap::begin(shadow, self.expected_drops, |it| {
            self.take_unread(it, false)
        });
        let result = self.change_flows(shadow, position, wanted);
        let unread;
        (unread, self.expected_drops) = overlap.end(true, |it| self.take_unread(it, false));
        self.attachments.iter().for_each(|it| it.put_back(&unread));
        result
    }

    fn change_flows(
        &mut self,
        shadow: Shadow<'_>,
        position: usize,
        mut wanted: BTreeSet<Flow>,
    ) -> Result<(), Reason> {
        let attachment = &mut self.attachments[position];
        let (id, Some(mut engine)) = (attachment.id, attachment.interface.engine()) else {
            return Ok(());
        };
        engine.stack_mut().udp(id).set_buffer(self.settings.buffer);
        let (kept, dropped): (Vec<_>, Vec<_>) =
            (attachment.flows.iter()).partition(|flow| wanted.remove(flow));
        let mut added = Vec::from_iter(wanted);
        // Housekeeping comes back for the flows whose rules are not ready.
        added.retain(|flow| engine.prepare(flow));
        if !added.is_empty() {
            // What the ring has of them so far, the kernel has too.
            engine.drain();
        }
        // A flow that the ring refuses is heard through the shadow.
        added.retain(|&flow| engine.steer(shadow, flow).is_ok());
        if added.is_empty() && dropped.is_empty() {
            return Ok(());
        }
        self.awaits_rule |= engine.has_flow_rules();
        let bound = (added.iter())
            .all(|flow| (engine.stack_mut().udp(id).bind(flow.local, flow.remote)).is_ok());
        attachment.flows = [kept, added].concat();
        let copied = self.copied();
        let filtered = if copied.is_empty() {
            filter::detach(shadow);
            Ok(())
        } else {
            filter::drop_copies(shadow, &copied)
        };
        dropped.iter().for_each(|&flow| engine.unsteer(flow));
        engine.wait_for_frames();
        engine.drain();
        for flow in dropped {
            engine.stack_mut().udp(id).unbind(flow.local, flow.remote);
        }
        self.backlog = true;
        filtered?;
        bound.then_some(()).ok_or(Reason::AddressInUse)
    }

    /// Leaves the engines, and moves unread datagrams to the shadow.
    pub(crate) fn hand_back(&mut self, shadow: Shadow<'_>) {
        self.finish_switchover(shadow);
        let overlap = (!self.copied().is_empty())
            .then(|| Overlap::begin(shadow, self.expected_drops, |it| self.take_unread(it, true)));
        filter::detach(shadow);
        let mut unread = self.detach(true);
        if let Some(overlap) = overlap {
            unread = overlap.end(false, |it| it.append(&mut unread)).0;
        }
        let port = LazyCell::new(|| SharedPort::of(shadow));
        let is_shared = |datagram: &Datagram| {
            let ip = datagram.destination.ip();
            ip.is_multicast() && (port.as_ref()).map_or(true, |it| it.is_heard_by_others(ip))
        };
        let is_any_shared = unread.iter().any(|it| is_shared(&it.datagram));
        let _preference = is_any_shared.then(|| Preference::new(shadow));
        for it in unread {
            self.runtime.host().agent().redeliver(
                shadow,
                it.datagram.source,
                address::scoped(it.datagram.destination, it.interface),
                it.interface,
                is_shared(&it.datagram),
                DatagramContents {
                    hop_limit: it.datagram.hop_limit,
                    traffic_class: it.datagram.traffic_class,
                    payload: it.payload,
                },
            );
        }
    }

    /// Leaves the engines, and drops the unread datagrams.
    pub(crate) fn close(&mut self) {
        self.detach(false);
    }

    /// Leaves the engines. With `keep`, returns the unread datagrams.
    fn detach(&mut self, keep: bool) -> Vec<Unread> {
        let mut unread = Vec::new();
        for attachment in std::mem::take(&mut self.attachments) {
            let Some(mut engine) = attachment.interface.engine() else {
                continue;
            };
            attachment.steered().for_each(|flow| engine.unsteer(flow));
            self.drain(&mut engine, keep);
            if keep {
                attachment.take_queued(&mut engine, &mut unread);
            }
            for id in attachment.held.into_iter().chain([attachment.id]) {
                engine.stack_mut().udp(id).remove();
            }
            engine.owners.try_remove(attachment.token);
        }
        (self.listening, self.filtered) = (None, None);
        self.destinations.clear();
        self.senders.clear();
        unread
    }

    pub(super) fn take_unread(&self, unread: &mut Vec<Unread>, is_leaving: bool) {
        for attachment in &self.attachments {
            if let Some(mut engine) = attachment.interface.engine() {
                self.drain(&mut engine, is_leaving);
                attachment.take_queued(&mut engine, unread);
            }
        }
    }

    /// A socket that `is_leaving` cannot come back for what waits in a paused engine's ring.
    fn drain(&self, engine: &mut SocketEngine, is_leaving: bool) {
        engine.wait_for_frames();
        match is_leaving && self.refusal.is_none() {
            true => engine.drain_even_if_paused(),
            false => engine.drain(),
        }
        engine.dispatch_events();
    }
}
