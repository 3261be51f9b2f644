//! Closing a descriptor that an untrusted process has had a hand in.
//!
//! Whoever closes a socket last waits out its `SO_LINGER`, and that of any socket that is queued in it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::unix;

/// Dropping it leaves the last close to the kernel's collector of Unix sockets, which from Linux 6.9
/// has a thread of its own.
#[derive(Debug)]
pub struct Foreign<T: AsFd> {
    descriptor: T,
    /// Holds itself and a copy of the descriptor in its queue. Declared last, so it closes last.
    cycle: Option<OwnedFd>,
    is_kept: bool,
}

impl<T: AsFd> Foreign<T> {
    /// It costs nothing until it is dropped.
    pub fn new(descriptor: T) -> Self {
        Self {
            descriptor,
            cycle: None,
            is_kept: false,
        }
    }

    /// Closes it plainly, for a caller who keeps a duplicate or knows that nothing is queued in it.
    pub fn close_now(mut self) {
        self.is_kept = true;
    }
}

impl<T: AsFd> AsFd for Foreign<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl<T: AsFd> Drop for Foreign<T> {
    fn drop(&mut self) {
        if !self.is_kept {
            self.cycle = unix::cycle_with(self.descriptor.as_fd()).ok();
        }
    }
}

#[test]
fn the_kernel_closes_it_in_the_end() -> std::io::Result<()> {
    use std::io::Read;
    let (mut ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    ours.set_read_timeout(Some(std::time::Duration::from_secs(30)))?;
    drop(Foreign::new(theirs));
    assert_eq!(ours.read(&mut [0])?, 0);
    Ok(())
}
