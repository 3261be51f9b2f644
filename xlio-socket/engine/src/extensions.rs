//! What all socket frontends share: the options that XLIO adds to Linux's, and error numbers.

use libc::{SOL_SOCKET, c_int};
use rustix::io::Errno;
use xlio_host::address::field;
use xlio_netstack::{Congestion, TcpError};

const SO_XLIO_RING_ALLOC_LOGIC: c_int = 2810;
const SO_XLIO_SHUTDOWN_RX: c_int = 2821;
/// The `SOL_SOCKET` option that tags a connection's frames.
pub const SO_XLIO_EXT_VLAN_TAG: c_int = 2824;

/// `sizeof(struct xlio_rate_limit_t)`.
const RATE_LIMIT_LEN: usize = 12;

/// An option that the kernel does not know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extension {
    /// Sockets with the same number are to share a ring.
    RingLogic(Option<u32>),
    /// The ring is to stop receiving for the socket.
    ShutdownRx,
    /// An 802.1Q tag for its frames, or none.
    VlanTag(Option<u16>),
}

impl Extension {
    /// `None` if the option is not one of these.
    pub fn parse(level: c_int, name: c_int, value: &[u8]) -> Option<Result<Self, Errno>> {
        let word = |index: usize| field(value, 4 * index).map(u32::from_ne_bytes);
        let parsed = match (level, name) {
            (SOL_SOCKET, SO_XLIO_SHUTDOWN_RX) => Some(Self::ShutdownRx),
            (SOL_SOCKET, SO_XLIO_EXT_VLAN_TAG) => word(0)
                .and_then(|tag| u16::try_from(tag).ok())
                .map(|tag| Self::VlanTag(Some(tag).filter(|&tag| tag != 0))),
            // `struct xlio_ring_alloc_logic_attr`: a mask, the logic, a user's id and two directions.
            (SOL_SOCKET, SO_XLIO_RING_ALLOC_LOGIC) => {
                const PER_USER_ID: u32 = 11;
                let mask = word(0).filter(|mask| value.len() == 16 && mask & 7 != 0);
                mask.map(|mask| {
                    Self::RingLogic(
                        word(2).filter(|_| mask & 1 != 0 && word(1) == Some(PER_USER_ID)),
                    )
                })
            }
            _ => return None,
        };
        Some(parsed.ok_or(Errno::INVAL))
    }
}

/// `TCP_CONGESTION`'s value, with XLIO's two further names.
pub fn congestion(name: &[u8]) -> Option<Congestion> {
    match name.split(|&byte| byte == 0).next()? {
        b"cubic" => Some(Congestion::Cubic),
        b"reno" | b"newreno" => Some(Congestion::NewReno),
        b"none" => Some(Congestion::None),
        _ => None,
    }
}

/// `SO_MAX_PACING_RATE`'s value in bytes a second, or `None` for no limit.
pub fn pacing_rate(value: &[u8]) -> Result<Option<u64>, Errno> {
    let short = field(value, 0)
        .map(u32::from_ne_bytes)
        .ok_or(Errno::INVAL)?;
    Ok(match field(value, 0).map(u64::from_ne_bytes) {
        // Its rate is in kbit/s.
        _ if value.len() == RATE_LIMIT_LEN => (short != 0).then(|| u64::from(short) * 125),
        Some(long) => (long != u64::MAX).then_some(long),
        None => (short != u32::MAX).then_some(short.into()),
    })
}

/// What to give the kernel in place of a value that only XLIO understands.
pub fn for_kernel(level: c_int, name: c_int, value: &[u8]) -> Option<[u8; 8]> {
    match (level, name) {
        (SOL_SOCKET, libc::SO_MAX_PACING_RATE) if value.len() == RATE_LIMIT_LEN => {
            Some(pacing_rate(value).ok()?.unwrap_or(u64::MAX).to_ne_bytes())
        }
        // Without our stack, the plainest one stands in for `none`.
        (libc::IPPROTO_TCP, libc::TCP_CONGESTION) => {
            (congestion(value)? != Congestion::Cubic).then_some(*b"reno\0\0\0\0")
        }
        _ => None,
    }
}

/// What a socket call sets `errno` to.
pub fn errno(error: TcpError) -> Errno {
    match error {
        TcpError::WouldBlock => Errno::AGAIN,
        TcpError::Reset => Errno::CONNRESET,
        TcpError::Refused => Errno::CONNREFUSED,
        TcpError::TimedOut => Errno::TIMEDOUT,
        TcpError::Unreachable => Errno::HOSTUNREACH,
        TcpError::BrokenPipe => Errno::PIPE,
        _ => Errno::NOTCONN,
    }
}

/// The same for a socket that could not be made.
pub(crate) fn open_errno(error: xlio_netstack::OpenError) -> Errno {
    match error {
        xlio_netstack::OpenError::AddressInUse => Errno::ADDRINUSE,
        xlio_netstack::OpenError::NoMemory => Errno::NOMEM,
        _ => Errno::INVAL,
    }
}
