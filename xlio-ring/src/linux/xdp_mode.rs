//! The modes of `xdp`, which callers can name even in a build without it.

use std::fmt;

/// How frames reach an `xdp` ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum XdpMode {
    /// The program runs in the driver, and the device reads and writes the ring's memory.
    ZeroCopy,
    /// The program runs in the driver, and the kernel copies the frames.
    Native,
    /// The program runs on the kernel's socket buffers, and the kernel copies the frames.
    Generic,
}

impl fmt::Display for XdpMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::ZeroCopy => "native, zero-copy",
            Self::Native => "native, copying",
            Self::Generic => "generic, copying",
        })
    }
}
