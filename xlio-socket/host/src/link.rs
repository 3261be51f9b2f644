//! A network interface as the kernel describes it.

/// A network interface.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Link {
    /// Its index.
    pub index: u32,
    /// Its Ethernet address; zero on loopback.
    pub address: [u8; 6],
    /// Its largest IP packet.
    pub mtu: u32,
    /// Whether it is up and has a carrier.
    pub running: bool,
    /// Whether it is the loopback device.
    pub loopback: bool,
}
