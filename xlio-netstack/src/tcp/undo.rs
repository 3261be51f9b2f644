//! Takes back a reduction when timestamps (RFC 3522) or D-SACKs (RFC 3708) show that nothing was lost.

use std::num::NonZeroU32;

use xlio_ring::Ring;

use super::Connection;
use super::recovery::{Phase, Recovery};
use crate::env::Env;
use crate::sack::scoreboard::SackState;
use crate::wire::Seq;

#[derive(Default)]
pub(super) struct Undo {
    /// The window, threshold and CUBIC's maximum to return to.
    saved: Option<(NonZeroU32, u32, u32)>,
    /// SND.UNA when the episode began.
    start: Seq,
    /// The timestamp of its first retransmission.
    first_resent: Option<u32>,
    /// Bytes sent again and not reported as duplicates.
    unexplained: u32,
}

impl Undo {
    pub fn forget(&mut self) {
        self.saved = None;
    }

    pub fn on_resent(&mut self, len: u32, clock: u32) {
        self.first_resent.get_or_insert(clock);
        self.unexplained = self.unexplained.saturating_add(len);
    }
}

impl Connection {
    pub(super) fn prepare_undo(&mut self) {
        let congestion = &self.congestion;
        self.undo = Undo {
            saved: NonZeroU32::new(congestion.cwnd)
                .map(|cwnd| (cwnd, congestion.ssthresh, self.growth.cubic.w_max)),
            start: self.snd.una,
            ..Undo::default()
        };
    }

    /// `echo` is the timestamp echoed by an acknowledgment that moved SND.UNA.
    pub(super) fn try_undo(
        &mut self,
        env: &mut Env<impl Ring>,
        duplicate: Option<(Seq, Seq)>,
        echo: Option<u32>,
    ) {
        let undo = &mut self.undo;
        let Some((cwnd, ssthresh, w_max)) = undo.saved else {
            return;
        };
        if let Some((start, end)) = duplicate {
            undo.unexplained = undo
                .unexplained
                .saturating_sub(end.beyond(start.max(undo.start)));
        }
        let recovering = self.recovery.phase > Phase::Reduced;
        let needless = match undo.first_resent {
            Some(first_resent) => {
                let original_arrived =
                    echo.is_some_and(|echo| (echo.wrapping_sub(first_resent) as i32) < 0);
                (recovering && original_arrived) || undo.unexplained == 0
            }
            // One batch can bring both the signs of a loss and the late acknowledgment.
            None => recovering && self.scoreboard.lost == 0,
        };
        if !needless {
            return;
        }
        undo.forget();
        env.counters.tcp_undone += 1;
        self.rack.reordering_seen |= self.recovery.phase == Phase::Recovery;
        self.congestion.cwnd = self.congestion.cwnd.max(cwnd.get());
        self.congestion.ssthresh = self.congestion.ssthresh.max(ssthresh);
        self.growth.cubic.w_max = w_max;
        self.growth.cubic.end_epoch();
        self.scoreboard
            .replace(&mut env.sent, SackState::Lost, SackState::InFlight);
        self.recovery = Recovery::default();
    }
}
