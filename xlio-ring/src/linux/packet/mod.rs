//! The `packet` back end: a mapped AF_PACKET ring in, `sendmmsg` out.
//!
//! It needs nothing of the driver and never touches the link. The kernel copies each frame that the
//! [steering](super::steering) filter accepts into the ring, and we copy it on into the pool. Both
//! directions keep the kernel's checksum and segmentation offloads, through `virtio_net_hdr`.

pub(super) mod loopback;
pub(super) mod receiver;
pub(super) mod sender;
mod sockets;
mod vnet;

use std::io;
use std::os::fd::RawFd;

use super::sys::Fd;
use super::{OpenError, RingOptions, RingStats, Steering, interface};
use crate::{Capabilities, Flow, OwnedPool, Pool, Ring, RxPiece, TxError, TxFrame};
use loopback::Loopback;
use receiver::Receiver;
use sender::Sender;
pub use sockets::Sockets;

enum Transmitter {
    Device(Sender),
    Loopback(Loopback),
}

pub struct PacketRing {
    /// `None` when another process steers. Dropped first, so that flows return to the kernel.
    steering: Option<Steering>,
    rx: Receiver,
    tx: Transmitter,
    pool: OwnedPool,
    capabilities: Capabilities,
    stats: RingStats,
    /// A flush left frames behind.
    backlog: bool,
    ifindex: u32,
}

impl PacketRing {
    pub fn new(
        mut sockets: Sockets,
        steering: Option<Steering>,
        options: &RingOptions,
    ) -> Result<Self, OpenError> {
        Ok(Self {
            steering,
            rx: Receiver::new(sockets.rx, sockets.slots, sockets.loopback)?,
            tx: match sockets.loopback {
                true => Transmitter::Loopback(Loopback::new(sockets.tx, sockets.ifindex)),
                false => Transmitter::Device(Sender::new(sockets.tx.remove(0))),
            },
            pool: OwnedPool::new(options.pool_limit).with_huge_pages(options.huge_pages),
            capabilities: Capabilities {
                max_tso: if sockets.loopback { 0 } else { sender::MAX_TSO },
                max_tx_spans: sender::MAX_SPANS,
                max_rx_pieces: 1,
                rx_buffers: sockets.slots,
                exclusive: sockets.exclusive,
                ..Capabilities::default()
            },
            stats: RingStats::default(),
            backlog: false,
            ifindex: sockets.ifindex,
        })
    }

    pub fn steering(&self) -> Option<&Steering> {
        self.steering.as_ref()
    }

    pub fn descriptors(&self) -> Vec<RawFd> {
        let mut all = vec![self.rx.socket().raw()];
        match &self.tx {
            Transmitter::Device(sender) => all.push(sender.socket().raw()),
            Transmitter::Loopback(loopback) => all.extend(loopback.sockets().iter().map(Fd::raw)),
        }
        all.extend(self.steering.iter().flat_map(Steering::descriptors));
        all
    }

    /// Whether the socket is still bound: a new interface may have taken a deleted one's index.
    fn is_bound(&self) -> bool {
        rustix::net::getsockname(self.rx.socket()).is_ok_and(|address| {
            // SAFETY: it is an AF_PACKET socket's, and the kernel always writes this field.
            unsafe {
                (*address.as_ptr().cast::<libc::sockaddr_ll>()).sll_ifindex as u32 == self.ifindex
            }
        })
    }
}

impl Ring for PacketRing {
    #[inline]
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    #[inline]
    fn pool(&self) -> &Pool {
        &self.pool
    }

    #[inline]
    fn pool_mut(&mut self) -> &mut Pool {
        &mut self.pool
    }

    #[inline(never)]
    fn receive(&mut self, batch: &mut Vec<RxPiece>) {
        if self.backlog {
            self.flush();
        }
        if self.rx.is_ready() {
            self.rx.receive(&mut self.pool, batch, &mut self.stats);
        }
    }

    #[inline(never)]
    fn transmit(&mut self, frame: &TxFrame<'_>) -> Result<(), TxError> {
        let len = frame.check(&self.capabilities)?;
        match &mut self.tx {
            Transmitter::Device(sender) => sender.push(frame, len, &mut self.pool).or_else(|_| {
                sender.flush(&mut self.pool, &mut self.stats);
                self.backlog = !sender.is_empty();
                sender.push(frame, len, &mut self.pool)
            }),
            Transmitter::Loopback(loopback) => {
                loopback.send(frame, &self.pool, &mut self.stats);
                Ok(())
            }
        }
    }

    #[inline]
    fn flush(&mut self) {
        if let Transmitter::Device(sender) = &mut self.tx
            && !sender.is_empty()
        {
            sender.flush(&mut self.pool, &mut self.stats);
            self.backlog = !sender.is_empty();
        }
    }

    fn steer(&mut self, flow: &Flow) -> io::Result<()> {
        Steering::own(&mut self.steering)?.steer(flow)
    }

    fn unsteer(&mut self, flow: &Flow) -> io::Result<()> {
        Steering::own(&mut self.steering)?.unsteer(flow)
    }

    fn wait_for_frames(&mut self) {
        self.rx.wait_for_frames();
    }

    fn exclude(&mut self, flow: &Flow, is_excluded: bool) -> io::Result<()> {
        Steering::own(&mut self.steering)?.exclude(flow, is_excluded)
    }

    fn arm(&mut self) -> Option<RawFd> {
        (!self.backlog && !self.rx.is_ready()).then(|| self.rx.socket().raw())
    }

    fn stats(&self) -> RingStats {
        RingStats {
            rx_drops: self.stats.rx_drops + self.rx.kernel_drops(),
            ..self.stats
        }
    }

    fn failure(&mut self) -> Option<io::Error> {
        // A pending error would fail the next send.
        if let Transmitter::Device(sender) = &self.tx {
            let _ = sender.socket().take_error();
        }
        (self.rx.socket().take_error().err())
            .or_else(|| (!self.is_bound()).then(|| io::Error::from_raw_os_error(libc::ENODEV)))
            .or_else(|| interface::check_up(self.rx.socket(), self.ifindex).err())
    }
}
