//! Taking datagrams from the engines and from the shadow.

use std::net::SocketAddr;

use rustix::io::Errno;
use xlio_host::{Shadow, address, clock};
use xlio_netstack::{Readiness, RecvMode, UdpStack};
use xlio_ring::Backend;
use xlio_shm::access;

use super::Datagrams;
use super::ancillary::Arrival;
use crate::{Incoming, Received, kernel};

/// No receive gives more, even with `UDP_GRO`.
const MAX_RECEIVED: usize = 64 << 10;

impl Datagrams {
    /// Before a receive that will wait if it finds nothing. Says whether it leaves the shadow to
    /// that wait, because nothing has come that way for a long while.
    pub(crate) fn skip_kernel_poll(&mut self) -> bool {
        self.spares_shadow = self.streak >= 64;
        self.spares_shadow
    }

    /// The length of the next datagram on the engines.
    pub(super) fn pending(&self) -> Option<usize> {
        self.attachments.iter().find_map(|attachment| {
            let mut engine = attachment.interface.engine()?;
            attachment.skip_refused(&mut engine);
            engine.stack().udp_pending(attachment.id)
        })
    }

    fn poll_engines(&self) {
        let engines = (self.attachments.iter()).filter_map(|it| it.interface.engine());
        engines.for_each(|mut engine| _ = engine.poll(clock::now()));
    }

    fn lacks_rule(&self) -> bool {
        self.attachments.iter().any(|attachment| {
            attachment.interface.engine().is_some_and(|mut engine| {
                (attachment.flows.iter()).any(|flow| engine.rule_state(flow).is_pending)
            })
        })
    }

    /// `FIONREAD`, or `None` if the shadow has the answer. The next receive takes that datagram.
    pub(super) fn next_len(&mut self, shadow: Shadow<'_>) -> Option<usize> {
        self.poll_engines();
        let ours = self.pending();
        if ours.is_none() || self.backlog || self.awaits_rule || self.shadow_turn == 0 {
            self.backlog = kernel::readiness(shadow).contains(Readiness::READABLE);
            self.shadow_turn = self.runtime.options().kernel_poll_ratio;
        }
        (!self.backlog).then(|| ours.unwrap_or(0))
    }

    #[inline]
    pub(super) fn receive(
        &mut self,
        shadow: Shadow<'_>,
        message: &mut Incoming<'_, '_>,
    ) -> Result<Received, Errno> {
        let spares = std::mem::take(&mut self.spares_shadow);
        let thread = self.use_engines();
        if message.flags & libc::MSG_ERRQUEUE != 0 {
            return kernel::recv(shadow, message);
        }
        if self.awaits_rule {
            self.poll_engines();
            if self.pending().is_none() {
                return self.receive_from_shadow(shadow, message);
            }
            (self.awaits_rule, self.backlog) = (self.lacks_rule(), true);
        }
        let attention = self.runtime.options().kernel_poll_ratio;
        let consumes = message.flags & libc::MSG_PEEK == 0;
        if !self.backlog
            && (self.shadow_turn > 0 || attention == 0)
            && let Some(received) = self.take(thread, message)
        {
            self.shadow_turn = self.shadow_turn.saturating_sub(consumes.into());
            // The next call must find what this one saw.
            self.attachments.rotate_left(consumes.into());
            return received;
        }
        let first = self.backlog || self.shadow_turn == 0;
        if spares && !first {
            return Err(Errno::AGAIN);
        }
        let result = self.receive_from_shadow(shadow, message);
        if consumes || result.is_err() {
            self.shadow_turn = attention;
        } else {
            self.backlog = true;
        }
        if result != Err(Errno::AGAIN) {
            self.streak = 0;
            return result;
        }
        self.backlog = false;
        first
            .then(|| self.take(thread, message))
            .flatten()
            .unwrap_or(Err(Errno::AGAIN))
    }

    #[inline]
    fn receive_from_shadow(
        &mut self,
        shadow: Shadow<'_>,
        message: &mut Incoming<'_, '_>,
    ) -> Result<Received, Errno> {
        if self.senders.wants_sample() {
            self.sample(shadow)?;
        }
        let result = match self.is_switching() {
            true => self.receive_and_match(shadow, message),
            false => kernel::recv(shadow, message),
        };
        result.inspect(|_| self.senders.count())
    }

    #[inline]
    fn take(
        &mut self,
        thread: usize,
        message: &mut Incoming<'_, '_>,
    ) -> Option<Result<Received, Errno>> {
        let mode = if message.flags & libc::MSG_PEEK == 0 {
            RecvMode::Consume
        } else {
            RecvMode::Peek
        };
        let mut is_writable = false;
        let (attachment, datagram, backend) =
            self.attachments.iter_mut().find_map(|attachment| {
                let mut engine = attachment.interface.engine()?;
                // While there is a queue the ring is the better buffer.
                if engine.stack().udp_pending(attachment.id).is_none() {
                    engine.poll(clock::now());
                }
                let coalesces = self
                    .settings
                    .wanted
                    .allows_coalescing(message.control.len());
                loop {
                    attachment.skip_refused(&mut engine);
                    let (stack, into) = (engine.stack_mut(), &mut *message.data);
                    is_writable = access::can_scatter(into, 0, stack.udp_pending(attachment.id)?);
                    let datagram = if !is_writable {
                        // Linux too drops a datagram that it could not copy.
                        stack.udp_recv(attachment.id, &mut [], mode)
                    } else if coalesces && access::can_scatter(into, 0, MAX_RECEIVED) {
                        stack.udp_recv_coalesced(attachment.id, into, mode)
                    } else {
                        stack.udp_recv(attachment.id, into, mode)
                    }?;
                    if (self.senders).accepts(attachment.index, attachment.martians, &datagram) {
                        return Some((attachment, datagram, engine.ring().backend()));
                    }
                    if mode == RecvMode::Peek {
                        engine
                            .stack_mut()
                            .udp_recv(attachment.id, &mut [], RecvMode::Discard);
                    }
                }
            })?;

        if mode == RecvMode::Consume && attachment.is_copied(datagram.destination) {
            // The shadow has dropped each of the datagrams that this read has joined.
            let count = match datagram.segment_size {
                0 => 1,
                size => datagram.len.div_ceil(size.into()),
            };
            self.expected_drops = self.expected_drops.wrapping_add(count as u32);
        }
        if !is_writable {
            return Some(Err(Errno::FAULT));
        }
        attachment.usage.count(thread);
        if mode == RecvMode::Consume {
            self.streak = self.streak.saturating_add(1);
            self.traffic.rx_packets += 1;
            self.traffic.rx_bytes += datagram.len as u64;
            self.traffic.drops = datagram.drops;
        }
        let mut source = address::scoped(datagram.source, attachment.index);
        if self.settings.inet6 && source.is_ipv4() {
            source = SocketAddr::from((address::mapped(source.ip()), source.port()));
        }
        let name_len = address::write(source, message.name);
        let arrival = Arrival {
            interface: attachment.index,
            primary: attachment.primary,
            adapter_clock: (backend == Backend::Mlx5)
                .then(|| self.runtime.options().mlx5.timestamps),
        };
        let (control_len, cut) = (self.settings.wanted).write(&datagram, arrival, message.control);
        let room = message.room();
        Some(Ok(Received {
            len: if message.flags & libc::MSG_TRUNC == 0 {
                datagram.len.min(room)
            } else {
                datagram.len
            },
            name_len,
            control_len,
            flags: if datagram.len > room {
                libc::MSG_TRUNC
            } else {
                0
            } | cut,
        }))
    }
}
