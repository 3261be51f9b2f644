//! The `verbs` provider: a reliable queue pair for each link, connected by rdmacm.

mod link;
mod pair;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use xlio_verbs::cm::{EventChannel, EventKind, Id};
use xlio_verbs::{Device, ProtectionDomain};

use self::link::VerbsLink;
use super::shm::Shm;
use super::{Link, Listening, Port, Registration, Transport, port_number};
use crate::address::{Address, Place, Provider};
use crate::error::{Doing, Result};
use crate::interface::{Interface, scope_of, scoped};
use crate::memory::{Access, Memory};
use crate::options::Options;

/// How many peers may wait to be accepted.
const BACKLOG: usize = 1024;

/// The device that rdmacm uses for a local address.
fn device_at(ip: IpAddr, scope: u32) -> io::Result<Device> {
    let id = Id::new(&EventChannel::new()?)?;
    id.bind(scoped((ip, 0), scope))?;
    Ok(id.device()?)
}

pub fn interfaces(addresses: &[(IpAddr, String)]) -> Vec<Interface> {
    if Device::names().is_ok_and(|names| !names.is_empty()) {
        let describe = |(ip, name): &(IpAddr, String)| {
            let scope = scope_of(*ip, name);
            let device = device_at(*ip, scope).ok()?.name().into();
            Some(Interface {
                scope,
                ..Interface::new(Provider::Verbs, ip, Some(device))
            })
        };
        return addresses
            .iter()
            .filter(|(ip, _)| !ip.is_loopback())
            .filter_map(describe)
            .collect();
    }
    Vec::new()
}

#[derive(Clone)]
pub struct Verbs {
    ip: IpAddr,
    scope: u32,
    domain: ProtectionDomain,
    traffic_class: Option<u8>,
    timeout: Duration,
    /// For peers on this host, if they are to use it.
    shm: Option<Shm>,
}

impl Verbs {
    pub fn open(interface: &Interface, options: &Options) -> Result<Self> {
        let ip = interface.ip()?;
        let device =
            device_at(ip, interface.scope).doing(format_args!("find the RDMA device at {ip}"))?;
        let domain = ProtectionDomain::new(&device).doing("make a protection domain")?;
        Ok(Self {
            ip,
            scope: interface.scope,
            domain,
            traffic_class: options.traffic_class,
            timeout: options.peer_timeout,
            shm: options.same_host_shm.then(|| Shm::new(options)),
        })
    }

    fn bind(&self, events: &EventChannel, port: u16) -> io::Result<Id> {
        let id = Id::new(events)?;
        if let Some(class) = self.traffic_class {
            id.set_traffic_class(class)?;
        }
        id.bind(scoped((self.ip, port), self.scope))?;
        Ok(id)
    }
}

impl Transport for Verbs {
    fn listen(&mut self, service: Option<&str>) -> Result<Listening> {
        let wanted = SocketAddr::new(self.ip, port_number(service)?);
        let listen = || -> io::Result<Listening> {
            let events = EventChannel::new()?;
            let id = self.bind(&events, wanted.port())?;
            id.listen(BACKLOG as _)?;
            let address = Address(Place::Verbs(
                id.local_address().ok_or(io::ErrorKind::AddrNotAvailable)?,
            ));
            Ok((
                address,
                vec![Box::new(Listener {
                    _id: id,
                    events,
                    verbs: self.clone(),
                    links: HashMap::new(),
                    requests: VecDeque::new(),
                })],
            ))
        };
        let (address, mut ports) = listen().doing(format_args!("listen for RDMA at {wanted}"))?;
        if let Some(shm) = self.shm {
            ports.insert(0, shm.port_beside(&address, true)?);
        }
        Ok((address, ports))
    }

    fn register(&mut self, memory: &Memory, access: Access) -> Result<Option<Registration>> {
        use xlio_verbs::Access as Rights;
        if memory.len == 0 {
            return Ok(None);
        }
        let mut rights = Rights::empty();
        rights.set(Rights::LOCAL_WRITE, memory.writable);
        rights.set(Rights::REMOTE_READ, access.contains(Access::REMOTE_READ));
        rights.set(Rights::REMOTE_WRITE, access.contains(Access::REMOTE_WRITE));
        // SAFETY: registrations are stored so that they are dropped before their memory.
        let region = unsafe {
            self.domain.register(
                std::ptr::with_exposed_provenance_mut(memory.address),
                memory.len,
                rights,
            )
        }
        .doing(format_args!(
            "register {} bytes with the RDMA device (see `ulimit -l`)",
            memory.len
        ))?;
        Ok(Some(Registration {
            local: region.local_key().into(),
            remote: region.remote_key().into(),
            base: region.address(),
            _handle: Box::new(region),
        }))
    }
}

struct Listener {
    /// Peers that wait to be accepted.
    requests: VecDeque<Id>,
    _id: Id,
    events: EventChannel,
    verbs: Verbs,
    /// Where each id's events go.
    links: HashMap<u64, (Sender<EventKind>, std::sync::Weak<()>)>,
}

impl Listener {
    /// Hands links their events, until a peer asks to connect.
    fn next_request(&mut self) -> Option<Id> {
        loop {
            let event = self.events.take_event().ok()??;
            match event.kind {
                EventKind::ConnectRequest(id) => return Some(id),
                kind => drop(
                    self.links
                        .get(&event.token)
                        .map(|(link, _)| link.send(kind)),
                ),
            }
        }
    }

    fn link(&mut self, id: Id, is_active: bool) -> io::Result<Box<dyn Link>> {
        let (sender, receiver) = channel();
        let token = id.token();
        let link = VerbsLink::new(
            id,
            receiver,
            &self.verbs.domain,
            self.verbs.timeout,
            is_active,
        )?;
        self.links.retain(|_, (_, life)| life.strong_count() != 0);
        self.links.insert(token, (sender, link.life()));
        Ok(Box::new(link))
    }
}

impl Port for Listener {
    fn connect(&mut self, to: &Address) -> io::Result<Box<dyn Link>> {
        let id = self.verbs.bind(&self.events, 0)?;
        let to = to.socket_address().ok_or(io::ErrorKind::InvalidInput)?;
        id.resolve_address(scoped(to, self.verbs.scope), self.verbs.timeout)?;
        self.link(id, true)
    }

    fn accept(&mut self) -> Option<Box<dyn Link>> {
        loop {
            let id = self.requests.pop_front().or_else(|| self.next_request())?;
            match self.link(id, false) {
                Ok(link) => return Some(link),
                Err(error) => tracing::warn!(%error, "cannot accept an RDMA connection"),
            }
        }
    }

    /// The events of existing links come through the same channel.
    fn defer(&mut self) {
        while let Some(id) = self.next_request() {
            if self.requests.len() < BACKLOG {
                self.requests.push_back(id);
            }
        }
    }

    fn descriptor(&self) -> Option<RawFd> {
        Some(self.events.as_fd().as_raw_fd())
    }
}
