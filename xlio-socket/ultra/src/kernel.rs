//! Sockets that the host's policy keeps on the kernel. They have the same events, but their data is copied.

use std::collections::{BTreeMap, VecDeque};
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll;
use rustix::net::{RecvFlags, SendFlags, Shutdown, SocketFlags};
use xlio_host::policy::Cause;
use xlio_host::{RouteKey, Shadow, canonical, clock, filter};
use xlio_netstack::Instant;
use xlio_ring::{Pool, Ring, Transport};

use crate::close::ORPHAN_TIMEOUT;
use crate::entry::{self, Entry, OnKernel, State};
use crate::outbox::{Outbox, total};
use crate::settings::MAX_SEND;
use crate::{Errno, Error, EventKind, Group, Reason, RecvBuf, SocketId};

/// How often a group asks the kernel if only listeners are there, so that its other sockets lose little.
const LISTENER_INTERVAL: Duration = Duration::from_micros(100);
/// The first pause between two tries at adoption, and the longest.
const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(5)];
/// Tries at adoption in one tick, each of which takes about 0.1 ms.
const RETRIES_PER_TICK: usize = 64;

impl OnKernel {
    pub(crate) fn new(port: usize, key: RouteKey, now: Instant) -> Self {
        Self {
            port,
            key,
            is_shut_down: false,
            retry_at: clock::after(now, RETRY_PAUSES[0]),
            pause: RETRY_PAUSES[0],
        }
    }
}

/// A group's kernel sockets.
pub(crate) struct KernelSockets {
    /// An edge-triggered epoll set of them.
    set: OwnedFd,
    /// By slot: why each connection is there, and the same for listeners.
    connections: BTreeMap<u32, Reason>,
    listeners: BTreeMap<u32, Reason>,
    /// When a poll next asks the set.
    pub(crate) due: Instant,
    scratch: Vec<u8>,
}

impl KernelSockets {
    pub(crate) fn new() -> Result<Self, Errno> {
        Ok(Self {
            set: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            connections: BTreeMap::new(),
            listeners: BTreeMap::new(),
            due: clock::NEVER,
            scratch: Vec::new(),
        })
    }

    fn watch(&mut self, socket: SocketId, shadow: Shadow<'_>) -> Result<(), Errno> {
        let events = epoll::EventFlags::IN | epoll::EventFlags::OUT | epoll::EventFlags::ET;
        self.due = Instant::default();
        epoll::add(
            &self.set,
            shadow,
            epoll::EventData::new_u64(socket.index.into()),
            events,
        )
    }

    pub(crate) fn remove(&mut self, socket: SocketId, shadow: Shadow<'_>) -> Option<Reason> {
        let reason = (self.connections.remove(&socket.index))
            .or_else(|| self.listeners.remove(&socket.index))?;
        let _ = epoll::delete(&self.set, shadow);
        Some(reason)
    }

    pub(crate) fn reason(&self, socket: SocketId) -> Option<&Reason> {
        (self.connections.get(&socket.index)).or_else(|| self.listeners.get(&socket.index))
    }

    /// Before a sleep, which an event in the set may end.
    pub(crate) fn ask_at_next_poll(&mut self) {
        if self.due != clock::NEVER {
            self.due = Instant::default();
        }
    }
}

impl AsFd for KernelSockets {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}

impl Group {
    /// Why the host's policy keeps a connection on the kernel, or has the kernel make a listener's
    /// handshakes. `None` if it does not.
    pub fn kernel_reason(&mut self, socket: SocketId) -> Result<Option<&Reason>, Error> {
        entry::find(&mut self.sockets, socket)?;
        Ok(self.kernel.reason(socket))
    }

    #[cold]
    pub(crate) fn poll_kernel(&mut self) {
        let kernel = &mut self.kernel;
        kernel.due = match (kernel.connections.is_empty(), kernel.listeners.is_empty()) {
            (false, _) => self.now,
            (true, false) => clock::after(self.now, LISTENER_INTERVAL),
            (true, true) => clock::NEVER,
        };
        let mut events = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&kernel.set, &mut events, Some(&Default::default()))
        else {
            return;
        };
        for event in events {
            if let Some(entry) = self.sockets.get_mut({ event.data }.u64() as usize) {
                entry.queue(&mut self.ready);
            }
        }
    }

    /// Makes a socket's shadow, which is connected or connecting, its live connection.
    pub(crate) fn run_on_kernel(
        &mut self,
        socket: SocketId,
        on_kernel: OnKernel,
        reason: Reason,
    ) -> Result<(), Error> {
        let entry = &mut self.sockets[socket.index as usize];
        entry.state = State::OnKernel(on_kernel);
        entry.queue(&mut self.ready);
        entry.settings.apply_to_kernel(entry.shadow()?);
        self.kernel.watch(socket, entry.shadow()?)?;
        self.note_reason(socket, &on_kernel.key, reason);
        Ok(())
    }

    fn note_reason(&mut self, socket: SocketId, key: &RouteKey, reason: Reason) {
        if self.kernel.reason(socket) != Some(&reason) {
            let (local, remote) = (key.local, key.remote);
            tracing::info!("ultra tcp local={local} remote={remote} path=kernel reason={reason}");
            self.kernel.connections.insert(socket.index, reason);
        }
    }

    /// Has the kernel make a listener's handshakes from now on.
    pub(crate) fn listen_on_kernel(
        &mut self,
        listener: SocketId,
        why: &Reason,
    ) -> Result<(), Error> {
        // A connection that waits for a route would be lost. Meanwhile the engine looks up the route to
        // each new peer, and each review tries again.
        if policy_cause(why) == Some(Cause::RejectRoute) && !self.park_children(listener) {
            return Ok(());
        }
        let index = listener.index as usize;
        // Its children must be announced before they have events of their own.
        self.sockets[index].queue(&mut self.ready);
        let accepted: VecDeque<_> = std::iter::from_fn(|| self.take_accepted(listener)).collect();
        let state = State::KernelListening(accepted.clone());
        match std::mem::replace(&mut self.sockets[index].state, state) {
            State::Listening(bindings) => self.unlisten(listener, bindings),
            other => {
                self.sockets[index].state = other;
                return Ok(());
            }
        }
        accepted
            .into_iter()
            .for_each(|child| self.renew_admission(child));
        let entry = &self.sockets[index];
        let shadow = entry.shadow()?;
        entry.settings.apply_to_kernel(shadow);
        // Its connections would inherit a device that the caller did not choose, and ignore routes elsewhere.
        let _ = shadow.set(
            libc::SOL_SOCKET,
            libc::SO_BINDTOIFINDEX,
            &entry.settings.interface,
        );
        rustix::net::listen(shadow, libc::SOMAXCONN)?;
        filter::detach(shadow);
        self.kernel.listeners.insert(listener.index, why.clone());
        Ok(self.kernel.watch(listener, shadow)?)
    }

    pub(crate) fn accept_from_kernel(&mut self, listener: SocketId) -> Option<SocketId> {
        loop {
            let parent = &mut self.sockets[listener.index as usize];
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            match rustix::net::accept_with(parent.shadow().ok()?, flags) {
                Ok(accepted) => match self.add_accepted(listener, accepted) {
                    Ok(socket) => return Some(socket),
                    Err(error) => tracing::warn!("a connection is turned away: {error}"),
                },
                Err(Errno::AGAIN) => return None,
                // No further edge would announce the connections that wait.
                Err(_) => {
                    parent.wait(&mut self.waiting);
                    return None;
                }
            }
        }
    }

    fn add_accepted(&mut self, listener: SocketId, accepted: OwnedFd) -> Result<SocketId, Error> {
        let (shadow, parent) = (
            Shadow(accepted.as_fd()),
            &self.sockets[listener.index as usize],
        );
        let (local, settings) = (shadow.local()?, parent.settings);
        let mut entry = Entry::new(entry::next_id(&self.sockets), parent.ipv6, settings);
        let mut key = RouteKey::new(
            Transport::Tcp,
            canonical(local),
            canonical(shadow.remote()?),
        );
        let interface = self.interface_of(local)?;
        settings.describe_accepted(&mut key, interface);
        let (socket, port) = (entry.id, self.port(interface)?);
        (entry.shadow, entry.told.established) = (Some(accepted), true);
        entry.state = State::OnKernel(OnKernel::new(port, key, self.now));
        self.sockets.insert(entry);
        if let Err(reason) = self.adopt(socket, port, key) {
            (self.run_on_kernel(socket, OnKernel::new(port, key, self.now), reason))
                .inspect_err(|_| drop(self.sockets.remove(socket.index as usize)))?;
        }
        Ok(socket)
    }

    fn try_adoption(&mut self, socket: SocketId) {
        let State::OnKernel(on_kernel) = &mut self.sockets[socket.index as usize].state else {
            return;
        };
        on_kernel.retry_at = clock::after(self.now, on_kernel.pause);
        on_kernel.pause = (on_kernel.pause * 2).min(RETRY_PAUSES[1]);
        let (port, key) = (on_kernel.port, on_kernel.key);
        if let Err(reason) = self.adopt(socket, port, key) {
            self.note_reason(socket, &key, reason);
        }
    }

    /// The policy may have come to allow them.
    pub(crate) fn retry_adoptions(&mut self) {
        let is_due = |entry: &&Entry| {
            matches!(entry.state, State::OnKernel(it) if it.retry_at <= self.now)
                && entry.told.established
                && !(entry.closing || entry.told.closed || entry.error.is_some())
        };
        let may_pass = self
            .kernel
            .connections
            .iter()
            .filter(|(_, it)| !it.is_permanent());
        let entries = may_pass.filter_map(|(&index, _)| self.sockets.get(index as usize));
        let due = entries.filter(is_due).map(|entry| entry.id);
        for socket in due.take(RETRIES_PER_TICK).collect::<Vec<_>>() {
            self.try_adoption(socket);
        }
    }

    /// The next event of a connection on the kernel.
    #[cold]
    pub(crate) fn examine_on_kernel(&mut self, socket: SocketId, port: usize) -> Option<EventKind> {
        let index = socket.index as usize;
        let entry = &mut self.sockets[index];
        if !entry.told.established && entry.error.is_none() && !entry.closing {
            let shadow = entry.shadow().ok()?;
            if shadow.remote().is_ok() {
                entry.told.established = true;
                self.try_adoption(socket);
                return Some(EventKind::Established);
            }
            entry.error = Some(pending_error(shadow)?);
        }
        self.write_to_kernel(socket);
        if let Some(kind) = self.read_from_kernel(socket, port) {
            return Some(kind);
        }
        let entry = &mut self.sockets[index];
        if entry.error.is_none() && (entry.told.closed || entry.closing) {
            entry.error = pending_error(entry.shadow().ok()?);
        }
        if let Some(errno) = entry
            .error
            .filter(|_| !(entry.told.failed || entry.closing || entry.throttled))
        {
            entry.told.failed = true;
            return Some(EventKind::Failed(errno));
        }
        let is_over = entry.error.is_some() || entry.closing && !entry.told.established;
        let outbox = &mut entry.outbox;
        while let Some(loan) = outbox
            .loans
            .pop_front_if(|loan| is_over || loan.end <= outbox.acked)
        {
            if loan.then.is_some() {
                return loan.then;
            }
        }
        if entry.closing && (is_over || outbox.acked == outbox.taken) {
            self.forget(socket);
            return Some(EventKind::Terminated);
        }
        let (limit, room) = (
            entry.settings.send_limit,
            self.options.memory_limit - self.backlog.min(self.options.memory_limit),
        );
        let fits = |&(len, _): &(usize, usize)| {
            outbox.has_kernel_room(len.max(limit / 2), limit) && len <= room
        };
        if !is_over && outbox.refused.as_ref().is_some_and(fits) {
            outbox.refused = None;
            return (!entry.closing).then_some(EventKind::Writable);
        }
        // The kernel reports no acknowledgments.
        if !is_over && (entry.closing || !outbox.loans.is_empty() || outbox.refused.is_some()) {
            entry.wait(&mut self.waiting);
        }
        None
    }

    fn read_from_kernel(&mut self, socket: SocketId, port: usize) -> Option<EventKind> {
        let entry = &mut self.sockets[socket.index as usize];
        let (shadow, scratch) = (
            Shadow(entry.shadow.as_ref()?.as_fd()),
            &mut self.kernel.scratch,
        );
        scratch.resize(Pool::MAX_BLOCK, 0);
        if entry.closing {
            // Closing with unread data would reset the connection, and lose what it has yet to send.
            let _ = rustix::net::recv(shadow, &mut scratch[..], RecvFlags::TRUNC);
            return None;
        }
        let limit = self.options.memory_limit;
        if entry.told.closed || !entry.told.established {
            return None;
        }
        if entry.held >= limit / 4 || self.held >= limit / 2 {
            if !std::mem::replace(&mut entry.throttled, true) {
                self.throttled.push(socket);
            }
            return None;
        }
        let pool = self.ports[port].engine.ring_mut().pool_mut();
        let unread = rustix::io::ioctl_fionread(shadow).unwrap_or(0) as usize;
        let Some(mut buf) = pool.alloc(unread.max(1)) else {
            entry.wait(&mut self.waiting);
            return None;
        };
        let room = pool.room(&buf).min(scratch.len());
        let read = rustix::net::recv(shadow, &mut scratch[..room], RecvFlags::empty());
        if let Ok((len @ 1.., _)) = read {
            pool.append(&mut buf, &scratch[..len]);
            let size = pool.footprint(&buf);
            (entry.held, self.held) = (entry.held + size, self.held + size);
            return Some(EventKind::Received(RecvBuf::new(
                pool, buf, port, socket, &self.home,
            )));
        }
        pool.release(buf);
        match read {
            Err(Errno::AGAIN) => None,
            Err(errno) => {
                entry.told.closed = true;
                entry.error.get_or_insert(errno);
                None
            }
            Ok(_) => {
                entry.told.closed = true;
                entry.error.is_none().then_some(EventKind::Closed)
            }
        }
    }

    /// Gives the kernel as much of the backlog as it takes, and then the FIN of a closed socket.
    pub(crate) fn write_to_kernel(&mut self, socket: SocketId) {
        let entry = &mut self.sockets[socket.index as usize];
        let (State::OnKernel(on_kernel), Some(shadow)) = (&mut entry.state, &entry.shadow) else {
            return;
        };
        let (shadow, backlog) = (Shadow(shadow.as_fd()), &mut entry.outbox.backlog);
        while !backlog.is_empty() && entry.error.is_none() {
            match rustix::net::send(shadow, backlog.as_slices().0, SendFlags::NOSIGNAL) {
                Ok(sent) => self.backlog -= backlog.drain(..sent).len(),
                Err(Errno::AGAIN) => break,
                Err(errno) => entry.error = Some(errno),
            }
        }
        if entry.closing
            && backlog.is_empty()
            && !std::mem::replace(&mut on_kernel.is_shut_down, true)
        {
            let _ = rustix::net::shutdown(shadow, Shutdown::Write);
        }
        // The kernel counts a FIN too, so the last byte seems acknowledged only when that is.
        let queued = backlog.len() + shadow.unacknowledged().unwrap_or(0);
        entry.outbox.acked = entry.outbox.taken.saturating_sub(queued as u64);
        if entry.error.is_some() && !entry.told.failed {
            entry.queue(&mut self.ready);
        }
    }

    /// Takes a message that [`begin_send`](Self::begin_send) refused with `errno`, if that was for being on the kernel.
    #[cold]
    pub(crate) fn send_on_kernel(
        &mut self,
        socket: SocketId,
        data: &[IoSlice<'_>],
        errno: Errno,
    ) -> Result<(), Errno> {
        let entry = entry::find(&mut self.sockets, socket)?;
        if !matches!(entry.state, State::OnKernel(_)) || entry.closing || entry.error.is_some() {
            return Err(errno);
        }
        if !entry.told.established {
            return Err(Errno::AGAIN);
        }
        let len = total(data);
        if len > MAX_SEND.min(self.options.memory_limit) {
            return Err(Errno::MSGSIZE);
        }
        let limit = entry.settings.send_limit;
        if !entry.outbox.has_kernel_room(len, limit) {
            self.write_to_kernel(socket);
        }
        let entry = &mut self.sockets[socket.index as usize];
        // It has to be looked at again, whether for room or for the acknowledgment.
        entry.wait(&mut self.waiting);
        if !entry.outbox.has_kernel_room(len, limit)
            || self.backlog + len > self.options.memory_limit
        {
            entry.outbox.refused = Some((len, len));
            return Err(Errno::NOMEM);
        }
        if !std::mem::replace(&mut entry.dirty, true) {
            self.dirty.push(socket);
        }
        data.iter()
            .for_each(|slice| entry.outbox.backlog.extend(&**slice));
        entry.outbox.taken += len as u64;
        self.backlog += len;
        Ok(())
    }

    /// Begins the close of a connection on the kernel, or with `abort` resets it.
    pub(crate) fn close_on_kernel(&mut self, socket: SocketId, abort: bool) {
        let entry = &mut self.sockets[socket.index as usize];
        let Ok(shadow) = entry.shadow() else { return };
        if abort {
            let _ = rustix::net::connect_unspec(shadow);
            entry.error.get_or_insert(Errno::CONNABORTED);
        } else if entry.settings.tcp().user_timeout.is_none() {
            let timeout = ORPHAN_TIMEOUT.as_millis() as u32;
            let _ = rustix::net::sockopt::set_tcp_user_timeout(shadow, timeout);
        }
        self.write_to_kernel(socket);
    }
}

impl Outbox {
    /// Any one message fits while nothing is under way.
    fn has_kernel_room(&self, len: usize, limit: usize) -> bool {
        let queued = (self.taken - self.acked) as usize;
        queued == 0 || queued + len <= limit
    }
}

/// What in the host's policy is behind a reason, if anything.
pub(crate) fn policy_cause(reason: &Reason) -> Option<Cause> {
    match reason {
        Reason::Policy(refusal) => Some(refusal.cause),
        _ => None,
    }
}

fn pending_error(shadow: Shadow<'_>) -> Option<Errno> {
    rustix::net::sockopt::socket_error(shadow).ok()?.err()
}
