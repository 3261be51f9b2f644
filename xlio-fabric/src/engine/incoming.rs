//! The frame that a connection is reading, and the messages whose bytes it waits for.

use super::matching::PostedReceive;
use crate::atomic::Descriptor;
use crate::buffer::Buffer;
use crate::completion::Envelope;
use crate::error::Fault;
use crate::wire::Header;

/// From this size, the two ends of a link each copy half of a message where they can.
pub const SHARED_COPY_FROM: usize = 16 << 10;

/// Where a frame's body goes. What does not fit is thrown away.
pub enum Sink {
    Hello(Vec<u8>),
    Matched(PostedReceive, Envelope),
    Unexpected(Vec<u8>),
    Data(Buffer),
    Atomic(Vec<u8>, Descriptor),
    Region(Result<Buffer, Fault>),
    Reply(Buffer),
}

#[derive(Default)]
pub struct Reader {
    pub header: Header,
    /// How much of the header, or of the body, has arrived.
    pub filled: usize,
    pub sink: Option<Sink>,
}

impl Reader {
    pub fn is_between_frames(&self) -> bool {
        self.filled == 0 && self.sink.is_none()
    }

    pub fn withdraw(&mut self, key: u64) {
        if let Some(Sink::Region(target)) = &mut self.sink
            && self.header.key.get() == key
        {
            *target = Err(Fault::BadKey);
        }
    }

    pub fn into_receive(self) -> Option<(PostedReceive, Envelope)> {
        match self.sink? {
            Sink::Matched(receive, envelope) => Some((receive, envelope)),
            _ => None,
        }
    }
}

/// A matched message whose bytes are still with its sender.
pub struct Rendezvous {
    pub receive: PostedReceive,
    pub envelope: Envelope,
    pub missing: usize,
}
