//! Ethernet to TCP and UDP, with no system calls, clock or `unsafe`.
//!
//! A [`NetStack`] runs on one [`Ring`](xlio_ring::Ring). Its owner passes the time to every call,
//! calls [`Stack::poll`] when frames arrive or [`Stack::next_deadline`] passes, and learns from
//! [`Stack::next_event`] which sockets to look at. See the `echo` example.
//!
//! Inside, `api` has the public types, and `stack` the event loop, which parses frames with `wire`
//! and passes them to `tcp` or `udp`. Queued bytes stay in the ring's pool, and `store` has the
//! containers that keep track of them without allocating.

#![forbid(unsafe_code)]

mod api;
mod counters;
mod env;
mod fragments;
mod sack;
mod secret;
mod stack;
mod store;
mod tcp;
mod time;
mod udp;
mod wire;

pub use api::*;
pub use counters::Counters;
pub use stack::{IcmpError, NetStack, StackOptions, TcpControl, UdpControl};
pub use time::Instant;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
