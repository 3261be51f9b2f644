//! Whether a case took the path that it declared.

use std::collections::HashSet;
use std::fmt;

use anyhow::{Result, ensure};
use xlio_tests::Path;

use crate::catalogue::Case;

/// The case ran without taking its path, so it showed nothing about the library.
#[derive(Debug)]
pub struct PathNotTaken(String);

impl fmt::Display for PathNotTaken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Reasons for a return to the kernel that come after a case has had its use of the socket.
const ENDINGS: [&str; 2] = ["it has ended", "the process is exiting"];

/// What the same-host path leaves to the kernel by design, and a ring does not.
const LOCAL_LIMITS: [&str; 5] = [
    "it was shut down",
    "its peer has left shared memory",
    "its peer has stopped reading",
    "it has a receive low-water mark",
    "it was reset, since its peer died",
];

fn notes<'a>(log: &'a str, label: &'a str) -> impl Iterator<Item = Vec<u64>> + 'a {
    log.lines().filter_map(move |line| {
        let numbers = line
            .strip_prefix("## ")?
            .strip_prefix(label)?
            .split_whitespace();
        Some(numbers.map(|number| number.parse().unwrap()).collect())
    })
}

/// The kernel's own count of what it sent or received while the case made a known number of
/// exchanges. Without the library it must be at least that number, which tests the proof itself.
pub fn check_counters(case: &Case, log: &str, path: Path) -> Result<()> {
    if path == Path::Local && case.is("LEAVES_LOCAL") {
        return Ok(());
    }
    let datagrams = notes(log, "udp-bypass").filter(|_| path != Path::Local);
    for note in notes(log, "tcp-bypass").chain(datagrams) {
        let (by_kernel, total) = (note[0], note[1]);
        let holds = if path == Path::Kernel {
            by_kernel >= total
        } else {
            by_kernel * 2 < total
        };
        ensure!(
            holds,
            PathNotTaken(format!(
                "the kernel carried {by_kernel} packets during {total} exchanges"
            ))
        );
    }
    Ok(())
}

/// The library's account of the subject's sockets.
pub fn check_log(case: &Case, log: &str, path: Path, late: bool) -> Result<()> {
    ensure!(!log.contains("xlio: error"), "the library logged an error");
    let mut accelerated = HashSet::new();
    let (mut adoptions, mut returns, mut endings, mut surprises) = (0, 0, 0, 0);
    for line in log.lines() {
        let Some((socket, taken)) = line.split_once(" path=") else {
            continue;
        };
        // Its descriptor and its local address may change, but not its port.
        let port = socket
            .split(" remote=")
            .next()
            .and_then(|front| front.rsplit(':').next());
        let local = (socket.contains(" tcp "), port);
        match taken.strip_prefix("kernel reason=") {
            Some(_) if !accelerated.remove(&local) => {}
            Some(reason) if ENDINGS.contains(&reason) => endings += 1,
            Some(reason) => {
                returns += 1;
                let allowed = path == Path::Local
                    && LOCAL_LIMITS.iter().any(|limit| reason.starts_with(limit));
                surprises += u64::from(!allowed);
            }
            None => {
                accelerated.insert(local);
                adoptions += u64::from(taken.split(' ').next() == Some(&format!("{path}")));
            }
        }
    }
    if case.is("UNTOUCHED") {
        ensure!(adoptions == 0, "a socket was accelerated");
        return Ok(());
    }
    ensure!(
        adoptions > 0,
        PathNotTaken(format!("no socket took the {path} path"))
    );
    if path == Path::Local && case.is("LEAVES_LOCAL") {
        return Ok(());
    }
    ensure!(
        !case.is("STAYS") || surprises == 0,
        "a socket was handed back"
    );
    ensure!(
        !case.is("RETURNS") || returns + endings > 0,
        PathNotTaken("no socket was handed back".into())
    );
    let counted = log.contains("-bypass ");
    ensure!(
        !case.is("STAYS") || late || counted,
        "the case never read the kernel's counters"
    );
    for note in notes(log, "returns") {
        ensure!(
            returns >= note[0],
            PathNotTaken(format!("{returns} hand-backs are fewer than {}", note[0]))
        );
    }
    Ok(())
}
