//! `xlio doctor PID` and `xlio doctor UNIT`: what stands in the way of one service.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsFd;
use std::process::ExitCode;

use anyhow::Result;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::{Value, json};
use xlio_config::Interface;

use super::backends::Verdict;
use super::policy::Survey;
use super::process::Process;
use super::unit_file::Unit;
use super::{links, unit};

/// A unit, a process, or a unit and its main process.
pub struct Service {
    unit: Option<Unit>,
    process: Option<Process>,
}

pub struct Findings {
    title: String,
    /// On the preload, the settings, same-host connections and interfaces.
    verdicts: [Verdict; 4],
    names_interfaces: bool,
    is_unit: bool,
    /// With the name and index of `lo` and of each interface that it names.
    policy: (Survey, Vec<(String, u32)>),
    sockets: BTreeMap<(String, String), usize>,
}

impl Service {
    pub fn of_unit(name: &str) -> Result<Self> {
        let unit = Unit::load(name)?;
        // Its files are enough for a user who may not look at the process.
        let process = unit::main_process(&unit).and_then(|id| Process::open(id).ok());
        let unit = Some(unit);
        Ok(Self { unit, process })
    }

    pub fn of_process(id: u32) -> Result<Self> {
        let process = Process::open(id)?;
        let unit = process.unit().and_then(|name| Unit::load(&name).ok());
        let process = Some(process);
        Ok(Self { unit, process })
    }

    pub fn examine(&self) -> Findings {
        let (unit, process) = (self.unit.as_ref(), self.process.as_ref());
        let mut variables = process.map(Process::environment).unwrap_or_default();
        variables.extend(unit.map(unit::environment).unwrap_or_default());
        let loaded = xlio_config::load_from(variables);
        let mut settings = Verdict::new("config");
        let interfaces = match loaded {
            Ok(loaded) => {
                settings
                    .notes
                    .extend(loaded.warnings.iter().map(ToString::to_string));
                loaded.settings.acceleration_control.interfaces.to_vec()
            }
            Err(error) => {
                settings.need(false, &error.to_string(), None);
                Vec::new()
            }
        };

        let [local, mut rings] = match unit {
            Some(unit) => unit::sandbox(unit, &interfaces),
            None => ["local", "rings"].map(Verdict::new),
        };
        let mut preload = unit.map_or(Verdict::new("preload"), unit::preload);
        if let Some(process) = process {
            let running = process.preload();
            // A unit's files say more exactly what to change, and the process what holds now.
            if running.problems.is_empty() || preload.problems.is_empty() {
                preload = running;
            }
            if rings.problems.is_empty() {
                rings = process.rings();
            }
            for verdict in [&mut preload, &mut rings] {
                let may_be_stale = unit.is_some() && !verdict.problems.is_empty();
                verdict.notes.extend(
                    may_be_stale
                        .then(|| "a change takes `systemctl daemon-reload` and a restart".into()),
                );
            }
        }
        let policy = self.survey(&interfaces, &mut rings);
        if interfaces.is_empty() {
            rings.notes.push(
                "XLIO_INTERFACES names none, so this matters only for NVIDIA adapters".into(),
            );
        }
        let names = [
            unit.map(|it| it.name.clone()),
            process.map(|it| format!("{} (pid {})", it.name, it.id)),
        ];
        Findings {
            title: names.into_iter().flatten().collect::<Vec<_>>().join(": "),
            verdicts: [preload, settings, local, rings],
            names_interfaces: !interfaces.is_empty(),
            is_unit: unit.is_some(),
            policy,
            sockets: process.map(Process::sockets).unwrap_or_default(),
        }
    }

    /// Reads the policy of the process's network namespace and cgroup, or else of ours.
    fn survey(
        &self,
        interfaces: &[Interface],
        rings: &mut Verdict,
    ) -> (Survey, Vec<(String, u32)>) {
        let inside = || {
            if let Some(process) = &self.process
                && std::fs::read_link(process.file("ns/net")).ok()
                    != std::fs::read_link("/proc/self/ns/net").ok()
            {
                let namespace = File::open(process.file("ns/net")).ok()?;
                move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
                    .ok()?;
            }
            let all = links::all().ok()?;
            for Interface { name, .. } in interfaces {
                let link = all.iter().find(|link| link.name == *name);
                rings.need(
                    link.is_some(),
                    &format!("there is no interface {name}"),
                    Some("name one that `ip link` shows".into()),
                );
                rings.need(
                    link.is_none_or(|it| it.is_up()),
                    &format!("{name} is down"),
                    None,
                );
            }
            let is_used = |link: &xlio_host::Device| {
                link.is_loopback() || interfaces.iter().any(|it| it.name == link.name)
            };
            let used: Vec<_> = all
                .into_iter()
                .filter(is_used)
                .map(|link| (link.name, link.index))
                .collect();
            let process = self.process.as_ref().map(|it| it.id);
            Some((
                Survey::of(process, used.iter().map(|&(_, index)| index)),
                used,
            ))
        };
        // A namespace is entered by one thread.
        let found = std::thread::scope(|scope| scope.spawn(inside).join().ok().flatten());
        found.unwrap_or_else(|| {
            rings.notes.push(
                "its network namespace and that one's policy cannot be read; try as root".into(),
            );
            Default::default()
        })
    }
}

impl Findings {
    /// It fails for whatever keeps the service from what its settings ask for.
    pub fn status(&self) -> ExitCode {
        let matters = |it: &&Verdict| it.backend != "rings" || self.names_interfaces;
        let is_sound = self
            .verdicts
            .iter()
            .filter(matters)
            .all(|it| it.problems.is_empty());
        ExitCode::from(u8::from(!is_sound))
    }

    pub fn to_text(&self) -> String {
        let mut text = format!("{}\n", self.title);
        text.extend(self.verdicts.iter().map(|it| it.to_text("ready")));
        for ((path, reason), count) in &self.sockets {
            let separator = if reason.is_empty() { "" } else { ": " };
            text += &format!("  sockets {count} on {path}{separator}{reason}\n");
        }
        let (survey, links) = &self.policy;
        for (name, index) in links {
            text += &format!("\n{name}\n{}", survey.to_text(*index));
        }
        if self.is_unit && self.verdicts[2..].iter().any(|it| !it.problems.is_empty()) {
            text += "\nA fix of the form Setting=value goes under [Service] in `sudo systemctl edit UNIT`.\n";
        }
        text
    }

    pub fn to_json(&self) -> Value {
        let (survey, links) = &self.policy;
        let socket = |((path, reason), count): (&(String, String), _)| json!({"path": path, "reason": Some(reason).filter(|it| !it.is_empty()), "count": count});
        let mut report = json!({
            "service": self.title,
            "sockets": self.sockets.iter().map(socket).collect::<Value>(),
            "policy": links.iter().map(|(name, index)| (name, survey.to_json(*index))).collect::<Value>(),
        });
        for verdict in &self.verdicts {
            report[verdict.backend] = verdict.to_json();
        }
        report
    }
}
