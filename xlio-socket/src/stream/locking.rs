//! Locking a connection's engine, in either execution mode.

use std::ops::{Deref, DerefMut};

use rustix::io::Errno;
use xlio_host::clock;

use super::Stream;
use crate::interface::{EngineGuard, SocketEngine};

/// The engine's lock, with one connection's proxy closed so that the stack's state of it is current.
pub(super) struct StreamGuard<'a> {
    guard: EngineGuard<'static>,
    stream: &'a Stream,
}

impl Stream {
    /// Locks its engine, which stays open for as long as it has sockets.
    #[inline]
    pub(super) fn engine(&self) -> Result<StreamGuard<'_>, Errno> {
        let mut guard = self.interface.engine().ok_or(Errno::CONNABORTED)?;
        let SocketEngine {
            dispatcher, engine, ..
        } = &mut *guard;
        if let (Some(proxy), Some(dispatcher)) = (&self.proxy, dispatcher) {
            dispatcher.close(engine.stack_mut(), clock::now(), proxy);
        }
        Ok(StreamGuard {
            guard,
            stream: self,
        })
    }
}

impl Drop for StreamGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        let SocketEngine {
            dispatcher, engine, ..
        } = &mut *self.guard;
        if let Some(dispatcher) = dispatcher {
            dispatcher.reopen(
                engine.stack_mut(),
                self.stream.token,
                &self.stream.settings.options,
            );
            // The jobs that were run for the worker may have left frames and events.
            self.guard.flush(clock::now());
        }
    }
}

impl Deref for StreamGuard<'_> {
    type Target = SocketEngine;

    #[inline]
    fn deref(&self) -> &SocketEngine {
        &self.guard
    }
}

impl DerefMut for StreamGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut SocketEngine {
        &mut self.guard
    }
}
