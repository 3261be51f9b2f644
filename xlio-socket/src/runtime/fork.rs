//! `fork`: the parent keeps its connections, and a child that uses one asks for it back.

use std::sync::Arc;

use super::Runtime;
use super::housekeeper::RecallLine;
use crate::holders::Holders;
use crate::thread::Quiet;
use crate::{Caller, Endpoint, Reason, lock};

/// A `fork` in progress. Every other thread is kept out until it is dropped.
#[must_use]
pub struct Fork {
    runtime: &'static Runtime,
    endpoints: Vec<Arc<Endpoint>>,
    quiet: Quiet,
}

impl Runtime {
    /// Call just before `fork`. `endpoints` lists, once each, those that the program holds.
    ///
    /// With `parent_stays` false the child replaces the parent as their holder, as in `daemon`.
    pub fn prepare_fork(
        &'static self,
        caller: &Caller,
        parent_stays: bool,
        endpoints: impl FnOnce() -> Vec<Arc<Endpoint>>,
    ) -> Fork {
        let quiet = caller.close_gate();
        let mut endpoints = endpoints();
        endpoints.retain(|endpoint| !endpoint.is_pinned());
        if parent_stays && self.share(&endpoints).is_err() {
            endpoints.iter().for_each(|endpoint| {
                endpoint.pin_at_fork(Reason::lasting("a child process holds it too"))
            });
        }
        Fork {
            runtime: self,
            endpoints,
            quiet,
        }
    }

    fn share(&self, endpoints: &[Arc<Endpoint>]) -> std::io::Result<()> {
        if self.same_host.is_used()
            || self
                .interfaces
                .iter()
                .any(|interface| interface.index() != 0)
        {
            let mut recall = lock(&self.housekeeper.recall);
            if recall.is_none() {
                *recall = Some(RecallLine::open()?);
                self.kick();
            }
        }
        let unshared = endpoints
            .iter()
            .filter(|endpoint| !endpoint.has_holders())
            .count();
        let mut slots = (unshared > 0)
            .then(|| Holders::allocate(unshared))
            .transpose()?
            .into_iter()
            .flatten();
        endpoints
            .iter()
            .for_each(|endpoint| endpoint.add_holder(&mut slots));
        Ok(())
    }
}

impl Fork {
    /// Call in the child. In the parent, dropping is enough.
    pub fn in_child(self) {
        let runtime = self.runtime;
        let line = lock(&runtime.housekeeper.recall)
            .as_ref()
            .map(|line| line.theirs.clone());
        self.quiet.forget_others();
        for endpoint in self.endpoints.iter().chain(&runtime.adopted()) {
            endpoint.inherit(line.as_ref());
        }
        runtime
            .interfaces
            .iter()
            .for_each(|interface| crate::call_stack::with_room(|| interface.disown()));
        runtime.same_host.disown();
        runtime.monitor.disown();
        *lock(&runtime.network) = None;
        lock(&runtime.agent).after_fork();
        runtime.forget_housekeeping();
    }
}
