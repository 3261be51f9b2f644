//! UDP (RFC 768).

mod receive;
mod send;

pub(crate) use receive::{Arrival, Receivers};
pub(crate) use send::Sender;
