//! Links that use a ring that copies for their messages, and the kernel for their bulk data.
//!
//! It is one TCP connection throughout, so the peer need not know.

use std::io;
use std::os::fd::RawFd;

use xlio_host::clock;
use xlio_ultra::{Errno, Released};

use super::accelerated::{StackLink, StackPort};
use super::bulk::BulkPolicy;
use super::kernel::{self, KernelLink, Settings};
use crate::address::Address;
use crate::provider::{Link, Port, Traffic, Watch, ZeroCopy};
use crate::span::{Span, SpanMut};

/// The stack's port, with links that can move.
pub struct MovingPort {
    pub stack: StackPort,
    pub settings: Settings,
}

impl MovingPort {
    fn wrap(&self, stack: StackLink) -> Box<dyn Link> {
        if !stack.ring_copies() {
            return Box::new(stack);
        }
        Box::new(MovingLink {
            kernel: None,
            stack,
            is_leaving: false,
            has_leftover: false,
            policy: BulkPolicy::new(clock::now()),
            settings: self.settings,
        })
    }
}

impl Port for MovingPort {
    fn connect(&mut self, to: &Address) -> io::Result<Box<dyn Link>> {
        Ok(self.wrap(self.stack.open_link(to)?))
    }

    fn accept(&mut self) -> Option<Box<dyn Link>> {
        Some(self.wrap(self.stack.accept_link()?))
    }

    fn carries_links(&self) -> bool {
        true
    }

    fn drive(&mut self) -> bool {
        self.stack.drive()
    }

    fn arm(&mut self, watch: &mut Watch) {
        self.stack.arm(watch);
    }
}

struct MovingLink {
    /// The connection, while it is on the kernel.
    kernel: Option<KernelLink<Released>>,
    stack: StackLink,
    /// It takes nothing to send until the group has given up the socket.
    is_leaving: bool,
    /// The stack may have received bytes that come before the kernel's.
    has_leftover: bool,
    policy: BulkPolicy,
    settings: Settings,
}

impl MovingLink {
    #[inline]
    fn current(&mut self) -> &mut dyn Link {
        match &mut self.kernel {
            Some(kernel) => kernel,
            None => &mut self.stack,
        }
    }

    /// Says whether the link can send.
    #[cold]
    fn leave_ring(&mut self) -> bool {
        match self.stack.release() {
            Ok((socket, peer)) => {
                self.kernel = Some(KernelLink::new(socket, peer, self.settings));
                self.has_leftover = true;
                self.keep_alive();
            }
            Err(error) if error.errno() == Errno::AGAIN => return false,
            Err(error) => tracing::info!("a link with bulk data stays on its ring: {error}"),
        }
        self.is_leaving = false;
        true
    }

    fn leave_kernel(&mut self) {
        let Some(kernel) = self.kernel.take_if(|kernel| kernel.holds_nothing()) else {
            return;
        };
        let (socket, peer) = kernel.into_parts();
        match self.stack.readopt(socket) {
            Ok(()) => self.policy.on_return(clock::now()),
            Err(refused) => {
                tracing::debug!("a link stays on the kernel: {}", refused.error);
                if refused.error.errno() == Errno::AGAIN {
                    self.policy.on_delay(clock::now());
                }
                self.kernel = Some(KernelLink::new(refused.value, peer, self.settings));
                self.keep_alive();
            }
        }
    }

    /// The group leaves the socket with its own options, which have no keepalive.
    fn keep_alive(&self) {
        if let Some(Err(error)) = self
            .kernel
            .as_ref()
            .map(|link| link.keep_alive(self.settings))
        {
            tracing::warn!(%error, "cannot set the options of a link on the kernel");
        }
    }
}

impl Link for MovingLink {
    fn follow_traffic(&mut self, total: Traffic) -> bool {
        let (now, before) = (clock::now(), (self.kernel.is_some(), self.is_leaving));
        if self.kernel.is_some() {
            if self.policy.leaves_kernel(now, total) {
                self.leave_kernel();
            }
        } else if self.is_leaving || self.policy.leaves_ring(now, total) {
            self.is_leaving = true;
            self.leave_ring();
        }
        (self.kernel.is_some(), self.is_leaving) != before
    }

    fn send(&mut self, parts: &[Span<'_>]) -> io::Result<usize> {
        if self.is_leaving && !self.leave_ring() {
            return Ok(0);
        }
        self.current().send(parts)
    }

    /// A link that is leaving may be on the kernel at any send. If it stays after all, the stack
    /// refuses the bytes that others may change.
    fn zero_copy(&self) -> Option<ZeroCopy> {
        match self.kernel.is_some() || self.is_leaving {
            true => Some(kernel::ZERO_COPY),
            false => self.stack.zero_copy(),
        }
    }

    unsafe fn send_zero_copy(&mut self, bytes: Span<'_>) -> Option<io::Result<(usize, u64)>> {
        if self.is_leaving && !self.leave_ring() {
            return Some(Ok((0, 0)));
        }
        // SAFETY: the caller's promise, for the terms that `zero_copy` gave after the last move began.
        unsafe { self.current().send_zero_copy(bytes) }
    }

    fn zero_copy_sends_ended(&self) -> u64 {
        self.stack.zero_copy_sends_ended()
    }

    fn receive(&mut self, into: SpanMut<'_>) -> io::Result<usize> {
        self.has_leftover = self.has_leftover && self.stack.has_received();
        match self.has_leftover {
            true => self.stack.receive(into),
            false => self.current().receive(into),
        }
    }

    fn path(&self) -> &'static str {
        (self.kernel.as_ref()).map_or(self.stack.path(), Link::path)
    }

    fn eager_limit(&self) -> usize {
        self.stack.eager_limit()
    }

    fn descriptor(&self) -> Option<RawFd> {
        self.kernel.as_ref()?.descriptor()
    }

    fn on_readable(&mut self) {
        self.current().on_readable();
    }

    fn is_socket(&self) -> bool {
        self.kernel.is_some() && !self.has_leftover
    }

    fn arm(&mut self, sending: bool, watch: &mut Watch) {
        self.current().arm(sending, watch);
    }

    fn is_flushed(&mut self) -> bool {
        self.current().is_flushed()
    }

    fn is_alive(&mut self) -> Option<bool> {
        self.current().is_alive()
    }

    fn comes_from(&self, address: &Address) -> bool {
        match &self.kernel {
            Some(kernel) => kernel.comes_from(address),
            None => self.stack.comes_from(address),
        }
    }
}
