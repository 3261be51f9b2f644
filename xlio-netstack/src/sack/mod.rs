//! The two records behind selective acknowledgment (RFC 2018): the sender's scoreboard, and the
//! receiver's out-of-order queue. Their nodes lie in arenas that all connections share.

pub(crate) mod reassembly;
pub(crate) mod scoreboard;
