//! Why a socket is on the kernel.

use std::{fmt, io};

use xlio_host::Severity;
use xlio_host::policy::{Cause, Refusal};

/// Defines [`Reason`] from the text of each cause that needs no more than its name.
macro_rules! reasons {
    (transient { $($transient:ident: $transient_text:literal,)* }
     permanent { $($permanent:ident: $permanent_text:literal,)* }) => {
        /// Why a socket's data goes through the kernel. It displays as a clause about the socket.
        ///
        /// A *permanent* reason keeps it there for good. After any other it may still be adopted.
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Reason {
            $(#[doc = concat!("For now, ", $transient_text, ".")] $transient,)*
            $(#[doc = concat!("For good, ", $permanent_text, ".")] $permanent,)*
            /// The host's policy refuses it.
            Policy(Refusal),
            /// The kernel would not let go of it.
            Host(xlio_host::Error),
            /// A system call failed, with this message.
            System(String),
            /// Its flow could not be steered to the ring, for this cause.
            Steering(String),
            /// The process lacks these capabilities.
            MissingCapabilities(&'static str),
            /// Its interface's ring did not open, for this cause.
            RingNotOpened(String),
            /// Its interface's ring failed, for this cause.
            RingFailed(String),
            /// The frontend's own cause: see [`permanent`](Self::permanent) and [`transient`](Self::transient).
            Frontend(&'static str),
            /// A permanent cause, for a socket whose circumstances may still change.
            Transient(Box<Reason>),
        }

        impl Reason {
            /// Whether it holds for good.
            pub fn is_permanent(&self) -> bool {
                match self {
                    $(Self::$transient)|* | Self::System(_) | Self::Steering(_) | Self::Transient(_) => false,
                    // Any policy may change, but a connection keeps its translation for life.
                    Self::Policy(refusal) => refusal.cause == Cause::Nat,
                    Self::Host(error) => error.severity != Severity::Later,
                    _ => true,
                }
            }
        }

        impl fmt::Display for Reason {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$transient => f.write_str($transient_text),)*
                    $(Self::$permanent => f.write_str($permanent_text),)*
                    Self::Policy(refusal) => refusal.fmt(f),
                    Self::Host(error) => error.fmt(f),
                    Self::System(text) | Self::RingNotOpened(text) => f.write_str(text),
                    Self::Steering(cause) => write!(f, "steering: {cause}"),
                    Self::MissingCapabilities(names) => write!(f, "the process lacks {names}"),
                    Self::RingFailed(cause) => write!(f, "its ring failed: {cause}"),
                    Self::Frontend(text) => f.write_str(text),
                    Self::Transient(reason) => reason.fmt(f),
                }
            }
        }
    };
}

reasons! {
    transient {
        TooFewCalls: "it has carried too little so far",
        SharedWithProcess: "another process holds it too",
        WaitingInKernel: "another thread is waiting for it in the kernel",
        Unacknowledged: "it has unacknowledged data",
        NotConnected: "it is not connected",
        NotBound: "it is not bound",
        AddressInUse: "another socket has its addresses",
        OptionRequested: "it was asked for an option that only the kernel implements",
        ErrorQueue: "its error queue is not empty",
        NoRoute: "there is no route",
        RouteMoved: "its route has moved",
        NextHopUnresolved: "its next hop is not resolved",
        TooManyNextHops: "too many next hops are in use",
        LinkDown: "its interface is down",
        LinkGone: "its interface went down or away",
        LinkReplaced: "its interface has been replaced",
        MtuGrew: "its interface's MTU grew",
        RulePending: "its steering rule is being made",
        PrivilegesDropped: "the process has dropped its privileges",
        NoKeeper: "the process is dropping its privileges, and has no keeper",
        DescriptorTaken: "the program took its ring's descriptor",
        NoCheckpointMemory: "there is no memory for the keeper's copy of its send queue",
        PeerNotPreloaded: "its peer on this host is not preloaded, or has not come yet",
        PeerLeft: "its peer has left shared memory",
        PeerStalled: "its peer has stopped reading",
        NoAddressSpace: "same-host streams have their share of the process's address space (ulimit -v)",
    }
    permanent {
        AccelerationRule: "an acceleration rule says so",
        InterfaceNotNamed: "its interface is not in XLIO_INTERFACES",
        OtherNamespace: "it belongs to another network namespace",
        Tunnel: "its route is a tunnel or a broadcast",
        OtherProtocol: "it is neither TCP nor UDP",
        UnsupportedOption: "it has an option that only the kernel implements",
        UnsupportedCongestion: "it has a congestion control that only the kernel implements",
        UnsupportedCall: "a call used a flag or a control message that only the kernel implements",
        CorkedDatagrams: "it builds datagrams with MSG_MORE",
        ShutdownRx: "it was given SO_XLIO_SHUTDOWN_RX",
        UnseenCalls: "the program also uses it without the C library",
        UrgentData: "it carries urgent data",
        PeerSentUrgentData: "its peer sent urgent data",
        LowWaterMark: "it has a receive low-water mark, which same-host streams lack",
        SmallBuffers: "its buffers are smaller than a same-host ring",
        WatchedAfterClose: "an epoll set watches it through a closed descriptor",
        Linger: "its close waits for SO_LINGER",
        OutOfDescriptors: "the process is out of descriptors",
        NoHousekeeping: "there is no housekeeping thread",
        NotReceiving: "its packets do not reach our ring",
        StalledWithoutIcmp: "it stalled, and its ring gets no ICMP errors",
        RingNeverReceived: "its ring has never received anything",
        RingNeverAcknowledged: "nothing that its ring sent has been acknowledged",
        ShutDown: "it was shut down",
        Ended: "it has ended",
        Closed: "it is closed",
        Lost: "it was lost",
        PeerFailed: "it was reset, since its peer died or misbehaved with bytes under way",
        AdopterDied: "the process that accelerated it died",
    }
}

impl Reason {
    /// A frontend's cause that keeps the socket on the kernel for good.
    pub const fn permanent(text: &'static str) -> Self {
        Self::Frontend(text)
    }

    /// A frontend's cause that may go away.
    pub fn transient(text: &'static str) -> Self {
        Self::Frontend(text).into_transient()
    }

    /// The same cause, but not a permanent one.
    #[must_use]
    pub fn into_transient(self) -> Self {
        match self.is_permanent() {
            true => Self::Transient(Box::new(self)),
            false => self,
        }
    }
}

impl From<xlio_host::Error> for Reason {
    fn from(error: xlio_host::Error) -> Self {
        Self::Host(error)
    }
}

impl From<Refusal> for Reason {
    fn from(refusal: Refusal) -> Self {
        Self::Policy(refusal)
    }
}

impl From<io::Error> for Reason {
    fn from(error: io::Error) -> Self {
        Self::System(error.to_string())
    }
}
