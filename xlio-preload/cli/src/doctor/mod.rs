//! `xlio doctor`. Without `--self-test` it only reads: no ring is opened, and nothing is attached.

mod backends;
mod links;
mod policy;
mod process;
mod self_test;
mod service;
mod unit;
mod unit_file;

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};
use xlio_host::Device;

use backends::{Machine, Verdict, quoted};
use service::Service;
use unit_file::Unit;

#[derive(clap::Args)]
pub struct Options {
    /// Only these interfaces, or else one process or systemd unit. The status is then 1 unless each can be accelerated
    #[arg(value_name = "IFACE|PID|UNIT")]
    interfaces: Vec<String>,
    /// Examine this process
    #[arg(short, long, conflicts_with_all = ["interfaces", "unit", "library", "self_test"])]
    pid: Option<u32>,
    /// Examine this systemd service
    #[arg(short, long, conflicts_with_all = ["interfaces", "library", "self_test"])]
    unit: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The library, if `xlio run` will be given one
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// Pass frames through this NVIDIA adapter, from itself to itself, and print a report
    #[arg(long, value_name = "IFACE", conflicts_with_all = ["interfaces", "json"])]
    self_test: Option<String>,
}

struct Findings {
    release: String,
    library: Result<String>,
    settings: Result<()>,
    local: Verdict,
    links: Vec<(Device, Vec<Verdict>)>,
    policy: policy::Survey,
}

impl Options {
    /// The service that was named, if one was. An interface of the same name comes first.
    fn service(&self) -> Option<Result<Service>> {
        let is_interface =
            |name: &str| links::all().is_ok_and(|all| all.iter().any(|it| it.name == name));
        match (self.pid, &self.unit, &self.interfaces[..]) {
            (Some(id), ..) => Some(Service::of_process(id)),
            (_, Some(name), _) => Some(Service::of_unit(name)),
            (.., [name]) if !is_interface(name) => match name.parse() {
                Ok(id) => Some(Service::of_process(id)),
                Err(_) => (name.ends_with(".service") || Unit::find(name).is_some())
                    .then(|| Service::of_unit(name)),
            },
            _ => None,
        }
    }
}

pub fn run(options: &Options) -> Result<ExitCode> {
    if let Some(service) = options.service() {
        let findings = service?.examine();
        match options.json {
            true => writeln!(stdout(), "{:#}", findings.to_json())?,
            false => write!(stdout(), "{}", findings.to_text())?,
        }
        return Ok(findings.status());
    }
    let machine = Machine::examine()?;
    if let Some(interface) = &options.self_test {
        return self_test::run(interface, &machine.release);
    }
    let mut links = links::all().context("cannot list the interfaces")?;
    for name in &options.interfaces {
        let known: Vec<_> = links.iter().map(|link| link.name.as_str()).collect();
        ensure!(
            known.contains(&name.as_str()),
            "there is no interface {name:?}; there are {}",
            known.join(", ")
        );
    }
    links.retain(|link| options.interfaces.is_empty() || options.interfaces.contains(&link.name));
    let judge = |link| {
        let verdicts = machine.backends(&link);
        (link, verdicts)
    };
    let library = match &options.library {
        Some(file) => file
            .canonicalize()
            .map(Some)
            .map_err(|error| anyhow!("{}: {error}", file.display())),
        None => crate::library::installed(),
    };
    let findings = Findings {
        release: machine.release.clone(),
        library: library
            .map(|file| file.map_or("inside this command".into(), |it| it.display().to_string())),
        settings: xlio_config::load().map(drop).map_err(Into::into),
        local: machine.local(),
        policy: policy::Survey::of(None, links.iter().map(|link| link.index)),
        links: links.into_iter().map(judge).collect(),
    };
    let text = if options.json {
        format!("{:#}\n", findings.to_json())
    } else {
        findings.to_text()
    };
    stdout().write_all(text.as_bytes())?;
    let usable =
        |(_, verdicts): &(Device, Vec<Verdict>)| verdicts.iter().any(|it| it.problems.is_empty());
    let sound = findings.library.is_ok()
        && findings.settings.is_ok()
        && (options.interfaces.is_empty() || findings.links.iter().all(usable));
    Ok(ExitCode::from(u8::from(!sound)))
}

impl Findings {
    fn to_text(&self) -> String {
        let verdict = |verdict: &Verdict, target: String| {
            verdict.to_text(&format!("ready: xlio run {target}-- PROGRAM"))
        };
        let mut text = format!(
            "Linux {}\nlibrary: {}\nsettings: {}\n\nthis host\n{}",
            self.release,
            self.library
                .as_ref()
                .map_or_else(ToString::to_string, Clone::clone),
            self.settings
                .as_ref()
                .map_or_else(ToString::to_string, |()| "valid".into()),
            verdict(&self.local, String::new())
        );
        for (link, verdicts) in &self.links {
            text += &format!(
                "\n{} ({}, MTU {})\n",
                link.name,
                links::driver(link),
                link.mtu
            );
            text.extend(
                verdicts
                    .iter()
                    .map(|it| verdict(it, format!("-i {}:{} ", quoted(&link.name), it.backend))),
            );
            text += &self.policy.to_text(link.index);
        }
        text
    }

    fn to_json(&self) -> Value {
        let interfaces = self.links.iter().map(|(link, verdicts)| {
            let backends: Value = verdicts
                .iter()
                .map(|it| (it.backend, it.to_json()))
                .collect();
            json!({"name": link.name, "driver": links::driver(link), "mtu": link.mtu, "backends": backends, "policy": self.policy.to_json(link.index)})
        });
        let errors = [self.library.as_ref().err(), self.settings.as_ref().err()];
        json!({
            "kernel": self.release,
            "library": self.library.as_ref().ok(),
            "errors": errors.iter().flatten().map(ToString::to_string).collect::<Value>(),
            "local": self.local.to_json(),
            "interfaces": interfaces.collect::<Value>(),
        })
    }
}
