//! A flow's files and their headers, as MXL 1.x lays them out on little-endian machines.

use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, fence};

use xlio_shm::Mapping;

use crate::error::{Doing, Error, Result, require};
use crate::mapped::Mapped;
use crate::{Definition, Format, Interlace, WriterOptions, time};

const DATA_SIZE: usize = 2064;
const HINTS: usize = 48;
const GRAIN_COUNT: usize = 152;
const BUFFER_LENGTH: usize = 140;
const HEAD: usize = 200;
pub(crate) const LAST_WRITE: usize = 208;
pub(crate) const LAST_READ: usize = 216;
const INODE: usize = 2048;
const COUNTER: usize = 2056;

/// Where a grain's index, flags, size and slice counts begin.
const GRAIN_STATE: usize = 8;
const GRAIN_FLAGS: usize = 16;
const GRAIN_VALID: usize = 26;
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
    fn new(format: Format, size: u64) -> Result<Self> {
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

    /// The bytes of `data` that never change.
    fn header(&self, definition: &Definition) -> [u8; HEAD] {
        let (rate, mut header) = (definition.rate(), [0; HEAD]);
        let format = match definition.format() {
            Format::Video { .. } => 1,
            Format::Audio { .. } => 2,
            Format::Data => 3,
        };
        let shape = match self.ring {
            Ring::Grains {
                count,
                slice_sizes: [fill, alpha],
                ..
            } => [(136, fill), (140, alpha), (GRAIN_COUNT, count)],
            Ring::Samples {
                length, channels, ..
            } => [(136, channels), (BUFFER_LENGTH, length), (GRAIN_COUNT, 0)],
        };
        let common = [
            (0, 1),
            (4, 2048),
            (24, format),
            (32, rate.numerator()),
            (40, rate.denominator()),
            (HINTS, self.commit_batch),
            (52, self.sync_batch),
            (60, u32::MAX),
        ];
        for (offset, value) in common
            .into_iter()
            .chain(shape.map(|(offset, value)| (offset, value as u32)))
        {
            header[offset..offset + 4].copy_from_slice(&value.to_le_bytes());
        }
        header[8..24].copy_from_slice(definition.id().as_bytes());
        header
    }

    /// The names and sizes of the files that hold the media.
    fn media_files(&self) -> Vec<(String, usize)> {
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
                (0, &self.header(definition)),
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
    [
        &1u32.to_le_bytes()[..],
        &4096u32.to_le_bytes(),
        &slot.index.to_le_bytes(),
        &u32::from(slot.is_invalid).to_le_bytes(),
        &(size as u32).to_le_bytes(),
        &slices.to_le_bytes(),
        &slot.valid.to_le_bytes(),
    ]
    .concat()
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
    let word = |offset| grain.field::<AtomicU32>(offset).load(Relaxed);
    word(0) == 1 && word(20) as usize == size && word(24) as u16 == slices
}

/// An open flow: what its readers and writers have in common.
pub struct Flow {
    definition: Definition,
    layout: Layout,
    pub(crate) directory: PathBuf,
    pub(crate) data: Mapped,
    /// The grains, or the one file of channels.
    pub(crate) media: Vec<Mapped>,
    pub(crate) access: Option<File>,
}

impl Flow {
    /// Believes nothing: the files must agree with the definition and with each other.
    pub(crate) fn open(directory: &Path, writable: bool) -> Result<Self> {
        let path = directory.join("data");
        let data = Mapped::open(&path, DATA_SIZE, writable)?;
        let word = |offset| data.field::<AtomicU32>(offset).load(Relaxed);
        require!(
            word(0) == 1,
            "{} has version {}, and only 1 is known",
            path.display(),
            word(0)
        );
        let definition = Definition::load(directory.join("flow_def.json"))?;
        let size = word(if matches!(definition.format(), Format::Audio { .. }) {
            BUFFER_LENGTH
        } else {
            GRAIN_COUNT
        });
        let ring = Ring::new(definition.format(), size.into()).map_err(|error| {
            Error::Invalid(format!("{} is inconsistent: {error}", path.display()))
        })?;
        let layout = Layout {
            ring,
            commit_batch: word(HINTS).max(1),
            sync_batch: word(HINTS + 4).max(1),
        };
        let (expected, mut found) = (layout.header(&definition), [0; HEAD]);
        data.read(0, &mut found);
        for (what, range) in [
            ("id", 8..24),
            ("format", 24..28),
            ("rate", 32..48),
            ("payload location", 56..60),
            ("geometry", 136..152),
        ] {
            require!(
                expected[range.clone()] == found[range],
                "{} is inconsistent: its {what} differs from flow_def.json",
                path.display()
            );
        }
        let media: Vec<_> = layout
            .media_files()
            .iter()
            .map(|(name, len)| Mapped::open(&directory.join(name), *len, writable))
            .collect::<Result<_>>()?;
        if let Ring::Grains { slices, .. } = ring {
            for grain in &media {
                require!(
                    header_fits(grain, ring.unit_size(), slices),
                    "{} is inconsistent: its header does not fit the flow",
                    grain.path.display()
                );
            }
        }
        let access = File::open(directory.join("access")).ok();
        Ok(Self {
            definition,
            layout,
            directory: directory.into(),
            data,
            media,
            access,
        })
    }

    /// Its definition.
    pub fn definition(&self) -> &Definition {
        &self.definition
    }

    /// Its ring and batch sizes.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The newest grain, or one past the newest sample. It is 0 before the first commit.
    pub fn head(&self) -> Result<u64> {
        self.data.check()?;
        let head = self.data.field::<AtomicU64>(HEAD).load(Relaxed);
        fence(Acquire);
        Ok(head)
    }

    /// When a grain was last committed, and when one was last read, in TAI nanoseconds.
    pub fn last_write_and_read(&self) -> (u64, u64) {
        [LAST_WRITE, LAST_READ]
            .map(|offset| self.data.field::<AtomicU64>(offset).load(Relaxed))
            .into()
    }

    /// Whether the domain still has these very files, and not a newer flow of the same id.
    pub(crate) fn is_current(&self) -> bool {
        let identity = |about: fs::Metadata| (about.dev(), about.ino());
        fs::metadata(self.directory.join("data")).map(identity).ok()
            == self.data.file.metadata().map(identity).ok()
    }

    pub(crate) fn counter(&self) -> &AtomicU32 {
        self.data.field(COUNTER)
    }

    pub(crate) fn publish(&self, head: u64) {
        self.data.field::<AtomicU64>(HEAD).store(head, Release);
        self.counter().fetch_add(1, Release);
        let _ = rustix::thread::futex::wake(
            self.counter(),
            rustix::thread::futex::Flags::empty(),
            i32::MAX as u32,
        );
    }

    /// The slots, the slices of a grain and their sizes.
    pub(crate) fn grains(&self) -> Result<(u64, u16, [usize; 2])> {
        match self.layout.ring {
            Ring::Grains {
                count,
                slices,
                slice_sizes,
            } => Ok((count as u64, slices, slice_sizes)),
            Ring::Samples { .. } => Err(Error::Invalid(
                "an audio flow has samples, not grains".into(),
            )),
        }
    }

    pub(crate) fn grain_file(&self, index: u64) -> &Mapped {
        &self.media[(index % self.media.len() as u64) as usize]
    }

    /// The header of the slot where `index` belongs.
    pub(crate) fn slot(&self, index: u64) -> Slot {
        let grain = self.grain_file(index);
        fence(Acquire);
        let (valid, flags) = (
            grain.field::<AtomicU16>(GRAIN_VALID).load(Relaxed),
            grain.field::<AtomicU32>(GRAIN_FLAGS).load(Relaxed),
        );
        fence(Acquire);
        Slot {
            index: grain.field::<AtomicU64>(GRAIN_STATE).load(Relaxed),
            is_invalid: flags & 1 != 0,
            valid,
        }
    }

    /// The old grain's slices are withdrawn before the index changes.
    pub(crate) fn set_slot(&self, slot: Slot) {
        let grain = self.grain_file(slot.index);
        let (index, valid) = (
            grain.field::<AtomicU64>(GRAIN_STATE),
            grain.field::<AtomicU16>(GRAIN_VALID),
        );
        if index.load(Relaxed) != slot.index {
            valid.store(0, Release);
            index.store(slot.index, Release);
        }
        grain
            .field::<AtomicU32>(GRAIN_FLAGS)
            .store(slot.is_invalid.into(), Release);
        valid.store(slot.valid, Release);
        fence(Release);
    }

    /// Where `bytes` of planar samples that end at `head` lie: for each piece, its offset in the
    /// file and its range in the bytes. Also gives how many samples that is.
    pub(crate) fn pieces(
        &self,
        head: u64,
        bytes: usize,
    ) -> Result<(
        u64,
        impl Iterator<Item = (usize, std::ops::Range<usize>)> + use<>,
    )> {
        let Ring::Samples {
            length,
            channels,
            word_size,
        } = self.layout.ring
        else {
            return Err(Error::Invalid("only an audio flow has samples".into()));
        };
        let count = bytes / (channels * word_size);
        require!(
            count * channels * word_size == bytes,
            "{bytes} bytes are not whole samples of {channels} channels"
        );
        require!(
            count <= length / 2,
            "{count} samples are more than half the ring"
        );
        self.media[0].check()?;
        let start = ((head % length as u64) as usize + length - count) % length;
        let first = count.min(length - start);
        let pieces = (0..channels).flat_map(move |channel| {
            let piece = |at: usize, from: usize, to: usize| {
                (
                    (channel * length + at) * word_size,
                    (channel * count + from) * word_size..(channel * count + to) * word_size,
                )
            };
            [piece(start, 0, first), piece(0, first, count)]
        });
        Ok((count as u64, pieces))
    }
}

impl std::fmt::Debug for Flow {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Flow({})", self.directory.display())
    }
}
