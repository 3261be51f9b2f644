//! The machine that a measurement runs on.

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity};
use xlio_tests::Path;

/// The CPUs for the two ends. They are the same when this process may use only one.
#[derive(Clone, Copy)]
pub struct Cpus {
    pub client: usize,
    pub server: usize,
}

impl Cpus {
    /// Prefers two cores to two threads of one.
    pub fn choose() -> Result<Self> {
        let allowed = sched_getaffinity(None)?;
        let cpus: Vec<_> = (0..CpuSet::MAX_CPU)
            .filter(|&cpu| allowed.is_set(cpu))
            .collect();
        let client = *cpus.first().context("no CPU is allowed")?;
        let core = |cpu| {
            std::fs::read(format!(
                "/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings"
            ))
            .ok()
        };
        let server = cpus
            .iter()
            .find(|&&cpu| core(cpu) != core(client))
            .or(cpus.last());
        Ok(Self {
            client,
            server: server.copied().unwrap_or(client),
        })
    }
}

/// The back ends that this user can have, saying so if one is left out.
pub fn backends() -> &'static [Path] {
    if xlio_tests::is_real_root() {
        return &[Path::Packet, Path::Xdp];
    }
    eprintln!("Leaving out the xdp back end, which needs root.");
    &[Path::Packet]
}

/// The processor and kernel, in one line.
pub fn describe() -> String {
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpuinfo
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    format!(
        "{}, {} CPUs, Linux {}",
        model.map_or(std::env::consts::ARCH, |(_, name)| name.trim()),
        std::thread::available_parallelism().map_or(1, usize::from),
        rustix::system::uname().release().to_string_lossy()
    )
}
