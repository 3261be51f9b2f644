//! The way back to the kernel, and the signs that it is time.
//!
//! Only a writer can put the bytes of its ring back into the kernel's connection. While it is stopped,
//! or once it is dead, its reader therefore *drains* the ring: it sends through the kernel already,
//! but reads from the ring until that is empty or the writer has resent the rest. A reader that cannot
//! stay for that [stands in](super::stand_in) for the writer, or else leaves a [filler](super::filler).

use std::io::IoSliceMut;
use std::time::{Duration, Instant};

use xlio_host::Shadow;
use xlio_netstack::{Readiness, RecvMode};

use super::{CallError, Channel, MAX_KERNEL_CALLS, Sending, kernel};
use crate::ring::{CAPACITY, ROOM};

/// Long enough for a segment that is under way within the host to arrive.
const TRANSIT: Duration = Duration::from_millis(1);
/// A writer that is held up this long may count on the kernel's far larger buffers.
const FULL_STALL: Duration = Duration::from_millis(50);
/// A reader that takes nothing for this long may be reading past the library.
const STALL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Retirement {
    /// The peer ended without retiring. What it left in the ring is still to be read.
    peer_has_ended: bool,
    /// We have left, but the ring has bytes that the writer has not resent.
    pub(super) is_draining: bool,
    /// The writer has resent them, and the first are there to read. Until then a poll would miss them.
    resend_has_arrived: bool,
    /// The furthest that an honest writer can have come. A ring that never empties would let it
    /// keep us from the kernel.
    drain_limit: u64,
    /// A filler follows the bytes that the kernel carried before the ring.
    pub(super) expects_filler: bool,
    /// Bytes that we drained while the writer was resending them, and must discard from the kernel.
    duplicates: usize,
    /// Bytes were lost, so the connection must end with a reset.
    lost: bool,
    /// How far the reader has come, and since when it has stood there.
    progress: Option<([u64; 2], Instant)>,
}

/// How the reader of a channel is getting on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activity {
    /// Go on examining it.
    Busy,
    /// It needs no examining until it is next written to.
    Idle,
    /// Retire it: its reader has stopped.
    Stalled,
}

#[derive(PartialEq)]
pub(super) enum Waited {
    Done,
    PeerHasEnded,
    /// The peer is stopped, or slow.
    TimedOut,
}

impl Channel {
    /// Whether there is nothing more for the rings to do.
    #[inline(always)]
    pub fn is_over(&self) -> bool {
        let is_due = self.reader.cursors().is_retired()
            || self.retirement.is_draining
            || self.kernel_calls > MAX_KERNEL_CALLS
            || (self.retirement.peer_has_ended && !matches!(self.reader.available(), Ok(1..)));
        is_due && !self.must_drain()
    }

    /// Whether the kernel's socket would give the reader too few bytes, or too many.
    #[cold]
    fn must_drain(&self) -> bool {
        let Ok(available) = self.reader.available() else {
            return false;
        };
        let is_owed = available > 0 && !self.retirement.resend_has_arrived;
        self.retirement.is_draining
            && self.reader.taken() <= self.retirement.drain_limit
            && (is_owed || self.bytes_to_discard() != 0)
    }

    pub(super) fn bytes_to_discard(&self) -> usize {
        self.retirement.duplicates + usize::from(self.retirement.expects_filler)
    }

    fn begin_draining(&mut self, shadow: Shadow<'_>) {
        if !std::mem::replace(&mut self.retirement.is_draining, true) {
            self.retirement.drain_limit = self.reader.taken() + 2 * CAPACITY as u64;
        }
        self.advance(shadow);
    }

    /// Accounts for bytes that were read from a ring that the writer had begun to resend.
    #[cold]
    pub(super) fn take_revoked(&mut self, len: usize) -> Result<(), CallError> {
        if !self.retirement.is_draining {
            return Err(CallError::Over);
        }
        self.check_not_released()?;
        self.reader.skip(len);
        self.retirement.duplicates += len;
        Ok(())
    }

    /// Call after copying bytes that could not be claimed. A writer that has resent them may have freed
    /// the ring meanwhile, so they are to be read from the kernel.
    pub(super) fn check_not_released(&self) -> Result<(), CallError> {
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        match self.reader.cursors().is_released() {
            false => Ok(()),
            true if self.must_drain() => Err(CallError::Failed(rustix::io::Errno::AGAIN)),
            true => Err(CallError::Over),
        }
    }

    /// Keeps the ring and the kernel from both delivering a byte that the writer has resent.
    pub(super) fn reconcile(&mut self, shadow: Shadow<'_>) {
        if let (Some(read), Some(switch)) = (self.kernel_read, self.reader.cursors().switch())
            && read > switch
        {
            let resent = (read - switch) as usize;
            self.reader
                .skip(resent.min(self.reader.available().unwrap_or(0)));
            self.kernel_read = None;
        }
        if self.kernel_read.is_none() && std::mem::take(&mut self.retirement.expects_filler) {
            self.retirement.duplicates += 1;
        }
        if self.retirement.duplicates != 0 {
            self.discard_duplicates(shadow);
        }
        self.retirement.resend_has_arrived |= self.reader.cursors().is_resent()
            && self.retirement.duplicates == 0
            && rustix::io::ioctl_fionread(shadow).is_ok_and(|arrived| arrived > 0);
        // After a reset they never will, and a ring that was freed does not have them either.
        self.retirement.resend_has_arrived |= self.reader.cursors().is_released()
            && kernel::readiness(shadow).contains(Readiness::READ_HANG_UP);
    }

    fn discard_duplicates(&mut self, shadow: Shadow<'_>) {
        let has_ended = kernel::readiness(shadow).contains(Readiness::READ_HANG_UP);
        let arrived = rustix::io::ioctl_fionread(shadow).unwrap_or(0) as usize;
        let mut unwanted = vec![0; arrived.min(self.retirement.duplicates)];
        if !unwanted.is_empty() {
            let into = &mut [IoSliceMut::new(&mut unwanted)];
            self.retirement.duplicates -=
                kernel::recv(shadow, into, RecvMode::Discard).unwrap_or(0);
        }
        if has_ended {
            self.retirement.duplicates = 0;
        }
    }

    /// Acts on news from [`StreamSet::housekeeping`](crate::StreamSet::housekeeping).
    ///
    /// Returns what to tell those who wait for it, or `None` if it is to be retired.
    pub fn attend(&mut self, shadow: Shadow<'_>) -> Option<Readiness> {
        // The peer retires before it closes or resends, so look at the flag last.
        let mut news = kernel::readiness(shadow);
        self.advance(shadow);
        if self.retirement.is_draining {
            return (!self.is_over()).then_some(news);
        }
        let ended = news
            .intersects(Readiness::READ_HANG_UP | Readiness::HANG_UP | Readiness::ERROR)
            || self.link.is_broken();
        if self.is_over() || news.contains(Readiness::URGENT) || (ended && !self.is_shared()) {
            return None;
        }
        if ended && !std::mem::replace(&mut self.retirement.peer_has_ended, true) {
            // Had they been in its kernel queue, the peer's end would have been a reset.
            self.retirement.lost = self.writer.pending() != Ok(0);
            self.sending = Sending::FellBack;
        } else if !ended && self.kernel_read.is_none() && news.contains(Readiness::READABLE) {
            // The peer has written past the library. If the ring has bytes too, their order is unknown.
            self.retirement.lost |=
                self.reader.available() != Ok(0) && !self.reader.cursors().is_retired();
            return None;
        }
        let relieved = self.kernel_was_full && self.readiness(shadow).contains(Readiness::WRITABLE);
        self.kernel_was_full &= !relieved;
        news.set(Readiness::WRITABLE, ended || relieved);
        // It may have died between its last write and the signal.
        if ended && self.reader.available() != Ok(0) {
            news |= Readiness::READABLE;
        }
        (!self.is_over()).then_some(news)
    }

    /// Call every few tens of milliseconds after a send, until the result is not `Busy`.
    pub fn examine(&mut self, shadow: Shadow<'_>) -> Activity {
        self.advance(shadow);
        let (pending, position) = match (self.sending, self.writer.pending()) {
            (Sending::Kernel | Sending::FellBack, _) => return Activity::Idle,
            (Sending::Paused, _) => (CAPACITY, [0, shadow.unacknowledged().unwrap_or(0) as u64]),
            (Sending::Ring, Ok(pending)) => (pending, [1, self.writer.written() - pending as u64]),
            (Sending::Ring, Err(_)) => return Activity::Stalled,
        };
        // A stall is timed from when there was something to take.
        let position = [position[0] << 1 | u64::from(pending > 0), position[1]];
        let since = self
            .retirement
            .progress
            .filter(|&(before, _)| before == position)
            .map_or_else(Instant::now, |(_, since)| since);
        self.retirement.progress = Some((position, since));
        match since.elapsed() {
            still if still >= FULL_STALL && CAPACITY - pending < ROOM => Activity::Stalled,
            still if still < STALL => Activity::Busy,
            _ if pending > 0 => Activity::Stalled,
            _ => {
                self.retirement.progress = None;
                self.writer.trim();
                Activity::Idle
            }
        }
    }

    /// Gives the kernel what the reader has not taken. From here on we send through it.
    pub(super) fn fall_back(&mut self, shadow: Shadow<'_>) {
        if std::mem::replace(&mut self.sending, Sending::FellBack) == Sending::FellBack {
            return;
        }
        let left = self.claim_resend(shadow).zip(self.writer.revoke().ok());
        let left = left.as_ref().and_then(|(done, left)| left.get(*done..));
        if left.is_some_and(|left| kernel::send_all(shadow, left)) {
            self.retirement.expects_filler = self.writer.cursors().set_resent();
        } else {
            // No byte may follow the gap.
            self.retirement.lost = true;
            let _ = rustix::net::connect_unspec(shadow);
        }
    }

    /// Sends through the kernel from now on, and asks the peer to do the same. False if it had asked first.
    fn announce_fallback(&mut self, shadow: Shadow<'_>) -> bool {
        let peer_knows = self.reader.cursors().is_retired();
        if self.sending == Sending::Kernel {
            // A filler needs the place at which the ring would have begun.
            self.advance(shadow);
        }
        self.reader.cursors().retire();
        self.fall_back(shadow);
        if let (false, Some(slot)) = (peer_knows, self.peer_slot()) {
            self.link.announce(slot);
        }
        !peer_knows
    }

    /// Leaves shared memory as far as the peer allows, and says whether to [`retire`](Self::retire).
    ///
    /// If not, the ring has bytes that the peer has not resent. Go on using the channel until it
    /// [`is_over`](Self::is_over). Anything but a read may go to the kernel's socket meanwhile.
    pub fn withdraw(&mut self, shadow: Shadow<'_>) -> bool {
        if !self.retirement.is_draining {
            let is_our_wish = self.announce_fallback(shadow);
            // A dead peer's last bytes come before the reset. After any other loss, none may follow.
            if self.retirement.lost && !self.retirement.peer_has_ended {
                return true;
            }
            self.begin_draining(shadow);
            // No peer can make us wait.
            if is_our_wish && self.must_drain() {
                self.wait(shadow, Duration::ZERO, |channel| {
                    channel.advance(shadow);
                    !channel.must_drain()
                });
            }
        }
        self.advance(shadow);
        !self.must_drain()
    }

    /// Makes the kernel's socket the whole connection again. If bytes were lost on the way it is
    /// reset instead, and the result is false. Call [`withdraw`](Self::withdraw) first, unless the
    /// socket is about to be read by other means.
    ///
    /// With `closing` the caller is about to close it, and nobody will read from it again.
    pub fn retire(&mut self, shadow: Shadow<'_>, closing: bool) -> bool {
        // A resend would race with our reset, and could take the error that the peer's program is owed.
        let drops_unread =
            closing && (self.reader.available()).is_ok_and(|len| len > 0 && self.reader.take(len));
        self.announce_fallback(shadow);
        self.reader.cursors().revoke();
        if self.retirement.is_draining || self.retirement.expects_filler {
            self.begin_draining(shadow);
            self.wait(shadow, Duration::ZERO, |channel| {
                channel.advance(shadow);
                channel.retirement.duplicates == 0
            });
            self.retirement.lost |= self.bytes_to_discard() != 0;
        }
        match self.reader.available() {
            Ok(0) if !drops_unread => {}
            // Closing with unread data is a reset (RFC 2525 section 2.17).
            Ok(_) if closing => {
                _ = rustix::net::sockopt::set_socket_linger(shadow, Some(Duration::ZERO))
            }
            Ok(_) => self.retirement.lost = self.retirement.lost || !self.leave_to_writer(shadow),
            Err(_) => self.retirement.lost = true,
        }
        if self.retirement.lost {
            let _ = rustix::net::connect_unspec(shadow);
        }
        self.writer.release();
        !self.retirement.lost
    }

    /// True if the kernel's socket will get either the rest of the ring or a reset.
    fn leave_to_writer(&mut self, shadow: Shadow<'_>) -> bool {
        let has_resent = |channel: &mut Self| channel.reader.cursors().is_resent();
        if self.wait(shadow, Duration::ZERO, has_resent) != Waited::TimedOut {
            return has_resent(self);
        }
        match self.resend_for_writer(shadow) {
            Some(is_sent) => is_sent,
            // It may have died just before the filler reached it.
            None if self.leave_filler(shadow) => {
                self.wait(shadow, TRANSIT, has_resent) != Waited::PeerHasEnded
            }
            None => has_resent(self),
        }
    }

    /// Waits for the peer for as long as the process can afford, and no less than `least`.
    pub(super) fn wait(
        &mut self,
        shadow: Shadow<'_>,
        least: Duration,
        mut is_done: impl FnMut(&mut Self) -> bool,
    ) -> Waited {
        let (start, mut pause) = (Instant::now(), 10_000);
        let limit = self.wait_budget.available().max(least);
        let mut has_ended = self.retirement.peer_has_ended;
        let waited = loop {
            // A writer resends before it lets the kernel send a FIN.
            has_ended |= kernel::readiness(shadow).contains(Readiness::READ_HANG_UP);
            match is_done(self) {
                true => break Waited::Done,
                false if has_ended => break Waited::PeerHasEnded,
                false if start.elapsed() >= limit => break Waited::TimedOut,
                false => has_ended = self.link.pause(pause),
            }
            pause = (pause * 2).min(1_000_000);
        };
        self.wait_budget.spend(start.elapsed());
        waited
    }
}
