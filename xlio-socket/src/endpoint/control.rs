//! Options, flags and the calls that change a socket's addresses.

use std::cell::RefCell;
use std::net::{IpAddr, Shutdown};
use std::time::Duration;

use libc::{IPPROTO_TCP, SOL_SOCKET, c_int};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, socket_timeout};
use xlio_host::Shadow;
use xlio_ring::Transport;

use super::{Held, Locked, Path};
use crate::call_stack::with_room;
use crate::extensions::{self, Extension};
use crate::workers::Claim;
use crate::{Congestion, Queue, Reason, Runtime, Socket, Stop, address, datagram, stream};

/// What the program has asked for that cannot be read back from the shadow.
#[derive(Clone, Default)]
pub(crate) struct Choices {
    pub(crate) accepted: bool,
    pub(crate) unsupported: bool,
    /// The program has waited for it through us.
    pub(crate) polled: bool,
    /// A negative `SO_SNDTIMEO` or `SO_RCVTIMEO` means not to wait, yet reads back as no limit.
    pub(super) never_waits_to_send: bool,
    pub(super) never_waits_to_receive: bool,
    /// `TCP_CONGESTION`, and whether we have that one. Otherwise the kernel's default gives way to ours.
    pub(crate) congestion: Option<Option<Congestion>>,
    pub(crate) vlan: Option<u16>,
    /// Connections with the same one get the same worker.
    pub(crate) affinity: Option<u32>,
    /// The worker whose ring is making its steering rule.
    pub(crate) awaited_worker: RefCell<Option<Claim>>,
    /// Whether to accelerate it when no rule says, instead of the runtime's default.
    pub(super) default: Option<bool>,
    /// `IP_MULTICAST_IF` by index.
    pub(crate) multicast_interface: u32,
    /// Every group that it has tried to join.
    pub(crate) groups: Vec<IpAddr>,
}

impl Choices {
    pub(crate) fn accelerates(&self, runtime: &Runtime) -> bool {
        self.default.unwrap_or(runtime.options.accelerate)
    }
}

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
}

impl Blocking {
    /// Asks the kernel.
    pub fn read(shadow: Shadow<'_>) -> Self {
        Self {
            nonblocking: fcntl_getfl(shadow).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK)),
            send: socket_timeout(shadow, Timeout::Send).ok().flatten(),
            recv: socket_timeout(shadow, Timeout::Recv).ok().flatten(),
            recv_lowat: shadow.int(SOL_SOCKET, libc::SO_RCVLOWAT).unwrap_or(1) as usize,
        }
    }
}

impl Held<'_> {
    pub(super) fn read_blocking(&mut self) {
        self.blocking = self.shadow().map(Blocking::read).unwrap_or_default();
        if self.choices.never_waits_to_send {
            self.blocking.send = Some(Duration::ZERO);
        }
        if self.choices.never_waits_to_receive {
            self.blocking.recv = Some(Duration::ZERO);
        }
    }

    pub(super) fn apply_defaults(&mut self) {
        if self.endpoint.runtime.options.nodelay && self.endpoint.transport == Transport::Tcp {
            self.shadow()
                .map(|shadow| shadow.set(IPPROTO_TCP, libc::TCP_NODELAY, &1));
        }
        if !self.endpoint.runtime.options.multicast_loop
            && self.endpoint.transport == Transport::Udp
            && let Some(shadow) = self.shadow()
        {
            let _ = shadow.set(libc::IPPROTO_IP, libc::IP_MULTICAST_LOOP, &0);
            let _ = shadow.set(libc::IPPROTO_IPV6, libc::IPV6_MULTICAST_LOOP, &0);
        }
    }

    /// Has the path follow a change that the shadow has accepted.
    fn follow(&mut self, option: Option<(c_int, c_int)>) {
        let endpoint = self.endpoint;
        let followed = match self.split() {
            Some((shadow, Path::Stream(stream), choices)) => option
                .map_or(Ok(()), |(level, name)| {
                    stream.follow_option(shadow, choices, level, name)
                }),
            Some((shadow, Path::Datagrams(datagrams), choices)) => {
                with_room(|| datagrams.follow(endpoint, shadow, choices))
            }
            Some((shadow, Path::Local(stream), _)) => option.map_or(Ok(()), |(level, name)| {
                stream.follow_option(shadow, level, name)
            }),
            _ => return,
        };
        if option.is_some_and(|(level, _)| level == SOL_SOCKET) {
            self.read_blocking();
        }
        if let Err(reason) = followed {
            let can_wait = matches!(&self.path, Path::Stream(stream) if stream.is_blocked());
            self.withdraw(reason, !can_wait);
        }
    }
}

impl Locked<'_> {
    /// `setsockopt`. The shadow checks and stores every value.
    pub fn set_option(&mut self, level: c_int, name: c_int, value: &[u8]) -> Result<(), Errno> {
        self.recall();
        if let Some(extension) = Extension::parse(level, name, value) {
            return self.extend(extension?, (level, name));
        }
        let supported = match self.held.endpoint.transport {
            Transport::Tcp => stream::supports(level, name, value),
            Transport::Udp => datagram::supports(level, name, value),
        };
        if !supported {
            self.withdraw(Reason::passing(
                "it was asked for an option that only the kernel implements",
            ));
        }
        let held = &mut self.held;
        let translated = extensions::for_kernel(level, name, value);
        let result = (held.shadow().ok_or(Errno::BADF)?).set(
            level,
            name,
            translated.as_ref().map_or(value, |value| value),
        );
        result.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::INVAL))?;
        if (level, name) == (IPPROTO_TCP, libc::TCP_CONGESTION) {
            held.choices.congestion = Some(extensions::congestion(value));
        }
        let is_negative = address::field(value, 0).is_some_and(|it| i64::from_ne_bytes(it) < 0);
        match (level, name) {
            (SOL_SOCKET, libc::SO_SNDTIMEO) => held.choices.never_waits_to_send = is_negative,
            (SOL_SOCKET, libc::SO_RCVTIMEO) => held.choices.never_waits_to_receive = is_negative,
            _ => {}
        }
        datagram::note_choice(&mut held.choices, level, name, value);
        if supported {
            held.follow(Some((level, name)));
        } else {
            held.choices.unsupported = true;
            match held.path {
                Path::Local(_) => _ = held.withdraw(Reason::UNSUPPORTED, true),
                _ => held.stay(Reason::UNSUPPORTED),
            }
        }
        Ok(())
    }

    fn extend(&mut self, extension: Extension, option: (c_int, c_int)) -> Result<(), Errno> {
        match extension {
            Extension::RingLogic(affinity) => self.held.choices.affinity = affinity,
            Extension::ShutdownRx => {
                self.hand_back(Reason::lasting("it was given SO_XLIO_SHUTDOWN_RX"))
            }
            Extension::VlanTag(_) if self.held.endpoint.transport != Transport::Tcp => {
                return Err(Errno::NOPROTOOPT);
            }
            Extension::VlanTag(tag) => {
                // Only our stack can tag its frames.
                (self.held.choices.vlan, self.held.countdown) = (tag, 0);
                self.held.follow(Some(option));
            }
        }
        Ok(())
    }

    /// Says whether to accelerate it where the frontend has no rule. Accepted sockets inherit that.
    pub fn set_default(&mut self, accelerate: bool) {
        self.held.choices.default = Some(accelerate);
    }

    /// `getsockopt`: the length written, or `None` if the shadow has the answer.
    pub fn get_option(&mut self, level: c_int, name: c_int, value: &mut [u8]) -> Option<usize> {
        // Only these differ on a parked shadow, and a child may ask for the rest at no cost.
        if !stream::answers(level, name) {
            return None;
        }
        self.engage();
        if (level, name) == (IPPROTO_TCP, libc::TCP_ZEROCOPY_RECEIVE) {
            self.hand_back(Reason::UNSUPPORTED);
        }
        match self.held.split()? {
            (shadow, Path::Stream(stream), _) => stream.get_option(shadow, level, name, value),
            (shadow, Path::Local(stream), _) if (level, name) == (IPPROTO_TCP, libc::TCP_INFO) => {
                stream.tcp_info(shadow, value)
            }
            _ => None,
        }
    }

    /// Runs a change of `O_NONBLOCK` or `O_ASYNC`.
    pub fn change_flags<T>(&mut self, change: impl FnOnce() -> T) -> T {
        self.recall();
        let result = change();
        if let (true, Some(Ok(flags))) = (
            self.held.path.is_ours(),
            self.held.shadow().map(fcntl_getfl),
        ) {
            self.held.blocking.nonblocking = flags.contains(OFlags::NONBLOCK);
            if flags.contains(OFlags::ASYNC) {
                self.withdraw(Reason::UNSUPPORTED);
            }
        }
        result
    }

    /// After `bind`, `connect` or `accept` has succeeded.
    pub fn addresses_changed(&mut self) {
        self.held.follow(None);
        if self.held.endpoint.runtime.options.adopt_after == 0 {
            self.held.countdown = 0;
        }
        self.engage();
    }

    /// `shutdown`, or `None` if the caller is to ask the kernel.
    pub fn shutdown(&mut self, how: Shutdown) -> Option<Result<(), Errno>> {
        self.engage();
        match self.held.path.shutdown(how) {
            Ok(()) => Some(Ok(())),
            Err(Stop::Failed(errno)) => Some(Err(errno)),
            Err(Stop::HandBack(reason)) => {
                self.withdraw(reason);
                None
            }
        }
    }

    /// Whether the connection is over, although its parked shadow still has a peer.
    pub fn has_ended(&self) -> bool {
        matches!(&self.held.path, Path::Stream(stream) if stream.has_ended())
    }

    /// The length of a queue, or `None` if the shadow has the answer.
    pub fn queued(&mut self, queue: Queue) -> Option<usize> {
        self.engage();
        match self.held.split()? {
            (shadow, Path::Datagrams(datagrams), _) if queue == Queue::Unread => {
                datagrams.next_len(shadow)
            }
            (shadow, path, _) => path.queued(shadow.0, queue),
        }
    }
}
