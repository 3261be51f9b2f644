//! A socket that receives the kernel's notices of changes.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{Protocol, RecvFlags};

use crate::PrivateFd;

const RTNLGRP_NEXTHOP: u32 = 32;

/// The groups that announce links, addresses, routes and rules.
pub(crate) const ROUTING_GROUPS: [u32; 8] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
    RTNLGRP_NEXTHOP,
];

#[derive(Debug)]
pub(crate) struct Subscription(PrivateFd);

impl Subscription {
    /// Subscribes in the calling thread's namespace, to groups up to number 32.
    pub(crate) fn open(protocol: Option<Protocol>, groups: &[u32]) -> io::Result<Self> {
        let mask = groups.iter().fold(0, |mask, group| mask | 1 << (group - 1));
        let socket = super::open(protocol)?;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, mask))?;
        PrivateFd::copy_of(socket).map(Self)
    }

    /// Discards the notices so far, and says whether there were any or any were lost.
    pub(crate) fn take_any(&self) -> bool {
        let mut found = false;
        while let Ok(_) | Err(Errno::NOBUFS) =
            rustix::net::recv(&self.0, &mut [0; 1], RecvFlags::DONTWAIT)
        {
            found = true;
        }
        found
    }
}

impl AsFd for Subscription {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
