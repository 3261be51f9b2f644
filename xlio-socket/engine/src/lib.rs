//! One ring and one stack, with admission, next hops and timers: what every frontend runs on.
//!
//! An [`Engine`] is generic over a [`Ring`](xlio_ring::Ring), which moves frames, and a
//! [`Host`](xlio_host::Host), which stands for the operating system. It has no thread, lock or global
//! state, and knows its sockets only by the tokens that the frontend gives them.
//!
//! A frontend does three things:
//! 1. It has a flow [`Admitted`] by the host's policy, and then [adopts](Engine::adopt) the kernel's
//!    connection, [connects](Engine::connect) or [listens](Engine::listen).
//! 2. It sends and receives on the engine's [stack](Engine::stack_mut), polls that, and
//!    [sleeps](Engine::arm) when it is idle.
//! 3. Now and then it [maintains](Engine::maintain) the engine, and [hands back](Engine::hand_back)
//!    the connections that the policy has come to [refuse](Engine::refusal).

#![deny(unsafe_code)]

mod admission;
mod bulk;
mod engine;
pub mod extensions;
mod interface;
mod path;
mod placement;
mod reason;
pub mod records;
mod socket_option;
mod stack_ring;

pub use admission::{Admitted, REVIEW_PAUSE};
pub use bulk::BulkMeter;
pub use engine::{
    Adopted, Adoption, Engine, EngineOptions, Exported, Listener, Opening, POLL_INTERVAL, Removed,
    Sleep,
};
pub use interface::{InterfaceName, open_ring};
pub use path::{PathOptions, flow_of, route_on_link};
pub use placement::{Placement, Usage, Waiters};
pub use reason::Reason;
pub use socket_option::SocketOption;
pub use stack_ring::{Capture, FrameDirection, StackRing, TxBatch};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
