//! The settings of polling, threads and buffers, and their `XLIO_*` variables.

use super::reasons::{REFILL, TIMERS};
use super::{Buffers, Rings, SteeringRules};
use crate::CpuList;
use crate::spec::var;

const MAX_SPIN: i64 = 100_000_000;

sections! {
    /// Waiting, threads, rings and buffers.
    Performance {
        /// Least receive buffer of an accelerated UDP socket, whatever `SO_RCVBUF` asks for.
        override_rcvbuf_limit: u32 = 65_536, var("XLIO_RX_BYTES_MIN");
        /// Flows whose segments are merged in software.
        max_gro_streams: u32 = 32, var("XLIO_GRO_STREAMS_MAX")
            .no_effect("the stack merges only segments that arrive together, which delays none and needs no table of flows");
        => polling: Polling, completion_queue: CompletionQueue, threading: Threading, rings: Rings,
           steering_rules: SteeringRules, buffers: Buffers
    }

    /// Spinning.
    Polling {
        /// Microseconds that a blocking call spins before it sleeps. -1 spins forever.
        blocking_rx_poll_usec: i32 = 200, var("XLIO_RX_POLL").range(-1, MAX_SPIN).upstream("100000 iterations");
        /// A busy UDP socket looks for datagrams that came through the kernel once in this many reads.
        /// 0 looks only when the ring has none.
        rx_kernel_fd_attention_level: u32 = 100, var("XLIO_RX_UDP_POLL_OS_RATIO");
        /// Fail a non-blocking UDP send that finds no buffer.
        nonblocking_eagain: bool = false, var("XLIO_TX_NONBLOCKED_EAGAINS").no_effect("sends report errors as Linux does");
        /// Poll for input on each TCP send.
        rx_poll_on_tx_tcp: bool = false, var("XLIO_RX_POLL_ON_TX_TCP").no_effect("every TCP send already polls, unless autocork holds it");
        /// Watch completion channels only while asleep.
        rx_cq_wait_ctrl: bool = false, var("XLIO_RX_CQ_WAIT_CTRL").no_effect("a ring is already watched only while a thread sleeps on it");
        /// With either `enable` value, a TCP read that finds data does not poll the ring first. One that
        /// finds none always polls.
        skip_cq_on_rx: SkipPoll = SkipPoll::Disable, var("XLIO_SKIP_POLL_IN_RX");
        /// A spinning wait yields the CPU once in this many polls. 0 never does.
        yield_on_poll: i32 = 0, var("XLIO_RX_POLL_YIELD");
        /// Polls by a UDP read that has no ring.
        offload_transition_poll_count: i32 = 0, var("XLIO_RX_POLL_INIT").range(-1, MAX_SPIN)
            .no_effect("a socket that has no ring waits in the kernel");
        /// Most frames taken in one poll, from 64 to 1024. Other values count as the nearer of those.
        max_rx_poll_batch: u32 = 64, var("XLIO_CQ_POLL_BATCH_MAX").upstream("16");
        => iomux: Iomux
    }

    /// `epoll`, `poll` and `select`.
    Iomux {
        /// Microseconds that `epoll_wait`, `poll` and `select` spin before they sleep, and workers
        /// too. -1 spins forever.
        poll_usec: i32 = 200, var("XLIO_SELECT_POLL").range(-1, MAX_SPIN).upstream("100000");
        /// While those calls spin, they look at the kernel's descriptors after this many times 0.4 µs, up
        /// to 250 µs. 0 means 250 µs.
        poll_os_ratio: u32 = 10, var("XLIO_SELECT_POLL_OS_RATIO");
        /// While only accelerated sockets are busy, `epoll_wait` may leave out the kernel's descriptors for
        /// this many times 12.5 µs, up to 250 µs. 0 means 250 µs, and with 1 every call looks at them.
        skip_os: u32 = 4, var("XLIO_SELECT_SKIP_OS");
    }

    /// Draining rings.
    CompletionQueue {
        /// Milliseconds between the housekeeping thread's checks that the program still polls a ring.
        /// When it does not, the thread serves the ring.
        periodic_drain_msec: u32 = 10, var("XLIO_PROGRESS_ENGINE_INTERVAL");
        /// Most packets that the housekeeping thread takes in one visit.
        periodic_drain_max_cqes: u32 = 10_000, var("XLIO_PROGRESS_ENGINE_WCE_MAX")
            .no_effect("the housekeeping thread serves only a ring that the program has stopped polling");
        /// Drop packets rather than let the receive queue run down.
        keep_full: bool = true, var("XLIO_CQ_KEEP_QP_FULL").no_effect(REFILL);
        /// Nanoseconds between polls by UDP reads that have data waiting.
        rx_drain_rate_nsec: u32 = 0, var("XLIO_RX_CQ_DRAIN_RATE_NSEC").no_effect("while a UDP socket has data waiting, further datagrams are safer in the ring than in its queue");
        => interrupt_moderation: InterruptModeration
    }

    /// Coalescing the adapter's interrupts.
    InterruptModeration {
        /// Coalesce interrupts, on `mlx5`.
        enable: bool = true, var("XLIO_CQ_MODERATION_ENABLE");
        /// Packets per interrupt, when they are not tuned.
        packet_count: i32 = 48, var("XLIO_CQ_MODERATION_COUNT");
        /// Microseconds that an interrupt may be held, when they are not tuned.
        period_usec: i32 = 50, var("XLIO_CQ_MODERATION_PERIOD_USEC");
        /// Ceiling on the tuned packet count.
        adaptive_count: i32 = 500, var("XLIO_CQ_AIM_MAX_COUNT");
        /// Ceiling on the tuned period.
        adaptive_period_usec: i32 = 1000, var("XLIO_CQ_AIM_MAX_PERIOD_USEC");
        /// Least milliseconds between tunings. 0 turns tuning off.
        adaptive_change_frequency_msec: i32 = 1000, var("XLIO_CQ_AIM_INTERVAL_MSEC");
        /// The interrupt rate to tune for.
        adaptive_interrupt_per_sec: i32 = 10_000, var("XLIO_CQ_AIM_INTERRUPTS_RATE_PER_SEC");
    }

    /// The library's threads.
    Threading {
        /// The CPUs on which the housekeeping thread may run. -1 leaves it unpinned.
        cpu_affinity: CpuList = CpuList::default(), var("XLIO_INTERNAL_THREAD_AFFINITY");
        /// A cpuset for the housekeeping thread.
        cpuset: String = String::new(), var("XLIO_INTERNAL_THREAD_CPUSET").no_effect("the thread stays in the program's cpuset; use cpu_affinity");
        /// Threads that run the stack for the program. With 0, it runs inside the program's own calls.
        worker_threads: u32 = 0, var("XLIO_WORKER_THREADS").range(0, 512);
        /// Which worker gets a new connection.
        worker_policy: WorkerPolicy = WorkerPolicy::RoundRobin, var("XLIO_WORKER_POLICY").own();
        /// Each worker is pinned to one of these CPUs, in turn. -1 leaves them unpinned.
        worker_cpus: CpuList = CpuList::default(), var("XLIO_WORKER_CPUS").own();
        /// Sleep on contended locks.
        mutex_over_spinlock: bool = false, var("XLIO_MULTILOCK").no_effect("there is one kind of lock");
        => internal_handler: InternalHandler
    }

    /// The housekeeping thread.
    InternalHandler {
        /// Milliseconds between the thread's ticks.
        timer_msec: u32 = 10, var("XLIO_TIMER_RESOLUTION_MSEC").no_effect(TIMERS);
        /// Leave TCP timers to the program's threads.
        behavior: TimerOwner = TimerOwner::Disable, var("XLIO_TCP_CTL_THREAD").no_effect("whichever thread polls runs the timers");
    }
}

choices! {
    /// When a TCP read leaves the ring alone.
    SkipPoll {
        /// Never.
        Disable = 0 "disable",
        /// When it finds data.
        Enable = 1 "enable",
        /// The same. Upstream does so only for a socket in an epoll set.
        EnableEpollOnly = 2 "enable_epoll_only",
    }

    /// How connections are spread over workers.
    WorkerPolicy {
        /// Each in turn.
        RoundRobin = 0 "round_robin",
        /// The one with the fewest sockets.
        LeastLoaded = 1 "least_loaded",
    }

    /// Who runs TCP timers.
    TimerOwner {
        /// The housekeeping thread.
        Disable = 0 "disable",
        /// The program's threads.
        Delegate = 1 "delegate",
    }
}
