//! Typed calls on a kernel socket.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use libc::c_int;
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::tcp_info::{ESTABLISHED, KernelTcpInfo};

/// The kernel socket behind a program's descriptor.
#[derive(Clone, Copy, Debug)]
pub struct Shadow<'a>(pub BorrowedFd<'a>);

impl Shadow<'_> {
    /// Reads a fixed-size option. Fields that the kernel does not know stay zero.
    pub fn get<T: FromBytes + IntoBytes>(self, level: c_int, name: c_int) -> io::Result<T> {
        let mut value = T::new_zeroed();
        self.get_bytes(level, name, value.as_mut_bytes())?;
        Ok(value)
    }

    /// Reads an integer option.
    pub fn int(self, level: c_int, name: c_int) -> io::Result<c_int> {
        self.get(level, name)
    }

    /// Whether an option is known to this kernel and not zero.
    pub fn flag(self, level: c_int, name: c_int) -> bool {
        self.int(level, name).is_ok_and(|value| value != 0)
    }

    /// Reads an option of any size, and says how long it is.
    pub fn get_bytes(self, level: c_int, name: c_int, value: &mut [u8]) -> io::Result<usize> {
        let mut len = value.len() as libc::socklen_t;
        // SAFETY: the kernel writes at most `len` bytes. The raw call cannot be interposed.
        check(unsafe {
            libc::syscall(
                libc::SYS_getsockopt,
                self.0.as_raw_fd(),
                level,
                name,
                value.as_mut_ptr(),
                &raw mut len,
            )
        })?;
        Ok(len as usize)
    }

    /// Sets an option.
    pub fn set<T: IntoBytes + Immutable + ?Sized>(
        self,
        level: c_int,
        name: c_int,
        value: &T,
    ) -> io::Result<()> {
        let bytes = value.as_bytes();
        // SAFETY: the kernel reads at most the given length.
        check(unsafe {
            libc::syscall(
                libc::SYS_setsockopt,
                self.0.as_raw_fd(),
                level,
                name,
                bytes.as_ptr(),
                bytes.len(),
            )
        })
    }

    /// The bound address, in the socket's own family.
    pub fn local(self) -> io::Result<SocketAddr> {
        Ok(rustix::net::getsockname(self.0)?.try_into()?)
    }

    /// The peer's address, in the socket's own family.
    pub fn remote(self) -> io::Result<SocketAddr> {
        Ok(rustix::net::getpeername(self.0)?
            .ok_or(rustix::io::Errno::NOTCONN)?
            .try_into()?)
    }

    /// The number that names this socket until the machine restarts.
    pub fn cookie(self) -> io::Result<u64> {
        self.get(libc::SOL_SOCKET, libc::SO_COOKIE)
    }

    /// The number that names its network namespace, or 0 before Linux 5.14.
    pub fn namespace(self) -> u64 {
        self.get(libc::SOL_SOCKET, libc::SO_NETNS_COOKIE)
            .unwrap_or(0)
    }

    /// What the kernel says of the connection.
    pub fn tcp_info(self) -> io::Result<KernelTcpInfo> {
        self.get(libc::IPPROTO_TCP, libc::TCP_INFO)
    }

    /// How many packets it has dropped, by its filter or for lack of room.
    pub fn drops(self) -> u32 {
        let meminfo = self.get::<[u32; 9]>(libc::SOL_SOCKET, libc::SO_MEMINFO);
        meminfo.map_or(0, |fields| fields[libc::SK_MEMINFO_DROPS as usize])
    }

    /// Bytes written and not yet acknowledged.
    pub fn unacknowledged(self) -> io::Result<usize> {
        self.queue_len(libc::TIOCOUTQ)
    }

    /// How many bytes programs have at least written to an established connection and read from it.
    pub fn transferred(self) -> Option<u64> {
        // In later states a FIN counts as a byte.
        // The queues are read last, so that what the peer does meanwhile can only lower the sum.
        let info = self
            .tcp_info()
            .ok()
            .filter(|info| info.state == ESTABLISHED)?;
        let (unacknowledged, unread) = (
            self.unacknowledged().ok()?,
            self.queue_len(libc::FIONREAD).ok()?,
        );
        // An acknowledged SYN counts as a byte too.
        let written = (info.bytes_acked + unacknowledged as u64).saturating_sub(1);
        Some(written + info.bytes_received.saturating_sub(unread as u64))
    }

    /// The answer to an `ioctl` that reports the length of a queue.
    pub(crate) fn queue_len(self, request: libc::c_ulong) -> io::Result<usize> {
        let mut len: c_int = 0;
        // SAFETY: these requests write one int.
        check(unsafe {
            libc::syscall(libc::SYS_ioctl, self.0.as_raw_fd(), request, &raw mut len)
        })?;
        Ok(len as usize)
    }
}

impl AsFd for Shadow<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0
    }
}

pub(crate) fn check(result: libc::c_long) -> io::Result<()> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

/// An address as it is on the wire: IPv4 unmapped, with no scope or flow label.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// A close-on-exec socket of the address's family.
pub(crate) fn socket_for(
    address: SocketAddr,
    kind: SocketType,
    protocol: Option<Protocol>,
) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    Ok(rustix::net::socket_with(
        family,
        kind,
        SocketFlags::CLOEXEC,
        protocol,
    )?)
}
