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
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{child, unix};

const MOST_SPARE: usize = 64;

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
    let Some(probe) = Probe::new() else {
        return false;
    };
    let (job, stack) = ((probe, most), child::Stack::new());
    // SAFETY: this thread stands still until the child has ended.
    let child =
        unsafe { child::start(try_with_limit, &job, &stack, libc::CLONE_VFORK, null_mut()) };
    child.ok().and_then(child::wait) == Some(0)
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
