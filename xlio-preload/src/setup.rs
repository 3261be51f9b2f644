//! Start-up: from the user's settings to a runtime.

use xlio_config::Settings;
use xlio_host::Reservations;
use xlio_socket::{Options, Runtime};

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
    let mut options = Options::from(settings);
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
