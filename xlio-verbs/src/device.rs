//! Finding and opening devices.

use std::ops::RangeInclusive;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Once};

use crate::error::check;
use crate::handle::{Handle, raise, set_nonblocking};
use crate::sys::{self, Verbs, operation};
use crate::{Error, Result};

/// An open RDMA device. Clones share it.
#[derive(Clone, Debug)]
pub struct Device(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    context: Handle<sys::ibv_context>,
    name: String,
    attributes: Attributes,
    failures: AtomicU32,
    is_lost: AtomicBool,
}

/// What a device is and can do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attributes {
    /// The firmware's version.
    pub firmware: String,
    /// The PCI device number.
    pub part: u32,
    /// How many ports it has. They count from 1.
    pub ports: u8,
    /// Most requests in one queue.
    pub max_requests: u32,
    /// Most segments in one request.
    pub max_segments: u32,
    /// Most entries in a completion queue.
    pub max_completions: u32,
    /// Most RDMA reads under way on one queue pair, in either direction.
    pub max_reads: u8,
    /// Whether raw-packet queues compute and verify checksums.
    pub checksums: bool,
    /// Most payload that a raw-packet queue cuts into TCP segments, or 0.
    pub max_tso: u32,
    /// The rates that a raw-packet queue can be paced at, in kbit/s.
    pub pacing: Option<RangeInclusive<u32>>,
    /// The most completions and microseconds that an event can be delayed by.
    pub moderation: Option<(u16, u16)>,
    /// The frequency of the clock that stamps completions, or 0.
    pub clock_khz: u64,
}

/// The state of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Whether its link is up.
    pub active: bool,
    /// Whether it is Ethernet rather than InfiniBand.
    pub ethernet: bool,
    /// The payload of one packet of a reliable queue pair.
    pub mtu: u32,
    /// The largest message.
    pub max_message: u32,
    /// Its local identifier, on InfiniBand.
    pub lid: u16,
}

/// Runs `task` on the devices and their names, which are valid only meanwhile.
fn with_list<T>(task: impl FnOnce(Vec<(String, *mut sys::ibv_device)>) -> Result<T>) -> Result<T> {
    let verbs = loaded()?;
    let mut count = 0;
    // SAFETY: the list has `count` entries, and lives until its handle is dropped.
    unsafe {
        let list = (verbs.ibv_get_device_list)(&raw mut count);
        match Handle::plain("list the RDMA devices", list, verbs.ibv_free_device_list) {
            // A kernel without RDMA.
            Err(error) if error.errno() == Some(libc::ENOSYS) => task(Vec::new()),
            Err(error) => Err(error),
            Ok(list) => {
                let devices = (0..count as usize).map(|index| *list.ptr().add(index));
                task(
                    devices
                        .map(|device| (sys::text((verbs.ibv_get_device_name)(device)), device))
                        .collect(),
                )
            }
        }
    }
}

/// libibverbs, ready for a process that forks.
pub(crate) fn loaded() -> Result<&'static Verbs> {
    static FORK: Once = Once::new();
    let verbs = sys::verbs()?;
    // SAFETY: no arguments. Before Linux 5.12 a fork moves pinned pages away from under the device,
    // unless this is called first. It fails only if the program has registered memory already.
    FORK.call_once(|| unsafe {
        if verbs
            .ibv_is_fork_initialized
            .is_none_or(|status| status() == sys::IBV_FORK_DISABLED)
        {
            (verbs.ibv_fork_init)();
        }
    });
    Ok(verbs)
}

impl Device {
    /// The devices' names, such as `mlx5_0`. Empty on a kernel without RDMA.
    pub fn names() -> Result<Vec<String>> {
        with_list(|list| Ok(list.into_iter().map(|(name, _)| name).collect()))
    }

    /// Opens a device by name.
    pub fn open(name: &str) -> Result<Self> {
        Self::open_above(name, 0)
    }

    /// Like [`Self::open`], and moves its descriptors to `min_fd` or above when possible.
    pub fn open_above(name: &str, min_fd: RawFd) -> Result<Self> {
        let verbs = loaded()?;
        with_list(|list| {
            let found = list.into_iter().find(|(other, _)| other == name);
            let (_, device) = found.ok_or(Error::os("find the RDMA device", libc::ENODEV))?;
            // SAFETY: the device is listed, and nobody else knows the new context yet.
            unsafe {
                let context = (verbs.ibv_open_device)(device);
                let context = Handle::new("open the RDMA device", context, verbs.ibv_close_device)?;
                raise(&mut (*context.ptr()).cmd_fd, min_fd);
                raise(&mut (*context.ptr()).async_fd, min_fd);
                Self::from_context(context)
            }
        })
    }

    pub(crate) fn from_context(context: Handle<sys::ibv_context>) -> Result<Self> {
        let verbs = loaded()?;
        let mut all = sys::ibv_device_attr_ex::default();
        // SAFETY: the context is open, and each query writes no more than its structure.
        let (name, firmware) = unsafe {
            set_nonblocking((*context.ptr()).async_fd)?;
            let extended = operation!(context.ptr(), query_device_ex).is_ok_and(|query| {
                query(context.ptr(), ptr::null(), &raw mut all, size_of_val(&all)) == 0
            });
            if !extended {
                check(
                    "query the RDMA device",
                    (verbs.ibv_query_device)(context.ptr(), &raw mut all.orig_attr),
                )?;
            }
            let name = (verbs.ibv_get_device_name)((*context.ptr()).device);
            (sys::text(name), sys::text(all.orig_attr.fw_ver.as_ptr()))
        };
        let is_raw = |types: u32| types & (1 << sys::IBV_QPT_RAW_PACKET) != 0;
        let (base, pacing, moderation) = (all.orig_attr, all.packet_pacing_caps, all.cq_mod_caps);
        let attributes = Attributes {
            firmware,
            part: base.vendor_part_id,
            ports: base.phys_port_cnt,
            max_requests: base.max_qp_wr as u32,
            max_segments: base.max_sge as u32,
            max_completions: base.max_cqe as u32,
            max_reads: base
                .max_qp_rd_atom
                .min(base.max_qp_init_rd_atom)
                .clamp(0, 255) as u8,
            checksums: base.device_cap_flags & sys::IBV_DEVICE_RAW_IP_CSUM != 0,
            max_tso: if is_raw(all.tso_caps.supported_qpts) {
                all.tso_caps.max_tso
            } else {
                0
            },
            pacing: is_raw(pacing.supported_qpts)
                .then_some(pacing.qp_rate_limit_min..=pacing.qp_rate_limit_max),
            moderation: (moderation.max_cq_count > 0)
                .then_some((moderation.max_cq_count, moderation.max_cq_period)),
            clock_khz: all.hca_core_clock,
        };
        Ok(Self(Arc::new(Inner {
            context,
            name,
            attributes,
            failures: AtomicU32::new(0),
            is_lost: AtomicBool::new(false),
        })))
    }

    #[inline]
    pub(crate) fn context(&self) -> *mut sys::ibv_context {
        self.0.context.ptr()
    }

    /// The interrupt vector for a new completion queue. Queues take them in turn, and processes
    /// start at different ones, so that no one CPU takes everybody's interrupts.
    pub(crate) fn next_vector(&self) -> u32 {
        static QUEUES: AtomicU32 = AtomicU32::new(0);
        // SAFETY: the context is open.
        let vectors = unsafe { (*self.context()).num_comp_vectors }.max(1) as u32;
        std::process::id().wrapping_add(QUEUES.fetch_add(1, Relaxed)) % vectors
    }

    /// Refuses objects that were made on another device.
    pub(crate) fn expect(&self, other: &Self) -> Result<()> {
        match self == other {
            true => Ok(()),
            false => Err(Error::os("combine objects of two devices", libc::EINVAL)),
        }
    }

    /// The kernel's name for it.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// What it is and can do.
    pub fn attributes(&self) -> &Attributes {
        &self.0.attributes
    }

    /// The state of a port now.
    pub fn port(&self, port: u8) -> Result<Port> {
        let mut state = sys::ibv_port_attr::default();
        // SAFETY: the call fills the front of the structure.
        let status = unsafe {
            (sys::verbs()?.ibv_query_port)(self.context(), port, (&raw mut state).cast())
        };
        check("query the port", status)?;
        Ok(Port {
            active: state.state == sys::IBV_PORT_ACTIVE,
            ethernet: u32::from(state.link_layer) == sys::IBV_LINK_LAYER_ETHERNET,
            mtu: 128 << state.active_mtu.min(sys::IBV_MTU_4096),
            max_message: state.max_msg_sz,
            lid: state.lid,
        })
    }

    /// An entry of a port's table of global identifiers. On Ethernet it is an IPv6 address.
    pub fn gid(&self, port: u8, index: u8) -> Result<[u8; 16]> {
        let mut gid = sys::ibv_gid::default();
        // SAFETY: the call fills the union, and any bytes make an array.
        unsafe {
            let status =
                (sys::verbs()?.ibv_query_gid)(self.context(), port, index.into(), &raw mut gid);
            check("query the port's address", status).map(|()| gid.raw)
        }
    }

    /// The device's free-running clock, in its own ticks. Linux maps the clock of an mlx5 adapter
    /// only where pages have 4 KiB.
    pub fn ticks(&self) -> Result<u64> {
        let mut values = sys::ibv_values_ex {
            comp_mask: sys::IBV_VALUES_MASK_RAW_CLOCK,
            ..Default::default()
        };
        // SAFETY: the context is open, and the call fills the structure.
        let status = unsafe {
            operation!(self.context(), query_rt_values)?(self.context(), &raw mut values)
        };
        check("read the device's clock", status)?;
        Ok(values.raw_clock.tv_sec as u64 * 1_000_000_000 + values.raw_clock.tv_nsec as u64)
    }

    /// Whether the device or one of its completion queues will never work again.
    pub fn has_failed(&self) -> bool {
        self.failures() > 0
    }

    /// Takes the waiting asynchronous events, and says how many such failures there have been.
    pub fn failures(&self) -> u32 {
        let Ok(verbs) = sys::verbs() else { return 1 };
        let mut event = sys::ibv_async_event::default();
        // SAFETY: the descriptor does not block, and each event is acknowledged once.
        unsafe {
            while (verbs.ibv_get_async_event)(self.context(), &raw mut event) == 0 {
                let is_fatal = event.event_type == sys::IBV_EVENT_DEVICE_FATAL;
                let is_failure = is_fatal || event.event_type == sys::IBV_EVENT_CQ_ERR;
                self.0.is_lost.fetch_or(is_fatal, Relaxed);
                self.0.failures.fetch_add(is_failure.into(), Relaxed);
                (verbs.ibv_ack_async_event)(&raw mut event);
            }
        }
        self.0.failures.load(Relaxed)
    }

    /// Whether it has to be opened again.
    pub(crate) fn is_lost(&self) -> bool {
        self.has_failed() && self.0.is_lost.load(Relaxed)
    }

    /// The descriptors that it holds, both close-on-exec: for commands, and for events.
    pub fn descriptors(&self) -> [RawFd; 2] {
        // SAFETY: the context is open, and these no longer change.
        unsafe { [(*self.context()).cmd_fd, (*self.context()).async_fd] }
    }
}

/// Whether both are the same opening of a device, so that their objects work together.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.context() == other.context()
    }
}

impl Eq for Device {}
