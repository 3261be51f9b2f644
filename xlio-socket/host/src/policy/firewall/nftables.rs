//! Reads nftables over netlink. Chains and set elements are fetched only when a flow reaches them,
//! so a host's large NAT tables and block lists cost nothing.

use std::collections::BTreeMap;
use std::io;

use netlink_packet_core::{NLA_F_NESTED, NLM_F_DUMP};

use super::expressions::{self, has_state};
use super::rule::{BaseChain, ChainId, Hook, Rule, Table, Verdict, family};
use crate::PrivateFd;
use crate::netlink::{Request, attribute, attributes, be32, find, read, text};

// Messages and attributes, from linux/netfilter/nf_tables.h.
const SUBSYSTEM: u16 = 10 << 8;
const GET_TABLE: u16 = SUBSYSTEM | 1;
const GET_CHAIN: u16 = SUBSYSTEM | 4;
const GET_RULE: u16 = SUBSYSTEM | 7;
const GET_SET: u16 = SUBSYSTEM | 10;
const GET_SET_ELEMENT: u16 = SUBSYSTEM | 13;
const GET_GENERATION: u16 = SUBSYSTEM | 16;
/// The first attribute of a table, chain, rule, set and list of elements.
const TABLE: u16 = 1;
const TABLE_FLAGS: u16 = 2;
const TABLE_DORMANT: u32 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const CHAIN_TYPE: u16 = 7;
const HOOK_NUMBER: u16 = 1;
const HOOK_PRIORITY: u16 = 2;
const HOOK_DEVICE: u16 = 3;
const HOOK_DEVICES: u16 = 4;
const DEVICE_PREFIX: u16 = 2;
const RULE_CHAIN: u16 = 2;
const RULE_HANDLE: u16 = 3;
const RULE_EXPRESSIONS: u16 = 4;
const SET_NAME: u16 = 2;
const SET_FLAGS: u16 = 3;
const SET_KEY_LEN: u16 = 5;
const SET_DATA_LEN: u16 = 7;
const SET_EXPRESSION: u16 = 17;
const SET_EXPRESSIONS: u16 = 18;
const SET_TIMEOUT_OR_EVAL: u32 = 0x10 | 0x20;
/// A rule can add to any other set, whether or not that was declared `dynamic`.
const SET_CONSTANT_OR_INTERVAL: u32 = 0x2 | 0x4;
const LIST_ELEMENTS: u16 = 3;
const LIST_ELEMENT: u16 = 1;
const ELEMENT_KEY: u16 = 1;
const ELEMENT_DATA: u16 = 2;
const ELEMENT_FLAGS: u16 = 3;
const ELEMENT_EXPRESSION: u16 = 7;
const ELEMENT_EXPRESSIONS: u16 = 11;
const ELEMENT_CATCH_ALL: u32 = 2;
const GENERATION_ID: u16 = 1;

/// Answers about elements that are remembered until the next change.
const MAX_ELEMENTS: usize = 16_384;

#[derive(Clone, Copy)]
pub(super) struct Set {
    pub key_len: usize,
    pub data_len: usize,
    /// Packets and timeouts change its elements, which starts no new generation.
    pub is_dynamic: bool,
    pub acts_on_packets: bool,
}

#[derive(Clone)]
pub(super) enum Membership {
    Absent,
    Present(Element),
}

#[derive(Clone)]
pub(super) enum Element {
    Plain,
    Data(Vec<u8>),
    Verdict(Verdict),
    /// It has a limit or a quota of its own.
    Stateful,
}

#[derive(Default)]
pub(super) struct Nftables {
    sets: BTreeMap<(Table, String), Set>,
    elements: BTreeMap<(Table, String, Vec<u8>), Membership>,
}

fn request(kind: u16, flags: u16, family: u8) -> Request {
    Request::new(kind, flags, &[family, 0, 0, 0])
}

/// The table that a message is about, and its attributes.
fn parse_table(body: &[u8]) -> Option<(Table, &[u8])> {
    let (&[family, ..], attributes) = body.split_first_chunk::<4>()?;
    let table = Table {
        family,
        name: text(attributes, TABLE)?,
        is_legacy: false,
    };
    Some((table, attributes))
}

/// A number that changes with every transaction, or `None` if the kernel has no nftables.
pub(super) fn generation(socket: &PrivateFd) -> io::Result<Option<u32>> {
    let mut generation = None;
    let asked = request(GET_GENERATION, 0, 0).ask(socket, |body| {
        generation = body.get(4..).and_then(|rest| be32(rest, GENERATION_ID));
    });
    match asked {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(None),
        asked => asked.map(|()| generation),
    }
}

/// The base chains that a socket's packets pass, and whether there is any table at all.
pub(super) fn base_chains(socket: &PrivateFd) -> io::Result<(Vec<BaseChain>, bool)> {
    let mut active = Vec::new();
    request(GET_TABLE, NLM_F_DUMP, 0).ask(socket, |body| {
        active.extend(parse_table(body).and_then(|(table, attributes)| {
            (be32(attributes, TABLE_FLAGS)? & TABLE_DORMANT == 0).then_some(table)
        }));
    })?;
    let mut chains = Vec::new();
    if !active.is_empty() {
        request(GET_CHAIN, NLM_F_DUMP, 0).ask(socket, |body| {
            chains.extend(parse_base_chain(body).filter(|it| active.contains(&it.id.table)));
        })?;
    }
    Ok((chains, !active.is_empty()))
}

fn parse_base_chain(body: &[u8]) -> Option<BaseChain> {
    let (table, chain) = parse_table(body)?;
    let hook = find(chain, CHAIN_HOOK)?;
    let device = |(kind, name): (u16, &[u8])| {
        let star = if kind == DEVICE_PREFIX { "*" } else { "" };
        crate::netlink::c_string(name) + star
    };
    let listed = attributes(find(hook, HOOK_DEVICES).unwrap_or_default()).map(device);
    Some(BaseChain {
        hook: match (table.family, be32(hook, HOOK_NUMBER)?) {
            (family::NETDEV, 0) => Hook::Ingress,
            (family::NETDEV, _) => Hook::Egress,
            (family::INET | family::IPV4 | family::IPV6, number) => Hook::of_inet(number)?,
            // A ring on a bridge sends and receives through the bridge, so its chains still apply.
            _ => return None,
        },
        priority: be32(hook, HOOK_PRIORITY)?.cast_signed(),
        devices: listed.chain(text(hook, HOOK_DEVICE)).collect(),
        is_nat: text(chain, CHAIN_TYPE)? == "nat",
        drops: be32(chain, CHAIN_POLICY) == Some(libc::NF_DROP as u32),
        id: table.chain(text(chain, CHAIN_NAME)?),
    })
}

pub(super) fn rules(socket: &PrivateFd, id: &ChainId) -> io::Result<Vec<Rule>> {
    let mut rules = Vec::new();
    request(GET_RULE, NLM_F_DUMP, id.table.family)
        .with_text(TABLE, &id.table.name)
        .with_text(RULE_CHAIN, &id.name)
        .ask(socket, |body| {
            let rule = body.get(4..).unwrap_or_default();
            let list = find(rule, RULE_EXPRESSIONS).unwrap_or_default();
            rules.push(Rule {
                number: (find(rule, RULE_HANDLE).and_then(read)).map_or(0, u64::from_be_bytes),
                expressions: expressions::parse(&id.table, list),
            });
        })?;
    Ok(rules)
}

/// Whether any of an object's attached expressions, in either of two attributes, has state.
fn has_stateful_expression(object: &[u8], single: u16, list: u16) -> bool {
    let listed = attributes(find(object, list).unwrap_or_default());
    (listed.map(|(_, expression)| expression))
        .chain(find(object, single))
        .any(has_state)
}

impl Nftables {
    pub fn set(&mut self, socket: &PrivateFd, table: &Table, name: &str) -> io::Result<Set> {
        let key = (table.clone(), name.to_owned());
        if let Some(&set) = self.sets.get(&key) {
            return Ok(set);
        }
        let mut found = None;
        request(GET_SET, 0, table.family)
            .with_text(TABLE, &table.name)
            .with_text(SET_NAME, name)
            .ask(socket, |body| {
                let set = body.get(4..).unwrap_or_default();
                let number = |kind| be32(set, kind).unwrap_or(0);
                found = Some(Set {
                    key_len: number(SET_KEY_LEN) as usize,
                    data_len: number(SET_DATA_LEN) as usize,
                    is_dynamic: number(SET_FLAGS) & SET_TIMEOUT_OR_EVAL != 0
                        || number(SET_FLAGS) & SET_CONSTANT_OR_INTERVAL == 0,
                    acts_on_packets: has_stateful_expression(set, SET_EXPRESSION, SET_EXPRESSIONS),
                });
            })?;
        let set = found.ok_or(io::ErrorKind::InvalidData)?;
        self.sets.insert(key, set);
        Ok(set)
    }

    /// Has the kernel look a key up, so that intervals and concatenations match as they do for packets.
    pub fn element(
        &mut self,
        socket: &PrivateFd,
        table: &Table,
        name: &str,
        key: Vec<u8>,
    ) -> io::Result<Membership> {
        let key = (table.clone(), name.to_owned(), key);
        if let Some(known) = self.elements.get(&key) {
            return Ok(known.clone());
        }
        let value = attribute(expressions::DATA_VALUE, &key.2);
        let by_key = attribute(ELEMENT_KEY | NLA_F_NESTED, &value);
        let catch_all = attribute(ELEMENT_FLAGS, &ELEMENT_CATCH_ALL.to_be_bytes());
        let found = match fetch_element(socket, table, name, &by_key)? {
            Membership::Absent => fetch_element(socket, table, name, &catch_all)?,
            present => present,
        };
        if !self.set(socket, table, name)?.is_dynamic && self.elements.len() < MAX_ELEMENTS {
            self.elements.insert(key, found.clone());
        }
        Ok(found)
    }
}

fn fetch_element(
    socket: &PrivateFd,
    table: &Table,
    set: &str,
    selector: &[u8],
) -> io::Result<Membership> {
    let mut found = None;
    let list = attribute(LIST_ELEMENT | NLA_F_NESTED, selector);
    let asked = request(GET_SET_ELEMENT, 0, table.family)
        .with_text(TABLE, &table.name)
        .with_text(SET_NAME, set)
        .with(LIST_ELEMENTS | NLA_F_NESTED, &list[..])
        .ask(socket, |body| found = parse_element(table, body));
    match asked {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Membership::Absent),
        Err(error) => Err(error),
        Ok(()) => Ok(Membership::Present(
            found.ok_or(io::ErrorKind::InvalidData)?,
        )),
    }
}

fn parse_element(table: &Table, body: &[u8]) -> Option<Element> {
    let element = find(find(body.get(4..)?, LIST_ELEMENTS)?, LIST_ELEMENT)?;
    if has_stateful_expression(element, ELEMENT_EXPRESSION, ELEMENT_EXPRESSIONS) {
        return Some(Element::Stateful);
    }
    let Some(data) = find(element, ELEMENT_DATA) else {
        return Some(Element::Plain);
    };
    match find(data, expressions::DATA_VALUE) {
        Some(value) => Some(Element::Data(value.into())),
        None => expressions::verdict(table, data).map(Element::Verdict),
    }
}
