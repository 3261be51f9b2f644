//! The steering rules that the keeper makes on an NVIDIA adapter, for one ring: those that take its
//! TCP connections, or all if the process has dropped its privileges.
//! A rule lasts only as long as the keeper holds a socket that owns it.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use xlio_ring::{Flow, ForeignRule, RuleMaker, RuleRequest, Transport};

use crate::error::Step;
use crate::{Error, Severity};

/// A rule that copies and one that takes, on each port of a bond.
const MAX_RULES_PER_FLOW: usize = 16;

pub(super) struct AdapterRules {
    maker: RuleMaker,
    /// The flows whose sockets the keeper holds, and how many times each is steered.
    steered: BTreeMap<Flow, usize>,
    /// By the flow of their request.
    rules: BTreeMap<Flow, Vec<(RuleRequest, ForeignRule)>>,
}

impl AdapterRules {
    pub(super) fn new(interface: u32) -> Result<Self, Error> {
        let maker = RuleMaker::new(interface);
        Ok(Self {
            maker: maker.map_err(|error| Error::new(Severity::Never, error.to_string()))?,
            steered: BTreeMap::new(),
            rules: BTreeMap::new(),
        })
    }

    /// The caller has checked that a socket owns the flow, and holds that socket.
    pub(super) fn allow(&mut self, flow: Flow) {
        *self.steered.entry(flow).or_default() += 1;
    }

    /// Undoes [`Self::allow`], and removes the rules that the process should have removed by now.
    /// The rule that copies an address's ICMP may stay for its next connection.
    pub(super) fn disallow(&mut self, flow: Flow) {
        match self.steered.get_mut(&flow) {
            Some(times @ 2..) => return *times -= 1,
            _ => self.steered.remove(&flow),
        };
        self.rules.remove(&flow);
        let group = whole_address(flow);
        let first_rule = self.rules.get(&group).and_then(|rules| rules.first());
        if flow.transport == Transport::Udp
            && first_rule.is_some_and(|(request, _)| !self.is_allowed(request))
        {
            self.rules.remove(&group);
        }
    }

    fn is_allowed(&self, request: &RuleRequest) -> bool {
        match request.flow.local.port() {
            0 if request.flow != whole_address(request.flow) => false,
            0 => self.steered.keys().any(|flow| request.is_needed_by(flow)),
            _ => self.steered.contains_key(&request.flow) && request.is_needed_by(&request.flow),
        }
    }

    /// Makes a rule on the process's own opening of the adapter, and gives its handle.
    pub(super) fn create(&mut self, device: OwnedFd, request: RuleRequest) -> Result<u32, Error> {
        let count = self.rules.get(&request.flow).map_or(0, Vec::len);
        if !self.is_allowed(&request) || count >= MAX_RULES_PER_FLOW {
            return Err(super::protocol::refusal(
                "a rule that no steered flow needs",
            ));
        }
        let rule = self.maker.create(device, &request).step("steering")?;
        let handle = rule.handle();
        (self.rules.entry(request.flow).or_default()).push((request, rule));
        Ok(handle)
    }

    pub(super) fn destroy(&mut self, request: RuleRequest, handle: u32) {
        if let Some(rules) = self.rules.get_mut(&request.flow) {
            // Each port of a bond numbers its objects by itself, so two rules can look the same.
            let is_it =
                |(asked, rule): &(_, ForeignRule)| (*asked, rule.handle()) == (request, handle);
            rules.iter().position(is_it).map(|at| rules.swap_remove(at));
            if rules.is_empty() {
                self.rules.remove(&request.flow);
            }
        }
    }
}

/// How a request names the ICMP to a TCP flow's address, or all packets to a UDP flow's group.
fn whole_address(mut flow: Flow) -> Flow {
    flow.local.set_port(0);
    Flow {
        remote: None,
        ..flow
    }
}
