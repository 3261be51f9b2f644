//! Why a call failed.

use std::borrow::Cow;
use std::{fmt, io};

use xlio_netstack::TcpError;

use crate::Errno;

/// What the socket call would have set `errno` to, and the cause where that says more.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    errno: Errno,
    cause: Option<Cow<'static, str>>,
}

impl Error {
    pub(crate) fn because(errno: Errno, cause: impl Into<Cow<'static, str>>) -> Self {
        Self {
            errno,
            cause: Some(cause.into()),
        }
    }

    /// The error's number.
    pub fn errno(&self) -> Errno {
        self.errno
    }

    /// Whether it says more than its number.
    pub fn has_cause(&self) -> bool {
        self.cause.is_some()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Some(cause) => f.write_str(cause),
            None => self.errno.fmt(f),
        }
    }
}

impl std::error::Error for Error {}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self { errno, cause: None }
    }
}

impl From<TcpError> for Error {
    fn from(error: TcpError) -> Self {
        xlio_engine::extensions::errno(error).into()
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Errno::from_io_error(&error).map_or_else(
            || Self::because(Errno::NOBUFS, error.to_string()),
            Self::from,
        )
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        match error.cause {
            Some(_) => Self::new(error.errno.kind(), error),
            None => error.errno.into(),
        }
    }
}

/// A call failed, and gives back what it was to take.
#[derive(Debug)]
pub struct Refused<T> {
    /// Why.
    pub error: Error,
    /// The caller's again, unchanged.
    pub value: T,
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}
