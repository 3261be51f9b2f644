//! Steering rules, and making them away from the caller's thread.
//!
//! The firmware takes long over a rule, and a rule that takes a connection's frames must appear
//! just when the caller takes over the connection. So a flow can be *prepared*: [`SteeringUpdates`] make a
//! rule that only copies its frames, steering it is then free, and they later replace the
//! rule with one that takes them. Where the frames may go to either place until then, as datagrams
//! may, or have yet to begin, the flow is steered *soon*: [`SteeringUpdates`] make its only rule.
//!
//! A [delegate](super::delegation) makes rules only for flows that are steered, so nothing is
//! prepared then. Steering makes a rule that copies until the ring has received a frame.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, mem};

use xlio_verbs::raw::Packets;

use super::firmware::{Installed, Installer};
use super::keys::permit;
use super::target::Target;
use crate::linux::steering::key::Key;
use crate::linux::steering::{flow_map::MAX_FLOWS, is_shared};
use crate::{Flow, SteeringUpdates, Transport};

/// How long a prepared flow waits to be steered, and a refused rule to be asked for again.
const PREPARED_LIFETIME: Duration = Duration::from_secs(10);
/// Most rules that one round of updates makes, so that its thread gets to its other work.
const ROUND: usize = 32;

struct Entry {
    /// Times steered. 0 while it is only prepared.
    users: u32,
    /// For the rule that takes.
    tag: u32,
    /// One for each port, or none yet.
    rules: Vec<Installed>,
    takes: bool,
    /// The updates could not make its rule.
    refused: bool,
    since: Instant,
}

impl Entry {
    fn copies_datagrams(&self, target: &Target) -> bool {
        matches!(target.packets, Packets::Udp(_)) && !self.rules.is_empty() && !self.takes
    }
}

#[derive(Default)]
struct Table {
    entries: BTreeMap<Target, Entry>,
    /// Targets that want a rule that copies, and then one that takes.
    to_copy: VecDeque<Target>,
    to_take: VecDeque<Target>,
    /// Targets that are steered and have no rule.
    to_make: VecDeque<Target>,
    /// Until the ring has received something, the kernel keeps its copies, in case it cannot receive.
    proven: bool,
    /// Whether UDP flows are copied only to get that proof.
    probes: bool,
    /// Rules that the updates are making now. One of them may yet start to copy.
    under_way: Vec<Target>,
    /// Whether a refusal has been logged.
    warned: bool,
    last_tag: u32,
}

impl Table {
    fn warn(&mut self, error: &io::Error) {
        if !mem::replace(&mut self.warned, true) {
            tracing::warn!("the adapter refused a steering rule: {error}");
        }
    }

    fn target(&self, flow: &Flow) -> Target {
        let exact = Target::exactly(flow);
        // A group's later fragments have no ports, so all of its packets are copied.
        let is_group = flow.transport == Transport::Udp
            && !self.entries.contains_key(&exact)
            && is_shared(exact.local);
        if is_group {
            Target::whole(flow, Packets::All)
        } else {
            exact
        }
    }

    fn entry(&mut self, target: Target) -> io::Result<&mut Entry> {
        if self.entries.len() >= MAX_FLOWS as usize && !self.entries.contains_key(&target) {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        Ok(self.entries.entry(target).or_insert_with(|| {
            self.last_tag = self.last_tag % 0x00ff_fffe + 1;
            Entry {
                users: 0,
                tag: self.last_tag,
                rules: Vec::new(),
                takes: false,
                refused: false,
                since: Instant::now(),
            }
        }))
    }
}

struct Shared {
    table: Mutex<Table>,
    /// A rule is no longer under way.
    made: Condvar,
    installer: Installer,
}

impl Shared {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The table, once no rule that `matters` is under way.
    fn table_after(&self, matters: impl Fn(&Table, &Target) -> bool) -> MutexGuard<'_, Table> {
        let waits = |table: &mut Table| table.under_way.iter().any(|target| matters(table, target));
        (self.made.wait_while(self.table(), waits)).unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Rules(Arc<Shared>);

impl Rules {
    pub fn new(installer: Installer) -> Self {
        Self(Arc::new(Shared {
            table: Mutex::default(),
            made: Condvar::new(),
            installer,
        }))
    }

    pub fn installer(&self) -> &Installer {
        &self.0.installer
    }

    /// What is prepared is forgotten, since no delegate would make or keep its rules.
    pub fn forget_prepared(&self) {
        self.0.table().entries.retain(|_, entry| entry.users > 0);
    }

    /// Whether [`Self::steer`] would have nothing to wait for. If not, the updates will see to it.
    pub fn prepare(&self, flow: &Flow, proven: bool) -> bool {
        // TCP notices by itself if the ring cannot receive. Datagrams would just be lost.
        let needs_proof = flow.transport == Transport::Udp;
        if Key::new(flow).is_err() {
            return true;
        }
        let mut table = self.0.table();
        let is_group = table.target(flow).is_only_copied();
        if self.0.installer.is_delegated() {
            return proven || !is_group;
        }
        if needs_proof && proven && !is_group {
            // The rules that copied UDP only for that proof can go. The kernel has had every datagram.
            if mem::take(&mut table.probes) {
                table.entries.retain(|target, entry| {
                    entry.users > 0 || !matches!(target.packets, Packets::Udp(_))
                });
                table.probes = !table.under_way.is_empty();
            }
            return !table.probes;
        }
        table.probes |= needs_proof && !is_group;
        let mut is_ready = !needs_proof || proven;
        for target in Target::errors(flow).into_iter().chain([table.target(flow)]) {
            let is_new = !table.entries.contains_key(&target);
            // Steering reports what is wrong.
            let Ok(entry) = table.entry(target) else {
                return true;
            };
            // A refused rule that is in use counts the time until it is asked for again.
            if !entry.refused || entry.users == 0 {
                entry.since = Instant::now();
            }
            is_ready &= entry.refused || !entry.rules.is_empty();
            if is_new {
                table.to_copy.push_back(target);
            }
        }
        is_ready
    }

    /// With `soon`, a rule that is missing is left to the updates.
    pub fn steer(&self, flow: &Flow, soon: bool, proven: bool) -> io::Result<()> {
        Key::new(flow)?;
        // Firmware refuses to make one rule twice.
        let mut table = self.0.table_after(|table, target| {
            let is_ours = [Some(table.target(flow)), Target::errors(flow)].contains(&Some(*target));
            let has_none = (table.entries.get(target)).is_none_or(|entry| entry.rules.is_empty());
            is_ours && has_none && (!soon || target.packets == Packets::All)
        });
        let target = table.target(flow);
        table.proven = proven;
        self.hold(&mut table, target, soon)?;
        Target::errors(flow)
            .map_or(Ok(()), |errors| self.hold_icmp(&mut table, errors, soon))
            .inspect_err(|_| _ = release(&mut table, target))
    }

    /// TCP works without ICMP errors, so a refusal is only noted, and [`Self::expire`] asks again.
    fn hold_icmp(&self, table: &mut Table, target: Target, soon: bool) -> io::Result<()> {
        if !table.entry(target)?.refused {
            match self.hold(table, target, soon) {
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => table.warn(&error),
                result => return result,
            }
        }
        let entry = table.entry(target)?;
        (entry.users, entry.refused) = (entry.users + 1, true);
        Ok(())
    }

    /// Whether the adapter has refused to copy the ICMP errors about a steered flow.
    pub fn misses_icmp(&self, flow: &Flow) -> bool {
        let table = self.0.table();
        let entry = Target::errors(flow).and_then(|target| table.entries.get(&target));
        entry.is_some_and(|entry| entry.refused && entry.rules.is_empty())
    }

    /// Whether multicast or broadcast is steered, and whether the kernel has yet to give up
    /// unicast datagrams that are.
    pub fn copied_datagrams(&self) -> (bool, bool) {
        let table = self.0.table();
        let steered = || table.entries.iter().filter(|(_, entry)| entry.users > 0);
        (
            steered().any(|(target, _)| target.packets == Packets::All),
            steered().any(|(target, entry)| entry.copies_datagrams(target)),
        )
    }

    fn hold(&self, table: &mut Table, target: Target, soon: bool) -> io::Result<()> {
        let may_take = table.proven || !self.0.installer.is_delegated();
        let entry = table.entry(target)?;
        // The caller shuts the kernel's copy of a group out, so it must hear of a refusal.
        if soon && entry.rules.is_empty() && target.packets != Packets::All {
            (entry.users, entry.refused) = (entry.users + 1, false);
            table.to_make.push_back(target);
            return Ok(());
        }
        // Both the kernel and the caller would deliver a copied datagram.
        if entry.rules.is_empty() || may_take && entry.copies_datagrams(&target) {
            let takes = may_take && !target.is_only_copied();
            let tag = takes.then_some(entry.tag);
            match permit().and_then(|permit| self.0.installer.install(target, tag, &permit)) {
                Ok(rules) => (entry.rules, entry.takes) = (rules, takes),
                Err(error) => {
                    if entry.users == 0 {
                        table.entries.remove(&target);
                    }
                    return Err(error);
                }
            }
        }
        entry.users += 1;
        if entry.users == 1 && !entry.takes && !target.is_only_copied() {
            table.to_take.push_back(target);
        }
        Ok(())
    }

    /// Whether the updates have yet to make a rule for a flow that is steered.
    pub fn is_pending(&self, flow: &Flow) -> bool {
        let table = self.0.table();
        let targets = Target::errors(flow).into_iter().chain([table.target(flow)]);
        let waits = |(target, entry): (&Target, &Entry)| {
            let is_missing = entry.rules.is_empty() || entry.copies_datagrams(target);
            entry.users > 0 && is_missing && !entry.refused
        };
        targets
            .filter_map(|target| table.entries.get_key_value(&target))
            .any(waits)
    }

    pub fn unsteer(&self, flow: &Flow) -> io::Result<()> {
        // A rule that appeared afterwards would take datagrams, and nobody sends those again.
        let mut table = self.0.table_after(|_, target| {
            flow.transport == Transport::Udp && *target == Target::exactly(flow)
        });
        release(&mut table, Target::exactly(flow)).or_else(|error| match flow.transport {
            Transport::Udp => release(&mut table, Target::whole(flow, Packets::All)),
            Transport::Tcp => Err(error),
        })?;
        Target::errors(flow).map_or(Ok(()), |errors| release(&mut table, errors))
    }

    /// The tag on the flow's frames, and whether the kernel is rid of them.
    pub fn state(&self, flow: &Flow) -> Option<(u32, bool)> {
        let table = self.0.table();
        let entry = table
            .entries
            .get(&Target::exactly(flow))
            .or(table.entries.get(&Target::whole(flow, Packets::All)))?;
        (entry.users > 0).then_some((if entry.takes { entry.tag } else { 0 }, entry.takes))
    }

    pub fn updates(&self, proven: bool) -> Option<SteeringUpdates> {
        let mut table = self.0.table();
        table.proven = proven;
        let is_due = table.to_make.len() + table.to_copy.len() > 0;
        (is_due || proven && !table.to_take.is_empty()).then(|| {
            let shared = self.0.clone();
            SteeringUpdates::new(move || shared.run_updates())
        })
    }

    /// Forgets the flows that were prepared and never steered, and asks again for rules that were refused.
    pub fn expire(&self) {
        let now = Instant::now();
        let table = &mut *self.0.table();
        table.entries.retain(|target, entry| {
            let is_missing = entry.users > 0 && entry.refused && entry.rules.is_empty();
            if is_missing && now - entry.since >= PREPARED_LIFETIME {
                entry.since = now;
                table.to_make.push_back(*target);
            }
            let awaits_proof =
                !table.proven && matches!(target.packets, Packets::Udp(_) | Packets::All);
            entry.users > 0 || awaits_proof || now - entry.since < PREPARED_LIFETIME
        });
        table
            .to_take
            .retain(|target| table.entries.contains_key(target));
    }
}

/// The rules go at once, although updates that are under way keep the rest.
impl Drop for Rules {
    fn drop(&mut self) {
        *self.0.table() = Table::default();
    }
}

fn release(table: &mut Table, target: Target) -> io::Result<()> {
    let entry = table
        .entries
        .get_mut(&target)
        .filter(|entry| entry.users > 0)
        .ok_or(io::ErrorKind::NotFound)?;
    entry.users -= 1;
    // The next connection will want the ICMP rule again.
    if entry.users == 0 && target.packets == Packets::Icmp {
        entry.since = Instant::now();
    } else if entry.users == 0 {
        table.entries.remove(&target);
    }
    Ok(())
}

impl Shared {
    /// Makes some of the steering rules that are due.
    fn run_updates(&self) {
        for _ in 0..ROUND {
            let Ok(permit) = permit() else { return };
            let Some((target, tag, takes)) = self.next_update() else {
                return;
            };
            let made = self
                .installer
                .install(target, takes.then_some(tag), &permit);
            let mut table = self.table();
            // The flow may have gone, or got its rule, meanwhile.
            let wanted = |entry: &&mut Entry| {
                entry.tag == tag && !entry.takes && (takes || entry.rules.is_empty())
            };
            let unwanted = match (table.entries.get_mut(&target).filter(wanted), made) {
                (Some(entry), Ok(rules)) => {
                    (entry.takes, entry.refused) = (takes, false);
                    mem::replace(&mut entry.rules, rules)
                }
                (Some(entry), Err(error)) => {
                    entry.refused = true;
                    table.warn(&error);
                    Vec::new()
                }
                (None, made) => made.unwrap_or_default(),
            };
            drop(table);
            drop(unwanted);
            let under_way = &mut self.table().under_way;
            let at = under_way.iter().position(|other| *other == target);
            at.map(|at| under_way.swap_remove(at));
            self.made.notify_all();
        }
    }

    fn next_update(&self) -> Option<(Target, u32, bool)> {
        let table = &mut *self.table();
        while let Some(target) = table.to_make.pop_front() {
            let is_wanted = |entry: &&Entry| entry.users > 0 && entry.rules.is_empty();
            if let Some(entry) = table.entries.get(&target).filter(is_wanted) {
                if table.under_way.contains(&target) {
                    table.to_make.push_back(target);
                    return None;
                }
                table.under_way.push(target);
                return Some((target, entry.tag, !target.is_only_copied()));
            }
        }
        loop {
            let (target, takes) = match table.to_copy.pop_front() {
                Some(target) => (target, false),
                None => (table.to_take.pop_front_if(|_| table.proven)?, true),
            };
            match table.entries.get(&target) {
                Some(entry) if (entry.users > 0) == takes => {
                    table.under_way.push(target);
                    return Some((target, entry.tag, takes));
                }
                _ => {}
            }
        }
    }
}
