//! Why a call failed.

use std::{fmt, io};

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The grain or the samples have not been written yet.
    TooEarly,
    /// They have been overwritten.
    TooLate,
    /// A target's queue is full, so nothing was queued. Make progress and try again.
    QueueFull,
    /// The flow does not exist, or has been removed or replaced since it was opened.
    NoFlow(String),
    /// A definition, an option, a file or an argument is wrong, as the text says.
    Invalid(String),
    /// The system refused.
    #[non_exhaustive]
    System {
        /// What was tried.
        action: String,
        /// The system's answer.
        source: io::Error,
    },
    /// The transport refused.
    Fabric(xlio_fabric::Error),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooEarly => f.write_str("too early: that has not been written yet"),
            Self::TooLate => f.write_str("too late: that has been overwritten"),
            Self::QueueFull => f.write_str("a target's queue is full"),
            Self::NoFlow(text) | Self::Invalid(text) => f.write_str(text),
            Self::System { action, source } => write!(f, "cannot {action}: {source}"),
            Self::Fabric(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Error {}

impl From<xlio_fabric::Error> for Error {
    fn from(error: xlio_fabric::Error) -> Self {
        Self::Fabric(error)
    }
}

/// Returns [`Error::Invalid`] unless a condition holds.
macro_rules! require {
    ($condition:expr, $($text:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Invalid(format!($($text)+)));
        }
    };
}
pub(crate) use require;

pub(crate) fn invalid(text: impl Into<String>) -> Error {
    Error::Invalid(text.into())
}

/// Names the action that an error of the system belongs to.
pub(crate) trait Doing<T>: Sized {
    fn trying(self, action: impl fmt::Display) -> Result<T>;

    /// For an action on a file.
    fn doing(self, action: &str, path: &std::path::Path) -> Result<T> {
        self.trying(format_args!("{action} {}", path.display()))
    }
}

impl<T, E: Into<io::Error>> Doing<T> for std::result::Result<T, E> {
    fn trying(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|source| Error::System {
            action: action.to_string(),
            source: source.into(),
        })
    }
}
