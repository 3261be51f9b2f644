//! The memory that rings and connections take, and give back.

use std::fs;
use std::net::TcpListener;

use anyhow::{Context, Result};
use xlio_tests::{Family, wait_until};

use super::Program;
use super::waiting::status;
use crate::PORT;

fn mappings(program: &Program) -> Result<String> {
    Ok(fs::read_to_string(format!(
        "/proc/{}/smaps",
        program.process.id()
    ))?)
}

fn kibibytes(text: &str) -> Result<u64> {
    let number = text.split_whitespace().next().context("no size")?;
    Ok(number.parse()?)
}

#[test]
fn rx_ring_elements_count() -> Result<()> {
    for (settings, mebibytes) in [
        ("spec=latency, cpu_affinity=-1, blocking_rx_poll_usec=0", 4),
        ("rx.ring_elements_count=32768", 4),
        ("rx.ring_elements_count=3000", 8),
        (
            "rx.ring_elements_count=4000000000, adopt_after=1, always_adopt=off",
            32,
        ),
    ] {
        let mut program = Program::start(settings)?;
        let _peer = program.bind_udp()?;
        let mappings = mappings(&program)?;
        let (_, ring) = mappings.split_once("socket:[").context("no ring")?;
        let (_, size) = ring.split_once("Size:").context("no size")?;
        assert_eq!(kibibytes(size)?, mebibytes << 10, "{settings}");
    }
    Ok(())
}

#[test]
fn hugepages_enable() -> Result<()> {
    for (settings, is_huge) in [("", false), ("hugepages.enable=on", true)] {
        let mut program = Program::start(settings)?;
        let _peer = program.connect()?;
        // A pool is left out of children. Whether it gets the pages that it asks for is up to the host.
        let is_huge_pool = |line: &str| {
            line.starts_with("VmFlags:") && line.contains(" dc") && line.contains(" hg")
        };
        assert_eq!(mappings(&program)?.lines().any(is_huge_pool), is_huge);
    }
    Ok(())
}

#[test]
fn closed_connections_give_their_memory_back_around_those_that_last() -> Result<()> {
    let mut program = Program::start("linger_0=on")?;
    let _peer = program.connect()?;
    let address = program.net.server.address(Family::V4, PORT + 1);
    // The connections stay in its queue.
    let listener = program.net.server.enter(|| TcpListener::bind(address))?;
    rustix::net::listen(&listener, 4096)?;
    let process = format!("/proc/{}", program.process.id());
    let resident = || kibibytes(&status(&process, "RssAnon:")?);
    let before = resident()?;
    program.run("import resource as r|r.setrlimit(r.RLIMIT_NOFILE, [r.getrlimit(r.RLIMIT_NOFILE)[1]] * 2)|crowd = []")?;
    for _ in 0..10 {
        program.run(&format!(
            "for _ in range(300): c = socket(); c.connect(('{}', {})); crowd.append(c.detach())",
            address.ip(),
            address.port()
        ))?;
    }
    let grown = resident()? - before;
    assert!(grown > 4000, "only {grown} KiB, so they were not adopted");
    program.run("[os.close(fd) for number, fd in enumerate(crowd) if number % 300 != 299]")?;
    wait_until("most of the memory is back", || {
        Ok(resident()? < before + grown * 2 / 5)
    })
}
