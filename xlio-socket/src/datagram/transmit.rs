//! Sending datagrams through an engine when we know the way, and through the shadow when not.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET};
use rustix::io::Errno;
use xlio_host::{Shadow, canonical};
use xlio_netstack::{Instant, UdpHeader, UdpStack};
use xlio_ring::Transport;

use super::Datagrams;
use super::ancillary::Asked;
use crate::interface::Interface;
use crate::network::{hop_limit, route_key};
use crate::{Outgoing, Role, address, clock, kernel, lock};

/// Destinations remembered for one socket.
const MAX_DESTINATIONS: usize = 4096;
/// Datagrams that the kernel sends to a destination before a lookup is worth its cost.
const WARM_UP: u32 = 4;
/// The kernel announces no change of a path's MTU, so routes are looked up again.
const LIFETIME: Duration = Duration::from_secs(1);
const UNRESOLVED_LIFETIME: Duration = Duration::from_millis(1);
/// ICMP errors land in the shadow.
const ERROR_CHECK: Duration = Duration::from_micros(100);

#[derive(Default)]
pub(super) struct Destination {
    sends: u32,
    expires: Instant,
    way: Option<(&'static Interface, u32, UdpHeader)>,
}

impl Destination {
    pub(super) fn expire(&mut self) {
        self.expires = Instant::default();
    }
}

impl Datagrams {
    #[inline]
    pub(super) fn transmit(
        &mut self,
        shadow: Shadow<'_>,
        message: &Outgoing<'_, '_>,
    ) -> Result<usize, Errno> {
        let now = clock::now();
        if self.settings.hears_errors && now >= self.error_check {
            self.error_check = clock::after(now, ERROR_CHECK);
            if let Ok(code @ 1..) = shadow.int(SOL_SOCKET, libc::SO_ERROR) {
                return Err(Errno::from_raw_os_error(code));
            }
        }
        match self.bypass(shadow, message, now) {
            Some(()) => Ok(message.data.iter().map(|slice| slice.len()).sum()),
            None => {
                // On this host its error has come by the time that it returns.
                self.error_check = now;
                kernel::send(shadow.0, message)
            }
        }
    }

    /// `None` leaves it to the kernel, which also has the right error for whatever is wrong.
    #[inline]
    fn bypass(
        &mut self,
        shadow: Shadow<'_>,
        message: &Outgoing<'_, '_>,
        now: Instant,
    ) -> Option<()> {
        if message.flags
            & !(libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL | libc::MSG_CONFIRM | libc::MSG_EOR)
            != 0
        {
            return None;
        }
        let named = if message.name.is_empty() {
            self.settings.remote?
        } else {
            address::parse(message.name)?
        };
        let remote = if address::scope(named) == 0 {
            canonical(named)
        } else {
            named
        };
        if !message.name.is_empty() && named.is_ipv6() && !self.settings.inet6 {
            return None;
        }
        let asked = Asked::parse(message.control, remote.is_ipv4())?;
        if self.destinations.len() >= MAX_DESTINATIONS {
            self.destinations.clear();
        }
        let key = (asked.source, remote);
        let destination = self.destinations.entry(key).or_default();
        let mut way = destination.way;
        if now >= destination.expires {
            destination.sends = destination.sends.saturating_add(1);
            // Without a first datagram the kernel would have no neighbour and no NAT entry to show us.
            if destination.sends <= WARM_UP.min(self.runtime.options.adopt_after).max(1) {
                return None;
            }
            let sends = destination.sends;
            way = self.look_up(shadow, asked.source, remote, way.is_some());
            let lifetime = if way.is_some() {
                LIFETIME
            } else {
                (UNRESOLVED_LIFETIME * sends).min(LIFETIME)
            };
            self.destinations.insert(
                key,
                Destination {
                    sends: sends.saturating_mul(2),
                    expires: clock::after(now, lifetime),
                    way,
                },
            );
        }
        let (interface, index, mut header) =
            way.filter(|&(_, index, _)| asked.interface == 0 || asked.interface == index)?;
        header.segment_size = asked.segment_size.unwrap_or(self.settings.segment_size);
        header.path.traffic_class = asked.traffic_class.unwrap_or(header.path.traffic_class);
        let mut engine = interface
            .engine()
            .filter(|engine| engine.link.index == index && engine.retiring.is_none())?;
        let sent = engine.stack.udp_send(now, &header, message.data);
        engine.poll(now);
        sent.ok()
    }

    fn look_up(
        &self,
        shadow: Shadow<'_>,
        source: Option<IpAddr>,
        remote: SocketAddr,
        vetted: bool,
    ) -> Option<(&'static Interface, u32, UdpHeader)> {
        let (runtime, settings) = (self.runtime, &self.settings);
        let (level, anywhere) = match remote {
            SocketAddr::V4(_) if settings.v6_only => return None,
            SocketAddr::V4(_) => (IPPROTO_IP, IpAddr::from(Ipv4Addr::UNSPECIFIED)),
            SocketAddr::V6(_) => (IPPROTO_IPV6, Ipv6Addr::UNSPECIFIED.into()),
        };
        let bound =
            Some(settings.local.ip()).filter(|ip| !ip.is_unspecified() && !ip.is_multicast());
        let mut local = source.or(bound).unwrap_or(anywhere);
        let mut interface = address::scope(remote);
        if remote.ip().is_multicast() {
            // Only the kernel can give subscribers on this host their copy.
            if shadow.flag(
                level,
                if remote.is_ipv4() {
                    libc::IP_MULTICAST_LOOP
                } else {
                    libc::IPV6_MULTICAST_LOOP
                },
            ) {
                return None;
            }
            if remote.is_ipv4() {
                local = if local.is_unspecified() {
                    settings.multicast_source.into()
                } else {
                    local
                };
                interface = settings.multicast_interface;
            } else if interface == 0 {
                interface = shadow.get(level, libc::IPV6_MULTICAST_IF).ok()?;
            }
        }
        // The kernel checks a source address that the call chose, but not in a route lookup.
        let own = |ip| {
            runtime
                .network(|network| Ok(network.routes.addresses()?))
                .is_ok_and(|all| all.iter().any(|&(_, own)| own == ip))
        };
        let valid = remote.port() != 0
            && !remote.ip().is_unspecified()
            && local.is_ipv4() == remote.is_ipv4()
            && source.is_none_or(own);
        if !valid
            || !runtime
                .frontend
                .allows(Role::UdpSender, canonical(remote), None)
                .unwrap_or(self.accelerates)
        {
            return None;
        }
        let mut key = route_key(
            shadow,
            Transport::Udp,
            SocketAddr::new(local, settings.local.port()),
            remote,
        );
        key.interface = if key.interface == 0 {
            interface
        } else {
            key.interface
        };
        let hop = runtime.hop(&key).ok()?;
        self.attachments
            .iter()
            .find(|attachment| attachment.index == hop.link.index)?;
        let path = runtime
            .path(&hop, &key, hop_limit(shadow, remote.ip()), None)
            .ok()
            .filter(|path| path.hop_limit != 0)?;
        let mut header = UdpHeader::new(
            SocketAddr::new(hop.route.source, settings.local.port()),
            key.remote,
            path,
        );
        if !vetted {
            lock(&runtime.agent)
                .vet(Transport::Udp, header.source, header.destination)
                .ok()?;
        }
        let discovery = shadow
            .int(
                level,
                if remote.is_ipv4() {
                    libc::IP_MTU_DISCOVER
                } else {
                    libc::IPV6_MTU_DISCOVER
                },
            )
            .ok()?;
        header.dont_fragment = discovery >= libc::IP_PMTUDISC_DO
            || (remote.is_ipv6() && shadow.flag(level, libc::IPV6_DONTFRAG));
        Some((hop.interface, hop.link.index, header))
    }
}
