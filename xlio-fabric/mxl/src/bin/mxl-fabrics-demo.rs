//! `mxl-fabrics-demo`: receives a flow, or sends one.

mod common;

use std::fs::{self, OpenOptions, Permissions};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use rustix::time::{ClockId, clock_gettime};
use xlio_mxl::fabrics::{
    self, Arrival, Config, Initiator, Interface, Protocol, Statistics, Status, Target, TargetId,
    TargetInfo,
};
use xlio_mxl::{Definition, Domain, Flow, Ring, WriterOptions};

use crate::common::{is_stopped, say};

const TICK: Duration = Duration::from_millis(100);

/// Carry an MXL flow between hosts: start a target there, then an initiator here
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The MXL domain, a directory that exists
    #[arg(short, long, value_name = "DIR")]
    domain: PathBuf,
    /// Target: a flow definition file. Initiator: the id of the flow to send
    #[arg(short, long, value_name = "FILE|UUID")]
    flow: String,
    /// Target: a file of writer options
    #[arg(long, value_name = "FILE", conflicts_with = "initiator")]
    flow_options: Option<PathBuf>,
    /// Send; without it, receive
    #[arg(short, long, requires = "target_info")]
    initiator: bool,
    /// efa, verbs, tcp, shm or ofi:NAME [default: the first of those that is here; for an initiator, its target's]
    #[arg(short, long)]
    provider: Option<String>,
    /// The local address, or its device [default: chosen automatically]
    #[arg(short, long, value_name = "ADDRESS|DEVICE")]
    node: Option<String>,
    /// The local port, or for shm a name [default: chosen automatically]
    #[arg(short, long)]
    service: Option<String>,
    /// Target: a file to write its target info to. Initiator: @FILE or base64, once for each target
    #[arg(short, long, value_name = "INFO")]
    target_info: Vec<String>,
    /// Also print each grain or batch that a target commits, or an initiator's target info
    #[arg(short, long)]
    verbose: bool,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    common::run(|| {
        let domain = Domain::open(&arguments.domain)?;
        if arguments.initiator {
            send(&arguments, &domain)
        } else {
            receive(&arguments, &domain)
        }
    })
}

impl Arguments {
    fn first_interface(&self, default_provider: &str) -> Result<Interface> {
        let provider = self.provider.as_deref().unwrap_or(default_provider);
        let place = self
            .node
            .as_ref()
            .map_or(String::new(), |node| format!(" at {node}"));
        let first = fabrics::interfaces(provider, self.node.as_deref())?
            .into_iter()
            .next();
        first.with_context(|| format!("no interface of the provider {provider}{place}; mxl-fabrics-info lists what there is"))
    }

    fn config(&self, interface: Interface) -> Result<Config> {
        common::catch_signals();
        say!("Selected interface:");
        say!("  provider:     {}", fabrics::provider_name(&interface));
        say!("  node:         {}", interface.node);
        say!(
            "  service:      {}",
            self.service.as_deref().unwrap_or("(auto)")
        );
        let mut config = Config::new(interface)?;
        config.service = self.service.clone();
        Ok(config)
    }
}

/// Prints rates every two seconds, and totals at the end.
struct Meter {
    last: (Instant, Statistics),
    unit_size: usize,
    /// What a transfer and its parts are called, and how many parts a unit has.
    names: (&'static str, &'static str, u64),
}

impl Meter {
    fn new(flow: &Flow) -> Self {
        let names = match flow.layout().ring {
            Ring::Grains { slices, .. } => ("grains", "slices", slices.into()),
            Ring::Samples { .. } => ("batches", "samples", 1),
        };
        Self {
            last: (Instant::now(), Statistics::default()),
            unit_size: flow.layout().ring.unit_size(),
            names,
        }
    }

    fn show(&mut self, now: Statistics, suffix: &str) {
        let ((since, before), (transfers, parts, per_unit)) = (self.last, self.names);
        let seconds = since.elapsed().as_secs_f64();
        if seconds < 2.0 {
            return;
        }
        let count = (now.transfers - before.transfers) as f64;
        say!(
            "{} {transfers} ({} {parts}) | {:.1} {transfers}/s | {:.1} Mb/s | latency {:.3} ms | {} lost{suffix}",
            now.transfers,
            now.units * per_unit,
            count / seconds,
            (now.units - before.units) as f64 * self.unit_size as f64 * 8e-6 / seconds,
            (now.latency - before.latency).as_secs_f64() * 1e3 / count.max(1.0),
            now.lost,
        );
        self.last = (Instant::now(), now);
    }

    fn sum_up(&self, total: Statistics, suffix: &str) {
        let each = |time: Duration| time.as_secs_f64() * 1e3 / total.transfers.max(1) as f64;
        say!(
            "Total: {} {} | lost {} | mean latency {:.3} ms | worst {:.3} ms | CPU {:.3} ms each{suffix}",
            total.transfers,
            self.names.0,
            total.lost,
            each(total.latency),
            total.worst_latency.as_secs_f64() * 1e3,
            each(
                clock_gettime(ClockId::ProcessCPUTime)
                    .try_into()
                    .unwrap_or_default()
            ),
        );
    }
}

fn receive(arguments: &Arguments, domain: &Domain) -> Result<()> {
    ensure!(
        arguments.target_info.len() <= 1,
        "a target writes its info to one file"
    );
    let definition = Definition::load(&arguments.flow)?;
    let (id, place) = (definition.id(), domain.path().display());
    ensure!(
        !domain.is_active(id).unwrap_or(false),
        "the flow {id} has a writer in {place} already: give the target another domain or id"
    );
    let options = arguments
        .flow_options
        .as_ref()
        .map(WriterOptions::load)
        .transpose()?;
    let config = arguments.config(arguments.first_interface("any")?)?;
    say!("Running as target");
    let mut target = Target::new(
        domain.writer(&definition, options.unwrap_or_default())?,
        &config,
    )?;
    common::catch_signals();
    if let Some(path) = arguments.target_info.first() {
        save(
            path.strip_prefix('@').unwrap_or(path),
            &target.info().to_json(),
        )
        .with_context(|| format!("cannot write {path}"))?;
    }
    say!("Listening at {}", target.info());
    if let Some(address) = target.info().sdk_address() {
        say!("Listening at {address} for the SDK's protocol");
        if target.info().provider() == "shm"
            && let Some(release) = fabrics::capabilities(&config.interface)
                .attributes
                .get("libfabric")
        {
            let release = release.as_str().unwrap_or_default();
            say!("  Its initiators must load libfabric {release} too");
        }
    }
    say!("Target info:  {}", target.info().to_base64());
    let (mut meter, mut refusal) = (Meter::new(target.flow()), String::new());
    while !is_stopped() {
        match target.progress(TICK)? {
            Some(Arrival::Connected(address)) => say!("Connected to {address}"),
            Some(Arrival::ConnectedBySdk(address)) => {
                let address = address.map_or("an initiator".into(), |it| it.to_string());
                say!("Connected to {address} by the SDK's protocol");
            }
            Some(Arrival::Disconnected) => say!("The initiator has gone"),
            Some(Arrival::Refused(reason)) if reason != refusal => {
                say!("Refused an initiator: {reason}");
                refusal = reason;
            }
            Some(arrival) if arguments.verbose => say!("{arrival:?}"),
            _ => {}
        }
        meter.show(target.statistics(), "");
    }
    meter.sum_up(target.statistics(), "");
    Ok(())
}

/// A new file is private, since it holds the keys, and nobody sees half of it. What is there already, be it a link or a
/// pipe, is written through; a regular file is first closed to all but its owner and group.
fn save(path: &str, text: &str) -> std::io::Result<()> {
    if fs::symlink_metadata(path).is_ok() {
        let mut file = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(path)?;
        let about = file.metadata()?;
        if about.is_file() {
            let mode = about.permissions().mode();
            if mode & 0o007 != 0 {
                file.set_permissions(Permissions::from_mode(mode & !0o007))?;
            }
            file.set_len(0)?;
        }
        return file.write_all(text.as_bytes());
    }
    let temporary = format!("{path}.{}.tmp", std::process::id());
    let mut file = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&temporary)?;
    file.write_all(text.as_bytes())
        .and_then(|()| fs::rename(&temporary, path))
        .inspect_err(|_| drop(fs::remove_file(&temporary)))
}

fn read_info(argument: &str) -> xlio_mxl::Result<TargetInfo> {
    argument
        .strip_prefix('@')
        .map_or_else(|| TargetInfo::parse(argument), TargetInfo::load)
}

struct Destination<'a> {
    argument: &'a str,
    info: TargetInfo,
    id: TargetId,
    status: Status,
    meter: Meter,
}

fn send(arguments: &Arguments, domain: &Domain) -> Result<()> {
    let id =
        arguments.flow.trim().parse().ok().with_context(|| {
            format!("an initiator's --flow is a UUID, not {:?}", arguments.flow)
        })?;
    let reader = domain.reader(id)?;
    let infos: Vec<_> = arguments
        .target_info
        .iter()
        .map(|argument| read_info(argument))
        .collect::<xlio_mxl::Result<_>>()?;
    let is_usual =
        |provider: &String| provider == "any" || infos[0].provider().starts_with(provider.as_str());
    let interface =
        match arguments.node.is_none() && arguments.provider.as_ref().is_none_or(is_usual) {
            true => fabrics::interface_towards(&infos[0])?,
            false => arguments.first_interface(infos[0].provider())?,
        };
    let config = arguments.config(interface)?;
    say!("Running as initiator");
    let mut initiator = Initiator::new(reader, &config)?;
    common::catch_signals();
    let mut destinations = Vec::new();
    for (argument, info) in arguments.target_info.iter().zip(infos) {
        if arguments.verbose {
            say!("Target: {}", info.to_json());
        }
        let (id, meter) = (initiator.add_target(&info)?, Meter::new(initiator.flow()));
        destinations.push(Destination {
            argument,
            info,
            id,
            status: Status::Connecting,
            meter,
        });
    }
    let mut has_worked = false;
    while !is_stopped() {
        initiator.follow(TICK)?;
        for destination in &mut destinations {
            destination.review(&mut initiator);
            has_worked |= destination.status == Status::Connected;
        }
        // Waiting will not make a wrong command line right.
        if !has_worked
            && destinations
                .iter()
                .all(|destination| matches!(destination.status, Status::Mismatched(_)))
        {
            bail!("no target has the source's format and rate");
        }
    }
    for Destination {
        id, info, meter, ..
    } in destinations
    {
        meter.sum_up(
            initiator
                .target(id)
                .map(|(_, total)| total)
                .unwrap_or_default(),
            &format!(" | {info}"),
        );
    }
    Ok(())
}

impl Destination<'_> {
    fn review(&mut self, initiator: &mut Initiator) {
        let Some((status, statistics)) = initiator.target(self.id) else {
            return;
        };
        let address = &self.info;
        if *status != self.status {
            self.status = status.clone();
            match status {
                Status::Connected if initiator.protocol(self.id) == Some(Protocol::Sdk) => {
                    let address = self.info.sdk_address().unwrap_or_default();
                    say!("Connected to {address} by the SDK's protocol");
                }
                Status::Connected => say!("Connected to {address}"),
                Status::Down(reason) | Status::Mismatched(reason) => {
                    eprintln!("Not connected to {address}: {reason}")
                }
                _ => {}
            }
        }
        self.meter.show(statistics, &format!(" | {address}"));
        // A target that has moved, or has other keys, has rewritten its file.
        if self.status != Status::Connected
            && let Ok(info) = read_info(self.argument)
            && info != self.info
        {
            if let Err(error) = initiator.update_target(self.id, &info) {
                eprintln!("Cannot use the new {}: {error}", self.argument);
            }
            self.info = info;
        }
    }
}
