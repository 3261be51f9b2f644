//! Large transfers in both directions at once, compared by digest.

use anyhow::Result;
use xlio_tests::probe::payload;
use xlio_tests::{Family, Network, NetworkBuilder, Path};

use crate::matrix::{Case, Preloaded};
use crate::{PORT, probe};

matrix! {
    gibibyte_each_way: [v4 V4, v6 V6];
}

fn exchange(case: &Case, bytes: u64, settings: &str) -> Result<()> {
    let arguments = |side| format!("exchange {side} {bytes} {}", case.address());
    let mut server = case
        .server(probe(&case.net.server, arguments("listen")))
        .env("XLIO_INLINE_CONFIG", settings)
        .spawn()?;
    server.wait_for_port(PORT)?;
    let client = case
        .client(probe(&case.net.client, arguments("connect")))
        .env("XLIO_INLINE_CONFIG", settings)
        .run()?;
    let server = server.wait()?.success()?;
    let [down, up] = [
        payload(std::io::sink(), bytes, 1)?,
        payload(std::io::sink(), bytes, 2)?,
    ];
    assert!(
        client.stdout.contains(&format!("received={down} ")),
        "{client}\n{server}"
    );
    assert!(
        server.stdout.contains(&format!("received={up} ")),
        "{client}\n{server}"
    );
    Ok(())
}

fn gibibyte_each_way(case: &Case) -> Result<()> {
    // Adoption comes in mid-flight, with a reader and a writer thread both busy. It waits for as long
    // as either is kept inside a call of the kernel's, so that share is the scheduler's choice.
    exchange(case, 1 << 30, "adopt_after=8")?;
    case.prove_but_for(2)
}

/// The kernel sends the first writes and what is still queued at exit, so both are kept small
/// beside the total.
fn exchange_on(network: NetworkBuilder) -> Result<()> {
    for path in [Path::Packet, Path::Xdp]
        .into_iter()
        .filter(|path| path.is_testable())
    {
        for (family, preloaded) in [
            (Family::V4, Preloaded::Server),
            (Family::V6, Preloaded::Both),
        ] {
            let case = Case::on(network.build()?, path, family, preloaded);
            exchange(&case, 128 << 20, "wmem=1M;adopt_after=0")?;
            case.prove()?;
        }
    }
    Ok(())
}

#[test]
fn with_loss() -> Result<()> {
    exchange_on(Network::builder().loss(0.5))
}

#[test]
fn with_several_queues() -> Result<()> {
    exchange_on(Network::builder().queues(4))
}

#[test]
fn with_jumbo_frames() -> Result<()> {
    exchange_on(Network::builder().mtu(9000))
}
