//! One process's streams and links, and what they hear through the kernel.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::process::{Resource, getrlimit};
use slab::Slab;
use xlio_host::{PrivateFd, Shadow};
use xlio_shm::Inspector;

use crate::daemon::Daemon;
use crate::link::{Inboxes, Link, SLOTS};
use crate::offer::Offers;
use crate::unread::Unread;
use crate::wait_budget::WaitBudget;
use crate::{Channel, Obstacle};

/// Processes that one process shares memory with. Each costs two descriptors, and a load in each poll.
const MAX_LINKS: usize = 4096;
/// Marks a link among the housekeeping set's events, which are otherwise slots.
const LINK: u64 = 1 << 63;

/// The streams of one process, each with an owner of type `T`.
pub struct StreamSet<T> {
    pub(crate) links: Vec<Arc<Link>>,
    pub(crate) offers: Offers,
    pub(crate) unread: Unread,
    pub(crate) daemon: Option<Daemon>,
    pub(crate) wait_budget: Arc<WaitBudget>,
    pub(crate) inspector: Inspector,
    streams: Slab<Entry<T>>,
    sets: Option<Sets>,
}

/// Two epoll sets, made with the first link.
struct Sets {
    doorbells: PrivateFd,
    housekeeping: PrivateFd,
}

struct Entry<T> {
    owner: T,
    link: Arc<Link>,
}

impl<T> Default for StreamSet<T> {
    fn default() -> Self {
        Self {
            links: Vec::new(),
            offers: Offers::default(),
            unread: Unread::default(),
            daemon: None,
            wait_budget: Arc::default(),
            inspector: Inspector::default(),
            streams: Slab::new(),
            sets: None,
        }
    }
}

impl<T> StreamSet<T> {
    pub(crate) fn add_link(&mut self, link: Link) -> Result<Arc<Link>, Obstacle> {
        if self.links.len() >= MAX_LINKS {
            self.prune();
        }
        if self.links.len() >= MAX_LINKS {
            return Err(Obstacle::Peers(MAX_LINKS));
        }
        let sets = match &mut self.sets {
            Some(sets) => sets,
            empty => {
                let set = || PrivateFd::copy_of(epoll::create(CreateFlags::CLOEXEC)?);
                empty.insert(Sets {
                    doorbells: set()?,
                    housekeeping: set()?,
                })
            }
        };
        let link = Arc::new(link);
        let data = EventData::new_u64(LINK | Arc::as_ptr(&link) as u64);
        epoll::add(
            &sets.doorbells,
            &link.doorbell,
            data,
            EventFlags::IN | EventFlags::ET,
        )?;
        epoll::add(
            &sets.housekeeping,
            &link.control,
            data,
            EventFlags::IN | EventFlags::ET,
        )?;
        self.links.push(link.clone());
        Ok(link)
    }

    /// Whether one more stream would take too much of a limited address space from the program.
    pub fn is_short_of_address_space(&self) -> bool {
        const SHARE: u64 = 32;
        let mapped = (self.streams.len() + 1) * 2 * crate::ring::CAPACITY
            + self.links.len() * size_of::<Inboxes>();
        getrlimit(Resource::As)
            .current
            .is_some_and(|limit| mapped as u64 > limit / SHARE)
    }

    /// Drops the links that carry no stream.
    pub fn prune(&mut self) {
        self.unread.forget_read();
        self.links.retain(|link| Arc::strong_count(link) > 1);
    }

    /// Starts to use a channel that is in a [`PollSet`](crate::PollSet). `accepted` says whether `shadow` came from `accept`.
    pub fn attach(
        &mut self,
        channel: &mut Channel,
        shadow: Shadow<'_>,
        accepted: bool,
        owner: T,
    ) -> io::Result<()> {
        let slot = self.streams.vacant_key();
        let sets = self.sets.as_ref().filter(|_| slot < SLOTS).ok_or_else(|| {
            io::Error::other(format!(
                "the process already has {SLOTS} same-host streams: spread them over more processes"
            ))
        })?;
        let (data, flags) = (
            EventData::new_u64(slot as u64),
            EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET,
        );
        epoll::add(&sets.housekeeping, shadow, data, flags)
            .or_else(|_| epoll::modify(&sets.housekeeping, shadow, data, flags))?;
        channel
            .attach(shadow, slot, accepted)
            .inspect_err(|_| _ = epoll::delete(&sets.housekeeping, shadow))?;
        let link = channel.link.clone();
        self.streams.insert(Entry { owner, link });
        Ok(())
    }

    /// Forgets an attached channel.
    pub fn detach(&mut self, channel: &Channel, shadow: Option<Shadow<'_>>) {
        // The process may be about to end.
        self.unread.forget_read();
        self.streams.try_remove(channel.slot);
        if let (Some(sets), Some(shadow)) = (&self.sets, shadow) {
            let _ = epoll::delete(&sets.housekeeping, shadow);
        }
    }

    /// The owners of all attached channels.
    pub fn owners(&self) -> impl ExactSizeIterator<Item = &T> {
        self.streams.iter().map(|(_, entry)| &entry.owner)
    }

    /// Polls readable when a sleeper should call [`drain_doorbell`](Self::drain_doorbell) and poll.
    pub fn doorbell(&self) -> Option<RawFd> {
        self.sets
            .as_ref()
            .map(|sets| sets.doorbells.as_fd().as_raw_fd())
    }

    /// Reads the wake-ups that have arrived. Follow with [`set_asleep`](crate::PollSet::set_asleep).
    pub fn drain_doorbell(&self) {
        let Some(sets) = &self.sets else { return };
        events(&sets.doorbells, |data| {
            (self.link(data).into_iter()).for_each(|link| link.drain_doorbell());
        });
    }

    /// Polls readable when [`housekeeping`](Self::housekeeping) has something to report.
    pub fn housekeeping_fd(&self) -> Option<RawFd> {
        self.sets
            .as_ref()
            .map(|sets| sets.housekeeping.as_fd().as_raw_fd())
    }

    /// Reports the streams that need [`Channel::attend`]: their peer or their shadow has news.
    pub fn housekeeping(&self, mut attend: impl FnMut(&T)) {
        let Some(sets) = &self.sets else { return };
        events(&sets.housekeeping, |data| {
            let Some(link) = self.link(data) else {
                return self
                    .streams
                    .get(data as usize)
                    .into_iter()
                    .for_each(|entry| attend(&entry.owner));
            };
            let on_link = |entry: &&Entry<T>| Arc::ptr_eq(&entry.link, link);
            let announced = std::iter::from_fn(|| link.receive(&link.control));
            (announced.inspect(|_| link.charge()))
                .take_while(|_| !link.is_abused())
                .filter_map(|slot| self.streams.get(slot).filter(on_link))
                .for_each(|entry| attend(&entry.owner));
            if link.is_broken() {
                self.streams
                    .iter()
                    .map(|(_, entry)| entry)
                    .filter(on_link)
                    .for_each(|entry| attend(&entry.owner));
            }
        });
    }

    /// Call twice a second. If it is true, ask each channel for its [revocation](Channel::revocation).
    pub fn follow_daemon(&self) -> bool {
        !self.streams.is_empty() && self.daemon.as_ref().is_some_and(Daemon::follow)
    }

    fn link(&self, data: u64) -> Option<&Arc<Link>> {
        (data & LINK != 0).then(|| {
            self.links
                .iter()
                .find(|link| LINK | Arc::as_ptr(link) as u64 == data)
        })?
    }
}

fn events(set: &PrivateFd, mut each: impl FnMut(u64)) {
    let mut space = [MaybeUninit::uninit(); 64];
    if let Ok((events, _)) = epoll::wait(set, &mut space, Some(&Timespec::default())) {
        events.iter().for_each(|event| each({ event.data }.u64()));
    }
}
