//! `xlio doctor --self-test`: two `mlx5` rings on one adapter, and frames from one to the other.
//!
//! Unicast frames go from the interface's Ethernet address to the same, which the adapter loops back
//! and no switch forwards. A few multicast frames also leave the port, with a hop limit of 1.

mod checks;
mod pair;

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use xlio_ring::{Backend, RingOptions};
use xlio_verbs::topology::Topology;
use xlio_verbs::{Device, mlx5};

use super::links;
use checks::CHECKS;
use pair::Pair;

pub fn run(interface: &str, release: &str) -> Result<ExitCode> {
    let link = links::all()?
        .into_iter()
        .find(|link| link.name == interface);
    let link = link.with_context(|| format!("there is no interface {interface:?}"))?;
    let topology = Topology::of(interface)?;
    ensure!(
        topology.is_mlx5(),
        "{interface} is not on an NVIDIA adapter that has an RDMA device"
    );
    let (mut out, version, machine) = (stdout(), env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
    writeln!(
        out,
        "xlio {version} on Linux {release}, {machine}\n{interface}: MTU {}, {topology:?}",
        link.mtu
    )?;

    let mut failures = 0;
    let mut report = |name: &str, result: Result<String>| {
        failures += usize::from(result.is_err());
        match result {
            Ok(details) => writeln!(out, "ok      {name}: {details}"),
            Err(error) => writeln!(out, "FAILED  {name}: {error:#}"),
        }
    };
    for port in topology
        .members
        .iter()
        .filter_map(|member| member.port.as_ref())
    {
        let describe = || {
            let device = Device::open(&port.device)?;
            Ok(format!(
                "{:?}, {:?}, {:?}",
                device.attributes(),
                device.port(port.number)?,
                mlx5::striding(&device)?
            ))
        };
        report(&port.device, describe())?;
    }
    for (variant, striding, relaxed) in [
        ("striding", true, false),
        ("plain", false, false),
        ("relaxed ordering", true, true),
    ] {
        let mut options = RingOptions::new(link.index);
        (options.backend, options.mlx5.relaxed_ordering) = (Some(Backend::Mlx5), relaxed);
        options.mlx5.striding.take_if(|_| !striding);
        let mut pair = match Pair::open(&options, link.address) {
            Ok(pair) => pair,
            Err(error) => {
                report(&format!("{variant}, opening"), Err(error))?;
                continue;
            }
        };
        for (name, check) in CHECKS {
            let result = check(&mut pair);
            let has_failed = result.is_err();
            report(&format!("{variant}, {name}"), result)?;
            // Later checks would fail on the frames that this one has left in the queue.
            if has_failed {
                break;
            }
        }
    }
    writeln!(
        out,
        "{failures} failed. Please attach this report to an issue, whatever it says."
    )?;
    Ok(ExitCode::from(u8::from(failures > 0)))
}
