//! Asks which BPF programs are attached where (bpf(2)).

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use crate::netlink::{c_string, read};
use crate::shadow::check;

const PROG_GET_NEXT_ID: u32 = 11;
const PROG_GET_FD_BY_ID: u32 = 13;
const OBJ_GET_INFO_BY_FD: u32 = 15;
const PROG_QUERY: u32 = 16;
const LINK_GET_FD_BY_ID: u32 = 30;
const LINK_GET_NEXT_ID: u32 = 31;
/// Also report what a cgroup inherits.
const QUERY_EFFECTIVE: u32 = 1;
/// As many as the kernel attaches to one hook.
const MAX_ATTACHED: usize = 64;

/// `enum bpf_attach_type`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Attachment {
    CgroupIngress = 0,
    CgroupEgress = 1,
    SockOps = 3,
    Udp4Sendmsg = 14,
    Udp6Sendmsg = 15,
    Udp4Recvmsg = 19,
    Udp6Recvmsg = 20,
    SkLookup = 36,
    TcxIngress = 46,
    TcxEgress = 47,
}

pub(super) struct Program {
    /// `enum bpf_prog_type`.
    kind: u32,
    pub name: String,
}

/// One of netfilter's hooks.
#[derive(Clone, PartialEq)]
pub(super) struct NetfilterHook {
    pub family: u8,
    /// `enum nf_inet_hooks`.
    pub number: i32,
}

/// `union bpf_attr`, as long as the commands here need it.
type Attributes = [u32; 16];

/// # Safety
/// Any address in `attributes` must be what `command` expects.
unsafe fn bpf(command: u32, attributes: &mut Attributes) -> io::Result<libc::c_long> {
    let len = size_of::<Attributes>();
    // SAFETY: the kernel writes at most `len` bytes here; the rest is passed on to the caller.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_mut_ptr(), len) };
    check(result).map(|()| result)
}

fn put_address<T>(attributes: &mut Attributes, at: usize, buffer: &mut [T]) {
    let address = buffer.as_mut_ptr().expose_provenance() as u64;
    let words: [u32; 2] = zerocopy::transmute!(address);
    attributes[at..at + 2].copy_from_slice(&words);
}

/// The ids of the programs on a cgroup's or a namespace's descriptor, or on an interface's index.
pub(super) fn attached(target: u32, attachment: Attachment) -> io::Result<Vec<u32>> {
    const COUNT: usize = 6;
    let mut ids = vec![0; MAX_ATTACHED];
    let mut attributes = Attributes::default();
    (attributes[0], attributes[1]) = (target, attachment as u32);
    use Attachment::{SkLookup, TcxEgress, TcxIngress};
    if !matches!(attachment, SkLookup | TcxIngress | TcxEgress) {
        attributes[2] = QUERY_EFFECTIVE;
    }
    put_address(&mut attributes, 4, &mut ids);
    attributes[COUNT] = MAX_ATTACHED as u32;
    // SAFETY: the one address is of as many ids as the count says.
    match unsafe { bpf(PROG_QUERY, &mut attributes) } {
        // The kernel has no such hook.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENOSYS)) => {
            ids.clear()
        }
        Err(error) if error.raw_os_error() != Some(libc::ENOSPC) => return Err(error),
        _ => ids.truncate(attributes[COUNT] as usize),
    }
    Ok(ids)
}

/// Whether the host has any program that could act on a cgroup's flows. Needs CAP_SYS_ADMIN.
pub(super) fn has_cgroup_programs() -> io::Result<bool> {
    /// `BPF_PROG_TYPE_CGROUP_SKB`, `_SOCK_OPS` and `_CGROUP_SOCK_ADDR`.
    const KINDS: [u32; 3] = [8, 13, 18];
    let is_for_cgroups = |&id: &u32| match describe(id) {
        Ok(program) => KINDS.contains(&program.kind),
        Err(error) => error.kind() != io::ErrorKind::NotFound,
    };
    Ok(ids(PROG_GET_NEXT_ID)?.iter().any(is_for_cgroups))
}

/// The netfilter hooks that have programs, in any namespace. Needs CAP_SYS_ADMIN.
pub(super) fn netfilter_links() -> io::Result<Vec<NetfilterHook>> {
    const LINK_TYPE_NETFILTER: u32 = 10;
    let hook = |id| {
        let info: [u32; 6] = zerocopy::transmute!(info::<24>(LINK_GET_FD_BY_ID, id).ok()?);
        let [kind, _id, _program, _padding, family, number] = info;
        (kind == LINK_TYPE_NETFILTER).then_some(NetfilterHook {
            family: family as u8,
            number: number as i32,
        })
    };
    Ok(ids(LINK_GET_NEXT_ID)?
        .into_iter()
        .filter_map(hook)
        .collect())
}

/// Needs CAP_SYS_ADMIN.
pub(super) fn describe(id: u32) -> io::Result<Program> {
    /// Where `struct bpf_prog_info` has the name, which is as much of it as we ask for.
    const NAME: std::ops::Range<usize> = 64..80;
    let info = info::<{ NAME.end }>(PROG_GET_FD_BY_ID, id)?;
    Ok(Program {
        kind: read(&info).unwrap_or(0),
        name: c_string(&info[NAME]),
    })
}

/// The ids of all of the host's programs, or of its links.
fn ids(get_next: u32) -> io::Result<Vec<u32>> {
    let mut ids = Vec::new();
    loop {
        let mut attributes = Attributes::default();
        attributes[0] = ids.last().copied().unwrap_or(0);
        // SAFETY: there are no addresses.
        match unsafe { bpf(get_next, &mut attributes) } {
            Ok(_) => ids.push(attributes[1]),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(ids),
            Err(error) => return Err(error),
        }
    }
}

/// The start of a `struct bpf_prog_info` or `struct bpf_link_info`.
fn info<const LEN: usize>(get_descriptor: u32, id: u32) -> io::Result<[u8; LEN]> {
    let mut attributes = Attributes::default();
    attributes[0] = id;
    // SAFETY: there are no addresses, and the result is a new descriptor.
    let object = unsafe { OwnedFd::from_raw_fd(bpf(get_descriptor, &mut attributes)? as i32) };
    let mut info = [0; LEN];
    (attributes[0], attributes[1]) = (object.as_raw_fd() as u32, LEN as u32);
    put_address(&mut attributes, 2, &mut info);
    // SAFETY: the one address is of a buffer of that length, whose own addresses are null.
    unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut attributes) }?;
    Ok(info)
}
