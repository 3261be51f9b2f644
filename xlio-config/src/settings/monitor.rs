//! The settings of logs and statistics, and their `XLIO_*` variables.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use super::Toggle;
use crate::spec::var;
use crate::value::Choice;

/// The variable's numbers predate the `details` level.
const LEGACY_LEVELS: &[(&str, &str)] = &[("4", "debug"), ("5", "fine"), ("6", "finer")];

sections! {
    /// Logs and statistics.
    Monitor {
        => log: Log, stats: Stats, report: Report, capture: Capture
    }

    /// The log.
    Log {
        /// How much to log. At `info` a healthy run prints nothing, and `details` adds each socket's
        /// path. In the variable, 4, 5 and 6 mean `debug`, `fine` and `finer`.
        level: LogLevel = LogLevel::Info, var("XLIO_TRACELEVEL").legacy(LEGACY_LEVELS);
        /// The file to log to instead of standard error. The first `%d` becomes the process id.
        /// A process that may not write it, as after `setuid`, uses standard error.
        file_path: String = String::new(), var("XLIO_LOG_FILE");
        /// What starts each line: 1 the thread id, 2 also the process id, 3 also the elapsed time.
        /// From level `debug` up, the default is 2.
        details: u32 = 0, var("XLIO_LOG_DETAILS").range(0, 3);
        /// Colour the log on a terminal.
        colors: bool = true, var("XLIO_LOG_COLORS");
    }

    /// Statistics.
    Stats {
        /// The file that gets a line of counters when an accelerated socket is closed or returns to
        /// the kernel. The first `%d` becomes the process id.
        file_path: String = String::new(), var("XLIO_STATS_FILE");
        /// Most sockets whose counters are published, lowest descriptors first. 0 means all.
        fd_num: u32 = 0, var("XLIO_STATS_FD_NUM").range(0, 1024).upstream("0, which means none");
        /// A label by which `xlio stats -k` chooses processes; nothing is written there. Empty
        /// publishes no statistics.
        shmem_dir: String = "/tmp/xlio".into(), var("XLIO_STATS_SHMEM_DIR");
        /// Measure the time that waits spend spinning.
        cpu_usage: bool = false, var("XLIO_CPU_USAGE_STATS");
    }

    /// The report at exit.
    Report {
        /// Write counters and tuning advice at exit. `auto` does so only if frames were dropped for
        /// lack of room.
        mode: Toggle = Toggle::Disable, var("XLIO_PRINT_REPORT").upstream("auto");
        /// The file for that report. The first `%d` becomes the process id.
        file_path: String = "/tmp/xlio_report_%d.txt".into(), var("XLIO_REPORT_FILE");
    }

    /// Capturing frames.
    Capture {
        /// The file to which accelerated frames are added, as pcapng. The first `%d` becomes the
        /// process id.
        file_path: String = String::new(), var("XLIO_CAPTURE").own();
    }
}

impl LogLevel {
    /// A level by its name or number, as a file would give it.
    pub fn parse(text: &str) -> Option<Self> {
        let found = Self::SPELLINGS.iter().position(|spelling| {
            let mut names = spelling.aliases.iter().chain([&spelling.name]);
            names.any(|name| name.eq_ignore_ascii_case(text)) || text.parse() == Ok(spelling.number)
        });
        found.map(|index| Self::VALUES[index])
    }
}

impl Log {
    /// The log file of process `pid`, or `None` for standard error.
    pub fn path_for(&self, pid: u32) -> Option<PathBuf> {
        (!self.file_path.is_empty()).then(|| with_pid(self.file_path.as_ref(), pid))
    }
}

choices! {
    /// How much to log, ordered from least to most.
    LogLevel {
        /// Upstream's level before start-up; nothing is logged.
        Init = -2 "init",
        /// Nothing.
        None = -1 "none" | "off",
        /// Only what ends the program.
        Panic = 0 "panic" | "fatal",
        /// Errors.
        Error = 1 "error",
        /// Warnings.
        Warn = 2 "warn" | "warning",
        /// Anything that the user should know.
        Info = 3 "info" | "information",
        /// Non-default settings, and each socket's path.
        Details = 4 "details",
        /// The library's decisions.
        Debug = 5 "debug",
        /// Calls.
        Fine = 6 "fine" | "func",
        /// Calls in detail.
        Finer = 7 "finer" | "funcall",
        /// Everything.
        All = 8 "all" | "trace",
    }
}

/// Replaces the first `%d` in a path.
pub(crate) fn with_pid(path: &Path, pid: u32) -> PathBuf {
    let mut bytes = path.as_os_str().as_bytes().to_vec();
    if let Some(at) = bytes.windows(2).position(|pair| pair == b"%d") {
        bytes.splice(at..at + 2, pid.to_string().into_bytes());
    }
    OsString::from_vec(bytes).into()
}
