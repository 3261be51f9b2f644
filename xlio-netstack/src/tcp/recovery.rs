//! The response to congestion: fast recovery with proportional rate reduction (RFC 6937), NewReno's
//! rules for peers without SACK (RFC 6582), and ECN (RFC 3168 section 6.1.2).

use xlio_ring::Ring;

use super::Connection;
use super::timers::Timer;
use crate::CongestionState;
use crate::env::Env;
use crate::wire::Seq;

/// RFC 5681 section 3.2.
const DUPLICATE_THRESHOLD: u32 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    #[default]
    Open,
    /// Slowing down for an ECN mark.
    Reduced,
    Recovery,
    /// Slow start after a timeout.
    Loss,
}

#[derive(Default)]
pub(super) struct Recovery {
    pub phase: Phase,
    /// The phase ends when this is acknowledged.
    pub end: Seq,
    /// Without SACK, each duplicate acknowledgment stands for a segment that left the network.
    pub duplicates: u32,
    /// RecoverFS, prr_delivered and prr_out.
    flight: u32,
    delivered: u32,
    pub sent: u32,
}

impl Connection {
    /// Bytes believed to be in the network: RFC 6675's pipe.
    #[inline]
    pub(super) fn in_flight(&self) -> u32 {
        let known = self.snd.outstanding() - self.scoreboard.sacked - self.scoreboard.lost;
        known.saturating_sub(self.recovery.duplicates * self.snd.mss)
    }

    pub(super) fn congestion_state(&self) -> CongestionState {
        match self.recovery.phase {
            Phase::Open if self.scoreboard.sacked | self.recovery.duplicates == 0 => {
                CongestionState::Open
            }
            Phase::Open => CongestionState::Disorder,
            Phase::Reduced => CongestionState::Reduced,
            Phase::Recovery => CongestionState::Recovery,
            Phase::Loss => CongestionState::Loss,
        }
    }

    /// Finds losses without SACK. Returns how many bytes the acknowledgment stands for.
    pub(super) fn count_duplicates(
        &mut self,
        env: &mut Env<impl Ring>,
        acked: u32,
        duplicate: bool,
    ) -> u32 {
        let (mss, recovery) = (self.snd.mss, &mut self.recovery);
        let before = recovery.duplicates;
        let partial = acked > 0 && recovery.phase == Phase::Recovery;
        if partial {
            recovery.duplicates = before.saturating_sub((acked / mss).saturating_sub(1));
        } else if acked > 0 {
            recovery.duplicates = 0;
        } else if duplicate && recovery.phase != Phase::Loss {
            recovery.duplicates =
                (before + 1).min((self.snd.outstanding() / mss).max(DUPLICATE_THRESHOLD));
        }
        let delivered = (acked + recovery.duplicates * mss).saturating_sub(before * mss);
        if partial
            || (recovery.duplicates >= DUPLICATE_THRESHOLD && recovery.phase <= Phase::Reduced)
        {
            self.scoreboard.mark_first_lost(&mut env.sent, mss);
        }
        delivered
    }

    pub(super) fn respond_to_losses(&mut self, env: &mut Env<impl Ring>) {
        if self.scoreboard.lost == 0 || self.recovery.phase > Phase::Reduced {
            return;
        }
        env.counters.tcp_recoveries += 1;
        if self.recovery.phase == Phase::Open {
            self.prepare_undo();
            self.reduce_threshold();
        }
        self.enter(Phase::Recovery);
    }

    pub(super) fn respond_to_mark(&mut self) {
        self.undo.forget();
        if self.recovery.phase == Phase::Open {
            self.reduce_threshold();
            self.enter(Phase::Reduced);
        }
    }

    pub(super) fn reduce_threshold(&mut self) {
        self.congestion
            .on_congestion(&mut self.growth, self.snd.mss);
        self.ecn.reduced = self.ecn.enabled;
    }

    pub(super) fn enter(&mut self, phase: Phase) {
        self.recovery = Recovery {
            phase,
            end: self.snd.nxt,
            duplicates: self.recovery.duplicates,
            flight: self.snd.outstanding().max(self.congestion.cwnd),
            delivered: 0,
            sent: 0,
        };
        if phase > Phase::Reduced {
            self.probe = Default::default();
            self.timers.clear(Timer::LossProbe);
        }
    }

    /// Ends the phase if everything that was outstanding at its start has arrived.
    pub(super) fn finish_recovery(&mut self) {
        let Recovery { phase, end, .. } = self.recovery;
        // An ECN echo lasts until new data carries CWR, and after a timeout needless copies draw
        // duplicate acknowledgments (RFC 6582 section 4). Neither may start another reduction.
        let lingers =
            phase == Phase::Reduced || (phase == Phase::Loss && !self.sack && self.snd.nxt != end);
        if phase == Phase::Open || self.snd.una < end + u32::from(lingers) {
            return;
        }
        if phase != Phase::Loss {
            self.congestion.cwnd = self.congestion.ssthresh;
        }
        self.recovery = Recovery::default();
        self.rack.on_recovered();
    }

    /// RFC 6937 section 3. The slow-start bound applies while recovery goes well.
    pub(super) fn reduce_proportionally(&mut self, delivered: u32, going_well: bool) {
        let (pipe, ssthresh, mss) = (self.in_flight(), self.congestion.ssthresh, self.snd.mss);
        let recovery = &mut self.recovery;
        recovery.delivered = recovery.delivered.saturating_add(delivered);
        let mut allowed = if pipe > ssthresh {
            let share = (u64::from(recovery.delivered) * u64::from(ssthresh))
                .div_ceil(recovery.flight.into());
            share
                .saturating_sub(recovery.sent.into())
                .min(ssthresh.into()) as u32
        } else {
            let conserved = recovery
                .delivered
                .saturating_sub(recovery.sent)
                .max(delivered);
            conserved
                .saturating_add(if going_well { mss } else { 0 })
                .min(ssthresh - pipe)
        };
        if recovery.sent == 0 || pipe == 0 {
            allowed = allowed.max(mss);
        }
        self.congestion.cwnd = (pipe + allowed).max(1);
    }
}
