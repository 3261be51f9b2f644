//! From the frames that a rule is for, to that rule in the adapter's flow tables.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, OnceLock};

use xlio_verbs::fork::Turn;
use xlio_verbs::raw::{FlowRule, Match, Packets, Receiver, WorkQueue};
use xlio_verbs::topology::Vlan;

use super::delegation::DelegatedRule;
use crate::{Flow, HASH_KEY, RuleDelegate, RuleRequest, Transport};

/// Rules have this many priorities, and Linux keeps a flow table for each.
const PRIORITIES: usize = 4;

/// The frames of one rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub local: IpAddr,
    pub packets: Packets,
    pub remote: Option<SocketAddr>,
}

impl Target {
    pub fn exactly(flow: &Flow) -> Self {
        let packets = match flow.transport {
            Transport::Tcp => Packets::Tcp(flow.local.port()),
            Transport::Udp => Packets::Udp(flow.local.port()),
        };
        Self {
            local: flow.local.ip(),
            packets,
            remote: flow
                .remote
                .map(|remote| (remote.ip(), remote.port()).into()),
        }
    }

    pub fn whole(flow: &Flow, packets: Packets) -> Self {
        Self {
            local: flow.local.ip(),
            packets,
            remote: None,
        }
    }

    /// No rule can look at the packet that an ICMP error quotes, so the ring gets a copy of all.
    pub fn errors(flow: &Flow) -> Option<Self> {
        (flow.transport == Transport::Tcp).then(|| Self::whole(flow, Packets::Icmp))
    }

    pub fn is_only_copied(&self) -> bool {
        matches!(self.packets, Packets::Icmp | Packets::All)
    }

    /// The rule that takes these frames with a flow tag, or copies them without one: the kernel's
    /// copy would carry the tag as its `skb->mark`, into the firewall and policy routing.
    pub fn rule(&self, link: LinkHeader, tag: Option<u32>) -> Match {
        // RFC 1112 section 6.4 and RFC 2464 section 7.
        let mac = match self.local {
            IpAddr::V4(group) if group.is_multicast() => {
                let [_, a, b, c] = group.octets();
                [0x01, 0x00, 0x5e, a & 0x7f, b, c]
            }
            IpAddr::V6(group) if group.is_multicast() => {
                let [.., a, b, c, d] = group.octets();
                [0x33, 0x33, a, b, c, d]
            }
            _ if self.packets == Packets::All => [0xff; 6],
            _ => link.mac,
        };
        let mut rule = Match::new(mac, self.local, self.packets);
        // Linux lets a rule name only an 802.1Q tag. The receive filter checks the other kind.
        let vlan = link.vlan.filter(|vlan| vlan.protocol == Vlan::CUSTOMER);
        (rule.vlan, rule.remote) = (vlan.map(|vlan| vlan.id), self.remote);
        (rule.tag, rule.shared) = (tag.unwrap_or(0), tag.is_none());
        // A connection beats any ring's listener, and the rule that takes hides the one that copies.
        rule.priority = u16::from(self.remote.is_none()) * 2 + u16::from(rule.shared);
        rule
    }
}

/// What the frames for an interface start with.
#[derive(Clone, Copy, Debug)]
pub struct LinkHeader {
    pub mac: [u8; 6],
    pub vlan: Option<Vlan>,
}

/// A rule on one port. Dropping it removes the rule.
#[expect(dead_code, reason = "the fields are only dropped")]
pub enum Installed {
    Own(FlowRule),
    Delegated(DelegatedRule),
}

/// Makes a ring's rules, on each of its ports.
pub struct Installer {
    /// For each priority, rules that match nothing.
    ///
    /// Linux creates a flow table with its first rule and destroys it with its last, which takes the
    /// firmware much longer than the rule. These keep the tables between one connection and the next.
    placeholders: [OnceLock<Vec<FlowRule>>; PRIORITIES],
    /// The [`receivers`] of each port, and its number.
    ports: Vec<(Vec<Receiver>, u8)>,
    link: LinkHeader,
    delegate: OnceLock<Arc<dyn RuleDelegate>>,
}

impl Installer {
    pub fn new(ports: Vec<(Vec<Receiver>, u8)>, link: LinkHeader) -> Self {
        Self {
            placeholders: Default::default(),
            ports,
            link,
            delegate: OnceLock::new(),
        }
    }

    /// Makes all flow tables now, while the process may.
    pub fn keep_tables(&self, turn: &Turn) {
        (0..PRIORITIES as u16).for_each(|priority| self.keep_table(priority, turn));
    }

    /// A refusal costs only time.
    fn keep_table(&self, priority: u16, _: &Turn) {
        self.placeholders[usize::from(priority)].get_or_init(|| {
            let nowhere = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
            let target = Target {
                local: nowhere.ip(),
                packets: Packets::Tcp(0),
                remote: (priority < 2).then_some(nowhere),
            };
            // No station has this address.
            let link = LinkHeader {
                mac: [0; 6],
                ..self.link
            };
            let rule = target.rule(link, priority.is_multiple_of(2).then_some(0));
            (self.ports.iter())
                .filter_map(|(receivers, port)| FlowRule::new(&receivers[0], *port, &rule).ok())
                .collect()
        });
    }

    pub fn delegate_to(&self, delegate: Arc<dyn RuleDelegate>) {
        let _ = self.delegate.set(delegate);
    }

    pub fn is_delegated(&self) -> bool {
        self.delegate.get().is_some()
    }

    /// `tag` is as for [`Target::rule`].
    pub fn install(
        &self,
        target: Target,
        tag: Option<u32>,
        turn: &Turn,
    ) -> io::Result<Vec<Installed>> {
        let rule = target.rule(self.link, tag);
        let on_port = |(receivers, port): &(Vec<Receiver>, u8)| {
            let family = 2 * usize::from(target.local.is_ipv6());
            let hashing = match target.packets {
                Packets::Tcp(_) => receivers.get(1 + family),
                Packets::Udp(_) => receivers.get(2 + family),
                _ => None,
            };
            let receiver = hashing.unwrap_or(&receivers[0]);
            if let Some(delegate) = self.delegate.get() {
                let request = RuleRequest::new(target, tag, receiver.handle());
                return DelegatedRule::new(delegate, receiver, request).map(Installed::Delegated);
            }
            self.keep_table(rule.priority, turn);
            Ok(Installed::Own(FlowRule::new(receiver, *port, &rule)?))
        };
        self.ports.iter().map(on_port).collect()
    }
}

/// One that hashes nothing, and if wanted one for each family and transport: each hashes one kind.
pub fn receivers(queue: &WorkQueue, hashing: bool) -> xlio_verbs::Result<Vec<Receiver>> {
    let kinds = (0..4)
        .filter(|_| hashing)
        .map(|kind| Receiver::hashing(queue, HASH_KEY, kind >= 2, kind % 2 == 0));
    [Receiver::new(queue)].into_iter().chain(kinds).collect()
}
