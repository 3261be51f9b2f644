//! The methods that the blocking and the asynchronous sockets share. Each expands in an `impl` of a
//! type that has a `socket()`. A change goes through the endpoint, and the shadow stores the value.

/// What every socket has, and its `Debug`, `AsFd` and `AsRawFd`.
macro_rules! socket_methods {
    ($type:ident) => {
        impl $type {
            /// The address that it is bound to.
            pub fn local_addr(&self) -> std::io::Result<std::net::SocketAddr> {
                self.socket().shadow.local_addr()
            }

            /// Sets `IP_TTL`.
            pub fn set_ttl(&self, ttl: u32) -> std::io::Result<()> {
                self.socket()
                    .set_option(libc::IPPROTO_IP, libc::IP_TTL, ttl)
            }

            /// Reads `IP_TTL`.
            pub fn ttl(&self) -> std::io::Result<u32> {
                self.socket().shadow.ttl()
            }

            /// Reads and clears `SO_ERROR`.
            pub fn take_error(&self) -> std::io::Result<Option<std::io::Error>> {
                self.socket().take_error()
            }

            /// `setsockopt`, for an option that has no method. An option that the user-space stack
            /// lacks moves the socket to the kernel.
            pub fn set_option(&self, level: i32, name: i32, value: &[u8]) -> std::io::Result<()> {
                Ok(self
                    .socket()
                    .locked(|socket| socket.set_option(level, name, value))?)
            }
        }

        /// Moves the socket to the kernel for good, so that any call on the descriptor works.
        impl std::os::fd::AsFd for $type {
            fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
                self.socket().expose()
            }
        }

        /// Moves the socket to the kernel for good, so that any call on the descriptor works.
        impl std::os::fd::AsRawFd for $type {
            fn as_raw_fd(&self) -> std::os::fd::RawFd {
                self.socket().expose().as_raw_fd()
            }
        }

        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.socket().shadow.fmt(f)
            }
        }
    };
}

/// What a socket with data has.
macro_rules! data_methods {
    () => {
        /// What carries its data now, and if that is the kernel, why.
        pub fn path(&self) -> $crate::net::Path {
            self.socket().path()
        }

        /// The address that it is connected to.
        pub fn peer_addr(&self) -> std::io::Result<std::net::SocketAddr> {
            match self.socket().locked(|socket| socket.has_ended()) {
                true => Err($crate::Errno::NOTCONN.into()),
                false => self.socket().shadow.peer_addr(),
            }
        }
    };
}

/// A setter and a getter for each option that is an `int`.
macro_rules! int_options {
    ($($set:ident, $get:ident: $type:ty = $level:ident $name:ident;)*) => {$(
        #[doc = concat!("Sets `", stringify!($name), "`.")]
        pub fn $set(&self, value: $type) -> std::io::Result<()> {
            self.socket().set_option(libc::$level, libc::$name, value as libc::c_int)
        }

        #[doc = concat!("Reads `", stringify!($name), "`.")]
        pub fn $get(&self) -> std::io::Result<$type> {
            self.socket().shadow.$get()
        }
    )*};
}

/// The same, for those that the standard library cannot read.
macro_rules! traffic_class_options {
    ($($set:ident, $get:ident = $level:ident $name:ident;)*) => {$(
        #[doc = concat!("Sets `", stringify!($name), "`.")]
        pub fn $set(&self, value: u32) -> std::io::Result<()> {
            self.socket().set_option(libc::$level, libc::$name, value)
        }

        #[doc = concat!("Reads `", stringify!($name), "`.")]
        pub fn $get(&self) -> std::io::Result<u32> {
            Ok(self.socket().int_option(libc::$level, libc::$name)? as u32)
        }
    )*};
}

macro_rules! tcp_methods {
    () => {
        $crate::net::options::data_methods!();
        $crate::net::options::int_options! {
            set_nodelay, nodelay: bool = IPPROTO_TCP TCP_NODELAY;
        }

        /// Sets `TCP_QUICKACK`.
        pub fn set_quickack(&self, value: bool) -> std::io::Result<()> {
            self.socket()
                .set_option(libc::IPPROTO_TCP, libc::TCP_QUICKACK, i32::from(value))
        }

        /// Reads `TCP_QUICKACK`.
        pub fn quickack(&self) -> std::io::Result<bool> {
            Ok(self
                .socket()
                .int_option(libc::IPPROTO_TCP, libc::TCP_QUICKACK)?
                != 0)
        }

        /// Sets `SO_LINGER`, in whole seconds. With zero, dropping it resets the connection.
        pub fn set_linger(&self, limit: Option<std::time::Duration>) -> std::io::Result<()> {
            let seconds = limit.map(|it| it.as_secs().try_into().unwrap_or(i32::MAX));
            let value = seconds.map_or([0, 0], |seconds| [1, seconds]);
            self.socket()
                .set_option(libc::SOL_SOCKET, libc::SO_LINGER, value)
        }

        /// Has dropping it reset the connection.
        pub fn set_zero_linger(&self) -> std::io::Result<()> {
            self.set_linger(Some(std::time::Duration::ZERO))
        }

        /// Reads `SO_LINGER`.
        pub fn linger(&self) -> std::io::Result<Option<std::time::Duration>> {
            Ok(rustix::net::sockopt::socket_linger(&self.socket().shadow)?)
        }
    };
}

macro_rules! udp_methods {
    () => {
        $crate::net::options::data_methods!();
        $crate::net::options::int_options! {
            set_broadcast, broadcast: bool = SOL_SOCKET SO_BROADCAST;
            set_multicast_loop_v4, multicast_loop_v4: bool = IPPROTO_IP IP_MULTICAST_LOOP;
            set_multicast_ttl_v4, multicast_ttl_v4: u32 = IPPROTO_IP IP_MULTICAST_TTL;
            set_multicast_loop_v6, multicast_loop_v6: bool = IPPROTO_IPV6 IPV6_MULTICAST_LOOP;
        }
        $crate::net::options::traffic_class_options! {
            set_tos, tos = IPPROTO_IP IP_TOS;
            set_tos_v4, tos_v4 = IPPROTO_IP IP_TOS;
            set_tclass_v6, tclass_v6 = IPPROTO_IPV6 IPV6_TCLASS;
        }

        /// Sets `SO_BINDTODEVICE` to an interface's name, or clears it.
        pub fn bind_device(&self, name: Option<&[u8]>) -> std::io::Result<()> {
            self.set_option(
                libc::SOL_SOCKET,
                libc::SO_BINDTODEVICE,
                name.unwrap_or_default(),
            )
        }

        /// Joins a group on the interface with this index, or with 0 on one that the kernel chooses.
        pub fn join_multicast_v6(
            &self,
            group: &std::net::Ipv6Addr,
            interface: u32,
        ) -> std::io::Result<()> {
            self.socket()
                .set_membership_v6(libc::IPV6_ADD_MEMBERSHIP, group, interface)
        }

        /// Undoes [`join_multicast_v6`](Self::join_multicast_v6).
        pub fn leave_multicast_v6(
            &self,
            group: &std::net::Ipv6Addr,
            interface: u32,
        ) -> std::io::Result<()> {
            self.socket()
                .set_membership_v6(libc::IPV6_DROP_MEMBERSHIP, group, interface)
        }
    };
}

/// What only a socket that can block has.
macro_rules! blocking_methods {
    () => {
        /// Limits how long a read waits before it fails with `WouldBlock`. Zero is an error.
        pub fn set_read_timeout(&self, limit: Option<std::time::Duration>) -> std::io::Result<()> {
            self.socket().set_option(
                libc::SOL_SOCKET,
                libc::SO_RCVTIMEO,
                $crate::net::options::timeval(limit)?,
            )
        }

        /// Limits how long a write waits before it fails with `WouldBlock`. Zero is an error.
        pub fn set_write_timeout(&self, limit: Option<std::time::Duration>) -> std::io::Result<()> {
            self.socket().set_option(
                libc::SOL_SOCKET,
                libc::SO_SNDTIMEO,
                $crate::net::options::timeval(limit)?,
            )
        }

        /// The limit on a read's wait.
        pub fn read_timeout(&self) -> std::io::Result<Option<std::time::Duration>> {
            self.socket().shadow.read_timeout()
        }

        /// The limit on a write's wait.
        pub fn write_timeout(&self) -> std::io::Result<Option<std::time::Duration>> {
            self.socket().shadow.write_timeout()
        }

        /// Has calls fail with `WouldBlock` instead of waiting.
        pub fn set_nonblocking(&self, nonblocking: bool) -> std::io::Result<()> {
            self.socket().set_nonblocking(nonblocking)
        }

        /// Another handle to the same socket, which closes when the last is dropped.
        pub fn try_clone(&self) -> std::io::Result<Self> {
            Ok(Self(self.0.clone()))
        }
    };
}

/// Unlike the standard library's, these can fail: on bad settings, and for want of a descriptor.
macro_rules! fd_conversions {
    ($type:ident) => {
        /// The same as `from_std`.
        impl TryFrom<std::os::fd::OwnedFd> for $type {
            type Error = std::io::Error;

            fn try_from(fd: std::os::fd::OwnedFd) -> std::io::Result<Self> {
                Self::from_std(fd.into())
            }
        }

        /// Moves the socket to the kernel for good. Its clones go on working.
        impl TryFrom<$type> for std::os::fd::OwnedFd {
            type Error = std::io::Error;

            fn try_from(socket: $type) -> std::io::Result<Self> {
                socket.socket().expose().try_clone_to_owned()
            }
        }
    };
}

pub(crate) use {
    blocking_methods, data_methods, fd_conversions, int_options, socket_methods, tcp_methods,
    traffic_class_options, udp_methods,
};

/// A time limit as the kernel takes it, to which zero means none.
pub(super) fn timeval(limit: Option<std::time::Duration>) -> std::io::Result<[i64; 2]> {
    let Some(limit) = limit else {
        return Ok([0, 0]);
    };
    let limit = check_limit(limit)?.max(std::time::Duration::from_micros(1));
    let seconds = limit.as_secs().try_into().unwrap_or(i64::MAX);
    Ok([seconds, limit.subsec_micros().into()])
}

pub(super) fn check_limit(limit: std::time::Duration) -> std::io::Result<std::time::Duration> {
    let cause = "cannot set a 0 duration timeout";
    (!limit.is_zero())
        .then_some(limit)
        .ok_or_else(|| std::io::Error::new(std::io::ErrorKind::InvalidInput, cause))
}
