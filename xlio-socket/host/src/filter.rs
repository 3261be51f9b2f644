//! Socket filters that keep the kernel from acting on its copy of a packet.

use std::io;
use std::net::{IpAddr, SocketAddr};

use xlio_ring::Flow;

use libc::{
    BPF_ABS, BPF_ALU, BPF_B, BPF_H, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_RSH, BPF_W, sock_filter,
};

use crate::Shadow;

const fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt: 0,
        jf: 0,
        k,
    }
}

const DROP: sock_filter = statement(BPF_RET, 0);
const ACCEPT: sock_filter = statement(BPF_RET, u32::MAX);

/// Drops everything.
pub fn drop_all(shadow: Shadow<'_>) -> io::Result<()> {
    attach(shadow, &[DROP])
}

/// Drops a TCP socket's segments that have the URG flag.
pub(crate) fn drop_urgent(shadow: Shadow<'_>) -> io::Result<()> {
    const FLAGS_OFFSET: u32 = 13;
    const URG: u32 = 0x20;
    let flags = statement(BPF_LD | BPF_B | BPF_ABS, FLAGS_OFFSET);
    let is_urgent = sock_filter {
        jf: 1,
        ..statement(BPF_JMP | libc::BPF_JSET, URG)
    };
    attach(shadow, &[flags, is_urgent, DROP, ACCEPT])
}

/// Drops the datagrams that arrive on these interfaces for these flows, whatever their local port.
///
/// Multicast that the host loops back to itself passes, since no ring sees it.
pub fn drop_copies(shadow: Shadow<'_>, copied: &[(u32, Flow)]) -> io::Result<()> {
    let ancillary =
        |field: i32| statement(BPF_LD | BPF_W | BPF_ABS, (libc::SKF_AD_OFF + field) as u32);
    let header = |size: u32, offset: usize| {
        statement(
            BPF_LD | size | BPF_ABS,
            (libc::SKF_NET_OFF + offset as i32) as u32,
        )
    };
    let mut program = vec![
        ancillary(libc::SKF_AD_PKTTYPE),
        sock_filter {
            jf: 1,
            ..statement(BPF_JMP | BPF_JEQ, libc::PACKET_LOOPBACK.into())
        },
        ACCEPT,
    ];
    for &(interface, flow) in copied {
        // The offsets of the source and the destination in the IP header.
        let (version, source, destination) = match flow.local.ip() {
            IpAddr::V4(_) => (4, 12, 16),
            IpAddr::V6(_) => (6, 8, 24),
        };
        let equals = |value: u32| statement(BPF_JMP | BPF_JEQ, value);
        let mut rule = vec![
            ancillary(libc::SKF_AD_IFINDEX),
            equals(interface),
            header(BPF_B, 0),
            statement(BPF_ALU | BPF_RSH, 4),
            equals(version),
        ];
        let remote = flow.remote.map(|remote| (source, remote.ip()));
        for (offset, address) in remote.into_iter().chain([(destination, flow.local.ip())]) {
            let octets = crate::netlink::octets(address);
            for (index, word) in octets.as_chunks::<4>().0.iter().enumerate() {
                rule.extend([
                    header(BPF_W, offset + 4 * index),
                    equals(u32::from_be_bytes(*word)),
                ]);
            }
        }
        // The filter's packet begins with the UDP header, and that with the source port.
        rule.extend(flow.remote.into_iter().flat_map(|remote| {
            [
                statement(BPF_LD | BPF_H | BPF_ABS, 0),
                equals(remote.port().into()),
            ]
        }));
        rule.push(DROP);
        skip_rest_on_mismatch(&mut rule);
        program.extend(rule);
    }
    program.push(ACCEPT);
    attach(shadow, &program)
}

/// Has a raw socket take only the segments that go from one address and port to another.
pub(crate) fn accept_only(raw: Shadow<'_>, from: SocketAddr, to: SocketAddr) -> io::Result<()> {
    let equals = |value: u32| statement(BPF_JMP | BPF_JEQ, value);
    // The packet begins with IPv4's header, or after IPv6's. X gets the offset of the TCP header.
    let (addresses, find_ports) = match from {
        SocketAddr::V4(_) => (12, statement(libc::BPF_LDX | BPF_B | libc::BPF_MSH, 0)),
        SocketAddr::V6(_) => (8, statement(libc::BPF_LDX | libc::BPF_IMM, 0)),
    };
    let mut program = vec![
        find_ports,
        statement(BPF_LD | BPF_W | libc::BPF_IND, 0),
        equals(u32::from(from.port()) << 16 | u32::from(to.port())),
    ];
    let octets = [from.ip(), to.ip()].map(crate::netlink::octets).concat();
    for (index, word) in (0..).zip(octets.as_chunks::<4>().0) {
        let offset = libc::SKF_NET_OFF + addresses + 4 * index;
        program.extend([
            statement(BPF_LD | BPF_W | BPF_ABS, offset as u32),
            equals(u32::from_be_bytes(*word)),
        ]);
    }
    program.push(ACCEPT);
    skip_rest_on_mismatch(&mut program);
    program.push(DROP);
    attach(raw, &program)
}

/// Points each comparison's false branch past the end of `rule`.
fn skip_rest_on_mismatch(rule: &mut [sock_filter]) {
    let len = rule.len();
    for (index, instruction) in rule.iter_mut().enumerate() {
        if u32::from(instruction.code) == BPF_JMP | BPF_JEQ {
            instruction.jf = (len - index - 1) as u8;
        }
    }
}

/// Removes the filter, if there is one.
pub fn detach(shadow: Shadow<'_>) {
    let _ = shadow.set(libc::SOL_SOCKET, libc::SO_DETACH_FILTER, &0);
}

/// Whether the socket has a filter.
pub fn is_attached(shadow: Shadow<'_>) -> bool {
    // An eBPF filter cannot be read back, and gives an error.
    !matches!(
        shadow.get_bytes(libc::SOL_SOCKET, libc::SO_GET_FILTER, &mut []),
        Ok(0)
    )
}

fn attach(shadow: Shadow<'_>, program: &[sock_filter]) -> io::Result<()> {
    let len = u16::try_from(program.len()).map_err(|_| io::ErrorKind::InvalidInput)?;
    // `struct sock_fprog`: a short, padded to the pointer that follows it.
    let mut fprog = [0, program.as_ptr().expose_provenance()].map(usize::to_ne_bytes);
    fprog[0][..2].copy_from_slice(&len.to_ne_bytes());
    shadow.set(libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &fprog)
}
