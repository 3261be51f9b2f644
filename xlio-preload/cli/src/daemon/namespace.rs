//! A network namespace that has clients, and its policy.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use xlio_host::policy::{Admission, Changes};
use xlio_host::sync::lock;
use xlio_host::{Routes, Sockets};

use super::{Daemon, REVIEW_INTERVAL};

// From linux/sockios.h and linux/nsfs.h.
const SIOCGSKNS: u32 = 0x894c;
const NS_GET_USERNS: u32 = 0xb701;
const NS_GET_PARENT: u32 = 0xb702;
const NS_GET_OWNER_UID: u32 = 0xb704;

/// The network namespace of a socket. An accepted Unix socket is in that of the one that connected.
pub fn of_socket(socket: impl AsFd) -> io::Result<File> {
    related(socket, SIOCGSKNS)
}

fn related(file: impl AsFd, request: u32) -> io::Result<File> {
    // SAFETY: these requests take no argument, and make a new descriptor.
    match unsafe { libc::ioctl(file.as_fd().as_raw_fd(), request as _) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: as above.
        fd => Ok(unsafe { File::from_raw_fd(fd) }),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Identity {
    pub inode: u64,
    /// The user who made the user namespace around it, unless that was the daemon's own user. Such a
    /// user can forge any packet there.
    pub maker: Option<u32>,
}

impl Identity {
    pub fn of(namespace: &File) -> io::Result<Self> {
        Ok(Self {
            inode: namespace.metadata()?.ino(),
            maker: maker(owner(namespace)?)?,
        })
    }
}

/// The user namespace that owns a namespace.
pub fn owner(namespace: &File) -> io::Result<File> {
    related(namespace, NS_GET_USERNS)
}

/// The ancestor of a user or PID namespace that lies directly in the daemon's. That may be itself.
pub fn outermost(mut namespace: File) -> Option<File> {
    let mut child = None;
    // The kernel shows no parent of the daemon's own.
    while let Ok(parent) = related(&namespace, NS_GET_PARENT) {
        child = Some(std::mem::replace(&mut namespace, parent));
    }
    child
}

/// Who made the [`outermost`] user namespace around this one, unless that was the daemon's own user.
pub fn maker(user_namespace: File) -> io::Result<Option<u32>> {
    let Some(outermost) = outermost(user_namespace) else {
        return Ok(None);
    };
    let mut uid: libc::uid_t = 0;
    // SAFETY: the request writes one user id.
    if unsafe { libc::ioctl(outermost.as_raw_fd(), NS_GET_OWNER_UID as _, &raw mut uid) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok((uid != rustix::process::geteuid().as_raw()).then_some(uid))
}

/// Only threads that are in the namespace may use it.
pub struct Namespace {
    pub admission: Mutex<Admission>,
    pub routes: Mutex<Routes>,
    pub sockets: Mutex<Sockets>,
}

#[derive(Default)]
pub struct Namespaces(Mutex<HashMap<u64, Weak<Namespace>>>);

impl Namespaces {
    /// The one with this inode, which the calling thread has entered.
    pub fn join(&self, daemon: &'static Daemon, inode: u64) -> io::Result<Arc<Namespace>> {
        let find = |all: &HashMap<u64, Weak<Namespace>>| all.get(&inode)?.upgrade();
        if let Some(known) = find(&lock(&self.0)) {
            return Ok(known);
        }
        // A tenant's rules may take long to read, so the lock is not held meanwhile.
        let changes = Changes::open()?;
        let namespace = Arc::new(Namespace {
            admission: Mutex::new(Admission::open()?),
            routes: Mutex::new(Routes::open()?),
            sockets: Mutex::new(Sockets::open()?),
        });
        let mut all = lock(&self.0);
        if let Some(known) = find(&all) {
            return Ok(known);
        }
        let watched = Arc::downgrade(&namespace);
        // A new thread starts in its parent's namespace.
        thread::Builder::new().spawn(move || watch(daemon, inode, &watched, changes))?;
        all.retain(|_, namespace| namespace.strong_count() > 0);
        all.insert(inode, Arc::downgrade(&namespace));
        Ok(namespace)
    }
}

/// Follows the policy until the last client has gone.
fn watch(daemon: &Daemon, inode: u64, namespace: &Weak<Namespace>, mut changes: Changes) {
    while let Some(namespace) = namespace.upgrade() {
        let review = lock(&namespace.admission).review();
        for (id, refusal) in review.refused {
            lock(&daemon.flows).refuse(id, refusal);
        }
        if changes.poll() {
            lock(&daemon.flows).recall(Some(inode));
        }
        drop(namespace);
        if !review.is_unfinished {
            thread::sleep(REVIEW_INTERVAL);
        }
    }
}
