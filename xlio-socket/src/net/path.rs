//! Which way a socket's data goes.

use std::fmt;

use crate::Locked;

/// What carries a socket's data at this moment. A socket starts on the kernel, and moves after some use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Path {
    /// The kernel's own stack.
    Kernel {
        /// Why, in the words of `xlio stats`.
        reason: String,
    },
    /// Memory that is shared with a peer on this host.
    SharedMemory,
    /// The user-space stack.
    Ring {
        /// `packet`, `xdp` or `mlx5`.
        backend: String,
        /// The name of the network interface.
        interface: String,
    },
}

impl Path {
    pub(super) fn of(socket: &mut Locked<'_>) -> Self {
        let record = socket.record();
        let field = |name| Some(record.as_ref()?.get(name)?.to_string());
        match (field("path"), field("interface")) {
            (Some(backend), Some(interface)) => Self::Ring { backend, interface },
            (Some(path), None) if path == "local" => Self::SharedMemory,
            _ => Self::Kernel {
                reason: field("reason")
                    .or_else(|| socket.reason().map(ToString::to_string))
                    .unwrap_or_default(),
            },
        }
    }
}

/// As in the log: `local`, `packet interface=eth0` or `kernel reason=...`.
impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kernel { reason } => write!(f, "kernel reason={reason}"),
            Self::SharedMemory => f.write_str("local"),
            Self::Ring { backend, interface } => write!(f, "{backend} interface={interface}"),
        }
    }
}
