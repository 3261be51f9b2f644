//! What the commands share: signals, output and errors.

#![allow(dead_code, reason = "no command needs all of it")]

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

static STOPPED: AtomicBool = AtomicBool::new(false);

/// Prints a line. A closed pipe must not end a transfer, or skip the removal of a flow.
macro_rules! say {
    ($($text:tt)*) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stdout(), $($text)*);
    }};
}
pub(crate) use say;

pub fn is_stopped() -> bool {
    STOPPED.load(Ordering::Relaxed)
}

fn handle(signal: libc::c_int, handler: extern "C" fn(libc::c_int)) {
    // SAFETY: our handlers do only what is safe in one. Without `SA_RESTART` they end waits.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = handler as usize;
        libc::sigaction(signal, &action, std::ptr::null_mut());
    }
}

/// Makes signals end the command in good order. libfabric's `shm` installs handlers of its own,
/// so call it again after opening an interface.
pub fn catch_signals() {
    extern "C" fn stop(_: libc::c_int) {
        STOPPED.store(true, Ordering::Relaxed);
    }
    extern "C" fn truncated(_: libc::c_int) {
        const TEXT: &str = "error: a flow's file was truncated while it was in use\n";
        // SAFETY: both calls are safe in a handler.
        unsafe {
            libc::write(2, TEXT.as_ptr().cast(), TEXT.len());
            libc::_exit(1);
        }
    }
    handle(libc::SIGINT, stop);
    handle(libc::SIGTERM, stop);
    handle(libc::SIGBUS, truncated);
}

pub fn run(command: impl FnOnce() -> anyhow::Result<()>) -> ExitCode {
    use tracing_subscriber::filter::LevelFilter;
    // SAFETY: there is only this thread yet.
    unsafe { xlio_mxl::fabrics::disable_registration_cache() };
    let level = std::env::var("MXL_LOG_LEVEL")
        .ok()
        .and_then(|level| level.parse().ok())
        .unwrap_or(LevelFilter::WARN);
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(std::io::stderr)
        .without_time()
        .with_target(false)
        .init();
    catch_signals();
    command().map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
