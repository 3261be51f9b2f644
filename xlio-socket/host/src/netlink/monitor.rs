//! Notices of changes to the network's configuration.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::RecvFlags;
use rustix::net::netlink::SocketAddrNetlink;

use super::{BUFFER, messages, neighbour, open};
use crate::PrivateFd;

const RTNLGRP_NEXTHOP: u32 = 32;

/// Something that the kernel changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// A link, address, route or rule, or notices were lost.
    Routing,
    /// A next hop.
    #[non_exhaustive]
    Neighbour {
        /// Its interface.
        interface: u32,
        /// Its IP address.
        ip: IpAddr,
        /// Its Ethernet address, unless it has failed or been dropped.
        address: Option<[u8; 6]>,
    },
}

/// A subscription to changes. Its descriptor polls readable when there are some.
#[derive(Debug)]
pub struct Monitor(PrivateFd);

impl Monitor {
    /// Subscribes in the calling thread's namespace.
    pub fn open() -> io::Result<Self> {
        let groups = [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_NEIGH,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV6_RULE,
            RTNLGRP_NEXTHOP,
        ];
        let mask = groups.iter().fold(0, |mask, group| mask | 1 << (group - 1));
        let socket = open(None)?;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, mask))?;
        PrivateFd::copy_of(socket).map(Self)
    }

    /// Shows `each` the changes so far, without waiting.
    pub fn drain(&self, mut each: impl FnMut(Change)) {
        let mut buffer = Vec::with_capacity(BUFFER);
        loop {
            buffer.clear();
            match rustix::net::recv(
                &self.0,
                rustix::buffer::spare_capacity(&mut buffer),
                RecvFlags::DONTWAIT,
            ) {
                Ok(_) => {}
                Err(Errno::NOBUFS) => each(Change::Routing),
                Err(_) => return,
            }
            for (kind, _, body) in messages(&buffer) {
                if !matches!(
                    kind,
                    libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH | libc::RTM_GETNEIGH
                ) {
                    each(Change::Routing);
                } else if let Some((interface, ip, found)) = neighbour::parse(body) {
                    let address = found.address.filter(|_| kind == libc::RTM_NEWNEIGH);
                    each(Change::Neighbour {
                        interface,
                        ip,
                        address,
                    });
                }
            }
        }
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
