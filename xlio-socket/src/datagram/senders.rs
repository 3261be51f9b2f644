//! Finding answers that the kernel would have translated (NAT), which the ring sees as they came.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use xlio_netstack::Instant;
use xlio_ring::Transport;

use crate::{Reason, Runtime, clock, lock};

const MAX_SENDERS: usize = 4096;
/// Asking the kernel is slow, so a socket with ever new senders asks about a sample of them.
const INTERVAL: Duration = Duration::from_millis(2);
const BURST: u32 = 32;

#[derive(Default)]
pub(super) struct Senders {
    last: Option<SocketAddr>,
    vetted: BTreeSet<SocketAddr>,
    /// When the questions so far would have been paid for, at one an interval.
    paid: Instant,
    /// Why the socket must go to the kernel, which translates what is redelivered to it.
    pub(super) refusal: Option<Reason>,
}

impl Senders {
    /// Whether a datagram may go to the program as it is.
    #[inline]
    pub(super) fn admit(&mut self, runtime: &Runtime, from: SocketAddr, to: SocketAddr) -> bool {
        if self.last != Some(from) && !to.ip().is_multicast() {
            self.vet(runtime, from, to);
        }
        self.refusal.is_none()
    }

    fn vet(&mut self, runtime: &Runtime, from: SocketAddr, to: SocketAddr) {
        if !self.vetted.contains(&from) {
            let now = clock::now();
            if clock::between(now, self.paid) > INTERVAL * BURST {
                return;
            }
            self.paid = clock::after(self.paid.max(now), INTERVAL);
            if let Err(error) = lock(&runtime.agent).vet(Transport::Udp, from, to) {
                self.refusal = Some(error.into());
            }
            if self.vetted.len() >= MAX_SENDERS {
                self.vetted.clear();
            }
            self.vetted.insert(from);
        }
        self.last = Some(from);
    }
}
