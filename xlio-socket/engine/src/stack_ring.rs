//! A ring as an engine's stack sees it: with a capture, a ceiling on offload, and batched flushes.

use std::ffi::c_void;
use std::io;
use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use xlio_host::clock;
use xlio_netstack::Instant;
use xlio_ring::{
    Capabilities, Flow, FlowRules, Pool, Ring, RingStats, RxPiece, Transport, TxError, TxFrame,
    checksum,
};

/// Which way a frame went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameDirection {
    /// It was received.
    Inbound,
    /// It was sent.
    Outbound,
}

/// Gets a copy of an engine's frames, which tcpdump may not see.
pub trait Capture: Send + Sync {
    /// One whole frame, with its checksums finished.
    fn frame(&self, direction: FrameDirection, bytes: &[u8]);
}

struct Recorder {
    capture: Arc<dyn Capture>,
    /// The frame that is being put together.
    frame: Vec<u8>,
}

impl Recorder {
    #[cold]
    fn received(&mut self, pool: &Pool, pieces: &[RxPiece]) {
        for piece in pieces {
            self.frame.extend(pool.bytes(piece.buf.span()));
            if !piece.more {
                self.capture.frame(FrameDirection::Inbound, &self.frame);
                self.frame.clear();
            }
        }
    }

    #[cold]
    fn transmit(&mut self, ring: &mut impl Ring, frame: &TxFrame<'_>) -> Result<(), TxError> {
        ring.transmit(frame)?;
        self.frame.extend(frame.head);
        for &span in frame.payload {
            self.frame.extend(ring.pool().bytes(span));
        }
        // The ring finishes the checksum after we have seen the frame.
        if let Some(offload) = frame.offload {
            let segment = &mut self.frame[offload.transport_offset.into()..];
            let (at, sum) = match (offload.transport, checksum::of(segment)) {
                (Transport::Tcp, sum) => (16, sum),
                (Transport::Udp, 0) => (6, 0xffff),
                (Transport::Udp, sum) => (6, sum),
            };
            segment[at..at + 2].copy_from_slice(&sum.to_be_bytes());
        }
        self.capture.frame(FrameDirection::Outbound, &self.frame);
        self.frame.clear();
        Ok(())
    }
}

/// Frames that wait in the ring so that one system call sends them all, like Linux's `xmit_more`.
#[derive(Debug, Default)]
pub struct TxBatch {
    held: u32,
    due: Instant,
    /// While this is set, a flush leaves the frames in the ring. Set it only within one call, so that
    /// every other use of the engine sends what is held.
    pub xmit_more: bool,
}

impl TxBatch {
    const MAX_FRAMES: u32 = 16;
    /// How long the first frame waits while its thread goes on making calls.
    const MAX_DELAY: Duration = Duration::from_micros(100);

    /// Counts one more frame, and says whether it may wait.
    #[inline]
    pub fn add(&mut self, now: Instant) -> bool {
        if self.held == 0 {
            self.due = clock::after(now, Self::MAX_DELAY);
        }
        self.held += 1;
        self.held < Self::MAX_FRAMES && now < self.due
    }

    /// Whether frames are waiting, and may go on doing so.
    #[inline]
    pub fn is_open(&self, now: Instant) -> bool {
        self.held > 0 && now < self.due
    }
}

/// The ring under an engine's stack. Without a capture it costs one branch each way.
pub struct StackRing<R> {
    ring: R,
    max_tso: usize,
    recorder: Option<Box<Recorder>>,
    /// The frames that it holds back.
    pub batch: TxBatch,
}

impl<R: Ring> StackRing<R> {
    pub(crate) fn new(ring: R, max_tso: usize, capture: Option<Arc<dyn Capture>>) -> Self {
        let frame = Vec::new();
        Self {
            ring,
            max_tso,
            recorder: capture.map(|capture| Box::new(Recorder { capture, frame })),
            batch: TxBatch::default(),
        }
    }

    pub(crate) fn inner(&self) -> &R {
        &self.ring
    }

    pub(crate) fn inner_mut(&mut self) -> &mut R {
        &mut self.ring
    }
}

// A method left to its default would hide the ring's own.
#[deny(clippy::missing_trait_methods)]
#[allow(unsafe_code, reason = "`register` is passed on")]
impl<R: Ring> Ring for StackRing<R> {
    #[inline]
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = self.ring.capabilities();
        capabilities.max_tso = capabilities.max_tso.min(self.max_tso);
        capabilities
    }

    #[inline]
    fn pool(&self) -> &Pool {
        self.ring.pool()
    }

    #[inline]
    fn pool_mut(&mut self) -> &mut Pool {
        self.ring.pool_mut()
    }

    #[inline]
    fn receive(&mut self, batch: &mut Vec<RxPiece>) {
        let before = batch.len();
        self.ring.receive(batch);
        if let Some(recorder) = &mut self.recorder {
            recorder.received(self.ring.pool(), &batch[before..]);
        }
    }

    #[inline]
    fn transmit(&mut self, frame: &TxFrame<'_>) -> Result<(), TxError> {
        match &mut self.recorder {
            None => self.ring.transmit(frame),
            Some(recorder) => recorder.transmit(&mut self.ring, frame),
        }
    }

    #[inline]
    fn flush(&mut self) {
        if !self.batch.xmit_more {
            self.batch.held = 0;
            self.ring.flush();
        }
    }

    fn steer(&mut self, flow: &Flow) -> io::Result<()> {
        self.ring.steer(flow)
    }

    fn unsteer(&mut self, flow: &Flow) -> io::Result<()> {
        self.ring.unsteer(flow)
    }

    fn finish_unsteering(&mut self, flow: &Flow) {
        self.ring.finish_unsteering(flow)
    }

    fn wait_for_frames(&mut self) {
        self.ring.wait_for_frames()
    }

    fn flow_rules(&mut self) -> Option<&mut dyn FlowRules> {
        self.ring.flow_rules()
    }
    fn maintain(&mut self) {
        self.ring.maintain()
    }
    fn stats(&self) -> RingStats {
        self.ring.stats()
    }
    fn exclude(&mut self, flow: &Flow, is_excluded: bool) -> io::Result<()> {
        self.ring.exclude(flow, is_excluded)
    }

    unsafe fn register(&mut self, memory: NonNull<[u8]>) -> io::Result<u32> {
        // SAFETY: passed on to the caller.
        unsafe { self.ring.register(memory) }
    }

    fn deregister(&mut self, key: u32) {
        self.ring.deregister(key);
    }

    fn protection_domain(&self) -> Option<NonNull<c_void>> {
        self.ring.protection_domain()
    }

    fn pace(&mut self, kbps: u32) -> io::Result<()> {
        self.ring.pace(kbps)
    }

    fn arm(&mut self) -> Option<RawFd> {
        self.ring.arm()
    }

    fn failure(&mut self) -> Option<io::Error> {
        self.ring.failure()
    }
}
