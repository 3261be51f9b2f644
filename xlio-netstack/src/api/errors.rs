//! Why calls fail.

use std::error::Error;
use std::fmt::{Display, Formatter, Result};

/// Why a socket could not be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OpenError {
    /// Another socket has these addresses.
    AddressInUse,
    /// The addresses or the state contradict each other.
    Invalid,
    /// The pool cannot hold the queued bytes.
    NoMemory,
}

/// Why a call on a connection failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum TcpError {
    /// `EAGAIN`.
    WouldBlock,
    /// `ECONNRESET`.
    Reset,
    /// `ECONNREFUSED`.
    Refused,
    /// `ETIMEDOUT`.
    TimedOut,
    /// `EHOSTUNREACH`.
    Unreachable,
    /// `EPIPE`.
    BrokenPipe,
    /// `ENOTCONN`.
    NotConnected,
}

/// Why a datagram was not sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum UdpError {
    /// The ring is full. Every queue gets a `WRITABLE` event when it is time to try again.
    WouldBlock,
    /// `EMSGSIZE`.
    TooLarge,
    /// The addresses are of different families, or the segment size exceeds the MTU or makes
    /// more than 128 datagrams.
    Invalid,
}

impl Display for OpenError {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> Result {
        formatter.write_str(match self {
            Self::AddressInUse => "another socket has these addresses",
            Self::Invalid => "the addresses or the state contradict each other",
            Self::NoMemory => "the packet pool cannot hold the queued bytes",
        })
    }
}

impl Display for TcpError {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> Result {
        formatter.write_str(match self {
            Self::WouldBlock => "the call would block",
            Self::Reset => "the peer reset the connection",
            Self::Refused => "the peer refused the connection",
            Self::TimedOut => "the peer stopped answering",
            Self::Unreachable => "the peer is unreachable",
            Self::BrokenPipe => "the connection no longer takes data",
            Self::NotConnected => "there is no connection",
        })
    }
}

impl Display for UdpError {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> Result {
        formatter.write_str(match self {
            Self::WouldBlock => "the ring is full",
            Self::TooLarge => "the datagram is too large",
            Self::Invalid => "the addresses or the segment size are unusable",
        })
    }
}

impl Error for OpenError {}
impl Error for TcpError {}
impl Error for UdpError {}
