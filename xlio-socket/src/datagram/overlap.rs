//! Giving the shadow back a flow of which a ring gets copies.
//!
//! A ring and the shadow's filter cannot be changed at one instant. So that no datagram falls between
//! them, both take a flow for a moment, and the ring's copies of what the shadow has are then dropped.
//!
//! Linux shows a datagram to the ring first. Some time later the shadow either queues it or counts it as
//! a drop. So the ring's count less the shadow's drops says how many copies to wait for, and their
//! bytes say which they are. Bytes alone would prove nothing, since senders repeat themselves.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use libc::{SO_PEEK_OFF, SOL_SOCKET};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, recvfrom};
use xlio_host::{Shadow, canonical};

use super::attachment::Unread;

/// How long a datagram may take from the ring to the shadow. One that the kernel drops on the way never comes.
const MAX_WAIT: Duration = Duration::from_millis(10);
/// So many later datagrams end a wait too, since the shadow's buffer must not fill.
const MAX_LATER: usize = 32;
/// Looks that leave a processor time to take a datagram from the ring to the shadow, unless it stalls.
const MIN_LOOKS: u32 = 8;
/// No wait ends sooner, since this thread may be the one that stalled while the time or the datagrams passed.
const LOOKS_BEFORE_LIMIT: u32 = 32;
/// Datagrams in one look. Each peek walks the queue from its start.
const MAX_PEEKED: usize = 1024;
const PEEK: RecvFlags = RecvFlags::PEEK.union(RecvFlags::DONTWAIT);

/// One change of the flows that a shadow's filter drops.
pub(super) struct Overlap<'a> {
    shadow: Shadow<'a>,
    /// What the engines have given up, oldest first.
    unread: Vec<Unread>,
    /// How many of those the shadow had dropped before the change.
    settled: usize,
    /// The shadow's count of drops if it had dropped every copy, but for those in `unread`.
    expected_drops: u32,
    arrivals: Option<Arrivals<'a>>,
}

impl<'a> Overlap<'a> {
    /// Call before the change. It waits until the filter has dropped the copies of what the program has read.
    ///
    /// `empty_engines` appends their unread datagrams.
    pub(super) fn begin(
        shadow: Shadow<'a>,
        expected_drops: u32,
        mut empty_engines: impl FnMut(&mut Vec<Unread>),
    ) -> Self {
        let mut overlap = Self {
            shadow,
            unread: Vec::new(),
            settled: 0,
            expected_drops,
            arrivals: None,
        };
        let mut fewest = overlap.undropped(&mut empty_engines);
        overlap.settled = overlap.unread.len();
        let mut limit = Limit::new(overlap.unread.len());
        while fewest > 0 && !limit.is_reached(overlap.unread.len()) {
            let undropped = overlap.undropped(&mut empty_engines);
            if undropped <= fewest {
                (fewest, overlap.settled) = (undropped, overlap.unread.len());
            }
        }
        // What remains are datagrams that only one of the two has counted.
        overlap.expected_drops = expected_drops.wrapping_sub(fewest as u32);
        overlap.arrivals = Arrivals::from_now(shadow);
        overlap
    }

    /// How many of the ring's datagrams the shadow has queued, or has yet to see.
    fn undropped(&mut self, empty_engines: &mut impl FnMut(&mut Vec<Unread>)) -> i32 {
        // In this order, every drop that is counted is of a datagram that is counted.
        let drops = self.shadow.drops();
        empty_engines(&mut self.unread);
        let copied = self.unread.iter().filter(|it| it.is_copied).count() as u32;
        self.expected_drops.wrapping_add(copied).wrapping_sub(drops) as i32
    }

    /// Call after the change. Gives the unread datagrams that the shadow lacks, and the drops to expect.
    ///
    /// While a ring `is_listening`, one datagram or another may always be on its way to the shadow.
    pub(super) fn end(
        mut self,
        is_listening: bool,
        mut empty_engines: impl FnMut(&mut Vec<Unread>),
    ) -> (Vec<Unread>, u32) {
        let mut fewest = self.undropped(&mut empty_engines);
        let Some(mut arrivals) = self.arrivals.take().filter(|_| fewest > 0) else {
            return (self.unread, self.expected_drops);
        };
        // Whatever comes later meets the new filter.
        let doubtful = self.settled..self.unread.len();
        arrivals.peek();
        fewest = fewest.min(self.undropped(&mut empty_engines));
        let mut limit = Limit::new(self.unread.len() + arrivals.count);
        let mut copies = loop {
            let copies = arrivals.find_in(&self.unread[doubtful.clone()]);
            // A datagram on its way may look like one that came after the ring stopped listening.
            let is_certain = !is_listening || (limit.looks >= MIN_LOOKS && !arrivals.has_repeats());
            if fewest <= 0
                || (is_certain && copies.len() >= fewest as usize)
                || limit.is_reached(self.unread.len() + arrivals.count)
            {
                break copies;
            }
            // In this order, a drop is counted before a later datagram can be taken for the dropped one.
            arrivals.peek();
            fewest = fewest.min(self.undropped(&mut empty_engines));
        };
        copies.truncate(fewest.max(0) as usize);
        for index in copies.into_iter().rev() {
            self.unread.remove(doubtful.start + index);
        }
        (self.unread, self.expected_drops)
    }
}

/// When a wait for the shadow ends.
struct Limit {
    deadline: Instant,
    datagrams: usize,
    looks: u32,
}

impl Limit {
    fn new(datagrams: usize) -> Self {
        Self {
            deadline: Instant::now() + MAX_WAIT,
            datagrams: datagrams + MAX_LATER,
            looks: 0,
        }
    }

    /// Call once for each look.
    fn is_reached(&mut self, datagrams: usize) -> bool {
        self.looks += 1;
        self.looks >= LOOKS_BEFORE_LIMIT
            && (datagrams >= self.datagrams || Instant::now() >= self.deadline)
    }
}

/// A sender's address and port, and a payload.
type Content = (IpAddr, u16, Vec<u8>);

fn content(sender: SocketAddr, payload: &[u8]) -> Content {
    (sender.ip(), sender.port(), payload.to_vec())
}

/// Shows each datagram in the shadow's queue, with its sender, unless the shadow has an error.
pub(super) fn peek_all(shadow: Shadow<'_>, mut show: impl FnMut(SocketAddr, &[u8])) {
    let mut arrivals = Arrivals::new(shadow);
    if arrivals.seek(0) {
        while arrivals.peek() == MAX_PEEKED {}
    }
    for ((ip, port, payload), &times) in &arrivals.contents {
        (0..times).for_each(|_| show((*ip, *port).into(), payload));
    }
}

/// The datagrams that have come to a shadow since some moment, which stay there.
struct Arrivals<'a> {
    shadow: Shadow<'a>,
    /// How often each has come.
    contents: BTreeMap<Content, usize>,
    count: usize,
}

impl<'a> Arrivals<'a> {
    fn new(shadow: Shadow<'a>) -> Self {
        Self {
            shadow,
            contents: BTreeMap::new(),
            count: 0,
        }
    }

    /// `None` if the shadow has an error, which a peek would take from the program.
    fn from_now(shadow: Shadow<'a>) -> Option<Self> {
        let mut arrivals = Self::new(shadow);
        if !arrivals.has_datagrams()? {
            return arrivals.seek(0).then_some(arrivals);
        }
        // Linux does not say how many bytes there are, so a binary search finds the last.
        let last = (0..30).rev().fold(0, |known, bit| {
            let offset = known | 1 << bit;
            let is_there = arrivals.seek(offset) && recvfrom(shadow, &mut [0; 1], PEEK).is_ok();
            if is_there { offset } else { known }
        });
        arrivals.seek(last);
        arrivals.peek();
        arrivals.contents.clear();
        arrivals.count = 0;
        Some(arrivals)
    }

    fn has_datagrams(&self) -> Option<bool> {
        let mut set = [PollFd::new(&self.shadow, PollFlags::IN)];
        poll(&mut set, Some(&Timespec::default())).ok()?;
        let events = set[0].revents();
        (!events.contains(PollFlags::ERR)).then(|| events.contains(PollFlags::IN))
    }

    fn seek(&self, offset: i32) -> bool {
        self.shadow.set(SOL_SOCKET, SO_PEEK_OFF, &offset).is_ok()
    }

    /// Adds those that have come since the last call, and says how many.
    fn peek(&mut self) -> usize {
        if self.has_datagrams() != Some(true) {
            return 0;
        }
        let before = self.count;
        let mut buffer = vec![0; 1 << 16];
        let peek = || {
            let (len, _, sender) = recvfrom(self.shadow, &mut buffer[..], PEEK).ok()?;
            Some(content(canonical(sender?.try_into().ok()?), &buffer[..len]))
        };
        for content in std::iter::from_fn(peek).take(MAX_PEEKED) {
            *self.contents.entry(content).or_default() += 1;
            self.count += 1;
        }
        self.count - before
    }

    fn has_repeats(&self) -> bool {
        self.contents.len() < self.count
    }

    /// The positions of those that look like an arrival. Each arrival answers for one.
    fn find_in(&self, unread: &[Unread]) -> Vec<usize> {
        let mut unused = BTreeMap::from_iter(self.contents.iter().map(|(it, &times)| (it, times)));
        let mut has_come = |it: &Unread| {
            let times = unused.get_mut(&content(it.datagram.source, &it.payload));
            times.filter(|times| **times > 0).map(|times| *times -= 1)
        };
        (0..unread.len())
            .filter(|&index| unread[index].is_copied && has_come(&unread[index]).is_some())
            .collect()
    }
}

impl Drop for Arrivals<'_> {
    fn drop(&mut self) {
        self.seek(-1);
    }
}
