//! What a rule sees of a flow's packets: the fields that all of them share.

use std::net::{IpAddr, SocketAddr};

use xlio_netstack::IcmpHeader;
use xlio_ring::Transport;

use super::Subject;
use super::rule::{Field, Hook, ct, family, fib, meta};
use super::value::{Byte, Doubt, Value};
use crate::netlink::{Device, RouteKey, Routes, octets, protocol};
use crate::policy::conntrack::{self, Entry};
use crate::policy::{Cause, Refusal, Request};

/// Chains with a lower priority run before connection tracking (`NF_IP_PRI_CONNTRACK`).
const CONNTRACK_PRIORITY: i32 = -200;
/// The longest thing that one expression loads from anywhere but a header.
const REGISTER: usize = 16;
pub(super) const IPV6_FRAGMENT: u8 = 44;
/// The extension headers that the stack passes over: hop-by-hop, routing and destination options.
pub(super) const IPV6_SKIPPED: [u8; 3] = [0, 43, 60];

/// What connection tracking says of a packet.
#[derive(Clone, Copy)]
pub(crate) enum Tracking {
    /// The flow has no entry.
    Missing,
    /// A rule exempts it.
    Untracked,
    /// `state` is one of the bits of `ct state`.
    Tracked { entry: Entry, state: u32 },
}

/// The packets of a flow in one direction, at one base chain.
pub(super) struct Packet<'a> {
    /// An unspecified remote address stands for any flow.
    pub request: &'a Request,
    pub routes: &'a Routes,
    pub device: &'a Device,
    pub hook: Hook,
    pub priority: i32,
    pub family: u8,
    pub tracking: Tracking,
    pub tcp_flags: u8,
    /// Whether a rule has read `tcp_flags`, so that other flags might fare differently.
    pub flags_were_read: bool,
    /// What follows an IPv6 header: the transport protocol, or an extension header.
    pub next_header: u8,
    pub next_header_was_read: bool,
    /// Whether they are the peer's datagrams, which this host sends to itself at a hand-back.
    pub is_redelivered: bool,
    /// Present if it is one ICMP error about the flow instead.
    icmp: Option<IcmpHeader>,
}

fn depends(len: usize, on: &'static str) -> Value {
    Value::unknown(len, Doubt::Depends(on))
}

fn interface_name(name: &str) -> Value {
    let mut padded = [0; libc::IFNAMSIZ];
    (padded.iter_mut().zip(name.bytes())).for_each(|(to, from)| *to = from);
    Value::known(&padded)
}

impl<'a> Packet<'a> {
    pub fn new(subject: Subject<'a>, tracking: Tracking) -> Self {
        Self {
            request: subject.request,
            routes: subject.routes,
            device: &subject.devices[0],
            hook: Hook::Input,
            priority: 0,
            family: 0,
            tracking,
            tcp_flags: 0,
            flags_were_read: false,
            next_header: protocol(subject.request.key.transport),
            next_header_was_read: false,
            is_redelivered: false,
            icmp: None,
        }
    }

    pub fn become_icmp(&mut self, header: IcmpHeader) {
        self.icmp = Some(header);
        self.next_header = self.transport_protocol();
    }

    fn transport_protocol(&self) -> u8 {
        match self.icmp {
            Some(_) if self.is_ipv6() => libc::IPPROTO_ICMPV6 as u8,
            Some(_) => libc::IPPROTO_ICMP as u8,
            None => protocol(self.request.key.transport),
        }
    }

    fn is_from_peer(&self) -> bool {
        self.is_inbound() || self.is_redelivered
    }

    fn is_inbound(&self) -> bool {
        self.hook.is_inbound()
    }

    /// Whether connection tracking is sure to see the packet only after this chain.
    pub fn precedes_tracking(&self) -> bool {
        if self.is_redelivered && self.is_inbound() {
            // It was tracked on its way out.
            return false;
        }
        self.hook == Hook::Ingress
            || matches!(self.hook, Hook::Prerouting | Hook::Output)
                && self.priority < CONNTRACK_PRIORITY
    }

    pub fn has_extension_header(&self) -> bool {
        self.next_header != self.transport_protocol()
    }

    fn is_ipv6(&self) -> bool {
        self.request.key.local.is_ipv6()
    }

    fn is_tcp(&self) -> bool {
        self.request.key.transport == Transport::Tcp
    }

    /// The flow's own end or its peer's.
    fn end(&self, is_local: bool) -> Option<SocketAddr> {
        let key = &self.request.key;
        (!self.request.is_for_any_peer()).then_some(if is_local { key.local } else { key.remote })
    }

    fn address(&self, is_local: bool) -> Value {
        let len = if self.is_ipv6() { 16 } else { 4 };
        (self.end(is_local)).map_or(Value::unknown(len, Doubt::AnyFlow), |end| {
            Value::known(&octets(end.ip()))
        })
    }

    fn port(&self, is_local: bool) -> Value {
        (self.end(is_local)).map_or(Value::unknown(2, Doubt::AnyFlow), |end| {
            Value::known(&end.port().to_be_bytes())
        })
    }

    /// `None` if the packet has no such field, which ends the rule.
    pub fn load(&mut self, field: Field) -> Result<Option<Value>, Refusal> {
        Ok(match field {
            Field::LinkHeader { offset: 12, len: 2 }
                if self.is_inbound() && self.device.index == self.request.interface =>
            {
                self.meta(meta::PROTOCOL)?
            }
            Field::LinkHeader { len, .. } => Some(depends(len, "the Ethernet header")),
            Field::NetworkHeader { offset, len } => Some(self.network_header(offset, len)),
            Field::TransportHeader { offset, len } => Some(self.transport_header(offset, len)),
            Field::Meta(key) => self.meta(key)?,
            Field::Conntrack { key, of_reply } => self.conntrack(key, of_reply)?,
            Field::Fib { result, flags } => Some(self.fib(result, flags)),
            Field::ExtensionHeader { kind, .. } if kind == IPV6_FRAGMENT && !self.is_tcp() => {
                Some(depends(REGISTER, "fragmentation"))
            }
            Field::ExtensionHeader { kind, .. }
                if self.is_inbound() && IPV6_SKIPPED.contains(&kind) =>
            {
                Some(depends(REGISTER, "extension headers"))
            }
            // The stack neither sends nor takes any other.
            Field::ExtensionHeader { presence, .. } => presence.then(|| Value::known(&[0])),
            Field::Unknown(what) => Some(depends(REGISTER, what)),
            Field::Register(_) => None,
        })
    }

    /// Cuts `len` bytes from a header that is given in pieces. What follows them depends on `rest`.
    fn slice(pieces: &[Value], offset: usize, len: usize, rest: &'static str) -> Value {
        let bytes = (pieces.iter())
            .flat_map(|piece| piece.bytes.iter().map(|&byte| (byte, piece.doubt)))
            .chain(std::iter::repeat((Byte::UNKNOWN, Doubt::Depends(rest))));
        let wanted = bytes.skip(offset.min(usize::from(u8::MAX))).take(len);
        let unknown = wanted.clone().filter(|(byte, _)| !byte.is_known());
        let doubt = unknown.map(|(_, doubt)| doubt).max();
        Value::new(
            wanted.map(|(byte, _)| byte),
            doubt.unwrap_or(Doubt::AnyFlow),
        )
    }

    /// RFC 791 section 3.1 and RFC 8200 section 3.
    fn network_header(&mut self, offset: usize, len: usize) -> Value {
        const NEXT_HEADER: usize = 6;
        self.next_header_was_read |=
            self.is_ipv6() && (offset..offset + len).contains(&NEXT_HEADER);
        let source = self.address(!self.is_from_peer());
        let destination = self.address(self.is_from_peer());
        let protocol = match self.hook {
            // This is the only hook that follows fragmentation.
            Hook::Egress if self.is_ipv6() && !self.is_tcp() => depends(1, "fragmentation"),
            _ => Value::known(&[self.next_header]),
        };
        // We choose the DSCP of what we send. The two ECN bits vary.
        let tos = self.request.key.tos;
        let known = if self.is_from_peer() { 0 } else { 0xfc };
        let class = |bytes: [Byte; 2]| Value::new(bytes, Doubt::Depends("the traffic class"));
        let pieces = if self.is_ipv6() {
            [
                class([
                    Byte::partly(0x60 | tos >> 4, 0xf0 | known >> 4),
                    Byte::partly(tos << 4, known << 4),
                ]),
                depends(2, "the flow label"),
                depends(2, "the packet's length"),
                protocol,
                depends(1, "the hop limit"),
                source,
                destination,
                Value::known(&[]),
                Value::known(&[]),
            ]
        } else {
            // TCP sends no fragments, and the ring leaves those that arrive to the kernel.
            let whole = if self.is_tcp() { 0xff } else { 0 };
            let fragment = [Byte::partly(0, whole & 0xbf), Byte::partly(0, whole)];
            [
                // A peer may send options, which lengthen the header.
                Value::new(
                    [Byte::partly(
                        0x45,
                        if self.is_inbound() { 0xf0 } else { 0xff },
                    )],
                    Doubt::Depends("IP options"),
                ),
                Value::new(
                    [Byte::partly(tos, known)],
                    Doubt::Depends("the traffic class"),
                ),
                depends(4, "the packet's length or identification"),
                Value::new(fragment, Doubt::Depends("fragmentation")),
                depends(1, "the TTL"),
                protocol,
                depends(2, "the checksum"),
                source,
                destination,
            ]
        };
        Self::slice(&pieces, offset, len, "the packet's contents")
    }

    /// RFC 9293 section 3.1 and RFC 768.
    fn transport_header(&mut self, offset: usize, len: usize) -> Value {
        const FLAGS: usize = 13;
        /// ECE and CWR come and go.
        const FLAGS_KNOWN: u8 = 0x3f;
        if let Some(icmp) = self.icmp {
            let pieces = [Value::known(&[icmp.kind, icmp.code])];
            return Self::slice(&pieces, offset, len, "the packet's contents");
        }
        self.flags_were_read |= self.is_tcp() && (offset..offset + len).contains(&FLAGS);
        let flags = [Byte::partly(self.tcp_flags, FLAGS_KNOWN)];
        let pieces = [
            self.port(!self.is_from_peer()),
            self.port(self.is_from_peer()),
            depends(9, "the packet's contents"),
            Value::new(flags, Doubt::Depends("congestion marks")),
        ];
        let pieces = &pieces[..if self.is_tcp() { 4 } else { 2 }];
        Self::slice(pieces, offset, len, "the packet's contents")
    }

    fn meta(&self, key: u32) -> Result<Option<Value>, Refusal> {
        let (request, device, inbound) = (self.request, self.device, self.is_inbound());
        let names_input = matches!(
            key,
            meta::IIF | meta::IIFNAME | meta::IIFTYPE | meta::IIFGROUP
        );
        let has_device = names_input == inbound;
        let owner = |id: Option<u32>| match id {
            // Only some arriving packets have found their socket by the time that rules run.
            _ if inbound => depends(4, "the socket's owner"),
            Some(id) => Value::number(id),
            None => Value::unknown(4, Doubt::AnyFlow),
        };
        // Our frames would not carry these, so the rule could not count or steer them.
        let unless_set = |value: u32, option: &str| match value {
            0 => Ok(Some(Value::number(0))),
            _ => Err(Refusal::new(
                Cause::SocketOption,
                format!("it has {option}, which a firewall rule reads"),
            )),
        };
        Ok(match key {
            meta::LEN => Some(depends(4, "the packet's length")),
            meta::PROTOCOL if self.is_ipv6() => Some(Value::known(&[0x86, 0xdd])),
            meta::PROTOCOL => Some(Value::known(&[0x08, 0x00])),
            meta::PRIORITY if inbound => Some(depends(4, "the packet's priority")),
            meta::PRIORITY => unless_set(request.priority, "a priority (SO_PRIORITY or IP_TOS)")?,
            meta::MARK if inbound && !request.is_same_host() => Some(Value::number(0)),
            meta::MARK => unless_set(request.key.mark, "SO_MARK")?,
            meta::IIF | meta::OIF => Some(Value::number(if has_device { device.index } else { 0 })),
            meta::IIFNAME | meta::OIFNAME => {
                Some(interface_name(if has_device { &device.name } else { "" }))
            }
            meta::IIFTYPE | meta::OIFTYPE => {
                has_device.then(|| Value::known(&device.hardware_type.to_ne_bytes()))
            }
            meta::IIFGROUP | meta::OIFGROUP => has_device.then(|| Value::number(device.group)),
            meta::SKUID => Some(owner(request.key.uid)),
            meta::SKGID => Some(owner(request.gid)),
            meta::NFPROTO => Some(Value::known(&[match self.family {
                family::NETDEV => family::NETDEV,
                _ if self.is_ipv6() => family::IPV6,
                _ => family::IPV4,
            }])),
            meta::L4PROTO => Some(Value::known(&[self.transport_protocol()])),
            meta::PKTTYPE => Some(match self.end(true) {
                Some(end) if inbound && end.ip().is_multicast() => {
                    Value::known(&[libc::PACKET_MULTICAST])
                }
                Some(_) => Value::known(&[libc::PACKET_HOST]),
                None => Value::unknown(1, Doubt::AnyFlow),
            }),
            // A flow that IPsec protects is refused before any rule is read.
            meta::SECPATH => Some(Value::known(&[0])),
            meta::TIME_NS..=meta::TIME_HOUR => Some(depends(8, "the time")),
            _ => Some(depends(REGISTER, "a `meta` key that we cannot know")),
        })
    }

    fn conntrack(&self, key: u32, of_reply: bool) -> Result<Option<Value>, Refusal> {
        let is_early = matches!(self.hook, Hook::Prerouting | Hook::Output)
            && self.priority <= CONNTRACK_PRIORITY;
        let (entry, state) = match self.tracking {
            Tracking::Untracked => {
                return Ok((key == ct::STATE).then(|| Value::number(ct::UNTRACKED)));
            }
            _ if is_early || self.hook.is_per_device() => {
                let what = "connection tracking, before that has run";
                return Ok(Some(depends(REGISTER, what)));
            }
            Tracking::Missing => return Err(Refusal::not_tracked()),
            Tracking::Tracked { entry, state } => (entry, state),
        };
        let source_is_local = entry.began_here != of_reply;
        Ok(Some(match key {
            ct::STATE => Value::number(state),
            ct::SRC | ct::DST | ct::SRC_IP..=ct::DST_IP6 if self.icmp.is_some() => {
                depends(REGISTER, "the addresses of its connection")
            }
            ct::DIRECTION | ct::MARK if self.request.is_for_any_peer() => {
                Value::unknown(4, Doubt::AnyFlow)
            }
            ct::DIRECTION => Value::known(&[(entry.began_here == self.is_from_peer()).into()]),
            ct::STATUS => {
                let seen_reply = if state == ct::NEW {
                    0
                } else {
                    conntrack::SEEN_REPLY
                };
                let bits = (entry.status & !conntrack::SEEN_REPLY | seen_reply).to_ne_bytes();
                // An entry becomes assured once it has been in use for a while.
                let known = (0x3f & (entry.status | !conntrack::ASSURED)).to_ne_bytes();
                let bytes = bits.into_iter().zip(known);
                Value::new(
                    bytes.map(|(bits, known)| Byte::partly(bits, known)),
                    Doubt::Depends("`ct status`"),
                )
            }
            ct::MARK => Value::number(entry.mark),
            // An entry with a helper is refused before any rule is read.
            ct::HELPER => return Ok(None),
            ct::L3PROTOCOL if self.is_ipv6() => Value::known(&[family::IPV6]),
            ct::L3PROTOCOL => Value::known(&[family::IPV4]),
            ct::PROTOCOL => Value::known(&[protocol(self.request.key.transport)]),
            ct::SRC_IP | ct::DST_IP if self.is_ipv6() => return Ok(None),
            ct::SRC_IP6 | ct::DST_IP6 if !self.is_ipv6() => return Ok(None),
            ct::SRC | ct::SRC_IP | ct::SRC_IP6 => self.address(source_is_local),
            ct::DST | ct::DST_IP | ct::DST_IP6 => self.address(!source_is_local),
            ct::PROTO_SRC => self.port(source_is_local),
            ct::PROTO_DST => self.port(!source_is_local),
            ct::ZONE => Value::known(&[0, 0]),
            _ => depends(REGISTER, "a connection's counters or labels"),
        }))
    }

    fn fib(&self, result: u32, flags: u32) -> Value {
        let is_local = (flags & fib::SADDR == 0) == self.is_from_peer();
        let Some(address) = self.end(is_local).map(|end| end.ip()) else {
            return Value::unknown(REGISTER, Doubt::AnyFlow);
        };
        let unknown = depends(REGISTER, "a route lookup (`fib`)");
        if result == fib::RESULT_ADDRTYPE {
            let kind = match address {
                _ if address.is_multicast() => libc::RTN_MULTICAST,
                // The address may be on another device than the packet.
                _ if flags & (fib::IIF | fib::OIF) != 0 => return unknown,
                _ if is_local || self.device.is_loopback() && !self.is_redelivered => {
                    libc::RTN_LOCAL
                }
                IpAddr::V6(_) if !self.has_reverse_path() => return unknown,
                _ => libc::RTN_UNICAST,
            };
            return Value::number(kind.into());
        }
        if is_local || !self.is_inbound() || !self.has_reverse_path() {
            return unknown;
        }
        match result {
            _ if flags & fib::PRESENT != 0 => Value::known(&[1]),
            fib::RESULT_OIF => Value::number(self.device.index),
            fib::RESULT_OIFNAME => interface_name(&self.device.name),
            _ => unknown,
        }
    }

    /// Whether the route to the peer leaves by the device that its packets arrive on.
    fn has_reverse_path(&self) -> bool {
        let flow = &self.request.key;
        let mut local = SocketAddr::new(flow.local.ip(), 0);
        if local.ip().is_multicast() {
            local = crate::policy::anywhere(local);
        }
        let mut key = RouteKey::new(flow.transport, local, SocketAddr::new(flow.remote.ip(), 0));
        if matches!(flow.remote.ip(), IpAddr::V6(peer) if peer.is_unicast_link_local()) {
            key.interface = self.device.index;
        }
        self.device.is_loopback()
            || (self.routes.route(&key)).is_ok_and(|route| route.interface == self.device.index)
    }
}
