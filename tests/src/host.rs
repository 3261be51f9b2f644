//! One host: its addresses, its files and what its kernel has seen.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result};

use crate::counters::table;
use crate::namespace::Namespace;
use crate::netlink::{End, Netlink};
use crate::{Counters, wait_until};

/// An IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

impl Family {
    /// Both.
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    fn address(self, link: u8, host: u8) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::new(198, 18, link, host).into(),
            Self::V6 => Ipv6Addr::new(0xfd00, link.into(), 0, 0, 0, 0, 0, host.into()).into(),
        }
    }
}

/// A network namespace with `lo` up, and a scratch directory. Dropping it kills what runs in it.
#[derive(Debug)]
pub struct Host {
    namespace: Namespace,
    number: u8,
    links: u8,
    /// Its one link is a [`Cable`](crate::guest::Cable)'s adapter, `eth0`.
    pub(crate) has_adapter: bool,
    has_ipv6: bool,
}

impl Host {
    pub(crate) fn new(number: u8, links: u8) -> Result<Self> {
        let namespace = Namespace::new()?;
        let has_ipv6 = namespace.enter(|| {
            // Duplicate address detection would delay each link by a second or two.
            let _ = fs::write("/proc/sys/net/ipv6/conf/default/accept_dad", "0");
            Netlink::open()?.set_up("lo")?;
            anyhow::Ok(table("if_inet6").is_ok_and(|addresses| !addresses.is_empty()))
        })?;
        Ok(Self {
            namespace,
            number,
            links,
            has_adapter: false,
            has_ipv6,
        })
    }

    /// A host with only `lo`.
    pub fn alone() -> Result<Self> {
        Self::new(0, 0)
    }

    pub(crate) fn configure(&self) -> Result<()> {
        self.enter(|| {
            let netlink = Netlink::open()?;
            netlink.use_cubic_on_loopback()?;
            for (link, name) in (0..self.links).zip(self.interfaces()) {
                // The link-local address appears when the kernel has finished bringing a link up.
                let is_ready = |line: &str| line.starts_with("fe80") && line.ends_with(&name);
                wait_until("the link is up", || {
                    Ok(!self.has_ipv6 || table("if_inet6")?.lines().any(is_ready))
                })?;
                for family in Family::ALL
                    .into_iter()
                    .filter(|&family| family == Family::V4 || self.has_ipv6)
                {
                    netlink
                        .add_address(&name, self.ip_on(link, family), family.address(link, 0))
                        .with_context(|| {
                            format!("cannot give {name} its {family:?} address and CUBIC route")
                        })?;
                }
            }
            Ok(())
        })
    }

    /// The name of a link's interface, which is the same on both hosts.
    pub fn interface(link: u8) -> String {
        format!("veth{link}")
    }

    /// The interfaces that lead to the other host, or `lo` when there is none.
    pub fn interfaces(&self) -> Vec<String> {
        match self.links {
            0 => vec!["lo".into()],
            _ if self.has_adapter => vec!["eth0".into()],
            links => (0..links).map(Self::interface).collect(),
        }
    }

    /// This host's address on the first link.
    pub fn ip(&self, family: Family) -> IpAddr {
        self.ip_on(0, family)
    }

    /// This host's address on `link`, or its loopback address when it is alone.
    pub fn ip_on(&self, link: u8, family: Family) -> IpAddr {
        match (self.links, family) {
            (0, Family::V4) => Ipv4Addr::LOCALHOST.into(),
            (0, Family::V6) => Ipv6Addr::LOCALHOST.into(),
            _ => family.address(link, self.number),
        }
    }

    /// A port at this host's address on the first link.
    pub fn address(&self, family: Family, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip(family), port)
    }

    /// The scratch directory, which is also where commands start.
    pub fn dir(&self) -> &std::path::Path {
        self.namespace.dir()
    }

    /// Runs `job` on a thread inside the host. Sockets that it returns stay in the host.
    pub fn enter<T: Send>(&self, job: impl FnOnce() -> T + Send) -> T {
        self.namespace.enter(job)
    }

    /// The ids of the processes that run here.
    pub fn processes(&self) -> Vec<u32> {
        let ours = rustix::fs::fstat(self)
            .ok()
            .map(|namespace| namespace.st_ino);
        let is_here = |id: &u32| {
            rustix::fs::stat(format!("/proc/{id}/ns/net"))
                .is_ok_and(|theirs| Some(theirs.st_ino) == ours)
        };
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .filter(is_here)
            .collect()
    }

    /// What this host has sent since it was made.
    pub fn counters(&self) -> Result<Counters> {
        self.enter(|| Counters::read(&self.interfaces()))
    }

    /// The same, counting frames on one link only. The kernel's counters are not per link.
    pub fn counters_on(&self, link: u8) -> Result<Counters> {
        self.enter(|| Counters::read(&[Self::interface(link)]))
    }
}

/// A namespace gives its adapters back only when its last socket has closed, which may take minutes.
impl Drop for Host {
    fn drop(&mut self) {
        if self.has_adapter
            && let Ok(home) = fs::File::open("/proc/self/ns/net")
        {
            let _ = self.enter(|| {
                let (netlink, name, namespace) = (Netlink::open()?, "free%d", home.as_fd());
                netlink.move_link(netlink.index("eth0")?, End { name, namespace }, 1500)
            });
        }
    }
}

impl AsFd for Host {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.namespace.as_fd()
    }
}
