//! The `bpf` system call. Its descriptors are close-on-exec from the start.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::{io, ptr};

use super::assembler::Instruction;
use crate::linux::sys::{Fd, syscall};

const MAP_CREATE: u32 = 0;
const MAP_LOOKUP_ELEM: u32 = 1;
const MAP_UPDATE_ELEM: u32 = 2;
const MAP_DELETE_ELEM: u32 = 3;
const PROG_LOAD: u32 = 5;
const LINK_CREATE: u32 = 28;
#[cfg(feature = "xdp")]
const LINK_UPDATE: u32 = 29;

/// `BPF_MAP_TYPE_ARRAY`.
const ARRAY: u32 = 2;

/// # Safety
/// The pointers in `attributes` must be what `command` expects.
unsafe fn bpf<T>(command: u32, attributes: &T) -> io::Result<usize> {
    // SAFETY: none of our commands writes to the attributes.
    unsafe { syscall!(SYS_bpf, command, ptr::from_ref(attributes), size_of::<T>()) }
}

/// A map from `K` to `u32`.
pub struct Map<K>(pub Fd, std::marker::PhantomData<K>);

#[repr(C)]
struct Element {
    map: u32,
    padding: u32,
    key: u64,
    value: u64,
}

impl Element {
    fn new<K>(map: BorrowedFd<'_>, key: &K, value: *const u32) -> Self {
        Self {
            map: map.as_raw_fd() as u32,
            padding: 0,
            key: ptr::from_ref(key) as u64,
            value: value as u64,
        }
    }
}

impl<K> Map<K> {
    /// A hash table that allocates its entries as they are added.
    pub fn hash(capacity: u32, min_fd: i32) -> io::Result<Self> {
        const HASH: u32 = 1;
        const NO_PREALLOC: u32 = 1;
        Self::new(HASH, capacity, NO_PREALLOC, min_fd)
    }

    /// An array of zeros.
    pub fn array(len: u32, min_fd: i32) -> io::Result<Self> {
        Self::new(ARRAY, len, 0, min_fd)
    }

    /// The same, which any holder can map into its memory.
    #[cfg(feature = "xdp")]
    pub fn mappable_array(len: u32, min_fd: i32) -> io::Result<Self> {
        const MMAPABLE: u32 = 1 << 10;
        Self::new(ARRAY, len, MMAPABLE, min_fd)
    }

    /// AF_XDP sockets by queue.
    #[cfg(feature = "xdp")]
    pub fn sockets(queues: u32, min_fd: i32) -> io::Result<Self> {
        const XSKMAP: u32 = 17;
        Self::new(XSKMAP, queues, 0, min_fd)
    }

    fn new(kind: u32, capacity: u32, flags: u32, min_fd: i32) -> io::Result<Self> {
        let attributes = [kind, size_of::<K>() as u32, 4, capacity, flags];
        // SAFETY: no pointers, and the result is a new descriptor.
        let map = unsafe { Fd::new(bpf(MAP_CREATE, &attributes)?) };
        Ok(Self(map.raised(min_fd), std::marker::PhantomData))
    }

    pub fn insert(&self, key: &K, value: u32) -> io::Result<()> {
        let element = Element::new(self.0.as_fd(), key, &raw const value);
        // SAFETY: the key and the value have the sizes that the map was made with.
        unsafe { bpf(MAP_UPDATE_ELEM, &element).map(drop) }
    }

    pub fn remove(&self, key: &K) -> io::Result<()> {
        delete(self.0.as_fd(), key)
    }
}

/// A map with the one key 0, whose `u32` each CPU has for itself.
pub struct PerCpuWord(pub Fd);

impl PerCpuWord {
    pub fn new(min_fd: i32) -> io::Result<Self> {
        const PERCPU_ARRAY: u32 = 6;
        Ok(Self(Map::<u32>::new(PERCPU_ARRAY, 1, 0, min_fd)?.0))
    }

    /// The CPUs on which it is not zero.
    pub fn cpus_where_set(&self) -> io::Result<Vec<usize>> {
        let values = self.transfer(MAP_LOOKUP_ELEM)?;
        Ok((0..values.len()).filter(|&cpu| values[cpu] != 0).collect())
    }

    /// Makes it zero on every CPU.
    pub fn clear(&self) -> io::Result<()> {
        self.transfer(MAP_UPDATE_ELEM).map(drop)
    }

    /// Runs a command on zeros, of which it reads or writes 8 bytes for each possible CPU.
    fn transfer(&self, command: u32) -> io::Result<Vec<u64>> {
        // Linux supports up to 8,192 CPUs, and answers with the size of a mask of the possible ones.
        let mut mask = [0u64; 8192 / 64];
        let (mask_len, mask) = (size_of_val(&mask), mask.as_mut_ptr());
        // SAFETY: the kernel writes at most `mask_len` bytes.
        let mask_len = unsafe { syscall!(SYS_sched_getaffinity, 0, mask_len, mask)? };
        let mut values = vec![0u64; 8 * mask_len];
        let element = Element::new(self.0.as_fd(), &0u32, values.as_mut_ptr().cast());
        // SAFETY: the key has the map's size, and there is a value for each possible CPU.
        unsafe { bpf(command, &element)? };
        Ok(values)
    }
}

/// Removes a key from any map, if it is there.
pub fn delete<K>(map: BorrowedFd<'_>, key: &K) -> io::Result<()> {
    // SAFETY: the kernel only reads at the key, and fails if it cannot.
    match unsafe { bpf(MAP_DELETE_ELEM, &Element::new(map, key, ptr::null())) } {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}

/// A ring buffer of `len` bytes, through which programs report.
pub fn ring_buffer(len: u32) -> io::Result<Fd> {
    const RINGBUF: u32 = 27;
    // SAFETY: no pointers, and the result is a new descriptor.
    unsafe { Ok(Fd::new(bpf(MAP_CREATE, &[RINGBUF, 0, 0, len])?)) }
}

/// `enum bpf_prog_type`.
#[derive(Clone, Copy)]
pub enum ProgramType {
    SocketFilter = 1,
    Tcx = 3,
    Xdp = 6,
}

pub fn load(kind: ProgramType, code: &[Instruction]) -> io::Result<Fd> {
    #[repr(C)]
    struct Load {
        kind: u32,
        count: u32,
        code: u64,
        license: u64,
        log_and_version: [u32; 5],
        flags: u32,
        name: [u8; 16],
        ifindex: u32,
        attach_type: u32,
    }
    const XDP_HAS_FRAGS: u32 = 1 << 5;

    let (flags, attach_type) = match kind {
        ProgramType::Xdp => (XDP_HAS_FRAGS, ATTACH_XDP),
        _ => (0, 0),
    };
    let attributes = Load {
        kind: kind as u32,
        count: code.len() as u32,
        code: code.as_ptr() as u64,
        license: c"MIT OR Apache-2.0".as_ptr() as u64,
        log_and_version: [0; _],
        flags,
        name: *b"xlio_steering\0\0\0",
        ifindex: 0,
        attach_type,
    };
    let mut attempts = 0;
    loop {
        // SAFETY: the code and the license outlive the call, and the result is a new descriptor.
        match unsafe { bpf(PROG_LOAD, &attributes).map(|fd| Fd::new(fd)) } {
            // A signal interrupted the verifier.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && attempts < 8 => {
                attempts += 1
            }
            result => return result,
        }
    }
}

pub const ATTACH_XDP: u32 = 37;
pub const ATTACH_TCX_INGRESS: u32 = 46;

/// Attaches a program to an interface for as long as the returned link is open.
pub fn link(program: &Fd, ifindex: u32, attach_type: u32, flags: u32) -> io::Result<Fd> {
    let attributes = [program.raw() as u32, ifindex, attach_type, flags];
    // SAFETY: no pointers, and the result is a new descriptor.
    unsafe { Ok(Fd::new(bpf(LINK_CREATE, &attributes)?)) }
}

/// Puts `program` in the place of a link's program.
#[cfg(feature = "xdp")]
pub fn update_link(link: &Fd, program: &Fd) -> io::Result<()> {
    // SAFETY: no pointers.
    unsafe { bpf(LINK_UPDATE, &[link.raw(), program.raw()]).map(drop) }
}

/// The interface that an XDP link is attached to, or `None` for any other descriptor.
#[cfg(feature = "xdp")]
pub fn xdp_link_interface(link: &Fd) -> Option<u32> {
    const OBJ_GET_INFO_BY_FD: u32 = 15;
    const LINK_TYPE_XDP: u32 = 6;
    #[repr(C)]
    struct Query {
        fd: u32,
        len: u32,
        info: u64,
    }
    // `struct bpf_link_info`: the type, two ids, padding, and for XDP the interface.
    let mut info = [0u32; 5];
    let mut query = Query {
        fd: link.raw() as u32,
        len: size_of_val(&info) as u32,
        info: info.as_mut_ptr() as u64,
    };
    // SAFETY: the kernel writes only `len`, and at most so many bytes of `info`.
    unsafe {
        syscall!(
            SYS_bpf,
            OBJ_GET_INFO_BY_FD,
            &raw mut query,
            size_of::<Query>()
        )
    }
    .ok()?;
    (info[0] == LINK_TYPE_XDP).then_some(info[4])
}
