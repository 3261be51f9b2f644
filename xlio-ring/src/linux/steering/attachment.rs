//! The XDP program's attachment to an interface, which can outlive a ring.
//!
//! Many drivers reset the link when they gain or lose a program, but none does when one program
//! replaces another. So a ring that succeeds another takes over its attachment.

use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};
use rustix::thread::{Timespec, nanosleep};

use super::bpf;
use crate::linux::error::{Context, OpenError};
use crate::linux::interface::Interface;
use crate::linux::sys::{Fd, errno};

/// `XDP_FLAGS_SKB_MODE` and `XDP_FLAGS_DRV_MODE`.
const SKB_MODE: u32 = 1 << 1;
const DRV_MODE: u32 = 1 << 2;

/// Keeps an `xdp` ring's program on its interface. Without a ring, the program passes every frame
/// to the kernel. It is detached when the last clone and the last ring are gone.
#[derive(Clone, Debug)]
pub struct XdpAttachment(Arc<Attached>);

#[derive(Debug)]
struct Attached {
    link: Fd,
    /// Dropped last, so that the next holder finds the interface free.
    lock: Fd,
    ifindex: u32,
    native: bool,
    may_reset_link: bool,
    added_queues: u32,
}

impl XdpAttachment {
    /// Attaches `program` in the driver if `native`, and otherwise in generic mode.
    pub(in crate::linux) fn new(
        program: &Fd,
        interface: &Interface,
        native: bool,
        lock: &Fd,
        min_fd: RawFd,
    ) -> Result<Self, OpenError> {
        let ifindex = interface.index;
        let lock = lock.copy_above(min_fd).to("lock the interface")?;
        let mode = if native { DRV_MODE } else { SKB_MODE };
        let attach = || bpf::link(program, ifindex, bpf::ATTACH_XDP, mode);
        let link = retry_while_busy(Duration::from_millis(100), attach);
        let link = or_busy(link, "attach the XDP program")?.raised(min_fd);
        let now = Interface::query(&lock, ifindex).to("query the interface")?;
        let queues = |interface: Option<Interface>| interface.and_then(|it| it.queues).unwrap_or(0);
        Ok(Self(Arc::new(Attached {
            added_queues: queues(now).saturating_sub(queues(Some(*interface))),
            link,
            lock,
            ifindex,
            native,
            may_reset_link: native && !interface.virtio,
        })))
    }

    /// Gives up the claim on the interface, and leaves the program attached for as long as the
    /// returned BPF link is open. `None` while a clone or a ring still has it.
    pub fn into_link(self) -> Option<OwnedFd> {
        Some(Arc::into_inner(self.0)?.link.into_owned())
    }

    /// Takes over what [`Self::into_link`] gave in another process, for [`AnyRing::open_split`].
    ///
    /// [`AnyRing::open_split`]: crate::AnyRing::open_split
    pub fn from_link(link: OwnedFd, ifindex: u32) -> Result<Self, OpenError> {
        let link = Fd::from(link);
        if bpf::xdp_link_interface(&link) != Some(ifindex) {
            return Err(OpenError::InvalidParts);
        }
        Ok(Self(Arc::new(Attached {
            link,
            lock: lock(ifindex)?,
            ifindex,
            native: true,
            may_reset_link: true,
            added_queues: 0,
        })))
    }

    pub(in crate::linux) fn replace_program(&self, program: &Fd) -> Result<Self, OpenError> {
        bpf::update_link(&self.0.link, program).to("replace the XDP program")?;
        Ok(self.clone())
    }

    /// How many of the interface's last queues the driver has only while a program is attached.
    pub(in crate::linux) fn added_queues(&self) -> u32 {
        self.0.added_queues
    }

    pub(in crate::linux) fn lock(&self) -> &Fd {
        &self.0.lock
    }

    /// Whether the program runs in the driver.
    pub(in crate::linux) fn is_native(&self) -> bool {
        self.0.native
    }

    /// Whether detaching the program may reset the link, so that the next ring should take it over.
    pub(in crate::linux) fn may_reset_link(&self) -> bool {
        self.0.may_reset_link
    }

    /// The index of its interface.
    pub fn ifindex(&self) -> u32 {
        self.0.ifindex
    }

    /// Its descriptors, which its ring lists too.
    pub fn descriptors(&self) -> [RawFd; 2] {
        [self.0.link.raw(), self.0.lock.raw()]
    }
}

/// Claims an interface's `xdp` queues among the users of this crate.
///
/// An abstract socket's name belongs to one network namespace, and is freed when its holder dies.
pub(in crate::linux) fn lock(ifindex: u32) -> Result<Fd, OpenError> {
    let socket = Fd::socket(AddressFamily::UNIX, SocketType::STREAM, None).to("open a socket")?;
    let name = SocketAddrUnix::new_abstract_name(format!("xlio-ring/xdp/{ifindex}").as_bytes());
    match name
        .and_then(|name| rustix::net::bind(&socket, &name))
        .map_err(io::Error::from)
    {
        Err(error) if errno(&error) == libc::EADDRINUSE => Err(OpenError::Held),
        result => result.map(|()| socket).to("lock the interface"),
    }
}

fn is_busy(error: &io::Error) -> bool {
    matches!(errno(error), libc::EBUSY | libc::EEXIST)
}

pub(in crate::linux) fn or_busy<T>(
    result: io::Result<T>,
    action: &'static str,
) -> Result<T, OpenError> {
    match result {
        Err(error) if is_busy(&error) => Err(OpenError::Busy),
        result => result.to(action),
    }
}

/// The kernel frees a closed socket's queue, or a dead process's program, a moment later.
pub(in crate::linux) fn retry_while_busy<T>(
    limit: Duration,
    attempt: impl Fn() -> io::Result<T>,
) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(error) if is_busy(&error) && start.elapsed() < limit => {
                let _ = nanosleep(&Timespec {
                    tv_sec: 0,
                    tv_nsec: 2_000_000,
                });
            }
            result => return result,
        }
    }
}
