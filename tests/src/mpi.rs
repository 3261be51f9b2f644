//! Building MPI programs with Debian's Open MPI, and starting them on one host or two.

use std::fs::{self, Permissions};
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::{Command, Family, Host};

/// The launcher.
pub const MPIRUN: &str = "mpirun.openmpi";
const MPICC: &str = "mpicc.openmpi";
/// All that is needed, as [`PACKAGES`](crate::programs::PACKAGES) names it.
pub const PROGRAMS: [&str; 2] = [MPIRUN, "/usr/share/doc/libopenmpi-dev/copyright"];
/// Options that leave Open MPI only libfabric for messages. Add `mtl_ofi_provider_include`.
pub const LIBFABRIC_ONLY: &str = "--mca pml cm --mca mtl ofi";

/// Compiles `source` into the host's directory.
pub fn compile(host: &Host, source: &str) -> Result<PathBuf> {
    let program = host.dir().join("mpi-program");
    fs::write(program.with_extension("c"), source)?;
    (host
        .command(MPICC)
        .words("-O1 -Wall -Werror -o")
        .arg(&program))
    .arg(program.with_extension("c"))
    .run()?;
    Ok(program)
}

/// The launcher's options for `ranks` ranks that keep their files in `directory`.
pub fn options(directory: &Path, ranks: usize) -> String {
    format!(
        "--allow-run-as-root --oversubscribe --bind-to none -n {ranks} --mca orte_tmpdir_base {0} \
         --mca btl_vader_backing_directory {0} --mca osc_rdma_backing_directory {0}",
        directory.display()
    )
}

/// Further options, which put the later half of the ranks on a second host. `enter` is a command
/// that runs its arguments there, and the script that uses it goes into `directory`.
pub fn two_hosts(
    directory: &Path,
    ranks: usize,
    [here, there]: [IpAddr; 2],
    enter: &str,
) -> Result<String> {
    // This stands in for ssh. Open MPI tells hosts apart by their names.
    let shell = directory.join("remote-shell");
    let script = format!(
        "#!/bin/sh\nshift\nexec {enter} unshare --uts --mount \
         sh -c \"hostname second; mount -t sysfs sysfs /sys 2>/dev/null; $*\"\n"
    );
    fs::write(&shell, script)?;
    fs::set_permissions(&shell, Permissions::from_mode(0o755))?;
    let (first, second) = (ranks / 2, ranks - ranks / 2);
    Ok(format!(
        "-H {here}:{first},{there}:{second} --mca plm_rsh_agent {}",
        shell.display()
    ))
}

/// The launcher on `first`, for ranks of which the later half are on `second` if there is one.
pub fn mpirun<'a>(first: &'a Host, second: Option<&Host>, ranks: usize) -> Result<Command<'a>> {
    let command = first.command(MPIRUN).words(options(first.dir(), ranks));
    let Some(second) = second else {
        return Ok(command);
    };
    let enter = format!(
        "nsenter --net=/proc/{}/fd/{}",
        std::process::id(),
        second.as_fd().as_raw_fd()
    );
    let addresses = [first, second].map(|host| host.ip(Family::V4));
    Ok(command.words(two_hosts(first.dir(), ranks, addresses, &enter)?))
}
