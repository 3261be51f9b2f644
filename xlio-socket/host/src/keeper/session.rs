//! The keeper's side of one process's connection. It trusts nothing that the process says: each
//! request about a flow has to come with a socket that owns the flow.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use libc::{IPPROTO_TCP, SOL_SOCKET};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use xlio_ring::{Backend, Flow, RingOptions, Transport};

use super::connections::Connections;
use super::framing;
use super::protocol::{Request, decode, encode, refusal};
use super::rings::Rings;
use crate::error::Step;
use crate::policy::{self, Admission, Release, Ticket};
use crate::sync::{poll, readable};
use crate::{Error, Routes, Severity, Shadow, canonical, inject, repair};

/// One for each worker thread.
const RINGS_PER_INTERFACE: usize = 512;
/// A process that has flows asks for a review twice a second, unless it is stopped or does not poll.
const SILENCE: Duration = Duration::from_millis(700);

#[derive(Default)]
struct Session<'a> {
    interfaces: &'a [String],
    rings: Rings,
    /// A flow's socket is held so that nobody else can come to own its addresses.
    steered: BTreeMap<(u32, Flow), Vec<OwnedFd>>,
    connections: Connections,
    /// An eventfd that has the process ask for a review.
    review_requests: Option<OwnedFd>,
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
    // The process may stop in the middle of a long message.
    for way in [Timeout::Recv, Timeout::Send] {
        let _ = set_socket_timeout(connection, way, Some(SILENCE));
    }
    while let Ok((request, mut descriptors)) = session.receive(connection) {
        let mut attached = Vec::new();
        let request = decode(&request).ok_or_else(|| refusal("a malformed request"));
        let is_answered = request.as_ref().map_or(true, Request::is_answered);
        let reply =
            request.and_then(|request| session.serve(request, descriptors.pop(), &mut attached));
        if !is_answered {
            continue;
        }
        let attached: Vec<_> = attached.iter().map(AsFd::as_fd).collect();
        let reply = reply.unwrap_or_else(|error| encode(&Err::<(), _>(error)));
        if framing::send(connection.as_fd(), &reply, &attached, || {
            session.on_silence()
        })
        .is_err()
        {
            break;
        }
    }
    // The kernel must see the peers' answers.
    drop((session.rings, session.steered));
    session.connections.take_over(interfaces);
    session.admission.iter_mut().for_each(Admission::close_all);
}

/// A successful reply.
fn answer(value: impl serde::Serialize) -> Vec<u8> {
    encode(&Ok::<_, Error>(value))
}

impl Session<'_> {
    /// Waits for a request, and meanwhile looks after the flows of a silent process.
    fn receive(&mut self, connection: &OwnedFd) -> std::io::Result<(Vec<u8>, Vec<OwnedFd>)> {
        loop {
            let has_flows = self.admission.as_ref().is_some_and(|it| !it.is_empty());
            if std::mem::take(&mut self.connections.has_new_recall) {
                self.request_review();
            }
            let strays = self.connections.strays.descriptors();
            let mut set = Vec::from_iter(
                [connection.as_raw_fd()]
                    .into_iter()
                    .chain(strays)
                    .map(readable),
            );
            match poll(&mut set, has_flows.then_some(SILENCE)) {
                Ok(0) => self.on_silence(),
                _ => self.connections.take_strays(),
            }
            if set[0].revents != 0 {
                break;
            }
        }
        framing::receive(connection.as_fd(), || self.on_silence())
    }

    fn on_silence(&mut self) {
        if !self.connections.is_empty() && self.process.is_some_and(is_stopped) {
            self.stand_in();
        }
        // This renews the leases of their conntrack entries.
        while (self.admission.as_mut()).is_some_and(|it| it.review().is_unfinished) {}
    }

    fn request_review(&self) {
        // The process chose the descriptor. A write that blocks holds up only its own session.
        (self.review_requests.iter()).for_each(|fd| _ = rustix::io::write(fd, &1u64.to_ne_bytes()));
    }

    fn stand_in(&mut self) {
        let mut numbers = Vec::from_iter(self.steered.keys().map(|&(ring, _)| ring));
        numbers.dedup();
        self.connections.stand_in(|flow| {
            self.rings.remove_from_flow_maps(flow);
            for &ring in &numbers {
                for _socket in self.steered.remove(&(ring, flow)).unwrap_or_default() {
                    let _ = self.rings.unsteer(ring, flow);
                }
            }
        });
    }

    /// Also refuses the connections that the keeper wants handed back.
    fn review(&mut self) -> policy::Review {
        self.connections.forget_newest();
        let Some(admission) = &mut self.admission else {
            return policy::Review::default();
        };
        let (mut review, recalled) = (admission.review(), self.connections.recalled());
        if !recalled.is_empty() {
            let refusal = |(ticket, flow)| Some((ticket, recalled.get(&flow)?.clone()));
            (review.refused).extend(admission.tickets().filter_map(refusal));
        }
        review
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
            Request::Prepare => self.prepare()?,
            Request::BeginRing {
                ring,
                interface,
                backend,
                rx_buffers,
            } => {
                let mut options = RingOptions::new(interface);
                options.backend = Some(self.allow_ring(interface, backend)?);
                options.rx_buffers = rx_buffers;
                self.reuse_number(ring)?;
                self.rings.begin(ring, options, socket.ok())?;
            }
            Request::TakeRing { ring, waits } => {
                return Ok(answer(self.rings.take(ring, waits)?.map(|parts| {
                    *attached = parts.descriptors;
                    parts.description
                })));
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
            Request::Admit {
                released,
                ticket,
                request,
            } => {
                self.release(&released);
                let verdict = self.admit(Shadow(socket?.as_fd()), ticket, &request)?;
                return Ok(answer((verdict, self.is_tracked())));
            }
            Request::Review { released } => {
                self.release(&released);
                return Ok(answer((self.review(), self.is_tracked())));
            }
            Request::JudgeIcmp { ticket, header } => {
                let admission = self.admission.as_mut();
                return Ok(answer(
                    admission.is_some_and(|it| it.accepts_icmp(ticket, header)),
                ));
            }
            Request::ReleaseFlows { released } => self.release(&released),
            Request::Solicit { interface, address } => {
                self.allow(interface)?;
                Routes::open()
                    .and_then(|routes| routes.solicit(interface, address))
                    .step("soliciting a neighbour")?;
            }
            Request::Park {
                interface,
                may_stand_in,
            } => {
                if !self.connections.strays.knows(interface) {
                    self.allow(interface)?;
                }
                return Ok(answer(self.connections.park(
                    socket?,
                    interface,
                    may_stand_in,
                )?));
            }
            Request::ShareCheckpoints => self.connections.checkpoints = Some(socket?),
            Request::ShareEventFd => self.review_requests = Some(socket?),
            Request::ShareFlowMap { ring } => {
                self.reuse_number(ring)?;
                self.rings.share_flow_map(ring, socket?);
            }
            Request::RebuildHeld {
                cookie,
                snapshot,
                how,
            } => self.connections.rebuild(cookie, snapshot, how)?,
            Request::ResumeHeld { cookie } => self.connections.resume(cookie)?,
            Request::Rebuild { snapshot, how } => {
                repair::rebuild(parked(&socket?)?, &snapshot, how)?
            }
            Request::Resume { snapshot } => repair::resume(parked(&socket?)?, &snapshot)?,
            Request::Release { cookie, reset } => self.connections.release(cookie, reset),
            Request::Redeliver {
                flow,
                interface,
                is_shared,
                contents,
            } => {
                let socket = socket?;
                let shadow = Shadow(socket.as_fd());
                owns(shadow, &flow)?;
                let local = Routes::open()
                    .and_then(|routes| routes.addresses())
                    .step("listing addresses")?;
                if flow.local.ip().is_multicast() {
                    self.allow(interface)?;
                } else if !local.iter().any(|&(_, address)| address == flow.local.ip()) {
                    return Err(refusal("a datagram for another host"));
                }
                let from = flow.remote.unwrap_or(flow.local);
                match is_shared {
                    true => crate::shared_port::redeliver(
                        shadow, from, flow.local, interface, &contents,
                    ),
                    false => inject::datagram(from, flow.local, interface, &contents),
                }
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
        if key.transport == Transport::Tcp && self.connections.strays.is_remembered(key.remote.ip())
        {
            return Ok(Err(policy::Refusal::strays()));
        }
        Ok(self.admission()?.admit(ticket, request))
    }

    fn release(&mut self, flows: &[(Ticket, Release)]) {
        if let Some(admission) = &mut self.admission {
            (flows.iter()).for_each(|&(ticket, how)| admission.release(ticket, how));
        }
    }

    fn is_tracked(&self) -> bool {
        self.admission.as_ref().is_some_and(Admission::is_tracked)
    }

    fn admission(&mut self) -> Result<&mut Admission, Error> {
        Ok(match &mut self.admission {
            Some(admission) => admission,
            empty => empty.insert(Admission::for_keeper(self.process).step("netlink")?),
        })
    }

    fn prepare(&mut self) -> Result<(), Error> {
        let routes = Routes::open().step("netlink")?;
        let names = self.interfaces.iter();
        for link in names.filter_map(|named| routes.link(named.trim_end_matches(":xdp")).ok()) {
            self.connections.strays.filter(link.index);
            self.admission()?.read_ahead(link.index);
        }
        Ok(())
    }

    fn close_ring(&mut self, ring: u32) {
        let has_flows = self.steered.keys().any(|&(of, _)| of == ring);
        self.rings.close(ring, has_flows);
        self.steered.retain(|&(of, _), _| of != ring);
    }

    /// The back end to open for a process that asks for `wanted`. The keeper has no other kinds.
    fn allow_ring(&self, interface: u32, wanted: Option<Backend>) -> Result<Backend, Error> {
        let may_have_xdp = self.allow(interface)?.ends_with(":xdp");
        match wanted {
            Some(Backend::Xdp) if may_have_xdp => Ok(Backend::Xdp),
            Some(Backend::Xdp) => Err(refusal("xdp where it was not named")),
            _ => Ok(Backend::Packet),
        }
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

/// Whether a signal or a debugger has stopped one of the process's threads, which may hold any lock.
fn is_stopped(process: u32) -> bool {
    let threads = std::fs::read_dir(format!("/proc/{process}/task"));
    threads.into_iter().flatten().flatten().any(|thread| {
        // The state follows the name, which is in parentheses and may hold any byte.
        let stat = std::fs::read(thread.path().join("stat")).unwrap_or_default();
        let after_name = stat.rsplit(|&byte| byte == b')').next();
        matches!(after_name, Some([b' ', b'T' | b't', ..]))
    })
}

fn parked(socket: &OwnedFd) -> Result<Shadow<'_>, Error> {
    let shadow = Some(Shadow(socket.as_fd())).filter(|&it| repair::is_parked(it));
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
