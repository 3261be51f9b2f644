//! BPF programs on a socket's cgroup, such as those of systemd's `IPAddressDeny=`.
//!
//! A socket stays in the cgroup of the process that made it, and a connection in its listener's,
//! so sock_diag is asked which one that is. Only a descriptor of the cgroup's directory lets
//! bpf(2) say what is attached. The kernel announces no attachment, so that is polled.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::PathBuf;

use rustix::io::{DupFlags, dup3};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use rustix::thread::{CapabilitySet, capabilities};
use xlio_ring::Transport;

use super::bpf::{self, Attachment};
use super::proc_file::ProcFile;
use super::{Cause, Refusal, Request};
use crate::{PrivateFd, child, seccomp};

/// Where the unified hierarchy is mounted beside version 1, and alone.
const MOUNTS: [&str; 2] = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"];
const CGROUP2_MAGIC: u64 = 0x6367_7270;
/// Directories to search for one cgroup.
const MAX_DIRECTORIES: usize = 20_000;
/// Cgroups to keep open. A process seldom has sockets of more than two.
const MAX_OPEN: usize = 32;

/// The hooks that act on a flow after its first packets.
const HOOKS: [Attachment; 7] = [
    Attachment::CgroupIngress,
    Attachment::CgroupEgress,
    Attachment::SockOps,
    Attachment::Udp4Sendmsg,
    Attachment::Udp6Sendmsg,
    Attachment::Udp4Recvmsg,
    Attachment::Udp6Recvmsg,
];

/// The cgroup whose programs see a flow's packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Cgroup {
    /// Its id is also the inode number of its directory.
    Id(u64),
    /// For a socket that sock_diag does not list, such as one that the Ultra API has only bound.
    OfProcess,
}

#[derive(PartialEq)]
enum Found {
    /// The hooks that have programs.
    Programs(Vec<Attachment>),
    /// The process may ask, but no mount shows the cgroup.
    NoDirectory,
    /// The kernel does not tell this process, as in a user namespace.
    Forbidden,
}

struct Watched {
    directory: Option<PrivateFd>,
    found: Found,
}

pub(super) struct Cgroups {
    membership: ProcFile,
    /// The process's cgroup, from the hierarchy's root.
    own_path: Option<String>,
    /// False while nobody has mounted the hierarchy, so that nothing can be attached to it.
    is_in_use: bool,
    watched: BTreeMap<Cgroup, Watched>,
}

impl Cgroups {
    /// For the sockets of the process with this id, or of our own.
    pub fn new(process: Option<u32>) -> Self {
        let process = process.map_or("self".into(), |id| id.to_string());
        let mut cgroups = Self {
            membership: ProcFile::new(format!("/proc/{process}/cgroup")),
            own_path: None,
            is_in_use: true,
            watched: BTreeMap::new(),
        };
        cgroups.poll();
        cgroups
    }

    /// Says whether anything has changed.
    pub fn poll(&mut self) -> bool {
        let mut changed = false;
        if let Ok(membership) = self.membership.read() {
            let path = unified_path(&membership);
            self.is_in_use = path.is_some();
            if self.own_path.as_deref() != path {
                self.own_path = path.map(String::from);
                self.watched.remove(&Cgroup::OfProcess);
                changed = true;
            }
        }
        for watched in self.watched.values_mut() {
            let found = query(watched.directory.as_ref());
            changed |= found != watched.found;
            watched.found = found;
        }
        // The flows that are judged again open those that are still needed.
        if self.watched.len() > MAX_OPEN {
            self.watched.clear();
            changed = true;
        }
        changed
    }

    /// Opens the process's own cgroup, which most of its sockets have. That can take a millisecond.
    pub fn read_ahead(&mut self) {
        if self.is_in_use
            && let Some(directory) = open(Cgroup::OfProcess, self.own_path.as_deref())
            && let Ok(status) = rustix::fs::fstat(&directory)
        {
            let found = query(Some(&directory));
            let directory = Some(directory);
            (self.watched.entry(Cgroup::Id(status.st_ino))).or_insert(Watched { directory, found });
        }
    }

    /// Refuses a flow that a program acts on. Says whether the programs could be read at all.
    pub fn judge(&mut self, cgroup: Cgroup, request: &Request) -> Result<bool, Refusal> {
        if !self.is_in_use {
            return Ok(true);
        }
        let watched = self.watched.entry(cgroup).or_insert_with(|| {
            let directory = open(cgroup, self.own_path.as_deref());
            let found = query(directory.as_ref());
            Watched { directory, found }
        });
        match &watched.found {
            Found::Programs(hooks) => match hooks.iter().find_map(|&hook| effect(hook, request)) {
                Some(detail) => Err(Refusal::new(Cause::Cgroup, detail)),
                None => Ok(true),
            },
            Found::NoDirectory if !request.is_same_host() => Err(Refusal::new(
                Cause::Cgroup,
                "the programs on its cgroup cannot be read, since /sys/fs/cgroup does not show that cgroup",
            )),
            Found::NoDirectory | Found::Forbidden => Ok(false),
        }
    }
}

/// What a program on this hook does to the flow, if anything.
fn effect(hook: Attachment, request: &Request) -> Option<String> {
    let sees_packets = |side| {
        format!(
            "an {side} program on its cgroup has to see each of its packets, as with systemd's IPAddressDeny= and IPAccounting="
        )
    };
    let (direction, is_tcp) = (request.direction, request.key.transport == Transport::Tcp);
    match hook {
        Attachment::CgroupIngress => direction.has_inbound().then(|| sees_packets("ingress")),
        Attachment::CgroupEgress => direction.has_outbound().then(|| sees_packets("egress")),
        Attachment::SockOps => {
            is_tcp.then(|| "a sock_ops program on its cgroup may change its segments".into())
        }
        _ => (!is_tcp)
            .then(|| "a sendmsg or recvmsg program on its cgroup may rewrite its addresses".into()),
    }
}

fn query(directory: Option<&PrivateFd>) -> Found {
    // With no descriptor the query still fails with EPERM if it is forbidden, and else with EBADF.
    let target = directory.map_or(u32::MAX, |it| it.as_fd().as_raw_fd() as u32);
    let mut hooks = Vec::new();
    for hook in HOOKS {
        match bpf::attached(target, hook) {
            Ok(ids) => hooks.extend((!ids.is_empty()).then_some(hook)),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                return Found::Forbidden;
            }
            // The answer is still clear if the whole host has no such program.
            Err(_) if bpf::has_cgroup_programs().is_ok_and(|any| !any) => break,
            Err(_) => return Found::NoDirectory,
        }
    }
    Found::Programs(hooks)
}

fn open(cgroup: Cgroup, own_path: Option<&str>) -> Option<PrivateFd> {
    let is_mounted = |mount: &&str| {
        rustix::fs::statfs(*mount).is_ok_and(|found| found.f_type.try_into() == Ok(CGROUP2_MAGIC))
    };
    let find = |root: &str, own: Option<String>| {
        let path = match cgroup {
            Cgroup::OfProcess => own?.into(),
            Cgroup::Id(id) => (own.into_iter().chain([root.into()]).map(PathBuf::from))
                .find(|path| path.metadata().is_ok_and(|it| it.ino() == id))
                .or_else(|| search(root.into(), id))?,
        };
        PrivateFd::copy_of(File::open(path).ok()?).ok()
    };
    let mut mounts = MOUNTS.into_iter().filter(is_mounted);
    let found = mounts.find_map(|root| find(root, own_path.map(|path| format!("{root}{path}"))));
    found.or_else(|| {
        // `ip netns exec` hides the hierarchy under a new /sys.
        let mount = mount_own_cgroup()?;
        let root = format!("/proc/self/fd/{}", mount.as_raw_fd());
        // A keeper may be in another cgroup than the process that it serves.
        let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
        find(
            &root,
            (unified_path(&membership) == own_path).then(|| root.clone()),
        )
    })
}

fn unified_path(membership: &str) -> Option<&str> {
    membership.lines().find_map(|line| line.strip_prefix("0::"))
}

/// The directory of the caller's cgroup, on a mount that is attached nowhere.
///
/// A child makes it in a new cgroup namespace, because a mount in the first one would reset the
/// options of the host's hierarchy. Without CAP_SYS_ADMIN that takes a new user namespace too.
fn mount_own_cgroup() -> Option<OwnedFd> {
    // The filter may kill the process for any of these calls.
    if seccomp::has_filter() {
        return None;
    }
    let may_mount = capabilities(None)
        .ok()?
        .effective
        .contains(CapabilitySet::SYS_ADMIN);
    let user = if may_mount { 0 } else { libc::CLONE_NEWUSER };
    // The child shares our descriptor table, and puts the directory in the place of this one.
    let mut directory = OwnedFd::from(File::open("/").ok()?);
    let mut mount = || {
        let context = fsopen(c"cgroup2", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_create(&context)?;
        let mount = fsmount(
            &context,
            FsMountFlags::FSMOUNT_CLOEXEC,
            MountAttrFlags::MOUNT_ATTR_RDONLY,
        )?;
        dup3(mount, &mut directory, DupFlags::CLOEXEC)
    };
    let flags = libc::CLONE_FILES | libc::CLONE_NEWCGROUP | libc::CLONE_NEWNS | user;
    // SAFETY: the job makes only system calls, and closes only what it has opened.
    let status = unsafe { child::run(flags, || mount().is_ok()) };
    (status == Some(0)).then_some(directory)
}

/// The directory below `root` with this inode number.
fn search(root: PathBuf, id: u64) -> Option<PathBuf> {
    let mut unread = vec![root];
    for _ in 0..MAX_DIRECTORIES {
        for entry in fs::read_dir(unread.pop()?).into_iter().flatten().flatten() {
            if entry.ino() == id {
                return Some(entry.path());
            }
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                unread.push(entry.path());
            }
        }
    }
    None
}
