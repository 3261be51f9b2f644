//! Parses nftables' expressions. The attribute numbers are those of linux/netfilter/nf_tables.h,
//! where each expression counts its own from 1.

use super::rule::{Condition, Expression, Field, LookupOutput, Table, Verdict, ct, family, meta};
use super::xtables::{self, Extension};
use crate::netlink::{attributes, be32, find, text};

const EXPRESSION_NAME: u16 = 1;
const EXPRESSION_DATA: u16 = 2;
pub(super) const DATA_VALUE: u16 = 1;
const DATA_VERDICT: u16 = 2;

/// Anything that is not understood becomes an effect, which keeps the flows that reach it on the kernel.
pub(super) fn parse(table: &Table, list: &[u8]) -> Vec<Expression> {
    let parse_one = |(_, expression): (u16, &[u8])| {
        let name = text(expression, EXPRESSION_NAME).unwrap_or_default();
        let data = find(expression, EXPRESSION_DATA).unwrap_or_default();
        translate(table, &name, data).unwrap_or_else(|| vec![xtables::effect(&name)])
    };
    attributes(list).flat_map(parse_one).collect()
}

/// Whether an expression that is attached to a set or an element does more than count.
pub(super) fn has_state(expression: &[u8]) -> bool {
    !matches!(
        text(expression, EXPRESSION_NAME).as_deref(),
        Some("counter" | "last")
    )
}

pub(super) fn verdict(table: &Table, data: &[u8]) -> Option<Verdict> {
    let verdict = find(data, DATA_VERDICT)?;
    let target = || text(verdict, 2).map(|name| table.chain(name));
    match be32(verdict, 1)?.cast_signed() {
        libc::NF_ACCEPT => Some(Verdict::Accept),
        libc::NF_DROP => Some(Verdict::Drop),
        libc::NFT_CONTINUE | libc::NFT_BREAK => Some(Verdict::Continue),
        libc::NFT_RETURN => Some(Verdict::Return),
        libc::NFT_JUMP => target().map(Verdict::Jump),
        libc::NFT_GOTO => target().map(Verdict::Goto),
        _ => None,
    }
}

/// One expression's attributes.
#[derive(Clone, Copy)]
struct Data<'a>(&'a [u8]);

impl Data<'_> {
    fn number(self, kind: u16) -> Option<u32> {
        be32(self.0, kind)
    }

    fn size(self, kind: u16) -> Option<usize> {
        self.number(kind).map(|number| number as usize)
    }

    fn value(self, kind: u16) -> Option<Vec<u8>> {
        find(find(self.0, kind)?, DATA_VALUE).map(Vec::from)
    }

    /// The same bytes have two numberings: four registers of 16 bytes, and sixteen of 4.
    fn register(self, kind: u16) -> Option<usize> {
        match self.size(kind)? {
            wide @ 1..=4 => Some((wide - 1) * 16),
            narrow @ 8..=23 => Some((narrow - 8) * 4),
            _ => None,
        }
    }

    fn load(self, register: u16, field: Field) -> Option<Expression> {
        let to = self.register(register)?;
        Some(Expression::Load { field, to })
    }
}

fn translate(table: &Table, name: &str, attributes: &[u8]) -> Option<Vec<Expression>> {
    const COUNTER_OBJECT: u32 = 1;
    let data = Data(attributes);
    let extension = || {
        Some(Extension {
            name: text(attributes, 1)?,
            revision: data.number(2)? as u8,
            info: find(attributes, 3)?,
            is_ipv6: table.family == family::IPV6,
        })
    };
    let expression = match name {
        // As with Linux's own flowtable, counters miss the packets that take the short way.
        "counter" | "last" => return Some(Vec::new()),
        "objref" if data.number(1) == Some(COUNTER_OBJECT) => return Some(Vec::new()),
        "match" => return Some(extension()?.as_match()),
        "target" => return Some(extension()?.as_target()),
        "immediate" => match data.register(1) {
            Some(to) => Expression::Immediate {
                value: data.value(2)?,
                to,
            },
            None => Expression::Verdict(verdict(table, find(attributes, 2)?)?),
        },
        "reject" => Expression::Verdict(Verdict::Drop),
        "notrack" => Expression::Notrack,
        "cmp" => Expression::Test(comparison(data)?),
        "range" => {
            let range = Condition::Range {
                field: Field::Register(data.register(1)?),
                low: data.value(3)?,
                high: data.value(4)?,
            };
            Expression::Test(range.inverted_if(data.number(2)? != 0))
        }
        "bitwise" => bitwise(data)?,
        "byteorder" => Expression::SwapBytes {
            from: data.register(1)?,
            to: data.register(2)?,
            len: data.size(4)?,
            size: match cfg!(target_endian = "little") {
                true => data.size(5)?,
                false => 1,
            },
        },
        "lookup" => Expression::Lookup {
            set: text(attributes, 1)?,
            from: data.register(2)?,
            output: match data.number(3) {
                None => LookupOutput::None,
                Some(0) => LookupOutput::Verdict,
                Some(_) => LookupOutput::Register(data.register(3)?),
            },
            inverted: data.number(5).is_some_and(|flags| flags & 1 != 0),
        },
        "payload" => payload(data)?,
        "meta" => match (data.number(2)?, data.register(3)) {
            (key, None) => data.load(1, Field::Meta(key))?,
            (meta::MARK, Some(from)) => Expression::Store {
                field: Field::MARK,
                from,
            },
            _ => return None,
        },
        "ct" => match (data.number(2)?, data.register(4)) {
            (key, None) => {
                let of_reply = find(attributes, 3) == Some(&[1]);
                data.load(1, Field::Conntrack { key, of_reply })?
            }
            (ct::MARK, Some(from)) => Expression::Store {
                field: Field::CT_MARK,
                from,
            },
            _ => return None,
        },
        "fib" => {
            let (result, flags) = (data.number(2)?, data.number(3)?);
            data.load(1, Field::Fib { result, flags })?
        }
        "exthdr" => {
            let field = match data.number(6).unwrap_or(0) {
                0 => Field::ExtensionHeader {
                    kind: *find(attributes, 2)?.first()?,
                    presence: data.number(5).is_some_and(|flags| flags & 1 != 0),
                },
                _ => Field::Unknown("the packet's options"),
            };
            data.load(1, field)?
        }
        "rt" => data.load(1, Field::Unknown("its route (`rt`)"))?,
        "socket" => data.load(2, Field::Unknown("its socket (`socket`)"))?,
        _ => return None,
    };
    Some(vec![expression])
}

fn comparison(data: Data<'_>) -> Option<Condition> {
    let (field, value) = (Field::Register(data.register(1)?), data.value(3)?);
    let (least, most) = (vec![0; value.len()], vec![0xff; value.len()]);
    let operation = data.number(2)?.cast_signed();
    let (low, high) = match operation {
        libc::NFT_CMP_EQ | libc::NFT_CMP_NEQ => {
            let equal = Condition::equals(field, &value);
            return Some(equal.inverted_if(operation == libc::NFT_CMP_NEQ));
        }
        libc::NFT_CMP_LTE | libc::NFT_CMP_GT => (least, value),
        libc::NFT_CMP_GTE | libc::NFT_CMP_LT => (value, most),
        _ => return None,
    };
    let is_strict = matches!(operation, libc::NFT_CMP_GT | libc::NFT_CMP_LT);
    Some(Condition::Range { field, low, high }.inverted_if(is_strict))
}

fn bitwise(data: Data<'_>) -> Option<Expression> {
    match data.number(6).unwrap_or(0) {
        0 => Some(Expression::Bitwise {
            from: data.register(1)?,
            to: data.register(2)?,
            mask: data.value(4)?,
            xor: data.value(5)?,
        }),
        _ => data.load(2, Field::Unknown("a shifted or combined field")),
    }
}

fn payload(data: Data<'_>) -> Option<Expression> {
    let (offset, len) = (data.size(3)?, data.size(4)?);
    let field = match data.number(2)? {
        0 => Field::LinkHeader { offset, len },
        1 => Field::NetworkHeader { offset, len },
        2 => Field::TransportHeader { offset, len },
        // The payload, which lies somewhere past every field that we know.
        _ => Field::TransportHeader { offset: 64, len },
    };
    // Without a destination register it writes to the packet.
    data.load(1, field)
}
