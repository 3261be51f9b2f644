//! A stack under test, and the frames of its peer.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use etherparse::*;
use xlio_netstack::*;
use xlio_ring::Ring;
use xlio_ring::memory::{MemoryOptions, MemoryRing};

pub const OUR_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const PEER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
pub const PATH: Path = Path::new(OUR_MAC, PEER_MAC, 1500);

#[derive(Clone, Copy)]
pub struct Ends {
    pub ours: SocketAddr,
    pub peer: SocketAddr,
}

impl Ends {
    pub fn new(v6: bool) -> Self {
        let names = if v6 {
            ["[fd00::1]:80", "[fd00::2]:5000"]
        } else {
            ["198.18.0.1:80", "198.18.0.2:5000"]
        };
        let [ours, peer] = names.map(|name| name.parse().unwrap());
        Self { ours, peer }
    }

    pub fn reversed(self) -> Self {
        Self {
            ours: self.peer,
            peer: self.ours,
        }
    }

    /// A frame from the peer with any IP payload.
    pub fn ip(self, protocol: u8, class: u8, payload: &[u8]) -> Vec<u8> {
        let mut frame = [OUR_MAC, PEER_MAC].concat();
        match (self.peer.ip(), self.ours.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let mut header = Ipv4Header::new(
                    payload.len() as u16,
                    61,
                    protocol.into(),
                    from.octets(),
                    to.octets(),
                )
                .unwrap();
                (header.dscp, header.ecn) = (
                    (class >> 2).try_into().unwrap(),
                    (class & 3).try_into().unwrap(),
                );
                frame.extend([8, 0]);
                header.write(&mut frame).unwrap();
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                frame.extend([0x86, 0xdd]);
                frame.extend(
                    Ipv6Header {
                        traffic_class: class,
                        flow_label: Ipv6FlowLabel::ZERO,
                        payload_length: payload.len() as u16,
                        next_header: protocol.into(),
                        hop_limit: 61,
                        source: from.octets(),
                        destination: to.octets(),
                    }
                    .to_bytes(),
                );
            }
            _ => unreachable!(),
        }
        [&frame, payload].concat()
    }

    /// Fills in the checksum field at `at`. A payload with a correct one gets 0 there.
    pub fn seal(self, protocol: u8, mut payload: Vec<u8>, at: usize) -> Vec<u8> {
        let mut sum = checksum::Sum16BitWords::new();
        if protocol != 1 {
            for end in [self.ours, self.peer] {
                sum = match end.ip() {
                    IpAddr::V4(ip) => sum.add_4bytes(ip.octets()),
                    IpAddr::V6(ip) => sum.add_16bytes(ip.octets()),
                };
            }
            sum = sum
                .add_2bytes([0, protocol])
                .add_4bytes((payload.len() as u32).to_be_bytes());
        }
        let field = sum.add_slice(&payload).ones_complement();
        payload[at..at + 2].copy_from_slice(&field.to_ne_bytes());
        payload
    }

    /// A UDP header and `data`.
    pub fn datagram(self, data: &[u8]) -> Vec<u8> {
        let header =
            [self.peer.port(), self.ours.port(), data.len() as u16 + 8, 0].map(u16::to_be_bytes);
        self.seal(17, [header.as_flattened(), data].concat(), 6)
    }

    pub fn udp(self, data: &[u8]) -> Vec<u8> {
        self.ip(17, 0, &self.datagram(data))
    }

    /// A fragment of a UDP packet.
    pub fn fragment(self, id: u16, offset: usize, more: bool, part: &[u8]) -> Vec<u8> {
        if self.ours.is_ipv6() {
            let header = [17 << 8, offset as u16 | u16::from(more), 0, id].map(u16::to_be_bytes);
            return self.ip(44, 0, &[header.as_flattened(), part].concat());
        }
        let mut frame = self.ip(17, 0, part);
        let fields = [id, (offset / 8) as u16 | u16::from(more) << 13].map(u16::to_be_bytes);
        frame[18..22].copy_from_slice(fields.as_flattened());
        mend_ipv4(&mut frame);
        frame
    }
}

/// Makes the IPv4 header checksum right again.
pub fn mend_ipv4(frame: &mut [u8]) {
    let end = (14 + usize::from(frame[14] & 0xf).max(5) * 4).min(frame.len());
    frame[24..26].fill(0);
    let sum = checksum::Sum16BitWords::new()
        .add_slice(&frame[14..end])
        .ones_complement();
    frame[24..26].copy_from_slice(&sum.to_ne_bytes());
}

/// The bytes of a stream from `offset` on.
pub fn pattern(offset: i64, len: usize) -> Vec<u8> {
    (offset..)
        .take(len)
        .map(|at| at.rem_euclid(251) as u8)
        .collect()
}

pub struct Host {
    pub stack: NetStack<MemoryRing>,
    pub now: Instant,
}

impl Default for Host {
    fn default() -> Self {
        Self::new(&MemoryOptions::default())
    }
}

impl Host {
    pub fn new(ring: &MemoryOptions) -> Self {
        let now = Instant::from_nanos(1_000_000_000_000);
        Self {
            stack: NetStack::new(MemoryRing::new(ring), StackOptions::new([7; 16]), now),
            now,
        }
    }

    pub fn receive(&mut self, frame: &[u8]) {
        self.stack.ring_mut().inject(frame);
        self.stack.poll(self.now);
    }

    /// Lets time pass, polling only when the stack asks for it.
    pub fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(deadline) = self
            .stack
            .next_deadline()
            .filter(|&deadline| deadline <= end)
        {
            self.now = self.now.max(deadline);
            self.stack.poll(self.now);
        }
        self.now = end;
    }

    pub fn sent(&mut self) -> Vec<Vec<u8>> {
        self.stack.flush(self.now);
        std::iter::from_fn(|| self.stack.ring_mut().take_sent()).collect()
    }

    pub fn events(&mut self) -> Vec<(u64, Readiness)> {
        std::iter::from_fn(|| self.stack.next_event())
            .map(|event| (event.token, event.what))
            .collect()
    }

    pub fn in_use(&self) -> usize {
        self.stack.ring().pool().in_use()
    }
}
