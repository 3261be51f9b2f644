//! The flow that an initiator sends.

use super::{Config, native, sdk};
use crate::{Reader, Result};

/// The flow, and the two transports that have it registered. libfabric's part is set up when a
/// target needs it.
pub struct Source {
    pub reader: Reader,
    pub native: native::Source,
    sdk: Option<sdk::Source>,
    sdk_grains: Option<sdk::SourceGrains>,
    pub config: Config,
}

impl Source {
    pub fn open(reader: Reader, config: &Config) -> Result<Self> {
        Ok(Self {
            native: native::Source::open(config, &reader)?,
            reader,
            sdk: None,
            sdk_grains: None,
            config: config.clone(),
        })
    }

    pub fn sdk(&mut self) -> Result<&sdk::Source> {
        let sdk = match self.sdk.take() {
            Some(sdk) => sdk,
            None => sdk::Source::open(&self.config, &self.reader)?,
        };
        Ok(self.sdk.insert(sdk))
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
