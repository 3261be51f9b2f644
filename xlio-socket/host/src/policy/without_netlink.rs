//! Admission of same-host connections in a process that may not open netlink sockets, as under
//! Debian's units for Redis and memcached.
//!
//! Of the host's policy, Linux shows such a process only its routes. The rest has judged the
//! connection's handshake and first calls, and goes on binding an other end that can read it.

use std::collections::BTreeMap;

use super::{Cause, Refusal, Request, Ticket};
use crate::route_probe::RouteProbe;

#[derive(Debug, Default)]
pub(crate) struct WithoutNetlink {
    probe: RouteProbe,
    flows: BTreeMap<Ticket, Request>,
}

impl WithoutNetlink {
    pub fn admit(&mut self, ticket: Ticket, request: &Request) -> Result<(), Refusal> {
        // The probe's lookup would not be theirs.
        let is_plain = request.key.mark == 0 && request.key.interface == 0 && !request.is_labelled;
        if !request.is_same_host() || !is_plain {
            return Err(Refusal::unreadable(crate::netlink::DENIED));
        }
        check_routes(&mut self.probe, request)?;
        self.flows.insert(ticket, *request);
        Ok(())
    }

    pub fn release(&mut self, ticket: Ticket) {
        self.flows.remove(&ticket);
    }

    pub fn is_empty(&self) -> bool {
        self.flows.is_empty()
    }

    /// The flows that have lost their route. No change is announced, so each pair of addresses is looked up.
    pub fn review(&mut self) -> BTreeMap<Ticket, Refusal> {
        let mut verdicts = BTreeMap::new();
        let refused = self.flows.iter().filter_map(|(&ticket, request)| {
            let addresses = (request.key.local.ip(), request.key.remote.ip());
            let verdict = (verdicts.entry(addresses))
                .or_insert_with(|| check_routes(&mut self.probe, request));
            Some((ticket, verdict.clone().err()?))
        });
        refused.collect()
    }
}

fn check_routes(probe: &mut RouteProbe, request: &Request) -> Result<(), Refusal> {
    let ends = [request.key.local, request.key.remote];
    match ends.into_iter().find(|&end| !probe.is_local(end)) {
        Some(end) => {
            let detail = format!("the host no longer routes {} to itself", end.ip());
            Err(Refusal::new(Cause::Route, detail))
        }
        None => Ok(()),
    }
}
