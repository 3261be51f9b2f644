//! Which frames a steering rule matches.

use std::net::{IpAddr, SocketAddr};

use xlio_verbs::raw::{Match, Packets};
use xlio_verbs::topology::Vlan;

use crate::{Flow, Transport};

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
