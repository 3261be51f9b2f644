//! Moving a connection between the kernel and the engine, and from one engine to another.

use xlio_host::policy::Release;
use xlio_host::{
    Checkpoint, Error, Host, IfNoRoute, Parked, Rebuilding, RouteKey, Severity, Takeover,
};
use xlio_netstack::{Path, Readiness, Stack, TcpId, TcpOptions, TcpSnapshot, TcpStack, TcpState};
use xlio_ring::Ring;

use super::Engine;
use super::connection::{Connection, Opening, Steering};
use crate::extensions::open_errno;
use crate::{Admitted, PathOptions, Reason, flow_of};

/// How a connection is taken from the kernel.
#[derive(Clone, Copy, Debug)]
pub struct Adoption {
    /// Its first hop, from [`Engine::path`].
    pub path: Path,
    /// Whether the keeper is to hand it back should this process die or stop.
    pub takeover: bool,
    /// A ceiling on its segment size.
    pub max_mss: Option<u16>,
}

/// A connection that has come from the kernel.
pub struct Adopted {
    /// Its name in the stack.
    pub id: TcpId,
    /// How many bytes it brought that the peer has yet to acknowledge.
    pub unacknowledged: usize,
    /// Where to keep the keeper's copy of what is written from now on. Remove it when the connection leaves.
    pub checkpoint: Option<Checkpoint>,
}

/// A connection between two engines on one interface.
#[derive(Clone)]
pub struct Exported {
    snapshot: TcpSnapshot,
    key: RouteKey,
    path: Path,
    options: PathOptions,
}

impl<R: Ring, H: Host> Engine<R, H> {
    /// Takes an established connection from the kernel. After a failure the kernel still has it,
    /// unless the error is [`Severity::Lost`].
    ///
    /// Frames wait in the ring until the next poll, so none is lost between the two stacks.
    pub fn adopt(
        &mut self,
        socket: H::Socket<'_>,
        opening: Opening<H>,
        adoption: Adoption,
    ) -> Result<Adopted, Reason> {
        let key = opening.admitted.request().key;
        // Copies of the flow that the ring has already must not reach the new connection.
        self.drain();
        self.steer(socket, flow_of(&key))?;
        let takeover = match adoption.takeover {
            false => Takeover::Never,
            // Only the maker of a device's rule can remove it.
            true if self.has_flow_rules() && !self.has_keeper_rules() => Takeover::WhenDead,
            true => Takeover::WhenDeadOrStopped,
        };
        let imported = (self.host.park(socket, self.link.index, takeover))
            .and_then(|parked| self.import_parked(socket, parked, opening, adoption));
        imported.map_err(|error| {
            self.unsteer(flow_of(&key));
            if error.severity == Severity::Lost {
                let (local, remote) = (key.local, key.remote);
                tracing::error!("the connection from {local} to {remote} is lost: {error}");
            }
            error.into()
        })
    }

    fn import_parked(
        &mut self,
        socket: H::Socket<'_>,
        parked: Parked,
        opening: Opening<H>,
        adoption: Adoption,
    ) -> Result<Adopted, Error> {
        let (mut snapshot, path, now) = (parked.snapshot, adoption.path, self.host.now());
        snapshot.mss = snapshot.mss.min(adoption.max_mss.unwrap_or(u16::MAX));
        let id = match self
            .stack
            .tcp_import(now, &snapshot, path, &opening.tcp, opening.token)
        {
            Ok(id) => id,
            Err(error) => {
                let restored = (self.host.rebuild(socket, &snapshot, Rebuilding::FORCED))
                    .and_then(|()| self.host.resume(socket, &snapshot));
                parked.checkpoint.into_iter().for_each(Checkpoint::remove);
                let cause = format!("the stack did not take it: {error:?}");
                return restored.and(Err(Error::new(Severity::Later, cause)));
            }
        };
        if let Some(checkpoint) = &parked.checkpoint {
            self.stack.tcp(id).publish_rcv_nxt(checkpoint.rcv_nxt());
        }
        let key = opening.admitted.request().key;
        let mut connection = Connection::new(key, path, opening.path, Steering::Own);
        connection.admitted = Some(opening.admitted);
        connection.cookie = adoption.takeover.then_some(parked.cookie);
        connection.inherited = snapshot.send_queue.len() as u64;
        connection.silence.drops = parked.drops;
        self.connections.insert(id, connection);
        Ok(Adopted {
            id,
            unacknowledged: snapshot.send_queue.len(),
            checkpoint: parked.checkpoint,
        })
    }

    /// Makes a parked socket the live connection. After a failure the engine still has it.
    ///
    /// `edit` may take unsent bytes off the end of the send queue, to write them to the socket later.
    pub fn hand_back(
        &mut self,
        id: TcpId,
        socket: H::Socket<'_>,
        if_no_route: IfNoRoute,
        edit: impl FnOnce(&mut TcpSnapshot),
    ) -> Result<(), Error> {
        let gone = || Error::new(Severity::Lost, "the stack no longer has it");
        let connection = self.connections.get(&id).ok_or_else(gone)?;
        let (key, silence) = (connection.key, &connection.silence);
        // Only traffic, as `check` has seen it, shows that the ring keeps the flow's segments from the kernel.
        let is_diverted = connection.steering == Steering::Own
            && silence.segments > 0
            && silence.strikes == 0
            && self.retirement.is_none()
            && self.rule_state(&flow_of(&key)).is_exclusive
            && (self.host.route(&key)).is_ok_and(|route| route.interface == self.link.index);
        self.drain();
        let mut snapshot = self
            .stack
            .tcp_export(self.host.now(), id)
            .ok_or_else(gone)?;
        edit(&mut snapshot);
        let how = match snapshot.state {
            TcpState::Closed | TcpState::TimeWait => Release::Closed,
            _ => Release::Returned,
        };
        // The flow stays steered while its socket is disconnected, even where that is not proven to help.
        // A peer whose FIN has come after ours sends nothing more.
        let is_exposed = !is_diverted && snapshot.state != TcpState::TimeWait;
        self.host.rebuild(
            socket,
            &snapshot,
            Rebuilding {
                is_exposed,
                if_no_route,
            },
        )?;
        self.unsteer_connection(id);
        (self.host.resume(socket, &snapshot))
            .map_err(|error| Error::new(Severity::Lost, error.message))?;
        self.forget(id, how);
        Ok(())
    }

    /// Takes a live connection out, for another engine to [import](Self::import).
    pub fn export(&mut self, id: TcpId) -> Option<Exported> {
        if self.stack.tcp_readiness(id).contains(Readiness::FINISHED) {
            return None;
        }
        let connection = self.connections.get(&id)?;
        let exported = Exported {
            snapshot: self.stack.tcp_export(self.host.now(), id)?,
            key: connection.key,
            path: connection.path,
            options: connection.options,
        };
        self.forget(id, Release::Returned);
        Some(exported)
    }

    /// Carries on an exported connection. It sends nothing until it is [admitted](Self::admit).
    pub fn import(
        &mut self,
        exported: &Exported,
        tcp: &TcpOptions,
        token: u64,
    ) -> std::io::Result<TcpId> {
        let (flow, mut path) = (flow_of(&exported.key), exported.path);
        path.blocked = true;
        self.ring_mut().steer(&flow)?;
        let id = (self.stack)
            .tcp_import(self.host.now(), &exported.snapshot, path, tcp, token)
            .map_err(open_errno)
            .inspect_err(|_| self.unsteer(flow))?;
        let connection = Connection::new(exported.key, path, exported.options, Steering::Own);
        self.connections.insert(id, connection);
        Ok(id)
    }

    /// Sends the reset of an exported connection that nobody will import.
    pub fn reset(&mut self, exported: &Exported, admitted: Admitted<H>) {
        let (now, Exported { snapshot, path, .. }) = (self.host.now(), exported);
        if let Ok(id) =
            (self.stack).tcp_import(now, snapshot, *path, &TcpOptions::default(), u64::MAX)
        {
            self.stack.tcp(id).release(now, true);
            self.stack.flush(now);
        }
        admitted.release(Release::Closed);
    }
}
