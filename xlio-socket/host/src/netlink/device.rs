//! Network devices, as `ip -details link` shows them.

use std::io;

use netlink_packet_core::NLM_F_DUMP;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Request, Routes, find, read, text};
use crate::Link;

// From linux/if_link.h.
const IFLA_XDP_ATTACHED: u16 = 2;
const IFLA_VLAN_PROTOCOL: u16 = 5;
const IFLA_VLAN_EGRESS_QOS: u16 = 3;

/// `struct ifinfomsg`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct LinkHeader {
    family: u16,
    kind: u16,
    index: u32,
    flags: u32,
    change: u32,
}

/// A network device. [`Link`] is the part of this that a stack needs.
#[derive(Clone, Debug)]
pub struct Device {
    /// Its index.
    pub index: u32,
    /// Its name.
    pub name: String,
    /// Its Ethernet address, or zeros.
    pub address: [u8; 6],
    /// Its MTU.
    pub mtu: u32,
    /// The kind of a virtual device, such as `veth`. It is empty for others.
    pub kind: String,
    /// Whether it has an XDP program.
    pub has_xdp: bool,
    flags: u32,
    /// `ARPHRD_*`.
    pub(crate) hardware_type: u16,
    pub(crate) group: u32,
    /// The bridge, bond or VRF that it belongs to.
    pub(crate) master: Option<u32>,
    /// The device in this namespace that a VLAN or a macvlan is on.
    pub(crate) parent: Option<u32>,
    /// The index of a veth's other end, if that is in another namespace.
    pub(crate) peer: Option<u32>,
    pub(crate) maps_priorities: bool,
    /// Whether it is an 802.1Q VLAN, as opposed to an 802.1ad one or none.
    pub(crate) is_customer_vlan: bool,
}

impl Device {
    /// Whether it is the loopback device.
    pub fn is_loopback(&self) -> bool {
        self.hardware_type == libc::ARPHRD_LOOPBACK
    }

    /// Whether it carries Ethernet frames.
    pub fn is_ethernet(&self) -> bool {
        self.hardware_type == libc::ARPHRD_ETHER
    }

    /// Whether it has been set up.
    pub fn is_up(&self) -> bool {
        self.flags & libc::IFF_UP as u32 != 0
    }

    /// This flag is set at once, while `IFF_RUNNING` follows up to a second later.
    pub fn has_carrier(&self) -> bool {
        self.flags & libc::IFF_LOWER_UP as u32 != 0
    }

    /// A final `*` makes `pattern` a prefix.
    pub(crate) fn is_named(&self, pattern: &str) -> bool {
        (pattern.strip_suffix('*')).map_or(self.name == pattern, |it| self.name.starts_with(it))
    }

    fn parse(body: &[u8]) -> Option<Self> {
        let (header, link) = LinkHeader::read_from_prefix(body).ok()?;
        let number = |kind| find(link, kind).and_then(read::<u32>);
        let info = find(link, libc::IFLA_LINKINFO).unwrap_or_default();
        let kind = text(info, libc::IFLA_INFO_KIND).unwrap_or_default();
        let is_parent_here = kind != "veth" && number(libc::IFLA_LINK_NETNSID).is_none();
        let xdp = find(link, libc::IFLA_XDP).and_then(|xdp| find(xdp, IFLA_XDP_ATTACHED));
        let data = find(info, libc::IFLA_INFO_DATA).unwrap_or_default();
        Some(Self {
            index: header.index,
            name: text(link, libc::IFLA_IFNAME)?,
            address: find(link, libc::IFLA_ADDRESS)
                .and_then(read)
                .unwrap_or_default(),
            mtu: number(libc::IFLA_MTU)?,
            flags: header.flags,
            hardware_type: header.kind,
            group: number(libc::IFLA_GROUP).unwrap_or(0),
            master: number(libc::IFLA_MASTER),
            parent: number(libc::IFLA_LINK).filter(|&parent| is_parent_here && parent != 0),
            peer: number(libc::IFLA_LINK)
                .filter(|_| kind == "veth" && number(libc::IFLA_LINK_NETNSID).is_some()),
            has_xdp: xdp.is_some_and(|mode| mode != [0]),
            maps_priorities: kind == "vlan" && find(data, IFLA_VLAN_EGRESS_QOS).is_some(),
            is_customer_vlan: kind == "vlan"
                && find(data, IFLA_VLAN_PROTOCOL)
                    .and_then(read)
                    .map(u16::from_be)
                    == Some(libc::ETH_P_8021Q as u16),
            kind,
        })
    }
}

impl Routes {
    /// The interface with this name.
    pub fn link(&self, name: &str) -> io::Result<Link> {
        let found = self.ask_devices(request(0, 0).with_text(libc::IFLA_IFNAME, name))?;
        let device = found.first().ok_or(io::ErrorKind::InvalidData)?;
        Ok(Link {
            index: device.index,
            address: device.address,
            mtu: device.mtu,
            running: device.is_up() && device.has_carrier(),
            loopback: device.is_loopback(),
        })
    }

    /// Every device.
    pub fn devices(&self) -> io::Result<Vec<Device>> {
        self.ask_devices(request(NLM_F_DUMP, 0))
    }

    pub(crate) fn device_at(&self, index: u32) -> io::Result<Vec<Device>> {
        self.ask_devices(request(0, index))
    }

    /// The ports of a bridge or a bond.
    pub(crate) fn members(&self, master: u32) -> io::Result<Vec<Device>> {
        self.ask_devices(request(NLM_F_DUMP, 0).with(libc::IFLA_MASTER, &master))
    }

    pub(crate) fn vlans(&self) -> io::Result<Vec<Device>> {
        let mut devices = self.ask_devices(request(NLM_F_DUMP, 0))?;
        devices.retain(|device| device.kind == "vlan");
        Ok(devices)
    }

    fn ask_devices(&self, request: Request) -> io::Result<Vec<Device>> {
        let mut found = Vec::new();
        request.ask(self, |body| found.extend(Device::parse(body)))?;
        Ok(found)
    }
}

fn request(flags: u16, index: u32) -> Request {
    let header = LinkHeader {
        index,
        ..LinkHeader::new_zeroed()
    };
    Request::new(libc::RTM_GETLINK, flags, &header)
}
