//! Reliable, connected queue pairs.

use std::sync::Arc;
use std::{fmt, ptr};

use crate::error::check;
use crate::handle::Handle;
use crate::{Access, CompletionQueue, Error, ProtectionDomain, Result, Segment, sys};

/// The sizes of a [`QueuePair`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Send requests that are not yet known to be complete. Default 128.
    pub sends: u32,
    /// Posted receives. Default 128.
    pub receives: u32,
    /// Segments in one request. Default 1.
    pub segments: u32,
    /// Bytes in an [inline](SendRequest::inline) request. Default 0.
    pub inline: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            sends: 128,
            receives: 128,
            segments: 1,
            inline: 0,
        }
    }
}

/// Memory of a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// An address in the peer's process.
    pub address: u64,
    /// The [remote key](crate::MemoryRegion::remote_key) of a region that has it.
    pub key: u32,
}

/// What a [`SendRequest`] does with its segments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// Sends them to the peer's next receive.
    Send,
    /// Writes them to the peer's memory.
    Write(Remote),
    /// Fills them from the peer's memory.
    Read(Remote),
}

/// Work for a send queue.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SendRequest<'a> {
    /// Comes back in the completion.
    pub id: u64,
    /// What to do.
    pub operation: Operation,
    /// The local bytes.
    pub segments: &'a [Segment],
    /// Reaches the peer in a completion, for which a write uses up a receive. Not for reads.
    pub immediate: Option<u32>,
    /// Whether success is reported. Only a later completion frees an unreported request's place.
    pub signaled: bool,
    /// The bytes are copied at once, and need no key.
    pub inline: bool,
    /// It waits for earlier reads.
    pub fenced: bool,
}

impl<'a> SendRequest<'a> {
    /// A signaled request.
    pub fn new(id: u64, operation: Operation, segments: &'a [Segment]) -> Self {
        Self {
            id,
            operation,
            segments,
            immediate: None,
            signaled: true,
            inline: false,
            fenced: false,
        }
    }
}

/// What a peer must know to [connect](QueuePair::connect) to a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Address {
    /// The port's global identifier.
    pub gid: [u8; 16],
    /// The port's local identifier.
    pub lid: u16,
    /// The queue pair's number.
    pub number: u32,
    /// The port's MTU.
    pub mtu: u32,
}

impl Address {
    /// A peer's address, from the fields that it sent.
    pub const fn new(gid: [u8; 16], lid: u16, number: u32, mtu: u32) -> Self {
        Self {
            gid,
            lid,
            number,
            mtu,
        }
    }
}

/// An `rdma_cm_id`, which makes and destroys its queue pair itself.
pub(crate) trait ConnectionId: fmt::Debug + Send + Sync {
    /// # Safety
    /// `wanted` names live queues, which with `domain` outlive the call of [`Self::detach`].
    unsafe fn attach(
        &self,
        domain: &ProtectionDomain,
        wanted: &mut sys::ibv_qp_init_attr,
    ) -> Result<*mut sys::ibv_qp>;

    /// # Safety
    /// The attached queue pair is not used again.
    unsafe fn detach(&self);
}

/// A reliable queue pair. A message for which the peer has no receive waits until it has one.
#[derive(Debug)]
pub struct QueuePair {
    handle: Handle<sys::ibv_qp>,
    /// The connection that made it, and destroys it.
    id: Option<Arc<dyn ConnectionId>>,
    limits: Limits,
    _queues: [CompletionQueue; 2],
    domain: ProtectionDomain,
}

/// # Safety
/// `queue` is alive, and `mask` names fields of `change` that are filled in.
pub(crate) unsafe fn modify(
    queue: *mut sys::ibv_qp,
    mut change: sys::ibv_qp_attr,
    mask: u32,
) -> Result<()> {
    // SAFETY: passed on to the caller.
    let status = unsafe {
        (sys::verbs()?.ibv_modify_qp)(queue, &raw mut change, (mask | sys::IBV_QP_STATE) as i32)
    };
    check("change the queue pair's state", status)
}

pub(crate) fn state(qp_state: sys::ibv_qp_state) -> sys::ibv_qp_attr {
    sys::ibv_qp_attr {
        qp_state,
        ..Default::default()
    }
}

impl QueuePair {
    /// A queue pair on `port`, to [connect](Self::connect) by hand. It takes receives at once.
    pub fn new(
        domain: &ProtectionDomain,
        port: u8,
        sends: &CompletionQueue,
        receives: &CompletionQueue,
        limits: Limits,
    ) -> Result<Self> {
        let pair = Self::create(domain, None, [sends, receives], limits)?;
        let init = sys::ibv_qp_attr {
            port_num: port,
            qp_access_flags: (Access::REMOTE_READ | Access::REMOTE_WRITE).bits(),
            ..state(sys::IBV_QPS_INIT)
        };
        let mask = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS;
        // SAFETY: the mask names those fields.
        unsafe { modify(pair.handle.ptr(), init, mask)? };
        Ok(pair)
    }

    pub(crate) fn create(
        domain: &ProtectionDomain,
        id: Option<Arc<dyn ConnectionId>>,
        queues: [&CompletionQueue; 2],
        limits: Limits,
    ) -> Result<Self> {
        const ACTION: &str = "make a reliable queue pair";
        let verbs = sys::verbs()?;
        queues
            .iter()
            .try_for_each(|queue| domain.device().expect(queue.device()))?;
        let mut wanted = sys::ibv_qp_init_attr {
            send_cq: queues[0].ptr(),
            recv_cq: queues[1].ptr(),
            cap: sys::ibv_qp_cap {
                max_send_wr: limits.sends,
                max_recv_wr: limits.receives,
                max_send_sge: limits.segments,
                max_recv_sge: limits.segments,
                max_inline_data: limits.inline,
            },
            qp_type: sys::IBV_QPT_RC,
            ..Default::default()
        };
        // SAFETY: the id, the queues and the domain are dropped after the queue pair.
        let handle = unsafe {
            match &id {
                Some(id) => Handle::borrowed(ACTION, id.attach(domain, &mut wanted)?)?,
                None => Handle::new(
                    ACTION,
                    (verbs.ibv_create_qp)(domain.ptr(), &raw mut wanted),
                    verbs.ibv_destroy_qp,
                )?,
            }
        };
        Ok(Self {
            handle,
            id,
            limits: Limits {
                inline: wanted.cap.max_inline_data,
                ..limits
            },
            _queues: queues.map(Clone::clone),
            domain: domain.clone(),
        })
    }

    /// Its number on the device.
    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { (*self.handle.ptr()).qp_num }
    }

    /// Its sizes. `inline` may be more than was asked for.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// Its address, with entry `gid_index` of its port's table.
    pub fn address(&self, port: u8, gid_index: u8) -> Result<Address> {
        let device = self.domain.device();
        let state = device.port(port)?;
        let gid = device.gid(port, gid_index)?;
        Ok(Address::new(gid, state.lid, self.number(), state.mtu))
    }

    /// Makes it ready to send to `peer`, which does the same with this end's [address](Self::address).
    pub fn connect(&self, port: u8, gid_index: u8, peer: &Address) -> Result<()> {
        let device = self.domain.device();
        let reads = device.attributes().max_reads.min(16);
        let mut receive = state(sys::IBV_QPS_RTR);
        receive.path_mtu = (device.port(port)?.mtu.min(peer.mtu).max(256) / 128).ilog2();
        receive.dest_qp_num = peer.number;
        receive.max_dest_rd_atomic = reads;
        // 0.64 ms.
        receive.min_rnr_timer = 12;
        let path = &mut receive.ah_attr;
        (path.is_global, path.dlid, path.port_num) = (1, peer.lid, port);
        (path.grh.dgid.raw, path.grh.sgid_index, path.grh.hop_limit) = (peer.gid, gid_index, 64);
        let receive_mask = sys::IBV_QP_AV
            | sys::IBV_QP_PATH_MTU
            | sys::IBV_QP_DEST_QPN
            | sys::IBV_QP_RQ_PSN
            | sys::IBV_QP_MAX_DEST_RD_ATOMIC
            | sys::IBV_QP_MIN_RNR_TIMER;
        // A timeout of 268 ms. Seven retries for a peer without a receive means no limit.
        let send = sys::ibv_qp_attr {
            timeout: 16,
            retry_cnt: 7,
            rnr_retry: 7,
            max_rd_atomic: reads,
            ..state(sys::IBV_QPS_RTS)
        };
        let send_mask = sys::IBV_QP_TIMEOUT
            | sys::IBV_QP_RETRY_CNT
            | sys::IBV_QP_RNR_RETRY
            | sys::IBV_QP_SQ_PSN
            | sys::IBV_QP_MAX_QP_RD_ATOMIC;
        // SAFETY: the masks name those fields, and the sequence numbers, which start at zero.
        unsafe {
            modify(self.handle.ptr(), receive, receive_mask)?;
            modify(self.handle.ptr(), send, send_mask)
        }
    }

    /// Stops it for good. What is posted completes as [flushed](crate::Status::FLUSHED).
    pub fn fail(&self) -> Result<()> {
        // SAFETY: only the state changes.
        unsafe { modify(self.handle.ptr(), state(sys::IBV_QPS_ERR), 0) }
    }

    /// Posts to the send queue. A full queue gives `ENOMEM`.
    ///
    /// # Safety
    /// The segments are valid memory. Unless the request is inline, they belong to the device until
    /// it or a later request completes, or the queue pair is dropped.
    #[inline]
    pub unsafe fn post_send(&self, request: &SendRequest<'_>) -> Result<()> {
        const ACTION: &str = "post a send";
        let (opcode, remote) = match (request.operation, request.immediate) {
            (Operation::Send, None) => (sys::IBV_WR_SEND, None),
            (Operation::Send, Some(_)) => (sys::IBV_WR_SEND_WITH_IMM, None),
            (Operation::Write(to), None) => (sys::IBV_WR_RDMA_WRITE, Some(to)),
            (Operation::Write(to), Some(_)) => (sys::IBV_WR_RDMA_WRITE_WITH_IMM, Some(to)),
            (Operation::Read(from), None) if !request.inline => (sys::IBV_WR_RDMA_READ, Some(from)),
            (Operation::Read(_), _) => return Err(Error::os(ACTION, libc::EINVAL)),
        };
        let flag = |wanted: bool, flag: u32| if wanted { flag } else { 0 };
        let mut work = sys::ibv_send_wr {
            wr_id: request.id,
            sg_list: request.segments.as_ptr().cast_mut().cast(),
            num_sge: request.segments.len().try_into().unwrap_or(i32::MAX),
            opcode,
            send_flags: flag(request.signaled, sys::IBV_SEND_SIGNALED)
                | flag(request.inline, sys::IBV_SEND_INLINE)
                | flag(request.fenced, sys::IBV_SEND_FENCE),
            ..Default::default()
        };
        work.__bindgen_anon_1.imm_data = request.immediate.unwrap_or(0).to_be();
        if let Some(remote) = remote {
            (work.wr.rdma.remote_addr, work.wr.rdma.rkey) = (remote.address, remote.key);
        }
        // SAFETY: the call only reads the request, and the caller answers for the memory.
        unsafe {
            let post = (*self.domain.device().context())
                .ops
                .post_send
                .ok_or(Error::os(ACTION, libc::EOPNOTSUPP))?;
            check(
                ACTION,
                post(self.handle.ptr(), &raw mut work, &mut ptr::null_mut()),
            )
        }
    }

    /// Posts a buffer for the peer's next message. A full queue gives `ENOMEM`.
    ///
    /// # Safety
    /// The segments belong to the device until the receive completes, or the queue pair is dropped.
    #[inline]
    pub unsafe fn post_receive(&self, id: u64, segments: &[Segment]) -> Result<()> {
        const ACTION: &str = "post a receive";
        let mut work = sys::ibv_recv_wr {
            wr_id: id,
            next: ptr::null_mut(),
            sg_list: segments.as_ptr().cast_mut().cast(),
            num_sge: segments.len().try_into().unwrap_or(i32::MAX),
        };
        // SAFETY: the call only reads the request, and the caller answers for the memory.
        unsafe {
            let post = (*self.domain.device().context())
                .ops
                .post_recv
                .ok_or(Error::os(ACTION, libc::EOPNOTSUPP))?;
            check(
                ACTION,
                post(self.handle.ptr(), &raw mut work, &mut ptr::null_mut()),
            )
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if let Some(id) = self.id.as_ref().filter(|_| self.handle.is_ours()) {
            // SAFETY: this is the queue pair that was attached, and it is not used again.
            unsafe { id.detach() };
        }
    }
}
