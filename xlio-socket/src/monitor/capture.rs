//! A copy of a ring's frames as pcapng (draft-ietf-opsawg-pcapng), since tcpdump cannot see them.

use std::ffi::c_void;
use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::RawFd;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};

use xlio_host::PrivateFd;
use xlio_ring::{
    AnyRing, Capabilities, Flow, Pool, Ring, RxPiece, Transport, TxError, TxFrame, checksum,
};
use zerocopy::IntoBytes;

use super::files;
use crate::Runtime;
use crate::burst::Burst;

const SECTION_HEADER: u32 = 0x0a0d_0d0a;
const BYTE_ORDER: u32 = 0x1a2b_3c4d;
const INTERFACE_DESCRIPTION: u32 = 1;
const ENHANCED_PACKET: u32 = 6;
const ETHERNET: u16 = 1;
const OPTION_FLAGS: u16 = 2;
const OPTION_RESOLUTION: u16 = 9;
const INBOUND: u32 = 1;
const OUTBOUND: u32 = 2;

/// A file of one section and one interface, to which any number of rings and processes add.
pub(crate) struct Capture {
    file: PrivateFd,
    failed: AtomicBool,
}

impl Capture {
    pub(super) fn open(path: &Path) -> Option<Self> {
        Self::try_open(path)
            .inspect_err(|error| tracing::warn!("cannot capture to {}: {error}", path.display()))
            .ok()
    }

    fn try_open(path: &Path) -> io::Result<Self> {
        let mut header = Vec::new();
        // Version 1.0, and a section of unknown length.
        let section = [BYTE_ORDER.as_bytes(), [1u16, 0].as_bytes(), &[0xff; 8]];
        block(&mut header, SECTION_HEADER, &section);
        // No limit on a frame's length, and times in nanoseconds.
        let interface = [ETHERNET, 0, 0, 0, OPTION_RESOLUTION, 1];
        let interface = [interface.as_bytes(), &[9, 0, 0, 0], &[0; 4]];
        block(&mut header, INTERFACE_DESCRIPTION, &interface);

        let file = files::open(path)?;
        // Two processes that both find it empty write two sections, which is still valid.
        let mut found = vec![0; header.len()];
        if rustix::io::pread(&file, &mut found[..], 0)? == 0 {
            files::append(&file, &header)?;
        } else if found != header {
            return Err(io::Error::other("it holds something else"));
        }
        Ok(Self {
            file: PrivateFd::copy_of(file)?,
            failed: AtomicBool::new(false),
        })
    }

    fn write(&self, blocks: &[u8]) {
        if !self.failed.load(Relaxed)
            && let Err(error) = files::append(&self.file, blocks)
        {
            self.failed.store(true, Relaxed);
            tracing::warn!("the capture ends here: {error}");
        }
    }
}

/// Adds a block, with each of its parts padded to four bytes.
fn block(out: &mut Vec<u8>, kind: u32, parts: &[&[u8]]) {
    let padded = |part: &&[u8]| part.len().next_multiple_of(4);
    let len = (12 + parts.iter().map(padded).sum::<usize>()) as u32;
    out.extend([kind, len].as_bytes());
    for part in parts {
        out.extend(*part);
        out.resize(out.len().next_multiple_of(4), 0);
    }
    out.extend(len.as_bytes());
}

struct Recorder {
    capture: &'static Capture,
    frame: Vec<u8>,
    blocks: Vec<u8>,
}

impl Recorder {
    fn end_frame(&mut self, direction: u32) {
        let time = SystemTime::now().duration_since(UNIX_EPOCH);
        let (time, len) = (time.unwrap_or_default().as_nanos(), self.frame.len() as u32);
        let header = [0, (time >> 32) as u32, time as u32, len, len];
        let parts = [
            header.as_bytes(),
            &self.frame,
            [OPTION_FLAGS, 4].as_bytes(),
            direction.as_bytes(),
            &[0; 4],
        ];
        self.blocks.clear();
        block(&mut self.blocks, ENHANCED_PACKET, &parts);
        self.capture.write(&self.blocks);
        self.frame.clear();
    }

    #[cold]
    fn received(&mut self, pool: &Pool, pieces: &[RxPiece]) {
        for piece in pieces {
            self.frame.extend(pool.bytes(piece.buf.span()));
            if !piece.more {
                self.end_frame(INBOUND);
            }
        }
    }

    #[cold]
    fn transmit(&mut self, ring: &mut AnyRing, frame: &TxFrame<'_>) -> Result<(), TxError> {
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
        self.end_frame(OUTBOUND);
        Ok(())
    }
}

/// A ring as the user has set it up: its frames may be captured or gathered, and its offload capped.
///
/// Without a capture it costs one branch each way.
pub(crate) struct Tap {
    ring: AnyRing,
    max_tso: usize,
    pub(crate) burst: Burst,
    recorder: Option<Box<Recorder>>,
}

impl Tap {
    pub(crate) fn prepare(&mut self, flow: &Flow) -> bool {
        self.flow_rules().is_none_or(|rules| rules.prepare(flow))
    }
    pub(crate) fn steer_soon(&mut self, flow: &Flow) -> io::Result<()> {
        match self.flow_rules() {
            Some(rules) => rules.steer_soon(flow),
            None => self.steer(flow),
        }
    }
    pub(crate) fn is_pending(&mut self, flow: &Flow) -> bool {
        self.flow_rules()
            .is_some_and(|rules| rules.state(flow).is_pending)
    }
    pub(crate) fn misses_icmp(&mut self, flow: &Flow) -> bool {
        self.flow_rules()
            .is_some_and(|rules| rules.state(flow).misses_icmp)
    }
    pub(crate) fn takes(&mut self, flow: &Flow) -> bool {
        let exclusive = self.capabilities().exclusive;
        self.flow_rules()
            .map_or(exclusive, |rules| rules.state(flow).is_exclusive)
    }
    pub(crate) fn chores(&mut self) -> Option<xlio_ring::SteeringUpdates> {
        self.flow_rules()?.updates()
    }

    pub(crate) fn new(ring: AnyRing, runtime: Option<&'static Runtime>) -> Self {
        let recorder = runtime.and_then(Runtime::capture).map(|capture| Recorder {
            capture,
            frame: Vec::new(),
            blocks: Vec::new(),
        });
        Self {
            ring,
            max_tso: runtime.map_or(usize::MAX, |runtime| runtime.options.max_tso),
            burst: Burst::default(),
            recorder: recorder.map(Box::new),
        }
    }
}

impl Deref for Tap {
    type Target = AnyRing;

    #[inline]
    fn deref(&self) -> &AnyRing {
        &self.ring
    }
}

impl DerefMut for Tap {
    #[inline]
    fn deref_mut(&mut self) -> &mut AnyRing {
        &mut self.ring
    }
}

// A method left to its default would hide the ring's own.
#[deny(clippy::missing_trait_methods)]
impl Ring for Tap {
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
        if self.burst.ends() {
            self.ring.flush();
        }
    }

    fn steer(&mut self, flow: &Flow) -> io::Result<()> {
        self.ring.steer(flow)
    }

    fn unsteer(&mut self, flow: &Flow) -> io::Result<()> {
        self.ring.unsteer(flow)
    }

    fn flow_rules(&mut self) -> Option<&mut dyn xlio_ring::FlowRules> {
        self.ring.flow_rules()
    }
    fn maintain(&mut self) {
        self.ring.maintain()
    }
    fn stats(&self) -> xlio_ring::RingStats {
        self.ring.stats()
    }
    fn cede(&mut self, flow: &Flow, ceded: bool) -> io::Result<()> {
        self.ring.cede(flow, ceded)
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
