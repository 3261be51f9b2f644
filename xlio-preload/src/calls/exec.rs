//! New programs, which must inherit ordinary sockets.

use std::ffi::{c_char, c_int, c_void};

use libc::{FILE, pid_t, posix_spawn_file_actions_t, posix_spawnattr_t};
use xlio_socket::Reason;

use super::{can_read, hand_back_permanently, passing};
use crate::arch::with_argument_array;
use crate::environment::{self, warn_of_lost_preload};
use crate::holders::{Kind, Mark};
use crate::inside::Inside;
use crate::real::{self, Strings};
use crate::signals::passing_on;
use crate::table::{self, Tag};

/// What is not close-on-exec in the calling process, which may be a `vfork` child.
fn inheritable() -> impl Iterator<Item = c_int> {
    // SAFETY: it takes no pointer.
    let stays_open = |fd| unsafe { real::fcntl(fd, libc::F_GETFD, 0) } == 0;
    let ours = table::tagged(0).filter(|&(_, tag)| tag != Tag::Private);
    ours.map(|(fd, _)| fd).filter(move |&fd| stays_open(fd))
}

/// Gives those descriptors to the program at `path`.
unsafe fn give_inheritable(kind: Kind, path: *const c_char) -> Mark {
    let mark = passing::program_mark(kind, std::process::id(), path);
    inheritable().for_each(|fd| passing::give(fd, mark));
    mark
}

unsafe fn take_back_inheritable(mark: Mark) {
    let errno = real::errno();
    inheritable().for_each(|fd| passing::take_back(fd, mark));
    real::set_errno(errno);
}

/// Before the C library starts a shell.
pub(super) unsafe fn before_shell() {
    give_inheritable(Kind::Spawned, c"sh".as_ptr());
}

/// Runs `posix_spawn` or its like.
unsafe fn spawning(
    path: *const c_char,
    environment: Strings,
    call: impl FnOnce() -> c_int,
) -> c_int {
    warn_of_lost_preload(path, environment);
    let mark = give_inheritable(Kind::Spawned, path);
    let error = passing_on(call);
    if error != 0 {
        take_back_inheritable(mark);
    }
    error
}

/// Runs a call that replaces this program, engines and all, with the one at `path`.
pub(super) unsafe fn replacing<T>(
    path: *const c_char,
    environment: Strings,
    call: impl FnOnce() -> T,
) -> T {
    if crate::process::runtime().is_some() && !(can_read(path, 1) && can_read(environment, 1)) {
        return call();
    }
    warn_of_lost_preload(path, environment);
    let mark = give_inheritable(Kind::Executed, path);
    let _suspension = Inside::enter_as_owner().map(|inside| {
        let suspension = inside.runtime.suspend(
            &inside,
            &Reason::transient("the process is running another program"),
        );
        table::sockets().for_each(|(_, endpoint)| endpoint.lock(&inside).leave());
        suspension
    });
    let result = passing_on(call);
    if let Some(inside) = Inside::enter_as_owner() {
        table::sockets().for_each(|(_, endpoint)| endpoint.lock(&inside).stay());
    }
    take_back_inheritable(mark);
    result
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execve(
    path: *const c_char,
    arguments: Strings,
    environment: Strings,
) -> c_int {
    replacing(path, environment, || {
        real::execve(path, arguments, environment)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execv(path: *const c_char, arguments: Strings) -> c_int {
    replacing(path, environment::current(), || {
        real::execv(path, arguments)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(file: *const c_char, arguments: Strings) -> c_int {
    replacing(file, environment::current(), || {
        real::execvp(file, arguments)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvpe(
    file: *const c_char,
    arguments: Strings,
    environment: Strings,
) -> c_int {
    replacing(file, environment, || {
        real::execvpe(file, arguments, environment)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fexecve(fd: c_int, arguments: Strings, environment: Strings) -> c_int {
    replacing(std::ptr::null(), environment, || {
        real::fexecve(fd, arguments, environment)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execveat(
    directory: c_int,
    path: *const c_char,
    arguments: Strings,
    environment: Strings,
    flags: c_int,
) -> c_int {
    replacing(path, environment, || {
        real::execveat(directory, path, arguments, environment, flags)
    })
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
    spawning(path, environment, || {
        real::posix_spawn(pid, path, actions, attributes, arguments, environment)
    })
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
    spawning(file, environment, || {
        real::posix_spawnp(pid, file, actions, attributes, arguments, environment)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_spawn_file_actions_adddup2(
    actions: *mut posix_spawn_file_actions_t,
    fd: c_int,
    target: c_int,
) -> c_int {
    hand_back_permanently(
        fd,
        Reason::permanent("posix_spawn duplicates it for another program"),
    );
    real::posix_spawn_file_actions_adddup2(actions, fd, target)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn system(command: *const c_char) -> c_int {
    before_shell();
    passing_on(|| real::system(command))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn popen(command: *const c_char, mode: *const c_char) -> *mut FILE {
    before_shell();
    super::stdio::new_stream(passing_on(|| real::popen(command, mode)))
}

/// It runs a shell for a command substitution.
#[unsafe(no_mangle)]
unsafe extern "C" fn wordexp(words: *const c_char, result: *mut c_void, flags: c_int) -> c_int {
    const WRDE_NOCMD: c_int = 1 << 2;
    if flags & WRDE_NOCMD == 0 {
        before_shell();
    }
    real::wordexp(words, result, flags)
}
