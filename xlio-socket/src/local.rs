//! A TCP connection on shared memory.

use std::net::Shutdown;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};

use libc::{IPPROTO_TCP, SOL_SOCKET, c_int};
use xlio_host::policy::{Carrier, Direction, Refusal, Release, Request, Review};
use xlio_host::{KernelTcpInfo, LOOPBACK_INDEX, Shadow};
use xlio_local::{Channel, Halt, Lookout, Offer, Pairing, Verdict};
use xlio_netstack::Readiness;
use xlio_ring::Transport;
use xlio_stats::Record;
use zerocopy::IntoBytes;

use crate::admission::Admitted;
use crate::network::route_key;
use crate::stream::{check_call, has_kernel_only_option, recv_mode};
use crate::{Endpoint, Incoming, Outgoing, Queue, Reason, Received, Runtime, Socket, Stop};

pub(crate) const WITHDRAWN: Reason = Reason::passing("its peer has left shared memory");
pub(crate) const ALONE: Reason =
    Reason::passing("its peer on this host is not preloaded, or has not come yet");
const NO_ADDRESS_SPACE: Reason = Reason::passing(
    "same-host streams have their share of the process's address space (ulimit -v)",
);
const LOW_WATER_MARK: Reason =
    Reason::lasting("it has a receive low-water mark, which same-host streams lack");

pub(crate) struct LocalStream {
    runtime: &'static Runtime,
    owner: Weak<Endpoint>,
    channel: Box<Channel>,
    admitted: Box<Admitted>,
    /// Whether it is on housekeeping's list.
    examined: bool,
    /// Why it is leaving shared memory, while it still reads what a stopped or dead peer has written.
    leaving: Option<Reason>,
}

impl LocalStream {
    /// `None` if the peer is on another host. `commit` has the last word before the move.
    pub(crate) fn adopt(
        runtime: &'static Runtime,
        owner: &Arc<Endpoint>,
        (shadow, accepted): (Shadow<'_>, bool),
        offer: &mut Offer,
        commit: impl FnOnce() -> Result<(), Reason>,
    ) -> Result<Option<Self>, Reason> {
        if runtime.same_host.lock().hub.is_short_of_address_space() {
            return match shadow.local_peer()? {
                Some(_) => Err(NO_ADDRESS_SPACE),
                None => Ok(None),
            };
        }
        let pairing = runtime.same_host.lock().hub.pair(shadow, offer);
        let mut channel = match pairing {
            Ok(Pairing::Ready(channel)) => channel,
            Ok(Pairing::Never(reason)) => return Err(Reason::lasting(reason)),
            Ok(Pairing::Waiting) => return Err(ALONE),
            Ok(_) => return Ok(None),
            // The wire does not need what has failed.
            Err(_) if !runtime.interfaces.is_empty() => return Ok(None),
            Err(error) => return Err(error.into()),
        };
        if has_kernel_only_option(shadow) {
            return Err(Reason::UNSUPPORTED);
        }
        check_low_water_mark(shadow)?;
        check_buffers(shadow)?;
        let admitted = runtime.admit(shadow, request(shadow)?)?;
        let release = || runtime.release(admitted, Release::Returned);
        if let Err(reason) = commit() {
            release();
            offer.keep(channel);
            return Err(reason);
        }
        runtime.same_host.mark_used();
        let attached =
            (runtime.same_host.lock().hub).attach(&mut channel, shadow, accepted, owner.clone());
        attached.inspect_err(|_| release())?;
        runtime.kick();
        Ok(Some(Self {
            runtime,
            owner: Arc::downgrade(owner),
            channel,
            admitted: Box::new(admitted),
            examined: false,
            leaving: None,
        }))
    }

    /// Why to hand it back, or `None` if it must first read a stopped or dead peer's bytes.
    pub(crate) fn withdraw(&mut self, shadow: Shadow<'_>, reason: Reason) -> Option<Reason> {
        if self.leaving.is_none() || reason.is_lasting() {
            self.leaving = Some(reason);
        }
        self.leaving.take_if(|_| self.channel.withdraw(shadow))
    }

    /// False if bytes were lost, and the connection reset.
    pub(crate) fn hand_back(&mut self, shadow: Shadow<'_>, closing: bool) -> bool {
        self.runtime
            .same_host
            .lock()
            .hub
            .detach(&self.channel, Some(shadow));
        let is_intact = self.channel.retire(shadow, closing);
        self.runtime.release(*self.admitted, Release::Returned);
        is_intact
    }

    /// Its shadow is gone.
    pub(crate) fn abandon(&self) {
        self.runtime
            .same_host
            .lock()
            .hub
            .detach(&self.channel, None);
        self.runtime.release(*self.admitted, Release::Returned);
    }

    pub(crate) fn refusal<'a>(&self, review: &'a Review) -> Option<&'a Refusal> {
        self.admitted.refusal(review)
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
                let admitted = self.runtime.admit(shadow, request(shadow)?)?;
                let replaced = std::mem::replace(&mut *self.admitted, admitted);
                self.runtime.release(replaced, Release::Returned);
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
    pub(crate) fn lookout(&self) -> Lookout {
        self.channel.lookout()
    }

    /// What to tell its watchers, or `None` to hand it back.
    pub(crate) fn attend(&mut self, shadow: Shadow<'_>) -> Option<Readiness> {
        // Its writer may have been paused just now.
        self.examine_soon();
        self.channel.attend(shadow)
    }

    /// Whether to examine it again.
    pub(crate) fn examine(&mut self, shadow: Shadow<'_>) -> Result<bool, Reason> {
        match self.channel.examine(shadow) {
            _ if self.is_over() => return Err(WITHDRAWN),
            Verdict::Stalled => return Err(Reason::passing("its peer has stopped reading")),
            verdict => self.examined = verdict == Verdict::Busy,
        }
        Ok(self.examined)
    }

    #[inline]
    fn examine_soon(&mut self) {
        if !std::mem::replace(&mut self.examined, true)
            && self.runtime.same_host.examine_soon(self.owner.clone())
        {
            self.runtime.kick();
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

fn check_low_water_mark(shadow: Shadow<'_>) -> Result<(), Reason> {
    match shadow.int(SOL_SOCKET, libc::SO_RCVLOWAT) {
        Ok(2..) => Err(LOW_WATER_MARK),
        _ => Ok(()),
    }
}

/// A program that makes a direction's two buffers far smaller than a ring counts on being held up.
fn check_buffers(shadow: Shadow<'_>) -> Result<(), Reason> {
    /// Linux's default for the receive buffer alone.
    const LEAST: u32 = 128 << 10;
    let [send, receive] = [libc::SO_SNDBUF, libc::SO_RCVBUF]
        .map(|name| shadow.get(SOL_SOCKET, name).unwrap_or(LEAST));
    if send.min(receive) < LEAST
        && let Some(peer) = shadow.local_peer()?
        && (send.saturating_add(peer.receive_buffer)).min(receive.saturating_add(peer.send_buffer))
            < LEAST
    {
        return Err(Reason::lasting(
            "its buffers are smaller than a same-host ring",
        ));
    }
    Ok(())
}

/// In the kernel, a connection within one host goes through the loopback device.
fn request(shadow: Shadow<'_>) -> Result<Request, Reason> {
    let key = route_key(shadow, Transport::Tcp, shadow.local()?, shadow.remote()?);
    let (direction, carrier) = (Direction::Both, Carrier::SharedMemory);
    Ok(Request::new(
        shadow,
        key,
        LOOPBACK_INDEX,
        direction,
        carrier,
    ))
}

#[inline]
fn stop(halt: Halt) -> Stop {
    match halt {
        Halt::Failed(errno) => Stop::Failed(errno),
        _ => Stop::HandBack(WITHDRAWN),
    }
}

impl Socket for LocalStream {
    #[inline(always)]
    fn send(&mut self, shadow: BorrowedFd<'_>, message: &Outgoing<'_, '_>) -> Result<usize, Stop> {
        check_call(message)?;
        let result = self.channel.send(Shadow(shadow), message.data);
        self.examine_soon();
        result.map_err(stop)
    }

    #[inline(always)]
    fn recv(
        &mut self,
        shadow: BorrowedFd<'_>,
        message: &mut Incoming<'_, '_>,
    ) -> Result<Received, Stop> {
        self.channel
            .recv(Shadow(shadow), message.data, recv_mode(message.flags)?)
            .map(Received::bytes)
            .map_err(stop)
    }

    #[inline]
    fn readiness(&mut self, shadow: BorrowedFd<'_>) -> Readiness {
        self.channel.readiness(Shadow(shadow))
    }

    fn shutdown(&mut self, _: Shutdown) -> Result<(), Stop> {
        Err(Stop::HandBack(Reason::SHUT_DOWN))
    }

    fn queued(&mut self, shadow: BorrowedFd<'_>, queue: Queue) -> Option<usize> {
        (queue == Queue::Unread).then(|| self.channel.unread(Shadow(shadow)))
    }
}
