//! What keeps a whole process's sockets on the kernel, and the reasons that no process writes down.

use std::path::Path;
use std::{fs, io};

use xlio_stats::{Obstacle, Reader, Record};

/// How the library's own reason for a socket that needs an interface begins.
const NOT_NAMED: &str = "its interface is not in XLIO_INTERFACES";

pub struct Obstacles {
    pub is_preloaded: bool,
    /// Why nothing is accelerated.
    pub for_all: Option<String>,
    /// Why only same-host connections are.
    pub for_interfaces: Option<String>,
}

impl Obstacles {
    pub fn of(pid: u32) -> io::Result<Self> {
        let maps = fs::read(format!("/proc/{pid}/maps"))?;
        let maps = String::from_utf8_lossy(&maps);
        let is_preloaded = maps.contains("/libxlio");
        let unreached = || {
            let kind = crate::program::out_of_reach(Path::new(&format!("/proc/{pid}/exe")))?;
            Some(format!(
                "the process is {kind}, which makes its socket calls without the C library; no preload reaches it"
            ))
        };
        let uses_io_uring = || {
            let mut descriptors = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
            let is_ring =
                |target: std::path::PathBuf| target.as_os_str() == "anon_inode:[io_uring]";
            descriptors.any(|it| fs::read_link(it.path()).is_ok_and(is_ring)).then(|| {
                "the process uses io_uring, where we cannot see its socket calls; have the program use epoll instead".into()
            })
        };
        Ok(Self {
            is_preloaded,
            for_all: (Obstacle::ForAll.find(&maps).or_else(unreached)).or_else(uses_io_uring),
            for_interfaces: Obstacle::ForInterfaces.find(&maps),
        })
    }

    /// Why a socket in this TCP `state`, which is empty for UDP, is on the kernel.
    pub fn reason(&self, reader: Option<&Reader>, socket: &Record, state: &str) -> String {
        let fd = socket.count("fd").unwrap_or(u64::MAX);
        let noted = reader.and_then(|it| it.reason(fd.try_into().ok()?, socket.count("inode")?));
        let interfaces = reader
            .and_then(Reader::about)
            .and_then(|it| Some(it.get("interfaces")?.to_string()));
        let needs_interface = noted
            .as_ref()
            .map_or(state.is_empty(), |it| it.starts_with(NOT_NAMED));
        let obstacle =
            (self.for_all.as_ref()).or(self.for_interfaces.as_ref().filter(|_| needs_interface));
        match (state, obstacle.cloned().or(noted)) {
            ("listen", _) => "the kernel listens and shakes hands",
            (_, Some(reason)) => return reason,
            _ if fd <= 2 => "it is a standard stream, which the C library's stdio may use unseen; pass it on descriptor 3",
            ("", _) if interfaces.as_deref() == Some("") => "XLIO_INTERFACES is empty; name an interface there",
            ("", _) if interfaces.is_none() => "XLIO_INTERFACES is empty, or this process has not used it",
            ("syn-sent", _) => "it is still connecting",
            ("" | "established" | "close-wait", _) => {
                "the library has seen too few of its sends and receives in this process; \
                 XLIO_ADOPT_AFTER sets how many, and only those through the C library count; \
                 a server that forks for each connection from another host or container needs a few thousand more"
            }
            _ => "it is closing",
        }
        .into()
    }
}
