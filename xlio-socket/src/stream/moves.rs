//! A connection's way onto an engine, and its ways off.

use std::sync::Arc;

use libc::SOL_SOCKET;
use xlio_host::policy::{Direction, Release, Request};
use xlio_host::{Checkpoint, Error, Severity, Shadow, repair};
use xlio_netstack::{Readiness, TcpError, TcpStack, TcpState};
use xlio_ring::{Flow, Transport};

use super::Stream;
use super::options::Settings;
use crate::admission::Admitted;
use crate::endpoint::Choices;
use crate::engine::Engine;
use crate::network::{Hop, hop_limit, route_key};
use crate::{Endpoint, Reason, Runtime, clock, lock};

/// Timeouts after which a connection that has heard nothing since adoption gives up on us.
const SUSPECT_BACKOFF: u32 = 2;

/// Evidence that the peer's packets reach the shadow but not the ring.
#[derive(Default)]
pub(super) struct Silence {
    segments: u64,
    drops: u32,
    strikes: u32,
}

impl Stream {
    /// Takes an established connection from the kernel. `commit` has the last word before that.
    pub(crate) fn adopt(
        runtime: &'static Runtime,
        owner: &Arc<Endpoint>,
        shadow: Shadow<'_>,
        choices: &Choices,
        commit: impl FnOnce() -> Result<(), Reason>,
    ) -> Result<Self, Reason> {
        let remote = shadow
            .remote()
            .map_err(|_| Reason::passing("it is not connected"))?;
        let key = route_key(shadow, Transport::Tcp, shadow.local()?, remote);
        let hop = runtime.hop(&key)?;
        runtime.check_capabilities()?;
        let carrier = hop.interface.name.carrier();
        let request = Request::new(shadow, key, hop.link.index, Direction::Both, carrier);
        let admitted = runtime.admit(shadow, request)?;
        Self::take(runtime, owner, shadow, choices, hop, admitted, commit)
            .inspect_err(|_| runtime.release(admitted, Release::Returned))
    }

    fn take(
        runtime: &'static Runtime,
        owner: &Arc<Endpoint>,
        shadow: Shadow<'_>,
        choices: &Choices,
        mut hop: Hop,
        admitted: Admitted,
        commit: impl FnOnce() -> Result<(), Reason>,
    ) -> Result<Self, Reason> {
        let key = admitted.request.key;
        let settings = Settings::read(runtime, shadow, choices)?;
        let mut path = runtime.path(&hop, &key, hop_limit(shadow, key.remote.ip()), None)?;
        path.vlan = settings.vlan;
        commit()?;

        let awaited = choices.awaited_worker.take().map(|claim| claim.worker);
        hop.interface = runtime.assign(hop.interface, choices.affinity.or(awaited));
        // Frames wait in the ring while we hold its lock, so none is lost between the two stacks.
        let mut engine = hop.interface.open(runtime, &hop.link)?;
        let flow = Flow {
            transport: Transport::Tcp,
            local: key.local,
            remote: Some(key.remote),
        };
        let cookie = shadow.cookie()?;
        let claim = || (hop.interface.worker).map(|worker| runtime.workers.claim(worker));
        engine
            .prepare(&flow)
            .inspect_err(|_| _ = choices.awaited_worker.replace(claim()))?;
        engine.drain(clock::now());
        engine.steer(shadow, flow)?;
        let before = shadow.tcp_info().inspect_err(|_| engine.unsteer(flow))?;
        // The parked shadow must not probe, hear nothing and give up.
        let _ = shadow.set(SOL_SOCKET, libc::SO_KEEPALIVE, &0);
        let (mut agent, mut inherited, mut checkpoint) = (lock(&runtime.agent), 0, None);
        let adopted = agent.park(shadow).and_then(|mut snapshot| {
            inherited = snapshot.send_queue.len() as u64;
            snapshot.mss = snapshot.mss.min(runtime.options.mss.unwrap_or(u16::MAX));
            let token = engine.owners.vacant_key();
            let imported = agent.checkpoint(cookie, &snapshot).and_then(|made| {
                checkpoint = made;
                let options = &settings.options;
                (engine
                    .stack
                    .tcp_import(clock::now(), &snapshot, path, options, token as u64))
                .map_err(|error| {
                    Error::new(
                        Severity::Later,
                        format!("the stack did not take it: {error:?}"),
                    )
                })
            });
            imported.map(|id| (id, token)).or_else(|error| {
                let restored = agent.restore(shadow, snapshot);
                checkpoint.take().into_iter().for_each(Checkpoint::remove);
                restored.and(Err(error))
            })
        });
        drop(agent);
        let (id, token) = adopted.inspect_err(|error| {
            engine.unsteer(flow);
            settings.put_back(shadow);
            if error.severity == Severity::Lost {
                tracing::error!(
                    "the connection from {} to {} is lost: {error}",
                    key.local,
                    key.remote
                );
            }
        })?;
        engine.owners.insert(owner.clone());
        // Segments may have come since. Parking clears the counters if it has to reconnect.
        let since = shadow.tcp_info().ok();
        let before = since
            .filter(|since| since.segs_in > before.segs_in)
            .unwrap_or(before);
        let Engine {
            dispatcher, stack, ..
        } = &mut *engine;
        let proxy = dispatcher.as_mut().map(|dispatcher| {
            let proxy = dispatcher.add(hop.interface, token, id);
            dispatcher.reopen(stack, token, &settings.options);
            Box::new(proxy)
        });
        engine.poll(clock::now());
        let silence = Silence {
            drops: shadow.drops(),
            ..Silence::default()
        };
        Ok(Self {
            runtime,
            interface: hop.interface,
            id,
            token,
            cookie,
            checkpoint,
            flow,
            key,
            path,
            admitted: Some(admitted),
            settings,
            before,
            inherited,
            silence,
            autocork: Default::default(),
            proxy,
        })
    }

    /// After a failure the stream is still on its engine.
    pub(crate) fn hand_back(&mut self, shadow: Shadow<'_>) -> Result<(), Error> {
        let gone = || Error::new(Severity::Lost, "the stack no longer has it");
        let mut engine = self.engine().map_err(|_| gone())?;
        let heard = engine
            .stack
            .tcp_info(clock::now(), self.id)
            .is_some_and(|info| info.segments_in > 0);
        let mut steered = engine.diverts(&self.flow)
            && heard
            && self.silence.strikes == 0
            && lock(&self.runtime.agent).acts_itself();
        if !steered {
            engine.unsteer(self.flow);
        }
        engine.drain(clock::now());
        let snapshot = engine
            .stack
            .tcp_export(clock::now(), self.id)
            .ok_or_else(gone);
        let how = match snapshot.as_ref().map(|snapshot| snapshot.state) {
            Ok(TcpState::Closed | TcpState::TimeWait) => Release::Closed,
            _ => Release::Returned,
        };
        let restored = snapshot.and_then(|snapshot| {
            if self.settings.reuse_address {
                let _ = shadow.set(SOL_SOCKET, libc::SO_REUSEADDR, &1);
            }
            if !steered {
                return lock(&self.runtime.agent).restore(shadow, snapshot);
            }
            repair::restore_diverted(shadow, &snapshot, || {
                engine.unsteer(self.flow);
                steered = false;
            })?;
            lock(&self.runtime.agent).release(self.cookie, false);
            Ok(())
        });
        if restored.is_ok() {
            self.forget(&mut engine);
            self.settings.put_back(shadow);
            drop(engine);
            self.leave(how);
        } else if !steered {
            let _ = engine.steer(shadow, self.flow);
        }
        restored
    }

    /// Resets a connection that can go nowhere. Calls on its shadow then fail.
    pub(crate) fn abort(&mut self, shadow: Shadow<'_>) {
        if let Ok(mut engine) = self.engine() {
            let now = clock::now();
            engine.stack.tcp(self.id).close(now, true);
            engine.flush(now);
            engine.unsteer(self.flow);
            self.forget(&mut engine);
        }
        lock(&self.runtime.agent).release(self.cookie, true);
        self.leave(Release::Closed);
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
        engine.stack.tcp(self.id).close(
            now,
            self.settings.linger == Some(0) || self.runtime.options.abort_on_close,
        );
        engine.flush(now);
        let is_finished = engine
            .stack
            .tcp_readiness(self.id)
            .contains(Readiness::FINISHED);
        // The program may not call again for long, and the peer's port is taken until its FIN is acknowledged.
        if !is_finished && std::mem::take(&mut engine.driven) {
            self.runtime.kick();
        }
        is_finished
    }

    /// Our close is complete. A parked shadow closes silently.
    pub(crate) fn finish(&mut self) {
        if let Ok(mut engine) = self.engine() {
            engine.unsteer(self.flow);
            self.forget(&mut engine);
        }
        self.leave(Release::Closed);
        lock(&self.runtime.agent).release(self.cookie, false);
    }

    /// It is off its engine for good.
    fn leave(&mut self, how: Release) {
        self.checkpoint
            .take()
            .into_iter()
            .for_each(Checkpoint::remove);
        self.release(how);
    }

    fn forget(&self, engine: &mut Engine) {
        engine.acknowledged = engine.acknowledged
            || engine
                .stack
                .tcp_info(clock::now(), self.id)
                .is_some_and(|info| info.bytes_acked > self.inherited);
        engine.stack.tcp(self.id).remove();
        engine.owners.try_remove(self.token);
        engine
            .dispatcher
            .iter_mut()
            .for_each(|dispatcher| dispatcher.remove(self.token));
    }

    /// Follows the kernel's routes. One that has none is blocked by the review that follows.
    pub(crate) fn reroute(&mut self, shadow: Shadow<'_>) -> Result<(), Reason> {
        let moved = Reason::passing("its route has moved");
        let hop = match self.runtime.hop(&self.key) {
            Ok(hop) if hop.interface.name == self.interface.name => hop,
            Err(reason) if !reason.is_lasting() => return Ok(()),
            _ => return Err(moved),
        };
        let mut path = self.runtime.path(
            &hop,
            &self.key,
            hop_limit(shadow, self.key.remote.ip()),
            Some(self.path.destination),
        )?;
        (path.vlan, path.blocked) = (self.settings.vlan, self.path.blocked);
        self.set_path(path);
        Ok(())
    }

    /// Finds a connection that has ended, or whose packets take a way that the ring cannot see.
    pub(crate) fn examine(&mut self, shadow: Shadow<'_>) -> Result<(), Reason> {
        // This only looks, so a proxy may go on meanwhile.
        let Some(mut engine) = self.interface.engine() else {
            return Ok(());
        };
        let now = clock::now();
        // A parked shadow would swallow a new connection between the same ports.
        if engine
            .stack
            .tcp_readiness(self.id)
            .contains(Readiness::FINISHED)
        {
            // The kernel can be told only of a reset, so any other error waits here to be read.
            let error = engine
                .stack
                .tcp_export(now, self.id)
                .and_then(|snapshot| snapshot.error);
            return match error {
                Some(TcpError::TimedOut | TcpError::Unreachable) => Ok(()),
                _ => Err(Reason::lasting("it has ended")),
            };
        }
        if let Some(checkpoint) = &self.checkpoint {
            self.note_acknowledgments(checkpoint, &engine);
            checkpoint.trim();
        }
        if self.admitted.is_none() {
            drop(engine);
            return Ok(self.renew_admission(shadow)?);
        }
        let Some(info) = engine.stack.tcp_info(now, self.id) else {
            return Ok(());
        };
        engine.acknowledged |= info.bytes_acked > self.inherited;
        if info.backoff >= SUSPECT_BACKOFF && engine.retire_if_unproven() {
            return Err(Reason::NOT_RECEIVING);
        }
        // Its segments may be too large for the path, and only the kernel would hear of that.
        if info.backoff >= SUSPECT_BACKOFF && engine.stack.ring_mut().misses_icmp(&self.flow) {
            return Err(Reason::lasting(
                "it stalled, and its ring gets no ICMP errors",
            ));
        }
        if info.segments_in != self.silence.segments {
            (self.silence.segments, self.silence.strikes) = (info.segments_in, 0);
            return Ok(());
        }
        if info.segments_in == 0 && info.backoff >= SUSPECT_BACKOFF {
            return Err(Reason::NOT_RECEIVING);
        }
        // The first rise may be old: the shadow also drops its copies of what we do receive.
        let drops = shadow.drops();
        if std::mem::replace(&mut self.silence.drops, drops) != drops {
            engine.drain(now);
            let heard = engine
                .stack
                .tcp_info(now, self.id)
                .is_some_and(|after| after.segments_in != info.segments_in);
            self.silence.strikes += u32::from(!heard);
        }
        if self.silence.strikes > u32::from(info.segments_in != 0) {
            engine.retire_if_unproven();
            Err(Reason::NOT_RECEIVING)
        } else {
            Ok(())
        }
    }
}
