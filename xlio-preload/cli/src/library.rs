//! Finding `libxlio.so`.

use std::hash::{DefaultHasher, Hasher};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// Empty unless the build script has put the library here.
static EMBEDDED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libxlio.so"));

/// The library that came with this command, if it is a file of its own.
pub fn installed() -> Result<Option<PathBuf>> {
    let command = env::current_exe()?;
    let places = ["libxlio.so", "../lib/libxlio.so"].map(|name| command.with_file_name(name));
    let found = places.into_iter().find(|place| place.exists());
    ensure!(
        found.is_some() || !EMBEDDED.is_empty(),
        "there is no libxlio.so beside {}; `cargo xtask build` makes one, or name it with --library",
        command.display()
    );
    Ok(found)
}

/// That library, or else the one inside the command, unpacked into the user's cache.
pub fn find() -> Result<PathBuf> {
    if let Some(library) = installed()? {
        return Ok(library);
    }
    let cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|cache| cache.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("there is no home directory to unpack libxlio.so in; set XDG_CACHE_HOME")?;
    unpack(&cache).with_context(|| format!("cannot unpack libxlio.so in {}", cache.display()))
}

fn unpack(cache: &Path) -> Result<PathBuf> {
    let mut hash = DefaultHasher::new();
    hash.write(EMBEDDED);
    let directory = cache.join(format!("xlio/{:016x}", hash.finish()));
    // Under `sudo -E`, root would otherwise run what another user can replace.
    let existing = directory.ancestors().find_map(|path| path.metadata().ok());
    ensure!(
        existing.is_some_and(|it| it.uid() == rustix::process::geteuid().as_raw()),
        "it belongs to another user; set XDG_CACHE_HOME to a directory of your own"
    );
    let library = directory.join("libxlio.so");
    if !fs::read(&library).is_ok_and(|bytes| bytes == EMBEDDED) {
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(&directory)?;
        // Running programs keep the old file, and others never see half of one.
        let partial = directory.join(std::process::id().to_string());
        fs::write(&partial, EMBEDDED)?;
        fs::rename(partial, &library)?;
    }
    Ok(library)
}
