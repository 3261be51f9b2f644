//! Asks the kernel whether an ipset has an address (linux/netfilter/ipset/ip_set.h).

use std::collections::BTreeMap;
use std::net::IpAddr;

use netlink_packet_core::{NLA_F_NESTED, NLA_F_NET_BYTEORDER, NLM_F_ACK};

use crate::PrivateFd;
use crate::netlink::{Request, attribute, family, octets, text};

const SUBSYSTEM: u16 = 6 << 8;
const TEST: u16 = SUBSYSTEM | 11;
const GET_BY_INDEX: u16 = SUBSYSTEM | 15;
const PROTOCOL: u16 = 1;
const PROTOCOL_VERSION: u8 = 7;
const SET_NAME: u16 = 2;
const DATA: u16 = 7;
const INDEX: u16 = 11;
const DATA_IP: u16 = 1;
/// `IPSET_ERR_EXIST`, which in answer to a test means that the element does not.
const NOT_IN_SET: i32 = 4103;

/// The answers since the last poll of the policy.
#[derive(Default)]
pub(super) struct Ipsets(BTreeMap<(u16, IpAddr), Option<bool>>);

impl Ipsets {
    /// `None` if the set is not one of plain addresses or networks.
    pub fn contains(&mut self, socket: &PrivateFd, index: u16, address: IpAddr) -> Option<bool> {
        *(self.0.entry((index, address))).or_insert_with(|| test(socket, index, address))
    }
}

fn test(socket: &PrivateFd, index: u16, address: IpAddr) -> Option<bool> {
    let request = |kind, flags| {
        Request::new(kind, flags, &[family(address), 0, 0, 0]).with(PROTOCOL, &PROTOCOL_VERSION)
    };
    let mut name = None;
    request(GET_BY_INDEX, 0)
        .with(INDEX | NLA_F_NET_BYTEORDER, &index.to_be_bytes())
        .ask(socket, |body| {
            name = body.get(4..).and_then(|rest| text(rest, SET_NAME));
        })
        .ok()?;
    let kind = if address.is_ipv4() { 1 } else { 2 };
    let address = attribute(kind | NLA_F_NET_BYTEORDER, &octets(address));
    let data = attribute(DATA_IP | NLA_F_NESTED, &address);
    let answer = request(TEST, NLM_F_ACK)
        .with_text(SET_NAME, &name?)
        .with(DATA | NLA_F_NESTED, &data[..])
        .ask(socket, |_| ());
    match answer {
        Ok(()) => Some(true),
        Err(error) => (error.raw_os_error() == Some(NOT_IN_SET)).then_some(false),
    }
}
