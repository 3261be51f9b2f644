//! Blocking UDP.

use std::io::{self, IoSlice};
use std::net::{self, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use libc::c_int;
use rustix::net::SocketType;

use super::Runtime;
use super::options::{blocking_methods, fd_conversions, socket_methods, udp_methods};
use super::socket::{Socket, no_addresses, open, try_each};
use crate::Transport;

/// Like [`std::net::UdpSocket`]. Datagrams bypass the kernel on accelerated interfaces, and the same
/// socket goes on hearing all the others.
pub struct UdpSocket(Arc<Socket<net::UdpSocket>>);

socket_methods!(UdpSocket);
fd_conversions!(UdpSocket);

impl UdpSocket {
    /// Binds the first of the addresses that can be bound.
    pub fn bind(addresses: impl ToSocketAddrs) -> io::Result<Self> {
        Self::bind_in(addresses, Runtime::global()?)
    }

    /// The same, for a socket that belongs to `runtime`.
    pub fn bind_in(addresses: impl ToSocketAddrs, runtime: Runtime) -> io::Result<Self> {
        try_each(addresses, |address| {
            let fd = open(address, SocketType::DGRAM)?;
            rustix::net::bind(&fd, &address)?;
            Ok(Self::from_std_in(fd.into(), runtime))
        })
    }

    /// Takes over a socket that was bound by other means, such as `socket2`. Join groups afterwards, or
    /// their datagrams come through the kernel. Nothing may go on using a clone of it.
    pub fn from_std(socket: net::UdpSocket) -> io::Result<Self> {
        Ok(Self::from_std_in(socket, Runtime::global()?))
    }

    /// The same, for a socket that belongs to `runtime`.
    pub fn from_std_in(socket: net::UdpSocket, runtime: Runtime) -> Self {
        let socket = Socket::new(socket, Transport::Udp, runtime);
        socket.locked(|socket| socket.addresses_changed());
        Self(socket)
    }

    /// Chooses the one peer that it sends to and hears.
    pub fn connect(&self, addresses: impl ToSocketAddrs) -> io::Result<()> {
        self.0.shadow.connect(addresses)?;
        self.0.locked(|socket| socket.addresses_changed());
        Ok(())
    }

    /// Sends a datagram to its peer.
    pub fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        (self.0).send(&mut [IoSlice::new(bytes)], None, |shadow| {
            shadow.send(bytes)
        })
    }

    /// Sends a datagram to the first of the addresses.
    pub fn send_to(&self, bytes: &[u8], addresses: impl ToSocketAddrs) -> io::Result<usize> {
        let to = (addresses.to_socket_addrs()?.next()).ok_or_else(no_addresses)?;
        let data = &mut [IoSlice::new(bytes)];
        (self.0).send(data, Some(to), |shadow| shadow.send_to(bytes, to))
    }

    /// Takes a datagram, and drops what does not fit.
    pub fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.recv_from(buffer)?.0)
    }

    /// The same, with its sender.
    pub fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.0.recv_from(buffer, 0, net::UdpSocket::recv_from)
    }

    /// Reads a datagram without taking it from the queue.
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.peek_from(buffer)?.0)
    }

    /// The same, with its sender.
    pub fn peek_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        (self.0).recv_from(buffer, libc::MSG_PEEK, net::UdpSocket::peek_from)
    }

    /// Joins a group on the interface with this address, or on one that the kernel chooses.
    pub fn join_multicast_v4(&self, group: &Ipv4Addr, interface: &Ipv4Addr) -> io::Result<()> {
        let request = [group.octets(), interface.octets()];
        (self.0).set_option(libc::IPPROTO_IP, libc::IP_ADD_MEMBERSHIP, request)
    }

    /// Undoes [`join_multicast_v4`](Self::join_multicast_v4).
    pub fn leave_multicast_v4(&self, group: &Ipv4Addr, interface: &Ipv4Addr) -> io::Result<()> {
        let request = [group.octets(), interface.octets()];
        (self.0).set_option(libc::IPPROTO_IP, libc::IP_DROP_MEMBERSHIP, request)
    }

    udp_methods!();
    blocking_methods!();

    pub(crate) fn socket(&self) -> &Socket<net::UdpSocket> {
        &self.0
    }
}

impl Socket<net::UdpSocket> {
    pub(crate) fn set_membership_v6(
        &self,
        name: c_int,
        group: &Ipv6Addr,
        interface: u32,
    ) -> io::Result<()> {
        let mut request = [0; size_of::<libc::ipv6_mreq>()];
        request[..16].copy_from_slice(&group.octets());
        request[16..].copy_from_slice(&interface.to_ne_bytes());
        self.set_option(libc::IPPROTO_IPV6, name, request)
    }
}
