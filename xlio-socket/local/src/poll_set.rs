//! Finding the streams that have news, without looking at those that have none.
//!
//! An idle stream is *armed*, and its writer signals an inbox. A busy one is *hot*: we look at its
//! ring directly, and the writer does nothing but write.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use slab::Slab;
use xlio_netstack::Readiness;

use crate::Channel;
use crate::link::{Link, POLL_SETS, Signal};
use crate::protocol::Cursors;
use crate::ring::{self, Memory};

const MAX_HOT: usize = 64;
/// Polls without news after which a stream is armed again.
const COOL_AFTER: u32 = 4096;

/// Streams that are polled together, each with an owner of type `T`.
///
/// Each set has inboxes of its own, so threads that poll different sets share no memory.
pub struct PollSet<T> {
    number: usize,
    /// Each with the number of its streams that are in this set.
    links: Vec<(Arc<Link>, usize)>,
    streams: Slab<Entry<T>>,
    hot: Vec<usize>,
    asleep: bool,
}

struct Entry<T> {
    owner: T,
    memory: Memory,
    link: Arc<Link>,
    /// How far the peer had written when we last looked.
    seen: u64,
    /// Polls without news, while it is hot.
    idle: Option<u32>,
}

impl<T> Entry<T> {
    #[inline]
    fn incoming(&self) -> &Cursors {
        &self.memory.cursors[(self.link.side + 1) % 2]
    }

    /// Whether there are new bytes that the owner has not found by itself.
    #[inline]
    fn note(&mut self, written: u64) -> bool {
        std::mem::replace(&mut self.seen, written) != written && written != self.incoming().taken()
    }
}

impl<T> PollSet<T> {
    /// All the sets that one [`StreamSet`](crate::StreamSet) can have.
    pub fn all() -> [Self; POLL_SETS] {
        std::array::from_fn(|number| Self {
            number,
            links: Vec::new(),
            streams: Slab::new(),
            hot: Vec::new(),
            asleep: false,
        })
    }

    /// Reports the news of a channel that is in no other set. It may be ready already.
    pub fn insert(&mut self, channel: &mut Channel, owner: T) {
        let link = &channel.link;
        match self.links.iter_mut().find(|(it, _)| Arc::ptr_eq(it, link)) {
            Some((_, streams)) => *streams += 1,
            None => {
                link.inbox(self.number).set_asleep(self.asleep);
                self.links.push((link.clone(), 1));
            }
        }
        link.expect_stream();
        // Polling does not allocate.
        self.hot.reserve(MAX_HOT - self.hot.len());
        let entry = Entry {
            owner,
            memory: channel.memory.clone(),
            link: link.clone(),
            seen: 0,
            idle: None,
        };
        let signal = Signal {
            poll_set: self.number,
            index: self.streams.vacant_key(),
        };
        entry.memory.signals[link.side].store(signal.to_word(), SeqCst);
        entry.incoming().arm();
        channel.poll_index = self.streams.insert(entry);
    }

    /// Forgets a channel that is in this set.
    pub fn remove(&mut self, channel: &Channel) {
        self.streams.try_remove(channel.poll_index);
        self.hot.retain(|&index| index != channel.poll_index);
        self.links.retain_mut(|(link, streams)| {
            *streams -= usize::from(Arc::ptr_eq(link, &channel.link));
            *streams > 0
        });
    }

    /// Reports what has happened since the last poll. It makes no system call.
    #[inline]
    pub fn poll(&mut self, mut notify: impl FnMut(&T, Readiness)) {
        let (streams, hot, asleep) = (&mut self.streams, &mut self.hot, self.asleep);
        for (link, _) in &self.links {
            let inbox = link.inbox(self.number);
            if inbox.is_empty() || link.is_abused() {
                continue;
            }
            inbox.drain(|index| {
                let Some(entry) = streams
                    .get_mut(index)
                    .filter(|entry| Arc::ptr_eq(&entry.link, link))
                else {
                    return link.charge();
                };
                // A sleeper would never learn of a hot stream's news.
                if entry.idle.is_none() && !asleep && hot.len() < MAX_HOT {
                    entry.idle = Some(0);
                    hot.push(index);
                }
                let written = if entry.idle.is_some() {
                    entry.incoming().written()
                } else {
                    entry.incoming().arm()
                };
                let mut what = Readiness::empty();
                what.set(Readiness::READABLE, entry.note(written));
                what.set(
                    Readiness::WRITABLE,
                    entry.memory.cursors[link.side % 2].take_room(),
                );
                notify(&entry.owner, what);
            });
        }
        let watches_data = hot.len() == 1;
        hot.retain(|&index| {
            let Some(entry) = streams.get_mut(index) else {
                return false;
            };
            if watches_data {
                ring::prefetch(&entry.memory, (entry.link.side + 1) % 2, entry.seen);
            }
            let cools = asleep || entry.idle > Some(COOL_AFTER);
            let written = if cools {
                entry.incoming().arm()
            } else {
                entry.incoming().written()
            };
            entry.idle = entry
                .idle
                .filter(|_| !cools)
                .map(|idle| if written == entry.seen { idle + 1 } else { 0 });
            if entry.note(written) {
                notify(&entry.owner, Readiness::READABLE);
            }
            !cools
        });
    }

    /// Says whether news is to ring the [doorbell](crate::StreamSet::doorbell). Poll before sleeping.
    pub fn set_asleep(&mut self, asleep: bool) {
        self.asleep = asleep;
        (self.links.iter()).for_each(|(link, _)| link.inbox(self.number).set_asleep(asleep));
    }
}
