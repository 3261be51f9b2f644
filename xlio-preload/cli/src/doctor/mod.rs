//! `xlio doctor`. Without `--self-test` it only reads: no ring is opened, and nothing is attached.

mod backends;
mod links;
mod policy;
mod self_test;

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};
use xlio_host::Device;

use backends::{Machine, Verdict, quoted};

#[derive(clap::Args)]
pub struct Options {
    /// Only these interfaces. The status is then 1 unless a back end would work on each
    #[arg(value_name = "IFACE")]
    interfaces: Vec<String>,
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

pub fn run(options: &Options) -> Result<ExitCode> {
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
        policy: policy::Survey::of(links.iter().map(|link| link.index)),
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
            let backend = verdict.backend;
            let notes = (verdict.notes.iter()).map(|note| format!("          note: {note}\n"));
            if verdict.problems.is_empty() {
                let notes: String = notes.collect();
                return format!("  {backend:7} ready: xlio run {target}-- PROGRAM\n{notes}");
            }
            let lines = verdict.problems.iter().map(|problem| {
                let fix = problem
                    .fix
                    .iter()
                    .map(|fix| format!("          fix: {fix}\n"));
                format!(
                    "  {backend:7} no: {}\n{}",
                    problem.missing,
                    fix.collect::<String>()
                )
            });
            lines.chain(notes).collect()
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
        let verdict = |verdict: &Verdict| {
            let problems = verdict
                .problems
                .iter()
                .map(|it| json!({"missing": it.missing, "fix": it.fix}));
            json!({"ready": verdict.problems.is_empty(), "problems": problems.collect::<Value>(), "notes": verdict.notes})
        };
        let interfaces = self.links.iter().map(|(link, verdicts)| {
            let backends: Value = verdicts
                .iter()
                .map(|it| (it.backend, verdict(it)))
                .collect();
            json!({"name": link.name, "driver": links::driver(link), "mtu": link.mtu, "backends": backends, "policy": self.policy.to_json(link.index)})
        });
        let errors = [self.library.as_ref().err(), self.settings.as_ref().err()];
        json!({
            "kernel": self.release,
            "library": self.library.as_ref().ok(),
            "errors": errors.iter().flatten().map(ToString::to_string).collect::<Value>(),
            "local": verdict(&self.local),
            "interfaces": interfaces.collect::<Value>(),
        })
    }
}
