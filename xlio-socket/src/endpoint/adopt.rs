//! When a socket leaves the kernel.

use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::{Release, SeqCst};

use rustix::fs::{OFlags, fcntl_getfl};
use xlio_host::filter;
use xlio_ring::Transport;

use super::{Held, Locked, Path, Patience};
use crate::datagram::Datagrams;
use crate::stream::Stream;
use crate::{Place, Reason};

/// Most data calls between two tries.
const MAX_BACKOFF: u32 = 4096;
const PATIENT_TRIES: u32 = 4;

impl Locked<'_> {
    /// Readies it for use: recalls it from the parent process, or adopts it if that is due.
    #[inline]
    pub fn engage(&mut self) {
        match self.held.path {
            Path::Kernel(_) | Path::Foreign(..) if !self.held.endpoint.is_pinned() => {
                self.engage_slowly()
            }
            _ => {}
        }
    }

    fn engage_slowly(&mut self) {
        self.recall();
        if self.held.countdown == 0 && matches!(self.held.path, Path::Kernel(_)) {
            self.held.try_adopt();
        }
    }
}

impl Held<'_> {
    fn try_adopt(&mut self) {
        // These cost little to find, so they need no backoff.
        if self
            .holders
            .as_ref()
            .is_some_and(|holders| holders.is_shared())
        {
            return self.stay(Reason::SHARED);
        }
        if self.endpoint.in_kernel.load(SeqCst) != 0 {
            return self.stay(Reason::BUSY);
        }
        if self.endpoint.runtime.is_suspended() || self.endpoint.is_pinned() {
            return;
        }
        if self.endpoint.transport == Transport::Tcp
            && self.shadow().is_none_or(|shadow| shadow.remote().is_err())
        {
            return;
        }
        // Moving unacknowledged data may cost the port's listener a SYN, so wait a little for a better moment.
        if self.choices.accepted
            && self.backoff < PATIENT_TRIES
            && self
                .shadow()
                .is_some_and(|shadow| shadow.unacknowledged().is_ok_and(|len| len > 0))
        {
            self.backoff += 1;
            return;
        }
        match self.adopt() {
            Ok(path) => {
                self.path = path;
                self.backoff = 0;
                self.holders
                    .iter()
                    .for_each(|holders| holders.set_adopted(true));
                self.endpoint.watchers.moved(self.path.place());
                self.report();
            }
            // Watchers that were asked to prepare stay prepared for the next try.
            Err(reason) if reason == Reason::BUSY => {
                self.countdown = self.backoff.min(16);
                self.backoff += 1;
                self.stay(reason);
            }
            Err(reason) => {
                self.backoff = (self.backoff * 2).clamp(1, MAX_BACKOFF);
                self.countdown = self.backoff - 1;
                self.endpoint.watchers.moved(Place::Kernel);
                self.stay(reason);
            }
        }
    }

    fn adopt(&mut self) -> Result<Path, Reason> {
        let endpoint = self.endpoint;
        let (shadow, _, choices) = self.split().ok_or(Reason::lasting("it is closed"))?;
        let flags = fcntl_getfl(shadow).map_err(|_| Reason::lasting("it is closed"))?;
        let protocol = if endpoint.transport == Transport::Tcp {
            libc::IPPROTO_TCP
        } else {
            libc::IPPROTO_UDP
        };
        if shadow.int(libc::SOL_SOCKET, libc::SO_PROTOCOL).ok() != Some(protocol) {
            return Err(Reason::lasting("it is neither TCP nor UDP"));
        }
        if flags.contains(OFlags::ASYNC) || filter::is_attached(shadow) {
            return Err(super::control::UNSUPPORTED);
        }
        endpoint.runtime.check_namespace(shadow)?;
        let patience = Patience::read(shadow);
        let commit = || {
            endpoint.runtime.check_capabilities(endpoint.transport)?;
            if endpoint.watchers.any(|watcher| !watcher.prepare()) {
                return Err(Reason::BUSY);
            }
            Ok(endpoint.runtime.need_housekeeping()?)
        };
        let path = match endpoint.transport {
            Transport::Tcp => Path::Stream(Box::new(Stream::adopt(
                endpoint.runtime,
                endpoint,
                shadow,
                choices,
                commit,
            )?)),
            Transport::Udp => Path::Datagrams(Box::new(Datagrams::adopt(
                endpoint.runtime,
                endpoint,
                shadow,
                choices,
                commit,
            )?)),
        };
        self.patience = patience;
        Ok(path)
    }

    /// Records why it is on the kernel.
    pub(super) fn stay(&mut self, reason: Reason) {
        if self.endpoint.is_pinned() || matches!(&self.path, Path::Kernel(old) if *old == reason) {
            return;
        }
        let was_elsewhere = !matches!(self.path, Path::Kernel(_));
        let lasting = reason.is_lasting();
        self.path = Path::Kernel(reason);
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
            Path::Foreign(..) => return,
        };
        tracing::info!(
            "fd={} {transport} local={local} remote={remote} path={path}",
            shadow.0.as_raw_fd()
        );
    }
}
