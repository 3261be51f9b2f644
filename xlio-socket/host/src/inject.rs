//! Packets that are built here and sent through the kernel on a raw socket. Needs CAP_NET_RAW.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;

use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep, TcpHeader};
use rustix::net::{SendFlags, SocketType, ipproto};
use serde::{Deserialize, Serialize};
use xlio_ring::Stray;
use xlio_ring::checksum::Checksum;

use crate::shadow::socket_for;
use crate::spare::BriefSocket;
use crate::{Shadow, address, canonical};

pub(crate) const FIN: u8 = 0x01;
pub(crate) const SYN: u8 = 0x02;
pub(crate) const RST: u8 = 0x04;
pub(crate) const ACK: u8 = 0x10;
const HOP_LIMIT: u8 = 64;

/// What a datagram's reader gets besides its addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DatagramContents {
    /// IPv4's TTL or IPv6's hop limit.
    pub hop_limit: u8,
    /// IPv4's TOS or IPv6's traffic class.
    pub traffic_class: u8,
    /// The bytes after the UDP header.
    #[serde(with = "serde_bytes")]
    pub payload: Vec<u8>,
}

/// A TCP segment with no options.
#[derive(Clone, Copy, Default)]
pub(crate) struct Segment<'a> {
    pub seq: u32,
    pub ack: u32,
    pub flags: u8,
    pub window: u16,
    /// 0 for none.
    pub urgent_pointer: u16,
    pub payload: &'a [u8],
}

pub(crate) fn segment(from: SocketAddr, to: SocketAddr, segment: &Segment<'_>) -> io::Result<()> {
    segment_via(from, to, to, segment)
}

/// Routes it to `via`, whatever its header says.
pub(crate) fn segment_via(
    from: SocketAddr,
    to: SocketAddr,
    via: SocketAddr,
    segment: &Segment<'_>,
) -> io::Result<()> {
    let has = |flag| segment.flags & flag != 0;
    let header = TcpHeader {
        acknowledgment_number: segment.ack,
        fin: has(FIN),
        syn: has(SYN),
        rst: has(RST),
        ack: has(ACK),
        urg: segment.urgent_pointer > 0,
        urgent_pointer: segment.urgent_pointer,
        ..TcpHeader::new(from.port(), to.port(), segment.seq, segment.window)
    };
    send_tcp(from, to, via, header, segment.payload)
}

/// Delivers a segment that a parked socket's filter dropped, or as much of it as was copied.
pub(crate) fn stray(from: SocketAddr, to: SocketAddr, stray: &Stray) -> io::Result<()> {
    let (mut header, payload) = TcpHeader::from_slice(&stray.bytes).map_err(io::Error::other)?;
    let is_whole = stray.bytes.len() == stray.len;
    let [source, destination] = [from, to].map(|end| canonical(end).ip());
    let protocol = libc::IPPROTO_TCP as u8;
    let mut sum = Checksum::pseudo_header(source, destination, protocol, stray.len as u32);
    // A segment that was merged on arrival, or that never left this machine, has only that sum.
    let is_unfinished = sum.fold() == header.checksum;
    sum.add(&stray.bytes);
    if !(is_unfinished || is_whole && sum.finish() == 0) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    header.fin &= is_whole;
    send_tcp(from, to, to, header, payload)
}

fn send_tcp(
    from: SocketAddr,
    to: SocketAddr,
    via: SocketAddr,
    header: TcpHeader,
    payload: &[u8],
) -> io::Result<()> {
    let (builder, mut packet) = (ip(from, to, HOP_LIMIT)?.tcp_header(header), Vec::new());
    builder
        .write(&mut packet, payload)
        .map_err(io::Error::other)?;
    send(raw_socket(via)?, via, &packet)
}

/// Multicast is looped back from `interface`, to all of this host's members of the group.
pub(crate) fn datagram(
    from: SocketAddr,
    to: SocketAddr,
    interface: u32,
    contents: &DatagramContents,
) -> io::Result<()> {
    // Multicast with no hops left does not leave the host (RFC 1112 section 6.1).
    let hop_limit = if to.ip().is_multicast() {
        0
    } else {
        contents.hop_limit
    };
    send_udp(from, to, interface, &udp(from, to, hop_limit, contents)?)
}

/// Loops IPv6 multicast back to those members that have `UDP_NO_CHECK6_RX` (RFC 6935 section 5).
pub(crate) fn datagram_without_checksum(
    from: SocketAddr,
    to: SocketAddr,
    interface: u32,
    contents: &DatagramContents,
) -> io::Result<()> {
    let mut packet = udp(from, to, 0, contents)?;
    // The checksum ends the UDP header.
    let header_end = packet.len() - contents.payload.len();
    packet[header_end - 2..header_end].fill(0);
    send_udp(from, to, interface, &packet)
}

fn send_udp(from: SocketAddr, to: SocketAddr, interface: u32, packet: &[u8]) -> io::Result<()> {
    let socket = raw_socket(to)?;
    if to.ip().is_multicast() {
        join(Shadow(socket.as_fd()), from, to, interface)?;
    }
    send(socket, to, packet)
}

/// Routes it to the local address `via`, whatever its header says.
pub(crate) fn datagram_via(
    from: SocketAddr,
    to: SocketAddr,
    via: IpAddr,
    contents: &DatagramContents,
) -> io::Result<()> {
    let (via, packet) = (
        SocketAddr::new(via, 0),
        udp(from, to, contents.hop_limit, contents)?,
    );
    send(raw_socket(via)?, via, &packet)
}

fn udp(
    from: SocketAddr,
    to: SocketAddr,
    hop_limit: u8,
    contents: &DatagramContents,
) -> io::Result<Vec<u8>> {
    let (builder, mut packet) = (
        ip(from, to, hop_limit)?.udp(from.port(), to.port()),
        Vec::new(),
    );
    (builder.write(&mut packet, &contents.payload)).map_err(io::Error::other)?;
    // Linux recomputes the checksum of IPv4's header (raw(7)). IPv6 has the field after its version's four bits.
    match (canonical(to), contents.traffic_class) {
        (SocketAddr::V4(_), tos) => packet[1] = tos,
        (SocketAddr::V6(_), class) => (packet[0], packet[1]) = (0x60 | class >> 4, class << 4),
    }
    Ok(packet)
}

fn ip(from: SocketAddr, to: SocketAddr, hop_limit: u8) -> io::Result<PacketBuilderStep<IpHeaders>> {
    match (canonical(from).ip(), canonical(to).ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            Ok(PacketBuilder::ipv4(from.octets(), to.octets(), hop_limit))
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            Ok(PacketBuilder::ipv6(from.octets(), to.octets(), hop_limit))
        }
        _ => Err(io::ErrorKind::InvalidInput.into()),
    }
}

/// Linux loops multicast back, and heeds its hop limit of 0, only if the interface is a member of the
/// group for that source. The program may have left it.
fn join(
    socket: Shadow<'_>,
    source: SocketAddr,
    group: SocketAddr,
    interface: u32,
) -> io::Result<()> {
    // `struct group_source_req`: the interface, and two `sockaddr_storage`.
    let mut request = [0; 8 + 2 * 128];
    request[..4].copy_from_slice(&interface.to_ne_bytes());
    for (offset, end) in [(8, group), (8 + 128, source)] {
        let name = address::encode(canonical(end));
        request[offset..][..name.len()].copy_from_slice(&name);
    }
    socket.set(libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, &interface)?;
    if canonical(group).is_ipv6() {
        return socket.set(libc::IPPROTO_IPV6, libc::MCAST_JOIN_SOURCE_GROUP, &request);
    }
    // IPv4 takes the source from the socket, not from the packet.
    socket.set(libc::IPPROTO_IP, libc::IP_TRANSPARENT, &1)?;
    rustix::net::bind(socket, &target(source))?;
    socket.set(libc::IPPROTO_IP, libc::MCAST_JOIN_SOURCE_GROUP, &request)
}

/// An IPv6 address keeps its scope. A raw socket takes no port.
fn target(to: SocketAddr) -> SocketAddr {
    let mut target = Some(canonical(to))
        .filter(SocketAddr::is_ipv4)
        .unwrap_or(to);
    target.set_port(0);
    target
}

fn raw_socket(to: SocketAddr) -> io::Result<BriefSocket> {
    BriefSocket::open(|| socket_for(target(to), SocketType::RAW, Some(ipproto::RAW)))
}

fn send(socket: BriefSocket, to: SocketAddr, packet: &[u8]) -> io::Result<()> {
    rustix::net::sendto(socket, packet, SendFlags::DONTWAIT, &target(to))?;
    Ok(())
}
