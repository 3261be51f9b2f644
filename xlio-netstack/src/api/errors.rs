//! The errors in words.

use std::error::Error;
use std::fmt::{Display, Formatter, Result};

use crate::{OpenError, TcpError, UdpError};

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
