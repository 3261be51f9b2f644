//! TCP, one mechanism to a file. Most files add methods to [`Connection`].

mod ack;
mod calls;
mod close;
mod congestion;
mod connection;
mod cookie;
mod cubic;
mod delayed_ack;
mod emit;
mod handshake;
mod hystart;
mod input;
mod keepalive;
mod listener;
mod migrate;
mod output;
mod pacing;
mod path;
mod probe;
mod rack;
mod reassembly;
mod receive;
mod recovery;
mod rtt;
mod scoreboard;
mod table;
mod timeout;
mod timers;
mod timestamps;
mod undo;
mod window;

pub(crate) use connection::{Connection, Custody};
pub(crate) use listener::Listeners;
pub(crate) use reassembly::Run;
pub(crate) use scoreboard::Sent;
pub(crate) use table::Table;
