//! A connection's options, brought into range and packed small.

use std::num::{NonZeroU32, NonZeroU64};

use super::MAX_BUFFER;
use crate::TcpOptions;
use crate::time::{MILLISECOND, nanos};

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(Rust, packed)]
pub(super) struct Probing {
    /// In milliseconds.
    idle: NonZeroU32,
    interval: u32,
    pub probes: u8,
}

impl Probing {
    pub fn idle(self) -> u64 {
        u64::from(self.idle.get()) * MILLISECOND
    }

    pub fn interval(self) -> u64 {
        u64::from(self.interval) * MILLISECOND
    }
}

/// The fields mean what those of [`TcpOptions`] do.
#[derive(Clone, Copy)]
pub(super) struct Settings {
    pub nodelay: bool,
    pub cork: bool,
    pub quickack: bool,
    pub zero_copy: bool,
    pub leaves_time_wait: bool,
    pub slow_start_after_idle: bool,
    pub min_tso_segments: u8,
    pub send_buffer: u32,
    pub recv_buffer: u32,
    pub recv_lowat: u32,
    pub notsent_lowat: u32,
    pub keepalive: Option<Probing>,
    pub user_timeout: Option<NonZeroU64>,
    pub max_pacing_rate: Option<NonZeroU64>,
}

impl Settings {
    pub fn new(options: &TcpOptions) -> Self {
        let recv_buffer = options.recv_buffer.clamp(1, MAX_BUFFER);
        let millis = |time| (nanos(time) / MILLISECOND).clamp(1, u32::MAX.into()) as u32;
        Self {
            nodelay: options.nodelay,
            cork: options.cork,
            quickack: options.quickack,
            zero_copy: options.zero_copy,
            leaves_time_wait: options.leaves_time_wait,
            slow_start_after_idle: options.slow_start_after_idle,
            min_tso_segments: options.min_tso_segments.min(u8::MAX.into()) as u8,
            send_buffer: options.send_buffer.clamp(1, MAX_BUFFER),
            recv_buffer,
            recv_lowat: options.recv_lowat.min(recv_buffer / 2).max(1),
            notsent_lowat: options.notsent_lowat.max(1),
            keepalive: options.keepalive.map(|keepalive| Probing {
                idle: NonZeroU32::MIN.saturating_add(millis(keepalive.idle) - 1),
                interval: millis(keepalive.interval),
                probes: keepalive.probes.min(u8::MAX.into()) as u8,
            }),
            user_timeout: options.user_timeout.map(nanos).and_then(NonZeroU64::new),
            max_pacing_rate: options
                .max_pacing_rate
                .and_then(|rate| NonZeroU64::new(rate.max(1))),
        }
    }
}
