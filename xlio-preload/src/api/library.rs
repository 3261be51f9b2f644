//! Starting and ending the Ultra API.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use xlio_host::sync::lock;
use xlio_socket::Errno;
use xlio_socket::ultra::{Error, Group, GroupOptions, Supply};

use super::handles::PollGroup;
use super::types::{xlio_init_attr, xlio_memory_cb_t, xlio_poll_group_t};
use super::{call, guarded};
use crate::{process, real, rules};

/// `None` before the start and after the end.
static LIBRARY: Mutex<Option<Library>> = Mutex::new(None);

#[derive(Default)]
pub(super) struct Library {
    pub(super) memory_cb: xlio_memory_cb_t,
    pub(super) block: Option<Block>,
    pub(super) groups: Vec<xlio_poll_group_t>,
}

/// The application's memory.
pub(super) struct Block {
    pub(super) range: std::ops::Range<usize>,
    supply: Arc<Supply>,
    free: Option<unsafe extern "C" fn(*mut c_void)>,
}

/// Runs `task` on the library's state, which this starts if need be.
pub(super) fn with<T>(task: impl FnOnce(&mut Library) -> T) -> T {
    task(lock(&LIBRARY).get_or_insert_default())
}

fn options() -> GroupOptions {
    process::runtime().map_or_else(|| GroupOptions::new([]), GroupOptions::from)
}

pub(super) fn memory_limit() -> usize {
    process::runtime().map_or(0, |runtime| runtime.options().memory_limit)
}

pub(super) fn new_group() -> Result<Group, Error> {
    let mut options = options();
    options.supply = with(|library| Some(library.block.as_ref()?.supply.clone()));
    Group::new(options)
}

/// Starts the Ultra API with no callbacks. The first group does that too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_init() -> c_int {
    xlio_init_ex(&std::mem::zeroed())
}

/// Starts the Ultra API. A second call changes nothing.
///
/// Errors: EINVAL, ENOMEM, ENODEV (no interface is accelerated), EEXIST (too late for an allocator).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_init_ex(attr: *const xlio_init_attr) -> c_int {
    let Some(attr) = attr.as_ref() else {
        return real::fail(libc::EINVAL);
    };
    if guarded(|| lock(&LIBRARY).is_some()) {
        return attr.memory_alloc.map_or(0, |_| real::fail(libc::EEXIST));
    }
    if call(|| Group::new(options()).map(|_| 0)) != 0 {
        return -1;
    }
    let len = guarded(rules::external_memory).max(Supply::UNIT);
    let mut memory = None;
    if let Some(alloc) = attr.memory_alloc {
        let Some(start) = NonNull::new(alloc(len)) else {
            return real::fail(libc::ENOMEM);
        };
        attr.memory_cb
            .inspect(|report| report(start.as_ptr(), len, 0));
        memory = Some((start, attr.memory_free));
    }
    call(|| {
        with(|library| {
            library.memory_cb = attr.memory_cb;
            library.block = memory.map(|(start, free)| {
                let first = start.as_ptr().expose_provenance();
                let supply = Supply::new(NonNull::slice_from_raw_parts(start.cast(), len));
                Block {
                    range: first..first + len,
                    supply: Arc::new(supply),
                    free,
                }
            })
        });
        Ok(0)
    })
}

/// Takes a group off the list.
pub(super) fn pop_group() -> Option<xlio_poll_group_t> {
    lock(&LIBRARY).as_mut()?.groups.pop()
}

/// Ends the API, and frees the application's memory unless buffers in it are still held.
pub(super) unsafe fn end() {
    let unused = guarded(|| {
        let block = lock(&LIBRARY).take()?.block?;
        Arc::into_inner(block.supply).map(|_| (block.free, block.range.start))
    });
    if let Some((Some(free), start)) = unused {
        free(std::ptr::with_exposed_provenance_mut(start));
    }
}

/// At the end of the process, so that peers hear of it. Other threads may still be in calls.
pub(crate) fn reset_connections() {
    for &group in lock(&LIBRARY).iter().flat_map(|library| &library.groups) {
        // SAFETY: a group leaves the list before it is freed.
        let _: Result<_, Errno> = unsafe { PollGroup::of(group) }.map(PollGroup::shut);
    }
}

/// In a new process, where the groups' memory is not even mapped.
pub(crate) fn disown() {
    if let Some(mut library) = lock(&LIBRARY).take() {
        for group in library.groups.drain(..) {
            // SAFETY: as above.
            let _: Result<_, Errno> = unsafe { PollGroup::of(group) }.map(PollGroup::disown);
        }
        std::mem::forget(library);
    }
}
