//! What became of everything that is outstanding (RFC 6675 section 3, RFC 8985 section 5.2).

use crate::store::{Arena, List, NIL};
use crate::wire::Seq;

/// From here on, new data joins the last record.
const MAX_APPENDED: u32 = 1024;
/// From here on, a SACK block that would split a record is not believed.
const MAX_RECORDS: u32 = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Fate {
    #[default]
    InFlight,
    Sacked,
    /// Waits to be sent again.
    Lost,
}

/// A range of sequence numbers that left at one time.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sent {
    pub(super) start: Seq,
    pub(super) end: Seq,
    pub(super) at: u64,
    pub(super) fate: Fate,
    /// It may also have left before `at`, so its acknowledgment measures nothing.
    pub(super) repeated: bool,
}

impl Sent {
    #[inline]
    pub(super) fn len(&self) -> u32 {
        self.end - self.start
    }
}

/// Records in sequence order, without gaps, from SND.UNA to SND.NXT.
#[derive(Default)]
pub(super) struct Scoreboard {
    list: List,
    records: u32,
    pub sacked: u32,
    pub lost: u32,
    /// The end of the highest SACKed range, while `sacked` is not 0.
    pub highest_sacked: Seq,
}

impl Scoreboard {
    #[inline]
    pub fn push(&mut self, arena: &mut Arena<Sent>, start: Seq, end: Seq, at: u64, repeated: bool) {
        if let Some(last) = arena.get_mut(self.list.tail)
            && last.fate == Fate::InFlight
            && ((last.at, last.repeated) == (at, repeated) || self.records >= MAX_APPENDED)
        {
            last.repeated |= repeated || last.at != at;
            (last.end, last.at) = (end, at);
            return;
        }
        self.records += 1;
        arena.push(
            &mut self.list,
            Sent {
                start,
                end,
                at,
                fate: Fate::InFlight,
                repeated,
            },
        );
    }

    pub fn first(&self, arena: &Arena<Sent>) -> Option<Sent> {
        arena.get(self.list.head).copied()
    }

    pub fn last(&self, arena: &Arena<Sent>) -> Option<Sent> {
        arena.get(self.list.tail).copied()
    }

    /// Drops everything before `ack`, and shows `delivered` what was not SACKed already.
    #[inline]
    pub fn acknowledge(
        &mut self,
        arena: &mut Arena<Sent>,
        ack: Seq,
        mut delivered: impl FnMut(&Sent),
    ) {
        while let Some(first) = arena.get_mut(self.list.head)
            && first.start < ack
        {
            let mut part = *first;
            if ack < first.end {
                (part.end, first.start) = (ack, ack);
            } else {
                arena.pop(&mut self.list);
                self.records -= 1;
            }
            match part.fate {
                Fate::InFlight => {}
                Fate::Lost => self.lost -= part.len(),
                Fate::Sacked => {
                    self.sacked -= part.len();
                    continue;
                }
            }
            delivered(&part);
        }
    }

    /// Marks a block that lies within the outstanding data, and shows `delivered` what is new.
    pub fn sack(
        &mut self,
        arena: &mut Arena<Sent>,
        start: Seq,
        end: Seq,
        mut delivered: impl FnMut(&Sent),
    ) {
        let (mut before, mut node) = (NIL, self.list.head);
        while let Some(&record) = arena.get(node)
            && record.start <= end
        {
            if record.fate != Fate::Sacked && start < record.end && record.start < end {
                if record.start < start {
                    self.split_within_limit(arena, node, start);
                } else if record.end <= end || self.split_within_limit(arena, node, end) {
                    let record = &mut arena[node];
                    delivered(record);
                    if self.sacked == 0 || self.highest_sacked < record.end {
                        self.highest_sacked = record.end;
                    }
                    self.set_fate(record, Fate::Sacked);
                }
            }
            // Joining SACKed neighbours keeps every walk as short as the number of gaps.
            if arena[node].fate == Fate::Sacked
                && arena
                    .get(before)
                    .is_some_and(|before| before.fate == Fate::Sacked)
            {
                arena[before].end = arena[node].end;
                arena.remove(&mut self.list, before);
                self.records -= 1;
                node = before;
            }
            (before, node) = (node, arena.next(node));
        }
    }

    /// Shows `judge` each record in flight until it answers `None`. `Some(true)` marks it lost.
    pub fn mark_lost(
        &mut self,
        arena: &mut Arena<Sent>,
        mut judge: impl FnMut(&Sent) -> Option<bool>,
    ) {
        let mut node = self.list.head;
        while let Some(record) = arena.get_mut(node) {
            if record.fate == Fate::InFlight {
                match judge(record) {
                    Some(true) => self.set_fate(record, Fate::Lost),
                    Some(false) => {}
                    None => return,
                }
            }
            node = arena.next(node);
        }
    }

    /// Marks the first `len` bytes lost, or fewer if the first record is shorter.
    pub fn mark_first_lost(&mut self, arena: &mut Arena<Sent>, len: u32) {
        if let Some(first) = self
            .first(arena)
            .filter(|first| first.fate == Fate::InFlight)
        {
            if first.len() > len {
                self.split_within_limit(arena, self.list.head, first.start + len);
            }
            self.set_fate(&mut arena[self.list.head], Fate::Lost);
        }
    }

    /// Gives every record of one fate another.
    pub fn replace(&mut self, arena: &mut Arena<Sent>, old: Fate, new: Fate) {
        let mut node = self.list.head;
        while let Some(record) = arena.get_mut(node) {
            if record.fate == old {
                record.repeated |= old == Fate::Sacked;
                self.set_fate(record, new);
            }
            node = arena.next(node);
        }
    }

    /// The first stretch of lost records.
    pub fn next_lost(&self, arena: &Arena<Sent>) -> Option<(Seq, Seq)> {
        let records = arena.iter(self.list.head).map(|(_, record)| record);
        let mut lost = records.skip_while(|record| record.fate != Fate::Lost);
        let first = lost.next()?;
        // No frame is longer, so there is no need to look further.
        let more = lost
            .take_while(|record| record.fate == Fate::Lost && record.start - first.start < 1 << 16);
        Some((first.start, more.last().unwrap_or(first).end))
    }

    /// Notes that a range was sent again.
    pub fn resend(&mut self, arena: &mut Arena<Sent>, start: Seq, end: Seq, at: u64) {
        let mut node = self.list.head;
        while let Some(&record) = arena.get(node)
            && record.start < end
        {
            if record.fate != Fate::Sacked && start < record.end {
                if record.start < start {
                    self.split(arena, node, start);
                } else {
                    if end < record.end {
                        self.split(arena, node, end);
                    }
                    let record = &mut arena[node];
                    (record.at, record.repeated) = (at, true);
                    self.set_fate(record, Fate::InFlight);
                }
            }
            node = arena.next(node);
        }
    }

    pub fn clear(&mut self, arena: &mut Arena<Sent>) {
        while arena.pop(&mut self.list).is_some() {}
        *self = Self::default();
    }

    fn split_within_limit(&mut self, arena: &mut Arena<Sent>, node: u32, at: Seq) -> bool {
        let allowed = self.records < MAX_RECORDS;
        if allowed {
            self.split(arena, node, at);
        }
        allowed
    }

    fn split(&mut self, arena: &mut Arena<Sent>, node: u32, at: Seq) {
        let second = Sent {
            start: at,
            ..arena[node]
        };
        arena[node].end = at;
        arena.insert(&mut self.list, node, second);
        self.records += 1;
    }

    fn set_fate(&mut self, record: &mut Sent, fate: Fate) {
        match std::mem::replace(&mut record.fate, fate) {
            Fate::InFlight => {}
            Fate::Sacked => self.sacked -= record.len(),
            Fate::Lost => self.lost -= record.len(),
        }
        match fate {
            Fate::InFlight => {}
            Fate::Sacked => self.sacked += record.len(),
            Fate::Lost => self.lost += record.len(),
        }
    }
}
