use std::path::PathBuf;

use super::Toggle;
use super::reasons::STATISTICS;
use crate::key::var;

/// The variable's numbers predate the `details` level.
const LEGACY_LEVELS: &[(&str, &str)] = &[("4", "debug"), ("5", "fine"), ("6", "finer")];

sections! {
    /// Logs and statistics.
    Monitor {
        => log: Log, stats: Stats, report: Report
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
        /// File for the counters of closed sockets.
        file_path: String = String::new(), var("XLIO_STATS_FILE").no_effect(STATISTICS);
        /// Most sockets with published counters.
        fd_num: u32 = 0, var("XLIO_STATS_FD_NUM").range(0, 1024).no_effect(STATISTICS);
        /// Directory in which counters are published.
        shmem_dir: String = "/tmp/xlio".into(), var("XLIO_STATS_SHMEM_DIR").no_effect(STATISTICS);
        /// Account for time spent spinning.
        cpu_usage: bool = false, var("XLIO_CPU_USAGE_STATS").no_effect(STATISTICS);
    }

    /// The report at exit.
    Report {
        /// Whether to write a tuning report at exit.
        mode: Toggle = Toggle::Auto, var("XLIO_PRINT_REPORT").no_effect(STATISTICS);
        /// File for that report.
        file_path: String = "/tmp/xlio_report_%d.txt".into(), var("XLIO_REPORT_FILE").no_effect(STATISTICS);
    }
}

impl Log {
    /// The log file of process `pid`, or `None` for standard error.
    pub fn path_for(&self, pid: u32) -> Option<PathBuf> {
        (!self.file_path.is_empty()).then(|| crate::load::with_pid(self.file_path.as_ref(), pid))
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
