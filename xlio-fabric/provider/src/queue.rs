//! Completion queues in libfabric's formats.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::offset_of;
use std::ptr;
use std::sync::LazyLock;

use xlio_fabric::{Completion, CompletionQueue, Domain, Fault, Kind};
use xlio_fabric_abi::*;

use crate::object::{AGAIN, Class, Errno, INVALID, Result, count, status};
use crate::wait::{WaitObject, timeout};

/// The size of a queue for which the program names none. It is LPP's.
const DEFAULT_SIZE: usize = 65536;

/// Each fault's error number. Its position, from 1, is the provider's error number.
const FAULTS: [(Fault, c_int); 10] = [
    (Fault::Cancelled, libc::ECANCELED),
    (Fault::Truncated, FI_ETRUNC),
    (Fault::BadKey, libc::EKEYREJECTED),
    (Fault::OutOfRange, libc::EFAULT),
    (Fault::AccessDenied, libc::EACCES),
    (Fault::Unreachable, libc::EHOSTUNREACH),
    (Fault::PeerLost, libc::ECONNRESET),
    (Fault::TimedOut, libc::ETIMEDOUT),
    (Fault::Protocol, libc::EIO),
    (Fault::NoMessage, libc::ENOMSG),
];

pub struct Queue {
    pub inner: CompletionQueue,
    pub domain: Domain,
    format: c_int,
    wait: WaitObject,
}

impl Class for Queue {
    type Header = Cq;
    const CLASS: usize = FI_CLASS_CQ;

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: the caller's promise.
        unsafe { self.wait.control(command, argument) }
    }
}

#[inline(always)]
fn translate(done: &Completion) -> CqEntry {
    let class = if done.tag.is_some() {
        FI_TAGGED
    } else {
        FI_MSG
    };
    let flags = match done.kind {
        Kind::Send => FI_SEND | class,
        Kind::Receive => FI_RECV | class,
        Kind::Write => FI_RMA | FI_WRITE,
        Kind::Read => FI_RMA | FI_READ,
        Kind::Atomic => FI_ATOMIC | FI_WRITE,
        Kind::FetchAtomic => FI_ATOMIC | FI_READ,
        Kind::RemoteAtomic => FI_ATOMIC | FI_REMOTE_WRITE,
        _ => FI_RMA | FI_REMOTE_WRITE,
    } | done.data.map_or(0, |_| FI_REMOTE_CQ_DATA)
        | if done.released { FI_MULTI_RECV } else { 0 };
    CqEntry {
        op_context: done.context as usize,
        flags,
        len: done.len,
        buf: done.address,
        data: done.data.unwrap_or(0),
        tag: done.tag.unwrap_or(0),
    }
}

fn translate_error(done: &Completion, fault: Fault) -> CqErrEntry {
    let known = FAULTS
        .iter()
        .zip(1..)
        .find(|((known, ..), _)| *known == fault);
    let (err, prov_errno) = known.map_or((FI_EOTHER, 0), |((_, errno), number)| (*errno, number));
    CqErrEntry {
        entry: translate(done),
        olen: done.overflow,
        err,
        prov_errno,
        ..Default::default()
    }
}

/// How long a read waits for its first entry. Each kind gets its own copy of the loop.
trait Wait {
    fn read(self, queue: &CompletionQueue, take: impl FnMut(&Completion) -> bool) -> Result;
}

struct NoWait;

impl Wait for NoWait {
    #[inline(always)]
    fn read(self, queue: &CompletionQueue, take: impl FnMut(&Completion) -> bool) -> Result {
        Ok(queue.read_while(take)?)
    }
}

struct Milliseconds(c_int);

impl Wait for Milliseconds {
    fn read(self, queue: &CompletionQueue, take: impl FnMut(&Completion) -> bool) -> Result {
        Ok(queue.wait_and_read_while(timeout(self.0), take)?)
    }
}

impl Queue {
    /// Writes entry number `index`. Each format is a beginning of the longest.
    ///
    /// # Safety
    /// `into` has room for it.
    #[inline(always)]
    unsafe fn write(&self, into: *mut c_void, index: usize, entry: CqEntry) {
        let prefix = |size: usize| {
            // SAFETY: the caller's promise, and no format is longer than the entry.
            unsafe {
                into.byte_add(index * size)
                    .copy_from_nonoverlapping((&raw const entry).cast(), size)
            }
        };
        match self.format {
            FI_CQ_FORMAT_TAGGED => prefix(size_of::<CqEntry>()),
            FI_CQ_FORMAT_DATA => prefix(offset_of!(CqEntry, tag)),
            FI_CQ_FORMAT_MSG => prefix(offset_of!(CqEntry, buf)),
            _ => prefix(offset_of!(CqEntry, flags)),
        }
    }

    /// Reads up to the first error.
    ///
    /// # Safety
    /// `into`, and `sources` unless it is null, have room for `most` entries.
    #[inline(always)]
    unsafe fn read(
        &self,
        into: *mut c_void,
        most: usize,
        sources: *mut u64,
        wait: impl Wait,
    ) -> Result<usize> {
        let (mut count, mut next_is_error) = (0, None);
        let take = |done: &Completion| {
            if count == most || done.fault.is_some() {
                next_is_error = Some(done.fault.is_some());
                return false;
            }
            // SAFETY: the caller's promise.
            unsafe {
                self.write(into, count, translate(done));
                if !sources.is_null() {
                    sources
                        .add(count)
                        .write(done.peer.map_or(FI_ADDR_NOTAVAIL, |peer| peer.0));
                }
            }
            count += 1;
            true
        };
        wait.read(&self.inner, take)?;
        match (count, next_is_error) {
            (0, None) => Err(AGAIN),
            (0, Some(true)) => Err(Errno(FI_EAVAIL)),
            // Programs read no entries to make progress.
            _ => Ok(count),
        }
    }
}

static OPS: CqOps = CqOps {
    size: size_of::<CqOps>(),
    read,
    readfrom,
    readerr,
    sread,
    sreadfrom,
    signal,
    strerror,
};

pub unsafe extern "C" fn open(
    domain: *mut Fid,
    attributes: *mut CqAttr,
    out: *mut *mut Fid,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        let attributes = attributes.as_mut().ok_or(INVALID)?;
        attributes.format = attributes.format.max(FI_CQ_FORMAT_CONTEXT);
        if attributes.format > FI_CQ_FORMAT_TAGGED {
            return Err(INVALID);
        }
        let size = if attributes.size == 0 {
            DEFAULT_SIZE
        } else {
            attributes.size
        };
        let domain = Domain::of(domain);
        let inner = domain.completion_queue(size)?;
        let queue = Queue {
            wait: WaitObject::new(attributes.wait_obj, || Ok(inner.descriptor()?))?,
            inner,
            domain: domain.clone(),
            format: attributes.format,
        };
        queue.publish(context, out, |fid| Cq { fid, ops: &OPS })
    })
}

unsafe extern "C" fn read(fid: *mut Fid, into: *mut c_void, most: usize) -> isize {
    // SAFETY: the caller's promise.
    count(|| unsafe { Queue::of(fid).read(into, most, ptr::null_mut(), NoWait) })
}

unsafe extern "C" fn readfrom(
    fid: *mut Fid,
    into: *mut c_void,
    most: usize,
    sources: *mut u64,
) -> isize {
    // SAFETY: the caller's promise.
    count(|| unsafe { Queue::of(fid).read(into, most, sources, NoWait) })
}

unsafe extern "C" fn sread(
    fid: *mut Fid,
    into: *mut c_void,
    most: usize,
    condition: *mut c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: the caller's promise.
    unsafe { sreadfrom(fid, into, most, ptr::null_mut(), condition, timeout) }
}

unsafe extern "C" fn sreadfrom(
    fid: *mut Fid,
    into: *mut c_void,
    most: usize,
    sources: *mut u64,
    _: *mut c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: the caller's promise.
    count(|| unsafe { Queue::of(fid).read(into, most, sources, Milliseconds(timeout)) })
}

unsafe extern "C" fn readerr(fid: *mut Fid, into: *mut CqErrEntry, _: u64) -> isize {
    // SAFETY: the caller's promise. Its buffer for error data stays its own.
    count(|| unsafe {
        let mut failed = None;
        Queue::of(fid).inner.read_while(|done| {
            let is_first = failed.is_none();
            failed = failed.or(done.fault.map(|fault| (*done, fault)));
            is_first && failed.is_some()
        })?;
        let (done, fault) = failed.ok_or(AGAIN)?;
        if done.context == 0 && done.kind != Kind::Receive {
            // MPI libraries take every error to have a context, and crash before they name it.
            tracing::warn!("an injected operation failed: {fault}");
        }
        let entry = translate_error(&done, fault);
        let err_data = if (*into).err_data_size == 0 {
            0
        } else {
            (*into).err_data
        };
        into.write(CqErrEntry { err_data, ..entry });
        Ok(1)
    })
}

unsafe extern "C" fn signal(fid: *mut Fid) -> c_int {
    // SAFETY: the caller's promise.
    status(|| Ok(unsafe { Queue::of(fid) }.inner.signal()?))
}

unsafe extern "C" fn strerror(
    _: *mut Fid,
    number: c_int,
    _: *mut c_void,
    into: *mut c_char,
    len: usize,
) -> *const c_char {
    static TEXTS: LazyLock<[CString; 10]> = LazyLock::new(|| {
        FAULTS.map(|(fault, _)| CString::new(fault.to_string()).unwrap_or_default())
    });
    let text = TEXTS
        .get((number as usize).wrapping_sub(1))
        .map_or(c"no further detail", CString::as_c_str);
    if into.is_null() || len == 0 {
        return text.as_ptr();
    }
    // SAFETY: `into` has `len` bytes.
    unsafe { libc::snprintf(into, len, c"%s".as_ptr(), text.as_ptr()) };
    into
}
