//! Moves a TCP connection between two processes of one host onto shared memory.
//!
//! The kernel makes the connection. Its two ends find each other with [`StreamSet::pair`], and each
//! direction then moves to a ring at an agreed byte offset. The kernel's connection stays as the
//! sign of life and the way back: after [`Channel::retire`], each writer sends through it whatever
//! the reader had not taken. The peer may be another user, so nothing that it writes or sends is trusted.

mod atomic;
mod caller;
mod channel;
pub mod daemon;
mod flag;
mod handshake;
mod identity;
mod link;
mod listener;
mod message;
mod obstacle;
mod offer;
mod pairing;
mod poll_set;
mod protocol;
mod ring;
mod setup;
mod stream_set;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod trust_tests;
mod unread;
mod wait_budget;
mod watch;

pub use channel::{Activity, CallError, Channel};
pub use link::POLL_SETS;
pub use obstacle::Obstacle;
pub use offer::Offer;
pub use pairing::Pairing;
pub use poll_set::PollSet;
pub use ring::RingPoller;
pub use stream_set::StreamSet;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
