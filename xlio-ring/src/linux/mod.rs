//! Rings on Linux interfaces, and the choice among them.

mod absent;
mod error;
mod interface;
#[cfg(feature = "mlx5")]
pub(crate) mod mlx5;
mod mlx5_options;
mod packet;
mod queue_depth;
mod steering;
mod sys;
#[cfg(feature = "xdp")]
mod xdp;
mod xdp_mode;

use std::ffi::c_void;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, io};

use crate::{Capabilities, Flow, FlowRules, Pool, Ring, RingStats, RxPiece, TxError, TxFrame};
#[cfg(not(feature = "mlx5"))]
pub use absent::mlx5::{ForeignRule, RuleMaker};
#[cfg(not(feature = "xdp"))]
pub use absent::xdp::XdpAttachment;
pub use error::OpenError;
use interface::Interface;
#[cfg(feature = "mlx5")]
pub use mlx5::{ForeignRule, RuleMaker};
pub use mlx5_options::{Mlx5Options, Moderation, Strides, Timestamps};
use packet::{PacketRing, Sockets};
pub use steering::Steering;
#[cfg(feature = "xdp")]
pub use steering::attachment::XdpAttachment;
pub use steering::strays::{Stray, StrayFilter};
pub use xdp_mode::XdpMode;

/// A way to reach an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Backend {
    /// A mapped AF_PACKET ring. Any number of processes can have one.
    Packet,
    /// AF_XDP sockets on all queues. One process can have them.
    Xdp,
    /// Queues of its own on an NVIDIA adapter. Any number of processes can have them.
    Mlx5,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Packet => "packet",
            Self::Xdp => "xdp",
            Self::Mlx5 => "mlx5",
        })
    }
}

/// Which ring to open.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RingOptions {
    /// The interface, in the calling thread's network namespace.
    pub ifindex: u32,
    /// `None` takes `mlx5` on an NVIDIA adapter, and otherwise `packet`. It never takes `xdp`, which
    /// may reset the link and changes how the host's other traffic is received.
    pub backend: Option<Backend>,
    /// The limit of the ring's [`Pool`]. Default 256 MiB, of which only what is used costs memory.
    pub pool_limit: usize,
    /// Buffers in the receive queue of `packet` and `mlx5`: rounded up to a power of two, and to between
    /// 4 and 32 MiB of them.
    pub rx_buffers: u32,
    /// Asks for transparent huge pages for the pool of `packet` and `mlx5`, which then gives no memory
    /// back, and for the receive buffers of `mlx5`.
    pub huge_pages: bool,
    /// The ring's descriptors move to this number or above, when possible. All are close-on-exec.
    pub min_fd: RawFd,
    /// What only `mlx5` heeds.
    pub mlx5: Mlx5Options,
    /// An earlier `xdp` ring's, which the new one takes over without resetting the link.
    pub xdp_attachment: Option<XdpAttachment>,
    /// A new, non-blocking AF_PACKET socket for `packet` or generic `xdp` to receive on, which serves
    /// one ring only. Another thread may have begun to [prepare](AnyRing::prepare_receive_socket) it.
    pub receive_socket: Option<Arc<OwnedFd>>,
}

impl RingOptions {
    /// The defaults for an interface.
    pub fn new(ifindex: u32) -> Self {
        Self {
            ifindex,
            backend: None,
            pool_limit: 256 << 20,
            rx_buffers: 0,
            huge_pages: false,
            min_fd: 0,
            mlx5: Mlx5Options::default(),
            xdp_attachment: None,
            receive_socket: None,
        }
    }
}

/// A ring on its way to another process. Pass the descriptors in order.
#[derive(Debug)]
pub struct RingParts {
    /// At most [`Self::MAX_DESCRIPTORS`].
    pub descriptors: Vec<OwnedFd>,
    /// At most 64 opaque bytes.
    pub description: Vec<u8>,
}

impl RingParts {
    /// What one `SCM_RIGHTS` message holds.
    pub const MAX_DESCRIPTORS: usize = 253;
}

#[allow(clippy::large_enum_variant, reason = "rings are few and hot")]
#[repr(u8)]
enum Inner {
    // Dispatch tests for the first variant first. `mlx5` makes no system call, so a branch counts.
    #[cfg(feature = "mlx5")]
    Mlx5(mlx5::Mlx5Ring),
    Packet(PacketRing),
    #[cfg(feature = "xdp")]
    Xdp(xdp::XdpRing),
}

// Only quick tests may be inlined into the arms of `receive` and `transmit`: one arm that needs many
// registers has them saved for all.
macro_rules! dispatch {
    ($inner:expr, $ring:ident => $call:expr) => {
        match $inner {
            Inner::Packet($ring) => $call,
            #[cfg(feature = "xdp")]
            Inner::Xdp($ring) => $call,
            #[cfg(feature = "mlx5")]
            Inner::Mlx5($ring) => $call,
        }
    };
}

/// A ring of any [`Backend`], with static dispatch.
///
/// A forked child inherits none of its memory. There, `mem::forget` the ring and close its
/// [descriptors](Self::descriptors); the parent is not affected.
pub struct AnyRing(Inner);

impl AnyRing {
    /// Opens a ring. It receives nothing until a flow is [steered](Ring::steer).
    pub fn open(options: &RingOptions) -> Result<Self, OpenError> {
        let interface = Interface::find(options.ifindex)?;
        #[cfg(feature = "mlx5")]
        if matches!(options.backend, None | Some(Backend::Mlx5)) {
            match mlx5::Mlx5Ring::open(&interface, options) {
                Err(OpenError::NoAdapter) if options.backend.is_none() => {}
                Err(error) if options.backend.is_none() && !matches!(error, OpenError::Forking) => {
                    tracing::warn!("mlx5 did not open, so another back end is tried: {error}");
                }
                result => return result.map(|ring| Self(Inner::Mlx5(ring))),
            }
        }
        match options.backend {
            #[cfg(not(feature = "mlx5"))]
            Some(Backend::Mlx5) => return Err(OpenError::Unsupported("mlx5 in this build")),
            #[cfg(feature = "xdp")]
            Some(Backend::Xdp) => {
                return xdp::XdpRing::open(&interface, options).map(|ring| Self(Inner::Xdp(ring)));
            }
            #[cfg(not(feature = "xdp"))]
            Some(Backend::Xdp) => return Err(OpenError::Unsupported("xdp in this build")),
            #[cfg(feature = "mlx5")]
            Some(Backend::Mlx5) => {}
            Some(Backend::Packet) | None => {}
        }
        let (sockets, steering) = Sockets::open(&interface, options)?;
        PacketRing::new(sockets, Some(steering), options).map(|ring| Self(Inner::Packet(ring)))
    }

    /// Takes the slowest step of opening, in which Linux waits for an RCU grace period, for a
    /// [`RingOptions::receive_socket`] with these `rx_buffers`. It opens no descriptor and attaches
    /// nothing to an interface. [`open`](Self::open) may run meanwhile, and repeats it after a failure.
    pub fn prepare_receive_socket(socket: BorrowedFd<'_>, rx_buffers: u32) {
        let slots = packet::receiver::Receiver::slots_for(rx_buffers);
        let _ =
            sys::Fd::with_borrowed(socket, |it| packet::receiver::Receiver::allocate(it, slots));
    }

    /// Opens a ring for a process without privileges, and keeps the choice of flows here.
    ///
    /// It is `packet` unless `xdp` is named, and never zero-copy: that would give the process all
    /// of the interface's frames.
    pub fn open_split(options: &RingOptions) -> Result<(RingParts, Steering), OpenError> {
        let interface = Interface::find(options.ifindex)?;
        match options.backend {
            #[cfg(feature = "xdp")]
            Some(Backend::Xdp) => return xdp::XdpRing::open_split(&interface, options),
            #[cfg(not(feature = "xdp"))]
            Some(Backend::Xdp) => return Err(OpenError::Unsupported("xdp in this build")),
            Some(Backend::Mlx5 | Backend::Packet) | None => {}
        }
        let (sockets, steering) = Sockets::open(&interface, options)?;
        Ok((sockets.into_parts(), steering))
    }

    /// Assembles what [`Self::open_split`] made, with the pool and `min_fd` of `options`.
    ///
    /// Needs no privilege. The ring's `steer` and `unsteer` give [`io::ErrorKind::Unsupported`].
    ///
    /// # Safety
    /// `parts` are those of one call of `open_split`, and nothing else uses their descriptors. The ring
    /// maps their memory, and relies on being the only one that takes frames from it.
    pub unsafe fn from_parts(parts: RingParts, options: &RingOptions) -> Result<Self, OpenError> {
        #[cfg(feature = "xdp")]
        if parts.description.starts_with(xdp::parts::FORMAT) {
            return xdp::XdpRing::from_parts(parts, options).map(|ring| Self(Inner::Xdp(ring)));
        }
        let sockets = Sockets::from_parts(parts, options.min_fd)?;
        PacketRing::new(sockets, None, options).map(|ring| Self(Inner::Packet(ring)))
    }

    /// The back end that was opened.
    pub fn backend(&self) -> Backend {
        match self.0 {
            Inner::Packet(_) => Backend::Packet,
            #[cfg(feature = "xdp")]
            Inner::Xdp(_) => Backend::Xdp,
            #[cfg(feature = "mlx5")]
            Inner::Mlx5(_) => Backend::Mlx5,
        }
    }

    /// How frames reach it, if it is `xdp`.
    pub fn xdp_mode(&self) -> Option<XdpMode> {
        match &self.0 {
            #[cfg(feature = "xdp")]
            Inner::Xdp(ring) => Some(ring.mode),
            _ => None,
        }
    }

    /// What [the next ring](RingOptions::xdp_attachment) needs to take over this one's program, if
    /// detaching that may reset the link. Drop this ring before opening the next.
    pub fn xdp_attachment(&self) -> Option<XdpAttachment> {
        match &self.0 {
            #[cfg(feature = "xdp")]
            Inner::Xdp(ring) => ring.attachment(),
            _ => None,
        }
    }

    /// The BPF map of its flows, if it steers itself by one. See [`Steering::remove_from_map`].
    pub fn flow_map(&self) -> Option<BorrowedFd<'_>> {
        match &self.0 {
            Inner::Packet(ring) => ring.steering()?.map(),
            #[cfg(feature = "xdp")]
            Inner::Xdp(ring) => ring.steering()?.map(),
            #[cfg(feature = "mlx5")]
            Inner::Mlx5(_) => None,
        }
    }

    /// Every descriptor that the ring holds. Constant for its life.
    pub fn descriptors(&self) -> Vec<RawFd> {
        dispatch!(&self.0, ring => ring.descriptors())
    }

    /// How many numbers from `min_fd` on [`Self::open`] may need at once, on a bond of up to four adapters.
    pub fn descriptors_to_open(options: &RingOptions) -> usize {
        match options.backend {
            Some(Backend::Packet) => 10,
            #[cfg(feature = "xdp")]
            Some(Backend::Xdp) => {
                15 + Interface::find(options.ifindex).map_or(0, |it| xdp::setup::max_queues(&it))
            }
            _ => 16,
        }
    }

    /// Whether `xdp` is always generic on this interface, so that closing it never resets the link.
    #[cfg_attr(not(feature = "xdp"), expect(unused_variables))]
    pub fn has_only_generic_xdp(ifindex: u32) -> bool {
        #[cfg(feature = "xdp")]
        return Interface::find(ifindex).is_ok_and(|it| !xdp::setup::suits_native_mode(&it));
        #[cfg(not(feature = "xdp"))]
        false
    }

    /// The interfaces that `mlx5` serves: NVIDIA adapters' own, their VLANs, and their bonds in place
    /// of those bonds' members. Without RDMA devices this costs one system call.
    pub fn mlx5_interfaces() -> Vec<String> {
        #[cfg(feature = "mlx5")]
        return xlio_verbs::topology::mlx5_interfaces();
        #[cfg(not(feature = "mlx5"))]
        Vec::new()
    }

    /// For a caller whose fork handler waits for the threads that use rings: see
    /// `xlio_verbs::fork`. While another thread forks, opening then gives
    /// [`Forking`](OpenError::Forking), and steering and registering `WouldBlock`.
    pub fn guard_forks() {
        #[cfg(feature = "mlx5")]
        xlio_verbs::fork::guard();
    }

    /// Runs `task` unless such a [guarded](Self::guard_forks) fork is under way, and holds off any new
    /// one. A ring that `task` opens or drops is then opened or closed wholly by the calling thread.
    pub fn between_forks<T>(task: impl FnOnce() -> T) -> Option<T> {
        #[cfg(feature = "mlx5")]
        let _permit = xlio_verbs::fork::Permit::take()?;
        Some(task())
    }
}

impl fmt::Debug for AnyRing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AnyRing").field(&self.backend()).finish()
    }
}

impl Ring for AnyRing {
    #[inline]
    fn capabilities(&self) -> Capabilities {
        dispatch!(&self.0, ring => ring.capabilities())
    }

    #[inline]
    fn pool(&self) -> &Pool {
        dispatch!(&self.0, ring => ring.pool())
    }

    #[inline]
    fn pool_mut(&mut self) -> &mut Pool {
        dispatch!(&mut self.0, ring => ring.pool_mut())
    }

    #[inline]
    fn receive(&mut self, batch: &mut Vec<RxPiece>) {
        dispatch!(&mut self.0, ring => ring.receive(batch))
    }

    #[inline]
    fn transmit(&mut self, frame: &TxFrame<'_>) -> Result<(), TxError> {
        dispatch!(&mut self.0, ring => ring.transmit(frame))
    }

    #[inline]
    fn flush(&mut self) {
        dispatch!(&mut self.0, ring => ring.flush())
    }

    fn steer(&mut self, flow: &Flow) -> io::Result<()> {
        dispatch!(&mut self.0, ring => ring.steer(flow))
    }

    fn unsteer(&mut self, flow: &Flow) -> io::Result<()> {
        dispatch!(&mut self.0, ring => ring.unsteer(flow))
    }

    fn finish_unsteering(&mut self, flow: &Flow) {
        dispatch!(&mut self.0, ring => ring.finish_unsteering(flow))
    }

    fn wait_for_frames(&mut self) {
        dispatch!(&mut self.0, ring => ring.wait_for_frames())
    }

    fn flow_rules(&mut self) -> Option<&mut dyn FlowRules> {
        dispatch!(&mut self.0, ring => ring.flow_rules())
    }

    fn maintain(&mut self) {
        dispatch!(&mut self.0, ring => ring.maintain())
    }

    fn stats(&self) -> RingStats {
        dispatch!(&self.0, ring => ring.stats())
    }

    fn exclude(&mut self, flow: &Flow, is_excluded: bool) -> io::Result<()> {
        dispatch!(&mut self.0, ring => ring.exclude(flow, is_excluded))
    }

    unsafe fn register(&mut self, memory: NonNull<[u8]>) -> io::Result<u32> {
        // SAFETY: passed on to the caller.
        dispatch!(&mut self.0, ring => unsafe { ring.register(memory) })
    }

    fn deregister(&mut self, key: u32) {
        dispatch!(&mut self.0, ring => ring.deregister(key))
    }

    fn protection_domain(&self) -> Option<NonNull<c_void>> {
        dispatch!(&self.0, ring => ring.protection_domain())
    }

    fn pace(&mut self, kbps: u32) -> io::Result<()> {
        dispatch!(&mut self.0, ring => ring.pace(kbps))
    }

    fn arm(&mut self) -> Option<RawFd> {
        dispatch!(&mut self.0, ring => ring.arm())
    }

    fn failure(&mut self) -> Option<io::Error> {
        dispatch!(&mut self.0, ring => ring.failure())
    }
}
