//! The `ofi` provider: links over one RDM endpoint of the system's libfabric. Frames go in its
//! messages, and reads and writes of regions are its own.

mod endpoint;
mod streams;

use std::net::IpAddr;
use std::{io, ptr};

use xlio_fabric_abi::system::{Entry, Hints, Infos, OpenDomain};
use xlio_fabric_abi::{
    FI_ADDR_EFA, FI_CONTEXT, FI_CONTEXT2, FI_EP_RDM, FI_MSG, FI_READ, FI_RECV, FI_REMOTE_READ,
    FI_REMOTE_WRITE, FI_RMA, FI_SEND, FI_WRITE,
};

use self::endpoint::RdmEndpoint;
use super::{Listening, Registration, Transport, random};
use crate::address::Place;
use crate::error::{Doing, Result};
use crate::interface::host_name;
use crate::memory::Memory;
use crate::{Access, Address, Interface, Provider};

/// Asks for what we can run on: reliable connectionless messages and RMA.
fn infos(provider: Option<&str>, node: Option<&str>, service: Option<&str>) -> io::Result<Infos> {
    Infos::get(Hints {
        provider,
        node,
        service,
        endpoint: FI_EP_RDM,
        caps: FI_MSG | FI_RMA,
        mode: FI_CONTEXT | FI_CONTEXT2,
    })
}

fn describe(entry: Entry<'_>) -> Interface {
    let [ofi_provider, device] = entry.names();
    let node = entry.ip().map_or_else(host_name, |ip| ip.to_string());
    Interface {
        ofi_provider,
        ..Interface::new(Provider::Ofi, node, device)
    }
}

pub fn interfaces(provider: Option<&str>) -> Vec<Interface> {
    let mut found = Vec::new();
    for entry in infos(provider, None, None).iter().flat_map(Infos::iter) {
        let interface = describe(entry);
        let is_scoped = entry.info().addr_format != FI_ADDR_EFA
            && matches!(entry.ip(), Some(IpAddr::V6(ip)) if ip.is_unicast_link_local());
        if !is_scoped && !found.contains(&interface) {
            found.push(interface);
        }
    }
    found.sort_by_key(|interface| interface.ip().is_ok_and(|ip| ip.is_loopback()));
    found
}

#[derive(Clone)]
pub struct Ofi {
    interface: Interface,
    open: OpenDomain,
}

/// Runs `job` on libfabric's description of `interface`.
fn with_entry<T>(
    interface: &Interface,
    service: Option<&str>,
    job: impl FnOnce(Entry<'_>) -> io::Result<T>,
) -> io::Result<T> {
    let provider = interface.ofi_provider.as_deref();
    let infos = match provider {
        // Its node is a GID, and it has no ports.
        Some("efa") => infos(provider, None, None),
        _ => infos(
            provider,
            interface.ip().is_ok().then_some(&interface.node),
            service,
        ),
    }?;
    let entry = infos.iter().find(|&entry| describe(entry) == *interface);
    job(entry.ok_or_else(|| io::Error::other("libfabric does not list that interface"))?)
}

impl Ofi {
    pub fn open(interface: &Interface) -> Result<Self> {
        Ok(Self {
            interface: interface.clone(),
            open: with_entry(interface, None, OpenDomain::open).doing("open a libfabric domain")?,
        })
    }

    /// # Safety
    /// The memory must outlive the registration.
    unsafe fn pin(&self, address: usize, len: usize, access: u64) -> io::Result<Registration> {
        let start = ptr::with_exposed_provenance_mut(address);
        // SAFETY: the caller's promise.
        let pinned = unsafe { self.open.register(start, len, access, random()) }?;
        Ok(Registration {
            local: pinned.region.mem_desc.expose_provenance() as u64,
            remote: pinned.region.key,
            base: pinned.base,
            _handle: Box::new(pinned.region),
        })
    }
}

impl Transport for Ofi {
    fn listen(&mut self, service: Option<&str>) -> Result<Listening> {
        let endpoint = with_entry(&self.interface, service, |entry| {
            RdmEndpoint::open(self, entry)
        })
        .doing("open a libfabric endpoint")?;
        Ok((
            Address(Place::Ofi(endpoint.name.clone())),
            vec![streams::port(endpoint)],
        ))
    }

    fn register(&mut self, memory: &Memory, access: Access) -> Result<Option<Registration>> {
        // libfabric cannot be made to give up a transfer, so it gets only memory that we can keep
        // mapped until it is done.
        if memory.mapping.is_none() {
            return Ok(None);
        }
        let flag = |is_wanted: bool, flags: u64| if is_wanted { flags } else { 0 };
        let flags = flag(
            access.is_empty(),
            FI_SEND | FI_WRITE | flag(memory.writable, FI_RECV | FI_READ),
        ) | flag(access.contains(Access::REMOTE_READ), FI_REMOTE_READ)
            | flag(access.contains(Access::REMOTE_WRITE), FI_REMOTE_WRITE);
        // SAFETY: registrations are stored so that they are dropped before their memory.
        match unsafe { self.pin(memory.address, memory.len, flags) } {
            // Before libfabric 2.5, EFA asks the adapter for write access to
            // every region, which the kernel refuses for a read-only mapping.
            Err(error) if !memory.writable => {
                tracing::warn!(%error, "libfabric cannot register read-only memory; copying it");
                Ok(None)
            }
            pinned => (pinned.map(Some))
                .doing(format_args!("register {} bytes with libfabric", memory.len)),
        }
    }
}
