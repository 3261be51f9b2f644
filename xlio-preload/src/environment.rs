//! The environment that other programs get from this one.
//!
//! The files that variables name stay the same for a child that starts in another directory, and a user
//! of `xlio run` hears of a child that is not preloaded.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::Access;

use crate::inside::Inside;
use crate::real::Strings;
use crate::table::{self, Tag};

/// Whether `xlio run` has started this very program, or this is a fork of it.
static IS_LAUNCHED: AtomicBool = AtomicBool::new(false);

const PATHS: [&str; 5] = [
    "XLIO_CONFIG_FILE=",
    "XLIO_CAPTURE=",
    "XLIO_LOG_FILE=",
    "XLIO_STATS_FILE=",
    "XLIO_REPORT_FILE=",
];

unsafe extern "C" {
    static environ: *mut *mut c_char;
}

#[used]
#[unsafe(link_section = ".init_array")]
static ANCHOR: extern "C" fn() = anchor_paths;

/// Entries are replaced in place, because a shell has a `setenv` of its own that does not work yet.
extern "C" fn anchor_paths() {
    let launched = std::env::var(xlio_config::LAUNCHED_VARIABLE);
    IS_LAUNCHED.store(
        launched.is_ok_and(|id| id.parse() == Ok(std::process::id())),
        Relaxed,
    );
    // SAFETY: `environ` is null, or a writable list of strings that ends with null. A replacement
    // lives for ever.
    unsafe {
        let mut entry = environ;
        while !entry.is_null() && !(*entry).is_null() {
            if let Some(anchored) = anchored(CStr::from_ptr(*entry).to_bytes()) {
                *entry = anchored.into_raw();
            }
            entry = entry.add(1);
        }
    }
}

fn anchored(entry: &[u8]) -> Option<CString> {
    let name = PATHS
        .iter()
        .find(|name| entry.starts_with(name.as_bytes()))?;
    let path =
        Some(Path::new(OsStr::from_bytes(&entry[name.len()..]))).filter(|it| it.is_relative())?;
    let path = std::path::absolute(path).ok()?;
    CString::new([name.as_bytes(), path.as_os_str().as_bytes()].concat()).ok()
}

pub(crate) fn current() -> Strings {
    // SAFETY: only the pointer is read.
    unsafe { environ.cast_const().cast() }
}

/// Says so if the program at `path` would not be preloaded, when this one seems only to be its launcher,
/// as `pg_ctlcluster` and `env -i` are. A server with sockets may well start its helpers so.
///
/// # Safety
/// Both are null, or as `execve` takes them.
pub(crate) unsafe fn warn_of_lost_preload(path: *const c_char, environment: Strings) {
    let has_sockets =
        || table::tagged(0).any(|(_, tag)| matches!(tag, Tag::Socket | Tag::KernelOnly));
    if !IS_LAUNCHED.load(Relaxed) || path.is_null() || has_sockets() {
        return;
    }
    // SAFETY: passed on to the caller.
    let (path, is_preloaded) = unsafe {
        let entries = (0..).map(|index| environment.as_ref().map(|_| *environment.add(index)));
        let mut entries =
            entries.map_while(|entry| Some(CStr::from_ptr(entry?.as_ref()?).to_bytes()));
        let preloads = |entry: &[u8]| {
            entry
                .strip_prefix(b"LD_PRELOAD=")
                .is_some_and(|it| !it.is_empty())
        };
        (CStr::from_ptr(path), entries.any(preloads))
    };
    // A search of PATH tries files that are not there.
    let is_there =
        || !path.to_bytes().contains(&b'/') || rustix::fs::access(path, Access::EXEC_OK).is_ok();
    if !is_preloaded
        && is_there()
        && let Some(_inside) = Inside::enter_anyway()
    {
        tracing::warn!(
            "{} is started without LD_PRELOAD, so it runs on the kernel; put `xlio run` right in front of it, \
             or set LD_PRELOAD where its launcher keeps its environment",
            path.to_string_lossy()
        );
    }
}
