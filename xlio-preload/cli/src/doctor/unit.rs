//! What a systemd unit's settings put in the library's way, and the lines that would remove it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use xlio_config::{Backend, Interface};
use xlio_host::seccomp;

use super::backends::{Verdict, quoted};
use super::unit_file::Unit;
use crate::program;

/// Where the Debian package has it.
const DROP_IN: &str = "/usr/share/xlio/systemd/xlio.conf";

/// The id of a unit's main process, if systemd runs it now.
pub fn main_process(unit: &Unit) -> Option<u32> {
    let shown = Command::new("systemctl")
        .args(["show", "--value", "--property=MainPID", "--", &unit.name])
        .output();
    String::from_utf8(shown.ok()?.stdout)
        .ok()?
        .trim()
        .parse()
        .ok()
        .filter(|&id| id != 0)
}

/// The words of `ExecStart=`, without the characters that may precede the program's.
fn command(unit: &Unit) -> Vec<String> {
    let mut words = unit
        .last("ExecStart")
        .and_then(shlex::split)
        .unwrap_or_default();
    if let Some(program) = words.first_mut() {
        *program = program.trim_start_matches(['@', '-', ':', '+', '!']).into();
    }
    words
}

/// The unit's variables, with those that an `xlio run` in front of its program would set.
pub fn environment(unit: &Unit) -> BTreeMap<String, String> {
    let (mut variables, words) = (unit.environment(), command(unit));
    if let [command, run, rest @ ..] = &words[..]
        && Path::new(command).ends_with("xlio")
        && run == "run"
    {
        variables.insert("LD_PRELOAD".into(), "libxlio.so".into());
        let flags = rest.windows(2).take_while(|pair| pair[0] != "--");
        let named = flags.filter(|pair| ["-i", "--interface"].contains(&&*pair[0]));
        let named: Vec<_> = named.map(|pair| &*pair[1]).collect();
        variables.extend((!named.is_empty()).then(|| ("XLIO_INTERFACES".into(), named.join(","))));
    }
    variables
}

pub fn preload(unit: &Unit) -> Verdict {
    let mut verdict = Verdict::new("preload");
    let words = command(unit);
    let program = words
        .first()
        .and_then(|name| program::find(name.as_ref()))
        .unwrap_or_default();
    if let Some(advice) = program::launcher_advice(&program) {
        let missing = format!(
            "{} does not pass the unit's environment on",
            program.display()
        );
        verdict.need(has_postgresql_preload(unit), &missing, Some(advice.into()));
        return verdict;
    }
    if program.ends_with("true") {
        let name = unit.name.trim_end_matches(".service");
        let instances = quoted(&format!("{name}@*"));
        let fix =
            format!("ask about one of those; `systemctl list-units {instances}` may list them");
        verdict.need(
            false,
            "the unit runs no server itself, and only groups other units",
            Some(fix),
        );
        return verdict;
    }
    if let Some(kind) = program::out_of_reach(&program).filter(|_| !program.ends_with("xlio")) {
        verdict.need(
            false,
            &format!("{} is {kind}, which no preload reaches", program.display()),
            None,
        );
        return verdict;
    }
    let preloads = environment(unit).remove("LD_PRELOAD").unwrap_or_default()
        + " "
        + &std::fs::read_to_string("/etc/ld.so.preload").unwrap_or_default();
    let Some(library) = preloads
        .split([' ', ':', '\n'])
        .find(|it| it.contains("libxlio"))
    else {
        let directory = quoted(&format!("/etc/systemd/system/{}.d", unit.name));
        let fix = format!("sudo mkdir -p {directory} && sudo ln -s {DROP_IN} {directory}/");
        verdict.need(
            false,
            "the unit does not set LD_PRELOAD to libxlio.so",
            Some(fix),
        );
        return verdict;
    };
    let library = PathBuf::from(library);
    let shown = library.display();
    let fix = || Some("install the package, which has the library in /usr/lib".into());
    if library.is_absolute() {
        let is_under = |directories: &[&str]| {
            directories
                .iter()
                .any(|it| library.starts_with(it.trim_start_matches(['-', '+'])))
        };
        let is_listed = |key| {
            is_under(
                &unit
                    .words(key)
                    .iter()
                    .map(String::as_str)
                    .collect::<Vec<_>>(),
            )
        };
        let hides_homes =
            unit.is_on("ProtectHome") && unit.last("ProtectHome") != Some("read-only");
        verdict.need(library.exists(), &format!("there is no {shown}"), fix());
        for (setting, is_in_the_way) in [
            (
                "ProtectHome",
                hides_homes && is_under(&["/home", "/root", "/run/user"]),
            ),
            (
                "PrivateTmp",
                unit.is_on("PrivateTmp") && is_under(&["/tmp", "/var/tmp"]),
            ),
            (
                "NoExecPaths",
                is_listed("NoExecPaths") && !is_listed("ExecPaths"),
            ),
        ] {
            verdict.need(
                !is_in_the_way,
                &format!("{setting}= keeps the service from loading {shown}"),
                fix(),
            );
        }
    } else if !program.ends_with("xlio") {
        verdict.need(
            is_found_by_linker(unit, &library),
            &format!("the dynamic linker does not find {shown}"),
            fix(),
        );
    }
    verdict
}

/// Has the linker list what it would load, as ldd(1) does, which runs none of the library's code.
fn is_found_by_linker(unit: &Unit, library: &Path) -> bool {
    let listing = Command::new("/proc/self/exe")
        .env_clear()
        .envs(unit.environment().remove_entry("LD_LIBRARY_PATH"))
        .env("LD_TRACE_LOADED_OBJECTS", "1")
        .env("LD_PRELOAD", library)
        .output();
    listing.is_ok_and(|it| String::from_utf8_lossy(&it.stdout).contains("libxlio"))
}

/// For `postgresql@15-main.service`.
fn has_postgresql_preload(unit: &Unit) -> bool {
    let instance = unit.name.trim_end_matches(".service").split_once('@');
    instance
        .and_then(|(_, it)| it.split_once('-'))
        .is_some_and(|(version, cluster)| {
            let text =
                std::fs::read_to_string(format!("/etc/postgresql/{version}/{cluster}/environment"));
            text.is_ok_and(|text| {
                text.lines()
                    .any(|it| it.trim().starts_with("LD_PRELOAD") && it.contains("libxlio"))
            })
        })
}

/// What the unit's sandbox does to same-host connections, and to these interfaces.
pub fn sandbox(unit: &Unit, interfaces: &[Interface]) -> [Verdict; 2] {
    let (mut local, mut rings) = (Verdict::new("local"), Verdict::new("rings"));
    let uses = |backend| interfaces.iter().any(|it| it.backend == Some(backend));
    let as_written = |word: &str| vec![word.to_ascii_uppercase()];

    let denied = denied_calls(unit);
    for (verdict, is_for_rings) in [(&mut local, false), (&mut rings, true)] {
        let calls = denied
            .iter()
            .filter(|call| is_for_rings || !call.is_only_for_rings());
        forbid(verdict, "SystemCallFilter", calls.map(|call| call.name()));
    }

    if let Some(families) = unit.filter("RestrictAddressFamilies", as_written) {
        let is_denied = |family: &&str| !families.allows(family);
        let for_rings = ["AF_UNIX", "AF_NETLINK", "AF_PACKET"]
            .into_iter()
            .chain(uses(Backend::Xdp).then_some("AF_XDP"));
        forbid(
            &mut local,
            "RestrictAddressFamilies",
            ["AF_UNIX"].into_iter().filter(is_denied),
        );
        forbid(
            &mut rings,
            "RestrictAddressFamilies",
            for_rings.filter(is_denied),
        );
        local.notes.extend(is_denied(&"AF_NETLINK").then(|| {
            "without AF_NETLINK only the other end, or `xlio daemon`, follows tc on lo and the firewall".into()
        }));
    }

    for (setting, note) in [
        (
            "PrivateUsers",
            "another user's service that also has PrivateUsers= shares no memory with it",
        ),
        (
            "PrivateTmp",
            "it does not find `xlio daemon`, unless BindReadOnlyPaths=-/tmp/xlio",
        ),
    ] {
        let is_undone = setting == "PrivateTmp"
            && unit
                .words("BindReadOnlyPaths")
                .iter()
                .any(|it| it.ends_with("/tmp/xlio"));
        local.notes.extend(
            (unit.is_on(setting) && !is_undone).then(|| format!("with {setting}=, {note}")),
        );
    }

    let needed = ["CAP_NET_ADMIN", "CAP_NET_RAW"].into_iter();
    let needed = needed.chain(uses(Backend::Xdp).then_some("CAP_BPF"));
    let needed =
        needed.chain((uses(Backend::Xdp) || uses(Backend::Mlx5)).then_some("CAP_IPC_LOCK"));
    if let Some(bounding) = unit.filter("CapabilityBoundingSet", as_written) {
        forbid(
            &mut rings,
            "CapabilityBoundingSet",
            needed.clone().filter(|it| !bounding.allows(it)),
        );
    }
    if unit.is_on("DynamicUser")
        || unit
            .last("User")
            .is_some_and(|user| !["root", "0"].contains(&user))
    {
        let ambient = unit.filter("AmbientCapabilities", as_written);
        let lacking: Vec<_> = needed
            .filter(|it| ambient.as_ref().is_none_or(|set| !set.allows(it)))
            .collect();
        let names = lacking.join(" ");
        rings.need(
            lacking.is_empty(),
            &format!("its user lacks {names}"),
            Some(format!("AmbientCapabilities={names}")),
        );
    }
    for (setting, matters, effect, undoing) in [
        (
            "PrivateUsers",
            true,
            "leaves it no capability over the host's network",
            "no",
        ),
        (
            "PrivateDevices",
            uses(Backend::Mlx5),
            "hides /dev/infiniband",
            "no",
        ),
        ("IPAccounting", true, "has to see each packet", "no"),
        ("IPAddressDeny", true, "has to see each packet", ""),
    ] {
        let fix = Some(format!("{setting}={undoing}"));
        rings.need(
            !(matters && unit.is_on(setting)),
            &format!("{setting}= {effect}"),
            fix,
        );
    }
    [local, rings]
}

/// Reports what a list leaves out. A further line of the same setting adds to it.
fn forbid<'a>(verdict: &mut Verdict, setting: &str, names: impl Iterator<Item = &'a str>) {
    let names = names.collect::<Vec<_>>().join(" ");
    verdict.need(
        names.is_empty(),
        &format!("{setting}= leaves out {names}"),
        Some(format!("{setting}={names}")),
    );
}

fn denied_calls(unit: &Unit) -> Vec<seccomp::Call> {
    if unit.values("SystemCallFilter").is_empty() {
        return Vec::new();
    }
    let groups = call_groups();
    let filter = unit.filter("SystemCallFilter", |word| expand(&groups, word));
    let always = expand(&groups, "@default");
    // The library does without bpf(2) where it only fails.
    let is_fatal = unit
        .last("SystemCallErrorNumber")
        .is_none_or(|it| it == "kill");
    let is_denied = |call: &&seccomp::Call| {
        filter.as_ref().is_some_and(|it| !it.allows(call.name()))
            && !always.iter().any(|it| it == call.name())
            && (is_fatal || !call.is_only_for_rings())
    };
    match groups.is_empty() {
        true => Vec::new(),
        false => seccomp::needed_calls()
            .iter()
            .filter(is_denied)
            .copied()
            .collect(),
    }
}

/// The members of `@system-service` and its like, which differ between versions of systemd.
fn call_groups() -> BTreeMap<String, Vec<String>> {
    let listing = Command::new("systemd-analyze")
        .arg("syscall-filter")
        .output();
    let listing = listing
        .map(|it| String::from_utf8_lossy(&it.stdout).into_owned())
        .unwrap_or_default();
    let groups = listing.split("\n\n").filter_map(|group| {
        let mut names = group
            .lines()
            .map(str::trim)
            .filter(|line| !line.starts_with('#'))
            .map(String::from);
        Some((
            names.next().filter(|name| name.starts_with('@'))?,
            names.collect(),
        ))
    });
    groups.collect()
}

fn expand(groups: &BTreeMap<String, Vec<String>>, word: &str) -> Vec<String> {
    // A call may be followed by its own error number.
    let name = word.split(':').next().unwrap_or(word);
    match groups.get(name) {
        Some(members) => members
            .iter()
            .flat_map(|member| expand(groups, member))
            .collect(),
        None => vec![name.into()],
    }
}
