//! Batches of Ethernet frames in and out of a network interface.
//!
//! [`Ring`] is the boundary, and [`Pool`] the memory that frames live in. `AnyRing` opens a Linux
//! interface through AF_PACKET (feature `packet`), AF_XDP (feature `xdp`) or an NVIDIA adapter's own
//! queues (feature `mlx5`). [`memory`] has a ring with no device, for tests.
//!
//! A caller [steers](Ring::steer) its flows to the ring, and the kernel keeps all other traffic. It then
//! [receives](Ring::receive) batches of [`RxPiece`]s, whose bytes stay in the pool until it releases
//! them, and [transmits](Ring::transmit) [`TxFrame`]s: a few headers, and [`Span`]s of the pool as payload.
//!
//! A back end of your own implements [`Ring`] around an [`OwnedPool`]. [`RxPiece::new`],
//! [`TxFrame::check`] and [`TxFrame::finish_to`] do in software what a device may lack.

#[cfg(all(doctest, feature = "packet"))]
#[doc = include_str!("../README.md")]
struct Readme;

pub mod checksum;
mod flow;
mod frame;
#[cfg(feature = "packet")]
mod linux;
pub mod memory;
mod offload;
mod pool;
mod prefetch;
mod ring;
mod rules;

pub use flow::Flow;
pub use frame::{HASH_KEY, Offload, RxPiece, Transport, TxFrame};
#[cfg(feature = "packet")]
pub use linux::{
    AnyRing, Backend, ForeignRule, Mlx5Options, Moderation, OpenError, RingOptions, RingParts,
    RuleMaker, Steering, Stray, StrayFilter, Strides, Timestamps, XdpAttachment, XdpMode,
};
pub use pool::{Buf, OwnedPool, Pool, PoolMemory, Span, Supply};
pub use prefetch::{prefetch, prefetch_front};
pub use ring::{Capabilities, Ring, RingStats, TxError};
pub use rules::{FlowRules, RuleDelegate, RuleRequest, RuleState, SteeringUpdates};
