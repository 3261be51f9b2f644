//! Giving a connection back to the kernel.

use std::io;

use libc::{IPPROTO_TCP, SOL_SOCKET};
use rustix::net::{SendFlags, Shutdown};
use xlio_netstack::{TcpSnapshot, TcpState};

use super::guard::Guard;
use super::progress::Progress;
use super::room::Room;
use super::{
    Ends, NO_QUEUE, RECV_QUEUE, REPAIR_OFF, REPAIR_OFF_WITHOUT_PROBE, REPAIR_ON, RepairWindow,
    SEND_QUEUE, abandon, in_repair_mode, reconnect, select, silence, source_route,
};
use crate::error::Step;
use crate::inject::{self, ACK, FIN, RST, Segment};
use crate::{Error, IfNoRoute, Rebuilding, Severity, Shadow, filter};

// TCP option kinds (RFC 9293 section 3.2, RFC 7323, RFC 2018).
const MSS: u32 = 2;
const WINDOW_SCALE: u32 = 3;
const SACK_PERMITTED: u32 = 4;
const TIMESTAMPS: u32 = 8;

/// Makes a parked socket the live connection that `snapshot` describes: [`rebuild`] and [`resume`].
pub fn restore(shadow: Shadow<'_>, snapshot: &TcpSnapshot) -> Result<(), Error> {
    rebuild(shadow, snapshot, Rebuilding::FORCED)?;
    resume(shadow, snapshot)
}

/// Gives a parked socket the numbers and queues of `snapshot`. It stays parked.
///
/// The addresses are the socket's own, whatever the snapshot says. Unless the error is
/// [`Severity::Lost`], a failure changes nothing. `SO_REUSEADDR` is kept if it was set after parking.
pub fn rebuild(shadow: Shadow<'_>, snapshot: &TcpSnapshot, how: Rebuilding) -> Result<(), Error> {
    let ends = Ends::of(shadow).map_err(|error| error.graded(Severity::Lost))?;
    let reuse = has_reuse_address(shadow);
    let guard = Guard::prepare(shadow, ends, how.if_no_route)?;
    let has_route = guard.has_route;
    let reconnect = || {
        guard.during(how.is_exposed, || {
            reconnect(shadow, ends, snapshot, has_route)
        })
    };
    replace_state(shadow, snapshot, reuse, reconnect)
}

/// Like [`rebuild`], for a socket that has been live beside the stack from which `snapshot` comes.
/// Gives their joint state, to [`resume`] with.
pub(crate) fn rejoin(
    shadow: Shadow<'_>,
    ends: Ends,
    snapshot: TcpSnapshot,
    if_no_route: IfNoRoute,
) -> Result<TcpSnapshot, Error> {
    let reuse = has_reuse_address(shadow);
    let guard = Guard::prepare(shadow, ends, if_no_route)?;
    let has_route = guard.has_route;
    let progress = (silence(shadow).and_then(|()| Progress::read(shadow)))
        .step("reading what the kernel did for the stopped process")
        .map_err(|error| lose(shadow, error))?;
    let syn = progress.end_of_time_wait();
    let contradiction = || Error::new(Severity::Lost, "the kernel's state contradicts the stack's");
    let joint = (progress.join(snapshot)).ok_or_else(|| lose(shadow, contradiction()))?;
    let reconnect = || {
        guard.during(true, || {
            let via = source_route::destination(ends, has_route);
            syn.map(|syn| inject::segment_via(ends.remote, ends.local, via, &syn));
            reconnect(shadow, ends, &joint, has_route)
        })
    };
    replace_state(shadow, &joint, reuse, reconnect)?;
    Ok(joint)
}

/// Adds to a live socket's send queue what `snapshot` has beyond it. All of that counts as sent.
pub(crate) fn extend(shadow: Shadow<'_>, snapshot: &TcpSnapshot) -> io::Result<()> {
    let _room = Room::make(
        shadow,
        shadow.unacknowledged()? + snapshot.send_queue.len(),
        0,
    );
    in_repair_mode(shadow, REPAIR_OFF_WITHOUT_PROBE, || {
        select(shadow, SEND_QUEUE)?;
        let write_seq: u32 = shadow.get(IPPROTO_TCP, libc::TCP_QUEUE_SEQ)?;
        let known = write_seq.wrapping_sub(snapshot.send_seq) as usize;
        // Beyond the end, it has the FIN already.
        if let Some(rest) = snapshot.send_queue.get(known..) {
            // A write to a socket that was reset would take its error.
            shadow.remote()?;
            write(shadow, rest)?;
            if snapshot.fin_sent {
                rustix::net::shutdown(shadow, Shutdown::Write)?;
            }
        }
        Ok(())
    })
}

fn replace_state(
    shadow: Shadow<'_>,
    snapshot: &TcpSnapshot,
    reuse: bool,
    reconnect: impl FnOnce() -> Result<(), Error>,
) -> Result<(), Error> {
    let room = make_room(shadow, snapshot);
    let rebuilt = reconnect().and_then(|()| refill(shadow, snapshot));
    drop(room);
    if reuse {
        let _ = shadow.set(SOL_SOCKET, libc::SO_REUSEADDR, &1);
    }
    rebuilt.map_err(|error| lose(shadow, error))
}

/// Lets a socket that was [rebuilt](rebuild) from `snapshot` send and receive.
pub fn resume(shadow: Shadow<'_>, snapshot: &TcpSnapshot) -> Result<(), Error> {
    let ends = Ends::of(shadow).map_err(|error| error.graded(Severity::Lost))?;
    let reuse = has_reuse_address(shadow);
    // It is in that mode already. This fails in a process that lacks the privilege.
    shadow
        .set(IPPROTO_TCP, libc::TCP_REPAIR, &REPAIR_ON)
        .step("TCP_REPAIR")?;
    let has_queues = !(snapshot.send_queue.is_empty() && snapshot.recv_queue.is_empty());
    let room = has_queues.then(|| make_room(shadow, snapshot));
    let resumed = leave_repair_mode(shadow, ends, snapshot, reuse).step("resuming");
    drop(room);
    resumed.map_err(|error| lose(shadow, error))
}

/// Repair mode's own value is 2.
fn has_reuse_address(shadow: Shadow<'_>) -> bool {
    shadow.int(SOL_SOCKET, libc::SO_REUSEADDR).ok() == Some(1)
}

fn make_room<'a>(shadow: Shadow<'a>, snapshot: &TcpSnapshot) -> Room<'a> {
    let receive = snapshot.recv_queue.len() + snapshot.rcv_wnd as usize;
    Room::make(shadow, snapshot.send_queue.len(), receive)
}

fn lose(shadow: Shadow<'_>, error: Error) -> Error {
    abandon(shadow);
    error.graded(Severity::Lost)
}

fn refill(shadow: Shadow<'_>, snapshot: &TcpSnapshot) -> Result<(), Error> {
    let (peer_shift, our_shift) = snapshot.window_scale.unwrap_or_default();
    let mut options = vec![
        [MSS, snapshot.mss.into()],
        [
            WINDOW_SCALE,
            u32::from(our_shift) << 16 | u32::from(peer_shift),
        ],
    ];
    options.extend(snapshot.sack.then_some([SACK_PERMITTED, 0]));
    options.extend(snapshot.timestamp.map(|_| [TIMESTAMPS, 0]));
    shadow
        .set(IPPROTO_TCP, libc::TCP_REPAIR_OPTIONS, &options[..])
        .step("TCP_REPAIR_OPTIONS")?;
    if let Some(timestamp) = snapshot.timestamp {
        // An odd value would switch the clock to microseconds.
        shadow
            .set(
                IPPROTO_TCP,
                libc::TCP_TIMESTAMP,
                &(timestamp.wrapping_add(1) & !1),
            )
            .step("TCP_TIMESTAMP")?;
    }

    select(shadow, RECV_QUEUE)
        .and_then(|()| write(shadow, &snapshot.recv_queue))
        .step("restoring unread data")?;
    // The kernel has yet to see the peer's FIN, and refuses numbers beyond what it has received.
    let rcv_nxt = received_end(snapshot);
    let not_after = |seq: u32| {
        if (seq.wrapping_sub(rcv_nxt) as i32) > 0 {
            rcv_nxt
        } else {
            seq
        }
    };
    let window = RepairWindow {
        snd_wl1: not_after(snapshot.snd_wl1),
        snd_wnd: snapshot.snd_wnd,
        max_window: snapshot.max_window.max(snapshot.snd_wnd),
        rcv_wnd: snapshot.rcv_wnd,
        rcv_wup: not_after(snapshot.rcv_wup),
    };
    shadow
        .set(IPPROTO_TCP, libc::TCP_REPAIR_WINDOW, &window)
        .step("TCP_REPAIR_WINDOW")?;

    // With the send queue selected, the kernel counts what is written as sent.
    let (sent, _) = outgoing(snapshot);
    select(shadow, SEND_QUEUE)
        .and_then(|()| write(shadow, sent))
        .step("restoring unacknowledged data")?;
    if snapshot.fin_sent {
        rustix::net::shutdown(shadow, Shutdown::Write).step("restoring the FIN")?;
    }
    select(shadow, NO_QUEUE).step("TCP_REPAIR_QUEUE")
}

fn leave_repair_mode(
    shadow: Shadow<'_>,
    ends: Ends,
    snapshot: &TcpSnapshot,
    reuse: bool,
) -> io::Result<()> {
    use TcpState::{CloseWait, Closed, Closing, FinWait1, FinWait2, LastAck, TimeWait};
    let (_, unsent) = outgoing(snapshot);
    let via = source_route::destination(ends, source_route::has_cached_route(shadow, ends));
    let play =
        |segment: &Segment<'_>| _ = inject::segment_via(ends.remote, ends.local, via, segment);
    filter::detach(shadow);
    // A probe carries any ACK that we owe, and prompts the peer to repeat any that was lost in the move.
    let at_rest = snapshot.state == TcpState::Established
        && snapshot.send_queue.is_empty()
        && snapshot.rcv_wup == received_end(snapshot)
        && snapshot.rcv_wnd.min(snapshot.snd_wnd) >= snapshot.mss.into();
    let off = if at_rest || snapshot.fin_received || snapshot.state == Closed {
        REPAIR_OFF_WITHOUT_PROBE
    } else {
        REPAIR_OFF
    };
    shadow.set(IPPROTO_TCP, libc::TCP_REPAIR, &off)?;
    // The segments below may start TIME-WAIT, which copies this option and holds the port by it.
    let _ = shadow.set(SOL_SOCKET, libc::SO_REUSEADDR, &i32::from(reuse));
    let write_shut = matches!(snapshot.state, FinWait1 | Closing | LastAck);
    let queued = write(shadow, unsent).and_then(|()| match write_shut && !snapshot.fin_sent {
        true => Ok(rustix::net::shutdown(shadow, Shutdown::Write)?),
        false => Ok(()),
    });
    // The connection is live, so the peer may have reset it already; that is not our failure.
    if queued.is_err() && shadow.tcp_info()?.state != Closed as u8 {
        return queued;
    }

    // Repair can only build ESTABLISHED. What the peer did since is played to the kernel again.
    let fin_acked = snapshot.fin_sent && matches!(snapshot.state, FinWait2 | TimeWait);
    let mut segment = Segment {
        seq: received_end(snapshot),
        ack: snapshot.send_seq.wrapping_add(fin_acked.into()),
        flags: if snapshot.fin_received {
            ACK | FIN
        } else {
            ACK
        },
        window: (snapshot.snd_wnd >> snapshot.window_scale.map_or(0, |(peer, _)| peer.min(14)))
            .min(65_535) as u16,
        ..Segment::default()
    };
    // The peer discards our probe as an old segment, and with it the window that it opens. One that has
    // used its window up would wait for its persist timer, so a probe in its name draws a true ACK.
    let used = received_end(snapshot).wrapping_sub(snapshot.rcv_wup);
    let is_peer_stopped = snapshot.rcv_wnd.saturating_sub(used) < 2 * u32::from(snapshot.mss);
    if is_peer_stopped && !snapshot.fin_received && snapshot.state != Closed {
        let seq = snapshot.rcv_wup.wrapping_sub(1);
        play(&Segment { seq, ..segment });
    }
    if snapshot.fin_received || fin_acked {
        play(&segment);
    }
    if let Some((pointer, text)) = &snapshot.urgent {
        let urgent = Segment {
            urgent_pointer: *pointer,
            payload: text,
            ..segment
        };
        play(&urgent);
        if snapshot.state == Closed {
            // The kernel believes this reset if it took the text, and the next if it did not.
            let (seq, flags) = (segment.seq.wrapping_add(text.len() as u32), RST);
            play(&Segment {
                seq,
                flags,
                ..segment
            });
        }
    }
    if snapshot.state == Closed {
        segment.seq = segment.seq.wrapping_add(snapshot.fin_received.into());
        segment.flags = RST;
        play(&segment);
    }

    // With loopback down or firewalled, nothing arrived.
    let state = shadow.tcp_info()?.state;
    if snapshot.state == Closed && state != Closed as u8 {
        return Err(io::Error::other(
            "the kernel did not take the reset; is the loopback interface up?",
        ));
    }
    let fin_taken = [CloseWait, Closing, LastAck, Closed]
        .iter()
        .any(|&after| after as u8 == state);
    if snapshot.read_shutdown || (snapshot.fin_received && !fin_taken) {
        let _ = rustix::net::shutdown(shadow, Shutdown::Read);
    }
    if snapshot.state == Closed && snapshot.error.is_none() {
        let _ = shadow.int(SOL_SOCKET, libc::SO_ERROR);
    }
    Ok(())
}

/// The send queue's bytes that have been sent, and the rest.
fn outgoing(snapshot: &TcpSnapshot) -> (&[u8], &[u8]) {
    match snapshot.state {
        TcpState::Closed => (&[], &[]),
        _ => snapshot
            .send_queue
            .split_at(snapshot.sent.min(snapshot.send_queue.len())),
    }
}

fn received_end(snapshot: &TcpSnapshot) -> u32 {
    snapshot
        .recv_seq
        .wrapping_add(snapshot.recv_queue.len() as u32)
}

fn write(shadow: Shadow<'_>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes =
            &bytes[rustix::net::send(shadow, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?..];
    }
    Ok(())
}
