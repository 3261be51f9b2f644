//! The local bytes of an operation, kept allocated for as long as it points into them.

use std::sync::Arc;
use std::{fmt, ptr};

use crate::memory::Memory;
use crate::span::{Span, SpanMut};

#[derive(Clone)]
enum Owner {
    Caller,
    Region(Arc<Memory>),
    Copy {
        _bytes: Arc<Vec<u8>>,
    },
    /// Several buffers in a row. `address` is then an offset into them.
    Vector(Arc<Vec<Buffer>>),
}

/// The local bytes of an operation, from [`Region::slice`](crate::Region::slice). They stay
/// allocated until the operation ends, even if the region is dropped.
#[derive(Clone)]
pub struct Buffer {
    address: usize,
    len: usize,
    owner: Owner,
}

impl Buffer {
    /// No bytes.
    pub const fn empty() -> Self {
        Self {
            address: 1,
            len: 0,
            owner: Owner::Caller,
        }
    }

    /// Memory that is not in a region. `verbs` and `ofi` copy it through their own buffers.
    ///
    /// # Safety
    /// From when the buffer is posted until its operation completes or its endpoint is dropped,
    /// the bytes must stay valid and unchanged. Those of a receive or a read must be writable,
    /// and not be read either.
    #[inline(always)]
    pub unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        match len {
            0 => Self::empty(),
            _ => Self {
                address: start.expose_provenance(),
                len,
                owner: Owner::Caller,
            },
        }
    }

    /// Several buffers as one: sends and writes gather from them, receives and reads scatter.
    pub fn concat(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut parts: Vec<_> = parts.into_iter().filter(|part| part.len != 0).collect();
        if parts.len() <= 1 {
            return parts.pop().unwrap_or(Self::empty());
        }
        Self {
            address: 0,
            len: (parts.iter()).fold(0, |sum, part| part.len.saturating_add(sum)),
            owner: Owner::Vector(Arc::new(parts)),
        }
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn whole(memory: &Arc<Memory>) -> Self {
        Self {
            address: memory.address,
            len: memory.len,
            owner: Owner::Region(memory.clone()),
        }
    }

    pub(crate) fn owning(bytes: Vec<u8>) -> Self {
        let bytes = Arc::new(bytes);
        Self {
            address: bytes.as_ptr().expose_provenance(),
            len: bytes.len(),
            owner: Owner::Copy { _bytes: bytes },
        }
    }

    /// A part, which must lie inside.
    pub(crate) fn part(mut self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset);
        self.address += offset;
        self.len = len;
        self
    }

    pub(crate) fn memory(&self) -> Option<&Memory> {
        match &self.owner {
            Owner::Region(memory) => Some(memory),
            Owner::Caller | Owner::Copy { .. } | Owner::Vector(_) => None,
        }
    }

    /// The bytes, if it was made by [`from_raw`](Self::from_raw), and so has nothing to keep alive.
    #[inline(always)]
    pub(crate) fn as_raw(&self) -> Option<*mut [u8]> {
        let start = ptr::with_exposed_provenance_mut(self.address);
        matches!(self.owner, Owner::Caller).then(|| ptr::slice_from_raw_parts_mut(start, self.len))
    }

    /// Whether `test` holds for any region that it points into.
    pub(crate) fn any_memory(&self, test: &impl Fn(&Memory) -> bool) -> bool {
        match &self.owner {
            Owner::Caller | Owner::Copy { .. } => false,
            Owner::Region(memory) => test(memory),
            Owner::Vector(parts) => parts.iter().any(|part| part.any_memory(test)),
        }
    }

    #[inline]
    pub(crate) fn is_contiguous(&self) -> bool {
        !matches!(self.owner, Owner::Vector(_))
    }

    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        self.run_at(0).cast()
    }

    /// The bytes from `offset` that are contiguous in memory. It is empty only at the end.
    #[inline]
    pub(crate) fn run_at(&self, offset: usize) -> *mut [u8] {
        let left = self.len - offset;
        match &self.owner {
            Owner::Vector(parts) => run_in(parts, self.address + offset, left),
            _ => ptr::slice_from_raw_parts_mut(
                ptr::with_exposed_provenance_mut(self.address + offset),
                left,
            ),
        }
    }

    /// [`run_at`](Self::run_at), to copy from.
    #[inline]
    pub(crate) fn span_at(&self, offset: usize) -> Span<'_> {
        // SAFETY: the owner keeps the bytes valid, and only a region's may change.
        unsafe { Span::new(self.run_at(offset), self.is_shared()) }
    }

    /// [`run_at`](Self::run_at), to copy to.
    #[inline]
    pub(crate) fn span_at_mut(&self, offset: usize) -> SpanMut<'_> {
        // SAFETY: the owner keeps the bytes valid. Regions and endpoints refuse read-only memory
        // where it would be written, and a copy is only ever sent.
        unsafe { SpanMut::new(self.run_at(offset)) }
    }

    /// Whether others may change the bytes at any time.
    #[inline]
    pub(crate) fn is_shared(&self) -> bool {
        self.any_memory(&|_| true)
    }

    /// Copies in as much of `source` as fits. The buffer must be writable.
    pub(crate) fn copy_from(&self, source: &[u8]) {
        let mut done = 0;
        while done < source.len().min(self.len) {
            done += self.span_at_mut(done).fill(&source[done..]);
        }
    }

    /// Copies out as many bytes as fit.
    pub(crate) fn copy_to(&self, target: &mut [u8]) {
        let (mut done, mut target) = (0, SpanMut::from(target));
        while done < self.len && target.len() != 0 {
            done += target.fill(self.span_at(done));
        }
    }

    pub(crate) fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.copy_to(&mut bytes);
        bytes
    }
}

#[inline(never)]
fn run_in(parts: &[Buffer], mut offset: usize, most: usize) -> *mut [u8] {
    for part in parts {
        if offset < part.len {
            let run = part.run_at(offset);
            return ptr::slice_from_raw_parts_mut(run.cast(), run.len().min(most));
        }
        offset -= part.len;
    }
    ptr::slice_from_raw_parts_mut(ptr::dangling_mut(), 0)
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len)
    }
}
