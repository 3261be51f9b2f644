//! Handles are numbers that are never used again, so a stale or foreign one is simply not found.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::status::{Result, Status};

/// To C, a pointer to an incomplete type.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Handle(usize);

struct Entry {
    instance: Option<Handle>,
    /// A `Mutex` of its own, so that a call that blocks holds up no other object.
    object: Arc<dyn Any + Send + Sync>,
}

static OBJECTS: Mutex<BTreeMap<Handle, Entry>> = Mutex::new(BTreeMap::new());

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn insert<T: Send + 'static>(instance: Option<Handle>, object: T) -> Handle {
    // Odd, so that no real object has the address.
    static NEXT: AtomicUsize = AtomicUsize::new(0x6d78_6c01);
    let (handle, object) = (
        Handle(NEXT.fetch_add(2, Ordering::Relaxed)),
        Arc::new(Mutex::new(object)),
    );
    lock(&OBJECTS).insert(handle, Entry { instance, object });
    handle
}

pub fn with<T: Send + 'static, R>(
    handle: Handle,
    job: impl FnOnce(&mut T) -> Result<R>,
) -> Result<R> {
    let object = lock(&OBJECTS)
        .get(&handle)
        .map(|entry| entry.object.clone());
    let object = object.and_then(|object| object.downcast::<Mutex<T>>().ok());
    let object = object.ok_or_else(|| {
        Status::InvalidArg.because("a handle is null, destroyed or of another kind")
    })?;
    job(&mut lock(&object))
}

/// Destroys an object of `instance`, with all that belongs to it.
pub fn remove<T: Send + 'static>(instance: Option<Handle>, handle: Handle) -> Result<()> {
    let mut objects = lock(&OBJECTS);
    let is_it = |entry: &Entry| entry.instance == instance && entry.object.is::<Mutex<T>>();
    if !objects.get(&handle).is_some_and(is_it) {
        return Err(Status::InvalidArg.because("a handle is null, destroyed or another instance's"));
    }
    let goes = |key: &Handle, entry: &mut Entry| *key == handle || entry.instance == Some(handle);
    let removed: Vec<_> = objects.extract_if(.., goes).collect();
    // Closing endpoints takes time, and the other threads need the table.
    drop(objects);
    drop(removed);
    Ok(())
}
