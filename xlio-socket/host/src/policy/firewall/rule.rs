//! One form for the rules of nftables and of legacy iptables.

use std::fmt;
use std::ops::RangeInclusive;

/// A place where netfilter runs chains (`NF_INET_*` and `NF_NETDEV_*`).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Hook {
    Ingress,
    Prerouting,
    Input,
    Output,
    Postrouting,
    Egress,
}

impl Hook {
    /// `None` for the forward hook, which no socket's packets pass.
    pub(super) fn of_inet(number: u32) -> Option<Self> {
        match number {
            0 => Some(Self::Prerouting),
            1 => Some(Self::Input),
            3 => Some(Self::Output),
            4 => Some(Self::Postrouting),
            5 => Some(Self::Ingress),
            _ => None,
        }
    }

    pub(super) fn is_inbound(self) -> bool {
        self <= Self::Input
    }

    /// Whether its chains are attached to named devices.
    pub(super) fn is_per_device(self) -> bool {
        matches!(self, Self::Ingress | Self::Egress)
    }
}

/// `NFPROTO_*`.
pub(super) mod family {
    pub const INET: u8 = 1;
    pub const IPV4: u8 = 2;
    pub const NETDEV: u8 = 5;
    pub const IPV6: u8 = 10;
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Table {
    pub family: u8,
    pub name: String,
    pub is_legacy: bool,
}

impl Table {
    pub fn chain(&self, name: String) -> ChainId {
        ChainId {
            table: self.clone(),
            name,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ChainId {
    pub table: Table,
    pub name: String,
}

/// As `nft list chain` or `iptables-legacy` would be asked for it.
impl fmt::Display for ChainId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tool = match (self.table.is_legacy, self.table.family) {
            (true, family::IPV6) => "ip6tables-legacy",
            (true, _) => "iptables-legacy",
            (false, family::INET) => "inet",
            (false, family::IPV4) => "ip",
            (false, family::IPV6) => "ip6",
            (false, _) => "netdev",
        };
        let (table, chain) = (self.table.name.escape_debug(), self.name.escape_debug());
        write!(f, "chain `{tool} {table} {chain}`")
    }
}

/// A chain that a hook runs.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct BaseChain {
    pub id: ChainId,
    pub hook: Hook,
    pub priority: i32,
    /// Names, or with a final `*` prefixes, if the hook is per device.
    pub devices: Vec<String>,
    /// Such a chain sees only the first packet of a connection.
    pub is_nat: bool,
    /// Whether its policy is to drop.
    pub drops: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Rule {
    /// The handle in nftables, and the line number in legacy iptables.
    pub number: u64,
    pub expressions: Vec<Expression>,
}

/// A step of a rule. A register is the offset of its first byte.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Expression {
    Load {
        field: Field,
        to: usize,
    },
    Immediate {
        value: Vec<u8>,
        to: usize,
    },
    /// `(from & mask) ^ xor`.
    Bitwise {
        from: usize,
        to: usize,
        mask: Vec<u8>,
        xor: Vec<u8>,
    },
    /// Reverses each integer of `size` bytes.
    SwapBytes {
        from: usize,
        to: usize,
        len: usize,
        size: usize,
    },
    /// Ends the rule unless the condition holds.
    Test(Condition),
    Lookup {
        set: String,
        from: usize,
        inverted: bool,
        output: LookupOutput,
    },
    /// Writes a register to the packet or to its conntrack entry.
    Store {
        field: Field,
        from: usize,
    },
    Notrack,
    /// Something that must see every packet, or that changes it. The text is a verb phrase.
    Effect(String),
    Verdict(Verdict),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum LookupOutput {
    None,
    Verdict,
    Register(usize),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Verdict {
    Accept,
    Drop,
    Continue,
    Return,
    Jump(ChainId),
    Goto(ChainId),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Condition {
    /// `field & mask == value`.
    Masked {
        field: Field,
        mask: Vec<u8>,
        value: Vec<u8>,
    },
    /// Compares bytes in network order. Both ends are included.
    Range {
        field: Field,
        low: Vec<u8>,
        high: Vec<u8>,
    },
    /// The same for a 32-bit number in the host's order.
    Between(Field, RangeInclusive<u32>),
    /// Whether the ipset with this index has the address.
    InIpset(u16, Field),
    /// It depends on what the text names, which may differ from packet to packet.
    Varies(&'static str),
    Not(Box<Self>),
    All(Vec<Self>),
    Any(Vec<Self>),
}

impl Condition {
    pub const FALSE: Self = Self::Any(Vec::new());

    pub fn equals(field: Field, value: &[u8]) -> Self {
        Self::Masked {
            field,
            mask: vec![0xff; value.len()],
            value: value.into(),
        }
    }

    /// `field & mask == value`, for a 32-bit number in the host's order.
    pub fn bits(field: Field, mask: u32, value: u32) -> Self {
        Self::Masked {
            field,
            mask: mask.to_ne_bytes().into(),
            value: value.to_ne_bytes().into(),
        }
    }

    pub fn inverted_if(self, inverted: bool) -> Self {
        match inverted {
            true => Self::Not(Box::new(self)),
            false => self,
        }
    }
}

/// Something that a rule can read. Keys and flags are those of linux/netfilter/nf_tables.h.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Field {
    Register(usize),
    LinkHeader {
        offset: usize,
        len: usize,
    },
    NetworkHeader {
        offset: usize,
        len: usize,
    },
    TransportHeader {
        offset: usize,
        len: usize,
    },
    Meta(u32),
    Conntrack {
        key: u32,
        of_reply: bool,
    },
    Fib {
        result: u32,
        flags: u32,
    },
    /// A field of an IPv6 extension header or, with `presence`, whether there is one.
    ExtensionHeader {
        kind: u8,
        presence: bool,
    },
    /// What the text names, which we cannot know.
    Unknown(&'static str),
}

impl Field {
    pub const MARK: Self = Self::Meta(meta::MARK);
    pub const CT_MARK: Self = Self::conntrack(ct::MARK);

    pub const fn conntrack(key: u32) -> Self {
        Self::Conntrack {
            key,
            of_reply: false,
        }
    }

    pub const fn address(is_ipv6: bool, is_source: bool) -> Self {
        let (offset, len) = if is_ipv6 { (8, 16) } else { (12, 4) };
        let offset = if is_source { offset } else { offset + len };
        Self::NetworkHeader { offset, len }
    }

    pub const fn port(is_source: bool) -> Self {
        let offset = if is_source { 0 } else { 2 };
        Self::TransportHeader { offset, len: 2 }
    }
}

/// `NFT_META_*`.
pub(super) mod meta {
    pub const LEN: u32 = 0;
    pub const PROTOCOL: u32 = 1;
    pub const PRIORITY: u32 = 2;
    pub const MARK: u32 = 3;
    pub const IIF: u32 = 4;
    pub const OIF: u32 = 5;
    pub const IIFNAME: u32 = 6;
    pub const OIFNAME: u32 = 7;
    pub const IIFTYPE: u32 = 8;
    pub const OIFTYPE: u32 = 9;
    pub const SKUID: u32 = 10;
    pub const SKGID: u32 = 11;
    pub const NFPROTO: u32 = 15;
    pub const L4PROTO: u32 = 16;
    pub const PKTTYPE: u32 = 19;
    pub const IIFGROUP: u32 = 21;
    pub const OIFGROUP: u32 = 22;
    pub const SECPATH: u32 = 25;
    pub const TIME_NS: u32 = 30;
    pub const TIME_HOUR: u32 = 32;
}

/// `NFT_CT_*`, and the bits of `ct state`.
pub(super) mod ct {
    pub const STATE: u32 = 0;
    pub const DIRECTION: u32 = 1;
    pub const STATUS: u32 = 2;
    pub const MARK: u32 = 3;
    pub const HELPER: u32 = 6;
    pub const L3PROTOCOL: u32 = 7;
    pub const SRC: u32 = 8;
    pub const DST: u32 = 9;
    pub const PROTOCOL: u32 = 10;
    pub const PROTO_SRC: u32 = 11;
    pub const PROTO_DST: u32 = 12;
    pub const ZONE: u32 = 17;
    pub const SRC_IP: u32 = 19;
    pub const DST_IP: u32 = 20;
    pub const SRC_IP6: u32 = 21;
    pub const DST_IP6: u32 = 22;

    pub const ESTABLISHED: u32 = 1 << 1;
    pub const RELATED: u32 = 1 << 2;
    pub const NEW: u32 = 1 << 3;
    pub const UNTRACKED: u32 = 1 << 6;
}

/// `NFT_FIB_RESULT_*` and `NFTA_FIB_F_*`.
pub(super) mod fib {
    pub const RESULT_OIF: u32 = 1;
    pub const RESULT_OIFNAME: u32 = 2;
    pub const RESULT_ADDRTYPE: u32 = 3;

    pub const SADDR: u32 = 1 << 0;
    pub const DADDR: u32 = 1 << 1;
    pub const IIF: u32 = 1 << 3;
    pub const OIF: u32 = 1 << 4;
    pub const PRESENT: u32 = 1 << 5;
}
