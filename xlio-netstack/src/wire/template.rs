//! Prebuilt headers of one flow, of which each frame changes only a few fields.

use arrayvec::ArrayVec;
use xlio_ring::{Offload, Span, Transport, TxFrame};

use super::ip::Fragment;
use super::tcp::{Header, TIMESTAMP_PREFIX};
use super::{ETHERTYPE_IPV4, ETHERTYPE_IPV6, ETHERTYPE_VLAN, FRAGMENT, FlowKey, TCP, UDP, fold};
use crate::Path;

/// The transport header always starts here, so that every field has a constant offset.
const TRANSPORT: usize = 18 + 40;
const IPV4: usize = TRANSPORT - 20;
const IPV6: usize = TRANSPORT - 40;
/// Where the frames of a blocked path start. That leaves them shorter than an Ethernet header, so
/// every ring refuses them, and the frames of other paths pay for no test.
const BLOCKED: u8 = TRANSPORT as u8 + 20;
const FLOW_LABEL: u32 = 0xf_ffff;
const DONT_FRAGMENT: u16 = 0x4000;

pub(crate) const MAX_HEADERS: usize = TRANSPORT + 60;

pub(crate) type Headers = ArrayVec<u8, MAX_HEADERS>;

/// Has room for a TCP header with a timestamp. Frames with more options are rare, and use a copy.
pub(crate) struct Template {
    bytes: [u8; TRANSPORT + 32],
    /// Where the Ethernet header starts.
    start: u8,
    ipv6: bool,
    traffic_class: u8,
    /// The sums of what never changes in the pseudo-header and in the IPv4 header.
    pseudo_sum: u16,
    ipv4_sum: u16,
    /// The next IPv4 identification.
    pub id: u16,
    /// Routers may fragment its IPv4 segments.
    pub fragmentable: bool,
    /// Its path says so, whatever the MTU.
    pub is_always_fragmentable: bool,
}

impl Template {
    pub fn new(flow: &FlowKey, path: &Path, protocol: u8) -> Self {
        let ipv6 = !flow.local.is_v4();
        let network = if ipv6 { IPV6 } else { IPV4 };
        let start = network - if path.vlan.is_some() { 18 } else { 14 };
        let pseudo_sum = flow.local.sum() + flow.remote.sum() + u64::from(protocol);
        let mut template = Self {
            bytes: [0; _],
            start: if path.blocked { BLOCKED } else { start as u8 },
            ipv6,
            traffic_class: path.traffic_class,
            pseudo_sum: fold(pseudo_sum),
            ipv4_sum: fold(pseudo_sum + 0x4500 + (u64::from(path.hop_limit) << 8)),
            id: 0,
            fragmentable: path.may_fragment,
            is_always_fragmentable: path.may_fragment,
        };
        template.put(start, &path.destination);
        template.put(start + 6, &path.source);
        if let Some(tag) = path.vlan {
            template.put16(start + 12, ETHERTYPE_VLAN);
            template.put16(start + 14, tag);
        }
        if ipv6 {
            template.put16(IPV6 - 2, ETHERTYPE_IPV6);
            template.put(IPV6, &(path.flow_label & FLOW_LABEL).to_be_bytes());
            template.put(IPV6 + 6, &[protocol, path.hop_limit]);
            template.put(IPV6 + 8, &flow.local.octets());
            template.put(IPV6 + 24, &flow.remote.octets());
        } else {
            template.put16(IPV4 - 2, ETHERTYPE_IPV4);
            template.put(IPV4, &[0x45]);
            template.put(IPV4 + 8, &[path.hop_limit, protocol]);
            template.put(IPV4 + 12, &flow.local.octets()[12..]);
            template.put(IPV4 + 16, &flow.remote.octets()[12..]);
        }
        template.put16(TRANSPORT, flow.local_port);
        template.put16(TRANSPORT + 2, flow.remote_port);
        if protocol == TCP {
            // The ECN field is TCP's own.
            template.traffic_class &= !3;
            template.put(TRANSPORT + 20, &TIMESTAMP_PREFIX);
        }
        template
    }

    #[inline(always)]
    pub fn is_untagged_v4(&self) -> bool {
        usize::from(self.start) == IPV4 - 14 && !self.ipv6
    }

    pub fn is_blocked(&self) -> bool {
        self.start == BLOCKED
    }

    /// What it was made from. Of a blocked path, only that and the MTU are kept.
    pub fn path(&self, mtu: u32) -> Path {
        if self.is_blocked() {
            return Path {
                blocked: true,
                ..Path::new([0; 6], [0; 6], mtu)
            };
        }
        let start = usize::from(self.start);
        let address = |at: usize| std::array::from_fn(|index| self.bytes[at + index]);
        let (network, hop_limit) = if self.ipv6 { (IPV6, 7) } else { (IPV4, 8) };
        let tag = u16::from_be_bytes([self.bytes[start + 14], self.bytes[start + 15]]);
        Path {
            hop_limit: self.bytes[network + hop_limit],
            traffic_class: self.traffic_class,
            flow_label: match self.ipv6 {
                true => super::be32(&self.bytes, IPV6) & FLOW_LABEL,
                false => 0,
            },
            may_fragment: self.is_always_fragmentable,
            vlan: (network - start > 14).then_some(tag),
            ..Path::new(address(start + 6), address(start), mtu)
        }
    }

    /// A TCP frame with `len` bytes in `payload`.
    #[inline(always)]
    pub fn tcp<'a>(&'a mut self, header: &Header, body: Body<'a>) -> TxFrame<'a> {
        self.tcp_before_options(header, 0, body)
    }

    /// A TCP frame without payload, built in `buffer`. `options` follow the timestamp, and must fit.
    pub fn tcp_with_options<'a>(
        &mut self,
        header: &Header,
        options: &[u8],
        buffer: &'a mut Headers,
    ) -> TxFrame<'a> {
        let TxFrame { head, offload, .. } =
            self.tcp_before_options(header, options.len(), Body::EMPTY);
        buffer.extend(head.iter().chain(options).copied());
        TxFrame::new(buffer, &[], offload)
    }

    #[inline(always)]
    fn tcp_before_options<'a>(
        &'a mut self,
        header: &Header,
        options_len: usize,
        body: Body<'a>,
    ) -> TxFrame<'a> {
        let mut end = TRANSPORT + 20;
        if let Some(timestamp) = header.timestamp {
            self.put(end + 4, &timestamp.value.to_be_bytes());
            self.put(end + 8, &timestamp.echo.to_be_bytes());
            end += 12;
        }
        let built = end;
        end += options_len;
        let len = (end - TRANSPORT) as u32 + body.len;
        self.put(TRANSPORT + 4, &header.seq.0.to_be_bytes());
        self.put(TRANSPORT + 8, &header.ack.0.to_be_bytes());
        self.put(
            TRANSPORT + 12,
            &[((end - TRANSPORT) as u8) << 2, header.flags],
        );
        self.put16(TRANSPORT + 14, header.window);
        self.put16(TRANSPORT + 16, self.pseudo_sum(len));
        self.finish_ip(
            len,
            body.ecn,
            if self.fragmentable { 0 } else { DONT_FRAGMENT },
        );
        self.id = self.id.wrapping_add(body.segments as u16);
        TxFrame::new(
            &self.bytes[self.start.into()..built],
            body.spans,
            Some(self.offload(Transport::Tcp, end, body.segment_size)),
        )
    }

    /// The UDP header for `len` bytes of data, with the checksum left to finish.
    #[inline]
    pub fn udp_header(&mut self, len: u32) -> &[u8] {
        self.put16(TRANSPORT + 4, len as u16 + 8);
        self.put16(TRANSPORT + 6, self.pseudo_sum(len + 8));
        &self.bytes[TRANSPORT..TRANSPORT + 8]
    }

    /// All headers of a datagram that fits one packet.
    #[inline]
    pub fn udp(&mut self, len: u32, dont_fragment: bool) -> (&[u8], Offload) {
        self.udp_header(len);
        self.finish_ip(len + 8, 0, if dont_fragment { DONT_FRAGMENT } else { 0 });
        let end = TRANSPORT + 8;
        (
            &self.bytes[self.start.into()..end],
            self.offload(Transport::Udp, end, 0),
        )
    }

    /// Appends the link and network headers of a UDP fragment of `len` bytes.
    pub fn fragment(&mut self, fragment: Fragment, len: u32, into: &mut Vec<u8>) {
        if self.ipv6 {
            self.put(IPV6 + 6, &[FRAGMENT]);
            self.finish_ip(len + 8, 0, 0);
        } else {
            self.id = fragment.id as u16;
            self.finish_ip(
                len,
                0,
                fragment.offset >> 3 | u16::from(fragment.more) << 13,
            );
        }
        into.extend_from_slice(&self.bytes[self.start.into()..TRANSPORT]);
        if self.ipv6 {
            into.extend([UDP, 0]);
            into.extend((fragment.offset | u16::from(fragment.more)).to_be_bytes());
            into.extend(fragment.id.to_be_bytes());
            self.put(IPV6 + 6, &[UDP]);
        }
    }

    #[inline(always)]
    fn finish_ip(&mut self, payload_len: u32, ecn: u8, fragment: u16) {
        let class = self.traffic_class | ecn;
        if self.ipv6 {
            let label = u16::from(self.bytes[IPV6 + 1] & 0xf);
            self.put16(IPV6, 0x6000 | u16::from(class) << 4 | label);
            self.put16(IPV6 + 4, payload_len as u16);
        } else {
            let len = payload_len as u16 + 20;
            self.put(IPV4 + 1, &[class]);
            self.put16(IPV4 + 2, len);
            self.put16(IPV4 + 4, self.id);
            self.put16(IPV4 + 6, fragment);
            let words = [self.ipv4_sum, class.into(), len, self.id, fragment];
            let sum: u32 = words.into_iter().map(u32::from).sum();
            self.put16(
                IPV4 + 10,
                !(sum.wrapping_add(sum.rotate_left(16)) >> 16) as u16,
            );
        }
    }

    #[inline(always)]
    fn pseudo_sum(&self, len: u32) -> u16 {
        let (sum, carry) = self.pseudo_sum.overflowing_add(len as u16);
        sum + u16::from(carry)
    }

    #[inline(always)]
    fn offload(&self, transport: Transport, end: usize, segment_size: u16) -> Offload {
        Offload::new(
            transport,
            self.ipv6,
            // A blocked path starts later. Its frames are refused, whatever this says.
            (TRANSPORT as u16).wrapping_sub(self.start.into()),
            (end as u16).wrapping_sub(self.start.into()),
            segment_size,
        )
    }

    #[inline(always)]
    fn put(&mut self, at: usize, bytes: &[u8]) {
        self.bytes[at..at + bytes.len()].copy_from_slice(bytes);
    }

    #[inline(always)]
    fn put16(&mut self, at: usize, value: u16) {
        self.put(at, &value.to_be_bytes());
    }
}

/// What a TCP frame carries.
#[derive(Clone, Copy)]
pub(crate) struct Body<'a> {
    pub spans: &'a [Span],
    pub len: u32,
    /// How many segments it becomes, and their size if there are several.
    pub segments: u32,
    pub segment_size: u16,
    pub ecn: u8,
}

impl Body<'_> {
    pub const EMPTY: Self = Self {
        spans: &[],
        len: 0,
        segments: 1,
        segment_size: 0,
        ecn: 0,
    };
}
