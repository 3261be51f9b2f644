//! Notices of changes to the network's configuration.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::RecvFlags;

use super::{BUFFER, ROUTING_GROUPS, Subscription, messages, neighbour};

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
pub struct Monitor(Subscription);

impl Monitor {
    /// Subscribes in the calling thread's namespace.
    pub fn open() -> io::Result<Self> {
        let groups = [&ROUTING_GROUPS[..], &[libc::RTNLGRP_NEIGH]].concat();
        Subscription::open(None, &groups).map(Self)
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
            for (kind, body) in messages(&buffer) {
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
