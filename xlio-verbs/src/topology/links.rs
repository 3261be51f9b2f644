//! Asking the kernel about interfaces, VLANs and bonds.

use std::ffi::c_ulong;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};

use super::{BondMode, Vlan};
use crate::error::check;
use crate::{Error, Result};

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

/// The attributes of `RTM_GETLINK`'s answer about the interface with this index.
fn link_attributes(index: &[u8]) -> Result<Vec<u8>> {
    const ACTION: &str = "query the interface by netlink";
    /// `struct nlmsghdr` and `struct ifinfomsg`.
    const HEADERS: usize = 32;
    let mut request = [0; HEADERS];
    request[..4].copy_from_slice(&(HEADERS as u32).to_ne_bytes());
    request[4..6].copy_from_slice(&libc::RTM_GETLINK.to_ne_bytes());
    request[6..8].copy_from_slice(&(libc::NLM_F_REQUEST as u16).to_ne_bytes());
    request[20..24].copy_from_slice(index);
    let mut reply = vec![0; 32 << 10];
    let failed = Error::during(ACTION);
    let socket = socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        None,
    )
    .map_err(failed)?;
    rustix::io::write(&socket, &request).map_err(failed)?;
    let len = rustix::io::read(&socket, &mut reply[..]).map_err(failed)?;
    let is_link = reply[4..6] == libc::RTM_NEWLINK.to_ne_bytes();
    let attributes = reply.get(HEADERS..len).filter(|_| is_link);
    Ok(attributes.ok_or(Error::os(ACTION, libc::ENODEV))?.to_vec())
}

fn attribute(mut rest: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let &[a, b, c, d] = rest.first_chunk()?;
        let len = usize::from(u16::from_ne_bytes([a, b])).max(4);
        // The top two bits are flags.
        if u16::from_ne_bytes([c, d]) & 0x3fff == wanted {
            return rest.get(4..len);
        }
        rest = rest.get(len.next_multiple_of(4)..)?;
    }
}

impl Links {
    /// Opens the socket, at `min_fd` or above when possible.
    pub fn open(min_fd: RawFd) -> Result<Self> {
        let socket = socket_with(
            AddressFamily::UNIX,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC,
            None,
        )
        .map_err(Error::during("open a socket"))?;
        Ok(Self(
            rustix::io::fcntl_dupfd_cloexec(&socket, min_fd).unwrap_or(socket),
        ))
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

    pub(super) fn number(&self, command: c_ulong, name: &str) -> Option<u32> {
        Some(u32::from_ne_bytes(
            *self
                .ask(command, name, std::ptr::null_mut())
                .ok()?
                .first_chunk()?,
        ))
    }

    /// The index and the address, written as in `/sys`.
    pub(super) fn identity(&self, name: &str) -> Option<[String; 2]> {
        let address = self
            .ask(libc::SIOCGIFHWADDR, name, std::ptr::null_mut())
            .ok()?
            .map(|byte| format!("{byte:02x}"));
        Some([
            self.number(libc::SIOCGIFINDEX, name)?.to_string(),
            address[2..].join(":"),
        ])
    }

    /// If it is a VLAN, its tag and the interface under it.
    pub(super) fn vlan(&self, name: &str) -> Result<Option<(Vlan, String)>> {
        const IFLA_LINK: u16 = 5;
        const IFLA_LINKINFO: u16 = 18;
        const IFLA_LINK_NETNSID: u16 = 37;
        const IFLA_INFO_KIND: u16 = 1;
        const IFLA_INFO_DATA: u16 = 2;
        const IFLA_VLAN_ID: u16 = 1;
        const IFLA_VLAN_PROTOCOL: u16 = 5;

        let index = self.ask(libc::SIOCGIFINDEX, name, std::ptr::null_mut())?;
        // Only netlink tells 802.1ad from 802.1Q.
        let link = link_attributes(&index[..4])?;
        let parse = || {
            let info = attribute(&link, IFLA_LINKINFO)?;
            let data = attribute(info, IFLA_INFO_DATA)
                .filter(|_| attribute(info, IFLA_INFO_KIND) == Some(b"vlan\0"))?;
            let vlan = Vlan {
                protocol: u16::from_be_bytes(*attribute(data, IFLA_VLAN_PROTOCOL)?.first_chunk()?),
                id: u16::from_ne_bytes(*attribute(data, IFLA_VLAN_ID)?.first_chunk()?),
            };
            // An index in another namespace may be that of something else here.
            let lower = attribute(&link, IFLA_LINK)
                .filter(|_| attribute(&link, IFLA_LINK_NETNSID).is_none())?;
            let lower = netdevice::index_to_name(self, u32::from_ne_bytes(*lower.first_chunk()?));
            Some((vlan, lower.ok()?))
        };
        Ok(parse())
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
