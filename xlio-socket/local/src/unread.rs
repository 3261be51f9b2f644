//! Invitations that their receivers have not read.
//!
//! Linux counts descriptors in transit against their sender's user, who cannot take them back. Past
//! `RLIMIT_NOFILE`, none of that user's `SCM_RIGHTS` works. So each peer may leave only a few unread. After
//! that it has to do the inviting, at its own user's cost.
//!
//! Processes that are related by `fork` keep one count, since a server may start one for each connection.
//! Nobody sees an invitation read after its sender has ended. So a count that is used up starts again
//! if the user turns out to have few descriptors in transit.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use xlio_host::{PrivateFd, clock};
use xlio_shm::{Mapping, PeerSocket, in_transit, unix};

use crate::Obstacle;

pub(crate) const MOST_FOR_ONE: usize = 32;
const MOST_FOR_ALL: usize = 128;
/// Seconds for which an invitation counts after its sender has ended.
const AFTER_EXIT: u64 = 3600;

/// A word for each invitation: its tenant in the high half, and until when it counts in the low half.
static TABLE: LazyLock<Option<Mapping>> =
    LazyLock::new(|| Mapping::shared_anonymous(MOST_FOR_ALL * size_of::<u64>()).ok());

/// Whom an invitation is charged to: a user id. `None` is for
/// our own user, who could use up the count without our help.
pub(crate) type Tenant = Option<u32>;

/// This process's unread invitations.
pub(crate) struct Unread(Vec<Sent>);

struct Sent {
    socket: Arc<PeerSocket<PrivateFd>>,
    word: &'static AtomicU64,
    /// What we last wrote there. If it holds anything else, the word is no longer ours.
    value: u64,
}

impl Default for Unread {
    fn default() -> Self {
        // It has to be there before the first `fork`.
        LazyLock::force(&TABLE);
        Self(Vec::new())
    }
}

impl Unread {
    /// Whether `tenant` may be sent one more, with room left for the program's own descriptors.
    pub(crate) fn check_room(&mut self, tenant: Tenant) -> Result<(), Obstacle> {
        self.forget_read();
        if tenant.is_some_and(is_used_up) {
            if !in_transit::are_at_most(MOST_FOR_ONE as u64 - 1) {
                return Err(Obstacle::UnreadInvitations);
            }
            words().for_each(|word| word.store(0, SeqCst));
        }
        in_transit::has_room()
            .then_some(())
            .ok_or(Obstacle::FilesInTransit)
    }

    /// Counts the invitation that is about to be sent on `socket`.
    pub(crate) fn add(
        &mut self,
        tenant: Tenant,
        socket: &Arc<PeerSocket<PrivateFd>>,
    ) -> Result<(), Obstacle> {
        let Some(tenant) = tenant else { return Ok(()) };
        let now = now();
        let value = renewed(u64::from(tenant) << 32, now);
        let claim = |word| (!counts(word, now)).then_some(value);
        let word = words().find(|it| it.fetch_update(SeqCst, SeqCst, claim).is_ok());
        self.0.push(Sent {
            socket: socket.clone(),
            word: word.ok_or(Obstacle::UnreadInvitations)?,
            value,
        });
        Ok(())
    }

    /// Stops counting those that have been read, or whose receiver has closed its socket.
    pub(crate) fn forget_read(&mut self) {
        self.0.retain_mut(|sent| {
            let next = match unix::is_read(&sent.socket) {
                true => 0,
                false => renewed(sent.value, now()),
            };
            let last = std::mem::replace(&mut sent.value, next);
            (sent.word.compare_exchange(last, next, SeqCst, SeqCst)).is_ok() && next != 0
        });
    }
}

fn is_used_up(tenant: u32) -> bool {
    let now = now();
    let counted = || (words().map(|it| it.load(SeqCst))).filter(|&it| counts(it, now));
    let theirs = counted().filter(|word| word >> 32 == tenant.into());
    theirs.count() >= MOST_FOR_ONE || counted().count() == words().count()
}

fn words() -> impl Iterator<Item = &'static AtomicU64> {
    let word = |index| Some(TABLE.as_ref()?.field(index * size_of::<u64>()));
    (0..MOST_FOR_ALL).map_while(word)
}

fn now() -> u64 {
    clock::now().as_nanos() / 1_000_000_000
}

fn counts(word: u64, now: u64) -> bool {
    word & u64::from(u32::MAX) > now
}

fn renewed(word: u64, now: u64) -> u64 {
    word >> 32 << 32 | (now + AFTER_EXIT)
}
