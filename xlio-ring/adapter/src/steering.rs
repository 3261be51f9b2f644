//! The flow table.

use std::collections::{BTreeMap, HashMap};

use crate::packet::Parsed;

/// `struct key` of the shim: the fields that a rule can look at.
pub const KEY: usize = 49;
type Key = [u8; KEY];

#[derive(Clone, Copy)]
pub struct Rule {
    pub priority: u64,
    /// Whether the frame goes no further.
    pub takes: bool,
    pub value: Key,
    pub mask: Key,
}

impl Rule {
    /// Whether it is for the Ethernet address of zeros, which no frame has.
    pub fn matches_nothing(&self) -> bool {
        self.value[..6] == [0; 6]
    }

    pub fn is_for_icmp(&self) -> bool {
        matches!(self.value[11], 1 | 58)
    }
}

/// A context, its receive queue, the tag, and the hash.
pub type Destination = (u32, u32, u32, Hash);

/// Which fields to hash, as verbs has them, and the key.
pub type Hash = (u8, [u8; 40]);

/// Toeplitz. A packet of another kind than the fields are for gives 0.
pub fn hash((fields, key): Hash, frame: &[u8], parsed: &Parsed) -> u32 {
    let kind = if parsed.ipv6 { 0x0c } else { 0x03 }
        | if parsed.protocol == crate::packet::TCP {
            0x30
        } else {
            0xc0
        };
    let Some(ports) = parsed.transport.filter(|_| kind == fields) else {
        return 0;
    };
    let input = [parsed.addresses(frame), &frame[ports..ports + 4]].concat();
    let bit = |bytes: &[u8], at: usize| u32::from(bytes[at / 8] >> (7 - at % 8) & 1);
    let window = |at| (at..at + 32).fold(0, |window, at| window << 1 | bit(&key, at));
    (0..8 * input.len())
        .filter(|&at| bit(&input, at) == 1)
        .fold(0, |hash, at| hash ^ window(at))
}

/// By priority, with the rules that copy first as in Linux, and then by mask.
#[derive(Default)]
pub struct Table(BTreeMap<(u64, bool, Key), HashMap<Key, Vec<Destination>>>);

impl Table {
    /// Equal rules share an entry, which has one tag.
    pub fn add(&mut self, rule: &Rule, destination: Destination) -> Result<(), i32> {
        if masked(&rule.value, &rule.mask) != rule.value {
            return Err(libc::EINVAL);
        }
        let entry = self
            .0
            .entry((rule.priority, rule.takes, rule.mask))
            .or_default()
            .entry(rule.value)
            .or_default();
        if entry
            .iter()
            .any(|other| other.2 != destination.2 || *other == destination)
        {
            return Err(libc::EEXIST);
        }
        entry.push(destination);
        Ok(())
    }

    pub fn remove(&mut self, rule: &Rule, destination: Destination) {
        if let Some(group) = self.0.get_mut(&(rule.priority, rule.takes, rule.mask))
            && let Some(entry) = group.get_mut(&rule.value)
        {
            entry.retain(|other| *other != destination);
            if entry.is_empty() {
                group.remove(&rule.value);
            }
        }
    }

    /// Whether the flow table for `rule` exists. Linux keeps one only while it has rules.
    pub fn has_table_for(&self, rule: &Rule) -> bool {
        (self.0.iter()).any(|(&(priority, takes, _), group)| {
            (priority, takes) == (rule.priority, rule.takes) && !group.is_empty()
        })
    }

    /// Where a frame goes, and whether the kernel gets it too.
    pub fn look_up(&self, frame: &[u8], parsed: &Parsed) -> (Vec<Destination>, bool) {
        let mut key = [0; KEY];
        key[..6].copy_from_slice(&frame[..6]);
        // Linux sets `cvlan_tag` in a rule that names a VLAN, so an 802.1ad tag never matches one.
        if frame[12..14] == [0x81, 0] {
            key[6..9].copy_from_slice(&[1, frame[14], frame[15]]);
        }
        key[9..11].copy_from_slice(&frame[parsed.network - 2..parsed.network]);
        key[11] = parsed.protocol;
        let addresses = parsed.addresses(frame);
        for (at, address) in [12, 28]
            .into_iter()
            .zip(addresses.chunks(addresses.len() / 2))
        {
            key[at..at + address.len()].copy_from_slice(address);
        }
        if let Some(at) = parsed.transport {
            key[44..].copy_from_slice(&[1, frame[at + 2], frame[at + 3], frame[at], frame[at + 1]]);
        }
        let mut found = Vec::new();
        for ((_, takes, mask), group) in &self.0 {
            let hits = group
                .get(&masked(&key, mask))
                .map_or(&[][..], Vec::as_slice);
            found.extend(hits);
            if *takes && !hits.is_empty() {
                return (found, false);
            }
        }
        (found, true)
    }
}

fn masked(key: &Key, mask: &Key) -> Key {
    std::array::from_fn(|at| key[at] & mask[at])
}
