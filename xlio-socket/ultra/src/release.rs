//! Giving a connection's kernel socket to the caller, and taking it back.
//!
//! A group copies the data of its own kernel sockets through its buffers. A caller that wants a
//! connection on the kernel for the sake of speed has to make the system calls itself.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use xlio_host::sync::without_signals;
use xlio_host::{RouteKey, clock};
use xlio_ring::{AnyRing, Backend};

use crate::entry::{self, Entry, State};
use crate::settings::Settings;
use crate::{Errno, Error, Group, Reason, Refused, SocketId};

/// A connection that has [left its group](Group::release): an ordinary, non-blocking kernel socket.
pub struct Released {
    socket: OwnedFd,
    ipv6: bool,
    settings: Box<Settings>,
    key: Box<RouteKey>,
    interface: u32,
}

impl AsFd for Released {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl std::fmt::Debug for Released {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Released").field(&self.socket).finish()
    }
}

impl Group {
    /// Moves an established connection to the kernel, logs `reason`, and gives up its socket.
    ///
    /// The socket has all that was sent, and all that no event has delivered. So no send is under way
    /// any more, although no event says so, and its [`SendBuf`](crate::SendBuf)s are dropped. The id is stale.
    ///
    /// `EAGAIN` means that it is still connecting, or that the kernel has yet to take what is queued: send
    /// no more, poll, and try again. After another error it stays in the group.
    pub fn release(&mut self, socket: SocketId, reason: &Reason) -> Result<Released, Error> {
        self.read_clock();
        let entry = entry::find(&mut self.sockets, socket)?;
        if let Some(errno) = entry.error.or(entry.closing.then_some(Errno::PIPE)) {
            return Err(errno.into());
        }
        match entry.state {
            State::Resolving { .. } | State::Connected(_) | State::OnKernel(_)
                if !entry.told.established =>
            {
                return Err(Errno::AGAIN.into());
            }
            // Its listener would have to move too, and lose the handshakes that are under way.
            State::Connected(connection) if connection.listener.is_some() => {
                let cause = "it was accepted without GroupOptions::releases_connections";
                return Err(Error::because(Errno::NOTSUP, cause));
            }
            _ => self.hand_back(socket, reason)?,
        }
        self.write_to_kernel(socket);
        let entry = &mut self.sockets[socket.index as usize];
        let State::OnKernel(on_kernel) = &mut entry.state else {
            return Err(Errno::NOTCONN.into());
        };
        on_kernel.retry_at = clock::NEVER;
        let (key, port) = (on_kernel.key, on_kernel.port);
        if !entry.outbox.backlog.is_empty() {
            return Err(Errno::AGAIN.into());
        }
        self.kernel.remove(socket, entry.shadow()?);
        let entry = self.sockets.remove(socket.index as usize);
        if !std::mem::replace(&mut self.ports[port].has_released, true) {
            (self.timers.tick, self.timers.due) = (self.now, self.now);
        }
        Ok(Released {
            socket: entry.shadow.ok_or(Errno::NOTCONN)?,
            ipv6: entry.ipv6,
            settings: Box::new(entry.settings),
            key: Box::new(key),
            interface: self.ports[port].engine.link().index,
        })
    }

    /// For a generic XDP program the kernel copies each large frame of the interface, which nearly halves
    /// the rate of a released connection. So a group that no longer uses its ring changes to `packet`.
    pub(crate) fn replace_generic_xdp(&mut self) {
        let [port] = &self.ports[..] else { return };
        if !port.has_released || port.engine.ring().backend() != Backend::Xdp {
            return;
        }
        let (interface, name) = (port.engine.link().index, port.interface.name.clone());
        // Buffers on loan and detached connections share `home`, and know their port by its index.
        let is_unused = Arc::strong_count(&self.home) == 1
            && self.held == 0
            && port.engine.stack().connections() == 0
            && (self.sockets.iter()).all(|(_, it)| matches!(it.state, State::KernelListening(_)));
        if !(is_unused && AnyRing::has_only_generic_xdp(interface)) {
            return;
        }
        self.read_notes();
        let (ports, named) = (
            std::mem::take(&mut self.ports),
            self.options.interfaces.clone(),
        );
        for it in (self.options.interfaces.iter_mut()).filter(|it| it.name == name) {
            it.backend = Some(Backend::Packet);
        }
        let Ok(index) = self.port(interface) else {
            (self.ports, self.options.interfaces) = (ports, named);
            self.ports[0].has_released = false;
            return;
        };
        tracing::info!("{name}: a group changes to packet, since generic xdp slows the kernel");
        // Closing takes the kernel up to 0.1 s. A thread that a process's runtime does not know of could hang its forks.
        if self.options.process.is_none() {
            let thread = std::thread::Builder::new().name("xlio-close".into());
            self.ports[index].helper = without_signals(|| thread.spawn(|| drop(ports))).ok();
        }
    }

    /// Puts a released connection on a ring again, under a new id and with the options that it had here.
    ///
    /// If it is refused it stays on the kernel, but may have those options again.
    pub fn readopt(&mut self, released: Released) -> Result<SocketId, Refused<Released>> {
        self.read_clock();
        let socket = entry::next_id(&self.sockets);
        let mut entry = Entry::new(socket, released.ipv6, *released.settings);
        // The caller's stays open for a refusal to give back.
        let adopted = (released.socket.try_clone().map_err(Error::from)).and_then(|shadow| {
            let port = self.port(released.interface)?;
            (entry.shadow, entry.told.established) = (Some(shadow), true);
            self.sockets.insert(entry);
            self.adopt(socket, port, *released.key).map_err(|reason| {
                self.sockets.remove(socket.index as usize);
                Error::because(Errno::BUSY, reason.to_string())
            })
        });
        match adopted {
            Ok(()) => {
                let RouteKey { local, remote, .. } = *released.key;
                if let Ok(path) = self.backend(socket) {
                    tracing::info!("ultra tcp local={local} remote={remote} path={path}");
                }
                Ok(socket)
            }
            Err(error) => Err(Refused {
                error,
                value: released,
            }),
        }
    }
}
