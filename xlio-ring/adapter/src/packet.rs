//! The adapter's parser, and its checksum and segmentation engines.

use crate::bus::number;

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

/// Where an IP packet's parts lie in its frame.
#[derive(Clone, Copy)]
pub struct Parsed {
    pub network: usize,
    pub ipv6: bool,
    pub protocol: u8,
    pub is_fragment: bool,
    /// The start of a whole TCP or UDP header.
    pub transport: Option<usize>,
}

fn sum(bytes: &[u8]) -> u64 {
    bytes
        .chunks(2)
        .map(|pair| number(pair) << (16 - 8 * pair.len()))
        .sum()
}

fn fold(sum: u64) -> u16 {
    (if sum == 0 { 0 } else { (sum - 1) % 0xffff + 1 }) as u16
}

fn put(frame: &mut [u8], at: usize, value: usize) {
    frame[at..at + 2].copy_from_slice(&(value as u16).to_be_bytes());
}

impl Parsed {
    pub fn new(frame: &[u8]) -> Option<Self> {
        let network = match frame.get(12..14)? {
            [0x81, 0] | [0x88, 0xa8] => 18,
            _ => 14,
        };
        let ip = frame.get(network..)?;
        let (ipv6, mut protocol, mut at, mut fragment) = match number(&frame[network - 2..network])
        {
            0x0800 if ip.len() >= 20 && ip[0] >= 0x45 => (
                false,
                ip[9],
                usize::from(ip[0] & 15) * 4,
                number(&ip[6..8]) & 0x3fff,
            ),
            0x86dd if ip.len() >= 40 => (true, ip[6], 40, 0),
            _ => return None,
        };
        while ipv6 && matches!(protocol, 0 | 44 | 60) {
            let extension = ip.get(at..at + 8)?;
            if protocol == 44 {
                fragment = 0x2000 | number(&extension[2..4]) >> 3;
            }
            (protocol, at) = (extension[0], at + 8 + 8 * usize::from(extension[1]));
        }
        let needed = match protocol {
            TCP => 20,
            UDP => 8,
            _ => usize::MAX,
        };
        // The worse case for a driver: a first fragment matches by its ports.
        let has_ports = ip.len().checked_sub(at)? >= needed && fragment & 0x1fff == 0;
        Some(Self {
            network,
            ipv6,
            protocol,
            is_fragment: fragment != 0,
            transport: has_ports.then_some(network + at),
        })
    }

    /// The source, and then the destination.
    pub fn addresses<'a>(&self, frame: &'a [u8]) -> &'a [u8] {
        &frame[self.network..][if self.ipv6 { 8..40 } else { 12..20 }]
    }

    fn ip_header(&self, frame: &[u8]) -> std::ops::Range<usize> {
        self.network..self.network + usize::from(frame[self.network] & 15) * 4
    }

    fn transport_sum(&self, frame: &[u8], start: usize) -> u16 {
        fold(
            sum(self.addresses(frame))
                + u64::from(self.protocol)
                + (frame.len() - start) as u64
                + sum(&frame[start..]),
        )
    }

    /// Whether the network and the transport checksum are right.
    pub fn verify(&self, frame: &[u8]) -> (bool, bool) {
        let whole = self.transport.filter(|_| !self.is_fragment);
        let network = self.ipv6 || fold(sum(&frame[self.ip_header(frame)])) == 0xffff;
        (
            network,
            whole.is_some_and(|start| self.transport_sum(frame, start) == 0xffff),
        )
    }

    /// Computes both checksums, whatever their fields hold.
    pub fn finish(&self, frame: &mut [u8]) {
        if !self.ipv6 {
            put(frame, self.network + 10, 0);
            put(
                frame,
                self.network + 10,
                (!fold(sum(&frame[self.ip_header(frame)]))).into(),
            );
        }
        if let Some(start) = self.transport.filter(|_| !self.is_fragment) {
            let field = start + if self.protocol == TCP { 16 } else { 6 };
            put(frame, field, 0);
            let checksum = !self.transport_sum(frame, start);
            put(
                frame,
                field,
                if checksum == 0 && self.protocol == UDP {
                    0xffff
                } else {
                    checksum.into()
                },
            );
        }
    }

    /// Where the payload starts.
    pub fn headers(&self, frame: &[u8]) -> Option<usize> {
        let start = self.transport?;
        Some(
            start
                + if self.protocol == TCP {
                    usize::from(frame[start + 12] >> 4) * 4
                } else {
                    8
                },
        )
    }

    /// Cuts the payload into finished packets of `size` bytes.
    pub fn segment(&self, frame: &[u8], size: usize) -> Option<Vec<Vec<u8>>> {
        let (start, (headers, payload)) = (
            self.transport?,
            frame.split_at_checked(self.headers(frame)?)?,
        );
        let cut = |(index, piece): (usize, &[u8])| {
            let mut packet = [headers, piece].concat();
            let len = packet.len();
            if self.ipv6 {
                put(&mut packet, self.network + 4, len - self.network - 40);
            } else {
                put(&mut packet, self.network + 2, len - self.network);
                put(
                    &mut packet,
                    self.network + 4,
                    number(&headers[self.network + 4..][..2]) as usize + index,
                );
            }
            if self.protocol == TCP {
                let sequence = number(&headers[start + 4..][..4]) as usize + index * size;
                packet[start + 4..][..4].copy_from_slice(&(sequence as u32).to_be_bytes());
                // FIN and PSH go on the last, and CWR on the first.
                let is_last = (index + 1) * size >= payload.len();
                packet[start + 13] &=
                    !(if is_last { 0 } else { 0x09 } | if index == 0 { 0 } else { 0x80 });
            } else {
                put(&mut packet, start + 4, len - start);
            }
            self.finish(&mut packet);
            packet
        };
        Some(payload.chunks(size).enumerate().map(cut).collect())
    }
}
