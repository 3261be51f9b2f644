//! What each back end needs, checked without opening it.

use std::fs;

use anyhow::Result;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use serde_json::{Value, json};
use xlio_verbs::topology::Topology;

use xlio_host::{Device, seccomp};

use super::links;

/// What `xdp` locks for up to four queues, without zero-copy.
const XDP_MEMORY: u64 = 9 << 20;
/// Drivers whose `ndo_bpf` takes the interface down and up when it gains or loses a program, by the
/// names in `/sys`.
const RESET_FOR_XDP: [&str; 13] = [
    "bnxt_en",
    "ena",
    "gve",
    "i40e",
    "ice",
    "idpf",
    "igb",
    "ixgbe",
    "ixgbevf",
    "mana",
    "mlx4_core",
    "mlx5_core",
    "vmxnet3",
];
/// Drivers that are known to leave the link alone, or that get generic XDP.
const STEADY_FOR_XDP: [&str; 8] = [
    "bond",
    "e1000",
    "e1000e",
    "macvlan",
    "sfc",
    "veth",
    "virtio_net",
    "vlan",
];
/// What `mlx5` locks at first, and a little to send from.
const MLX5_MEMORY: u64 = 16 << 20;

pub struct Machine {
    pub release: String,
    version: (u32, u32),
    capabilities: CapabilitySet,
    in_user_namespace: bool,
    /// A call for which a seccomp filter would kill a program that is started from here.
    fatal_call: Option<seccomp::Call>,
}

/// Something that stands in a back end's way.
pub struct Problem {
    pub missing: String,
    /// A command, where one would help.
    pub fix: Option<String>,
}

pub struct Verdict {
    pub backend: &'static str,
    pub problems: Vec<Problem>,
    /// What using it would do to the host.
    pub notes: Vec<String>,
}

impl Verdict {
    pub fn new(backend: &'static str) -> Self {
        Self {
            backend,
            problems: Vec::new(),
            notes: Vec::new(),
        }
    }

    pub fn need(&mut self, met: bool, missing: &str, fix: Option<String>) {
        self.problems.extend((!met).then(|| Problem {
            missing: missing.into(),
            fix,
        }));
    }

    /// `ready` is what to say if nothing is missing.
    pub fn to_text(&self, ready: &str) -> String {
        let (backend, mut text) = (self.backend, String::new());
        if self.problems.is_empty() {
            text += &format!("  {backend:7} {ready}\n");
        }
        for Problem { missing, fix } in &self.problems {
            text += &format!("  {backend:7} no: {missing}\n");
            text.extend(fix.iter().map(|fix| format!("          fix: {fix}\n")));
        }
        text.extend(
            self.notes
                .iter()
                .map(|note| format!("          note: {note}\n")),
        );
        text
    }

    pub fn to_json(&self) -> Value {
        let problems =
            (self.problems.iter()).map(|it| json!({"missing": it.missing, "fix": it.fix}));
        json!({"ready": self.problems.is_empty(), "problems": problems.collect::<Value>(), "notes": self.notes})
    }
}

impl Machine {
    pub fn examine() -> Result<Self> {
        let release = rustix::system::uname()
            .release()
            .to_string_lossy()
            .into_owned();
        let mut numbers = release
            .split(|it: char| !it.is_ascii_digit())
            .map(|it| it.parse().unwrap_or(0));
        let users = fs::read_to_string("/proc/self/uid_map");
        Ok(Self {
            version: (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)),
            capabilities: capabilities(None)?.effective,
            in_user_namespace: users
                .is_ok_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"])),
            fatal_call: seccomp::fatal_call(),
            release,
        })
    }

    /// For connections within this host.
    pub fn local(&self) -> Verdict {
        self.any("local")
    }

    /// Each back end that an interface could be named with.
    pub fn backends(&self, link: &Device) -> Vec<Verdict> {
        self.mlx5(link)
            .into_iter()
            .chain([self.packet(link), self.xdp(link)])
            .collect()
    }

    fn any(&self, backend: &'static str) -> Verdict {
        let mut verdict = Verdict::new(backend);
        verdict.need(self.version >= (5, 14), "Linux is older than 5.14", None);
        if let Some(call) = self
            .fatal_call
            .filter(|call| backend != "local" || !call.is_only_for_rings())
        {
            let name = call.name();
            let missing = format!("a seccomp filter kills a process for calling {name}");
            verdict.need(
                false,
                &missing,
                Some(format!("add SystemCallFilter={name} to its systemd unit")),
            );
        }
        verdict
    }

    /// What any back end on an interface needs, with these capabilities.
    fn wire(&self, backend: &'static str, link: &Device, wanted: CapabilitySet) -> Verdict {
        let mut verdict = self.any(backend);
        if !link.is_ethernet() && !link.is_loopback() {
            verdict.need(false, "it is not Ethernet", None);
            return verdict;
        }
        let name = quoted(&link.name);
        verdict.need(
            link.is_up(),
            "it is down",
            Some(format!("sudo ip link set {name} up")),
        );
        verdict.need(
            !link.is_up() || link.has_carrier(),
            "it has no carrier",
            None,
        );
        let names = |set: CapabilitySet| set.iter_names().map(|(name, _)| name);
        let lacking: Vec<_> = names(wanted - self.capabilities)
            .map(|name| format!("CAP_{name}"))
            .collect();
        let grant: Vec<_> = names(wanted)
            .map(|name| format!("+{}", name.to_lowercase()))
            .collect();
        let (grant, uid, gid) = (
            grant.join(","),
            rustix::process::getuid().as_raw(),
            rustix::process::getgid().as_raw(),
        );
        let fix = match uid {
            0 => format!(
                "docker run --cap-add {} ...  # or whatever withholds them from root",
                names(wanted).collect::<Vec<_>>().join(" --cap-add ")
            ),
            _ => format!(
                "sudo setpriv --reuid {uid} --regid {gid} --init-groups --inh-caps {grant} --ambient-caps {grant} {} run -i {name}:{backend} -- PROGRAM",
                this_command()
            ),
        };
        verdict.need(
            lacking.is_empty(),
            &format!("this process lacks {}", lacking.join(", ")),
            Some(fix),
        );
        verdict
    }

    /// Only for an interface of an NVIDIA adapter.
    fn mlx5(&self, link: &Device) -> Option<Verdict> {
        let has_device = Topology::of(&link.name).is_ok_and(|topology| topology.is_mlx5());
        (has_device || links::driver(link) == "mlx5_core").then_some(())?;
        let mut verdict = self.wire(
            "mlx5",
            link,
            CapabilitySet::NET_RAW | CapabilitySet::NET_ADMIN,
        );
        verdict.need(
            has_device,
            "it has no RDMA device",
            Some("sudo modprobe mlx5_ib".into()),
        );
        verdict.need(
            !has_device || xlio_verbs::Device::names().is_ok_and(|names| !names.is_empty()),
            "libibverbs is missing, or finds no device in /dev/infiniband",
            Some("sudo apt-get install ibverbs-providers".into()),
        );
        self.need_lockable(&mut verdict, MLX5_MEMORY);
        Some(verdict)
    }

    fn need_lockable(&self, verdict: &mut Verdict, bytes: u64) {
        let may_lock = self.capabilities.contains(CapabilitySet::IPC_LOCK)
            || getrlimit(Resource::Memlock)
                .current
                .is_none_or(|limit| limit >= bytes);
        verdict.need(
            may_lock,
            "it may lock too little memory",
            Some("sudo prlimit --pid $$ --memlock=unlimited".into()),
        );
    }

    fn packet(&self, link: &Device) -> Verdict {
        self.wire(
            "packet",
            link,
            CapabilitySet::NET_RAW | CapabilitySet::NET_ADMIN,
        )
    }

    fn xdp(&self, link: &Device) -> Verdict {
        if !link.is_ethernet() {
            let mut verdict = Verdict::new("xdp");
            verdict.need(false, "it is not Ethernet", None);
            return verdict;
        }
        // CAP_SYS_ADMIN includes CAP_BPF.
        let mut wanted = CapabilitySet::NET_RAW | CapabilitySet::NET_ADMIN;
        wanted.set(
            CapabilitySet::BPF,
            !self.capabilities.contains(CapabilitySet::SYS_ADMIN),
        );
        let mut verdict = self.wire("xdp", link, wanted);
        verdict.need(
            !self.in_user_namespace,
            "a user namespace may not load XDP programs",
            None,
        );
        verdict.need(
            self.version >= (6, 6),
            "before Linux 6.6 it needs a driver with zero-copy",
            None,
        );
        let protocols = fs::read_to_string("/proc/net/protocols").ok();
        let built_in =
            protocols.is_none_or(|list| list.lines().any(|line| line.starts_with("XDP ")));
        verdict.need(
            built_in,
            "the kernel was built without CONFIG_XDP_SOCKETS",
            None,
        );
        self.need_lockable(&mut verdict, XDP_MEMORY);
        let owner = format!(
            "ip -details link show {}  # stop its owner, or use packet",
            quoted(&link.name)
        );
        verdict.need(
            !link.has_xdp,
            "an XDP program is attached already",
            Some(owner),
        );
        verdict.notes.extend(link_reset(&links::driver(link)));
        verdict
    }
}

fn link_reset(driver: &str) -> Option<String> {
    let effect = match driver {
        _ if STEADY_FOR_XDP.contains(&driver) => return None,
        _ if RESET_FOR_XDP.contains(&driver) => "resets",
        _ => "may reset",
    };
    Some(format!(
        "{driver} {effect} the link when the program starts to use xdp and when it exits, \
         which can stop all of the interface's traffic for seconds"
    ))
}

/// By its path, since `sudo` has a `PATH` of its own.
fn this_command() -> String {
    std::env::current_exe().map_or("xlio".into(), |path| quoted(&path.to_string_lossy()))
}

/// One word for a shell.
pub fn quoted(word: &str) -> String {
    if word
        .chars()
        .all(|it| it.is_ascii_alphanumeric() || "._-/".contains(it))
    {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
