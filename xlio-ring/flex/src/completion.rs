//! A transmit completion in sixteen bytes.

/// The end of a frame that was [pushed with a report](crate::Transmit::push_reported).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// Its queue.
    pub queue: u16,
    /// What pushing it gave.
    pub position: u16,
    /// 0 if it was sent. Otherwise an mlx5 syndrome: 1 for a frame that the ring cannot take.
    pub syndrome: u8,
    /// The adapter's clock, where a [`Bus`](crate::Bus) was told.
    pub ticks: u64,
}

const _: () = assert!(size_of::<Completion>() <= 16);
