//! Setting a socket's options, in whatever state it is.

use libc::{SOL_SOCKET, c_int};
use xlio_engine::extensions::Extension;
use xlio_netstack::Stack;

use crate::entry::{self, State};
use crate::{Errno, Error, Group, SocketId};

/// Options that decide the addresses or the route, which the kernel checks and keeps.
fn is_the_shadows(level: c_int, name: c_int) -> bool {
    use libc::*;
    matches!(
        (level, name),
        (
            SOL_SOCKET,
            SO_REUSEADDR | SO_REUSEPORT | SO_BINDTODEVICE | SO_BINDTOIFINDEX | SO_MARK
        ) | (IPPROTO_IPV6, IPV6_V6ONLY)
    )
}

impl Group {
    /// `setsockopt`, for the options that the manual lists. Any other gives `ENOPROTOOPT`.
    pub fn set_option(
        &mut self,
        socket: SocketId,
        level: c_int,
        name: c_int,
        value: &[u8],
    ) -> Result<(), Error> {
        self.read_clock();
        let entry = entry::find(&mut self.sockets, socket)?;
        match Extension::parse(level, name, value).transpose()? {
            Some(Extension::VlanTag(tag)) => entry.settings.path.vlan = tag,
            // A group's sockets are on its own rings.
            Some(Extension::RingLogic(_)) => {}
            Some(Extension::ShutdownRx) => return self.stop_receiving(socket),
            // As in Linux, they matter only to `bind`.
            None if entry.shadow.is_none()
                && level == SOL_SOCKET
                && matches!(name, libc::SO_REUSEADDR | libc::SO_REUSEPORT) => {}
            None if is_the_shadows(level, name) => {
                if !matches!(entry.state, State::Fresh) && name != libc::SO_REUSEADDR {
                    return Err(Errno::ISCONN.into());
                }
                let shadow = entry.shadow()?;
                shadow.set(level, name, value)?;
                let read = |name| shadow.get::<u32>(SOL_SOCKET, name);
                (entry.settings.interface, entry.settings.mark) =
                    (read(libc::SO_BINDTOIFINDEX)?, read(libc::SO_MARK)?);
            }
            None => entry.settings.set(level, name, value)?,
        }
        if matches!(entry.state, State::OnKernel(_) | State::KernelListening(_)) {
            entry.settings.apply_to_kernel(entry.shadow()?);
        }
        let settings = entry.settings;
        if let State::Listening(bindings) = &mut entry.state {
            for binding in bindings {
                binding.listener.opening.path = settings.path;
            }
        }
        if let State::Connected(connection) = entry.state
            && let Some(request) = self.ports[connection.port].engine.admission(connection.id)
            && (request.key.tos, request.priority)
                != (settings.path.traffic_class, settings.priority)
        {
            self.renew_admission(socket);
        }
        if let State::Connected(connection) = entry::find(&mut self.sockets, socket)?.state {
            let engine = &mut self.ports[connection.port].engine;
            engine.set_path_options(connection.id, settings.path);
            (engine.stack_mut())
                .tcp(connection.id)
                .set_options(self.now, &settings.tcp());
            engine.stack_mut().flush(self.now);
        }
        Ok(())
    }

    /// Takes a connection's frames off the ring, while the kernel stays silent too.
    fn stop_receiving(&mut self, socket: SocketId) -> Result<(), Error> {
        let entry = entry::find(&mut self.sockets, socket)?;
        if matches!(entry.state, State::OnKernel(_)) {
            entry.told.closed = true;
            return Ok(());
        }
        let State::Connected(mut connection) = entry.state else {
            return Err(Errno::NOTCONN.into());
        };
        self.leave_ring(socket, &connection)?;
        self.ports[connection.port]
            .engine
            .unsteer_connection(connection.id);
        connection.listener = None;
        self.sockets[socket.index as usize].state = State::Connected(connection);
        Ok(())
    }
}
