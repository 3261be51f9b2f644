//! Two rings, and the frames of one flow from one to the other.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use xlio_ring::checksum::{self, Checksum};
use xlio_ring::{AnyRing, Flow, FlowRules, Offload, Ring, RingOptions, Transport, TxFrame};

/// The payload of each TCP segment that the adapter cuts.
pub const SEGMENT: usize = 1000;
pub const TIMEOUT: Duration = Duration::from_secs(5);
const ETHERNET: usize = 14;

/// What frames look like.
#[derive(Clone, Copy)]
pub struct Headers {
    pub source_mac: [u8; 6],
    pub destination_mac: [u8; 6],
    pub transport: Transport,
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

impl Headers {
    /// As the receiver steers it.
    pub fn flow(&self) -> Flow {
        Flow {
            transport: self.transport,
            local: self.destination,
            remote: (self.transport == Transport::Tcp).then_some(self.source),
        }
    }

    fn transport_offset(&self) -> usize {
        ETHERNET + if self.source.is_ipv4() { 20 } else { 40 }
    }

    pub fn len(&self) -> usize {
        self.transport_offset()
            + if self.transport == Transport::Tcp {
                20
            } else {
                8
            }
    }

    /// With the transport's checksum left for the adapter to finish.
    fn bytes(&self, payload: usize) -> Vec<u8> {
        let (from, to) = (self.source.ip(), self.destination.ip());
        let len = (self.len() - self.transport_offset() + payload) as u16;
        let protocol = if self.transport == Transport::Tcp {
            6
        } else {
            17
        };
        let octets = |ip| match ip {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let addresses = [octets(from), octets(to)].concat();
        let network = if from.is_ipv4() {
            let [high, low] = (20 + len).to_be_bytes();
            let fixed = [0x45, 0, high, low, 0, 0, 0x40, 0, 1, protocol, 0, 0];
            let mut ip = [&fixed[..], &addresses].concat();
            let sum = checksum::of(&ip);
            ip[10..12].copy_from_slice(&sum.to_be_bytes());
            [&[0x08, 0x00], &ip[..]].concat()
        } else {
            let [high, low] = len.to_be_bytes();
            [
                &[0x86, 0xdd, 0x60, 0, 0, 0, high, low, protocol, 1],
                &addresses[..],
            ]
            .concat()
        };
        let pseudo = Checksum::pseudo_header(from, to, protocol, len.into()).fold();
        let ports = [self.source.port(), self.destination.port()];
        let rest: &[u16] = match self.transport {
            Transport::Tcp => &[0, 0, 0, 0, 0x5010, 0xffff, pseudo, 0],
            Transport::Udp => &[len, pseudo],
        };
        let transport = ports.iter().chain(rest).flat_map(|word| word.to_be_bytes());
        let link = self.destination_mac.into_iter().chain(self.source_mac);
        link.chain(network).chain(transport).collect()
    }
}

pub struct Pair {
    pub sender: AnyRing,
    pub receiver: AnyRing,
    /// The interface's Ethernet address.
    pub mac: [u8; 6],
    /// Of the last frame.
    pub timestamp: u64,
}

impl Pair {
    /// The receiver's steering rules.
    pub fn rules(&mut self) -> Result<&mut dyn FlowRules> {
        (self.receiver.flow_rules()).context("the ring has no steering rules")
    }

    pub fn open(options: &RingOptions, mac: [u8; 6]) -> Result<Self> {
        Ok(Self {
            sender: AnyRing::open(options)?,
            receiver: AnyRing::open(options)?,
            mac,
            timestamp: 0,
        })
    }

    /// Runs `check` while the receiver has the flow.
    pub fn steered<T>(
        &mut self,
        headers: &Headers,
        check: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.receiver.steer(&headers.flow())?;
        let result = check(self)?;
        self.receiver.unsteer(&headers.flow())?;
        Ok(result)
    }

    pub fn send(&mut self, headers: &Headers, payload: &[u8]) -> Result<()> {
        let (pool, mut bufs) = (self.sender.pool_mut(), Vec::new());
        for piece in payload.chunks(payload.len() / 3 + 1) {
            let mut buf = pool.alloc(piece.len()).context("out of memory")?;
            pool.append(&mut buf, piece);
            bufs.push(buf);
        }
        let spans: Vec<_> = bufs.iter().map(|buf| buf.span()).collect();
        let offload = Offload::new(
            headers.transport,
            headers.source.is_ipv6(),
            headers.transport_offset() as u16,
            headers.len() as u16,
            if headers.transport == Transport::Tcp {
                SEGMENT as u16
            } else {
                0
            },
        );
        let head = headers.bytes(payload.len());
        let sent = self
            .sender
            .transmit(&TxFrame::new(&head, &spans, Some(offload)));
        self.sender.flush();
        bufs.into_iter()
            .for_each(|buf| self.sender.pool_mut().release(buf));
        sent.map_err(|error| anyhow!("the ring refused a frame: {error:?}"))
    }

    /// Waits for `payload`, in frames that have good checksums and the flow's tag.
    pub fn expect(&mut self, headers: &Headers, payload: &[u8]) -> Result<()> {
        let tag = self.rules()?.state(&headers.flow()).tag;
        let (start, mut arrived, mut batch) =
            (Instant::now(), Vec::<u8>::new(), Vec::with_capacity(64));
        while arrived.len() < payload.len() || self.sender.pool().in_use() > 0 {
            if start.elapsed() > TIMEOUT {
                let failure = self.sender.failure().or(self.receiver.failure());
                let (sender, receiver, bytes) =
                    (self.sender.stats(), self.receiver.stats(), arrived.len());
                bail!(
                    "{bytes} of {} bytes came back; sender {sender:?}, receiver {receiver:?}, failure {failure:?}",
                    payload.len()
                );
            }
            self.sender.receive(&mut batch);
            self.receiver.receive(&mut batch);
            for piece in batch.drain(..) {
                ensure!(
                    piece.checksum_ok,
                    "the adapter did not confirm the checksums that it computed"
                );
                ensure!(
                    Some(piece.flow_tag) == tag,
                    "the flow tag is {}, not {tag:?}",
                    piece.flow_tag
                );
                let frame = self.receiver.pool().bytes(piece.buf.span());
                arrived.extend(
                    frame
                        .get(headers.len()..)
                        .context("a frame was cut short")?,
                );
                self.timestamp = piece.timestamp;
                self.receiver.pool_mut().release(piece.buf);
            }
            std::thread::yield_now();
        }
        ensure!(arrived == payload, "other bytes came back than were sent");
        Ok(())
    }

    /// Sends and expects payloads of `len` bytes, on a flow that is steered.
    pub fn exchange(&mut self, headers: &Headers, len: usize, times: usize) -> Result<String> {
        let start = Instant::now();
        for round in 0..times {
            let payload: Vec<_> = (round..round + len)
                .map(|index| (index % 251) as u8)
                .collect();
            self.send(headers, &payload)?;
            self.expect(headers, &payload)?;
        }
        Ok(format!("{times} x {len} bytes in {:?}", start.elapsed()))
    }
}
