//! A netlink protocol that the kernel may have been built without.

use std::io;

use rustix::net::Protocol;

use crate::PrivateFd;

/// A socket of a protocol that a kernel module provides.
pub(crate) struct OptionalSocket {
    protocol: Protocol,
    module: &'static str,
    socket: Option<PrivateFd>,
}

impl OptionalSocket {
    /// Opening the socket loads the module, so if that fails, the kernel has none.
    pub fn open(protocol: Protocol, module: &'static str) -> io::Result<Self> {
        let socket = match super::open(Some(protocol)) {
            Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => None,
            socket => Some(PrivateFd::copy_of(socket?)?),
        };
        Ok(Self {
            protocol,
            module,
            socket,
        })
    }

    /// Opens it if the module has been loaded by hand since. Each try would start modprobe.
    pub fn poll(&mut self) -> io::Result<()> {
        if self.socket.is_none()
            && std::fs::exists(format!("/sys/module/{}", self.module)).unwrap_or(false)
        {
            *self = Self::open(self.protocol, self.module)?;
        }
        Ok(())
    }

    pub fn get(&self) -> io::Result<&PrivateFd> {
        let missing = || io::Error::other(format!("the kernel has no {} module", self.module));
        self.socket.as_ref().ok_or_else(missing)
    }
}
