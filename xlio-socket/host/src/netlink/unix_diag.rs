//! The kernel's table of Unix sockets (sock_diag(7)).

use rustix::net::netlink;
use zerocopy::{Immutable, IntoBytes};

use super::diag::SOCK_DIAG_BY_FAMILY;
use super::{Request, find, open, read};
use crate::Shadow;

const UDIAG_SHOW_PEER: u32 = 4;
const UNIX_DIAG_PEER: u16 = 2;
/// The size of `struct unix_diag_msg`, which the attributes follow.
const ANSWER: usize = 16;

/// `struct unix_diag_req`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Question {
    family: u8,
    protocol_and_padding: [u8; 3],
    states: u32,
    inode: u32,
    show: u32,
    cookie: [u32; 2],
}

impl Shadow<'_> {
    /// The inode of a Unix socket's other end. There is none before that end is accepted or after it is
    /// closed, and no answer without netlink or for a socket of another network namespace.
    pub fn unix_peer_inode(self) -> Option<u64> {
        let question = Question {
            family: libc::AF_UNIX as u8,
            protocol_and_padding: [0; 3],
            states: u32::MAX,
            inode: rustix::fs::fstat(self.0).ok()?.st_ino.try_into().ok()?,
            show: UDIAG_SHOW_PEER,
            cookie: [u32::MAX; 2],
        };
        let (socket, mut peer) = (open(Some(netlink::SOCK_DIAG)).ok()?, None);
        let asked = Request::new(SOCK_DIAG_BY_FAMILY, 0, &question).ask(socket, |body| {
            let attributes = body.get(ANSWER..).unwrap_or_default();
            peer = find(attributes, UNIX_DIAG_PEER).and_then(read::<u32>);
        });
        asked.ok().and(peer).filter(|&it| it != 0).map(u64::from)
    }
}
