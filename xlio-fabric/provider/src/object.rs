//! Our values behind libfabric's object headers, and its error numbers.

use std::ffi::{CStr, c_char, c_int, c_void};

use xlio_fabric::Error;
use xlio_fabric_abi::{FI_ENOKEY, FI_EOPBADSTATE, FI_EOTHER, FI_ETOOSMALL, Fid, Ops};

/// A positive error number of libfabric's.
pub struct Errno(pub c_int);

pub type Result<T = ()> = std::result::Result<T, Errno>;

pub const INVALID: Errno = Errno(libc::EINVAL);
pub const AGAIN: Errno = Errno(libc::EAGAIN);
pub const UNSUPPORTED: Errno = Errno(libc::ENOSYS);

impl From<Error> for Errno {
    fn from(error: Error) -> Self {
        Self(match error {
            Error::Again => libc::EAGAIN,
            Error::Limit(_) => return explain_limit(&error),
            Error::NotSupported(_) => libc::ENOSYS,
            Error::Invalid(_) => libc::EINVAL,
            Error::Busy => libc::EBUSY,
            Error::Closed => FI_EOPBADSTATE,
            Error::KeyInUse => FI_ENOKEY,
            Error::System { source, .. } => source.raw_os_error().unwrap_or(FI_EOTHER),
            _ => FI_EOTHER,
        })
    }
}

/// Programs show only the number, and then end.
#[cold]
fn explain_limit(error: &Error) -> Errno {
    tracing::error!("{error}");
    Errno(libc::ENOMEM)
}

/// Says why set-up failed, since a number cannot name a setting or an address.
pub fn explain(error: Error) -> Errno {
    eprintln!("libxlio-fi: {error}");
    error.into()
}

pub fn status(call: impl FnOnce() -> Result) -> c_int {
    call().map_or_else(|Errno(errno)| -errno, |()| 0)
}

#[inline(always)]
pub fn count(call: impl FnOnce() -> Result<usize>) -> isize {
    call().map_or_else(|Errno(errno)| -errno as isize, |count| count as isize)
}

/// A value behind the header `H` that C sees.
#[repr(C)]
struct Object<H, T> {
    header: H,
    value: T,
}

/// The value of one class of object.
pub trait Class: Sized {
    type Header;
    const CLASS: usize;

    /// Runs before the object is freed. An error keeps it open.
    fn close(&mut self) -> Result {
        Ok(())
    }

    /// # Safety
    /// `other` is an open object of this provider.
    unsafe fn bind(&self, _other: *mut Fid, _flags: u64) -> Result {
        Err(UNSUPPORTED)
    }

    /// # Safety
    /// `argument` is what `command` demands.
    unsafe fn control(&self, _command: c_int, _argument: *mut c_void) -> Result {
        Err(UNSUPPORTED)
    }

    /// # Safety
    /// `fid` is an open object of this class.
    unsafe fn of<'a>(fid: *mut Fid) -> &'a Self {
        // SAFETY: `publish` made it.
        unsafe { &(*fid.cast::<Object<Self::Header, Self>>()).value }
    }

    /// # Safety
    /// `out` is a place for a pointer.
    unsafe fn publish(
        self,
        context: *mut c_void,
        out: *mut *mut Fid,
        header: impl FnOnce(Fid) -> Self::Header,
    ) -> Result {
        let ops = const {
            &Ops {
                size: size_of::<Ops>(),
                close: close::<Self>,
                bind: bind::<Self>,
                control: control::<Self>,
                ops_open: unsupported,
                tostr: unsupported,
                ops_set: unsupported,
            }
        };
        let object = Box::new(Object {
            header: header(Fid {
                class: Self::CLASS,
                context,
                ops,
            }),
            value: self,
        });
        // SAFETY: the caller's promise.
        unsafe { out.write(Box::into_raw(object).cast()) };
        Ok(())
    }
}

impl Class for xlio_fabric::Domain {
    type Header = xlio_fabric_abi::Domain;
    const CLASS: usize = xlio_fabric_abi::FI_CLASS_DOMAIN;

    fn close(&mut self) -> Result {
        Self::close(self)?;
        tracing::info!(
            "closed the domain at {}: {:?}",
            self.interface().node,
            self.counters()
        );
        Ok(())
    }
}

unsafe extern "C" fn close<T: Class>(fid: *mut Fid) -> c_int {
    // SAFETY: `publish` made it, and the caller gives it up.
    status(|| unsafe {
        let object = fid.cast::<Object<T::Header, T>>();
        (*object).value.close()?;
        drop(Box::from_raw(object));
        Ok(())
    })
}

unsafe extern "C" fn bind<T: Class>(fid: *mut Fid, other: *mut Fid, flags: u64) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe { T::of(fid).bind(other, flags) })
}

unsafe extern "C" fn control<T: Class>(
    fid: *mut Fid,
    command: c_int,
    argument: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe { T::of(fid).control(command, argument) })
}

pub extern "C" fn unsupported() -> isize {
    -libc::ENOSYS as isize
}

/// # Safety
/// `text` is null or a C string.
pub unsafe fn text<'a>(text: *const c_char) -> Option<&'a str> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_str().unwrap_or("?"))
}

/// Copies what fits in `*len` bytes, and stores the whole length there.
///
/// # Safety
/// `into` is null or has room for `*len` bytes.
pub unsafe fn copy_out(bytes: &[u8], into: *mut c_void, len: *mut usize) -> Result {
    // SAFETY: the caller's promise.
    unsafe {
        let room = len.replace(bytes.len());
        if !into.is_null() {
            bytes
                .as_ptr()
                .copy_to_nonoverlapping(into.cast(), room.min(bytes.len()));
        }
        if room < bytes.len() || into.is_null() {
            Err(Errno(FI_ETOOSMALL))
        } else {
            Ok(())
        }
    }
}
