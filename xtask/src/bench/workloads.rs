//! What the benchmark runs.

use anyhow::Result;
use xlio_tests::Impairment;

use super::setup::{Figures, Setup};
use super::tools::{first_adoption, iperf3, message_rate, multicast, redis, round_trip, sockperf};
use super::{footprint, gunicorn, memcached, nginx, policy, services, streams};

pub struct Workload {
    pub name: &'static str,
    pub title: &'static str,
    pub unit: &'static str,
    pub kind: Kind,
    pub programs: &'static [&'static str],
    pub can_spin: bool,
    /// It also runs on a Unix socket.
    pub has_unix: bool,
    /// What the wire between the hosts does to the traffic.
    pub impairment: Option<Impairment>,
    /// Both ends run on the server's host, and talk over loopback.
    pub same_host: bool,
    pub one_core: bool,
    /// The library leaves this traffic alone, so the figure is the cost of being preloaded.
    pub stays_on_kernel: bool,
    /// Returns the figures, and whatever the two programs logged.
    pub run: fn(&Setup<'_>) -> Result<(Figures, String)>,
}

/// How a figure is compared with the kernel's.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Latency,
    Rate,
    /// A cost, shown as a difference. It is measured with both ends preloaded.
    Overhead,
}

const TCP_ROUND_TRIP: Workload = Workload {
    name: "tcp-rtt",
    title: "sockperf TCP round trip, 64 bytes",
    unit: "µs",
    kind: Kind::Latency,
    programs: &["sockperf"],
    can_spin: true,
    has_unix: false,
    impairment: None,
    same_host: false,
    one_core: false,
    stays_on_kernel: false,
    run: |setup| sockperf(setup, "ping-pong --full-rtt", "--tcp", round_trip),
};

const LOSS: Workload = Workload {
    name: "loss",
    title: "iperf3 to the server, with 2% of segments lost each way",
    unit: "Mb/s",
    kind: Kind::Rate,
    programs: &["iperf3", "ip", "nft"],
    can_spin: false,
    has_unix: false,
    impairment: Some(Impairment::Loss(2.0)),
    same_host: false,
    one_core: false,
    stays_on_kernel: false,
    run: |setup| iperf3(setup, "", 1e6),
};

const SHORT: Workload = Workload {
    name: "short",
    title: "Short connections (connect, one exchange, close), which stay on the kernel",
    unit: "k/s",
    kind: Kind::Rate,
    programs: &[],
    can_spin: false,
    has_unix: false,
    impairment: None,
    same_host: false,
    one_core: false,
    stays_on_kernel: true,
    run: |setup| streams::connections(setup, 1),
};

const IDLE_CPU: Workload = Workload {
    name: "idle-cpu",
    title: "CPU of a server and its keeper, with one idle connection",
    unit: "% of a core",
    kind: Kind::Overhead,
    programs: &[],
    can_spin: false,
    has_unix: false,
    impairment: None,
    same_host: false,
    one_core: false,
    stays_on_kernel: false,
    run: footprint::idle_cpu,
};

/// It takes minutes, so it runs only when named, and only once.
pub const CYCLES: &str = "cycles";

const LOCAL_ECHO: Workload = Workload {
    name: "local-echo",
    title: "Same host: round trip, 64 bytes",
    programs: &[],
    can_spin: false,
    has_unix: true,
    same_host: true,
    run: streams::round_trip,
    ..TCP_ROUND_TRIP
};

const LOCAL_RATE: Workload = Workload {
    name: "local-messages",
    title: "Same host: messages, 64 bytes",
    unit: "k/s",
    kind: Kind::Rate,
    run: streams::messages,
    ..LOCAL_ECHO
};

const LAST_WRITE: Workload = Workload {
    name: "last-write",
    title: "From write to arrival: the last of up to 32 small writes, after which the server computes",
    programs: &[],
    can_spin: false,
    run: |setup| streams::last_write(setup, 32, "compute"),
    ..TCP_ROUND_TRIP
};

const MEMCACHED: Workload = Workload {
    name: "memcached",
    title: "memcached -t 1, gets on 32 connections",
    unit: "k/s",
    kind: Kind::Rate,
    programs: &["memcached"],
    can_spin: false,
    run: |setup| memcached::run(setup, 1),
    ..TCP_ROUND_TRIP
};

pub const WORKLOADS: &[Workload] = &[
    TCP_ROUND_TRIP,
    Workload {
        name: "udp-rtt",
        title: "sockperf UDP round trip, 64 bytes",
        run: |setup| sockperf(setup, "ping-pong --full-rtt", "", round_trip),
        ..TCP_ROUND_TRIP
    },
    Workload {
        name: "multicast-rtt",
        title: "sockperf UDP multicast round trip, 64 bytes",
        run: multicast,
        ..TCP_ROUND_TRIP
    },
    Workload {
        name: "first-adoption",
        title: "The longest call of a new process, in 0.2 s that include its first adoption",
        kind: Kind::Overhead,
        programs: &[],
        can_spin: false,
        // The first exchanges are a large part of so short a run, so it checks the path itself.
        stays_on_kernel: true,
        run: first_adoption,
        ..TCP_ROUND_TRIP
    },
    Workload {
        name: "tcp-rate",
        title: "sockperf TCP messages, 64 bytes",
        unit: "k/s",
        kind: Kind::Rate,
        run: |setup| sockperf(setup, "throughput", "--tcp", message_rate),
        ..TCP_ROUND_TRIP
    },
    LAST_WRITE,
    Workload {
        name: "last-write-sleep",
        title: "From write to arrival: the last of up to 32 small writes, after which the server sleeps",
        run: |setup| streams::last_write(setup, 32, "sleep"),
        ..LAST_WRITE
    },
    Workload {
        name: "last-write-flood",
        title: "From write to arrival: the last of up to 2,000 small writes, after which the server computes",
        run: |setup| streams::last_write(setup, 2000, "compute"),
        ..LAST_WRITE
    },
    Workload {
        name: "redis",
        title: "Redis GET, 50 clients",
        unit: "k/s",
        kind: Kind::Rate,
        programs: &["redis-server", "redis-benchmark"],
        can_spin: false,
        has_unix: false,
        impairment: None,
        same_host: false,
        one_core: false,
        stays_on_kernel: false,
        run: redis,
    },
    Workload {
        name: "nginx",
        title: "nginx, a small file, keep-alive, 50 connections from wrk",
        unit: "k/s",
        kind: Kind::Rate,
        programs: &["nginx", "wrk"],
        can_spin: false,
        run: nginx::run,
        ..TCP_ROUND_TRIP
    },
    MEMCACHED,
    Workload {
        name: "memcached-2",
        title: "memcached -t 2, gets on 32 connections",
        run: |setup| memcached::run(setup, 2),
        ..MEMCACHED
    },
    Workload {
        name: "postgres",
        title: "PostgreSQL, pgbench select-only, 100 connections",
        programs: &["/usr/share/doc/postgresql/copyright"],
        // Most backends find that the interface has enough rings.
        stays_on_kernel: true,
        run: |setup| services::postgres_on_a_wire(setup, services::Quantity::Rate),
        ..MEMCACHED
    },
    Workload {
        name: "iperf3",
        title: "iperf3, one stream to the server",
        unit: "Gb/s",
        kind: Kind::Rate,
        programs: &["iperf3"],
        can_spin: false,
        has_unix: false,
        impairment: None,
        same_host: false,
        one_core: false,
        stays_on_kernel: true,
        run: |setup| iperf3(setup, "", 1e9),
    },
    Workload {
        name: "iperf3-reverse",
        title: "iperf3, one stream from the server",
        unit: "Gb/s",
        kind: Kind::Rate,
        programs: &["iperf3"],
        can_spin: false,
        has_unix: false,
        impairment: None,
        same_host: false,
        one_core: false,
        stays_on_kernel: true,
        run: |setup| iperf3(setup, "--reverse", 1e9),
    },
    LOSS,
    Workload {
        name: "loss-reverse",
        title: "iperf3 from the server, with 2% of segments lost each way",
        run: |setup| iperf3(setup, "--reverse", 1e6),
        ..LOSS
    },
    Workload {
        name: "reordering",
        title: "iperf3 to the server, at 200 Mb/s with 10 ms of round trip and 5% reordered",
        impairment: Some(Impairment::Reordering),
        ..LOSS
    },
    Workload {
        name: "reordering-reverse",
        title: "iperf3 from the server, at 200 Mb/s with 10 ms of round trip and 5% reordered",
        impairment: Some(Impairment::Reordering),
        run: |setup| iperf3(setup, "--reverse", 1e6),
        ..LOSS
    },
    SHORT,
    Workload {
        name: "short-20",
        title: "Connections with 20 exchanges, which end soon after they are due for adoption",
        run: |setup| streams::connections(setup, 20),
        ..SHORT
    },
    Workload {
        name: "postgres-memory",
        title: "PostgreSQL's memory for each of 100 busy backends, keepers included",
        unit: "MiB",
        programs: &["/usr/share/doc/postgresql/copyright"],
        stays_on_kernel: true,
        run: |setup| services::postgres_on_a_wire(setup, services::Quantity::Memory),
        ..IDLE_CPU
    },
    IDLE_CPU,
    Workload {
        name: "idle-memory",
        title: "Resident memory of a server and its keeper, with one idle connection",
        unit: "MiB",
        run: footprint::idle_memory,
        ..IDLE_CPU
    },
    Workload {
        name: "closed-memory",
        title: "Resident memory of a server and its keeper, after 10,000 busy connections have closed",
        unit: "MiB",
        // Each connection's first exchanges are a sixth of all.
        stays_on_kernel: true,
        run: footprint::closed_crowd,
        ..IDLE_CPU
    },
    Workload {
        name: "killed",
        title: "Time until a client learns that its server was killed",
        unit: "ms",
        run: footprint::killed,
        ..IDLE_CPU
    },
    Workload {
        name: "firewall-rtt",
        title: "sockperf TCP round trip behind stateful firewalls that change every second",
        programs: &["sockperf", "nft"],
        can_spin: false,
        run: |setup| policy::behind_firewalls(setup, TCP_ROUND_TRIP.run),
        ..TCP_ROUND_TRIP
    },
    Workload {
        name: "new-rule",
        title: "Time until a new firewall rule stops a connection",
        unit: "ms",
        programs: &["nft"],
        // Its client is not preloaded, and it checks the server's path itself.
        stays_on_kernel: true,
        run: policy::new_rule,
        ..IDLE_CPU
    },
    Workload {
        name: "start-up",
        title: "Running `true`, which opens no socket",
        unit: "µs",
        same_host: false,
        stays_on_kernel: true,
        run: footprint::start_up,
        ..IDLE_CPU
    },
    Workload {
        name: "ordinary",
        title: "A read from a descriptor that is no socket, beyond the C library's own",
        unit: "ns",
        stays_on_kernel: true,
        run: footprint::ordinary,
        ..IDLE_CPU
    },
    Workload {
        name: CYCLES,
        title: "Memory growth over cycles of connect, one exchange and close, with no descriptor gained",
        unit: "KiB",
        same_host: false,
        stays_on_kernel: true,
        run: footprint::cycles,
        ..IDLE_CPU
    },
    Workload {
        name: "local-rtt",
        title: "Same host: sockperf TCP round trip, 64 bytes",
        same_host: true,
        // sockperf sizes its table of samples by this ceiling, which is otherwise 600,000.
        run: |setup| {
            sockperf(
                setup,
                "ping-pong --full-rtt --mps 5000000",
                "--tcp",
                round_trip,
            )
        },
        ..TCP_ROUND_TRIP
    },
    LOCAL_ECHO,
    Workload {
        name: "local-rate",
        title: "Same host: sockperf TCP messages, 64 bytes",
        programs: &["sockperf"],
        has_unix: false,
        run: |setup| sockperf(setup, "throughput", "--tcp", message_rate),
        ..LOCAL_RATE
    },
    LOCAL_RATE,
    Workload {
        name: "local-last-write",
        title: "Same host, from write to arrival: the last of up to 32 small writes",
        run: LAST_WRITE.run,
        ..LOCAL_ECHO
    },
    Workload {
        name: "local-memcached",
        title: "Same host: memcached -t 1, gets on 32 connections",
        same_host: true,
        has_unix: true,
        ..MEMCACHED
    },
    Workload {
        name: "local-gunicorn",
        title: "Same host: nginx in front of gunicorn, 8 connections from wrk",
        programs: &["gunicorn", "nginx", "wrk"],
        run: gunicorn::run,
        ..LOCAL_RATE
    },
    Workload {
        name: "local-redis",
        title: "Same host: Redis GET, 50 clients",
        programs: &["redis-server", "redis-benchmark"],
        run: redis,
        ..LOCAL_RATE
    },
    Workload {
        name: "local-one-core",
        title: "Same host, both ends on one core: round trip, 64 bytes",
        one_core: true,
        ..LOCAL_ECHO
    },
    Workload {
        name: "local-one-core-redis",
        title: "Same host, both ends on one core: Redis GET, 50 clients",
        programs: &["redis-server", "redis-benchmark"],
        one_core: true,
        run: redis,
        ..LOCAL_RATE
    },
    Workload {
        name: "local-crowded",
        title: "Same host: eight pairs of threads on the two cores, round trips",
        programs: &[],
        run: footprint::crowded,
        ..LOCAL_RATE
    },
    Workload {
        name: services::REDIS_USERS,
        title: "Same host: Redis GET, 50 clients, as two users",
        programs: &["redis-server", "redis-benchmark"],
        run: services::redis_between_users,
        ..LOCAL_RATE
    },
    Workload {
        name: services::REDIS_CONTAINERS,
        title: "Two containers: Redis GET, 50 clients, through a service address",
        programs: &["redis-server", "redis-benchmark", "crun", "ip", "nft"],
        run: services::redis_between_containers,
        ..LOCAL_RATE
    },
    Workload {
        name: services::POSTGRES,
        title: "Same host: PostgreSQL, pgbench select-only, 4 clients, as two users",
        programs: &["/usr/share/doc/postgresql/copyright"],
        run: services::postgres,
        ..LOCAL_RATE
    },
    Workload {
        name: "local-iperf3",
        title: "Same host: iperf3, one stream",
        unit: "Gb/s",
        programs: &["iperf3"],
        has_unix: false,
        run: |setup| iperf3(setup, "", 1e9),
        ..LOCAL_RATE
    },
    Workload {
        name: "local-bulk",
        title: "Same host: one stream of 128 KiB writes",
        unit: "Gb/s",
        run: streams::bulk,
        ..LOCAL_RATE
    },
    Workload {
        name: "local-short",
        title: "Same host: short connections, which stay on the kernel",
        programs: &[],
        stays_on_kernel: true,
        run: |setup| streams::connections(setup, 1),
        ..LOCAL_RATE
    },
    Workload {
        name: "local-idle",
        title: "Same host: resident memory at each end of 10,000 idle connections, for each",
        unit: "kB",
        kind: Kind::Overhead,
        programs: &[],
        // A Unix socket's memory is the kernel's, and not resident in any process.
        has_unix: false,
        // Its first exchanges are many in all, so it checks the path itself.
        stays_on_kernel: true,
        run: footprint::idle_crowd,
        ..LOCAL_RATE
    },
];
