//! Throwaway QEMU guests with what few test machines have: one with Soft-RoCE, VLANs and bonds,
//! and one with [emulated adapters](Guest::with_adapters) under Linux's real drivers.
//!
//! A guest boots Debian's kernel under software emulation, and has no network path to the host.
//! It sees the host's files; what it writes stays in its memory. One boot serves any number of
//! jobs, also at once: `cargo xtask test` starts a guest for all test executables while they
//! compile, and an executable that is run alone boots its own at first use.
//!
//! ```no_run
//! #[test]
//! fn has_a_device() -> anyhow::Result<()> {
//!     xlio_tests::guest::test(|| Ok(drop(std::fs::metadata("/sys/class/infiniband/rxe0")?)))
//! }
//! ```
//!
//! Jobs share the guest's first network namespace, the only one that Soft-RoCE serves, so they must
//! not count on a fixed port there. Soft-RoCE shows how verbs behave; its timings mean nothing.

mod cable;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::net::Ipv4Addr;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, ensure};

use crate::process::INSIDE;
pub use crate::process::is_inside;
use crate::{LIBRARY_VARIABLE, Output, programs};
pub use cable::{Cable, Driver};

/// The Soft-RoCE device. It has one port.
pub const DEVICE: &str = "rxe0";
/// The interface under [`DEVICE`].
pub const INTERFACE: &str = "dummy0";
/// The address of [`INTERFACE`].
pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);
/// The index of [`ADDRESS`] in the port's GID table.
pub const GID_INDEX: u8 = 1;
/// The variable that names the directory of a running guest.
pub const VARIABLE: &str = "TEST_GUEST";

const ROCE: Machine = Machine {
    name: "roce",
    modules: "virtio_pci 9pnet_virtio 9p overlay dummy veth tun bonding 8021q sch_netem \
              crc32_generic rdma_rxe rdma_ucm nfnetlink xfrm_user vrf ip_vs_rr",
};
const ADAPTERS: Machine = Machine {
    name: "adapters",
    modules: "virtio_pci 9pnet_virtio 9p overlay 8021q xsk_diag igb e1000e virtio_net",
};
/// Both allow for a loaded machine, and the first for downloading the kernel.
const BOOT_LIMIT: Duration = Duration::from_secs(400);
const JOB_LIMIT: Duration = Duration::from_secs(480);

/// A kind of guest.
struct Machine {
    /// What the scripts know it by.
    name: &'static str,
    modules: &'static str,
}

/// A guest that is booting or running. It ends with the process that booted it.
#[derive(Debug)]
pub struct Guest {
    dir: PathBuf,
    _supervisor: Option<Child>,
}

impl Guest {
    /// The guest that [`VARIABLE`] names, or else this process's own. Does not wait for the boot.
    pub fn shared() -> Result<&'static Self> {
        static GUEST: OnceLock<Result<Guest>> = OnceLock::new();
        let find = || match env::var_os(VARIABLE) {
            Some(dir) => Ok(Self {
                dir: dir.into(),
                _supervisor: None,
            }),
            None => Self::boot(&ROCE, ""),
        };
        (GUEST.get_or_init(find).as_ref()).map_err(|error| anyhow!("{error:#}"))
    }

    /// Boots a guest with a recent kernel and every [`Cable`]. Does not wait for the boot.
    pub fn with_adapters() -> Result<Self> {
        let cables: String = Cable::all().map(Cable::arguments).collect();
        Self::boot(&ADAPTERS, &format!("-machine q35 {cables}"))
    }

    /// `devices` are further arguments for QEMU.
    fn boot(machine: &Machine, devices: &str) -> Result<Self> {
        ensure!(
            cfg!(target_arch = "x86_64"),
            "the guest needs Debian on x86-64"
        );
        for program in ["qemu-system-x86_64", "busybox", "depmod", "rdma", "xz"] {
            programs::find(program)
                .with_context(|| format!("{program} is missing; `cargo xtask test` installs it"))?;
        }
        let dir = tempfile::Builder::new()
            .prefix("xlio-guest-")
            .tempdir()?
            .keep();
        fs::create_dir(dir.join("jobs"))?;
        fs::write(dir.join("boot.sh"), include_str!("boot.sh"))?;
        fs::write(dir.join("init.sh"), include_str!("init.sh"))?;
        fs::write(dir.join("cables.sh"), include_str!("cables.sh"))?;
        fs::write(dir.join("download.sh"), include_str!("download.sh"))?;
        for (file, words) in [("modules", machine.modules), ("devices", devices)] {
            let lines = words.split_whitespace().map(|word| format!("{word}\n"));
            fs::write(dir.join(file), lines.collect::<String>())?;
        }
        let log = File::create(dir.join("log"))?;
        let supervisor = Command::new("bash")
            .args([dir.join("boot.sh"), dir.clone(), kernel_cache(machine)])
            .arg(machine.name)
            .stdin(Stdio::piped())
            .stdout(log.try_clone()?)
            .stderr(log)
            .process_group(0)
            .spawn()
            .context("cannot start bash")?;
        Ok(Self {
            dir,
            _supervisor: Some(supervisor),
        })
    }

    /// What its kernel has logged, which is only what is serious.
    pub fn console(&self) -> String {
        read(&self.dir.join("console"))
    }

    /// The value for [`VARIABLE`] that lets other processes use this guest.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Runs `command` as root to its end, whatever its status, with this process's environment and
    /// the command's changes to it. Its input is empty, and what it leaves running is killed.
    pub fn output(&self, command: &Command) -> Result<Output> {
        let jobs = self.dir.join("jobs");
        self.wait_for(&jobs.join("ready"), BOOT_LIMIT)?;
        let job = tempfile::Builder::new().prefix("job").tempdir_in(&jobs)?;
        fs::write(job.path().join("script"), script(command)?)?;
        let name = job.path().file_name().unwrap_or_default().display();
        let mut requests = File::options()
            .write(true)
            .open(self.dir.join("requests.in"))?;
        requests.write_all(format!("{name}\n").as_bytes())?;
        self.wait_for(
            &job.path().join("status"),
            JOB_LIMIT + Duration::from_secs(30),
        )?;
        let read = |name| read(&job.path().join(name));
        Ok(Output {
            status: ExitStatus::from_raw(read("status").trim().parse::<i32>()? << 8),
            stdout: read("stdout"),
            stderr: read("stderr"),
            description: format!("in the guest: {command:?}"),
        })
    }

    fn wait_for(&self, file: &Path, limit: Duration) -> Result<()> {
        let start = Instant::now();
        while !file.exists() {
            ensure!(
                self.dir.exists()
                    && !self.dir.join("jobs/stopped").exists()
                    && start.elapsed() < limit,
                "the guest stopped or hung before it wrote {}:\n{}{}",
                file.display(),
                read(&self.dir.join("log")),
                self.console()
            );
            thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }
}

/// Runs `body` in the guest, by running the calling test again there. Call it on the test's thread.
///
/// Cargo does not run in the guest: a test that preloads calls [`test_with_library`].
pub fn test(body: impl FnOnce() -> Result<()>) -> Result<()> {
    if is_inside() { body() } else { rerun(None) }
}

/// Like [`test`], for a body that uses [`library`](crate::library).
pub fn test_with_library(body: impl FnOnce() -> Result<()>) -> Result<()> {
    if is_inside() {
        body()
    } else {
        rerun(Some(crate::library()?))
    }
}

fn rerun(library: Option<&Path>) -> Result<()> {
    let thread = thread::current();
    let name = thread.name().context("this is not a test's thread")?;
    let mut command = Command::new(env::current_exe()?);
    command.args(["--exact", name, "--nocapture"]);
    command.envs(library.map(|path| (LIBRARY_VARIABLE, path)));
    let output = Guest::shared()?.output(&command)?.success()?;
    ensure!(output.stdout.contains(" 1 passed"), "no test ran: {output}");
    print!("{}", output.stdout);
    eprint!("{}", output.stderr);
    Ok(())
}

/// Deleting this directory brings a newer kernel.
fn kernel_cache(machine: &Machine) -> PathBuf {
    let mut hasher = DefaultHasher::new();
    machine.modules.hash(&mut hasher);
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
    (cache.unwrap_or_else(env::temp_dir)).join(format!("xlio-guest/kernel-{:x}", hasher.finish()))
}

fn script(command: &Command) -> Result<String> {
    let quote = |word: &OsStr| format!("'{}'", word.to_string_lossy().replace('\'', r"'\''"));
    let mut variables: std::collections::BTreeMap<_, _> = env::vars_os().collect();
    variables.insert(INSIDE.into(), "1".into());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => variables.insert(name.into(), value.into()),
            None => variables.remove(name),
        };
    }
    let assignments = variables
        .iter()
        .map(|(name, value)| format!("{}={}", quote(name), quote(value)));
    let words = [command.get_program()]
        .into_iter()
        .chain(command.get_args())
        .map(quote);
    let here = env::current_dir()?;
    Ok(format!(
        "/bin/busybox mount -t proc proc /proc && cd {} || exit 125\n\
         /usr/bin/timeout -s KILL {} /usr/bin/env -i {}\nexit $?\n",
        quote(command.get_current_dir().unwrap_or(&here).as_os_str()),
        JOB_LIMIT.as_secs(),
        assignments.chain(words).collect::<Vec<_>>().join(" ")
    ))
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
