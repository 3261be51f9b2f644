//! The C library's own versions of the functions that we replace.

#![allow(non_snake_case, reason = "libc's names")]

use std::ffi::{CStr, c_char, c_int, c_long, c_uint, c_ulong, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use libc::{
    FILE, aiocb, epoll_event, fd_set, iovec, mmsghdr, msghdr, nfds_t, off_t, pid_t, pollfd,
    posix_spawn_file_actions_t, posix_spawnattr_t,
};
use libc::{sighandler_t, sigset_t, sockaddr, socklen_t, timespec, timeval, uid_t};

/// An array of strings that ends with null.
pub(crate) type Strings = *const *const c_char;

pub(crate) type Hook = Option<extern "C" fn()>;

pub(crate) fn errno() -> c_int {
    // SAFETY: every thread has one.
    unsafe { *libc::__errno_location() }
}

pub(crate) fn set_errno(value: c_int) {
    // SAFETY: every thread has one.
    unsafe { *libc::__errno_location() = value };
}

/// Puts the thread's `errno` back when it drops.
pub(crate) struct SavedErrno {
    location: *mut c_int,
    value: c_int,
}

impl SavedErrno {
    #[inline(always)]
    pub(crate) fn new() -> Self {
        // SAFETY: every thread has one.
        unsafe {
            let location = libc::__errno_location();
            let value = *location;
            Self { location, value }
        }
    }
}

impl Drop for SavedErrno {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the pointer keeps this value on the thread that it came from.
        unsafe { *self.location = self.value };
    }
}

/// What a C function returns when it fails.
pub(crate) trait Failure: Copy + PartialEq {
    const FAILED: Self;
}

impl Failure for c_int {
    const FAILED: Self = -1;
}

impl Failure for c_long {
    const FAILED: Self = -1;
}

impl Failure for isize {
    const FAILED: Self = -1;
}

impl Failure for sighandler_t {
    const FAILED: Self = libc::SIG_ERR;
}

impl Failure for *mut FILE {
    const FAILED: Self = std::ptr::null_mut();
}

impl Failure for () {
    const FAILED: Self = ();
}

pub(crate) fn fail<T: Failure>(errno: c_int) -> T {
    set_errno(errno);
    T::FAILED
}

/// Takes a C result with its `errno`, which what follows might overwrite.
pub(crate) fn check<T: Failure>(result: T) -> Result<T, c_int> {
    if result == T::FAILED {
        Err(errno())
    } else {
        Ok(result)
    }
}

/// The reverse of [`check`].
pub(crate) fn finish<T: Failure>(result: Result<T, c_int>) -> T {
    result.unwrap_or_else(fail)
}

/// Where the next definition of a name is, after ours.
pub(crate) struct Next {
    /// It ends in a null byte.
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Next {
    const fn new(name: &'static str) -> Self {
        Self {
            name,
            address: AtomicPtr::new(std::ptr::null_mut()),
        }
    }

    /// Null if this C library lacks it.
    #[inline(always)]
    pub(crate) fn address(&self) -> *mut c_void {
        let address = self.address.load(Relaxed);
        if address.is_null() {
            self.resolve()
        } else {
            address
        }
    }

    #[cold]
    fn resolve(&self) -> *mut c_void {
        let Ok(name) = CStr::from_bytes_with_nul(self.name.as_bytes()) else {
            return std::ptr::null_mut();
        };
        // SAFETY: the name is a C string.
        let address = unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) };
        self.address.store(address, Relaxed);
        address
    }

    /// Calls it with arguments that we pass on unread. Those beyond its own do no harm.
    ///
    /// # Safety
    /// Its arguments are integers or pointers and meet its contract, and it returns a `T`.
    #[inline]
    pub(crate) unsafe fn call<T: Failure>(&self, [a, b, c, d, e]: [usize; 5]) -> T {
        let address = self.address();
        if address.is_null() {
            return fail(libc::ENOSYS);
        }
        // SAFETY: on our two architectures, variadic and fixed arguments take the same registers.
        unsafe {
            std::mem::transmute::<*mut c_void, unsafe extern "C" fn(usize, ...) -> T>(address)(
                a, b, c, d, e,
            )
        }
    }
}

/// Arguments after a `;` are variadic in C, and an attribute is for the function's [`Next`].
/// The names under `untyped` only get their [`Next`].
macro_rules! real {
    (
        $($(#[$cell:meta])* fn $name:ident($($argument:ident: $kind:ty),* $(; $($extra:ident: $extra_kind:ty),*)?) -> $result:ty;)*
        untyped { $($untyped:ident)* }
    ) => {
        #[allow(non_upper_case_globals)]
        pub(crate) mod cells {
            use super::Next;
            $($(#[$cell])* pub(super) static $name: Next = Next::new(concat!(stringify!($name), "\0"));)*
            $(pub(crate) static $untyped: Next = Next::new(concat!(stringify!($untyped), "\0"));)*
        }

        /// The names of the functions that we call on the program's behalf.
        pub(crate) fn names() -> impl Iterator<Item = &'static CStr> {
            static ALL: &[&Next] = &[$(&cells::$name,)* $(&cells::$untyped,)*];
            ALL.iter().filter_map(|next| CStr::from_bytes_with_nul(next.name.as_bytes()).ok())
        }

        /// Looking a name up later might happen in a signal handler or a `vfork` child.
        pub(crate) fn resolve_all() {
            for next in [$(&cells::$name,)* $(&cells::$untyped,)*] {
                next.resolve();
            }
            // SAFETY: always safe. A name that this libc lacks must not show up in the program's call.
            unsafe { libc::dlerror() };
        }

        $(
            #[inline(always)]
            #[allow(clippy::too_many_arguments)]
            pub(crate) unsafe fn $name($($argument: $kind),* $($(, $extra: $extra_kind)*)?) -> $result {
                let address = cells::$name.address();
                if address.is_null() {
                    return fail(libc::ENOSYS);
                }
                type Function = real!(@type ($($kind),*) $result $(, $($extra)*)?);
                // SAFETY: this is the function's C signature, and its contract is the caller's.
                unsafe { std::mem::transmute::<*mut c_void, Function>(address)($($argument),* $($(, $extra)*)?) }
            }
        )*
    };
    (@type ($($kind:ty),*) $result:ty) => { unsafe extern "C" fn($($kind),*) -> $result };
    (@type ($($kind:ty),*) $result:ty, $($extra:ident)*) => { unsafe extern "C" fn($($kind),*, ...) -> $result };
}

real! {
    fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int;
    fn accept(fd: c_int, name: *mut sockaddr, len: *mut socklen_t) -> c_int;
    fn accept4(fd: c_int, name: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> c_int;
    fn bind(fd: c_int, name: *const sockaddr, len: socklen_t) -> c_int;
    fn connect(fd: c_int, name: *const sockaddr, len: socklen_t) -> c_int;
    fn getpeername(fd: c_int, name: *mut sockaddr, len: *mut socklen_t) -> c_int;
    fn listen(fd: c_int, backlog: c_int) -> c_int;
    fn shutdown(fd: c_int, how: c_int) -> c_int;
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, len: socklen_t) -> c_int;
    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, len: *mut socklen_t) -> c_int;
    fn fcntl(fd: c_int, command: c_int; argument: usize) -> c_int;
    fn lockf(fd: c_int, command: c_int, len: off_t) -> c_int;
    fn ioctl(fd: c_int, request: c_ulong; argument: usize) -> c_int;

    #[unsafe(link_section = "xlio_hot_data")]
    fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize;
    fn readv(fd: c_int, vector: *const iovec, count: c_int) -> isize;
    fn preadv2(fd: c_int, vector: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize;
    #[unsafe(link_section = "xlio_hot_data")]
    fn recv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize;
    fn recvfrom(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int, name: *mut sockaddr, name_len: *mut socklen_t) -> isize;
    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize;
    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int;
    #[unsafe(link_section = "xlio_hot_data")]
    fn write(fd: c_int, buffer: *const c_void, len: usize) -> isize;
    fn writev(fd: c_int, vector: *const iovec, count: c_int) -> isize;
    fn pwritev2(fd: c_int, vector: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize;
    #[unsafe(link_section = "xlio_hot_data")]
    fn send(fd: c_int, buffer: *const c_void, len: usize, flags: c_int) -> isize;
    fn sendto(fd: c_int, buffer: *const c_void, len: usize, flags: c_int, name: *const sockaddr, name_len: socklen_t) -> isize;
    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize;
    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int;
    fn sendfile(to: c_int, from: c_int, offset: *mut off_t, count: usize) -> isize;
    fn splice(from: c_int, from_offset: *mut off_t, to: c_int, to_offset: *mut off_t, len: usize, flags: c_uint) -> isize;
    fn backtrace_symbols_fd(addresses: *const *mut c_void, count: c_int, fd: c_int) -> ();
    fn __backtrace_symbols_fd(addresses: *const *mut c_void, count: c_int, fd: c_int) -> ();
    fn lio_listio(mode: c_int, list: *const *const aiocb, count: c_int, event: *mut c_void) -> c_int;

    fn poll(set: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int;
    fn ppoll(set: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int;
    fn select(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int;
    fn pselect(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *const timespec, mask: *const sigset_t) -> c_int;
    fn epoll_create(size: c_int) -> c_int;
    fn epoll_create1(flags: c_int) -> c_int;
    fn epoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int;
    #[unsafe(link_section = "xlio_hot_data")]
    fn epoll_wait(set: c_int, events: *mut epoll_event, count: c_int, timeout: c_int) -> c_int;
    fn epoll_pwait(set: c_int, events: *mut epoll_event, count: c_int, timeout: c_int, mask: *const sigset_t) -> c_int;
    fn epoll_pwait2(set: c_int, events: *mut epoll_event, count: c_int, timeout: *const timespec, mask: *const sigset_t) -> c_int;

    fn close(fd: c_int) -> c_int;
    fn closefrom(first: c_int) -> ();
    fn dup(fd: c_int) -> c_int;
    fn dup2(fd: c_int, target: c_int) -> c_int;
    fn dup3(fd: c_int, target: c_int, flags: c_int) -> c_int;

    fn daemon(keep_directory: c_int, keep_streams: c_int) -> c_int;
    fn __register_atfork(before: Hook, parent: Hook, child: Hook, owner: *mut c_void) -> c_int;
    fn _Fork() -> pid_t;
    fn clone(start: *const c_void, stack: *mut c_void, flags: c_int, argument: *mut c_void; parent: usize, tls: usize, child: usize) -> c_int;
    fn __clone(start: *const c_void, stack: *mut c_void, flags: c_int, argument: *mut c_void; parent: usize, tls: usize, child: usize) -> c_int;
    fn _exit(status: c_int) -> ();
    fn quick_exit(status: c_int) -> ();
    fn execve(path: *const c_char, arguments: Strings, environment: Strings) -> c_int;
    fn execv(path: *const c_char, arguments: Strings) -> c_int;
    fn execvp(file: *const c_char, arguments: Strings) -> c_int;
    fn execvpe(file: *const c_char, arguments: Strings, environment: Strings) -> c_int;
    fn fexecve(fd: c_int, arguments: Strings, environment: Strings) -> c_int;
    fn execveat(directory: c_int, path: *const c_char, arguments: Strings, environment: Strings, flags: c_int) -> c_int;
    fn posix_spawn(pid: *mut pid_t, path: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int;
    fn posix_spawnp(pid: *mut pid_t, file: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int;
    fn posix_spawn_file_actions_adddup2(actions: *mut posix_spawn_file_actions_t, fd: c_int, target: c_int) -> c_int;
    fn wordexp(words: *const c_char, result: *mut c_void, flags: c_int) -> c_int;
    fn system(command: *const c_char) -> c_int;
    fn popen(command: *const c_char, mode: *const c_char) -> *mut FILE;

    fn setuid(real: uid_t) -> c_int;
    fn seteuid(effective: uid_t) -> c_int;
    fn setreuid(real: uid_t, effective: uid_t) -> c_int;
    fn setresuid(real: uid_t, effective: uid_t, saved: uid_t) -> c_int;
    fn capset(header: *mut c_void, data: *const c_void) -> c_int;
    fn chroot(path: *const c_char) -> c_int;
    fn prctl(option: c_int; a: usize, b: usize, c: usize, d: usize) -> c_int;
    fn unshare(flags: c_int) -> c_int;
    fn setns(fd: c_int, kind: c_int) -> c_int;
    fn syscall(number: c_long; a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long;

    fn sigaction(signal: c_int, action: *const libc::sigaction, before: *mut libc::sigaction) -> c_int;
    fn signal(signal: c_int, handler: sighandler_t) -> sighandler_t;
    fn sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t;
    fn sigset(signal: c_int, handler: sighandler_t) -> sighandler_t;
    fn __sigaction(signal: c_int, action: *const libc::sigaction, before: *mut libc::sigaction) -> c_int;
    fn sigprocmask(how: c_int, set: *const sigset_t, before: *mut sigset_t) -> c_int;
    fn pthread_sigmask(how: c_int, set: *const sigset_t, before: *mut sigset_t) -> c_int;
    fn pthread_create(thread: *mut libc::pthread_t, attributes: *const c_void, routine: usize, argument: usize) -> c_int;
    fn thrd_create(thread: *mut libc::pthread_t, routine: usize, argument: usize) -> c_int;
    fn pthread_attr_getsigmask_np(attributes: *const c_void, mask: *mut sigset_t) -> c_int;
    fn pthread_cancel(thread: libc::pthread_t) -> c_int;

    untyped {
        __read __write __send __connect __fcntl __close __dup2 __poll __select _IO_popen
        eventfd_read eventfd_write aio_read aio_read64 aio_write aio_write64
        dprintf __dprintf_chk vdprintf __vdprintf_chk
        fopen fopen64 _IO_fopen freopen freopen64 tmpfile tmpfile64 fdopen _IO_fdopen
        fclose _IO_fclose pclose
        open open64 __open __open64 __open_2 __open64_2 openat openat64 __openat_2 __openat64_2
        creat creat64 open_by_handle_at shm_open memfd_create pidfd_getfd
        mkstemp mkstemp64 mkstemps mkstemps64 mkostemp mkostemp64 mkostemps mkostemps64
        eventfd signalfd timerfd_create inotify_init inotify_init1 fanotify_init
        posix_openpt getpt openpty pipe __pipe pipe2 socketpair
        dlopen dlmopen setrlimit setrlimit64 prlimit prlimit64
    }
}

unsafe extern "C" {
    pub(crate) fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
    pub(crate) safe fn pthread_testcancel();
    pub(crate) safe fn __chk_fail() -> !;
}
