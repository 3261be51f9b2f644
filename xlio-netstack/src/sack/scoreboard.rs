//! What became of everything that is outstanding (RFC 6675 section 3, RFC 8985 section 5.2).

use crate::store::{Arena, List, NIL};
use crate::wire::Seq;

/// From here on, new data joins the last record.
const MAX_APPENDED: u32 = 1024;
/// From here on, a SACK block that would split a record is not believed.
const MAX_RECORDS: u32 = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum SackState {
    #[default]
    InFlight,
    Sacked,
    /// Waits to be sent again.
    Lost,
}

/// A range of sequence numbers that left at one time.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sent {
    pub(crate) start: Seq,
    pub(crate) end: Seq,
    pub(crate) at: u64,
    pub(crate) state: SackState,
    /// It may also have left before `at`, so its acknowledgment measures nothing.
    pub(crate) repeated: bool,
}

impl Sent {
    #[inline(always)]
    pub(crate) fn new(start: Seq, end: Seq, at: u64, repeated: bool) -> Self {
        Self {
            start,
            end,
            at,
            state: SackState::InFlight,
            repeated,
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> u32 {
        self.end - self.start
    }
}

/// Records in sequence order, without gaps, from SND.UNA to SND.NXT.
#[derive(Default)]
pub(crate) struct Scoreboard {
    /// The only record, while it is the only one and nothing has happened to it.
    lone: Option<Sent>,
    list: List,
    records: u32,
    pub sacked: u32,
    pub lost: u32,
    /// The end of the highest SACKed range, while `sacked` is not 0.
    pub highest_sacked: Seq,
}

impl Scoreboard {
    #[inline(always)]
    pub fn push(&mut self, arena: &mut Arena<Sent>, record: Sent, mss: u32) {
        if self.records == 0 {
            (self.lone, self.records) = (Some(record), 1);
        } else {
            self.append(arena, record, mss);
        }
    }

    /// The first record, of bytes that have not left before.
    #[inline(always)]
    pub fn start(&mut self, start: Seq, end: Seq, at: u64) {
        (self.lone, self.records) = (Some(Sent::new(start, end, at, false)), 1);
    }

    /// When the lone record left, if there is one and it has left only once.
    #[inline(always)]
    pub fn only(&self) -> Option<u64> {
        self.lone
            .filter(|record| !record.repeated)
            .map(|record| record.at)
    }

    #[inline(always)]
    pub fn drop_only(&mut self) {
        (self.lone, self.records) = (None, 0);
    }

    /// The first node, once a lone record has been given one.
    fn head(&mut self, arena: &mut Arena<Sent>) -> u32 {
        if let Some(record) = self.lone.take() {
            arena.push(&mut self.list, record);
        }
        self.list.head
    }

    #[inline(never)]
    fn append(&mut self, arena: &mut Arena<Sent>, record: Sent, mss: u32) {
        self.head(arena);
        // A partial segment ends its record, so that the edges of segments stay known.
        let continues = |last: &Sent| {
            (last.at, last.repeated) == (record.at, record.repeated)
                && last.len().is_multiple_of(mss)
        };
        if let Some(last) = arena.get_mut(self.list.tail)
            && last.state == SackState::InFlight
            && (continues(last) || self.records >= MAX_APPENDED)
        {
            last.repeated |= record.repeated || last.at != record.at;
            (last.end, last.at) = (record.end, record.at);
            return;
        }
        self.records += 1;
        arena.push(&mut self.list, record);
    }

    /// Whether a block is only part of a segment, which says nothing of that segment's state.
    pub fn is_sliver(&self, arena: &Arena<Sent>, start: Seq, end: Seq, mss: u32) -> bool {
        let cuts = |record: &Sent, edge: Seq| {
            record.start < edge && edge < record.end && !(edge - record.start).is_multiple_of(mss)
        };
        let records = arena.iter(self.list.head).map(|(_, record)| record);
        end - start < mss
            && (records.chain(&self.lone))
                .take_while(|record| record.start < end)
                .any(|record| {
                    record.state != SackState::Sacked && (cuts(record, start) || cuts(record, end))
                })
    }

    pub fn first(&self, arena: &Arena<Sent>) -> Option<Sent> {
        arena.get(self.list.head).copied().or(self.lone)
    }

    pub fn last(&self, arena: &Arena<Sent>) -> Option<Sent> {
        arena.get(self.list.tail).copied().or(self.lone)
    }

    /// Drops and returns a lone record that ends at `ack`.
    #[inline(always)]
    pub fn take_lone(&mut self, ack: Seq) -> Option<Sent> {
        self.lone
            .take_if(|record| record.end == ack)
            .inspect(|_| self.records = 0)
    }

    /// Drops everything before `ack`, and shows `delivered` what was not SACKed already.
    #[inline]
    pub fn acknowledge(
        &mut self,
        arena: &mut Arena<Sent>,
        ack: Seq,
        mut delivered: impl FnMut(&Sent),
    ) {
        self.head(arena);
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
            match part.state {
                SackState::InFlight => {}
                SackState::Lost => self.lost -= part.len(),
                SackState::Sacked => {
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
        let (mut before, mut node) = (NIL, self.head(arena));
        while let Some(&record) = arena.get(node)
            && record.start <= end
        {
            if record.state != SackState::Sacked && start < record.end && record.start < end {
                if record.start < start {
                    self.split_within_limit(arena, node, start);
                } else if record.end <= end || self.split_within_limit(arena, node, end) {
                    let record = &mut arena[node];
                    delivered(record);
                    if self.sacked == 0 || self.highest_sacked < record.end {
                        self.highest_sacked = record.end;
                    }
                    self.set_fate(record, SackState::Sacked);
                }
            }
            // Joining SACKed neighbours keeps every walk as short as the number of gaps.
            if arena[node].state == SackState::Sacked
                && arena
                    .get(before)
                    .is_some_and(|before| before.state == SackState::Sacked)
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
        let mut node = self.head(arena);
        while let Some(record) = arena.get_mut(node) {
            if record.state == SackState::InFlight {
                match judge(record) {
                    Some(true) => self.set_fate(record, SackState::Lost),
                    Some(false) => {}
                    None => return,
                }
            }
            node = arena.next(node);
        }
    }

    /// Marks the first `len` bytes lost, or fewer if the first record is shorter.
    pub fn mark_first_lost(&mut self, arena: &mut Arena<Sent>, len: u32) {
        self.head(arena);
        if let Some(first) = self
            .first(arena)
            .filter(|first| first.state == SackState::InFlight)
        {
            if first.len() > len {
                self.split_within_limit(arena, self.list.head, first.start + len);
            }
            self.set_fate(&mut arena[self.list.head], SackState::Lost);
        }
    }

    /// Gives every record of one state another.
    pub fn replace(&mut self, arena: &mut Arena<Sent>, old: SackState, new: SackState) {
        let mut node = self.head(arena);
        while let Some(record) = arena.get_mut(node) {
            if record.state == old {
                record.repeated |= old == SackState::Sacked;
                self.set_fate(record, new);
            }
            node = arena.next(node);
        }
    }

    /// Bytes in flight that are not the first copy.
    pub fn resent(&self, arena: &Arena<Sent>) -> u32 {
        let records = arena.iter(self.list.head).map(|(_, record)| record);
        let copies =
            records.filter(|record| record.repeated && record.state == SackState::InFlight);
        copies.map(Sent::len).sum()
    }

    /// The first stretch of lost records.
    pub fn next_lost(&self, arena: &Arena<Sent>) -> Option<(Seq, Seq)> {
        let records = arena.iter(self.list.head).map(|(_, record)| record);
        let mut lost = records.skip_while(|record| record.state != SackState::Lost);
        let first = lost.next()?;
        // No frame is longer, so there is no need to look further.
        let more = lost.take_while(|record| {
            record.state == SackState::Lost && record.start - first.start < 1 << 16
        });
        Some((first.start, more.last().unwrap_or(first).end))
    }

    /// Notes that a range was sent again.
    pub fn resend(&mut self, arena: &mut Arena<Sent>, start: Seq, end: Seq, at: u64) {
        let mut node = self.head(arena);
        while let Some(&record) = arena.get(node)
            && record.start < end
        {
            if record.state != SackState::Sacked && start < record.end {
                if record.start < start {
                    self.split(arena, node, start);
                } else {
                    if end < record.end {
                        self.split(arena, node, end);
                    }
                    let record = &mut arena[node];
                    (record.at, record.repeated) = (at, true);
                    self.set_fate(record, SackState::InFlight);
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

    fn set_fate(&mut self, record: &mut Sent, state: SackState) {
        match std::mem::replace(&mut record.state, state) {
            SackState::InFlight => {}
            SackState::Sacked => self.sacked -= record.len(),
            SackState::Lost => self.lost -= record.len(),
        }
        match state {
            SackState::InFlight => {}
            SackState::Sacked => self.sacked += record.len(),
            SackState::Lost => self.lost += record.len(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_fate_for_each_byte() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (arena, mut board) = (&mut Arena::default(), Scoreboard::default());
            let (mut una, mut model) = (Seq(u32::MAX - 300), Vec::<(SackState, u64)>::new());
            for now in 0..200 {
                let end = rng.usize(..=model.len());
                let start = end.saturating_sub(rng.usize(1..30));
                let (from, to, mut delivered) = (una + start as u32, una + end as u32, 0);
                let unsacked = |part: &[(SackState, u64)]| {
                    part.iter()
                        .filter(|byte| byte.0 != SackState::Sacked)
                        .count() as u32
                };
                match rng.u8(..8) {
                    0 => {
                        una += (end - start) as u32;
                        board.acknowledge(arena, una, |record| delivered += record.len());
                        assert_eq!(delivered, unsacked(model.drain(..end - start).as_slice()));
                    }
                    1 | 2 if start < end => {
                        board.sack(arena, from, to, |record| delivered += record.len());
                        assert_eq!(delivered, unsacked(&model[start..end]));
                        model[start..end].fill((SackState::Sacked, 0));
                    }
                    3 => {
                        let limit = rng.u64(..=now);
                        board.mark_lost(arena, |record| Some(record.at < limit));
                        let old = model
                            .iter_mut()
                            .filter(|byte| byte.0 == SackState::InFlight && byte.1 < limit);
                        old.for_each(|byte| byte.0 = SackState::Lost);
                    }
                    4 if start < end => {
                        board.resend(arena, from, to, now);
                        let resent = model[start..end]
                            .iter_mut()
                            .filter(|byte| byte.0 != SackState::Sacked);
                        resent.for_each(|byte| *byte = (SackState::InFlight, now));
                    }
                    _ => {
                        let (nxt, len) = (una + model.len() as u32, rng.u32(1..20));
                        board.push(arena, Sent::new(nxt, nxt + len, now, false), 10);
                        model.extend((0..len).map(|_| (SackState::InFlight, now)));
                    }
                }
                let head = board.head(arena);
                let bytes = arena.iter(head).flat_map(|(_, record)| {
                    let at = if record.state == SackState::Sacked {
                        0
                    } else {
                        record.at
                    };
                    (0..record.len()).map(move |_| (record.state, at))
                });
                assert!(bytes.eq(model.iter().copied()), "seed {seed}");
                let with = |state| {
                    (0..model.len() as u32)
                        .filter(|&at| model[at as usize].0 == state)
                        .collect::<Vec<_>>()
                };
                let (sacked, lost) = (with(SackState::Sacked), with(SackState::Lost));
                assert_eq!(
                    (board.sacked, board.lost),
                    (sacked.len() as u32, lost.len() as u32)
                );
                assert!(
                    sacked
                        .last()
                        .is_none_or(|&last| board.highest_sacked == una + last + 1)
                );
                let stretch = lost.chunk_by(|a, b| a + 1 == *b).next();
                assert_eq!(
                    board.next_lost(arena),
                    stretch.map(|run| (una + run[0], una + run[0] + run.len() as u32))
                );
            }
        }
    }

    #[test]
    fn a_peer_cannot_split_it_without_end() {
        let (arena, mut board) = (&mut Arena::default(), Scoreboard::default());
        board.push(arena, Sent::new(Seq(0), Seq(100_000), 0, false), 1);
        (1..10_000)
            .rev()
            .for_each(|at| board.sack(arena, Seq(2 * at), Seq(2 * at + 1), |_| {}));
        assert_eq!(board.records, MAX_RECORDS);
    }
}
