//! The settings of the rings, and their `XLIO_*` variables.

use super::reasons::{POOLS, PREFETCH, REFILL, STEERING};
use crate::spec::var;

sections! {
    /// Rings.
    Rings {
        /// Most rings that busy threads get on one interface, up to 48. 0 allows one for each CPU that the
        /// process may use when it starts.
        max_per_interface: i32 = 0, var("XLIO_RING_LIMIT_PER_INTERFACE");
        => tx: TxRing, rx: RxRing
    }

    /// Transmit rings.
    TxRing {
        /// As `rx.allocation_logic`, where that has its default: one ring both sends and receives.
        allocation_logic: RingOwner = RingOwner::PerThread, var("XLIO_RING_ALLOCATION_LOGIC_TX");
        /// As `rx.migration_ratio`, where that has its default.
        migration_ratio: i32 = 100, var("XLIO_RING_MIGRATION_RATIO_TX").min(-1).upstream("-1");
        /// Bytes of the adapter's memory per ring.
        max_on_device_memory: u32 = 0, var("XLIO_RING_DEV_MEM_TX").range(0, 262_144)
            .no_effect("mlx5 sends from the host's memory, and small packets inside their descriptors");
        /// Depth of the send queue.
        ring_elements_count: u32 = 32_768, var("XLIO_TX_WRE")
            .no_effect("data waits in the socket's own buffer while the send queue is full");
        /// Most sends per completion, on `mlx5`.
        completion_batch_size: u32 = 64, var("XLIO_TX_WRE_BATCHING").range(1, 64);
        /// Largest packet copied into its descriptor, on `mlx5`.
        max_inline_size: u32 = 204, var("XLIO_TX_MAX_INLINE").range(0, 884);
        /// Buffers that a UDP socket reserves at a time.
        udp_buffer_batch: u32 = 8, var("").min(1).no_effect(POOLS);
        /// Buffers that a TCP socket reserves at a time.
        tcp_buffer_batch: u32 = 16, var("XLIO_TX_BUFS_BATCH_TCP").min(1).no_effect(POOLS);
    }

    /// Receive rings.
    RxRing {
        /// With `per_interface` or `per_ip_address`, all threads share one ring on each interface. With any
        /// other value, each busy thread gets its own.
        allocation_logic: RingOwner = RingOwner::PerThread, var("XLIO_RING_ALLOCATION_LOGIC_RX");
        /// Calls in a row from one busy thread before a connection moves to that thread's ring. One in the
        /// thread's own epoll set needs none. -1 never moves a connection.
        migration_ratio: i32 = 100, var("XLIO_RING_MIGRATION_RATIO_RX").min(-1).upstream("-1");
        /// Buffers in the receive queue of `packet` and `mlx5`. Each holds a frame, or with striding many. The
        /// count is rounded up to a power of two, and to between 4 and 32 MiB of buffers. 0 and upstream's
        /// default give 4 MiB.
        ring_elements_count: u32 = 0, var("XLIO_RX_WRE").upstream("32768");
        /// Buffers held in reserve.
        spare_buffers: i32 = 32_768, var("XLIO_QP_COMPENSATION_LEVEL").no_effect(POOLS);
        /// Stride descriptors held in reserve.
        spare_strides: i32 = 32_768, var("XLIO_STRQ_STRIDES_COMPENSATION_LEVEL").no_effect(POOLS);
        /// Buffers posted at a time.
        post_batch_size: u32 = 1024, var("XLIO_RX_WRE_BATCHING").range(1, 1024).no_effect(REFILL);
    }

    /// The adapter's steering rules.
    SteeringRules {
        /// Look sockets up by header instead of by flow tag.
        disable_flowtag: bool = false, var("XLIO_DISABLE_FLOW_TAG").no_effect(STEERING);
        => tcp: TcpSteering, udp: UdpSteering
    }

    /// Steering of TCP.
    TcpSteering {
        /// One rule per local address for outgoing connections.
        two_tuple_rules as "2t_rules": bool = false, var("XLIO_TCP_2T_RULES").no_effect(STEERING);
        /// One rule per listener for accepted connections.
        three_tuple_rules as "3t_rules": bool = false, var("XLIO_TCP_3T_RULES").no_effect(STEERING);
    }

    /// Steering of UDP.
    UdpSteering {
        /// Steer connected sockets by their local end only.
        three_tuple_rules as "3t_rules": bool = true, var("XLIO_UDP_3T_RULES").no_effect(STEERING);
        /// Steer multicast by Ethernet address only.
        only_mc_l2_rules: bool = false, var("XLIO_ETH_MC_L2_ONLY_RULES").no_effect(STEERING);
    }

    /// Buffers.
    Buffers {
        /// Whether sockets cache free buffers.
        batching_mode: Batching = Batching::EnableAndReuse, var("XLIO_BUFFER_BATCHING_MODE").no_effect(POOLS);
        => tx: TxBuffers, rx: RxBuffers, tcp_segments: TcpSegments
    }

    /// Transmit buffers.
    TxBuffers {
        /// Size of one buffer, or 0 to follow the MTU.
        buf_size: u64 = 0, var("XLIO_TX_BUF_SIZE").range(0, 262_144).no_effect(POOLS);
        /// Bytes to prefetch before filling a buffer.
        prefetch_size: u32 = 256, var("XLIO_TX_PREFETCH_BYTES").no_effect(PREFETCH);
    }

    /// Receive buffers.
    RxBuffers {
        /// Size of one buffer, or 0 to follow the MTU.
        buf_size: u64 = 0, var("XLIO_RX_BUF_SIZE").range(0, 65_280).no_effect(POOLS);
        /// Bytes to prefetch from a received packet.
        prefetch_size: u32 = 256, var("XLIO_RX_PREFETCH_BYTES").min(32).no_effect(PREFETCH);
        /// Bytes to prefetch from the next buffer before polling.
        prefetch_before_poll: i32 = 0, var("XLIO_RX_PREFETCH_BYTES_BEFORE_POLL").no_effect(PREFETCH);
    }

    /// Records of TCP segments.
    TcpSegments {
        /// Records that a socket takes at a time.
        socket_batch_size: u32 = 64, var("XLIO_TX_SEGS_BATCH_TCP").min(1).no_effect(POOLS);
        /// Records that a ring takes at a time.
        ring_batch_size: u32 = 1024, var("XLIO_TX_SEGS_RING_BATCH_TCP").min(1).no_effect(POOLS);
        /// Records allocated at a time.
        pool_batch_size: u32 = 16_384, var("XLIO_TX_SEGS_POOL_BATCH_TCP").min(1).no_effect(POOLS);
    }
}

choices! {
    /// What a ring belongs to.
    RingOwner {
        /// An interface.
        PerInterface = 0 "per_interface",
        /// A local address.
        PerIpAddress = 1 "per_ip_address",
        /// A socket.
        PerSocket = 10 "per_socket",
        /// A thread.
        PerThread = 20 "per_thread",
        /// A CPU.
        PerCpuid = 30 "per_cpuid",
        /// A CPU, with threads pinned to it.
        PerCore = 31 "per_core",
    }

    /// How sockets cache free buffers.
    Batching {
        /// They do not.
        Disable = 0 "disable",
        /// They return unused ones in time.
        EnableAndReuse = 1 "enable_and_reuse",
        /// They keep them.
        Enable = 2 "enable",
    }
}
