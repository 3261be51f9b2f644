//! Flow control for messages: what a link's sender may send, and when its receiver allows more.
//!
//! Messages match in order, so one that a program waits for can be stuck behind any number that it
//! has not asked for yet. Where queues grow, a receiver that has stopped taking a peer's messages
//! therefore goes on giving credit. One that is only slower than the sender does not.
//!
//! Such a receiver says so with [`ADVANCES`](crate::wire::ADVANCES). Its peer then waits for byte
//! credit, since a send that has been announced without its bytes ends only when it matches.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::queue::ReadCount;
use crate::wire::{BYTE_CREDIT, MAX_EAGER, MESSAGE_CREDIT};

/// After this long without a message taken, a receiver is thought to wait for a later one.
pub const STALL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Default)]
pub struct Credit {
    pub messages: u64,
    pub bytes: u64,
}

impl Credit {
    pub const FULL: Self = Self {
        messages: MESSAGE_CREDIT,
        bytes: BYTE_CREDIT,
    };

    #[inline]
    pub fn spend(&mut self, bytes: u64) -> Option<()> {
        *self = Self {
            messages: self.messages.checked_sub(1)?,
            bytes: self.bytes.checked_sub(bytes)?,
        };
        Some(())
    }
}

/// The receiver's side.
pub struct ReceiveWindow {
    /// What the peer may send.
    pub allowed: Credit,
    /// What has been consumed here and not yet returned.
    pub consumed: Credit,
    pub read_count: ReadCount,
    /// The peer has been told that more credit will come even if nothing is consumed.
    pub advances: bool,
    /// Credit that was given for messages that were still held, now and at most.
    advanced: u64,
    pub peak_advanced: u64,
    /// Since when the peer has been short of credit, with none of its messages consumed.
    stalled_since: Option<Duration>,
}

impl ReceiveWindow {
    pub fn new(advances: bool) -> Self {
        Self {
            advances,
            allowed: Credit::FULL,
            consumed: Credit::default(),
            read_count: ReadCount::default(),
            advanced: 0,
            peak_advanced: 0,
            stalled_since: None,
        }
    }

    #[inline(always)]
    pub fn is_short(&self) -> bool {
        self.allowed.messages < MESSAGE_CREDIT / 4 || self.allowed.bytes < MAX_EAGER as u64
    }

    /// False if `take_due` would give nothing and the peer has credit enough.
    #[inline(always)]
    pub fn needs_attention(&self) -> bool {
        // Whatever has been consumed was first spent.
        self.allowed.messages <= MESSAGE_CREDIT - MESSAGE_CREDIT / 4
            || self.allowed.bytes <= BYTE_CREDIT - BYTE_CREDIT / 4
    }

    /// The credit to return now. It goes in batches, unless the peer is running out.
    #[inline(always)]
    pub fn take_due(&mut self) -> Option<Credit> {
        if self.read_count.load(Ordering::Relaxed) != 0 {
            self.consumed.messages += self.read_count.swap(0, Ordering::Relaxed);
        }
        let is_due = (self.is_short() && self.consumed.messages != 0)
            || self.consumed.messages >= MESSAGE_CREDIT / 4
            || self.consumed.bytes >= BYTE_CREDIT / 4;
        is_due.then(|| self.take_consumed())
    }

    fn take_consumed(&mut self) -> Credit {
        let mut credit = std::mem::take(&mut self.consumed);
        let surplus = (credit.messages + self.allowed.messages).saturating_sub(MESSAGE_CREDIT);
        self.advanced = self.advanced.saturating_sub(surplus);
        credit.messages -= surplus;
        credit.bytes = credit.bytes.min(BYTE_CREDIT - self.allowed.bytes);
        self.allowed.messages += credit.messages;
        self.allowed.bytes += credit.bytes;
        self.stalled_since = None;
        credit
    }

    /// Call this while the peer is short of credit.
    pub fn is_stalled(&mut self, now: Duration) -> bool {
        now - *self.stalled_since.get_or_insert(now) >= STALL
    }

    /// Gives credit beyond what was consumed.
    pub fn advance(&mut self) -> Credit {
        let messages = MESSAGE_CREDIT - self.allowed.messages;
        self.allowed.messages = MESSAGE_CREDIT;
        self.advanced += messages;
        self.peak_advanced = self.peak_advanced.max(self.advanced);
        let bytes = BYTE_CREDIT - self.allowed.bytes;
        self.allowed.bytes = BYTE_CREDIT;
        Credit { messages, bytes }
    }
}

/// Slows down a program that injects faster than its peer receives, without ever stopping it.
pub struct InjectThrottle {
    /// Unfinished operations that were injected.
    pub pending: usize,
    limit: usize,
    refused_since: Option<Duration>,
}

impl InjectThrottle {
    const FIRST_LIMIT: usize = 1024;

    pub fn new() -> Self {
        Self {
            pending: 0,
            limit: Self::FIRST_LIMIT,
            refused_since: None,
        }
    }

    /// Whether one more may start. The limit doubles when nothing has ended for a while, and that
    /// while doubles with it.
    pub fn admits(&mut self, now: Duration) -> bool {
        if self.pending == 0 {
            self.limit = Self::FIRST_LIMIT;
        } else if self.pending >= self.limit {
            let wait = STALL * (self.limit / Self::FIRST_LIMIT) as u32;
            if now - *self.refused_since.get_or_insert(now) < wait {
                return false;
            }
            self.limit *= 2;
        }
        self.refused_since = None;
        true
    }
}
