//! Log lines, on standard error or in a file. A full subscriber would weigh more than the stack.

use std::fmt::{self, Write as _};
use std::fs::OpenOptions;
use std::io::{IsTerminal, Write as _};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};
use xlio_config::{LogLevel, Settings};

/// From least to most. `LEVEL` is an index.
const FILTERS: [LevelFilter; 6] = [
    LevelFilter::OFF,
    LevelFilter::ERROR,
    LevelFilter::WARN,
    LevelFilter::INFO,
    LevelFilter::DEBUG,
    LevelFilter::TRACE,
];
static LEVEL: AtomicUsize = AtomicUsize::new(0);
static DETAILS: AtomicU32 = AtomicU32::new(0);

struct Log {
    settings: xlio_config::settings::Log,
    start: Instant,
}

fn set_level(level: LogLevel) {
    // Upstream's default is `info`, at which a healthy run prints nothing.
    let index = match level {
        level if level < LogLevel::Error => 0,
        LogLevel::Error => 1,
        LogLevel::Warn | LogLevel::Info => 2,
        LogLevel::Details => 3,
        LogLevel::Debug => 4,
        _ => 5,
    };
    LEVEL.store(index, Relaxed);
}

fn filter() -> LevelFilter {
    FILTERS[LEVEL.load(Relaxed)]
}

/// While the program runs.
pub(crate) fn change(level: Option<&str>, details: Option<u32>) {
    if let Some(level) = level.and_then(LogLevel::parse) {
        set_level(level);
        tracing::callsite::rebuild_interest_cache();
    }
    if let Some(details) = details {
        DETAILS.store(details, Relaxed);
    }
}

pub(crate) fn start(settings: &Settings) {
    set_level(settings.monitor.log.level);
    DETAILS.store(settings.monitor.log.details, Relaxed);
    let mut settings = settings.monitor.log.clone();
    // Daemons change their directory.
    if let Some(path) = std::path::absolute(&settings.file_path)
        .ok()
        .and_then(|path| path.into_os_string().into_string().ok())
    {
        settings.file_path = path;
    }
    let _ = tracing::subscriber::set_global_default(Log {
        settings,
        start: Instant::now(),
    });
}

/// Logs at one of upstream's levels, from 0 for a panic up.
pub(crate) fn at(level: i32, text: fmt::Arguments<'_>) {
    match level {
        ..=1 => tracing::error!("{text}"),
        2 | 3 => tracing::warn!("{text}"),
        4 => tracing::info!("{text}"),
        _ => tracing::debug!("{text}"),
    }
}

pub(crate) fn fatal(error: &impl fmt::Display) {
    to_stderr(&format!("xlio: error: {error}\n"));
}

/// The standard library's handle has a lock, which `fork` could catch held.
fn to_stderr(line: &str) {
    // SAFETY: the buffer is valid.
    unsafe {
        crate::real::syscall(
            libc::SYS_write,
            2,
            line.as_ptr() as usize,
            line.len(),
            0,
            0,
            0,
        )
    };
}

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        !metadata.is_span() && filter() >= *metadata.level()
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(filter())
    }

    fn event(&self, event: &Event<'_>) {
        let pid = std::process::id();
        // Opened for each line: a descriptor that we kept could be closed or taken by the program.
        let file = self.settings.path_for(pid).and_then(|path| {
            OpenOptions::new()
                .append(true)
                .create(true)
                .mode(0o600)
                .open(path)
                .ok()
        });
        let (name, colour) = match *event.metadata().level() {
            Level::ERROR => ("error", 31),
            Level::WARN => ("warning", 33),
            Level::INFO => ("details", 36),
            _ => ("debug", 2),
        };
        let coloured = self.settings.colors
            && file.is_none()
            && std::io::stderr().is_terminal()
            && std::env::var_os("NO_COLOR").is_none();
        let mut line = if coloured {
            format!("xlio: \x1b[{colour}m{name}\x1b[0m: ")
        } else {
            format!("xlio: {name}: ")
        };
        // SAFETY: always safe.
        let details = [
            ("tid", unsafe { libc::gettid() } as u128),
            ("pid", pid.into()),
            ("ms", self.start.elapsed().as_millis()),
        ];
        for (name, value) in details.iter().take(DETAILS.load(Relaxed) as usize).rev() {
            let _ = write!(line, "{name}={value} ");
        }
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| {
            for character in format!("{value:?}").chars() {
                if character.is_control() {
                    line.extend(character.escape_default())
                } else {
                    line.push(character)
                }
            }
        });
        line.push('\n');
        match file {
            Some(mut file) => drop(file.write_all(line.as_bytes())),
            None => to_stderr(&line),
        }
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
