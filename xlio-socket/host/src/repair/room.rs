//! Making the kernel's buffers large enough for what we hand back.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;

use libc::{IPPROTO_TCP, SOL_SOCKET, c_int};
use rustix::net::SocketType;

use crate::Shadow;
use crate::shadow::socket_for;

/// Each buffer's option, the same without the sysctl's ceiling, and its bit in `SO_BUF_LOCK`.
const BUFFERS: [(c_int, c_int, c_int); 2] = [
    (libc::SO_SNDBUF, libc::SO_SNDBUFFORCE, 1),
    (libc::SO_RCVBUF, libc::SO_RCVBUFFORCE, 2),
];

/// The default ceiling of `tcp_rmem`, to which a hand-back may leave a buffer grown.
const MAX_TUNED: c_int = 6 << 20;

/// The longest queues that the kernel will take back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes written and not yet acknowledged.
    pub send: u32,
    /// Bytes received and not yet read.
    pub recv: u32,
}

impl Limits {
    /// This process's limits. In a user namespace they are `wmem_max` and `rmem_max`.
    pub fn probe() -> Self {
        let socket = socket_for(
            SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)),
            SocketType::STREAM,
            None,
        );
        let [send, recv] = BUFFERS.map(|(plain, forced, _)| {
            // The kernel doubles a size to allow for its own overhead.
            let size = socket.as_ref().ok().and_then(|socket| {
                let socket = Shadow(socket.as_fd());
                resize(socket, plain, forced, 256 << 20);
                socket.int(SOL_SOCKET, plain).ok()
            });
            size.map_or(128 << 10, |size| size as u32 / 2)
        });
        Self { send, recv }
    }
}

fn resize(shadow: Shadow<'_>, plain: c_int, forced: c_int, bytes: c_int) {
    let _ = shadow
        .set(SOL_SOCKET, forced, &bytes)
        .or_else(|_| shadow.set(SOL_SOCKET, plain, &bytes));
}

/// Lifts the limits on writing to a socket's queues, until it is dropped.
pub struct Room<'a> {
    shadow: Shadow<'a>,
    sizes: [c_int; 2],
    locks: Option<c_int>,
    notsent_lowat: c_int,
}

impl<'a> Room<'a> {
    /// Makes room for this many bytes in each queue.
    pub fn make(shadow: Shadow<'a>, send: usize, recv: usize) -> Self {
        let room = Self {
            shadow,
            sizes: BUFFERS.map(|(plain, ..)| shadow.int(SOL_SOCKET, plain).unwrap_or(0)),
            locks: shadow.int(SOL_SOCKET, libc::SO_BUF_LOCK).ok(),
            notsent_lowat: shadow
                .int(IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT)
                .unwrap_or(0),
        };
        let mut ceilings = None;
        for (index, need) in [send, recv].into_iter().enumerate() {
            let (plain, forced, _) = BUFFERS[index];
            let need = c_int::try_from(need).unwrap_or(c_int::MAX);
            if need > room.sizes[index] / 2
                && shadow
                    .set(SOL_SOCKET, forced, &need.saturating_add(64 << 10))
                    .is_err()
            {
                // The kernel may have tuned the buffer past the most that we could ask for.
                let Limits { send, recv } = *ceilings.get_or_insert_with(Limits::probe);
                if [send, recv][index] as c_int > room.sizes[index] / 2 {
                    let _ = shadow.set(SOL_SOCKET, plain, &need.saturating_add(64 << 10));
                }
            }
        }
        let _ = shadow.set(IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, &c_int::MAX);
        room
    }
}

impl Drop for Room<'_> {
    /// A size that the program chose comes back; the kernel goes on tuning the others.
    fn drop(&mut self) {
        let _ = self
            .shadow
            .set(IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, &self.notsent_lowat);
        let Some(locks) = self.locks else { return };
        for ((plain, forced, bit), size) in BUFFERS.into_iter().zip(self.sizes) {
            let most = size.max(MAX_TUNED);
            if locks & bit != 0 {
                resize(self.shadow, plain, forced, size / 2);
            } else if self
                .shadow
                .int(SOL_SOCKET, plain)
                .is_ok_and(|now| now > most)
            {
                // The window would follow the buffer, and each later hand-back would double both.
                let _ = self.shadow.set(SOL_SOCKET, forced, &(most / 2));
            }
        }
        let _ = self.shadow.set(SOL_SOCKET, libc::SO_BUF_LOCK, &locks);
    }
}
