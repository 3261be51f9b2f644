//! Filters in software the frames that steering rules cannot tell from ours: other VLANs', our own
//! multicast, ICMP other than errors, and first fragments.

use std::os::fd::RawFd;

use etherparse::{IpNumber, Ipv6ExtensionSlice, LaxIpSlice};
use xlio_verbs::topology::Vlan;

use super::cq::Cqe;
use super::target::LinkHeader;
use crate::linux::OpenError;
use crate::linux::packet::loopback::Loopback;
use crate::linux::sys::Fd;
use crate::offload::{ETHERNET, get};
use crate::{Pool, RingStats, TxFrame};

const TAG: usize = 4;

pub struct ReceiveFilter {
    link: LinkHeader,
    /// Unicast datagrams without a flow tag are copies, which the caller reads from the kernel.
    pub drops_copies: bool,
    /// Such a copy has arrived, which shows that the ring can receive.
    pub has_dropped_copy: bool,
    /// The way back to the kernel.
    kernel: Loopback,
}

enum Kind {
    Fragment,
    IcmpError,
    Other,
}

impl ReceiveFilter {
    pub fn open(ifindex: u32, link: LinkHeader, min_fd: RawFd) -> Result<Self, OpenError> {
        let sockets = Loopback::open(ifindex)?
            .into_iter()
            .map(|socket| socket.raised(min_fd));
        Ok(Self {
            link,
            drops_copies: false,
            has_dropped_copy: false,
            kernel: Loopback::new(sockets.collect(), ifindex),
        })
    }

    pub fn sockets(&self) -> &[Fd] {
        self.kernel.sockets()
    }

    /// The frame without its VLAN tag, if it is for the caller.
    pub fn admit<'a>(
        &mut self,
        mut frame: &'a mut [u8],
        cqe: Cqe,
        standby: bool,
        pool: &Pool,
    ) -> Option<&'a mut [u8]> {
        if frame.len() < ETHERNET + TAG {
            return None;
        }
        // A rule can ask for an 802.1Q VLAN, but not for an 802.1ad one, nor for none.
        let (protocol, id) = (get(frame, 12), get(frame, 14) & 0x0fff);
        let is_tagged = matches!(protocol, Vlan::CUSTOMER | Vlan::SERVICE);
        // VLAN 0 only carries a priority.
        let vlan = (is_tagged && id != 0).then_some(Vlan { protocol, id });
        if vlan != self.link.vlan.filter(|own| own.id != 0) {
            return None;
        }
        // A switch floods groups to a bond's standby port too. And the adapter loops back those
        // that this host sends, which the kernel has delivered already if IP_MULTICAST_LOOP is on.
        let is_group = frame[0] & 1 != 0;
        if is_group && (standby || frame[6..12] == self.link.mac) {
            return None;
        }
        if self.drops_copies && !is_group && cqe.is_udp() && cqe.flow_tag() == 0 {
            self.has_dropped_copy = true;
            return None;
        }
        if is_tagged {
            frame.copy_within(..12, TAG);
            frame = &mut frame[TAG..];
        }
        if cqe.is_transport() {
            return Some(frame);
        }
        match kind(frame)? {
            Kind::IcmpError => Some(frame),
            Kind::Fragment if is_group => Some(frame),
            // Only the first has ports. The kernel has the others, and needs this one.
            Kind::Fragment => {
                self.kernel.send(
                    &TxFrame::new(frame, &[], None),
                    pool,
                    &mut RingStats::default(),
                );
                None
            }
            Kind::Other => None,
        }
    }
}

fn kind(frame: &[u8]) -> Option<Kind> {
    let (ip, _) = LaxIpSlice::from_slice(&frame[ETHERNET..]).ok()?;
    let payload = ip.payload();
    // RFC 6946: a packet that has a fragment header may still be whole.
    let mut extensions = ip.ipv6().into_iter().flat_map(|ip| ip.extensions().clone());
    let is_fragment =
        payload.fragmented || extensions.any(|it| matches!(it, Ipv6ExtensionSlice::Fragment(_)));
    Some(match (payload.ip_number, payload.payload.first()?) {
        // The errors of RFC 792 and of RFC 4443 section 3.
        (IpNumber::ICMP, 3 | 11 | 12) | (IpNumber::IPV6_ICMP, 1..=4) if !is_fragment => {
            Kind::IcmpError
        }
        // The kernel has its own copy of all ICMP.
        (IpNumber::ICMP | IpNumber::IPV6_ICMP, _) => Kind::Other,
        _ if is_fragment => Kind::Fragment,
        _ => Kind::Other,
    })
}
