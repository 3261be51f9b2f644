//! When a socket leaves the kernel.

use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::{Release, SeqCst};

use rustix::fs::{OFlags, fcntl_getfl};
use xlio_host::{Shadow, canonical, filter};
use xlio_local::Offer;
use xlio_ring::Transport;

use super::{Held, Locked, Path};
use crate::call_stack::with_room;
use crate::datagram::Datagrams;
use crate::local::{self, LocalStream};
use crate::stream::Stream;
use crate::{EventLoop, Place, Reason, Role};

/// Most data calls between two tries.
const MAX_BACKOFF: u32 = 2048;
const UNSETTLED_TRIES: u32 = 4;
const YIELDING_CALLS: u32 = 64;
const UNSETTLED: Reason = Reason::passing("it has unacknowledged data");
const IO_URING: Reason =
    Reason::lasting("the process uses io_uring, where we cannot see its socket calls");
const UNSEEN_EPOLL: Reason =
    Reason::passing("the program may wait for it with inline system calls");
const UNSEEN_BYTES: Reason = Reason::lasting("the program also uses it without the C library");

impl Locked<'_> {
    /// Readies it for use: recalls it from the parent process, or adopts it if that is due.
    #[inline]
    #[doc(hidden)]
    pub fn engage(&mut self) {
        match &self.held.path {
            Path::Kernel(_) | Path::Foreign(..) if !self.held.endpoint.is_pinned() => {
                self.engage_slowly()
            }
            Path::Local(stream) if stream.is_over() => _ = self.withdraw(local::WITHDRAWN),
            _ => {}
        }
    }

    fn engage_slowly(&mut self) {
        self.recall();
        let held = &mut self.held;
        let due = if held.yielding > 0 {
            held.endpoint.in_kernel.load(SeqCst) == 0
        } else {
            held.countdown == 0
        };
        if due && matches!(held.path, Path::Kernel(_)) {
            with_room(|| held.try_adopt());
        }
    }
}

impl Held<'_> {
    fn try_adopt(&mut self) {
        // These cost little to find, so they need no backoff.
        if self.is_shared() {
            return self.stay(Reason::SHARED);
        }
        if self.endpoint.runtime.is_suspended() || self.endpoint.is_pinned() {
            return;
        }
        if self.endpoint.transport == Transport::Tcp
            && self.shadow().is_none_or(|shadow| shadow.remote().is_err())
        {
            return;
        }
        self.endpoint.runtime.open_board();
        if self.has_unseen_bytes() {
            return self.stay(UNSEEN_BYTES);
        }
        self.yielding = 0;
        let mut offer = std::mem::take(&mut self.offer);
        let adopted = self.adopt(&mut offer);
        self.offer = offer;
        match adopted {
            Ok(path) => {
                self.path = path;
                self.backoff = 0;
                self.holders
                    .iter()
                    .for_each(|holders| holders.set_adopted(true));
                self.endpoint.watchers.moved(self.path.place());
                self.report();
            }
            Err(reason) if reason == UNSETTLED => self.backoff += 1,
            // Watchers that were asked to prepare stay prepared for the next try.
            Err(reason) if reason == Reason::BUSY => {
                self.countdown = (self.backoff * self.backoff).min(MAX_BACKOFF);
                self.backoff = (self.backoff + 1).min(MAX_BACKOFF);
                // A reader and a writer that each block in the kernel might never both be out of it.
                self.yielding = if self.endpoint.in_kernel.load(SeqCst) == 0 {
                    0
                } else {
                    YIELDING_CALLS
                };
                self.countdown += self.yielding;
                self.stay(reason);
            }
            Err(reason) => {
                self.backoff = (self.backoff * 2).clamp(1, MAX_BACKOFF);
                self.countdown = self.backoff / 2;
                self.endpoint.watchers.moved(Place::Kernel);
                self.stay(reason);
            }
        }
    }

    /// Whether the kernel has moved more bytes than the calls that we saw asked it to.
    ///
    /// Our count is complete only until the first try at adoption, and only in a sole holder.
    fn has_unseen_bytes(&mut self) -> bool {
        let endpoint = self.endpoint;
        !std::mem::replace(&mut self.was_tried, true)
            && endpoint.transport == Transport::Tcp
            && self.holders.is_none()
            && endpoint.in_kernel.load(SeqCst) == 0
            && (self.shadow().and_then(Shadow::transferred))
                .is_some_and(|bytes| bytes > endpoint.kernel_bytes.load(SeqCst))
    }

    fn adopt(&mut self, offer: &mut Offer) -> Result<Path, Reason> {
        let (endpoint, runtime, tries) = (self.endpoint, self.endpoint.runtime, self.backoff);
        let (shadow, _, choices) = self.split().ok_or(Reason::lasting("it is closed"))?;
        let nonblocking = check_plain(shadow, endpoint.transport)?;
        match runtime.frontend.unseen_event_loop() {
            Some(EventLoop::IoUring) => return Err(IO_URING),
            Some(EventLoop::Epoll) if nonblocking && !choices.polled => return Err(UNSEEN_EPOLL),
            _ => {}
        }
        let commit = |wire: bool| {
            if wire {
                runtime.check_capabilities()?;
            }
            if endpoint.in_kernel.load(SeqCst) != 0
                || endpoint.watchers.any(|watcher| !watcher.prepare())
            {
                return Err(Reason::BUSY);
            }
            Ok(runtime.need_housekeeping(wire)?)
        };
        let mut same_host = None;
        if endpoint.transport == Transport::Tcp {
            let (local, remote) = (canonical(shadow.local()?), canonical(shadow.remote()?));
            let (role, first, second) = if choices.accepted {
                (Role::TcpServer, local, None)
            } else {
                (Role::TcpClient, remote, Some(local))
            };
            runtime
                .frontend
                .allows(role, first, second)
                .unwrap_or(choices.accelerates(runtime))
                .then_some(())
                .ok_or(Reason::RULE)?;
            if runtime.shares_memory() {
                same_host = LocalStream::adopt(
                    runtime,
                    endpoint,
                    (shadow, choices.accepted),
                    offer,
                    || commit(false),
                )?;
            }
        }
        if same_host.is_none() {
            (!runtime.interfaces.is_empty())
                .then_some(())
                .ok_or(Reason::NOT_NAMED)?;
            runtime.check_namespace(shadow)?;
        }
        let path = match (same_host, endpoint.transport) {
            (Some(stream), _) => Path::Local(stream),
            // Moving unacknowledged data may cost the port's listener a SYN, so wait a little for a better moment.
            (None, Transport::Tcp)
                if choices.accepted && tries < UNSETTLED_TRIES && shadow.unacknowledged()? > 0 =>
            {
                return Err(UNSETTLED);
            }
            (None, Transport::Tcp) => Path::Stream(Box::new(Stream::adopt(
                runtime,
                endpoint,
                shadow,
                choices,
                || commit(true),
            )?)),
            (None, Transport::Udp) => Path::Datagrams(Box::new(Datagrams::adopt(
                runtime,
                endpoint,
                shadow,
                choices,
                || commit(true),
            )?)),
        };
        self.read_blocking();
        Ok(path)
    }

    /// Records why it is on the kernel.
    pub(super) fn stay(&mut self, reason: Reason) {
        if self.endpoint.is_pinned() || matches!(&self.path, Path::Kernel(old) if *old == reason) {
            return;
        }
        let was_elsewhere = !matches!(self.path, Path::Kernel(_));
        let lasting = reason.is_lasting();
        // Many short connections end so, and their state shows it.
        if let (true, runtime, Some(shadow)) = (
            was_elsewhere || reason != Reason::SHUT_DOWN,
            self.endpoint.runtime,
            self.shadow(),
        ) {
            runtime.monitor.note(shadow.0, &reason);
        }
        self.path = Path::Kernel(reason);
        if lasting {
            self.offer = Offer::default();
        }
        if was_elsewhere || lasting {
            self.endpoint.watchers.moved(Place::Kernel);
        }
        // Last, since other threads then go to the kernel without taking the lock.
        self.endpoint.pinned.store(lasting, Release);
        self.report();
    }

    /// Logs the path that it now takes.
    fn report(&mut self) {
        if !tracing::enabled!(tracing::Level::INFO) {
            return;
        }
        let transport = if self.endpoint.transport == Transport::Tcp {
            "tcp"
        } else {
            "udp"
        };
        let Some((shadow, path, _)) = self.split() else {
            return;
        };
        let Ok(local) = shadow.local() else { return };
        let remote = shadow
            .remote()
            .map_or("*".into(), |remote| remote.to_string());
        let path = match path {
            Path::Kernel(reason) => format!("kernel reason={reason}"),
            Path::Stream(stream) => stream.interface().describe(),
            Path::Datagrams(datagrams) => datagrams.describe(),
            Path::Local(_) => "local".into(),
            Path::Foreign(..) => return,
        };
        tracing::info!(
            "fd={} {transport} local={local} remote={remote} path={path}",
            shadow.0.as_raw_fd()
        );
    }
}

/// Refuses a socket that is not what we took it for, or that does what only the kernel can.
/// Otherwise says whether it is non-blocking.
fn check_plain(shadow: Shadow<'_>, transport: Transport) -> Result<bool, Reason> {
    let flags = fcntl_getfl(shadow).map_err(|_| Reason::lasting("it is closed"))?;
    let protocol = if transport == Transport::Tcp {
        libc::IPPROTO_TCP
    } else {
        libc::IPPROTO_UDP
    };
    if shadow.int(libc::SOL_SOCKET, libc::SO_PROTOCOL).ok() != Some(protocol) {
        return Err(Reason::lasting("it is neither TCP nor UDP"));
    }
    if flags.contains(OFlags::ASYNC) || filter::is_attached(shadow) {
        return Err(Reason::UNSUPPORTED);
    }
    Ok(flags.contains(OFlags::NONBLOCK))
}
