//! Start-up: from the user's settings to a runtime.

use xlio_config::Settings;
use xlio_host::Reservations;
use xlio_socket::{Options, Runtime};
use xlio_stats::Obstacle;

use crate::frontend::Preload;
use crate::{
    calls, elf, inline_calls, keeper, log, process, real, rules, sanitizers, signals, table,
};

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
    // Under `dlopen` the program goes on using its sockets through the C library.
    if runtime.is_some() && elf::is_before_c_library() {
        calls::passing::take_inherited();
    }
    real::set_errno(errno);
}

fn install(settings: &Settings) -> Option<&'static Runtime> {
    let mut options = Options::from(settings);
    let is_idle = |options: &Options| options.interfaces.is_empty() && !options.local;
    if is_idle(&options) {
        let _ = Obstacle::ForAll
            .publish("XLIO_INTERFACES is empty and XLIO_LOCAL is off; set one of them");
        return None;
    }
    if let Some(name) = sanitizers::incompatible() {
        let cause = format!("the program runs under {name}, which cannot follow the library");
        tracing::info!("{cause}");
        let _ = Obstacle::ForAll.publish(&format!("{cause}; build it without"));
        return None;
    }
    options.obey_sandbox();
    if is_idle(&options) {
        return None;
    }
    options.keeper = (settings.acceleration_control.keeper && !options.interfaces.is_empty())
        .then(|| keeper::launch(&options.interfaces))
        .flatten();
    if !settings.acceleration_control.check_inline_calls {
        inline_calls::disable();
    }
    Reservations::observe(table::reserve);
    process::claim_process();
    calls::fork::install_handlers();
    calls::lookup::start();
    signals::catch_faults();
    process::find_thread_flag();
    Some(Runtime::install(options, &Preload))
}
