//! Upstream's profiles, written as inline settings.

use crate::layer::Layer;
use crate::settings::Profile;
use crate::{Error, Key, inline};

const LATENCY: &str =
    "blocking_rx_poll_usec=-1; iomux.poll_usec=-1; nodelay.enable=true; cpu_affinity=0
    tx.ring_elements_count=256; completion_batch_size=4; udp_buffer_batch=1; tcp_buffer_batch=1
    rx.ring_elements_count=4; tso.enable=off; prefetch_before_poll=256; avoid_ctl_syscalls=true
    max_gro_streams=0; keep_full=false; max_on_device_memory=16384; autocork=false";

const NGINX: &str = "periodic_drain_msec=0; wmem=2 MiB; iomux.poll_usec=0; skip_os=1000; push=false
    tx.allocation_logic=per_interface; rx.allocation_logic=per_interface; max_rx_poll_batch=128
    tso.enable=on; internal_handler.timer_msec=32; tcp.timer_msec=256; tcp.3t_rules=true
    distribute_cq=true; rx_cq_wait_ctrl=true";

const NVME: &str = "periodic_drain_msec=0; linger_0=true; nodelay.enable=true; cpu_affinity=0
    memory_limit=256 MiB; external_memory_limit=2 GiB; strides_num=8192; lro=on; tso.enable=on
    fork_support=false; max_gro_streams=0; tx.ring_elements_count=1024; rx.ring_elements_count=32
    prefetch_before_poll=256; max_on_device_memory=1024; keep_full=false
    adaptive_change_frequency_msec=0; udp_buffer_batch=1; tcp_buffer_batch=1";

pub(crate) fn layer(keys: &[Key], profile: Profile) -> Result<Layer, Error> {
    let parts = match profile {
        Profile::None => ["", ""],
        Profile::Latency => [LATENCY, "periodic_drain_msec=100; poll_os_ratio=100"],
        Profile::UltraLatency => [
            LATENCY,
            "periodic_drain_msec=0; poll_os_ratio=0; skip_os=0; rx_kernel_fd_attention_level=0
             memory_limit=128 MiB",
        ],
        Profile::Nginx => [NGINX, "memory_limit=4 GiB; rx_poll_on_tx_tcp=true"],
        Profile::NginxDpu => [NGINX, "memory_limit=1 GiB; batching_mode=disable"],
        Profile::NvmeBf3 => [NVME, ""],
    };
    inline::parse(keys, &parts.join(";"), &format!("profile {profile}"))
}
