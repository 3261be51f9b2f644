//! The flow that an initiator sends.

use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use xlio_fabric::Provider;

use super::link::Failure;
use super::{Config, TargetInfo, native, sdk};
use crate::error::Doing;
use crate::{Reader, Result};

/// Brings the SDK's link to a target, once that has been opened.
pub type Opening = mpsc::Receiver<std::result::Result<sdk::Link, Failure>>;

/// The flow, and the two transports that have it registered. libfabric's part is set up when a
/// target needs it.
pub struct Source {
    pub reader: Reader,
    pub native: native::Source,
    sdk: Option<sdk::Source>,
    sdk_grains: Option<sdk::SourceGrains>,
    pub config: Config,
    /// Those that are opening links.
    threads: Vec<JoinHandle<()>>,
}

impl Source {
    pub fn open(reader: Reader, config: &Config) -> Result<Self> {
        Ok(Self {
            native: native::Source::open(config, &reader)?,
            reader,
            sdk: None,
            sdk_grains: None,
            config: config.clone(),
            threads: Vec::new(),
        })
    }

    pub fn sdk(&mut self) -> Result<&sdk::Source> {
        let sdk = match self.sdk.take() {
            Some(sdk) => sdk,
            None => sdk::Source::open(&self.config, &self.reader)?,
        };
        Ok(self.sdk.insert(sdk))
    }

    /// Opens the SDK's link to a target. The `verbs` of libfabric 1.x blocks for seconds if the
    /// target's host is down, so there a thread does it, and the other targets lose nothing.
    pub fn open_sdk_link(&mut self, info: &TargetInfo) -> Result<Opening> {
        let (sdk, info, (sender, opening)) = (self.sdk()?.clone(), info.clone(), mpsc::channel());
        let open = move || _ = sender.send(sdk.connect(&info));
        if self.config.interface.provider == Provider::Verbs {
            self.threads.retain(|thread| !thread.is_finished());
            let thread = thread::Builder::new().spawn(open);
            self.threads.push(thread.trying("start a thread")?);
        } else {
            open();
        }
        Ok(opening)
    }

    pub fn sdk_grains(&mut self) -> Result<sdk::SourceGrains> {
        let grains = match (&self.sdk_grains, &self.sdk) {
            (Some(grains), _) => grains.clone(),
            (None, Some(sdk)) => sdk.register(&self.reader)?,
            (None, None) => return Ok(sdk::SourceGrains::default()),
        };
        Ok(self.sdk_grains.insert(grains).clone())
    }

    /// Goes on with a flow that has replaced the old one.
    pub fn replace(&mut self, reader: Reader) -> Result<()> {
        self.native.register(&reader)?;
        if let Some(sdk) = &mut self.sdk {
            sdk.set_flow(&reader);
        }
        (self.reader, self.sdk_grains) = (reader, None);
        Ok(())
    }
}

impl Drop for Source {
    /// No thread may be inside libfabric when the process exits.
    fn drop(&mut self) {
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
