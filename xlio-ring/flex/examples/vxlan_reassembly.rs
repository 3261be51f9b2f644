//! Reassembles IP between VXLAN decapsulation and receive-side scaling, so that a fragmented
//! datagram reaches the same queue as the rest of its flow.
//!
//! `vxlan_reassembly INTERFACE LOCAL_IP:4789 QUEUES` prints each inner UDP datagram's queue.

mod common;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use etherparse::defrag::IpDefragBuf;
use etherparse::{SlicedPacket, TransportSlice};
use xlio_flex::{Inlet, Stage, Transmit};
use xlio_ring::checksum;

const REASSEMBLY_TIMEOUT: Duration = Duration::from_secs(2);
/// Most datagrams that wait for fragments. Each can claim 64 kB.
const MAX_WAITING: usize = 256;
const ETHERNET: usize = 14;

/// By virtual network, and then addresses, protocol and identification.
#[derive(Default)]
struct Reassembler(HashMap<([u8; 3], Vec<u8>), (IpDefragBuf, Instant)>);

/// A fragment in an untagged frame. For IPv6, its header follows the fixed one.
struct Fragment<'a> {
    /// The Ethernet header, and the IP header that the whole datagram will have.
    headers: &'a [u8],
    datagram: Vec<u8>,
    protocol: u8,
    /// In units of eight bytes.
    offset: u16,
    more: bool,
    payload: &'a [u8],
}

impl<'a> Fragment<'a> {
    /// etherparse 0.19 misreads IPv6's fragment header.
    fn new(frame: &'a [u8]) -> Option<Self> {
        let ip = frame.get(ETHERNET..)?;
        let word = |at: usize| Some(u16::from_be_bytes(*ip.get(at..)?.first_chunk()?));
        match frame[12..ETHERNET] {
            [0x08, 0x00] if word(6)? & 0x3fff != 0 => {
                let len = (usize::from(ip[0] & 15) * 4).max(20);
                Some(Self {
                    headers: frame.get(..ETHERNET + len)?,
                    datagram: [&ip[12..20], &ip[9..10], &ip[4..6]].concat(),
                    protocol: ip[9],
                    offset: word(6)? & 0x1fff,
                    more: word(6)? & 0x2000 != 0,
                    payload: ip.get(len..word(2)?.into())?,
                })
            }
            [0x86, 0xdd] if *ip.get(6)? == 44 => Some(Self {
                payload: ip.get(48..40 + usize::from(word(4)?))?,
                headers: &frame[..ETHERNET + 40],
                datagram: [&ip[8..41], &ip[44..48]].concat(),
                protocol: ip[40],
                offset: word(42)? >> 3,
                more: word(42)? & 1 != 0,
            }),
            _ => None,
        }
    }

    /// Its headers in front of the whole payload.
    fn rebuild(&self, payload: &[u8]) -> Option<Vec<u8>> {
        let mut frame = [self.headers, payload].concat();
        let ip = &mut frame[ETHERNET..self.headers.len()];
        if self.headers[12] == 0x86 {
            ip[4..6].copy_from_slice(&u16::try_from(payload.len()).ok()?.to_be_bytes());
            ip[6] = self.protocol;
        } else {
            let len = u16::try_from(ip.len() + payload.len()).ok()?;
            ip[2..4].copy_from_slice(&len.to_be_bytes());
            [6, 7, 10, 11].into_iter().for_each(|at| ip[at] = 0);
            let sum = checksum::of(ip);
            ip[10..12].copy_from_slice(&sum.to_be_bytes());
        }
        Some(frame)
    }
}

/// The virtual network and the inner frame (RFC 7348 section 5).
fn decapsulate(frame: &[u8]) -> Option<([u8; 3], &[u8])> {
    let TransportSlice::Udp(udp) = SlicedPacket::from_ethernet(frame).ok()?.transport? else {
        return None;
    };
    let (&[flags, _, _, _, a, b, c, _], inner) = udp.payload().split_first_chunk()?;
    (flags & 0x08 != 0).then_some(([a, b, c], inner))
}

impl Reassembler {
    /// The whole frame, if this fragment completes it.
    fn add(&mut self, network: [u8; 3], fragment: &Fragment<'_>) -> Option<Vec<u8>> {
        let (key, now) = ((network, fragment.datagram.clone()), Instant::now());
        let waiting = self
            .0
            .remove(&key)
            .filter(|(_, since)| now - *since < REASSEMBLY_TIMEOUT);
        if self.0.len() >= MAX_WAITING {
            self.0
                .retain(|_, (_, since)| now - *since < REASSEMBLY_TIMEOUT);
        }
        let new = || {
            (
                IpDefragBuf::new(fragment.protocol.into(), Vec::new(), Vec::new()),
                now,
            )
        };
        let (mut buffer, since) = waiting.or_else(|| (self.0.len() < MAX_WAITING).then(new))?;
        buffer
            .add(
                fragment.offset.try_into().ok()?,
                fragment.more,
                fragment.payload,
            )
            .ok()?;
        if buffer.is_complete() {
            return fragment.rebuild(buffer.data());
        }
        self.0.insert(key, (buffer, since));
        None
    }
}

impl Stage for Reassembler {
    fn admit(&mut self, frame: &[u8], inlet: &mut Inlet) {
        let Some((network, inner)) = decapsulate(frame) else {
            return;
        };
        match Fragment::new(inner) {
            None => inlet.spread(inner),
            Some(fragment) => self
                .add(network, &fragment)
                .is_some_and(|whole| inlet.spread(&whole)),
        };
    }

    fn process(&mut self, queue: usize, frame: &[u8], _: &mut Transmit) {
        if let Ok(SlicedPacket {
            transport: Some(TransportSlice::Udp(udp)),
            ..
        }) = SlicedPacket::from_ethernet(frame)
        {
            let (port, payload) = (udp.source_port(), udp.payload());
            println!(
                "queue={queue} source={port} bytes={} checksum={}",
                payload.len(),
                checksum::of(payload)
            );
        }
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [interface, local, queues] = &arguments[..] else {
        bail!("usage: vxlan_reassembly INTERFACE LOCAL_IP:4789 QUEUES")
    };
    let stage = Reassembler::default();
    common::run(
        common::open(interface, local.parse()?, queues.parse()?)?,
        stage,
    )
}
