//! Starting the keeper so that the program never sees it as a child.

use std::ffi::{CString, c_char, c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr;

use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::thread::{
    CapabilitySet, capabilities, configure_capability_in_ambient_set, set_capabilities,
};

use crate::child::set_signal_mask;

/// The descriptor on which the keeper finds its control socket. It has no other.
pub const CONTROL_FD: RawFd = 3;

const STACK: usize = 32 << 10;

/// A program that calls [`serve`](super::serve) on [`CONTROL_FD`]. It runs with an empty environment.
#[derive(Clone, Debug)]
pub struct Launch {
    program: CString,
    arguments: Vec<CString>,
}

/// Shared with the two children, each of which runs while its parent is suspended.
struct Plan {
    program: *const c_char,
    arguments: *const *const c_char,
    control: RawFd,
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

    pub(super) fn spawn(&self, control: BorrowedFd<'_>) -> io::Result<()> {
        // An orphan would come back to a subreaper, which may wait for all of its children.
        let subreaper = rustix::process::child_subreaper().unwrap_or(None);
        subreaper.map(|_| rustix::process::set_child_subreaper(None));
        let spawned = self.spawn_orphan(control);
        subreaper.map(|_| rustix::process::set_child_subreaper(subreaper));
        spawned
    }

    fn spawn_orphan(&self, control: BorrowedFd<'_>) -> io::Result<()> {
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
            control: control.as_raw_fd(),
            second_stack,
            errno: 0,
        };

        // No handler of the program may run on these stacks. The keeper keeps the mask, so a signal
        // to the whole service does not end it before its users.
        let mask = set_signal_mask(u64::MAX);
        // SAFETY: the children use their own stacks and `plan`, all of which outlive them, since
        // CLONE_VFORK suspends us. With no exit signal, the program's `wait` ignores the child.
        let child = unsafe {
            let flags = libc::CLONE_VM | libc::CLONE_VFORK;
            libc::clone(detach, first_stack, flags, (&raw mut plan).cast())
        };
        let started = Pid::from_raw(child.max(0)).ok_or_else(io::Error::last_os_error);
        if let Ok(child) = started {
            let _ = waitpid(
                Some(child),
                WaitOptions::from_bits_retain(libc::__WCLONE as u32),
            );
        }
        set_signal_mask(mask);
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
        libc::syscall(libc::SYS_dup3, (*plan).control, CONTROL_FD, 0);
        libc::syscall(libc::SYS_fcntl, CONTROL_FD, libc::F_SETFD, 0);
        if libc::syscall(libc::SYS_close_range, 0, CONTROL_FD - 1, 0) == 0
            && libc::syscall(libc::SYS_close_range, CONTROL_FD + 1, u32::MAX, 0) == 0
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
