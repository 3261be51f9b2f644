//! The frames that every provider carries: a fixed header, and for some kinds a body.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use crate::address::Peer;
use crate::completion::Envelope;
use crate::error::Fault;

pub const MAGIC: u64 = u64::from_le_bytes(*b"XLIOFABR");
pub const VERSION: u64 = 2;
pub const HEADER: usize = size_of::<Header>();
/// The longest address in a `Hello`.
pub const MAX_HELLO: usize = 1024;
/// The longest message that may be sent before it has matched.
pub const MAX_EAGER: usize = 256 << 10;
/// How many messages and remote completions a sender may have credit for.
pub const MESSAGE_CREDIT: u64 = 4096;
/// How many bytes those messages may hold.
pub const BYTE_CREDIT: u64 = 1 << 20;
/// How many reads, writes and atomics a link may carry that the target has not answered.
pub const MAX_UNANSWERED: usize = 1024;

/// What a frame is. Each comment gives the fields in use besides `id`, which names the operation
/// in its initiator's numbering.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Frame {
    /// First in each direction. `key`: magic; `offset`: version; `data`: the sender's number for
    /// the link; `address`: its endpoint's nonce; body: its address.
    Hello = 1,
    /// `key`: tag; `data`; body: the message.
    Message,
    /// A message that stays with its sender until it matches. `len`; `key`: tag; `data`;
    /// `address`: where the receiver may fetch it, or 0.
    ReadyToSend,
    /// Asks for `len` bytes at `offset` of such a message. `address`: where the message goes, or 0.
    ClearToSend,
    /// Answers that. `offset`; body, unless `PLACED` says that `len` bytes are there already.
    Data,
    /// `key`; `offset`; `data`; body.
    Write,
    /// Asks for `len` bytes at `offset` of the region `key`.
    Read,
    /// Answers a read or a fetching atomic, before its `Done`. Body.
    Reply,
    /// Ends an operation. `status`.
    Done,
    /// A write went straight to memory. `key`; `offset`; `len`; `data`.
    Notice,
    /// Asks for direct access to the region `key`.
    Ask,
    /// Answers that. `status`; `key`; `len`: size; `offset`: rights; with `DIRECT`, `address`
    /// and `data`: the provider's token.
    Grant,
    /// The region `key` is gone.
    Revoke,
    /// No transfer to the oldest revoked region is under way any more.
    Revoked,
    /// Returns credit. `len`: bytes; `data`: messages.
    Credit,
    /// Asks for a sign of life.
    Ping,
    /// Gives one.
    Pong,
    /// The sender is closing on purpose.
    Goodbye,
    /// `key`; `offset`; `data`; `address`: the operation, packed; body: the operands, and then
    /// the values to compare with.
    Atomic,
    /// The sender moves to the link that its peer opened. Nothing follows on this one.
    Retire,
    /// What follows comes after all that was sent on a retired link. `data`: the receiver's number
    /// for that.
    Resume,
}

pub const TAGGED: u8 = 1;
pub const HAS_DATA: u8 = 2;
pub const CONFIRM_ARRIVAL: u8 = 4;
pub const CONFIRM_DELIVERY: u8 = 8;
pub const PLACED: u8 = 16;
pub const DIRECT: u8 = 32;
pub const MAPPABLE: u8 = 64;
/// A `ReadyToSend` that has spent credit for its bytes, and is to be buffered if it does not match.
pub const BUFFERED: u8 = 128;
/// The same bit on `Hello` and `Credit`: byte credit will come even if no message is received.
pub const ADVANCES: u8 = 128;

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub kind: u8,
    pub flags: u8,
    pub status: U16,
    pub id: U32,
    pub len: U64,
    pub key: U64,
    pub offset: U64,
    pub data: U64,
    pub address: U64,
}

/// A header as it is passed where every instruction counts.
pub type HeaderWords = [u64; HEADER / 8];

const FAULTS: [Fault; 3] = [Fault::BadKey, Fault::OutOfRange, Fault::AccessDenied];

impl Header {
    pub fn new(frame: Frame, id: u32) -> Self {
        Self {
            kind: frame as u8,
            id: id.into(),
            ..Self::default()
        }
    }

    pub fn frame(&self) -> Option<Frame> {
        Frame::try_read_from_bytes(&[self.kind]).ok()
    }

    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    pub fn with_data(mut self, data: Option<u64>) -> Self {
        if let Some(data) = data {
            self.flags |= HAS_DATA;
            self.data = data.into();
        }
        self
    }

    pub fn completion_data(&self) -> Option<u64> {
        self.has(HAS_DATA).then(|| self.data.get())
    }

    /// What a `Message` or a `ReadyToSend` from `peer` says of its message.
    #[inline]
    pub fn envelope(&self, peer: Option<Peer>) -> Envelope {
        Envelope {
            len: self.len.get() as usize,
            tag: self.has(TAGGED).then(|| self.key.get()),
            data: self.completion_data(),
            peer,
        }
    }

    pub fn with_fault(mut self, fault: Option<Fault>) -> Self {
        let position = FAULTS.iter().position(|&known| Some(known) == fault);
        self.status = position.map_or(0, |position| position as u16 + 1).into();
        self
    }

    pub fn fault(&self) -> Option<Fault> {
        let position = usize::from(self.status.get()).checked_sub(1)?;
        Some(FAULTS.get(position).copied().unwrap_or(Fault::Protocol))
    }
}
