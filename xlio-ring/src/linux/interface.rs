//! What a ring needs to know about its interface, asked with `ioctl` on any socket.

use std::io;

use rustix::net::{AddressFamily, SocketType};
use zerocopy::FromBytes;

use super::error::{Context, OpenError};
use super::sys::{Fd, errno, syscall};

/// `struct ifreq`.
#[repr(C, align(8))]
struct Request {
    name: [u8; 16],
    value: [u8; 24],
}

fn ask(socket: &Fd, name: [u8; 16], command: libc::c_ulong, input: &[u8]) -> io::Result<Request> {
    let mut request = Request {
        name,
        value: [0; _],
    };
    request.value[..input.len()].copy_from_slice(input);
    // SAFETY: the commands of this file write the request, or the buffer that `ethtool` names.
    unsafe { syscall!(SYS_ioctl, socket.raw(), command, &raw mut request)? };
    Ok(request)
}

/// `struct ethtool_drvinfo`, after its command.
#[derive(FromBytes)]
#[repr(C)]
struct DriverInfo {
    driver: [u8; 32],
    _rest: [u8; 160],
}

/// `struct ethtool_channels` and `struct ethtool_ringparam`, after their commands.
#[derive(FromBytes)]
#[repr(C)]
struct Counts {
    _maxima: [u32; 4],
    rx: u32,
    _others: [u32; 2],
    /// Only for channels.
    combined: u32,
}

/// `None` if the driver does not have `command`.
///
/// # Safety
/// `T` is the command's answer.
unsafe fn ethtool<T: FromBytes>(socket: &Fd, name: [u8; 16], command: u32) -> Option<T> {
    #[repr(C)]
    struct Message<T>(u32, T);
    let mut message = Message(command, T::new_zeroed());
    let address = (&raw mut message).expose_provenance().to_ne_bytes();
    ask(socket, name, libc::SIOCETHTOOL, &address).ok()?;
    Some(message.1)
}

fn name_of(socket: &Fd, index: u32) -> io::Result<[u8; 16]> {
    Ok(ask(socket, [0; _], libc::SIOCGIFNAME, &index.to_ne_bytes())?.name)
}

/// Fails while the interface is down or gone from the socket's namespace.
pub fn check_up(socket: &Fd, index: u32) -> io::Result<()> {
    let flags = ask(socket, name_of(socket, index)?, libc::SIOCGIFFLAGS, &[])?.value;
    match i32::from(u16::from_ne_bytes([flags[0], flags[1]])) & libc::IFF_UP {
        0 => Err(io::Error::from_raw_os_error(libc::ENETDOWN)),
        _ => Ok(()),
    }
}

/// An Ethernet or loopback interface.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "xdp"), expect(dead_code))]
pub struct Interface {
    pub index: u32,
    #[cfg(feature = "mlx5")]
    pub name: [u8; 16],
    pub loopback: bool,
    pub veth: bool,
    pub virtio: bool,
    pub address: [u8; 6],
    pub mtu: u32,
    /// Receive queues, if the driver tells.
    pub queues: Option<u32>,
    /// The descriptors in each of them, if the driver tells.
    pub rx_ring: Option<u32>,
}

impl Interface {
    pub fn find(index: u32) -> Result<Self, OpenError> {
        let socket =
            Fd::socket(AddressFamily::UNIX, SocketType::DGRAM, None).to("open a socket")?;
        match Self::query(&socket, index) {
            Err(error) if errno(&error) == libc::ENODEV => Err(OpenError::UnknownInterface(index)),
            result => result
                .to("query the interface")?
                .ok_or(OpenError::NotEthernet),
        }
    }

    /// `None` for an interface of another kind.
    pub fn query(socket: &Fd, index: u32) -> io::Result<Option<Self>> {
        const ETHTOOL_GDRVINFO: u32 = 0x03;
        const ETHTOOL_GRINGPARAM: u32 = 0x10;
        const ETHTOOL_GCHANNELS: u32 = 0x3c;

        let name = name_of(socket, index)?;
        let link = ask(socket, name, libc::SIOCGIFHWADDR, &[])?.value;
        let kind = u16::from_ne_bytes([link[0], link[1]]);
        if kind != libc::ARPHRD_ETHER && kind != libc::ARPHRD_LOOPBACK {
            return Ok(None);
        }
        let mtu = ask(socket, name, libc::SIOCGIFMTU, &[])?.value;
        // SAFETY: each command has its structure.
        let (info, channels, rings) = unsafe {
            (
                ethtool::<DriverInfo>(socket, name, ETHTOOL_GDRVINFO),
                ethtool::<Counts>(socket, name, ETHTOOL_GCHANNELS),
                ethtool::<Counts>(socket, name, ETHTOOL_GRINGPARAM),
            )
        };
        let driver = info.map(|info| info.driver).unwrap_or_default();
        Ok(Some(Self {
            index,
            #[cfg(feature = "mlx5")]
            name,
            loopback: kind == libc::ARPHRD_LOOPBACK,
            veth: driver.starts_with(b"veth\0"),
            virtio: driver.starts_with(b"virtio_net\0"),
            address: std::array::from_fn(|i| link[2 + i]),
            mtu: u32::from_ne_bytes(std::array::from_fn(|i| mtu[i])),
            queues: channels
                .map(|it| it.rx + it.combined)
                .filter(|&count| count > 0),
            rx_ring: rings.map(|it| it.rx),
        }))
    }
}
