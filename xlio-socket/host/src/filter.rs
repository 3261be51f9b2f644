//! Socket filters that keep the kernel from acting on its copy of a packet.

use std::io;
use std::net::IpAddr;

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
        let len = rule.len();
        for (index, instruction) in rule.iter_mut().enumerate() {
            if u32::from(instruction.code) == BPF_JMP | BPF_JEQ {
                instruction.jf = (len - index - 1) as u8;
            }
        }
        program.extend(rule);
    }
    program.push(ACCEPT);
    attach(shadow, &program)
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
