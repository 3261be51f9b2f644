//! The ends of records (`MSG_EOR`), which no segment crosses, also when it is sent again.

use xlio_ring::Ring;

use super::Connection;
use crate::env::Env;
use crate::wire::Seq;

/// Each segment looks through them, so further records may share segments.
const MAX_ENDS: usize = 256;

impl Connection {
    /// What has been written so far ends a record.
    pub fn end_record(&mut self, env: &mut Env<impl Ring>) {
        let (ends, end) = (
            &mut self.snd.record_ends,
            self.snd.una + self.snd.queue.len(),
        );
        let is_new = !self.snd.queue.is_empty() && env.record_ends.get(ends.tail) != Some(&end);
        if is_new && env.record_ends.iter(ends.head).count() < MAX_ENDS {
            env.record_ends.push(ends, end);
            (self.snd.more, self.snd.unpushed) = (false, false);
            self.clear_prediction();
            self.schedule(env);
        }
    }

    /// How far it is from `seq` to the next end.
    #[inline(always)]
    pub(super) fn rest_of_record(&self, env: &Env<impl Ring>, seq: Seq) -> Option<u32> {
        let mut ends = env.record_ends.iter(self.snd.record_ends.head);
        ends.find(|&(_, &end)| end > seq).map(|(_, &end)| end - seq)
    }

    /// Forgets the ends that are no longer inside the send queue.
    #[inline(always)]
    pub(super) fn pass_records(&mut self, env: &mut Env<impl Ring>) {
        while let Some(&end) = env.record_ends.get(self.snd.record_ends.head)
            && (end <= self.snd.una || self.snd.queue.is_empty())
        {
            env.record_ends.pop(&mut self.snd.record_ends);
        }
    }
}
