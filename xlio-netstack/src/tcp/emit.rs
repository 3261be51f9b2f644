//! Builds segments and hands them to the ring.

use arrayvec::ArrayVec;
use xlio_ring::{Ring, Span};

use super::Connection;
use crate::env::{Env, RingFull};
use crate::wire::ip::ECT;
use crate::wire::tcp::{ACK, CWR, ECE, FIN, Header, OptionBytes, PSH, RST, encode_sacks};
use crate::wire::{Body, Headers, Seq};

const MAX_SPANS: usize = 32;

/// What one frame took.
pub(super) struct Emitted {
    pub len: u32,
    pub segments: u32,
    pub fin: bool,
    pub end: Seq,
}

impl Connection {
    /// Sends up to `len` queued bytes from `seq` on, and `fin` if all of them fit the frame.
    #[inline(always)]
    pub(super) fn send_data(
        &mut self,
        env: &mut Env<impl Ring>,
        seq: Seq,
        len: u32,
        fin: bool,
        fresh: bool,
    ) -> Result<Emitted, RingFull> {
        let (mss, offset) = (self.snd.mss, seq - self.snd.una);
        // CWR must be on one segment only, which not every device sees to.
        let reduced = self.ecn.reduced && fresh && len > 0;
        let record = self.rest_of_record(env, seq);
        let wanted = if reduced { len.min(mss) } else { len }.min(record.unwrap_or(len));
        let mut spans = ArrayVec::<Span, MAX_SPANS>::new();
        let mut taken = 0;
        for span in self.snd.queue.seek(&env.chunks, offset, wanted) {
            if spans.len() == env.max_tx_spans || spans.try_push(span).is_err() {
                taken = cut_to_segments(&mut spans, taken, mss);
                break;
            }
            taken += span.len() as u32;
        }
        let fin = fin && taken == len;
        let segments = if taken > mss { taken.div_ceil(mss) } else { 1 };
        let mut flags = if fin { FIN } else { 0 } | if reduced { CWR } else { 0 };
        let ends_write = offset + taken == self.snd.queue.len() && (!self.snd.unpushed || fin);
        // Linux marks every TSO frame too, so that the receiver stops coalescing.
        if taken > 0 && (ends_write || record == Some(taken) || segments > 1) {
            flags |= PSH;
        }
        let body = Body {
            spans: &spans,
            len: taken,
            segments,
            segment_size: if segments > 1 { mss as u16 } else { 0 },
            // RFC 3168 section 6.1.5: never on a retransmission.
            ecn: if self.ecn.enabled && fresh && taken > 0 {
                ECT
            } else {
                0
            },
        };
        // SACK blocks travel in bare acknowledgments, so that data segments keep one size.
        let blocks_due = self.acks.due && self.reassembly.has_blocks();
        self.emit(env, seq, flags, &[], body)?;
        self.acks.due = blocks_due;
        self.ecn.reduced &= !reduced;
        Ok(Emitted {
            len: taken,
            segments,
            fin,
            end: seq + taken + u32::from(fin),
        })
    }

    pub(super) fn send_ack(&mut self, env: &mut Env<impl Ring>) -> Result<(), RingFull> {
        let mut options = OptionBytes::new();
        if self.sack && self.reassembly.has_blocks() {
            options = encode_sacks(
                &self
                    .reassembly
                    .blocks(&env.runs, if self.timestamps.enabled { 3 } else { 4 }),
            );
        }
        self.emit(env, self.acceptable_seq(), 0, &options, Body::EMPTY)?;
        self.reassembly.duplicate = None;
        Ok(())
    }

    /// An old sequence number makes the peer answer with its window.
    #[cold]
    pub(super) fn send_probe(&mut self, env: &mut Env<impl Ring>) -> Result<(), RingFull> {
        self.emit(env, self.snd.una - 1, 0, &[], Body::EMPTY)?;
        self.acks.probe_due = false;
        Ok(())
    }

    pub(super) fn send_reset(&mut self, env: &mut Env<impl Ring>) {
        self.send_reset_at(env, self.acceptable_seq(), ACK);
    }

    pub(super) fn send_reset_at(&mut self, env: &mut Env<impl Ring>, seq: Seq, flags: u8) {
        let ack = if flags & ACK == 0 {
            Seq(0)
        } else {
            self.rcv.nxt
        };
        let header = Header {
            seq,
            ack,
            flags: flags | RST,
            window: 0,
            timestamp: self.timestamps.option(env.now),
        };
        self.totals.segments_out += 1;
        env.transmit_or_postpone(&self.template.tcp(&header, Body::EMPTY));
    }

    /// SND.NXT, unless the peer's window has shrunk below it by more than rounding explains.
    fn acceptable_seq(&self) -> Seq {
        let edge = self.snd.una + self.snd.wnd;
        if self.snd.nxt.beyond(edge) >> self.snd.scale == 0 {
            self.snd.nxt
        } else {
            edge
        }
    }

    #[inline(always)]
    pub(super) fn emit(
        &mut self,
        env: &mut Env<impl Ring>,
        seq: Seq,
        flags: u8,
        options: &[u8],
        body: Body<'_>,
    ) -> Result<(), RingFull> {
        let offer = self.offer(env);
        let header = Header {
            seq,
            ack: self.rcv.nxt,
            flags: flags | ACK | if self.ecn.echo { ECE } else { 0 },
            window: offer.field,
            timestamp: self.timestamps.option(env.now),
        };
        if options.is_empty() {
            env.transmit(&self.template.tcp(&header, body))?;
        } else {
            env.transmit(
                &self
                    .template
                    .tcp_with_options(&header, options, &mut Headers::new()),
            )?;
        }
        self.totals.segments_out += u64::from(body.segments);
        self.commit(offer);
        self.on_ack_sent();
        Ok(())
    }
}

/// Shortens `spans` of `len` bytes to whole segments, if they hold one, and returns the new length.
#[cold]
fn cut_to_segments(spans: &mut ArrayVec<Span, MAX_SPANS>, len: u32, mss: u32) -> u32 {
    let kept = if len > mss { len - len % mss } else { len };
    let mut left = kept as usize;
    spans.retain(|span| {
        *span = span.slice(0, left);
        left -= span.len();
        !span.is_empty()
    });
    kept
}
