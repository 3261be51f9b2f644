//! IPsec's security policy database (RFC 4301 section 4.4.1), over netlink (linux/xfrm.h).

use std::io;
use std::net::SocketAddr;

use netlink_packet_core::NLM_F_DUMP;
use rustix::net::netlink::XFRM;
use zerocopy::FromBytes;
use zerocopy::network_endian::U16;

use super::{Cause, Refusal};
use crate::netlink::{OptionalSocket, Request, Subscription, family, find, padded, protocol, read};

const GET_POLICY: u16 = 0x15;
const GET_DEFAULT: u16 = 0x28;
const GROUP_EXPIRE: u32 = 2;
const GROUP_POLICY: u32 = 4;
const TEMPLATES: u16 = 5;
/// Such a policy applies only to packets that are routed into an XFRM interface.
const INTERFACE_ID: u16 = 31;
const DIRECTION_IN: u8 = 0;
const DIRECTION_OUT: u8 = 1;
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
}

impl Ipsec {
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            socket: OptionalSocket::open(XFRM, "xfrm_user")?,
            notices: None,
            is_stale: true,
            policies: Vec::new(),
            blocks: [false; 2],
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
        if !self.is_stale {
            return Ok(false);
        }
        self.policies.clear();
        Request::new(GET_POLICY, NLM_F_DUMP, &()).ask(socket, |body| {
            if let Ok((policy, attributes)) = Policy::read_from_prefix(body)
                && (policy.action == BLOCK || find(attributes, TEMPLATES).is_some())
                && policy.direction <= DIRECTION_OUT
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
        self.is_stale = false;
        Ok(true)
    }

    pub fn has_policies(&self) -> bool {
        !self.policies.is_empty()
    }

    pub fn judge(&self, request: &super::Request) -> Result<(), Refusal> {
        for inbound in request.direction.inbound_and_outbound() {
            if self.blocks[usize::from(!inbound)] {
                let detail = "IPsec's default policy is to block";
                return Err(Refusal::new(Cause::Ipsec, detail));
            }
            let selects = |policy: &&Policy| policy.selects(request, inbound);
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

impl Policy {
    /// Marks and interfaces are not compared, which can only select more.
    fn selects(&self, request: &super::Request, inbound: bool) -> bool {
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
            && (self.direction == DIRECTION_IN) == inbound
            && selector.family == family(key.local.ip()).into()
            && [0, protocol(key.transport)].contains(&selector.protocol)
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
