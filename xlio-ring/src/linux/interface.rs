//! What a ring needs to know about its interface, asked with `ioctl` on any socket.

use std::io;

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
        let socket = Fd::socket(libc::AF_UNIX, libc::SOCK_DGRAM, 0).to("open a socket")?;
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
        let ethtool = |command| {
            // As large as `struct ethtool_drvinfo`, the largest answer.
            let mut words = [0u32; 49];
            words[0] = command;
            let pointer = (words.as_mut_ptr() as usize).to_ne_bytes();
            ask(socket, name, libc::SIOCETHTOOL, &pointer)
                .ok()
                .map(|_| words)
        };
        let info = ethtool(ETHTOOL_GDRVINFO).unwrap_or([0; _]);
        // `driver`, with its terminator.
        let driver = [info[1], info[2], info[3]].map(u32::to_ne_bytes);
        Ok(Some(Self {
            index,
            #[cfg(feature = "mlx5")]
            name,
            loopback: kind == libc::ARPHRD_LOOPBACK,
            veth: driver.as_flattened().starts_with(b"veth\0"),
            virtio: driver.as_flattened().starts_with(b"virtio_net\0"),
            address: std::array::from_fn(|i| link[2 + i]),
            mtu: u32::from_ne_bytes(std::array::from_fn(|i| mtu[i])),
            // `rx_count` and `combined_count`.
            queues: (ethtool(ETHTOOL_GCHANNELS).map(|channels| channels[5] + channels[8]))
                .filter(|&count| count > 0),
            // `rx_pending`.
            rx_ring: ethtool(ETHTOOL_GRINGPARAM).map(|sizes| sizes[5]),
        }))
    }
}
