//! What a program learns of messages and of the end of operations.

use crate::address::Peer;
use crate::error::Fault;

/// What is known of a message before it is received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// Its length.
    pub len: usize,
    /// Its tag, if it is tagged.
    pub tag: Option<u64>,
    /// Its remote completion data.
    pub data: Option<u64>,
    /// Its sender, if that is in the address vector.
    pub peer: Option<Peer>,
}

/// A message that was set aside by [`Endpoint::claim`](crate::Endpoint::claim), and that no other receive can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim(pub(crate) u64);

/// What completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A send.
    Send,
    /// A receive.
    Receive,
    /// A write to a peer.
    Write,
    /// A read from a peer.
    Read,
    /// A peer's write with remote completion data. The bytes are in the region.
    RemoteWrite,
    /// An atomic operation on a peer's region.
    Atomic,
    /// One that also fetched the earlier values.
    FetchAtomic,
    /// A peer's atomic operation with remote completion data.
    RemoteAtomic,
}

/// The end of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// What completed.
    pub kind: Kind,
    /// The operation's context; 0 for a peer's operation.
    pub context: u64,
    /// Why it failed, if it did.
    pub fault: Option<Fault>,
    /// The bytes that were transferred.
    pub len: usize,
    /// The bytes of a truncated message that did not fit.
    pub overflow: usize,
    /// Where they start in a multi-receive buffer, or in the region that a peer wrote.
    pub offset: usize,
    /// The tag of a tagged message.
    pub tag: Option<u64>,
    /// The remote completion data that the peer sent.
    pub data: Option<u64>,
    /// The other side, if it is in the address vector.
    pub peer: Option<Peer>,
    /// This is the last use of a multi-receive buffer.
    pub released: bool,
    /// The address of a received message's first byte.
    pub address: usize,
}

impl Completion {
    #[inline]
    pub(crate) fn new(kind: Kind, context: u64) -> Self {
        Self {
            kind,
            context,
            fault: None,
            len: 0,
            overflow: 0,
            offset: 0,
            tag: None,
            data: None,
            peer: None,
            released: false,
            address: 0,
        }
    }
}
