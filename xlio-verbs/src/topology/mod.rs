//! From a network interface to the RDMA devices and ports under it.
//!
//! VLANs and bonds are asked about in the calling thread's network namespace. Devices are found in
//! `/sys`, or where `SYSFS_PATH` says, as libibverbs does; no library is loaded.

mod links;
mod sysfs;

use std::fs;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::Result;
pub use links::Links;
use sysfs::{Known, ports};

/// What an interface is made of.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Topology {
    /// The VLAN that its frames are tagged with.
    pub vlan: Option<Vlan>,
    /// The bond that it is, or is a VLAN of.
    pub bond: Option<Bond>,
    /// The interfaces at the bottom: a bond's members, or else one.
    pub members: Vec<Member>,
}

/// A VLAN tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vlan {
    /// The tag protocol identifier: [`Self::CUSTOMER`] or [`Self::SERVICE`].
    pub protocol: u16,
    /// The VLAN's number.
    pub id: u16,
}

impl Vlan {
    /// IEEE 802.1Q.
    pub const CUSTOMER: u16 = 0x8100;
    /// IEEE 802.1ad.
    pub const SERVICE: u16 = 0x88a8;
}

/// A bond.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bond {
    /// Its interface.
    pub name: String,
    /// How it uses its members.
    pub mode: BondMode,
}

/// How a bond uses its members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BondMode {
    /// One at a time.
    ActiveBackup,
    /// All that the switch has aggregated (802.3ad).
    Lacp,
    /// Another of Linux's modes.
    Other,
}

/// An interface with a port of its own. A virtual function is one too.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Member {
    /// The interface.
    pub name: String,
    /// Its MTU, which may exceed that of a VLAN above it.
    pub mtu: u32,
    /// Its RDMA device and port, if it has one.
    pub port: Option<DevicePort>,
}

/// A port of an RDMA device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DevicePort {
    /// For [`Device::open`](crate::Device::open).
    pub device: String,
    /// From 1.
    pub number: u8,
    /// Whether the device is an NVIDIA adapter of the mlx5 family.
    pub mlx5: bool,
}

impl DevicePort {
    /// Whether `descriptor` is an opening of this port's device.
    pub fn is_opened_by(&self, descriptor: BorrowedFd<'_>) -> bool {
        // SAFETY: zeros are a valid structure, and the call fills it.
        let status = unsafe {
            let mut status: libc::stat = std::mem::zeroed();
            libc::fstat(descriptor.as_raw_fd(), &raw mut status);
            status
        };
        let number = format!(
            "{}:{}",
            libc::major(status.st_rdev),
            libc::minor(status.st_rdev)
        );
        status.st_mode & libc::S_IFMT == libc::S_IFCHR
            && sysfs::device_number(&self.device) == Some(number)
    }
}

impl Topology {
    /// Looks under an interface.
    pub fn of(interface: &str) -> Result<Self> {
        Self::among(&Links::open(0)?, &ports(), interface)
    }

    fn among(links: &Links, ports: &[Known], interface: &str) -> Result<Self> {
        let (vlan, lower) = match links.vlan(interface)? {
            Some((vlan, lower)) => (Some(vlan), lower),
            None => (None, interface.to_owned()),
        };
        let port = |name: &str, is_sibling: bool| {
            let is_it = |known: &&Known| {
                (&*known.name, known.is_sibling) == (name, is_sibling)
                    && links.identity(name).is_some_and(|own| known.is(own))
            };
            ports.iter().find(is_it).map(|known| known.port.clone())
        };
        let member = |name: String| Member {
            port: port(&name, false),
            mtu: links.number(libc::SIOCGIFMTU, &name).unwrap_or(0),
            name,
        };
        let Ok((mode, members)) = links.bond(&lower) else {
            let members = vec![member(lower)];
            return Ok(Self {
                vlan,
                bond: None,
                members,
            });
        };
        let mut members: Vec<_> = members.into_iter().map(|(name, _)| member(name)).collect();
        // When the adapter does the bonding, the device of one PCI function stands for all of its
        // ports, and the other functions have none. The device's name says nothing: udev changes it.
        let owned: Vec<_> = (members.iter().filter_map(|member| member.port.clone())).collect();
        for member in members.iter_mut().filter(|member| member.port.is_none()) {
            member.port = port(&member.name, true).filter(|shared| owned.contains(shared));
        }
        Ok(Self {
            vlan,
            bond: Some(Bond { name: lower, mode }),
            members,
        })
    }

    /// Whether every frame of the interface passes through an NVIDIA adapter.
    pub fn is_mlx5(&self) -> bool {
        let is_mlx5 = |member: &Member| member.port.as_ref().is_some_and(|port| port.mlx5);
        !self.members.is_empty() && self.members.iter().all(is_mlx5)
    }
}

/// The Ethernet interfaces on NVIDIA adapters, with their VLANs and bonds, but not those bonds' members.
///
/// On a machine without RDMA devices this costs one system call.
pub fn mlx5_interfaces() -> Vec<String> {
    let ports = ports();
    let Some(links) = ports
        .iter()
        .any(|known| known.port.mlx5)
        .then(|| Links::open(0).ok())
        .flatten()
    else {
        return Vec::new();
    };
    let table = fs::read_to_string("/proc/thread-self/net/dev").unwrap_or_default();
    let found: Vec<_> = (table.lines())
        .filter_map(|line| Some(line.split_once(':')?.0.trim()))
        .filter_map(|name| Some((name, Topology::among(&links, &ports, name).ok()?)))
        .collect();
    let is_enslaved = |name: &str| {
        let bonds = found.iter().filter(|(_, topology)| topology.bond.is_some());
        bonds
            .flat_map(|(_, topology)| &topology.members)
            .any(|member| member.name == name)
    };
    let is_usable = |topology: &Topology| {
        topology
            .bond
            .as_ref()
            .is_none_or(|bond| bond.mode != BondMode::Other)
    };
    (found.iter())
        .filter(|(name, topology)| topology.is_mlx5() && is_usable(topology) && !is_enslaved(name))
        .map(|(name, _)| (*name).to_owned())
        .collect()
}

#[test]
fn a_virtual_function_has_its_own_device_and_its_representor_has_none() {
    let root = std::env::temp_dir().join(format!("xlio-sysfs-{}", std::process::id()));
    let write = |path: String, text: &str| {
        let path = root.join("class/infiniband").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    };
    // The loopback interface, which every namespace has, plays the virtual function.
    for (device, driver, port, layer, interface, role) in [
        ("mlx5_0", "mlx5_core", 1, "Ethernet", "uplink", "p0"),
        ("mlx5_0", "mlx5_core", 1, "Ethernet", "rep0", "pf0vf0"),
        ("mlx5_0", "mlx5_core", 1, "Ethernet", "rep1", "pf0sf1"),
        ("mlx5_1", "mlx5_core", 1, "InfiniBand", "ib0", ""),
        ("mlx5_2", "mlx5_core", 1, "Ethernet", "lo", ""),
        ("mlx4_0", "mlx4_core", 1, "Ethernet", "old1", ""),
        ("mlx4_0", "mlx4_core", 2, "Ethernet", "old2", ""),
    ] {
        write(format!("{device}/ports/{port}/link_layer"), layer);
        let net = format!("{device}/device/net/{interface}");
        write(format!("{net}/phys_port_name"), role);
        write(format!("{net}/dev_port"), &(port - 1).to_string());
        write(format!("{net}/ifindex"), "1");
        let link = root.join(format!("class/infiniband/{device}/device/driver"));
        _ = std::os::unix::fs::symlink(format!("../../bus/pci/drivers/{driver}"), link);
    }
    let here = sysfs::ports_under(&root);
    write("mlx5_2/device/net/lo/ifindex".into(), "7");
    let elsewhere = sysfs::ports_under(&root);
    fs::remove_dir_all(&root).unwrap();

    let mut found: Vec<_> = (here.iter().filter(|known| !known.is_sibling))
        .map(|Known { name, port, .. }| (&**name, &*port.device, port.number, port.mlx5))
        .collect();
    found.sort();
    let expected = [
        ("lo", "mlx5_2", 1, true),
        ("old1", "mlx4_0", 1, false),
        ("old2", "mlx4_0", 2, false),
        ("uplink", "mlx5_0", 1, true),
    ];
    assert_eq!(found, expected);
    let of = |ports| Topology::among(&Links::open(0).unwrap(), ports, "lo").unwrap();
    assert!(of(&here).is_mlx5());
    assert_eq!(of(&here).members[0].port.as_ref().unwrap().device, "mlx5_2");
    // An interface of the same name in another namespace is not ours.
    assert_eq!(of(&elsewhere).members[0].port, None);
}
