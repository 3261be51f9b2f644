//! A group's ring and stack on one interface.

use std::net::SocketAddr;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use xlio_host::policy::Carrier;
use xlio_host::{Link, Reservations, Route, RouteKey};
use xlio_netstack::Instant;
use xlio_ring::{AnyRing, Backend, Ring, RingOptions, SteeringUpdates};

use super::buffers::Region;
use super::entry::{self, State};
use super::{Error, Group, SocketId};
use crate::engine::{self, EngineStack};
use crate::interface::open_ring;
use crate::thread::without_signals;
use crate::{Errno, InterfaceName, Runtime};

/// After this long without a rule, its maker may be getting no CPU.
const STARVED: Duration = Duration::from_millis(50);

pub(super) struct Port {
    pub(super) stack: EngineStack,
    pub(super) name: String,
    pub(super) link: Link,
    pub(super) carrier: Carrier,
    /// Its ring no longer works. It stays for the sake of the buffers on loan.
    pub(super) failed: bool,
    /// How many of the pool's regions the caller has heard of.
    pub(super) announced: usize,
    /// Whether the group's descriptor watches the ring's.
    pub(super) watched: bool,
    /// Without a runtime, the thread that makes steering rules. It ends when none is due.
    pub(super) chores: Option<JoinHandle<()>>,
    /// The last poll that looked after the chores.
    prodded: Instant,
    /// By address, which the weak reference keeps from being used again.
    registered: Vec<(Weak<Region>, u32)>,
}

impl Port {
    pub(super) fn is_exclusive(&self) -> bool {
        self.stack.ring().capabilities().exclusive
    }

    /// Has another thread wait for the adapter's firmware, so that other connections go on.
    pub(super) fn start_chores(
        &mut self,
        now: Instant,
        waited: Duration,
        runtime: Option<&'static Runtime>,
    ) {
        if std::mem::replace(&mut self.prodded, now) == now {
            return;
        }
        // That thread may share this one's core, and a yield lets none of lower priority run.
        match waited < STARVED {
            true => std::thread::yield_now(),
            false => std::thread::sleep(Duration::from_micros(50)),
        }
        let ring = self.stack.ring_mut();
        let is_idle = self.chores.as_ref().is_none_or(JoinHandle::is_finished);
        let Some(chores) = is_idle.then(|| ring.chores()).flatten() else {
            return;
        };
        // A thread that the runtime does not know of could hang its forks.
        if let Some(runtime) = runtime {
            return runtime.take_on(chores);
        }
        let thread = std::thread::Builder::new().name("xlio-rules".into());
        self.chores = without_signals(|| thread.spawn(|| chores.run())).ok();
        if self.chores.is_none() {
            ring.chores().into_iter().for_each(SteeringUpdates::run);
        }
    }

    /// The key under which the device reads a region.
    #[inline]
    pub(super) fn key_of(&mut self, region: &Arc<Region>) -> Result<u32, Error> {
        let ring = self.stack.ring_mut();
        if ring.backend() != Backend::Mlx5 {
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

    pub(super) fn forget_freed_regions(&mut self) {
        let freed = self
            .registered
            .extract_if(.., |(region, _)| region.strong_count() == 0);
        freed.for_each(|(_, key)| self.stack.ring_mut().deregister(key));
    }
}

impl Group {
    /// The named interfaces that exist.
    pub(super) fn links(&self) -> impl Iterator<Item = (&InterfaceName, Link)> {
        let link = |name: &InterfaceName| self.routes.link(&name.name).ok();
        (self.options.interfaces.iter()).filter_map(move |name| Some((name, link(name)?)))
    }

    /// The port on an interface, opened if need be.
    pub(super) fn port(&mut self, interface: u32) -> Result<usize, Error> {
        let is_it = |port: &Port| port.link.index == interface && !port.failed;
        if let Some(port) = self.ports.iter().position(is_it) {
            return Ok(port);
        }
        let named = self.links().find(|(_, link)| link.index == interface);
        let (name, link) = named.ok_or(Error::because(
            Errno::NODEV,
            "its interface is not one of those named for acceleration",
        ))?;
        let mut options = RingOptions::new(interface);
        options.backend = name.backend;
        options.pool_limit = self.options.memory_limit;
        options.min_fd = Reservations::floor();
        options.mlx5 = self.options.mlx5.clone();
        let (mut ring, _) = open_ring(options)
            .map_err(|error| Error::because(Errno::NODEV, format!("{}: {error}", name.name)))?;
        if let Some(supply) = &self.options.supply {
            ring.pool_mut().set_supply(supply.clone());
        }
        tracing::debug!("{}: a group opened a {} ring", name.name, ring.backend());
        self.ports.push(Port {
            stack: engine::new_stack(ring, self.options.runtime),
            name: name.name.clone(),
            link,
            carrier: name.carrier(),
            failed: false,
            announced: 0,
            watched: false,
            chores: None,
            prodded: Instant::default(),
            registered: Vec::new(),
        });
        Ok(self.ports.len() - 1)
    }

    /// How the kernel would send a connection's packets, and the port for that.
    pub(super) fn route(&mut self, key: &RouteKey) -> Result<(usize, Route), Error> {
        let route = self.routes.route(key)?;
        if route.encapsulated || route.broadcast || key.remote.ip().is_multicast() {
            let cause = "its route is a tunnel, a broadcast or a multicast";
            return Err(Error::because(Errno::NODEV, cause));
        }
        Ok((self.port(route.interface)?, route))
    }

    /// The interface that has one of this host's addresses.
    pub(super) fn interface_of(&self, local: SocketAddr) -> Result<u32, Error> {
        let (ip, scope) = (local.ip().to_canonical(), crate::address::scope(local));
        let addresses = self.routes.addresses()?;
        let mut links = self.links().map(|(_, link)| link.index);
        links
            .find(|&index| addresses.contains(&(index, ip)) && (scope == 0 || scope == index))
            .ok_or_else(|| {
                let cause = format!("{ip} is not on an interface that is named for acceleration");
                Error::because(Errno::NODEV, cause)
            })
    }

    fn ring_of(&mut self, socket: SocketId) -> Result<&mut AnyRing, Error> {
        let port = match entry::find(&mut self.sockets, socket)?.state {
            State::Connected(connection) => connection.port,
            State::OnKernel(on_kernel) => on_kernel.port,
            State::Resolving { key, .. } => self.route(&key)?.0,
            _ => return Err(Errno::NOTCONN.into()),
        };
        Ok(self.ports[port].stack.ring_mut())
    }

    /// The back end that carries a socket that is connecting or connected.
    ///
    /// One that is on the kernel gives `ENODEV`, with the [reason](Self::kernel_reason).
    pub fn backend(&mut self, socket: SocketId) -> Result<Backend, Error> {
        if let Some(reason) = self.kernel_reason(socket)? {
            return Err(Error::because(Errno::NODEV, reason.to_string()));
        }
        Ok(self.ring_of(socket)?.backend())
    }

    /// The `struct ibv_pd` of a socket that is connecting or connected, if its ring has one.
    pub fn protection_domain(
        &mut self,
        socket: SocketId,
    ) -> Result<Option<NonNull<std::ffi::c_void>>, Error> {
        Ok(self.ring_of(socket)?.protection_domain())
    }

    /// The key that [`send_raw`](Self::send_raw) needs for `memory`, on every socket that shares
    /// this one's group and interface. [`SendBuf`](super::SendBuf) needs none.
    ///
    /// # Safety
    /// `memory` is mapped and readable.
    pub unsafe fn register(
        &mut self,
        socket: SocketId,
        memory: NonNull<[u8]>,
    ) -> Result<u32, Error> {
        // SAFETY: passed on to the caller.
        Ok(unsafe { self.ring_of(socket)?.register(memory) }?)
    }

    /// Undoes [`register`](Self::register), as dropping the group does.
    ///
    /// # Safety
    /// No send with this key is under way or follows.
    pub unsafe fn deregister(&mut self, socket: SocketId, key: u32) -> Result<(), Error> {
        self.ring_of(socket)?.deregister(key);
        Ok(())
    }

    /// Memory that received data can lie in and that no earlier call has reported.
    ///
    /// It stays mapped until the group and all of its [`RecvBuf`](super::RecvBuf)s are dropped.
    #[inline]
    pub fn next_region(&mut self) -> Option<*const [u8]> {
        self.ports.iter_mut().find_map(|port| {
            let mut regions = port.stack.ring().pool().regions();
            if regions.len() == port.announced {
                return None;
            }
            port.announced += 1;
            regions.nth(port.announced - 1).map(<*mut [u8]>::cast_const)
        })
    }
}
