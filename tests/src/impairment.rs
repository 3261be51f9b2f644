//! A wire that mistreats single segments, in the same way whoever sent them.
//!
//! The hosts keep their offloads, so they send frames of up to 64 kB. Inside the wire these cross
//! a further veth pair that takes one segment at a time, which makes the kernel cut them.

use anyhow::{Context, Result, ensure};

use crate::relay::{Relay, Tally};
use crate::{Host, Network};

/// Each direction: where frames enter the wire, the inner pair's two ends, and where they leave.
const DIRECTIONS: [[&str; 4]; 2] = [
    ["client0", "left", "right", "server0"],
    ["server0", "right", "left", "client0"],
];

/// What a wire does in each direction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Impairment {
    /// nftables drops this percentage of TCP segments.
    Loss(f64),
    /// 200 Mb/s behind a queue of 10 ms, then 5 ms of delay. One frame in twenty takes up to 3 ms more.
    Reordering,
}

impl Network {
    /// Two hosts on one link with this impairment. Needs `ip` and `nft`.
    pub fn impaired(impairment: Impairment) -> Result<Self> {
        let mut network = Self::builder().loss(0.0).build()?;
        let wire = network.wire()?;
        for line in [
            "link add left up gso_max_segs 1 type veth peer name right gso_max_segs 1",
            "link set right up",
        ] {
            wire.command("ip").words(line).run()?;
        }
        let mut rules = "delete table netdev wire; add table netdev wire;".to_owned();
        let mut chain = |device: &str, body: String| {
            rules += &format!(
                "add chain netdev wire {device} {{ type filter hook ingress device {device} priority 0; {body}; }};"
            );
        };
        for [entry, inner, cut, exit] in DIRECTIONS {
            chain(entry, format!("dup to {inner} drop"));
            if let Impairment::Loss(percent) = impairment {
                ensure!(
                    (0.0..100.0).contains(&percent),
                    "a loss of {percent}% is out of range"
                );
                let lost = (percent * 10_000.0) as u32;
                chain(
                    cut,
                    format!(
                        "meta l4proto tcp counter; meta length > 1500 counter;
                         meta l4proto tcp numgen random mod 1000000 < {lost} counter drop;
                         dup to {exit} drop"
                    ),
                );
            }
        }
        wire.command("nft").arg(rules).run()?;
        if impairment == Impairment::Reordering {
            let ends = DIRECTIONS.map(|[.., cut, exit]| [cut, exit]);
            network.relay = Some(wire.enter(|| Relay::start(ends))?);
        }
        Ok(network)
    }

    /// What an [impaired](Self::impaired) wire did to the client's frames, and to the server's.
    pub fn tallies(&self) -> Result<[Tally; 2]> {
        if let Some(relay) = &self.relay {
            return Ok(relay.tallies());
        }
        let [up, down] = DIRECTIONS.map(|[.., cut, _]| read_counters(self.wire()?, cut));
        Ok([up?, down?])
    }
}

fn read_counters(wire: &Host, chain: &str) -> Result<Tally> {
    let listing = wire
        .command("nft")
        .words(format!("list chain netdev wire {chain}"))
        .run()?;
    let mut counters = listing.stdout.split("counter packets ").skip(1);
    let mut next = || {
        let number = counters.next().and_then(|rest| rest.split(' ').next());
        anyhow::Ok(number.context("a counter is missing")?.parse()?)
    };
    Ok(Tally {
        frames: next()?,
        oversized: next()?,
        harmed: next()?,
    })
}
