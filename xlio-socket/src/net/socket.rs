//! A kernel socket with its endpoint: what the three public types are made of.
//!
//! Sockets are made, connected and accepted with raw system calls, so that in a program that is also
//! preloaded, `libxlio.so` does not follow them too.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use libc::c_int;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use xlio_host::{Shadow, address};
use zerocopy::{Immutable, IntoBytes};

use super::{Path, Runtime};
use crate::{Caller, Endpoint, Errno, Incoming, Locked, Outcome, Outgoing, Reason, Transport};

/// Looks at a same-host ring, of some microseconds in all, before a blocking read starts a full wait.
const SPIN_POLLS: u32 = 256;

/// `S` is the standard library's type for the shadow. It makes the calls that are the kernel's.
pub(crate) struct Socket<S: AsFd> {
    pub(crate) shadow: S,
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) runtime: Runtime,
}

/// A new kernel socket for this address's family.
pub(crate) fn open(address: SocketAddr, kind: SocketType) -> io::Result<OwnedFd> {
    let family = match address {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    };
    Ok(net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?)
}

/// The first success among the addresses, or the last error.
pub(crate) fn try_each<T>(
    addresses: impl ToSocketAddrs,
    mut attempt: impl FnMut(SocketAddr) -> io::Result<T>,
) -> io::Result<T> {
    let mut result = Err(no_addresses());
    for address in addresses.to_socket_addrs()? {
        result = attempt(address);
        if result.is_ok() {
            break;
        }
    }
    result
}

pub(crate) fn no_addresses() -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidInput,
        "could not resolve to any addresses",
    )
}

impl<S: AsFd> Socket<S> {
    pub(super) fn new(shadow: S, transport: Transport, runtime: Runtime) -> Arc<Self> {
        // With no `libxlio.so` in its maps, this is how `xlio stats` knows the process.
        runtime.0.open_board();
        // SAFETY: `shadow` keeps the descriptor open, and `drop` announces its close.
        Self::with(shadow, runtime, |caller, fd| unsafe {
            Endpoint::new(runtime.0, caller, fd, transport)
        })
    }

    pub(super) fn accepted(shadow: S, runtime: Runtime) -> Arc<Self> {
        // SAFETY: as in `new`.
        Self::with(shadow, runtime, |caller, fd| unsafe {
            Endpoint::accepted(runtime.0, caller, fd, None)
        })
    }

    fn with(
        shadow: S,
        runtime: Runtime,
        follow: impl FnOnce(&Caller, c_int) -> Arc<Endpoint>,
    ) -> Arc<Self> {
        let endpoint = follow(&Caller::enter(), shadow.as_fd().as_raw_fd());
        Arc::new(Self {
            shadow,
            endpoint,
            runtime,
        })
    }

    pub(crate) fn locked<T>(&self, task: impl FnOnce(&mut Locked<'_>) -> T) -> T {
        task(&mut self.endpoint.lock(&Caller::enter()))
    }

    pub(crate) fn path(&self) -> Path {
        self.locked(Path::of)
    }

    /// The descriptor, for calls that we cannot see. From now on it is the live socket.
    pub(crate) fn expose(&self) -> BorrowedFd<'_> {
        let reason = Reason::permanent("the program asked for its descriptor");
        self.locked(|socket| socket.hand_back(reason));
        self.shadow.as_fd()
    }

    pub(crate) fn set_option<T>(&self, level: c_int, name: c_int, value: T) -> io::Result<()>
    where
        T: IntoBytes + Immutable,
    {
        Ok(self.locked(|socket| socket.set_option(level, name, value.as_bytes()))?)
    }

    pub(crate) fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        let change = || rustix::io::ioctl_fionbio(&self.shadow, nonblocking);
        Ok(self.locked(|socket| socket.change_flags(change))?)
    }

    pub(crate) fn int_option(&self, level: c_int, name: c_int) -> io::Result<c_int> {
        let mut value: c_int = 0;
        match self.locked(|socket| socket.get_option(level, name, value.as_mut_bytes())) {
            Some(result) => _ = result?,
            None => value = Shadow(self.shadow.as_fd()).int(level, name)?,
        }
        Ok(value)
    }

    pub(crate) fn take_error(&self) -> io::Result<Option<io::Error>> {
        let errno = self.int_option(libc::SOL_SOCKET, libc::SO_ERROR)?;
        Ok((errno != 0).then(|| io::Error::from_raw_os_error(errno)))
    }

    /// `sendmsg`. `kernel` makes the same call on the shadow.
    #[inline]
    pub(super) fn send(
        &self,
        data: &mut [IoSlice<'_>],
        to: Option<SocketAddr>,
        kernel: impl FnOnce(&S) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let name = to.map(address::encode).unwrap_or_default();
        let mut message = Outgoing {
            data,
            name: &name,
            control: &[],
            flags: 0,
        };
        let attempt = |caller: &Caller| {
            let mut socket = self.endpoint.lock(caller);
            let (tried, blocks) = (socket.try_send(&message), socket.blocks(0));
            drop(socket);
            let sent = match tried {
                Some(Outcome::Done(Ok(sent))) if blocks && sent < message.len() => sent,
                Some(Outcome::Done(Err(Errno::AGAIN))) if blocks => 0,
                Some(outcome) => return outcome,
                None => 0,
            };
            self.endpoint.send_rest(caller, &mut message, sent)
        };
        self.finish(until_done(attempt), kernel)
    }

    /// `recvmsg` on a connection.
    #[inline]
    pub(super) fn read(
        &self,
        data: &mut [IoSliceMut<'_>],
        flags: c_int,
        kernel: impl FnOnce(&S, &mut [IoSliceMut<'_>]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let mut message = Incoming {
            data,
            name: &mut [],
            control: &mut [],
            flags,
        };
        let outcome = until_done(|caller| {
            let tried = (flags == 0).then(|| self.try_read(caller, &mut message));
            (tried.flatten()).unwrap_or_else(|| lengths(self.endpoint.recv(caller, &mut message)))
        });
        self.finish(outcome, |shadow| kernel(shadow, message.data))
    }

    /// One try, and a second if a peer on this host answers within microseconds.
    #[inline]
    fn try_read(&self, caller: &Caller, message: &mut Incoming<'_, '_>) -> Option<Outcome<usize>> {
        let mut may_spin = caller.thread().spinning_pays();
        loop {
            let mut socket = self.endpoint.lock(caller);
            match socket.try_recv(message)? {
                Outcome::Done(Err(Errno::AGAIN)) if socket.blocks(0) => {}
                outcome => return Some(outcome),
            }
            let poller = std::mem::take(&mut may_spin).then(|| socket.ring_poller())??;
            // Another thread may want to send meanwhile.
            drop(socket);
            poller.sees_bytes(SPIN_POLLS).then_some(())?;
        }
    }

    /// `recvfrom` on a UDP socket.
    pub(super) fn recv_from(
        &self,
        buffer: &mut [u8],
        flags: c_int,
        kernel: impl FnOnce(&S, &mut [u8]) -> io::Result<(usize, SocketAddr)>,
    ) -> io::Result<(usize, SocketAddr)> {
        let mut name = [0; size_of::<libc::sockaddr_in6>()];
        let mut message = Incoming {
            data: &mut [IoSliceMut::new(buffer)],
            name: &mut name,
            control: &mut [],
            flags,
        };
        let outcome = until_done(|caller| lengths(self.endpoint.recv(caller, &mut message)));
        let mut sender = None;
        let len = self.finish(outcome, |shadow| {
            let (len, from) = kernel(shadow, buffer)?;
            sender = Some(from);
            Ok(len)
        })?;
        let sender = sender.or_else(|| address::parse(&name));
        Ok((len, sender.ok_or(io::ErrorKind::InvalidInput)?))
    }

    /// Makes the call on the shadow, if the outcome leaves it to the kernel.
    #[inline]
    fn finish(
        &self,
        outcome: Outcome<usize>,
        kernel: impl FnOnce(&S) -> io::Result<usize>,
    ) -> io::Result<usize> {
        match outcome {
            Outcome::Done(result) => Ok(result?),
            Outcome::Interrupted { .. } => Err(Errno::INTR.into()),
            // `Read` and `Write` allow a short count.
            Outcome::Kernel { done, .. } if done > 0 => Ok(done),
            Outcome::Kernel { call, .. } => {
                let result = kernel(&self.shadow);
                call.counted(result.as_ref().map_or(-1, |&len| len as isize));
                result
            }
        }
    }
}

impl<S: AsFd> Drop for Socket<S> {
    fn drop(&mut self) {
        self.locked(|socket| socket.closing(self.shadow.as_fd().as_raw_fd()));
    }
}

/// Repeats a call that a signal has interrupted, as `SA_RESTART` does.
#[inline]
fn until_done(mut attempt: impl FnMut(&Caller) -> Outcome<usize>) -> Outcome<usize> {
    loop {
        match attempt(&Caller::enter()) {
            Outcome::Interrupted { restartable: true } => {}
            outcome => return outcome,
        }
    }
}

fn lengths(outcome: Outcome<crate::Received>) -> Outcome<usize> {
    match outcome {
        Outcome::Done(result) => Outcome::Done(result.map(|received| received.len)),
        Outcome::Interrupted { restartable } => Outcome::Interrupted { restartable },
        Outcome::Kernel { done, call } => Outcome::Kernel { done, call },
    }
}
