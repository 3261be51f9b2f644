//! The messages between a process and its keeper, encoded with postcard.
//!
//! The keeper is privileged and the process may not be. No length in a message reserves memory
//! beyond the message's own size, and no type is recursive. Nothing here is ever stored.

use std::net::IpAddr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xlio_netstack::{IcmpHeader, TcpSnapshot};
use xlio_ring::{Backend, Flow, RuleRequest};

use crate::policy::{self, Release, Ticket};
use crate::{DatagramContents, Error, Rebuilding, Severity};

/// The library's file may be replaced between a program's start and its keeper's. The number after
/// the package's version counts changes to the messages.
pub(super) const VERSION: &[u8] = concat!(env!("CARGO_PKG_VERSION"), "/9").as_bytes();

/// A request. Those about one socket carry its descriptor. The reply is a `Result<T, Error>`,
/// where `T` is `()` unless the request says otherwise. Those that share a descriptor
/// [get none](Self::is_answered).
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Does ahead what would hold up a first [`Admit`](Self::Admit) and [`Park`](Self::Park).
    Prepare,
    /// Starts to open a ring, and is answered at once. It may carry an XDP link to take over.
    BeginRing {
        ring: u32,
        interface: u32,
        backend: Option<Backend>,
        rx_buffers: u32,
    },
    /// Answered with the ring's description and its descriptors, or with `None` while it is still opening.
    TakeRing {
        ring: u32,
        waits: bool,
    },
    CloseRing {
        ring: u32,
    },
    DelegateRules {
        ring: u32,
        interface: u32,
    },
    /// Answered with the rule's handle.
    CreateRule {
        ring: u32,
        rule: RuleRequest,
    },
    DestroyRule {
        ring: u32,
        rule: RuleRequest,
        handle: u32,
    },
    Steer {
        ring: u32,
        flow: Flow,
    },
    Unsteer {
        ring: u32,
        flow: Flow,
    },
    /// Answered with a `Result<(), Refusal>`, and whether any flow has had a conntrack entry. It first
    /// does what [`ReleaseFlows`](Self::ReleaseFlows) would.
    Admit {
        released: Vec<(Ticket, Release)>,
        ticket: Ticket,
        request: policy::Request,
    },
    /// The same, with a [`policy::Review`] for the result.
    Review {
        released: Vec<(Ticket, Release)>,
    },
    /// Answered with a `bool`.
    JudgeIcmp {
        ticket: Ticket,
        header: IcmpHeader,
    },
    ReleaseFlows {
        released: Vec<(Ticket, Release)>,
    },
    Solicit {
        interface: u32,
        address: IpAddr,
    },
    /// Answered with a [`TcpSnapshot`]. The keeper holds the socket from then on.
    Park {
        interface: u32,
        may_stand_in: bool,
    },
    /// The two steps of handing back a socket that the keeper holds.
    RebuildHeld {
        cookie: u64,
        snapshot: TcpSnapshot,
        how: Rebuilding,
    },
    ResumeHeld {
        cookie: u64,
    },
    /// The same for one that comes with the request.
    Rebuild {
        snapshot: TcpSnapshot,
        how: Rebuilding,
    },
    Resume {
        snapshot: TcpSnapshot,
    },
    Release {
        cookie: u64,
        reset: bool,
    },
    Redeliver {
        flow: Flow,
        interface: u32,
        is_shared: bool,
        contents: DatagramContents,
    },
    ShareCheckpoints,
    /// Carries an eventfd, by which the keeper asks for a [`Review`](Self::Review).
    ShareEventFd,
    /// Carries the flow map of a ring that the process steers itself.
    ShareFlowMap {
        ring: u32,
    },
}

impl Request {
    /// Waiting for a reply costs two wake-ups. The keeper takes requests in order, and all of them
    /// before it sees that the process has died, so these need none.
    pub(super) fn is_answered(&self) -> bool {
        !matches!(
            self,
            Self::ShareCheckpoints | Self::ShareEventFd | Self::ShareFlowMap { .. }
        )
    }
}

/// The error for a request that the keeper will not carry out.
pub(super) fn refusal(what: &str) -> Error {
    Error::new(Severity::Never, format!("the keeper refuses {what}"))
}

/// Only a sequence of unknown length cannot be encoded, and no message has one.
pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).unwrap_or_default()
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let (value, rest) = postcard::take_from_bytes(bytes).ok()?;
    rest.is_empty().then_some(value)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use xlio_netstack::TcpState;

    use super::*;

    fn restore() -> Request {
        let mut snapshot = TcpSnapshot::new(
            "[fd00::1]:80".parse().unwrap(),
            "[fd00::2]:4000".parse().unwrap(),
            u32::MAX,
            7,
        );
        snapshot.state = TcpState::LastAck;
        snapshot.send_queue = b"hello".to_vec();
        snapshot.sent = 3;
        snapshot.fin_received = true;
        snapshot.window_scale = Some((7, 9));
        snapshot.timestamp = Some(12);
        snapshot.rtt = Some((Duration::from_micros(30), Duration::from_micros(4)));
        Request::Resume { snapshot }
    }

    #[test]
    fn a_snapshot_arrives_whole() {
        assert_eq!(decode(&encode(&restore())), Some(restore()));
    }

    #[test]
    fn a_cut_or_padded_request_is_refused() {
        let bytes = encode(&restore());
        for len in 0..bytes.len() {
            assert_eq!(decode::<Request>(&bytes[..len]), None);
        }
        assert_eq!(decode::<Request>(&[&bytes[..], &[0]].concat()), None);
    }

    #[test]
    fn a_damaged_request_neither_panics_nor_grows() {
        let bytes = encode(&restore());
        for at in 0..bytes.len() {
            // The second is the largest length that postcard can say.
            for damage in [
                &[0xff][..],
                &[0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 1],
            ] {
                let damaged = [&bytes[..at], damage, &bytes[at + 1..]].concat();
                let request = decode::<Request>(&damaged);
                assert!(request.is_none_or(|it| encode(&it).len() <= damaged.len()));
            }
        }
    }
}
