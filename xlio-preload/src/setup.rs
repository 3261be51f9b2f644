//! Start-up: from the user's settings to a runtime.

use std::time::Duration;

use xlio_config::settings::Toggle;
use xlio_config::{CongestionControl, Settings};
use xlio_host::Reservations;
use xlio_socket::{
    Backend, Congestion, InterfaceName, Monitoring, Options, Report, Runtime, WorkerPolicy,
};

use crate::frontend::Preload;
use crate::{calls, keeper, log, process, real, rules, table};

pub(crate) extern "C" fn load() {
    let errno = real::errno();
    real::resolve_all();
    let loaded = xlio_config::load().unwrap_or_else(|error| {
        log::fatal(&error);
        // SAFETY: always safe.
        unsafe { real::_exit(xlio_config::Error::EXIT_STATUS) };
        std::process::abort()
    });
    log::start(&loaded.settings);
    loaded
        .warnings
        .iter()
        .for_each(|warning| tracing::warn!("{warning}"));
    if tracing::enabled!(tracing::Level::INFO) {
        loaded
            .summary()
            .into_iter()
            .for_each(|line| tracing::info!("{line}"));
    }
    let runtime = install(&loaded.settings);
    rules::keep(loaded.settings);
    let _ = process::RUNTIME.set(runtime);
    real::set_errno(errno);
}

fn install(settings: &Settings) -> Option<&'static Runtime> {
    let mut options = options(settings);
    let is_idle = |options: &Options| options.interfaces.is_empty() && !options.local;
    if let Some(call) = (!is_idle(&options))
        .then(xlio_host::seccomp::fatal_call)
        .flatten()
    {
        let cause = format_args!(
            "a seccomp filter would kill the process for calling {}",
            call.name()
        );
        if options.interfaces.is_empty() {
            tracing::info!("{cause}");
        } else {
            tracing::warn!("no interface is accelerated: {cause}");
        }
        options.interfaces.clear();
        options.local &= call.is_only_for_rings();
    }
    if is_idle(&options) {
        return None;
    }
    options.keeper = (settings.acceleration_control.keeper && !options.interfaces.is_empty())
        .then(|| keeper::launch(&options.interfaces))
        .flatten();
    Reservations::observe(table::reserve);
    process::claim_process();
    calls::fork::install_handlers();
    calls::lookup::start();
    Some(Runtime::install(options, &Preload))
}

fn options(settings: &Settings) -> Options {
    let (protocols, performance) = (&settings.network.protocols, &settings.performance);
    let spin = |micros: i32| u64::try_from(micros).map_or(Duration::MAX, Duration::from_micros);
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
    options.mlx5 = crate::adapter::options(settings);
    options.local = settings.acceleration_control.local;
    options.accelerate = settings.acceleration_control.default_acceleration;
    options.adopt_after = settings.acceleration_control.adopt_after;
    if settings.core.resources.memory_limit != 0 {
        options.memory_limit = settings.core.resources.memory_limit as usize;
    }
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
    options.yield_interval = performance.polling.yield_on_poll.try_into().unwrap_or(0);
    options.send_buffer = protocols.tcp.wmem.try_into().unwrap_or(u32::MAX);
    options.min_datagram_buffer = performance.override_rcvbuf_limit;
    options.nodelay = protocols.tcp.nodelay.enable;
    options.quickack = protocols.tcp.quickack;
    options.autocork = protocols.tcp.autocork;
    options.abort_on_close = protocols.tcp.linger_0;
    options.congestion = match protocols.tcp.congestion_control {
        CongestionControl::Reno => Congestion::NewReno,
        CongestionControl::Disable => Congestion::None,
        _ => Congestion::Cubic,
    };
    options.blocking_spin = spin(performance.polling.blocking_rx_poll_usec);
    options.multiplex_spin = spin(performance.polling.iomux.poll_usec);
    options.kernel_poll_ratio = performance.polling.rx_kernel_fd_attention_level;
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
    options.monitoring = monitoring(&settings.monitor);
    options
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
