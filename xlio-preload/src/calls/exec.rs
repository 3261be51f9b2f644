//! New programs, which must inherit ordinary sockets.

use std::ffi::{c_char, c_int, c_void};

use libc::{FILE, pid_t, posix_spawn_file_actions_t, posix_spawnattr_t};
use xlio_socket::Reason;

use super::hand_back_permanently;
use crate::arch::with_argument_array;
use crate::inside::Inside;
use crate::real::{self, Strings};
use crate::table::{self, Tag};

const INHERITED: Reason = Reason::permanent("another program inherits it");

/// Hands back whatever is not close-on-exec in the calling process, which may be a `vfork` child.
pub(super) fn surrender_inheritable() {
    for (fd, tag) in table::tagged(0) {
        // SAFETY: it takes no pointer.
        let inheritable = || unsafe { real::fcntl(fd, libc::F_GETFD, 0) } == 0;
        if matches!(tag, Tag::Socket | Tag::Epoll) && inheritable() {
            hand_back_permanently(fd, INHERITED);
        }
    }
}

/// Runs a call that replaces this program, engines and all.
pub(super) fn replacing<T>(call: impl FnOnce() -> T) -> T {
    surrender_inheritable();
    let _suspension = Inside::enter_as_owner().map(|inside| {
        let suspension = inside.runtime.suspend(
            &inside,
            &Reason::transient("the process is running another program"),
        );
        table::sockets()
            .filter(|(_, endpoint)| !endpoint.is_kernel_only())
            .for_each(|(_, endpoint)| endpoint.lock(&inside).leave());
        suspension
    });
    let result = call();
    if let Some(inside) = Inside::enter_as_owner() {
        table::sockets().for_each(|(_, endpoint)| {
            endpoint
                .lock(&inside)
                .holders()
                .iter_mut()
                .for_each(|it| it.set_holding(true))
        });
    }
    result
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execve(
    path: *const c_char,
    arguments: Strings,
    environment: Strings,
) -> c_int {
    replacing(|| real::execve(path, arguments, environment))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execv(path: *const c_char, arguments: Strings) -> c_int {
    replacing(|| real::execv(path, arguments))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(file: *const c_char, arguments: Strings) -> c_int {
    replacing(|| real::execvp(file, arguments))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvpe(
    file: *const c_char,
    arguments: Strings,
    environment: Strings,
) -> c_int {
    replacing(|| real::execvpe(file, arguments, environment))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fexecve(fd: c_int, arguments: Strings, environment: Strings) -> c_int {
    replacing(|| real::fexecve(fd, arguments, environment))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execveat(
    directory: c_int,
    path: *const c_char,
    arguments: Strings,
    environment: Strings,
    flags: c_int,
) -> c_int {
    replacing(|| real::execveat(directory, path, arguments, environment, flags))
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn execl() {
    with_argument_array!(execv)
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn execlp() {
    with_argument_array!(execvp)
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn execle() {
    with_argument_array!(with_environment_last)
}

unsafe extern "C" fn with_environment_last(path: *const c_char, arguments: Strings) -> c_int {
    let count = (0..)
        .take_while(|&index| !(*arguments.add(index)).is_null())
        .count();
    execve(path, arguments, (*arguments.add(count + 1)).cast())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_spawn(
    pid: *mut pid_t,
    path: *const c_char,
    actions: *const posix_spawn_file_actions_t,
    attributes: *const posix_spawnattr_t,
    arguments: Strings,
    environment: Strings,
) -> c_int {
    surrender_inheritable();
    real::posix_spawn(pid, path, actions, attributes, arguments, environment)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_spawnp(
    pid: *mut pid_t,
    file: *const c_char,
    actions: *const posix_spawn_file_actions_t,
    attributes: *const posix_spawnattr_t,
    arguments: Strings,
    environment: Strings,
) -> c_int {
    surrender_inheritable();
    real::posix_spawnp(pid, file, actions, attributes, arguments, environment)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_spawn_file_actions_adddup2(
    actions: *mut posix_spawn_file_actions_t,
    fd: c_int,
    target: c_int,
) -> c_int {
    hand_back_permanently(fd, INHERITED);
    real::posix_spawn_file_actions_adddup2(actions, fd, target)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn system(command: *const c_char) -> c_int {
    surrender_inheritable();
    real::system(command)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn popen(command: *const c_char, mode: *const c_char) -> *mut FILE {
    surrender_inheritable();
    super::stdio::new_stream(real::popen(command, mode))
}

/// It runs a shell for a command substitution.
#[unsafe(no_mangle)]
unsafe extern "C" fn wordexp(words: *const c_char, result: *mut c_void, flags: c_int) -> c_int {
    const WRDE_NOCMD: c_int = 1 << 2;
    if flags & WRDE_NOCMD == 0 {
        surrender_inheritable();
    }
    real::wordexp(words, result, flags)
}
