//! The keeper's side of one process's connection. It trusts nothing that the process says: each
//! request about a flow has to come with a socket that owns the flow.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use libc::{IPPROTO_TCP, SOL_SOCKET};
use xlio_ring::{Backend, Flow, Transport};

use super::framing;
use super::protocol::{Request, decode, encode, refusal};
use super::rings::Rings;
use super::takeover::{self, abandon, is_parked, provoke_reset};
use crate::error::Step;
use crate::policy::{self, Admission, Ticket};
use crate::sync::{poll, readable};
use crate::{Error, Routes, Severity, Shadow, canonical, filter, inject, repair};

/// One for each worker thread.
const RINGS_PER_INTERFACE: usize = 512;
/// A process that has flows and is silent for this long is stopped, or does not poll.
const SILENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Session<'a> {
    interfaces: &'a [String],
    rings: Rings,
    /// A flow's socket is held so that nobody else can come to own its addresses.
    steered: BTreeMap<(u32, Flow), Vec<OwnedFd>>,
    parked: BTreeMap<u64, OwnedFd>,
    /// The file in which the process keeps those connections' checkpoints.
    checkpoints: Option<OwnedFd>,
    /// The process at the other end.
    process: Option<u32>,
    admission: Option<Admission>,
}

pub(super) fn run(connection: &OwnedFd, interfaces: &[String]) {
    let mut session = Session {
        interfaces,
        process: rustix::net::sockopt::socket_peercred(connection)
            .ok()
            .map(|peer| peer.pid.as_raw_pid() as u32),
        ..Session::default()
    };
    while let Ok((request, mut descriptors)) = session.receive(connection) {
        let mut attached = Vec::new();
        let reply = decode(&request).ok_or_else(|| refusal("a malformed request"));
        let reply =
            reply.and_then(|request| session.serve(request, descriptors.pop(), &mut attached));
        let attached: Vec<_> = attached.iter().map(AsFd::as_fd).collect();
        let reply = reply.unwrap_or_else(|error| encode(&Err::<(), _>(error)));
        if framing::send(connection.as_fd(), &reply, &attached).is_err() {
            break;
        }
    }
    // The kernel must see the peers' answers.
    drop((session.rings, session.steered));
    takeover::run(session.parked, session.checkpoints, interfaces);
    session.admission.iter_mut().for_each(Admission::close_all);
}

/// A successful reply.
fn answer(value: impl serde::Serialize) -> Vec<u8> {
    encode(&Ok::<_, Error>(value))
}

impl Session<'_> {
    /// Waits for a request, and meanwhile renews the leases of the process's conntrack entries.
    fn receive(&mut self, connection: &OwnedFd) -> std::io::Result<(Vec<u8>, Vec<OwnedFd>)> {
        if let Some(admission) = self.admission.as_mut().filter(|it| !it.is_empty()) {
            while poll(&mut [readable(connection.as_raw_fd())], Some(SILENCE)) == Ok(0) {
                while admission.review().is_unfinished {}
            }
        }
        framing::receive(connection.as_fd())
    }

    fn serve(
        &mut self,
        request: Request,
        socket: Option<OwnedFd>,
        attached: &mut Vec<OwnedFd>,
    ) -> Result<Vec<u8>, Error> {
        let socket =
            socket.ok_or_else(|| Error::new(Severity::Later, "the keeper got no descriptor"));
        match request {
            Request::OpenRing {
                ring,
                interface,
                backend,
            } => {
                let may_have_xdp = self.allow(interface)?.ends_with(":xdp");
                if backend == Some(Backend::Xdp) && !may_have_xdp {
                    return Err(refusal("xdp where it was not named"));
                }
                // The keeper opens no other kind.
                let backend = backend.map(|it| {
                    if it == Backend::Xdp {
                        it
                    } else {
                        Backend::Packet
                    }
                });
                self.reuse_number(ring)?;
                let parts = self.rings.open(ring, interface, backend, socket.ok())?;
                *attached = parts.descriptors;
                return Ok(answer(parts.description));
            }
            Request::DelegateRules { ring, interface } => {
                self.allow(interface)?;
                self.reuse_number(ring)?;
                self.rings.delegate_rules(ring, interface)?;
            }
            Request::CreateRule { ring, rule } => {
                return Ok(answer(self.rings.adapter(ring)?.create(socket?, rule)?));
            }
            Request::DestroyRule { ring, rule, handle } => {
                self.rings.adapter(ring)?.destroy(rule, handle);
            }
            Request::CloseRing { ring } => self.close_ring(ring),
            Request::Steer { ring, flow } => {
                let socket = socket?;
                owns(Shadow(socket.as_fd()), &flow)?;
                self.rings.steer(ring, flow)?;
                self.steered.entry((ring, flow)).or_default().push(socket);
            }
            Request::Unsteer { ring, flow } => {
                if let Some(sockets) = self.steered.get_mut(&(ring, flow)) {
                    self.rings.unsteer(ring, flow)?;
                    sockets.pop();
                    if sockets.is_empty() {
                        self.steered.remove(&(ring, flow));
                    }
                }
            }
            Request::Admit { ticket, request } => {
                let verdict = self.admit(Shadow(socket?.as_fd()), ticket, &request)?;
                return Ok(answer(verdict));
            }
            Request::Review => {
                let review = self.admission.as_mut().map(Admission::review);
                return Ok(answer(review.unwrap_or_default()));
            }
            Request::ReleaseFlow { ticket, how } => {
                (self.admission.iter_mut()).for_each(|admission| admission.release(ticket, how));
            }
            Request::Solicit { interface, address } => {
                self.allow(interface)?;
                Routes::open()
                    .and_then(|routes| routes.solicit(interface, address))
                    .step("soliciting a neighbour")?;
            }
            Request::Park => {
                let socket = socket?;
                let shadow = Shadow(socket.as_fd());
                if shadow.int(SOL_SOCKET, libc::SO_PROTOCOL).ok() != Some(IPPROTO_TCP)
                    || filter::is_attached(shadow)
                {
                    return Err(refusal("anything but a plain TCP socket"));
                }
                let cookie = shadow.cookie().step("SO_COOKIE")?;
                let snapshot = repair::park(shadow)?;
                self.parked.insert(cookie, socket);
                return Ok(answer(snapshot));
            }
            Request::ShareCheckpoints => self.checkpoints = Some(socket?),
            Request::Hold => {
                let socket = socket?;
                self.parked
                    .insert(Shadow(socket.as_fd()).cookie().step("SO_COOKIE")?, socket);
            }
            Request::Rebuild {
                snapshot,
                is_exposed,
            } => repair::rebuild(parked(&socket?)?, &snapshot, is_exposed)?,
            Request::Resume { snapshot } => repair::resume(parked(&socket?)?, &snapshot)?,
            Request::Release { cookie, reset } => {
                let socket = self.parked.remove(&cookie).filter(|_| reset);
                socket.and_then(abandon).iter().for_each(provoke_reset);
            }
            Request::Redeliver { flow, payload } => {
                owns(Shadow(socket?.as_fd()), &flow)?;
                let local = Routes::open()
                    .and_then(|routes| routes.addresses())
                    .step("listing addresses")?;
                if !local.iter().any(|&(_, address)| address == flow.local.ip()) {
                    return Err(refusal("a datagram for another host"));
                }
                inject::datagram(flow.remote.unwrap_or(flow.local), flow.local, &payload)
                    .step("injecting a datagram")?;
            }
        }
        Ok(answer(()))
    }

    /// Makes way for a new ring.
    fn reuse_number(&mut self, ring: u32) -> Result<(), Error> {
        if ring as usize >= self.interfaces.len() * RINGS_PER_INTERFACE {
            return Err(refusal("so many rings"));
        }
        self.close_ring(ring);
        Ok(())
    }

    /// An admitted flow's conntrack entry is changed, so the process must have a socket at its address.
    fn admit(
        &mut self,
        shadow: Shadow<'_>,
        ticket: Ticket,
        request: &policy::Request,
    ) -> Result<Result<(), policy::Refusal>, Error> {
        let (bound, key) = (canonical(shadow.local().step("getsockname")?), &request.key);
        let is_bound_there = shadow.int(SOL_SOCKET, libc::SO_PROTOCOL).ok()
            == Some(crate::netlink::protocol(key.transport).into())
            && bound.port() == key.local.port()
            && (bound.ip() == key.local.ip()
                || bound.ip().is_unspecified()
                || bound.ip().is_multicast());
        if !is_bound_there {
            return Err(refusal("a flow that is not this socket's"));
        }
        let admission = match &mut self.admission {
            Some(admission) => admission,
            empty => empty.insert(Admission::for_keeper(self.process).step("netlink")?),
        };
        Ok(admission.admit(ticket, request))
    }

    fn close_ring(&mut self, ring: u32) {
        self.rings.close(ring);
        self.steered.retain(|&(of, _), _| of != ring);
    }

    /// How the interface was named.
    fn allow(&self, interface: u32) -> Result<&str, Error> {
        let routes = Routes::open().step("netlink")?;
        let is_it = |named: &&str| {
            let link = routes.link(named.trim_end_matches(":xdp"));
            link.is_ok_and(|link| link.index == interface)
        };
        (self.interfaces.iter().map(String::as_str).find(is_it))
            .ok_or_else(|| refusal("an interface that was not named"))
    }
}

fn parked(socket: &OwnedFd) -> Result<Shadow<'_>, Error> {
    let shadow = Some(Shadow(socket.as_fd())).filter(|&shadow| is_parked(shadow));
    shadow.ok_or_else(|| refusal("a socket that is not parked"))
}

/// Whether the kernel would give the flow's packets to this socket.
fn owns(shadow: Shadow<'_>, flow: &Flow) -> Result<(), Error> {
    let local = canonical(shadow.local().step("getsockname")?);
    let remote = shadow.remote().ok().map(canonical);
    let (kind, protocol) = match flow.transport {
        Transport::Tcp => (libc::SOCK_STREAM, IPPROTO_TCP),
        Transport::Udp => (libc::SOCK_DGRAM, libc::IPPROTO_UDP),
    };
    let family = local.is_ipv4() == flow.local.is_ipv4()
        || (local.is_ipv6() && !shadow.flag(libc::IPPROTO_IPV6, libc::IPV6_V6ONLY));
    let shared =
        shadow.flag(SOL_SOCKET, libc::SO_REUSEADDR) || shadow.flag(SOL_SOCKET, libc::SO_REUSEPORT);
    let owned = shadow.int(SOL_SOCKET, libc::SO_TYPE).ok() == Some(kind)
        && shadow.int(SOL_SOCKET, libc::SO_PROTOCOL).ok() == Some(protocol)
        && local.port() == flow.local.port()
        && (local.ip() == flow.local.ip() || (local.ip().is_unspecified() && family))
        && match remote {
            Some(_) => remote == flow.remote,
            None => flow.transport == Transport::Udp && (!shared || flow.local.ip().is_multicast()),
        };
    owned
        .then_some(())
        .ok_or_else(|| refusal("a flow that is not this socket's"))
}
