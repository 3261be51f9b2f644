//! Takes a segment's text and FIN (RFC 9293 section 3.10.7.4, sixth to eighth checks).

use xlio_ring::{Ring, Span};

use super::Connection;
use crate::env::Env;
use crate::store::{Memory, Need, slice_spans};
use crate::wire::tcp::{CWR, FIN, Segment};
use crate::{Readiness, TcpState};

impl Connection {
    /// Queues bytes that start at RCV.NXT and fit the window.
    #[inline(always)]
    pub(super) fn receive_in_order(
        &mut self,
        env: &mut Env<impl Ring>,
        segment: &Segment,
        data: impl Iterator<Item = Span>,
    ) {
        let need = if self.rcv.queue.len() < self.options.recv_lowat {
            Need::Essential
        } else {
            Need::Promised
        };
        let before = self.rcv.queue.len();
        let mut complete = true;
        for span in data {
            if self
                .rcv
                .queue
                .take(&mut env.memory(), span, need, self.options.zero_copy)
                < span.len()
            {
                complete = false;
                break;
            }
        }
        self.extend_stream(self.rcv.queue.len() - before);
        self.rcv.last_data = env.now;
        if segment.len >= self.snd.mss {
            self.time_receiver(env, segment);
        }
        if !complete {
            self.close_window_for_memory(env);
        }
        self.schedule_ack(env, segment.count);
        if self.is_readable() {
            self.raise(env, Readiness::READABLE);
        }
    }

    #[inline]
    fn extend_stream(&mut self, len: u32) {
        self.rcv.advance_to(self.rcv.nxt + len);
        self.totals.bytes_received += u64::from(len);
    }

    /// Handles any admitted segment with text or a FIN.
    pub(super) fn receive(&mut self, env: &mut Env<impl Ring>, segment: &Segment, data: &[Span]) {
        let text_end = segment.seq + segment.len;
        if self.rcv.fin_received || segment.end() <= self.rcv.nxt {
            return self.refuse_text(env, segment);
        }
        self.note_duplicate(segment.seq, segment.end());
        if text_end > self.rcv.nxt && segment.len > 0 {
            // RFC 9293 section 3.6.1: nobody will read this, and the peer must know.
            if self.rcv.shutdown && matches!(self.state, TcpState::FinWait1 | TcpState::FinWait2) {
                // Only the number that the peer expects is believed. What we have in flight may be
                // lost or may have arrived since, and nothing later is answered.
                self.send_reset_at(env, segment.ack, 0);
                if segment.ack != self.snd.nxt {
                    self.send_reset(env);
                }
                return self.on_reset(env);
            }
            if self.leaves_urgent(env, segment, data) {
                return;
            }
        }
        self.follow_marks(segment);

        let right_edge = self.rcv.nxt + self.open_window();
        let end = text_end
            .min(right_edge)
            .min(self.reassembly.fin.unwrap_or(text_end));
        if segment.has(FIN) && end == text_end {
            self.reassembly.fin = Some(end);
        }
        let orderly = segment.seq == self.rcv.nxt && end == text_end && self.reassembly.is_empty();
        if segment.seq > self.rcv.nxt {
            self.receive_early(env, segment, data, end.beyond(segment.seq));
        } else if end > self.rcv.nxt {
            let (skip, len) = (self.rcv.nxt - segment.seq, end - self.rcv.nxt);
            self.receive_in_order(
                env,
                segment,
                slice_spans(data.iter().copied(), skip as usize, len as usize),
            );
            self.close_gap(env);
        }
        match self.reassembly.fin {
            Some(fin) if fin == self.rcv.nxt => self.on_fin(env),
            // The peer has contradicted itself.
            Some(fin) if fin < self.rcv.nxt => self.reassembly.fin = None,
            _ => {}
        }
        // RFC 5681 section 4.2.
        if !orderly {
            self.acks.hurry();
            self.ack_at_once(env);
        } else if segment.congested || segment.has(CWR) {
            self.ack_soon(env);
        }
    }

    fn receive_early(
        &mut self,
        env: &mut Env<impl Ring>,
        segment: &Segment,
        data: &[Span],
        len: u32,
    ) {
        env.counters.tcp_out_of_order += 1;
        let memory = &mut Memory {
            pool: env.ring.pool_mut(),
            chunks: &mut env.chunks,
        };
        if len > 0
            && !self.reassembly.insert(
                &mut env.runs,
                memory,
                segment.seq,
                data,
                len,
                self.options.zero_copy,
            )
        {
            env.counters.no_memory += 1;
        }
    }

    /// Moves over what the last segment has connected to the stream.
    fn close_gap(&mut self, env: &mut Env<impl Ring>) {
        let memory = &mut Memory {
            pool: env.ring.pool_mut(),
            chunks: &mut env.chunks,
        };
        while let Some(bytes) = self.reassembly.take(&mut env.runs, memory, self.rcv.nxt) {
            let len = bytes.len();
            self.rcv.queue.append(memory, bytes, self.options.zero_copy);
            self.extend_stream(len);
        }
        if self.is_readable() {
            self.raise(env, Readiness::READABLE);
        }
    }

    /// RFC 3168 section 6.1.3.
    fn follow_marks(&mut self, segment: &Segment) {
        if self.ecn.enabled {
            self.ecn.echo = segment.congested || (self.ecn.echo && !segment.has(CWR));
        }
    }

    /// Whether enough is queued, or so much that no more will come.
    #[inline]
    pub(super) fn is_readable(&self) -> bool {
        let unread = self.rcv.queue.len();
        unread >= self.options.recv_lowat
            || (unread > 0 && (self.window.starved || self.open_window() <= self.snd.mss))
    }
}
