//! Packets made by hand and sent through the kernel. Needs CAP_NET_RAW.

use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use rustix::net::{SendFlags, SocketType, ipproto};
use xlio_ring::checksum::Checksum;

use crate::canonical;
use crate::shadow::socket_for;

pub(crate) const FIN: u8 = 0x01;
pub(crate) const SYN: u8 = 0x02;
pub(crate) const RST: u8 = 0x04;
pub(crate) const ACK: u8 = 0x10;
const URG: u8 = 0x20;

/// The header of a TCP segment with no options.
pub(crate) struct Segment {
    pub(crate) seq: u32,
    pub(crate) ack: u32,
    pub(crate) flags: u8,
    pub(crate) window: u16,
}

pub(crate) fn segment(from: SocketAddr, to: SocketAddr, segment: &Segment) -> io::Result<()> {
    urgent_segment(from, to, segment, (0, &[]))
}

/// One with text, and with an urgent pointer unless that is 0.
pub(crate) fn urgent_segment(
    from: SocketAddr,
    to: SocketAddr,
    segment: &Segment,
    (pointer, text): (u16, &[u8]),
) -> io::Result<()> {
    let rest = [
        &segment.seq.to_be_bytes()[..],
        &segment.ack.to_be_bytes(),
        &[5 << 4, segment.flags | if pointer > 0 { URG } else { 0 }],
        &segment.window.to_be_bytes(),
        &[0; 2],
        &pointer.to_be_bytes(),
        text,
    ];
    send(from, to, libc::IPPROTO_TCP as u8, 16, &rest.concat())
}

pub(crate) fn datagram(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> io::Result<()> {
    let len = u16::try_from(8 + payload.len()).map_err(|_| io::ErrorKind::InvalidInput)?;
    send(
        from,
        to,
        libc::IPPROTO_UDP as u8,
        6,
        &[&len.to_be_bytes()[..], &[0; 2], payload].concat(),
    )
}

/// Sends a transport packet of which `rest` follows the ports.
fn send(
    from: SocketAddr,
    to: SocketAddr,
    protocol: u8,
    checksum_at: usize,
    rest: &[u8],
) -> io::Result<()> {
    let (source, destination) = (canonical(from).ip(), canonical(to).ip());
    let mut transport = [
        &from.port().to_be_bytes()[..],
        &to.port().to_be_bytes(),
        rest,
    ]
    .concat();
    let len = u16::try_from(transport.len()).map_err(|_| io::ErrorKind::InvalidInput)?;
    let mut sum = Checksum::pseudo_header(source, destination, protocol, len.into());
    sum.add(&transport);
    // Zero would mean "no checksum" to UDP, and is the same as all ones to TCP.
    let sum = if sum.finish() == 0 {
        u16::MAX
    } else {
        sum.finish()
    };
    transport[checksum_at..][..2].copy_from_slice(&sum.to_be_bytes());

    let (header, target) = match (source, destination) {
        // The kernel fills in the length, the identification and the header checksum.
        (IpAddr::V4(source), IpAddr::V4(destination)) => (
            [
                &[0x45, 0, 0, 0, 0, 0, 0, 0, 64, protocol, 0, 0][..],
                &source.octets(),
                &destination.octets(),
            ]
            .concat(),
            SocketAddr::from((destination, 0)),
        ),
        (IpAddr::V6(source), IpAddr::V6(destination)) => {
            let scope = if let SocketAddr::V6(to) = to {
                to.scope_id()
            } else {
                0
            };
            (
                [
                    &[0x60, 0, 0, 0][..],
                    &len.to_be_bytes(),
                    &[protocol, 64],
                    &source.octets(),
                    &destination.octets(),
                ]
                .concat(),
                SocketAddrV6::new(destination, 0, 0, scope).into(),
            )
        }
        _ => return Err(io::ErrorKind::InvalidInput.into()),
    };
    let socket = socket_for(target, SocketType::RAW, Some(ipproto::RAW))?;
    rustix::net::sendto(
        socket,
        &[header, transport].concat(),
        SendFlags::DONTWAIT,
        &target,
    )?;
    Ok(())
}
