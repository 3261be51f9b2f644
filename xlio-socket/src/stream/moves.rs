//! A connection's way onto an engine, and its ways off.

use std::sync::Arc;

use libc::SOL_SOCKET;
use xlio_engine::{Admitted, Adoption, BulkMeter, Opening, PathOptions, Usage, flow_of};
use xlio_host::policy::{Direction, Refusal, Request, Review};
use xlio_host::{Checkpoint, Error, IfNoRoute, RouteKey, Severity, Shadow, clock, repair};
use xlio_netstack::{Readiness, TcpStack, TcpState};
use xlio_ring::{SteeringUpdates, Transport};

use super::Stream;
use super::options::Settings;
use crate::config::{SocketConfig, path_options, route_key};
use crate::first_adoption::Step;
use crate::interface::SocketEngine;
use crate::owner::Owner;
use crate::{Reason, Runtime, Thread, Watchers};

impl Stream {
    /// Takes an established connection from the kernel. `commit` has the last word before that.
    pub(crate) fn adopt(
        runtime: &'static Runtime,
        owner: Arc<dyn Owner>,
        shadow: Shadow<'_>,
        config: &SocketConfig,
        is_bulk: bool,
        commit: impl FnOnce() -> Result<(), Reason>,
    ) -> Result<Self, Reason> {
        let remote = shadow.remote().map_err(|_| Reason::NotConnected)?;
        let key = route_key(shadow, Transport::Tcp, shadow.local()?, remote);
        let hop = runtime.hop(&key)?;
        if is_bulk && hop.interface.copies() {
            return runtime.check_capabilities().and(Err(Reason::Bulk));
        }
        // A server that forks for each connection would otherwise give rings to a few, at the others' cost.
        if config.accepted && config.is_from_parent {
            runtime.check_capabilities()?;
            hop.interface.check_share()?;
        }
        runtime.expect_socket(hop.interface, &hop.link)?;
        runtime.context.start_keeper_for_rings();
        let carrier = hop.interface.name.carrier();
        let request = Request::new(shadow, key, hop.link.index, Direction::Both, carrier);
        let first = &runtime.context.first_adoption;
        let settings = Settings::read(runtime, shadow, config)?;
        first.pause_after(Step::Options)?;
        let admitted = match first.take_admission(&request) {
            Some(admitted) => admitted,
            None => Admitted::new(runtime.host(), shadow, request)?,
        };
        let admitted = first.pause_with(Step::Admission, admitted)?;
        commit()?;

        let awaited = config.awaited_worker.take().map(|claim| claim.worker);
        let thread = Thread::existing().map_or(0, Thread::id);
        let interface = match runtime.own_engine(hop.interface, &hop.link, thread)? {
            Some(own) => own,
            None => runtime.assign(hop.interface, config.affinity.or(awaited)),
        };
        let await_worker = || {
            config
                .awaited_worker
                .replace(interface.worker.map(|worker| worker.claim()))
        };
        if runtime.options().prefers_faster_path() {
            (interface.open_in_background(&hop.link)).inspect_err(|_| _ = await_worker())?;
        }
        let mut engine = interface.open(&hop.link)?;
        let options = frame_options(runtime, shadow, &key, config);
        let adoption = Adoption {
            path: engine.path(&hop.route, &options)?,
            takeover: true,
            max_mss: runtime.options().mss,
        };
        let admitted =
            (first.pause_with(Step::NextHop, admitted)).inspect_err(|_| _ = await_worker())?;
        if !engine.prepare(&flow_of(&key)) {
            if runtime.options().adopt_after != 0 {
                await_worker();
                return Err(Reason::RulePending);
            }
            // The user has asked for it to move before the program sees it.
            engine
                .steering_updates()
                .into_iter()
                .for_each(SteeringUpdates::run);
        }
        let (before, token) = (shadow.tcp_info()?, engine.owners.vacant_key());
        let opening = Opening {
            admitted,
            path: options,
            tcp: settings.options,
            token: token as u64,
        };
        owner.before_parking();
        let adopted = engine.adopt(shadow, opening, adoption).inspect_err(|_| {
            settings.put_back(shadow);
            engine.dispatch_events();
        })?;
        // Without CAP_BPF only a check finds replies that come on another interface, so the first is early.
        if !engine.rule_state(&flow_of(&key)).is_exclusive
            && runtime.same_host.examine_soon(Arc::downgrade(&owner))
        {
            runtime.wake_housekeeping();
        }
        engine.owners.insert(owner);
        // Segments may have come since. Parking clears the counters if it has to reconnect.
        let since = shadow
            .tcp_info()
            .ok()
            .filter(|since| since.segs_in > before.segs_in);
        let SocketEngine {
            dispatcher,
            engine: inner,
            ..
        } = &mut *engine;
        let proxy = dispatcher.as_mut().map(|dispatcher| {
            let proxy = dispatcher.add(token, adopted.id);
            dispatcher.reopen(inner.stack_mut(), token, &settings.options);
            Box::new(proxy)
        });
        engine.poll(clock::now());
        Ok(Self {
            runtime,
            interface,
            id: adopted.id,
            token,
            checkpoint: adopted.checkpoint,
            key,
            settings,
            before: since.unwrap_or(before),
            autocork: Default::default(),
            calls: 0,
            bulk: BulkMeter::starting(clock::now()),
            usage: Usage::new(thread),
            proxy,
        })
    }

    /// Runs a call that may poll the stack or start its timers.
    fn with_engine<T>(&self, task: impl FnOnce(&mut SocketEngine) -> T) -> Option<T> {
        let mut engine = self.engine().ok()?;
        // This notices a stop, so that the task does not poll.
        engine.is_paused(clock::now());
        let result = task(&mut engine);
        engine.dispatch_events();
        Some(result)
    }

    /// Runs a call that takes it off its engine, unless that fails. The engine is unlocked before
    /// the call's result is dropped.
    fn leave<T>(
        &mut self,
        task: impl FnOnce(&mut SocketEngine) -> Result<T, Error>,
    ) -> Result<(), Error> {
        let left = self.with_engine(|engine| {
            let left = task(engine)?;
            engine.owners.try_remove(self.token);
            engine
                .dispatcher
                .iter_mut()
                .for_each(|it| it.remove(self.token));
            Ok(left)
        });
        left.unwrap_or_else(|| Err(Error::new(Severity::Lost, "its engine is gone")))?;
        self.checkpoint
            .take()
            .into_iter()
            .for_each(Checkpoint::remove);
        Ok(())
    }

    /// After a failure the stream is still on its engine.
    pub(crate) fn hand_back(
        &mut self,
        shadow: Shadow<'_>,
        if_no_route: IfNoRoute,
    ) -> Result<(), Error> {
        // TIME-WAIT may begin within the hand-back, and copies this option.
        if self.settings.reuse_address {
            let _ = shadow.set(SOL_SOCKET, libc::SO_REUSEADDR, &1);
        }
        let id = self.id;
        self.leave(|engine| engine.hand_back(id, shadow, if_no_route, |_| ()))?;
        self.settings.put_back(shadow);
        Ok(())
    }

    /// Resets a connection that can go nowhere. Calls on its shadow then fail.
    pub(crate) fn abort(&mut self, shadow: Shadow<'_>) {
        let id = self.id;
        let _ = self.leave(|engine| Ok(engine.abort(id)));
        if shadow.remote().is_ok() {
            repair::abandon(shadow);
        }
    }

    /// Whether `close` must wait, which the kernel does for us.
    pub(crate) fn lingers(&self) -> bool {
        self.settings.linger.is_some_and(|seconds| seconds != 0)
    }

    /// Begins our own close, and says whether it is complete already.
    pub(crate) fn close(&mut self) -> bool {
        let Ok(mut engine) = self.engine() else {
            return true;
        };
        let now = clock::now();
        // Data that has arrived unread makes the close a reset.
        engine.poll(now);
        engine.stack_mut().tcp(self.id).close(
            now,
            self.settings.linger == Some(0) || self.runtime.options().abort_on_close,
        );
        let state = engine.stack().tcp_info(now, self.id).map(|it| it.state);
        // TIME-WAIT is left to the kernel, by a hand-back.
        let is_finished = state.is_none_or(|state| state == TcpState::Closed);
        if !is_finished {
            self.checkpoint.iter().for_each(Checkpoint::shut_down);
        }
        engine.flush(now);
        // The program may not call again for long, and the peer's port is taken until its FIN is acknowledged.
        if !is_finished && std::mem::take(&mut engine.was_polled) {
            // It may preempt this thread, and needs the engine first.
            drop(engine);
            self.runtime.wake_housekeeping();
        }
        is_finished
    }

    pub(crate) fn judge_icmp(&self) {
        self.with_engine(|engine| engine.judge_icmp());
    }

    pub(crate) fn is_in_time_wait(&self) -> bool {
        self.info().is_some_and(|it| it.state == TcpState::TimeWait)
    }

    /// Our close is complete. A parked shadow closes silently.
    pub(crate) fn finish(&mut self) {
        let id = self.id;
        let _ = self.leave(|engine| Ok(engine.remove(id)));
    }

    /// Follows the kernel's routes.
    pub(crate) fn reroute(&self, shadow: Shadow<'_>, config: &SocketConfig) -> Result<(), Reason> {
        let options = frame_options(self.runtime, shadow, &self.key, config);
        let rerouted = self.with_engine(|engine| {
            engine.set_path_options(self.id, options);
            engine.reroute(self.id)
        });
        rerouted.unwrap_or(Ok(()))
    }

    /// Asks the host's policy again if it is blocked, or if an option has changed what the policy sees.
    pub(super) fn renew_admission(&self, shadow: Shadow<'_>) -> Result<(), Refusal> {
        let (index, carrier) = (self.interface.index(), self.interface.name.carrier());
        let request = Request::new(shadow, self.key, index, Direction::Both, carrier);
        if self.with_engine(|engine| engine.admission(self.id) != Some(&request)) == Some(true) {
            let admitted = Admitted::new(self.runtime.host(), shadow, request)?;
            self.with_engine(|engine| engine.replace_admission(self.id, Some(admitted)));
        }
        Ok(())
    }

    pub(crate) fn refusal<'a>(&self, review: &'a Review) -> Option<&'a Refusal> {
        self.interface.engine()?.refusal(self.id, review)
    }

    /// Stops all of its packets, until the policy admits it again.
    pub(crate) fn block(&self) {
        self.with_engine(|engine| engine.replace_admission(self.id, None));
    }

    pub(crate) fn is_blocked(&self) -> bool {
        (self.interface.engine()).is_some_and(|engine| engine.admission(self.id).is_none())
    }

    /// Counts it towards its thread's load, once in each sweep, and says whether it belongs on another engine.
    pub(crate) fn is_misplaced(&mut self, watchers: &Watchers, moves: u32) -> bool {
        (self.runtime).is_misplaced(self.interface, &mut self.usage, watchers, moves)
            && self
                .info()
                .is_some_and(|it| it.state == TcpState::Established)
    }

    /// Looks for signs that it is better off on the kernel.
    pub(crate) fn check(&mut self, shadow: Shadow<'_>) -> Result<(), Reason> {
        // This only looks, so a proxy may go on meanwhile.
        let Some(mut engine) = self.interface.engine() else {
            return Ok(());
        };
        if let Some(checkpoint) = &self.checkpoint {
            self.note_acknowledgments(checkpoint, &engine);
            checkpoint.trim();
        }
        let checked = engine.check(self.id, || shadow.drops());
        engine.dispatch_events();
        // One that has timed out keeps its error until the program reads it.
        let is_finished = (engine.stack().tcp_readiness(self.id)).contains(Readiness::FINISHED);
        let is_blocked = engine.admission(self.id).is_none() && !is_finished;
        let now = clock::now();
        let bytes = (engine.stack().tcp_info(now, self.id))
            .map_or(0, |it| it.bytes_acked + it.bytes_received);
        drop(engine);
        checked?;
        if self.runtime.options().prefers_faster_path()
            && self.bulk.outgrows_ring(now, bytes, self.calls)
            && self.interface.copies()
        {
            return Err(Reason::Bulk);
        }
        if is_blocked {
            self.renew_admission(shadow)?;
        }
        Ok(())
    }
}

fn frame_options(
    runtime: &Runtime,
    shadow: Shadow<'_>,
    key: &RouteKey,
    config: &SocketConfig,
) -> PathOptions {
    PathOptions {
        vlan: config.vlan,
        ..path_options(shadow, key, config.chosen_hop_limits, runtime.options())
    }
}
