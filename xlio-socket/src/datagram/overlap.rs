//! Datagrams that reach both a ring and the shadow.
//!
//! A ring and the shadow's filter cannot be changed at one instant. So that no datagram falls between
//! them, both take a flow for a moment, and the ring's copies of what the shadow has are then dropped.
//!
//! Senders repeat themselves, so equal bytes alone prove nothing. Only those of the shadow's datagrams
//! count that came while the ring was listening too. Where that is in doubt, both are kept.

use std::io::IoSliceMut;
use std::net::SocketAddr;

use libc::{SO_PEEK_OFF, SOL_SOCKET};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, recvfrom};
use xlio_host::{Shadow, canonical};
use xlio_netstack::{Datagram, RecvMode, UdpId, UdpStack};

use crate::interface::SocketEngine;

/// How many datagrams one look at the shadow takes. Each peek walks the queue from its start.
const MAX_PEEKED: usize = 256;
/// Tries at emptying the ring between two arrivals.
const MAX_TRIES: usize = 8;
const PEEK: RecvFlags = RecvFlags::PEEK.union(RecvFlags::DONTWAIT);

/// Senders and payloads that wait in a shadow.
#[derive(Default)]
pub(super) struct Peeked(Vec<(SocketAddr, Vec<u8>)>);

impl Peeked {
    /// Whether the shadow has this datagram too. Each of the shadow's answers for one.
    pub(super) fn is_copy(&mut self, datagram: &Datagram, payload: &[u8]) -> bool {
        let is_sender =
            |it: SocketAddr| (it.ip(), it.port()) == (datagram.source.ip(), datagram.source.port());
        let index =
            (self.0.iter()).position(|(source, bytes)| is_sender(*source) && bytes == payload);
        index.map(|index| self.0.swap_remove(index)).is_some()
    }
}

/// Peeks at each datagram that comes to a shadow from now on, once.
pub(super) struct Arrivals<'a>(Shadow<'a>);

impl<'a> Arrivals<'a> {
    /// `None` if the shadow has an error, which a peek would take from the program.
    pub(super) fn from_now(shadow: Shadow<'a>) -> Option<Self> {
        let arrivals = Self(shadow);
        if !arrivals.has_datagrams()? {
            return arrivals.seek(0).then_some(arrivals);
        }
        // Linux does not say how many bytes there are, so a binary search finds the last.
        let last = (0..30).rev().fold(0, |known, bit| {
            let offset = known | 1 << bit;
            let is_there = arrivals.seek(offset) && recvfrom(shadow, &mut [0; 1], PEEK).is_ok();
            if is_there { offset } else { known }
        });
        arrivals.seek(last);
        (arrivals.peek().0.len() < MAX_PEEKED).then_some(arrivals)
    }

    fn has_datagrams(&self) -> Option<bool> {
        let mut set = [PollFd::new(&self.0, PollFlags::IN)];
        poll(&mut set, Some(&Timespec::default())).ok()?;
        let events = set[0].revents();
        (!events.contains(PollFlags::ERR)).then(|| events.contains(PollFlags::IN))
    }

    fn seek(&self, offset: i32) -> bool {
        self.0.set(SOL_SOCKET, SO_PEEK_OFF, &offset).is_ok()
    }

    /// Those that have come since the last call.
    pub(super) fn peek(&self) -> Peeked {
        if self.has_datagrams() != Some(true) {
            return Peeked::default();
        }
        let mut buffer = vec![0; 1 << 16];
        let peek = || {
            let (len, _, source) = recvfrom(self.0, &mut buffer[..], PEEK).ok()?;
            Some((canonical(source?.try_into().ok()?), buffer[..len].to_vec()))
        };
        Peeked(std::iter::from_fn(peek).take(MAX_PEEKED).collect())
    }

    /// Runs `empty_ring` until nothing comes to the shadow meanwhile, and gives what came before its
    /// last run. The ring has then given up exactly those, of all that both have had.
    pub(super) fn level_with_ring(&self, mut empty_ring: impl FnMut()) -> Peeked {
        let (mut before, mut during) = (Peeked::default(), self.peek());
        for _ in 0..MAX_TRIES {
            before.0.append(&mut during.0);
            empty_ring();
            during = self.peek();
            if during.0.is_empty() {
                break;
            }
        }
        before
    }
}

impl Drop for Arrivals<'_> {
    fn drop(&mut self) {
        self.seek(-1);
    }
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
