//! `xlio run` on Linux's own igb, virtio_net and e1000e drivers, in a guest with emulated adapters.
//!
//! Tests are named like `igb::xdp::redis`. Each driver and back end has a cable of its own, so they
//! run side by side in one boot. For each test this program runs again in the guest, as
//! `drivers in-guest NAME`, and as `drivers probe ...` or `drivers server ADDRESS` it is
//! the server.

mod peer;
mod rig;
mod scenarios;
mod server;

use std::process::{Command, ExitCode};
use std::sync::{LazyLock, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};
use libtest_mimic::{Arguments, Trial};
use xlio_tests::guest::{Cable, Driver, Guest};
use xlio_tests::{LIBRARY_VARIABLE, Path, library, probe};

use rig::Case;
use scenarios::Scenario;

const PATHS: [Path; Cable::PER_DRIVER as usize] = [Path::Packet, Path::Xdp];
const CABLES: usize = Driver::ALL.len() * PATHS.len();

/// Every test, in an order in which neighbours need different cables.
fn tests() -> impl Iterator<Item = (String, usize, Case, Scenario)> {
    let cases = Driver::ALL.into_iter().flat_map(|driver| {
        (0..).zip(PATHS).map(move |(index, path)| Case {
            cable: Cable { driver, index },
            path,
        })
    });
    scenarios::ALL
        .into_iter()
        .flat_map(move |(name, scenario)| {
            cases.clone().enumerate().map(move |(cable, case)| {
                (
                    format!("{}::{}::{name}", case.cable.driver, case.path),
                    cable,
                    case,
                    scenario,
                )
            })
        })
        .filter(|(name, _, case, _)| scenarios::applies(name, *case))
}

fn run_in_guest(name: &str, cable: usize) -> Result<()> {
    static GUEST: LazyLock<Result<Guest>> = LazyLock::new(Guest::with_adapters);
    static IN_USE: [Mutex<()>; CABLES] = [const { Mutex::new(()) }; _];
    let guest = GUEST.as_ref().map_err(|error| anyhow!("{error:#}"))?;
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args(["in-guest", name])
        .env(LIBRARY_VARIABLE, library()?);
    let _turn = IN_USE[cable].lock().unwrap_or_else(PoisonError::into_inner);
    let output = guest.output(&command)?;
    // A driver that warns has been misused, whatever the test saw.
    let console = guest.console();
    ensure!(
        output.status.success()
            && !["WARNING:", "BUG:", "Oops"]
                .iter()
                .any(|it| console.contains(it)),
        "{}\n-- console\n{}",
        output.stderr,
        console
    );
    Ok(())
}

fn main() -> Result<ExitCode> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [role, rest @ ..] if role == "probe" => probe::run(rest)?,
        [role, address] if role == "server" => server::run(address.parse()?)?,
        [role, wanted] if role == "in-guest" => {
            let test = tests().find(|(name, ..)| name == wanted);
            let (_, _, case, scenario) = test.context("there is no such test")?;
            scenario(case).inspect_err(|_| {
                // The drivers say there why they reset a link.
                let _ = Command::new("sh")
                    .args(["-c", "dmesg | grep -v VLAN | tail -n 100 >&2"])
                    .status();
            })?;
        }
        _ => {
            let trial = |(name, cable, ..): (String, _, _, _)| {
                let run = name.clone();
                Trial::test(name, move || {
                    Ok(run_in_guest(&run, cable).map_err(|error| format!("{error:#}"))?)
                })
            };
            let mut arguments = Arguments::from_args();
            // Much of their time goes to waiting for links to come up.
            arguments.test_threads.get_or_insert(CABLES);
            return Ok(libtest_mimic::run(&arguments, tests().map(trial).collect()).exit_code());
        }
    }
    Ok(ExitCode::SUCCESS)
}
