//! A protection domain that belongs to no device, for programs that register memory where none is needed.
//!
//! The program calls its own libibverbs, which passes `ibv_reg_mr` and `ibv_dereg_mr` on through a table
//! of the provider's functions. We supply that table. Its layout is private and differs between
//! releases, so the two slots are found by trying.

use std::ffi::{c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering::Relaxed};

use crate::sys::{self, ibv_mr, ibv_pd};

/// rdma-core 60 has about a hundred.
const SLOTS: usize = 256;

/// A public structure, and zeros for the private fields that follow it.
#[derive(Default)]
#[repr(C)]
struct Padded<T>(T, [u64; 32]);

static TABLE: [AtomicPtr<c_void>; SLOTS] = [const { AtomicPtr::new(null_mut()) }; SLOTS];
static WAS_CALLED: AtomicBool = AtomicBool::new(false);

/// A `struct ibv_pd` in which `ibv_reg_mr` and `ibv_dereg_mr` succeed, and pin nothing. It is the same
/// for the life of the process, and good for no other call.
pub fn stand_in_domain() -> NonNull<c_void> {
    static DOMAIN: OnceLock<AtomicPtr<ibv_pd>> = OnceLock::new();
    let domain = DOMAIN.get_or_init(|| {
        let context = Box::leak(Box::<sys::verbs_context>::default());
        context.priv_ = TABLE.as_ptr().cast_mut().cast();
        context.context.device = Box::into_raw(Box::<Padded<sys::ibv_device>>::default()).cast();
        (context.context.cmd_fd, context.context.async_fd) = (-1, -1);
        let domain = Box::into_raw(Box::new(ibv_pd {
            context: &raw mut context.context,
            handle: 0,
        }));
        // SAFETY: it is the domain that has just been made. Without libibverbs nobody reads the table.
        let _ = sys::verbs().map(|verbs| unsafe { fill_table(verbs, domain) });
        AtomicPtr::new(domain)
    });
    NonNull::new(domain.load(Relaxed).cast()).expect("it was a box")
}

/// # Safety
/// `domain` is the stand-in, and no other thread has it yet.
unsafe fn fill_table(verbs: &sys::Verbs, domain: *mut ibv_pd) {
    // SAFETY: with no bytes, libibverbs only passes each call on. Both ends of it are ours.
    unsafe {
        let mut region = Padded::<ibv_mr>::default();
        region.0.context = (*domain).context;
        let registers = find_slot(|| _ = (verbs.ibv_reg_mr)(domain, null_mut(), 0, 0));
        let deregisters = find_slot(|| _ = (verbs.ibv_dereg_mr)((&raw mut region).cast()));
        mark(0);
        TABLE[registers].store(register as _, Relaxed);
        TABLE[deregisters].store(deregister as _, Relaxed);
    }
}

/// The slot through which `call` goes, by bisection.
fn find_slot(mut call: impl FnMut()) -> usize {
    let ends: Vec<_> = (1..SLOTS).collect();
    ends.partition_point(|&end| {
        mark(end);
        call();
        !WAS_CALLED.swap(false, Relaxed)
    })
}

/// Has every slot refuse, and those before `end` say that they were called.
fn mark(end: usize) {
    for (index, slot) in TABLE.iter().enumerate() {
        let function = if index < end { note_call } else { refuse };
        slot.store(function as _, Relaxed);
    }
}

extern "C" fn note_call() -> *mut c_void {
    WAS_CALLED.store(true, Relaxed);
    null_mut()
}

extern "C" fn refuse() -> *mut c_void {
    // SAFETY: every thread has one.
    unsafe { *libc::__errno_location() = libc::EOPNOTSUPP };
    null_mut()
}

/// libibverbs fills in the domain, the address and the length.
extern "C" fn register() -> *mut ibv_mr {
    static KEYS: AtomicU32 = AtomicU32::new(1);
    // SAFETY: zeros are valid. The program's allocator serves, since the program is the caller.
    let region = unsafe {
        libc::calloc(1, size_of::<Padded<ibv_mr>>())
            .cast::<ibv_mr>()
            .as_mut()
    };
    region.map_or(null_mut(), |region| {
        region.lkey = KEYS.fetch_add(1, Relaxed);
        region
    })
}

unsafe extern "C" fn deregister(region: *mut ibv_mr) -> c_int {
    // SAFETY: `register` made it.
    unsafe { libc::free(region.cast()) };
    0
}
