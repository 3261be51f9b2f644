//! A running program, and what it printed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};

/// The variable that marks a process in the guest.
pub(crate) const INSIDE: &str = "TEST_IN_GUEST";

/// Whether this process runs in the guest.
pub fn is_inside() -> bool {
    std::env::var_os(INSIDE).is_some()
}

/// Polls until `condition` holds, and fails after 30 seconds (120 in a guest), which allows for a
/// loaded machine.
pub fn wait_until(what: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    // The guest is slower, and asking often would take its CPUs from what is being waited for.
    let (seconds, pause) = match is_inside() {
        true => (120, Duration::from_millis(100)),
        false => (30, Duration::from_millis(5)),
    };
    let deadline = Instant::now() + Duration::from_secs(seconds);
    while !condition()? {
        ensure!(Instant::now() < deadline, "timed out waiting until {what}");
        thread::sleep(pause);
    }
    Ok(())
}

/// A running program. Dropping it kills the program.
#[derive(Debug)]
pub struct Process {
    pub(crate) child: Child,
    pub(crate) description: String,
    pub(crate) stdout: PathBuf,
    pub(crate) stderr: PathBuf,
    pub(crate) limit: Duration,
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

impl Process {
    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// What it has printed so far.
    pub fn stdout(&self) -> String {
        read(&self.stdout)
    }

    /// What it has logged so far.
    pub fn stderr(&self) -> String {
        read(&self.stderr)
    }

    /// Sends a signal, unless the program has ended.
    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        if self.child.try_wait()?.is_none() {
            kill_process(Pid::from_child(&self.child), signal)?;
        }
        Ok(())
    }

    /// Waits until `condition` holds, and fails with the program's output if it ends first.
    pub fn wait_for(&mut self, what: &str, mut condition: impl FnMut(&Self) -> bool) -> Result<()> {
        let result = wait_until(what, || {
            let ended = self.child.try_wait()?;
            match (condition(self), ended) {
                (false, Some(status)) => bail!("it ended ({status}) before {what}"),
                (holds, _) => Ok(holds),
            }
        });
        result.with_context(|| transcript(&self.description, &self.stdout(), &self.stderr()))
    }

    /// Waits until the program has printed `text`.
    pub fn wait_for_stdout(&mut self, text: &str) -> Result<()> {
        self.wait_for(&format!("it prints {text:?}"), |process| {
            process.stdout().contains(text)
        })
    }

    /// Waits until a TCP socket on the program's host listens on `port`, or a UDP one is bound to it.
    pub fn wait_for_port(&mut self, port: u16) -> Result<()> {
        const LISTEN: &str = "0A";
        const UNCONNECTED: &str = "07";
        let suffix = format!(":{port:04X}");
        let tables = [
            ("tcp", LISTEN),
            ("tcp6", LISTEN),
            ("udp", UNCONNECTED),
            ("udp6", UNCONNECTED),
        ];
        self.wait_for(&format!("port {port} is open"), |process| {
            tables.into_iter().any(|(name, wanted)| {
                read(format!("/proc/{}/net/{name}", process.id()).as_ref()).lines().any(|line| {
                    let fields: Vec<_> = line.split_whitespace().collect();
                    matches!(fields[..], [_, local, _, state, ..] if local.ends_with(&suffix) && state == wanted)
                })
            })
        })
    }

    /// Waits for the program to end. Past its time limit, kills it and fails with its output.
    pub fn wait(mut self) -> Result<Output> {
        if self.child.try_wait()?.is_none() {
            // Sleeping on a descriptor, unlike polling, takes no time from a benchmark.
            let ended = pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty())?;
            let limit = self.limit.try_into()?;
            let ready =
                retry_on_intr(|| poll(&mut [PollFd::new(&ended, PollFlags::IN)], Some(&limit)))?;
            ensure!(
                ready > 0,
                "still running after {:?}: {}",
                self.limit,
                transcript(&self.description, &self.stdout(), &self.stderr())
            );
        }
        let status = self.child.wait()?;
        Ok(Output {
            status,
            stdout: self.stdout(),
            stderr: self.stderr(),
            description: self.description.clone(),
        })
    }

    /// Sends a signal, and waits for the program to end.
    pub fn stop(mut self, signal: Signal) -> Result<Output> {
        self.signal(signal)?;
        self.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A program that has ended. It displays as the command and the end of its output.
#[derive(Clone, Debug)]
pub struct Output {
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error, where the library logs.
    pub stderr: String,
    pub(crate) description: String,
}

impl Output {
    /// Fails with the output unless the program succeeded.
    pub fn success(self) -> Result<Self> {
        ensure!(self.status.success(), "{self}");
        Ok(self)
    }

    /// The number that follows the first `label` in the standard output.
    pub fn number_after(&self, label: &str) -> Result<f64> {
        let number = |(_, rest): (&str, &str)| {
            let rest = rest.trim_start();
            let sign = usize::from(rest.starts_with('-'));
            let mut digits = rest[sign..].split(|c: char| !c.is_ascii_digit() && c != '.');
            rest[..sign + digits.next()?.len()].parse().ok()
        };
        self.stdout
            .split_once(label)
            .and_then(number)
            .with_context(|| format!("no number after {label:?}: {self}"))
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}: {}",
            self.status,
            transcript(&self.description, &self.stdout, &self.stderr)
        )
    }
}

fn transcript(description: &str, stdout: &str, stderr: &str) -> String {
    fn tail(text: &str) -> &str {
        text[text.ceil_char_boundary(text.len().saturating_sub(3000))..].trim_end()
    }
    format!(
        "{description}\n-- stdout\n{}\n-- stderr\n{}",
        tail(stdout),
        tail(stderr)
    )
}
