//! The interfaces of this network namespace, from one netlink dump. `/sys` may show another's.

use std::io;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, recv, send, socket};

const NLMSG_ERROR: u16 = 2;
const NLMSG_DONE: u16 = 3;
const RTM_GETLINK: u16 = 18;
const DUMP_REQUEST: u16 = 0x301;
/// `nlmsghdr` and `ifinfomsg`.
const HEADERS: usize = 32;
const IFLA_ADDRESS: u16 = 1;
const IFLA_IFNAME: u16 = 3;
const IFLA_MTU: u16 = 4;
const IFLA_LINKINFO: u16 = 18;
const IFLA_INFO_KIND: u16 = 1;
const IFLA_XDP: u16 = 43;
const IFLA_XDP_ATTACHED: u16 = 2;
const ARPHRD_ETHER: u16 = 1;
const ARPHRD_LOOPBACK: u16 = 772;
const IFF_UP: u32 = 0x1;
const IFF_LOWER_UP: u32 = 0x1_0000;

pub struct Link {
    pub name: String,
    pub index: u32,
    /// Zeros unless it is Ethernet.
    pub address: [u8; 6],
    /// The driver, or the kind of a virtual interface.
    pub driver: String,
    pub mtu: u32,
    pub ethernet: bool,
    pub loopback: bool,
    pub up: bool,
    pub carrier: bool,
    pub has_xdp_program: bool,
}

pub fn all() -> io::Result<Vec<Link>> {
    let socket = socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    let mut request = [0; HEADERS];
    request[..4].copy_from_slice(&(HEADERS as u32).to_ne_bytes());
    request[4..6].copy_from_slice(&RTM_GETLINK.to_ne_bytes());
    request[6..8].copy_from_slice(&DUMP_REQUEST.to_ne_bytes());
    send(&socket, &request, SendFlags::empty())?;
    let (mut links, mut buffer) = (Vec::new(), vec![0; 64 << 10]);
    loop {
        let (len, _) = recv(&socket, &mut buffer[..], RecvFlags::empty())?;
        let mut rest = &buffer[..len];
        while let Some(len) = word(rest, 0).map(|len| (len as usize).max(4)) {
            match half(rest, 4) {
                Some(NLMSG_DONE) => return Ok(links),
                Some(NLMSG_ERROR) => {
                    return Err(io::Error::other("the kernel will not list the interfaces"));
                }
                _ => links.extend(rest.get(..len).and_then(parse)),
            }
            rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn parse(message: &[u8]) -> Option<Link> {
    let (kind, flags, attributes) = (
        half(message, 18)?,
        word(message, 24)?,
        message.get(HEADERS..)?,
    );
    let text = |bytes: &[u8]| {
        String::from_utf8_lossy(bytes)
            .trim_end_matches('\0')
            .replace(char::is_control, "?")
    };
    let nested = |outer, inner| attribute(attribute(attributes, outer)?, inner);
    let name = text(attribute(attributes, IFLA_IFNAME)?);
    let driver = nested(IFLA_LINKINFO, IFLA_INFO_KIND).map(text).or_else(|| {
        let link = std::fs::read_link(format!("/sys/class/net/{name}/device/driver")).ok()?;
        Some(link.file_name()?.to_str()?.into())
    });
    let loopback = kind == ARPHRD_LOOPBACK;
    Some(Link {
        name,
        index: word(message, 20)?,
        address: attribute(attributes, IFLA_ADDRESS)
            .and_then(|bytes| bytes.try_into().ok())
            .unwrap_or_default(),
        driver: driver.unwrap_or_else(|| if loopback { "loopback" } else { "unknown" }.into()),
        mtu: word(attribute(attributes, IFLA_MTU)?, 0)?,
        ethernet: kind == ARPHRD_ETHER,
        loopback,
        up: flags & IFF_UP != 0,
        carrier: flags & IFF_LOWER_UP != 0,
        has_xdp_program: nested(IFLA_XDP, IFLA_XDP_ATTACHED).is_some_and(|mode| mode != [0]),
    })
}

fn attribute(mut rest: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let len = usize::from(half(rest, 0)?).max(4);
        // The top two bits are flags.
        if half(rest, 2)? & 0x3fff == wanted {
            return rest.get(4..len);
        }
        rest = rest.get(len.next_multiple_of(4)..)?;
    }
}

fn half(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}
