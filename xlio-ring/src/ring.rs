//! The boundary between a device and whatever sends and receives through it.

use std::ffi::c_void;
use std::io;
use std::os::fd::RawFd;
use std::ptr::NonNull;

use crate::{Flow, FlowRules, Pool, RxPiece, TxFrame};

/// One interface's transmit and receive queues, and the memory they use.
///
/// A new back end implements the methods that have no default. The others are for devices that can
/// do more, and callers learn of that from their answers and from the [`Capabilities`], never from
/// the kind of ring.
pub trait Ring {
    /// What the device does for its caller. Constant for the life of the ring.
    fn capabilities(&self) -> Capabilities;

    /// The memory that frames live in.
    fn pool(&self) -> &Pool;

    /// The same pool, to allocate, write and release. An implementation stores an
    /// [`OwnedPool`](crate::OwnedPool).
    fn pool_mut(&mut self) -> &mut Pool;

    /// Appends whole frames to `batch` without growing it, and reaps finished transmissions.
    ///
    /// Never blocks. `batch` needs room for [`Capabilities::max_rx_pieces`]. The caller releases
    /// each piece to the pool, and may hold it meanwhile: the ring never stalls for a held piece.
    fn receive(&mut self, batch: &mut Vec<RxPiece>);

    /// Queues a frame. The ring keeps its own references to the payload until the device is done.
    fn transmit(&mut self, frame: &TxFrame<'_>) -> Result<(), TxError>;

    /// Hands the queued frames to the device. Free when there are none.
    fn flush(&mut self);

    /// Starts receiving a flow. Frames of other flows may arrive too.
    ///
    /// Calls are counted: a flow that was steered twice must be unsteered twice. The kernel always
    /// keeps its copy of multicast and broadcast; a ring that cannot share gives `Unsupported`.
    fn steer(&mut self, flow: &Flow) -> io::Result<()>;

    /// Gives a flow back to the kernel. One that is not steered gives `NotFound`.
    ///
    /// The frames that the ring has taken until then are still to be received.
    fn unsteer(&mut self, flow: &Flow) -> io::Result<()>;

    /// Call after another process, which steers this ring, has unsteered `flow`. It waits for the
    /// datagrams that are still on their way to the ring, as [`unsteer`](Self::unsteer) does.
    fn finish_unsteering(&mut self, _flow: &Flow) {}

    /// Waits until [`receive`](Self::receive) can get at every frame that is in the ring. One processor
    /// may still be writing a frame that comes before another's.
    fn wait_for_frames(&mut self) {}

    /// Steering that does not wait, if a device's firmware has to make a rule for each flow.
    fn flow_rules(&mut self) -> Option<&mut dyn FlowRules> {
        None
    }

    /// Excludes one connection from a wider flow that is steered here, so that another ring
    /// receives it. `false` removes the exclusion.
    ///
    /// A ring on which the narrowest flow of any ring wins anyway has nothing to do.
    fn exclude(&mut self, _flow: &Flow, _is_excluded: bool) -> io::Result<()> {
        Ok(())
    }

    /// Lets the device read the caller's memory, and gives the key for [`Pool::borrow`].
    ///
    /// A ring without a [protection domain](Self::protection_domain) reads any memory, and gives 0.
    ///
    /// # Safety
    /// `memory` is mapped and readable.
    unsafe fn register(&mut self, _memory: NonNull<[u8]>) -> io::Result<u32> {
        Ok(0)
    }

    /// Undoes [`Self::register`], once no borrowed bytes with this key are held.
    fn deregister(&mut self, _key: u32) {}

    /// The `struct ibv_pd` in which the caller may register memory itself, if there is one.
    fn protection_domain(&self) -> Option<NonNull<c_void>> {
        None
    }

    /// Has the device space out all that the ring sends through each port, to `kbps` kbit/s.
    ///
    /// 0 lifts the limit. A device that cannot pace gives `Unsupported`, and a rate that it does not
    /// have `InvalidInput`.
    fn pace(&mut self, _kbps: u32) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Prepares to sleep: the descriptor polls readable once a frame waits to be received.
    ///
    /// `None` means that there is work already, or that this ring cannot sleep.
    fn arm(&mut self) -> Option<RawFd>;

    /// Why the ring does not work now, if it does not. May cost a few system calls.
    ///
    /// Call it when the descriptor of [`Self::arm`] polls with an error, which this clears.
    fn failure(&mut self) -> Option<io::Error>;

    /// Does the device's periodic work, such as following a bond's failover or the system's clock.
    ///
    /// Call it about twice a second, and when a link changes. It opens no descriptor.
    fn maintain(&mut self) {}

    /// Frames and drops so far, or zeros if it does not count. May cost a system call for each queue.
    fn stats(&self) -> RingStats {
        RingStats::default()
    }
}

/// What a [`Ring`] can do. Every ring finishes transmit checksums, in software if it must.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Largest IP packet that it cuts into TCP segments, or 0 without segmentation offload.
    pub max_tso: usize,
    /// Most payload spans in one [`TxFrame`].
    pub max_tx_spans: usize,
    /// Most pieces in one received frame.
    pub max_rx_pieces: usize,
    /// Buffers in its receive queue, or 0 if it does not say.
    pub rx_buffers: usize,
    /// Whether the kernel stops seeing a steered flow. If not, both get a copy.
    pub exclusive: bool,
    /// Whether a flush makes no system call, so that holding frames back for one saves nothing.
    pub flushes_in_user_space: bool,
    /// Whether it is to stay open while its link is down, since opening it again could reset the link
    /// or needs privileges that the process may have dropped.
    pub outlasts_link_down: bool,
    /// Whether the multicast that it sends is looped back to this host's kernel.
    pub loops_multicast: bool,
    /// Whether only the first fragment of a steered datagram reaches it, which it passes to the kernel
    /// through a raw socket.
    pub splits_fragments: bool,
}

impl Default for Capabilities {
    fn default() -> Self {
        Self {
            max_tso: 0,
            max_tx_spans: 8,
            max_rx_pieces: 1,
            rx_buffers: 0,
            exclusive: false,
            flushes_in_user_space: false,
            outlasts_link_down: false,
            loops_multicast: false,
            splits_fragments: false,
        }
    }
}

/// Counts since a ring was opened. A frame that is coalesced or yet to be segmented counts once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RingStats {
    /// Frames handed to the caller.
    pub rx_frames: u64,
    /// Frames lost because the ring or the pool was full, or that the device found faulty.
    pub rx_drops: u64,
    /// Frames handed to the device.
    pub tx_frames: u64,
    /// Frames that the kernel refused: too large for the link, link down, or queue full.
    pub tx_drops: u64,
}

/// Why a frame was not queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TxError {
    /// The queue is full. Flush, and try again later.
    Full,
    /// The frame exceeds the ring's capabilities.
    TooLarge,
    /// The head lacks the Ethernet header, or the headers that its offload describes.
    Malformed,
}
