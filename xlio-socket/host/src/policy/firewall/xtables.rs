//! iptables' matches and targets, which both legacy iptables and iptables-nft store as the
//! structures of linux/netfilter/xt_*.h.

use super::rule::{Condition, Expression, Field, Verdict, ct, fib, meta};
use crate::netlink::read;

pub(super) struct Extension<'a> {
    pub name: String,
    pub revision: u8,
    pub info: &'a [u8],
    pub is_ipv6: bool,
}

/// What a match, target or expression that we do not follow does, by its name.
pub(super) fn effect(name: &str) -> Expression {
    Expression::Effect(match name {
        "limit" | "hashlimit" => "limits its rate".into(),
        "quota" | "nfacct" => "counts its bytes against a quota".into(),
        "log" | "LOG" | "NFLOG" => "logs its packets".into(),
        "queue" | "NFQUEUE" => "passes its packets to a program".into(),
        _ => format!("applies `{}` to its packets", name.escape_debug()),
    })
}

fn port_range(is_source: bool, low: u16, high: u16) -> Condition {
    Condition::Range {
        field: Field::port(is_source),
        low: low.to_be_bytes().into(),
        high: high.to_be_bytes().into(),
    }
}

fn any_bit(field: Field, mask: u32) -> Condition {
    Condition::bits(field, mask, 0).inverted_if(true)
}

impl Extension<'_> {
    pub fn as_match(&self) -> Vec<Expression> {
        vec![(self.condition()).map_or_else(|| effect(&self.name), Expression::Test)]
    }

    pub fn as_target(&self) -> Vec<Expression> {
        self.target().unwrap_or_else(|| vec![effect(&self.name)])
    }

    fn at<T: zerocopy::FromBytes>(&self, offset: usize) -> Option<T> {
        read(self.info.get(offset..)?)
    }

    fn condition(&self) -> Option<Condition> {
        let varies = |on| Some(Condition::Varies(on));
        match (self.name.as_str(), self.revision) {
            ("comment", _) => Some(Condition::All(Vec::new())),
            ("tcp", 0) => self.tcp(),
            ("udp", 0) => self.ports(self.at(8)?),
            ("multiport", 1) => self.multiport(),
            ("state", 0) => Some(any_bit(Field::conntrack(ct::STATE), self.at(0)?)),
            ("conntrack", 2 | 3) => self.conntrack(),
            ("mark", 1) => self.mark(Field::MARK),
            // Inverted or not, it matches only packets that have a conntrack entry.
            ("connmark", 1) => Some(Condition::All(vec![
                Condition::bits(Field::CT_MARK, 0, 0),
                self.mark(Field::CT_MARK)?,
            ])),
            ("addrtype", 1) => self.address_type(),
            ("iprange", 1) => self.address_range(),
            ("owner", 1) => self.owner(),
            ("set", 3 | 4) => self.ipset(),
            ("pkttype", 0) => {
                let [kind, inverted] = self.at::<[u32; 2]>(0)?;
                let equal = Condition::equals(Field::Meta(meta::PKTTYPE), &[kind as u8]);
                Some(equal.inverted_if(inverted != 0))
            }
            ("rpfilter", 0) => {
                let (result, flags) = (fib::RESULT_OIF, fib::SADDR | fib::IIF | fib::PRESENT);
                let found = Condition::equals(Field::Fib { result, flags }, &[1]);
                Some(found.inverted_if(self.at::<u8>(0)? & 8 != 0))
            }
            // A flow that IPsec protects is refused before any rule is read, so only `--pol none` matches.
            ("policy", 0) => Some(Condition::FALSE.inverted_if(self.at::<u16>(304)? & 4 != 0)),
            ("rt", 0) => self.routing_header(),
            ("length", _) => varies("the packet's length"),
            ("ttl" | "hl", _) => varies("the TTL"),
            ("dscp" | "tos" | "ecn", _) => varies("the traffic class"),
            ("mac", _) => varies("the Ethernet header"),
            ("string" | "u32" | "tcpmss", _) => varies("the packet's contents"),
            ("time", _) => varies("the time"),
            ("cgroup", _) => varies("its cgroup"),
            ("physdev", _) => varies("the bridge port"),
            _ => None,
        }
    }

    /// The start of `struct xt_tcp` and `struct xt_udp`.
    fn ports(&self, inverted: u8) -> Option<Condition> {
        let [source, destination] = self.at::<[[u16; 2]; 2]>(0)?;
        Some(Condition::All(vec![
            port_range(true, source[0], source[1]).inverted_if(inverted & 1 != 0),
            port_range(false, destination[0], destination[1]).inverted_if(inverted & 2 != 0),
        ]))
    }

    fn tcp(&self) -> Option<Condition> {
        let [option, mask, value, inverted] = self.at::<[u8; 4]>(8)?;
        let mut all = vec![self.ports(inverted)?];
        if mask != 0 || inverted & 4 != 0 {
            let flags = Condition::Masked {
                field: Field::TransportHeader { offset: 13, len: 1 },
                mask: vec![mask],
                value: vec![value],
            };
            all.push(flags.inverted_if(inverted & 4 != 0));
        }
        all.extend((option != 0).then_some(Condition::Varies("the packet's options")));
        Some(Condition::All(all))
    }

    /// `struct ip6t_rt`.
    fn routing_header(&self) -> Option<Condition> {
        const BY_TYPE: u8 = 1;
        let (kind, [wanted, inverted]) = (self.at::<u32>(0)?, self.at::<[u8; 2]>(16)?);
        // ufw drops type 0, which RFC 5095 deprecates, and so does the stack.
        if kind == 0 && wanted & !inverted & BY_TYPE != 0 {
            return Some(Condition::FALSE);
        }
        let field = Field::ExtensionHeader {
            kind: libc::IPPROTO_ROUTING as u8,
            presence: true,
        };
        Some(Condition::equals(field, &[1]))
    }

    /// `struct xt_multiport_v1`.
    fn multiport(&self) -> Option<Condition> {
        let [which, count] = self.at::<[u8; 2]>(0)?;
        let (ports, starts_range) = (self.at::<[u16; 15]>(2)?, self.at::<[u8; 15]>(32)?);
        let mut listed = ports.into_iter().zip(starts_range).take(count.into());
        let mut any = Vec::new();
        while let Some((low, starts_range)) = listed.next() {
            let high = if starts_range != 0 {
                listed.next()?.0
            } else {
                low
            };
            // 0 stands for the source, 1 for the destination, and 2 for either.
            any.extend((which != 1).then(|| port_range(true, low, high)));
            any.extend((which != 0).then(|| port_range(false, low, high)));
        }
        Some(Condition::Any(any).inverted_if(self.at::<u8>(47)? != 0))
    }

    /// `struct xt_conntrack_mtinfo2`, with which revision 3 begins.
    fn conntrack(&self) -> Option<Condition> {
        const STATE: u16 = 1;
        const STATE_ALIAS: u16 = 1 << 13;
        const STATE_UNTRACKED: u16 = 1 << 8;
        let [wanted, inverted, states] = self.at::<[u16; 3]>(146)?;
        let mut all = Vec::new();
        if wanted & STATE != 0 {
            // Its bits for SNAT and DNAT match no flow that gets this far.
            let untracked = if states & STATE_UNTRACKED != 0 {
                ct::UNTRACKED
            } else {
                0
            };
            let mask = u32::from(states & 0xf) | untracked;
            let state = any_bit(Field::conntrack(ct::STATE), mask);
            all.push(state.inverted_if(inverted & STATE != 0));
        }
        if wanted & !(STATE | STATE_ALIAS) != 0 {
            all.push(Condition::Varies("details of its conntrack entry"));
        }
        Some(Condition::All(all))
    }

    /// `struct xt_mark_mtinfo1` and `struct xt_connmark_mtinfo1`.
    fn mark(&self, field: Field) -> Option<Condition> {
        let [value, mask] = self.at::<[u32; 2]>(0)?;
        Some(Condition::bits(field, mask, value).inverted_if(self.at::<u8>(8)? != 0))
    }

    /// `struct xt_addrtype_info_v1`.
    fn address_type(&self) -> Option<Condition> {
        const ON_DEVICE: u32 = 4 | 8;
        let (types, flags) = (self.at::<[u16; 2]>(0)?, self.at::<u32>(4)?);
        let device = if flags & ON_DEVICE != 0 { fib::IIF } else { 0 };
        let sides = types.into_iter().zip([(fib::SADDR, 1), (fib::DADDR, 2)]);
        let test = |(types, (side, inverted)): (u16, (u32, u32))| {
            // For IPv6 an address can be of several types, and must be of all that are named.
            if self.is_ipv6 && (!types.is_power_of_two() || types == 1 << libc::RTN_UNICAST) {
                return Condition::Varies("an address's type");
            }
            let field = Field::Fib {
                result: fib::RESULT_ADDRTYPE,
                flags: side | device,
            };
            let named = (0..16).filter(|kind| types & 1 << kind != 0);
            Condition::Any(named.map(|kind| Condition::bits(field, !0, kind)).collect())
                .inverted_if(flags & inverted != 0)
        };
        let wanted = sides.filter(|&(types, _)| types != 0);
        Some(Condition::All(wanted.map(test).collect()))
    }

    /// `struct xt_iprange_mtinfo`.
    fn address_range(&self) -> Option<Condition> {
        let (ranges, flags) = (self.at::<[[[u8; 16]; 2]; 2]>(0)?, self.at::<u8>(64)?);
        let len = if self.is_ipv6 { 16 } else { 4 };
        let test = |([low, high], bit): ([[u8; 16]; 2], u8)| {
            let range = Condition::Range {
                field: Field::address(self.is_ipv6, bit == 1),
                low: low[..len].into(),
                high: high[..len].into(),
            };
            (flags & bit != 0).then(|| range.inverted_if(flags & bit << 4 != 0))
        };
        let sides = ranges.into_iter().zip([1, 2]);
        Some(Condition::All(sides.filter_map(test).collect()))
    }

    /// `struct xt_owner_match_info`.
    fn owner(&self) -> Option<Condition> {
        let (ranges, [wanted, inverted]) = (self.at::<[[u32; 2]; 2]>(0)?, self.at::<[u8; 2]>(16)?);
        if wanted & !3 != 0 {
            return Some(Condition::Varies("the socket's owner"));
        }
        let test = |([low, high], (key, bit)): ([u32; 2], (u32, u8))| {
            let range = Condition::Between(Field::Meta(key), low..=high);
            (wanted & bit != 0).then(|| range.inverted_if(inverted & bit != 0))
        };
        let ids = ranges.into_iter().zip([(meta::SKUID, 1), (meta::SKGID, 2)]);
        Some(Condition::All(ids.filter_map(test).collect()))
    }

    /// `struct xt_set_info_match_v3`, which revision 4 only aligns differently.
    fn ipset(&self) -> Option<Condition> {
        const INVERTED: u8 = 1;
        const OF_SOURCE: u8 = 2;
        let (index, [dimensions, flags]) = (self.at::<u16>(0)?, self.at::<[u8; 2]>(2)?);
        let has_options = self.info.get(4..44)?.iter().any(|&byte| byte != 0);
        if dimensions != 1 || flags & !(INVERTED | OF_SOURCE) != 0 || has_options {
            return Some(Condition::Varies("an ipset"));
        }
        let address = Field::address(self.is_ipv6, flags & OF_SOURCE != 0);
        Some(Condition::InIpset(index, address).inverted_if(flags & INVERTED != 0))
    }

    fn target(&self) -> Option<Vec<Expression>> {
        const CT_NOTRACK: u16 = 1;
        let changes_mark = |unchanged: Condition| {
            vec![
                Expression::Test(unchanged.inverted_if(true)),
                Expression::Effect("changes the mark of its packets or connection".into()),
            ]
        };
        Some(match (self.name.as_str(), self.revision) {
            ("REJECT", _) => vec![Expression::Verdict(Verdict::Drop)],
            ("NOTRACK", _) => vec![Expression::Notrack],
            ("CT", _) if self.at::<u16>(0)? & CT_NOTRACK != 0 => vec![Expression::Notrack],
            // Every ring finishes checksums.
            ("CHECKSUM", _) => Vec::new(),
            ("MARK", 2) => {
                let [value, mask] = self.at::<[u32; 2]>(0)?;
                changes_mark(Condition::bits(Field::MARK, mask, value))
            }
            ("CONNMARK", 1 | 2) => {
                let [value, connection_mask, packet_mask] = self.at::<[u32; 3]>(0)?;
                // Whether it sets, saves or restores, zeros stay zeros.
                changes_mark(Condition::All(vec![
                    Condition::FALSE.inverted_if(value == 0),
                    Condition::bits(Field::CT_MARK, connection_mask, 0),
                    Condition::bits(Field::MARK, packet_mask, 0),
                ]))
            }
            _ => return None,
        })
    }
}
