//! The `xdp` back end: AF_XDP sockets on all queues of an interface, sharing one UMEM.
//!
//! The [steering](super::steering) program redirects a flow's frames to the socket of their queue. The
//! UMEM's chunks go round from the fill ring to the RX ring, are lent to the caller as pool blocks,
//! and return to the fill ring when they are released. `setup` chooses the best mode that the driver
//! has, and `umem` sizes the rings for it.

pub(super) mod parts;
mod queue;
mod receiver;
mod redirects;
pub(super) mod setup;
mod transmitter;
mod umem;

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;

use super::interface::{self, Interface};
use super::packet::receiver::Receiver as PacketReceiver;
use super::packet::sender::Sender;
use super::sys::Fd;
use super::{RingStats, Steering, XdpAttachment, XdpMode};
use crate::pool::mapping::Mapping;
use crate::{Capabilities, Flow, OwnedPool, Pool, Ring, RxPiece, Transport, TxError, TxFrame};
use receiver::Receiver;
use redirects::Redirects;
use transmitter::Transmitter;

const CHUNK: usize = 4096;
/// Chunks in a 64 kB frame.
const MAX_PIECES: usize = 18;

pub struct XdpRing {
    /// `None` when another process steers. Dropped first, so that flows return to the kernel.
    steering: Option<Steering>,
    /// An epoll set of the sockets, if there are several.
    waiter: Option<Fd>,
    receivers: Vec<Receiver>,
    /// In generic mode, UDP arrives here instead. The kernel has then not yet cut a `UDP_SEGMENT` or
    /// GRO batch into its datagrams, and only AF_PACKET says where they end.
    datagrams: Option<PacketReceiver>,
    /// Except in generic mode, where a frame is in its RX ring as soon as it is redirected.
    redirects: Option<Redirects>,
    /// The receiver to read first, or one past the last for `datagrams`. It rotates, so that none starves.
    first: usize,
    /// Chunks for each receiver.
    share: usize,
    tx: Transmitter,
    /// The longest frame for `tx`.
    max_frame: usize,
    /// Without zero-copy, AF_XDP builds a kernel buffer for each frame just as AF_PACKET does, but
    /// has no offloads. So this sends what needs them.
    sender: Option<Sender>,
    /// A flush left frames behind.
    backlog: bool,
    /// The interface was removed, which a socket reports only once.
    unbound: bool,
    pool: OwnedPool,
    umem: Arc<Mapping>,
    capabilities: Capabilities,
    stats: RingStats,
    interface: Interface,
    pub mode: XdpMode,
    /// Dropped last, so that the next holder finds the interface free.
    lock: Fd,
}

impl XdpRing {
    pub fn steering(&self) -> Option<&Steering> {
        self.steering.as_ref()
    }

    pub fn descriptors(&self) -> Vec<RawFd> {
        let own = (self.receivers.iter().map(Receiver::socket))
            .chain(self.datagrams.as_ref().map(PacketReceiver::socket))
            .chain(self.sender.as_ref().map(Sender::socket))
            .chain(&self.waiter)
            .chain([&self.lock]);
        (self.steering.iter().flat_map(Steering::descriptors))
            .chain(own.map(Fd::raw))
            .collect()
    }

    pub fn attachment(&self) -> Option<XdpAttachment> {
        self.steering.as_ref()?.xdp_attachment()
    }

    fn push(&mut self, frame: &TxFrame<'_>, len: usize) -> Result<(), TxError> {
        let plain =
            len <= self.max_frame && !frame.offload.is_some_and(|offload| offload.is_cut(len));
        match &mut self.sender {
            // Only veth keeps the two sockets' frames in order, and `flush` empties `tx` first.
            Some(sender)
                if !(plain && self.interface.veth && sender.is_empty())
                    || frame.borrows(&self.pool) =>
            {
                sender.push(frame, len, &mut self.pool)
            }
            _ if plain => self.tx.push(frame, len, &self.pool),
            _ => Err(TxError::TooLarge),
        }
    }

    fn send_queued(&mut self) {
        if !self.tx.is_empty() {
            self.tx.flush(self.receivers[0].socket(), &mut self.stats);
        }
        self.backlog = !self.tx.is_empty();
        if let Some(sender) = self.sender.as_mut().filter(|_| !self.backlog) {
            sender.flush(&mut self.pool, &mut self.stats);
            self.backlog = !sender.is_empty();
        }
    }

    #[inline]
    fn has_datagrams(&self) -> bool {
        self.datagrams
            .as_ref()
            .is_some_and(PacketReceiver::is_ready)
    }

    fn receive_ready(&mut self, batch: &mut Vec<RxPiece>) {
        while let Some(chunk) = self.pool.reclaim() {
            if let Some(receiver) = self.receivers.get_mut(chunk / self.share) {
                receiver.take_back(chunk);
            }
        }
        let sources = self.receivers.len() + usize::from(self.datagrams.is_some());
        let generic = self.mode == XdpMode::Generic;
        let (pool, stats) = (&mut self.pool, &mut self.stats);
        for index in (self.first..sources).chain(0..self.first) {
            match (self.receivers.get_mut(index), &mut self.datagrams) {
                (Some(receiver), _) if receiver.is_ready() => {
                    receiver.receive(&self.umem, generic, pool, batch, stats)
                }
                (None, Some(datagrams)) if datagrams.is_ready() => {
                    datagrams.receive(pool, batch, stats)
                }
                _ => {}
            }
        }
        self.first = if self.first + 1 < sources {
            self.first + 1
        } else {
            0
        };
    }

    /// Repeats the wake-ups that a driver may have missed.
    fn wake_driver(&mut self) {
        self.receivers.iter_mut().for_each(Receiver::refill);
        self.tx.retry();
        self.flush();
    }

    /// The program knows the interface's address, and each of its queues needs a socket.
    fn check(&mut self) -> io::Result<()> {
        self.unbound |= self.receivers[0].socket().take_error()?;
        if let Some(datagrams) = &self.datagrams {
            datagrams.socket().take_error()?;
        }
        if self.unbound {
            return Err(io::Error::from_raw_os_error(libc::ENODEV));
        }
        interface::check_up(&self.lock, self.interface.index)?;
        let (was, zero_copy) = (self.interface, self.mode == XdpMode::ZeroCopy);
        // With zero-copy, the number of chunks follows from the size of the driver's ring.
        let same = |now: Interface| {
            (now.address, now.queues) == (was.address, was.queues)
                && (!zero_copy || now.rx_ring <= was.rx_ring)
        };
        match Interface::query(&self.lock, self.interface.index)?.is_some_and(same) {
            true => Ok(()),
            false => Err(io::Error::other(
                "the interface's address or queues have changed",
            )),
        }
    }
}

impl Ring for XdpRing {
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
            self.send_queued();
        }
        if self.receivers.iter().any(Receiver::is_ready) || self.has_datagrams() {
            self.receive_ready(batch);
        }
    }

    #[inline(never)]
    fn transmit(&mut self, frame: &TxFrame<'_>) -> Result<(), TxError> {
        let len = frame.check(&self.capabilities)?;
        match self.push(frame, len) {
            Err(TxError::Full) => {
                self.send_queued();
                self.push(frame, len)
            }
            result => result,
        }
    }

    #[inline]
    fn flush(&mut self) {
        if !self.tx.is_empty()
            || self
                .sender
                .as_ref()
                .is_some_and(|sender| !sender.is_empty())
        {
            self.send_queued();
        }
    }

    fn steer(&mut self, flow: &Flow) -> io::Result<()> {
        Steering::own(&mut self.steering)?.steer(flow)
    }

    fn unsteer(&mut self, flow: &Flow) -> io::Result<()> {
        Steering::own(&mut self.steering)?.unsteer(flow)?;
        self.finish_unsteering(flow);
        Ok(())
    }

    fn finish_unsteering(&mut self, flow: &Flow) {
        // TCP sends a segment again that reaches the ring too late.
        if let Some(redirects) = &mut self.redirects
            && flow.transport == Transport::Udp
        {
            redirects.wait(&self.receivers);
        }
    }

    fn exclude(&mut self, flow: &Flow, is_excluded: bool) -> io::Result<()> {
        Steering::own(&mut self.steering)?.exclude(flow, is_excluded)
    }

    fn arm(&mut self) -> Option<RawFd> {
        if self.backlog || self.receivers.iter().any(Receiver::is_ready) || self.has_datagrams() {
            return None;
        }
        Some(
            self.waiter
                .as_ref()
                .unwrap_or(self.receivers[0].socket())
                .raw(),
        )
    }

    fn stats(&self) -> RingStats {
        let kernel: u64 = self.receivers.iter().map(Receiver::kernel_drops).sum();
        let datagrams = (self.datagrams.as_ref()).map_or(0, PacketReceiver::kernel_drops);
        RingStats {
            rx_drops: self.stats.rx_drops + kernel + datagrams,
            ..self.stats
        }
    }

    fn failure(&mut self) -> Option<io::Error> {
        self.check().map(|()| self.wake_driver()).err()
    }
}
