//! What a process and its keeper say to each other. Nothing here is ever stored.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use xlio_netstack::{TcpError, TcpSnapshot, TcpState};
use xlio_ring::{Backend, Flow, RuleRequest, Transport};

use crate::policy::{self, Carrier, Cause, Direction, Refusal, Release, Review, Ticket};
use crate::{Error, RouteKey, Severity};

/// The library's file may be replaced between a program's start and its keeper's.
pub(super) const VERSION: &[u8] = env!("CARGO_PKG_VERSION").as_bytes();

pub(crate) trait Field: Sized {
    fn put(&self, out: &mut Vec<u8>);
    fn take(bytes: &mut &[u8]) -> Option<Self>;
}

pub(crate) fn encode(value: &impl Field) -> Vec<u8> {
    let mut out = Vec::new();
    value.put(&mut out);
    out
}

pub(crate) fn decode<T: Field>(mut bytes: &[u8]) -> Option<T> {
    T::take(&mut bytes).filter(|_| bytes.is_empty())
}

macro_rules! requests {
    ($($tag:literal $name:ident { $($field:ident: $kind:ty),* })*) => {
        /// A request. Those about one socket carry its descriptor.
        #[derive(Debug, PartialEq)]
        pub(crate) enum Request { $($name { $($field: $kind),* }),* }

        impl Field for Request {
            fn put(&self, out: &mut Vec<u8>) {
                match self { $(Self::$name { $($field),* } => { out.push($tag); $($field.put(out);)* })* }
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                match u8::take(bytes)? {
                    $($tag => Some(Self::$name { $($field: Field::take(bytes)?),* }),)*
                    _ => None,
                }
            }
        }
    };
}

requests! {
    0 OpenRing { ring: u32, interface: u32, backend: Option<Backend> }
    32 DelegateRules { ring: u32, interface: u32 }
    33 CreateRule { ring: u32, rule: RuleRequest }
    34 DestroyRule { ring: u32, rule: RuleRequest, handle: u32 }
    1 Steer { ring: u32, flow: Flow }
    2 Unsteer { ring: u32, flow: Flow }
    3 Admit { ticket: Ticket, request: policy::Request }
    20 Review {}
    21 ReleaseFlow { ticket: Ticket, how: Release }
    4 Solicit { interface: u32, address: IpAddr }
    5 Park {}
    6 Hold {}
    7 Restore { snapshot: TcpSnapshot }
    8 Release { cookie: u64, reset: bool }
    9 Redeliver { flow: Flow, payload: Vec<u8> }
    10 CloseRing { ring: u32 }
    11 ShareCheckpoints {}
}

macro_rules! integers {
    ($($kind:ty),*) => {$(
        impl Field for $kind {
            fn put(&self, out: &mut Vec<u8>) {
                out.extend(self.to_ne_bytes());
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self::from_ne_bytes(bytes.split_off(..size_of::<Self>())?.try_into().ok()?))
            }
        }
    )*};
}

integers!(u8, u16, u32, u64, u128, usize);

/// A type that travels as another.
macro_rules! converted {
    ($kind:ty as $carrier:ty, $to:expr, $from:expr) => {
        impl Field for $kind {
            fn put(&self, out: &mut Vec<u8>) {
                let to: fn(&Self) -> $carrier = $to;
                to(self).put(out);
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                let from: fn($carrier) -> Option<Self> = $from;
                from(Field::take(bytes)?)
            }
        }
    };
}

/// An enum that travels as its place in a list.
macro_rules! listed {
    ($kind:ident: $($variant:ident),*) => {
        converted!(
            $kind as usize,
            |value| [$($kind::$variant),*].iter().position(|listed| listed == value).unwrap_or(0),
            |index| [$($kind::$variant),*].get(index).copied()
        );
    };
}

listed!(Backend: Packet, Xdp);
listed!(Transport: Tcp, Udp);
listed!(Direction: Inbound, Outbound, Both);
listed!(Carrier: SharedMemory, Ring, RingOrAdapter);
listed!(Release: Returned, Closed);
listed!(
    Cause: Unreadable, FirstPackets, Tracking, Route, Interface, Ipsec, Nat, Firewall,
    PerPacketRule, TrafficControl, Cgroup, SocketOption
);
converted!(String as Vec<u8>, |text| text.clone().into(), |bytes| {
    String::from_utf8(bytes).ok()
});
listed!(Severity: Lost, Later, Never, Denied);
listed!(TcpError: Reset, TimedOut);
listed!(TcpState: Closed, Established, FinWait1, FinWait2, TimeWait, CloseWait, LastAck, Closing);
converted!(bool as u8, |&value| value.into(), |byte| Some(byte != 0));
converted!(
    Duration as u64,
    |time| time.as_nanos() as u64,
    |nanos| Some(Duration::from_nanos(nanos))
);
converted!(
    SocketAddr as (IpAddr, u16),
    |address| (address.ip(), address.port()),
    |pair| Some(pair.into())
);
converted!(
    IpAddr as u128,
    |address| match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().into(),
        IpAddr::V6(address) => (*address).into(),
    },
    |bits| Some(IpAddr::V6(bits.into()).to_canonical())
);
converted!(
    Flow as (Transport, (SocketAddr, Option<SocketAddr>)),
    |flow| (flow.transport, (flow.local, flow.remote)),
    |(transport, (local, remote))| Some(Flow {
        transport,
        local,
        remote
    })
);
converted!(
    RuleRequest as (Flow, (Option<u32>, u32)),
    |rule| (rule.flow, (rule.tag, rule.queue_pair)),
    |(flow, (tag, queue_pair))| Some(RuleRequest {
        flow,
        tag,
        queue_pair
    })
);
converted!(
    Error as (Severity, Vec<u8>),
    |error| (error.severity, error.message.clone().into()),
    |(severity, message)| Some(Error::new(severity, String::from_utf8(message).ok()?))
);

impl Field for Vec<u8> {
    fn put(&self, out: &mut Vec<u8>) {
        self.len().put(out);
        out.extend_from_slice(self);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        let len = usize::take(bytes)?;
        Some(bytes.split_off(..len)?.to_vec())
    }
}

impl<A: Field, B: Field> Field for (A, B) {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some((A::take(bytes)?, B::take(bytes)?))
    }
}

impl<T: Field> Field for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        self.iter().for_each(|value| value.put(out));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some(if bool::take(bytes)? {
            Some(T::take(bytes)?)
        } else {
            None
        })
    }
}

impl<T: Field, E: Field> Field for Result<T, E> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_ok().put(out);
        match self {
            Ok(value) => value.put(out),
            Err(error) => error.put(out),
        }
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some(if bool::take(bytes)? {
            Ok(T::take(bytes)?)
        } else {
            Err(E::take(bytes)?)
        })
    }
}

impl<K: Field + Ord, V: Field> Field for std::collections::BTreeMap<K, V> {
    fn put(&self, out: &mut Vec<u8>) {
        self.len().put(out);
        for (key, value) in self {
            key.put(out);
            value.put(out);
        }
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        (0..usize::take(bytes)?)
            .map(|_| Field::take(bytes))
            .collect()
    }
}

/// A struct that travels as its fields.
macro_rules! fields {
    ($kind:ty: $($field:ident)*) => {
        impl Field for $kind {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)*
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: Field::take(bytes)?),* })
            }
        }
    };
}

fields!(RouteKey: transport local remote interface mark uid tos);
fields!(policy::Request: key interface direction carrier priority gid kernel_has_carried);
fields!(Refusal: cause detail);
fields!(Review: refused is_unfinished);

macro_rules! snapshot {
    ($($field:ident)*) => {
        impl Field for TcpSnapshot {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)*
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                let nowhere = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
                let mut snapshot = Self::new(nowhere, nowhere, 0, 0);
                $(snapshot.$field = Field::take(bytes)?;)*
                Some(snapshot)
            }
        }
    };
}

snapshot!(
    local remote state error send_seq send_queue sent fin_sent recv_seq recv_queue fin_received read_shutdown
    snd_wl1 snd_wnd max_window rcv_wnd rcv_wup mss window_scale sack ecn timestamp rtt cwnd
    data_segments_in urgent
);

#[cfg(test)]
mod tests {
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
        Request::Restore { snapshot }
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
}
