//! The SDK's status codes.

use std::ffi::c_int;

use xlio_mxl::Error;

/// The failures of `mxlStatus` that we give.
#[derive(Clone, Copy)]
pub enum Status {
    Unknown = 1,
    FlowNotFound = 2,
    InvalidFlowReader = 5,
    InvalidFlowWriter = 6,
    InvalidArg = 8,
    FlowInvalid = 11,
    Strlen = 1024,
    Interrupted = 1025,
    NoFabric = 1026,
    InvalidState = 1027,
    NotReady = 1029,
    NotFound = 1030,
    Exists = 1031,
}

/// A status, and the reason to log unless it is routine.
pub struct Failure(Status, Option<String>);

pub type Result<T> = std::result::Result<T, Failure>;

impl Status {
    pub fn because(self, reason: impl ToString) -> Failure {
        Failure(self, Some(reason.to_string()))
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self(status, None)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::QueueFull => return Status::NotReady.into(),
            Error::Invalid(_) => Status::InvalidArg,
            Error::NoFlow(_) => Status::FlowNotFound,
            // As the SDK reports libfabric's and the system's errors.
            _ => Status::Unknown,
        }
        .because(error)
    }
}

pub fn run(function: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    let Err(Failure(status, reason)) = body() else {
        return 0;
    };
    if let Some(reason) = reason {
        tracing::error!("{function}: {reason}");
    }
    status as c_int
}
