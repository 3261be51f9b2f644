//! A network interface as the kernel describes it.

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::PrivateFd;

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

impl Link {
    /// How many rings and captures see its frames, or 0 if that cannot be read.
    pub fn packet_sockets(&self) -> usize {
        packet_sockets(self.index)
    }

    /// A socket that gets no frames, yet [counts](Self::packet_sockets) as a ring on every link. Closing it
    /// takes milliseconds. It can become the ring's [own](xlio_ring::RingOptions::receive_socket).
    pub fn announce_ring() -> std::io::Result<PrivateFd> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        PrivateFd::copy_of(socket_with(
            AddressFamily::PACKET,
            SocketType::RAW,
            flags,
            None,
        )?)
    }
}

/// How many frames the interface of that name has received, if that can be read.
pub fn received_frames(name: &str) -> Option<u64> {
    let table = std::fs::read_to_string("/proc/thread-self/net/dev").ok()?;
    let mut rows = table.lines().filter_map(|line| line.split_once(':'));
    let (_, counts) = rows.find(|(interface, _)| interface.trim_start() == name)?;
    counts.split_whitespace().nth(1)?.parse().ok()
}

/// The sockets that receive all protocols from an interface, or that are yet to be bound.
pub(crate) fn packet_sockets(index: u32) -> usize {
    let table = std::fs::read_to_string("/proc/thread-self/net/packet").unwrap_or_default();
    let is_counted = |line: &&str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, _, _, "0003", interface, ..] => interface.parse() == Ok(index),
        [_, _, _, "0000", "0", ..] => true,
        _ => false,
    };
    table.lines().filter(is_counted).count()
}
