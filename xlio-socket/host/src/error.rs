//! Failures, graded by what they mean for the socket.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// Why the host refused something.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Error {
    /// What the caller may do about it.
    pub severity: Severity,
    /// The cause, in one line.
    pub message: String,
}

/// What a failure means for the socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Severity {
    /// Nothing changed, and a later try may work.
    Later,
    /// Nothing changed, and no later try will work.
    Never,
    /// Nothing changed, and the process lacks a capability.
    Denied,
    /// The connection is gone.
    Lost,
}

impl Error {
    /// A failure with its cause.
    pub fn new(severity: Severity, message: impl Into<String>) -> Self {
        Self {
            severity,
            message: message.into(),
        }
    }

    pub(crate) fn graded(self, severity: Severity) -> Self {
        Self { severity, ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Names the step at which a system call failed.
pub(crate) trait Step<T> {
    fn step(self, name: &str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, name: &str) -> Result<T, Error> {
        self.map_err(|error| {
            let error = error.into();
            let severity = match error.kind() {
                io::ErrorKind::PermissionDenied => Severity::Denied,
                _ => Severity::Later,
            };
            Error::new(severity, format!("{name}: {error}"))
        })
    }
}
