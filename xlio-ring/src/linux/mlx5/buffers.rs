//! The memory that frames arrive in. All ports of a ring share it.

use std::io;
use std::sync::Arc;

use xlio_verbs::mlx5::Striding;

use super::Strides;
use crate::Pool;
use crate::linux::queue_depth::receive_buffers;
use crate::pool::mapping::{self, Mapping};

const MAX_BUFFER: u32 = 16 << 20;

/// The sizes of a port's receive queue.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// Logarithms of the bytes in a stride, and of the strides in a buffer: 0 on a plain queue.
    pub stride_shift: u32,
    pub strides_shift: u32,
    pub buffers: u32,
}

impl Shape {
    pub fn new(
        max_frame: usize,
        striding: Option<(Strides, Striding)>,
        wanted_buffers: u32,
    ) -> Self {
        let frame_shift = max_frame.max(2048).next_power_of_two().ilog2();
        let fit = |wanted: u32, range: &std::ops::RangeInclusive<u32>| {
            wanted.max(1).ilog2().min(*range.end()).max(*range.start())
        };
        let packed = striding.map(|(wanted, limits)| {
            let stride = fit(wanted.bytes, &limits.stride_bytes);
            // A CQE has 14 bits for the strides that it uses up.
            (
                stride,
                fit(
                    wanted.count.min(MAX_BUFFER >> stride).min(1 << 13),
                    &limits.strides,
                ),
            )
        });
        let (stride_shift, strides_shift) = packed
            .filter(|&(stride, strides)| strides > 0 && stride + strides > frame_shift)
            .unwrap_or((frame_shift, 0));
        let fewest = if strides_shift == 0 { 512 } else { 4 };
        let buffers =
            receive_buffers(wanted_buffers, 1 << (stride_shift + strides_shift)).max(fewest);
        Self {
            stride_shift,
            strides_shift,
            buffers: buffers as u32,
        }
    }

    pub fn is_striding(&self) -> bool {
        self.strides_shift > 0
    }

    #[inline(always)]
    pub fn buffer_shift(&self) -> u32 {
        self.stride_shift + self.strides_shift
    }
}

/// Half as many buffers again as are posted, to stand in for those that the caller holds frames of.
pub struct Buffers {
    pub memory: Arc<Mapping>,
    pub shape: Shape,
    /// For each buffer, its frames on loan, and one more while it is posted or spare.
    pub users: Vec<u32>,
    pub spare: Vec<u32>,
    /// Each port may need a spare for the buffer that it is filling.
    reserve: usize,
}

impl Buffers {
    pub fn new(shape: Shape, ports: usize, huge_pages: bool) -> io::Result<Self> {
        let count = shape.buffers * ports as u32 + shape.buffers / 2 + ports as u32 - 1;
        let map = if huge_pages {
            mapping::huge
        } else {
            mapping::anonymous
        };
        let memory = map((count as usize) << shape.buffer_shift())?;
        Ok(Self {
            memory: Arc::new(mapping::faulted_in(memory)),
            shape,
            users: vec![1; count as usize],
            spare: (0..count).rev().collect(),
            reserve: ports,
        })
    }

    #[inline(always)]
    pub fn start(&self, buffer: u32) -> *mut u8 {
        self.memory
            .start()
            .wrapping_add((buffer as usize) << self.shape.buffer_shift())
    }

    /// Counts a loan that has come back.
    ///
    /// # Safety
    /// The buffer exists.
    #[inline(always)]
    pub unsafe fn end_loan(&mut self, buffer: u32) {
        // SAFETY: passed on to the caller.
        let users = unsafe { self.users.get_unchecked_mut(buffer as usize) };
        *users -= 1;
        if *users == 0 {
            std::hint::cold_path();
            *users = 1;
            // The list has room for all. The test lets the compiler leave out the call that would grow it.
            if self.spare.len() != self.spare.capacity() {
                self.spare.push(buffer);
            }
        }
    }

    /// Takes back one loan, whose pool entry the next can reuse, and more while spares are short.
    #[inline]
    pub fn collect(&mut self, pool: &mut Pool) {
        while let Some(buffer) = pool.take_back() {
            assert!((buffer as usize) < self.users.len());
            // SAFETY: as just checked.
            unsafe { self.end_loan(buffer) };
            if self.can_lend() {
                break;
            }
        }
    }

    #[inline(always)]
    pub fn can_lend(&self) -> bool {
        self.spare.len() >= self.reserve
    }
}
