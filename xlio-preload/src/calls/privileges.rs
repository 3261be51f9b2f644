//! Giving up privileges, entering sandboxes and changing namespaces.

use std::ffi::{c_char, c_int, c_void};
use std::time::Duration;

use libc::uid_t;
use xlio_socket::Reason;

use super::can_read;
use crate::inside::Inside;
use crate::real::{self, cells, check, finish};
use crate::{inline_calls, process, table};

/// Runs a change of the effective user, which costs root its capabilities.
fn becoming(effective: uid_t, call: impl FnOnce() -> c_int) -> c_int {
    let stays_root = effective == 0 || effective == uid_t::MAX;
    let _suspension = (!stays_root)
        .then(Inside::enter_as_owner)
        .flatten()
        .and_then(|inside| inside.runtime.before_dropping_privileges(&inside));
    call()
}

/// Runs a change that applies to the calling thread alone. Ours must not keep what the program drops.
pub(super) fn dropping<T>(call: impl FnOnce() -> T) -> T {
    let _suspension = Inside::enter_as_owner().map(|inside| {
        let suspension = inside.runtime.stand_down(
            &inside,
            &Reason::transient("the process is changing its privileges"),
        );
        drop(inside.runtime.before_dropping_privileges(&inside));
        suspension
    });
    call()
}

/// Leaves everything to the kernel from now on.
pub(super) fn give_up(reason: Reason) {
    let Some(inside) = Inside::enter_as_owner() else {
        return;
    };
    process::publish_obstacle(&reason);
    inside.runtime.stand_down(&inside, &reason).keep();
    table::sockets().for_each(|(_, endpoint)| endpoint.lock(&inside).hand_back(reason.clone()));
    // A search of the code is of no use now, and a seccomp filter may forbid its system calls.
    inline_calls::refuse(reason);
}

pub(super) const SECCOMP: Reason = Reason::permanent(
    "the process has a seccomp filter, which might forbid our system calls; turn the program's own sandbox off, or have systemd apply one",
);

#[unsafe(no_mangle)]
unsafe extern "C" fn setuid(user: uid_t) -> c_int {
    becoming(user, || real::setuid(user))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn seteuid(effective: uid_t) -> c_int {
    becoming(effective, || real::seteuid(effective))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn setreuid(user: uid_t, effective: uid_t) -> c_int {
    becoming(effective, || real::setreuid(user, effective))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn setresuid(user: uid_t, effective: uid_t, saved: uid_t) -> c_int {
    becoming(effective, || real::setresuid(user, effective, saved))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn capset(header: *mut c_void, data: *const c_void) -> c_int {
    dropping(|| real::capset(header, data))
}

/// The keeper's program cannot be found afterwards.
#[unsafe(no_mangle)]
unsafe extern "C" fn chroot(path: *const c_char) -> c_int {
    Inside::enter_as_owner()
        .iter()
        .for_each(|inside| inside.runtime.before_chroot(inside));
    real::chroot(path)
}

/// Runs a change of a limit. HAProxy sets `RLIMIT_NPROC` to 0 once it has its own threads, which is
/// before its first connection needs ours.
pub(super) unsafe fn limiting(
    target: libc::pid_t,
    resource: u32,
    limit: *const libc::rlimit,
    call: impl FnOnce() -> c_int,
) -> c_int {
    if resource == libc::RLIMIT_NPROC
        && (target == 0 || target as u32 == process::owner())
        && can_read(limit, 1)
        && limit.as_ref().is_some_and(|limit| limit.rlim_cur <= 1)
        && table::tagged(0).next().is_some()
        && let Some(inside) = Inside::enter_as_owner()
    {
        inside.runtime.before_limiting_threads(&inside);
    }
    call()
}

macro_rules! setting_limits {
    ($($own:ident $any:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $own(resource: u32, limit: usize) -> c_int {
            limiting(0, resource, limit as _, || cells::$own.call([resource as usize, limit, 0, 0, 0]))
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $any(target: libc::pid_t, resource: u32, limit: usize, before: usize) -> c_int {
            let arguments = [target as usize, resource as usize, limit, before, 0];
            limiting(target, resource, limit as _, || cells::$any.call(arguments))
        }
    )*};
}

setting_limits!(setrlimit prlimit; setrlimit64 prlimit64;);

#[unsafe(no_mangle)]
unsafe extern "C" fn prctl(option: c_int, a: usize, b: usize, c: usize, d: usize) -> c_int {
    if option == libc::PR_SET_SECCOMP && (a == libc::SECCOMP_MODE_STRICT as usize || b != 0) {
        give_up(SECCOMP);
    }
    real::prctl(option, a, b, c, d)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn unshare(flags: c_int) -> c_int {
    unshare_with(flags, || real::unshare(flags))
}

#[inline]
pub(super) unsafe fn unshare_with(flags: c_int, call: impl Fn() -> c_int + Copy) -> c_int {
    moving(
        flags & (libc::CLONE_NEWNET | libc::CLONE_NEWUSER | libc::CLONE_FILES) != 0,
        call,
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn setns(fd: c_int, kind: c_int) -> c_int {
    setns_with(kind, || real::setns(fd, kind))
}

#[inline]
pub(super) unsafe fn setns_with(kind: c_int, call: impl Fn() -> c_int + Copy) -> c_int {
    moving(
        kind == 0 || kind & (libc::CLONE_NEWNET | libc::CLONE_NEWUSER) != 0,
        call,
    )
}

/// Several of these calls fail in a process with a second thread, so ours ends first.
unsafe fn moving(matters: bool, call: impl FnOnce() -> c_int) -> c_int {
    let Some(inside) = Inside::enter_as_owner() else {
        return call();
    };
    let suspension = inside.runtime.stand_down(
        &inside,
        &Reason::transient("the process is changing namespaces"),
    );
    // The kernel counts a thread for a moment after it has been joined. Unsharing this changes nothing.
    let alone = (0..20).any(|attempt| {
        std::thread::sleep(Duration::from_micros(20) * attempt);
        real::unshare(libc::CLONE_THREAD) == 0
    });
    let result = check(call());
    if result.is_ok() && matters {
        inside.runtime.changed_namespace(&inside);
        if !alone {
            let reason = Reason::permanent("the process's threads are in different namespaces");
            tracing::info!("path=kernel reason={reason}");
            process::publish_obstacle(&reason);
            suspension.keep();
        }
    }
    drop(inside);
    finish(result)
}
