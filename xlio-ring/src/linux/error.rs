//! Why a ring did not open.

use std::{error, fmt, io};

/// Why a ring did not open. It displays as one line with the cause and the cure.
#[derive(Debug)]
#[non_exhaustive]
pub enum OpenError {
    /// The process lacks this capability, such as `CAP_NET_RAW`.
    MissingCapability(&'static str),
    /// No interface of this network namespace has this index.
    UnknownInterface(u32),
    /// The interface does not carry Ethernet frames.
    NotEthernet,
    /// Another program's XDP program or AF_XDP socket is on the interface.
    Busy,
    /// Another ring of this crate has `xdp` on the interface. `packet` works beside it.
    Held,
    /// The kernel, driver or build lacks what is named.
    Unsupported(&'static str),
    /// The [`RingParts`](crate::RingParts) are incomplete or from another version.
    InvalidParts,
    /// The interface is not an NVIDIA adapter's, nor a VLAN or a bond of such.
    NoAdapter,
    /// Another thread is forking. A later try may succeed.
    Forking,
    /// The adapter or its libraries refused, for this reason.
    Adapter(String),
    /// A system call failed.
    #[non_exhaustive]
    System {
        /// What was being done.
        action: &'static str,
        /// The kernel's answer.
        source: io::Error,
    },
}

impl fmt::Display for OpenError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MissingCapability(name) => {
                write!(f, "the process lacks {name}: grant it, or run as root")
            }
            Self::UnknownInterface(index) => {
                write!(
                    f,
                    "no interface has index {index}: name one that `ip link` lists"
                )
            }
            Self::NotEthernet => f.write_str("the interface is not Ethernet: name one that is"),
            Self::Busy => f.write_str(
                "the interface is busy with another XDP program or AF_XDP socket: \
                 remove that, or use the packet back end",
            ),
            Self::Held => f.write_str(
                "another process holds xdp on the interface: stop it, or use the packet back end",
            ),
            Self::Unsupported(what) => write!(f, "no support for {what}: use another back end"),
            Self::InvalidParts => f.write_str(
                "the ring's parts are incomplete or from another version: \
                 open and assemble them with the same library",
            ),
            Self::NoAdapter => f.write_str(
                "the interface is not on an NVIDIA adapter that has an RDMA device: \
                 load mlx5_ib, or use another back end",
            ),
            Self::Forking => f.write_str("another thread is forking: try again"),
            Self::Adapter(why) => f.write_str(why),
            Self::System { action, source } => {
                let cure = match source.raw_os_error() {
                    Some(libc::EMFILE | libc::ENFILE) => "raise `ulimit -n`",
                    Some(libc::ENOBUFS) => "raise `ulimit -l`, or grant CAP_IPC_LOCK",
                    Some(libc::ENOMEM) => "free some memory",
                    Some(libc::ENETDOWN) => "bring the interface up",
                    _ => "try another back end",
                };
                write!(f, "cannot {action}: {source}: {cure}")
            }
        }
    }
}

impl error::Error for OpenError {}

/// Turns a system call's error into an [`OpenError`].
pub trait Context<T> {
    fn to(self, action: &'static str) -> Result<T, OpenError>;
    /// Like `to`, for a call that is refused without `capability`.
    fn needing(self, capability: &'static str, action: &'static str) -> Result<T, OpenError>;
}

impl<T> Context<T> for io::Result<T> {
    fn to(self, action: &'static str) -> Result<T, OpenError> {
        self.map_err(|source| OpenError::System { action, source })
    }

    fn needing(self, capability: &'static str, action: &'static str) -> Result<T, OpenError> {
        match self.as_ref().map_err(io::Error::raw_os_error) {
            Err(Some(libc::EPERM)) => Err(OpenError::MissingCapability(capability)),
            _ => self.to(action),
        }
    }
}
