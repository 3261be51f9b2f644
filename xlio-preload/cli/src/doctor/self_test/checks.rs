//! What the self-test tries on each kind of queue.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::BorrowedFd;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use xlio_ring::Transport::{self, Tcp, Udp};
use xlio_ring::{Ring, SteeringUpdates};

use super::pair::{Headers, Pair, SEGMENT, TIMEOUT};

#[derive(Clone, Copy)]
struct Addresses {
    from: IpAddr,
    to: IpAddr,
}

/// A multicast group.
struct Group {
    ip: IpAddr,
    mac: [u8; 6],
}

/// From the ranges for benchmarks (RFC 2544 and RFC 5180).
const IPV4: Addresses = Addresses {
    from: IpAddr::V4(Ipv4Addr::new(198, 19, 255, 1)),
    to: IpAddr::V4(Ipv4Addr::new(198, 19, 255, 2)),
};
const IPV6: Addresses = Addresses {
    from: IpAddr::V6(Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 1)),
    to: IpAddr::V6(Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 2)),
};
/// Groups that are set aside for examples (RFC 6676), with their Ethernet addresses.
const IPV4_GROUP: Group = Group {
    ip: IpAddr::V4(Ipv4Addr::new(233, 252, 0, 1)),
    mac: [0x01, 0, 0x5e, 0x7c, 0, 1],
};
const IPV6_GROUP: Group = Group {
    ip: IpAddr::V6(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0xdb8, 0, 1)),
    mac: [0x33, 0x33, 0, 0, 0, 1],
};
/// The discard service.
const PORT: u16 = 9;

type Check = fn(&mut Pair) -> Result<String>;

/// The first needs a receiver that has not received anything yet.
pub const CHECKS: [(&str, Check); 14] = [
    ("copying rule", copying_rule),
    ("inline", |pair| exchange(pair, Tcp, IPV4, 64, 1)),
    ("scatter-gather", |pair| {
        exchange(pair, Tcp, IPV4, SEGMENT, 1)
    }),
    ("segmentation", |pair| segmentation(pair, IPV4)),
    ("wrap-around", |pair| {
        exchange(pair, Tcp, IPV4, SEGMENT, 5000)
    }),
    ("UDP", |pair| exchange(pair, Udp, IPV4, SEGMENT, 10)),
    ("IPv6", |pair| exchange(pair, Tcp, IPV6, SEGMENT, 10)),
    ("IPv6 segmentation", |pair| segmentation(pair, IPV6)),
    ("IPv6 UDP", |pair| exchange(pair, Udp, IPV6, SEGMENT, 10)),
    ("multicast", |pair| multicast(pair, IPV4, IPV4_GROUP)),
    ("IPv6 multicast", |pair| multicast(pair, IPV6, IPV6_GROUP)),
    ("sleeping", sleeping),
    ("timestamps", timestamps),
    ("pacing", pacing),
];

fn unicast(pair: &Pair, transport: Transport, addresses: Addresses) -> Headers {
    Headers {
        source_mac: pair.mac,
        destination_mac: pair.mac,
        transport,
        source: (addresses.from, PORT).into(),
        destination: (addresses.to, PORT).into(),
    }
}

fn exchange(
    pair: &mut Pair,
    transport: Transport,
    addresses: Addresses,
    len: usize,
    times: usize,
) -> Result<String> {
    let headers = unicast(pair, transport, addresses);
    pair.steered(&headers, |pair| pair.exchange(&headers, len, times))
}

/// As at each adoption: a rule that copies frames to the ring, and then one that diverts them.
fn copying_rule(pair: &mut Pair) -> Result<String> {
    let headers = unicast(pair, Tcp, IPV4);
    let flow = headers.flow();
    pair.rules()?.prepare(&flow);
    pair.rules()?
        .updates()
        .into_iter()
        .for_each(SteeringUpdates::run);
    pair.steered(&headers, |pair| {
        ensure!(
            !pair.rules()?.state(&flow).is_exclusive,
            "the adapter refused the rule that copies"
        );
        ensure!(
            !pair.rules()?.state(&flow).misses_icmp,
            "the adapter refused the rule for ICMP"
        );
        pair.exchange(&headers, 64, 1)?;
        pair.rules()?
            .updates()
            .into_iter()
            .for_each(SteeringUpdates::run);
        ensure!(
            pair.rules()?.state(&flow).is_exclusive,
            "the adapter refused the rule that takes"
        );
        pair.exchange(&headers, 64, 2)?;
        Ok("copied without a tag, then taken with one".into())
    })
}

fn segmentation(pair: &mut Pair, addresses: Addresses) -> Result<String> {
    let headers = unicast(pair, Tcp, addresses).len();
    match pair.sender.capabilities().max_tso {
        0 => Ok("the adapter has none".into()),
        most => exchange(pair, Tcp, addresses, most.min(60_000) - headers, 1),
    }
}

fn multicast(pair: &mut Pair, addresses: Addresses, group: Group) -> Result<String> {
    let own = Headers {
        destination_mac: group.mac,
        ..unicast(
            pair,
            Udp,
            Addresses {
                to: group.ip,
                ..addresses
            },
        )
    };
    // A locally administered address plays another host. A virtual function may not use one.
    let mut foreign = own;
    (foreign.source_mac[0], foreign.source_mac[5]) = (0x02, !own.source_mac[5]);
    pair.steered(&own, |pair| {
        pair.send(&own, b"only the kernel delivers this")?;
        pair.exchange(&foreign, 64, 1)?;
        Ok("another host's arrived, and this host's did not".into())
    })
}

/// Sleeps and wakes six times, so that the two-bit sequence number of a CQ's arming wraps.
fn sleeping(pair: &mut Pair) -> Result<String> {
    let headers = unicast(pair, Tcp, IPV4);
    pair.steered(&headers, |pair| {
        for round in 0..6 {
            let alarm = pair
                .receiver
                .arm()
                .context("an idle ring would not sleep")?;
            pair.send(&headers, &[round; 64])?;
            // SAFETY: the ring owns it.
            let alarm = unsafe { BorrowedFd::borrow_raw(alarm) };
            let woken = poll(
                &mut [PollFd::new(&alarm, PollFlags::IN)],
                Some(&TIMEOUT.try_into()?),
            )?;
            ensure!(woken == 1, "no interrupt in round {round}");
            pair.expect(&headers, &[round; 64])?;
        }
        Ok("woken 6 times".into())
    })
}

fn timestamps(pair: &mut Pair) -> Result<String> {
    pair.receiver.maintain();
    exchange(pair, Tcp, IPV4, 64, 1)?;
    let error = SystemTime::UNIX_EPOCH
        .elapsed()?
        .abs_diff(Duration::from_nanos(pair.timestamp));
    ensure!(
        error < TIMEOUT,
        "a frame was stamped {error:?} away from the system's time"
    );
    Ok(format!("stamped {error:?} from when it was read"))
}

fn pacing(pair: &mut Pair) -> Result<String> {
    match pair.sender.pace(1_000_000) {
        Err(error) if error.kind() == std::io::ErrorKind::Unsupported => {
            Ok("the adapter has none".into())
        }
        paced => paced
            .map_err(Into::into)
            .and_then(|()| exchange(pair, Tcp, IPV4, SEGMENT, 100)),
    }
}
