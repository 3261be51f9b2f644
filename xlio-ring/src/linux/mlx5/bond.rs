//! Sending through the ports that a Linux bond uses now.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use xlio_verbs::topology::{BondMode, Links};

use crate::TxFrame;
use crate::linux::error::{Context, OpenError};
use crate::linux::sys::Fd;
use crate::offload::network_offset;

pub struct Bond {
    name: String,
    mode: BondMode,
    /// Each member, and its place among the ring's ports. An adapter that bonds by itself is one port.
    members: Vec<(String, usize)>,
    pub active: Vec<usize>,
    links: Links,
    /// An epoll set of all ports' completion channels.
    pub events: Fd,
}

impl Bond {
    pub fn open(
        bond: xlio_verbs::topology::Bond,
        members: Vec<(String, usize)>,
        channels: impl Iterator<Item = impl AsFd>,
        min_fd: RawFd,
    ) -> Result<Self, OpenError> {
        Ok(Self {
            name: bond.name,
            mode: bond.mode,
            members,
            active: Vec::new(),
            links: Links::open(min_fd)
                .map_err(io::Error::from)
                .to("watch the bond")?,
            events: Fd::epoll(channels)
                .to("watch the bond's ports")?
                .raised(min_fd),
        })
    }

    pub fn descriptors(&self) -> [RawFd; 2] {
        [self.links.as_fd().as_raw_fd(), self.events.raw()]
    }

    /// Asks the kernel which members are in use. False if it is no longer the same bond.
    pub fn follow(&mut self) -> bool {
        let Ok((mode, members)) = self.links.bond(&self.name) else {
            return false;
        };
        let port = |name: &String| {
            self.members
                .iter()
                .find(|(known, _)| known == name)
                .map(|&(_, port)| port)
        };
        self.active = members
            .iter()
            .filter(|(_, active)| *active)
            .filter_map(|(name, _)| port(name))
            .collect();
        self.active.dedup();
        mode == self.mode
            && members.len() == self.members.len()
            && members.iter().all(|(name, _)| port(name).is_some())
    }

    /// The port for a checked frame. A flow keeps to one, as 802.3ad requires.
    pub fn choose(&self, frame: &TxFrame<'_>) -> Option<usize> {
        if self.active.len() < 2 {
            return self.active.first().copied();
        }
        let ip = frame
            .head
            .get(network_offset(frame.head)..)
            .unwrap_or_default();
        // The addresses, and the ports unless options or fragmentation hide them.
        let flow = match ip {
            [0x45, _, _, _, _, _, flags, 0, _, 6 | 17, ..] if flags & 0x3f == 0 => ip.get(12..24),
            [0x40..0x50, ..] => ip.get(12..20),
            [_, _, _, _, _, _, 6 | 17, ..] => ip.get(8..44),
            _ => ip.get(8..40),
        };
        let mix = |hash: u32, &byte: &u8| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        let hash = flow.unwrap_or_default().iter().fold(0x811c_9dc5, mix);
        Some(self.active[(hash ^ hash >> 16) as usize % self.active.len()])
    }
}
