//! Closing a ring that copies while all of its group's connections are [released](Group::release).
//!
//! Linux runs an open ring's filter on each of the interface's frames, and for a generic XDP program it
//! copies each large one, which nearly halves a released connection's rate. Closing and opening each take
//! it tens of milliseconds, so other threads do them.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use xlio_engine::open_ring;
use xlio_host::sync::without_signals;
use xlio_host::{Agent, clock};
use xlio_ring::{AnyRing, Backend, OpenError};

use crate::entry::State;
use crate::{Errno, Error, Group};

/// How long a ring that has been opened again is kept. A new connection waits for the opening.
const KEPT_FOR: Duration = Duration::from_secs(5);

pub(crate) struct ClosedRing {
    interface: u32,
    closer: Option<JoinHandle<()>>,
    opener: Option<JoinHandle<Result<AnyRing, OpenError>>>,
}

impl Drop for ClosedRing {
    /// The library that holds the threads' code may be unloaded next.
    fn drop(&mut self) {
        self.closer.take().map(JoinHandle::join);
        self.opener.take().map(JoinHandle::join);
    }
}

impl Group {
    /// Whether some connection is released, and the group has no other.
    #[inline]
    pub(crate) fn has_only_released(&self) -> bool {
        Arc::strong_count(&self.released) > 1
            && matches!(&self.ports[..], [port] if port.engine.stack().connections() == 0)
            && (self.sockets.iter()).all(|(_, it)| matches!(it.state, State::KernelListening(_)))
    }

    /// Closes the ring if it is unused, and takes over one that a thread has opened.
    pub(crate) fn tend_unused_ring(&mut self) {
        if let Some(closed) = &self.closed_ring
            && closed.opener.as_ref().is_some_and(JoinHandle::is_finished)
            && let Err(error) = self.port(closed.interface)
        {
            tracing::warn!("a group cannot open its ring again: {error}");
        }
        // Buffers on loan and detached connections share `home`, and know their port by its index.
        if self.has_only_released()
            && self.now >= self.keeps_ring_until
            && Arc::strong_count(&self.home) == 1
            && self.held == 0
        {
            self.close_ring();
        }
    }

    fn close_ring(&mut self) {
        let [port] = &self.ports[..] else { return };
        // Memory that the caller has heard of must stay mapped, and the next ring must be possible.
        if port.announced != 0 || !Agent::is_privileged() {
            return;
        }
        let (interface, name) = (port.engine.link().index, port.interface.name.clone());
        match port.engine.ring().backend() {
            Backend::Packet => {}
            // Detaching a program from the driver may reset the link.
            Backend::Xdp if AnyRing::has_only_generic_xdp(interface) => {}
            _ => return,
        }
        tracing::info!("{name}: a group closes its ring, since all its connections are released");
        // Some connections may still be released when the next ring opens.
        for it in (self.options.interfaces.iter_mut()).filter(|it| it.name == name) {
            it.backend = Some(Backend::Packet);
        }
        self.read_notes();
        self.unwatch_rings();
        let mut ports = std::mem::take(&mut self.ports);
        // The ring closes as the task is dropped: by that thread, or here if there is none.
        let closer = self.spawn("xlio-close", move || {
            for port in &mut ports {
                port.helper.take().map(JoinHandle::join);
            }
        });
        self.closed_ring = Some(ClosedRing {
            interface,
            closer,
            opener: None,
        });
    }

    /// `EAGAIN` until a thread has opened the ring on `interface` again.
    pub(crate) fn reopen_ring(&mut self, interface: u32) -> Result<(), Error> {
        let Some(mut closed) = self.closed_ring.take_if(|it| it.interface == interface) else {
            return Ok(());
        };
        let is_opening = match &closed.opener {
            Some(opener) => !opener.is_finished(),
            None => {
                let options = self.ring_options(interface, Some(Backend::Packet));
                closed.opener = self.spawn("xlio-open", || open_ring(options));
                closed.opener.is_some()
            }
        };
        self.closed_ring = Some(closed);
        match is_opening {
            true => Err(Error::because(Errno::AGAIN, "its ring is being opened")),
            false => Ok(()),
        }
    }

    /// Waits for the ring that a thread is opening on `interface`. `None` leaves that to the caller.
    pub(crate) fn take_reopened_ring(
        &mut self,
        interface: u32,
    ) -> Option<Result<AnyRing, OpenError>> {
        let mut closed = self.closed_ring.take_if(|it| it.interface == interface)?;
        self.keeps_ring_until = clock::after(clock::now(), KEPT_FOR);
        closed.opener.take()?.join().ok()
    }

    /// Fails in a group that has a process, since a thread that its runtime does not know of could hang its forks.
    fn spawn<T: Send + 'static>(
        &self,
        name: &str,
        task: impl FnOnce() -> T + Send + 'static,
    ) -> Option<JoinHandle<T>> {
        let thread = std::thread::Builder::new().name(name.into());
        (self.options.process.is_none())
            .then(|| without_signals(|| thread.spawn(task)).ok())
            .flatten()
    }
}
