//! The secret in a target's info, which must be the same after a restart.
//!
//! It is derived from the flow's id and a key of the domain. That key is kept in the domain, which
//! outlives a container. It is itself derived from a key in the user's state directory, which
//! outlives a reboot.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use hmac::{Hmac, Mac};
use rustix::rand::{GetRandomFlags, getrandom};
use sha2::Sha256;

use crate::Flow;
use crate::error::{Doing, Result};

type Key = [u8; 32];

fn derive(key: &[u8], label: &[u8]) -> Key {
    let mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
    mac.chain_update(label).finalize().into_bytes().into()
}

/// Refuses a file that someone else could have chosen or read.
fn read_key(path: &Path) -> io::Result<Key> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let mut file = File::options().read(true).custom_flags(flags).open(path)?;
    let (about, mut key) = (file.metadata()?, Key::default());
    if about.uid() != rustix::process::geteuid().as_raw() || about.mode() & 0o007 != 0 {
        return Err(io::Error::other("it is another user's, or open to others"));
    }
    if about.len() != key.len() as u64 {
        return Err(io::Error::other("it does not have 32 bytes"));
    }
    file.read_exact(&mut key).map(|()| key)
}

/// The file appears whole, and of two targets that start together only one makes it.
fn write_key(path: &Path, key: &Key) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    let temporary = path.with_file_name(format!(".xlio-tmp-{:016x}", crate::random()));
    let mut options = File::options();
    let mut file = options
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&temporary)?;
    let written = file.write_all(key).and_then(|()| file.sync_all());
    let linked = written.and_then(|()| fs::hard_link(&temporary, path));
    fs::remove_file(&temporary)?;
    match linked {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        linked => linked,
    }
}

fn read_or_make(path: &Path, new: impl FnOnce() -> Key) -> io::Result<Key> {
    match read_key(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            write_key(path, &new()).and_then(|()| read_key(path))
        }
        found => found,
    }
}

fn user_key(new: Key) -> Result<Key> {
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let state = (state.filter(|state| state.is_absolute()))
        .or_else(|| Some(std::env::home_dir()?.join(".local/state")))
        .ok_or(io::ErrorKind::NotFound)
        .trying("find a home directory")?;
    let path = state.join("xlio/mxl-key");
    read_or_make(&path, || new).doing("keep a key in", &path)
}

/// What an initiator must know to feed one flow.
pub struct Secret(Key);

impl Secret {
    pub fn of(flow: &Flow) -> Result<Self> {
        let mut random = Key::default();
        getrandom(&mut random, GetRandomFlags::empty()).trying("make a secret")?;
        let domain = flow.directory.parent().unwrap_or(&flow.directory);
        let from_user_key = || {
            let key = user_key(random).unwrap_or_else(|error| {
                tracing::warn!("{error}; the target info lasts only as long as the domain");
                random
            });
            derive(&key, domain.as_os_str().as_encoded_bytes())
        };
        let user = rustix::process::geteuid().as_raw();
        let path = domain.join(format!(".xlio-mxl-key-{user}"));
        let key = read_or_make(&path, from_user_key).unwrap_or_else(|error| {
            tracing::warn!("cannot keep a key in {}: {error}", path.display());
            from_user_key()
        });
        Ok(Self(derive(&key, flow.definition().id().as_bytes())))
    }

    /// As the target info has it: 128 bits in hexadecimal.
    pub fn text(&self) -> String {
        let bytes = derive(&self.0, b"target info");
        bytes[..16]
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect()
    }

    /// The key to ask libfabric for. The SDK's protocol has no other credential and no format
    /// check, so the key changes with the flow's `description`.
    pub fn region_key(&self, description: &str, region: usize) -> u64 {
        let bytes = derive(
            &self.0,
            format!("region {region} of {description}").as_bytes(),
        );
        u64::from_le_bytes(bytes.as_chunks().0[0])
    }
}
