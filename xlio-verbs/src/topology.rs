//! From a network interface to the RDMA devices and ports under it.
//!
//! VLANs and bonds are asked about in the calling thread's network namespace. Devices are found in
//! `/sys`, or where `SYSFS_PATH` says, as libibverbs does; no library is loaded.

use std::ffi::c_ulong;
use std::fs;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};

use crate::error::check;
use crate::handle::raise;
use crate::{Error, Result};

/// What an interface is made of.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Topology {
    /// The VLAN that its frames are tagged with.
    pub vlan: Option<u16>,
    /// The bond that it is, or is a VLAN of.
    pub bond: Option<Bond>,
    /// The interfaces at the bottom: a bond's members, or else one.
    pub members: Vec<Member>,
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

impl Topology {
    /// Looks under an interface.
    pub fn of(interface: &str) -> Result<Self> {
        Self::among(&Links::open(0)?, &ports(), interface)
    }

    fn among(links: &Links, ports: &[Known], interface: &str) -> Result<Self> {
        links.ask(libc::SIOCGIFINDEX, interface, std::ptr::null_mut())?;
        let (vlan, lower) = match links.vlan(interface) {
            Some((id, lower)) => (Some(id), lower),
            None => (None, interface.to_owned()),
        };
        let port = |name: &str| {
            let is_it = |known: &&Known| {
                known.name == name && links.identity(name).is_some_and(|own| known.is(own))
            };
            ports.iter().find(is_it).map(|known| known.port.clone())
        };
        let member = |name: String| Member {
            port: port(&name),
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
        // When the adapter does the bonding, one device stands for both of its ports.
        let shared = members
            .iter()
            .filter_map(|member| member.port.clone())
            .find(|port| port.device.contains("_bond_"));
        for member in members.iter_mut().filter(|member| member.port.is_none()) {
            member.port.clone_from(&shared);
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

fn entries(directory: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
}

/// An Ethernet interface that has an RDMA port, as `/sys` shows it.
struct Known {
    name: String,
    /// Its index and its address, where `/sys` has them.
    identity: [String; 2],
    port: DevicePort,
}

impl Known {
    /// `/sys` may show another namespace, whose `eth0` is not ours.
    fn is(&self, identity: [String; 2]) -> bool {
        self.identity
            .iter()
            .zip(identity)
            .all(|(known, own)| known.is_empty() || *known == own)
    }
}

fn ports() -> Vec<Known> {
    // SAFETY: no arguments.
    let is_trusted = unsafe { libc::getauxval(libc::AT_SECURE) == 0 };
    let root = std::env::var_os("SYSFS_PATH")
        .filter(|_| is_trusted)
        .unwrap_or_else(|| "/sys".into());
    ports_under(Path::new(&root))
}

fn ports_under(root: &Path) -> Vec<Known> {
    let read = |path: PathBuf| {
        fs::read_to_string(path)
            .unwrap_or_default()
            .trim()
            .to_owned()
    };
    let mut found = Vec::new();
    for (device, path) in entries(&root.join("class/infiniband")) {
        let driver = fs::read_link(path.join("device/driver")).unwrap_or_default();
        let mlx5 = driver
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"mlx5_core"));
        for (number, port) in entries(&path.join("ports")) {
            let (Ok(number), "Ethernet") = (number.parse::<u8>(), &*read(port.join("link_layer")))
            else {
                continue;
            };
            // The PCI function's own interface, unlike the representors of its virtual functions.
            let own = entries(&path.join("device/net")).filter(|(_, interface)| {
                let role = read(interface.join("phys_port_name"));
                read(interface.join("dev_port")).parse().unwrap_or(0) == u32::from(number) - 1
                    && !role.contains("vf")
                    && !role.contains("sf")
            });
            let identify = |(name, path): (String, PathBuf)| {
                (
                    name,
                    ["ifindex", "address"].map(|file| read(path.join(file))),
                )
            };
            let mut names: Vec<_> = own.map(identify).collect();
            // A software device has no PCI function. For an adapter this would name the host's
            // interface inside a container.
            if names.is_empty() && !mlx5 {
                names.push((read(port.join("gid_attrs/ndevs/0")), Default::default()));
            }
            let port = DevicePort {
                device: device.clone(),
                number,
                mlx5,
            };
            found.extend(names.into_iter().map(|(name, identity)| Known {
                name,
                identity,
                port: port.clone(),
            }));
        }
    }
    found
}

/// A socket for asking about the interfaces of the namespace that it was opened in.
#[derive(Debug)]
pub struct Links(OwnedFd);

fn name_of(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

fn fill(to: &mut [u8], name: &str) -> Result<()> {
    let room = to
        .get_mut(..name.len())
        .filter(|_| name.len() < libc::IFNAMSIZ);
    room.ok_or(Error::os("find the interface", libc::ENODEV))?
        .copy_from_slice(name.as_bytes());
    Ok(())
}

impl Links {
    /// Opens the socket, at `min_fd` or above when possible.
    pub fn open(min_fd: RawFd) -> Result<Self> {
        // SAFETY: no pointers, and the result is a new descriptor.
        unsafe {
            let mut fd = libc::syscall(
                libc::SYS_socket,
                libc::AF_UNIX,
                libc::SOCK_DGRAM | libc::SOCK_CLOEXEC,
                0,
            ) as RawFd;
            check("open a socket", fd.min(0))?;
            raise(&mut fd, min_fd);
            Ok(Self(OwnedFd::from_raw_fd(fd)))
        }
    }

    /// Gives the start of the answer, unless that goes to `data`.
    fn ask(&self, command: c_ulong, name: &str, data: *mut u8) -> Result<[u8; 8]> {
        /// `struct ifreq`.
        #[repr(C)]
        struct Request([u8; 16], *mut u8, [u8; 16]);
        let mut request = Request([0; _], data, [0; _]);
        fill(&mut request.0, name)?;
        // SAFETY: the commands of this file write the request, or the structure that it points to.
        let status = unsafe {
            libc::syscall(
                libc::SYS_ioctl,
                self.0.as_raw_fd(),
                command,
                &raw mut request,
            )
        };
        check("query the interface", status as i32)
            .map(|()| (request.1.addr() as u64).to_ne_bytes())
    }

    fn number(&self, command: c_ulong, name: &str) -> Option<u32> {
        Some(u32::from_ne_bytes(
            *self
                .ask(command, name, std::ptr::null_mut())
                .ok()?
                .first_chunk()?,
        ))
    }

    /// The index and the address, written as in `/sys`.
    fn identity(&self, name: &str) -> Option<[String; 2]> {
        let address = self
            .ask(libc::SIOCGIFHWADDR, name, std::ptr::null_mut())
            .ok()?
            .map(|byte| format!("{byte:02x}"));
        Some([
            self.number(libc::SIOCGIFINDEX, name)?.to_string(),
            address[2..].join(":"),
        ])
    }

    /// The VLAN's number, and the interface under it.
    fn vlan(&self, name: &str) -> Option<(u16, String)> {
        const SIOCGIFVLAN: c_ulong = 0x8982;
        const GET_VLAN_REALDEV_NAME: i32 = 8;
        const GET_VLAN_VID: i32 = 9;
        /// `struct vlan_ioctl_args`.
        #[repr(C)]
        struct Request(i32, [u8; 24], [u8; 24], i16);

        // The command below would load the VLAN module, so see first that the driver is that one.
        const ETHTOOL_GDRVINFO: u32 = 3;
        let mut driver = [0; 196];
        driver[..4].copy_from_slice(&ETHTOOL_GDRVINFO.to_ne_bytes());
        self.ask(libc::SIOCETHTOOL, name, driver.as_mut_ptr())
            .ok()?;
        driver[4..].starts_with(b"802.1Q").then_some(())?;

        let ask = |command| {
            let mut request = Request(command, [0; _], [0; _], 0);
            fill(&mut request.1, name).ok()?;
            // SAFETY: the kernel writes only the request.
            let status = unsafe {
                libc::syscall(
                    libc::SYS_ioctl,
                    self.0.as_raw_fd(),
                    SIOCGIFVLAN,
                    &raw mut request,
                )
            };
            (status == 0).then_some(request.2)
        };
        let id = i32::from_ne_bytes(*ask(GET_VLAN_VID)?.first_chunk()?);
        Some((id as u16, name_of(&ask(GET_VLAN_REALDEV_NAME)?)))
    }

    /// A bond's mode, and each member with whether the bond sends through it now.
    pub fn bond(&self, name: &str) -> Result<(BondMode, Vec<(String, bool)>)> {
        const SIOCBONDSLAVEINFOQUERY: c_ulong = 0x8993;
        const SIOCBONDINFOQUERY: c_ulong = 0x8994;
        /// `struct ifslave`. A link of 0 is up, and a state of 0 is active.
        #[repr(C)]
        struct Slave {
            id: i32,
            name: [u8; 16],
            link: i8,
            state: i8,
            failures: u32,
        }

        // `struct ifbond`: the mode, the members and the monitoring interval.
        let mut bond = [0i32; 3];
        self.ask(SIOCBONDINFOQUERY, name, bond.as_mut_ptr().cast())?;
        let mode = match bond[0] {
            1 => BondMode::ActiveBackup,
            4 => BondMode::Lacp,
            _ => BondMode::Other,
        };
        let member = |id| {
            let mut slave = Slave {
                id,
                name: [0; _],
                link: 0,
                state: 0,
                failures: 0,
            };
            self.ask(SIOCBONDSLAVEINFOQUERY, name, (&raw mut slave).cast())
                .ok()?;
            Some((name_of(&slave.name), slave.link == 0 && slave.state == 0))
        };
        Ok((mode, (0..bond[1]).filter_map(member).collect()))
    }
}

impl AsFd for Links {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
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
    let here = ports_under(&root);
    write("mlx5_2/device/net/lo/ifindex".into(), "7");
    let elsewhere = ports_under(&root);
    fs::remove_dir_all(&root).unwrap();

    let mut found: Vec<_> = (here.iter())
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
