//! Datagrams that reach both a ring and the shadow.
//!
//! A ring and the shadow's filter cannot be changed at one instant. So that no datagram falls between
//! them, both take a flow for a moment, and the ring's copies of what the shadow has are then dropped.

use std::io::IoSliceMut;
use std::net::SocketAddr;

use libc::{SO_PEEK_OFF, SOL_SOCKET};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, recvfrom};
use xlio_host::{Shadow, canonical};
use xlio_netstack::{Datagram, RecvMode, UdpId, UdpStack};

use crate::interface::SocketEngine;

/// How many of the shadow's latest datagrams are compared. Each peek walks the queue from its start.
const MAX_PEEKED: usize = 1024;

/// The senders and payloads that wait in a shadow. It is asked only when there is something to compare.
pub(super) struct Overlap<'a> {
    shadow: Shadow<'a>,
    queued: Option<Vec<(SocketAddr, Vec<u8>)>>,
}

impl<'a> Overlap<'a> {
    pub(super) fn new(shadow: Shadow<'a>) -> Self {
        let queued = None;
        Self { shadow, queued }
    }

    /// Whether the shadow has this datagram too. Each of the shadow's answers for one.
    pub(super) fn is_copy(&mut self, datagram: &Datagram, payload: &[u8]) -> bool {
        let queued = self
            .queued
            .get_or_insert_with(|| peek_latest(self.shadow, payload.len()));
        let is_sender =
            |it: SocketAddr| (it.ip(), it.port()) == (datagram.source.ip(), datagram.source.port());
        let index =
            (queued.iter()).position(|(source, bytes)| is_sender(*source) && bytes == payload);
        index.map(|index| queued.swap_remove(index)).is_some()
    }
}

/// `len` is a guess at their usual length.
fn peek_latest(shadow: Shadow<'_>, len: usize) -> Vec<(SocketAddr, Vec<u8>)> {
    // A peek would take a pending error from the program.
    let mut set = [PollFd::new(&shadow, PollFlags::IN)];
    let _ = poll(&mut set, Some(&Timespec::default()));
    if set[0].revents() != PollFlags::IN {
        return Vec::new();
    }
    let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
    let seek = |offset: usize| {
        shadow
            .set(SOL_SOCKET, SO_PEEK_OFF, &(offset as i32))
            .is_ok()
    };
    // Linux does not say how many bytes there are, so a binary search finds the last.
    let last = (0..30).rev().fold(0, |known, bit| {
        let offset = known | 1 << bit;
        let is_there = seek(offset) && recvfrom(shadow, &mut [0; 1], flags).is_ok();
        if is_there { offset } else { known }
    });
    seek(last.saturating_sub(len * MAX_PEEKED / 2));
    let mut buffer = vec![0; 1 << 16];
    let peek = || {
        let (len, _, source) = recvfrom(shadow, &mut buffer[..], flags).ok()?;
        Some((canonical(source?.try_into().ok()?), buffer[..len].to_vec()))
    };
    let queued = std::iter::from_fn(peek).take(MAX_PEEKED).collect();
    let _ = shadow.set(SOL_SOCKET, SO_PEEK_OFF, &-1);
    queued
}

/// The next datagram of an engine's queue, with its payload.
pub(super) fn next(
    engine: &mut SocketEngine,
    id: UdpId,
    mode: RecvMode,
) -> Option<(Datagram, Vec<u8>)> {
    let mut payload = vec![0; engine.stack().udp_pending(id)?];
    let datagram = (engine.stack_mut()).udp_recv(id, &mut [IoSliceMut::new(&mut payload)], mode)?;
    Some((datagram, payload))
}
