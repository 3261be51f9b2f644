//! Log lines of a thread that cannot write them, because it has none of the process's descriptors.

use std::fmt::{Debug, Write};
use std::sync::{Arc, Mutex};

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};
use xlio_host::sync::lock;

pub(super) struct DeferredLog {
    level: LevelFilter,
    lines: Mutex<Vec<(Level, String)>>,
}

impl DeferredLog {
    pub(super) fn new() -> Arc<Self> {
        let (level, lines) = (LevelFilter::current(), Mutex::default());
        Arc::new(Self { level, lines })
    }

    /// Keeps what `task` logs.
    pub(super) fn collect<T>(self: &Arc<Self>, task: impl FnOnce() -> T) -> T {
        tracing::subscriber::with_default(self.clone(), task)
    }

    /// Logs it on the calling thread.
    pub(super) fn replay(&self) {
        for (level, line) in std::mem::take(&mut *lock(&self.lines)) {
            match level {
                Level::ERROR => tracing::error!("{line}"),
                Level::WARN => tracing::warn!("{line}"),
                Level::INFO => tracing::info!("{line}"),
                _ => tracing::debug!("{line}"),
            }
        }
    }
}

impl Subscriber for DeferredLog {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && self.level >= *metadata.level()
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level)
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| _ = write!(line, "{value:?}"));
        lock(&self.lines).push((*event.metadata().level(), line));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
