//! A ring's copies of datagrams that the shadow may have too, and which of them the program has read there.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use xlio_netstack::Datagram;

use super::attachment::Unread;

/// What the stack charges a datagram besides its bytes. Linux charges more.
const OVERHEAD: usize = 128;
/// Matched copies that are kept: as many as Linux takes from a device's queue at a time.
const MAX_MATCHED: usize = 64;

/// A sender, a payload, and the copy's place in the ring's order.
type Key = (SocketAddr, Vec<u8>, u64);

/// What a read from the shadow has shown of a datagram.
#[derive(Clone, Copy)]
pub(super) struct Read<'a> {
    pub(super) source: SocketAddr,
    pub(super) bytes: &'a [u8],
    /// It had more bytes than these.
    pub(super) is_truncated: bool,
    /// It may be several, which `UDP_GRO` has joined.
    pub(super) may_be_joined: bool,
}

/// Copies that can be found by what a read shows, each with the index of its interface.
#[derive(Default)]
struct ByContent(BTreeMap<Key, (Datagram, u32)>);

impl ByContent {
    /// Removes those that look like `read`, the oldest among equals.
    fn remove(&mut self, read: Read<'_>) -> Vec<(u64, Unread)> {
        let (mut found, mut rest) = (Vec::new(), read.bytes);
        while let Some(key) = self.find(read, rest)
            && let Some(entry) = self.0.remove_entry(&key)
        {
            found.push(numbered(entry));
            rest = rest.get(key.1.len()..).unwrap_or_default();
            if rest.is_empty() {
                break;
            }
        }
        found
    }

    fn find(&self, read: Read<'_>, bytes: &[u8]) -> Option<Key> {
        let first = (read.source, bytes.to_vec(), 0);
        let is_whole = |it: &&Key| it.1 == bytes || read.is_truncated && it.1.starts_with(bytes);
        let is_segment = |it: &&Key| read.may_be_joined && bytes.starts_with(&it.1);
        let is_from_source = |it: &&Key| it.0 == read.source;
        let next = self.0.range(&first..).next().map(|it| it.0);
        let previous = || self.0.range(..&first).next_back().map(|it| it.0);
        (next.filter(is_from_source).filter(is_whole))
            .or_else(|| previous().filter(is_from_source).filter(is_segment))
            .cloned()
    }
}

fn numbered(entry: (Key, (Datagram, u32))) -> (u64, Unread) {
    let ((_, payload, number), (datagram, interface)) = entry;
    let unread = Unread {
        datagram,
        payload,
        interface,
        is_copied: true,
    };
    (number, unread)
}

#[derive(Default)]
pub(super) struct Copies {
    unmatched: ByContent,
    /// The latest of those that a read has matched, by their place in the ring's order.
    matched: BTreeMap<u64, Unread>,
    released: ByContent,
    count: u64,
    /// What `unmatched` would take of the socket's buffer.
    charged: usize,
}

impl Copies {
    /// Adds the ring's next copy. If those before it exceed the socket's `buffer`, they are forgotten: the
    /// shadow has either queued their originals or overflowed.
    pub(super) fn add(&mut self, copy: Unread, buffer: u32) {
        if self.charged > buffer as usize {
            (self.unmatched, self.charged) = Default::default();
        }
        self.charged += copy.payload.len() + OVERHEAD;
        self.count += 1;
        let key = (copy.datagram.source, copy.payload, self.count);
        (self.unmatched.0).insert(key, (copy.datagram, copy.interface));
    }

    /// Keeps only those for which `is_wanted` holds, given a datagram and its interface.
    pub(super) fn retain(&mut self, is_wanted: impl Fn(&Datagram, u32) -> bool) {
        self.unmatched.0.retain(|_, it| is_wanted(&it.0, it.1));
        (self.matched).retain(|_, it| is_wanted(&it.datagram, it.interface));
        let lengths = self.unmatched.0.keys().map(|key| key.1.len() + OVERHEAD);
        self.charged = lengths.sum();
    }

    /// Notes that the program has had a datagram from the shadow, and says whether its copy was here.
    pub(super) fn match_read(&mut self, read: Read<'_>) -> bool {
        let found = self.unmatched.remove(read);
        let is_found = !found.is_empty();
        for (number, copy) in found {
            self.charged -= copy.payload.len() + OVERHEAD;
            self.matched.insert(number, copy);
            if self.matched.len() > MAX_MATCHED {
                self.matched.pop_first();
            }
        }
        is_found
    }

    pub(super) fn has_unmatched(&self) -> bool {
        !self.unmatched.0.is_empty()
    }

    pub(super) fn has_matched(&self) -> bool {
        !self.matched.is_empty()
    }

    pub(super) fn has_released(&self) -> bool {
        !self.released.0.is_empty()
    }

    /// Gives up those that no read has matched, oldest first, and remembers them.
    pub(super) fn release(&mut self) -> Vec<Unread> {
        self.charged = 0;
        let ordered = BTreeMap::from_iter(self.unmatched.0.clone().into_iter().map(numbered));
        self.released.0.append(&mut self.unmatched.0);
        ordered.into_values().collect()
    }

    /// Forgets the released copies that look like `read`, and says how many there were.
    pub(super) fn match_released(&mut self, read: Read<'_>) -> usize {
        self.released.remove(read).len()
    }

    /// The last `count` of those that reads have matched, oldest first.
    pub(super) fn into_last_matched(self, count: usize) -> Vec<Unread> {
        let earlier = self.matched.len().saturating_sub(count);
        self.matched.into_values().skip(earlier).collect()
    }
}
