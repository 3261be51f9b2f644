//! A copy of a ring's frames as pcapng (draft-ietf-opsawg-pcapng), since tcpdump cannot see them.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};

use xlio_engine::{Capture, FrameDirection};
use xlio_host::PrivateFd;
use zerocopy::IntoBytes;

use crate::files;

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
pub(crate) struct PcapFile {
    file: PrivateFd,
    failed: AtomicBool,
}

impl PcapFile {
    pub(crate) fn open(path: &Path) -> Option<Self> {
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

impl Capture for PcapFile {
    fn frame(&self, direction: FrameDirection, bytes: &[u8]) {
        let time = SystemTime::now().duration_since(UNIX_EPOCH);
        let (time, len) = (time.unwrap_or_default().as_nanos(), bytes.len() as u32);
        let header = [0, (time >> 32) as u32, time as u32, len, len];
        let flags = if direction == FrameDirection::Inbound {
            INBOUND
        } else {
            OUTBOUND
        };
        let parts = [
            header.as_bytes(),
            bytes,
            [OPTION_FLAGS, 4].as_bytes(),
            flags.as_bytes(),
            &[0; 4],
        ];
        let mut packet = Vec::new();
        block(&mut packet, ENHANCED_PACKET, &parts);
        if !self.failed.load(Relaxed)
            && let Err(error) = files::append(&self.file, &packet)
        {
            self.failed.store(true, Relaxed);
            tracing::warn!("the capture ends here: {error}");
        }
    }
}
