//! `cargo xtask demo`: one program, with and without the library.

mod same_host;
mod wire;

use anyhow::Result;
use xlio_tests::{Host, become_root, library};

use crate::machine::{self, Cpus};

/// The median of a few alternating runs withstands a noisy moment.
const ROUNDS: usize = 3;

pub fn run() -> Result<()> {
    let library = library()?.display();
    let backends = machine::backends();
    let cpus = Cpus::choose()?;
    println!(
        "An ordinary TCP client and echo server exchange 64-byte messages, on {}.\n",
        machine::describe()
    );
    let host = become_root().and_then(|()| Host::alone());
    match &host {
        Ok(_) => wire::show(backends, cpus)?,
        Err(error) => println!("Leaving out the two hosts: {error:#}."),
    }
    same_host::show(host.as_ref().ok())?;
    println!("\nTo run your program this way:\n");
    println!("  LD_PRELOAD={library} PROGRAM");
    println!("  XLIO_INTERFACES=eth0 LD_PRELOAD={library} PROGRAM");
    Ok(())
}

/// Runs each of `cases` several times in turn, and keeps the run with the median `time` of each.
fn alternate<C: Copy, R>(
    cases: &[C],
    measure: impl Fn(C) -> Result<R>,
    time: fn(&R) -> f64,
) -> Result<Vec<R>> {
    let mut runs: Vec<Vec<R>> = cases.iter().map(|_| Vec::new()).collect();
    for _ in 0..ROUNDS {
        for (&case, runs) in cases.iter().zip(&mut runs) {
            runs.push(measure(case)?);
        }
    }
    let median = |mut runs: Vec<R>| {
        runs.sort_by(|a, b| time(a).total_cmp(&time(b)));
        runs.swap_remove(ROUNDS / 2)
    };
    Ok(runs.into_iter().map(median).collect())
}
