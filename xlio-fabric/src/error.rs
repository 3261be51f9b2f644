//! Why a call is refused, and why an operation fails.

use std::{fmt, io};

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call was refused. No completion follows.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// A queue could overrun (`EAGAIN`). Read completions, then try again.
    Again,
    /// The named limit has been reached, and nothing has relieved it within the timeout.
    Limit(String),
    /// The named feature is not supported.
    NotSupported(&'static str),
    /// An argument or a setting is wrong.
    Invalid(String),
    /// The object is still in use.
    Busy,
    /// The domain has been closed.
    Closed,
    /// Another region has the requested key.
    KeyInUse,
    /// The system refused.
    #[non_exhaustive]
    System {
        /// What was tried.
        action: String,
        /// The system's answer.
        source: io::Error,
    },
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Again => f.write_str("a queue is full: read completions and try again"),
            Self::NotSupported(what) => write!(f, "not supported: {what}"),
            Self::Invalid(why) | Self::Limit(why) => f.write_str(why),
            Self::Busy => f.write_str("still in use"),
            Self::Closed => f.write_str("the domain is closed"),
            Self::KeyInUse => f.write_str("another region has that key"),
            Self::System { action, source } => write!(f, "cannot {action}: {source}"),
        }
    }
}

impl std::error::Error for Error {}

pub(crate) fn invalid(why: impl Into<String>) -> Error {
    Error::Invalid(why.into())
}

/// Names the action that an error of the system belongs to.
pub(crate) trait Doing<T> {
    fn doing(self, action: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for std::result::Result<T, E> {
    fn doing(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|source| Error::System {
            action: action.to_string(),
            source: source.into(),
        })
    }
}

/// Why an operation failed, as its completion reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// It was cancelled, or its peer was removed from the address vector.
    Cancelled,
    /// The message was longer than the buffer, which holds its beginning.
    Truncated,
    /// The target has no region with that key.
    BadKey,
    /// The range is not inside the region.
    OutOfRange,
    /// The region does not allow that access.
    AccessDenied,
    /// Nothing answers at the peer's address.
    Unreachable,
    /// The peer closed its endpoint or died.
    PeerLost,
    /// The peer was silent for [`Options::peer_timeout`](crate::Options::peer_timeout).
    TimedOut,
    /// The peer sent a malformed frame, or speaks another version.
    Protocol,
    /// A peek found no message.
    NoMessage,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cancelled => "cancelled",
            Self::Truncated => "the message is longer than the buffer",
            Self::BadKey => "the target has no region with that key",
            Self::OutOfRange => "the range is outside the region",
            Self::AccessDenied => "the region does not allow that access",
            Self::Unreachable => "nothing answers at the peer's address",
            Self::PeerLost => "the peer closed its endpoint or died",
            Self::TimedOut => "the peer does not answer",
            Self::Protocol => "the peer sent a malformed frame or speaks another version",
            Self::NoMessage => "no message matches",
        })
    }
}

impl std::error::Error for Fault {}
