//! The values of a socket's options, which an accepted socket must keep without a kernel socket.

use std::time::Duration;

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET, c_int};
use xlio_engine::{PathOptions, extensions};
use xlio_host::address::{field, scope, scoped};
use xlio_host::{RouteKey, Shadow};
use xlio_netstack::{Congestion, Keepalive, TcpOptions};

use crate::{Errno, GroupOptions};

/// The most that one send takes. The stack's own limit is out of the way at twice this.
pub(crate) const MAX_SEND: usize = 512 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    options: TcpOptions,
    keepalive: (bool, Keepalive),
    /// Most bytes taken and not yet acknowledged.
    pub(crate) send_limit: usize,
    /// Closing resets.
    pub(crate) abort: bool,
    pub(crate) interface: u32,
    pub(crate) mark: u32,
    pub(crate) priority: u32,
    pub(crate) path: PathOptions,
}

impl Settings {
    pub(crate) fn new(group: &GroupOptions) -> Self {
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
            priority: 0,
            path: PathOptions {
                mtu: group.mtu,
                ..PathOptions::default()
            },
        }
    }

    pub(crate) fn tcp(&self) -> TcpOptions {
        let mut options = self.options;
        options.keepalive = self.keepalive.0.then_some(self.keepalive.1);
        options
    }

    /// Adds what routing may look at.
    pub(crate) fn describe(&self, key: &mut RouteKey) {
        (key.interface, key.mark, key.tos) = (self.interface, self.mark, self.path.traffic_class);
    }

    /// The same for a connection that came in on `interface`, to which only link-local addresses tie it.
    pub(crate) fn describe_accepted(&self, key: &mut RouteKey, interface: u32) {
        self.describe(key);
        let scopes = [key.local, key.remote].map(|end| scope(scoped(end, interface)));
        key.interface = scopes.into_iter().fold(key.interface, u32::max);
    }

    /// Gives a kernel socket these options. It refuses those of the other address family.
    pub(crate) fn apply_to_kernel(&self, shadow: Shadow<'_>) {
        let (options, (is_kept_alive, keepalive)) = (&self.options, &self.keepalive);
        let user_timeout = options.user_timeout.unwrap_or_default();
        let hop_limit = self.path.hop_limit.map_or(-1, c_int::from);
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
                self.path.mtu.map_or(0, |mtu| mtu as c_int - 40),
            ),
            (SOL_SOCKET, libc::SO_KEEPALIVE, (*is_kept_alive).into()),
            (IPPROTO_IP, libc::IP_TTL, hop_limit),
            (IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS, hop_limit),
            (IPPROTO_IP, libc::IP_TOS, self.path.traffic_class.into()),
            (
                IPPROTO_IPV6,
                libc::IPV6_TCLASS,
                self.path.traffic_class.into(),
            ),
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

    /// The ranges are Linux's.
    pub(crate) fn set(&mut self, level: c_int, name: c_int, value: &[u8]) -> Result<(), Errno> {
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
                self.path.traffic_class = within(-1, 255)?.max(0) as u8 & !3;
            }
            (IPPROTO_IP, libc::IP_TTL) | (IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS) => {
                self.path.hop_limit = within(-1, 255)?.try_into().ok();
            }
            // Less IPv4's and TCP's headers.
            (IPPROTO_TCP, libc::TCP_MAXSEG) => {
                self.path.mtu = Some(within(88, 32_767)? as u32 + 40)
            }
            (SOL_SOCKET, libc::SO_PRIORITY) => self.priority = int()? as u32,
            // These tell the kernel how to poll, and it does not.
            (SOL_SOCKET, libc::SO_BUSY_POLL | libc::SO_INCOMING_CPU) => int().map(drop)?,
            // Data is delivered as it comes, and sent in place, whatever these say.
            (SOL_SOCKET, libc::SO_RCVLOWAT | libc::SO_ZEROCOPY) => int().map(drop)?,
            _ => return Err(Errno::NOPROTOOPT),
        }
        Ok(())
    }
}
