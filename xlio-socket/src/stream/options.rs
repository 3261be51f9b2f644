//! TCP's options: which we implement, and reading them from the shadow.

use std::sync::LazyLock;
use std::time::Duration;

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET, c_int};
use xlio_engine::extensions::SO_XLIO_EXT_VLAN_TAG;
use xlio_host::{Shadow, clock};
use xlio_netstack::{Keepalive, TcpOptions};
use xlio_ring::Transport;

use super::Stream;
use crate::config::{SocketConfig, is_common_option, refuse_options, route_key};
use crate::{Reason, Runtime};

/// The most that a receive window tunes itself to.
const RECV_BUFFER: u32 = 6 << 20;
/// Below this a buffer could not hold one offloaded frame.
const MIN_SEND_BUFFER: u32 = 4608;

/// The host's defaults that no option of the shadow shows, as they were at the first adoption.
struct Sysctls {
    notsent_lowat: u32,
    slow_start_after_idle: bool,
    min_tso_segments: u32,
}

static SYSCTLS: LazyLock<Sysctls> = LazyLock::new(|| {
    let read = |name| {
        let text = std::fs::read_to_string(format!("/proc/sys/net/ipv4/{name}"));
        text.ok()?.trim().parse::<u32>().ok()
    };
    Sysctls {
        notsent_lowat: read("tcp_notsent_lowat").unwrap_or(u32::MAX),
        slow_start_after_idle: read("tcp_slow_start_after_idle") != Some(0),
        min_tso_segments: read("tcp_min_tso_segs").unwrap_or(2),
    }
});

/// Options that only the kernel implements, and that a socket or a listener of unknown origin may have.
const KERNEL_ONLY: [(c_int, c_int); 6] = [
    (SOL_SOCKET, libc::SO_OOBINLINE),
    (SOL_SOCKET, libc::SO_TIMESTAMP),
    (SOL_SOCKET, libc::SO_TIMESTAMPNS),
    (SOL_SOCKET, libc::SO_TIMESTAMPING),
    (IPPROTO_TCP, libc::TCP_ULP),
    (IPPROTO_IP, libc::IP_OPTIONS),
];

/// Whether a connection with this option may be on an engine: we follow it, or it only concerns
/// the handshake, the kernel's bookkeeping or UDP.
pub(crate) fn supports(shadow: Shadow<'_>, level: c_int, name: c_int, value: &[u8]) -> bool {
    use libc::*;
    let listed = match level {
        // gRPC sets it on every listener, and seldom uses it. A send with MSG_ZEROCOPY hands back.
        SOL_SOCKET if name == SO_ZEROCOPY => {
            shadow.remote().is_err() || value.iter().all(|&byte| byte == 0)
        }
        SOL_SOCKET => is_common_option(name) || matches!(name, SO_MAX_PACING_RATE),
        IPPROTO_TCP => matches!(
            name,
            TCP_NODELAY
                | TCP_CORK
                | TCP_QUICKACK
                | TCP_KEEPIDLE
                | TCP_KEEPINTVL
                | TCP_KEEPCNT
                | TCP_USER_TIMEOUT
                | TCP_CONGESTION
                | TCP_NOTSENT_LOWAT
                | TCP_MAXSEG
                | TCP_DEFER_ACCEPT
                | TCP_SYNCNT
                | TCP_FASTOPEN
                | TCP_INQ
        ),
        IPPROTO_IP => matches!(
            name,
            IP_TOS | IP_TTL | IP_FREEBIND | IP_BIND_ADDRESS_NO_PORT | IP_MULTICAST_ALL
        ),
        IPPROTO_IPV6 => matches!(
            name,
            IPV6_V6ONLY | IPV6_TCLASS | IPV6_UNICAST_HOPS | IPV6_FREEBIND | IPV6_MULTICAST_ALL
        ),
        _ => false,
    };
    // Erlang copies these from the listener to each connection.
    let is_for_datagrams = matches!(
        (level, name),
        (IPPROTO_IP, IP_RECVTOS | IP_RECVTTL) | (IPPROTO_IPV6, IPV6_RECVTCLASS)
    );
    // Turning off what is off changes nothing.
    let is_flag = is_for_datagrams || (level == SOL_SOCKET && KERNEL_ONLY.contains(&(level, name)));
    listed || (is_flag && value.iter().all(|&byte| byte == 0))
}

pub(crate) fn check_options(shadow: Shadow<'_>) -> Result<(), Reason> {
    refuse_options(shadow, &KERNEL_ONLY)
}

#[derive(Clone, Copy)]
pub(super) struct Settings {
    pub(super) options: TcpOptions,
    /// `SO_LINGER`'s seconds, if it is on.
    pub(super) linger: Option<c_int>,
    /// Parking overwrites this on the shadow, and `SO_KEEPALIVE` too.
    pub(super) reuse_address: bool,
}

impl Settings {
    pub(super) fn read(
        runtime: &Runtime,
        shadow: Shadow<'_>,
        config: &SocketConfig,
    ) -> Result<Self, Reason> {
        check_options(shadow)?;
        Self::read_with(
            runtime,
            shadow,
            config,
            shadow.flag(SOL_SOCKET, libc::SO_KEEPALIVE),
            shadow.flag(SOL_SOCKET, libc::SO_REUSEADDR),
        )
    }

    fn read_with(
        runtime: &Runtime,
        shadow: Shadow<'_>,
        config: &SocketConfig,
        keepalive: bool,
        reuse_address: bool,
    ) -> Result<Self, Reason> {
        let tcp = |name| shadow.get::<u32>(IPPROTO_TCP, name).unwrap_or(0);
        let socket = |name| shadow.get::<u32>(SOL_SOCKET, name).unwrap_or(0);
        let seconds = |name| Duration::from_secs(tcp(name).into());
        let mut options = TcpOptions::default();
        options.leaves_time_wait = true;
        options.nodelay = tcp(libc::TCP_NODELAY) != 0;
        options.cork = tcp(libc::TCP_CORK) != 0;
        options.quickack = runtime.options().quickack;
        options.keepalive = keepalive.then(|| Keepalive {
            idle: seconds(libc::TCP_KEEPIDLE),
            interval: seconds(libc::TCP_KEEPINTVL),
            probes: tcp(libc::TCP_KEEPCNT),
        });
        options.user_timeout = Some(Duration::from_millis(tcp(libc::TCP_USER_TIMEOUT).into()))
            .filter(|timeout| !timeout.is_zero());
        options.congestion = match config.congestion {
            Some(chosen) => chosen.ok_or(Reason::UnsupportedCongestion)?,
            None => runtime.options().congestion,
        };
        options.recv_lowat = socket(libc::SO_RCVLOWAT);
        options.notsent_lowat = Some(tcp(libc::TCP_NOTSENT_LOWAT))
            .filter(|&bytes| bytes != 0)
            .unwrap_or(SYSCTLS.notsent_lowat);
        options.slow_start_after_idle = SYSCTLS.slow_start_after_idle;
        options.min_tso_segments = SYSCTLS.min_tso_segments;
        let rate = shadow.get::<u64>(SOL_SOCKET, libc::SO_MAX_PACING_RATE).ok();
        options.max_pacing_rate =
            rate.filter(|&rate| rate != u64::MAX && rate != u64::from(u32::MAX));

        // We queue no more than the kernel would take back.
        let (chosen, limits) = (socket(libc::SO_BUF_LOCK), runtime.limits());
        let send_buffer = if chosen & 1 != 0 {
            socket(libc::SO_SNDBUF)
        } else {
            runtime.options().send_buffer
        };
        options.send_buffer = send_buffer.min(limits.send).max(MIN_SEND_BUFFER);
        options.recv_buffer = if chosen & 2 != 0 {
            socket(libc::SO_RCVBUF)
        } else {
            RECV_BUFFER
        }
        .min(limits.recv);

        let [lingers, linger] = shadow
            .get::<[c_int; 2]>(SOL_SOCKET, libc::SO_LINGER)
            .unwrap_or_default();
        Ok(Self {
            options,
            linger: (lingers != 0).then_some(linger),
            reuse_address,
        })
    }

    /// Undoes what parking did to the shadow's options.
    pub(super) fn put_back(&self, shadow: Shadow<'_>) {
        let _ = shadow.set(
            SOL_SOCKET,
            libc::SO_KEEPALIVE,
            &c_int::from(self.options.keepalive.is_some()),
        );
        let _ = shadow.set(
            SOL_SOCKET,
            libc::SO_REUSEADDR,
            &c_int::from(self.reuse_address),
        );
    }
}

impl Stream {
    /// Follows an option that the shadow has just accepted.
    pub(crate) fn follow_option(
        &mut self,
        shadow: Shadow<'_>,
        config: &SocketConfig,
        level: c_int,
        name: c_int,
    ) -> Result<(), Reason> {
        let settings = &mut self.settings;
        let had_nodelay = settings.options.nodelay;
        let mut keepalive = settings.options.keepalive.is_some();
        match (level, name) {
            // Servers set these for every request.
            (IPPROTO_TCP, libc::TCP_NODELAY) => settings.options.nodelay = shadow.flag(level, name),
            (IPPROTO_TCP, libc::TCP_CORK) => settings.options.cork = shadow.flag(level, name),
            (IPPROTO_TCP, libc::TCP_QUICKACK | libc::TCP_MAXSEG | libc::TCP_INQ) => {}
            (SOL_SOCKET, libc::SO_REUSEADDR) => settings.reuse_address = shadow.flag(level, name),
            (SOL_SOCKET, SO_XLIO_EXT_VLAN_TAG) => {
                return self.reroute(shadow, config);
            }
            (
                SOL_SOCKET,
                libc::SO_MARK | libc::SO_PRIORITY | libc::SO_BINDTODEVICE | libc::SO_BINDTOIFINDEX,
            )
            | (IPPROTO_IP | IPPROTO_IPV6, _) => {
                self.key = route_key(shadow, Transport::Tcp, self.key.local, self.key.remote);
                // If it cannot be handed back for want of a route, nothing must leave meanwhile.
                self.renew_admission(shadow).inspect_err(|_| self.block())?;
                return self.reroute(shadow, config);
            }
            _ => {
                if (level, name) == (SOL_SOCKET, libc::SO_KEEPALIVE) {
                    keepalive = shadow.flag(level, name);
                    let _ = shadow.set(level, name, &0);
                }
                *settings = Settings::read_with(
                    self.runtime,
                    shadow,
                    config,
                    keepalive,
                    settings.reuse_address,
                )?;
            }
        }
        if let Ok(mut engine) = self.engine() {
            let now = clock::now();
            if (level, name) == (IPPROTO_TCP, libc::TCP_NODELAY) && had_nodelay {
                // Linux pushes pending data whenever this is set. The stack does so only on a change
                // from off to on, so clear it first.
                let mut lowered = self.settings.options;
                lowered.nodelay = false;
                engine.stack_mut().tcp(self.id).set_options(now, &lowered);
            }
            if (level, name) == (IPPROTO_TCP, libc::TCP_QUICKACK) && shadow.flag(level, name) {
                // It is not a lasting option: it sends the acknowledgment that is due.
                let mut prompt = self.settings.options;
                prompt.quickack = true;
                engine.stack_mut().tcp(self.id).set_options(now, &prompt);
                engine.flush(now);
            }
            engine
                .stack_mut()
                .tcp(self.id)
                .set_options(now, &self.settings.options);
            engine.flush(now);
        }
        Ok(())
    }
}
