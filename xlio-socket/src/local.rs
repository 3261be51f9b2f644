//! The data path of a TCP connection on shared memory. Its shadow stays live, and carries no data.

use std::sync::{Arc, Weak};

use libc::{IPPROTO_TCP, SOL_SOCKET, c_int};
use xlio_engine::{Admitted, Usage};
use xlio_host::policy::{Carrier, Direction, Refusal, Request, Review};
use xlio_host::sync::lock;
use xlio_host::{KernelTcpInfo, LOOPBACK_INDEX, LinuxHost, Shadow};
use xlio_local::{Activity, CallError, Channel, Obstacle, Offer, Pairing, RingPoller};
use xlio_netstack::Readiness;
use xlio_ring::Transport;
use xlio_stats::Record;
use zerocopy::IntoBytes;

use crate::config::{SocketConfig, route_key};
use crate::data_path::{DataPath, Stop};
use crate::owner::Owner;
use crate::same_host::SameHost;
use crate::stream::check_options;
use crate::{Incoming, Outgoing, Queue, Reason, Received, Runtime, Thread, Watchers};

pub(crate) struct LocalStream {
    runtime: &'static Runtime,
    owner: Weak<dyn Owner>,
    channel: Box<Channel>,
    poll_set: usize,
    usage: Usage,
    /// Sends and receives. It wraps, which is the sign of a stream that may be busy.
    calls: u8,
    /// Present until it leaves, unless the daemon alone judges it.
    admitted: Option<Box<Admitted<LinuxHost>>>,
    /// Whether it is on housekeeping's list.
    examined: bool,
    /// Why it is leaving shared memory, while it still reads what a stopped or dead peer has written.
    leaving: Option<Reason>,
}

impl LocalStream {
    /// `None` if the peer is on another host. `commit` has the last word before the move.
    pub(crate) fn adopt(
        runtime: &'static Runtime,
        owner: &Arc<dyn Owner>,
        shadow: Shadow<'_>,
        config: &SocketConfig,
        offer: &mut Offer,
        commit: impl FnOnce() -> Result<(), Reason>,
    ) -> Result<Option<Self>, Reason> {
        if runtime.same_host.lock().streams.is_short_of_address_space() {
            return match shadow.local_peer()? {
                Some(_) => Err(Reason::NoAddressSpace),
                None => Ok(None),
            };
        }
        let mut channel = match runtime.same_host.pair(runtime.options(), shadow, offer) {
            Pairing::Ready(channel) => channel,
            Pairing::Waiting(obstacle) => return Err(reason_for(obstacle)),
            _ => return Ok(None),
        };
        check_options(shadow)?;
        check_low_water_mark(shadow)?;
        check_buffers(shadow)?;
        let admitted = (!channel.is_introduced()).then(|| admit(runtime, shadow));
        let admitted = admitted.transpose()?;
        if let Err(reason) = commit() {
            offer.keep(channel);
            return Err(reason);
        }
        let (same_host, thread) = (&runtime.same_host, Thread::existing().map_or(0, Thread::id));
        let poll_set = lock(&same_host.placement).engine_of(thread).unwrap_or(0);
        (same_host.poll_set(poll_set)).insert(&mut channel, owner.clone());
        let attached =
            (same_host.lock().streams).attach(&mut channel, shadow, config.accepted, owner.clone());
        if let Err(error) = attached {
            same_host.poll_set(poll_set).remove(&channel);
            return Err(reason_for(error.into()));
        }
        runtime.wake_housekeeping();
        Ok(Some(Self {
            runtime,
            owner: Arc::downgrade(owner),
            channel,
            poll_set,
            usage: Usage::new(thread),
            calls: 0,
            admitted,
            examined: false,
            leaving: None,
        }))
    }

    /// Why to hand it back, or `None` if it must first read a stopped or dead peer's bytes.
    pub(crate) fn begin_hand_back(&mut self, shadow: Shadow<'_>, reason: Reason) -> Option<Reason> {
        if self.leaving.is_none() || reason.is_permanent() {
            self.leaving = Some(reason);
        }
        self.leaving.take_if(|_| self.channel.withdraw(shadow))
    }

    /// False if bytes were lost, and the connection reset.
    pub(crate) fn hand_back(&mut self, shadow: Shadow<'_>, closing: bool) -> bool {
        self.detach(Some(shadow));
        let is_intact = self.channel.retire(shadow, closing);
        self.admitted = None;
        is_intact
    }

    /// Its shadow is gone.
    pub(crate) fn abandon(&mut self) {
        self.detach(None);
        self.admitted = None;
    }

    fn detach(&self, shadow: Option<Shadow<'_>>) {
        let same_host = &self.runtime.same_host;
        same_host.poll_set(self.poll_set).remove(&self.channel);
        same_host.lock().streams.detach(&self.channel, shadow);
    }

    #[inline]
    pub(crate) fn engine_number(&self) -> usize {
        SameHost::engine_number(self.poll_set)
    }

    #[inline(always)]
    fn count_call(&mut self) {
        self.usage.count(Thread::use_engine(self.engine_number()));
        self.calls = self.calls.wrapping_add(1);
        if self.calls == 0 {
            self.runtime.same_host.note_activity();
        }
    }

    /// Counts it towards its thread's load, once in each round, and says whether it belongs in another poll set.
    pub(crate) fn is_misplaced(&mut self, watchers: &Watchers, moves: u32) -> bool {
        let least_streak = self.runtime.options().migration_calls;
        let waiters = watchers.waiters(self.usage.thread());
        let mut placement = lock(&self.runtime.same_host.placement);
        placement.observe(&mut self.usage, waiters, self.poll_set, moves, least_streak)
    }

    /// A signal that is on its way to the old set is lost, so its watchers must then look at it.
    pub(crate) fn join_poll_set_of_thread(&mut self, owner: Arc<dyn Owner>) {
        let same_host = &self.runtime.same_host;
        same_host.poll_set(self.poll_set).remove(&self.channel);
        self.poll_set = (lock(&same_host.placement).engine_of(self.usage.thread())).unwrap_or(0);
        (same_host.poll_set(self.poll_set)).insert(&mut self.channel, owner);
    }

    /// Its path, for the log.
    pub(crate) fn describe(&self) -> String {
        match self.poll_set {
            0 => "local".into(),
            number => format!("local poll_set={number}"),
        }
    }

    pub(crate) fn refusal<'a>(&self, review: &'a Review) -> Option<&'a Refusal> {
        self.admitted.as_ref()?.refusal(review)
    }

    /// The shadow stays live, so it alone follows every option but these.
    pub(crate) fn follow_option(
        &mut self,
        shadow: Shadow<'_>,
        level: c_int,
        name: c_int,
    ) -> Result<(), Reason> {
        match (level, name) {
            (SOL_SOCKET, libc::SO_RCVLOWAT) => check_low_water_mark(shadow),
            (
                SOL_SOCKET,
                libc::SO_SNDBUF | libc::SO_RCVBUF | libc::SO_SNDBUFFORCE | libc::SO_RCVBUFFORCE,
            ) => check_buffers(shadow),
            (SOL_SOCKET, libc::SO_MARK | libc::SO_PRIORITY)
            | (libc::IPPROTO_IP, libc::IP_TOS)
            | (libc::IPPROTO_IPV6, libc::IPV6_TCLASS) => {
                if self.channel.is_watched() {
                    return Err(reason_for(Obstacle::Recalled));
                }
                self.admitted = Some(admit(self.runtime, shadow)?);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn is_over(&self) -> bool {
        self.channel.is_over()
    }

    #[inline]
    pub(crate) fn ring_poller(&self) -> RingPoller {
        self.channel.ring_poller()
    }

    /// What to tell its watchers, or `None` to hand it back.
    pub(crate) fn attend(&mut self, shadow: Shadow<'_>) -> Option<Readiness> {
        // Its writer may have been paused just now.
        self.examine_soon();
        self.channel.attend(shadow)
    }

    /// Looks for a stall, and has housekeeping come back while it is being written to.
    pub(crate) fn check(&mut self, shadow: Shadow<'_>) -> Result<(), Reason> {
        if let Some(obstacle) = self.channel.revocation() {
            return Err(reason_for(obstacle));
        }
        match self.channel.examine(shadow) {
            _ if self.is_over() => return Err(Reason::PeerLeft),
            Activity::Stalled => return Err(Reason::PeerStalled),
            activity => self.examined = activity == Activity::Busy,
        }
        if self.examined {
            self.runtime.same_host.examine_soon(self.owner.clone());
        }
        Ok(())
    }

    #[inline]
    fn examine_soon(&mut self) {
        if !std::mem::replace(&mut self.examined, true)
            && self.runtime.same_host.examine_soon(self.owner.clone())
        {
            self.runtime.wake_housekeeping();
        }
    }

    pub(crate) fn record(&self, record: Record) -> Record {
        let (sent, received) = self.channel.totals();
        record
            .text("path", "local")
            .number("rx_bytes", received)
            .number("tx_bytes", sent)
    }

    /// The shadow's `TCP_INFO`, with the bytes that went round it.
    pub(crate) fn tcp_info(&self, shadow: Shadow<'_>, value: &mut [u8]) -> Option<usize> {
        let len = shadow.get_bytes(IPPROTO_TCP, libc::TCP_INFO, value).ok()?;
        let (info, (sent, received)) = (shadow.tcp_info().ok()?, self.channel.totals());
        let info = KernelTcpInfo {
            bytes_sent: info.bytes_sent + sent,
            bytes_acked: info.bytes_acked + sent,
            bytes_received: info.bytes_received + received,
            ..info
        };
        value[..len]
            .iter_mut()
            .zip(info.as_bytes())
            .for_each(|(to, from)| *to = *from);
        Some(len)
    }
}

fn reason_for(obstacle: Obstacle) -> Reason {
    match obstacle {
        Obstacle::Policy(refusal) => Reason::Policy(refusal),
        obstacle => Reason::SameHost(obstacle.to_string()),
    }
}

/// Takes this end's next turn with its peer. The checks for adoption have passed once, and need be
/// made again only after the last turn.
pub(crate) fn continue_pairing(
    runtime: &Runtime,
    shadow: Shadow<'_>,
    offer: &mut Offer,
) -> Result<(), Reason> {
    match runtime.same_host.pair(runtime.options(), shadow, offer) {
        Pairing::Ready(channel) => offer.keep(channel),
        Pairing::Waiting(obstacle) => return Err(reason_for(obstacle)),
        _ => {}
    }
    Ok(())
}

/// A connection that no ring will carry may still find its peer through the daemon.
pub(crate) fn unless_pairing(reason: Reason, offer: &Offer) -> Reason {
    match (reason, offer.obstacle()) {
        (Reason::InterfaceNotNamed, Some(Obstacle::NoDirectory)) => Reason::NoInterfaceOrDaemon,
        (reason @ Reason::InterfaceNotNamed, Some(obstacle)) => {
            Reason::SameHost(format!("{reason}, and {obstacle}"))
        }
        (reason, _) => reason,
    }
}

fn check_low_water_mark(shadow: Shadow<'_>) -> Result<(), Reason> {
    match shadow.int(SOL_SOCKET, libc::SO_RCVLOWAT) {
        Ok(2..) => Err(Reason::LowWaterMark),
        _ => Ok(()),
    }
}

/// A program that makes a direction's two buffers far smaller than a ring counts on being held up.
fn check_buffers(shadow: Shadow<'_>) -> Result<(), Reason> {
    /// Linux's default for the receive buffer alone.
    const LEAST: u32 = 128 << 10;
    let [send, receive] = [libc::SO_SNDBUF, libc::SO_RCVBUF]
        .map(|name| shadow.get(SOL_SOCKET, name).unwrap_or(LEAST));
    if send.min(receive) >= LEAST {
        return Ok(());
    }
    let least = match shadow.local_peer()? {
        Some(peer) => {
            (send.saturating_add(peer.receive_buffer)).min(receive.saturating_add(peer.send_buffer))
        }
        // The peer is out of sight, and judges its own receive buffer.
        None => receive.saturating_mul(2),
    };
    if least < LEAST {
        return Err(Reason::SmallBuffers);
    }
    Ok(())
}

/// In the kernel, a connection within one host goes through the loopback device.
fn admit(runtime: &Runtime, shadow: Shadow<'_>) -> Result<Box<Admitted<LinuxHost>>, Reason> {
    let key = route_key(shadow, Transport::Tcp, shadow.local()?, shadow.remote()?);
    let (direction, carrier) = (Direction::Both, Carrier::SharedMemory);
    let request = Request::new(shadow, key, LOOPBACK_INDEX, direction, carrier);
    Ok(Box::new(Admitted::new(runtime.host(), shadow, request)?))
}

#[inline]
fn stop(error: CallError) -> Stop {
    match error {
        CallError::Failed(errno) => Stop::Failed(errno),
        _ => Stop::HandBack(Reason::PeerLeft),
    }
}

impl DataPath for LocalStream {
    #[inline(always)]
    fn send(&mut self, shadow: Shadow<'_>, message: &Outgoing<'_, '_>) -> Result<usize, Stop> {
        message.check_for_stream()?;
        self.count_call();
        let result = self.channel.send(shadow, message.data);
        self.examine_soon();
        result.map_err(stop)
    }

    #[inline(always)]
    fn recv(
        &mut self,
        shadow: Shadow<'_>,
        message: &mut Incoming<'_, '_>,
    ) -> Result<Received, Stop> {
        let mode = message.stream_mode()?;
        self.count_call();
        self.channel
            .recv(shadow, message.data, mode)
            .map(Received::bytes)
            .map_err(stop)
    }

    #[inline]
    fn readiness(&mut self, shadow: Shadow<'_>) -> Readiness {
        Thread::use_engine(self.engine_number());
        self.channel.readiness(shadow)
    }

    fn queued(&mut self, shadow: Shadow<'_>, queue: Queue) -> Option<usize> {
        (queue == Queue::Unread).then(|| self.channel.unread(shadow))
    }
}
