//! The flows that have left the kernel, kept in step with the host's policy.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use xlio_netstack::IcmpHeader;
use xlio_ring::Transport;

use super::cgroup::Cgroup;
use super::conntrack::{self, Timeouts};
use super::judge::Policy;
use super::{Carrier, Cause, Direction, Refusal, Request, anywhere};
use crate::RouteKey;

/// Twice what one ring can steer.
const MAX_FLOWS: usize = 1 << 18;
/// Flows to judge in one review, which keeps it to a few milliseconds.
const BATCH: usize = 128;
/// The longest that a conntrack entry goes without a refresh, and that the timeouts are trusted.
const REFRESH_INTERVAL: Duration = Duration::from_secs(5);

/// Names an admitted flow. The caller chooses the number.
pub type Ticket = u64;

/// What became of a flow that no longer bypasses the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Release {
    /// The kernel sees its packets again, if there are any more.
    Returned,
    /// It was a TCP connection, and closed without the kernel seeing that.
    Closed,
}

/// The result of a [review](Admission::review).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Review {
    /// The flows that the policy now refuses. Each stays listed until it is released or allowed again.
    pub refused: BTreeMap<Ticket, Refusal>,
    /// Whether further flows wait to be judged, so that the next review should follow soon.
    pub is_unfinished: bool,
}

struct Flow {
    request: Request,
    cgroup: Cgroup,
    /// The generation of the policy that allowed it.
    generation: u64,
    /// When to judge it again although nothing has changed.
    due: Option<Instant>,
    /// The id of its conntrack entry.
    entry: Option<u32>,
    refusal: Option<Refusal>,
}

/// Decides which flows may bypass the kernel, and for how long.
///
/// A flow is admitted only while the kernel would carry it unchanged. [Review](Self::review) the
/// flows about twice a second, and return those that are refused to the kernel. All but
/// [`Carrier::SharedMemory`] need CAP_NET_ADMIN.
pub struct Admission {
    policy: Policy,
    flows: BTreeMap<Ticket, Flow>,
    /// The first flow that an unfinished review did not reach.
    resume_at: Ticket,
    timeouts: Option<(Timeouts, Instant)>,
    /// Whether conntrack entries get a short lease. Only the keeper can renew one while the program
    /// is stopped, or does not poll.
    leases: bool,
    is_tracked: bool,
}

impl std::fmt::Debug for Admission {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Admission")
            .field("flows", &self.flows.len())
            .finish_non_exhaustive()
    }
}

impl Admission {
    /// For this process's sockets, in the calling thread's network namespace.
    pub fn open() -> io::Result<Self> {
        Self::for_process(None)
    }

    /// The same for another process's sockets, whose cgroup may differ.
    pub fn for_process(process: Option<u32>) -> io::Result<Self> {
        Ok(Self {
            leases: false,
            ..Self::for_keeper(process)?
        })
    }

    pub(crate) fn for_keeper(process: Option<u32>) -> io::Result<Self> {
        Ok(Self {
            policy: Policy::open(process)?,
            flows: BTreeMap::new(),
            resume_at: 0,
            timeouts: None,
            leases: true,
            is_tracked: false,
        })
    }

    /// Reads now what the first flow on this interface would wait for.
    pub(crate) fn read_ahead(&mut self, interface: u32) {
        self.policy.read_ahead(interface);
    }

    /// Lets a flow leave the kernel, or says why it may not.
    pub fn admit(&mut self, ticket: Ticket, request: &Request) -> Result<(), Refusal> {
        if self.flows.len() >= MAX_FLOWS {
            let detail = format!("the process already has {MAX_FLOWS} flows outside the kernel");
            return Err(Refusal::new(Cause::Unreadable, detail));
        }
        self.policy.refresh();
        let cgroup = self.policy.cgroup_of(request);
        let mut flow = self.judge(request, cgroup)?;
        // A firewall that appears later finds the flow under way.
        flow.request.kernel_has_carried = true;
        self.flows.insert(ticket, flow);
        Ok(())
    }

    fn judge(&mut self, request: &Request, cgroup: Cgroup) -> Result<Flow, Refusal> {
        let verdict = self.policy.judge(request, cgroup)?;
        let mut wait = verdict.is_volatile.then_some(Duration::ZERO);
        if let Some(entry) = &verdict.entry {
            let timeouts = match self.leases && !request.is_same_host() {
                true => self.timeouts()?.leased(),
                false => self.timeouts()?,
            };
            let socket = self.policy.netfilter()?;
            let timeout = match conntrack::refresh(socket, request, entry, &timeouts) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    Err(Refusal::not_tracked())
                }
                refreshed => refreshed.map_err(Refusal::from),
            }?;
            self.is_tracked |= !request.is_same_host();
            wait.get_or_insert((timeout / 3).min(REFRESH_INTERVAL));
        }
        Ok(Flow {
            request: *request,
            cgroup,
            generation: self.policy.generation,
            due: wait.map(|wait| Instant::now() + wait),
            // Shared memory closes through the kernel, which then ends the entry.
            entry: verdict
                .entry
                .filter(|_| !request.is_same_host())
                .map(|entry| entry.id),
            refusal: None,
        })
    }

    fn timeouts(&mut self) -> io::Result<Timeouts> {
        match self.timeouts {
            Some((timeouts, read)) if read.elapsed() < REFRESH_INTERVAL => Ok(timeouts),
            _ => Ok(self.timeouts.insert((Timeouts::read()?, Instant::now())).0),
        }
    }

    /// Whether the host would let an ICMP error about an admitted flow reach its socket.
    pub fn accepts_icmp(&mut self, ticket: Ticket, header: IcmpHeader) -> bool {
        self.policy.refresh();
        (self.flows.get(&ticket))
            .is_some_and(|it| self.policy.judge_icmp(&it.request, header).is_ok())
    }

    pub(crate) fn tickets(&self) -> impl Iterator<Item = (Ticket, xlio_ring::Flow)> {
        self.flows.iter().map(|(&ticket, flow)| {
            let key = &flow.request.key;
            let flow = xlio_ring::Flow {
                transport: key.transport,
                local: key.local,
                remote: Some(key.remote),
            };
            (ticket, flow)
        })
    }

    /// Whether any flow has had a conntrack entry that its [release](Self::release) would change.
    pub(crate) fn is_tracked(&self) -> bool {
        self.is_tracked
    }

    /// Whether no flow is admitted.
    pub fn is_empty(&self) -> bool {
        self.flows.is_empty()
    }

    /// Forgets a flow.
    pub fn release(&mut self, ticket: Ticket, how: Release) {
        if let Some(flow) = self.flows.remove(&ticket)
            && (how == Release::Closed || self.leases)
        {
            // The entry expires by itself if this fails.
            let _ = self.release_entry(&flow, how);
        }
    }

    /// Forgets the flows of a process that has died.
    pub(crate) fn close_all(&mut self) {
        while let Some((&ticket, _)) = self.flows.first_key_value() {
            self.release(ticket, Release::Closed);
        }
    }

    fn release_entry(&mut self, flow: &Flow, how: Release) -> Result<(), Refusal> {
        let key = &flow.request.key;
        if flow.entry.is_none() || key.transport != Transport::Tcp {
            return Ok(());
        }
        let timeouts = self.timeouts()?;
        let socket = self.policy.netfilter()?;
        let entry = conntrack::find_entry(socket, key)?.filter(|it| Some(it.id) == flow.entry);
        match (entry, how) {
            (Some(_), Release::Closed) => conntrack::end(socket, key, &timeouts)?,
            (Some(entry), Release::Returned) => {
                conntrack::end_lease(socket, key, &entry, &timeouts)?
            }
            (None, _) => {}
        }
        Ok(())
    }

    /// Judges flows again where the policy has changed, and keeps their conntrack entries alive.
    pub fn review(&mut self) -> Review {
        if self.flows.is_empty() {
            return Review::default();
        }
        self.policy.refresh();
        let (now, generation) = (Instant::now(), self.policy.generation);
        let is_due = |(_, flow): &(&Ticket, &Flow)| {
            flow.generation != generation || flow.due.is_some_and(|due| due <= now)
        };
        let due = self.flows.range(self.resume_at..).filter(is_due);
        let mut due: Vec<_> = (due.map(|(&ticket, flow)| (ticket, flow.request, flow.cgroup)))
            .take(BATCH + 1)
            .collect();
        let unreached = due.split_off(due.len().min(BATCH));
        self.resume_at = unreached.first().map_or(0, |&(ticket, ..)| ticket);
        for (ticket, request, cgroup) in due {
            match (self.judge(&request, cgroup), self.flows.get_mut(&ticket)) {
                (Ok(judged), Some(flow)) => *flow = judged,
                (Err(refusal), Some(flow)) => (flow.refusal, flow.due) = (Some(refusal), Some(now)),
                (_, None) => {}
            }
        }
        let refused = |(&ticket, flow): (&Ticket, &Flow)| Some((ticket, flow.refusal.clone()?));
        Review {
            refused: self.flows.iter().filter_map(refused).collect(),
            is_unfinished: !unreached.is_empty(),
        }
    }

    /// What the policy would keep on the kernel at an interface, of all flows or of some.
    pub fn survey(&mut self, interface: u32) -> Vec<Refusal> {
        self.policy.refresh();
        let mut found = Vec::new();
        let families = [([0u8; 4], 0).into(), ([0u8; 16], 0).into()];
        for (transport, any) in [Transport::Tcp, Transport::Udp]
            .into_iter()
            .flat_map(|transport| families.map(|any| (transport, anywhere(any))))
        {
            for direction in [Direction::Inbound, Direction::Outbound] {
                let key = RouteKey::new(transport, any, any);
                let request = Request {
                    kernel_has_carried: false,
                    ..Request::without_socket(key, interface, direction, Carrier::RingOrAdapter)
                };
                found.extend(self.policy.survey(&request).unwrap_or_else(|it| vec![it]));
            }
        }
        found.sort();
        found.dedup();
        found
    }
}
