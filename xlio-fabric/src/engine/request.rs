//! What the program has asked an endpoint to transmit.

use crate::atomic::Descriptor;
use crate::buffer::Buffer;
use crate::operation::{Remote, Transmit};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Send,
    Write(Remote),
    Read(Remote),
    Atomic(Remote, Descriptor),
}

pub struct Request {
    pub action: Action,
    /// What is sent or written, where a read goes, or an atomic's values.
    pub buffer: Buffer,
    /// Where the values go that an atomic fetches.
    pub result: Option<Box<Buffer>>,
    pub how: Transmit,
    /// The buffer is only borrowed for the call that posts it.
    pub injected: bool,
}

impl Request {
    #[inline(always)]
    pub fn new(action: Action, buffer: Buffer, how: Transmit) -> Self {
        Self {
            action,
            buffer,
            result: None,
            how,
            injected: false,
        }
    }

    /// Where the target's reply goes, if there is one.
    pub fn reply_buffer(&self) -> Option<&Buffer> {
        match self.action {
            Action::Read(_) => Some(&self.buffer),
            _ => self.result.as_deref(),
        }
    }

    /// The bytes that the endpoint has to keep a copy of.
    #[inline]
    pub fn copied_len(&self) -> usize {
        if self.injected { self.buffer.len() } else { 0 }
    }
}
