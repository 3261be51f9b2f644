//! Transmission on the loopback device.
//!
//! An IPv4 frame put on that device has no route attached, so the kernel drops it as martian before
//! any socket sees it. A packet sent through a raw IP socket reaches both rings and kernel sockets.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use rustix::net::{AddressFamily, SendFlags, SocketType, ipproto, sendto, sockopt};

use crate::linux::error::{Context, OpenError};
use crate::linux::sys::{Fd, errno};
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
            let socket = Fd::socket(family, SocketType::RAW, Some(ipproto::RAW))?;
            socket.set_buffer(libc::SO_SNDBUFFORCE, libc::SO_SNDBUF, 2 << 20)?;
            if family == AddressFamily::INET {
                sockopt::set_socket_broadcast(&socket, true)?;
                // Connection tracking would hold a fragment back on its way out, to wait for the others.
                socket.set(libc::SOL_IP, libc::IP_NODEFRAG, &1)?;
                // `struct ip_mreqn`.
                socket.set(libc::SOL_IP, libc::IP_MULTICAST_IF, &[0, 0, ifindex])?;
            } else {
                socket.set(libc::SOL_IPV6, libc::IPV6_MULTICAST_IF, &ifindex)?;
            }
            Ok(socket)
        };
        let mut sockets =
            vec![raw(AddressFamily::INET).needing("CAP_NET_RAW", "open a raw socket")?];
        match raw(AddressFamily::INET6) {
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
        let send = || {
            let (socket, to): (_, SocketAddr) = match i32::from(get(&self.scratch, 12)) {
                libc::ETH_P_IP => {
                    let to = Ipv4Addr::from(*packet.get(16..)?.first_chunk::<4>()?);
                    (self.sockets.first()?, (to, 0).into())
                }
                libc::ETH_P_IPV6 => {
                    let to = Ipv6Addr::from(*packet.get(24..)?.first_chunk::<16>()?);
                    (
                        self.sockets.get(1)?,
                        SocketAddrV6::new(to, 0, 0, self.ifindex).into(),
                    )
                }
                _ => return None,
            };
            Some(sendto(socket, packet, SendFlags::DONTWAIT, &to))
        };
        match send() {
            Some(Ok(_)) => stats.tx_frames += 1,
            _ => stats.tx_drops += 1,
        }
    }
}
