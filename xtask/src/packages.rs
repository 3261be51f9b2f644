//! Installing the Debian packages that the tests and the benchmark need.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use xlio_tests::programs::{PACKAGES, find};

/// Debian starts a package's service unless policy-rc.d forbids it. An administrator's own policy
/// is left to decide.
const INSTALL: &str = r#"
set -e
policy=/usr/sbin/policy-rc.d
if [ ! -e $policy ]; then
    trap 'rm -f $policy' EXIT
    trap 'exit 1' INT TERM HUP
    printf '#!/bin/sh\nexit 101\n' >$policy
    chmod 755 $policy
fi
export DEBIAN_FRONTEND=noninteractive
apt-get -qq update || echo "Trying with the package lists that are already here." >&2
apt-get -qq install --yes --no-install-recommends -o DPkg::Lock::Timeout=120 "$@"
"#;

/// Installs the packages of those `programs` that are missing.
pub fn install(programs: &[&str]) -> Result<()> {
    let is_missing =
        |(program, _): &&(&str, &str)| programs.contains(program) && find(program).is_none();
    let packages: Vec<_> = PACKAGES
        .iter()
        .filter(is_missing)
        .map(|(_, package)| *package)
        .collect();
    if packages.is_empty() {
        return Ok(());
    }
    let names = packages.join(" ");
    let advice = format!(
        "some programs are missing. On Debian or Ubuntu, this installs them:\n\n    sudo apt-get install {names}\n"
    );
    let Some(mut shell) = find("apt-get").and_then(|_| root_shell()) else {
        bail!(advice);
    };
    eprintln!("Installing Debian packages, without starting their services: {names}");
    crate::execute(shell.args(["-c", INSTALL, "install"]).args(packages)).context(advice)
}

/// A root shell, if one can be had without asking for a password.
fn root_shell() -> Option<Command> {
    if rustix::process::geteuid().is_root() {
        return Some(Command::new("sh"));
    }
    let sudo = |program| {
        let mut sudo = Command::new("sudo");
        sudo.args(["-n", program]);
        sudo
    };
    sudo("true")
        .stderr(Stdio::null())
        .status()
        .ok()?
        .success()
        .then(|| sudo("sh"))
}
