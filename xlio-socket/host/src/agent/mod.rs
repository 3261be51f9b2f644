//! Privileged steps, taken by this process when it may and by the keeper when it may not.

mod admission;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::thread::CapabilitySet;
use serde::de::DeserializeOwned;
use xlio_netstack::TcpSnapshot;
use xlio_ring::{AnyRing, Flow, RingOptions, RingParts, RuleRequest, Transport};

use crate::checkpoint::{Checkpoint, Checkpoints};
use crate::error::Step;
use crate::keeper::{Keeper, Launch, Request, Unstarted};
use crate::netlink::Routes;
use crate::{DatagramContents, Error, Rebuilding, Severity, Shadow, Takeover, inject, repair};

thread_local! {
    static IN_BACKGROUND: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Does what needs CAP_NET_ADMIN and CAP_NET_RAW.
#[derive(Debug, Default)]
pub struct Agent {
    keeper: Option<Keeper>,
    unstarted: Option<Unstarted>,
    flows: admission::Flows,
    checkpoints: Option<Checkpoints>,
    /// The cookies of the parked sockets that the keeper holds.
    held: BTreeSet<u64>,
    /// What to resume with, for sockets that were live when the keeper died.
    rejoined: BTreeMap<u64, TcpSnapshot>,
}

impl Agent {
    /// Whether the calling thread can do without a keeper.
    pub fn is_privileged() -> bool {
        let needed = CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW;
        rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(needed))
    }

    /// Has the calling thread leave to the keeper, where there is one, whatever opens a descriptor.
    ///
    /// The program counts on getting the lowest free number, and does not know of this thread.
    pub fn work_in_background() {
        IN_BACKGROUND.set(true);
    }

    /// Whether the calling thread takes privileged steps itself, rather than through the keeper.
    fn acts_itself(&self) -> bool {
        !self.has_keeper() || (!IN_BACKGROUND.get() && Self::is_privileged())
    }

    /// Runs a step here or in the keeper, and in the other place if the first cannot.
    fn either(
        &mut self,
        request: impl Fn() -> Request,
        shadow: Option<Shadow<'_>>,
        own: impl Fn() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let itself = self.acts_itself();
        let first = if itself {
            own()
        } else {
            self.ask(&request(), shadow)
        };
        match self.may_retry(&first) {
            true if itself => self.ask(&request(), shadow),
            true => own(),
            // The keeper has descriptors free when this process has none.
            false if itself && (first.as_ref()).is_err_and(|it| it.severity == Severity::Later) => {
                match self.ask(&request(), shadow) {
                    Err(error) if error.severity != Severity::Lost => first,
                    second => second,
                }
            }
            false => first,
        }
    }

    /// Starts a keeper, unless one is running already.
    pub fn start_keeper(&mut self, launch: &Launch) -> io::Result<()> {
        if self.keeper.is_none() {
            let unstarted = self.unstarted.take().map_or_else(Unstarted::new, Ok)?;
            self.keeper = Some(unstarted.start(launch)?);
        }
        Ok(())
    }

    /// Opens the descriptors that starting and [preparing](Self::prepare_keeper) the keeper need, so
    /// that a background thread can do those.
    pub fn open_keeper_descriptors(&mut self) -> io::Result<()> {
        match (&mut self.keeper, &mut self.unstarted) {
            (Some(keeper), _) => keeper.connect().map(drop),
            (None, Some(unstarted)) => unstarted.connect(),
            (None, empty) => empty.insert(Unstarted::new()?).connect(),
        }
    }

    /// Waits until the keeper, if there is one, has done what would hold up a first adoption.
    pub fn prepare_keeper(&mut self) {
        self.unstarted = None;
        let _ = self.ask::<()>(&Request::Prepare, None);
    }

    /// Whether a keeper has been started.
    pub fn has_keeper(&self) -> bool {
        self.keeper.is_some()
    }

    /// Closes the parent's connection to the keeper, so that the parent's death is still noticed.
    pub fn after_fork(&mut self) {
        self.flows = admission::Flows::default();
        self.checkpoints = None;
        self.unstarted = None;
        self.held.clear();
        if let Some(keeper) = &mut self.keeper {
            keeper.disconnect();
        }
    }

    fn keeper(&mut self) -> Result<&mut Keeper, Error> {
        (self.keeper.as_mut()).ok_or_else(|| Error::new(Severity::Denied, "there is no keeper"))
    }

    fn ask<T: DeserializeOwned>(
        &mut self,
        request: &Request,
        shadow: Option<Shadow<'_>>,
    ) -> Result<T, Error> {
        Ok(self.keeper()?.ask(request, shadow.map(|it| it.0))?.0)
    }

    fn share(&mut self, request: &Request, descriptor: BorrowedFd<'_>) {
        if let Ok(keeper) = self.keeper() {
            keeper.share(request, descriptor);
        }
    }

    /// Whether a step has failed for lack of a capability, which the other side may have.
    fn may_retry<T>(&self, own: &Result<T, Error>) -> bool {
        self.has_keeper()
            && own
                .as_ref()
                .is_err_and(|error| error.severity == Severity::Denied)
    }

    /// Has the keeper start to open a ring, in place of any earlier one with this small number. It is
    /// `packet` unless `options` name `xdp`, and its flows are steered with [`steer`](Self::steer).
    ///
    /// With `xdp_link`, it takes over the XDP program that this process attached while it had the privileges.
    pub fn begin_ring(
        &mut self,
        ring: u32,
        options: &RingOptions,
        xdp_link: Option<OwnedFd>,
    ) -> Result<(), Error> {
        let request = Request::BeginRing {
            ring,
            interface: options.ifindex,
            backend: options.backend,
            rx_buffers: options.rx_buffers,
        };
        self.ask(&request, xdp_link.as_ref().map(|it| Shadow(it.as_fd())))
    }

    /// The ring that was [begun](Self::begin_ring). Unless it `waits`, that is `None` while it is still opening.
    pub fn take_ring(
        &mut self,
        ring: u32,
        options: &RingOptions,
        waits: bool,
    ) -> Result<Option<AnyRing>, Error> {
        let (description, descriptors): (Option<_>, _) = self
            .keeper()?
            .ask(&Request::TakeRing { ring, waits }, None)?;
        (description.map(|description| assemble(description, descriptors, options))).transpose()
    }

    /// Has the keeper steer for an `mlx5` ring that this process opened, under this small number.
    pub fn delegate_rules(&mut self, ring: u32, interface: u32) -> Result<(), Error> {
        self.ask(&Request::DelegateRules { ring, interface }, None)
    }

    /// Has the keeper make a rule for a flow that was [steered](Self::steer) to such a ring.
    pub fn create_rule(
        &mut self,
        ring: u32,
        device: BorrowedFd<'_>,
        rule: RuleRequest,
    ) -> Result<u32, Error> {
        self.ask(&Request::CreateRule { ring, rule }, Some(Shadow(device)))
    }

    /// Undoes [`create_rule`](Self::create_rule). False if the keeper is gone.
    pub fn destroy_rule(&mut self, ring: u32, rule: RuleRequest, handle: u32) -> bool {
        let reply = self.ask::<()>(&Request::DestroyRule { ring, rule, handle }, None);
        !reply.is_err_and(|error| error.severity == Severity::Denied)
    }

    /// Has the keeper let go of a ring.
    pub fn close_ring(&mut self, ring: u32) {
        let _ = self.ask::<()>(&Request::CloseRing { ring }, None);
    }

    /// Steers one of `shadow`'s flows to a ring that the keeper opened.
    pub fn steer(&mut self, shadow: Shadow<'_>, ring: u32, flow: Flow) -> Result<(), Error> {
        self.ask(&Request::Steer { ring, flow }, Some(shadow))
    }

    /// Undoes [`steer`](Self::steer).
    pub fn unsteer(&mut self, ring: u32, flow: Flow) {
        let _ = self.ask::<()>(&Request::Unsteer { ring, flow }, None);
    }

    /// Has the kernel resolve or confirm a next hop.
    pub fn solicit(&mut self, routes: &Routes, interface: u32, address: IpAddr) {
        if self.may_retry(
            &routes
                .solicit(interface, address)
                .step("soliciting a neighbour"),
        ) {
            let _ = self.ask::<()>(&Request::Solicit { interface, address }, None);
        }
    }

    /// Lets the keeper take flows from a ring that this process steers itself, while the process is stopped.
    pub fn share_flow_map(&mut self, ring: u32, map: BorrowedFd<'_>) {
        self.share(&Request::ShareFlowMap { ring }, map);
    }

    /// [`repair::park`]. For a takeover, the keeper does it, and holds the socket until it is restored or released.
    pub fn park(
        &mut self,
        shadow: Shadow<'_>,
        interface: u32,
        takeover: Takeover,
    ) -> Result<TcpSnapshot, Error> {
        let cookie = shadow.cookie().step("SO_COOKIE")?;
        let request = Request::Park {
            interface,
            may_stand_in: takeover == Takeover::WhenDeadOrStopped,
        };
        if takeover == Takeover::Never {
            let own = repair::park(shadow);
            if !self.may_retry(&own) {
                return own;
            }
            let parked = self.ask(&request, Some(shadow));
            let _ = self.ask::<()>(
                &Request::Release {
                    cookie,
                    reset: false,
                },
                None,
            );
            return parked;
        }
        match self.ask(&request, Some(shadow)) {
            // There is no keeper, or it has gone.
            Err(error) if error.severity == Severity::Denied => repair::park(shadow),
            parked => parked.inspect(|_| _ = self.held.insert(cookie)),
        }
    }

    /// Takes a step of a hand-back in the keeper, if that holds the socket and is still there.
    fn ask_if_held(
        &mut self,
        shadow: Shadow<'_>,
        request: impl FnOnce(u64) -> Request,
    ) -> Option<Result<(), Error>> {
        let cookie = shadow.cookie().ok().filter(|it| self.held.contains(it))?;
        let request = request(cookie);
        let result = self.ask(&request, None);
        let is_gone = self.may_retry(&result) && self.keeper.as_ref()?.has_failed();
        if is_gone || (result.is_ok() && matches!(request, Request::ResumeHeld { .. })) {
            self.held.remove(&cookie);
        }
        (!is_gone).then_some(result)
    }

    /// Starts the record from which the keeper hands a parked connection back if this process dies.
    /// `None` if there is no keeper.
    pub fn checkpoint(
        &mut self,
        cookie: u64,
        snapshot: &TcpSnapshot,
    ) -> Result<Option<Checkpoint>, Error> {
        self.open_checkpoints()?;
        let added = self
            .checkpoints
            .as_ref()
            .map(|all| all.add(cookie, snapshot));
        added.transpose().step("making a checkpoint")
    }

    /// Makes the file for [checkpoints](Self::checkpoint), ahead of the first.
    pub fn open_checkpoints(&mut self) -> Result<(), Error> {
        if self.checkpoints.is_none() && self.has_keeper() {
            self.open_review_requests().step("eventfd")?;
            // A keeper that has died takes nothing over, which is no reason to stay on the kernel.
            let share = |file: BorrowedFd<'_>| self.share(&Request::ShareCheckpoints, file);
            self.checkpoints =
                Some(Checkpoints::open(share).step("making a file for checkpoints")?);
        }
        Ok(())
    }

    /// [`repair::rebuild`].
    pub fn rebuild(
        &mut self,
        shadow: Shadow<'_>,
        snapshot: &TcpSnapshot,
        mut how: Rebuilding,
    ) -> Result<(), Error> {
        let held = |cookie| Request::RebuildHeld {
            cookie,
            snapshot: snapshot.clone(),
            how,
        };
        if let Some(result) = self.ask_if_held(shadow, held) {
            return result;
        }
        // A keeper that has died has taken with it the steering of the rings that it opened.
        how.is_exposed |= self.keeper.as_ref().is_some_and(Keeper::has_failed);
        // The keeper has died while the kernel stood in.
        if !repair::is_parked(shadow) && Self::is_privileged() {
            let ends = repair::Ends::of(shadow).map_err(|error| error.graded(Severity::Lost))?;
            let (cookie, joint) = (
                shadow.cookie().step("SO_COOKIE")?,
                repair::rejoin(shadow, ends, snapshot.clone(), how.if_no_route)?,
            );
            self.rejoined.insert(cookie, joint);
            return Ok(());
        }
        let request = || Request::Rebuild {
            snapshot: snapshot.clone(),
            how,
        };
        self.either(request, Some(shadow), || {
            repair::rebuild(shadow, snapshot, how)
        })
    }

    /// [`repair::resume`]. The keeper lets go of the socket.
    pub fn resume(&mut self, shadow: Shadow<'_>, snapshot: &TcpSnapshot) -> Result<(), Error> {
        if let Some(result) = self.ask_if_held(shadow, |cookie| Request::ResumeHeld { cookie }) {
            return result;
        }
        if !repair::is_parked(shadow) {
            // The keeper has done it, and died.
            return Ok(());
        }
        let joint = shadow
            .cookie()
            .ok()
            .and_then(|it| self.rejoined.remove(&it));
        let snapshot = joint.as_ref().unwrap_or(snapshot);
        let request = || Request::Resume {
            snapshot: snapshot.clone(),
        };
        self.either(request, Some(shadow), || repair::resume(shadow, snapshot))
    }

    /// Tells the keeper to let go of a socket, and with `reset` to make its peer notice.
    pub fn release(&mut self, cookie: u64, reset: bool) {
        if self.held.remove(&cookie) {
            let _ = self.ask::<()>(&Request::Release { cookie, reset }, None);
        }
    }

    /// Puts a datagram that we received for `shadow` in its kernel queue. Multicast that `is_shared` with
    /// other sockets on that port goes to this one alone, which should have the [preference](crate::Preference).
    pub fn redeliver(
        &mut self,
        shadow: Shadow<'_>,
        from: SocketAddr,
        to: SocketAddr,
        interface: u32,
        is_shared: bool,
        contents: DatagramContents,
    ) {
        let flow = Flow {
            transport: Transport::Udp,
            local: to,
            remote: Some(from),
        };
        let request = || Request::Redeliver {
            flow,
            interface,
            is_shared,
            contents: contents.clone(),
        };
        let sent = self.either(request, Some(shadow), || {
            match is_shared {
                true => crate::shared_port::redeliver(shadow, from, to, interface, &contents),
                false => inject::datagram(from, to, interface, &contents),
            }
            .step("injecting a datagram")
        });
        if is_shared && sent.is_err() {
            // This way needs no netlink socket. The others had better get it twice than this one not at all.
            let _ = inject::datagram(from, to, interface, &contents);
        }
    }
}

/// A ring from the keeper's answer.
fn assemble(
    description: Vec<u8>,
    descriptors: Vec<OwnedFd>,
    options: &RingOptions,
) -> Result<AnyRing, Error> {
    let parts = RingParts {
        descriptors,
        description,
    };
    // SAFETY: the keeper has made the parts for this answer, and keeps only their steering.
    let ring = unsafe { AnyRing::from_parts(parts, options) };
    ring.map_err(|error| Error::new(Severity::Never, error.to_string()))
}
