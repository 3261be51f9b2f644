//! Every client's admitted connections, and which of them are each other's ends.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::{fmt, io};

use xlio_host::policy::{Refusal, Ticket as FlowId};
use xlio_host::{InitialSequences, RouteKey};
use xlio_local::daemon::{Message, Reply, memory_files};
use xlio_shm::{Foreign, unix};

use super::namespace::Identity;
use super::tenant::Tenant;

/// Introductions that the daemon keeps for one tenant's processes, after the other end has collected its own.
const MAX_KEPT: usize = 128;

/// A client process, as any thread may write to it.
pub struct Process {
    pub socket: Foreign<OwnedFd>,
    /// What its peers know it by.
    pub name: u64,
    pub tenant: Tenant,
    pub namespace: Identity,
}

impl Process {
    /// One that has stopped reading is cut off. It comes back, and then asks about everything anew.
    pub fn tell(&self, reply: &Reply, files: &[BorrowedFd<'_>]) {
        if reply.send_with(&self.socket, files).is_err() {
            let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// Its ends have found each other. Admission alone judges it.
    Direct,
    /// Its sequence numbers are being read.
    Reading,
    Waiting(InitialSequences),
    /// It has yet to collect its introduction to this other end.
    Matched(FlowId),
    Paired(FlowId),
}

/// One end of a connection.
pub struct Flow {
    pub process: Arc<Process>,
    /// The client's number for it.
    pub ticket: u64,
    pub key: RouteKey,
    pub stage: Stage,
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (key, namespace) = (&self.key, self.process.namespace.inode);
        write!(f, "{} to {} in net:[{namespace}]", key.local, key.remote)
    }
}

/// One end's descriptors for [`Reply::Introduced`].
struct Introduction {
    sockets: [Foreign<OwnedFd>; 2],
    memory: Arc<[OwnedFd; 2]>,
}

impl Introduction {
    fn for_both_ends() -> io::Result<[Self; 2]> {
        let (controls, doorbells) = (unix::pair()?, unix::pair()?);
        let memory = Arc::new(memory_files()?);
        Ok(
            [[controls.0, doorbells.0], [controls.1, doorbells.1]].map(|sockets| Self {
                sockets: sockets.map(Foreign::new),
                memory: memory.clone(),
            }),
        )
    }
}

pub struct Flows {
    flows: HashMap<FlowId, Flow>,
    /// By the [maker](Identity::maker) of their namespace too: no user's forged segments may match
    /// anyone else's connection.
    waiting: HashMap<(Option<u32>, InitialSequences), FlowId>,
    /// Introductions that wait to be collected, the oldest first.
    kept: Vec<(FlowId, Introduction)>,
    /// The sockets for which a process has a ticket to find the other end, by namespace and cookie.
    pub claimed: HashSet<(u64, u64)>,
    next: FlowId,
    verbose: bool,
}

impl Flows {
    pub fn new(verbose: bool) -> Self {
        Self {
            flows: HashMap::new(),
            waiting: HashMap::new(),
            kept: Vec::new(),
            claimed: HashSet::new(),
            next: 0,
            verbose,
        }
    }

    pub fn log(&self, line: fmt::Arguments<'_>) {
        if self.verbose {
            eprintln!("xlio: {line}");
        }
    }

    pub fn add(&mut self, flow: Flow) -> FlowId {
        self.next += 1;
        self.flows.insert(self.next, flow);
        self.next
    }

    /// Says that the policy allows it, unless it has been recalled meanwhile.
    pub fn admit(&self, id: FlowId) {
        if let Some(flow) = self.flows.get(&id) {
            flow.process.tell(&Reply::Admitted(flow.ticket), &[]);
        }
    }

    /// Pairs it with its other end, or has it wait for that.
    pub fn match_up(&mut self, id: FlowId, sequences: InitialSequences) {
        let Some(flow) = self.flows.get_mut(&id) else {
            return;
        };
        let maker = flow.process.namespace.maker;
        let mut candidates = sequences.of_other_end().into_iter();
        let Some(other) = candidates.find_map(|it| self.waiting.remove(&(maker, it))) else {
            flow.stage = Stage::Waiting(sequences);
            self.waiting.insert((maker, sequences), id);
            return;
        };
        for (end, peer) in [(id, other), (other, id)] {
            if let Some(flow) = self.flows.get_mut(&end) {
                flow.stage = Stage::Matched(peer);
                flow.process.tell(&Reply::Matched(flow.ticket), &[]);
            }
        }
        if let (Some(first), Some(second)) = (self.flows.get(&id), self.flows.get(&other)) {
            self.log(format_args!("paired {first} with {second}"));
        }
    }

    /// Its addresses, if it is still to be introduced.
    pub fn matched(&self, id: FlowId) -> Option<RouteKey> {
        let flow = self.flows.get(&id)?;
        matches!(flow.stage, Stage::Matched(_)).then_some(flow.key)
    }

    /// Sends a matched connection its introduction. The other end's is kept until that end asks.
    pub fn introduce(&mut self, id: FlowId) -> io::Result<()> {
        let Some(&Flow {
            stage: Stage::Matched(other),
            ..
        }) = self.flows.get(&id)
        else {
            return Ok(());
        };
        let Introduction { sockets, memory } = match self.kept.iter().position(|it| it.0 == id) {
            Some(index) => self.kept.remove(index).1,
            None => {
                let [ours, theirs] = Introduction::for_both_ends()?;
                self.keep(other, theirs);
                ours
            }
        };
        if let [Some(end), Some(peer)] = self.flows.get_disjoint_mut([&id, &other]) {
            end.stage = Stage::Paired(other);
            let reply = Reply::Introduced {
                ticket: end.ticket,
                process: peer.process.name,
                // Two processes share one link for all their streams if the same one always invites.
                invites: (end.process.name, id) < (peer.process.name, other),
            };
            let files = [
                sockets.each_ref().map(AsFd::as_fd),
                memory.each_ref().map(AsFd::as_fd),
            ];
            end.process.tell(&reply, files.as_flattened());
        }
        Ok(())
    }

    /// The tenant's oldest makes room, and is matched again when its processes wake up.
    fn keep(&mut self, id: FlowId, introduction: Introduction) {
        let tenant = |id| self.flows.get(&id).map(|it| it.process.tenant);
        let mut theirs = (self.kept.iter().map(|it| it.0)).filter(|&it| tenant(it) == tenant(id));
        if let Some(oldest) = theirs.next().filter(|_| 1 + theirs.count() >= MAX_KEPT) {
            self.remove(oldest, Some(&Reply::Recalled));
        }
        self.kept.push((id, introduction));
    }

    pub fn refuse(&mut self, id: FlowId, refusal: Refusal) {
        if let Some(flow) = self.flows.get(&id) {
            self.log(format_args!("refused {flow}: {refusal}"));
        }
        self.remove(id, Some(&|ticket| Reply::Refused(ticket, refusal.clone())));
    }

    /// After a change in one namespace, or between all of them. What was introduced returns to the
    /// kernel, and is paired again only if segments still arrive at both ends.
    pub fn recall(&mut self, namespace: Option<u64>) {
        let is_affected = |flow: &Flow| {
            flow.stage != Stage::Direct
                && namespace.is_none_or(|inode| flow.process.namespace.inode == inode)
        };
        let affected = self.flows.iter().filter(|(_, flow)| is_affected(flow));
        for id in Vec::from_iter(affected.map(|(&id, _)| id)) {
            if let Some(flow) = self.flows.get(&id) {
                self.log(format_args!("recalled {flow}: the policy has changed"));
            }
            self.remove(id, Some(&Reply::Recalled));
        }
    }

    /// Forgets it, with a last word to its process. Its other end is recalled, in case that process
    /// does not obey.
    pub fn remove(&mut self, id: FlowId, reply: Option<&dyn Fn(u64) -> Reply>) {
        let Some(flow) = self.flows.remove(&id) else {
            return;
        };
        if let Some(reply) = reply {
            flow.process.tell(&reply(flow.ticket), &[]);
        }
        self.kept.retain(|&(kept, _)| kept != id);
        match flow.stage {
            Stage::Matched(other) | Stage::Paired(other) => {
                self.remove(other, Some(&Reply::Recalled))
            }
            Stage::Waiting(sequences) => {
                let key = (flow.process.namespace.maker, sequences);
                if self.waiting.get(&key) == Some(&id) {
                    self.waiting.remove(&key);
                }
            }
            Stage::Direct | Stage::Reading => {}
        }
    }
}
