//! Why a call failed.

use std::ffi::c_int;
use std::{fmt, io};

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed. It displays as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Cause);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Cause {
    Library(&'static str),
    Os(&'static str, c_int),
}

impl Error {
    pub(crate) fn library(why: &'static str) -> Self {
        Self(Cause::Library(why))
    }

    pub(crate) fn os(action: &'static str, errno: c_int) -> Self {
        Self(Cause::Os(action, errno))
    }

    pub(crate) fn during(action: &'static str) -> impl Fn(rustix::io::Errno) -> Self + Copy {
        move |errno| Self::os(action, errno.raw_os_error())
    }

    pub(crate) fn last(action: &'static str) -> Self {
        let errno = io::Error::last_os_error().raw_os_error();
        Self::os(
            action,
            errno.filter(|&errno| errno != 0).unwrap_or(libc::EIO),
        )
    }

    /// The error's number. `None` when a C library is missing or too old.
    pub fn errno(&self) -> Option<i32> {
        match self.0 {
            Cause::Library(_) => None,
            Cause::Os(_, errno) => Some(errno),
        }
    }
}

/// The libraries return an error's number, its negative, or -1 with `errno` set.
#[inline]
pub(crate) fn check(action: &'static str, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(Error::last(action)),
        _ => Err(Error::os(action, status.saturating_abs())),
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Cause::Library(why) => write!(f, "{why}; install rdma-core"),
            Cause::Os(action, errno) => {
                write!(
                    f,
                    "cannot {action}: {}",
                    io::Error::from_raw_os_error(errno)
                )
            }
        }
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = |errno| Self::from_raw_os_error(errno).kind();
        Self::new(
            error.errno().map_or(io::ErrorKind::Unsupported, kind),
            error,
        )
    }
}
