//! Looking through `/proc` for the holders of a socket that has been with a program without the library.
//!
//! One search answers for all the sockets that the process had when it began.

use std::collections::BTreeMap;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Mutex;
use std::time::Instant;

use rustix::fs::{Dir, Mode, OFlags};
use rustix::io::Errno;
use xlio_host::sync::lock;
use xlio_host::{clock, seccomp};
use xlio_socket::Reason;

use super::marks::{Kind, Mark, pid_namespace};
use crate::real;
use crate::table::{self, Tag};

/// A search takes some microseconds for each descriptor, in one of the program's calls.
const MAX_DESCRIPTORS: usize = 32_768;
/// The next search waits this many times as long as the last one took, and longer after failures.
const PAUSE_FACTOR: u32 = 100;
/// `PROC_PID_INIT_INO`.
const INITIAL_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

const HIDDEN: &str = "a program without the library may have it, in a process that this one cannot see; \
    preload every program that gets it, and allow them AF_NETLINK";
const TOO_MANY: &str = "a program without the library may have it, and the host has too many descriptors to \
    look for it among them; preload every program that gets it";
const IN_FLIGHT: &str = "a copy of it may be among the descriptors that wait in a Unix socket";
const REGISTERED: &str = "a program without the library may have it among the sockets of an io_uring, \
    which this kernel does not name; preload every program that gets it";
const PENDING: &str = "a program without the library may have it in a pending io_uring request, whose file \
    Linux does not name; preload every program that gets it";
const FOREIGN: &str = "it has been in another PID namespace, whose processes may still hold it";

static LAST: Mutex<Option<Search>> = Mutex::new(None);

struct Search {
    began: Instant,
    next: Instant,
    failures: u32,
    /// By the socket's inode.
    sockets: Result<BTreeMap<u64, Found>, &'static str>,
    /// Whether descriptors wait in a [distant](is_distant) Unix socket. Some always
    /// do, so they count only against a socket that is known to have been sent.
    has_distant_queue: bool,
}

#[derive(Clone, Copy, Default)]
struct Found {
    /// This process's descriptors for it.
    own: usize,
    /// One of another process's.
    other: Option<(u32, RawFd)>,
}

/// Why this process may not be the only holder of a socket, for which it knows of that many `descriptors`.
/// The socket came to it, or was last passed on or forked, at the time `since`. `marks` are those of others.
pub(super) fn other_holder(
    socket: BorrowedFd<'_>,
    marks: &[Mark],
    descriptors: usize,
    since: Instant,
) -> Option<Reason> {
    let Ok(inode) = rustix::fs::fstat(socket).map(|stat| stat.st_ino) else {
        return Some(Reason::Closed);
    };
    // Only the initial namespace is sure to see the processes of another.
    let namespace = pid_namespace();
    let is_foreign = |mark: &Mark| !mark.is_from_namespace(namespace);
    if namespace != INITIAL_PID_NAMESPACE && marks.iter().any(is_foreign) {
        return Some(Reason::transient(if namespace == 0 {
            HIDDEN
        } else {
            FOREIGN
        }));
    }
    let is_sent = marks.iter().any(|mark| mark.is(Kind::Sent));
    let may_wait = |search: &Search| is_sent && search.has_distant_queue;
    let mut last = lock(&LAST);
    let found = |search: &Search| {
        let sockets = search
            .sockets
            .as_ref()
            .ok()
            .filter(|_| search.began >= since)?;
        Some(sockets.get(&inode).copied().unwrap_or_default())
    };
    let is_current = last
        .as_ref()
        .filter(|search| !may_wait(search))
        .and_then(found)
        .is_some_and(|found| match found.other {
            Some((process, fd)) => socket_at(process, fd) == Ok(Some(inode)),
            None => found.own <= descriptors,
        });
    if !is_current && last.as_ref().is_none_or(|it| it.next <= Instant::now()) {
        *last = Some(Search::run(last.take().map_or(0, |it| it.failures)));
    }
    let search = last.as_ref()?;
    match (&search.sockets, found(search)) {
        (Err(text), _) => Some(Reason::transient(text)),
        (_, Some(Found { other: None, .. })) if may_wait(search) => {
            Some(Reason::transient(IN_FLIGHT))
        }
        (_, Some(Found { own, other: None })) if own <= descriptors => None,
        (_, Some(Found { other: None, .. })) => Some(Reason::transient(
            "the process also has it on a descriptor that the library does not follow, such as 0, 1 or 2",
        )),
        _ => Some(Reason::SharedWithProcess),
    }
}

/// In a new process, for which the parent's findings do not hold.
pub(crate) fn forget() {
    lock(&LAST).take();
}

impl Search {
    fn run(failures: u32) -> Self {
        let began = Instant::now();
        // A descriptor may move to a process that has been looked at already, as by `fork`.
        let (mut sockets, mut has_distant_queue) = (BTreeMap::new(), false);
        let (result, cost) = clock::cost_of(|| {
            check_view()
                .and_then(|()| (0..2).try_for_each(|_| look(&mut sockets, &mut has_distant_queue)))
        });
        let failures = if result.is_ok() { 0 } else { failures + 1 };
        Self {
            began,
            next: Instant::now() + cost * (PAUSE_FACTOR << (failures / 4).min(12)),
            failures,
            sockets: result.map(|()| sockets),
            has_distant_queue,
        }
    }
}

/// Whether `/proc` lists every process that may have the socket. A container's does if the container has
/// its own network, whose sockets were then made inside it.
fn check_view() -> Result<(), &'static str> {
    let is_ours = link("/proc/self").is_ok_and(|id| id == std::process::id().to_string());
    let sees_host = pid_namespace() == INITIAL_PID_NAMESPACE;
    let exists = |name| std::fs::exists(format!("/proc/sys/net/core/{name}")).unwrap_or(false);
    // Only the initial network namespace has the second.
    let has_own_network = exists("somaxconn") && !exists("netdev_max_backlog");
    // With `hidepid`, other users' processes are not even listed.
    let is_whole = is_ours && (sees_host || has_own_network) && numbers_in("/proc/1/fd").is_ok();
    is_whole.then_some(()).ok_or(HIDDEN)
}

fn look(
    sockets: &mut BTreeMap<u64, Found>,
    has_distant_queue: &mut bool,
) -> Result<(), &'static str> {
    let (us, mut count) = (std::process::id(), 0);
    sockets.values_mut().for_each(|found| found.own = 0);
    let can_compare = seccomp::permits_kcmp();
    for process in numbers_in("/proc").map_err(|_| HIDDEN)? {
        // A thread may have a table of its own, or outlive the first. Ours would have called `unshare`.
        let mut threads = unless_gone(numbers_in(&format!("/proc/{process}/task")))?;
        threads.retain(|&it| {
            it == process || !(process == us || can_compare && share_table(process, it))
        });
        for thread in threads {
            let descriptors = unless_gone(numbers_in(&format!("/proc/{thread}/fd")))?;
            count += descriptors.len();
            if count > MAX_DESCRIPTORS {
                return Err(TOO_MANY);
            }
            for fd in descriptors.into_iter().map(|fd| fd as RawFd) {
                if process == us && table::tag(fd) == Tag::Private {
                    continue;
                }
                let target = unless_gone(link(&format!("/proc/{thread}/fd/{fd}")))?;
                if target == "anon_inode:[io_uring]" {
                    let info = info(thread, fd);
                    if may_wait_on_connection(&info) && shares_network(thread) {
                        return Err(PENDING);
                    }
                    for inode in registered_sockets(&info)? {
                        sockets.entry(inode).or_default().other = Some((thread, fd));
                    }
                }
                let Some(inode) = socket_inode(&target) else {
                    continue;
                };
                if has_descriptors_waiting(&info(thread, fd)) {
                    if !is_distant(thread, inode) {
                        return Err(IN_FLIGHT);
                    }
                    *has_distant_queue = true;
                }
                let found = sockets.entry(inode).or_default();
                match process == us {
                    true => found.own += 1,
                    false => found.other = Some((thread, fd)),
                }
            }
        }
    }
    Ok(())
}

fn share_table(process: u32, thread: u32) -> bool {
    const KCMP_FILES: usize = 2;
    // SAFETY: this comparison takes no pointer.
    unsafe {
        real::syscall(
            libc::SYS_kcmp,
            process as _,
            thread as _,
            KCMP_FILES,
            0,
            0,
            0,
        ) == 0
    }
}

/// The sockets among an io_uring's registered files. Older kernels give only their protocol.
fn registered_sockets(info: &str) -> Result<Vec<u64>, &'static str> {
    let lines = info.lines().skip_while(|it| !it.starts_with("UserFiles:"));
    let files = lines.skip(1).take_while(|it| !it.starts_with("UserBufs:"));
    let names = files.filter_map(|it| Some(it.split_once(": ")?.1));
    match (names.clone()).any(|it| matches!(it, "TCP" | "TCPv6" | "UDP" | "UDPv6")) {
        true => Err(REGISTERED),
        false => Ok(names.filter_map(socket_inode).collect()),
    }
}

/// Whether an io_uring has a request that waits for its file, which it keeps open without any descriptor.
fn may_wait_on_connection(info: &str) -> bool {
    const IORING_OP_ACCEPT: &str = "op=13,";
    // Linux leaves the list out while the ring is locked.
    info.split_once("\nPollList:\n").is_none_or(|(_, list)| {
        let mut requests = (list.lines().map(str::trim)).take_while(|it| it.starts_with("op="));
        requests.any(|it| !it.starts_with(IORING_OP_ACCEPT))
    })
}

fn shares_network(process: u32) -> bool {
    link(&format!("/proc/{process}/ns/net")) == link("/proc/self/ns/net")
}

/// Whether a Unix socket of this process is out of reach of programs in our network namespace: it has no
/// path, and belongs to another namespace or to systemd, which keeps namespaces in such for as long as it runs.
fn is_distant(process: u32, inode: u64) -> bool {
    let is_systemd =
        process == 1 && std::fs::read("/proc/1/comm").is_ok_and(|it| it == b"systemd\n");
    if !is_systemd && shares_network(process) {
        return false;
    }
    // A connection is listed in the namespace of the end that made it.
    let (theirs, ours) = (unix_name(&process.to_string(), inode), || {
        unix_name("self", inode)
    });
    match theirs {
        Some(name) => name.is_empty() || (name.starts_with('@') && !is_systemd),
        None => ours().is_none(),
    }
}

/// The name of a Unix socket, if it belongs to this process's network namespace.
fn unix_name(process: &str, inode: u64) -> Option<String> {
    let table = std::fs::read(format!("/proc/{process}/net/unix")).ok()?;
    String::from_utf8_lossy(&table).lines().find_map(|line| {
        let mut fields = line.split_ascii_whitespace();
        (fields.nth(6)?.parse() == Ok(inode)).then(|| fields.collect())
    })
}

/// A process or a descriptor that has gone meanwhile holds nothing.
fn unless_gone<T: Default>(result: Result<T, Errno>) -> Result<T, &'static str> {
    match result {
        Err(Errno::NOENT | Errno::SRCH) => Ok(T::default()),
        result => result.map_err(|_| HIDDEN),
    }
}

/// The inode of the socket, if the descriptor is one.
fn socket_at(process: u32, fd: RawFd) -> Result<Option<u64>, Errno> {
    link(&format!("/proc/{process}/fd/{fd}")).map(|target| socket_inode(&target))
}

fn socket_inode(name: &str) -> Option<u64> {
    name.strip_prefix("socket:[")?
        .strip_suffix(']')?
        .parse()
        .ok()
}

fn info(process: u32, fd: RawFd) -> String {
    let bytes = std::fs::read(format!("/proc/{process}/fdinfo/{fd}")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

fn has_descriptors_waiting(info: &str) -> bool {
    (info
        .lines()
        .filter_map(|line| line.strip_prefix("scm_fds:")))
    .any(|count| count.trim() != "0")
}

fn link(path: &str) -> Result<String, Errno> {
    Ok(rustix::fs::readlink(path, Vec::new())?
        .to_string_lossy()
        .into_owned())
}

/// The entries of a directory that are numbers. `opendir` would call the program's allocator.
pub(crate) fn numbers_in(path: &str) -> Result<Vec<u32>, Errno> {
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let directory = Dir::new(rustix::fs::open(path, flags, Mode::empty())?)?;
    let number = |entry: rustix::fs::DirEntry| entry.file_name().to_str().ok()?.parse().ok();
    directory
        .filter_map(|entry| entry.map(number).transpose())
        .collect()
}
