//! The `mlx5` back end: queues of our own on an NVIDIA adapter, written and read directly.
//!
//! libibverbs and libmlx5 only make the queues and the steering rules. Each [`port`] has a send queue
//! ([`sq`]), a receive queue ([`rq`]), and a completion queue ([`cq`]) for each. The ring writes work
//! queue entries ([WQEs](wqe)) and rings doorbells itself, and polls for completion queue entries
//! (CQEs), so no packet costs a system call. The names are those of the adapter's programming manual
//! and of Linux's driver.
//!
//! [`transmit`] and [`poll`] are the data path. [`rules`] steers flows to the RQ, through the firmware
//! and so slowly, and [`filter`] drops what those rules cannot. A ring has several ports on a [`bond`].

mod barrier;
mod bond;
mod bounce;
mod buffers;
mod clock;
mod clock_queue;
mod cq;
mod delegation;
mod filter;
mod firmware;
mod flow_rules;
mod keys;
mod moderation;
mod poll;
mod port;
mod rq;
mod rules;
mod sq;
mod target;
mod template;
mod transmit;
mod wqe;

use std::ffi::{CStr, c_void};
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::NonNull;
use std::time::{Duration, Instant};
use std::{fmt, io};

use xlio_verbs::fork::Permit;
use xlio_verbs::topology::{BondMode, DevicePort, Topology, Vlan};
use xlio_verbs::{Device, ProtectionDomain};

use super::error::Context;
use super::interface::{self, Interface};
use super::steering::is_shared;
use super::sys::Fd;
use super::{Mlx5Options, Moderation, OpenError, RingOptions, RingStats, Strides, Timestamps};
use crate::offload::ETHERNET;
use crate::{
    Capabilities, Flow, FlowRules, OwnedPool, Pool, Ring, RxPiece, Transport, TxError, TxFrame,
};
use bond::Bond;
use bounce::BounceBuffers;
use buffers::{Buffers, Shape};
use cq::CqeError;
pub use delegation::{ForeignRule, RuleMaker};
use filter::ReceiveFilter;
use firmware::{Installer, RuleDestinations};
use port::{Port, refusal};
use rq::ReceiveState;
use rules::Rules;
use target::LinkHeader;
use template::WqeTemplate;

/// A ring gives up at this many errors, unless it had this long without one in between.
const MAX_ERRORS: u32 = 4;
const ERROR_WINDOW: Duration = Duration::from_secs(10);

#[inline(always)]
fn first(ports: &mut [Port]) -> &mut Port {
    // SAFETY: a ring has at least one port.
    unsafe { ports.get_unchecked_mut(0) }
}

/// Rules are dropped first, then the queues, and only then their memory.
pub struct Mlx5Ring {
    rules: Rules,
    ports: Vec<Port>,
    pool: OwnedPool,
    rx: ReceiveState,
    /// The longest frame that may take the fast path: 0 on a VLAN, on a bond, and after a failure.
    fast_path_limit: usize,
    /// The templates of the last such frames with a payload, and without.
    data_template: WqeTemplate,
    ack_template: WqeTemplate,
    capabilities: Capabilities,
    vlan: Option<Vlan>,
    bond: Option<Bond>,
    /// The port that was polled first last time.
    first_polled: usize,
    interface: Interface,
    /// A head with its VLAN tag.
    scratch: Vec<u8>,
    /// Queue errors in close succession, and when the last was.
    errors: u32,
    last_error: Instant,
    has_failed: bool,
    hashes: bool,
    /// Multicast or broadcast is steered, so every frame has to pass the receive filter.
    has_groups: bool,
    /// Present once the process may have lost the right to pin memory.
    bounce: Option<BounceBuffers>,
}

fn topology(interface: &Interface) -> Result<Topology, OpenError> {
    let name = CStr::from_bytes_until_nul(&interface.name).ok();
    let topology = name.and_then(|name| Topology::of(name.to_str().ok()?).ok());
    topology
        .filter(Topology::is_mlx5)
        .ok_or(OpenError::NoAdapter)
}

impl Mlx5Ring {
    /// A deep receive queue may be more than the process may pin, or the adapter can make.
    pub fn open(interface: &Interface, options: &RingOptions) -> Result<Self, OpenError> {
        match Self::open_exactly(interface, options) {
            Err(OpenError::Adapter(cause)) if options.rx_buffers > 0 || options.huge_pages => {
                let mut usual = options.clone();
                (usual.rx_buffers, usual.huge_pages) = (0, false);
                let ring = Self::open_exactly(interface, &usual)?;
                tracing::warn!("mlx5 has its usual receive queue, in ordinary pages: {cause}");
                Ok(ring)
            }
            result => result,
        }
    }

    fn open_exactly(interface: &Interface, options: &RingOptions) -> Result<Self, OpenError> {
        let _permit = Permit::take().ok_or(OpenError::Forking)?;
        let topology = topology(interface)?;
        if !barrier::IS_IMPLEMENTED {
            return Err(OpenError::Unsupported("mlx5 on this processor"));
        }
        if topology
            .bond
            .as_ref()
            .is_some_and(|bond| bond.mode == BondMode::Other)
        {
            return Err(OpenError::Unsupported(
                "bonds other than active-backup and 802.3ad",
            ));
        }
        let mtu = topology
            .members
            .iter()
            .map(|member| member.mtu)
            .fold(interface.mtu, u32::max);
        let link = LinkHeader {
            mac: interface.address,
            vlan: topology.vlan,
        };
        let filter = ReceiveFilter::open(interface.index, link, options.min_fd)?;

        let (mut places, mut members) = (Vec::<DevicePort>::new(), Vec::new());
        for (name, place) in topology
            .members
            .into_iter()
            .filter_map(|member| Some((member.name, member.port?)))
        {
            let index = places
                .iter()
                .position(|other| *other == place)
                .unwrap_or(places.len());
            places.extend((index == places.len()).then_some(place));
            members.push((name, index));
        }
        let domains = places.iter().map(|place| match options.mlx5.shares_domain {
            true => ProtectionDomain::shared(&place.device, options.min_fd),
            false => ProtectionDomain::new(&Device::open_above(&place.device, options.min_fd)?),
        });
        let domains = domains.collect::<Result<Vec<_>, _>>().map_err(refusal)?;
        let striding = domains
            .iter()
            .map(|domain| xlio_verbs::mlx5::striding(domain.device()))
            .collect::<Result<Vec<_>, _>>()
            .map_err(refusal)?;
        let common = striding[0]
            .clone()
            .filter(|_| striding.iter().all(|other| *other == striding[0]));
        // With room for two tags and the frame check sequence.
        let shape = Shape::new(
            mtu as usize + ETHERNET + 12,
            options.mlx5.striding.zip(common),
            options.rx_buffers,
        );
        let mut buffers =
            Buffers::new(shape, places.len(), options.huge_pages).to("map the receive buffers")?;
        let pool = OwnedPool::pinned(options.pool_limit, buffers.memory.clone())
            .with_huge_pages(options.huge_pages);

        let (mut ports, mut receivers) = (Vec::new(), Vec::new());
        for (domain, place) in domains.iter().zip(places) {
            let port = Port::open(
                domain,
                place,
                ports.is_empty(),
                &pool,
                &mut buffers,
                options,
            )?;
            let destinations =
                RuleDestinations::new(&port.rq.queue, port.place.number, options.mlx5.hash_flows);
            receivers.push(destinations.map_err(refusal)?);
            tracing::debug!(
                "{} port {}: receiving into {shape:?}",
                domain.device().name(),
                port.place.number
            );
            ports.push(port);
        }
        xlio_verbs::fork::withhold_registers().to("read the process's mappings")?;
        let channels = ports.iter().map(Port::event_fd);
        let bond = topology
            .bond
            .map(|bond| Bond::open(bond, members, channels, options.min_fd))
            .transpose()?;
        let max_tso = domains
            .iter()
            .map(|domain| domain.device().attributes().max_tso as usize)
            .min();
        let mut ring = Self {
            rules: Rules::new(Installer::new(receivers, link)),
            data_template: WqeTemplate::NONE,
            ack_template: WqeTemplate::NONE,
            ports,
            pool,
            rx: ReceiveState {
                buffers,
                filter,
                stats: RingStats::default(),
            },
            fast_path_limit: if bond.is_none() && topology.vlan.is_none() {
                interface.mtu as usize + ETHERNET
            } else {
                0
            },
            capabilities: Capabilities {
                max_tso: max_tso.unwrap_or(0).min(0xffff),
                max_tx_spans: sq::MAX_SPANS,
                rx_buffers: shape.buffers as usize,
                max_rx_pieces: 1,
                exclusive: true,
                flushes_in_user_space: true,
                outlasts_link_down: true,
                loops_multicast: true,
                splits_fragments: true,
            },
            vlan: topology.vlan,
            bond,
            first_polled: 0,
            interface: *interface,
            scratch: Vec::with_capacity(2048),
            errors: 0,
            last_error: Instant::now(),
            has_failed: false,
            hashes: options.mlx5.hash_flows,
            has_groups: false,
            bounce: None,
        };
        ring.follow_bond();
        Ok(ring)
    }

    pub fn descriptors(&self) -> Vec<RawFd> {
        let ports = self.ports.iter().flat_map(Port::descriptors);
        let sockets = self.rx.filter.sockets().iter().map(Fd::raw);
        ports
            .chain(sockets)
            .chain(self.bond.iter().flat_map(Bond::descriptors))
            .collect()
    }

    /// False if the bond has other members than the ring has ports for.
    fn follow_bond(&mut self) -> bool {
        let is_same = self.bond.as_mut().is_none_or(Bond::follow);
        self.set_roles();
        is_same
    }

    /// Whether the ring has shown that it can receive.
    fn is_proven(&self) -> bool {
        self.rx.filter.has_dropped_copy || self.ports.iter().any(|port| port.rq.frames > 0)
    }

    fn steer_flow(&mut self, flow: &Flow, soon: bool) -> io::Result<()> {
        self.rules.steer(flow, soon, self.is_proven())?;
        if flow.transport == Transport::Udp {
            self.has_groups |= is_shared(flow.local.ip());
            self.rx.filter.drops_copies |=
                self.rules.installer().is_delegated() && !self.is_proven();
            self.set_roles();
        }
        Ok(())
    }

    /// Lets frames take the fast path again, once those that need the receive filter have ended.
    fn relax_filter(&mut self) {
        if self.has_groups || self.rx.filter.drops_copies {
            let (groups, unicast) = self.rules.copied_datagrams();
            // Frames of a rule that is gone may still wait.
            if !self.ports.iter().any(|port| port.rq.is_ready()) {
                self.has_groups &= groups;
                self.rx.filter.drops_copies &= unicast;
            }
        }
    }

    fn set_roles(&mut self) {
        for (index, port) in self.ports.iter_mut().enumerate() {
            let standby = self
                .bond
                .as_ref()
                .is_some_and(|bond| !bond.active.contains(&index));
            let filters = self.vlan.is_some() || self.has_groups || self.rx.filter.drops_copies;
            let slow_path_only = filters || self.hashes || !self.rx.buffers.shape.is_striding();
            port.rq.set_role(standby, slow_path_only);
        }
    }

    #[inline(never)]
    fn flush_all(&mut self) {
        self.ports.iter_mut().for_each(|port| port.sq.flush());
    }

    #[cold]
    fn on_queue_error(
        &mut self,
        queue: &str,
        cqe_error: CqeError,
        restarted: xlio_verbs::Result<()>,
    ) {
        if self.last_error.elapsed() >= ERROR_WINDOW {
            self.errors = 0;
        }
        (self.errors, self.last_error) = (self.errors + 1, Instant::now());
        match restarted {
            Err(error) => self.fail(format_args!(
                "a {queue} queue failed ({cqe_error}): {error}"
            )),
            Ok(()) if self.errors >= MAX_ERRORS => {
                self.fail(format_args!("a {queue} queue keeps failing ({cqe_error})"))
            }
            Ok(()) => {
                tracing::warn!("mlx5: a {queue} queue failed and was restarted ({cqe_error})")
            }
        }
    }

    /// Sends nothing any more, and releases what was being sent.
    #[cold]
    fn fail(&mut self, why: fmt::Arguments<'_>) {
        if !std::mem::replace(&mut self.has_failed, true) {
            tracing::warn!("mlx5: {why}");
            (self.fast_path_limit, self.data_template, self.ack_template) =
                (0, WqeTemplate::NONE, WqeTemplate::NONE);
            self.ports
                .iter_mut()
                .for_each(|port| _ = port.sq.stop(&mut self.pool));
        }
    }
}

impl Ring for Mlx5Ring {
    #[inline]
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    #[inline]
    fn pool(&self) -> &Pool {
        &self.pool
    }

    #[inline]
    fn pool_mut(&mut self) -> &mut Pool {
        &mut self.pool
    }

    #[inline]
    fn receive(&mut self, batch: &mut Vec<RxPiece>) {
        self.poll(batch);
    }

    #[inline]
    fn transmit(&mut self, frame: &TxFrame<'_>) -> Result<(), TxError> {
        self.send(frame)
    }

    #[inline]
    fn flush(&mut self) {
        match &mut self.ports[..] {
            [port] => port.sq.flush(),
            _ => self.flush_all(),
        }
    }

    fn steer(&mut self, flow: &Flow) -> io::Result<()> {
        self.steer_flow(flow, false)
    }

    fn unsteer(&mut self, flow: &Flow) -> io::Result<()> {
        self.rules.unsteer(flow)
    }

    unsafe fn register(&mut self, memory: NonNull<[u8]>) -> io::Result<u32> {
        let (_permit, mut key) = (keys::permit()?, None);
        for index in 0..self.ports.len() {
            // SAFETY: passed on to the caller.
            let registered = unsafe { self.ports[index].keys.register(memory, key) };
            key = Some(
                registered.inspect_err(|_| key.into_iter().for_each(|key| self.deregister(key)))?,
            );
        }
        Ok(key.unwrap_or(0))
    }

    fn deregister(&mut self, key: u32) {
        self.ports
            .iter_mut()
            .for_each(|port| port.keys.deregister(key));
    }

    fn protection_domain(&self) -> Option<NonNull<c_void>> {
        let mut domains = self.ports.iter().map(|port| port.keys.domain.as_ptr());
        let first = domains.next()?;
        NonNull::new(first).filter(|_| domains.all(|other| other == first))
    }

    fn pace(&mut self, kbps: u32) -> io::Result<()> {
        for port in &self.ports {
            let rates = port
                .device()
                .attributes()
                .pacing
                .as_ref()
                .ok_or(io::ErrorKind::Unsupported)?;
            if kbps != 0 && !rates.contains(&kbps) {
                let cause = format!(
                    "the adapter paces at {} to {} kbit/s",
                    rates.start(),
                    rates.end()
                );
                return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
            }
        }
        self.ports
            .iter_mut()
            .try_for_each(|port| Ok(port.sq.pace(kbps)?))
    }

    fn arm(&mut self) -> Option<RawFd> {
        let is_idle = |ports: &[Port]| !ports.iter().any(Port::has_work);
        is_idle(&self.ports).then_some(())?;
        self.ports.iter_mut().for_each(Port::arm);
        is_idle(&self.ports).then(|| {
            self.bond
                .as_ref()
                .map_or(self.ports[0].event_fd().as_raw_fd(), |bond| {
                    bond.events.raw()
                })
        })
    }

    fn flow_rules(&mut self) -> Option<&mut dyn FlowRules> {
        Some(self)
    }

    fn maintain(&mut self) {
        self.relax_filter();
        self.follow_bond();
        self.ports.iter_mut().for_each(Port::maintain);
        self.rules.expire();
    }

    fn stats(&self) -> RingStats {
        let mut stats = self.rx.stats;
        for port in &self.ports {
            stats.rx_frames += port.rq.frames;
            stats.tx_frames += port.sq.frames();
            stats.tx_drops += port.sq.lost;
        }
        stats
    }

    fn failure(&mut self) -> Option<io::Error> {
        (0..self.ports.len()).for_each(|index| self.reap(index));
        if self.ports.iter().any(Port::has_failed) {
            self.fail(format_args!("the adapter reports a fatal error"));
        }
        if self.has_failed {
            return Some(io::Error::from_raw_os_error(libc::EIO));
        }
        let (is_same_bond, was) = (self.follow_bond(), self.interface);
        let socket = self.rx.filter.sockets().first()?;
        let now = interface::check_up(socket, was.index)
            .and_then(|()| Interface::query(socket, was.index));
        match now {
            Err(error) => Some(error),
            Ok(Some(now)) if now.address == was.address && now.mtu <= was.mtu && is_same_bond => {
                None
            }
            Ok(_) => Some(io::Error::other(
                "the interface's address, MTU or members have changed",
            )),
        }
    }
}
