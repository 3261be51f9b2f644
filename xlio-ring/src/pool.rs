//! Packet memory: counted blocks in a few sizes, reached through move-only handles.

/// Block sizes. The largest holds a 64 kB frame with its link header.
const CLASSES: [usize; 4] = [256, 2048, 16 << 10, 68 << 10];

/// One reference to some bytes of a block. Give it back with [`Pool::release`].
#[derive(Debug)]
#[must_use = "a handle that is dropped leaks its block"]
pub struct Buf(Span);

/// Bytes of a block, named without a reference. Meaningful while a [`Buf`] holds the block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    block: u32,
    start: u32,
    end: u32,
}

impl Span {
    /// How many bytes it names.
    pub fn len(self) -> usize {
        (self.end - self.start) as usize
    }

    /// Whether it names none.
    pub fn is_empty(self) -> bool {
        self.start == self.end
    }

    /// At most `len` bytes from `offset` on.
    pub fn slice(self, offset: usize, len: usize) -> Span {
        let start = self.start + offset.min(self.len()) as u32;
        let end = start + len.min((self.end - start) as usize) as u32;
        Span { start, end, ..self }
    }
}

impl Buf {
    /// The bytes that it holds.
    pub fn span(&self) -> Span {
        self.0
    }

    /// How many bytes it holds.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Drops bytes from the front.
    pub fn advance(&mut self, count: usize) {
        self.0 = self.0.slice(count, usize::MAX);
    }

    /// Drops bytes from the back.
    pub fn truncate(&mut self, len: usize) {
        self.0 = self.0.slice(0, len);
    }
}

struct Block {
    bytes: Box<[u8]>,
    references: u32,
    /// Bytes before this offset are written, and never change while the block is held.
    filled: u32,
    class: u8,
}

/// Packet memory that grows on demand up to a limit.
pub struct Pool {
    blocks: Vec<Block>,
    free: [Vec<u32>; CLASSES.len()],
    limit: usize,
    in_use: usize,
}

impl Pool {
    /// The most bytes that one block holds.
    pub const MAX_BLOCK: usize = CLASSES[CLASSES.len() - 1];

    /// An empty pool that lends at most `limit` bytes.
    pub fn new(limit: usize) -> Self {
        Self {
            blocks: Vec::new(),
            free: Default::default(),
            limit,
            in_use: 0,
        }
    }

    /// An empty handle with room for `capacity` bytes, or for [`Self::MAX_BLOCK`] if that is less.
    pub fn alloc(&mut self, capacity: usize) -> Option<Buf> {
        let class = CLASSES
            .iter()
            .position(|&size| size >= capacity)
            .unwrap_or(CLASSES.len() - 1);
        if self.in_use + CLASSES[class] > self.limit {
            return None;
        }
        self.in_use += CLASSES[class];
        let block = self.free[class].pop().unwrap_or_else(|| {
            let bytes = vec![0; CLASSES[class]].into_boxed_slice();
            self.blocks.push(Block {
                bytes,
                references: 0,
                filled: 0,
                class: class as u8,
            });
            self.blocks.len() as u32 - 1
        });
        let state = &mut self.blocks[block as usize];
        (state.references, state.filled) = (1, 0);
        Some(Buf(Span {
            block,
            start: 0,
            end: 0,
        }))
    }

    /// How many bytes [`Self::append`] would take: none unless `buf` ends where its block is filled.
    pub fn room(&self, buf: &Buf) -> usize {
        let block = &self.blocks[buf.0.block as usize];
        if block.filled == buf.0.end {
            block.bytes.len() - block.filled as usize
        } else {
            0
        }
    }

    /// Adds as much of `data` as there is room for, and says how much that was.
    pub fn append(&mut self, buf: &mut Buf, data: &[u8]) -> usize {
        let count = data.len().min(self.room(buf));
        let block = &mut self.blocks[buf.0.block as usize];
        block.bytes[buf.0.end as usize..][..count].copy_from_slice(&data[..count]);
        block.filled += count as u32;
        buf.0.end += count as u32;
        count
    }

    /// Like [`Self::append`], from another block of this pool.
    pub fn append_span(&mut self, buf: &mut Buf, from: Span) -> usize {
        let from = from.slice(0, self.room(buf));
        let Ok([to, source]) = self
            .blocks
            .get_disjoint_mut([buf.0.block as usize, from.block as usize])
        else {
            return 0;
        };
        to.bytes[buf.0.end as usize..][..from.len()]
            .copy_from_slice(&source.bytes[from.start as usize..from.end as usize]);
        to.filled += from.len() as u32;
        buf.0.end += from.len() as u32;
        from.len()
    }

    /// The bytes that `span` names.
    pub fn bytes(&self, span: Span) -> &[u8] {
        &self.blocks[span.block as usize].bytes[span.start as usize..span.end as usize]
    }

    /// Another reference to bytes that are already held.
    pub fn retain(&mut self, span: Span) -> Buf {
        self.blocks[span.block as usize].references += 1;
        Buf(span)
    }

    /// Gives a reference back. The last one frees the block.
    pub fn release(&mut self, buf: Buf) {
        let block = &mut self.blocks[buf.0.block as usize];
        block.references -= 1;
        if block.references == 0 {
            self.in_use -= block.bytes.len();
            self.free[usize::from(block.class)].push(buf.0.block);
        }
    }

    /// The size of the block that `buf` keeps from being reused.
    pub fn footprint(&self, buf: &Buf) -> usize {
        self.blocks[buf.0.block as usize].bytes.len()
    }

    /// Bytes in blocks that are held.
    pub fn in_use(&self) -> usize {
        self.in_use
    }

    /// Whether so little is left that holders should pack their bytes and take no more than they must.
    pub fn is_low(&self) -> bool {
        self.in_use > self.limit - self.limit / 4
    }
}
