//! Finding out which one-shot entries have fired in the kernel.
//!
//! Erlang leaves a busy socket's entry so, and waits for the socket in another set. Only the set's
//! `fdinfo` says that, for all of its entries at once.

use std::collections::BTreeSet;
use std::os::fd::RawFd;
use std::time::Instant;

use xlio_host::clock;
use xlio_host::sync::lock;

use super::Set;

/// The next reading waits this many times as long as the last one took.
const PAUSE_FACTOR: u32 = 100;

impl Set {
    /// Tells each entry that the kernel has disarmed, unless that was asked a moment ago.
    pub(super) fn find_fired(&self) {
        let mut next = lock(&self.next_reading);
        if next.is_some_and(|next| Instant::now() < next) {
            return;
        }
        let ((), cost) = clock::cost_of(|| {
            // These come first, so that what is found does not count for a later arming.
            let members = self.members().into_iter().map(|it| (it.armings(), it));
            let members: Vec<_> = members.collect();
            let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", self.descriptor()));
            let fired: BTreeSet<_> = info
                .unwrap_or_default()
                .lines()
                .filter_map(disarmed)
                .collect();
            for (armings, interest) in members {
                if fired.contains(&interest.key()) {
                    interest.has_fired_after(armings);
                }
            }
        });
        *next = Some(Instant::now() + cost * PAUSE_FACTOR);
    }
}

/// The descriptor and the data in `tfd: 19 events: 40000000 data: 13 ...`, if only flags are left of its events.
fn disarmed(line: &str) -> Option<(RawFd, u64)> {
    let mut values = line.strip_prefix("tfd:")?.split_whitespace().step_by(2);
    let (fd, events, data) = (values.next()?, values.next()?, values.next()?);
    let is_disarmed = u32::from_str_radix(events, 16).ok()? & libc::EPOLLERR as u32 == 0;
    is_disarmed.then_some((fd.parse().ok()?, u64::from_str_radix(data, 16).ok()?))
}
