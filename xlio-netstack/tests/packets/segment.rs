//! TCP segments to and from text such as `P. 0:1000 ack=0 win=500 sack=2000:3000`.
//!
//! The flags are `S`, `F`, `R`, `P`, `U`, `E` (ECE), `W` (CWR) and `.` (ACK). Sequence numbers count
//! from each direction's first byte of data, so a SYN is at -1.

use std::collections::BTreeMap;

use etherparse::*;

use crate::frames::{Ends, pattern};

const FLAGS: [(char, u8); 8] = [
    ('S', 2),
    ('F', 1),
    ('R', 4),
    ('P', 8),
    ('U', 0x20),
    ('E', 0x40),
    ('W', 0x80),
    ('.', 0x10),
];

pub type Fields<'a> = BTreeMap<&'a str, &'a str>;

/// `a=1 b` as a map, in which `b` has an empty value.
pub fn fields<'a>(words: &[&'a str]) -> Fields<'a> {
    words
        .iter()
        .map(|word| word.split_once('=').unwrap_or((word, "")))
        .collect()
}

fn range(text: &str) -> (i64, i64) {
    let (start, end) = text.split_once(':').unwrap_or((text, text));
    (start.parse().unwrap(), end.parse().unwrap())
}

#[derive(Clone, Copy)]
pub struct Wire {
    pub ends: Ends,
    /// The sequence numbers of our first byte and of the peer's.
    pub ours: u32,
    pub theirs: u32,
    /// The last timestamp that the stack sent, which the peer echoes unless told otherwise.
    pub clock: u32,
}

impl Wire {
    /// Both directions wrap early in every script.
    pub fn new(v6: bool) -> Self {
        Self {
            ends: Ends::new(v6),
            ours: u32::MAX - 1499,
            theirs: u32::MAX - 499,
            clock: 0,
        }
    }

    /// A frame from the peer.
    pub fn build(&self, text: &str) -> Vec<u8> {
        let words: Vec<_> = text.split_whitespace().collect();
        let ((start, end), fields) = (range(words[1]), fields(&words[2..]));
        let number = |name| fields.get(name).map(|text| text.parse::<i64>().unwrap());
        let ours = |offset: i64| self.ours.wrapping_add(offset as u32);
        let (seq, window) = (
            self.theirs.wrapping_add(start as u32),
            number("win").unwrap_or(65_535),
        );
        let mut header = TcpHeader::new(
            self.ends.peer.port(),
            self.ends.ours.port(),
            seq,
            window as u16,
        );
        header.acknowledgment_number = ours(number("ack").unwrap_or(0));
        header.urgent_pointer = number("urgent").unwrap_or(0) as u16;
        let mut options = Vec::new();
        if let Some(value) = number("ts") {
            let echo = number("echo").map_or(self.clock, |echo| echo as u32);
            options.extend([
                TcpOptionElement::Noop,
                TcpOptionElement::Noop,
                TcpOptionElement::Timestamp(value as u32, echo),
            ]);
        }
        options.extend(number("mss").map(|mss| TcpOptionElement::MaximumSegmentSize(mss as u16)));
        options.extend(number("scale").map(|shift| TcpOptionElement::WindowScale(shift as u8)));
        options.extend(
            fields
                .get("sackok")
                .map(|_| TcpOptionElement::SelectiveAcknowledgementPermitted),
        );
        if let Some(text) = fields.get("sack") {
            let mut blocks = text
                .split(',')
                .map(range)
                .map(|(start, end)| (ours(start), ours(end)));
            options.push(TcpOptionElement::SelectiveAcknowledgement(
                blocks.next().unwrap(),
                std::array::from_fn(|_| blocks.next()),
            ));
        }
        header.set_options(&options).unwrap();
        let mut bytes = [
            &header.to_bytes()[..],
            &pattern(start, (end - start) as usize),
        ]
        .concat();
        bytes[13] = FLAGS
            .iter()
            .filter(|flag| words[0].contains(flag.0))
            .map(|flag| flag.1)
            .sum();
        let mut frame = self.ends.ip(
            6,
            number("class").unwrap_or(0) as u8,
            &self.ends.seal(6, bytes, 16),
        );
        if let Some(tag) = number("vlan") {
            frame.splice(12..12, [0x81, 0, (tag >> 8) as u8, tag as u8]);
        }
        frame
    }

    /// Describes a frame from the stack, and checks its addresses, checksums and payload.
    pub fn read(&mut self, frame: &[u8]) -> String {
        let packet = SlicedPacket::from_ethernet(frame).unwrap();
        let Some(TransportSlice::Tcp(tcp)) = &packet.transport else {
            panic!("not TCP")
        };
        let mut fragmentable = false;
        let (source, class, hops) = match packet.net.as_ref().unwrap() {
            NetSlice::Ipv4(ip) => {
                let header = ip.header().to_header();
                assert_eq!(header.header_checksum, header.calc_header_checksum());
                fragmentable = !header.dont_fragment;
                (
                    header.source.into(),
                    ip.header().slice()[1],
                    header.time_to_live,
                )
            }
            NetSlice::Ipv6(ip) => (
                ip.header().source().into(),
                ip.header().traffic_class(),
                ip.header().hop_limit(),
            ),
            NetSlice::Arp(_) => panic!("not IP"),
        };
        assert_eq!(
            std::net::SocketAddr::new(source, tcp.source_port()),
            self.ends.ours
        );
        assert_eq!(
            self.ends.seal(6, tcp.slice().to_vec(), 16)[16..18],
            [0, 0],
            "checksum"
        );
        if tcp.syn() {
            self.ours = tcp.sequence_number().wrapping_add(1);
        }
        let start = i64::from(tcp.sequence_number().wrapping_sub(self.ours) as i32);
        assert!(
            tcp.payload() == pattern(start, tcp.payload().len()),
            "payload"
        );

        let theirs = |seq: u32| seq.wrapping_sub(self.theirs) as i32;
        let mut text: String = FLAGS
            .iter()
            .filter(|flag| tcp.slice()[13] & flag.1 != 0)
            .map(|flag| flag.0)
            .collect();
        text += &match tcp.payload().len() as i64 {
            0 => format!(" {start}"),
            len => format!(" {start}:{}", start + len),
        };
        text += &format!(
            " ack={} win={} class={class}",
            theirs(tcp.acknowledgment_number()),
            tcp.window_size()
        );
        text += &format!(
            " hops={hops} port={} mac={}",
            tcp.destination_port(),
            frame[5]
        );
        if fragmentable {
            text += " df=0";
        }
        if frame[12..14] == [0x81, 0] {
            text += &format!(" vlan={}", u16::from_be_bytes([frame[14], frame[15]]));
        }
        for option in tcp.options_iterator() {
            text += &match option.unwrap() {
                TcpOptionElement::Noop => continue,
                TcpOptionElement::MaximumSegmentSize(mss) => format!(" mss={mss}"),
                TcpOptionElement::WindowScale(shift) => format!(" scale={shift}"),
                TcpOptionElement::SelectiveAcknowledgementPermitted => " sackok".into(),
                TcpOptionElement::SelectiveAcknowledgement(first, others) => {
                    let blocks = [first].into_iter().chain(others.into_iter().flatten());
                    let blocks: Vec<_> = blocks
                        .map(|(start, end)| format!("{}:{}", theirs(start), theirs(end)))
                        .collect();
                    format!(" sack={}", blocks.join(","))
                }
                TcpOptionElement::Timestamp(value, echo) => {
                    self.clock = value;
                    format!(" ts={value} echo={echo}")
                }
            };
        }
        text
    }

    /// An ICMP error of that type and code, which quotes our segment at `offset`.
    pub fn icmp(&self, [kind, code]: [u8; 2], mtu: u32, offset: i64) -> Vec<u8> {
        let ours = Self {
            ends: self.ends.reversed(),
            ours: self.theirs,
            theirs: self.ours,
            clock: 0,
        };
        let quoted = ours.build(&format!(". {offset}:{}", offset + 1000));
        let (protocol, header) = if self.ends.ours.is_ipv6() {
            (58, 40)
        } else {
            (1, 20)
        };
        let message = [
            &[kind, code, 0, 0],
            &mtu.to_be_bytes(),
            &quoted[14..14 + header + 8],
        ]
        .concat();
        self.ends
            .ip(protocol, 0, &self.ends.seal(protocol, message, 2))
    }
}
