//! Worker-threads mode: threads of ours drive the engines, and the program's only copy data.
//!
//! A connection's [`Proxy`] passes data to and from its worker without a lock. The stack stays the
//! only record of the connection, so every rarer call takes the engine's lock, brings the stack up
//! to date and goes on as in the other mode.

mod bounded;
mod dispatcher;
mod proxy;

use std::sync::Arc;

pub(crate) use dispatcher::{Dispatcher, Limit};
pub(crate) use proxy::Proxy;

use crate::thread::Service;

/// One worker, whether or not its thread is running.
pub(crate) struct Worker {
    pub(crate) index: usize,
    pub(crate) service: Service,
    claims: Arc<()>,
}

/// Counts a connection towards a worker's load before the worker has it.
#[derive(Clone)]
pub(crate) struct Claim {
    pub(crate) worker: u32,
    _count: Arc<()>,
}

impl Worker {
    pub(crate) fn new(index: usize) -> Self {
        Self {
            index,
            service: Service::default(),
            claims: Arc::default(),
        }
    }

    pub(crate) fn claim(&self) -> Claim {
        Claim {
            worker: self.index as u32,
            _count: self.claims.clone(),
        }
    }

    pub(crate) fn claims(&self) -> usize {
        Arc::strong_count(&self.claims) - 1
    }
}
