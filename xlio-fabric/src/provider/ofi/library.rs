//! Loading libfabric, asking it what it has, and owning its objects.

use std::any::Any;
use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::{Arc, OnceLock};
use std::{io, mem, ptr};

use xlio_fabric_abi::*;

pub struct Library {
    version: u32,
    getinfo: unsafe extern "C" fn(
        u32,
        *const c_char,
        *const c_char,
        u64,
        *const Info,
        *mut *mut Info,
    ) -> c_int,
    dupinfo: unsafe extern "C" fn(*const Info) -> *mut Info,
    freeinfo: unsafe extern "C" fn(*mut Info),
    pub fabric:
        unsafe extern "C" fn(*mut FabricAttr, *mut *mut Fid, *mut std::ffi::c_void) -> c_int,
}

/// The system's libfabric. It is never unloaded.
pub fn library() -> io::Result<&'static Library> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    #[allow(
        clippy::missing_transmute_annotations,
        reason = "the fields give the types"
    )]
    // SAFETY: each symbol has the type that libfabric's headers give it.
    let load = || unsafe {
        let handle = ptr::NonNull::new(libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOW))?;
        let symbol = |name: &CStr| ptr::NonNull::new(libc::dlsym(handle.as_ptr(), name.as_ptr()));
        let theirs: unsafe extern "C" fn() -> u32 = mem::transmute(symbol(c"fi_version")?);
        Some(Library {
            version: theirs().min(version(1, 17)),
            getinfo: mem::transmute(symbol(c"fi_getinfo")?),
            dupinfo: mem::transmute(symbol(c"fi_dupinfo")?),
            freeinfo: mem::transmute(symbol(c"fi_freeinfo")?),
            fabric: mem::transmute(symbol(c"fi_fabric")?),
        })
    };
    (LIBRARY.get_or_init(load).as_ref())
        .ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, "libfabric.so.1 cannot be loaded"))
}

pub fn check(result: c_int) -> io::Result<c_int> {
    match -result {
        ..=0 => Ok(result),
        errno @ 1..FI_EOTHER => Err(io::Error::from_raw_os_error(errno)),
        own => Err(io::Error::other(format!("libfabric error {own}"))),
    }
}

/// The answer of `fi_getinfo`.
pub struct Infos(*mut Info);

/// One entry of it.
#[derive(Clone, Copy)]
pub struct Entry<'a>(&'a Info);

impl Infos {
    /// Asks for what we can run on: reliable connectionless messages and RMA.
    pub fn get(
        provider: Option<&str>,
        node: Option<&str>,
        service: Option<&str>,
    ) -> io::Result<Self> {
        let library = library()?;
        let [provider, node, service] =
            [provider, node, service].map(|text| text.map(CString::new).transpose());
        let (provider, node, service) = (provider?, node?, service?);
        let raw = |text: &Option<CString>| text.as_ref().map_or(ptr::null(), |text| text.as_ptr());
        let flags = if node.is_some() || service.is_some() {
            FI_SOURCE
        } else {
            0
        };
        let mut list = ptr::null_mut();
        // SAFETY: libfabric allocates the hints with all their attributes, and frees the name.
        unsafe {
            let owner = Self((library.dupinfo)(ptr::null()));
            let hints = owner.0.as_mut().ok_or(io::ErrorKind::OutOfMemory)?;
            hints.caps = FI_MSG | FI_RMA;
            hints.mode = FI_CONTEXT | FI_CONTEXT2;
            (*hints.ep_attr).kind = FI_EP_RDM;
            (*hints.domain_attr).threading = FI_THREAD_SAFE;
            (*hints.domain_attr).mr_mode =
                FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
            if let Some(provider) = provider {
                (*hints.fabric_attr).prov_name = libc::strdup(provider.as_ptr());
            }
            check((library.getinfo)(
                library.version,
                raw(&node),
                raw(&service),
                flags,
                hints,
                &mut list,
            ))?;
        }
        Ok(Self(list))
    }

    pub fn iter(&self) -> impl Iterator<Item = Entry<'_>> {
        // SAFETY: the list lives as long as `self`.
        let follow = |info: *mut Info| unsafe { info.as_ref() };
        std::iter::successors(follow(self.0), move |info| follow(info.next)).map(Entry)
    }
}

impl Drop for Infos {
    fn drop(&mut self) {
        if let Ok(library) = library() {
            // SAFETY: the list is libfabric's and is freed once.
            unsafe { (library.freeinfo)(self.0) }
        }
    }
}

impl<'a> Entry<'a> {
    pub fn as_ptr(self) -> *mut Info {
        ptr::from_ref(self.0).cast_mut()
    }

    pub fn attributes(self) -> (&'a FabricAttr, &'a DomainAttr, &'a EpAttr) {
        // SAFETY: every result of `fi_getinfo` has them.
        unsafe { (&*self.0.fabric_attr, &*self.0.domain_attr, &*self.0.ep_attr) }
    }

    /// The names of the provider and of the domain.
    pub fn names(self) -> [Option<String>; 2] {
        let (fabric, domain, _) = self.attributes();
        // SAFETY: a name that is not null is a C string.
        let borrow = |name| unsafe { CStr::from_ptr(name) };
        let read = |name| borrow(name).to_string_lossy().into_owned();
        [fabric.prov_name, domain.name].map(|name| (!name.is_null()).then(|| read(name)))
    }

    pub fn has_text_addresses(self) -> bool {
        self.0.addr_format == FI_ADDR_STR
    }

    pub fn ip(self) -> Option<std::net::IpAddr> {
        let is_ip = matches!(
            self.0.addr_format,
            FI_SOCKADDR | FI_SOCKADDR_IN | FI_SOCKADDR_IN6
        );
        // SAFETY: in these formats the address is a socket address, if there is one.
        let address = is_ip.then(|| unsafe { read_socket_address(self.0.src_addr) })??;
        Some(address.ip())
    }
}

/// An open object, which begins with a `T`. It keeps its parent open.
pub struct Object<T> {
    raw: *mut T,
    _parent: Option<Arc<dyn Any + Send + Sync>>,
}

// SAFETY: we ask for `FI_THREAD_SAFE`.
unsafe impl<T> Send for Object<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// # Safety
    /// If `open` succeeds, it must store an object that begins with a `T`.
    pub unsafe fn open(
        parent: Option<Arc<dyn Any + Send + Sync>>,
        open: impl FnOnce(*mut *mut Fid) -> c_int,
    ) -> io::Result<Self> {
        let mut raw = ptr::null_mut();
        check(open(&mut raw))?;
        Ok(Self {
            raw: raw.cast(),
            _parent: parent,
        })
    }

    pub fn fid(&self) -> *mut Fid {
        self.raw.cast()
    }

    pub fn base(&self) -> &Ops {
        // SAFETY: every object has this table.
        unsafe { &*(*self.fid()).ops }
    }
}

impl<T> std::ops::Deref for Object<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: it is open, and providers do not change this part.
        unsafe { &*self.raw }
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: it is closed once, after its children.
        unsafe { (self.base().close)(self.fid()) };
    }
}
