//! The guides in `docs`, with their `sh` blocks run as they are written.

use std::fs;
use std::os::unix::fs::symlink;

use anyhow::Result;
use xlio_tests::{Host, Network, Output, library, wait_until};

pub fn blocks(page: &str) -> Vec<&str> {
    let starts = page.split("```sh\n").skip(1);
    Vec::from_iter(starts.filter_map(|rest| rest.split("```").next()))
}

/// Runs a block with the command on `PATH`. A server that it starts is listening afterwards.
fn run(host: &Host, block: &str) -> Result<Output> {
    let bin = host.dir().join("bin");
    if fs::create_dir(&bin).is_ok() {
        // The command looks for the library beside its own file. A copy could be busy for `exec`.
        host.command("cp")
            .arg(env!("CARGO_BIN_EXE_xlio"))
            .arg(&bin)
            .run()?;
        symlink(library()?, bin.join("libxlio.so"))?;
        symlink("/usr/bin/env", bin.join("sudo"))?;
    }
    let path = format!("{}:{}", bin.display(), std::env::var("PATH")?);
    let output = host
        .command("bash")
        .args(["-ec", block])
        .env("PATH", path)
        .run()?;
    if block.ends_with("&\n") {
        let sockets = || host.enter(|| fs::read_to_string("/proc/thread-self/net/tcp"));
        wait_until("port 7000 is open", || {
            Ok(sockets()?.contains(":1B58 00000000:0000 0A"))
        })?;
    }
    Ok(output)
}

#[test]
fn one_host() -> Result<()> {
    let host = Host::alone()?;
    let [server, plain, preloaded, stats, stop] =
        blocks(include_str!("../../../../docs/one-host.md"))[..]
    else {
        panic!("the guide has other steps");
    };
    run(&host, server)?;
    for (client, is_accelerated) in [(plain, false), (preloaded, true)] {
        let before = host.counters()?;
        assert!(run(&host, client)?.stdout.contains("requests per second"));
        assert_eq!(
            (host.counters()? - before).tcp_out_segs < 5000,
            is_accelerated
        );
    }
    wait_until("a connection shows as local", || {
        Ok(run(&host, stats)?.stdout.contains(" local "))
    })?;
    run(&host, stop).map(drop)
}

#[test]
fn interface() -> Result<()> {
    let net = Network::new()?;
    for host in [&net.server, &net.client] {
        for step in ["veth0 down", "veth0 name eth0", "eth0 up"] {
            host.command("ip").words(format!("link set {step}")).run()?;
        }
        host.command("ip")
            .words("route replace 198.18.0.0/24 dev eth0")
            .run()?;
    }
    let [doctor, server, client] = blocks(include_str!("../../../../docs/interface.md"))[..] else {
        panic!("the guide has other steps");
    };
    // The carrier takes a moment to return.
    wait_until("the doctor is content", || {
        Ok(run(&net.server, doctor).is_ok())
    })?;
    run(&net.server, server)?;
    // The kernel carries the first run for as long as the server's ring is being opened.
    wait_until("both ends of a run are on the ring", || {
        let before = net.server.counters()?;
        let log = run(&net.client, client)?.stderr;
        let by_kernel = (net.server.counters()? - before).tcp_out_segs;
        Ok(log.contains("remote=198.18.0.2:7000 path=packet interface=eth0") && by_kernel < 400)
    })
}

#[test]
fn from_nvidia() -> Result<()> {
    let host = Host::alone()?;
    let [variables, file] = blocks(include_str!("../../../../docs/from-nvidia.md"))[..] else {
        panic!("the guide has other steps");
    };
    let shown = run(&host, variables)?;
    assert!(
        shown
            .stdout
            .contains("memory_limit = 1073741824 (XLIO_MEMORY_LIMIT)"),
        "{shown}"
    );
    assert!(
        !shown.stdout.contains("(default)") && shown.stderr.lines().count() == 1,
        "{shown}"
    );
    assert!(
        run(&host, file)?
            .stdout
            .ends_with("libxlio.conf is valid\n")
    );
    Ok(())
}
