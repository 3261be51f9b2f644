//! Looking at the descriptors in an untrusted peer's message before this process receives them.
//!
//! Linux does not say what a descriptor is until it has been received, and then it has to be closed. That
//! flushes the file, which on FUSE waits for the file system's server, even at `exit` and `exec`. So a child
//! peeks at the message first. It shares our memory but none of our descriptors, and it gives that memory
//! up before it closes what it has found. If the close hangs, it holds nothing of the program's.

use std::ffi::{c_int, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{SealFlags, fcntl_get_seals, fstat};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};
use rustix::net::{SocketAddrAny, SocketAddrUnix};
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::thread::futex;

use crate::{PeerSocket, child, unix};

/// Children that may be hanging at once, each for another user.
const MAX_HANGING: usize = 16;
/// How long to do without children after one has failed.
const PAUSE: Duration = Duration::from_secs(10);
/// Bytes of a memory file whose last close holds nobody up: one transparent huge page.
const QUICK_TO_FREE: u64 = 2 << 20;
/// How often each of the two looks whether the other has given up.
const TICK: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 2_000_000,
};

/// Tells whether a message's descriptors are harmless. A child of `fork` needs a new one.
#[derive(Debug, Default)]
pub struct Inspector {
    /// Children that may still be closing something, and the users who sent that.
    hanging: Vec<(Pid, u32)>,
    failed: Option<Instant>,
}

struct Job {
    /// Where the child gets the peer's socket.
    parent: SocketAddrAny,
    /// A parent without a free descriptor can neither take the child's connection nor close its listener.
    is_cancelled: AtomicBool,
    is_harmless: AtomicBool,
    /// The kernel clears this futex when the child has given up our memory.
    is_running: AtomicU32,
}

impl Inspector {
    /// Whether a message from this user can be inspected, as far as that is known beforehand.
    pub fn is_available(&mut self, user: u32) -> bool {
        let options = child::ANY_KIND | WaitOptions::NOHANG;
        (self.hanging).retain(|&(child, _)| matches!(waitpid(Some(child), options), Ok(None)));
        self.hanging.len() < MAX_HANGING
            && self.hanging.iter().all(|&(_, sender)| sender != user)
            && self.failed.is_none_or(|when| when.elapsed() > PAUSE)
            && child::can_start()
    }

    /// Whether the next message on `socket`, which `user` has sent, holds only small memory files that cannot
    /// grow. The message stays there, and nobody else may read it.
    pub fn finds_only_memory(&mut self, socket: BorrowedFd<'_>, user: u32) -> io::Result<bool> {
        if !self.is_available(user) {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let listener = PeerSocket::new(unix::socket()?);
        net::bind(&listener, &SocketAddrUnix::new_unnamed())?;
        net::listen(&listener, 8)?;
        let job = Job {
            parent: net::getsockname(&listener)?,
            is_cancelled: false.into(),
            is_harmless: false.into(),
            is_running: 1.into(),
        };
        let stack = child::Stack::new();
        // SAFETY: `job` and `stack` outlive the child's use of our memory, for which we wait below. `run`
        // allocates nothing, and touches thread-local storage only for the `errno` of a failure.
        let child = unsafe {
            let flags = libc::CLONE_CHILD_CLEARTID;
            child::start(run, &job, &stack, flags, job.is_running.as_ptr())
        };
        let child = child.inspect_err(|_| self.failed = Some(Instant::now()))?;
        let sent = send_to_child(socket, listener, child, &job);
        job.is_cancelled.store(sent.is_err(), SeqCst);
        while job.is_running.load(SeqCst) != 0 {
            let _ = futex::wait(&job.is_running, futex::Flags::empty(), 1, None);
        }
        let is_harmless = job.is_harmless.load(SeqCst);
        match is_harmless || sent.is_err() {
            true => _ = child::wait(child),
            false => self.hanging.push((child, user)),
        }
        sent.inspect_err(|_| self.failed = Some(Instant::now()))?;
        Ok(is_harmless)
    }
}

/// The child has no descriptor to begin with, so it fetches `socket` from `listener`.
fn send_to_child(
    socket: BorrowedFd<'_>,
    listener: PeerSocket<OwnedFd>,
    child: Pid,
    job: &Job,
) -> io::Result<()> {
    while job.is_running.load(SeqCst) != 0 {
        if poll(&mut [PollFd::new(&listener, PollFlags::IN)], Some(&TICK)) != Ok(1) {
            continue;
        }
        // Any process of the network namespace can connect.
        let caller = PeerSocket::new(unix::accept(&listener)?);
        if unix::credentials(&caller)?.pid == Some(child.as_raw_pid()) {
            return unix::send(&caller, 0, &[socket]);
        }
    }
    Err(io::Error::other("a child process could not do its work"))
}

extern "C" fn run(job: *mut c_void) -> c_int {
    // SAFETY: `finds_only_memory` passes its `job`.
    let job = unsafe { &*job.cast::<Job>() };
    // A copy of the program's descriptors would take time to make, and flush its files when it is closed.
    let flags = libc::CLOSE_RANGE_UNSHARE;
    // SAFETY: with this flag the call gives us an empty table, and leaves the parent's alone.
    if unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, flags) } == 0 {
        job.is_harmless.store(inspect(job) == Some(true), SeqCst);
    }
    0
}

fn inspect(job: &Job) -> Option<bool> {
    let parent = unix::socket().ok()?;
    net::connect(&parent, &job.parent).ok()?;
    while poll(&mut [PollFd::new(&parent, PollFlags::IN)], Some(&TICK)).ok()? == 0 {
        if job.is_cancelled.load(SeqCst) {
            return None;
        }
    }
    let (mut socket, mut is_harmless) = (None, true);
    peek_at_files(&parent, |file| socket = Some(file))?;
    peek_at_files(&socket?, |file| {
        is_harmless &= is_memory(&file);
        // The kernel closes it when the parent no longer waits for us.
        std::mem::forget(file);
    })?;
    Some(is_harmless)
}

/// `None` unless there is a message, all of whose descriptors fit.
fn peek_at_files(socket: &OwnedFd, mut each: impl FnMut(OwnedFd)) -> Option<()> {
    let mut space = [MaybeUninit::uninit(); unix::CONTROL];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let peeked = unix::recvmsg(socket, &mut [], &mut control, RecvFlags::PEEK).ok()??;
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(files) = message {
            files.for_each(&mut each);
        }
    }
    (!peeked.flags.contains(ReturnFlags::CTRUNC)).then_some(())
}

fn is_memory(file: &OwnedFd) -> bool {
    // Only memory files have seals, so no other file system is asked. Pages may also lie beyond the end.
    fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::GROW))
        && fstat(file)
            .is_ok_and(|it| (it.st_size as u64).max(it.st_blocks as u64 * 512) <= QUICK_TO_FREE)
}

#[test]
fn only_small_sealed_memory_passes_and_the_message_stays() -> io::Result<()> {
    use std::os::fd::AsFd;
    let memory = |len| crate::sealed_file(c"test", len);
    let unsealed = rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::ALLOW_SEALING)?;
    let (first, mut inspector) = (memory(1)?, Inspector::default());
    for (user, file, is_harmless) in [
        (0, memory(QUICK_TO_FREE as usize)?, true),
        (1, memory(QUICK_TO_FREE as usize + 1)?, false),
        (2, unsealed, false),
        (3, unix::socket()?, false),
    ] {
        let (ours, theirs) = unix::pair()?;
        unix::send(&theirs, 7, &[first.as_fd(), file.as_fd()])?;
        assert_eq!(
            inspector.finds_only_memory(ours.as_fd(), user)?,
            is_harmless
        );
        assert_eq!(unix::receive(&ours)?.map(|it| it.files.len()), Some(2));
    }
    Ok(())
}
