//! What the kernel can tell of a connection that another program made.

use std::sync::LazyLock;

use crate::Shadow;

/// `TCP_CA_NAME_MAX`.
const NAME_LEN: usize = 16;
// From linux/tcp.h.
const TCP_AO_INFO: libc::c_int = 40;
const TCPI_OPT_TIMESTAMPS: u8 = 1;

impl Shadow<'_> {
    /// Whether it came from `accept`. The other end counts its SYN among the acknowledged bytes.
    pub fn was_accepted(self) -> bool {
        // An acknowledgment between the questions would spoil the sum.
        let steady = (0..8).find_map(|_| {
            let (info, queued) = (self.tcp_info().ok()?, self.unacknowledged().ok()?);
            (self.tcp_info().ok()?.bytes_acked == info.bytes_acked).then_some((info, queued as u64))
        });
        self.remote().is_ok()
            && steady.is_some_and(|(info, queued)| {
                let sent = info.bytes_sent.saturating_sub(info.bytes_retrans);
                info.bytes_acked + queued == sent + u64::from(info.notsent_bytes)
            })
    }

    /// Whether its segments seem to be signed, by MD5 (RFC 2385) or TCP-AO (RFC 5925).
    ///
    /// No call reads an MD5 key back. But keys count as option memory, which few sockets have, and
    /// Linux leaves the timestamps out of a signed handshake.
    pub fn seems_signed(self) -> bool {
        let memory = self.get::<[u32; 9]>(libc::SOL_SOCKET, libc::SO_MEMINFO);
        let lacks_timestamps =
            || (self.tcp_info()).is_ok_and(|info| info.options & TCPI_OPT_TIMESTAMPS == 0);
        memory.is_ok_and(|fields| fields[libc::SK_MEMINFO_OPTMEM as usize] != 0)
            && (lacks_timestamps() || self.get::<[u8; 48]>(libc::IPPROTO_TCP, TCP_AO_INFO).is_ok())
    }

    /// Its `TCP_CONGESTION`, unless that is the host's default.
    pub fn chosen_congestion(self) -> Option<[u8; NAME_LEN]> {
        static DEFAULT: LazyLock<Option<Vec<u8>>> =
            LazyLock::new(|| std::fs::read("/proc/sys/net/ipv4/tcp_congestion_control").ok());
        let name: [u8; NAME_LEN] = self.get(libc::IPPROTO_TCP, libc::TCP_CONGESTION).ok()?;
        let text = name.split(|&byte| byte == 0).next()?;
        (text != DEFAULT.as_ref()?.trim_ascii_end()).then_some(name)
    }
}
