//! The moves out of the kernel.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::{OFlags, fcntl_getfl};
use xlio_host::{Shadow, canonical, clock, filter};
use xlio_local::daemon;
use xlio_ring::Transport;

use super::state::{OnKernel, State};
use super::{Endpoint, Locked};
use crate::call_stack::on_large_stack;
use crate::config::{SocketConfig, route_key};
use crate::datagram::{self, Datagrams};
use crate::first_adoption::Step;
use crate::local::{LocalStream, continue_pairing, unless_pairing};
use crate::owner::Owner;
use crate::runtime::lifetimes;
use crate::stream::Stream;
use crate::{Place, Reason, Role};

/// Tries that wait for an accepted connection's data to be acknowledged.
const UNACKNOWLEDGED_TRIES: u32 = 4;

impl Locked<'_> {
    /// Makes the move that is due before it is used, if one is: back from the parent process, out of
    /// the kernel, or after a peer that has left shared memory.
    #[inline]
    pub fn move_if_due(&mut self) {
        match &self.inner.state {
            State::Kernel(_) | State::Parent(_) if !self.endpoint.is_kernel_only() => {
                self.adopt_if_due()
            }
            State::Local(stream) if stream.is_over() => _ = self.begin_hand_back(Reason::PeerLeft),
            _ => {}
        }
    }

    fn adopt_if_due(&mut self) {
        self.recall();
        let has_calls = self.endpoint.has_calls_in_kernel();
        if self
            .inner
            .state
            .attempts()
            .is_some_and(|it| it.is_due(has_calls))
            && self.endpoint.runtime.adoptions.allows_next()
        {
            on_large_stack(|| self.try_adoption());
        }
    }

    fn try_adoption(&mut self) {
        self.end_direct_calls();
        let endpoint = self.endpoint;
        // These cost little to find, so they need no backoff.
        let descriptors = self.inner.descriptors.len();
        let alone = (self.inner)
            .with_holders(|it, socket| it.check_alone(socket.ok_or(Reason::Closed)?, descriptors));
        if let Some(Err(reason)) = alone {
            if self.reason() != Some(&reason) {
                endpoint.runtime.open_board();
            }
            return self.set_kernel_reason(reason);
        }
        let is_sole_holder = self.inner.holders.is_none();
        let Some((shadow, State::Kernel(on_kernel), config)) = self.inner.split() else {
            return;
        };
        let is_unconnected = || endpoint.transport == Transport::Tcp && shadow.remote().is_err();
        if endpoint.runtime.is_suspended() || endpoint.is_kernel_only() || is_unconnected() {
            return;
        }
        let calls = endpoint.calls_since_due(config, on_kernel.attempts.calls);
        // This comes before the board, which alone costs as much as some dozen calls.
        if endpoint.is_one_of_many_forks(shadow, config, calls) {
            (on_kernel.attempts).back_off_for(lifetimes::FORK_BREAK_EVEN - calls);
            return self.set_kernel_reason(Reason::ProcessForEachConnection);
        }
        endpoint.runtime.open_board();
        if endpoint.is_likely_to_end(shadow, calls) {
            on_kernel.attempts.back_off_for(lifetimes::LONG - calls);
            return self.set_kernel_reason(Reason::ShortConnections);
        }
        // Our count of bytes is complete only until the first try, and only in a sole holder.
        if on_kernel.attempts.begin() && is_sole_holder && endpoint.has_unseen_bytes(shadow) {
            return self.set_kernel_reason(Reason::UnseenCalls);
        }
        let new_calls = on_kernel.attempts.take_new_calls();
        (endpoint.runtime.interfaces.iter()).for_each(|it| it.count_kernel_calls(new_calls));
        let start = clock::now();
        match endpoint.adopt(shadow, on_kernel, config) {
            Ok(state) => {
                if matches!(state, State::Stream(_))
                    && endpoint.runtime.options().prefers_faster_path()
                {
                    endpoint.runtime.adoptions.count(start, clock::now());
                }
                self.read_blocking();
                self.enter(state);
            }
            Err(Reason::Unacknowledged) => on_kernel.attempts.retry_at_once(),
            Err(Reason::FirstAdoption) => {
                // The very next call would come with this one's data unacknowledged, which costs more.
                on_kernel.attempts.back_off_for(2);
                endpoint.watchers.moved(Place::Kernel);
            }
            // Watchers that were asked to prepare stay prepared for the next try.
            Err(reason @ Reason::WaitingInKernel) => {
                on_kernel
                    .attempts
                    .back_off_for_waiter(endpoint.has_calls_in_kernel());
                self.set_kernel_reason(reason);
            }
            Err(reason) => {
                let reason = unless_pairing(reason, &on_kernel.offer);
                match reason {
                    _ if on_kernel.offer.is_under_way() => on_kernel.attempts.make_due(),
                    _ if on_kernel.offer.expects_peer() => on_kernel.attempts.wait_for_peer(),
                    Reason::RingOpening | Reason::RingClosing => {
                        on_kernel.attempts.back_off_for_ring(start)
                    }
                    Reason::SmallShare => on_kernel.attempts.back_off_for(on_kernel.attempts.calls),
                    // Each try takes the search further.
                    Reason::SearchingCode => {}
                    Reason::TooManyRings => on_kernel.attempts.back_off_fully(),
                    _ => on_kernel.attempts.back_off(),
                }
                endpoint.watchers.moved(Place::Kernel);
                self.set_kernel_reason(reason);
            }
        }
    }
}

impl Endpoint {
    /// Whether the kernel has moved more bytes than the calls that we saw asked it to.
    fn has_unseen_bytes(&self, shadow: Shadow<'_>) -> bool {
        self.transport == Transport::Tcp
            && !self.has_calls_in_kernel()
            && shadow
                .transferred()
                .is_some_and(|bytes| bytes > self.kernel_bytes.load(SeqCst))
    }

    /// Chooses a data path, and moves the socket there.
    fn adopt(
        self: &Arc<Self>,
        shadow: Shadow<'_>,
        on_kernel: &mut OnKernel,
        config: &SocketConfig,
    ) -> Result<State, Reason> {
        let (runtime, owner): (_, Arc<dyn Owner>) = (self.runtime, self.clone());
        if on_kernel.reason == Reason::RingOpening {
            runtime.continue_opening()?;
        }
        if on_kernel.offer.is_under_way() {
            continue_pairing(runtime, shadow, &mut on_kernel.offer)?;
        }
        if self.is_bulk_for_kernel(shadow, on_kernel) {
            return runtime.check_capabilities().and(Err(Reason::Bulk));
        }
        let nonblocking = check_plain(shadow, self.transport)?;
        runtime
            .context
            .frontend
            .check_adoption(nonblocking && !config.polled)?;
        (runtime.context.first_adoption).pause_after(Step::FrontendChecks)?;
        if self.transport == Transport::Tcp {
            self.check_rules(shadow, config)?;
            let (offer, commit) = (&mut on_kernel.offer, || self.commit(false));
            if runtime.shares_memory()
                && let Some(stream) =
                    LocalStream::adopt(runtime, &owner, shadow, config, offer, commit)?
            {
                return Ok(State::Local(stream));
            }
        }
        if runtime.interfaces.is_empty() {
            return Err(Reason::InterfaceNotNamed);
        }
        runtime.check_namespace(shadow)?;
        if self.transport == Transport::Udp && config.is_of_unknown_origin {
            datagram::check_options(shadow)?;
        }
        let (commit, tries) = (|| self.commit(true), on_kernel.attempts.failures());
        Ok(match self.transport {
            // Moving unacknowledged data may cost the port's listener a SYN, so wait a little for a better moment.
            Transport::Tcp
                if config.accepted
                    && tries < UNACKNOWLEDGED_TRIES
                    && shadow.unacknowledged()? > 0 =>
            {
                return Err(Reason::Unacknowledged);
            }
            Transport::Tcp => {
                let is_bulk =
                    runtime.options().prefers_faster_path() && on_kernel.attempts.is_bulk(shadow);
                State::Stream(Box::new(Stream::adopt(
                    runtime, owner, shadow, config, is_bulk, commit,
                )?))
            }
            Transport::Udp => State::Datagrams(Box::new(Datagrams::adopt(
                runtime, &owner, shadow, config, commit,
            )?)),
        })
    }

    /// Whether it is a bulk transfer that could only go to a ring that copies. This comes before the costly
    /// checks: if they hold a reader up for milliseconds, Linux enlarges its buffer for good, which slows it.
    fn is_bulk_for_kernel(&self, shadow: Shadow<'_>, on_kernel: &mut OnKernel) -> bool {
        let (runtime, options) = (self.runtime, self.runtime.options());
        // A daemon may find its peer in a container.
        let has_daemon = || {
            (options.daemon_directory.as_ref())
                .is_some_and(|directory| directory.join(daemon::SOCKET_NAME).exists())
        };
        let ring_copies = || {
            runtime.check_namespace(shadow)?;
            let key = route_key(shadow, Transport::Tcp, shadow.local()?, shadow.remote()?);
            Ok::<_, Reason>(runtime.hop(&key)?.interface.copies())
        };
        self.transport == Transport::Tcp
            && options.prefers_faster_path()
            && !runtime.interfaces.is_empty()
            && on_kernel.attempts.is_bulk(shadow)
            && !is_on_this_host(shadow)
            && !has_daemon()
            && ring_copies() == Ok(true)
    }

    /// Whether it would probably close before it had repaid the move to a ring. Even a try that is
    /// refused costs as much as a few exchanges, so this asks the kernel only for the two addresses.
    fn is_likely_to_end(&self, shadow: Shadow<'_>, calls_since_due: u32) -> bool {
        self.transport == Transport::Tcp
            && self.runtime.options().prefers_faster_path()
            && self.runtime.lifetimes.is_likely_to_end(calls_since_due)
            && !is_on_this_host(shadow)
    }

    /// Whether it would need a ring for itself alone, and has not yet made the calls that would repay one.
    fn is_one_of_many_forks(
        &self,
        shadow: Shadow<'_>,
        config: &SocketConfig,
        calls_since_due: u32,
    ) -> bool {
        config.accepted
            && config.is_from_parent
            && self.runtime.lifetimes.is_early_for_fork(calls_since_due)
            && self.runtime.options().prefers_faster_path()
            && !self.runtime.interfaces.is_empty()
            && !is_on_this_host(shadow)
    }

    /// Refuses a connection that the user's acceleration rules leave to the kernel.
    fn check_rules(&self, shadow: Shadow<'_>, config: &SocketConfig) -> Result<(), Reason> {
        let (local, remote) = (canonical(shadow.local()?), canonical(shadow.remote()?));
        let frontend = self.runtime.context.frontend;
        let verdict = match config.accepted {
            true => frontend.allows(Role::TcpServer, local, None),
            false => frontend.allows(Role::TcpClient, remote, Some(local)),
        };
        let is_allowed = verdict.unwrap_or(config.accelerates(self.runtime.options()));
        is_allowed.then_some(()).ok_or(Reason::AccelerationRule)
    }

    /// The last check before a move: every thread and watcher must be able to follow.
    fn commit(&self, to_engine: bool) -> Result<(), Reason> {
        if to_engine {
            self.runtime.check_capabilities()?;
        }
        if self.has_calls_in_kernel() || self.watchers.any(|watcher| !watcher.prepare()) {
            return Err(Reason::WaitingInKernel);
        }
        Ok(self.runtime.need_housekeeping(to_engine)?)
    }
}

fn is_on_this_host(shadow: Shadow<'_>) -> bool {
    match (shadow.local(), shadow.remote()) {
        (Ok(local), Ok(remote)) => {
            local.ip() == remote.ip() || canonical(remote).ip().is_loopback()
        }
        _ => false,
    }
}

/// Refuses a socket that is not what we took it for, or that does what only the kernel can.
/// Otherwise says whether it is non-blocking.
fn check_plain(shadow: Shadow<'_>, transport: Transport) -> Result<bool, Reason> {
    let flags = fcntl_getfl(shadow).map_err(|_| Reason::Closed)?;
    let protocol = if transport == Transport::Tcp {
        libc::IPPROTO_TCP
    } else {
        libc::IPPROTO_UDP
    };
    if shadow.int(libc::SOL_SOCKET, libc::SO_PROTOCOL).ok() != Some(protocol) {
        return Err(Reason::OtherProtocol);
    }
    if flags.contains(OFlags::ASYNC) {
        return Err(Reason::Unsupported("O_ASYNC"));
    }
    if filter::is_attached(shadow) {
        return Err(Reason::Unsupported("a socket filter (SO_ATTACH_FILTER)"));
    }
    // Another program may have set the keys, on this socket or on its listener.
    if transport == Transport::Tcp && shadow.seems_signed() {
        return Err(Reason::permanent(
            "it seems to have keys for TCP_MD5SIG or TCP-AO, and only the kernel signs segments",
        ));
    }
    Ok(flags.contains(OFlags::NONBLOCK))
}
