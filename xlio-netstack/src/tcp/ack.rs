//! What an acknowledgment tells the sender (RFC 9293 section 3.10.7.4, fifth check).

use xlio_ring::Ring;

use super::Connection;
use super::congestion::Progress;
use super::recovery::Phase;
use super::timers::Timer;
use crate::Readiness;
use crate::env::Env;
use crate::sack::scoreboard::Sent;
use crate::wire::Seq;
use crate::wire::tcp::{ECE, FIN, Segment};

/// Picks the round-trip sample of one acknowledgment.
#[derive(Default)]
struct Sampler {
    /// The oldest delivered record gives the cautious figure, with the peer's delay in it.
    sent_at: Option<u64>,
    ambiguous: bool,
}

impl Sampler {
    #[inline]
    fn see(&mut self, record: &Sent) {
        self.sent_at.get_or_insert(record.at);
        self.ambiguous |= record.repeated;
    }

    /// RFC 6298 section 3: an acknowledgment that could be for either copy gives no sample.
    #[inline]
    fn sample(&self, now: u64) -> Option<u64> {
        self.sent_at.filter(|_| !self.ambiguous).map(|at| now - at)
    }
}

impl Connection {
    /// Whether there is no sign of loss, so that an acknowledgment without SACK or ECE needs no analysis.
    #[inline]
    pub(super) fn is_loss_free(&self) -> bool {
        self.recovery.phase == Phase::Open
            && self.scoreboard.sacked | self.scoreboard.lost | self.recovery.duplicates == 0
            && self.probe.end.is_none()
    }

    /// The fast path, for an acknowledgment in SND.UNA..=SND.NXT that is no duplicate.
    #[inline(always)]
    pub(super) fn on_plain_ack(&mut self, env: &mut Env<impl Ring>, segment: &Segment) {
        let acked = segment.ack - self.snd.una;
        if acked > 0 {
            let mut sampler = Sampler::default();
            match self.scoreboard.take_lone(segment.ack) {
                Some(record) => sampler.see(&record),
                None => sampler = self.acknowledge_records(env, segment.ack),
            }
            let sample = self.measure(env, segment, &sampler);
            self.advance(env, acked);
            self.grow(env, acked, sample);
            self.restart_timers(env);
        }
        self.update_window(env, segment, acked);
        if self.snd.has_unsent() {
            self.schedule(env);
        }
    }

    #[inline(never)]
    fn acknowledge_records(&mut self, env: &mut Env<impl Ring>, ack: Seq) -> Sampler {
        let mut sampler = Sampler::default();
        self.scoreboard
            .acknowledge(&mut env.sent, ack, |record| sampler.see(record));
        sampler
    }

    /// The slow path, for any acknowledgment up to SND.NXT.
    pub(super) fn on_ack(&mut self, env: &mut Env<impl Ring>, segment: &Segment) {
        let acked = segment.ack.beyond(self.snd.una);
        let (sacked_before, window_before) = (self.scoreboard.sacked, self.snd.wnd);
        let (sampler, duplicate) = self.update_scoreboard(env, segment);
        let sample = self.measure(env, segment, &sampler);
        if acked > 0 {
            self.advance(env, acked);
        }
        if segment.ack == self.snd.una {
            self.update_window(env, segment, acked);
        }
        // RFC 5681 section 2.
        let repeated = acked == 0
            && segment.ack == self.snd.una
            && segment.len == 0
            && !segment.has(FIN)
            && self.snd.wnd == window_before;

        // The copy that a probe made is no sign of reordering.
        if duplicate.is_some() && self.probe.end.is_none() {
            self.rack.on_duplicate(self.snd.una, self.snd.nxt);
        }
        self.try_undo(
            env,
            duplicate,
            self.timestamps.echo(segment).filter(|_| acked > 0),
        );
        self.settle_loss_probe(duplicate.is_some(), repeated && segment.sacks.is_empty());
        let was_reducing = matches!(self.recovery.phase, Phase::Reduced | Phase::Recovery);
        self.finish_recovery();

        let lost_before = self.scoreboard.lost;
        let delivered = if self.sack {
            self.detect_losses(env);
            acked + self.scoreboard.sacked - sacked_before
        } else {
            self.count_duplicates(
                env,
                acked,
                repeated && self.snd.outstanding() > 0 && self.snd.wnd > 0,
            )
        };
        self.respond_to_losses(env);
        if self.ecn.enabled && segment.has(ECE) {
            self.respond_to_mark();
        }
        if matches!(self.recovery.phase, Phase::Reduced | Phase::Recovery) {
            self.reduce_proportionally(delivered, acked > 0 && self.scoreboard.lost == lost_before);
        } else if acked > 0 && !was_reducing {
            self.grow(env, delivered, sample);
        }
        if acked > 0 {
            self.restart_timers(env);
        }
        self.schedule(env);
    }

    /// Applies the cumulative and the selective acknowledgments. Also returns a D-SACK block.
    fn update_scoreboard(
        &mut self,
        env: &mut Env<impl Ring>,
        segment: &Segment,
    ) -> (Sampler, Option<(Seq, Seq)>) {
        let (now, min_rtt) = (env.now, self.rtt.min);
        let highest = (self.scoreboard.sacked > 0).then_some(self.scoreboard.highest_sacked);
        let (una, nxt) = (segment.ack.max(self.snd.una), self.snd.nxt);
        // Nothing is known of the segments that another stack made.
        let foreign = self.snd.una + self.unacked_inheritance();
        let mut sampler = Sampler::default();
        let mut delivered = |record: &Sent| {
            sampler.see(record);
            self.rack
                .on_delivered(record, now, min_rtt, highest, self.snd.mss);
        };
        self.scoreboard
            .acknowledge(&mut env.sent, una, &mut delivered);
        let blocks = if self.sack { &segment.sacks[..] } else { &[] };
        for &(start, end) in blocks {
            if end.within(una, nxt)
                && start < end
                && (end <= foreign
                    || !self
                        .scoreboard
                        .is_sliver(&env.sent, start, end, self.snd.mss))
            {
                self.scoreboard
                    .sack(&mut env.sent, start.max(una).min(end), end, &mut delivered);
            }
        }
        // RFC 2883 section 5: a first block below the acknowledgment or inside the second.
        let duplicate = blocks.first().copied().filter(|&(start, end)| {
            let inside =
                |&(outer_start, outer_end): &(Seq, Seq)| outer_start <= start && end <= outer_end;
            start < end && end <= nxt && (end <= segment.ack || blocks.get(1).is_some_and(inside))
        });
        (sampler, duplicate)
    }

    #[inline(always)]
    fn measure(
        &mut self,
        env: &Env<impl Ring>,
        segment: &Segment,
        sampler: &Sampler,
    ) -> Option<u64> {
        let sample = sampler.sample(env.now);
        if let Some(rtt) = sample {
            self.rtt.sample(rtt, env.now);
        } else if (self.rtt.backoff > 0 || self.rtt.smoothed == 0)
            && segment.ack > self.snd.una
            && let Some(rtt) = self.timestamps.echo_age(segment, env.now)
        {
            // RFC 7323 section 4.1: the echo says which copy arrived.
            self.rtt.smooth(rtt);
        }
        sample
    }

    /// Moves SND.UNA, and frees what it passes.
    #[inline(always)]
    fn advance(&mut self, env: &mut Env<impl Ring>, acked: u32) {
        self.snd.una += acked;
        self.totals.bytes_acked += u64::from(acked.min(self.snd.queue.len()));
        if (1..=acked).contains(&self.snd.queue.len()) {
            self.on_drained(env.now);
        }
        self.snd.queue.advance(&mut env.memory(), acked);
        self.pass_records(env);
        self.snd.small_end.take_if(|end| *end <= self.snd.una);
        self.soft_error = None;
        // As in Linux, MSG_MORE holds a partial segment only until the next acknowledgment.
        self.snd.more = false;
        if self.snd.wants_room {
            self.offer_room(env);
        }
        if self.snd.borrows {
            self.raise(env, Readiness::ACKNOWLEDGED);
        }
    }

    #[inline(always)]
    pub(super) fn grow(&mut self, env: &Env<impl Ring>, bytes: u32, sample: Option<u64>) {
        if !self.congestion.may_grow() {
            return;
        }
        self.congestion.grow(
            &mut self.growth,
            &Progress {
                now: env.now,
                bytes,
                mss: self.snd.mss,
                una: self.snd.una,
                nxt: self.snd.nxt,
                srtt: self.rtt.smoothed,
                sample,
            },
        );
    }

    /// RFC 6298 sections 5.2 and 5.3.
    #[inline(always)]
    fn restart_timers(&mut self, env: &mut Env<impl Ring>) {
        if self.snd.outstanding() == 0 {
            self.timers.clear(Timer::Retransmit);
            self.timers.clear(Timer::LossProbe);
        } else {
            self.start_waiting(env);
            self.arm_loss_probe(env);
        }
    }

    #[inline(always)]
    fn update_window(&mut self, env: &mut Env<impl Ring>, segment: &Segment, acked: u32) {
        let old = self.snd.wnd;
        if self.take_window(segment.seq, segment.window, acked)
            && (self.snd.wnd == 0 || (old == 0 && acked == 0))
        {
            self.on_closed_window(env);
        }
    }

    /// Takes the window unless a newer segment has set it. As in Linux, a segment that brings
    /// nothing new may only widen or close it.
    #[inline(always)]
    pub(super) fn take_window(&mut self, seq: Seq, window: u16, acked: u32) -> bool {
        let new = u32::from(window) << self.snd.scale;
        let taken = acked > 0
            || seq > self.snd.wl1
            || (seq == self.snd.wl1 && (new > self.snd.wnd || new == 0));
        if taken {
            (self.snd.wnd, self.snd.wl1) = (new, seq);
            if new > self.snd.max_wnd {
                self.snd.max_wnd = new;
            }
        }
        taken
    }
}
