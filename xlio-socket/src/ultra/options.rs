//! Socket options, which an accepted socket must keep without a kernel socket.

use std::time::Duration;

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET, c_int};
use xlio_host::{Link, Route, RouteKey, Shadow};
use xlio_netstack::{Congestion, Instant, Keepalive, Path, Stack, TcpId, TcpOptions};

use super::entry::{self, State};
use super::port::Port;
use super::send::MAX_SEND;
use super::{Error, Group, GroupOptions, SocketId};
use crate::address::{field, scope, scoped};
use crate::admission::Admitted;
use crate::extensions::{self, Extension};
use crate::{Errno, clock};

#[derive(Clone, Copy)]
pub(super) struct Settings {
    options: TcpOptions,
    keepalive: (bool, Keepalive),
    /// Most bytes taken and not yet acknowledged.
    pub(super) send_limit: usize,
    /// Closing resets.
    pub(super) abort: bool,
    pub(super) interface: u32,
    mark: u32,
    pub(super) traffic_class: u8,
    pub(super) priority: u32,
    hop_limit: Option<u8>,
    vlan: Option<u16>,
    mtu: Option<u32>,
}

impl Settings {
    pub(super) fn new(group: &GroupOptions) -> Self {
        let mut options = TcpOptions::default();
        // Flushes say when to send.
        options.nodelay = true;
        options.zero_copy = true;
        options.congestion = group.congestion;
        options.send_buffer = 2 * MAX_SEND as u32;
        // Linux's defaults.
        let keepalive = Keepalive {
            idle: Duration::from_secs(7200),
            interval: Duration::from_secs(75),
            probes: 9,
        };
        Self {
            options,
            keepalive: (false, keepalive),
            send_limit: (group.memory_limit / 4).min(MAX_SEND),
            abort: false,
            interface: 0,
            mark: 0,
            traffic_class: 0,
            priority: 0,
            hop_limit: None,
            vlan: None,
            mtu: group.mtu,
        }
    }

    pub(super) fn tcp(&self) -> TcpOptions {
        let mut options = self.options;
        options.keepalive = self.keepalive.0.then_some(self.keepalive.1);
        options
    }

    /// Adds what routing may look at.
    pub(super) fn describe(&self, key: &mut RouteKey) {
        (key.interface, key.mark, key.tos) = (self.interface, self.mark, self.traffic_class);
    }

    /// The same for a connection that came in on `interface`, to which only link-local addresses tie it.
    pub(super) fn describe_accepted(&self, key: &mut RouteKey, interface: u32) {
        self.describe(key);
        let scopes = [key.local, key.remote].map(|end| scope(scoped(end, interface)));
        key.interface = scopes.into_iter().fold(key.interface, u32::max);
    }

    pub(super) fn path(&self, link: &Link, route: Option<&Route>, next_hop: [u8; 6]) -> Path {
        let limits = [route.and_then(|route| route.mtu), Some(65_535)];
        let mtu = limits.into_iter().flatten().fold(link.mtu, u32::min);
        let mut path = Path::new(link.address, next_hop, mtu);
        path.hop_limit = (route.and_then(|route| route.hop_limit)).unwrap_or(path.hop_limit);
        self.mark_path(&mut path);
        path
    }

    pub(super) fn apply(&self, port: &mut Port, now: Instant, id: TcpId) {
        port.stack.tcp(id).set_options(now, &self.tcp());
        if let Some(old) = port.stack.tcp(id).path().filter(|path| !path.blocked) {
            let mut path = old;
            self.mark_path(&mut path);
            if path != old {
                port.stack.tcp(id).set_path(now, path);
            }
        }
    }

    /// Gives a kernel socket these options. It refuses those of the other address family.
    pub(super) fn apply_to_kernel(&self, shadow: Shadow<'_>) {
        let (options, (is_kept_alive, keepalive)) = (&self.options, &self.keepalive);
        let user_timeout = options.user_timeout.unwrap_or_default();
        let hop_limit = self.hop_limit.map_or(-1, c_int::from);
        let values: [(c_int, c_int, c_int); 13] = [
            (IPPROTO_TCP, libc::TCP_NODELAY, options.nodelay.into()),
            (IPPROTO_TCP, libc::TCP_CORK, options.cork.into()),
            (
                IPPROTO_TCP,
                libc::TCP_KEEPIDLE,
                keepalive.idle.as_secs() as c_int,
            ),
            (
                IPPROTO_TCP,
                libc::TCP_KEEPINTVL,
                keepalive.interval.as_secs() as c_int,
            ),
            (IPPROTO_TCP, libc::TCP_KEEPCNT, keepalive.probes as c_int),
            (
                IPPROTO_TCP,
                libc::TCP_USER_TIMEOUT,
                user_timeout.as_millis() as c_int,
            ),
            (
                IPPROTO_TCP,
                libc::TCP_MAXSEG,
                self.mtu.map_or(0, |mtu| mtu as c_int - 40),
            ),
            (SOL_SOCKET, libc::SO_KEEPALIVE, (*is_kept_alive).into()),
            (IPPROTO_IP, libc::IP_TTL, hop_limit),
            (IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS, hop_limit),
            (IPPROTO_IP, libc::IP_TOS, self.traffic_class.into()),
            (IPPROTO_IPV6, libc::IPV6_TCLASS, self.traffic_class.into()),
            // After `IP_TOS`, which changes it.
            (SOL_SOCKET, libc::SO_PRIORITY, self.priority as c_int),
        ];
        for (level, name, value) in values {
            let _ = shadow.set(level, name, &value);
        }
        let rate = options.max_pacing_rate.unwrap_or(u64::MAX);
        let _ = shadow.set(SOL_SOCKET, libc::SO_MAX_PACING_RATE, &rate);
        let congestion = match options.congestion {
            Congestion::Cubic => "cubic",
            _ => "reno",
        };
        let _ = shadow.set(IPPROTO_TCP, libc::TCP_CONGESTION, congestion);
    }

    fn mark_path(&self, path: &mut Path) {
        path.mtu = path.mtu.min(self.mtu.unwrap_or(u32::MAX));
        path.hop_limit = self.hop_limit.unwrap_or(path.hop_limit);
        (path.traffic_class, path.vlan) = (self.traffic_class, self.vlan);
    }

    /// The ranges are Linux's.
    fn set(&mut self, level: c_int, name: c_int, value: &[u8]) -> Result<(), Errno> {
        let int = || {
            field(value, 0)
                .map(c_int::from_ne_bytes)
                .ok_or(Errno::INVAL)
        };
        let within = |low: c_int, high: c_int| {
            Some(int()?)
                .filter(|value| (low..=high).contains(value))
                .ok_or(Errno::INVAL)
        };
        let seconds = || Ok::<_, Errno>(Duration::from_secs(within(1, 32_767)? as u64));
        let buffer = || Ok::<_, Errno>((int()? as u32).clamp(2304, MAX_SEND as u32 / 2) * 2);
        let options = &mut self.options;
        match (level, name) {
            (IPPROTO_TCP, libc::TCP_NODELAY) => options.nodelay = int()? != 0,
            (IPPROTO_TCP, libc::TCP_CORK) => options.cork = int()? != 0,
            (IPPROTO_TCP, libc::TCP_QUICKACK) => options.quickack = int()? != 0,
            (IPPROTO_TCP, libc::TCP_KEEPIDLE) => self.keepalive.1.idle = seconds()?,
            (IPPROTO_TCP, libc::TCP_KEEPINTVL) => self.keepalive.1.interval = seconds()?,
            (IPPROTO_TCP, libc::TCP_KEEPCNT) => self.keepalive.1.probes = within(1, 127)? as u32,
            (IPPROTO_TCP, libc::TCP_USER_TIMEOUT) => {
                let timeout = Duration::from_millis(within(0, c_int::MAX)? as u64);
                options.user_timeout = Some(timeout).filter(|timeout| !timeout.is_zero());
            }
            (IPPROTO_TCP, libc::TCP_CONGESTION) => {
                let known: Option<Congestion> = extensions::congestion(value);
                options.congestion = known.ok_or(Errno::NOENT)?;
            }
            (SOL_SOCKET, libc::SO_KEEPALIVE) => self.keepalive.0 = int()? != 0,
            (SOL_SOCKET, libc::SO_SNDBUF) => self.send_limit = buffer()? as usize,
            (SOL_SOCKET, libc::SO_RCVBUF) => options.recv_buffer = buffer()?,
            (SOL_SOCKET, libc::SO_LINGER) => {
                self.abort = int()? != 0 && field(value, 4).ok_or(Errno::INVAL)? == [0; 4];
            }
            (SOL_SOCKET, libc::SO_MAX_PACING_RATE) => {
                options.max_pacing_rate = extensions::pacing_rate(value)?
            }
            (IPPROTO_IP, libc::IP_TOS) | (IPPROTO_IPV6, libc::IPV6_TCLASS) => {
                // The ECN bits are TCP's own.
                self.traffic_class = within(-1, 255)?.max(0) as u8 & !3;
            }
            (IPPROTO_IP, libc::IP_TTL) | (IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS) => {
                self.hop_limit = within(-1, 255)?.try_into().ok();
            }
            // Less IPv4's and TCP's headers.
            (IPPROTO_TCP, libc::TCP_MAXSEG) => self.mtu = Some(within(88, 32_767)? as u32 + 40),
            (SOL_SOCKET, libc::SO_PRIORITY) => self.priority = int()? as u32,
            // These tell the kernel how to poll, and it does not.
            (SOL_SOCKET, libc::SO_BUSY_POLL | libc::SO_INCOMING_CPU) => int().map(drop)?,
            _ => return Err(Errno::NOPROTOOPT),
        }
        Ok(())
    }
}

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
        let entry = entry::find(&mut self.sockets, socket)?;
        match Extension::parse(level, name, value).transpose()? {
            Some(Extension::VlanTag(tag)) => entry.settings.vlan = tag,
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
        let (class, priority) = (entry.settings.traffic_class, entry.settings.priority);
        let is_stale =
            |it: Admitted| (it.request.key.tos, it.request.priority) != (class, priority);
        if entry.admitted.is_some_and(is_stale) {
            self.renew_admission(socket);
        }
        let entry = entry::find(&mut self.sockets, socket)?;
        if let State::Connected(connection) = entry.state {
            self.now = clock::now();
            let port = &mut self.ports[connection.port];
            entry.settings.apply(port, self.now, connection.id);
            port.stack.flush(self.now);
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
        connection.unsteer(&mut self.ports[connection.port]);
        self.sockets[socket.index as usize].state = State::Connected(connection);
        Ok(())
    }
}
