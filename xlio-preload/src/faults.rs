//! `SIGSEGV` and `SIGBUS`, which we catch so that a bad pointer gives `EFAULT`.
//!
//! Only a fault in one of the [tests of a buffer](xlio_shm::access) is ours. Any other goes on to the
//! program's handler or the default action, and the program's `sigaction` shows only those.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libc::{SIGBUS, SIGSEGV, siginfo_t, ucontext_t};

use crate::elf;

pub(crate) const SIGNALS: [c_int; 2] = [SIGSEGV, SIGBUS];

static ARE_CAUGHT: AtomicBool = AtomicBool::new(false);

/// At start-up. Says whether the signals are to be caught.
///
/// They are not if the program's `sigaction` would pass us by, as under `dlopen`. Nor are they if another
/// library lies between us and glibc's, as a sanitizer or Java's libjsig does: that keeps a chain of
/// handlers of its own, in which ours would stand for all of the program's.
pub(crate) fn enable() -> bool {
    let is_possible = elf::is_before_c_library() && elf::is_next_in_c_library(c"sigaction");
    ARE_CAUGHT.store(is_possible, Relaxed);
    is_possible
}

pub(crate) fn is_caught(signal: c_int) -> bool {
    SIGNALS.contains(&signal) && ARE_CAUGHT.load(Relaxed)
}

/// If the fault was in a test of a buffer, has that test fail once the handler returns.
pub(crate) fn recover(info: &siginfo_t, context: &mut ucontext_t) -> bool {
    let counter = cfg_select! {
        target_arch = "x86_64" => { &mut context.uc_mcontext.gregs[libc::REG_RIP as usize] }
        _ => { &mut context.uc_mcontext.pc }
    };
    // A signal that a process has sent can arrive at any instruction.
    let recovery = xlio_shm::access::recovery(*counter as usize).filter(|_| info.si_code > 0);
    recovery.map(|address| *counter = address as _).is_some()
}

/// Whether the interrupted instruction raises this signal again when the handler returns.
pub(crate) fn recurs(info: &siginfo_t) -> bool {
    // From asm-generic/siginfo.h: SEGV_MAPERR and SEGV_ACCERR, or BUS_ADRALN and BUS_ADRERR.
    matches!(info.si_code, 1 | 2)
}

/// Whether the signal has nothing to do with the interrupted instruction, and so can be blocked or ignored.
pub(crate) fn was_sent(info: &siginfo_t) -> bool {
    info.si_code <= 0 || (info.si_signo, info.si_code) == (SIGBUS, libc::BUS_MCEERR_AO)
}
