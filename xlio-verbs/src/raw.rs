//! Raw Ethernet queues and the rules that steer frames to them. All need CAP_NET_RAW.
//!
//! These only own the queues. [`mlx5`](crate::mlx5) gives their memory, to post and poll directly.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crate::error::check;
use crate::handle::Handle;
use crate::reliable::{modify, state};
use crate::sys::{self, operation};
use crate::{CompletionQueue, Device, Error, ProtectionDomain, Result};

/// A raw-packet queue pair that only sends.
#[derive(Debug)]
pub struct SendQueue {
    pub(crate) handle: Handle<sys::ibv_qp>,
    port: u8,
    _completions: CompletionQueue,
    pub(crate) domain: ProtectionDomain,
}

/// The sizes of a [`SendQueue`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SendLimits {
    /// How many of the largest requests it holds.
    pub requests: u32,
    /// Segments in one request.
    pub segments: u32,
    /// Bytes copied into one request.
    pub inline: u32,
    /// The longest headers of a frame that is cut into TCP segments, or 0 for no such frames.
    pub tso_header: u16,
}

impl SendQueue {
    /// A queue that is ready to send through `port`.
    pub fn new(
        domain: &ProtectionDomain,
        port: u8,
        completions: &CompletionQueue,
        limits: SendLimits,
    ) -> Result<Self> {
        domain.device().expect(completions.device())?;
        let tso = if limits.tso_header > 0 {
            sys::IBV_QP_INIT_ATTR_MAX_TSO_HEADER
        } else {
            0
        };
        let wanted = sys::ibv_qp_init_attr_ex {
            send_cq: completions.ptr(),
            recv_cq: completions.ptr(),
            cap: sys::ibv_qp_cap {
                max_send_wr: limits.requests,
                max_send_sge: limits.segments,
                max_inline_data: limits.inline,
                ..Default::default()
            },
            comp_mask: tso,
            max_tso_header: limits.tso_header,
            ..Default::default()
        };
        let queue = Self {
            // SAFETY: the completion queue and the domain are dropped after the handle.
            handle: unsafe { create(domain, wanted)? },
            port,
            _completions: completions.clone(),
            domain: domain.clone(),
        };
        queue.start()?;
        Ok(queue)
    }

    /// Its number on the device.
    pub fn number(&self) -> u32 {
        // SAFETY: the queue is alive.
        unsafe { (*self.handle.ptr()).qp_num }
    }

    /// Empties it, also after an error. The device then reads nothing that was posted.
    pub fn reset(&self) -> Result<()> {
        let (mut now, mut shape) = Default::default();
        // SAFETY: the query fills both structures, and then only the state changes.
        unsafe {
            // The kernel tells the firmware which state it believes the queue to be in, and only a query
            // makes it learn of an error.
            (sys::verbs()?.ibv_query_qp)(
                self.handle.ptr(),
                &raw mut now,
                sys::IBV_QP_STATE as i32,
                &raw mut shape,
            );
            modify(self.handle.ptr(), state(sys::IBV_QPS_RESET), 0)
        }
    }

    /// Makes it ready again after [`Self::reset`], with its counters at zero.
    pub fn start(&self) -> Result<()> {
        let init = sys::ibv_qp_attr {
            port_num: self.port,
            ..state(sys::IBV_QPS_INIT)
        };
        // SAFETY: the masks name what is filled in.
        unsafe {
            modify(self.handle.ptr(), init, sys::IBV_QP_PORT)?;
            modify(self.handle.ptr(), state(sys::IBV_QPS_RTR), 0)?;
            modify(self.handle.ptr(), state(sys::IBV_QPS_RTS), 0)
        }
    }

    /// Has the device pace it at `kbps` kbit/s, or with 0 not at all.
    pub fn pace(&self, kbps: u32) -> Result<()> {
        let mut rate = sys::ibv_qp_rate_limit_attr {
            rate_limit: kbps,
            ..Default::default()
        };
        // SAFETY: the queue is alive, and the call only reads the structure.
        let status = unsafe {
            operation!(self.domain.device().context(), modify_qp_rate_limit)?(
                self.handle.ptr(),
                &raw mut rate,
            )
        };
        check("pace the send queue", status)
    }
}

/// # Safety
/// `domain` and what `wanted` names outlive the handle.
unsafe fn create(
    domain: &ProtectionDomain,
    mut wanted: sys::ibv_qp_init_attr_ex,
) -> Result<Handle<sys::ibv_qp>> {
    (wanted.qp_type, wanted.pd) = (sys::IBV_QPT_RAW_PACKET, domain.ptr());
    wanted.comp_mask |= sys::IBV_QP_INIT_ATTR_PD;
    let (context, destroy) = (domain.device().context(), sys::verbs()?.ibv_destroy_qp);
    // SAFETY: passed on to the caller.
    unsafe {
        Handle::new(
            "make a raw-packet queue pair",
            operation!(context, create_qp_ex)?(context, &raw mut wanted),
            destroy,
        )
    }
}

/// A receive queue. Frames reach it through a [`Receiver`]. Clones share it.
#[derive(Clone, Debug)]
pub struct WorkQueue(Arc<(Handle<sys::ibv_wq>, CompletionQueue, ProtectionDomain)>);

impl WorkQueue {
    /// A queue that is ready for at least `requests` buffers of one segment.
    pub fn new(
        domain: &ProtectionDomain,
        completions: &CompletionQueue,
        requests: u32,
    ) -> Result<Self> {
        let context = domain.device().context();
        // SAFETY: the call makes the queue that it is asked for.
        unsafe {
            let create = operation!(context, create_wq)?;
            Self::made_by(domain, completions, requests, |wanted| {
                create(context, wanted)
            })
        }
    }

    /// # Safety
    /// `create` returns null or a new queue as described by its argument.
    pub(crate) unsafe fn made_by(
        domain: &ProtectionDomain,
        completions: &CompletionQueue,
        requests: u32,
        create: impl FnOnce(&mut sys::ibv_wq_init_attr) -> *mut sys::ibv_wq,
    ) -> Result<Self> {
        domain.device().expect(completions.device())?;
        let mut wanted = sys::ibv_wq_init_attr {
            wq_type: sys::IBV_WQT_RQ,
            max_wr: requests,
            max_sge: 1,
            pd: domain.ptr(),
            cq: completions.ptr(),
            ..Default::default()
        };
        // SAFETY: the completion queue and the domain are dropped after the handle.
        let handle = unsafe {
            let destroy = operation!(domain.device().context(), destroy_wq)?;
            Handle::new("make a receive queue", create(&mut wanted), destroy)?
        };
        let queue = Self(Arc::new((handle, completions.clone(), domain.clone())));
        queue.start()?;
        Ok(queue)
    }

    pub(crate) fn ptr(&self) -> *mut sys::ibv_wq {
        self.0.0.ptr()
    }

    pub(crate) fn domain(&self) -> &ProtectionDomain {
        &self.0.2
    }

    fn change(&self, from: Option<sys::ibv_wq_state>, wq_state: sys::ibv_wq_state) -> Result<()> {
        let mut change = sys::ibv_wq_attr {
            attr_mask: sys::IBV_WQ_ATTR_STATE,
            wq_state,
            ..Default::default()
        };
        if let Some(state) = from {
            change.attr_mask |= sys::IBV_WQ_ATTR_CURR_STATE;
            change.curr_wq_state = state;
        }
        // SAFETY: the queue is alive, and the call only reads the structure.
        let status = unsafe {
            operation!(self.domain().device().context(), modify_wq)?(self.ptr(), &raw mut change)
        };
        check("change the receive queue's state", status)
    }

    /// Empties it after an error completion. The device then writes to nothing that was posted.
    pub fn reset(&self) -> Result<()> {
        // The kernel does not notice that the device changed the state, and must be told.
        self.change(Some(sys::IBV_WQS_ERR), sys::IBV_WQS_RESET)
    }

    /// Makes it ready again after [`Self::reset`], with its counters at zero.
    pub fn start(&self) -> Result<()> {
        self.change(None, sys::IBV_WQS_RDY)
    }
}

/// A raw-packet queue pair that hands the frames of its [`FlowRule`]s to work queues. Clones share it.
#[derive(Clone, Debug)]
pub struct Receiver(
    Arc<(
        Handle<sys::ibv_qp>,
        Handle<sys::ibv_rwq_ind_table>,
        Vec<WorkQueue>,
    )>,
);

impl Receiver {
    /// A receiver for one queue.
    pub fn new(queue: &WorkQueue) -> Result<Self> {
        // The kernel insists on a function and a key, even with no field to hash.
        Self::with_fields(queue, [0; _], 0)
    }

    /// The same, for one family and transport, whose completions have the Toeplitz hash of each
    /// frame's addresses and ports.
    pub fn hashing(queue: &WorkQueue, key: [u8; 40], ipv6: bool, tcp: bool) -> Result<Self> {
        let addresses = if ipv6 {
            sys::IBV_RX_HASH_SRC_IPV6 | sys::IBV_RX_HASH_DST_IPV6
        } else {
            sys::IBV_RX_HASH_SRC_IPV4 | sys::IBV_RX_HASH_DST_IPV4
        };
        let ports = if tcp {
            sys::IBV_RX_HASH_SRC_PORT_TCP | sys::IBV_RX_HASH_DST_PORT_TCP
        } else {
            sys::IBV_RX_HASH_SRC_PORT_UDP | sys::IBV_RX_HASH_DST_PORT_UDP
        };
        Self::with_fields(queue, key, addresses | ports)
    }

    /// The kernel's name for its queue pair, for [`uverbs::create_flow`](crate::uverbs::create_flow).
    pub fn handle(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { (*self.0.0.ptr()).handle }
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        self.0.2[0].domain().device()
    }

    fn with_fields(queue: &WorkQueue, mut key: [u8; 40], fields: u32) -> Result<Self> {
        let (domain, mut table) = (queue.domain(), [queue.ptr()]);
        let context = domain.device().context();
        let mut wanted = sys::ibv_rwq_ind_table_init_attr {
            ind_tbl: table.as_mut_ptr(),
            ..Default::default()
        };
        // SAFETY: the calls copy the table and the key. The queue pair is dropped first, then the
        // table, then the queue with its domain.
        unsafe {
            let destroy = operation!(context, destroy_rwq_ind_table)?;
            let table = operation!(context, create_rwq_ind_table)?(context, &raw mut wanted);
            let table = Handle::new("make an indirection table", table, destroy)?;
            let wanted = sys::ibv_qp_init_attr_ex {
                comp_mask: sys::IBV_QP_INIT_ATTR_IND_TABLE | sys::IBV_QP_INIT_ATTR_RX_HASH,
                rwq_ind_tbl: table.ptr(),
                rx_hash_conf: sys::ibv_rx_hash_conf {
                    rx_hash_function: sys::IBV_RX_HASH_FUNC_TOEPLITZ as u8,
                    rx_hash_key_len: key.len() as u8,
                    rx_hash_key: key.as_mut_ptr(),
                    rx_hash_fields_mask: fields.into(),
                },
                ..Default::default()
            };
            Ok(Self(Arc::new((
                create(domain, wanted)?,
                table,
                vec![queue.clone()],
            ))))
        }
    }
}

/// Which of the packets to an address a [`FlowRule`] takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Packets {
    /// TCP to this port.
    Tcp(u16),
    /// UDP to this port. Only a datagram's first fragment has one.
    Udp(u16),
    /// ICMP or ICMPv6.
    Icmp,
    /// All of them.
    All,
}

/// The frames that a [`FlowRule`] takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Match {
    /// The destination's Ethernet address.
    pub mac: [u8; 6],
    /// The 802.1Q VLAN, or `None` for any or none. No rule can name an 802.1ad one.
    pub vlan: Option<u16>,
    /// The destination's IP address.
    pub local: IpAddr,
    /// Which of its packets.
    pub packets: Packets,
    /// The source, of the same family, or `None` for any.
    pub remote: Option<SocketAddr>,
    /// Lower wins. Up to 7.
    pub priority: u16,
    /// Comes back in each frame's completion. Up to 24 bits, and 0 for none. Linux makes the tag of
    /// a shared rule the `skb->mark` of its own copy.
    pub tag: u32,
    /// The frames also go on to later rules, and to the kernel.
    pub shared: bool,
}

impl Match {
    /// Takes these packets from the kernel.
    pub fn new(mac: [u8; 6], local: IpAddr, packets: Packets) -> Self {
        Self {
            mac,
            vlan: None,
            local,
            packets,
            remote: None,
            priority: 0,
            tag: 0,
            shared: false,
        }
    }
}

/// Steers frames to a [`Receiver`] until it is dropped.
#[derive(Debug)]
pub struct FlowRule {
    _handle: Handle<sys::ibv_flow>,
    _receiver: Receiver,
}

/// `ibv_flow_attr` and its specifications, back to back. Every size is a multiple of four.
struct Specifications {
    words: [u32; 48],
    len: usize,
    count: u8,
}

impl Specifications {
    /// Appends a zeroed structure, to be filled in place so that its padding stays zero.
    fn add<T>(&mut self) -> &mut T {
        const { assert!(align_of::<T>() <= 4 && size_of::<T>().is_multiple_of(4)) };
        let words = &mut self.words[self.len / 4..][..size_of::<T>() / 4];
        (self.len, self.count) = (self.len + size_of::<T>(), self.count + 1);
        // SAFETY: size and alignment fit, and the structures of this file consist of integers.
        unsafe { &mut *words.as_mut_ptr().cast() }
    }
}

impl FlowRule {
    /// Installs a rule on `port`. That takes the firmware far longer than a system call.
    pub fn new(receiver: &Receiver, port: u8, what: &Match) -> Result<Self> {
        const ACTION: &str = "make a steering rule";
        let mut all = Specifications {
            words: [0; _],
            len: size_of::<sys::ibv_flow_attr>(),
            count: 0,
        };
        macro_rules! add {
            ($structure:ident, $kind:expr) => {{
                let added = all.add::<sys::$structure>();
                (added.type_, added.size) = ($kind, size_of::<sys::$structure>() as u16);
                added
            }};
        }

        let link = add!(ibv_flow_spec_eth, sys::IBV_FLOW_SPEC_ETH);
        (link.val.dst_mac, link.mask.dst_mac) = (what.mac, [0xff; 6]);
        let ether_type: u16 = if what.local.is_ipv4() { 0x0800 } else { 0x86dd };
        (link.val.ether_type, link.mask.ether_type) = (ether_type.to_be(), !0);
        if let Some(vlan) = what.vlan {
            (link.val.vlan_tag, link.mask.vlan_tag) = (vlan.to_be(), 0x0fff_u16.to_be());
        }
        let icmp = what.packets == Packets::Icmp;
        match (what.local, what.remote.map(|remote| remote.ip())) {
            (IpAddr::V4(local), remote @ (None | Some(IpAddr::V4(_)))) => {
                let ip = add!(ibv_flow_spec_ipv4_ext, sys::IBV_FLOW_SPEC_IPV4_EXT);
                if icmp {
                    (ip.val.proto, ip.mask.proto) = (libc::IPPROTO_ICMP as u8, !0);
                }
                (ip.val.dst_ip, ip.mask.dst_ip) = (local.to_bits().to_be(), !0);
                if let Some(IpAddr::V4(remote)) = remote {
                    (ip.val.src_ip, ip.mask.src_ip) = (remote.to_bits().to_be(), !0);
                }
            }
            (IpAddr::V6(local), remote @ (None | Some(IpAddr::V6(_)))) => {
                let ip = add!(ibv_flow_spec_ipv6, sys::IBV_FLOW_SPEC_IPV6);
                if icmp {
                    (ip.val.next_hdr, ip.mask.next_hdr) = (libc::IPPROTO_ICMPV6 as u8, !0);
                }
                (ip.val.dst_ip, ip.mask.dst_ip) = (local.octets(), [0xff; 16]);
                if let Some(IpAddr::V6(remote)) = remote {
                    (ip.val.src_ip, ip.mask.src_ip) = (remote.octets(), [0xff; 16]);
                }
            }
            _ => return Err(Error::os(ACTION, libc::EAFNOSUPPORT)),
        }
        let transport = match what.packets {
            Packets::Tcp(port) => Some((sys::IBV_FLOW_SPEC_TCP, port)),
            Packets::Udp(port) => Some((sys::IBV_FLOW_SPEC_UDP, port)),
            Packets::Icmp | Packets::All => None,
        };
        if let Some((kind, port)) = transport {
            let ports = add!(ibv_flow_spec_tcp_udp, kind);
            (ports.val.dst_port, ports.mask.dst_port) = (port.to_be(), !0);
            if let Some(remote) = what.remote {
                (ports.val.src_port, ports.mask.src_port) = (remote.port().to_be(), !0);
            }
        }
        if what.tag != 0 {
            add!(ibv_flow_spec_action_tag, sys::IBV_FLOW_SPEC_ACTION_TAG).tag_id = what.tag;
        }

        let (size, count) = (std::mem::take(&mut all.len) as u16, all.count);
        let head = all.add::<sys::ibv_flow_attr>();
        (head.size, head.num_of_specs, head.port, head.priority) =
            (size, count, port, what.priority);
        head.flags = if what.shared {
            sys::IBV_FLOW_ATTR_FLAGS_DONT_TRAP
        } else {
            0
        };
        let context = receiver.device().context();
        // SAFETY: the call reads `size` bytes, and the receiver is dropped after the handle.
        let handle = unsafe {
            let destroy = operation!(context, ibv_destroy_flow)?;
            let rule = operation!(context, ibv_create_flow)?(
                receiver.0.0.ptr(),
                all.words.as_mut_ptr().cast(),
            );
            Handle::new(ACTION, rule, destroy)?
        };
        Ok(Self {
            _handle: handle,
            _receiver: receiver.clone(),
        })
    }
}
