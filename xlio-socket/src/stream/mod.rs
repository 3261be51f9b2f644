//! A TCP connection on an engine.

mod admission;
mod autocork;
mod checkpoint;
mod driving;
mod info;
mod moves;
mod options;

use std::fmt;
use std::net::Shutdown;
use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use xlio_host::{Checkpoint, KernelTcpInfo, RouteKey};
use xlio_netstack::{Path, Readiness, RecvMode, TcpError, TcpId, TcpStack};
use xlio_ring::Flow;

pub(crate) use info::answers;
use options::Settings;
pub(crate) use options::{has_kernel_only_option, supports};

use crate::admission::Admitted;
use crate::interface::Interface;
use crate::workers::Proxy;
use crate::{
    Incoming, Outgoing, Queue, Reason, Received, Runtime, Socket, Stop, Thread, burst, clock,
};

pub(crate) struct Stream {
    runtime: &'static Runtime,
    interface: &'static Interface,
    id: TcpId,
    token: usize,
    /// Names the shadow to the keeper.
    cookie: u64,
    /// Present if there is a keeper.
    checkpoint: Option<Checkpoint>,
    flow: Flow,
    key: RouteKey,
    path: Path,
    /// `None` while the policy refuses it and the kernel cannot take it back. Its path is then blocked.
    admitted: Option<Admitted>,
    settings: Settings,
    /// The kernel's counters at adoption, to which ours are added.
    before: KernelTcpInfo,
    /// Bytes that the kernel may have sent, so that their acknowledgment says nothing of the ring.
    inherited: u64,
    silence: moves::Silence,
    autocork: autocork::Autocork,
    /// Present if a worker drives its engine.
    proxy: Option<Box<Proxy>>,
}

impl Stream {
    pub(crate) fn interface(&self) -> &'static Interface {
        self.interface
    }

    #[inline]
    fn received(&self, len: usize, mode: RecvMode) -> Received {
        if let Some(checkpoint) = self.checkpoint.as_ref().filter(|_| mode != RecvMode::Peek) {
            checkpoint.count_read(len);
        }
        Received::bytes(len)
    }
}

impl fmt::Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the connection from {} to {}",
            self.key.local, self.key.remote
        )
    }
}

pub(crate) fn errno(error: TcpError) -> Errno {
    match error {
        TcpError::WouldBlock => Errno::AGAIN,
        TcpError::Reset => Errno::CONNRESET,
        TcpError::Refused => Errno::CONNREFUSED,
        TcpError::TimedOut => Errno::TIMEDOUT,
        TcpError::Unreachable => Errno::HOSTUNREACH,
        TcpError::BrokenPipe => Errno::PIPE,
        _ => Errno::NOTCONN,
    }
}

const KERNEL_ONLY: Stop = Stop::HandBack(Reason::lasting(
    "a call used a flag or a control message that only the kernel implements",
));

#[inline]
pub(crate) fn check_call(message: &Outgoing<'_, '_>) -> Result<(), Stop> {
    if message.control.is_empty() && message.flags & libc::MSG_FASTOPEN == 0 {
        Ok(())
    } else {
        Err(KERNEL_ONLY)
    }
}

#[inline]
pub(crate) fn recv_mode(flags: libc::c_int) -> Result<RecvMode, Stop> {
    match (flags & libc::MSG_PEEK != 0, flags & libc::MSG_TRUNC != 0) {
        _ if flags & libc::MSG_ERRQUEUE != 0 => Err(Errno::AGAIN.into()),
        (false, false) => Ok(RecvMode::Consume),
        (true, false) => Ok(RecvMode::Peek),
        (false, true) => Ok(RecvMode::Discard),
        (true, true) => Err(KERNEL_ONLY),
    }
}

impl Socket for Stream {
    #[inline]
    fn send(&mut self, _: BorrowedFd<'_>, message: &Outgoing<'_, '_>) -> Result<usize, Stop> {
        check_call(message)?;
        let more = message.flags & libc::MSG_MORE != 0;
        let ends_record = message.flags & libc::MSG_EOR != 0;
        let len = message.data.iter().map(|slice| slice.len()).sum();
        if !ends_record && let Some(sent) = self.queue_for_worker(message.data, len, more) {
            return Ok(sent);
        }
        let now = clock::now();
        let gathers = self.runtime.options.autocork && self.proxy.is_none();
        let holds = gathers && self.autocork.holds(now, len) && !ends_record;
        let mut engine = self.engine()?;
        let mut result = self.queue(&mut engine, now, message.data, len, more)?;
        if holds && result == Ok(len) {
            engine.flush_soon();
            return Ok(len);
        }
        if result == Err(TcpError::WouldBlock) && engine.poll(now) > 0 {
            result = self.queue(&mut engine, now, message.data, len, more)?;
        }
        if ends_record && result == Ok(len) {
            engine.stack.tcp(self.id).end_record();
        }
        let is_one_of_many =
            gathers && Thread::existing().is_some_and(|thread| thread.answers.count(now));
        let waits =
            is_one_of_many && len <= burst::SMALL && result == Ok(len) && engine.joins_burst(now);
        // A program that only sends must still take in its acknowledgments.
        engine.gathering(waits, |engine| engine.poll(now));
        drop(engine);
        self.autocork.sent();
        Ok(result.map_err(errno)?)
    }

    #[inline]
    fn recv(
        &mut self,
        _: BorrowedFd<'_>,
        message: &mut Incoming<'_, '_>,
    ) -> Result<Received, Stop> {
        let mode = recv_mode(message.flags)?;
        self.autocork.interrupt();
        let proxy = self.proxy.as_mut().filter(|_| mode == RecvMode::Consume);
        match proxy.and_then(|proxy| proxy.recv(message.data)) {
            Some(0) => return Err(Errno::AGAIN.into()),
            Some(len) => return Ok(self.received(len, mode)),
            None => {}
        }
        let (mut engine, now) = (self.engine()?, clock::now());
        let waits = engine.stack.ring().burst.lasts(now);
        let result = engine.gathering(waits, |engine| {
            engine.poll(now);
            let result = engine.stack.tcp_recv(now, self.id, message.data, mode);
            // The program may be waiting for the answer to a frame that is held.
            engine.stack.ring_mut().burst.corked &= result.is_ok();
            engine.flush(now);
            result
        });
        Ok(self.received(result.map_err(errno)?, mode))
    }

    #[inline]
    fn readiness(&mut self, _: BorrowedFd<'_>) -> Readiness {
        if let Some(readiness) = self.proxy.as_ref().and_then(|proxy| proxy.readiness()) {
            return readiness;
        }
        self.engine()
            .map_or(Readiness::ERROR | Readiness::HANG_UP, |engine| {
                engine.stack.tcp_readiness(self.id)
            })
    }

    fn shutdown(&mut self, how: Shutdown) -> Result<(), Stop> {
        let (mut engine, now) = (self.engine()?, clock::now());
        engine.poll(now);
        let result = engine.stack.tcp(self.id).shutdown(now, how);
        engine.flush(now);
        Ok(result.map_err(errno)?)
    }

    fn queued(&mut self, _: BorrowedFd<'_>, queue: Queue) -> Option<usize> {
        let info = self.info()?;
        Some(match queue {
            Queue::Unread => info.unread,
            Queue::Unacknowledged => info.unacked,
            Queue::Unsent => info.unsent,
        } as usize)
    }
}
