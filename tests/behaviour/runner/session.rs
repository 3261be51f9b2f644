//! Running cases on a pair of processes.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::Result;
use xlio_tests::{Host, Network, Output};

use crate::catalogue::{Case, program};
use crate::setup::Setup;

const LOSS_PERCENT: f64 = 1.0;
/// The cases have their own, shorter limits.
const LIMIT: Duration = Duration::from_secs(600);

/// What one side printed during one case.
#[derive(Debug, Default)]
pub struct Side {
    pub transcript: String,
    /// The library's log, and the case's `##` notes.
    pub log: String,
}

#[derive(Debug, Default)]
pub struct Record {
    pub subject: Side,
    pub peer: Side,
}

impl Record {
    pub fn is_complete(&self) -> bool {
        [&self.subject, &self.peer].iter().all(|side| {
            side.log.lines().any(|line| line == "## complete") && !side.log.contains("## failed")
        })
    }
}

/// Runs the cases in as few processes as it can: those after a failure get new ones.
pub fn run(setup: Setup, cases: &[&Case]) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    while records.len() < cases.len() {
        let rest = &cases[records.len()..];
        let [subject, peer] = run_pair(setup, rest)?;
        for (index, case) in rest.iter().enumerate() {
            let mut record = Record {
                subject: side(&subject, case),
                peer: side(&peer, case),
            };
            let failed = !record.is_complete();
            if failed || index + 1 == rest.len() {
                for (side, output) in [(&mut record.subject, &subject), (&mut record.peer, &peer)] {
                    if !output.status.success() {
                        side.transcript += &format!("{}\n", output.status);
                    }
                }
            }
            records.push(record);
            if failed {
                break;
            }
        }
    }
    Ok(records)
}

fn side(output: &Output, case: &Case) -> Side {
    let section = |text: &str| {
        let (_, rest) = text.split_once(&format!("== {}\n", case.name))?;
        let lines = rest
            .split_inclusive('\n')
            .take_while(|line| !line.starts_with("== "));
        Some(lines.collect())
    };
    Side {
        transcript: section(&output.stdout).unwrap_or_default(),
        log: section(&output.stderr).unwrap_or_else(|| output.stderr.clone()),
    }
}

fn run_pair(setup: Setup, cases: &[&Case]) -> Result<[Output; 2]> {
    if setup.loopback {
        let host = Host::alone()?;
        return run_on(setup, [&host, &host], cases);
    }
    let mut builder = Network::builder().links(1 + u8::from(cases[0].is("TWO_LINKS")));
    if cases[0].is("LOSSY") {
        builder = builder.loss(LOSS_PERCENT);
    }
    let net = builder.build()?;
    run_on(setup, [&net.client, &net.server], cases)
}

fn run_on(setup: Setup, hosts: [&Host; 2], cases: &[&Case]) -> Result<[Output; 2]> {
    let start = |host: &Host, role, path, line: UnixStream| {
        host.command(program())
            .args([role, if setup.loopback { "lo" } else { "veth0" }])
            .args(cases.iter().map(|case| &case.name))
            .path(path)
            .env("XLIO_ADOPT_AFTER", setup.adopt_after.to_string())
            .env("XLIO_WORKER_THREADS", setup.workers.to_string())
            .env("XLIO_TRACELEVEL", "details")
            .stdin(OwnedFd::from(line))
            .limit(LIMIT)
            .spawn()
    };
    let (one, other) = UnixStream::pair()?;
    let subject = start(hosts[0], "subject", setup.subject, one)?;
    // The peer outlasts the subject's descendants too.
    let peer = start(hosts[1], "peer", setup.peer, other)?.wait()?;
    Ok([subject.wait()?, peer])
}
