//! The settings of an `mlx5` ring.

use std::time::Duration;

/// The settings of an `mlx5` ring.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mlx5Options {
    /// Registers the ring's own memory with `IBV_ACCESS_RELAXED_ORDERING`, but never the caller's.
    pub relaxed_ordering: bool,
    /// Packs frames into large buffers, where the adapter can. `None` gives each frame its own.
    pub striding: Option<Strides>,
    /// The largest frame that is copied into its WQE, up to 884. Default 204.
    pub max_inline: usize,
    /// Most sends for one CQE, from 1 to 64. Default 64.
    pub completion_batch: u32,
    /// How interrupts are held back. `None` never does.
    pub moderation: Option<Moderation>,
    /// The clock of received frames' timestamps.
    pub timestamps: Timestamps,
    /// Has the adapter give TCP and UDP frames their [hash](crate::RxPiece::flow_hash).
    pub hash_flows: bool,
    /// Uses the process's one protection domain for the adapter, which outlives the ring. Memory keys
    /// then hold on every ring with this setting. Otherwise the ring opens the adapter for itself.
    pub shares_domain: bool,
}

impl Default for Mlx5Options {
    fn default() -> Self {
        Self {
            relaxed_ordering: false,
            striding: Some(Strides {
                count: 2048,
                bytes: 64,
            }),
            max_inline: 204,
            completion_batch: 64,
            moderation: Some(Moderation::Adaptive {
                interrupts_per_second: 10_000,
                max_frames: 500,
                max_micros: 1000,
                interval: Duration::from_secs(1),
            }),
            timestamps: Timestamps::System,
            hash_flows: false,
            shares_domain: false,
        }
    }
}

/// The shape of a receive buffer. Each number goes to the nearest power of two that the adapter has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strides {
    /// Strides in a buffer.
    pub count: u32,
    /// Bytes in a stride. A frame takes whole strides.
    pub bytes: u32,
}

/// How long the adapter may wait before it wakes a sleeping receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Moderation {
    /// Until either is reached.
    Fixed {
        /// Frames.
        frames: u16,
        /// Microseconds since the first.
        micros: u16,
    },
    /// Only under a stream of frames, and as long as it takes to keep to a rate of interrupts.
    Adaptive {
        /// The rate.
        interrupts_per_second: u32,
        /// A ceiling on the frames.
        max_frames: u16,
        /// A ceiling on the microseconds.
        max_micros: u16,
        /// The least time between adjustments.
        interval: Duration,
    },
}

/// The clock of received frames' timestamps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Timestamps {
    /// They are zero.
    Off,
    /// Nanoseconds since the adapter started.
    Adapter,
    /// The adapter's, kept in step with `CLOCK_REALTIME`.
    System,
}
