//! Urgent data (RFC 6093), which an imported connection leaves to the stack that it came from.

use xlio_ring::{Ring, Span};

use super::Connection;
use crate::Readiness;
use crate::env::Env;
use crate::store::slice_spans;
use crate::wire::Seq;
use crate::wire::tcp::{Segment, URG};

/// The peer sends the rest again.
const MAX_HELD: usize = 32 << 10;

/// The text of the first urgent segment and of those after it, none of it acknowledged.
pub(super) struct HeldText {
    start: Seq,
    mark: Seq,
    bytes: Vec<u8>,
}

impl Connection {
    /// Says whether a segment with new text is left to the other stack. Connections that have
    /// none get urgent data in line.
    #[inline]
    pub(super) fn leaves_urgent(
        &mut self,
        env: &mut Env<impl Ring>,
        segment: &Segment,
        data: &[Span],
    ) -> bool {
        self.imported && (self.rcv.urgent || segment.has(URG)) && self.hold_text(env, segment, data)
    }

    #[cold]
    fn hold_text(&mut self, env: &mut Env<impl Ring>, segment: &Segment, data: &[Span]) -> bool {
        let mark = segment.seq + u32::from(segment.urgent);
        let is_urgent = segment.has(URG) && mark > self.rcv.nxt;
        if is_urgent {
            if segment.seq <= self.rcv.nxt {
                let (start, bytes) = (self.rcv.nxt, Vec::new());
                (self.held_text).get_or_insert_with(|| Box::new(HeldText { start, mark, bytes }));
            }
            self.rcv.urgent = true;
            self.raise(env, Readiness::URGENT);
        }
        let Some(held) = &mut self.held_text else {
            return is_urgent;
        };
        let end = held.start + held.bytes.len() as u32;
        if segment.seq <= end && (!is_urgent || mark == held.mark) {
            let known = ((end - segment.seq) as usize).min(segment.len as usize);
            let len = (segment.len as usize - known).min(MAX_HELD - held.bytes.len());
            for span in slice_spans(data.iter().copied(), known, len) {
                held.bytes.extend_from_slice(env.pool().bytes(span));
            }
        }
        true
    }

    /// The urgent pointer and the text of a segment at RCV.NXT that stands for what is held.
    pub(super) fn export_urgent(&self) -> Option<(u16, Vec<u8>)> {
        let held = (self.held_text.as_ref()).filter(|held| held.start == self.rcv.nxt)?;
        Some(((held.mark - held.start) as u16, held.bytes.clone()))
    }
}
