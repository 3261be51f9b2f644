//! What the C handles of groups and sockets point to.

use std::cell::UnsafeCell;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use xlio_host::sync::lock;
use xlio_socket::Errno;
use xlio_socket::ultra::{Detached, Error, Group, SocketId};

use super::buffers::Spares;
use super::types::{xlio_memory_cb_t, xlio_poll_group_attr, xlio_poll_group_t, xlio_socket_t};

/// No callback runs under its lock.
pub(super) struct PollGroup(pub(super) Mutex<Option<State>>);

pub(super) struct State {
    pub(super) group: Group,
    pub(super) attr: xlio_poll_group_attr,
    /// The handles that it owns.
    pub(super) sockets: BTreeSet<xlio_socket_t>,
    pub(super) spares: Arc<Spares>,
    pub(super) memory_cb: xlio_memory_cb_t,
    /// The application's own block, which it has heard of as a whole.
    pub(super) reported: std::ops::Range<usize>,
}

impl PollGroup {
    /// # Safety
    /// `handle` is 0, or names a group that is not destroyed while the result is in use.
    #[inline]
    pub(super) unsafe fn of<'a>(handle: xlio_poll_group_t) -> Result<&'a Self, Errno> {
        let group = std::ptr::with_exposed_provenance::<Self>(handle);
        group.as_ref().ok_or(Errno::INVAL)
    }

    #[inline]
    pub(super) fn with<T>(
        &self,
        task: impl FnOnce(&mut State) -> Result<T, Error>,
    ) -> Result<T, Error> {
        task(lock(&self.0).as_mut().ok_or(Errno::INVAL)?)
    }

    /// Resets its connections. Its handles stay valid, and calls on them fail.
    pub(super) fn shut(&self) {
        drop(lock(&self.0).take());
    }

    pub(super) fn disown(&self) {
        if let Some(state) = lock(&self.0).take() {
            state.group.disown();
        }
    }
}

/// It stays where it is when the socket moves.
pub(super) struct Socket {
    /// Changed only by detaching and attaching, which no other call on the socket may overlap.
    pub(super) place: UnsafeCell<Place>,
    pub(super) userdata: AtomicUsize,
    pub(super) destroyed: AtomicBool,
}

pub(super) enum Place {
    Group(xlio_poll_group_t, SocketId),
    /// `None` only during an attach.
    Detached(Option<Detached>),
}

impl Socket {
    pub(super) fn create(
        state: &mut State,
        group: xlio_poll_group_t,
        id: SocketId,
        userdata: usize,
    ) -> xlio_socket_t {
        let socket = Box::new(Self {
            place: UnsafeCell::new(Place::Group(group, id)),
            userdata: AtomicUsize::new(userdata),
            destroyed: AtomicBool::new(false),
        });
        let handle = Box::into_raw(socket).expose_provenance();
        let _ = state.group.set_token(id, handle as u64);
        state.sockets.insert(handle);
        handle
    }

    /// # Safety
    /// `handle` is 0, or names a socket that is not freed while the result is in use.
    #[inline]
    pub(super) unsafe fn of<'a>(handle: xlio_socket_t) -> Result<&'a Self, Errno> {
        let socket = std::ptr::with_exposed_provenance::<Self>(handle);
        socket.as_ref().ok_or(Errno::INVAL)
    }

    /// # Safety
    /// `handle` names a socket, and is never used again.
    pub(super) unsafe fn free(handle: xlio_socket_t) {
        drop(Box::from_raw(
            std::ptr::with_exposed_provenance_mut::<Self>(handle),
        ));
    }

    pub(super) fn is_destroyed(&self) -> bool {
        self.destroyed.load(Relaxed)
    }
}

/// Runs `task` on a socket that is in a group.
#[inline]
pub(super) unsafe fn attached<T>(
    handle: xlio_socket_t,
    task: impl FnOnce(&mut State, SocketId) -> Result<T, Error>,
) -> Result<T, Error> {
    match *Socket::of(handle)?.place.get() {
        Place::Group(group, id) => PollGroup::of(group)?.with(|state| task(state, id)),
        Place::Detached(_) => Err(Errno::INVAL.into()),
    }
}
