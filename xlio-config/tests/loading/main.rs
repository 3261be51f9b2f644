//! Loading settings from every source.

mod files;
mod layers;
mod values;
mod warnings;

use std::io::Write;

use tempfile::NamedTempFile;
use xlio_config::{Loaded, Settings, load_from};

fn file(contents: impl AsRef<[u8]>) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(contents.as_ref()).unwrap();
    file
}

/// Names an empty file, so that the machine's own in /etc stay out.
fn variables(pairs: &[(&str, &str)]) -> Result<Loaded, String> {
    load_from(
        [("XLIO_CONFIG_FILE", "/dev/null")]
            .iter()
            .chain(pairs)
            .copied(),
    )
    .map_err(|error| error.to_string())
}

fn inline(text: &str) -> Result<Settings, String> {
    variables(&[("XLIO_INLINE_CONFIG", text)]).map(|loaded| loaded.settings)
}
