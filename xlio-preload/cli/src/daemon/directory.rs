//! The daemon's directory, which may be under `/tmp` and so another user's doing.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use xlio_local::daemon::SOCKET_NAME;

/// Returns the listener, and a lock that keeps other daemons out of the directory.
///
/// The directory is never replaced, since containers have mounted it.
pub fn listen(directory: &Path) -> Result<(OwnedFd, File)> {
    let name = directory.display();
    ensure!(
        !directory.as_os_str().is_empty(),
        "core.daemon.dir is empty; name a directory with --dir"
    );
    let path = directory.join(SOCKET_NAME);
    SocketAddrUnix::new(&path)
        .with_context(|| format!("{name} is too long for a socket's path"))?;
    match fs::create_dir(directory) {
        Ok(()) => fs::set_permissions(directory, Permissions::from_mode(0o755))?,
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        Err(error) => return Err(error).with_context(|| format!("cannot make {name}")),
    }
    // A final slash would have a symbolic link followed.
    let found = fs::symlink_metadata(directory.components().as_path())?;
    let is_ours = found.uid() == rustix::process::geteuid().as_raw();
    ensure!(
        found.is_dir() && is_ours && found.mode() & 0o022 == 0,
        "{name} is not a directory that only this user can write; remove it, or name another with --dir"
    );
    let lock = (File::options().append(true).create(true).mode(0o600))
        .open(directory.join("daemon.lock"))
        .with_context(|| format!("cannot write in {name}"))?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another daemon is running in {name}"),
        locked => locked?,
    }
    // Programs try a socket as soon as it has its name.
    let unready = directory.join("new.sock");
    let _ = fs::remove_file(&unready);
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    let listener = net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
    net::bind(&listener, &SocketAddrUnix::new(&unready)?)?;
    net::listen(&listener, i32::MAX)?;
    fs::set_permissions(&unready, Permissions::from_mode(0o666))?;
    fs::rename(&unready, &path)?;
    Ok((listener, lock))
}
