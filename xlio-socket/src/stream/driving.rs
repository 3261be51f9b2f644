//! Locking a connection's engine, in either execution mode.

use std::ops::{Deref, DerefMut};

use rustix::io::Errno;

use super::Stream;
use crate::clock;
use crate::engine::Engine;
use crate::interface::Driving;

/// An engine whose stack has the whole truth about one connection, since its proxy is closed.
pub(super) struct Serving<'a> {
    engine: Driving<'static>,
    stream: &'a Stream,
}

impl Stream {
    /// An engine outlives its sockets.
    #[inline]
    pub(super) fn engine(&self) -> Result<Serving<'_>, Errno> {
        let mut engine = self.interface.engine().ok_or(Errno::CONNABORTED)?;
        let Engine {
            dispatcher, stack, ..
        } = &mut *engine;
        if let (Some(proxy), Some(dispatcher)) = (&self.proxy, dispatcher) {
            dispatcher.close(stack, clock::now(), proxy);
        }
        Ok(Serving {
            engine,
            stream: self,
        })
    }
}

impl Drop for Serving<'_> {
    #[inline]
    fn drop(&mut self) {
        let Engine {
            dispatcher, stack, ..
        } = &mut *self.engine;
        if let Some(dispatcher) = dispatcher {
            dispatcher.reopen(stack, self.stream.token, &self.stream.settings.options);
            // The jobs that were run for the worker may have left frames and events.
            self.engine.flush(clock::now());
        }
    }
}

impl Deref for Serving<'_> {
    type Target = Engine;

    #[inline]
    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl DerefMut for Serving<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}
