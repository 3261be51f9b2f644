//! A filtered listener that swallows a connection's segments while its socket is disconnected.
//!
//! Without one the kernel would answer them with a reset. It swallows SYNs for the port too, so it
//! exists for only microseconds, and only where it is needed.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use libc::{IPPROTO_IP, SO_BINDTOIFINDEX, SOL_SOCKET};
use rustix::net::SocketType;

use super::{Ends, REPAIR_ON};
use crate::error::Step;
use crate::shadow::socket_for;
use crate::spare::{BriefSocket, is_table_full};
use crate::{Error, IfNoRoute, Shadow, canonical, filter};

/// How long it outlasts the task. The kernel looks for a connection and then for a listener, and an
/// interrupt can come in between: a segment that found no connection must still find the guard.
const GRACE: Duration = Duration::from_micros(50);

pub(super) struct Guard {
    /// Bound, and not yet listening.
    socket: Option<BriefSocket>,
    /// Whether the host has the connection's address, and a route to its peer.
    pub(super) has_route: bool,
}

impl Guard {
    /// Binds and routes as the shadow will have to, so a failure here leaves the shadow as it was.
    pub(super) fn prepare(
        shadow: Shadow<'_>,
        ends: Ends,
        if_no_route: IfNoRoute,
    ) -> Result<Self, Error> {
        // An IPv4 listener wins the kernel's lookup over a dual-stack one.
        let Ends { local, remote } = if canonical(ends.local).is_ipv4() {
            Ends {
                local: canonical(ends.local),
                remote: canonical(ends.remote),
            }
        } else {
            ends
        };
        let options = [
            (SOL_SOCKET, SO_BINDTOIFINDEX),
            (SOL_SOCKET, libc::SO_MARK),
            (IPPROTO_IP, libc::IP_TRANSPARENT),
            (IPPROTO_IP, libc::IP_FREEBIND),
        ]
        .map(|(level, name)| (level, name, shadow.get::<u32>(level, name).unwrap_or(0)));
        let like_shadow = |kind| {
            let socket = BriefSocket::open(|| socket_for(local, kind, None))?;
            for (level, name, value) in options {
                if value != 0 {
                    Shadow(socket.as_fd()).set(level, name, &value)?;
                }
            }
            io::Result::Ok(socket)
        };
        let probe = match like_shadow(SocketType::DGRAM) {
            // Even the spares are gone. The small risk of a reset is better than losing the connection for certain.
            Err(error) if is_table_full(&error) => {
                return Ok(Self {
                    socket: None,
                    has_route: true,
                });
            }
            probe => probe.step("socket")?,
        };
        let mut any_port = local;
        any_port.set_port(0);
        let routed = (rustix::net::bind(&probe, &any_port).step("binding its address"))
            .and_then(|()| rustix::net::connect(probe, &remote).step("routing to its peer"));
        let has_route = routed.is_ok();
        if if_no_route == IfNoRoute::Refuse {
            routed?;
        }

        let socket = match like_shadow(SocketType::STREAM) {
            Err(error) if is_table_full(&error) => {
                return Ok(Self {
                    socket: None,
                    has_route,
                });
            }
            socket => socket.step("socket")?,
        };
        let guard = Shadow(socket.as_fd());
        guard
            .set(libc::IPPROTO_TCP, libc::TCP_REPAIR, &REPAIR_ON)
            .step("TCP_REPAIR")?;
        if !has_route {
            let _ = guard.set(IPPROTO_IP, libc::IP_FREEBIND, &1);
        }
        rustix::net::bind(guard, &local).step("binding its port")?;
        Ok(Self {
            socket: Some(socket),
            has_route,
        })
    }

    /// Swallows segments while `task` runs, if any could reach the kernel.
    pub(super) fn during<T>(self, exposed: bool, task: impl FnOnce() -> T) -> T {
        // The kernel compiles each filter, so one is attached only where it is needed.
        let is_filtered = |socket: &BriefSocket| filter::drop_all(Shadow(socket.as_fd())).is_ok();
        let Some(socket) = self.socket.filter(|socket| exposed && is_filtered(socket)) else {
            return task();
        };
        let _ = rustix::net::listen(&socket, 1);
        let (result, done) = (task(), Instant::now());
        // A sleep could last for a whole time slice.
        while done.elapsed() < GRACE {
            std::hint::spin_loop();
        }
        result
    }
}
