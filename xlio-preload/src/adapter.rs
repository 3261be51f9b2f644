//! From the user's settings to those of `mlx5` rings.

use std::time::Duration;

use xlio_config::Settings;
use xlio_config::settings::TimestampClock;
use xlio_socket::{Mlx5Options, Moderation, Strides, Timestamps};

pub(crate) fn options(settings: &Settings) -> Mlx5Options {
    let (striding, sending) = (
        &settings.hardware_features.striding_rq,
        &settings.performance.rings.tx,
    );
    let wanted = &settings.performance.completion_queue.interrupt_moderation;
    let short = |value: i32| value.clamp(0, u16::MAX.into()) as u16;
    let mut options = Mlx5Options::default();
    options.relaxed_ordering = settings.hardware_features.relaxed_ordering;
    options.striding = striding.enable.then_some(Strides {
        count: striding.strides_num,
        bytes: striding.stride_size,
    });
    options.max_inline = sending.max_inline_size as usize;
    options.completion_batch = sending.completion_batch_size;
    options.moderation =
        wanted.enable.then(
            || match u64::try_from(wanted.adaptive_change_frequency_msec) {
                Ok(millis @ 1..) => Moderation::Adaptive {
                    interrupts_per_second: wanted.adaptive_interrupt_per_sec.max(1) as u32,
                    max_frames: short(wanted.adaptive_count),
                    max_micros: short(wanted.adaptive_period_usec),
                    interval: Duration::from_millis(millis),
                },
                _ => Moderation::Fixed {
                    frames: short(wanted.packet_count),
                    micros: short(wanted.period_usec),
                },
            },
        );
    options.timestamps = match settings.network.timing.hw_ts_conversion {
        TimestampClock::Disable => Timestamps::Off,
        TimestampClock::RawHw => Timestamps::Adapter,
        _ => Timestamps::System,
    };
    options
}
