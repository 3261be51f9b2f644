//! mlx5dv: what is particular to NVIDIA adapters, and the memory of their queues.
//!
//! A layout's pointers are valid while its queue lives. Whoever uses them must not also post, poll
//! or arm through libibverbs.

use std::ops::RangeInclusive;

use crate::error::check;
use crate::raw::{SendQueue, WorkQueue};
use crate::{CompletionChannel, CompletionQueue, Device, Error, ProtectionDomain, Result, sys};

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

/// A receive queue whose buffers each take many frames. The sizes are logarithms to base 2.
pub fn striding_queue(
    domain: &ProtectionDomain,
    completions: &CompletionQueue,
    requests: u32,
    stride_bytes: u32,
    strides: u32,
) -> Result<WorkQueue> {
    let create = library(domain.device())?.mlx5dv_create_wq;
    let mut shape = sys::mlx5dv_wq_init_attr {
        comp_mask: sys::MLX5DV_WQ_INIT_ATTR_MASK_STRIDING_RQ.into(),
        striding_rq_attrs: sys::mlx5dv_striding_rq_init_attr {
            single_stride_log_num_of_bytes: stride_bytes,
            single_wqe_log_num_of_strides: strides,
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

/// A queue of at least `entries` 64-byte completions, stamped with the device's free-running clock.
pub fn completion_queue(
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

/// A ring of entries that the device reads or writes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Layout {
    /// The first entry.
    pub entries: *mut u8,
    /// How many there are: a power of two.
    pub count: u32,
    /// The bytes in each.
    pub stride: u32,
    /// The doorbell record: two big-endian words.
    pub record: *mut u32,
    /// The doorbell register. Null for a receive queue.
    pub register: *mut u64,
    /// How far the register's twin lies behind it, or 0 if it has none.
    pub twin: usize,
    /// The number that descriptors and doorbells name the queue by.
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
    /// Of a send queue, in 64-byte blocks.
    pub fn of_send_queue(queue: &SendQueue) -> Result<Self> {
        let (mut objects, mut out) = (sys::mlx5dv_obj::default(), sys::mlx5dv_qp::default());
        (objects.qp.in_, objects.qp.out) = (queue.handle.ptr(), &raw mut out);
        // SAFETY: as required.
        unsafe { expose(queue.domain.device(), objects, sys::MLX5DV_OBJ_QP)? };
        Ok(Self {
            entries: out.sq.buf.cast(),
            count: out.sq.wqe_cnt,
            stride: out.sq.stride,
            record: out.dbrec,
            register: out.bf.reg.cast(),
            twin: out.bf.size as usize,
            number: queue.number(),
        })
    }

    /// Of a receive queue.
    pub fn of_work_queue(queue: &WorkQueue) -> Result<Self> {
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
            record: out.dbrec,
            register: std::ptr::null_mut(),
            twin: 0,
            number,
        })
    }

    /// Of a completion queue. Its register arms it.
    pub fn of_completion_queue(queue: &CompletionQueue) -> Result<Self> {
        const ARM_REGISTER: usize = 0x20;
        let (mut objects, mut out) = (sys::mlx5dv_obj::default(), sys::mlx5dv_cq::default());
        (objects.cq.in_, objects.cq.out) = (queue.ptr(), &raw mut out);
        // SAFETY: as required.
        unsafe { expose(queue.device(), objects, sys::MLX5DV_OBJ_CQ)? };
        Ok(Self {
            entries: out.buf.cast(),
            count: out.cqe_cnt,
            stride: out.cqe_size,
            record: out.dbrec,
            register: out.cq_uar.wrapping_byte_add(ARM_REGISTER).cast(),
            twin: 0,
            number: out.cqn,
        })
    }
}
