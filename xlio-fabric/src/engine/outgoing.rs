//! A connection's unfinished transmit operations, and the frames that wait to leave.

use super::request::Request;
use crate::buffer::Buffer;
use crate::operation::Transmit;
use crate::wire::{Frame, HEADER, Header, TAGGED};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Backlog,
    /// Ends when its frame has gone.
    Leaving,
    /// Ends with the peer's `Done`.
    Framed,
    /// A read or an atomic whose reply has come.
    Answered,
    /// Answers `ClearToSend`, and ends with the peer's `Done`.
    Rendezvous,
    /// The peer is done, but the link may still point into its buffer.
    Releasing,
    /// Ends when the provider says so.
    Direct,
}

pub struct Operation {
    pub request: Request,
    pub stage: Stage,
    pub order: u64,
    /// How many outgoing frames point into its buffer.
    pub frames: usize,
    /// The number of the last zero-copy send from its buffer, or 0.
    pub zero_copy_send: u64,
}

impl Operation {
    /// Whether the program takes it as done, although the peer does not have its bytes.
    pub fn is_owed(&self) -> bool {
        self.request.injected && !(self.stage == Stage::Framed && self.frames == 0)
    }
}

pub enum Body {
    None,
    /// `len` bytes of an operation's buffer, from `offset`.
    Operation {
        id: usize,
        offset: usize,
        len: usize,
    },
    Buffer(Buffer),
    /// Stands in for a region that was withdrawn while it was being read.
    Zeros(usize),
}

pub struct Outgoing {
    pub header: Header,
    pub body: Body,
    /// The region that it answers for.
    pub key: Option<u64>,
    pub sent: usize,
}

impl Outgoing {
    pub fn new(header: Header, body: Body) -> Self {
        Self {
            header,
            body,
            key: None,
            sent: 0,
        }
    }

    pub fn len(&self) -> usize {
        HEADER
            + match &self.body {
                Body::None => 0,
                Body::Operation { len, .. } | Body::Zeros(len) => *len,
                Body::Buffer(buffer) => buffer.len(),
            }
    }
}

#[inline]
pub fn message_header(id: usize, len: usize, how: &Transmit) -> Header {
    let mut header = Header {
        len: (len as u64).into(),
        ..Header::new(Frame::Message, id as u32)
    }
    .with_data(how.data);
    if let Some(tag) = how.tag {
        header.flags |= TAGGED;
        header.key = tag.into();
    }
    header
}
