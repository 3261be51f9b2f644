//! Opening an interface's ring: by this process, by the keeper, or ahead of dropping privileges.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use xlio_engine::open_ring;
use xlio_host::sync::lock;
use xlio_host::{Agent, Error, Host, Link, LinuxHost, Reservations};
use xlio_ring::{
    AnyRing, Backend, OpenError, Ring, RingOptions, RuleDelegate, RuleRequest, XdpAttachment,
};

use super::Interface;
use super::sockets::{Engine, SocketEngine};
use crate::Reason;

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
        let reason = Reason::RingNotOpened(error.to_string());
        match error {
            OpenError::Forking => Self::Momentary(reason.into_transient()),
            OpenError::MissingCapability(_)
            | OpenError::NotEthernet
            | OpenError::Unsupported(_) => Self::Permanent(reason),
            _ => Self::Retry(reason),
        }
    }
}

/// Has the keeper make the steering rules of the ring with this number.
struct KeeperRules {
    host: LinuxHost,
    ring: u32,
}

impl RuleDelegate for KeeperRules {
    fn create(&self, device: BorrowedFd<'_>, request: &RuleRequest) -> io::Result<u32> {
        let made = self.host.agent().create_rule(self.ring, device, *request);
        made.map_err(|error| io::Error::other(error.message))
    }

    fn destroy(&self, request: &RuleRequest, handle: u32) -> io::Result<()> {
        let is_there = self.host.agent().destroy_rule(self.ring, *request, handle);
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

    pub(super) fn has_spare_ring(&self) -> bool {
        matches!(*lock(&self.spare), Some(Spare::Mlx5(_)))
    }

    /// Closes what was kept for the next engine.
    pub(crate) fn close_spare(&self) {
        drop(self.take_spare());
    }

    pub(super) fn ring_options(&self, index: u32) -> RingOptions {
        let mut options = RingOptions::new(index);
        options.backend = self.sibling_backend().or(self.name.backend);
        options.pool_limit = self.context.options.memory_limit;
        options.rx_buffers = self.context.options.rx_buffers;
        options.huge_pages = self.context.options.huge_pages;
        options.min_fd = Reservations::floor();
        options.mlx5 = self.context.options.mlx5.clone();
        options
    }

    /// The same for a ring that this process opens. The spare stays until that has succeeded.
    pub(super) fn own_options(&self, index: u32) -> RingOptions {
        let mut options = self.ring_options(index);
        options.xdp_attachment = match &*lock(&self.spare) {
            Some(Spare::Xdp(attachment)) if attachment.ifindex() == index => Some(attachment),
            _ => None,
        }
        .cloned();
        options
    }

    pub(super) fn needs_keeper(&self) -> bool {
        !Agent::is_privileged() && self.context.host.agent().has_keeper()
    }

    /// Opens the ring within the caller's call.
    pub(super) fn start(&self, link: &Link) -> Result<SocketEngine, OpenFailure> {
        self.context.start_keeper_for_rings();
        let needs_keeper = self.needs_keeper();
        let ring = match needs_keeper {
            true => (self.open_with_keeper(link.index))
                .map_err(|error| OpenFailure::Retry(Reason::RingNotOpened(error.message)))?,
            false => {
                open_ring(self.own_options(link.index)).inspect(|it| self.note_own_ring(it))?
            }
        };
        // Attaching an XDP program may have reset the link. Housekeeping hears when it is back.
        let mut link = link.clone();
        link.running = (self.context.host.link(&self.name.name)).is_ok_and(|now| now.running);
        Ok(self.make_engine(ring, link, needs_keeper))
    }

    /// `link` has been read since the ring was opened.
    pub(super) fn make_engine(
        &self,
        ring: AnyRing,
        link: Link,
        is_from_keeper: bool,
    ) -> SocketEngine {
        let (context, name) = (self.context, &self.name.name);
        self.share_flow_map(&ring);
        self.note_backend(ring.backend());
        let mode = (ring.xdp_mode()).map_or_else(String::new, |mode| format!(" ({mode})"));
        tracing::debug!("{name}: opened a {} ring{mode}", ring.backend());
        let mut options = context.engine_options();
        options.nodelay_threshold = context.options.nodelay_threshold;
        options.coalesces_acks = !ring.capabilities().flushes_in_user_space;
        options.waker = context.housekeeper.clone().into();
        let index = link.index;
        let mut engine = Engine::new(ring, context.host.clone(), link, options);
        if is_from_keeper {
            engine.steer_through_keeper(self.number);
        } else if let Some(rules) = engine.ring_mut().flow_rules()
            && let Ok(keeper) = self.register_with_keeper(index)
        {
            rules.delegate_connections(keeper);
            engine.steer_connections_through_keeper(self.number);
        }
        SocketEngine::new(context, engine, self.worker)
    }

    fn share_flow_map(&self, ring: &AnyRing) {
        if let Some(map) = ring.flow_map() {
            self.context.host.agent().share_flow_map(self.number, map);
        }
    }

    pub(super) fn note_own_ring(&self, ring: &AnyRing) {
        // A spare `mlx5` ring is left over from a change of user that kept the privileges.
        self.close_spare();
        if self
            .name
            .backend
            .is_some_and(|named| named != ring.backend())
            && !self.has_sibling_ring()
        {
            let name = &self.name.name;
            self.warn(format_args!("another process holds its xdp queues, so this one uses packet; name it {name}:packet to choose that"));
        }
    }

    fn open_with_keeper(&self, index: u32) -> Result<AnyRing, Error> {
        if self.has_spare_ring()
            && let Some(Spare::Mlx5(mut ring)) = self.take_spare()
            && ring.failure().is_none()
            && let Some(rules) = ring.flow_rules()
            && let Ok(keeper) = self.register_with_keeper(index)
        {
            rules.delegate(keeper);
            return Ok(*ring);
        }
        let mut options = self.begin_with_keeper(self.ring_options(index))?;
        loop {
            if let Some(ring) = self.take_from_keeper(&mut options, true)? {
                return Ok(ring);
            }
        }
    }

    /// Gives the options to [take](Self::take_from_keeper) the ring with. The keeper has no `mlx5`.
    pub(super) fn begin_with_keeper(&self, mut options: RingOptions) -> Result<RingOptions, Error> {
        let xdp_link = match self.take_spare() {
            Some(Spare::Xdp(it)) if it.ifindex() == options.ifindex => it.into_link(),
            _ => None,
        };
        if self.is_on_adapter() {
            self.warn("the process has no privileges for opening an mlx5 ring, so it uses packet; for mlx5, start it as its own user with ambient CAP_NET_RAW and CAP_NET_ADMIN");
        }
        let begun = (self.context.host.agent()).begin_ring(self.number, &options, xdp_link);
        begun.or_else(|error| self.begin_packet_instead(&mut options, error))?;
        Ok(options)
    }

    /// `None` while a ring is still opening.
    pub(super) fn take_from_keeper(
        &self,
        options: &mut RingOptions,
        waits: bool,
    ) -> Result<Option<AnyRing>, Error> {
        let taken = (self.context.host.agent()).take_ring(self.number, options, waits);
        taken.or_else(|error| self.begin_packet_instead(options, error).map(|()| None))
    }

    /// Whatever stands in the way of `xdp`, it is `packet`.
    fn begin_packet_instead(&self, options: &mut RingOptions, error: Error) -> Result<(), Error> {
        if options.backend != Some(Backend::Xdp) {
            return Err(error);
        }
        if !self.has_sibling_ring() {
            self.warn(format_args!("this process uses packet ({error})"));
        }
        options.backend = Some(Backend::Packet);
        (self.context.host.agent()).begin_ring(self.number, options, None)
    }

    /// Whether another engine has a ring here, and so may hold the `xdp` queues.
    fn has_sibling_ring(&self) -> bool {
        self.siblings.rings.load(Relaxed) > self.has_ring().into()
    }

    /// Whether its ring, open or not, passes frames through the kernel's memory.
    pub(crate) fn copies(&self) -> bool {
        let open = (self.engine()).map(|engine| engine.ring().capabilities().flushes_in_user_space);
        !open.unwrap_or_else(|| self.is_on_adapter())
    }

    /// Whether its ring should be `mlx5`.
    pub(crate) fn is_on_adapter(&self) -> bool {
        match self.name.backend {
            None => AnyRing::mlx5_interfaces().contains(&self.name.name),
            named => named == Some(Backend::Mlx5),
        }
    }

    /// Lets the keeper make rules for an `mlx5` ring. It removes any that it has under this number.
    fn register_with_keeper(&self, index: u32) -> Result<Arc<KeeperRules>, Reason> {
        (self.context.host.agent()).delegate_rules(self.number, index)?;
        Ok(self.keeper_rules())
    }

    fn keeper_rules(&self) -> Arc<KeeperRules> {
        let (host, ring) = (self.context.host.clone(), self.number);
        Arc::new(KeeperRules { host, ring })
    }

    /// Before the process drops its privileges, when it has a keeper. Only the process itself can
    /// make an adapter's queues, since they lie in its memory, so it has to do that now.
    pub(crate) fn prepare_to_drop_privileges(&self) {
        // A thread that had begun to open the ring has finished.
        let _ = self.continue_opening();
        self.abandon_opening();
        if let Err(cause) = self.secure_adapter() {
            self.warn(format_args!(
                "{cause}; without its privileges the process will use packet"
            ));
        }
    }

    fn secure_adapter(&self) -> Result<(), Reason> {
        if let Some(mut engine) = self.engine() {
            // The keeper may be newer than the ring.
            self.share_flow_map(engine.ring());
            let (index, is_delegated) = (engine.link().index, engine.keeper_ring().is_some());
            let is_registered = engine.has_keeper_rules();
            if let Some(rules) = engine.ring_mut().flow_rules().filter(|_| !is_delegated) {
                rules.prepare_to_drop_privileges()?;
                rules.delegate(match is_registered {
                    true => self.keeper_rules(),
                    false => self.register_with_keeper(index)?,
                });
                engine.steer_through_keeper(self.number);
            }
            return Ok(());
        }
        if self.engine_number > 0 || lock(&self.spare).is_some() || !self.is_on_adapter() {
            return Ok(());
        }
        let link = xlio_host::Routes::open()?.link(&self.name.name)?;
        let mut options = self.ring_options(link.index);
        options.backend = Some(Backend::Mlx5);
        let mut ring =
            AnyRing::open(&options).map_err(|error| Reason::RingNotOpened(error.to_string()))?;
        if let Some(rules) = ring.flow_rules() {
            rules.prepare_to_drop_privileges()?;
        }
        self.keep_spare(Spare::Mlx5(Box::new(ring)));
        Ok(())
    }
}
