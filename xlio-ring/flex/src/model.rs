//! FlexDriver's published models of memory and of PCIe throughput.

use std::fmt;

use crate::MAX_FRAME;

const SMALLEST_PACKET: f64 = 256.0;
/// The preamble and the gap between frames.
const FRAMING: f64 = 20.0;
/// How long a buffer is in use, in microseconds.
const TRANSMIT_LIFETIME: f64 = 25.0;
const RECEIVE_LIFETIME: f64 = 5.0;

/// A link's rate and its number of transmit queues, from which all sizes follow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Model {
    gbps: f64,
    queues: u32,
}

/// The rate or the number of queues is out of range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModelError;

impl fmt::Display for ModelError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the model is for 0.1 to 1600 Gb/s and 1 to 65536 queues")
    }
}

impl std::error::Error for ModelError {}

/// The bytes that one kind of structure takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Part {
    /// What it is, such as `transmit_rings`.
    pub name: &'static str,
    /// With a full ring for each queue, and a full-sized buffer for each packet.
    pub software: u64,
    /// With compressed descriptors in shared pools.
    pub flex: u64,
}

/// What an accelerator that receives and sends each packet can reach, in Gb/s.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Throughput {
    /// The limit of the link.
    pub ethernet: f64,
    /// The limit of eight lanes of PCIe 3.
    pub pcie_x8: f64,
    /// The limit of sixteen.
    pub pcie_x16: f64,
}

/// The bytes of a cuckoo table that is at most half full.
fn table(keys: f64, values: f64) -> u64 {
    let [keys, values] = [keys, values].map(|count| (count.ceil() as u64).next_power_of_two());
    (2 * values * u64::from(keys.ilog2() + values.ilog2())).div_ceil(8)
}

impl Model {
    /// For a link of `gbps` Gb/s.
    pub fn new(gbps: f64, queues: u32) -> Result<Self, ModelError> {
        ((0.1..=1600.0).contains(&gbps) && (1..=1 << 16).contains(&queues))
            .then_some(Self { gbps, queues })
            .ok_or(ModelError)
    }

    pub(crate) fn queues(&self) -> usize {
        self.queues as usize
    }

    /// Descriptors in flight, for sending and for receiving.
    pub(crate) fn descriptors(&self) -> [u64; 2] {
        let per_microsecond = 125.0 * self.gbps / (SMALLEST_PACKET + FRAMING);
        [TRANSMIT_LIFETIME, RECEIVE_LIFETIME]
            .map(|lifetime| (per_microsecond * lifetime).ceil() as u64)
    }

    /// Twice the bytes in flight, for sending and for receiving.
    pub(crate) fn buffers(&self) -> [u64; 2] {
        [TRANSMIT_LIFETIME, RECEIVE_LIFETIME]
            .map(|lifetime| 2 * (125.0 * self.gbps * lifetime).ceil() as u64)
    }

    /// The memory that a driver needs.
    pub fn memory(&self) -> [Part; 6] {
        let (queues, largest) = (u64::from(self.queues), MAX_FRAME as u64);
        let ([sent, received], [sending, receiving]) = (self.descriptors(), self.buffers());
        let [send_ring, receive_ring] = [sent, received].map(u64::next_power_of_two);
        let blocks = sending as f64 / 256.0;
        [
            (
                "transmit_rings",
                queues * send_ring * 64,
                send_ring * 8 + table((queues * send_ring) as f64, sent as f64),
            ),
            (
                "transmit_buffers",
                sent * largest,
                sending + table(queues as f64 * blocks, blocks),
            ),
            ("receive_buffers", received * largest, receiving),
            (
                "completion_queues",
                (send_ring + receive_ring) * 64,
                (send_ring + receive_ring) * 15,
            ),
            ("receive_ring", receive_ring * 16, 0),
            ("producer_indexes", 4 * (queues + 1), 4 * (queues + 1)),
        ]
        .map(|(name, software, flex)| Part {
            name,
            software,
            flex,
        })
    }

    /// The limits for packets of `bytes`, with descriptors pushed along with their doorbells.
    pub fn throughput(&self, bytes: u16) -> Throughput {
        const HEADER: f64 = 24.0;
        const READ_HEADER: f64 = 20.0;
        /// A descriptor or a completion, with its header.
        const ENTRY: f64 = 64.0 + HEADER;
        let size = f64::from(bytes);
        let (payloads, requests) = ((size / 256.0).ceil(), (size / 512.0).ceil());
        // One send in 16 has a completion.
        let inward = size + HEADER * (payloads + requests + 1.0) + ENTRY + ENTRY / 16.0;
        let outward = size + READ_HEADER * payloads + ENTRY;
        let pcie = |lanes: f64| (lanes * 8.0 * 0.95 - 1.0) * size / inward.max(outward);
        Throughput {
            ethernet: self.gbps * size / (size.max(64.0) + FRAMING),
            pcie_x8: pcie(8.0),
            pcie_x16: pcie(16.0),
        }
    }
}
