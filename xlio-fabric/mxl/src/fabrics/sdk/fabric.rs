//! A libfabric domain on one interface, and the memory that is registered with it.

use std::io;
use std::ops::Deref;

use xlio_fabric::{Interface, Provider};
use xlio_fabric_abi::system::{Entry, Hints, Infos, OpenDomain, Registered};
use xlio_fabric_abi::{FI_EP_MSG, FI_EP_RDM, FI_RMA, FI_RX_CQ_DATA};
use xlio_shm::Mapping;

use crate::fabrics::info::RemoteRegion;

/// libfabric's name for the interface's provider, if it is one of the four that the SDK knows.
pub fn provider(interface: &Interface) -> Option<&'static str> {
    match interface.provider {
        Provider::Tcp => Some("tcp"),
        Provider::Verbs => Some("verbs"),
        Provider::Shm => Some("shm"),
        _ => (interface.ofi_provider.as_deref() == Some("efa")).then_some("efa"),
    }
}

/// libfabric's description of the interface: as the SDK uses it, or else as `ofi` does.
pub fn describe(interface: &Interface, service: Option<&str>, caps: u64) -> io::Result<Infos> {
    let name = provider(interface).or(interface.ofi_provider.as_deref());
    let node = match interface.scope {
        0 => interface.node.clone(),
        scope => format!("{}%{scope}", interface.node),
    };
    let (is_ofi, is_shm) = (
        interface.provider == Provider::Ofi,
        interface.provider == Provider::Shm,
    );
    let is_connected = !is_ofi && !is_shm;
    let infos = Infos::get(Hints {
        provider: name,
        node: (!is_ofi).then_some(&node),
        service: service.filter(|_| !is_ofi),
        endpoint: if is_connected { FI_EP_MSG } else { FI_EP_RDM },
        caps,
        mode: if is_connected { FI_RX_CQ_DATA } else { 0 },
    });
    let missing = || {
        let (name, node) = (name.unwrap_or_default(), &interface.node);
        io::Error::other(format!("libfabric has no provider {name} at {node}"))
    };
    let infos = infos.map_err(|error| match error.raw_os_error() {
        Some(libc::ENODATA) => missing(),
        _ => error,
    })?;
    let is_it = |entry: &Entry<'_>| {
        let [provider, domain] = entry.names();
        provider.as_deref() == name && (!is_ofi || domain == interface.device)
    };
    infos.iter().find(is_it).ok_or_else(missing)?.to_owned()
}

pub struct Fabric {
    pub domain: OpenDomain,
    infos: Infos,
}

impl Fabric {
    /// `role` is `FI_WRITE` or `FI_REMOTE_WRITE`.
    pub fn open(interface: &Interface, service: Option<&str>, role: u64) -> io::Result<Self> {
        let infos = describe(interface, service, FI_RMA | role)?;
        Ok(Self {
            domain: OpenDomain::open(first(&infos)?)?,
            infos,
        })
    }

    pub fn entry(&self) -> io::Result<Entry<'_>> {
        first(&self.infos)
    }

    /// Whether its endpoints are `FI_EP_MSG`, and not `FI_EP_RDM`.
    pub fn has_connections(&self) -> bool {
        self.entry()
            .is_ok_and(|entry| entry.attributes().2.kind == FI_EP_MSG)
    }

    pub fn register(&self, mapping: Mapping, access: u64, key: u64) -> io::Result<Memory> {
        let mut memory = Memory {
            registered: None,
            mapping,
            access,
            key,
        };
        self.renew(&mut memory).map(|()| memory)
    }

    /// Registers memory whose key has been withdrawn. Only `tcp` and `shm` give it the same key.
    pub fn renew(&self, memory: &mut Memory) -> io::Result<()> {
        if memory.registered.is_none() {
            let (start, len) = (memory.range(0, 0), memory.len());
            // SAFETY: the order of the fields ends the registration before the mapping.
            let registered = unsafe { self.domain.register(start, len, memory.access, memory.key) };
            memory.registered = Some(registered?);
        }
        Ok(())
    }
}

pub fn first(infos: &Infos) -> io::Result<Entry<'_>> {
    infos.iter().next().ok_or(io::ErrorKind::InvalidData.into())
}

/// A registered mapping.
pub struct Memory {
    registered: Option<Registered>,
    mapping: Mapping,
    access: u64,
    key: u64,
}

impl Memory {
    pub fn withdraw_key(&mut self) {
        self.registered = None;
    }

    pub fn descriptor(&self) -> *mut std::ffi::c_void {
        (self.registered.as_ref()).map_or(std::ptr::null_mut(), |it| it.region.mem_desc)
    }

    pub fn remote(&self) -> Option<RemoteRegion> {
        self.registered.as_ref().map(|registered| RemoteRegion {
            addr: registered.base,
            len: self.len() as u64,
            rkey: registered.region.key,
        })
    }
}

impl Deref for Memory {
    type Target = Mapping;

    fn deref(&self) -> &Mapping {
        &self.mapping
    }
}
