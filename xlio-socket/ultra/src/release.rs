//! Giving a connection's kernel socket to the caller, and taking it back.
//!
//! A group copies the data of its own kernel sockets through its buffers. A caller that wants a
//! connection on the kernel for the sake of speed has to make the system calls itself.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use xlio_host::{RouteKey, clock};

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
    /// Lets the group count its released connections.
    _counted: Arc<()>,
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
        self.tick_at_next_poll();
        Ok(Released {
            socket: entry.shadow.ok_or(Errno::NOTCONN)?,
            ipv6: entry.ipv6,
            settings: Box::new(entry.settings),
            key: Box::new(key),
            interface: self.ports[port].engine.link().index,
            _counted: self.released.clone(),
        })
    }

    /// Puts a released connection on a ring again, under a new id and with the options that it had here.
    ///
    /// If it is refused it stays on the kernel, but may have those options again. `EAGAIN` means that the
    /// group had closed its ring, and a thread is opening the next: try again in some tens of milliseconds.
    pub fn readopt(&mut self, released: Released) -> Result<SocketId, Refused<Released>> {
        self.read_clock();
        let socket = entry::next_id(&self.sockets);
        let mut entry = Entry::new(socket, released.ipv6, *released.settings);
        // The caller's stays open for a refusal to give back.
        let adopted = (released.socket.try_clone().map_err(Error::from)).and_then(|shadow| {
            self.reopen_ring(released.interface)?;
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
