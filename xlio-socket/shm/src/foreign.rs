//! Closing sockets that an untrusted process has had a hand in, without waiting for that process.
//!
//! The last close of a Unix socket releases the descriptors that are queued in it, and a socket among those
//! waits out its `SO_LINGER`. The kernel's collector of Unix sockets can make that last close for us.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, PoisonError};

use rustix::net::{self, Shutdown, sockopt};

use crate::unix;

/// Sockets that could not be left to the collector yet, since that takes two free descriptors.
static POSTPONED: Mutex<Vec<Box<dyn AsFd + Send>>> = Mutex::new(Vec::new());

/// Closes a descriptor such that the last close is the collector's, or else gives it back.
///
/// A socket whose queue holds itself is garbage once its descriptor is closed, and takes with it all else
/// in that queue. From Linux 6.9 the collector has a thread of its own.
fn leave_to_collector<T: AsFd>(file: T) -> Result<(), T> {
    let cycle = unix::pair().and_then(|(sender, receiver)| {
        unix::send(sender, 0, &[file.as_fd(), receiver.as_fd()])?;
        Ok(receiver)
    });
    let Ok(cycle) = cycle else {
        return Err(file);
    };
    // In the other order, the collector might be done before we are.
    drop(file);
    drop(cycle);
    Ok(())
}

/// A socket that an untrusted process may hold too. Dropping it leaves the last close to the kernel's
/// collector. That runs at once, or if it was busy, when any process next closes a Unix socket.
#[derive(Debug)]
pub struct Foreign<T: AsFd + Send + 'static>(Option<T>);

impl<T: AsFd + Send + 'static> Foreign<T> {
    /// It costs nothing until it is dropped.
    pub fn new(socket: T) -> Self {
        Self(Some(socket))
    }

    /// Closes it plainly, for a caller who keeps a duplicate or knows that nothing is queued in it.
    pub fn close_now(mut self) {
        self.0 = None;
    }
}

impl<T: AsFd + Send + 'static> AsFd for Foreign<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("open until it is dropped").as_fd()
    }
}

impl<T: AsFd + Send + 'static> Drop for Foreign<T> {
    fn drop(&mut self) {
        let Some(socket) = self.0.take() else { return };
        let mut postponed = POSTPONED.lock().unwrap_or_else(PoisonError::into_inner);
        postponed.push(Box::new(socket));
        while let Some(socket) = postponed.pop() {
            if let Err(socket) = leave_to_collector(socket) {
                return postponed.push(socket);
            }
        }
    }
}

/// A `SOCK_SEQPACKET` socket that is ours alone, and that an untrusted process can send or connect to.
///
/// Dropping it shuts it down, and closes it at once if nothing is queued in it. Otherwise it is closed as a
/// [`Foreign`] one. A child of `fork` only closes its copy.
#[derive(Debug)]
pub struct PeerSocket<T: AsFd + Send + 'static> {
    socket: Foreign<T>,
    /// `None` once a duplicate has taken its place.
    process: Option<u32>,
}

impl<T: AsFd + Send + 'static> PeerSocket<T> {
    /// It must not block.
    pub fn new(socket: T) -> Self {
        Self {
            socket: Foreign::new(socket),
            process: Some(std::process::id()),
        }
    }

    /// Replaces its descriptor with the one that `duplicate` makes.
    pub fn renumber<U: AsFd + Send + 'static>(
        mut self,
        duplicate: impl FnOnce(BorrowedFd<'_>) -> io::Result<U>,
    ) -> io::Result<PeerSocket<U>> {
        Ok(PeerSocket {
            socket: Foreign::new(duplicate(self.as_fd())?),
            process: self.process.take(),
        })
    }

    /// Lets nothing more in, and says whether it is empty.
    fn shut_down(&self) -> bool {
        if net::shutdown(self, Shutdown::Both).is_err() {
            return false;
        }
        if sockopt::socket_acceptconn(self) != Ok(true) {
            return !unix::has_message(self);
        }
        // A listener keeps its name until its last close.
        loop {
            match unix::accept(self) {
                Ok(caller) => drop(PeerSocket::new(caller)),
                Err(error) => return error.kind() == io::ErrorKind::WouldBlock,
            }
        }
    }
}

impl<T: AsFd + Send + 'static> AsFd for PeerSocket<T> {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl<T: AsFd + Send + 'static> Drop for PeerSocket<T> {
    fn drop(&mut self) {
        if self.process != Some(std::process::id()) || self.shut_down() {
            self.socket.0 = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixStream;
    use std::time::Duration;

    use super::*;

    /// Whether the other end of `ours` is closed within half a minute.
    fn is_closed(mut ours: UnixStream) -> io::Result<bool> {
        ours.set_read_timeout(Some(Duration::from_millis(10)))?;
        Ok((0..3000).any(|_| {
            // Any close of a Unix socket starts the collector, unless it is running at that moment.
            drop(unix::socket());
            ours.read(&mut [0]).is_ok_and(|len| len == 0)
        }))
    }

    #[test]
    fn a_foreign_socket_is_closed_in_the_end() -> io::Result<()> {
        let (ours, theirs) = UnixStream::pair()?;
        drop(Foreign::new(theirs));
        assert!(is_closed(ours)?);
        Ok(())
    }

    #[test]
    fn a_socket_counts_as_empty_only_without_any_message() -> io::Result<()> {
        for has_empty_message in [false, true] {
            let (ours, theirs) = unix::pair()?;
            if has_empty_message {
                unix::send_bytes(&theirs, &[], &[])?;
            }
            assert_eq!(PeerSocket::new(ours).shut_down(), !has_empty_message);
        }
        Ok(())
    }
}
