//! Gaining the right to make namespaces, and skipping what only real root can do.

use std::io::Write;
use std::sync::OnceLock;
use std::{env, fs};

use anyhow::{Context, Result};
use rustix::process::{getegid, geteuid};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// Makes an ordinary user root in a new user namespace. The process must have one thread.
///
/// Test executables do this before `main`. Any other program calls it before its first
/// [`Network`](crate::Network).
pub fn become_root() -> Result<()> {
    let (uid, gid) = (geteuid(), getegid());
    if uid.is_root() {
        return Ok(());
    }
    let enter = || {
        // SAFETY: the descriptor table stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWUSER) }?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("0 {} 1", uid.as_raw()))?;
        fs::write("/proc/self/gid_map", format!("0 {} 1", gid.as_raw()))
    };
    enter().context("this machine does not let you make a user namespace; run as root")
}

/// The test runner starts threads before any test's code runs, which is too late for
/// [`become_root`]. Cargo keeps test executables, and no others, in `deps`.
extern "C" fn before_tests() {
    let is_test =
        env::current_exe().is_ok_and(|exe| exe.parent().is_some_and(|dir| dir.ends_with("deps")));
    if is_test && let Err(error) = become_root() {
        eprintln!("{error:#}");
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_TESTS: extern "C" fn() = before_tests;

/// Whether this is root in the machine's first user namespace, as `xdp` and `setuid` need.
pub fn is_real_root() -> bool {
    static REAL: OnceLock<bool> = OnceLock::new();
    let maps_every_user = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    *REAL.get_or_init(|| {
        geteuid().is_root()
            && fs::read_to_string("/proc/self/uid_map").map_or(true, maps_every_user)
    })
}

/// Whether a test that needs real root for `what` can run. If not, reports it as skipped.
///
/// # Panics
/// Instead of skipping, when `CI` is set.
#[must_use]
pub fn require_root(what: &str) -> bool {
    if !is_real_root() {
        assert!(
            env::var_os("CI").is_none(),
            "{what} needs root, and CI skips nothing"
        );
        let thread = std::thread::current();
        let line = format!(
            "SKIPPED {}: {what} needs root\n",
            thread.name().unwrap_or("a case")
        );
        // `eprintln!` would be captured, and hidden when the test passes.
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
    is_real_root()
}
