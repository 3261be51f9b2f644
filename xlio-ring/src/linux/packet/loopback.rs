//! Transmission on the loopback device.
//!
//! An IPv4 frame put on that device has no route attached, so the kernel drops it as martian before
//! any socket sees it. A packet sent through a raw IP socket reaches both rings and kernel sockets.

use crate::linux::error::{Context, OpenError};
use crate::linux::sys::{Fd, errno, socket_address};
use crate::offload::{ETHERNET, get};
use crate::{Pool, RingStats, TxFrame};

pub struct Loopback {
    /// IPv4, then IPv6 if the kernel has it.
    sockets: Vec<Fd>,
    ifindex: u32,
    scratch: Vec<u8>,
}

impl Loopback {
    /// The sockets for [`Self::new`].
    pub fn open(ifindex: u32) -> Result<Vec<Fd>, OpenError> {
        let raw = |family| {
            let socket = Fd::socket(family, libc::SOCK_RAW, libc::IPPROTO_RAW)?;
            socket.set_buffer(libc::SO_SNDBUFFORCE, libc::SO_SNDBUF, 2 << 20)?;
            if family == libc::AF_INET {
                socket.set(libc::SOL_SOCKET, libc::SO_BROADCAST, &1)?;
                // Connection tracking would hold a fragment back on its way out, to wait for the others.
                socket.set(libc::SOL_IP, libc::IP_NODEFRAG, &1)?;
                // `struct ip_mreqn`.
                socket.set(libc::SOL_IP, libc::IP_MULTICAST_IF, &[0, 0, ifindex])?;
            } else {
                socket.set(libc::SOL_IPV6, libc::IPV6_MULTICAST_IF, &ifindex)?;
            }
            Ok(socket)
        };
        let mut sockets = vec![raw(libc::AF_INET).needing("CAP_NET_RAW", "open a raw socket")?];
        match raw(libc::AF_INET6) {
            Err(error) if errno(&error) == libc::EAFNOSUPPORT => {}
            ipv6 => sockets.push(ipv6.to("open a raw IPv6 socket")?),
        }
        Ok(sockets)
    }

    pub fn new(sockets: Vec<Fd>, ifindex: u32) -> Self {
        Self {
            sockets,
            ifindex,
            scratch: Vec::with_capacity(Pool::MAX_BLOCK),
        }
    }

    pub fn sockets(&self) -> &[Fd] {
        &self.sockets
    }

    /// Sends a checked frame at once: there is no device to batch for.
    pub fn send(&mut self, frame: &TxFrame<'_>, pool: &Pool, stats: &mut RingStats) {
        self.scratch.resize(frame.len(), 0);
        frame.finish_to(pool, &mut self.scratch);
        let packet = &self.scratch[ETHERNET..];
        let route = match i32::from(get(&self.scratch, 12)) {
            libc::ETH_P_IP => self.sockets.first().zip(packet.get(16..20)),
            libc::ETH_P_IPV6 => self.sockets.get(1).zip(packet.get(24..40)),
            _ => None,
        };
        match route.map(|(socket, to)| socket.send(packet, &socket_address(to, self.ifindex))) {
            Some(Ok(_)) => stats.tx_frames += 1,
            _ => stats.tx_drops += 1,
        }
    }
}
