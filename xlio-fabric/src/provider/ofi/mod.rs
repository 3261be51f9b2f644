//! The `ofi` provider: links over one RDM endpoint of the system's libfabric. Frames go in its
//! messages, and reads and writes of regions are its own.

mod hub;
mod library;
mod station;

use std::sync::Arc;
use std::{io, ptr};

use xlio_fabric_abi::{
    self as abi, FI_MR_VIRT_ADDR, FI_READ, FI_RECV, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_SEND,
    FI_WRITE,
};

use self::library::{Entry, Infos, Object, library};
use self::station::Station;
use super::{Listening, Registration, Transport, random};
use crate::address::Place;
use crate::error::{Doing, Result};
use crate::interface::host_name;
use crate::memory::Memory;
use crate::{Access, Address, Interface, Provider};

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
    for entry in Infos::get(provider, None, None)
        .iter()
        .flat_map(Infos::iter)
    {
        let interface = describe(entry);
        let is_scoped =
            matches!(entry.ip(), Some(std::net::IpAddr::V6(ip)) if ip.is_unicast_link_local());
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
    fabric: Arc<Object<abi::Fabric>>,
    domain: Arc<Object<abi::Domain>>,
    uses_addresses: bool,
    key_mask: u64,
}

/// Runs `job` on libfabric's description of `interface`.
fn with_entry<T>(
    interface: &Interface,
    service: Option<&str>,
    job: impl FnOnce(Entry<'_>) -> io::Result<T>,
) -> io::Result<T> {
    let node = interface.ip().is_ok().then_some(interface.node.as_str());
    let infos = Infos::get(interface.ofi_provider.as_deref(), node, service)?;
    let entry = infos.iter().find(|&entry| describe(entry) == *interface);
    job(entry.ok_or_else(|| io::Error::other("libfabric does not list that interface"))?)
}

impl Ofi {
    pub fn open(interface: &Interface) -> Result<Self> {
        let open = |entry: Entry<'_>| {
            let (library, (fabric, attributes, _)) = (library()?, entry.attributes());
            // SAFETY: these are `fi_fabric` and `fi_domain`, with libfabric's own description.
            unsafe {
                let fabric: Arc<Object<abi::Fabric>> = Arc::new(Object::open(None, |out| {
                    (library.fabric)(ptr::from_ref(fabric).cast_mut(), out, ptr::null_mut())
                })?);
                let domain = Object::open(Some(fabric.clone()), |out| {
                    ((*fabric.ops).domain)(fabric.fid(), entry.as_ptr(), out, ptr::null_mut())
                })?;
                Ok(Self {
                    interface: interface.clone(),
                    fabric,
                    domain: Arc::new(domain),
                    uses_addresses: attributes.mr_mode & FI_MR_VIRT_ADDR != 0,
                    key_mask: u64::MAX >> (64 - 8 * attributes.mr_key_size.clamp(1, 8)),
                })
            }
        };
        with_entry(interface, None, open).doing("open a libfabric domain")
    }

    /// # Safety
    /// The memory must outlive the registration.
    unsafe fn pin(&self, address: usize, len: usize, access: u64) -> io::Result<Registration> {
        let (domain, start, key) = (
            &self.domain,
            ptr::with_exposed_provenance_mut(address),
            random() & self.key_mask,
        );
        // SAFETY: this is `fi_mr_reg`; the rest is the caller's promise.
        let region: Object<abi::Mr> = unsafe {
            Object::open(Some(domain.clone()), |out| {
                ((*domain.mr).reg)(
                    domain.fid(),
                    start,
                    len,
                    access,
                    0,
                    key,
                    0,
                    out,
                    ptr::null_mut(),
                )
            })?
        };
        Ok(Registration {
            local: region.mem_desc.expose_provenance() as u64,
            remote: region.key,
            base: if self.uses_addresses {
                address as u64
            } else {
                0
            },
            _handle: Box::new(region),
        })
    }
}

impl Transport for Ofi {
    fn listen(&mut self, service: Option<&str>) -> Result<Listening> {
        let station = with_entry(&self.interface, service, |entry| Station::open(self, entry))
            .doing("open a libfabric endpoint")?;
        Ok((
            Address(Place::Ofi(station.name.clone())),
            vec![hub::port(station)],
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
        let registration = unsafe { self.pin(memory.address, memory.len, flags) };
        registration
            .map(Some)
            .doing(format_args!("register {} bytes with libfabric", memory.len))
    }
}
