//! What only `mlx5` does, seen from the software adapter.

mod device;
mod receiving;
mod rules;
mod sending;

pub use device::*;
pub use receiving::*;
pub use rules::*;
pub use sending::*;

use std::io::ErrorKind;
use std::ptr::NonNull;
use std::time::{Duration, Instant, SystemTime};

use xlio_ring::{
    AnyRing, Backend, Flow, Moderation, Pool, Ring, RingOptions, RxPiece, Strides, Timestamps,
    TxError, TxFrame,
};
use xlio_software_adapter::{Adapters, Operation};

use crate::kernel_peer::is_readable;
use crate::link::{FAR, GHOST, IFINDEX, NEAR};
use crate::support::*;
use crate::{Kind, Rig};

const RELAXED: u32 = 1 << 20;

impl Rig {
    /// Number 0 is the near one.
    pub fn adapters(&self) -> &Adapters {
        self.link.adapters.as_ref().unwrap()
    }

    fn near_with(&self, change: impl FnOnce(&mut RingOptions)) -> AnyRing {
        let mut options = self.options(IFINDEX[0]);
        change(&mut options);
        self.open(&options)
    }
}

fn inbound(payload: &[u8]) -> Vec<u8> {
    udp(at(FAR, false, 8), at(NEAR, false, 7), payload)
}

fn outbound(payload: &[u8]) -> Vec<u8> {
    udp(at(NEAR, false, 7), at(FAR, false, 8), payload)
}

fn listening(mut ring: AnyRing, host: u8) -> AnyRing {
    ring.steer(&udp_flow(
        at(host, false, if host == FAR { 8 } else { 7 }),
        None,
    ))
    .unwrap();
    ring
}

fn next_piece(ring: &mut AnyRing) -> RxPiece {
    let mut batch = Vec::with_capacity(1);
    until(|| {
        ring.receive(&mut batch);
        !batch.is_empty()
    });
    batch.remove(0)
}

fn whole(head: &[u8]) -> TxFrame<'_> {
    TxFrame::new(head, &[], None)
}

trait HasRules: Ring {
    fn rules(&mut self) -> &mut dyn xlio_ring::FlowRules {
        self.flow_rules().unwrap()
    }
}

impl HasRules for AnyRing {}
