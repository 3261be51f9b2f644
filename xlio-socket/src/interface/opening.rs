//! Opening an interface's ring: by this process, by the keeper, or ahead of dropping privileges.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;

use xlio_host::{Agent, Link, Reservations};
use xlio_ring::{
    AnyRing, Backend, OpenError, Ring, RingOptions, RuleDelegate, RuleRequest, XdpAttachment,
};

use super::Interface;
use crate::engine::Engine;
use crate::{Reason, Runtime, lock};

/// Falls back to `packet` where another ring has the interface's `xdp` queues, and says so.
pub(crate) fn open_ring(mut options: RingOptions) -> Result<(AnyRing, bool), OpenError> {
    match AnyRing::open(&options) {
        Err(OpenError::Held) => {
            options.backend = Some(Backend::Packet);
            Ok((AnyRing::open(&options)?, true))
        }
        other => Ok((other?, false)),
    }
}

/// What an interface keeps for its next engine.
pub(super) enum Spare {
    /// Detaching the program and attaching it again would reset the link twice.
    Xdp(XdpAttachment),
    /// Opened while the process had the privileges.
    Mlx5(Box<AnyRing>),
}

impl Spare {
    fn descriptors(&self) -> Vec<RawFd> {
        match self {
            Self::Xdp(attachment) => attachment.descriptors().into(),
            Self::Mlx5(ring) => ring.descriptors(),
        }
    }

    /// In a new process, where a ring's memory is not even mapped.
    pub(super) fn disown(self) {
        for fd in self.descriptors() {
            // SAFETY: it owns them, and is never used or dropped.
            unsafe { Reservations::close(fd) };
        }
        std::mem::forget(self);
    }
}

/// Why a ring did not open.
pub(super) enum OpenFailure {
    /// The very next try may succeed.
    Momentary(Reason),
    /// A later one may.
    Retry(Reason),
    Permanent(Reason),
}

impl From<OpenError> for OpenFailure {
    fn from(error: OpenError) -> Self {
        let reason = |lasting| Reason::new(error.to_string(), lasting);
        match error {
            OpenError::Forking => Self::Momentary(reason(false)),
            OpenError::MissingCapability(_)
            | OpenError::NotEthernet
            | OpenError::Unsupported(_) => Self::Permanent(reason(true)),
            _ => Self::Retry(reason(false)),
        }
    }
}

/// Has the keeper make the steering rules of the ring with this number.
struct KeeperRules(&'static Runtime, u32);

impl RuleDelegate for KeeperRules {
    fn create(&self, device: BorrowedFd<'_>, request: &RuleRequest) -> io::Result<u32> {
        let made = lock(&self.0.agent).create_rule(self.1, device, *request);
        made.map_err(|error| io::Error::other(error.message))
    }

    fn destroy(&self, request: &RuleRequest, handle: u32) -> io::Result<()> {
        let is_there = lock(&self.0.agent).destroy_rule(self.1, *request, handle);
        is_there
            .then_some(())
            .ok_or(io::ErrorKind::BrokenPipe.into())
    }
}

impl Interface {
    pub(super) fn keep_spare(&self, spare: Spare) {
        (spare.descriptors().into_iter()).for_each(|fd| Reservations::report(fd, true));
        *lock(&self.spare) = Some(spare);
    }

    fn take_spare(&self) -> Option<Spare> {
        let spare = lock(&self.spare).take()?;
        (spare.descriptors().into_iter()).for_each(|fd| Reservations::report(fd, false));
        Some(spare)
    }

    /// Closes what was kept for the next engine.
    pub(crate) fn close_spare(&self) {
        drop(self.take_spare());
    }

    fn ring_options(&self, runtime: &Runtime, index: u32) -> RingOptions {
        let mut options = RingOptions::new(index);
        options.backend = self.name.backend;
        options.pool_limit = runtime.options.memory_limit;
        options.min_fd = Reservations::floor();
        options.mlx5 = runtime.options.mlx5.clone();
        options
    }

    pub(super) fn start(
        &self,
        runtime: &'static Runtime,
        link: &Link,
    ) -> Result<Engine, OpenFailure> {
        // As a namespace's init the program would have the keeper for a child, and its death ends both.
        if !rustix::process::getpid().is_init() {
            runtime.start_keeper();
        }
        let options = self.ring_options(runtime, link.index);
        let delegated = lock(&runtime.agent).has_keeper() && !Agent::is_privileged();
        let ring = match delegated {
            true => self.open_with_keeper(runtime, options)?,
            false => self.open_here(runtime, options)?,
        };
        let mode = ring
            .xdp_mode()
            .map_or_else(String::new, |mode| format!(" ({mode})"));
        tracing::debug!("{}: opened a {} ring{mode}", self.name.name, ring.backend());
        let worker = self.worker.map(|worker| &runtime.workers.all[worker]);
        Ok(Engine::new(
            runtime,
            ring,
            link.clone(),
            delegated.then_some(self.number),
            worker,
        ))
    }

    fn open_here(&self, runtime: &Runtime, mut options: RingOptions) -> Result<AnyRing, OpenError> {
        // A spare `mlx5` ring is left over from a change of user that kept the privileges.
        if let Some(Spare::Xdp(attachment)) = self.take_spare() {
            options.xdp_attachment = Some(attachment);
        }
        let attachment = options.xdp_attachment.clone();
        let (ring, was_held) = open_ring(options).inspect_err(|_| {
            attachment
                .into_iter()
                .for_each(|it| self.keep_spare(Spare::Xdp(it)))
        })?;
        let name = &self.name.name;
        if was_held && !self.has_open_sibling(runtime) {
            self.warn(format_args!("another process holds its xdp queues, so this one uses packet; name it {name}:packet to choose that"));
        }
        Ok(ring)
    }

    /// Whatever stands in the way of `mlx5` or `xdp`, it is `packet`.
    fn open_with_keeper(
        &self,
        runtime: &'static Runtime,
        mut options: RingOptions,
    ) -> Result<AnyRing, OpenFailure> {
        let mut xdp_link = None;
        match self.take_spare() {
            Some(Spare::Mlx5(mut ring)) => {
                let index = options.ifindex;
                if ring.failure().is_none()
                    && self.delegate_rules(runtime, &mut ring, index).is_ok()
                {
                    return Ok(*ring);
                }
            }
            Some(Spare::Xdp(attachment)) if attachment.ifindex() == options.ifindex => {
                xdp_link = attachment.into_link()
            }
            _ => {}
        }
        if self.is_on_adapter() {
            self.warn("the process has no privileges for opening an mlx5 ring, so it uses packet; for mlx5, start it as its own user with ambient CAP_NET_RAW and CAP_NET_ADMIN");
        }
        let mut agent = lock(&runtime.agent);
        if options.backend == Some(Backend::Xdp) {
            match agent.open_ring(self.number, &options, xdp_link) {
                Ok(ring) => return Ok(ring),
                Err(_) if self.has_open_sibling(runtime) => {}
                Err(error) => self.warn(format_args!("this process uses packet ({error})")),
            }
        }
        options.backend = Some(Backend::Packet);
        (agent.open_ring(self.number, &options, None))
            .map_err(|error| OpenFailure::Retry(Reason::new(error.message, false)))
    }

    /// Whether another worker has a ring here, and so may hold the `xdp` queues.
    fn has_open_sibling(&self, runtime: &Runtime) -> bool {
        (runtime.interfaces.iter())
            .any(|other| other.name.name == self.name.name && other.index() != 0)
    }

    /// Whether its ring should be `mlx5`.
    fn is_on_adapter(&self) -> bool {
        match self.name.backend {
            None => AnyRing::mlx5_interfaces().contains(&self.name.name),
            named => named == Some(Backend::Mlx5),
        }
    }

    fn delegate_rules(
        &self,
        runtime: &'static Runtime,
        ring: &mut AnyRing,
        index: u32,
    ) -> Result<(), Reason> {
        lock(&runtime.agent).delegate_rules(self.number, index)?;
        if let Some(rules) = ring.flow_rules() {
            rules.delegate(Arc::new(KeeperRules(runtime, self.number)));
        }
        Ok(())
    }

    /// Before the process drops its privileges, when it has a keeper. Only the process itself can
    /// make an adapter's queues, since they lie in its memory, so it has to do that now.
    pub(crate) fn prepare_to_drop_privileges(&self, runtime: &'static Runtime) {
        if let Err(cause) = self.secure_adapter(runtime) {
            self.warn(format_args!(
                "{cause}; without its privileges the process will use packet"
            ));
        }
    }

    fn secure_adapter(&self, runtime: &'static Runtime) -> Result<(), Reason> {
        if let Some(mut engine) = self.engine() {
            if engine.stack.ring().backend() == Backend::Mlx5 && engine.delegated.is_none() {
                let index = engine.link.index;
                engine
                    .stack
                    .ring_mut()
                    .flow_rules()
                    .map_or(Ok(()), |rules| rules.prepare_to_drop_privileges())?;
                self.delegate_rules(runtime, engine.stack.ring_mut(), index)?;
                engine.delegated = Some(self.number);
            }
            return Ok(());
        }
        if lock(&self.spare).is_some() || !self.is_on_adapter() {
            return Ok(());
        }
        let link = xlio_host::Routes::open()?.link(&self.name.name)?;
        let mut options = self.ring_options(runtime, link.index);
        options.backend = Some(Backend::Mlx5);
        let mut ring =
            AnyRing::open(&options).map_err(|error| Reason::new(error.to_string(), false))?;
        ring.flow_rules()
            .map_or(Ok(()), |rules| rules.prepare_to_drop_privileges())?;
        self.keep_spare(Spare::Mlx5(Box::new(ring)));
        Ok(())
    }
}
