//! Making and removing a flow's directory in one step.

use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{Doing, Result};
use crate::random;

/// A directory that goes away with whatever is still in it.
pub struct Temporary(pub PathBuf);

impl Temporary {
    pub fn beside(flow: &Path) -> Self {
        Self(flow.with_file_name(format!(".mxl-tmp-{:016x}", random())))
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// Removes a flow in one step, so that nobody sees half of it.
pub fn remove(directory: &Path) -> Result<()> {
    fs::rename(directory, &Temporary::beside(directory).0).doing("remove", directory)
}
