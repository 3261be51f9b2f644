//! System calls that go round libc: a preloaded library may have replaced its functions, they are
//! cancellation points, and they change the program's `errno`.

use std::ffi::{c_int, c_long};
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd, RawFd};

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

/// An owned, close-on-exec descriptor.
#[derive(Debug)]
pub struct Fd(RawFd);

impl Fd {
    /// Takes a descriptor that a system call has just returned.
    pub unsafe fn new(fd: usize) -> Self {
        Self(fd as RawFd)
    }

    pub fn socket(domain: c_int, kind: c_int, protocol: c_int) -> io::Result<Self> {
        let kind = kind | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        // SAFETY: no pointers, and the result is a new descriptor.
        unsafe { Ok(Self::new(syscall!(SYS_socket, domain, kind, protocol)?)) }
    }

    /// Takes descriptors that another process has passed.
    pub fn take_all(passed: Vec<OwnedFd>, min_fd: RawFd) -> Result<Vec<Self>, OpenError> {
        let take = |fd| Ok(Self::from_owned(fd)?.raised(min_fd));
        (passed.into_iter().map(take).collect::<io::Result<_>>()).to("take a descriptor")
    }

    pub fn from_owned(fd: OwnedFd) -> io::Result<Self> {
        let fd = Self(fd.into_raw_fd());
        // SAFETY: no pointers.
        unsafe { syscall!(SYS_fcntl, fd.0, libc::F_SETFD, libc::FD_CLOEXEC)? };
        Ok(fd)
    }

    pub fn into_owned(self) -> OwnedFd {
        // SAFETY: ownership passes on.
        unsafe { OwnedFd::from_raw_fd(ManuallyDrop::new(self).0) }
    }

    #[inline]
    pub fn raw(&self) -> RawFd {
        self.0
    }

    fn duplicate(&self, min_fd: RawFd) -> io::Result<Self> {
        // SAFETY: no pointers, and the result is a new descriptor.
        unsafe {
            Ok(Self::new(syscall!(
                SYS_fcntl,
                self.0,
                libc::F_DUPFD_CLOEXEC,
                min_fd
            )?))
        }
    }

    /// A duplicate at `min_fd` or above, if the limit on descriptors allows.
    pub fn copy_above(&self, min_fd: RawFd) -> io::Result<Self> {
        self.duplicate(min_fd).or_else(|_| self.duplicate(0))
    }

    /// Moves it to `min_fd` or above, if the limit on descriptors allows.
    pub fn raised(self, min_fd: RawFd) -> Self {
        if self.0 >= min_fd {
            return self;
        }
        self.duplicate(min_fd).unwrap_or(self)
    }

    /// Sets an option. The kernel only reads the value and what it points to.
    pub fn set<T>(&self, level: c_int, name: c_int, value: &T) -> io::Result<()> {
        let value = std::ptr::from_ref(value);
        // SAFETY: the value is readable for its size.
        unsafe { syscall!(SYS_setsockopt, self.0, level, name, value, size_of::<T>()).map(drop) }
    }

    /// Reads an option that consists of `N` integers.
    pub fn get<T: Copy + Default + Into<u64>, const N: usize>(
        &self,
        level: c_int,
        name: c_int,
    ) -> io::Result<[T; N]> {
        let mut value = [T::default(); N];
        let mut len = size_of_val(&value) as libc::socklen_t;
        // SAFETY: the kernel writes at most `len` bytes, and any bytes make an integer.
        unsafe {
            syscall!(
                SYS_getsockopt,
                self.0,
                level,
                name,
                &raw mut value,
                &raw mut len
            )?
        };
        Ok(value)
    }

    /// Asks for a socket buffer, beyond the system's limit where that is allowed.
    pub fn set_buffer(&self, forced: c_int, plain: c_int, bytes: c_int) -> io::Result<()> {
        self.set(libc::SOL_SOCKET, forced, &bytes)
            .or_else(|_| self.set(libc::SOL_SOCKET, plain, &bytes))
    }

    pub fn bind<T: ?Sized>(&self, address: &T) -> io::Result<()> {
        let start = std::ptr::from_ref(address).cast::<u8>();
        // SAFETY: the address is readable for its size.
        unsafe { syscall!(SYS_bind, self.0, start, size_of_val(address)).map(drop) }
    }

    pub fn connect(&self, address: &[u8]) -> io::Result<()> {
        // SAFETY: the address is readable for its size.
        unsafe { syscall!(SYS_connect, self.0, address.as_ptr(), address.len()).map(drop) }
    }

    /// Sends without blocking. `address` may be empty.
    #[inline]
    pub fn send(&self, bytes: &[u8], address: &[u8]) -> io::Result<usize> {
        let to = address
            .first()
            .map_or(std::ptr::null(), |_| address.as_ptr());
        let flags = libc::MSG_DONTWAIT;
        // SAFETY: both slices are readable.
        unsafe {
            syscall!(
                SYS_sendto,
                self.0,
                bytes.as_ptr(),
                bytes.len(),
                flags,
                to,
                address.len()
            )
        }
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        let _ = unsafe { syscall!(SYS_close, self.0) };
    }
}

/// A `sockaddr_in6` or padded `sockaddr_in` with port 0, for an address of 4 or 16 bytes.
pub fn socket_address(address: &[u8], scope: u32) -> [u8; 28] {
    let (family, at) = match address.len() {
        4 => (libc::AF_INET, 4),
        _ => (libc::AF_INET6, 8),
    };
    let mut bytes = [0; 28];
    bytes[..2].copy_from_slice(&(family as u16).to_ne_bytes());
    bytes[at..at + address.len()].copy_from_slice(address);
    bytes[24..].copy_from_slice(&scope.to_ne_bytes());
    bytes
}

/// A message for `sendmmsg` or `recvmmsg`.
pub fn message(vectors: *mut libc::iovec, count: usize) -> libc::mmsghdr {
    // SAFETY: all zeros is an empty message.
    let mut message: libc::mmsghdr = unsafe { std::mem::zeroed() };
    message.msg_hdr.msg_iov = vectors;
    message.msg_hdr.msg_iovlen = count as _;
    message
}
