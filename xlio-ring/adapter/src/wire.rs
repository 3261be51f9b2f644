//! One end of a veth, as a cable would show it: tags in place, and nothing left to offloads.

use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, mem};

use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType};

use crate::packet::Parsed;

/// `struct virtio_net_hdr`, which precedes each frame.
const HEADER: usize = 10;

pub struct Wire {
    pub socket: OwnedFd,
    buffer: Vec<u8>,
}

impl Wire {
    pub fn open(interface: &str) -> io::Result<Self> {
        let socket = net::socket_with(
            AddressFamily::PACKET,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            None,
        )?;
        net::sockopt::set_socket_recv_buffer_size_force(&socket, 32 << 20)
            .or_else(|_| net::sockopt::set_socket_recv_buffer_size(&socket, 32 << 20))?;
        let index = net::netdevice::name_to_index(&socket, interface)?;
        // SAFETY: zeros are an address, and each pointer comes with its value's size.
        let status = unsafe {
            let mut address: libc::sockaddr_ll = mem::zeroed();
            (address.sll_family, address.sll_ifindex) = (libc::AF_PACKET as u16, index as i32);
            address.sll_protocol = (libc::ETH_P_ALL as u16).to_be();
            let set = |option| {
                libc::setsockopt(
                    socket.as_raw_fd(),
                    libc::SOL_PACKET,
                    option,
                    (&1 as *const i32).cast(),
                    4,
                )
            };
            set(libc::PACKET_VNET_HDR)
                | set(libc::PACKET_IGNORE_OUTGOING)
                | set(libc::PACKET_AUXDATA)
                | libc::bind(
                    socket.as_raw_fd(),
                    (&raw const address).cast(),
                    size_of_val(&address) as u32,
                )
        };
        (status == 0)
            .then(|| Self {
                socket,
                buffer: vec![0; 80 << 10],
            })
            .ok_or_else(io::Error::last_os_error)
    }

    /// A link that is down, or a frame above its MTU, loses it, and gives false.
    pub fn send(&self, frame: &[u8]) -> bool {
        let bytes = [&[0; HEADER], frame].concat();
        net::send(&self.socket, &bytes, SendFlags::DONTWAIT).is_ok()
    }

    /// The packets of the next frame.
    pub fn receive(&mut self) -> Option<Vec<Vec<u8>>> {
        #[repr(C)]
        struct Control(libc::cmsghdr, libc::tpacket_auxdata);
        let mut room = libc::iovec {
            iov_base: self.buffer.as_mut_ptr().cast(),
            iov_len: self.buffer.len(),
        };
        // SAFETY: zeros are valid for both, and the kernel writes within the lengths.
        let (len, Control(_, details)) = unsafe {
            let (mut message, mut control): (libc::msghdr, Control) = mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (&raw mut room, 1);
            (message.msg_control, message.msg_controllen) =
                ((&raw mut control).cast(), size_of::<Control>());
            (
                libc::recvmsg(
                    self.socket.as_raw_fd(),
                    &raw mut message,
                    libc::MSG_DONTWAIT,
                ),
                control,
            )
        };
        let (header, frame) = self
            .buffer
            .get(..usize::try_from(len).ok()?)?
            .split_at_checked(HEADER)?;
        let mut frame = frame.to_vec();
        if details.tp_status & libc::TP_STATUS_VLAN_VALID != 0 {
            frame.splice(
                12..12,
                [details.tp_vlan_tpid, details.tp_vlan_tci]
                    .into_iter()
                    .flat_map(u16::to_be_bytes),
            );
        }
        let (is_unfinished, size) = (
            header[0] & 1 != 0,
            u16::from_ne_bytes([header[4], header[5]]),
        );
        match Parsed::new(&frame) {
            Some(parsed) if size > 0 => {
                return Some(parsed.segment(&frame, size.into()).unwrap_or_default());
            }
            Some(parsed) if is_unfinished => parsed.finish(&mut frame),
            _ => {}
        }
        Some(vec![frame])
    }
}
