//! A connection's initial sequence numbers, which its two ends share even through NAT.
//!
//! `TCP_REPAIR` would show them, but its owner's calls go wrong meanwhile, and go on doing so if the
//! reader is killed. So a raw socket gets copies of arriving segments instead. While nothing else
//! arrives, the last one's numbers and the socket's counts of bytes give the first numbers.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use etherparse::TcpHeaderSlice;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SocketType, ipproto};

use crate::shadow::socket_for;
use crate::{ListedSocket, Shadow, Sockets, filter};

/// Segments to read in one call.
const BATCH: usize = 1024;
/// Room for a few dozen offloaded segments.
const BUFFER: libc::c_int = 1 << 20;

/// The sequence numbers from which a socket counts its bytes in each direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct InitialSequences {
    sent: u32,
    received: u32,
}

impl InitialSequences {
    /// What the other end has if this one connected, and if it was accepted. Of all four counts,
    /// only the bytes that the connecting end has sent include a SYN.
    pub fn of_other_end(self) -> [Self; 2] {
        [(0, 1), (1, 0)].map(|(their_syn, our_syn)| Self {
            sent: self.received.wrapping_sub(their_syn),
            received: self.sent.wrapping_add(our_syn),
        })
    }
}

/// Finds them for a connection that is in use, and leaves it untouched. It needs CAP_NET_RAW.
#[derive(Debug)]
pub struct SequenceReader {
    raw: OwnedFd,
    socket: ListedSocket,
    /// Segments that the raw socket had dropped after the last call.
    drops: u32,
    /// A segment may have been copied to us and not yet counted, so two results must agree.
    unconfirmed: Option<InitialSequences>,
}

/// What a segment says of each direction: the number after its own bytes, and its acknowledgment.
struct Segment {
    end: u32,
    ack: u32,
}

impl SequenceReader {
    /// For a socket of the calling thread's network namespace.
    pub fn open(socket: &ListedSocket) -> io::Result<Self> {
        let key = &socket.key;
        let raw = socket_for(key.local, SocketType::RAW, Some(ipproto::TCP))?;
        let shadow = Shadow(raw.as_fd());
        filter::accept_only(shadow, key.remote, key.local)?;
        // These only spare other connections the filter, and us a few tries.
        let _ = rustix::net::bind(&raw, &SocketAddr::new(key.local.ip(), 0));
        let _ = shadow.set(libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, &BUFFER);
        let reader = Self {
            raw,
            socket: *socket,
            drops: 0,
            unconfirmed: None,
        };
        // What came before the filter may be of any connection.
        reader.last_segment()?;
        Ok(reader)
    }

    /// Call whenever it is readable, until there is a result.
    pub fn read(&mut self, sockets: &Sockets) -> io::Result<Option<InitialSequences>> {
        let Some(segment) = self.last_segment()? else {
            return Ok(None);
        };
        let listed = sockets.established(&self.socket.key)?;
        let now = (listed.filter(|now| now.cookie == self.socket.cookie)).ok_or(Errno::NOTCONN)?;
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
        let is_quiet = rustix::net::recv(&self.raw, &mut [0], flags).is_err();
        let drops = Shadow(self.raw.as_fd()).drops();
        if std::mem::replace(&mut self.drops, drops) != drops || !is_quiet {
            return Ok(None);
        }
        let found = InitialSequences {
            sent: segment.ack.wrapping_sub(now.info.bytes_acked as u32),
            received: segment.end.wrapping_sub(now.info.bytes_received as u32),
        };
        Ok((self.unconfirmed.replace(found)).filter(|&before| before == found))
    }

    fn last_segment(&self) -> io::Result<Option<Segment>> {
        // The longest IPv4 and TCP headers. No payload beyond that is copied.
        let (mut headers, mut last) = ([0; 120], None);
        for _ in 0..BATCH {
            let flags = RecvFlags::TRUNC | RecvFlags::DONTWAIT;
            match rustix::net::recv(&self.raw, &mut headers, flags) {
                Ok((copied, len)) => last = self.parse(&headers[..copied], len),
                Err(Errno::AGAIN) => break,
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(last)
    }

    fn parse(&self, headers: &[u8], len: usize) -> Option<Segment> {
        // Only IPv4's raw sockets show the IP header.
        let start = match self.socket.key.local {
            SocketAddr::V4(_) => usize::from(headers.first()? & 0xf) * 4,
            SocketAddr::V6(_) => 0,
        };
        let tcp = TcpHeaderSlice::from_slice(headers.get(start..)?).ok()?;
        let payload = len - start - tcp.slice().len();
        Some(Segment {
            end: tcp.sequence_number().wrapping_add(payload as u32),
            ack: tcp.acknowledgment_number(),
        })
    }
}

impl AsFd for SequenceReader {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.raw.as_fd()
    }
}
