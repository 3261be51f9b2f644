//! The descriptors that this process's user has sent, and that nobody has received yet.
//!
//! Linux refuses to send more once there are more of them than the sender's `RLIMIT_NOFILE`, unless the
//! sender is privileged. Only trying shows how many they are.

use std::ffi::{c_int, c_void};
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::null_mut;

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getrlimit, setrlimit, waitpid};

use crate::{closer, unix};

const MOST_SPARE: usize = 64;
const STACK: usize = 32 << 10;

/// Sends copies of a file to itself. They are in transit until it is dropped.
struct Probe {
    sockets: (OwnedFd, OwnedFd),
    file: OwnedFd,
}

impl Probe {
    fn new() -> Option<Self> {
        Some(Self {
            sockets: unix::pair().ok()?,
            file: eventfd(0, EventfdFlags::CLOEXEC).ok()?,
        })
    }

    fn send(&self, count: usize) -> Result<usize, Errno> {
        let files = [self.file.as_fd(); MOST_SPARE];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_SPARE))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files[..count]));
        let bytes = [IoSlice::new(&[0])];
        sendmsg(&self.sockets.0, &bytes, &mut control, SendFlags::empty())
    }
}

/// Whether a descriptor could still be sent if some more were in transit.
pub fn has_room() -> bool {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let spare = (limit / 8).min(MOST_SPARE as u64) as usize;
    Probe::new().is_none_or(|probe| {
        ([spare, 1].into_iter()).all(|count| probe.send(count) != Err(Errno::TOOMANYREFS))
    })
}

/// Whether they are known to be `most` or fewer. A privileged process cannot find that out.
///
/// It takes a lower limit, which the other threads must not meet. So a child tries, as after vfork(2).
pub fn are_at_most(most: u64) -> bool {
    const FLAGS: c_int = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_VFORK;
    let Some(probe) = Probe::new() else {
        return false;
    };
    let mut job = (probe, most);
    let mut stack = vec![0u128; STACK / size_of::<u128>()];
    let top = stack.as_mut_ptr_range().end.cast();
    let (argument, none) = ((&raw mut job).cast(), null_mut::<c_void>());
    let mask = closer::set_signal_mask(u64::MAX);
    // SAFETY: this thread stands still until the child has ended, so the stack and the job outlive it.
    // No signal handler can run there.
    let child = unsafe { libc::clone(try_with_limit, top, FLAGS, argument, none, none, none) };
    closer::set_signal_mask(mask);
    // It sends no SIGCHLD, so the program never learns of it.
    let any_kind = WaitOptions::from_bits_retain(libc::__WALL as u32);
    Pid::from_raw(child.max(0))
        .and_then(|child| retry_on_intr(|| waitpid(Some(child), any_kind)).ok()?)
        .is_some_and(|(_, status)| status.exit_status() == Some(0))
}

extern "C" fn try_with_limit(job: *mut c_void) -> c_int {
    // SAFETY: `are_at_most` passes its `job`.
    let (probe, most) = unsafe { &*job.cast::<(Probe, u64)>() };
    let send_within = |limit| {
        let (current, maximum) = (Some(limit), Some(limit));
        setrlimit(Resource::Nofile, Rlimit { current, maximum })?;
        probe.send(1)
    };
    // Only privilege lets the second pass, since the first is then in transit.
    c_int::from(send_within(*most).is_err() || send_within(0) != Err(Errno::TOOMANYREFS))
}
