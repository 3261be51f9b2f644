//! The other end of a connection, if it is on this host (sock_diag(7)).

use std::io;
use std::net::SocketAddr;

use rustix::net::netlink;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Request, family, find, octets, open, read};
use crate::{Shadow, canonical};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const ESTABLISHED: u8 = 1;
const INET_DIAG_SKMEMINFO: u16 = 7;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketId {
    ports: [u16; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Question {
    family: u8,
    protocol: u8,
    extensions: u8,
    padding: u8,
    states: u32,
    id: SocketId,
}

#[derive(FromBytes)]
#[repr(C)]
struct Answer {
    family: u8,
    state: u8,
    timer: u16,
    id: SocketId,
    expires_and_queues: [u32; 3],
    uid: u32,
    inode: u32,
}

/// A TCP socket in this network namespace that is connected to one of ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LocalPeer {
    /// Its `SO_COOKIE`.
    pub cookie: u64,
    /// Its owner, once it has been accepted.
    pub uid: Option<u32>,
    /// Whether neither end has begun to close.
    pub established: bool,
    /// Its `SO_RCVBUF`.
    pub receive_buffer: u32,
    /// Its `SO_SNDBUF`.
    pub send_buffer: u32,
}

impl Shadow<'_> {
    /// The socket at the other end, or `None` if that is on another host.
    pub fn local_peer(self) -> io::Result<Option<LocalPeer>> {
        let remote = self.remote()?;
        let ends = [canonical(remote), canonical(self.local()?)];
        let addresses = ends.map(|end| {
            let (mut padded, bytes) = ([0; 16], octets(end.ip()));
            padded[..bytes.len()].copy_from_slice(&bytes);
            padded
        });
        let interface = if let SocketAddr::V6(remote) = remote {
            remote.scope_id()
        } else {
            0
        };
        let id = SocketId {
            ports: ends.map(|end| end.port().to_be()),
            addresses,
            interface,
            cookie: [u32::MAX; 2],
        };
        let question = Question {
            family: family(ends[0].ip()),
            protocol: libc::IPPROTO_TCP as u8,
            extensions: 1 << (INET_DIAG_SKMEMINFO - 1),
            padding: 0,
            states: u32::MAX,
            id,
        };
        let (mut answer, mut memory) = (None, None);
        match Request::new(SOCK_DIAG_BY_FAMILY, 0, &question).ask(
            open(Some(netlink::SOCK_DIAG))?,
            |body| {
                answer = read::<Answer>(body);
                let attributes = body.get(size_of::<Answer>()..).unwrap_or_default();
                memory = find(attributes, INET_DIAG_SKMEMINFO).and_then(read::<[u32; 4]>);
            },
        ) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        let size = |index: libc::c_int| memory.map_or(u32::MAX, |it| it[index as usize]);
        // With no such connection the kernel answers with a wildcard listener on the port.
        Ok(answer
            .filter(|answer| answer.id.ports[1] != 0)
            .map(|answer| LocalPeer {
                cookie: u64::from(answer.id.cookie[1]) << 32 | u64::from(answer.id.cookie[0]),
                uid: (answer.inode != 0).then_some(answer.uid),
                established: answer.state == ESTABLISHED,
                receive_buffer: size(libc::SK_MEMINFO_RCVBUF),
                send_buffer: size(libc::SK_MEMINFO_SNDBUF),
            }))
    }
}
