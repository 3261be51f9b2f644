//! The kernel's count of what a host sent, which the library cannot forge.

use anyhow::{Context, Result};

/// What a host has sent. Subtract two readings to get a period's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Segments from the kernel's TCP, in both families (`TcpOutSegs`).
    pub tcp_out_segs: u64,
    /// The resets among them (`TcpOutRsts`).
    pub tcp_out_rsts: u64,
    /// Datagrams from the kernel's UDP (`UdpOutDatagrams` plus `Udp6OutDatagrams`).
    pub udp_out_datagrams: u64,
    /// Datagrams that programs read from the kernel's UDP. Receiving is accelerated separately.
    pub udp_in_datagrams: u64,
    /// Frames that left on the links, whoever made them. An offloaded frame counts once.
    pub frames: u64,
    /// The bytes of those frames.
    pub bytes: u64,
}

impl Counters {
    pub(crate) fn read(interfaces: &[String]) -> Result<Self> {
        let snmp = table("snmp")?;
        let snmp6 = table("snmp6").unwrap_or_default();
        let udp = |name: &str| {
            let udp6 = snmp6
                .lines()
                .find_map(|line| line.strip_prefix("Udp6")?.strip_prefix(name));
            anyhow::Ok(column(&snmp, "Udp:", name)? + udp6.unwrap_or("0").trim().parse::<u64>()?)
        };
        let mut counters = Self {
            tcp_out_segs: column(&snmp, "Tcp:", "OutSegs")?,
            tcp_out_rsts: column(&snmp, "Tcp:", "OutRsts")?,
            udp_out_datagrams: udp("OutDatagrams")?,
            udp_in_datagrams: udp("InDatagrams")?,
            ..Self::default()
        };
        for (name, numbers) in table("dev")?
            .lines()
            .filter_map(|line| line.split_once(':'))
        {
            if interfaces.iter().any(|interface| interface == name.trim()) {
                // Eight receive columns come first.
                let mut sent = numbers.split_whitespace().skip(8).map(str::parse::<u64>);
                counters.bytes += sent.next().context("no byte count")??;
                counters.frames += sent.next().context("no frame count")??;
            }
        }
        Ok(counters)
    }

    /// Segments and datagrams that the kernel's own TCP and UDP sent.
    pub fn by_kernel(&self) -> u64 {
        self.tcp_out_segs + self.udp_out_datagrams
    }

    /// Whether real traffic left, and the kernel handled under a twentieth of it. Handshakes and
    /// the exchanges before adoption are the kernel's, so its share is never quite zero.
    pub fn bypassed(&self) -> bool {
        self.kernel_had_under(20)
    }

    /// The same, for one part in `parts`.
    pub fn kernel_had_under(&self, parts: u64) -> bool {
        // The kernel counts an offloaded frame as all its segments; do likewise for the total.
        let segments = self.frames.max(self.bytes / 1500);
        segments >= 100 && self.by_kernel().max(self.udp_in_datagrams) * parts < segments
    }
}

/// `/proc/net/snmp` has a line of names, then a line of values, for each protocol.
fn column(snmp: &str, protocol: &str, name: &str) -> Result<u64> {
    let mut lines = snmp
        .lines()
        .filter(|line| line.starts_with(protocol))
        .map(str::split_whitespace);
    let (names, values) = lines
        .next()
        .zip(lines.next())
        .context("truncated /proc/net/snmp")?;
    let (_, value) = names
        .zip(values)
        .find(|(column, _)| *column == name)
        .context("no such counter")?;
    Ok(value.parse()?)
}

impl std::ops::Sub for Counters {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            tcp_out_segs: self.tcp_out_segs - earlier.tcp_out_segs,
            tcp_out_rsts: self.tcp_out_rsts - earlier.tcp_out_rsts,
            udp_out_datagrams: self.udp_out_datagrams - earlier.udp_out_datagrams,
            udp_in_datagrams: self.udp_in_datagrams - earlier.udp_in_datagrams,
            // Some drivers start counting afresh when their queues change.
            frames: self.frames.saturating_sub(earlier.frames),
            bytes: self.bytes.saturating_sub(earlier.bytes),
        }
    }
}

/// A file of `/proc/net` as the calling thread sees it.
pub(crate) fn table(name: &str) -> std::io::Result<String> {
    std::fs::read_to_string(format!("/proc/thread-self/net/{name}"))
}
