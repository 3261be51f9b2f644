//! What housekeeping does for other sockets: following routes, neighbours and rings' health.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType};
use xlio_host::policy::Release;
use xlio_host::{Change, Monitor, Route};
use xlio_netstack::Instant;
use xlio_ring::Ring;

use super::entry::{self, State};
use super::{Group, SocketId};
use crate::{Errno, address, clock};

const TICK: Duration = Duration::from_millis(250);
/// Between the steps of a review.
const STEP: Duration = Duration::from_millis(1);
/// Sockets in one step, each of which costs a few system calls.
const BATCH: usize = 16;
/// How often next hops are confirmed, since the kernel no longer sees the traffic.
const REVIEW: Duration = Duration::from_secs(10);
const MAX_NEIGHBOURS: usize = 16_384;
/// RFC 863.
const DISCARD: u16 = 9;

pub(super) struct Upkeep {
    pub(super) due: Instant,
    tick: Instant,
    monitor: Monitor,
    /// When flows are next held against the host's policy.
    policy: Instant,
    review: Instant,
    /// The slot that a review has reached, while one is under way.
    cursor: Option<usize>,
    /// The next hops that were looked up since the last review began.
    neighbours: BTreeMap<(u32, IpAddr), [u8; 6]>,
}

impl Upkeep {
    pub(super) fn new() -> std::io::Result<Self> {
        let now = clock::now();
        Ok(Self {
            due: now,
            tick: now,
            policy: now,
            monitor: Monitor::open()?,
            review: clock::after(now, REVIEW),
            cursor: None,
            neighbours: BTreeMap::new(),
        })
    }
}

/// Has the kernel resolve a neighbour for a process that may not ask it to.
fn nudge(interface: u32, ip: IpAddr) -> Result<usize, Errno> {
    let family = if ip.is_ipv6() {
        AddressFamily::INET6
    } else {
        AddressFamily::INET
    };
    let socket = rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let to = address::scoped(SocketAddr::new(ip, DISCARD), interface);
    rustix::net::sendto(socket, &[], SendFlags::DONTWAIT, &to)
}

impl Group {
    /// The Ethernet address of a route's next hop. The kernel starts to look for one that it lacks.
    pub(super) fn next_hop(&mut self, port: usize, route: &Route) -> Option<[u8; 6]> {
        let (interface, ip) = (route.interface, route.next_hop);
        if self.ports[port].link.loopback {
            return Some([0; 6]);
        }
        if let Some(&known) = self.upkeep.neighbours.get(&(interface, ip)) {
            return Some(known);
        }
        let found = self.routes.neighbour(interface, ip);
        if found.idle && self.routes.solicit(interface, ip).is_err() {
            let _ = nudge(interface, ip);
        }
        if self.upkeep.neighbours.len() < MAX_NEIGHBOURS {
            self.upkeep
                .neighbours
                .insert((interface, ip), found.address?);
        }
        found.address
    }

    #[cold]
    pub(super) fn keep_up(&mut self) {
        if self.now >= self.upkeep.tick {
            self.upkeep.tick = clock::after(self.now, TICK);
            self.tick();
        }
        if self.now >= self.upkeep.policy {
            self.upkeep.policy = match self.follow_policy() {
                true => clock::after(self.now, STEP),
                false => self.upkeep.tick,
            };
        }
        if let Some(first) = self.upkeep.cursor {
            let end = (first + BATCH).min(self.sockets.capacity());
            for index in first..end {
                if let Some(entry) = self.sockets.get(index) {
                    self.review(entry.id);
                }
            }
            self.upkeep.cursor = Some(end).filter(|&end| end < self.sockets.capacity());
        }
        self.upkeep.due = match self.upkeep.cursor {
            Some(_) => clock::after(self.now, STEP),
            None => self.upkeep.policy,
        };
    }

    fn tick(&mut self) {
        let upkeep = &mut self.upkeep;
        let mut changed = false;
        upkeep.monitor.drain(|change| {
            changed |= match change {
                Change::Neighbour {
                    interface,
                    ip,
                    address,
                    ..
                } => {
                    let known = upkeep.neighbours.get(&(interface, ip));
                    known.is_some_and(|&known| Some(known) != address)
                }
                _ => true,
            }
        });
        if changed {
            upkeep.review = self.now;
            upkeep.neighbours.clear();
        }
        let reviews = self.now >= upkeep.review && upkeep.cursor.is_none();
        if reviews {
            upkeep.review = clock::after(self.now, REVIEW);
            upkeep.cursor = Some(0);
            upkeep.neighbours.clear();
        }
        for index in 0..self.ports.len() {
            self.check_port(index, reviews);
        }
        self.retry_adoptions();
        self.publish();
        let sockets = &mut self.sockets;
        for list in [&mut self.dirty, &mut self.throttled] {
            list.retain(|&socket| entry::find(sockets, socket).is_ok());
        }
    }

    fn check_port(&mut self, index: usize, reviews: bool) {
        let port = &mut self.ports[index];
        port.forget_freed_regions();
        port.stack.ring_mut().maintain();
        if reviews {
            // The caller may have registered the pages that it has heard of with a device.
            if port.announced == 0 {
                port.stack.ring_mut().pool_mut().trim();
            }
            let link = self.routes.link(&port.name).ok();
            if let Some(link) = link.filter(|link| link.index == port.link.index) {
                port.link = link;
            }
        }
        // Connections wait for a link that is down, as the kernel's do.
        let failure = (!port.failed)
            .then(|| port.stack.ring_mut().failure())
            .flatten();
        let Some(error) = failure.filter(|error| error.raw_os_error() != Some(libc::ENETDOWN))
        else {
            return;
        };
        tracing::warn!("{}: a group's ring failed: {error}", port.name);
        port.failed = true;
        self.upkeep.review = self.now;
        let mut lost = Vec::new();
        for (_, entry) in &mut self.sockets {
            match &mut entry.state {
                State::Connected(connection) if connection.port == index => lost.push(entry.id),
                State::Listening(bindings) => {
                    for binding in bindings.extract_if(.., |binding| binding.port == index) {
                        let _ = port.stack.ring_mut().unsteer(&binding.flow());
                        self.host.release(Some(binding.admitted), Release::Returned);
                    }
                }
                _ => {}
            }
        }
        (lost.into_iter()).for_each(|socket| self.fail(socket, Errno::CONNABORTED));
    }

    /// Follows a connection's route and next hop, and a listener's addresses.
    fn review(&mut self, socket: SocketId) {
        let entry = &self.sockets[socket.index as usize];
        let connection = match entry.state {
            State::Connected(connection) if entry.admitted.is_some() => connection,
            State::Listening(_) => return drop(self.rebind(socket)),
            _ => return,
        };
        let Some(path) = self.path_for(socket, connection.port, &connection.key) else {
            return;
        };
        let port = &mut self.ports[connection.port];
        if port.stack.tcp(connection.id).path() != Some(path) {
            port.stack.tcp(connection.id).set_path(self.now, path);
        }
    }
}
