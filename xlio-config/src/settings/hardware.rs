//! The settings of the adapter's offloads, and their `XLIO_*` variables.

use super::reasons::TLS;
use super::{KIB, Toggle};
use crate::spec::var;

const AUTO_IS_ON: &[(&str, &str)] = &[("auto", "true")];

sections! {
    /// Offloads of NVIDIA adapters.
    HardwareFeatures {
        /// Register the library's own memory with PCIe relaxed ordering, on `mlx5`. Also accepted as
        /// `hardware_features.memory_registration.relaxed_ordering` and `XLIO_ENABLE_RELAXED_ORDERING`.
        relaxed_ordering: bool = false, var("XLIO_RELAXED_ORDERING");
        => striding_rq: StridingRq, tcp: TcpOffloads
    }

    /// Multi-packet receive queues.
    StridingRq {
        /// Receive many packets into one descriptor, on `mlx5`.
        enable: bool = true, var("XLIO_STRQ").legacy(AUTO_IS_ON);
        /// Strides in a descriptor. At most 8,192 are used.
        strides_num: u32 = 2048, var("XLIO_STRQ_NUM_STRIDES").range(512, 65_536).power_of_two();
        /// Bytes in a stride.
        stride_size: u32 = 64, var("XLIO_STRQ_STRIDE_SIZE_BYTES").range(64, 8192).power_of_two();
    }

    /// TCP offloads.
    TcpOffloads {
        /// Large receive offload.
        lro: Toggle = Toggle::Auto, var("XLIO_LRO").no_effect("the adapter is not asked to merge segments; the stack does that");
        => tso: Tso, tls_offload: TlsOffload
    }

    /// Segmentation offload.
    Tso {
        /// Give the ring large packets to cut into segments, where it can do so.
        enable: Toggle = Toggle::Auto, var("XLIO_TSO");
        /// Most bytes in one such packet. The stack sends at most 64 KiB at a time.
        max_size: u64 = 256 * KIB, var("XLIO_MAX_TSO_SIZE").min(1);
    }

    /// TLS in the adapter.
    TlsOffload {
        /// Encrypt in the adapter.
        tx_enable: bool = true, var("XLIO_UTLS_TX").no_effect(TLS);
        /// Decrypt in the adapter.
        rx_enable: bool = false, var("XLIO_UTLS_RX").no_effect(TLS);
        /// High-water mark of the key cache.
        dek_cache_max_size: i32 = 1024, var("XLIO_UTLS_HIGH_WMARK_DEK_CACHE_SIZE").no_effect(TLS);
        /// Low-water mark of the key cache.
        dek_cache_min_size: i32 = 512, var("XLIO_UTLS_LOW_WMARK_DEK_CACHE_SIZE").no_effect(TLS);
    }
}
