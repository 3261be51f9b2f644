//! The settings of memory, signals and system calls, and their `XLIO_*` variables.

use super::reasons::{PAGES, POOLS, SHADOW, SIGNALS};
use super::{GIB, MIB};
use crate::spec::var;

const ALLOCATION_TYPES: &[(&str, &str)] = &[
    ("anon", "false"),
    ("anonymous", "false"),
    ("huge", "true"),
    ("hugepages", "true"),
];

sections! {
    /// Memory, and how the library sits in a process.
    Core {
        /// Skip the check that huge pages are resident.
        quick_init: bool = false, var("XLIO_QUICK_START").no_effect(PAGES);
        => resources: Resources, exception_handling: ExceptionHandling, signals: Signals,
           syscall: Syscall, daemon: Daemon
    }

    /// Memory.
    Resources {
        /// Ceiling on each ring's packet memory, which is used only as traffic needs it. 0 means
        /// the default.
        memory_limit: u64 = 256 * MIB, var("XLIO_MEMORY_LIMIT").upstream("2 GiB, taken at start");
        /// Bytes to ask of the allocator that a program gives `xlio_init_ex`. 0 asks for `memory_limit`.
        external_memory_limit: u64 = 0, var("XLIO_MEMORY_LIMIT_USER");
        /// Step by which the heap of buffer descriptors grows.
        heap_metadata_block_size: u64 = 32 * MIB, var("XLIO_HEAP_METADATA_BLOCK").no_effect(POOLS);
        => hugepages: Hugepages
    }

    /// Huge pages.
    Hugepages {
        /// Ask for transparent huge pages for the pool of `packet` and `mlx5`, and the receive buffers of `mlx5`.
        /// The pool then grows by 2 MiB at a time, and gives nothing back.
        enable: bool = false, var("XLIO_MEM_ALLOC_TYPE").legacy(ALLOCATION_TYPES).upstream("true");
        /// Which huge page size to use, or 0 for any.
        size: u64 = 0, var("XLIO_HUGEPAGE_SIZE").power_of_two().no_effect(PAGES);
    }

    /// Calls that the library does not implement.
    ExceptionHandling {
        /// What an unsupported call does.
        mode: ExceptionMode = ExceptionMode::HandleDebug, var("XLIO_EXCEPTION_HANDLING")
            .no_effect("an unsupported call hands the socket back to the kernel, where it works");
    }

    /// Signals.
    Signals {
        => sigint: Sigint, sigsegv: Sigsegv
    }

    /// `SIGINT`.
    Sigint {
        /// End waits when `SIGINT` arrives.
        exit: bool = true, var("XLIO_HANDLE_SIGINTR").no_effect(SIGNALS);
    }

    /// `SIGSEGV`.
    Sigsegv {
        /// Log a backtrace on a segmentation fault.
        backtrace: bool = false, var("XLIO_HANDLE_SIGSEGV").no_effect(SIGNALS);
    }

    /// Particular system calls.
    Syscall {
        /// Close an accelerated socket that `dup2` replaces.
        dup2_close_fd: bool = true, var("XLIO_CLOSE_ON_DUP2").no_effect(SHADOW);
        /// Make `fork` safe.
        fork_support: bool = true, var("XLIO_FORK").no_effect("fork is always supported");
        /// Keep a port reserved until its connection has closed.
        deferred_close: bool = false, var("XLIO_DEFERRED_CLOSE").no_effect(SHADOW);
        /// Hide the kernel's refusal of `SO_BINDTODEVICE`.
        allow_privileged_sockopt: bool = true, var("XLIO_ALLOW_PRIVILEGED_SOCK_OPT").no_effect(SHADOW);
        /// Answer control calls on TCP sockets without the kernel.
        avoid_ctl_syscalls: bool = false, var("XLIO_AVOID_SYS_CALLS_ON_TCP_FD").no_effect(SHADOW);
        /// Most file data to keep mapped for `sendfile`.
        sendfile_cache_limit: u64 = 10 * GIB, var("XLIO_ZC_CACHE_THRESHOLD").no_effect("sendfile keeps no mappings");
    }

    /// `xlio daemon`, which takes the place of upstream's `xliod`.
    Daemon {
        /// Report connections to `xliod`.
        enable: bool = false, var("XLIO_SERVICE_ENABLE").no_effect("a daemon that is there is used, and the keeper cleans up after a crash");
        /// Where `xlio daemon` listens, and programs look for it. Empty for no daemon.
        dir: String = "/tmp/xlio".into(), var("XLIO_SERVICE_NOTIFY_DIR");
    }
}

choices! {
    /// Upstream's reactions to an unsupported call.
    ExceptionMode {
        /// Exit when start-up fails.
        Exit = -2 "exit",
        /// Log at debug level and carry on.
        HandleDebug = -1 "handle_debug",
        /// Log at debug level and use the kernel.
        LogDebugUndoOffload = 0 "log_debug_undo_offload",
        /// Log an error and use the kernel.
        LogErrorUndoOffload = 1 "log_error_undo_offload",
        /// Log an error and fail the call.
        LogErrorReturnError = 2 "log_error_return_error",
        /// Log an error and abort.
        LogErrorAbort = 3 "log_error_abort",
    }
}
