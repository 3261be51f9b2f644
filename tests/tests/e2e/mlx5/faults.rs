//! An adapter that misbehaves.

use anyhow::Result;
use xlio_tests::{Family, Faults, Operation, wait_until};

use super::{Caller, logged, network};
use crate::{PORT, echo, ping, start_echo};

/// Has `fault` strike at once, or after a connection is on the adapter.
fn falls_back(at_once: bool, fault: impl Fn(&mut Faults), causes: &[&str]) -> Result<()> {
    let net = network()?;
    let (adapters, address) = (net.adapters()?, net.server.address(Family::V4, PORT));
    let server = start_echo(logged(&net, echo(&net))?)?;
    let mut caller = Caller::new(&net.client, address)?;
    if !at_once {
        wait_until("the adapter takes the flow", || {
            caller
                .exchange(8)
                .map(|()| adapters.record(0).taking_rules == 1)
        })?;
    }
    adapters.inject(0, fault);
    caller.exchange_until(&server, "its traffic stays on the kernel", 1)?;
    wait_until("the ring is closed", || Ok(adapters.record(0).objects == 0))?;

    caller.exchange(200)?;

    // Once the adapter is healthy, a later try succeeds.
    adapters.inject(0, |faults| *faults = Faults::default());
    drop(caller);
    let mut caller = Caller::new(&net.client, address)?;
    caller.exchange_until_bypassed(&net.server)?;
    let log = server.stderr();
    let warnings: Vec<_> = log
        .lines()
        .filter(|line| line.contains("stays on the kernel"))
        .collect();
    assert!(
        warnings.len() == 1
            && warnings[0].contains("veth0")
            && causes.iter().any(|cause| log.contains(cause)),
        "{log}"
    );
    Ok(())
}

#[test]
fn a_ring_that_does_not_open_is_tried_again_later() -> Result<()> {
    falls_back(
        true,
        |faults| faults.refuse = Some((Operation::Register, libc::ENOMEM)),
        &["ulimit -l"],
    )
}

#[test]
fn tries_to_open_a_ring_thin_out() -> Result<()> {
    let net = network()?;
    net.adapters()?.inject(0, |faults| {
        faults.refuse = Some((Operation::Register, libc::ENOMEM))
    });
    let server = start_echo(logged(&net, echo(&net))?.env("XLIO_TRACELEVEL", "debug"))?;
    let mut caller = Caller::new(&net.client, net.server.address(Family::V4, PORT))?;
    caller.exchange_until(&server, "the next try is in 4s", 1)?;
    assert_eq!(net.adapters()?.record(0).opened, 2, "{}", server.stderr());
    Ok(())
}

#[test]
fn tcp_does_without_icmp_until_it_stalls() -> Result<()> {
    let net = network()?;
    let adapters = net.adapters()?;
    adapters.inject(0, |faults| faults.no_icmp_rules = true);
    let server = start_echo(logged(&net, echo(&net))?)?;
    let mut caller = Caller::new(&net.client, net.server.address(Family::V4, PORT))?;
    caller.exchange_until_bypassed(&net.server)?;
    wait_until("the adapter takes the flow", || {
        Ok(adapters.record(0).taking_rules == 1)
    })?;
    // As on a path whose MTU has shrunk, nothing that the ring sends arrives.
    adapters.inject(0, |faults| faults.mute = true);
    caller.exchange_until(&server, "gets no ICMP errors", 1)
}

#[test]
fn a_ring_that_never_receives_hands_back() -> Result<()> {
    falls_back(
        true,
        |faults| faults.receives_nothing = true,
        &["has never received"],
    )
}

#[test]
fn a_ring_that_keeps_failing_hands_back() -> Result<()> {
    falls_back(
        false,
        |faults| faults.failing_sends = u32::MAX,
        &["a send queue keeps failing"],
    )
}

#[test]
fn a_fatal_event_hands_back() -> Result<()> {
    falls_back(false, |faults| faults.fatal = true, &["fatal error"])
}

#[test]
fn one_error_costs_only_a_retransmission() -> Result<()> {
    let net = network()?;
    let server = start_echo(logged(&net, echo(&net))?)?;
    let mut caller = Caller::new(&net.client, net.server.address(Family::V4, PORT))?;
    caller.exchange_until(&server, "path=mlx5", 1)?;
    let before = net.server.counters()?;
    net.adapters()?.inject(0, |faults| {
        (faults.failing_sends, faults.failing_receives) = (1, 1)
    });
    caller.exchange_until(&server, "was restarted", 2)?;
    caller.exchange(200)?;
    assert!(
        (net.server.counters()? - before).tcp_out_segs < 10,
        "{}",
        server.stderr()
    );
    Ok(())
}

#[test]
fn a_ring_whose_frames_never_leave_hands_back() -> Result<()> {
    // A peer that waits for a lost reply sends the ring nothing either.
    let causes = ["has been acknowledged", "has never received"];
    falls_back(true, |faults| faults.mute = true, &causes)
}

#[test]
fn a_ring_that_never_receives_takes_no_datagram() -> Result<()> {
    let net = network()?;
    net.adapters()?
        .inject(0, |faults| faults.receives_nothing = true);
    let _server = start_echo(logged(&net, echo(&net))?)?;
    ping(&net, "udp").run()?;
    let record = net.adapters()?.record(0);
    assert_eq!(
        (
            record.opened,
            record.taking_rules,
            net.server.counters()?.udp_in_datagrams
        ),
        (1, 0, 2000)
    );
    Ok(())
}
