//! Moving a TCP connection out of the kernel and back with `TCP_REPAIR`.
//!
//! Both need CAP_NET_ADMIN and CAP_NET_RAW. In between the kernel's socket is *parked*: connected,
//! so that it holds the addresses, and filtered, with nothing to send, so that it says nothing.

mod guard;
mod park;
mod progress;
mod restore;
mod room;
mod source_route;

use std::io;
use std::net::SocketAddr;

use libc::{IPPROTO_TCP, SOL_SOCKET, c_int};
use xlio_netstack::TcpSnapshot;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use park::park;
pub(crate) use park::park_behind;
pub(crate) use restore::{extend, rejoin};
pub use restore::{rebuild, restore, resume};
pub use room::{Limits, Room};
pub(crate) use source_route::has_cached_route;

use crate::error::Step;
use crate::{Error, Shadow, filter};

// From linux/tcp.h.
const REPAIR_ON: c_int = 1;
const REPAIR_OFF: c_int = 0;
const REPAIR_OFF_WITHOUT_PROBE: c_int = -1;
const NO_QUEUE: c_int = 0;
const RECV_QUEUE: c_int = 1;
const SEND_QUEUE: c_int = 2;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RepairWindow {
    snd_wl1: u32,
    snd_wnd: u32,
    max_window: u32,
    rcv_wnd: u32,
    rcv_wup: u32,
}

/// A connection's two addresses, in its socket's own family.
#[derive(Clone, Copy)]
pub(crate) struct Ends {
    pub(crate) local: SocketAddr,
    pub(crate) remote: SocketAddr,
}

impl Ends {
    pub(crate) fn of(shadow: Shadow<'_>) -> Result<Self, Error> {
        Ok(Self {
            local: shadow.local().step("getsockname")?,
            remote: shadow.remote().step("getpeername")?,
        })
    }
}

fn select(shadow: Shadow<'_>, queue: c_int) -> io::Result<()> {
    shadow.set(IPPROTO_TCP, libc::TCP_REPAIR_QUEUE, &queue)
}

/// Empties a parked socket and connects it again, silently, at these sequence numbers.
fn reconnect(
    shadow: Shadow<'_>,
    ends: Ends,
    snapshot: &TcpSnapshot,
    has_route: bool,
) -> Result<(), Error> {
    /// The largest `TCP_MAXSEG` that the kernel accepts.
    const MAX_USER_MSS: i32 = 32_767;
    rustix::net::connect_unspec(shadow).step("disconnect")?;
    let _ = shadow.int(SOL_SOCKET, libc::SO_ERROR);
    // Entering repair mode lets it share its port, which `SO_REUSEADDR` may have undone since.
    shadow
        .set(IPPROTO_TCP, libc::TCP_REPAIR, &REPAIR_ON)
        .step("TCP_REPAIR")?;
    for (queue, seq) in [
        (SEND_QUEUE, snapshot.send_seq),
        (RECV_QUEUE, snapshot.recv_seq),
    ] {
        select(shadow, queue)
            .and_then(|()| shadow.set(IPPROTO_TCP, libc::TCP_QUEUE_SEQ, &seq))
            .step("TCP_QUEUE_SEQ")?;
    }
    select(shadow, NO_QUEUE).step("TCP_REPAIR_QUEUE")?;
    // The kernel sizes its segments when it connects, before it hears of the peer's option.
    // Disconnecting clears this, so it cannot be set earlier.
    let mss = i32::from(snapshot.mss).min(MAX_USER_MSS);
    let _ = shadow.set(IPPROTO_TCP, libc::TCP_MAXSEG, &mss);
    // The route may also have gone since it was looked up.
    let is_connected = has_route
        && bind(shadow, ends.local).is_ok()
        && rustix::net::connect(shadow, &ends.remote).is_ok();
    let connected = match is_connected {
        true => Ok(()),
        false => source_route::connect(shadow, ends).step("connect"),
    };
    let _ = shadow.set(IPPROTO_TCP, libc::TCP_MAXSEG, &0);
    connected
}

fn bind(shadow: Shadow<'_>, local: SocketAddr) -> io::Result<()> {
    match rustix::net::bind(shadow, &local) {
        // A port that the program chose itself stays bound.
        Err(rustix::io::Errno::INVAL) => Ok(()),
        result => Ok(result?),
    }
}

pub(crate) fn is_parked(shadow: Shadow<'_>) -> bool {
    shadow.flag(IPPROTO_TCP, libc::TCP_REPAIR)
}

/// Has a socket hear nothing, and end without a word.
pub(crate) fn silence(shadow: Shadow<'_>) -> io::Result<()> {
    filter::drop_all(shadow)?;
    shadow.set(IPPROTO_TCP, libc::TCP_REPAIR, &REPAIR_ON)
}

/// Parks a socket that was never connected, for a connection that lives in another stack.
///
/// `local` is for one that is not bound yet, and may be a listener's address.
pub fn park_unconnected(
    shadow: Shadow<'_>,
    local: Option<SocketAddr>,
    remote: SocketAddr,
) -> io::Result<()> {
    silence(shadow)?;
    local.map_or(Ok(()), |local| rustix::net::bind(shadow, &local))?;
    Ok(rustix::net::connect(shadow, &remote)?)
}

/// Has a live connection send a segment that its peer must acknowledge.
pub(crate) fn probe(shadow: Shadow<'_>) -> io::Result<()> {
    in_repair_mode(shadow, REPAIR_OFF, || Ok(()))
}

/// The sequence number of the last segment in which a live connection's peer gave its window.
pub(crate) fn peer_sequence(shadow: Shadow<'_>) -> io::Result<u32> {
    let window = || shadow.get::<RepairWindow>(IPPROTO_TCP, libc::TCP_REPAIR_WINDOW);
    Ok(in_repair_mode(shadow, REPAIR_OFF_WITHOUT_PROBE, window)?.snd_wl1)
}

fn in_repair_mode<T>(
    shadow: Shadow<'_>,
    off: c_int,
    task: impl FnOnce() -> io::Result<T>,
) -> io::Result<T> {
    // Leaving repair mode clears it.
    let reuse = shadow.int(SOL_SOCKET, libc::SO_REUSEADDR)?;
    shadow.set(IPPROTO_TCP, libc::TCP_REPAIR, &REPAIR_ON)?;
    let result = task();
    shadow.set(IPPROTO_TCP, libc::TCP_REPAIR, &off)?;
    shadow.set(SOL_SOCKET, libc::SO_REUSEADDR, &reuse)?;
    result
}

/// Ends a parked connection that cannot be restored, so that calls on it fail with an error.
pub fn abandon(shadow: Shadow<'_>) {
    let _ = rustix::net::connect_unspec(shadow);
    let _ = shadow.set(IPPROTO_TCP, libc::TCP_REPAIR, &REPAIR_OFF_WITHOUT_PROBE);
    filter::detach(shadow);
}
