//! An open flow, and the order in which the words of its files are read and written.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, fence};

use zerocopy::{FromZeros, IntoBytes};

use crate::error::{Error, Result, require};
use crate::layout::{
    COUNTER, DATA_SIZE, FlowHeader, GRAIN_FLAGS, GRAIN_INDEX, GRAIN_VALID, HEAD, LAST_READ,
    LAST_WRITE, Slot, header_fits,
};
use crate::mapped::Mapped;
use crate::{Definition, Format, Layout, Ring};

/// The fields of [`Ring::Grains`].
pub(crate) struct Grains {
    pub count: u64,
    pub slices: u16,
    pub slice_sizes: [usize; 2],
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
    /// The files must agree with the definition and with each other.
    pub(crate) fn open(directory: &Path, writable: bool) -> Result<Self> {
        let path = directory.join("data");
        let data = Mapped::open(&path, DATA_SIZE, writable)?;
        let mut found = FlowHeader::new_zeroed();
        data.read(0, found.as_mut_bytes());
        require!(
            found.version == 1,
            "{} has version {}, and only 1 is known",
            path.display(),
            found.version
        );
        let definition = Definition::load(directory.join("flow_def.json"))?;
        let size = match definition.format() {
            Format::Audio { .. } => found.geometry[1],
            _ => found.grain_count,
        };
        let ring = Ring::new(definition.format(), size.into()).map_err(|error| {
            Error::Invalid(format!("{} is inconsistent: {error}", path.display()))
        })?;
        let layout = Layout {
            ring,
            commit_batch: found.commit_batch.max(1),
            sync_batch: found.sync_batch.max(1),
        };
        let expected = layout.header(&definition);
        for (what, agrees) in [
            ("id", found.id == expected.id),
            ("format", found.format == expected.format),
            ("rate", found.rate == expected.rate),
            (
                "payload location",
                found.payload_location == expected.payload_location,
            ),
            ("geometry", found.geometry == expected.geometry),
        ] {
            require!(
                agrees,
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

    pub(crate) fn grains(&self) -> Result<Grains> {
        match self.layout.ring {
            Ring::Grains {
                count,
                slices,
                slice_sizes,
            } => Ok(Grains {
                count: count as u64,
                slices,
                slice_sizes,
            }),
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
            index: grain.field::<AtomicU64>(GRAIN_INDEX).load(Relaxed),
            is_invalid: flags & 1 != 0,
            valid,
        }
    }

    /// The old grain's slices are withdrawn before the index changes.
    pub(crate) fn set_slot(&self, slot: Slot) {
        let grain = self.grain_file(slot.index);
        let (index, valid) = (
            grain.field::<AtomicU64>(GRAIN_INDEX),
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
