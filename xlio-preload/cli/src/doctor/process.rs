//! What stands in the way of a process that is running, as `/proc` shows it.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Result, bail};
use rustix::thread::CapabilitySet;
use xlio_stats::Reader;

use super::backends::Verdict;
use crate::program;
use crate::stats::{Choice, Obstacles, text};

/// From getauxval(3): whether the program gained privileges when it was started.
const AT_SECURE: u64 = 23;

pub struct Process {
    pub id: u32,
    pub name: String,
    obstacles: Obstacles,
}

impl Process {
    pub fn open(id: u32) -> Result<Self> {
        let Ok(name) = fs::read(format!("/proc/{id}/comm")) else {
            bail!("there is no process {id}");
        };
        let Ok(obstacles) = Obstacles::of(id) else {
            bail!("process {id} is another user's, or has changed its user; try as root");
        };
        let name = String::from_utf8_lossy(name.trim_ascii_end()).replace(char::is_control, " ");
        Ok(Self {
            id,
            name,
            obstacles,
        })
    }

    pub fn file(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.id).into()
    }

    /// The systemd service whose cgroup it is in.
    pub fn unit(&self) -> Option<String> {
        let cgroups = fs::read_to_string(self.file("cgroup")).ok()?;
        let path = cgroups
            .lines()
            .find_map(|line| line.strip_prefix("0::/system.slice/"))?;
        Some(path.rsplit('/').find(|it| it.ends_with(".service"))?.into())
    }

    /// Its variables at start, unless it has written its title over them, as Redis and nginx do.
    pub fn environment(&self) -> BTreeMap<String, String> {
        let bytes = fs::read(self.file("environ")).unwrap_or_default();
        let entries = String::from_utf8_lossy(&bytes);
        let entries = entries
            .split('\0')
            .filter_map(|entry| entry.split_once('='));
        let mut variables: BTreeMap<_, _> = entries
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        let about = Reader::open(self.id).ok().and_then(|reader| reader.about());
        let named = about
            .map(|about| text(&about, "interfaces"))
            .filter(|it| !it.is_empty());
        if let Some(named) = named {
            variables.entry("XLIO_INTERFACES".into()).or_insert(named);
        }
        variables
    }

    pub fn preload(&self) -> Verdict {
        let mut verdict = Verdict::new("preload");
        if let Some(obstacle) = &self.obstacles.for_all {
            need_not(&mut verdict, obstacle);
        } else if !self.obstacles.is_preloaded && !self.publishes_statistics() {
            let auxiliary = fs::read(self.file("auxv")).unwrap_or_default();
            let secure = [AT_SECURE, 1].map(u64::to_ne_bytes);
            let (cause, fix) = if auxiliary
                .as_chunks::<16>()
                .0
                .iter()
                .any(|it| it == secure.as_flattened())
            {
                (
                    "its program is set-user-ID or has file capabilities, so the dynamic linker ignored LD_PRELOAD",
                    "use ambient capabilities instead",
                )
            } else if self
                .environment()
                .get("LD_PRELOAD")
                .is_some_and(|it| it.contains("libxlio"))
            {
                (
                    "the dynamic linker could not load the library in its LD_PRELOAD",
                    "put the library where the process can read it, such as /usr/lib",
                )
            } else if self.name == "postgres" {
                ("the library is not loaded", program::POSTGRESQL)
            } else {
                (
                    "the library is not loaded: LD_PRELOAD was not set, or what started the process dropped it",
                    "start it with `xlio run` right in front of the program, or give its unit the drop-in",
                )
            };
            verdict.need(false, cause, Some(fix.into()));
        }
        verdict
    }

    /// So does a program that is built with `xlio-socket`, and needs no preload.
    fn publishes_statistics(&self) -> bool {
        Reader::open(self.id).is_ok()
    }

    /// What its sandbox and its privileges do to interfaces.
    pub fn rings(&self) -> Verdict {
        let mut verdict = Verdict::new("rings");
        self.obstacles
            .for_interfaces
            .iter()
            .for_each(|it| need_not(&mut verdict, it));
        if self.has_keeper() {
            return verdict;
        }
        let status = fs::read_to_string(self.file("status")).unwrap_or_default();
        let held = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
        let lacking = (CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW)
            - CapabilitySet::from_bits_retain(held.unwrap_or(0));
        let names: Vec<_> = lacking
            .iter_names()
            .map(|(name, _)| format!("CAP_{name}"))
            .collect();
        let names = names.join(" ");
        verdict.need(
            lacking.is_empty(),
            &format!("the process lacks {names}"),
            Some(format!("AmbientCapabilities={names}")),
        );
        let is_ours = |name: &str| {
            fs::read_link(self.file(name)).ok() == fs::read_link(format!("/proc/self/{name}")).ok()
        };
        let missing =
            "its user namespace does not own its network, so its capabilities do not count there";
        verdict.need(
            is_ours("ns/user") || !is_ours("ns/net"),
            missing,
            Some("PrivateUsers=no".into()),
        );
        verdict
    }

    /// Whether a keeper that may be its own has the capabilities for it.
    fn has_keeper(&self) -> bool {
        let place = |directory: PathBuf| {
            (
                fs::read(directory.join("cgroup")).ok(),
                fs::read_link(directory.join("ns/net")).ok(),
            )
        };
        let ours = place(self.file(""));
        let mut all = fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        all.any(|it| {
            fs::read(it.join("comm")).is_ok_and(|name| name == b"xlio-keeper\n")
                && place(it) == ours
        })
    }

    /// How many sockets it and its children have on each path, or on the kernel for each reason.
    pub fn sockets(&self) -> BTreeMap<(String, String), usize> {
        let children = fs::read_to_string(self.file(&format!("task/{}/children", self.id)))
            .unwrap_or_default();
        let ids = children.split_whitespace().filter_map(|id| id.parse().ok());
        let mut counts = BTreeMap::new();
        for sample in Choice::sample_each(ids.chain([self.id])) {
            for socket in sample.all("socket") {
                *counts
                    .entry((text(socket, "path"), text(socket, "reason")))
                    .or_default() += 1;
            }
        }
        counts
    }
}

/// Reports a reason of the library's, whose advice follows a semicolon.
fn need_not(verdict: &mut Verdict, reason: &str) {
    let (cause, advice) = reason
        .split_once("; ")
        .map_or((reason, None), |(cause, advice)| {
            (cause, Some(advice.into()))
        });
    verdict.need(false, cause, advice);
}
