//! What two ends say to each other between finding each other and sharing memory.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use xlio_shm::unix;

use crate::Obstacle;

/// Names everything that two ends must agree on. It is a hash (FNV-1a) of the release and of the code that reads and writes the
/// shared memory and the messages, so that nobody has to remember to change it.
pub(crate) const LAYOUT: u64 = {
    let sources: &[&[u8]] = &[
        env!("CARGO_PKG_VERSION").as_bytes(),
        include_bytes!("channel/filler.rs"),
        include_bytes!("channel/kernel.rs"),
        include_bytes!("channel/mod.rs"),
        include_bytes!("channel/retire.rs"),
        include_bytes!("channel/stand_in.rs"),
        include_bytes!("link.rs"),
        include_bytes!("message.rs"),
        include_bytes!("poll_set.rs"),
        include_bytes!("protocol.rs"),
        include_bytes!("ring.rs"),
        include_bytes!("setup.rs"),
    ];
    let (mut hash, mut index) = (0xcbf2_9ce4_8422_2325_u64, 0);
    while index < sources.len() {
        let mut rest = sources[index];
        while let [byte, tail @ ..] = rest {
            (hash, rest) = ((hash ^ *byte as u64).wrapping_mul(0x100_0000_01b3), tail);
        }
        index += 1;
    }
    hash
};

/// It is sent as three words: [`LAYOUT`], which every version puts first; its kind; and a link's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    /// Leaves the invitation to the other end, if it says that it can take one.
    Greeting { can_receive: bool },
    /// Names a [`Link`](crate::link::Link). Unless the daemon has made the memory, it comes with the rings,
    /// and for a new link with the inboxes.
    Invitation { link: u64, is_new: bool },
}

impl Message {
    pub(crate) fn send(self, socket: impl AsFd, files: &[BorrowedFd<'_>]) -> Result<(), Obstacle> {
        let words = match self {
            Self::Greeting { can_receive } => [LAYOUT, can_receive.into(), 0],
            Self::Invitation { link, is_new } => [LAYOUT, 2 + u64::from(is_new), link],
        };
        let bytes = words.map(u64::to_ne_bytes);
        unix::send_bytes(socket, bytes.as_flattened(), files).map_err(obstacle_of)
    }

    /// One with more than `max_files` descriptors stays in the socket, and is [`Obstacle::Descriptors`].
    pub(crate) fn receive(
        socket: impl AsFd,
        max_files: usize,
    ) -> Result<Option<(Self, Vec<OwnedFd>)>, Obstacle> {
        let mut bytes = [[0; 8]; 3];
        let received = unix::receive_bytes(socket, bytes.as_flattened_mut(), max_files);
        let Some((_, files)) = received.map_err(obstacle_of)? else {
            return Ok(None);
        };
        let message = match bytes.map(u64::from_ne_bytes) {
            [LAYOUT, kind @ (0 | 1), _] => Self::Greeting {
                can_receive: kind == 1,
            },
            [LAYOUT, kind @ (2 | 3), link] => Self::Invitation {
                link,
                is_new: kind == 3,
            },
            _ => return Err(Obstacle::OtherVersion),
        };
        Ok(Some((message, files)))
    }
}

fn obstacle_of(error: io::Error) -> Obstacle {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    match error.kind() {
        BrokenPipe | ConnectionReset | UnexpectedEof => Obstacle::PeerAbsent,
        _ if error.raw_os_error() == Some(libc::ETOOMANYREFS) => Obstacle::Descriptors,
        _ => error.into(),
    }
}
