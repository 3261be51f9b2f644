//! Parses ICMP (RFC 792) and ICMPv6 (RFC 4443) errors that quote a TCP segment.

use super::ip::{self, Packet};
use super::{FlowKey, ICMP, ICMPV6, Seq, TCP, be16, be32};
use crate::counters::Discard::{self, Malformed, Unsupported};
use crate::{IcmpHeader, TcpError};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Problem {
    /// With the MTU of the next hop.
    TooBig(u32),
    Undeliverable(TcpError),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Report {
    pub header: IcmpHeader,
    pub flow: FlowKey,
    pub seq: Seq,
    pub problem: Problem,
}

pub(crate) fn parse(packet: &Packet, message: &[u8]) -> Result<Report, Discard> {
    let (header, quote) = message.split_first_chunk::<8>().ok_or(Malformed)?;
    let v4 = packet.source.is_v4();
    let problem = match (v4, packet.protocol, header[0], header[1]) {
        (true, ICMP, 3, 4) => Problem::TooBig(be16(header, 6).into()),
        (false, ICMPV6, 2, _) => Problem::TooBig(be32(header, 4)),
        (true, ICMP, 3, 3) | (false, ICMPV6, 1, 4) => Problem::Undeliverable(TcpError::Refused),
        (true, ICMP, 3, _)
        | (true, ICMP, 11, 0)
        | (false, ICMPV6, 1, _)
        | (false, ICMPV6, 3, 0) => Problem::Undeliverable(TcpError::Unreachable),
        _ => return Err(Unsupported),
    };
    let quoted = if v4 {
        ip::parse_v4(quote)?
    } else {
        ip::parse_v6(quote)?
    };
    if quoted.protocol != TCP || quoted.fragment.is_some_and(|fragment| fragment.offset != 0) {
        return Err(Unsupported);
    }
    let segment = quote
        .get(quoted.offset..quoted.offset + 8)
        .ok_or(Malformed)?;
    Ok(Report {
        header: IcmpHeader {
            source: packet.source.ip(),
            kind: header[0],
            code: header[1],
        },
        flow: FlowKey {
            local: quoted.source,
            remote: quoted.destination,
            local_port: be16(segment, 0),
            remote_port: be16(segment, 2),
        },
        seq: Seq(be32(segment, 4)),
        problem,
    })
}
