//! Keeping a TCP connection true to the host's policy and routes, and noticing when it needs the kernel.

use xlio_host::policy::{Refusal, Release, Request, Review};
use xlio_host::{Host, RouteKey};
use xlio_netstack::{Path, Readiness, Stack, TcpError, TcpId, TcpOptions, TcpStack};
use xlio_ring::Ring;

use super::Engine;
use crate::{Admitted, PathOptions, Reason, flow_of, route_on_link};

/// Retransmission timeouts in a row after which a connection suspects its ring.
const SUSPECT_BACKOFF: u32 = 2;

/// What a new connection or listener starts with.
pub struct Opening<H: Host> {
    /// Its leave from the host, which also has its addresses.
    pub admitted: Admitted<H>,
    /// The options of its frames.
    pub path: PathOptions,
    /// Those of its TCP.
    pub tcp: TcpOptions,
    /// What its events carry.
    pub token: u64,
}

/// What brings a connection's frames to the ring.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Steering {
    Own,
    Listener,
    None,
}

/// Evidence that the peer's packets reach the kernel's socket but not the ring.
#[derive(Default)]
pub(super) struct Silence {
    /// The segments that the stack had received at the last check.
    pub(super) segments: u64,
    /// The packets that the kernel's socket had dropped by then.
    pub(super) drops: u32,
    /// Checks in a row at which only the kernel's socket had heard anything.
    pub(super) strikes: u32,
}

pub(super) struct Connection<H: Host> {
    pub(super) key: RouteKey,
    pub(super) path: Path,
    pub(super) options: PathOptions,
    /// `None` while its path is blocked, and until a connection from a listener is admitted.
    pub(super) admitted: Option<Admitted<H>>,
    pub(super) steering: Steering,
    /// Present if the keeper holds its parked socket.
    pub(super) cookie: Option<u64>,
    /// Bytes that the kernel may have sent, so that their acknowledgment says nothing of the ring.
    pub(super) inherited: u64,
    pub(super) silence: Silence,
    /// The firewall was not sure to accept an ICMP error about it.
    pub(super) has_dropped_icmp: bool,
}

impl<H: Host> Connection<H> {
    pub(super) fn new(
        key: RouteKey,
        path: Path,
        options: PathOptions,
        steering: Steering,
    ) -> Box<Self> {
        Box::new(Self {
            key,
            path,
            options,
            admitted: None,
            steering,
            cookie: None,
            inherited: 0,
            silence: Silence::default(),
            has_dropped_icmp: false,
        })
    }
}

/// A connection that an engine has forgotten. Dropping it tells the host, which can take
/// milliseconds: drop it outside any lock around the engine.
pub struct Removed<H: Host> {
    host: H,
    connection: Box<Connection<H>>,
    is_aborted: bool,
}

impl<H: Host> Drop for Removed<H> {
    fn drop(&mut self) {
        if let Some(admitted) = self.connection.admitted.take() {
            admitted.release(Release::Closed);
        }
        if let Some(cookie) = self.connection.cookie {
            self.host.release_socket(cookie, self.is_aborted);
        }
    }
}

impl<R: Ring, H: Host> Engine<R, H> {
    /// What a connection is admitted as. `None` while it is [blocked](Self::block) or yet to be admitted.
    pub fn admission(&self, id: TcpId) -> Option<&Request> {
        Some(self.connections.get(&id)?.admitted.as_ref()?.request())
    }

    /// Why the policy now refuses a connection, if it does.
    pub fn refusal<'a>(&self, id: TcpId, review: &'a Review) -> Option<&'a Refusal> {
        self.connections
            .get(&id)?
            .admitted
            .as_ref()?
            .refusal(review)
    }

    /// Has a connection admitted as `request`, unless it is already, and lets it send if it was blocked.
    pub fn admit(
        &mut self,
        id: TcpId,
        socket: H::Socket<'_>,
        request: Request,
    ) -> Result<(), Refusal> {
        if self.admission(id) != Some(&request) {
            self.replace_admission(id, Some(Admitted::new(&self.host, socket, request)?));
        }
        Ok(())
    }

    /// Ends a connection's admission, and stops all of its packets.
    ///
    /// A connection that has no route waits in the stack, as it would in the kernel.
    pub fn block(&mut self, id: TcpId) {
        self.replace_admission(id, None);
    }

    /// Stops the packets of a connection that is about to be handed back or [blocked](Self::block).
    pub fn stop_sending(&mut self, id: TcpId) {
        self.change_path(id, |path| path.blocked = true);
    }

    /// Like [`admit`](Self::admit) or [`block`](Self::block), for an engine behind a lock. Making and
    /// dropping an [`Admitted`] both wait for the host, so the caller does them outside that lock.
    pub fn replace_admission(
        &mut self,
        id: TcpId,
        new: Option<Admitted<H>>,
    ) -> Option<Admitted<H>> {
        let Some(connection) = self.connections.get_mut(&id) else {
            return new;
        };
        connection.key = new.as_ref().map_or(connection.key, |it| it.request().key);
        let is_blocked = new.is_none();
        let old = std::mem::replace(&mut connection.admitted, new);
        self.change_path(id, |path| path.blocked = is_blocked);
        old
    }

    /// Ends a connection's admission ahead of its [removal](Self::remove), since it sends no more.
    pub fn end_admission(&mut self, id: TcpId, how: Release) {
        if let Some(admitted) = self
            .connections
            .get_mut(&id)
            .and_then(|it| it.admitted.take())
        {
            admitted.release(how);
        }
    }

    /// Applies new options to a connection's frames, on the route that it has.
    pub fn set_path_options(&mut self, id: TcpId, options: PathOptions) {
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.options = options;
            self.change_path(id, |path| *path = options.apply(*path));
        }
    }

    /// Follows the kernel's route and next hop. A connection that has no route is left as it is, for
    /// the next review to refuse.
    pub fn reroute(&mut self, id: TcpId) -> Result<(), Reason> {
        let connection = self.connections.get(&id).ok_or(Reason::Closed)?;
        let (old, options) = (connection.path, connection.options);
        let route = match route_on_link(&self.host, &connection.key) {
            Ok(route) if route.interface == self.link.index => route,
            Err(Reason::NoRoute) => return Ok(()),
            _ => return Err(Reason::RouteMoved),
        };
        let next_hop = self.next_hop(route.next_hop, Some(old.destination))?;
        let mut new = options.path(&self.link, Some(&route), next_hop);
        new.blocked = old.blocked;
        self.change_path(id, |path| *path = new);
        Ok(())
    }

    fn change_path(&mut self, id: TcpId, change: impl FnOnce(&mut Path)) {
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        let old = connection.path;
        change(&mut connection.path);
        // Setting the same path again would forget an MTU that ICMP has lowered.
        if connection.path != old {
            let now = self.host.now();
            self.stack.tcp(id).set_path(now, connection.path);
            self.stack.flush(now);
        }
    }

    /// Finds an adopted connection that has ended, or whose packets take a way that the ring cannot see.
    ///
    /// Call it about twice a second. `drops` gives how many packets its parked socket has dropped.
    pub fn check(&mut self, id: TcpId, drops: impl FnOnce() -> u32) -> Result<(), Reason> {
        let now = self.host.now();
        // A parked socket would swallow a new connection between the same ports.
        if self.stack.tcp_readiness(id).contains(Readiness::FINISHED) {
            // The kernel can be told only of a reset, so any other error waits here to be read.
            return match self.stack.tcp_export(now, id).and_then(|it| it.error) {
                Some(TcpError::TimedOut | TcpError::Unreachable) => Ok(()),
                _ => Err(Reason::Ended),
            };
        }
        let connection = self.connections.get(&id).filter(|it| it.admitted.is_some());
        let (Some(connection), Some(info)) = (connection, self.stack.tcp_info(now, id)) else {
            return Ok(());
        };
        self.is_proven |= info.bytes_acked > connection.inherited;
        let (flow, has_dropped_icmp) = (flow_of(&connection.key), connection.has_dropped_icmp);
        if info.backoff >= SUSPECT_BACKOFF {
            if self.retire_if_unproven() {
                return Err(Reason::NotReceiving);
            }
            // Its segments may be too large for the path, and only the kernel would hear of that.
            if has_dropped_icmp || self.rule_state(&flow).misses_icmp {
                return Err(Reason::StalledWithoutIcmp);
            }
            if info.segments_in == 0 {
                return Err(Reason::NotReceiving);
            }
        }
        // The first strike may be old: the socket also drops its copies of what the ring does receive.
        if self.count_silence(id, info.segments_in, drops) > u32::from(info.segments_in != 0) {
            self.retire_if_unproven();
            return Err(Reason::NotReceiving);
        }
        Ok(())
    }

    /// Gives the number of strikes.
    fn count_silence(&mut self, id: TcpId, segments: u64, drops: impl FnOnce() -> u32) -> u32 {
        let Some(silence) = self.connections.get_mut(&id).map(|it| &mut it.silence) else {
            return 0;
        };
        if std::mem::replace(&mut silence.segments, segments) != segments {
            silence.strikes = 0;
            return 0;
        }
        let drops = drops();
        if std::mem::replace(&mut silence.drops, drops) == drops {
            return silence.strikes;
        }
        self.drain();
        let after = self.stack.tcp_info(self.host.now(), id);
        self.connections.get_mut(&id).map_or(0, |it| {
            it.silence.strikes +=
                u32::from(after.is_none_or(|after| after.segments_in == segments));
            it.silence.strikes
        })
    }

    /// After a connection has had no answer. Says whether a device may be why: it may lose what it
    /// sends or receives, and nothing sent through it has ever been acknowledged.
    fn retire_if_unproven(&mut self) -> bool {
        let is_suspect = !self.is_proven && self.has_flow_rules();
        if is_suspect {
            self.retire(match self.ring().stats().rx_frames {
                0 => Reason::RingNeverReceived,
                _ => Reason::RingNeverAcknowledged,
            });
        }
        is_suspect
    }

    /// Gives a connection from a listener a steering rule of its own, so that it can outlive the listener's.
    pub fn steer_connection(&mut self, id: TcpId) -> std::io::Result<()> {
        if let Some(connection) = self.connections.get_mut(&id)
            && connection.steering != Steering::Own
        {
            self.stack.ring_mut().steer(&flow_of(&connection.key))?;
            connection.steering = Steering::Own;
        }
        Ok(())
    }

    /// Stops bringing a connection's frames to the ring, as far as its own rule does.
    pub fn unsteer_connection(&mut self, id: TcpId) {
        if let Some(connection) = self.connections.get_mut(&id)
            && std::mem::replace(&mut connection.steering, Steering::None) == Steering::Own
        {
            let flow = flow_of(&connection.key);
            self.unsteer(flow);
        }
    }

    /// Forgets a connection that has closed. Its parked socket can then be closed silently.
    pub fn remove(&mut self, id: TcpId) -> Option<Removed<H>> {
        // A reset of ours may still be queued.
        self.stack.flush(self.host.now());
        self.forget_closed(id, false)
    }

    /// Resets a connection that can go nowhere, and forgets it.
    pub fn abort(&mut self, id: TcpId) -> Option<Removed<H>> {
        let now = self.host.now();
        self.stack.tcp(id).close(now, true);
        self.stack.flush(now);
        self.forget_closed(id, true)
    }

    fn forget_closed(&mut self, id: TcpId, is_aborted: bool) -> Option<Removed<H>> {
        Some(Removed {
            connection: self.take(id, Release::Closed)?,
            host: self.host.clone(),
            is_aborted,
        })
    }

    /// Forgets a connection that lives on elsewhere, or whose socket does.
    pub(super) fn forget(&mut self, id: TcpId, how: Release) {
        if let Some(admitted) = self.take(id, how).and_then(|it| it.admitted) {
            admitted.release(how);
        }
    }

    fn take(&mut self, id: TcpId, how: Release) -> Option<Box<Connection<H>>> {
        let (connection, now) = (self.connections.remove(&id)?, self.host.now());
        let info = self.stack.tcp_info(now, id);
        self.is_proven |= info.is_some_and(|info| info.bytes_acked > connection.inherited);
        match connection.steering {
            // Its frames still come here, so the stack can sit out TIME-WAIT.
            Steering::Listener if how == Release::Closed => self.stack.tcp(id).release(now, false),
            _ => self.stack.tcp(id).remove(),
        }
        if connection.steering == Steering::Own {
            self.unsteer(flow_of(&connection.key));
        }
        Some(connection)
    }
}
