//! From the user's settings to a runtime's options.

use std::net::SocketAddr;
use std::time::Duration;

use xlio_config::settings::{Polling, RingOwner, Rings, SkipPoll, TimestampClock, Toggle};
use xlio_config::{CongestionControl, Rules, Settings};

use crate::{
    Backend, Congestion, InterfaceName, Mlx5Options, Moderation, Monitoring, Options, Report, Role,
    Strides, Timestamps, WorkerPolicy,
};

/// Saved files have it whether or not their user has tuned it.
const UPSTREAM_RX_BUFFERS: u32 = 32_768;
/// Every connection starts on the kernel, so no setting keeps a wait from its descriptors for longer.
const MAX_KERNEL_PAUSE: Duration = Duration::from_micros(250);

/// Everything but [`Options::keeper`], which depends on the frontend.
impl From<&Settings> for Options {
    fn from(settings: &Settings) -> Self {
        options(settings)
    }
}

impl Role {
    /// What the user's rules say of this use, as an answer to [`Frontend::allows`](crate::Frontend::allows).
    pub fn verdict(
        self,
        rules: &Rules,
        first: SocketAddr,
        second: Option<SocketAddr>,
    ) -> Option<bool> {
        let role = match self {
            Self::TcpServer => xlio_config::Role::TcpServer,
            Self::TcpClient => xlio_config::Role::TcpClient,
            Self::UdpReceiver => xlio_config::Role::UdpReceiver,
            Self::UdpSender => xlio_config::Role::UdpSender,
            Self::UdpConnect => xlio_config::Role::UdpConnect,
        };
        rules.verdict(role, first, second)
    }
}

fn options(settings: &Settings) -> Options {
    let (protocols, performance) = (&settings.network.protocols, &settings.performance);
    let interface = |interface: &xlio_config::Interface| {
        InterfaceName::new(
            interface.name.clone(),
            interface.backend.map(|backend| match backend {
                xlio_config::Backend::Xdp => Backend::Xdp,
                xlio_config::Backend::Mlx5 => Backend::Mlx5,
                _ => Backend::Packet,
            }),
        )
    };
    let mut options = Options::default();
    let control = &settings.acceleration_control;
    options.interfaces = control.interfaces.iter().map(interface).collect();
    let found = InterfaceName::with_adapters(options.interfaces.clone());
    if control.find_adapters {
        options.interfaces = found;
    }
    options.mlx5 = mlx5(settings);
    options.local = settings.acceleration_control.local;
    // Servers change their directory. An empty path gives `None`.
    options.daemon_directory = std::path::absolute(&settings.core.daemon.dir).ok();
    options.accelerate = settings.acceleration_control.default_acceleration;
    options.always_adopt = settings.acceleration_control.always_adopt;
    options.adopt_after = settings.acceleration_control.adopt_after;
    if settings.core.resources.memory_limit != 0 {
        options.memory_limit = settings.core.resources.memory_limit as usize;
    }
    options.huge_pages = settings.core.resources.hugepages.enable;
    options.mtu = Some(protocols.ip.mtu).filter(|&mtu| mtu != 0);
    options.mss = u16::try_from(protocols.tcp.mss)
        .ok()
        .filter(|&mss| mss != 0);
    let tso = &settings.hardware_features.tcp.tso;
    options.max_tso = match tso.enable {
        Toggle::Disable => 0,
        _ => tso.max_size.try_into().unwrap_or(usize::MAX),
    };
    options.multicast_loop = settings.network.multicast.mc_loopback;
    options.send_buffer = protocols.tcp.wmem.try_into().unwrap_or(u32::MAX);
    options.min_datagram_buffer = performance.override_rcvbuf_limit;
    options.nodelay = protocols.tcp.nodelay.enable;
    options.nodelay_threshold = protocols.tcp.nodelay.byte_threshold;
    options.quickack = protocols.tcp.quickack;
    options.autocork = protocols.tcp.autocork;
    options.abort_on_close = protocols.tcp.linger_0;
    options.congestion = match protocols.tcp.congestion_control {
        CongestionControl::Reno => Congestion::NewReno,
        CongestionControl::Disable => Congestion::None,
        _ => Congestion::Cubic,
    };
    polling(&performance.polling, &mut options);
    // Turning it off would stall a connection whose program is elsewhere, so 0 only makes it slow.
    let drain =
        Some(performance.completion_queue.periodic_drain_msec).filter(|&millis| millis != 0);
    options.drain_interval = Duration::from_millis(drain.unwrap_or(100).into());
    options.neighbour_interval = Duration::from_millis(
        settings
            .network
            .neighbor
            .update_interval_msec
            .max(100)
            .into(),
    );
    options.housekeeping_cpus = performance.threading.cpu_affinity.to_vec();
    options.workers = performance.threading.worker_threads as usize;
    options.worker_cpus = performance.threading.worker_cpus.to_vec();
    if performance.threading.worker_policy == xlio_config::settings::WorkerPolicy::LeastLoaded {
        options.worker_policy = WorkerPolicy::LeastLoaded;
    }
    rings(&performance.rings, &mut options);
    options.monitoring = monitoring(&settings.monitor);
    options
}

fn polling(settings: &Polling, options: &mut Options) {
    let spin = |micros: i32| u64::try_from(micros).map_or(Duration::MAX, Duration::from_micros);
    options.blocking_spin = spin(settings.blocking_rx_poll_usec);
    options.multiplex_spin = spin(settings.iomux.poll_usec);
    options.yield_interval = settings.yield_on_poll.try_into().unwrap_or(0);
    options.kernel_poll_ratio = settings.rx_kernel_fd_attention_level;
    options.polls_before_read = settings.skip_cq_on_rx == SkipPoll::Disable;
    // With smaller batches, a program that calls seldom would let the ring overflow.
    options.poll_batch = (settings.max_rx_poll_batch as usize).clamp(options.poll_batch, 1024);
    // Upstream counts polls and calls. Its default counts stand for our default times.
    let (iomux, default) = (&settings.iomux, Polling::default().iomux);
    let scaled = |usual: Duration, count: u32, default: u32| match count {
        0 => MAX_KERNEL_PAUSE,
        _ => (usual * count / default).min(MAX_KERNEL_PAUSE),
    };
    options.multiplex_kernel_interval = scaled(
        options.multiplex_kernel_interval,
        iomux.poll_os_ratio,
        default.poll_os_ratio,
    );
    options.multiplex_kernel_pause = match iomux.skip_os {
        1 => Duration::ZERO,
        calls => scaled(options.multiplex_kernel_pause, calls, default.skip_os),
    };
}

/// An engine's ring both receives and sends, so a transmit setting counts where its twin has the default.
fn rings(settings: &Rings, options: &mut Options) {
    fn either<T: PartialEq>(rx: T, tx: T, default: T) -> T {
        if rx == default { tx } else { rx }
    }
    let (rx, tx, default) = (&settings.rx, &settings.tx, Rings::default().rx);
    if rx.ring_elements_count != UPSTREAM_RX_BUFFERS {
        options.rx_buffers = rx.ring_elements_count;
    }
    options.max_engines = match either(
        rx.allocation_logic,
        tx.allocation_logic,
        default.allocation_logic,
    ) {
        RingOwner::PerInterface | RingOwner::PerIpAddress => 1,
        _ => settings.max_per_interface.try_into().unwrap_or(0),
    };
    options.migration_calls = either(
        rx.migration_ratio,
        tx.migration_ratio,
        default.migration_ratio,
    )
    .try_into()
    .ok();
}

fn monitoring(settings: &xlio_config::settings::Monitor) -> Monitoring {
    // Daemons change their directory. An empty path gives `None`.
    let path = |path: &str| std::path::absolute(path).ok();
    let (stats, mut options) = (&settings.stats, Monitoring::default());
    options.group = Some(stats.shmem_dir.clone()).filter(|group| !group.is_empty());
    if stats.fd_num != 0 {
        options.max_sockets = stats.fd_num as usize;
    }
    options.count_spinning = stats.cpu_usage;
    options.socket_file = path(&stats.file_path);
    options.capture = path(&settings.capture.file_path);
    options.report = match (settings.report.mode, path(&settings.report.file_path)) {
        (Toggle::Auto, Some(path)) => Report::OnShortage(path),
        (Toggle::Enable, Some(path)) => Report::Always(path),
        _ => Report::Never,
    };
    options
}

fn mlx5(settings: &Settings) -> Mlx5Options {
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
