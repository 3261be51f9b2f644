//! The data path of a TCP connection on an engine.
//!
//! Each call locks the engine, does its work on the stack and polls the ring once. With workers, sends
//! and reads go through the connection's [`Proxy`] instead, and take no lock.

mod autocork;
mod checkpoint;
mod info;
mod locking;
mod moves;
mod options;

use std::fmt;
use std::net::Shutdown;

use rustix::io::Errno;
use xlio_engine::extensions::errno;
use xlio_host::{Checkpoint, KernelTcpInfo, RouteKey, Shadow, clock};
use xlio_netstack::{Instant, Readiness, RecvMode, TcpError, TcpId, TcpStack};
use xlio_shm::access;

pub(crate) use info::answers;
use options::Settings;
pub(crate) use options::{check_options, supports};

use crate::data_path::{DataPath, Stop};
use crate::interface::{Interface, SocketEngine};
use crate::workers::{Limit, Proxy};
use crate::{Incoming, Outgoing, Queue, Reason, Received, Runtime, Thread};

/// A longer write pays for its own system call, and joins no batch.
const MAX_BATCHED: usize = 4096;

pub(crate) struct Stream {
    runtime: &'static Runtime,
    interface: &'static Interface,
    id: TcpId,
    token: usize,
    /// Present if there is a keeper.
    checkpoint: Option<Checkpoint>,
    key: RouteKey,
    settings: Settings,
    /// The kernel's counters at adoption, to which ours are added.
    before: KernelTcpInfo,
    autocork: autocork::Autocork,
    /// Its sends and receives so far.
    pub(crate) calls: u32,
    bulk: xlio_engine::BulkMeter,
    usage: xlio_engine::Usage,
    /// Present if a worker drives its engine.
    proxy: Option<Box<Proxy>>,
}

/// Runs every send and read that is queued for an interface's worker.
fn drain_worker_queue(interface: &Interface) {
    if let Some(mut engine) = interface.engine() {
        engine.run_queued(Limit::All);
    }
}

impl Stream {
    pub(crate) fn interface(&self) -> &'static Interface {
        self.interface
    }

    #[inline]
    fn count_call(&mut self) {
        self.calls = self.calls.wrapping_add(1);
        (self.usage).count(Thread::use_engine(self.interface.engine_number));
    }

    #[inline]
    fn unread(&self, engine: &SocketEngine, now: Instant) -> usize {
        let info = engine.stack().tcp_info(now, self.id);
        info.map_or(0, |info| info.unread as usize)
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

impl DataPath for Stream {
    #[inline]
    fn send(&mut self, _: Shadow<'_>, message: &Outgoing<'_, '_>) -> Result<usize, Stop> {
        message.check_for_stream()?;
        self.count_call();
        let more = message.flags & libc::MSG_MORE != 0;
        let ends_record = message.flags & libc::MSG_EOR != 0;
        let len = message.len();
        if !ends_record && let Some(sent) = self.queue_for_worker(message.data, len, more) {
            return Ok(sent);
        }
        let now = clock::now();
        let gathers = self.runtime.options().autocork && self.proxy.is_none();
        let holds = gathers && self.autocork.holds(now, len, clock::off_processor) && !ends_record;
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
            engine.stack_mut().tcp(self.id).end_record();
        }
        let is_one_of_many =
            gathers && Thread::existing().is_some_and(|thread| thread.replies.count(now));
        let waits =
            is_one_of_many && len <= MAX_BATCHED && result == Ok(len) && engine.joins_batch(now);
        // A program that only sends must still take in its acknowledgments.
        engine.with_xmit_more(waits, |engine| engine.poll(now));
        drop(engine);
        self.autocork.sent(clock::now);
        Ok(result.map_err(errno)?)
    }

    #[inline]
    fn recv(&mut self, _: Shadow<'_>, message: &mut Incoming<'_, '_>) -> Result<Received, Stop> {
        let mode = message.stream_mode()?;
        self.count_call();
        self.autocork.interrupt();
        let proxy = self.proxy.as_mut().filter(|_| mode == RecvMode::Consume);
        match proxy
            .and_then(|proxy| proxy.recv(message.data, || drain_worker_queue(self.interface)))
        {
            Some(0) => return Err(Errno::AGAIN.into()),
            Some(len) => return Ok(self.received(len, mode)),
            None => {}
        }
        let (mut engine, now) = (self.engine()?, clock::now());
        let waits = engine.stack().ring().batch.is_open(now);
        let result = engine.with_xmit_more(waits, |engine| {
            if self.runtime.options().polls_before_read || self.unread(engine, now) == 0 {
                engine.poll(now);
            }
            if mode != RecvMode::Discard
                && !access::can_scatter(message.data, 0, self.unread(engine, now))
            {
                return Err(Stop::HandBack(Reason::BadPointer));
            }
            let result = engine
                .stack_mut()
                .tcp_recv(now, self.id, message.data, mode);
            // The program may be waiting for the answer to a frame that is held.
            engine.stack_mut().ring_mut().batch.xmit_more &= result.is_ok();
            engine.flush(now);
            Ok(result.map_err(errno)?)
        });
        Ok(self.received(result?, mode))
    }

    #[inline]
    fn readiness(&mut self, _: Shadow<'_>) -> Readiness {
        if let Some(readiness) = self.proxy.as_ref().and_then(|proxy| proxy.readiness()) {
            return readiness;
        }
        Thread::use_engine(self.interface.engine_number);
        self.engine()
            .map_or(Readiness::ERROR | Readiness::HANG_UP, |engine| {
                engine.stack().tcp_readiness(self.id)
            })
    }

    fn shutdown(&mut self, how: Shutdown) -> Result<(), Stop> {
        let (mut engine, now) = (self.engine()?, clock::now());
        engine.poll(now);
        let result = engine.stack_mut().tcp(self.id).shutdown(now, how);
        if how != Shutdown::Read && result.is_ok() {
            self.checkpoint.iter().for_each(Checkpoint::shut_down);
        }
        engine.flush(now);
        Ok(result.map_err(errno)?)
    }

    fn queued(&mut self, _: Shadow<'_>, queue: Queue) -> Option<usize> {
        let info = self.info()?;
        Some(match queue {
            Queue::Unread => info.unread,
            Queue::Unacknowledged => info.unacked,
            Queue::Unsent => info.unsent,
        } as usize)
    }
}
