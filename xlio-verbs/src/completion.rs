//! Completion queues, and sleeping on them.

use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::{fmt, ptr};

use crate::error::check;
use crate::handle::{Handle, raise, set_nonblocking};
use crate::sys::{self, operation};
use crate::{Device, Error, Result};

/// A descriptor that polls readable when an [armed](CompletionQueue::arm) queue gets a completion.
#[derive(Clone, Debug)]
pub struct CompletionChannel(Arc<(Handle<sys::ibv_comp_channel>, Device)>);

impl CompletionChannel {
    /// A new channel. Its descriptor does not block.
    pub fn new(device: &Device) -> Result<Self> {
        Self::new_above(device, 0)
    }

    /// Like [`Self::new`], and moves its descriptor to `min_fd` or above when possible.
    pub fn new_above(device: &Device, min_fd: RawFd) -> Result<Self> {
        let verbs = sys::verbs()?;
        // SAFETY: the device is dropped after the handle, and nobody else knows the channel yet.
        let handle = unsafe {
            let channel = (verbs.ibv_create_comp_channel)(device.context());
            let handle = Handle::new(
                "make a completion channel",
                channel,
                verbs.ibv_destroy_comp_channel,
            )?;
            raise(&mut (*channel).fd, min_fd);
            set_nonblocking((*channel).fd)?;
            handle
        };
        Ok(Self(Arc::new((handle, device.clone()))))
    }

    /// Takes and acknowledges one event, and gives the [id](CompletionQueue::id) of its queue,
    /// which is no longer armed. `None` when no event waits.
    pub fn take_event(&self) -> Option<usize> {
        let verbs = sys::verbs().ok()?;
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: a queue's destruction waits until its events are acknowledged.
        unsafe {
            ((verbs.ibv_get_cq_event)(self.0.0.ptr(), &raw mut queue, &raw mut context) == 0).then(
                || {
                    (verbs.ibv_ack_cq_events)(queue, 1);
                    queue as usize
                },
            )
        }
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.0.0.ptr()).fd) }
    }
}

/// Where a device reports finished requests. Clones share it.
#[derive(Clone, Debug)]
pub struct CompletionQueue(Arc<(Handle<sys::ibv_cq>, Option<CompletionChannel>, Device)>);

impl CompletionQueue {
    /// A queue for at least `entries` completions. Letting it overflow breaks it for good.
    pub fn new(device: &Device, entries: u32, channel: Option<&CompletionChannel>) -> Result<Self> {
        let create = sys::verbs()?.ibv_create_cq;
        let entries = entries.try_into().unwrap_or(i32::MAX);
        // SAFETY: the call makes a queue on this device and channel.
        unsafe {
            Self::made_by(device, channel, |channel| {
                let vector = device.next_vector() as i32;
                create(device.context(), entries, ptr::null_mut(), channel, vector)
            })
        }
    }

    /// # Safety
    /// `create` returns null or a new queue on the device and the channel that it is given.
    pub(crate) unsafe fn made_by(
        device: &Device,
        channel: Option<&CompletionChannel>,
        create: impl FnOnce(*mut sys::ibv_comp_channel) -> *mut sys::ibv_cq,
    ) -> Result<Self> {
        let destroy = sys::verbs()?.ibv_destroy_cq;
        channel.map_or(Ok(()), |channel| device.expect(&channel.0.1))?;
        let queue = create(channel.map_or(ptr::null_mut(), |channel| channel.0.0.ptr()));
        // SAFETY: the channel and the device are dropped after the handle.
        let handle = unsafe { Handle::new("make a completion queue", queue, destroy)? };
        Ok(Self(Arc::new((handle, channel.cloned(), device.clone()))))
    }

    #[inline]
    pub(crate) fn ptr(&self) -> *mut sys::ibv_cq {
        self.0.0.ptr()
    }

    pub(crate) fn device(&self) -> &Device {
        &self.0.2
    }

    /// Tells it from the other queues on its channel.
    pub fn id(&self) -> usize {
        self.ptr() as usize
    }

    /// Fills the front of `buffer` with what has finished, and returns that part. Never blocks.
    #[inline]
    pub fn poll<'a>(&self, buffer: &'a mut [Completion]) -> Result<&'a [Completion]> {
        const ACTION: &str = "poll the completion queue";
        let room = buffer.len().try_into().unwrap_or(i32::MAX);
        // SAFETY: a `Completion` is an `ibv_wc`, and the call writes at most `room` of them.
        let count = unsafe {
            let poll = (*self.device().context())
                .ops
                .poll_cq
                .ok_or(Error::os(ACTION, libc::EOPNOTSUPP))?;
            poll(self.ptr(), room, buffer.as_mut_ptr().cast())
        };
        Ok(&buffer[..usize::try_from(count).map_err(|_| Error::os(ACTION, libc::EIO))?])
    }

    /// Asks for one event at the next completion. Poll once more before sleeping.
    pub fn arm(&self) -> Result<()> {
        const ACTION: &str = "arm the completion queue";
        // SAFETY: the queue is alive.
        unsafe {
            let arm = (*self.device().context())
                .ops
                .req_notify_cq
                .ok_or(Error::os(ACTION, libc::EOPNOTSUPP))?;
            check(ACTION, arm(self.ptr(), 0))
        }
    }

    /// Delays each event until there are `count` completions or `micros` have passed. Zeros turn
    /// that off.
    pub fn moderate(&self, count: u16, micros: u16) -> Result<()> {
        let mut change = sys::ibv_modify_cq_attr {
            attr_mask: sys::IBV_CQ_ATTR_MODERATE,
            moderate: sys::ibv_moderate_cq {
                cq_count: count,
                cq_period: micros,
            },
        };
        // SAFETY: the queue is alive, and the call only reads the structure.
        let status =
            unsafe { operation!(self.device().context(), modify_cq)?(self.ptr(), &raw mut change) };
        check("moderate the completion queue", status)
    }
}

/// A finished request. After a failure, only its id, status and queue pair mean anything.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Completion(sys::ibv_wc);

impl Completion {
    /// The id that the request was posted with.
    pub fn id(&self) -> u64 {
        self.0.wr_id
    }

    /// How it ended.
    pub fn status(&self) -> Status {
        Status(self.0.status)
    }

    /// The [number](crate::QueuePair::number) of its queue pair.
    pub fn queue_pair(&self) -> u32 {
        self.0.qp_num
    }

    /// Whether it is a receive that a peer's write with immediate data used up.
    pub fn is_remote_write(&self) -> bool {
        self.0.opcode == sys::IBV_WC_RECV_RDMA_WITH_IMM
    }

    /// The bytes that were received, read, or written by the peer.
    pub fn bytes(&self) -> u32 {
        self.0.byte_len
    }

    /// The peer's immediate data.
    pub fn immediate(&self) -> Option<u32> {
        // SAFETY: both members of the union are integers.
        let value = unsafe { self.0.__bindgen_anon_1.imm_data };
        (self.0.wc_flags & sys::IBV_WC_WITH_IMM != 0).then_some(u32::from_be(value))
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "request {}: {}, {} bytes",
            self.id(),
            self.status(),
            self.bytes()
        )
    }
}

/// How a request ended: `enum ibv_wc_status`. Any failure also flushes the rest of its queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(u32);

impl Status {
    /// It was carried out.
    pub const SUCCESS: Self = Self(sys::IBV_WC_SUCCESS);
    /// The message did not fit the receive buffer.
    pub const LOCAL_LENGTH: Self = Self(sys::IBV_WC_LOC_LEN_ERR);
    /// A segment is outside its region, or has the wrong key.
    pub const LOCAL_PROTECTION: Self = Self(sys::IBV_WC_LOC_PROT_ERR);
    /// The queue pair had failed or was disconnected before its turn.
    pub const FLUSHED: Self = Self(sys::IBV_WC_WR_FLUSH_ERR);
    /// The peer's key, bounds or access flags forbid it.
    pub const REMOTE_ACCESS: Self = Self(sys::IBV_WC_REM_ACCESS_ERR);
    /// The peer does not answer.
    pub const RETRIES_EXCEEDED: Self = Self(sys::IBV_WC_RETRY_EXC_ERR);
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match sys::verbs() {
            // SAFETY: it returns a constant string for any number.
            Ok(verbs) => f.write_str(&unsafe { sys::text((verbs.ibv_wc_status_str)(self.0)) }),
            Err(_) => write!(f, "status {}", self.0),
        }
    }
}
