//! Starting the keeper so that the program never sees it as a child.

use std::ffi::{CString, c_char, c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr;

use rustix::thread::{
    CapabilitySet, capabilities, configure_capability_in_ambient_set, set_capabilities,
};

/// The descriptor on which the keeper finds its door. It has no other.
pub const DOOR: RawFd = 3;

const STACK: usize = 32 << 10;

/// A program that calls [`serve`](super::serve) on [`DOOR`]. It runs with an empty environment.
#[derive(Clone, Debug)]
pub struct Launch {
    program: CString,
    arguments: Vec<CString>,
}

/// Shared with the two children, each of which runs while its parent is suspended.
struct Plan {
    program: *const c_char,
    arguments: *const *const c_char,
    door: RawFd,
    second_stack: *mut c_void,
    errno: c_int,
}

impl Launch {
    /// `arguments` starts with the name that the keeper goes by.
    pub fn new(program: CString, arguments: Vec<CString>) -> Self {
        Self { program, arguments }
    }

    /// False after `unshare` or `setns` for processes: our child would be, or live in, another's init.
    pub fn is_harmless() -> bool {
        let [ours, theirs] = ["pid", "pid_for_children"]
            .map(|name| std::fs::read_link(format!("/proc/thread-self/ns/{name}")).ok());
        ours == theirs
    }

    pub(super) fn spawn(&self, door: BorrowedFd<'_>) -> io::Result<()> {
        // An orphan would come back to a subreaper, which may wait for all of its children.
        let subreaper = rustix::process::child_subreaper().unwrap_or(None);
        subreaper.map(|_| rustix::process::set_child_subreaper(None));
        let spawned = self.spawn_orphan(door);
        subreaper.map(|_| rustix::process::set_child_subreaper(subreaper));
        spawned
    }

    fn spawn_orphan(&self, door: BorrowedFd<'_>) -> io::Result<()> {
        let arguments: Vec<_> = self
            .arguments
            .iter()
            .map(|argument| argument.as_ptr())
            .chain([ptr::null()])
            .collect();
        let mut stacks = [vec![0u128; STACK / 16], vec![0u128; STACK / 16]];
        let [first_stack, second_stack] = stacks
            .each_mut()
            .map(|stack| stack.as_mut_ptr_range().end.cast::<c_void>());
        let mut plan = Plan {
            program: self.program.as_ptr(),
            arguments: arguments.as_ptr(),
            door: door.as_raw_fd(),
            second_stack,
            errno: 0,
        };

        // No handler of the program may run on these stacks. The keeper keeps the mask, so a signal
        // to the whole service does not end it before its users.
        let (all, mut before) = (u64::MAX, 0u64);
        // SAFETY: the masks are valid. The children use their own stacks and `plan`, all of which
        // outlive them, since CLONE_VFORK suspends us. With no exit signal, `wait` ignores the child.
        let started = unsafe {
            libc::syscall(
                libc::SYS_rt_sigprocmask,
                libc::SIG_SETMASK,
                &raw const all,
                &raw mut before,
                8,
            );
            let child = libc::clone(
                detach,
                first_stack,
                libc::CLONE_VM | libc::CLONE_VFORK,
                (&raw mut plan).cast(),
            );
            let started = if child < 0 {
                Err(io::Error::last_os_error())
            } else {
                Ok(())
            };
            if started.is_ok() {
                libc::syscall(libc::SYS_wait4, child, 0, libc::__WCLONE, 0);
            }
            libc::syscall(
                libc::SYS_rt_sigprocmask,
                libc::SIG_SETMASK,
                &raw const before,
                0,
                8,
            );
            started
        };
        started.and(if plan.errno == 0 {
            Ok(())
        } else {
            Err(io::Error::from_raw_os_error(plan.errno))
        })
    }
}

/// Starts the keeper and exits, which leaves it to init.
extern "C" fn detach(plan: *mut c_void) -> c_int {
    let plan = plan.cast::<Plan>();
    // SAFETY: see `spawn`.
    unsafe {
        if libc::clone(
            execute,
            (*plan).second_stack,
            libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD,
            plan.cast(),
        ) < 0
        {
            (*plan).errno = *libc::__errno_location();
        }
    }
    0
}

extern "C" fn execute(plan: *mut c_void) -> c_int {
    let plan = plan.cast::<Plan>();
    keep_capabilities();
    let _ = rustix::process::setsid();
    let _ = rustix::process::chdir(c"/");
    let environment = [ptr::null::<c_char>()];
    // SAFETY: see `spawn`. This process has a descriptor table of its own.
    unsafe {
        libc::syscall(libc::SYS_dup3, (*plan).door, DOOR, 0);
        libc::syscall(libc::SYS_fcntl, DOOR, libc::F_SETFD, 0);
        if libc::syscall(libc::SYS_close_range, 0, DOOR - 1, 0) == 0
            && libc::syscall(libc::SYS_close_range, DOOR + 1, u32::MAX, 0) == 0
        {
            libc::syscall(
                libc::SYS_execve,
                (*plan).program,
                (*plan).arguments,
                environment.as_ptr(),
            );
        }
        (*plan).errno = *libc::__errno_location();
    }
    1
}

/// A user other than root keeps across `exec` only its ambient capabilities.
fn keep_capabilities() {
    let Ok(mut sets) = capabilities(None) else {
        return;
    };
    let wanted = [
        CapabilitySet::NET_ADMIN,
        CapabilitySet::NET_RAW,
        CapabilitySet::NET_BIND_SERVICE,
        CapabilitySet::BPF,
        CapabilitySet::IPC_LOCK,
    ];
    sets.inheritable = wanted.into_iter().collect::<CapabilitySet>() & sets.permitted;
    let _ = set_capabilities(None, sets);
    for capability in wanted {
        let _ = configure_capability_in_ambient_set(capability, true);
    }
}
