//! Keeping the keeper's copy of the send queue ahead of the stack's.

use std::io::IoSlice;

use xlio_host::{Checkpoint, clock};
use xlio_netstack::{Instant, TcpError, TcpStack};
use xlio_shm::access;

use super::{Stream, drain_worker_queue};
use crate::Reason;
use crate::data_path::Stop;
use crate::interface::SocketEngine;

/// A write of up to this many bytes gets room for all of it, without asking how much the stack will take.
const SMALL: usize = 4096;
/// The stack may pass `TCP_NOTSENT_LOWAT` by as much as it sends in one frame.
const MAX_FRAME: usize = 64 << 10;

impl Stream {
    /// Gives the stack as much as it takes of `data`, which is `len` bytes.
    #[inline(always)]
    pub(super) fn queue(
        &self,
        engine: &mut SocketEngine,
        now: Instant,
        data: &[IoSlice<'_>],
        len: usize,
        more: bool,
    ) -> Result<Result<usize, TcpError>, Stop> {
        let most = match len {
            0..=SMALL => len,
            _ => self.most_taken(engine, now, len),
        };
        if !access::can_gather(data, 0, most) {
            return Err(Stop::HandBack(Reason::BadPointer));
        }
        let Some(checkpoint) = &self.checkpoint else {
            return Ok(engine.stack_mut().tcp_send(now, self.id, data, more));
        };
        if len > SMALL || !checkpoint.has_room(len) {
            self.make_room(checkpoint, engine, most)?;
        }
        // Nothing leaves before the next flush.
        let result = engine.stack_mut().tcp_send(now, self.id, data, more);
        debug_assert!(checkpoint.has_room(result.unwrap_or(0)));
        checkpoint.append(data, result.unwrap_or(0));
        Ok(result)
    }

    /// The same through a worker's proxy, which takes all or nothing.
    #[inline]
    pub(super) fn queue_for_worker(
        &mut self,
        data: &[IoSlice<'_>],
        len: usize,
        more: bool,
    ) -> Option<usize> {
        self.proxy.as_ref().filter(|proxy| proxy.would_take(len))?;
        access::can_gather(data, 0, len).then_some(())?;
        if let Some(checkpoint) = &self.checkpoint {
            if !checkpoint.has_room(len) {
                self.note_acknowledgments(checkpoint, &*self.interface.engine()?);
                // Asking takes the worker's lock, so it is to be rare.
                checkpoint.reserve(len.max(MAX_FRAME / 2)).ok()?;
            }
            checkpoint.append(data, len);
        }
        let sent = self
            .proxy
            .as_mut()?
            .send(data, more, || drain_worker_queue(self.interface));
        if let (None, Some(checkpoint)) = (sent, &self.checkpoint) {
            checkpoint.retract(len);
        }
        sent
    }

    /// The most that the stack could take of `len` bytes.
    #[inline(never)]
    fn most_taken(&self, engine: &SocketEngine, now: Instant, len: usize) -> usize {
        let options = &self.settings.options;
        let queued = (engine.stack().tcp_info(now, self.id)).map_or(0, |it| it.unacked);
        let most = (options.send_buffer.saturating_sub(queued) as usize)
            .min(options.notsent_lowat as usize + MAX_FRAME);
        len.min(most.max(SMALL))
    }

    #[inline(never)]
    fn make_room(
        &self,
        checkpoint: &Checkpoint,
        engine: &SocketEngine,
        len: usize,
    ) -> Result<(), Stop> {
        self.note_acknowledgments(checkpoint, engine);
        checkpoint
            .reserve(len)
            .map_err(|_| Stop::HandBack(Reason::NoCheckpointMemory))
    }

    pub(super) fn note_acknowledgments(&self, checkpoint: &Checkpoint, engine: &SocketEngine) {
        if let Some(info) = engine.stack().tcp_info(clock::now(), self.id) {
            checkpoint.acknowledge(info.bytes_acked);
        }
    }
}
