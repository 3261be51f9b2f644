//! The data that marks an entry of a kernel's set as [ours](super::own_events).

use std::os::fd::RawFd;

use libc::epoll_event;

/// The high bits of such an entry's data: random, and no pointer. The low bits are the socket's descriptor.
const PREFIX: u64 = 0xa5c3_96e1_5ac0_0000;
pub(crate) const DESCRIPTOR: u64 = (1 << 22) - 1;

pub(super) fn own_event(events: u32, fd: RawFd) -> epoll_event {
    let u64 = PREFIX | fd as u64;
    epoll_event { events, u64 }
}

#[inline]
pub(super) fn is_own(event: &epoll_event) -> bool {
    event.u64 & !DESCRIPTOR == PREFIX
}
