//! Why a socket is on the kernel.

use std::borrow::Cow;
use std::fmt;

use xlio_host::Severity;
use xlio_host::policy::{Cause, Refusal};

/// Why a socket's data goes through the kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reason {
    text: Cow<'static, str>,
    lasting: bool,
}

impl Reason {
    pub(crate) const YOUNG: Self = Self::passing("it has carried too little so far");
    pub(crate) const SHARED: Self = Self::passing("another process holds it too");
    /// The socket cannot leave the kernel while a call is blocked on it there.
    pub const BUSY: Self = Self::passing("another thread is waiting for it in the kernel");
    pub(crate) const UNSUPPORTED: Self =
        Self::lasting("it has an option that only the kernel implements");
    pub(crate) const SHUT_DOWN: Self = Self::lasting("it was shut down");
    pub(crate) const NOT_RECEIVING: Self = Self::lasting("its packets do not reach our ring");
    pub(crate) const LINK_DOWN: Self = Self::passing("its interface is down");
    pub(crate) const RULE: Self = Self::lasting("an acceleration rule says so");
    pub(crate) const NOT_NAMED: Self = Self::lasting("its interface is not in XLIO_INTERFACES");

    /// A reason that may go away, after which the socket may be adopted.
    pub const fn passing(text: &'static str) -> Self {
        Self {
            text: Cow::Borrowed(text),
            lasting: false,
        }
    }

    /// A reason that keeps the socket on the kernel for good.
    pub const fn lasting(text: &'static str) -> Self {
        Self {
            text: Cow::Borrowed(text),
            lasting: true,
        }
    }

    pub(crate) fn new(text: String, lasting: bool) -> Self {
        Self {
            text: text.into(),
            lasting,
        }
    }

    /// The same cause, for a socket whose circumstances may still change.
    pub(crate) fn for_now(self) -> Self {
        Self {
            lasting: false,
            ..self
        }
    }

    /// Whether it holds for good.
    pub(crate) fn is_lasting(&self) -> bool {
        self.lasting
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl From<xlio_host::Error> for Reason {
    fn from(error: xlio_host::Error) -> Self {
        Self::new(error.message, error.severity != Severity::Later)
    }
}

impl From<Refusal> for Reason {
    /// Any policy may change, but a connection keeps its translation for life.
    fn from(refusal: Refusal) -> Self {
        Self::new(refusal.detail, refusal.cause == Cause::Nat)
    }
}

impl From<std::io::Error> for Reason {
    fn from(error: std::io::Error) -> Self {
        Self::new(error.to_string(), false)
    }
}
