//! The emulated adapters of [`Guest::with_adapters`](super::Guest::with_adapters), in pairs.

use std::{fmt, fs};

use anyhow::Result;

use crate::wait_until;

/// The most queues that a virtio-net device can be given.
const VIRTIO_QUEUES: u32 = 8;

/// A Linux driver for which QEMU has a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Driver {
    /// Intel 82576: several queues, and native and zero-copy XDP.
    Igb,
    /// The same, with the offloads of a host that passes frames on uncut.
    VirtioNet,
    /// Intel 82574: one queue, and no XDP.
    E1000e,
}

impl Driver {
    /// All of them.
    pub const ALL: [Self; 3] = [Self::Igb, Self::VirtioNet, Self::E1000e];
}

impl fmt::Display for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Igb => "igb",
            Self::VirtioNet => "virtio_net",
            Self::E1000e => "e1000e",
        })
    }
}

/// Two adapters of one kind, joined to each other. Only one [`Network`](crate::Network) at a time
/// can have them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cable {
    /// Their driver.
    pub driver: Driver,
    /// Which of that driver's cables it is: below [`Self::PER_DRIVER`].
    pub index: u8,
}

impl Cable {
    /// How many the guest has for each driver.
    pub const PER_DRIVER: u8 = 2;

    pub(super) fn all() -> impl Iterator<Item = Self> {
        let of = |driver| (0..Self::PER_DRIVER).map(move |index| Self { driver, index });
        Driver::ALL.into_iter().flat_map(of)
    }

    fn number(self) -> u8 {
        self.driver as u8 * Self::PER_DRIVER + self.index
    }

    /// The Ethernet address of end `a` or `b`.
    fn address(self, end: char) -> String {
        format!("52:54:00:00:{:02x}:0{end}", self.number())
    }

    /// QEMU's arguments for both ends.
    pub(super) fn arguments(self) -> String {
        let (number, driver) = (self.number(), self.driver);
        let arguments = |(chassis, end)| {
            let id = format!("tap{number}{end}");
            // Only a tap has several queues and offloads to offer. A hub is more like a wire.
            let (backend, device) = match driver {
                Driver::VirtioNet => (
                    format!("tap,ifname={id},script=no,downscript=no,queues={VIRTIO_QUEUES}"),
                    // Zero-copy needs the driver to use the DMA API.
                    format!(
                        "virtio-net-pci,disable-legacy=on,iommu_platform=on,mq=on,vectors={}",
                        2 * VIRTIO_QUEUES + 2
                    ),
                ),
                _ => (format!("hubport,hubid={number}"), driver.to_string()),
            };
            format!(
                "-device pcie-root-port,id=slot_{id},chassis={chassis},io-reserve=0 -netdev {backend},id={id} \
                 -device {device},bus=slot_{id},netdev={id},mac={},romfile= ",
                self.address(end)
            )
        };
        [(2 * number + 1, 'a'), (2 * number + 2, 'b')]
            .map(arguments)
            .concat()
    }

    /// In the guest, the index of each end's interface, once its last user has given it back.
    pub(crate) fn interfaces(self) -> Result<[u32; 2]> {
        let find = |end| {
            fs::read_dir("/sys/class/net")
                .ok()?
                .flatten()
                .find_map(|entry| {
                    let read = |file| fs::read_to_string(entry.path().join(file)).ok();
                    (read("address")?.trim() == self.address(end)).then_some(())?;
                    read("ifindex")?.trim().parse().ok()
                })
        };
        let mut found = None;
        wait_until("the cable's adapters are free", || {
            found = find('a').zip(find('b'));
            Ok(found.is_some())
        })?;
        Ok(found.unwrap_or_default().into())
    }
}
