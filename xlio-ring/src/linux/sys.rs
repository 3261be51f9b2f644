//! Descriptors and system calls that bypass libc. A preloaded library may have replaced its functions,
//! they are cancellation points, and they change the program's `errno`.
//!
//! rustix makes the calls that it has. It lacks `bpf`, `recvmmsg`, AF_PACKET's addresses and options,
//! and ethtool's `ioctl`, which go through [`syscall!`].

use std::ffi::{c_int, c_long};
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType, sockopt};

use super::error::{Context, OpenError};

/// Makes the system call `libc::$name`. The caller answers for what the arguments point to.
macro_rules! syscall {
    ($name:ident $(, $argument:expr)*) => {
        $crate::linux::sys::call(libc::$name, [$($argument as usize),*])
    };
}
pub(crate) use syscall;

#[inline(always)]
pub unsafe fn call<const N: usize>(number: c_long, given: [usize; N]) -> io::Result<usize> {
    let mut a = [0; 6];
    a[..N].copy_from_slice(&given);
    let result: isize;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the kernel's calling convention. The caller answers for the call itself.
    unsafe {
        std::arch::asm!(
            "syscall", inlateout("rax") number as isize => result,
            in("rdi") a[0], in("rsi") a[1], in("rdx") a[2], in("r10") a[3], in("r8") a[4],
            in("r9") a[5], lateout("rcx") _, lateout("r11") _, options(nostack),
        );
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: the caller answers for the call, and `errno` is this thread's.
    unsafe {
        let errno = libc::__errno_location();
        let saved = *errno;
        result = match libc::syscall(number, a[0], a[1], a[2], a[3], a[4], a[5]) {
            -1 => -(*errno as isize),
            value => value as isize,
        };
        *errno = saved;
    }
    match result {
        -4095..0 => Err(io::Error::from_raw_os_error(-result as i32)),
        _ => Ok(result as usize),
    }
}

/// The error's number, or 0.
pub fn errno(error: &io::Error) -> c_int {
    error.raw_os_error().unwrap_or(0)
}

/// An owned, close-on-exec descriptor. Unlike [`OwnedFd`], it is closed without libc.
#[derive(Debug)]
pub struct Fd(ManuallyDrop<OwnedFd>);

impl From<OwnedFd> for Fd {
    fn from(fd: OwnedFd) -> Self {
        Self(ManuallyDrop::new(fd))
    }
}

impl AsFd for Fd {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Fd {
    /// # Safety
    /// A system call has just returned `fd` as a new descriptor.
    pub unsafe fn new(fd: usize) -> Self {
        // SAFETY: passed on to the caller.
        unsafe { OwnedFd::from_raw_fd(fd as RawFd) }.into()
    }

    /// Lends `task` a descriptor that something else owns.
    pub fn with_borrowed<T>(fd: BorrowedFd<'_>, task: impl FnOnce(&Self) -> T) -> T {
        // SAFETY: it is open for the call, and is not closed here.
        task(&ManuallyDrop::new(unsafe {
            Self::new(fd.as_raw_fd() as usize)
        }))
    }

    pub fn socket(
        family: AddressFamily,
        kind: SocketType,
        protocol: Option<Protocol>,
    ) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        Ok(rustix::net::socket_with(family, kind, flags, protocol)?.into())
    }

    /// An epoll set, which is readable when any of `members` is.
    #[cfg(any(feature = "mlx5", feature = "xdp"))]
    pub fn epoll(members: impl IntoIterator<Item = impl AsFd>) -> io::Result<Self> {
        use rustix::event::epoll;
        let set = Self::from(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        for member in members {
            epoll::add(
                &set,
                member,
                epoll::EventData::new_u64(0),
                epoll::EventFlags::IN,
            )?;
        }
        Ok(set)
    }

    /// Takes descriptors that another process has passed.
    pub fn take_all(passed: Vec<OwnedFd>, min_fd: RawFd) -> Result<Vec<Self>, OpenError> {
        let take = |fd| {
            let fd = Self::from(fd);
            fcntl_setfd(&fd, FdFlags::CLOEXEC)?;
            Ok(fd.raised(min_fd))
        };
        (passed.into_iter().map(take).collect::<io::Result<_>>()).to("take a descriptor")
    }

    pub fn into_owned(self) -> OwnedFd {
        // SAFETY: ownership passes on.
        unsafe { OwnedFd::from_raw_fd(ManuallyDrop::new(self).raw()) }
    }

    #[inline]
    pub fn raw(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    fn duplicate(&self, min_fd: RawFd) -> io::Result<Self> {
        Ok(fcntl_dupfd_cloexec(self, min_fd)?.into())
    }

    /// A duplicate at `min_fd` or above, if the limit on descriptors allows.
    pub fn copy_above(&self, min_fd: RawFd) -> io::Result<Self> {
        self.duplicate(min_fd).or_else(|_| self.duplicate(0))
    }

    /// Moves it to `min_fd` or above, if the limit on descriptors allows.
    pub fn raised(self, min_fd: RawFd) -> Self {
        if self.raw() >= min_fd {
            return self;
        }
        self.duplicate(min_fd).unwrap_or(self)
    }

    /// Sets an option. The kernel only reads the value and what it points to.
    pub fn set<T>(&self, level: c_int, name: c_int, value: &T) -> io::Result<()> {
        let value = std::ptr::from_ref(value);
        // SAFETY: the value is readable for its size.
        unsafe {
            syscall!(
                SYS_setsockopt,
                self.raw(),
                level,
                name,
                value,
                size_of::<T>()
            )
            .map(drop)
        }
    }

    /// Clears the socket's pending error, and says whether it had one. Until then it polls ready.
    pub fn take_error(&self) -> io::Result<bool> {
        Ok(sockopt::socket_error(self)?.is_err())
    }

    /// Asks for a socket buffer, beyond the system's limit where that is allowed.
    pub fn set_buffer(&self, forced: c_int, plain: c_int, bytes: c_int) -> io::Result<()> {
        self.set(libc::SOL_SOCKET, forced, &bytes)
            .or_else(|_| self.set(libc::SOL_SOCKET, plain, &bytes))
    }

    /// Sends without blocking.
    #[inline]
    pub fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::net::send(
            self,
            bytes,
            rustix::net::SendFlags::DONTWAIT,
        )?)
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours, and is not used again.
        unsafe { rustix::io::close(self.raw()) };
    }
}

/// A message for `sendmmsg` or `recvmmsg`.
pub fn message(vectors: *mut libc::iovec, count: usize) -> libc::mmsghdr {
    // SAFETY: all zeros is an empty message.
    let mut message: libc::mmsghdr = unsafe { std::mem::zeroed() };
    message.msg_hdr.msg_iov = vectors;
    message.msg_hdr.msg_iovlen = count as _;
    message
}
