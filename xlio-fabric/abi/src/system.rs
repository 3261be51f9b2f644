//! The system's libfabric: loading it, asking it what it has, and owning its objects.

use std::any::Any;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Arc, OnceLock};
use std::{io, mem, ptr, slice};

use crate::*;

struct Library {
    release: u32,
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
    fabric: unsafe extern "C" fn(*mut FabricAttr, *mut *mut Fid, *mut c_void) -> c_int,
}

/// Runs `job`, and then puts back the program's signal handlers. The PSM libraries, which Debian's
/// libfabric links, install handlers that exit as they are loaded. A program that links libfabric
/// replaces those afterwards, but one that loads it late would lose its own.
fn keeping_signal_handlers<T>(job: impl FnOnce() -> T) -> T {
    use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM, sigaction};
    // SAFETY: zeroes are a valid action, and each is put back as it was read.
    unsafe {
        let saved = [SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM].map(|signal| {
            let mut action = mem::zeroed();
            sigaction(signal, ptr::null(), &mut action);
            (signal, action)
        });
        let result = job();
        for (signal, action) in saved {
            sigaction(signal, &action, ptr::null_mut());
        }
        result
    }
}

/// It is never unloaded.
fn library() -> io::Result<&'static Library> {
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
            release: theirs(),
            getinfo: mem::transmute(symbol(c"fi_getinfo")?),
            dupinfo: mem::transmute(symbol(c"fi_dupinfo")?),
            freeinfo: mem::transmute(symbol(c"fi_freeinfo")?),
            fabric: mem::transmute(symbol(c"fi_fabric")?),
        })
    };
    let loaded = LIBRARY.get_or_init(|| keeping_signal_handlers(load));
    loaded.as_ref().ok_or_else(|| {
        let advice = "libfabric.so.1 cannot be loaded: install libfabric1 (Debian, Ubuntu) or libfabric (Fedora, RHEL)";
        io::Error::new(io::ErrorKind::NotFound, advice)
    })
}

/// The major and minor number of the library that is loaded.
pub fn release() -> io::Result<(u32, u32)> {
    library().map(|library| (library.release >> 16, library.release & 0xffff))
}

/// Turns a call's negative result into an error.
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

/// What to ask `fi_getinfo` for. Callers must cope with the usual four memory registration modes.
#[derive(Clone, Copy)]
pub struct Hints<'a> {
    pub provider: Option<&'a str>,
    /// The local address.
    pub node: Option<&'a str>,
    pub service: Option<&'a str>,
    pub endpoint: c_int,
    pub caps: u64,
    pub mode: u64,
}

// SAFETY: the list is plain memory, which nothing else refers to.
unsafe impl Send for Infos {}
// SAFETY: libfabric only reads the entries that it is given.
unsafe impl Sync for Infos {}

impl Infos {
    pub fn get(wanted: Hints<'_>) -> io::Result<Self> {
        let library = library()?;
        let [provider, node, service] = [wanted.provider, wanted.node, wanted.service]
            .map(|text| text.map(CString::new).transpose());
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
            hints.caps = wanted.caps;
            hints.mode = wanted.mode;
            (*hints.ep_attr).kind = wanted.endpoint;
            (*hints.domain_attr).threading = FI_THREAD_SAFE;
            (*hints.domain_attr).mr_mode =
                FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
            if let Some(provider) = provider {
                (*hints.fabric_attr).prov_name = libc::strdup(provider.as_ptr());
            }
            check((library.getinfo)(
                library.release.min(version(1, 17)),
                raw(&node),
                raw(&service),
                flags,
                hints,
                &mut list,
            ))?;
        }
        Ok(Self(list))
    }

    /// # Safety
    /// `list` is from libfabric, as a connection request's is, and is the caller's to free.
    pub unsafe fn from_raw(list: *mut Info) -> Self {
        Self(list)
    }

    /// Leaves out the fabric `efa-direct`. libfabric 2.1 and later list it before `efa`, to any
    /// caller that accepts `FI_CONTEXT2`, but its messages end at the MTU of about 8 KiB and it
    /// takes no write from a peer that it has not been told of (`fi_efa(7)`).
    pub fn iter(&self) -> impl Iterator<Item = Entry<'_>> {
        // SAFETY: the list lives as long as `self`.
        let follow = |info: *mut Info| unsafe { info.as_ref() };
        std::iter::successors(follow(self.0), move |info| follow(info.next))
            .map(Entry)
            .filter(|entry| entry.text(entry.attributes().0.name).as_deref() != Some("efa-direct"))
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

    pub fn info(self) -> &'a Info {
        self.0
    }

    /// A copy that outlives the list.
    pub fn to_owned(self) -> io::Result<Infos> {
        // SAFETY: this is `fi_dupinfo`, which copies one entry.
        let copy = unsafe { (library()?.dupinfo)(self.0) };
        match copy.is_null() {
            true => Err(io::ErrorKind::OutOfMemory.into()),
            false => Ok(Infos(copy)),
        }
    }

    /// A copy for an endpoint that will connect to `name`.
    pub fn with_destination(self, name: &[u8]) -> io::Result<Infos> {
        let (copy, padded) = (self.to_owned()?, padded_name(name)?);
        // SAFETY: the copy is ours, and libfabric frees its addresses with `free`.
        unsafe {
            let address = libc::malloc(size_of_val(&padded));
            if address.is_null() {
                return Err(io::ErrorKind::OutOfMemory.into());
            }
            address.cast::<[u64; _]>().write(padded);
            libc::free(mem::replace(&mut (*copy.0).dest_addr, address));
            (*copy.0).dest_addrlen = name.len();
        }
        Ok(copy)
    }

    /// Reads one of the entry's own strings.
    fn text(self, text: *const c_char) -> Option<String> {
        // SAFETY: one that is not null is a C string.
        let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })?;
        Some(text.to_string_lossy().into_owned())
    }

    /// The names of the provider and of the domain.
    pub fn names(self) -> [Option<String>; 2] {
        let (fabric, domain, _) = self.attributes();
        [fabric.prov_name, domain.name].map(|name| self.text(name))
    }

    pub fn has_text_addresses(self) -> bool {
        self.0.addr_format == FI_ADDR_STR
    }

    /// The local IP address, or an EFA device's GID, which has the form of a link-local one.
    pub fn ip(self) -> Option<IpAddr> {
        let (address, len) = (self.0.src_addr, self.0.src_addrlen);
        // SAFETY: if there is an address, it has this format and length.
        unsafe {
            match self.0.addr_format {
                FI_SOCKADDR | FI_SOCKADDR_IN | FI_SOCKADDR_IN6 => {
                    Some(read_socket_address(address)?.ip())
                }
                FI_ADDR_EFA if !address.is_null() => {
                    let gid: [u8; 16] =
                        *slice::from_raw_parts(address.cast(), len).first_chunk()?;
                    Some(Ipv6Addr::from(gid).into())
                }
                _ => None,
            }
        }
    }
}

/// A fabric with one domain on it.
#[derive(Clone)]
pub struct OpenDomain {
    pub fabric: Arc<Object<Fabric>>,
    pub domain: Arc<Object<Domain>>,
    uses_addresses: bool,
    key_mask: u64,
}

/// Registered memory.
pub struct Registered {
    pub region: Object<Mr>,
    /// The address by which peers name its first byte.
    pub base: u64,
}

impl OpenDomain {
    pub fn open(entry: Entry<'_>) -> io::Result<Self> {
        let (library, (fabric, attributes, _)) = (library()?, entry.attributes());
        // SAFETY: these are `fi_fabric` and `fi_domain`, with libfabric's own description.
        unsafe {
            let fabric: Arc<Object<Fabric>> = Arc::new(Object::open(None, |out| {
                (library.fabric)(ptr::from_ref(fabric).cast_mut(), out, ptr::null_mut())
            })?);
            let domain = Object::open(Some(fabric.clone()), |out| {
                ((*fabric.ops).domain)(fabric.fid(), entry.as_ptr(), out, ptr::null_mut())
            })?;
            Ok(Self {
                fabric,
                domain: Arc::new(domain),
                uses_addresses: attributes.mr_mode & FI_MR_VIRT_ADDR != 0,
                key_mask: u64::MAX >> (64 - 8 * attributes.mr_key_size.clamp(1, 8)),
            })
        }
    }

    /// `fi_mr_reg`. The provider may choose another key.
    ///
    /// # Safety
    /// The memory must outlive the registration.
    pub unsafe fn register(
        &self,
        start: *mut u8,
        len: usize,
        access: u64,
        key: u64,
    ) -> io::Result<Registered> {
        let (domain, key, none) = (&self.domain, key & self.key_mask, ptr::null_mut());
        // SAFETY: the caller's promise.
        let region = unsafe {
            Object::open(Some(domain.clone()), |out| {
                ((*domain.mr).reg)(
                    domain.fid(),
                    start.cast(),
                    len,
                    access,
                    0,
                    key,
                    0,
                    out,
                    none,
                )
            })?
        };
        let base = if self.uses_addresses { start.addr() } else { 0 };
        Ok(Registered {
            region,
            base: base as u64,
        })
    }

    /// A completion queue, and its descriptor if the provider can wake a sleeper through one.
    pub fn completion_queue(
        &self,
        size: usize,
        format: c_int,
    ) -> io::Result<(Object<Cq>, Option<c_int>)> {
        let domain = &self.domain;
        // SAFETY: this is `fi_cq_open`, and zeroes are valid attributes.
        let open = |wait_obj| unsafe {
            let mut attributes = CqAttr {
                size,
                format,
                wait_obj,
                ..mem::zeroed()
            };
            Object::<Cq>::open(Some(domain.clone()), |out| {
                ((*domain.ops).cq_open)(domain.fid(), &mut attributes, out, ptr::null_mut())
            })
        };
        match open(FI_WAIT_FD).map(|queue| (queue.descriptor(), queue)) {
            Ok((Some(descriptor), queue)) => Ok((queue, Some(descriptor))),
            _ => Ok((open(FI_WAIT_NONE)?, None)),
        }
    }

    pub fn address_vector(&self, entry: Entry<'_>) -> io::Result<Object<Av>> {
        let domain = &self.domain;
        // SAFETY: this is `fi_av_open`, and zeroes are valid attributes.
        unsafe {
            let mut attributes = AvAttr {
                kind: entry.attributes().1.av_type,
                ..mem::zeroed()
            };
            Object::open(Some(domain.clone()), |out| {
                ((*domain.ops).av_open)(domain.fid(), &mut attributes, out, ptr::null_mut())
            })
        }
    }

    /// An enabled endpoint. `peers` is its address vector or its event queue.
    ///
    /// # Safety
    /// The endpoint must be closed before `peers` and `queue`.
    pub unsafe fn endpoint<T>(
        &self,
        entry: Entry<'_>,
        peers: &Object<T>,
        queue: &Object<Cq>,
    ) -> io::Result<Object<Ep>> {
        let (domain, none) = (&self.domain, ptr::null_mut());
        // SAFETY: these are `fi_endpoint`, `fi_ep_bind` and `fi_enable`.
        unsafe {
            let endpoint = Object::<Ep>::open(Some(domain.clone()), |out| {
                ((*domain.ops).endpoint)(domain.fid(), entry.as_ptr(), out, none)
            })?;
            let (ops, fid) = (endpoint.base(), endpoint.fid());
            check((ops.bind)(fid, peers.fid(), 0))?;
            check((ops.bind)(fid, queue.fid(), FI_SEND | FI_RECV))?;
            check((ops.control)(fid, FI_ENABLE, none))?;
            Ok(endpoint)
        }
    }
}

/// The longest address of a provider.
pub const MAX_NAME: usize = 256;

/// An address followed by zeroes, since a provider reads as much as it expects.
pub fn padded_name(name: &[u8]) -> io::Result<[u64; MAX_NAME / 8 + 1]> {
    let mut padded = [0u64; MAX_NAME / 8 + 1];
    if name.len() > MAX_NAME {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    // SAFETY: it fits.
    unsafe {
        name.as_ptr()
            .copy_to(padded.as_mut_ptr().cast(), name.len())
    };
    Ok(padded)
}

impl Object<Av> {
    /// `fi_av_insert` of one address.
    pub fn insert(&self, name: &[u8]) -> io::Result<u64> {
        let (mut name, mut peer) = (padded_name(name)?, FI_ADDR_NOTAVAIL);
        let (name, none) = (name.as_mut_ptr().cast(), ptr::null_mut());
        // SAFETY: the name is as long as any provider's.
        match check(unsafe { ((*self.ops).insert)(self.fid(), name, 1, &mut peer, 0, none) })? {
            1 => Ok(peer),
            _ => Err(io::ErrorKind::AddrNotAvailable.into()),
        }
    }
}

impl Object<Ep> {
    /// `fi_getname`.
    pub fn name(&self) -> io::Result<Vec<u8>> {
        let (mut name, mut len) = (vec![0u8; MAX_NAME], MAX_NAME);
        // SAFETY: the buffer has that length.
        check(unsafe { ((*self.cm).getname)(self.fid(), name.as_mut_ptr().cast(), &mut len) })?;
        name.truncate(len);
        Ok(name)
    }
}

impl Object<Cq> {
    /// Drives the provider, and takes one completion. Its `err` is 0 unless the operation failed.
    pub fn read(&self) -> Option<CqErrEntry> {
        // Newer versions have a longer error entry.
        let mut entries = [CqErrEntry::default(); 2];
        // SAFETY: these are `fi_cq_read` and `fi_cq_readerr`, with room for one entry.
        unsafe {
            let (ops, entry) = (&*self.ops, entries.as_mut_ptr());
            match -(ops.read)(self.fid(), entry.cast(), 1) as c_int {
                -1 => {}
                FI_EAVAIL if (ops.readerr)(self.fid(), entry, 0) == 1 => {
                    entries[0].err = entries[0].err.saturating_abs().max(1);
                }
                _ => return None,
            }
        }
        Some(entries[0])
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

    /// The descriptor of a queue that was opened with `FI_WAIT_FD`.
    pub fn descriptor(&self) -> Option<c_int> {
        let mut descriptor: c_int = -1;
        // SAFETY: this is `fi_control`, which stores one integer for such a queue.
        let result =
            unsafe { (self.base().control)(self.fid(), FI_GETWAIT, (&raw mut descriptor).cast()) };
        (result == 0 && descriptor >= 0).then_some(descriptor)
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
