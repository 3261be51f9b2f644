//! The ends of a socket's life, and of a group's.

use std::thread::JoinHandle;
use std::time::Duration;

use xlio_host::clock;
use xlio_host::policy::Release;
use xlio_host::sync::lock;
use xlio_netstack::{Instant, Stack};
use xlio_ring::Ring;

use crate::entry::{self, Connection, State};
use crate::port::Port;
use crate::{Errno, Error, Group, SocketId};

/// How long a closed socket waits for its peer to take more, as in the stack.
pub(crate) const ORPHAN_TIMEOUT: Duration = Duration::from_secs(120);

impl Connection {
    /// The caller cannot know of data that was not delivered yet, so that is no cause for a reset.
    pub(crate) fn close(&self, port: &mut Port, now: Instant, abort: bool) {
        port.engine.stack_mut().tcp(self.id).discard(now, u32::MAX);
        port.engine.stack_mut().tcp(self.id).close(now, abort);
    }
}

impl Group {
    /// Sends what is queued and then a FIN, or a reset if `SO_LINGER` is 0. Undelivered data is dropped.
    ///
    /// Its buffers still come back. [`Terminated`](crate::EventKind::Terminated) is its last event.
    pub fn close(&mut self, socket: SocketId) -> Result<(), Error> {
        self.read_clock();
        self.unsteer_early(socket);
        let entry = entry::find(&mut self.sockets, socket)?;
        if std::mem::replace(&mut entry.closing, true) {
            return Ok(());
        }
        entry.queue(&mut self.ready);
        match entry.state {
            // Otherwise the close follows the last of the backlog.
            State::Connected(connection)
                if entry.outbox.backlog.is_empty() || entry.settings.abort =>
            {
                self.backlog -= std::mem::take(&mut entry.outbox.backlog).len();
                connection.close(
                    &mut self.ports[connection.port],
                    self.now,
                    entry.settings.abort,
                );
            }
            State::Connected(connection) => {
                let mut options = entry.settings.tcp();
                options.user_timeout.get_or_insert(ORPHAN_TIMEOUT);
                self.ports[connection.port]
                    .engine
                    .stack_mut()
                    .tcp(connection.id)
                    .set_options(self.now, &options);
            }
            State::OnKernel(_) => {
                let abort = entry.settings.abort;
                self.close_on_kernel(socket, abort);
            }
            _ => {
                if let Ok(shadow) = entry.shadow() {
                    self.kernel.remove(socket, shadow);
                }
                match std::mem::replace(&mut entry.state, State::Over) {
                    State::Listening(bindings) => self.unlisten(socket, bindings),
                    State::KernelListening(unannounced) => unannounced
                        .into_iter()
                        .try_for_each(|child| self.close(child))?,
                    _ => {}
                }
                entry::find(&mut self.sockets, socket)?.shadow = None;
            }
        }
        Ok(())
    }

    /// Ends a connection for a cause that the stack does not know of.
    pub(crate) fn fail(&mut self, socket: SocketId, errno: Errno) {
        self.unsteer_early(socket);
        let Ok(entry) = entry::find(&mut self.sockets, socket) else {
            return;
        };
        entry.error.get_or_insert(errno);
        entry.queue(&mut self.ready);
        match entry.state {
            State::Connected(connection) => self.ports[connection.port]
                .engine
                .stack_mut()
                .tcp(connection.id)
                .close(self.now, true),
            State::OnKernel(_) => self.close_on_kernel(socket, true),
            _ => entry.state = State::Over,
        }
    }

    /// Forgets a socket that has nothing left to say.
    pub(crate) fn forget(&mut self, socket: SocketId) {
        let entry = self.sockets.remove(socket.index as usize);
        self.backlog -= entry.outbox.backlog.len();
        if let Ok(shadow) = entry.shadow() {
            self.kernel.remove(socket, shadow);
        }
        if let State::Connected(connection) = entry.state {
            self.ports[connection.port].engine.remove(connection.id);
        }
    }

    /// In a new process after `fork`: closes its descriptors, and leaves the parent's sockets alone.
    pub fn disown(mut self) {
        for port in self.ports.drain(..) {
            for fd in port.engine.ring().descriptors() {
                // SAFETY: the ring owns it, and is never used or dropped.
                unsafe { xlio_host::Reservations::close(fd) };
            }
            // Its memory is not even mapped here.
            std::mem::forget(port);
        }
        // Its threads do not exist here.
        std::mem::forget(self.closed_ring.take());
        // Their admissions are the parent's.
        for (_, entry) in &mut self.sockets {
            std::mem::forget(std::mem::replace(&mut entry.state, State::Over));
        }
        self.sockets.clear();
        self.host.close_routes();
        self.host.agent().after_fork();
        self.home = std::sync::Arc::default();
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // A disowned group has none, and must not ask its parent's host.
        if !self.sockets.is_empty() {
            self.read_clock();
        }
        let now = clock::now();
        self.read_notes();
        for (_, entry) in &self.sockets {
            match &entry.state {
                State::Connected(connection) => {
                    let engine = &mut self.ports[connection.port].engine;
                    engine.stack_mut().tcp(connection.id).close(now, true);
                    engine.end_admission(connection.id, Release::Closed);
                }
                State::OnKernel(_) => drop(entry.shadow().map(rustix::net::connect_unspec)),
                _ => {}
            }
        }
        for port in &mut self.ports {
            port.engine.stack_mut().flush(now);
            port.helper.take().map(JoinHandle::join);
            // Buffers that are still on loan keep their memory.
            lock(&self.home.pools).push(port.engine.ring().pool().hold_memory());
        }
        self.ports.clear();
    }
}
