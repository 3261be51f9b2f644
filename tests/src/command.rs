//! Starting a program on a host, plain or preloaded.

use std::ffi::OsStr;
use std::fmt;
use std::fs::File;
use std::process::Stdio;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::thread::{
    CapabilitySet, CpuSet, remove_capability_from_bounding_set, sched_setaffinity,
};

use crate::{Host, Output, Process, library, namespace, programs, require_root};

/// The path that a program's traffic should take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// No library.
    Kernel,
    /// Preloaded, on the `packet` back end.
    Packet,
    /// Preloaded, on the `xdp` back end.
    Xdp,
    /// Preloaded with no setting, so that connections within the host share memory.
    Local,
}

impl Path {
    /// Whether a test can take this path here. If not, the test is reported as skipped.
    #[must_use]
    pub fn is_testable(self) -> bool {
        self != Self::Xdp || require_root("xdp")
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Kernel => "kernel",
            Self::Packet => "packet",
            Self::Xdp => "xdp",
            Self::Local => "local",
        })
    }
}

/// A program to run on a host. It inherits no `XLIO_*`, preload or proxy variable.
#[derive(Debug)]
#[must_use]
pub struct Command<'a> {
    host: &'a Host,
    inner: std::process::Command,
    preload: bool,
    cpu: Option<usize>,
    without: CapabilitySet,
    limit: Duration,
}

impl Host {
    /// Prepares to run `program` here, on the kernel unless [`Command::path`] says otherwise.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command<'_> {
        Command::new(self, program.as_ref())
    }

    /// Prepares to run `words` as another user, with no capability. `path` is the kernel or `Local`.
    pub fn command_as(&self, user: &str, path: Path, words: &str) -> Result<Command<'_>> {
        let setpriv = format!("--reuid {user} --regid {user} --clear-groups env");
        let mut command = self.command("setpriv").words(setpriv);
        if path != Path::Kernel {
            // That user may be unable to reach the build's directory.
            let copy = self.dir().join("libxlio.so");
            if !copy.exists() {
                std::fs::copy(library()?, &copy)?;
            }
            command = command.arg(format!("LD_PRELOAD={}", copy.display()));
        }
        Ok(command.words(words))
    }
}

impl<'a> Command<'a> {
    fn new(host: &'a Host, program: &OsStr) -> Self {
        let mut inner =
            std::process::Command::new(programs::find(program).unwrap_or_else(|| program.into()));
        inner.current_dir(host.dir()).stdin(Stdio::null());
        for (name, _) in std::env::vars_os() {
            let upper = name.to_string_lossy().to_ascii_uppercase();
            if upper.starts_with("XLIO_") || upper.ends_with("_PROXY") || upper == "LD_PRELOAD" {
                inner.env_remove(name);
            }
        }
        Self {
            host,
            inner,
            preload: false,
            cpu: None,
            without: CapabilitySet::empty(),
            limit: Duration::from_secs(90),
        }
    }

    /// Adds an argument.
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.inner.arg(argument);
        self
    }

    /// Adds arguments.
    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.inner.args(arguments);
        self
    }

    /// Adds the words of `line` as arguments.
    pub fn words(self, line: impl AsRef<str>) -> Self {
        self.args(line.as_ref().split_whitespace())
    }

    /// Sets a variable. `XLIO_INTERFACES` set after [`path`](Self::path) replaces its choice.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.inner.env(name, value);
        self
    }

    /// Preloads the library on all of the host's interfaces, unless `path` is the kernel.
    pub fn path(self, path: Path) -> Self {
        match path {
            Path::Kernel => return self,
            Path::Local => return self.preload(),
            Path::Packet | Path::Xdp => {}
        }
        let interfaces: Vec<_> = self
            .host
            .interfaces()
            .iter()
            .map(|name| format!("{name}:{path}"))
            .collect();
        (self.preload().always_adopting(true)).env("XLIO_INTERFACES", interfaces.join(","))
    }

    /// Puts flows on one ring at a definite call and keeps them there, whatever their bulk or their threads,
    /// so that a test can prove that path. [`path`](Self::path) turns it on.
    pub fn always_adopting(mut self, is_on: bool) -> Self {
        for name in ["XLIO_ALWAYS_ADOPT", "XLIO_RING_LIMIT_PER_INTERFACE"] {
            match is_on {
                true => self.inner.env(name, "1"),
                false => self.inner.env_remove(name),
            };
        }
        self
    }

    /// Preloads the library and sets nothing.
    pub fn preload(self) -> Self {
        Self {
            preload: true,
            ..self
        }
    }

    /// Pins the program to one CPU.
    pub fn cpu(self, cpu: usize) -> Self {
        Self {
            cpu: Some(cpu),
            ..self
        }
    }

    /// Withholds capabilities from the program.
    pub fn without(self, without: CapabilitySet) -> Self {
        Self { without, ..self }
    }

    /// How long to wait for the program to end, instead of 90 seconds.
    pub fn limit(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Gives the program a standard input, instead of none.
    pub fn stdin(mut self, stdin: impl Into<Stdio>) -> Self {
        self.inner.stdin(stdin);
        self
    }

    /// Starts the program. Its output goes to files, so it never blocks on a reader.
    pub fn spawn(mut self) -> Result<Process> {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        let [stdout, stderr] =
            ["stdout", "stderr"].map(|stream| self.host.dir().join(format!("{serial}.{stream}")));
        let open = |path| File::options().create(true).append(true).open(path);
        self.inner.stdout(open(&stdout)?).stderr(open(&stderr)?);
        if self.preload {
            self.inner.env("LD_PRELOAD", library()?);
        }
        if self.preloads_own_executable() {
            self.inner.env("XLIO_CHECK_INLINE_CALLS", "0");
        }
        let description = self.describe();
        let child = self.host.enter(|| {
            // Some containers refuse this; the program then sees the machine's /sys.
            let _ = namespace::mount_sysfs();
            if let Some(cpu) = self.cpu {
                let mut cpus = CpuSet::new();
                cpus.set(cpu);
                sched_setaffinity(None, &cpus)?;
            }
            self.without
                .iter_names()
                .try_for_each(|(_, one)| remove_capability_from_bounding_set(one))?;
            self.inner.spawn()
        });
        let child = child.with_context(|| format!("cannot start {description}"))?;
        Ok(Process {
            child,
            description,
            stdout,
            stderr,
            limit: self.limit,
        })
    }

    /// Runs the program to its end, whatever its status.
    pub fn output(self) -> Result<Output> {
        self.spawn()?.wait()
    }

    /// Runs the program to its end, and fails with its output unless it succeeds.
    pub fn run(self) -> Result<Output> {
        self.output()?.success()
    }

    /// Whether it may run the probe, a test, an example or xtask with the library. Those have inline system
    /// calls, from rustix, in parts that do not run preloaded.
    fn preloads_own_executable(&self) -> bool {
        let exe = std::env::current_exe().unwrap_or_default();
        let profile = exe.ancestors().skip(1).find(|dir| !dir.ends_with("deps"));
        let Some(target) = profile.and_then(std::path::Path::parent) else {
            return false;
        };
        let words = std::iter::once(self.inner.get_program()).chain(self.inner.get_args());
        (words.map(std::path::Path::new)).any(|word| {
            word.ends_with("probe")
                || (self.preload && word.starts_with(target) && word.extension().is_none())
        })
    }

    fn describe(&self) -> String {
        let variables = self
            .inner
            .get_envs()
            .filter_map(|(name, value)| Some(format!("{}={}", name.display(), value?.display())));
        let words = [self.inner.get_program()]
            .into_iter()
            .chain(self.inner.get_args());
        variables
            .chain(words.map(|word| word.display().to_string()))
            .collect::<Vec<_>>()
            .join(" ")
    }
}
