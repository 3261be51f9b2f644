//! A flow's files and their headers, as MXL 1.x lays them out on little-endian machines.
//!
//! A flow is a directory. Its `data` file has the configuration and the head. Video and data have a
//! file for each slot of their ring, and audio has one file for all its channels.

use std::fs::{self, File, OpenOptions};
use std::mem::offset_of;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use xlio_shm::Mapping;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::error::{Doing, Result, require};
use crate::{Definition, Format, Interlace, WriterOptions, time};

/// The start of the `data` file, which never changes.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct FlowHeader {
    pub version: u32,
    size: u32,
    pub id: [u8; 16],
    pub format: u32,
    flags: u32,
    /// The numerator and the denominator.
    pub rate: [u64; 2],
    pub commit_batch: u32,
    pub sync_batch: u32,
    pub payload_location: u32,
    device_index: u32,
    reserved: [u8; 72],
    /// The bytes of a slice in each plane, or for audio the channels and the samples of each.
    pub geometry: [u32; 4],
    pub grain_count: u32,
    padding: [u8; 44],
}

/// The size of the `data` file, and where its other words are.
pub(crate) const DATA_SIZE: usize = 2064;
pub(crate) const HEAD: usize = size_of::<FlowHeader>();
pub(crate) const LAST_WRITE: usize = 208;
pub(crate) const LAST_READ: usize = 216;
const INODE: usize = 2048;
pub(crate) const COUNTER: usize = 2056;

/// The start of a grain's file.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct GrainHeader {
    version: u32,
    size: u32,
    index: u64,
    flags: u32,
    payload_size: u32,
    slices: u16,
    valid_slices: u16,
}

pub(crate) const GRAIN_INDEX: usize = offset_of!(GrainHeader, index);
pub(crate) const GRAIN_FLAGS: usize = offset_of!(GrainHeader, flags);
pub(crate) const GRAIN_VALID: usize = offset_of!(GrainHeader, valid_slices);
/// Where a grain's payload starts in its file.
pub(crate) const PAYLOAD: usize = 8192;

const MAX_GRAINS: u64 = 1000;
const MAX_SAMPLES: u64 = 1 << 26;

/// The shape of a flow's ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ring {
    /// Video or data.
    Grains {
        /// The number of slots.
        count: usize,
        /// The slices of a grain: lines of video, or bytes of data.
        slices: u16,
        /// The bytes of a slice in each plane; 0 for a plane that is absent.
        slice_sizes: [usize; 2],
    },
    /// Audio.
    Samples {
        /// The samples of each channel. Only the newer half may be read.
        length: usize,
        /// The number of channels.
        channels: usize,
        /// Bytes in a sample.
        word_size: usize,
    },
}

impl Ring {
    pub(crate) fn new(format: Format, size: u64) -> Result<Self> {
        let (slices, slice_sizes) = match format {
            Format::Audio {
                channels,
                word_size,
            } => {
                require!(
                    (2..=MAX_SAMPLES).contains(&size),
                    "a ring of {size} samples is not from 2 to {MAX_SAMPLES}: change the domain's history"
                );
                return Ok(Self::Samples {
                    length: size as usize,
                    channels: channels as usize,
                    word_size: word_size as usize,
                });
            }
            Format::Video {
                width,
                height,
                interlace,
                alpha,
            } => {
                let (width, lines) = (
                    width as usize,
                    if interlace == Interlace::Progressive {
                        height
                    } else {
                        height / 2
                    },
                );
                (
                    lines as u16,
                    [
                        width.div_ceil(48) * 128,
                        if alpha { width.div_ceil(3) * 4 } else { 0 },
                    ],
                )
            }
            Format::Data => (4096, [1, 0]),
        };
        require!(
            (1..=MAX_GRAINS).contains(&size),
            "a ring of {size} grains is not from 1 to {MAX_GRAINS}: change the rate or the domain's history"
        );
        Ok(Self::Grains {
            count: size as usize,
            slices,
            slice_sizes,
        })
    }

    /// The bytes of one grain's payload, or of one sample of every channel.
    pub fn unit_size(&self) -> usize {
        match *self {
            Self::Grains {
                slices,
                slice_sizes: [fill, alpha],
                ..
            } => usize::from(slices) * (fill + alpha),
            Self::Samples {
                channels,
                word_size,
                ..
            } => channels * word_size,
        }
    }
}

/// What is fixed when a flow is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layout {
    /// Its ring.
    pub ring: Ring,
    /// How many slices or samples the writer commits at a time.
    pub commit_batch: u32,
    /// How many it signals at a time.
    pub sync_batch: u32,
}

impl Layout {
    pub(crate) fn plan(
        definition: &Definition,
        options: WriterOptions,
        history: u64,
    ) -> Result<Self> {
        let rate = definition.rate();
        let size = match definition.format() {
            Format::Audio { word_size, .. } => rate
                .count_in(history.saturating_mul(2))
                .min(u64::MAX / 2)
                .next_multiple_of(4096 / u64::from(word_size)),
            _ => rate.count_in(history),
        };
        let ring = Ring::new(definition.format(), size)?;
        let usual = match ring {
            Ring::Grains { slices, .. } => slices.into(),
            Ring::Samples { .. } => rate.count_in(10_000_000).max(1) as u32,
        };
        let (commit_batch, sync_batch) = (
            options.commit_batch.unwrap_or(usual),
            options.sync_batch.unwrap_or(usual),
        );
        require!(
            commit_batch != 0 && sync_batch != 0 && sync_batch % commit_batch == 0,
            "maxSyncBatchSizeHint ({sync_batch}) must be a multiple of maxCommitBatchSizeHint ({commit_batch}), and both above 0"
        );
        Ok(Self {
            ring,
            commit_batch,
            sync_batch,
        })
    }

    pub(crate) fn header(&self, definition: &Definition) -> FlowHeader {
        let rate = definition.rate();
        let ([first, second], grain_count) = match self.ring {
            Ring::Grains {
                count, slice_sizes, ..
            } => (slice_sizes, count),
            Ring::Samples {
                length, channels, ..
            } => ([channels, length], 0),
        };
        FlowHeader {
            version: 1,
            size: 2048,
            id: *definition.id().as_bytes(),
            format: match definition.format() {
                Format::Video { .. } => 1,
                Format::Audio { .. } => 2,
                Format::Data => 3,
            },
            rate: [rate.numerator().into(), rate.denominator().into()],
            commit_batch: self.commit_batch,
            sync_batch: self.sync_batch,
            device_index: u32::MAX,
            geometry: [first as u32, second as u32, 0, 0],
            grain_count: grain_count as u32,
            ..FlowHeader::new_zeroed()
        }
    }

    /// The names and sizes of the files that hold the media.
    pub(crate) fn media_files(&self) -> Vec<(String, usize)> {
        match self.ring {
            Ring::Grains { count, .. } => (0..count)
                .map(|slot| {
                    (
                        format!("grains/data.{slot}"),
                        PAYLOAD + self.ring.unit_size(),
                    )
                })
                .collect(),
            Ring::Samples { length, .. } => {
                vec![("channels".into(), length * self.ring.unit_size())]
            }
        }
    }

    pub(crate) fn media_size(&self) -> usize {
        self.media_files().iter().map(|(_, len)| len).sum()
    }

    /// Fills an empty directory. All space is taken now, so that no later write can fail.
    pub(crate) fn create(&self, directory: &Path, definition: &Definition) -> Result<()> {
        let make = |name: &str, len: usize, parts: &[(usize, &[u8])]| -> Result<File> {
            let path = directory.join(name);
            let file = OpenOptions::new()
                .write(true)
                .create_new(true)
                .mode(0o664)
                .open(&path)
                .doing("create", &path)?;
            if len != 0 {
                rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, len as u64)
                    .doing("allocate", &path)?;
            }
            parts
                .iter()
                .try_for_each(|(offset, bytes)| file.write_all_at(bytes, *offset as u64))
                .doing("write", &path)?;
            Ok(file)
        };
        make("flow_def.json", 0, &[(0, definition.json().as_bytes())])?;
        let now = time::now().to_le_bytes();
        let data = make(
            "data",
            DATA_SIZE,
            &[
                (0, self.header(definition).as_bytes()),
                (LAST_WRITE, &now),
                (LAST_READ, &now),
            ],
        )?;
        data.metadata()
            .and_then(|about| data.write_all_at(&about.ino().to_le_bytes(), INODE as u64))
            .doing("write", directory)?;
        let mut header = Vec::new();
        if let Ring::Grains { slices, .. } = self.ring {
            make("access", 0, &[])?;
            fs::create_dir(directory.join("grains")).doing("create grains in", directory)?;
            header = grain_header(Slot::opened(0), self.ring.unit_size(), slices);
        }
        self.media_files()
            .iter()
            .try_for_each(|(name, len)| make(name, *len, &[(0, &header)]).map(drop))
    }
}

/// The fields at the start of a grain's file, for a grain of `size` bytes in `slices` slices.
pub(crate) fn grain_header(slot: Slot, size: usize, slices: u16) -> Vec<u8> {
    let header = GrainHeader {
        version: 1,
        size: 4096,
        index: slot.index,
        flags: slot.is_invalid.into(),
        payload_size: size as u32,
        slices,
        valid_slices: slot.valid,
    };
    header.as_bytes().into()
}

/// What a slot's header says.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub index: u64,
    pub is_invalid: bool,
    pub valid: u16,
}

impl Slot {
    /// A grain that has no valid slice yet.
    pub fn opened(index: u64) -> Self {
        Self {
            index,
            is_invalid: false,
            valid: 0,
        }
    }

    pub fn invalid(index: u64) -> Self {
        Self {
            is_invalid: true,
            ..Self::opened(index)
        }
    }
}

/// Whether a grain's header is that of a grain of `size` bytes in `slices` slices.
pub(crate) fn header_fits(grain: &Mapping, size: usize, slices: u16) -> bool {
    let mut header = GrainHeader::new_zeroed();
    grain.read(0, header.as_mut_bytes());
    (header.version, header.payload_size as usize, header.slices) == (1, size, slices)
}
