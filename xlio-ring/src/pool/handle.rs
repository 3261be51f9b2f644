//! Names for bytes in a pool.

/// One reference to some bytes of a block. Give it back with [`crate::Pool::release`].
#[derive(Debug)]
#[must_use = "a handle that is dropped leaks its block"]
pub struct Buf(pub(super) Span);

/// Bytes of a block, named without a reference. Meaningful while a [`Buf`] holds the block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub(super) block: u32,
    pub(super) start: u32,
    pub(super) end: u32,
}

impl Span {
    /// How many bytes it names.
    #[inline]
    pub fn len(self) -> usize {
        (self.end - self.start) as usize
    }

    /// Whether it names none.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.start == self.end
    }

    /// At most `len` bytes from `offset` on.
    #[inline]
    pub fn slice(self, offset: usize, len: usize) -> Span {
        let start = self.start + offset.min(self.len()) as u32;
        let end = start + len.min((self.end - start) as usize) as u32;
        Span { start, end, ..self }
    }
}

/// A handle that holds nothing, and need not be released.
impl Default for Buf {
    #[inline]
    fn default() -> Self {
        Self(Span {
            block: super::NONE,
            start: 0,
            end: 0,
        })
    }
}

impl Buf {
    /// The bytes that it holds.
    #[inline]
    pub fn span(&self) -> Span {
        self.0
    }

    /// How many bytes it holds.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it holds none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Drops bytes from the front.
    #[inline]
    pub fn advance(&mut self, count: usize) {
        self.0 = self.0.slice(count, usize::MAX);
    }

    /// The same reference, to at most `len` bytes from `offset` on.
    #[inline]
    pub fn slice(self, offset: usize, len: usize) -> Buf {
        Buf(self.0.slice(offset, len))
    }

    /// Drops bytes from the back.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.0 = self.0.slice(0, len);
    }
}
