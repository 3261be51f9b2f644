//! The settings of which sockets are accelerated, and their `XLIO_*` variables.

use super::reasons::WORKERS;
use crate::spec::var;
use crate::{Interface, RuleGroup};

sections! {
    /// Which traffic leaves the kernel.
    AccelerationControl {
        /// Interfaces to accelerate. Without a suffix, each gets `mlx5` on an NVIDIA adapter and
        /// otherwise `packet`. The library attaches to no other, except as `find_adapters` says.
        interfaces: Vec<Interface> = Vec::new(), var("XLIO_INTERFACES").own();
        /// Also accelerate, on `mlx5`, the interfaces that NVIDIA adapters have when the program starts.
        find_adapters: bool = true, var("XLIO_FIND_ADAPTERS").own();
        /// Data calls on a socket before it leaves the kernel. 0 adopts a connection before `connect`
        /// or `accept` reports it.
        adopt_after: u32 = 32, var("XLIO_ADOPT_AFTER").own();
        /// Adopt sockets even where the kernel is faster: for bulk data on `packet` and `xdp`, in a process whose
        /// connections are short, and on an interface that many processes have rings on. A call also waits for the
        /// first ring to open. An `adopt_after` of 0 implies it.
        always_adopt: bool = false, var("XLIO_ALWAYS_ADOPT").own();
        /// Keep a process on the kernel if its code has system calls that bypass the C library and could
        /// touch a socket. Turn it off only if none does, or that socket's stream is corrupted or reset.
        check_inline_calls: bool = true, var("XLIO_CHECK_INLINE_CALLS").own();
        /// Move TCP connections between preloaded programs on this host to shared memory.
        local: bool = true, var("XLIO_LOCAL").own();
        /// Run the keeper, a small process that adopts connections for programs that have dropped
        /// their privileges, and delivers what a killed program had written.
        keeper: bool = true, var("XLIO_KEEPER").own();
        /// Whether to accelerate a socket that no rule matches.
        default_acceleration: bool = true, var("XLIO_OFFLOADED_SOCKETS");
        /// This process's application id, which selects groups of rules.
        app_id: String = "XLIO_DEFAULT_APPLICATION_ID".into(), var("XLIO_APPLICATION_ID");
        /// Groups of rules that send sockets to the library or the kernel. The first match wins.
        rules: Vec<RuleGroup> = Vec::new(), var("");
    }

    /// Presets.
    Profiles {
        /// A preset of other keys. Keys that are set explicitly win over it.
        spec: Profile = Profile::None, var("XLIO_SPEC");
    }

    /// Handling for particular programs.
    Applications {
        => nginx: Nginx
    }

    /// Upstream's handling of nginx.
    Nginx {
        /// Above 0, selects the `nginx` profile unless another is named. It need not match nginx's
        /// own number of workers.
        workers_num: u32 = 0, var("XLIO_NGINX_WORKERS_NUM");
        /// Spacing of the client ports that are steered to one worker.
        src_port_stride: u32 = 2, var("XLIO_SRC_PORT_STRIDE").min(2).no_effect(WORKERS);
        /// Closed UDP sockets that a worker keeps for reuse.
        udp_pool_size: u32 = 0, var("XLIO_NGINX_UDP_POOL_SIZE").no_effect(WORKERS);
        /// Buffers that a pooled UDP socket returns at a time.
        udp_socket_pool_reuse: u32 = 0, var("XLIO_NGINX_UDP_POOL_REUSE_BUFFS").no_effect(WORKERS);
        /// Spread the workers over interrupt vectors.
        distribute_cq: bool = false, var("XLIO_DISTRIBUTE_CQ").no_effect(WORKERS);
    }
}

choices! {
    /// A named preset.
    Profile {
        /// The defaults.
        None = 0 "none",
        /// As `latency`, with no periodic work.
        UltraLatency = 1 "ultra_latency" | "ultra-latency",
        /// Spin instead of sleeping, and send at once.
        Latency = 2 "latency",
        /// For nginx.
        Nginx = 3 "nginx",
        /// For nginx with less memory.
        NginxDpu = 4 "nginx_dpu",
        /// For NVMe over TCP.
        NvmeBf3 = 5 "nvme_bf3",
    }
}
