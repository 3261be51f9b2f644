//! Finds a function in the loaded objects' own symbol tables (elf(5)).
//!
//! We replace `dlsym` and `dlvsym`, so we cannot ask them for themselves.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use libc::Elf64_Sym;

const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_GNU_HASH: i64 = 0x6fff_fef5;

/// `Elf64_Dyn`.
#[repr(C)]
struct Dynamic {
    tag: i64,
    value: usize,
}

/// The public part of `struct link_map`.
#[repr(C)]
pub(crate) struct Object {
    base: usize,
    name: *const c_char,
    dynamic: *const Dynamic,
    next: *const Object,
}

/// The start of `struct r_debug`.
#[repr(C)]
struct Debug {
    version: i32,
    first: *const Object,
    breakpoint: usize,
    state: i32,
}

unsafe extern "C" {
    static _r_debug: Debug;
    /// This library's own dynamic section.
    static _DYNAMIC: Dynamic;
}

/// The [`next_definition`] of one of the dynamic linker's functions, which is looked up once.
pub(crate) struct NextDefinition {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl NextDefinition {
    pub(crate) const fn new(name: &'static CStr) -> Self {
        Self {
            name,
            address: AtomicPtr::new(std::ptr::null_mut()),
        }
    }

    pub(crate) fn address(&self) -> *mut c_void {
        if self.address.load(Relaxed).is_null() {
            // SAFETY: the C library and what precedes it are never unloaded.
            let address = unsafe { next_definition(self.name) };
            self.address.store(address.unwrap_or_default(), Relaxed);
        }
        self.address.load(Relaxed)
    }
}

/// The callback of `dl_iterate_phdr`.
pub(crate) type Visit = unsafe extern "C" fn(*mut libc::dl_phdr_info, usize, *mut c_void) -> c_int;

/// The C library's `dl_iterate_phdr`.
///
/// # Safety
/// `visit` may be called with `data`.
pub(crate) unsafe fn iterate(visit: Visit, data: *mut c_void) -> c_int {
    type Function = unsafe extern "C" fn(Visit, *mut c_void) -> c_int;
    // A sanitizer calls it while it starts, when `dlsym` could not yet allocate.
    static NEXT: NextDefinition = NextDefinition::new(c"dl_iterate_phdr");
    // SAFETY: that is its signature, and every glibc has it.
    unsafe { std::mem::transmute::<*mut c_void, Function>(NEXT.address())(visit, data) }
}

/// The first definition after ours. If this library was loaded by `dlopen`, that may come before it.
///
/// # Safety
/// No object up to that one is being unloaded.
pub(crate) unsafe fn next_definition(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the dynamic linker keeps the list, and the objects' tables, valid while they are loaded.
    unsafe {
        let all = || std::iter::successors(_r_debug.first.as_ref(), |object| object.next.as_ref());
        let is_another = |object: &&Object| object.dynamic != &raw const _DYNAMIC;
        let earlier = all()
            .take_while(is_another)
            .filter_map(|object| object.find(name));
        let mut later = all().skip_while(is_another).skip(1);
        // Under `dlopen` the objects after ours come and go, so only one that was preloaded looks there.
        let is_c_library = |object: &Object| object.find(c"gnu_get_libc_version").is_some();
        if all().take_while(is_another).any(is_c_library) {
            earlier.last()
        } else {
            later.find_map(|object| object.find(name))
        }
    }
}

/// Runs `task` while the dynamic linker loads and unloads nothing.
fn with_list_locked(mut task: &mut dyn FnMut()) {
    unsafe extern "C" fn run(_: *mut libc::dl_phdr_info, _: usize, task: *mut c_void) -> c_int {
        // SAFETY: it is the task below.
        unsafe { (*task.cast::<&mut dyn FnMut()>())() };
        1
    }
    // SAFETY: `task` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(run), (&raw mut task).cast()) };
}

/// [`next_definition`] among all objects, those too that `dlopen` has loaded and may unload.
pub(crate) fn next_definition_in_any_scope(name: &CStr) -> Option<*mut c_void> {
    let mut found = None;
    // SAFETY: nothing is being unloaded.
    with_list_locked(&mut || found = unsafe { next_definition(name) });
    found
}

/// How many of the objects after this library define a name, in any scope.
pub(crate) fn count_later_definitions(name: &CStr) -> usize {
    let mut count = 0;
    // SAFETY: nothing is being unloaded.
    with_list_locked(&mut || unsafe {
        let later = std::iter::successors(preloaded_object(), |it| it.next.as_ref()).skip(1);
        count = later.filter_map(|object| object.find(name)).count();
    });
    count
}

/// Where some code stands in the order in which the dynamic linker looks for a name.
pub(crate) enum Place {
    /// In this library or before it.
    Earlier,
    /// Between this library and the C library.
    Between(&'static Object),
    Later,
}

pub(crate) fn place_of(address: usize) -> Place {
    let mut has_passed_ours = false;
    // SAFETY: the objects before the C library, and that itself, are never unloaded.
    unsafe {
        let all = std::iter::successors(_r_debug.first.as_ref(), |object| object.next.as_ref());
        for object in all.take_while(|object| object.find(c"gnu_get_libc_version").is_none()) {
            // Linkers put an object's code before its dynamic section.
            if (object.base..object.dynamic.addr()).contains(&address) {
                return match has_passed_ours {
                    true => Place::Between(object),
                    false => Place::Earlier,
                };
            }
            has_passed_ours |= object.dynamic == &raw const _DYNAMIC;
        }
    }
    Place::Later
}

/// Whether the program's own calls come to this library, as they do not under `dlopen`.
pub(crate) fn is_before_c_library() -> bool {
    preloaded_object().is_some()
}

/// Our definition of a name, if the program's own calls come to it.
pub(crate) fn own_definition(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: this library is never unloaded.
    unsafe { preloaded_object()?.find(name) }
}

/// Whether a thread is loading or unloading an object.
pub(crate) fn is_list_changing() -> bool {
    const RT_CONSISTENT: i32 = 0;
    // SAFETY: the dynamic linker keeps it for debuggers, which read it at any time.
    unsafe { (&raw const _r_debug.state).read_volatile() != RT_CONSISTENT }
}

/// This library, if it comes before the C library.
fn preloaded_object() -> Option<&'static Object> {
    // SAFETY: the objects before the C library, and that itself, are never unloaded.
    unsafe {
        let all = std::iter::successors(_r_debug.first.as_ref(), |object| object.next.as_ref());
        let mut earlier = all.take_while(|object| object.find(c"gnu_get_libc_version").is_none());
        earlier.find(|object| object.dynamic == &raw const _DYNAMIC)
    }
}

/// Whether the first definition after ours is the C library's own.
pub(crate) fn is_next_in_c_library(name: &CStr) -> bool {
    // SAFETY: the objects before the C library, and that itself, are never unloaded.
    unsafe {
        let mut all = std::iter::successors(_r_debug.first.as_ref(), |object| object.next.as_ref());
        let c_library = all.find(|object| object.find(c"gnu_get_libc_version").is_some());
        c_library.and_then(|it| it.find(name)) == next_definition(name)
    }
}

impl Object {
    /// Whether it defines a name. `None` if it has only the older kind of hash table.
    pub(crate) fn defines(&'static self, name: &CStr) -> Option<bool> {
        // SAFETY: it is never unloaded.
        unsafe { (self.table::<u32>(DT_GNU_HASH)).map(|_| self.find(name).is_some()) }
    }

    unsafe fn table<T>(&self, tag: i64) -> Option<*const T> {
        // SAFETY: a dynamic section ends with a tag of 0.
        let entries = (0..).map(|index| unsafe { &*self.dynamic.add(index) });
        let address = entries
            .take_while(|entry| entry.tag != 0)
            .find(|entry| entry.tag == tag)?
            .value;
        // The linker leaves a read-only section, such as the vDSO's, unrelocated.
        Some(
            (if address < self.base {
                self.base + address
            } else {
                address
            }) as *const T,
        )
    }

    /// The GNU hash table has a header of four words, a Bloom filter, buckets and chains.
    unsafe fn find(&self, name: &CStr) -> Option<*mut c_void> {
        let hash = (name.to_bytes().iter()).fold(5381u32, |hash, &byte| {
            hash.wrapping_mul(33).wrapping_add(byte.into())
        });
        // SAFETY: every index comes from the object's own tables, which the dynamic linker trusts too.
        unsafe {
            let (strings, symbols) = (
                self.table::<c_char>(DT_STRTAB)?,
                self.table::<Elf64_Sym>(DT_SYMTAB)?,
            );
            let header = self.table::<u32>(DT_GNU_HASH)?;
            let [bucket_count, first_hashed, filter_words] =
                header.cast::<[u32; 3]>().read().map(|it| it as usize);
            let buckets = header.add(4 + 2 * filter_words);
            let mut index = *buckets.add((hash as usize).checked_rem(bucket_count)?) as usize;
            loop {
                let link = *buckets.add(bucket_count + index.checked_sub(first_hashed)?);
                let symbol = &*symbols.add(index);
                if symbol.st_shndx != 0
                    && CStr::from_ptr(strings.add(symbol.st_name as usize)) == name
                {
                    return Some((self.base + symbol.st_value as usize) as *mut c_void);
                }
                if link & 1 != 0 {
                    return None;
                }
                index += 1;
            }
        }
    }
}
