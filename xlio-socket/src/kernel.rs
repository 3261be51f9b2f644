//! The kernel as a data path: calls on the shadow that never block.

use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::ioctl::{Getter, Opcode, ioctl};
use xlio_host::Shadow;
use xlio_netstack::Readiness;

use crate::data_path::{DataPath, Stop};
use crate::{Incoming, Outgoing, Queue, Received};

pub(crate) struct Kernel;

impl DataPath for Kernel {
    fn send(&mut self, shadow: Shadow<'_>, message: &Outgoing<'_, '_>) -> Result<usize, Stop> {
        Ok(send(shadow, message)?)
    }

    fn recv(
        &mut self,
        shadow: Shadow<'_>,
        message: &mut Incoming<'_, '_>,
    ) -> Result<Received, Stop> {
        Ok(recv(shadow, message)?)
    }

    fn readiness(&mut self, shadow: Shadow<'_>) -> Readiness {
        readiness(shadow)
    }

    fn queued(&mut self, _: Shadow<'_>, _: Queue) -> Option<usize> {
        None
    }
}

pub(crate) fn send(shadow: Shadow<'_>, message: &Outgoing<'_, '_>) -> Result<usize, Errno> {
    let header = libc::msghdr {
        msg_name: if message.name.is_empty() {
            std::ptr::null_mut()
        } else {
            message.name.as_ptr().cast_mut().cast()
        },
        msg_namelen: message.name.len() as _,
        msg_iov: message.data.as_ptr().cast_mut().cast(),
        msg_iovlen: message.data.len(),
        msg_control: message.control.as_ptr().cast_mut().cast(),
        msg_controllen: message.control.len(),
        msg_flags: 0,
    };
    let flags = message.flags | libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
    // SAFETY: the header names the message's own buffers, which are only read. `IoSlice` is an `iovec`.
    length(unsafe {
        libc::syscall(
            libc::SYS_sendmsg,
            shadow.0.as_raw_fd(),
            &raw const header,
            flags,
        )
    })
}

pub(crate) fn recv(shadow: Shadow<'_>, message: &mut Incoming<'_, '_>) -> Result<Received, Errno> {
    let mut header = libc::msghdr {
        msg_name: message.name.as_mut_ptr().cast(),
        msg_namelen: message.name.len() as _,
        msg_iov: message.data.as_mut_ptr().cast(),
        msg_iovlen: message.data.len(),
        msg_control: message.control.as_mut_ptr().cast(),
        msg_controllen: message.control.len(),
        msg_flags: 0,
    };
    let flags = message.flags | libc::MSG_DONTWAIT;
    // SAFETY: the header names the message's own buffers, and `IoSliceMut` is an `iovec`.
    let len = length(unsafe {
        libc::syscall(
            libc::SYS_recvmsg,
            shadow.0.as_raw_fd(),
            &raw mut header,
            flags,
        )
    })?;
    Ok(Received {
        len,
        name_len: header.msg_namelen as usize,
        control_len: header.msg_controllen,
        flags: header.msg_flags,
    })
}

pub(crate) fn readiness(shadow: Shadow<'_>) -> Readiness {
    let mut set = [libc::pollfd {
        fd: shadow.0.as_raw_fd(),
        events: libc::POLLIN | libc::POLLOUT | libc::POLLRDHUP,
        revents: 0,
    }];
    let _ = xlio_host::sync::poll(&mut set, Some(Duration::ZERO));
    Readiness::from_bits_truncate(set[0].revents as u32)
}

pub(crate) fn is_at_urgent_mark(shadow: Shadow<'_>) -> bool {
    /// From linux/sockios.h.
    const SIOCATMARK: Opcode = 0x8905;
    // SAFETY: this request writes one `int`.
    let answer = unsafe { ioctl(shadow, Getter::<SIOCATMARK, libc::c_int>::new()) };
    answer == Ok(1)
}

fn length(result: libc::c_long) -> Result<usize, Errno> {
    usize::try_from(result)
        .map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
}
