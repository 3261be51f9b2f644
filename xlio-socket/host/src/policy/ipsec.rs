//! IPsec's security policy database (RFC 4301 section 4.4.1), over netlink (linux/xfrm.h).

use std::io;
use std::net::SocketAddr;

use netlink_packet_core::NLM_F_DUMP;
use rustix::net::netlink::XFRM;
use xlio_netstack::IcmpHeader;
use zerocopy::FromBytes;
use zerocopy::network_endian::U16;

use super::{Cause, Refusal};
use crate::PrivateFd;
use crate::netlink::{OptionalSocket, Request, Subscription, family, find, padded, protocol, read};

const GET_POLICY: u16 = 0x15;
const GET_SPD_INFO: u16 = 0x25;
const GET_DEFAULT: u16 = 0x28;
const GROUP_EXPIRE: u32 = 2;
const GROUP_POLICY: u32 = 4;
const SPD_INFO: u16 = 1;
const TEMPLATES: u16 = 5;
/// Such a policy applies only to packets that are routed into an XFRM interface.
const INTERFACE_ID: u16 = 31;
const DIRECTION_IN: u8 = 0;
const DIRECTION_OUT: u8 = 1;
/// Those of a policy that is set on one socket (`IP_XFRM_POLICY`). Accepted sockets inherit it, so
/// a listener from another program may bring one. Linux does not say whose it is, so it counts for all.
const SOCKET_IN: u8 = 3;
const SOCKET_OUT: u8 = 4;
const BLOCK: u8 = 1;

/// `struct xfrm_selector`.
#[derive(FromBytes)]
#[repr(C)]
struct Selector {
    destination: [u8; 16],
    source: [u8; 16],
    destination_port: [U16; 2],
    source_port: [U16; 2],
    family: u16,
    destination_prefix: u8,
    source_prefix: u8,
    protocol: u8,
    interface: i32,
    user: u32,
}

/// `struct xfrm_userpolicy_info`.
#[derive(FromBytes)]
#[repr(C)]
struct Policy {
    selector: Selector,
    lifetimes: [u64; 12],
    priority: u32,
    index: u32,
    direction: u8,
    action: u8,
    flags_and_padding: [u8; 6],
}

pub(super) struct Ipsec {
    socket: OptionalSocket,
    notices: Option<Subscription>,
    is_stale: bool,
    /// Those that protect or block. One that lets traffic bypass IPsec is not taken as an exception.
    policies: Vec<Policy>,
    /// Whether packets that match no policy are blocked, inbound and outbound.
    blocks: [bool; 2],
    /// How many policies sockets have, inbound and outbound. Linux announces none of those.
    on_sockets: [u32; 2],
}

impl Ipsec {
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            socket: OptionalSocket::open(XFRM, "xfrm_user")?,
            notices: None,
            is_stale: true,
            policies: Vec::new(),
            blocks: [false; 2],
            on_sockets: [0; 2],
        })
    }

    /// Says whether the policies have changed.
    pub fn refresh(&mut self) -> io::Result<bool> {
        self.socket.poll()?;
        let socket = match self.socket.get() {
            // PF_KEY is the only other way to make a policy.
            Err(_) if !std::fs::exists("/proc/thread-self/net/pfkey")? => return Ok(false),
            socket => socket?,
        };
        let notices = match &mut self.notices {
            Some(notices) => notices,
            empty => empty.insert(Subscription::open(
                Some(XFRM),
                &[GROUP_EXPIRE, GROUP_POLICY],
            )?),
        };
        self.is_stale |= notices.take_any();
        let on_sockets = count_socket_policies(socket)?;
        // One may have taken another's place.
        let has_socket_policies = self.policies.iter().any(|it| it.direction >= SOCKET_IN);
        if !self.is_stale && on_sockets == self.on_sockets && !has_socket_policies {
            return Ok(false);
        }
        self.on_sockets = on_sockets;
        let before = std::mem::take(&mut self.policies);
        Request::new(GET_POLICY, NLM_F_DUMP, &()).ask(socket, |body| {
            if let Ok((policy, attributes)) = Policy::read_from_prefix(body)
                && (policy.action == BLOCK || find(attributes, TEMPLATES).is_some())
                && [DIRECTION_IN, DIRECTION_OUT, SOCKET_IN, SOCKET_OUT].contains(&policy.direction)
                && find(attributes, INTERFACE_ID).is_none()
            {
                self.policies.push(policy);
            }
        })?;
        let asked = Request::new(GET_DEFAULT, 0, &[0u8; 4]).ask(socket, |body| {
            if let Some([inbound, _forward, outbound]) = read::<[u8; 3]>(body) {
                self.blocks = [inbound == BLOCK, outbound == BLOCK];
            }
        });
        match asked {
            // Before Linux 5.16 there is no default to set.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {}
            asked => asked?,
        }
        let index = |policy: &Policy| policy.index;
        let differ = before.iter().map(index).ne(self.policies.iter().map(index));
        Ok(std::mem::take(&mut self.is_stale) || differ)
    }

    pub fn has_policies(&self) -> bool {
        !self.policies.is_empty()
    }

    pub fn judge(&self, request: &super::Request) -> Result<(), Refusal> {
        self.judge_as(request, protocol(request.key.transport))
    }

    /// For an ICMP error whose sender stands in `request` as the peer.
    pub fn judge_icmp(&self, request: &super::Request, header: IcmpHeader) -> Result<(), Refusal> {
        // A selector has the type and the code in place of the ports.
        let mut request = *request;
        request.direction = super::Direction::Inbound;
        request.key.remote.set_port(header.kind.into());
        request.key.local.set_port(header.code.into());
        let protocol = match header.source.is_ipv4() {
            true => libc::IPPROTO_ICMP,
            false => libc::IPPROTO_ICMPV6,
        };
        self.judge_as(&request, protocol as u8)
    }

    fn judge_as(&self, request: &super::Request, protocol: u8) -> Result<(), Refusal> {
        for inbound in request.direction.inbound_and_outbound() {
            if self.blocks[usize::from(!inbound)] {
                let detail = "IPsec's default policy is to block";
                return Err(Refusal::new(Cause::Ipsec, detail));
            }
            let selects = |policy: &&Policy| policy.selects(request, protocol, inbound);
            if let Some(policy) = self.policies.iter().find(selects) {
                let verb = if policy.action == BLOCK {
                    "blocks"
                } else {
                    "protects"
                };
                let detail = format!("the IPsec policy with index {} {verb} it", policy.index);
                return Err(Refusal::new(Cause::Ipsec, detail));
            }
        }
        Ok(())
    }
}

fn count_socket_policies(socket: &PrivateFd) -> io::Result<[u32; 2]> {
    let mut counts = [0; 2];
    Request::new(GET_SPD_INFO, 0, &0u32).ask(socket, |body| {
        // `struct xfrmu_spdinfo` has a count for each direction.
        let info = body.get(4..).and_then(|rest| find(rest, SPD_INFO));
        if let Some([.., inbound, outbound]) = info.and_then(read::<[u32; 5]>) {
            counts = [inbound, outbound];
        }
    })?;
    Ok(counts)
}

impl Policy {
    /// Marks and interfaces are not compared, which can only select more.
    fn selects(&self, request: &super::Request, protocol: u8, inbound: bool) -> bool {
        let (selector, key) = (&self.selector, &request.key);
        let (source, destination) = match inbound {
            true => (key.remote, key.local),
            false => (key.local, key.remote),
        };
        let covers = |end: SocketAddr, network: [u8; 16], prefix: u8, [port, mask]: [U16; 2]| {
            let difference = u128::from_be_bytes(padded(end.ip())) ^ u128::from_be_bytes(network);
            difference.leading_zeros() >= prefix.into()
                && (end.port() ^ port.get()) & mask.get() == 0
        };
        !request.is_for_any_peer()
            && matches!(self.direction, DIRECTION_IN | SOCKET_IN) == inbound
            && selector.family == family(key.local.ip()).into()
            && [0, protocol].contains(&selector.protocol)
            && covers(
                source,
                selector.source,
                selector.source_prefix,
                selector.source_port,
            )
            && covers(
                destination,
                selector.destination,
                selector.destination_prefix,
                selector.destination_port,
            )
    }
}
