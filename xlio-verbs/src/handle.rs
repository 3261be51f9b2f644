//! Ownership of the libraries' objects and descriptors.

use std::ffi::c_int;
use std::fmt;
use std::mem::replace;
use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};
use std::ptr::NonNull;

use crate::{Error, Result};

enum Destructor<T> {
    Checked(unsafe extern "C" fn(*mut T) -> c_int),
    Plain(unsafe extern "C" fn(*mut T)),
    Nobody,
}

/// An object that is destroyed on drop, but only by the process that made it. A child shares its
/// parent's descriptor, so destroying its copy would destroy the parent's object.
pub struct Handle<T: 'static> {
    object: NonNull<T>,
    destructor: Destructor<T>,
    process: u32,
}

// SAFETY: the libraries lock their objects.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes what a call has just returned: null means that `action` failed with `errno`.
    ///
    /// # Safety
    /// `destroy` is the object's destructor, and the object's parents outlive the handle.
    pub unsafe fn new(
        action: &'static str,
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> Result<Self> {
        Self::with(action, object, Destructor::Checked(destroy))
    }

    /// # Safety
    /// As for [`Self::new`].
    pub unsafe fn plain(
        action: &'static str,
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T),
    ) -> Result<Self> {
        Self::with(action, object, Destructor::Plain(destroy))
    }

    /// # Safety
    /// Its owner outlives the handle.
    pub unsafe fn borrowed(action: &'static str, object: *mut T) -> Result<Self> {
        Self::with(action, object, Destructor::Nobody)
    }

    fn with(action: &'static str, object: *mut T, destructor: Destructor<T>) -> Result<Self> {
        Ok(Self {
            object: NonNull::new(object).ok_or_else(|| Error::last(action))?,
            destructor,
            process: std::process::id(),
        })
    }

    #[inline]
    pub fn ptr(&self) -> *mut T {
        self.object.as_ptr()
    }

    pub fn is_ours(&self) -> bool {
        self.process == std::process::id()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        let (object, destructor) = (
            self.ptr().expose_provenance(),
            replace(&mut self.destructor, Destructor::Nobody),
        );
        if self.is_ours() {
            // SAFETY: the constructor's promise, and deferred calls keep their order. A failure
            // leaves the object to the kernel, which destroys it when the device is closed.
            crate::fork::now_or_after(move || unsafe {
                let object = std::ptr::with_exposed_provenance_mut(object);
                match destructor {
                    Destructor::Checked(destroy) => drop(destroy(object)),
                    Destructor::Plain(destroy) => destroy(object),
                    Destructor::Nobody => {}
                }
            });
        }
    }
}

impl<T> fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.object.fmt(f)
    }
}

/// Moves a library's descriptor to `min_fd` or above, if the limit on descriptors allows.
///
/// # Safety
/// Only `fd` names the descriptor.
pub unsafe fn raise(fd: &mut RawFd, min_fd: RawFd) {
    // SAFETY: the descriptor is open, and the copy takes its place.
    unsafe {
        if (0..min_fd).contains(fd)
            && let Ok(copy) = rustix::io::fcntl_dupfd_cloexec(BorrowedFd::borrow_raw(*fd), min_fd)
        {
            rustix::io::close(replace(fd, copy.into_raw_fd()));
        }
    }
}

/// # Safety
/// `fd` is open.
pub unsafe fn set_nonblocking(fd: RawFd) -> Result<()> {
    // SAFETY: passed on to the caller.
    rustix::fs::fcntl_setfl(
        unsafe { BorrowedFd::borrow_raw(fd) },
        rustix::fs::OFlags::NONBLOCK,
    )
    .map_err(Error::during("make a descriptor nonblocking"))
}
