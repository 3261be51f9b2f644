//! A thread opens the ring while the program goes on, whatever the program does meanwhile.

use anyhow::{Context, Result};
use xlio_tests::{Command, Family, Network, require_root, wait_until};

use super::{Caller, dropped_root, logged, network};
use crate::{PORT, echo, probe, start_echo};

/// Runs `opening.py`. The adapter answers only once that has begun its `action`.
fn run(action: &str, python: impl FnOnce(&Network) -> Result<Command<'_>>) -> Result<()> {
    let net = network()?;
    let (adapters, address) = (net.adapters()?, net.client.address(Family::V4, PORT));
    let _peer = start_echo(probe(&net.client, format!("echo {address}")))?;
    adapters.inject(0, |faults| faults.defers_opening = true);
    let (input, end_of_input) = std::io::pipe()?;
    let python = python(&net)?.always_adopting(false);
    let python = python.args(["-I", "-S", "-c", include_str!("opening.py"), action]);
    let python = python.words(format!("{} {PORT}", address.ip()));
    let mut python = python.stdin(input).spawn()?;
    python.wait_for_stdout("opening")?;
    adapters.inject(0, |faults| faults.defers_opening = false);
    if !["exec", "exit"].contains(&action) {
        let is_taken = || Ok(adapters.record(0).taking_rules == 1);
        wait_until("the adapter takes the flow", is_taken).with_context(|| python.stderr())?;
    }
    drop(end_of_input);
    let output = python.wait()?.success()?;
    assert!(!output.stderr.contains("warning"), "{output}");
    wait_until("the ring is closed", || Ok(adapters.record(0).objects == 0))
}

#[test]
fn no_call_waits_for_the_adapter_and_fork_exec_and_exit_leave_nothing() -> Result<()> {
    for action in ["nothing", "fork", "exec", "exit", "dup2"] {
        run(action, |net| logged(net, net.server.command("python3"))).context(action)?;
    }
    Ok(())
}

#[test]
fn a_process_that_drops_root_meanwhile_keeps_the_ring() -> Result<()> {
    match require_root("setuid") {
        true => run("setuid", |net| dropped_root::server(net, "python3")),
        false => Ok(()),
    }
}

#[test]
fn a_queue_that_is_too_deep_to_pin_gives_way_to_the_usual_one() -> Result<()> {
    let net = network()?;
    (net.adapters()?).inject(0, |faults| faults.max_pinned = Some(16 << 20));
    let server = logged(&net, echo(&net))?.always_adopting(false);
    let server = server.env("XLIO_TRACELEVEL", "debug");
    let server = start_echo(server.env("XLIO_RX_WRE", "99999"))?;
    Caller::new(&net.client, net.server.address(Family::V4, PORT))?
        .exchange_until_bypassed(&net.server)?;
    let log = server.stderr();
    let warnings = Vec::from_iter(log.lines().filter(|line| line.contains("warning")));
    assert!(
        matches!(warnings[..], [line] if line.contains("usual receive queue") && line.contains("ulimit -l"))
            && log.contains("buffers: 32 ")
            && log.contains("path=mlx5"),
        "{log}"
    );
    Ok(())
}
