//! Why a socket is on the kernel.

use std::{fmt, io};

use xlio_host::Severity;
use xlio_host::policy::{Cause, Refusal};

use crate::SocketOption;

/// Defines [`Reason`] from each cause that needs no more than its name: its text, and after an arrow
/// what the user can change.
macro_rules! reasons {
    (transient { $($transient:ident: $transient_text:literal $(=> $transient_advice:literal)?,)* }
     permanent { $($permanent:ident: $permanent_text:literal $(=> $permanent_advice:literal)?,)* }) => {
        /// Why a socket's data goes through the kernel. It displays as a clause about the socket, and
        /// with `{:#}` also says what to change, if anything would help.
        ///
        /// A *permanent* reason keeps it there for good. After any other it may still be adopted.
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Reason {
            $(#[doc = concat!("For now, ", $transient_text, ".")] $transient,)*
            $(#[doc = concat!("For good, ", $permanent_text, ".")] $permanent,)*
            /// It has this option, which only the kernel implements.
            UnsupportedOption(SocketOption),
            /// It is being given such an option, which the kernel may yet refuse.
            OptionRequested(SocketOption),
            /// It uses this flag or feature, which only the kernel implements.
            Unsupported(&'static str),
            /// The host's policy refuses it.
            Policy(Refusal),
            /// The kernel would not let go of it.
            Host(xlio_host::Error),
            /// A system call failed, with this message.
            System(String),
            /// It is not on shared memory, as this clause says with what to change.
            SameHost(String),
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
                    Self::OptionRequested(_) | Self::SameHost(_) => false,
                    // Any policy may change, but a connection keeps its translation for life.
                    Self::Policy(refusal) => refusal.cause == Cause::Nat,
                    Self::Host(error) => error.severity != Severity::Later,
                    _ => true,
                }
            }

            fn advice(&self) -> Option<&'static str> {
                match self {
                    $($(Self::$transient => Some($transient_advice),)?)*
                    $($(Self::$permanent => Some($permanent_advice),)?)*
                    Self::UnsupportedOption(_) | Self::Unsupported(_) => Some("turn that off in the program"),
                    Self::Policy(refusal) => advice_on_policy(refusal.cause),
                    Self::MissingCapabilities(_) => Some("grant that as an ambient capability, or run it as root"),
                    Self::RingNotOpened(_) | Self::RingFailed(_) => Some("run `xlio doctor` on the interface"),
                    Self::Transient(reason) => reason.advice(),
                    _ => None,
                }
            }
        }

        impl fmt::Display for Reason {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                const KERNEL_ONLY: &str = "which only the kernel implements";
                match self {
                    $(Self::$transient => f.write_str($transient_text),)*
                    $(Self::$permanent => f.write_str($permanent_text),)*
                    Self::UnsupportedOption(option) => write!(f, "it has {option}, {KERNEL_ONLY}"),
                    Self::OptionRequested(option) => write!(f, "it was asked for {option}, {KERNEL_ONLY}"),
                    Self::Unsupported(feature) => write!(f, "it uses {feature}, {KERNEL_ONLY}"),
                    Self::Policy(refusal) => refusal.fmt(f),
                    Self::Host(error) => error.fmt(f),
                    Self::System(text) => write!(f, "a system call of the library's failed: {text}"),
                    Self::SameHost(text) | Self::RingNotOpened(text) => f.write_str(text),
                    Self::Steering(cause) => write!(f, "steering: {cause}"),
                    Self::MissingCapabilities(names) => write!(f, "the process lacks {names}"),
                    Self::RingFailed(cause) => write!(f, "its ring failed: {cause}"),
                    Self::Frontend(text) => f.write_str(text),
                    Self::Transient(reason) => write!(f, "{reason}"),
                }?;
                match self.advice() {
                    Some(advice) if f.alternate() => write!(f, "; {advice}"),
                    _ => Ok(()),
                }
            }
        }
    };
}

reasons! {
    transient {
        TooFewCalls: "it has made too few sends and receives so far"
            => "XLIO_ADOPT_AFTER sets how many",
        SharedWithProcess: "another process holds it too"
            => "it is accelerated once the others have closed it, but one that was killed may still count",
        WaitingInKernel: "another thread is waiting for it in the kernel, or it has an armed one-shot epoll entry",
        Unacknowledged: "it has unacknowledged data",
        NotConnected: "it is not connected",
        NotBound: "it is not bound",
        AddressInUse: "another socket has its addresses",
        ErrorQueue: "its error queue is not empty"
            => "read that with MSG_ERRQUEUE, or turn IP_RECVERR off",
        NoRoute: "there is no route",
        RouteMoved: "its route has moved",
        NextHopUnresolved: "its next hop is not resolved",
        TooManyNextHops: "too many next hops are in use",
        LinkDown: "its interface is down",
        LinkGone: "its interface went down or away",
        LinkReplaced: "its interface has been replaced",
        MtuGrew: "its interface's MTU grew",
        Bulk: "it carries bulk data, which the kernel copies less often than this ring"
            => "it is accelerated once its calls are smaller or slower, or with XLIO_ALWAYS_ADOPT=1",
        ShortConnections: "the process's connections have been ending too soon to repay their adoption"
            => "it is accelerated after some hundred more calls, or with XLIO_ALWAYS_ADOPT=1",
        ProcessForEachConnection: "its server forks for each connection, and this one has made too few calls to repay the move"
            => "it is accelerated after a few thousand calls, or with XLIO_ALWAYS_ADOPT=1",
        TooManyRings: "its interface has so many rings that another would slow every frame"
            => "use fewer processes, as with a connection pooler, or set XLIO_ALWAYS_ADOPT=1",
        SmallShare: "its process has made too few calls to repay a ring, which would slow the interface's other traffic"
            => "it is accelerated at one call for 16 of the interface's frames, or with XLIO_ALWAYS_ADOPT=1",
        RingOpening: "its ring is being opened"
            => "XLIO_ALWAYS_ADOPT=1 makes a call wait for that",
        RingClosing: "its last ring is being closed, and the next has to wait for that",
        SearchingCode: "the program's code is being searched for inline system calls",
        FirstAdoption: "its process's first adoption is spread over several calls",
        ThreadChanged: "it is moving to the ring of the thread that uses it",
        RulePending: "its steering rule is being made",
        PrivilegesDropped: "the process has dropped its privileges",
        NoKeeper: "the process is dropping its privileges, and has no keeper"
            => "leave XLIO_KEEPER on",
        DescriptorTaken: "the program took its ring's descriptor",
        NoCheckpointMemory: "there is no memory for the keeper's copy of its send queue"
            => "raise ulimit -f",
        PeerLeft: "its peer has left shared memory",
        PeerStalled: "its peer has stopped reading",
        NoAddressSpace: "same-host streams have their share of the process's address space (ulimit -v)"
            => "raise that limit",
    }
    permanent {
        AccelerationRule: "an acceleration rule says so"
            => "see acceleration_control in `xlio config show`",
        InterfaceNotNamed: "its interface is not in XLIO_INTERFACES"
            => "name it there, as `xlio run -i` does",
        NoInterfaceOrDaemon: "its interface is not in XLIO_INTERFACES"
            => "name it there, as `xlio run -i` does; for a peer in another container or behind NAT on this host, start `xlio daemon`, let the program see its directory, and reconnect",
        OtherNamespace: "it belongs to another network namespace",
        Tunnel: "its route is a tunnel or a broadcast",
        OtherProtocol: "it is neither TCP nor UDP",
        UnsupportedCongestion: "its TCP_CONGESTION is one that only the kernel implements"
            => "choose cubic or reno",
        CorkedDatagrams: "it builds datagrams with MSG_MORE"
            => "send each in one call",
        ShutdownRx: "it was given SO_XLIO_SHUTDOWN_RX",
        UnseenCalls: "the program also uses it without the C library"
            => "only calls through the C library can be accelerated",
        BadPointer: "a call on it was given a bad pointer",
        UrgentData: "it carries urgent data (MSG_OOB)",
        PeerSentUrgentData: "its peer sent urgent data",
        LowWaterMark: "it has a receive low-water mark, which same-host streams lack"
            => "leave SO_RCVLOWAT at 1",
        SmallBuffers: "its buffers are smaller than a same-host ring"
            => "give it 128 KiB of SO_SNDBUF and SO_RCVBUF, or set neither",
        WatchedAfterClose: "an epoll set watches it through a closed descriptor"
            => "use EPOLL_CTL_DEL before close",
        Linger: "its close waits for SO_LINGER",
        OutOfDescriptors: "the process is out of descriptors"
            => "raise ulimit -n (LimitNOFILE=)",
        NoHousekeeping: "the process may not start the housekeeping thread"
            => "raise ulimit -u (LimitNPROC=, TasksMax=)",
        NotReceiving: "its packets do not reach our ring"
            => "look for a route back through another interface",
        StalledWithoutIcmp: "it stalled, and its ring gets no ICMP errors",
        RingNeverReceived: "its ring has never received anything"
            => "try the packet back end",
        RingNeverAcknowledged: "nothing that its ring sent has been acknowledged"
            => "try the packet back end",
        ShutDown: "it was shut down",
        Ended: "it has ended",
        Closed: "it is closed",
        Lost: "it was lost",
        PeerFailed: "it was reset, since its peer died or misbehaved with bytes under way",
        AdopterDied: "the process that accelerated it died",
    }
}

fn advice_on_policy(cause: Cause) -> Option<&'static str> {
    Some(match cause {
        Cause::Firewall | Cause::PerPacketRule => {
            "accept its established flows earlier in that chain"
        }
        Cause::HandBack => "accept lo in both directions",
        Cause::Interface => "name the bridge, bond or VLAN itself in XLIO_INTERFACES",
        Cause::TrafficControl => "remove that, if the host can do without it",
        Cause::Cgroup => "under systemd, look for IPAddressDeny= and IPAccounting=",
        Cause::SocketOption => "turn that option off in the program",
        Cause::Unreadable => "run `xlio doctor` with the process's id",
        _ => return None,
    })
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
