//! Workloads of our own socket program, which runs on TCP and on Unix sockets alike.
//!
//! Debian's sockperf and iperf3 have no Unix sockets, so the first three do the same work as they do.

use anyhow::Result;
use xlio_tests::Output;

use super::setup::{Figures, PORT, Setup, tail};
use crate::probe;

/// `server` and `client` are the program's arguments before the address.
fn measure(
    setup: &Setup<'_>,
    server: &str,
    client: &str,
    read: impl Fn(&Output) -> Result<Figures>,
) -> Result<(Figures, String)> {
    let endpoint = setup.endpoint(PORT);
    setup.measure(
        probe(&setup.net.server, &format!("{server} {endpoint}"))?,
        probe(setup.client_host(), &format!("{client} {endpoint}"))?,
        read,
    )
}

fn latency(output: &Output) -> Result<Figures> {
    Ok(Figures {
        value: output.number_after("p50_us=")?,
        tail: Some(tail(output)?),
    })
}

pub fn round_trip(setup: &Setup<'_>) -> Result<(Figures, String)> {
    measure(
        setup,
        "echo",
        &format!("ping tcp {}", setup.seconds),
        latency,
    )
}

/// Writes of `size` bytes in a second, each of which counts as `weight`. Reads have the same size.
fn flood(setup: &Setup<'_>, size: usize, weight: f64) -> Result<(Figures, String)> {
    let client = format!("flood {size} {}", setup.seconds);
    measure(setup, &format!("sink {size}"), &client, |output| {
        let value = output.number_after("per_second=")? * weight;
        Ok(Figures { value, tail: None })
    })
}

/// In thousands a second.
pub fn messages(setup: &Setup<'_>) -> Result<(Figures, String)> {
    flood(setup, 64, 1e-3)
}

/// In Gb/s.
pub fn bulk(setup: &Setup<'_>) -> Result<(Figures, String)> {
    const SIZE: usize = 128 << 10;
    flood(setup, SIZE, (8 * SIZE) as f64 / 1e9)
}

pub fn connections(setup: &Setup<'_>, exchanges: u32) -> Result<(Figures, String)> {
    measure(
        setup,
        "echo",
        &format!("churn {exchanges} {}", setup.seconds),
        |output| {
            Ok(Figures {
                value: output.number_after("per_second=")? / 1e3,
                tail: Some(tail(output)?),
            })
        },
    )
}

/// The server writes bursts of up to `most` messages, and `then` computes or sleeps.
pub fn last_write(setup: &Setup<'_>, most: u32, then: &str) -> Result<(Figures, String)> {
    let server = format!("bursts {then} {most} {}", setup.seconds);
    measure(setup, &server, "bursts read", latency)
}
