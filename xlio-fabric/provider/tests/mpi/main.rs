//! Debian's Open MPI on `libxlio-fi.so`, with no other transport to fall back on.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, ensure};
use xlio_tests::guest::{self, Guest};
use xlio_tests::{Command, Host, Network, Output, Signal, mpi};

const RANKS: usize = 4;
const SUITE: &str =
    "first_message point_to_point matching collectives one_sided posted_flood unexpected_floods";
const OPTIONS: &str = "--mca mtl_ofi_provider_include xlio --mca mpi_yield_when_idle 1";
/// One-sided operations are the provider's own reads, writes and atomics.
const NATIVE: &str = "--mca btl self,ofi --mca osc rdma --mca osc_rdma_btls ofi";
/// They are made of messages. On one host, Open MPI 4.1 has no key for a native compare-and-swap.
const EMULATED: &str = "--mca btl self --mca osc pt2pt";

const SHM: &str = "shared memory";
const KERNEL: &str = "a kernel socket";
const STACK: &str = "the user-space stack";

/// Ranks spin, so two jobs at once would wait a time slice for each message.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Puts the program and the provider that was built with this test into the host's directory.
fn install(host: &Host) -> Result<std::path::PathBuf> {
    let built = std::env::current_exe()?.with_file_name("libxlio_fi.so");
    std::os::unix::fs::symlink(built, host.dir().join("libxlio-fi.so"))?;
    mpi::compile(host, include_str!("cases.c"))
}

/// The launcher's last arguments.
fn arguments(program: &Path, variables: &[&str], cases: &str) -> String {
    let directory = program.parent().unwrap_or(program).display();
    let variables: String = variables
        .iter()
        .map(|variable| format!("-x {variable} "))
        .collect();
    format!(
        "{} {OPTIONS} -x FI_PROVIDER_PATH={directory} -x FI_PROVIDER=xlio -x FI_XLIO_LOG_LEVEL=info \
         -x MARKER={directory}/marker {variables} {} {cases}",
        mpi::LIBFABRIC_ONLY,
        program.display()
    )
}

#[derive(Clone, Copy)]
struct Job {
    hosts: usize,
    is_accelerated: bool,
}

impl Job {
    fn command<'a>(
        self,
        net: &'a Network,
        options: &str,
        variables: &[&str],
        cases: &str,
    ) -> Result<Command<'a>> {
        let mut variables = variables.to_vec();
        if self.is_accelerated {
            variables.extend(["XLIO_INTERFACES=veth0:packet", "XLIO_ALWAYS_ADOPT=1"]);
        }
        let second = (self.hosts == 2).then_some(&net.server);
        Ok(mpi::mpirun(&net.client, second, RANKS)?
            .words(options)
            .words(if self.hosts == 2 { NATIVE } else { EMULATED })
            .words(arguments(&install(&net.client)?, &variables, cases))
            .limit(Duration::from_secs(300)))
    }

    /// Runs the cases, and checks which way their bytes went.
    fn run(self, variables: &[&str], cases: &str) -> Result<Output> {
        self.run_on(Network::new()?, variables, cases)
    }

    fn run_on(self, net: Network, variables: &[&str], cases: &str) -> Result<Output> {
        let _turn = take_turn();
        let output = self.command(&net, "", variables, cases)?.run()?;
        let paths: &[&str] = match (self.hosts, self.is_accelerated) {
            (1, _) => &[SHM],
            (_, false) => &[SHM, KERNEL],
            (_, true) => &[SHM, STACK],
        };
        check(&output, cases, paths)?;
        let counters = net.client.counters()?;
        let is_right = match self.hosts {
            1 => counters.bytes < 100_000 && counters.by_kernel() < 2000,
            _ => counters.bytes > 1_000_000 && counters.bypassed() == self.is_accelerated,
        };
        ensure!(is_right, "wrong path: {counters:?}");
        Ok(output)
    }

    fn run_suite(self) -> Result<()> {
        let output = self.run(&[], SUITE)?;
        ensure!(!output.stderr.contains("WARN"), "{output}");
        Ok(())
    }

    /// Open MPI would end the job at once. It is told not to, so that the provider has to notice.
    fn kill_a_rank(self) -> Result<()> {
        let (_turn, net) = (take_turn(), Network::new()?);
        let mut job = self
            .command(&net, "--enable-recovery", &[], "killed_rank")?
            .spawn()?;
        for rank in 0..RANKS - 1 {
            job.wait_for_stdout(&format!("rank {rank} survived"))?;
        }
        job.signal(Signal::TERM)
    }
}

fn check(output: &Output, cases: &str, paths: &[&str]) -> Result<()> {
    for case in cases.split_whitespace() {
        ensure!(
            output.stdout.contains(&format!("passed {case}\n")),
            "{output}"
        );
    }
    for path in [SHM, KERNEL, STACK, "verbs"] {
        let is_used = output.stderr.contains(&format!("through {path}"));
        ensure!(is_used == paths.contains(&path), "{path}: {output}");
    }
    let has_native_atomics = cases.contains("one_sided") && paths != [SHM];
    ensure!(
        (total(output, "atomics") > 0) == has_native_atomics,
        "{output}"
    );
    Ok(())
}

/// The sum of a counter over all domains, which log theirs as they close.
fn total(output: &Output, counter: &str) -> u64 {
    let label = format!(" {counter}: ");
    let numbers = output.stderr.split(&label).skip(1);
    numbers
        .filter_map(|rest| rest.split([',', ' ']).next()?.parse::<u64>().ok())
        .sum()
}

macro_rules! layouts {
    ($($name:ident: $hosts:literal, $is_accelerated:literal;)*) => {
        $(mod $name {
            use super::*;

            pub const JOB: Job = Job { hosts: $hosts, is_accelerated: $is_accelerated };

            #[test]
            fn suite() -> Result<()> {
                JOB.run_suite()
            }

            #[test]
            fn killed_rank() -> Result<()> {
                JOB.kill_a_rank()
            }
        })*
    };
}

layouts! {
    one_host: 1, false;
    one_host_packet: 1, true;
    two_hosts: 2, false;
    two_hosts_packet: 2, true;
}

#[test]
fn a_rank_on_the_stack_may_compute_for_longer_than_the_timeout() -> Result<()> {
    let variables = ["FI_XLIO_PEER_TIMEOUT_MS=3000"];
    two_hosts_packet::JOB
        .run(&variables, "computing_peer point_to_point")
        .map(drop)
}

/// The stack retransmits long messages from the program's own buffers.
#[test]
fn the_stack_carries_mpi_over_a_lossy_network() -> Result<()> {
    let net = Network::builder().loss(1.0).build()?;
    two_hosts_packet::JOB
        .run_on(net, &[], "point_to_point collectives")
        .map(drop)
}

#[test]
fn a_message_may_exceed_two_gibibytes() -> Result<()> {
    two_hosts::JOB.run(&[], "huge_message").map(drop)
}

#[test]
fn a_limit_that_stops_the_job_is_named() -> Result<()> {
    for (variable, case, message) in [
        (
            "FI_XLIO_MAX_OPERATIONS=2000",
            "posted_flood",
            "limit of 2000 posted receives; FI_XLIO_MAX_OPERATIONS",
        ),
        (
            "FI_XLIO_MAX_BUFFERED_BYTES=1048576",
            "unexpected_floods",
            "limit of 1048576 bytes, so their senders have to wait; FI_XLIO_MAX_BUFFERED_BYTES",
        ),
        (
            "FI_LPP_CQ_OVERCOMMIT=0",
            "posted_flood",
            "limit of 100 unread and reserved completions; FI_XLIO_CQ_OVERCOMMIT",
        ),
    ] {
        let (_turn, net) = (take_turn(), Network::new()?);
        let mut job = one_host::JOB
            .command(&net, "", &[variable], case)?
            .spawn()?;
        job.wait_for(message, |job| job.stderr().contains(message))?;
    }
    Ok(())
}

#[test]
fn verbs_in_the_guest() -> Result<()> {
    let (_turn, host) = (take_turn(), Host::alone()?);
    let variables = [
        "FI_XLIO_TRANSPORT=verbs",
        "FI_XLIO_SAME_HOST_SHM=0",
        "FI_XLIO_PEER_TIMEOUT_MS=100000",
        "SHRINK=20",
    ];
    // The guest sees the host's files, and keeps what it writes to itself.
    let arguments = arguments(&install(&host)?, &variables, SUITE);
    let mut mpirun = std::process::Command::new(mpi::MPIRUN);
    // Soft-RoCE serves one network namespace, so the second host differs only in its name.
    let addresses = [guest::ADDRESS.into(), "198.19.0.2".parse()?];
    let hosts = mpi::two_hosts(host.dir(), 2, addresses, "")?;
    let options = mpi::options(Path::new("/dev/shm"), 2);
    mpirun.args(format!("{options} {hosts} {NATIVE} {arguments}").split_whitespace());
    let output = Guest::shared()?.output(&mpirun)?.success()?;
    check(&output, SUITE, &["verbs"])?;
    ensure!(
        output.stderr.contains(guest::DEVICE) && total(&output, "bulk_bytes") > 0,
        "{output}"
    );
    Ok(())
}
