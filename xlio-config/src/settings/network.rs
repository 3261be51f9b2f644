//! The settings of the protocols, and their `XLIO_*` variables.

use super::MIB;
use super::reasons::{NEGOTIATED, NEIGHBORS, SHADOW, STEERING, TIMERS};
use crate::spec::var;

sections! {
    /// Protocols and neighbours.
    Network {
        => protocols: Protocols, neighbor: Neighbor, multicast: Multicast, timing: Timing
    }

    /// Protocols.
    Protocols {
        => ip: Ip, tcp: Tcp
    }

    /// IPv4 and IPv6.
    Ip {
        /// Largest IP packet that the library sends. 0 uses the interface's MTU.
        mtu: u32 = 0, var("XLIO_MTU").range(0, 9000);
    }

    /// TCP on accelerated connections.
    Tcp {
        /// Most bytes that one connection holds written but unacknowledged, unless the program sets
        /// `SO_SNDBUF`.
        wmem: u64 = 4 * MIB, var("XLIO_TCP_SEND_BUFFER_SIZE").upstream("1 MiB");
        /// Acknowledge every segment without delay.
        quickack: bool = false, var("XLIO_TCP_QUICKACK");
        /// Let small writes wait for those that are about to follow, even with `TCP_NODELAY`: up to
        /// 40 µs after 1 ms of writes under 2 µs apart, and on `packet` and `xdp` up to 100 µs
        /// while a thread answers several sockets that one `epoll_wait` reported. If the program
        /// then makes no socket call, they wait 0.5 ms, and its later writes are not held.
        autocork: bool = true, var("XLIO_TCP_AUTOCORK").own();
        /// Close with a reset instead of a FIN.
        linger_0: bool = false, var("XLIO_TCP_ABORT_ON_CLOSE");
        /// The congestion control algorithm. `lwip` is Reno.
        congestion_control: CongestionControl = CongestionControl::Cubic, var("XLIO_TCP_CC_ALGO").upstream("lwip");
        /// Largest payload of a segment. 0 derives it from the MTU.
        mss: u32 = 0, var("XLIO_MSS").range(0, 8960);
        /// Set PSH on data segments.
        push: bool = true, var("XLIO_TCP_PUSH_FLAG").no_effect("PSH marks the end of a write, as on Linux");
        /// Offer the timestamp option.
        timestamps: TcpTimestamps = TcpTimestamps::Disable, var("XLIO_TCP_TIMESTAMP_OPTION").no_effect(NEGOTIATED);
        /// Milliseconds between TCP timer ticks.
        timer_msec: u32 = 100, var("XLIO_TCP_TIMER_RESOLUTION_MSEC").no_effect(TIMERS);
        => nodelay: Nodelay
    }

    /// Nagle's algorithm.
    Nodelay {
        /// Turn Nagle's algorithm off, as `TCP_NODELAY` does.
        enable: bool = false, var("XLIO_TCP_NODELAY");
        /// Despite `TCP_NODELAY`, fewer bytes than this wait while a small segment is unacknowledged, on an interface.
        byte_threshold: u32 = 0, var("XLIO_TCP_NODELAY_TRESHOLD");
    }

    /// Neighbours.
    Neighbor {
        /// Milliseconds between requests that the kernel confirm the neighbours in use, whose traffic
        /// it no longer sees.
        update_interval_msec: u32 = 10_000, var("XLIO_NETLINK_TIMER");
        /// Times to restart a resolution that failed.
        errors_before_reset: u32 = 1, var("XLIO_NEIGH_NUM_ERR_RETRIES").no_effect(NEIGHBORS);
        => arp: Arp
    }

    /// ARP.
    Arp {
        /// Unicast probes before a broadcast.
        uc_retries: u32 = 3, var("XLIO_NEIGH_UC_ARP_QUATA").no_effect(NEIGHBORS);
        /// Milliseconds between unicast probes.
        uc_delay_msec: u32 = 10_000, var("XLIO_NEIGH_UC_ARP_DELAY_MSEC").no_effect(NEIGHBORS);
    }

    /// Multicast.
    Multicast {
        /// A new UDP socket's `IP_MULTICAST_LOOP` and `IPV6_MULTICAST_LOOP`.
        mc_loopback: bool = true, var("XLIO_TX_MC_LOOPBACK");
        /// Use flow tags on shared multicast ports.
        mc_flowtag_acceleration: bool = false, var("XLIO_MC_FORCE_FLOWTAG").no_effect(STEERING);
        /// Milliseconds to hold the first send after a join.
        wait_after_join_msec: u32 = 0, var("XLIO_WAIT_AFTER_JOIN_MSEC").no_effect(SHADOW);
    }

    /// Hardware timestamps.
    Timing {
        /// The clock in which the adapter's timestamps are reported, on `mlx5`. `best_possible`, `ptp`
        /// and `rtc` give `system`, and `disable` the time at which a datagram is read.
        hw_ts_conversion: TimestampClock = TimestampClock::System, var("XLIO_HW_TS_CONVERSION");
    }
}

choices! {
    /// A congestion control algorithm.
    CongestionControl {
        /// Reno, which upstream names after its TCP stack.
        Reno = 0 "lwip" | "reno" | "newreno",
        /// CUBIC.
        Cubic = 1 "cubic",
        /// None: only the peer's window limits sending.
        Disable = 2 "disable" | "none",
    }

    /// Whether to offer TCP timestamps.
    TcpTimestamps {
        /// Never.
        Disable = 0 "disable",
        /// Always.
        Enable = 1 "enable",
        /// As the kernel would.
        Os = 2 "os",
    }

    /// A time base for hardware timestamps.
    TimestampClock {
        /// No timestamps.
        Disable = 0 "disable",
        /// The adapter's own counter.
        RawHw = 1 "raw_hw",
        /// The best that the adapter supports.
        BestPossible = 2 "best_possible",
        /// The system clock.
        System = 3 "system",
        /// The PTP clock.
        Ptp = 4 "ptp",
        /// The adapter's real-time clock.
        Rtc = 5 "rtc",
    }
}
