//! The engine's side of the proxies: running their jobs, and publishing what the stack has.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use xlio_engine::StackRing;
use xlio_netstack::{Instant, NetStack, Readiness, TcpId, TcpOptions, TcpStack, TcpState};
use xlio_ring::{AnyRing, Buf, Ring};

use super::proxy::{Bytes, Inbox, Job, MORE, PLAIN, Proxy, SEND_BUFFERS, SendBuffer, Shared};
use crate::thread::Service;

type EngineStack = NetStack<StackRing<AnyRing>>;

/// Jobs between two looks at the ring.
const BATCH: usize = 256;

/// How many of the queued jobs to run.
#[derive(Clone, Copy)]
pub(crate) enum Limit {
    Batch,
    All,
}

/// One connection.
struct WorkerConnection {
    shared: Arc<Shared>,
    id: TcpId,
    /// The start of the stack's receive queue, which the program has been offered.
    lent: VecDeque<Buf>,
    lent_len: u32,
    /// Bytes of all its jobs of each kind.
    read: u64,
    written: u64,
    send_buffer: u32,
    /// Not while a call has the stack to itself, or with an option that a proxy knows nothing of.
    open: bool,
    /// Whether it is listed in `touched`.
    touched: bool,
}

pub(crate) struct Dispatcher {
    worker: &'static Service,
    inbox: Arc<Inbox>,
    /// Indexed by the stack's tokens.
    connections: Vec<Option<WorkerConnection>>,
    /// Those that the jobs of this batch were for.
    touched: Vec<u32>,
}

impl Dispatcher {
    pub(crate) fn new(worker: &'static Service) -> Self {
        Self {
            worker,
            inbox: Arc::new(Inbox::new()),
            connections: Vec::new(),
            touched: Vec::new(),
        }
    }

    /// How often a thread found the queue of jobs full.
    pub(crate) fn overflows(&self) -> u64 {
        self.inbox.overflows.load(Relaxed)
    }

    /// A proxy for a new connection, closed until it is [`reopen`](Self::reopen)ed.
    pub(crate) fn add(&mut self, token: usize, id: TcpId) -> Proxy {
        let shared = Arc::new(Shared::new());
        self.connections
            .resize_with(self.connections.len().max(token + 1), || None);
        self.connections[token] = Some(WorkerConnection {
            shared: shared.clone(),
            id,
            lent: VecDeque::new(),
            lent_len: 0,
            read: 0,
            written: 0,
            send_buffer: 0,
            open: false,
            touched: false,
        });
        Proxy {
            worker: self.worker,
            inbox: self.inbox.clone(),
            shared,
            token: token as u32,
            written: 0,
            read: 0,
            current: Cell::new(None),
        }
    }

    /// Only for a proxy that is [closed](Self::close).
    pub(crate) fn remove(&mut self, token: usize) {
        self.connections.get_mut(token).map(Option::take);
    }

    /// Runs queued jobs, and has the worker come back if a batch was not enough.
    pub(crate) fn run(&mut self, stack: &mut EngineStack, now: Instant, limit: Limit) {
        let Self {
            inbox,
            connections,
            touched,
            ..
        } = self;
        let mut count = 0;
        let run = |job: Job| {
            let (Job::Send { token, .. } | Job::Read { token, .. }) = job;
            // A proxy's jobs are all run before it is removed.
            let Some(Some(connection)) = connections.get_mut(token as usize) else {
                return;
            };
            match job {
                Job::Send {
                    outgoing,
                    len,
                    more,
                    ..
                } => connection.send(stack, now, (inbox, outgoing), len as usize, more),
                Job::Read { len, .. } => connection.read(stack, now, len),
            }
            if !std::mem::replace(&mut connection.touched, true) {
                touched.push(token);
            }
            count += 1;
        };
        match limit {
            Limit::Batch => (0..BATCH).map_while(|_| inbox.jobs.pop()).for_each(run),
            Limit::All => inbox.jobs.drain(run),
        }
        for token in touched.drain(..) {
            if let Some(connection) = &mut connections[token as usize] {
                connection.touched = false;
                connection.publish(stack);
            }
        }
        self.restock(stack);
        if count == BATCH {
            self.worker.wake();
        }
    }

    /// With a low pool the proxies run out of send buffers, and the stack's own limits apply.
    fn restock(&self, stack: &mut EngineStack) {
        let pool = stack.ring_mut().pool_mut();
        for (send_buffers, (size, count)) in self.inbox.send_buffers.iter().zip(SEND_BUFFERS) {
            // Idle send buffers must not be what makes a small pool low.
            while send_buffers.len() < count && pool.in_use() + size <= pool.limit() / 4 {
                let Some(mut buf) = pool.alloc(size) else {
                    break;
                };
                // SAFETY: the stack learns of the bytes only from the job that says they are written.
                let bytes = Bytes(unsafe { pool.expose(&mut buf) });
                if let Err(outgoing) = send_buffers.push(SendBuffer { buf, bytes }) {
                    pool.release(outgoing.buf);
                    break;
                }
            }
        }
    }

    /// Call before the connection's watchers hear of an event.
    #[inline]
    pub(crate) fn publish(&mut self, stack: &mut EngineStack, token: usize) {
        if let Some(Some(connection)) = self.connections.get_mut(token) {
            connection.publish(stack);
        }
    }

    /// Makes the stack the whole truth about a connection, for a call that holds its endpoint.
    pub(crate) fn close(&mut self, stack: &mut EngineStack, now: Instant, proxy: &Proxy) {
        self.run(stack, now, Limit::All);
        if let Some(Some(connection)) = self.connections.get_mut(proxy.token as usize) {
            proxy.current.take();
            connection.shared.pieces.drain(drop);
            let pool = stack.ring_mut().pool_mut();
            connection.lent.drain(..).for_each(|buf| pool.release(buf));
            (connection.lent_len, connection.open) = (0, false);
            connection.shared.state.store(0, Release);
            connection.shared.offered.store(connection.read, Release);
        }
    }

    pub(crate) fn reopen(&mut self, stack: &mut EngineStack, token: usize, options: &TcpOptions) {
        if let Some(Some(connection)) = self.connections.get_mut(token) {
            connection.open = options.recv_lowat <= 1 && options.notsent_lowat == u32::MAX;
            connection.send_buffer = options.send_buffer;
            connection
                .shared
                .ample
                .store(options.send_buffer / 2, Release);
            connection.publish(stack);
        }
    }
}

impl WorkerConnection {
    fn send(
        &mut self,
        stack: &mut EngineStack,
        now: Instant,
        (inbox, outgoing): (&Inbox, SendBuffer),
        len: usize,
        more: bool,
    ) {
        self.written += len as u64;
        let size = outgoing.bytes.0.len();
        let mut sent = 0;
        // The bytes of a connection that has failed are lost. Its error is for the program's next call.
        if len == 0 || stack.tcp_readiness(self.id).contains(Readiness::FINISHED) {
            sent = len;
        } else if len <= size / 4 {
            // SAFETY: the program has written it, and is done.
            let data = &unsafe { outgoing.bytes.0.as_ref() }[..len];
            sent = (stack.tcp_send(now, self.id, &[IoSlice::new(data)], more)).unwrap_or(0);
        }
        let unused = if sent < len {
            // This needs no memory, and the proxy's credit has made sure of the room.
            let _ = stack.tcp_send_span(
                now,
                self.id,
                outgoing.buf.span().slice(sent, len - sent),
                more,
            );
            Err(outgoing)
        } else {
            inbox.send_buffers[usize::from(size > SEND_BUFFERS[0].0)].push(outgoing)
        };
        if let Err(outgoing) = unused {
            stack.ring_mut().pool_mut().release(outgoing.buf);
        }
    }

    fn read(&mut self, stack: &mut EngineStack, now: Instant, len: u32) {
        self.read += u64::from(len);
        self.lent_len -= len;
        stack.tcp(self.id).discard(now, len);
        let (pool, mut left) = (stack.ring_mut().pool_mut(), len as usize);
        while let Some(buf) = self.lent.pop_front_if(|buf| buf.len() <= left) {
            left -= buf.len();
            pool.release(buf);
        }
        if let Some(buf) = self.lent.front_mut() {
            buf.advance(left);
        }
    }

    fn publish(&mut self, stack: &mut EngineStack) {
        let shared = &*self.shared;
        let usual = Readiness::READABLE | Readiness::WRITABLE;
        let plain = self.open && usual.contains(stack.tcp_readiness(self.id));
        let Some(info) = stack
            .tcp_info(Instant::default(), self.id)
            .filter(|info| plain && info.state == TcpState::Established)
        else {
            return shared.state.store(0, Release);
        };
        while self.lent_len < info.unread {
            let span = stack.tcp(self.id).peek_span(self.lent_len);
            let pool = stack.ring_mut().pool_mut();
            if span.is_empty() || shared.pieces.push(Bytes(pool.bytes(span).into())).is_err() {
                break;
            }
            self.lent.push_back(pool.retain(span));
            self.lent_len += span.len() as u32;
        }
        // Send buffers may be left when the pool is low, and the socket is then not writable for all that.
        let room = match stack.ring().pool().is_low() {
            true => 0,
            false => self.send_buffer.saturating_sub(info.unacked),
        };
        shared.credit.store(self.written + u64::from(room), Release);
        shared
            .offered
            .store(self.read + u64::from(self.lent_len), Release);
        let more = if self.lent_len < info.unread { MORE } else { 0 };
        shared.state.store(PLAIN | more, Release);
    }
}
