//! What the kernel does to packets after the socket, which a bypass would leave out.

use std::net::SocketAddr;

use netlink_packet_core::NLA_F_NESTED;
use rustix::net::netlink;
use xlio_ring::Transport;

use super::{Request, attribute, family, find, octets, open, read};
use crate::{Error, Severity};

// From linux/xfrm.h.
const XFRM_MSG_GETSPDINFO: u16 = 0x25;
const XFRMA_SPD_INFO: u16 = 1;
// From linux/netfilter/nfnetlink_conntrack.h and nf_conntrack_common.h.
const CT_GET: u16 = 1 << 8 | 1;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_STATUS: u16 = 3;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const IPS_NAT_MASK: u32 = 0x30;

/// Refuses a flow whose packets the kernel would encrypt or rewrite. Needs CAP_NET_ADMIN.
pub(crate) fn vet(
    transport: Transport,
    local: SocketAddr,
    remote: SocketAddr,
) -> Result<(), Error> {
    if has_ipsec() {
        Err(Error::new(Severity::Never, "the host has IPsec policies"))
    } else if is_translated(transport, local, remote) {
        Err(Error::new(
            Severity::Never,
            "the host translates its addresses (NAT)",
        ))
    } else {
        Ok(())
    }
}

fn has_ipsec() -> bool {
    let mut found = false;
    // A kernel that cannot answer has no policies.
    let _ = open(Some(netlink::XFRM)).and_then(|socket| {
        Request::new(XFRM_MSG_GETSPDINFO, 0, &0u32).ask(socket, |body| {
            let counts = body
                .get(4..)
                .and_then(|rest| read::<[u32; 2]>(find(rest, XFRMA_SPD_INFO)?));
            found = counts.is_some_and(|inbound_and_outbound| inbound_and_outbound != [0, 0]);
        })
    });
    found
}

fn is_translated(transport: Transport, local: SocketAddr, remote: SocketAddr) -> bool {
    // Asking over netlink would load the conntrack modules.
    let tracked = std::fs::read("/proc/sys/net/netfilter/nf_conntrack_count");
    if !tracked.is_ok_and(|count| count.trim_ascii() != b"0") {
        return false;
    }
    let source = if local.is_ipv4() { 1 } else { 3 };
    let protocol = if transport == Transport::Tcp {
        libc::IPPROTO_TCP
    } else {
        libc::IPPROTO_UDP
    };
    let addresses = [
        attribute(source, &octets(local.ip())),
        attribute(source + 1, &octets(remote.ip())),
    ];
    let ports = [
        attribute(1, &[protocol as u8]),
        attribute(2, &local.port().to_be_bytes()),
        attribute(3, &remote.port().to_be_bytes()),
    ];
    let tuple = [
        attribute(CTA_TUPLE_IP | NLA_F_NESTED, &addresses.concat()),
        attribute(CTA_TUPLE_PROTO | NLA_F_NESTED, &ports.concat()),
    ];
    // The kernel finds an entry by the tuple of either direction.
    let request = Request::new(CT_GET, 0, &[family(local.ip()), 0, 0, 0])
        .with(CTA_TUPLE_ORIG | NLA_F_NESTED, &tuple.concat()[..]);
    let mut status = None;
    let _ = open(Some(netlink::NETFILTER)).and_then(|socket| {
        request.ask(socket, |body| {
            status = body.get(4..).and_then(|rest| read(find(rest, CTA_STATUS)?))
        })
    });
    status.is_some_and(|status| u32::from_be(status) & IPS_NAT_MASK != 0)
}
