//! Taking a connection from the kernel.

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use libc::{IPPROTO_TCP, SOL_SOCKET};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use xlio_netstack::{TcpSnapshot, TcpState};

use super::guard::Guard;
use super::{
    Ends, NO_QUEUE, RECV_QUEUE, REPAIR_OFF_WITHOUT_PROBE, REPAIR_ON, RepairWindow, SEND_QUEUE,
    reconnect, select,
};
use crate::error::Step;
use crate::{Error, IfNoRoute, Severity, Shadow, canonical, filter, spare};

// `tcpi_options`, from linux/tcp.h.
const TIMESTAMPS: u8 = 1;
const SACK: u8 = 2;
const WINDOW_SCALE: u8 = 4;
const ECN: u8 = 8;
const MICROSECOND_TIMESTAMPS: u8 = 64;

/// The kernel's first buffer may start this far before the first unacknowledged byte.
const LARGEST_BUFFER: usize = 512 << 10;

/// Unread data does nothing in a parked socket but hold memory.
const MAX_LEFT_UNREAD: usize = 16 << 10;

/// Parks an established connection and describes it.
///
/// The caller turns `SO_KEEPALIVE` off first. Repair mode overwrites `SO_REUSEADDR`.
pub fn park(shadow: Shadow<'_>) -> Result<TcpSnapshot, Error> {
    park_behind(shadow, Ends::of(shadow)?, None)
}

/// The same with an eBPF `program` that drops everything, which saves the kernel compiling a filter.
pub(crate) fn park_behind(
    shadow: Shadow<'_>,
    ends: Ends,
    program: Option<RawFd>,
) -> Result<TcpSnapshot, Error> {
    spare::reserve().step("reserving descriptors for its hand-back")?;
    if program.is_none_or(|it| shadow.set(SOL_SOCKET, libc::SO_ATTACH_BPF, &it).is_err()) {
        filter::drop_all(shadow).step("attaching a filter")?;
    }
    // A delayed ACK must not go out once we have moved on.
    let _ = shadow.set(IPPROTO_TCP, libc::TCP_QUICKACK, &1);
    let parked = refuse_urgent(shadow)
        .and_then(|()| {
            shadow
                .set(IPPROTO_TCP, libc::TCP_REPAIR, &REPAIR_ON)
                .step("TCP_REPAIR")
        })
        .and_then(|()| take_state(shadow, ends));
    if parked.is_err() {
        let _ = select(shadow, NO_QUEUE);
        let _ = shadow.set(IPPROTO_TCP, libc::TCP_REPAIR, &REPAIR_OFF_WITHOUT_PROBE);
        filter::detach(shadow);
    }
    parked
}

/// Reading a queue stops at the urgent mark.
fn refuse_urgent(shadow: Shadow<'_>) -> Result<(), Error> {
    let flags = RecvFlags::OOB | RecvFlags::PEEK | RecvFlags::DONTWAIT;
    let none = rustix::net::recv(shadow, &mut [0; 1], flags) == Err(Errno::INVAL);
    if none && !shadow.flag(SOL_SOCKET, libc::SO_OOBINLINE) {
        Ok(())
    } else {
        Err(Error::new(Severity::Never, "it carries urgent data"))
    }
}

fn take_state(shadow: Shadow<'_>, ends: Ends) -> Result<TcpSnapshot, Error> {
    // Preparing the guard also shows that the way back is open.
    let guard = Guard::prepare(shadow, ends, IfNoRoute::Refuse)?;
    let snapshot = describe(shadow, ends)?;
    // Unacknowledged data would be sent again until the kernel timed out.
    if !snapshot.send_queue.is_empty() || snapshot.recv_queue.len() > MAX_LEFT_UNREAD {
        guard
            .during(true, || reconnect(shadow, ends, &snapshot, true))
            .map_err(|error| error.graded(Severity::Lost))?;
    }
    select(shadow, NO_QUEUE).step("TCP_REPAIR_QUEUE")?;
    Ok(snapshot)
}

fn describe(shadow: Shadow<'_>, ends: Ends) -> Result<TcpSnapshot, Error> {
    // A segment that passed the filter's place before it was attached may still be on its way in.
    for _ in 0..4 {
        let before = shadow.tcp_info().step("TCP_INFO")?;
        if before.state != TcpState::Established as u8 {
            return Err(Error::new(Severity::Never, "it is closing"));
        }
        if before.options & MICROSECOND_TIMESTAMPS != 0 {
            return Err(Error::new(
                Severity::Never,
                "it uses microsecond timestamps",
            ));
        }
        if before.options & ECN != 0 && has_accurate_ecn(shadow) {
            return Err(Error::new(Severity::Never, "it uses Accurate ECN"));
        }
        let mut snapshot = queues(shadow, ends).step("reading its queues")?;
        let window: RepairWindow = shadow
            .get(IPPROTO_TCP, libc::TCP_REPAIR_WINDOW)
            .step("TCP_REPAIR_WINDOW")?;
        let info = shadow.tcp_info().step("TCP_INFO")?;
        if (
            info.segs_in,
            info.state,
            info.bytes_acked,
            info.bytes_received,
        ) != (
            before.segs_in,
            before.state,
            before.bytes_acked,
            before.bytes_received,
        ) {
            continue;
        }
        snapshot.snd_wl1 = window.snd_wl1;
        snapshot.snd_wnd = window.snd_wnd;
        snapshot.max_window = window.max_window;
        snapshot.rcv_wnd = window.rcv_wnd;
        snapshot.rcv_wup = window.rcv_wup;
        // In repair mode this is the peer's option, not the current segment size.
        snapshot.mss = shadow
            .int(IPPROTO_TCP, libc::TCP_MAXSEG)
            .step("TCP_MAXSEG")? as u16;
        snapshot.window_scale =
            (info.options & WINDOW_SCALE != 0).then_some((info.wscale & 15, info.wscale >> 4));
        snapshot.sack = info.options & SACK != 0;
        snapshot.ecn = info.options & ECN != 0;
        if info.options & TIMESTAMPS != 0 {
            // The kernel clears the lowest bit, and our clock must not be behind what it sent.
            snapshot.timestamp = Some(
                shadow
                    .get::<u32>(IPPROTO_TCP, libc::TCP_TIMESTAMP)
                    .step("TCP_TIMESTAMP")?
                    | 1,
            );
        }
        let micros = |value: u32| Duration::from_micros(value.into());
        snapshot.rtt = (info.rtt != 0).then(|| (micros(info.rtt), micros(info.rttvar)));
        snapshot.cwnd = info.snd_cwnd.saturating_mul(info.snd_mss);
        snapshot.data_segments_in = info.data_segs_in;
        return Ok(snapshot);
    }
    Err(Error::new(Severity::Later, "it did not come to rest"))
}

/// Accurate ECN counts marks in the flags that RFC 3168 reads as a call to slow down.
fn has_accurate_ecn(shadow: Shadow<'_>) -> bool {
    // The word at byte 276 of `tcp_info` has `tcpi_ecn_mode`, where 1 is RFC 3168, and fields that
    // only Accurate ECN sets. Kernels without it leave the word 0.
    shadow
        .get::<[u32; 70]>(IPPROTO_TCP, libc::TCP_INFO)
        .is_ok_and(|words| words[69] > 1)
}

fn queues(shadow: Shadow<'_>, ends: Ends) -> io::Result<TcpSnapshot> {
    // While the send queue is selected the kernel's timers send no new data.
    select(shadow, SEND_QUEUE)?;
    let unsent = shadow.queue_len(libc::SIOCOUTQNSD)?;
    let (send_seq, send_queue) = peek(shadow, shadow.unacknowledged()?, LARGEST_BUFFER)?;
    select(shadow, RECV_QUEUE)?;
    let received = peek(shadow, shadow.queue_len(libc::FIONREAD)?, 0);
    select(shadow, SEND_QUEUE)?;
    let (recv_seq, recv_queue) = received?;
    // Pacing may have let some out while the receive queue was selected.
    let unsent = unsent.min(shadow.queue_len(libc::SIOCOUTQNSD)?);

    let mut snapshot = TcpSnapshot::new(
        canonical(ends.local),
        canonical(ends.remote),
        send_seq,
        recv_seq,
    );
    snapshot.sent = send_queue.len().saturating_sub(unsent);
    snapshot.send_queue = send_queue;
    snapshot.recv_queue = recv_queue;
    Ok(snapshot)
}

/// The last `len` bytes of the selected queue, and the sequence number of the first.
fn peek(shadow: Shadow<'_>, len: usize, slack: usize) -> io::Result<(u32, Vec<u8>)> {
    let end: u32 = shadow.get(IPPROTO_TCP, libc::TCP_QUEUE_SEQ)?;
    let mut bytes = Vec::new();
    if len > 0 {
        bytes.reserve_exact(len + slack);
        rustix::net::recv(
            shadow,
            rustix::buffer::spare_capacity(&mut bytes),
            RecvFlags::PEEK | RecvFlags::DONTWAIT,
        )?;
        let extra = bytes
            .len()
            .checked_sub(len)
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        bytes.drain(..extra);
    }
    Ok((end.wrapping_sub(len as u32), bytes))
}
