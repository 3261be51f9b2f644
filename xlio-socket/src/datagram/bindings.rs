//! Which of a socket's datagrams the engines take.

use std::collections::BTreeSet;
use std::io::IoSliceMut;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use xlio_host::policy::Release;
use xlio_host::{Link, Shadow, filter};
use xlio_netstack::{Datagram, RecvMode, UdpId, UdpStack};
use xlio_ring::{Backend, Flow, Ring, Transport};

use super::Datagrams;
use super::options::GROUP_OFFSET;
use super::senders::Martians;
use crate::address::{self, field};
use crate::endpoint::Choices;
use crate::engine::Engine;
use crate::interface::Interface;
use crate::network::route_key;
use crate::{Endpoint, Reason, Role, clock, lock};

/// A longer source filter, or more addresses on one interface, are left to the kernel.
const MAX_SOURCES: usize = 64;
const MAX_ADDRESSES: usize = 16;
const SOCKADDR_STORAGE: usize = 128;

/// A socket's receive queue on one engine.
pub(super) struct Attachment {
    pub(super) interface: &'static Interface,
    pub(super) index: u32,
    pub(super) id: UdpId,
    token: usize,
    pub(super) flows: Vec<Flow>,
    pub(super) filters: Vec<SourceFilter>,
    /// What `IP_PKTINFO` gives as the local address of a multicast datagram.
    pub(super) primary: Option<IpAddr>,
    pub(super) martians: Martians,
}

impl Attachment {
    /// The multicast groups that it hears.
    pub(super) fn groups(&self) -> impl Iterator<Item = String> {
        let addresses = self.flows.iter().map(|flow| flow.local.ip());
        addresses
            .filter(IpAddr::is_multicast)
            .map(|ip| ip.to_string())
    }
}

/// RFC 3678 section 3.
pub(super) struct SourceFilter {
    group: IpAddr,
    include: bool,
    sources: Vec<IpAddr>,
}

impl SourceFilter {
    pub(super) fn refuses(&self, group: IpAddr, source: IpAddr) -> bool {
        group == self.group && self.sources.contains(&source) != self.include
    }

    /// The socket's membership of a group on an interface, if it has one.
    fn read(shadow: Shadow<'_>, interface: u32, group: IpAddr) -> Option<Self> {
        // `struct group_filter`.
        const MODE: usize = GROUP_OFFSET + SOCKADDR_STORAGE;
        const SOURCES: usize = MODE + 8;
        let mut bytes = vec![0; SOURCES + MAX_SOURCES * SOCKADDR_STORAGE];
        let name = address::encode(SocketAddr::new(group, 0));
        bytes[..4].copy_from_slice(&interface.to_ne_bytes());
        bytes[GROUP_OFFSET..][..name.len()].copy_from_slice(&name);
        bytes[MODE + 4..SOURCES].copy_from_slice(&(MAX_SOURCES as u32).to_ne_bytes());
        let level = if group.is_ipv4() {
            libc::IPPROTO_IP
        } else {
            libc::IPPROTO_IPV6
        };
        shadow
            .get_bytes(level, libc::MCAST_MSFILTER, &mut bytes)
            .ok()?;
        let count = u32::from_ne_bytes(field(&bytes, MODE + 4)?) as usize;
        let sources = bytes[SOURCES..]
            .chunks(SOCKADDR_STORAGE)
            .take(count)
            .filter_map(address::parse);
        let include = i32::from_ne_bytes(field(&bytes, MODE)?) == libc::MCAST_INCLUDE;
        (count <= MAX_SOURCES).then(|| Self {
            group,
            include,
            sources: sources.map(|source| source.ip()).collect(),
        })
    }
}

/// What one engine should take.
pub(super) struct Share {
    pub(super) interface: &'static Interface,
    pub(super) link: Link,
    pub(super) flows: Vec<Flow>,
    filters: Vec<SourceFilter>,
    primary: Option<IpAddr>,
    martians: Martians,
}

impl Datagrams {
    /// The interfaces that the socket may use, and what it hears on each.
    pub(super) fn plan(
        &mut self,
        shadow: Shadow<'_>,
        choices: &Choices,
    ) -> Result<Vec<Share>, Reason> {
        let (runtime, settings) = (self.runtime, &self.settings);
        let mut links = runtime.links()?;
        links.retain(|(_, link)| {
            link.running && (settings.device == 0 || settings.device == link.index)
        });
        let addresses = runtime.network(|network| Ok(network.routes.addresses()?))?;
        self.senders.own = addresses.iter().map(|&(_, ip)| ip).collect();
        let local = settings.local.ip();
        if let Some(remote) = settings.remote {
            runtime
                .frontend
                .allows(Role::UdpConnect, remote, Some(settings.local))
                .unwrap_or(self.accelerates)
                .then_some(())
                .ok_or(Reason::RULE)?;
        }
        if let Some(remote) = settings.remote.filter(|remote| !remote.ip().is_multicast()) {
            // It may connect elsewhere later, so nothing here is for good.
            let hop = runtime.hop(&route_key(shadow, Transport::Udp, settings.local, remote));
            let index = hop.map_err(Reason::for_now)?.link.index;
            links.retain(|(_, link)| link.index == index);
        } else if !local.is_unspecified() && !local.is_multicast() {
            links.retain(|(_, link)| {
                addresses.contains(&(link.index, local)) || (link.loopback && local.is_loopback())
            });
        }
        if links.is_empty() {
            return Err(Reason::NOT_NAMED.for_now());
        }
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
            let groups = choices
                .groups
                .iter()
                .filter(|&&group| settings.hears(group) && !link.loopback);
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
                martians: (runtime.network(|network| Ok(probe(&network.routes))).ok())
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
                .frontend
                .allows(Role::UdpSender, anywhere, None)
                .unwrap_or(self.accelerates)
        {
            return Err(Reason::RULE.for_now());
        }
        Ok(plan)
    }

    /// Makes the engines match a plan. Queues that it no longer names keep what they hold.
    pub(super) fn attach(
        &mut self,
        owner: &Arc<Endpoint>,
        shadow: Shadow<'_>,
        mut plan: Vec<Share>,
    ) -> Result<(), Reason> {
        self.admit_plan(shadow, &mut plan)?;
        let mut refusal = Reason::NOT_NAMED;
        for share in &plan {
            if self
                .attachments
                .iter()
                .any(|attachment| std::ptr::eq(attachment.interface, share.interface))
            {
                continue;
            }
            match share.interface.open(self.runtime, &share.link) {
                Ok(mut engine) => {
                    let token = engine.owners.insert(owner.clone());
                    let id = engine.stack.udp_open(self.settings.buffer, token as u64);
                    let (interface, index) = (share.interface, share.link.index);
                    self.attachments.push(Attachment {
                        interface,
                        index,
                        id,
                        token,
                        flows: Vec::new(),
                        filters: Vec::new(),
                        primary: None,
                        martians: share.martians,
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
            let share = plan
                .iter()
                .position(|share| std::ptr::eq(share.interface, attachment.interface));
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
            .stack
            .udp(attachment.id)
            .set_buffer(self.settings.buffer);
        let mut added: BTreeSet<_> = wanted.iter().copied().collect();
        let (kept, dropped): (Vec<_>, Vec<_>) =
            (attachment.flows.iter()).partition(|flow| added.remove(flow));
        let mut added = Vec::from_iter(added);
        engine.prepare_datagrams(&mut added);
        // A flow that the ring refuses, such as multicast on xdp, is heard through the shadow.
        added.retain(|&flow| engine.steer(shadow, flow).is_ok());
        if added.is_empty() && dropped.is_empty() {
            return Ok(());
        }
        self.awaits_rule |= engine.stack.ring().backend() == Backend::Mlx5;
        attachment.flows = [kept, added.clone()].concat();
        let (twice, once): (Vec<_>, Vec<_>) =
            added.into_iter().partition(|flow| is_copied(&engine, flow));
        let bind = |engine: &mut Engine, flows: Vec<Flow>| {
            flows.into_iter().all(|flow| {
                engine
                    .stack
                    .udp(attachment.id)
                    .bind(flow.local, flow.remote)
                    .is_ok()
            })
        };
        let mut bound = bind(&mut engine, once);
        dropped.iter().for_each(|&flow| engine.unsteer(flow));
        copied.extend(attachment.copied(&engine));
        let filtered = if copied.is_empty() {
            filter::detach(shadow);
            Ok(())
        } else {
            filter::drop_copies(shadow, &copied)
        };
        // The shadow has had its own copy of whatever came before the filter.
        engine.drain(clock::now());
        dropped.iter().for_each(|flow| {
            engine
                .stack
                .udp(attachment.id)
                .unbind(flow.local, flow.remote)
        });
        bound &= bind(&mut engine, twice);
        self.backlog = true;
        filtered?;
        bound
            .then_some(())
            .ok_or(Reason::passing("another socket has its addresses"))
    }

    /// Leaves the engines, and moves unread unicast datagrams to the shadow.
    pub(crate) fn hand_back(&mut self, shadow: Shadow<'_>) {
        let unread = self.detach(true);
        filter::detach(shadow);
        for (datagram, index, payload) in unread {
            lock(&self.runtime.agent).redeliver(
                shadow,
                datagram.source,
                address::scoped(datagram.destination, index),
                payload,
            );
        }
    }

    /// Leaves the engines. With `keep`, returns the unread datagrams and their interfaces.
    pub(crate) fn detach(&mut self, keep: bool) -> Vec<(Datagram, u32, Vec<u8>)> {
        let mut unread = Vec::new();
        for attachment in self.attachments.drain(..) {
            let Some(mut engine) = attachment.interface.engine() else {
                continue;
            };
            attachment
                .flows
                .iter()
                .for_each(|&flow| engine.unsteer(flow));
            engine.drain(clock::now());
            while let (true, Some(len)) = (keep, engine.stack.udp_pending(attachment.id)) {
                let mut payload = vec![0; len];
                let datagram = engine.stack.udp_recv(
                    attachment.id,
                    &mut [IoSliceMut::new(&mut payload)],
                    RecvMode::Consume,
                );
                // Other subscribers would get a multicast datagram twice.
                unread.extend(
                    datagram
                        .filter(|datagram| !datagram.destination.ip().is_multicast())
                        .map(|datagram| (datagram, attachment.index, payload)),
                );
            }
            engine.stack.udp(attachment.id).remove();
            engine.owners.try_remove(attachment.token);
        }
        self.forget_destinations();
        for admitted in self.senders.remove_all() {
            self.runtime.release(admitted, Release::Returned);
        }
        unread
    }
}

impl Attachment {
    pub(super) fn would_copy(&self, flow: &Flow) -> bool {
        (self.interface.engine()).is_some_and(|engine| is_copied(&engine, flow))
    }

    /// The flows whose datagrams reach both the ring and the kernel.
    fn copied(&self, engine: &Engine) -> Vec<(u32, Flow)> {
        self.flows
            .iter()
            .filter(|flow| is_copied(engine, flow))
            .map(|&flow| (self.index, flow))
            .collect()
    }
}

fn is_copied(engine: &Engine, flow: &Flow) -> bool {
    flow.local.ip().is_multicast() || !engine.stack.ring().capabilities().exclusive
}
