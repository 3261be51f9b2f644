//! Who is charged for a client process.
//!
//! A process must not be able to become another tenant. Any user can make more namespaces, and a
//! container's root can also become any user. But neither can leave its PID namespace, or make a user
//! namespace that does not name its maker.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::{fmt, io};

use xlio_shm::unix::Credentials;

use super::namespace::{self, Identity};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Tenant {
    /// A user of the host, with all the namespaces that this user has made.
    User(u32),
    /// A container of the daemon's user, by the inode of its outermost namespace.
    Container(u64),
}

impl Tenant {
    /// Of the process `client`, whose socket is in the namespace `network`.
    pub fn of(client: Credentials, network: &File, home: Identity) -> io::Result<Self> {
        // A daemon in a PID namespace of its own sees no other process.
        if let Some(pid) = client.pid {
            let open = |kind| File::open(format!("/proc/{pid}/ns/{kind}"));
            if let Some(outermost) = namespace::outermost(open("pid")?) {
                let maker = namespace::maker(namespace::owner(&outermost)?)?;
                return Self::user_or_container(maker, &outermost);
            }
            if let Some(maker) = namespace::maker(open("user")?)? {
                return Ok(Self::User(maker));
            }
        }
        let identity = Identity::of(network)?;
        if identity == home {
            return Ok(Self::User(client.uid));
        }
        let outermost = namespace::outermost(namespace::owner(network)?);
        Self::user_or_container(identity.maker, outermost.as_ref().unwrap_or(network))
    }

    fn user_or_container(maker: Option<u32>, namespace: &File) -> io::Result<Self> {
        Ok(maker.map_or(Self::Container(namespace.metadata()?.ino()), Self::User))
    }
}

impl fmt::Display for Tenant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::User(uid) => write!(f, "user {uid}"),
            Self::Container(inode) => write!(f, "the container with namespace {inode}"),
        }
    }
}
