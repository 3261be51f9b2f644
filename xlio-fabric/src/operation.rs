//! The particulars of an operation.

use crate::address::Peer;

/// The most bytes that can be injected.
pub const MAX_INJECT: usize = 4096;
/// The most bytes in one message, read or write: half of a process's address space.
pub const MAX_TRANSFER: usize = 1 << 46;

/// How far a message has come when its send completes. Reads and writes always complete at
/// [`Level::Delivery`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Level {
    /// The buffer may be reused (`FI_INJECT_COMPLETE`).
    #[default]
    Inject,
    /// The peer's endpoint has the message (`FI_TRANSMIT_COMPLETE`).
    Transmit,
    /// The data is in the receiver's buffer (`FI_DELIVERY_COMPLETE`).
    Delivery,
}

/// The particulars of a send, a write or a read.
#[derive(Clone, Copy, Debug)]
pub struct Transmit {
    pub(crate) context: u64,
    pub(crate) silent: bool,
    pub(crate) tag: Option<u64>,
    pub(crate) data: Option<u64>,
    pub(crate) level: Level,
}

impl Transmit {
    /// An operation whose completion carries `context`.
    pub fn new(context: u64) -> Self {
        Self {
            context,
            silent: false,
            tag: None,
            data: None,
            level: Level::Inject,
        }
    }

    /// An operation that completes only if it fails, with context 0.
    pub fn silent() -> Self {
        Self::new(0).report(false)
    }

    /// Whether success gives a completion. Failure always does.
    pub fn report(self, report: bool) -> Self {
        Self {
            silent: !report,
            ..self
        }
    }

    /// Makes a send tagged. Tagged and untagged messages never match each other's receives.
    pub fn tag(self, tag: u64) -> Self {
        Self {
            tag: Some(tag),
            ..self
        }
    }

    /// Remote completion data. With it, a write gives the target a completion too.
    pub fn data(self, data: u64) -> Self {
        Self {
            data: Some(data),
            ..self
        }
    }

    /// When a send completes.
    pub fn level(self, level: Level) -> Self {
        Self { level, ..self }
    }
}

/// Which messages a receive takes.
#[derive(Clone, Copy, Debug)]
pub struct Receive {
    pub(crate) context: u64,
    pub(crate) silent: bool,
    pub(crate) tag: Option<u64>,
    pub(crate) ignore: u64,
    pub(crate) from: Option<Peer>,
    pub(crate) multi: Option<usize>,
}

impl Receive {
    /// Takes one untagged message from anyone. The completion carries `context`.
    pub fn new(context: u64) -> Self {
        Self {
            context,
            silent: false,
            tag: None,
            ignore: 0,
            from: None,
            multi: None,
        }
    }

    /// Whether success gives a completion. Failure always does.
    pub fn report(self, report: bool) -> Self {
        Self {
            silent: !report,
            ..self
        }
    }

    /// Takes a message whose tag equals `tag` in the bits that are clear in `ignore`.
    pub fn tag(self, tag: u64, ignore: u64) -> Self {
        Self {
            tag: Some(tag),
            ignore,
            ..self
        }
    }

    /// Takes a message from this peer only (`FI_DIRECTED_RECV`).
    pub fn from(self, peer: Peer) -> Self {
        Self {
            from: Some(peer),
            ..self
        }
    }

    /// Packs messages into the buffer until fewer than `min_free` bytes are left
    /// (`FI_MULTI_RECV`). The last completion has [`released`](crate::Completion::released) set.
    pub fn multi(self, min_free: usize) -> Self {
        Self {
            multi: Some(min_free.max(1)),
            ..self
        }
    }
}

/// A place in a peer's region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The region's [key](crate::Region::key).
    pub key: u64,
    /// The distance from the region's start.
    pub offset: u64,
}
