//! The connections of a process that has died.
//!
//! Linux would deliver what the process had written and then end the stream, or reset the
//! connection if something was left unread. We rebuild each one in the kernel from its
//! [checkpoint](crate::checkpoint), hear from its peer which of the two is due, and close it.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use libc::SOL_SOCKET;
use xlio_netstack::TcpSnapshot;

use crate::inject::{self, SYN, Segment};
use crate::repair::{self, Ends};
use crate::{Routes, Shadow, TakeoverNotice};

/// The process's rings must be gone before the kernel can see the peers' answers.
const RING_CLOSING: Duration = Duration::from_millis(50);
/// Probes can be lost, and Linux answers one in 500 ms (`tcp_invalid_ratelimit`).
const PROBE_PAUSE: Duration = Duration::from_millis(520);
const PROBES: u32 = 4;
/// Detaching a native XDP program resets many drivers, and their links take seconds to come back.
const LINK_RESET: Duration = Duration::from_secs(30);
const POLL_PAUSE: Duration = Duration::from_millis(1);

/// A connection that is live in the kernel again, and has yet to hear from its peer.
struct Orphan {
    socket: OwnedFd,
    ends: Ends,
    /// The sequence number of the first byte that the program had not read.
    unread: u32,
}

/// A connection of the dead process, with its state if that is known.
pub(super) struct Remains {
    pub(super) socket: OwnedFd,
    pub(super) ends: Ends,
    pub(super) snapshot: Option<TcpSnapshot>,
}

pub(super) fn run(remains: impl Iterator<Item = Remains>, interfaces: &[String]) {
    std::thread::sleep(RING_CLOSING);
    let (mut orphans, mut lost) = (Vec::new(), Vec::new());
    let _notice = TakeoverNotice::post();
    for connection in remains {
        let Remains { socket, ends, .. } = connection;
        let shadow = Shadow(socket.as_fd());
        match connection.snapshot.and_then(|it| rebuild(shadow, &it)) {
            Some(unread) => orphans.push(Orphan {
                socket,
                ends,
                unread,
            }),
            None => {
                repair::abandon(shadow);
                lost.push(ends);
            }
        }
    }
    let (died, mut probes) = (Instant::now(), 0);
    while probes < PROBES && !(orphans.is_empty() && lost.is_empty()) {
        if died.elapsed() > LINK_RESET || !is_any_resetting(interfaces) {
            probes += 1;
        }
        lost.iter().for_each(provoke_reset);
        let start = Instant::now();
        while start.elapsed() < PROBE_PAUSE && !(orphans.is_empty() && lost.is_empty()) {
            std::thread::sleep(if orphans.is_empty() {
                PROBE_PAUSE
            } else {
                POLL_PAUSE
            });
            for orphan in orphans.extract_if(.., |orphan| orphan.has_heard()) {
                lost.extend(orphan.close().inspect(provoke_reset));
            }
        }
        orphans
            .iter()
            .for_each(|orphan| _ = repair::probe(Shadow(orphan.socket.as_fd())));
    }
}

/// Whether an interface that was named with `:xdp` has no carrier, so that probes are lost.
fn is_any_resetting(interfaces: &[String]) -> bool {
    let mut names = interfaces
        .iter()
        .filter_map(|name| name.strip_suffix(":xdp"));
    names.any(|name| {
        (Routes::open().and_then(|routes| routes.link(name))).is_ok_and(|link| !link.running)
    })
}

/// Gives the sequence number of the first unread byte.
fn rebuild(shadow: Shadow<'_>, snapshot: &TcpSnapshot) -> Option<u32> {
    // Where the kernel was standing in, the process may have woken and written more.
    repair::silence(shadow).ok()?;
    // A server that is started again must get its port.
    let _ = shadow.set(SOL_SOCKET, libc::SO_REUSEADDR, &1);
    repair::restore(shadow, snapshot).ok()?;
    Some(snapshot.recv_seq)
}

impl Orphan {
    fn has_heard(&self) -> bool {
        !Shadow(self.socket.as_fd())
            .tcp_info()
            .is_ok_and(|info| info.segs_in == 0)
    }

    /// Gives its addresses if its peer is due a reset.
    fn close(self) -> Option<Ends> {
        let shadow = Shadow(self.socket.as_fd());
        // One more may be the peer's FIN.
        let has_unread =
            repair::peer_sequence(shadow).is_ok_and(|seq| seq.wrapping_sub(self.unread) as i32 > 1);
        has_unread.then(|| {
            repair::abandon(shadow);
            self.ends
        })
    }
}

/// We do not know the number that a reset must carry. A SYN provokes a challenge ACK (RFC 5961
/// section 4.2), which the kernel answers with a reset that has the right one.
pub(super) fn provoke_reset(ends: &Ends) {
    let syn = Segment {
        flags: SYN,
        ..Segment::default()
    };
    let _ = inject::segment(ends.local, ends.remote, &syn);
}
