//! Sending datagrams through an engine when we know the way, and through the shadow when not.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use libc::{IPPROTO_IP, IPPROTO_IPV6};
use rustix::io::Errno;
use xlio_host::policy::{Direction, Request};
use xlio_host::{Shadow, address, canonical, clock};
use xlio_netstack::{Instant, Readiness, UdpHeader, UdpStack};
use xlio_ring::{Ring, Transport};
use xlio_shm::access;

use super::ancillary::Asked;
use super::{Admitted, Datagrams, IDLE};
use crate::call_stack::on_large_stack;
use crate::config::{path_options, route_key};
use crate::{Outgoing, Role, kernel};

/// Destinations remembered for one socket.
const MAX_DESTINATIONS: usize = 4096;
/// Datagrams that the kernel sends to a destination before a lookup is worth its cost.
const WARM_UP: u32 = 4;
/// The kernel announces no change of a path's MTU, so routes are looked up again.
const LIFETIME: Duration = Duration::from_secs(1);
const SHORTEST_LIFETIME: Duration = Duration::from_millis(2);
/// ICMP errors land in the shadow.
const ERROR_CHECK: Duration = Duration::from_micros(100);

/// What fits any path without fragments (RFC 1122 section 3.3.3), less the headers.
const ALWAYS_FITS: usize = 548;

/// Counts the waits that have reported an error on any descriptor.
static REPORTED_ERRORS: AtomicU32 = AtomicU32::new(0);

/// A wait is about to report `POLLERR`, so the next send on that socket must give the error.
pub fn note_reported_error() {
    REPORTED_ERRORS.fetch_add(1, Relaxed);
}

/// What a send says of its datagram's way.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Addressing {
    remote: SocketAddr,
    /// These two are present if a control message chose them.
    source: Option<IpAddr>,
    traffic_class: Option<u8>,
}

/// How datagrams reach a destination.
#[derive(Clone, Copy)]
struct Way {
    index: u32,
    header: UdpHeader,
}

#[derive(Default)]
pub(super) struct Destination {
    /// Datagrams that the kernel has taken for it.
    carried: u32,
    /// Lookups in a row that found no way.
    failures: u32,
    /// The largest datagram since the path's MTU last changed, and the lookups since that was sent.
    largest: usize,
    lookups: u32,
    expires: Instant,
    way: Option<Way>,
    pub(super) admitted: Option<Admitted>,
}

/// The time to the next lookup after `tries` of them.
fn backoff(tries: u32) -> Duration {
    (SHORTEST_LIFETIME * (1 << tries.min(10))).min(LIFETIME)
}

impl Destination {
    pub(super) fn expire(&mut self) {
        self.expires = self.expires.min(clock::now());
    }

    /// One that is in use is looked up again soon after it expires.
    pub(super) fn is_idle(&self, now: Instant) -> bool {
        self.admitted.is_some() && clock::between(self.expires, now) > IDLE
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
        // The kernel knows whether a pending error or one of this call's own comes first.
        let addressed = if self.has_error(shadow, now) {
            None
        } else {
            self.address(message)
        };
        if let Some((addressing, asked)) = &addressed
            && let Some(len) = self.bypass(shadow, message, addressing, asked, now)
        {
            return Ok(len);
        }
        // On this host its error has come by the time that it returns.
        self.error_check = now;
        let sent = kernel::send(shadow, message)?;
        if let Some(destination) = addressed.and_then(|(it, _)| self.destinations.get_mut(&it)) {
            destination.carried = destination.carried.saturating_add(1);
        }
        Ok(sent)
    }

    /// Whether an ICMP error is pending. It may be noticed late, unless a wait has reported it.
    #[inline]
    fn has_error(&mut self, shadow: Shadow<'_>, now: Instant) -> bool {
        let reported = REPORTED_ERRORS.load(Relaxed);
        if !self.settings.hears_errors || now < self.error_check && reported == self.reported_errors
        {
            return false;
        }
        (self.error_check, self.reported_errors) = (clock::after(now, ERROR_CHECK), reported);
        let has_error = kernel::readiness(shadow).contains(Readiness::ERROR);
        if has_error {
            // It may have lowered a path's MTU.
            self.destinations.values_mut().for_each(Destination::expire);
        }
        has_error
    }

    /// `None` leaves it to the kernel, which also has the right error for whatever is wrong.
    #[inline]
    fn address(&self, message: &Outgoing<'_, '_>) -> Option<(Addressing, Asked)> {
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
        let addressing = Addressing {
            remote,
            source: asked.source,
            traffic_class: asked.traffic_class,
        };
        Some((addressing, asked))
    }

    /// Sends it through an engine if the way is known, and gives its length.
    #[inline]
    fn bypass(
        &mut self,
        shadow: Shadow<'_>,
        message: &Outgoing<'_, '_>,
        addressing: &Addressing,
        asked: &Asked,
        now: Instant,
    ) -> Option<usize> {
        if self.destinations.len() >= MAX_DESTINATIONS {
            self.destinations.clear();
        }
        let len = message.len();
        if !access::can_gather(message.data, 0, len) {
            return None;
        }
        let destination = self.destinations.entry(*addressing).or_default();
        if len > destination.largest.max(ALWAYS_FITS) && destination.way.is_some() {
            // A router may refuse it, and those that follow are lost until we learn the new MTU.
            (destination.largest, destination.lookups) = (len.next_multiple_of(8), 0);
            destination.expires = destination.expires.min(clock::after(now, backoff(0)));
        }
        let mut way = destination.way;
        if now >= destination.expires {
            // The kernel's firewall judges the first datagram, which also resolves the neighbour.
            if destination.carried < WARM_UP.min(self.runtime.options().adopt_after).max(1) {
                return None;
            }
            let mut destination = std::mem::take(destination);
            on_large_stack(|| self.renew(shadow, addressing, &mut destination, now));
            way = destination.way;
            self.destinations.insert(*addressing, destination);
        }
        let Way { index, mut header } =
            way.filter(|way| asked.interface == 0 || asked.interface == way.index)?;
        header.segment_size = asked.segment_size.unwrap_or(self.settings.segment_size);
        let thread = self.use_engines();
        let attachment = self.attachments.iter_mut().find(|it| it.index == index)?;
        attachment.usage.count(thread);
        let mut engine = (attachment.interface)
            .engine()
            .filter(|engine| engine.link().index == index && engine.retirement().is_none())?;
        if engine.is_paused(now) {
            return None;
        }
        let sent = engine.stack_mut().udp_send(now, &header, message.data);
        engine.poll(now);
        sent.ok().map(|()| len)
    }

    /// Looks a destination's way up, and has it admitted unless it is already.
    #[cold]
    fn renew(
        &mut self,
        shadow: Shadow<'_>,
        addressing: &Addressing,
        destination: &mut Destination,
        now: Instant,
    ) {
        let found = self.look_up(shadow, addressing);
        let request = found.as_ref().map(|&(_, request)| request);
        (destination.admitted).take_if(|it| Some(*it.request()) != request);
        if destination.admitted.is_none() {
            destination.admitted = request.and_then(|request| self.admit(shadow, request).ok());
        }
        let mtu = |way: Option<Way>| way.map(|way| way.header.path.mtu);
        let before = std::mem::replace(
            &mut destination.way,
            destination.admitted.as_ref().and(found).map(|(way, _)| way),
        );
        if mtu(before) != mtu(destination.way) {
            destination.largest = 0;
        }
        let lifetime = if destination.way.is_some() {
            destination.failures = 0;
            destination.lookups = destination.lookups.saturating_add(1);
            if destination.largest == 0 {
                LIFETIME
            } else {
                backoff(destination.lookups)
            }
        } else {
            destination.failures = destination.failures.saturating_add(1);
            backoff(destination.failures)
        };
        destination.expires = clock::after(now, lifetime);
    }

    fn look_up(&self, shadow: Shadow<'_>, addressing: &Addressing) -> Option<(Way, Request)> {
        let Addressing { remote, source, .. } = *addressing;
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
            (runtime.host().addresses()).is_ok_and(|all| all.iter().any(|&(_, own)| own == ip))
        };
        let valid = remote.port() != 0
            && !remote.ip().is_unspecified()
            && local.is_ipv4() == remote.is_ipv4()
            && source.is_none_or(own);
        if !valid
            || !runtime
                .context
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
        key.tos = addressing.traffic_class.unwrap_or(key.tos);
        let mut hop = runtime.hop(&key).ok()?;
        let attachment = self
            .attachments
            .iter()
            .find(|attachment| attachment.index == hop.link.index)?;
        // An adapter loops multicast back. The kernel drops that as its own only for IPv4.
        let mut engine = attachment.interface.engine()?;
        if remote.ip().is_multicast() {
            if remote.is_ipv6() && engine.ring().capabilities().loops_multicast {
                return None;
            }
            hop.route.next_hop = remote.ip();
        }
        let path = engine
            .path(
                &hop.route,
                &path_options(shadow, &key, settings.chosen_hop_limits, runtime.options()),
            )
            .ok()
            .filter(|path| path.hop_limit != 0)?;
        let mut header = UdpHeader::new(
            SocketAddr::new(hop.route.source, settings.local.port()),
            key.remote,
            path,
        );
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
        header.discovers_mtu = match discovery {
            libc::IP_PMTUDISC_WANT => !hop.route.mtu_is_locked,
            other => matches!(other, libc::IP_PMTUDISC_DO | libc::IP_PMTUDISC_PROBE),
        };
        // With the source that routing chose, a second lookup may lack the device that led to it.
        if key.local != header.source && remote.ip().is_multicast() {
            key.interface = hop.link.index;
        }
        key.local = header.source;
        let (index, carrier) = (hop.link.index, hop.interface.name.carrier());
        let request = Request::new(shadow, key, index, Direction::Outbound, carrier);
        Some((Way { index, header }, request))
    }
}
