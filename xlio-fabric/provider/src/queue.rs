//! Completion queues in libfabric's formats.

use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use xlio_fabric::{Completion, CompletionQueue, Fault, Kind, MAX_COMPLETIONS};
use xlio_fabric_abi::*;

use crate::domain::Domain;
use crate::object::{Class, Errno, INVALID, Result, UNSUPPORTED, count, status};

const AGAIN: Errno = Errno(libc::EAGAIN);

/// Each fault's error number and text. Its position, from 1, is the provider's error number.
const FAULTS: [(Fault, c_int, &CStr); 9] = [
    (Fault::Cancelled, libc::ECANCELED, c"cancelled"),
    (
        Fault::Truncated,
        FI_ETRUNC,
        c"the message is longer than the buffer",
    ),
    (
        Fault::BadKey,
        libc::EKEYREJECTED,
        c"the target has no region with that key",
    ),
    (
        Fault::OutOfRange,
        libc::EFAULT,
        c"the range is outside the region",
    ),
    (
        Fault::AccessDenied,
        libc::EACCES,
        c"the region does not allow that access",
    ),
    (
        Fault::Unreachable,
        libc::EHOSTUNREACH,
        c"nothing answers at the peer's address",
    ),
    (
        Fault::PeerLost,
        libc::ECONNRESET,
        c"the peer closed its endpoint or died",
    ),
    (
        Fault::TimedOut,
        libc::ETIMEDOUT,
        c"the peer does not answer",
    ),
    (
        Fault::Protocol,
        libc::EIO,
        c"the peer sent a malformed frame or speaks another version",
    ),
];

/// An entry, and its source.
type Entry = (CqErrEntry, u64);

#[derive(Clone)]
pub struct Queue(Arc<Inner>);

struct Inner {
    queue: CompletionQueue,
    entry_size: usize,
    /// Entries that come before those of `queue`: errors, which C reads apart, and peeks.
    held: Mutex<VecDeque<Entry>>,
    holds_any: AtomicBool,
}

impl Class for Queue {
    type Header = Cq;
    const CLASS: usize = FI_CLASS_CQ;
}

#[inline(always)]
fn translate(done: &Completion) -> Entry {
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
        _ => FI_RMA | FI_REMOTE_WRITE,
    } | done.data.map_or(0, |_| FI_REMOTE_CQ_DATA)
        | if done.released { FI_MULTI_RECV } else { 0 };
    let entry = CqEntry {
        op_context: done.context as usize,
        flags,
        len: done.len,
        buf: done.address,
        data: done.data.unwrap_or(0),
        tag: done.tag.unwrap_or(0),
    };
    let (err, prov_errno) = done.fault.map_or((0, 0), |fault| {
        let mut numbered = FAULTS.iter().zip(1..);
        numbered
            .find(|((known, ..), _)| *known == fault)
            .map_or((FI_EOTHER, 0), |((_, errno, _), number)| (*errno, number))
    });
    (
        CqErrEntry {
            entry,
            olen: done.overflow,
            err,
            prov_errno,
            ..Default::default()
        },
        done.peer.map_or(FI_ADDR_NOTAVAIL, |peer| peer.0),
    )
}

impl Queue {
    pub fn inner(&self) -> &CompletionQueue {
        &self.0.queue
    }

    fn held(&self) -> MutexGuard<'_, VecDeque<Entry>> {
        self.0.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_full(&self) -> bool {
        self.held().len() >= MAX_COMPLETIONS
    }

    pub fn hold(&self, entry: Entry) {
        let mut held = self.held();
        held.push_back(entry);
        self.0.holds_any.store(true, Ordering::Relaxed);
    }

    /// The oldest held entry, if it is of the kind that is wanted.
    fn take_held(&self, is_error: bool) -> Option<Entry> {
        let mut held = self.held();
        let entry = held.pop_front_if(|(entry, _)| (entry.err != 0) == is_error);
        self.0.holds_any.store(!held.is_empty(), Ordering::Relaxed);
        entry
    }

    /// The next successful entry. With `timeout`, it waits that many milliseconds, or for ever.
    #[inline(always)]
    fn next(&self, timeout: Option<c_int>) -> Result<Entry> {
        if self.0.holds_any.load(Ordering::Relaxed) {
            return self.take_held(false).ok_or(Errno(FI_EAVAIL));
        }
        let done = match timeout {
            None => self.0.queue.read()?,
            Some(timeout) => self
                .0
                .queue
                .wait(u64::try_from(timeout).ok().map(Duration::from_millis))?,
        };
        let entry = translate(&done.ok_or(AGAIN)?);
        if entry.0.err != 0 {
            self.hold(entry);
            return Err(Errno(FI_EAVAIL));
        }
        Ok(entry)
    }

    /// # Safety
    /// `into`, and `sources` unless it is null, have room for `most` entries.
    #[inline(always)]
    unsafe fn read(
        &self,
        into: *mut c_void,
        most: usize,
        sources: *mut u64,
        timeout: Option<c_int>,
    ) -> Result<usize> {
        if most == 0 {
            // Programs do this to make progress. What it finds is kept for the next read.
            if self.0.holds_any.load(Ordering::Relaxed) || self.0.queue.peek()? {
                return Ok(0);
            }
            return Err(AGAIN);
        }
        for index in 0..most {
            let (entry, source) = match self.next(timeout.filter(|_| index == 0)) {
                Ok(next) => next,
                Err(error) => return if index == 0 { Err(error) } else { Ok(index) },
            };
            // SAFETY: the caller's promise; each format is a beginning of the longest.
            unsafe {
                let (place, size) = (into.byte_add(index * self.0.entry_size), self.0.entry_size);
                match size == size_of::<usize>() {
                    true => place.cast::<usize>().write(entry.entry.op_context),
                    false => place.copy_from_nonoverlapping((&raw const entry.entry).cast(), size),
                }
                if !sources.is_null() {
                    sources.add(index).write(source);
                }
            }
        }
        Ok(most)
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
        if !matches!(
            attributes.wait_obj,
            FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD
        ) {
            return Err(UNSUPPORTED);
        }
        attributes.format = attributes.format.max(FI_CQ_FORMAT_CONTEXT);
        let entry_size = match attributes.format {
            FI_CQ_FORMAT_CONTEXT => std::mem::offset_of!(CqEntry, flags),
            FI_CQ_FORMAT_MSG => std::mem::offset_of!(CqEntry, buf),
            FI_CQ_FORMAT_DATA => std::mem::offset_of!(CqEntry, tag),
            FI_CQ_FORMAT_TAGGED => size_of::<CqEntry>(),
            _ => return Err(INVALID),
        };
        let size = if attributes.size == 0 {
            MAX_COMPLETIONS
        } else {
            attributes.size
        };
        let queue = Domain::of(domain).0.completion_queue(size)?;
        let inner = Inner {
            queue,
            entry_size,
            held: Mutex::default(),
            holds_any: AtomicBool::new(false),
        };
        Queue(Arc::new(inner)).publish(context, out, |fid| Cq { fid, ops: &OPS })
    })
}

unsafe extern "C" fn read(fid: *mut Fid, into: *mut c_void, most: usize) -> isize {
    // SAFETY: the caller's promise.
    unsafe { readfrom(fid, into, most, ptr::null_mut()) }
}

unsafe extern "C" fn readfrom(
    fid: *mut Fid,
    into: *mut c_void,
    most: usize,
    sources: *mut u64,
) -> isize {
    // SAFETY: the caller's promise.
    count(|| unsafe { Queue::of(fid).read(into, most, sources, None) })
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
    count(|| unsafe { Queue::of(fid).read(into, most, sources, Some(timeout)) })
}

unsafe extern "C" fn readerr(fid: *mut Fid, into: *mut CqErrEntry, _: u64) -> isize {
    // SAFETY: the caller's promise. Its buffer for error data stays its own.
    count(|| unsafe {
        let queue = Queue::of(fid);
        if !queue.0.holds_any.load(Ordering::Relaxed)
            && let Some(done) = queue.0.queue.read()?
        {
            queue.hold(translate(&done));
        }
        let (entry, _) = queue.take_held(true).ok_or(AGAIN)?;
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
    status(|| Ok(unsafe { Queue::of(fid) }.0.queue.signal()?))
}

unsafe extern "C" fn strerror(
    _: *mut Fid,
    number: c_int,
    _: *mut c_void,
    into: *mut c_char,
    len: usize,
) -> *const c_char {
    let text = FAULTS
        .get((number as usize).wrapping_sub(1))
        .map_or(c"no further detail", |(.., text)| text);
    if into.is_null() || len == 0 {
        return text.as_ptr();
    }
    // SAFETY: `into` has `len` bytes.
    unsafe { libc::snprintf(into, len, c"%s".as_ptr(), text.as_ptr()) };
    into
}
