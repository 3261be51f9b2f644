//! NVIDIA adapters' queues, for a caller that writes WQEs and reads CQEs itself (mlx5dv).
//!
//! [`Adapter`] is all that such a caller needs. It makes each queue together with its [`Layout`],
//! whose pointers are valid while the queue lives. Whoever uses them must not also post, poll or arm
//! through libibverbs.

use std::ops::RangeInclusive;

use crate::error::check;
use crate::raw::{SendLimits, SendQueue, WorkQueue};
use crate::{
    Attributes, CompletionChannel, CompletionQueue, Device, Error, ProtectionDomain, Result, sys,
};

/// libmlx5, which takes any device that it is given for one of its own.
fn library(device: &Device) -> Result<&'static sys::Mlx5> {
    let mlx5 = sys::mlx5()?;
    // SAFETY: the context is open.
    match unsafe { (mlx5.mlx5dv_is_supported)((*device.context()).device) } {
        true => Ok(mlx5),
        false => Err(Error::os(
            "use the device as an NVIDIA adapter",
            libc::EOPNOTSUPP,
        )),
    }
}

/// The shapes that a striding receive queue can have, as logarithms to base 2.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Striding {
    /// Of the bytes in a stride.
    pub stride_bytes: RangeInclusive<u32>,
    /// Of the strides in a buffer.
    pub strides: RangeInclusive<u32>,
}

/// What the device's striding receive queues can do. Fails unless it is an NVIDIA adapter.
pub fn striding(device: &Device) -> Result<Option<Striding>> {
    let mask = sys::MLX5DV_CONTEXT_MASK_STRIDING_RQ.into();
    let mut answer = sys::mlx5dv_context {
        comp_mask: mask,
        ..Default::default()
    };
    // SAFETY: the call fills what the mask asks for.
    check("query the adapter", unsafe {
        (library(device)?.mlx5dv_query_device)(device.context(), &raw mut answer)
    })?;
    let caps = answer.striding_rq_caps;
    let is_there =
        answer.comp_mask & mask != 0 && caps.supported_qpts & (1 << sys::IBV_QPT_RAW_PACKET) != 0;
    Ok(is_there.then_some(Striding {
        stride_bytes: caps.min_single_stride_log_num_of_bytes
            ..=caps.max_single_stride_log_num_of_bytes,
        strides: caps.min_single_wqe_log_num_of_strides..=caps.max_single_wqe_log_num_of_strides,
    }))
}

/// The shape of a striding receive queue's buffers, as logarithms to base 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StrideShape {
    /// Of the bytes in a stride.
    pub stride_bytes: u32,
    /// Of the strides in a buffer.
    pub strides: u32,
}

/// An NVIDIA adapter, as the `mlx5` ring sees it. On another device, making a queue fails.
pub trait Adapter {
    /// What it is and can do.
    fn attributes(&self) -> &Attributes;

    /// As [`Device::ticks`]: the clock that stamps CQEs.
    fn ticks(&self) -> Result<u64>;

    /// A CQ of at least `entries` 64-byte CQEs. Its doorbell arms it.
    fn completion_queue(
        &self,
        entries: u32,
        channel: &CompletionChannel,
    ) -> Result<(CompletionQueue, Layout)>;

    /// An SQ on `port`. Its entries are 64-byte WQE basic blocks.
    fn send_queue(
        &self,
        port: u8,
        cq: &CompletionQueue,
        limits: SendLimits,
    ) -> Result<(SendQueue, Layout)>;

    /// An RQ of at least so many WQEs. With `striding`, the buffer of each takes many frames.
    fn receive_queue(
        &self,
        cq: &CompletionQueue,
        wqes: u32,
        striding: Option<StrideShape>,
    ) -> Result<(WorkQueue, Layout)>;
}

impl Adapter for ProtectionDomain {
    fn attributes(&self) -> &Attributes {
        self.device().attributes()
    }

    fn ticks(&self) -> Result<u64> {
        self.device().ticks()
    }

    fn completion_queue(
        &self,
        entries: u32,
        channel: &CompletionChannel,
    ) -> Result<(CompletionQueue, Layout)> {
        let queue = completion_queue(self.device(), entries, Some(channel))?;
        Layout::of_completion_queue(&queue).map(|layout| (queue, layout))
    }

    fn send_queue(
        &self,
        port: u8,
        cq: &CompletionQueue,
        limits: SendLimits,
    ) -> Result<(SendQueue, Layout)> {
        let queue = SendQueue::new(self, port, cq, limits)?;
        Layout::of_send_queue(&queue).map(|layout| (queue, layout))
    }

    fn receive_queue(
        &self,
        cq: &CompletionQueue,
        wqes: u32,
        striding: Option<StrideShape>,
    ) -> Result<(WorkQueue, Layout)> {
        let queue = match striding {
            Some(shape) => striding_queue(self, cq, wqes, shape)?,
            None => WorkQueue::new(self, cq, wqes)?,
        };
        Layout::of_work_queue(&queue).map(|layout| (queue, layout))
    }
}

fn striding_queue(
    domain: &ProtectionDomain,
    completions: &CompletionQueue,
    requests: u32,
    shape: StrideShape,
) -> Result<WorkQueue> {
    let create = library(domain.device())?.mlx5dv_create_wq;
    let mut shape = sys::mlx5dv_wq_init_attr {
        comp_mask: sys::MLX5DV_WQ_INIT_ATTR_MASK_STRIDING_RQ.into(),
        striding_rq_attrs: sys::mlx5dv_striding_rq_init_attr {
            single_stride_log_num_of_bytes: shape.stride_bytes,
            single_wqe_log_num_of_strides: shape.strides,
            two_byte_shift_en: 0,
        },
    };
    // SAFETY: the call makes the queue that it is asked for.
    unsafe {
        WorkQueue::made_by(domain, completions, requests, |wanted| {
            create(domain.device().context(), wanted, &raw mut shape)
        })
    }
}

fn completion_queue(
    device: &Device,
    entries: u32,
    channel: Option<&CompletionChannel>,
) -> Result<CompletionQueue> {
    let create = library(device)?.mlx5dv_create_cq;
    let mut shape = sys::mlx5dv_cq_init_attr {
        comp_mask: sys::MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE.into(),
        cqe_size: 64,
        ..Default::default()
    };
    // SAFETY: the call makes a queue on this device and channel, and `ibv_cq_ex` starts as `ibv_cq`.
    unsafe {
        CompletionQueue::made_by(device, channel, |channel| {
            // The library adds one, and rounds up to a power of two.
            let mut wanted = sys::ibv_cq_init_attr_ex {
                cqe: entries.max(2) - 1,
                channel,
                comp_vector: device.next_vector(),
                ..Default::default()
            };
            create(device.context(), &raw mut wanted, &raw mut shape).cast()
        })
    }
}

/// Where a queue's WQEs or CQEs and its doorbells are.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Layout {
    /// The first entry.
    pub entries: *mut u8,
    /// How many there are: a power of two.
    pub count: u32,
    /// The bytes in each.
    pub stride: u32,
    /// The doorbell doorbell_record: two big-endian words.
    pub doorbell_record: *mut u32,
    /// The doorbell register, in a UAR page. Null for a receive queue.
    pub doorbell: *mut u64,
    /// An SQ's doorbell is a BlueFlame register with two halves that are used in turn. This is the
    /// offset of the second, or 0.
    pub blueflame_size: usize,
    /// The number that WQEs and doorbells name the queue by.
    pub number: u32,
}

/// # Safety
/// `objects` names a live queue of `device` and a place for the answer, of this `kind`.
unsafe fn expose(
    device: &Device,
    mut objects: sys::mlx5dv_obj,
    kind: sys::mlx5dv_obj_type,
) -> Result<()> {
    // SAFETY: passed on to the caller.
    check("find a queue's memory", unsafe {
        (library(device)?.mlx5dv_init_obj)(&raw mut objects, kind.into())
    })
}

impl Layout {
    fn of_send_queue(queue: &SendQueue) -> Result<Self> {
        let (mut objects, mut out) = (sys::mlx5dv_obj::default(), sys::mlx5dv_qp::default());
        (objects.qp.in_, objects.qp.out) = (queue.handle.ptr(), &raw mut out);
        // SAFETY: as required.
        unsafe { expose(queue.domain.device(), objects, sys::MLX5DV_OBJ_QP)? };
        Ok(Self {
            entries: out.sq.buf.cast(),
            count: out.sq.wqe_cnt,
            stride: out.sq.stride,
            doorbell_record: out.dbrec,
            doorbell: out.bf.reg.cast(),
            blueflame_size: out.bf.size as usize,
            number: queue.number(),
        })
    }

    fn of_work_queue(queue: &WorkQueue) -> Result<Self> {
        let (mut objects, mut out) = (sys::mlx5dv_obj::default(), sys::mlx5dv_rwq::default());
        (objects.rwq.in_, objects.rwq.out) = (queue.ptr(), &raw mut out);
        // SAFETY: as required, and the queue is alive.
        let number = unsafe {
            expose(queue.domain().device(), objects, sys::MLX5DV_OBJ_RWQ)?;
            (*queue.ptr()).wq_num
        };
        Ok(Self {
            entries: out.buf.cast(),
            count: out.wqe_cnt,
            stride: out.stride,
            doorbell_record: out.dbrec,
            doorbell: std::ptr::null_mut(),
            blueflame_size: 0,
            number,
        })
    }

    fn of_completion_queue(queue: &CompletionQueue) -> Result<Self> {
        const ARM_REGISTER: usize = 0x20;
        let (mut objects, mut out) = (sys::mlx5dv_obj::default(), sys::mlx5dv_cq::default());
        (objects.cq.in_, objects.cq.out) = (queue.ptr(), &raw mut out);
        // SAFETY: as required.
        unsafe { expose(queue.device(), objects, sys::MLX5DV_OBJ_CQ)? };
        Ok(Self {
            entries: out.buf.cast(),
            count: out.cqe_cnt,
            stride: out.cqe_size,
            doorbell_record: out.dbrec,
            doorbell: out.cq_uar.wrapping_byte_add(ARM_REGISTER).cast(),
            blueflame_size: 0,
            number: out.cqn,
        })
    }
}
