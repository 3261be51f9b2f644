//! Options, flags and the calls that change a socket's addresses.

use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use libc::{IPPROTO_TCP, SOL_SOCKET, c_int};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, socket_timeout};
use xlio_engine::SocketOption;
use xlio_engine::extensions::{self, Extension};
use xlio_host::{Shadow, address};
use xlio_local::Offer;
use xlio_ring::Transport;

use super::Locked;
use super::attempts::Attempts;
use super::state::State;
use crate::call_stack::on_large_stack;
use crate::data_path::{DataPath, Stop};
use crate::owner::{IfRefused, Owner};
use crate::{Queue, Reason, datagram, stream};

/// How long calls may block.
#[derive(Clone, Copy, Default)]
pub struct Blocking {
    /// `O_NONBLOCK`.
    pub nonblocking: bool,
    /// `SO_SNDTIMEO`.
    pub send: Option<Duration>,
    /// `SO_RCVTIMEO`.
    pub recv: Option<Duration>,
    pub(super) recv_lowat: usize,
    /// `TCP_INQ`: each receive also says how much is left.
    pub(super) reports_unread: bool,
}

impl Blocking {
    /// Asks the kernel.
    pub fn read(shadow: Shadow<'_>) -> Self {
        Self {
            nonblocking: fcntl_getfl(shadow).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK)),
            send: socket_timeout(shadow, Timeout::Send).ok().flatten(),
            recv: socket_timeout(shadow, Timeout::Recv).ok().flatten(),
            recv_lowat: shadow.int(SOL_SOCKET, libc::SO_RCVLOWAT).unwrap_or(1) as usize,
            reports_unread: shadow.flag(IPPROTO_TCP, libc::TCP_INQ),
        }
    }
}

impl Locked<'_> {
    pub(super) fn read_blocking(&mut self) {
        self.inner.blocking = self.inner.shadow().map(Blocking::read).unwrap_or_default();
        if self.inner.config.never_waits_to_send {
            self.inner.blocking.send = Some(Duration::ZERO);
        }
        if self.inner.config.never_waits_to_receive {
            self.inner.blocking.recv = Some(Duration::ZERO);
        }
    }

    pub(super) fn apply_defaults(&mut self) {
        if self.endpoint.runtime.options().nodelay && self.endpoint.transport == Transport::Tcp {
            self.inner
                .shadow()
                .map(|shadow| shadow.set(IPPROTO_TCP, libc::TCP_NODELAY, &1));
        }
        if !self.endpoint.runtime.options().multicast_loop
            && self.endpoint.transport == Transport::Udp
            && let Some(shadow) = self.inner.shadow()
        {
            let _ = shadow.set(libc::IPPROTO_IP, libc::IP_MULTICAST_LOOP, &0);
            let _ = shadow.set(libc::IPPROTO_IPV6, libc::IPV6_MULTICAST_LOOP, &0);
        }
    }

    /// Has the path follow a change that the shadow has accepted.
    fn follow(&mut self, option: Option<(c_int, c_int)>) {
        let endpoint = self.endpoint;
        let followed = match self.inner.split() {
            Some((shadow, State::Stream(stream), config)) => option
                .map_or(Ok(()), |(level, name)| {
                    stream.follow_option(shadow, config, level, name)
                }),
            Some((shadow, State::Datagrams(datagrams), config)) => on_large_stack(|| {
                datagrams.follow(&(endpoint.clone() as Arc<dyn Owner>), shadow, config)
            }),
            Some((shadow, State::Local(stream), _)) => option.map_or(Ok(()), |(level, name)| {
                stream.follow_option(shadow, level, name)
            }),
            _ => return,
        };
        self.follow_attachments();
        if option.is_some_and(|it| it.0 == SOL_SOCKET || it == (IPPROTO_TCP, libc::TCP_INQ)) {
            self.read_blocking();
        }
        if let Err(reason) = followed {
            let can_wait =
                matches!(&self.inner.state, State::Stream(stream) if stream.is_blocked());
            self.try_begin_hand_back(
                reason,
                if can_wait {
                    IfRefused::Stay
                } else {
                    IfRefused::Reset
                },
            );
        }
    }

    /// `setsockopt`. The shadow checks and stores every value.
    pub fn set_option(&mut self, level: c_int, name: c_int, value: &[u8]) -> Result<(), Errno> {
        self.recall();
        if let Some(extension) = Extension::parse(level, name, value) {
            return self.extend(extension?, (level, name));
        }
        let supported = match self.endpoint.transport {
            Transport::Tcp => (self.inner.shadow())
                .is_some_and(|shadow| stream::supports(shadow, level, name, value)),
            Transport::Udp => datagram::supports(level, name, value),
        };
        let option = SocketOption(level, name);
        if !supported {
            self.endpoint.runtime.open_board();
            self.begin_hand_back(Reason::OptionRequested(option));
        }
        // The end of an offer would undo the program's value.
        if Offer::uses_option(level, name)
            && let State::Kernel(on_kernel) = &mut self.inner.state
        {
            on_kernel.offer.suspend_for_option(level, name);
        }
        let translated = extensions::for_kernel(level, name, value);
        let result = (self.inner.shadow().ok_or(Errno::BADF)?).set(
            level,
            name,
            translated.as_ref().map_or(value, |value| value),
        );
        result.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::INVAL))?;
        if (level, name) == (IPPROTO_TCP, libc::TCP_CONGESTION) {
            self.inner.config.congestion = Some(extensions::congestion(value));
        }
        let is_negative = address::field(value, 0).is_some_and(|it| i64::from_ne_bytes(it) < 0);
        let is_default = address::field(value, 0).map(i32::from_ne_bytes) == Some(-1);
        match (level, name) {
            (libc::IPPROTO_IP, libc::IP_TTL) => {
                self.inner.config.chosen_hop_limits.v4 = !is_default
            }
            (libc::IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS) => {
                self.inner.config.chosen_hop_limits.v6 = !is_default
            }
            (SOL_SOCKET, libc::SO_SNDTIMEO) => self.inner.config.never_waits_to_send = is_negative,
            (SOL_SOCKET, libc::SO_RCVTIMEO) => {
                self.inner.config.never_waits_to_receive = is_negative
            }
            _ => {}
        }
        datagram::note_choice(&mut self.inner.config, level, name, value);
        if supported {
            self.follow(Some((level, name)));
        } else {
            self.inner.config.unsupported = Some(option);
            self.begin_hand_back(Reason::UnsupportedOption(option));
        }
        Ok(())
    }

    fn extend(&mut self, extension: Extension, option: (c_int, c_int)) -> Result<(), Errno> {
        match extension {
            Extension::RingLogic(affinity) => self.inner.config.affinity = affinity,
            Extension::ShutdownRx => self.hand_back(Reason::ShutdownRx),
            Extension::VlanTag(_) if self.endpoint.transport != Transport::Tcp => {
                return Err(Errno::NOPROTOOPT);
            }
            Extension::VlanTag(tag) => {
                // Only our stack can tag its frames.
                self.inner.config.vlan = tag;
                self.make_due();
                self.follow(Some(option));
            }
        }
        Ok(())
    }

    /// Says whether to accelerate it where the frontend has no rule. Accepted sockets inherit that.
    pub fn set_default(&mut self, accelerate: bool) {
        self.inner.config.default = Some(accelerate);
    }

    /// `getsockopt`: the length written, or `None` if the shadow has the answer.
    pub fn get_option(
        &mut self,
        level: c_int,
        name: c_int,
        value: &mut [u8],
    ) -> Option<Result<usize, Errno>> {
        // Any filter is ours, since a socket with one of the program's stays on the kernel.
        if (level, name) == (SOL_SOCKET, libc::SO_GET_FILTER) && self.reason().is_none() {
            return Some(Ok(0));
        }
        // Only these differ on a parked shadow, and a child may ask for the rest at no cost.
        let may_differ = self.endpoint.transport == Transport::Tcp && stream::answers(level, name);
        if may_differ {
            self.move_if_due();
        }
        // It is read under our lock, since any call may take the next step in pairing.
        if Offer::uses_option(level, name)
            && let Some((shadow, State::Kernel(on_kernel), _)) = self.inner.split()
        {
            on_kernel.offer.suspend_for_option(level, name);
            return shadow.get_bytes(level, name, value).ok().map(Ok);
        }
        if !may_differ {
            return None;
        }
        if (level, name) == (IPPROTO_TCP, libc::TCP_ZEROCOPY_RECEIVE) {
            self.hand_back(Reason::UnsupportedOption(SocketOption(level, name)));
        }
        match self.inner.split()? {
            (shadow, State::Stream(stream), _) => stream.get_option(shadow, level, name, value),
            (shadow, State::Local(stream), _) if (level, name) == (IPPROTO_TCP, libc::TCP_INFO) => {
                stream.tcp_info(shadow, value).map(Ok)
            }
            _ => None,
        }
    }

    /// Takes off the options that tell a same-host peer of our offer, until the next try.
    pub(super) fn suspend_offer(&mut self) {
        if let State::Kernel(on_kernel) = &mut self.inner.state {
            on_kernel.offer.suspend();
        }
    }

    /// Whether it has come back to the kernel after receiving datagrams of which the shadow knows nothing.
    pub fn has_received_datagrams(&self) -> bool {
        self.inner.config.has_received_datagrams
    }

    /// Runs a change of `O_NONBLOCK` or `O_ASYNC`.
    pub fn change_flags<T>(&mut self, change: impl FnOnce() -> T) -> T {
        self.recall();
        let result = change();
        if self.inner.state.is_adopted()
            && let Some(Ok(flags)) = self.inner.shadow().map(fcntl_getfl)
        {
            self.inner.blocking.nonblocking = flags.contains(OFlags::NONBLOCK);
            if flags.contains(OFlags::ASYNC) {
                self.begin_hand_back(Reason::Unsupported("O_ASYNC"));
            }
        }
        result
    }

    /// The same for `FIONBIO`, which some servers call for every request. `change` gives the new value.
    pub fn set_nonblocking<E>(
        &mut self,
        change: impl FnOnce() -> Result<bool, E>,
    ) -> Result<(), E> {
        self.recall();
        self.inner.blocking.nonblocking = change()?;
        Ok(())
    }

    /// After `bind`, `connect` or `accept` has succeeded.
    pub fn addresses_changed(&mut self) {
        self.follow(None);
        if self.endpoint.runtime.options().adopt_after == 0 {
            self.make_due();
        }
        self.move_if_due();
    }

    fn make_due(&mut self) {
        self.end_direct_calls();
        self.inner.state.attempts().map(Attempts::make_due);
    }

    /// `shutdown`, or `None` if the caller is to ask the kernel.
    pub fn shutdown(&mut self, how: Shutdown) -> Option<Result<(), Errno>> {
        self.move_if_due();
        match self.inner.state.shutdown(how) {
            Ok(()) => Some(Ok(())),
            Err(Stop::Failed(errno)) => Some(Err(errno)),
            Err(Stop::HandBack(reason)) => {
                self.begin_hand_back(reason);
                None
            }
        }
    }

    /// Whether the connection is over, although its parked shadow still has a peer.
    pub fn has_ended(&self) -> bool {
        matches!(&self.inner.state, State::Stream(stream) if stream.has_ended())
    }

    /// The length of a queue, or `None` if the shadow has the answer.
    pub fn queued(&mut self, queue: Queue) -> Option<usize> {
        self.move_if_due();
        let (shadow, state, _) = self.inner.split()?;
        state.queued(shadow, queue)
    }
}
