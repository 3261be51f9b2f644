//! Finding preloaded processes, and putting together what they and the kernel say of their sockets.

use std::collections::{BTreeMap, HashSet};
use std::io::ErrorKind;
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Result, bail};
use xlio_host::ProcSocket;
use xlio_stats::{Reader, Record, Request};

use super::obstacles::Obstacles;

/// For all processes together. Each looks for requests twice a second.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How often to see whether a process that has not answered has exited.
const EXIT_CHECK: Duration = Duration::from_millis(100);
/// Linux's `TCP_*` states, from 1.
const STATES: [&str; 11] = [
    "established",
    "syn-sent",
    "syn-received",
    "fin-wait-1",
    "fin-wait-2",
    "time-wait",
    "closed",
    "close-wait",
    "last-ack",
    "listen",
    "closing",
];

/// Which processes to look at. The default is all that this user may read.
#[derive(clap::Args, Default)]
pub struct Choice {
    /// Only the process with this id
    #[arg(short, long)]
    pid: Option<u32>,
    /// Only programs with this name
    #[arg(short, long, value_name = "PROGRAM")]
    name: Option<String>,
    /// Only processes whose monitor.stats.shmem_dir is this
    #[arg(short = 'k', long, value_name = "DIR")]
    directory: Option<String>,
}

/// One process at one moment.
#[derive(Clone)]
pub struct Sample {
    pub pid: u32,
    pub program: String,
    /// Whether the process gave counters.
    pub answered: bool,
    /// A `process` record if it answered, then `engine` and `socket` records.
    pub records: Vec<Record>,
}

impl Sample {
    pub fn all<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Record> {
        self.records.iter().filter(move |it| it.kind() == kind)
    }
}

/// A field as text, or nothing.
pub fn text(record: &Record, name: &str) -> String {
    record
        .get(name)
        .map(ToString::to_string)
        .unwrap_or_default()
}

impl Choice {
    pub fn sample(&self, request: &Request) -> Result<Vec<Sample>> {
        let mut asked = Vec::new();
        for pid in self.pid.map_or_else(all_processes, |pid| Ok(vec![pid]))? {
            match self.ask(pid, request) {
                Ok(process) => asked.extend(process),
                Err(error) if self.pid.is_some() => return Err(error),
                Err(_) => {}
            }
        }
        let deadline = Instant::now() + TIMEOUT;
        let samples = asked.into_iter().map(|asked| asked.finish(deadline));
        Ok(samples
            .filter(|sample| self.pid.is_some() || !sample.records.is_empty())
            .collect())
    }

    /// What to print when there is no sample.
    pub fn nothing_found(&self) -> String {
        let named = (self.name.as_ref()).map_or(String::new(), |name| format!(" named {name:?}"));
        format!(
            "No program{named} that this user may read has sockets on libxlio.so. \
             Try as root, or ask `xlio doctor PID`.\n"
        )
    }

    /// Those of these processes that use the library.
    pub fn sample_each(pids: impl Iterator<Item = u32>) -> Vec<Sample> {
        let ask = |pid| Self::default().ask(pid, &Request::default()).ok()?;
        let asked: Vec<_> = pids.filter_map(ask).collect();
        let deadline = Instant::now() + TIMEOUT;
        asked.into_iter().map(|it| it.finish(deadline)).collect()
    }

    fn ask(&self, pid: u32, request: &Request) -> Result<Option<Asked>> {
        let mut reader = match Reader::open(pid) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!("process {pid} is another user's, or has changed its user; try as root")
            }
            opened => opened.ok(),
        };
        let Ok(program) = fs::read(format!("/proc/{pid}/comm")) else {
            bail!("there is no process {pid}");
        };
        let program =
            String::from_utf8_lossy(program.trim_ascii_end()).replace(char::is_control, " ");
        let obstacles = match Obstacles::of(pid) {
            Ok(found) if reader.is_some() || (found.is_preloaded && program != "xlio-keeper") => {
                found
            }
            Ok(Obstacles {
                for_all: Some(reason),
                ..
            }) => bail!("process {pid} does not use libxlio.so: {reason}"),
            _ => bail!(
                "process {pid} does not use libxlio.so; start it with `xlio run`, or ask `xlio doctor {pid}`"
            ),
        };
        let group = reader.as_ref().and_then(Reader::about);
        let group = group.map(|about| text(&about, "group"));
        // The kernel keeps 15 bytes of a name.
        let is_named = |name: &String| name[..name.floor_char_boundary(15)] == program;
        if !self.name.as_ref().is_none_or(is_named)
            || (self.directory.is_some() && self.directory != group)
        {
            return Ok(None);
        }
        reader.iter_mut().try_for_each(|it| it.ask(request))?;
        Ok(Some(Asked {
            pid,
            program,
            reader,
            obstacles,
        }))
    }
}

fn all_processes() -> io::Result<Vec<u32>> {
    let entries = fs::read_dir("/proc")?.flatten();
    Ok(entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect())
}

struct Asked {
    pid: u32,
    program: String,
    reader: Option<Reader>,
    obstacles: Obstacles,
}

impl Asked {
    fn finish(self, deadline: Instant) -> Sample {
        let (answer, silence) = match self.reader.as_ref().map(|it| self.wait(it, deadline)) {
            Some(Ok(answer)) => (answer, None),
            Some(Err(_)) => (None, Some("the process does not answer; it may be stopped")),
            None => (
                None,
                self.has_housekeeping()
                    .then_some("the process publishes no statistics"),
            ),
        };
        let answered = answer.is_some();
        let mut records = answer.unwrap_or_default();
        // The kernel may list each socket too. One of the Ultra API has no descriptor, so it is matched by its addresses.
        let ends = |it: &Record| ["protocol", "local", "remote"].map(|name| text(it, name));
        let adopted: HashSet<_> = records.iter().filter_map(|it| it.count("inode")).collect();
        let ultra = records.iter().filter(|it| it.get("group").is_some());
        let ultra: HashSet<_> = ultra.map(ends).collect();
        let others = kernel_sockets(self.pid).into_iter().filter(|socket| {
            socket
                .count("inode")
                .is_some_and(|it| !adopted.contains(&it))
                && !ultra.contains(&ends(socket))
        });
        records.extend(others.map(|socket| match silence {
            Some(why) => socket.text("path", "unknown").text("reason", why),
            None => {
                let state = text(&name_state(socket.clone()), "state");
                let reason = self.obstacles.reason(self.reader.as_ref(), &socket, &state);
                socket.text("path", "kernel").text("reason", reason)
            }
        }));
        let mut records: Vec<_> = records.into_iter().map(name_state).collect();
        records.sort_by_key(|it| (it.kind() == "socket", it.count("fd").unwrap_or(u64::MAX)));
        Sample {
            pid: self.pid,
            program: self.program,
            answered,
            records,
        }
    }

    /// Waits for the answer for as long as the process lives.
    fn wait(&self, reader: &Reader, deadline: Instant) -> io::Result<Option<Vec<Record>>> {
        // Unlike its directory, the link is gone before its parent has waited for it.
        let is_alive = || fs::read_link(format!("/proc/{}/exe", self.pid)).is_ok();
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            match reader.answer(left.min(EXIT_CHECK)) {
                Err(error)
                    if error.kind() == ErrorKind::TimedOut && !left.is_zero() && is_alive() => {}
                result => return result,
            }
        }
    }

    fn has_housekeeping(&self) -> bool {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.pid));
        let mut tasks = tasks.into_iter().flatten().flatten();
        tasks.any(|task| fs::read(task.path().join("comm")).is_ok_and(|name| name == b"xlio\n"))
    }
}

fn name_state(record: Record) -> Record {
    match record
        .count("state")
        .and_then(|state| STATES.get(state.checked_sub(1)? as usize))
    {
        Some(name) => record.text("state", name),
        None => record,
    }
}

/// The process's TCP and UDP sockets as `netstat` would find them, each under its lowest number.
fn kernel_sockets(pid: u32) -> Vec<Record> {
    let mut descriptors = BTreeMap::new();
    for entry in fs::read_dir(format!("/proc/{pid}/fd"))
        .into_iter()
        .flatten()
        .flatten()
    {
        let found = || {
            let link = fs::read_link(entry.path()).ok()?;
            let inode = link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?;
            Some((
                inode.parse::<u64>().ok()?,
                entry.file_name().to_str()?.parse::<u32>().ok()?,
            ))
        };
        if let Some((inode, fd)) = found() {
            descriptors.entry(inode).or_insert(fd);
        }
    }
    let mut sockets = Vec::new();
    for table in ["tcp", "tcp6", "udp", "udp6"] {
        if descriptors.is_empty() {
            break;
        }
        let lines = fs::read_to_string(format!("/proc/{pid}/net/{table}")).unwrap_or_default();
        sockets.extend(
            lines
                .lines()
                .filter_map(ProcSocket::parse)
                .filter_map(|listed| {
                    let remote = Some(listed.remote).filter(|remote| remote.port() != 0);
                    let socket = Record::new("socket")
                        .number("fd", descriptors.remove(&listed.inode)?)
                        .number("inode", listed.inode)
                        .text("protocol", &table[..3])
                        .text("local", listed.local)
                        .text("remote", remote.map_or("*".into(), |it| it.to_string()));
                    Some(match &table[..3] {
                        "tcp" => socket.number("state", listed.state),
                        _ => socket,
                    })
                }),
        );
    }
    sockets
}
