//! Every client's admitted connections, and which of them are each other's ends.

use std::collections::HashMap;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Result, ensure};
use xlio_host::policy::{Refusal, Ticket as FlowId};
use xlio_host::{InitialSequences, RouteKey, Shadow};
use xlio_local::daemon::{Message, Reply};
use xlio_shm::{Foreign, unix};

use super::namespace::Identity;
use super::tenant::Tenant;

/// Introductions that one tenant may leave unread. Their descriptors count against the daemon's user.
const MAX_UNREAD: usize = 128;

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

pub struct Flows {
    flows: HashMap<FlowId, Flow>,
    /// By the [maker](Identity::maker) of their namespace too: no user's forged segments may match
    /// anyone else's connection.
    waiting: HashMap<(Option<u32>, InitialSequences), FlowId>,
    /// The receiver of each introduction that may be unread, even if that process has left.
    unread: Vec<Arc<Process>>,
    /// Hides a tenant's identity from its peers.
    hasher: RandomState,
    next: FlowId,
    verbose: bool,
}

impl Flows {
    pub fn new(verbose: bool) -> Self {
        Self {
            flows: HashMap::new(),
            waiting: HashMap::new(),
            unread: Vec::new(),
            hasher: RandomState::new(),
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
        let [controls, doorbells] = match self.sockets_for([id, other]) {
            Ok(sockets) => sockets,
            Err(error) => {
                let clause = format!("`xlio daemon` could not introduce its peer, since {error:#}");
                let declined = |ticket| Reply::Declined(ticket, clause.clone());
                self.remove(id, Some(&declined));
                return self.remove(other, Some(&declined));
            }
        };
        let [Some(first), Some(second)] = self.flows.get_disjoint_mut([&id, &other]) else {
            return;
        };
        (first.stage, second.stage) = (Stage::Paired(other), Stage::Paired(id));
        // Two processes share one link for all their streams if the same one always invites.
        let invites = first.process.name <= second.process.name;
        for (end, peer, side, invites) in [
            (&*first, &*second, 0, invites),
            (&*second, &*first, 1, !invites),
        ] {
            let reply = Reply::Introduced {
                ticket: end.ticket,
                process: peer.process.name,
                tenant: self.hasher.hash_one(peer.process.tenant) as u32,
                invites,
            };
            end.process
                .tell(&reply, &[controls[side].as_fd(), doorbells[side].as_fd()]);
            self.unread.push(end.process.clone());
        }
        let (first, second) = (&self.flows[&id], &self.flows[&other]);
        self.log(format_args!("paired {first} with {second}"));
    }

    /// Two pairs of sockets, if both ends may be sent theirs.
    fn sockets_for(&mut self, ends: [FlowId; 2]) -> Result<[[Foreign<OwnedFd>; 2]; 2]> {
        self.forget_read();
        for end in ends.iter().filter_map(|id| self.flows.get(id)) {
            let is_theirs = |it: &&Arc<Process>| it.tenant == end.process.tenant;
            ensure!(
                self.unread.iter().filter(is_theirs).count() < MAX_UNREAD,
                "idle or stopped processes of one end's user or container have left {MAX_UNREAD} \
                 introductions unread: end some of those"
            );
        }
        let pair = || unix::pair().map(|it| <[_; 2]>::from(it).map(Foreign::new));
        Ok([pair()?, pair()?])
    }

    /// Stops counting the introductions of processes that have read everything, or closed their socket.
    pub fn forget_read(&mut self) {
        (self.unread).retain(|it| {
            Shadow(it.socket.as_fd())
                .unacknowledged()
                .is_ok_and(|len| len > 0)
        });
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
        match flow.stage {
            Stage::Paired(other) => self.remove(other, Some(&Reply::Recalled)),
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
