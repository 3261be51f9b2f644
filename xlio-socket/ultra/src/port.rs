//! A group's engine on one interface, and choosing the interface.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use xlio_engine::{EngineOptions, open_ring};
use xlio_host::sync::without_signals;
use xlio_host::{Host, Link, Reservations, Route, RouteKey, address};
use xlio_netstack::{Instant, TcpId, TcpStack};
use xlio_ring::{Backend, Ring, RingOptions, Span, SteeringUpdates};

use crate::buffers::Region;
use crate::{Engine, Errno, Error, Group, InterfaceName, Process};

/// After this long without a rule, its maker may be getting no CPU.
const STARVED: Duration = Duration::from_millis(50);

pub(crate) struct Port {
    pub(crate) engine: Engine,
    pub(crate) interface: InterfaceName,
    /// Its ring no longer works. It stays for the sake of the buffers on loan.
    pub(crate) failed: bool,
    /// How many of the pool's regions the caller has heard of.
    pub(crate) announced: usize,
    /// Whether the group's descriptor watches the ring's.
    pub(crate) watched: bool,
    /// Without a [`Process`], the thread that makes steering rules, which ends when none is due.
    pub(crate) helper: Option<JoinHandle<()>>,
    /// The last poll that saw to the steering updates.
    prodded: Instant,
    /// By address, which the weak reference keeps from being used again.
    registered: Vec<(Weak<Region>, u32)>,
}

impl Port {
    /// Has the stack raise events for a connection's acknowledgments, and lets go of a partial segment.
    pub(crate) fn report_acknowledgments(&mut self, now: Instant, id: TcpId) {
        let _ = self
            .engine
            .stack_mut()
            .tcp_send_span(now, id, Span::default(), false);
    }

    /// Whether its ring sends and receives through the kernel.
    pub(crate) fn copies(&self) -> bool {
        !self.engine.ring().capabilities().flushes_in_user_space
    }

    pub(crate) fn is_exclusive(&self) -> bool {
        self.engine.ring().capabilities().exclusive
    }

    /// Has another thread wait for the adapter's firmware, so that other connections go on.
    pub(crate) fn start_steering_updates(
        &mut self,
        now: Instant,
        waited: Duration,
        process: Option<&dyn Process>,
    ) {
        if std::mem::replace(&mut self.prodded, now) == now {
            return;
        }
        // That thread may share this one's core, and a yield lets none of lower priority run.
        match waited < STARVED {
            true => std::thread::yield_now(),
            false => std::thread::sleep(Duration::from_micros(50)),
        }
        let is_idle = self.helper.as_ref().is_none_or(JoinHandle::is_finished);
        let Some(updates) = is_idle.then(|| self.engine.steering_updates()).flatten() else {
            return;
        };
        // A thread that the process's runtime does not know of could hang its forks.
        if let Some(process) = process {
            return process.run_steering_updates(updates);
        }
        let thread = std::thread::Builder::new().name("xlio-rules".into());
        self.helper = without_signals(|| thread.spawn(|| updates.run())).ok();
        if self.helper.is_none() {
            self.engine
                .steering_updates()
                .into_iter()
                .for_each(SteeringUpdates::run);
        }
    }

    /// The key under which the device reads a region.
    #[inline]
    pub(crate) fn key_of(&mut self, region: &Arc<Region>) -> Result<u32, Error> {
        let ring = self.engine.ring_mut();
        if ring.protection_domain().is_none() {
            return Ok(0);
        }
        let found = (self.registered)
            .binary_search_by_key(&Arc::as_ptr(region), |(known, _)| known.as_ptr());
        match found {
            Ok(at) => Ok(self.registered[at].1),
            Err(at) => {
                // SAFETY: the region is allocated.
                let key = unsafe { ring.register(region.0) }?;
                self.registered.insert(at, (Arc::downgrade(region), key));
                Ok(key)
            }
        }
    }

    pub(crate) fn forget_freed_regions(&mut self) {
        let freed = self
            .registered
            .extract_if(.., |(region, _)| region.strong_count() == 0);
        freed.for_each(|(_, key)| self.engine.ring_mut().deregister(key));
    }
}

impl Group {
    /// The named interfaces that exist.
    pub(crate) fn links(&self) -> impl Iterator<Item = (&InterfaceName, Link)> {
        let link = |name: &InterfaceName| self.host.link(&name.name).ok();
        (self.options.interfaces.iter()).filter_map(move |name| Some((name, link(name)?)))
    }

    pub(crate) fn ring_options(&self, interface: u32, backend: Option<Backend>) -> RingOptions {
        let mut options = RingOptions::new(interface);
        options.backend = backend;
        options.pool_limit = self.options.memory_limit;
        options.rx_buffers = self.options.rx_buffers;
        options.huge_pages = self.options.huge_pages;
        options.min_fd = Reservations::floor();
        options.mlx5 = self.options.mlx5.clone();
        options.mlx5.shares_domain = true;
        options
    }

    /// The port on an interface, opened if need be.
    pub(crate) fn port(&mut self, interface: u32) -> Result<usize, Error> {
        let is_it = |port: &Port| port.engine.link().index == interface && !port.failed;
        if let Some(port) = self.ports.iter().position(is_it) {
            return Ok(port);
        }
        let named = self.links().find(|(_, link)| link.index == interface);
        let (name, link) = named.ok_or(Error::because(
            Errno::NODEV,
            "its interface is not one of those named for acceleration",
        ))?;
        let name = name.clone();
        let mut ring = (self.take_reopened_ring(interface))
            .unwrap_or_else(|| open_ring(self.ring_options(interface, name.backend)))
            .map_err(|error| Error::because(Errno::NODEV, format!("{}: {error}", name.name)))?;
        if let Some(supply) = &self.options.supply {
            ring.pool_mut().set_supply(supply.clone());
        }
        tracing::debug!("{}: a group opened a {} ring", name.name, ring.backend());
        let options =
            (self.options.process).map_or_else(EngineOptions::default, Process::engine_options);
        self.ports.push(Port {
            engine: Engine::new(ring, self.host.clone(), link, options),
            interface: name,
            failed: false,
            announced: 0,
            watched: false,
            helper: None,
            prodded: Instant::default(),
            registered: Vec::new(),
        });
        Ok(self.ports.len() - 1)
    }

    /// How the kernel would send a connection's packets, and the port for that.
    pub(crate) fn route(&mut self, key: &RouteKey) -> Result<(usize, Route), Error> {
        let route = self.host.route(key)?;
        if route.encapsulated || route.broadcast || key.remote.ip().is_multicast() {
            let cause = "its route is a tunnel, a broadcast or a multicast";
            return Err(Error::because(Errno::NODEV, cause));
        }
        Ok((self.port(route.interface)?, route))
    }

    /// The interface that has one of this host's addresses.
    pub(crate) fn interface_of(&self, local: SocketAddr) -> Result<u32, Error> {
        let (ip, scope) = (local.ip().to_canonical(), address::scope(local));
        let addresses = self.host.addresses()?;
        let mut links = self.links().map(|(_, link)| link.index);
        links
            .find(|&index| addresses.contains(&(index, ip)) && (scope == 0 || scope == index))
            .ok_or_else(|| {
                let cause = format!("{ip} is not on an interface that is named for acceleration");
                Error::because(Errno::NODEV, cause)
            })
    }
}
