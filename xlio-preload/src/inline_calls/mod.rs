//! Code in the process that makes system calls without the C library.
//!
//! Such a call would reach an adopted socket's shadow unseen. So the loaded objects are searched before
//! the first adoption, a slice in each attempt. From then on, a new object is searched as it is loaded,
//! or if that would take long, the sockets are handed back and the slices begin again. If an object has a
//! call that could touch a socket, the process stays on the kernel.

mod loaded;
mod shared;

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use xlio_host::sync::lock;
use xlio_socket::{Reason, Runtime};
use xlio_syscalls::{Object, Progress, Site};

pub(crate) use shared::share_with_children;

use crate::inside::Inside;
use crate::table::{self, Tag};
use crate::{elf, process};
use loaded::Loaded;

/// How long one attempt at adoption searches. It is also about what a hand-back takes.
const SLICE: Duration = Duration::from_micros(150);

/// The beginnings of the file names of libraries whose inline calls never reach a socket behind our back.
const HARMLESS: &[&str] = &[
    // glibc. We replace each function in which it uses a descriptor of the program's.
    "ld-linux",
    "libc.so.",
    "libnss_dns.so.",
    "libpthread.so.",
    "libresolv.so.",
    "librt.so.",
    "linux-vdso.so.",
    // The sanitizers make them for their own reports and files.
    "libasan.so.",
    "libclang_rt.",
    "libhwasan.so.",
    "liblsan.so.",
    "libubsan.so.",
    // We replace its functions that make a ring.
    "liburing.so.",
    // This project's other libraries make them on sockets of their own.
    "libmxl-fabrics.so",
    "libxlio",
];

static IS_ENABLED: AtomicBool = AtomicBool::new(true);
/// The last search reached the end of the list, so sockets may have been adopted.
static IS_CLEARED: AtomicBool = AtomicBool::new(false);
/// Threads that are checking new objects, and may not yet have handed the sockets back.
static CHECKING: AtomicU32 = AtomicU32::new(0);
/// Threads that are in `dl_iterate_phdr`, other than for the search.
static LIST_READERS: AtomicU32 = AtomicU32::new(0);
/// Once this is set, nothing more is searched.
static REFUSAL: OnceLock<Reason> = OnceLock::new();

/// Only a thread that has locked the dynamic linker's list takes this.
static POSITION: Mutex<Position> = Mutex::new(Position {
    clear: 0,
    unloaded: 0,
});

/// How far along the dynamic linker's list the search has come.
struct Position {
    /// The objects at its head that have no such call.
    clear: usize,
    /// How many had been unloaded by then. One more changes the others' places.
    unloaded: u64,
}

/// When a search pauses.
#[derive(Clone, Copy)]
struct Limit {
    deadline: Option<Instant>,
    waits_for_disk: bool,
}

impl Limit {
    fn new(slices: u32, waits_for_disk: bool) -> Self {
        let options = process::runtime().map(Runtime::options);
        // These settings ask for adoption at a definite call.
        let is_unlimited = options.is_some_and(|it| it.always_adopt || it.adopt_after == 0);
        Self {
            deadline: (!is_unlimited).then(|| Instant::now() + SLICE * slices),
            waits_for_disk: waits_for_disk || is_unlimited,
        }
    }
}

/// For a user who vouches for the program.
pub(crate) fn disable() {
    IS_ENABLED.store(false, SeqCst);
}

/// Refuses an adoption until the search has found nothing, and takes that one slice further.
pub(crate) fn check() -> Result<(), Reason> {
    if !IS_ENABLED.load(SeqCst) {
        return Ok(());
    }
    if verdict() == Err(Reason::SearchingCode) && !is_list_being_read() {
        let limit = Limit::new(1, false);
        search(limit);
        // The adoption takes time too, so it is left to the next call.
        let has_taken_long = |deadline| Instant::now() + SLICE / 2 > deadline;
        if verdict().is_ok() && limit.deadline.is_some_and(has_taken_long) {
            return Err(Reason::SearchingCode);
        }
    }
    verdict()
}

fn verdict() -> Result<(), Reason> {
    match REFUSAL.get() {
        Some(reason) => Err(reason.clone()),
        None if IS_CLEARED.load(SeqCst) => Ok(()),
        None => Err(Reason::SearchingCode),
    }
}

/// Call before code that may be new runs. Hands every socket back unless that code is clear.
pub(crate) fn check_new_objects() {
    let may_have_adopted = verdict().is_ok() || CHECKING.load(SeqCst) > 0;
    let Some(inside) = may_have_adopted.then(Inside::enter).flatten() else {
        return;
    };
    CHECKING.fetch_add(1, SeqCst);
    search(Limit::new(1, true));
    if verdict() == Err(Reason::SearchingCode) {
        // It goes on for as long as handing the sockets back would take.
        let sockets = table::tagged(0).filter(|&(_, tag)| tag == Tag::Socket);
        search(Limit::new(sockets.count() as u32, true));
    }
    if let Err(reason) = verdict() {
        table::sockets().for_each(|(_, endpoint)| endpoint.lock(&inside).hand_back(reason.clone()));
    }
    CHECKING.fetch_sub(1, SeqCst);
}

/// Refuses every adoption from now on. Gives the reason back unless the user vouches for the program.
pub(crate) fn refuse(reason: Reason) -> Option<Reason> {
    (IS_ENABLED.load(SeqCst) && REFUSAL.set(reason.clone()).is_ok()).then_some(reason)
}

/// Runs a call that locks the dynamic linker's list.
pub(crate) fn count_list_reader<T>(call: impl FnOnce() -> T) -> T {
    LIST_READERS.fetch_add(1, SeqCst);
    let result = call();
    LIST_READERS.fetch_sub(1, SeqCst);
    result
}

/// Whether a search would have to wait for a callback of the program's. That may in turn wait for a lock
/// which this thread holds, such as Python's interpreter lock or a socket's.
pub(crate) fn is_list_being_read() -> bool {
    LIST_READERS.load(SeqCst) > 0
}

/// In the child. If another thread had the dynamic linker's list locked, a search would wait for ever.
pub(crate) fn after_fork() {
    if is_list_being_read() || elf::is_list_changing() {
        refuse(Reason::permanent(
            "the process was forked while another thread was in the dynamic linker, so its code cannot be searched",
        ));
    }
}

fn search(limit: Limit) {
    if REFUSAL.get().is_some() {
        return;
    }
    loaded::with_list_locked(|unloaded| {
        let mut position = lock(&POSITION);
        if position.unloaded != unloaded {
            *position = Position { clear: 0, unloaded };
        }
        let stop = loaded::try_for_each(position.clear, |object| {
            let is_harmless = |name: &&str| object.file_name().starts_with(name.as_bytes());
            if !object.is_this_library() && !HARMLESS.iter().any(is_harmless) {
                search_object(object, limit)?;
            }
            position.clear += 1;
            ControlFlow::Continue(())
        });
        if let Some(Stop::Found(reason)) = &stop {
            tracing::info!("path=kernel reason={reason}");
            process::publish_obstacle(reason);
            refuse(reason.clone());
        }
        // No object can be added between the end of the list and this.
        IS_CLEARED.store(stop.is_none(), SeqCst);
    });
}

/// Why a search ended before the last object's end.
enum Stop {
    Paused,
    Found(Reason),
}

fn search_object(loaded: &Loaded<'_>, limit: Limit) -> ControlFlow<Stop> {
    const FINISHED: u64 = u64::MAX;
    let progress = shared::progress(loaded.fingerprint());
    let mut from = progress.map_or(0, |it| it.load(SeqCst));
    if from == FINISHED {
        return ControlFlow::Continue(());
    }
    // With nowhere to note its place, the search goes on to the end.
    let deadline = limit.deadline.filter(|_| progress.is_some());
    let image = loaded.image(limit.waits_for_disk || progress.is_none());
    let mut object = Object::new(loaded.headers(), &image);
    let found = |site| ControlFlow::Break(Stop::Found(reason(loaded, site)));
    while from != FINISHED {
        from = match object.search(from) {
            Ok(Progress::Reached(address)) => address,
            Ok(Progress::Finished) => FINISHED,
            Ok(Progress::Found(site)) => return found(Some(site)),
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                return ControlFlow::Break(Stop::Paused);
            }
            Err(_) => return found(None),
        };
        progress.inspect(|it| _ = it.fetch_max(from, SeqCst));
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return ControlFlow::Break(Stop::Paused);
        }
    }
    ControlFlow::Continue(())
}

/// Without a `site`, the object's code could not be read.
fn reason(object: &Loaded<'_>, site: Option<Site>) -> Reason {
    let name = match object.file_name() {
        [] => "the program".into(),
        name => String::from_utf8_lossy(name),
    };
    let finding = match site {
        Some(site) => format!("{name} makes system calls without the C library ({site})"),
        None => format!("{name} cannot be read, and may make system calls without the C library"),
    };
    let text = format!(
        "{finding}, which could use a socket unseen; if none does, set XLIO_CHECK_INLINE_CALLS=0"
    );
    Reason::permanent(text.leak())
}
