//! The host's policy as it stands, and the one function that applies it to a flow.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use rustix::thread::CapabilitySet;
use xlio_netstack::IcmpHeader;
use xlio_ring::Transport;

use super::cgroup::{Cgroup, Cgroups};
use super::conntrack::{self, Entry};
use super::firewall::{Firewall, Subject};
use super::ipsec::Ipsec;
use super::ipvs::Ipvs;
use super::links::Interface;
use super::programs::Programs;
use super::{Cause, Refusal, Request, anywhere, security};
use crate::netlink::{LOOPBACK_INDEX, ROUTING_GROUPS, Sockets, Subscription};
use crate::{PrivateFd, RouteKey, Routes, seccomp};

/// What the kernel announces no change of is read again once it is this old.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How often to start again when nftables changes while a flow is being judged.
const TRIES: u32 = 4;

pub(super) struct Policy {
    /// Counts the changes that have been noticed.
    pub generation: u64,
    /// Whose sockets are judged, if not this process's.
    process: Option<u32>,
    routes: Routes,
    notices: Subscription,
    interfaces: BTreeMap<u32, Interface>,
    /// Whether routing rejects some peers, for IPv4 and IPv6, once a listener has asked.
    rejects_peers: [Option<bool>; 2],
    /// The parts that only CAP_NET_ADMIN may read, or why they are not at hand.
    protected: Result<Protected, Refusal>,
    /// Whether the process has that capability, over this network namespace.
    may_read: bool,
    polled: Option<Instant>,
}

struct Protected {
    firewall: Firewall,
    ipsec: Ipsec,
    ipvs: Ipvs,
    /// Absent in a kernel without sock_diag.
    sockets: Option<Sockets>,
    has_security_module: bool,
    /// Present from the first flow that needed bpf(2).
    programs: Option<(Programs, Cgroups)>,
}

/// What is known of a flow that may leave the kernel.
#[derive(Clone, Copy, Default)]
pub(super) struct Verdict {
    pub entry: Option<Entry>,
    /// It rests on a set that changes without notice, so it must be renewed at every poll.
    pub is_volatile: bool,
}

fn open_programs(firewall: &Firewall, process: Option<u32>) -> (Programs, Cgroups) {
    (
        Programs::new(firewall.socket.get().ok()),
        Cgroups::new(process),
    )
}

impl Policy {
    /// The policy of the calling thread's network namespace.
    pub fn open(process: Option<u32>) -> io::Result<Self> {
        let groups = [
            &ROUTING_GROUPS[..],
            &[libc::RTNLGRP_TC, libc::RTNLGRP_IPV4_NETCONF],
        ];
        Ok(Self {
            generation: 0,
            process,
            routes: Routes::open()?,
            notices: Subscription::open(None, &groups.concat())?,
            interfaces: BTreeMap::new(),
            rejects_peers: [None; 2],
            protected: Err(Refusal::unreadable("it has not been asked for")),
            may_read: true,
            polled: None,
        })
    }

    /// The socket for ctnetlink.
    pub fn netfilter(&self) -> Result<&PrivateFd, Refusal> {
        let protected = self.protected.as_ref().map_err(Clone::clone)?;
        Ok(protected.firewall.socket.get()?)
    }

    /// Notices what has changed since the last call.
    pub fn refresh(&mut self) {
        let mut changed = self.notices.take_any();
        if changed {
            self.interfaces.clear();
            self.rejects_peers = [None; 2];
        }
        let polls = self.polled.is_none_or(|at| at.elapsed() >= POLL_INTERVAL);
        if polls {
            self.polled = Some(Instant::now());
        }
        match self.refresh_protected(polls) {
            Ok(found) => changed |= found,
            Err(error) => {
                changed |= self.protected.is_ok();
                self.may_read = error.kind() != io::ErrorKind::PermissionDenied;
                self.protected = Err(match self.may_read {
                    true => error.into(),
                    false => Refusal::unreadable("the process lacks CAP_NET_ADMIN"),
                });
            }
        }
        self.generation += u64::from(changed);
    }

    fn refresh_protected(&mut self, polls: bool) -> io::Result<bool> {
        let held = rustix::thread::capabilities(None)?;
        if !held.effective.contains(CapabilitySet::NET_ADMIN) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let is_new = self.protected.is_err();
        if is_new {
            self.protected = Ok(Protected {
                firewall: Firewall::open()?,
                ipsec: Ipsec::open()?,
                ipvs: Ipvs::new(),
                sockets: Sockets::open().ok(),
                has_security_module: security::checks_packets(),
                programs: None,
            });
        }
        let Ok(protected) = &mut self.protected else {
            return Ok(true);
        };
        let polled = (polls || is_new) && protected.poll()?;
        Ok(is_new | polled | protected.firewall.refresh()? | protected.ipsec.refresh()?)
    }

    /// Reads now what the first flow on this interface would wait for.
    pub fn read_ahead(&mut self, index: u32) {
        self.refresh();
        let _ = interface(&mut self.interfaces, &self.routes, index);
        if let Ok(Protected {
            programs, firewall, ..
        }) = &mut self.protected
        {
            let (_, cgroups) =
                programs.get_or_insert_with(|| open_programs(firewall, self.process));
            cgroups.read_ahead();
        }
    }

    /// The cgroup of the flow's socket, which never changes.
    pub fn cgroup_of(&self, request: &Request) -> Cgroup {
        let mut key = request.key;
        key.interface = request.interface;
        let find = || {
            self.protected
                .as_ref()
                .ok()?
                .sockets
                .as_ref()?
                .cgroup(&key, request.cookie)
        };
        find().map_or(Cgroup::OfProcess, Cgroup::Id)
    }

    /// Refuses a flow unless the kernel would carry all of its packets, unchanged, on that interface.
    pub fn judge(&mut self, request: &Request, cgroup: Cgroup) -> Result<Verdict, Refusal> {
        for _ in 0..TRIES {
            let verdict = self.judge_once(request, cgroup);
            // Rules are fetched as they are needed, and might be from two generations.
            let Ok(Protected { firewall, .. }) = &mut self.protected else {
                return verdict;
            };
            if !firewall.take_fetched() || !firewall.refresh()? {
                return verdict;
            }
            self.generation += 1;
        }
        Err(Refusal::unreadable("nftables keeps changing"))
    }

    fn judge_once(&mut self, request: &Request, cgroup: Cgroup) -> Result<Verdict, Refusal> {
        let interface = interface(&mut self.interfaces, &self.routes, request.interface);
        // The routes of a VRF's member are in another table, so they would seem to be missing.
        interface.iter().try_for_each(|it| it.check_master())?;
        check_routes(&self.routes, request)?;
        let interface = interface?;
        interface.judge(request)?;
        if request.is_labelled {
            let detail = "its packets carry security labels or other IP options";
            return Err(Refusal::new(Cause::Label, detail));
        }
        let protected = match &mut self.protected {
            Ok(protected) => protected,
            Err(_) if request.is_same_host() && !self.may_read => return Ok(Verdict::default()),
            Err(refusal) => return Err(refusal.clone()),
        };
        let Protected {
            firewall,
            ipsec,
            ipvs,
            ..
        } = protected;
        let devices = &interface.devices[..];
        let (mut is_cgroup_known, mut chooses_listeners) = (false, false);
        // Shared memory has no other need of bpf(2), which a seccomp filter may punish with death.
        if protected.programs.is_some() || !request.is_same_host() || seccomp::permits_bpf() {
            let (programs, cgroups) = protected
                .programs
                .get_or_insert_with(|| open_programs(firewall, self.process));
            is_cgroup_known = cgroups.judge(cgroup, request)?;
            programs.judge(devices, request)?;
            chooses_listeners = programs.chooses_listeners();
        }
        // For IPv4 the loopback device is exempt from IPsec (`disable_xfrm` and `disable_policy`).
        let is_looped = request.is_same_host() && request.interface == LOOPBACK_INDEX;
        if !is_looped || request.key.local.is_ipv6() {
            ipsec.judge(request)?;
        }
        ipvs.judge(request)?;
        let mut subject = Subject {
            request,
            routes: &self.routes,
            devices,
            entry: None,
        };
        if interface.takes_other_vlans(&self.routes, request) {
            let cause = match request.is_for_any_peer() {
                true => Cause::FirstPackets,
                false => Cause::Interface,
            };
            let detail =
                "the adapter cannot tell this interface's frames from those of its other VLANs";
            return Err(Refusal::new(cause, detail));
        }
        if request.is_for_any_peer() || !request.kernel_has_carried {
            let filters = [
                (
                    firewall.reach(subject)?.has_rules,
                    "the host has a firewall",
                ),
                (ipsec.has_policies(), "the host has IPsec policies"),
                (ipvs.has_services(), "the host has IPVS services"),
                (
                    interface.checks_sources(request),
                    "routing checks sources (rp_filter)",
                ),
                (
                    protected.has_security_module,
                    "SELinux or Smack judges them",
                ),
                (
                    chooses_listeners,
                    "an sk_lookup program chooses their socket",
                ),
                (
                    !is_cgroup_known,
                    "the kernel does not show this process the programs on its cgroup",
                ),
            ];
            return match filters.into_iter().find(|&(filters, _)| filters) {
                Some((_, why)) => Err(Refusal::new(
                    Cause::FirstPackets,
                    format!("the kernel carries each flow's first packets, since {why}"),
                )),
                None => self.check_listener(request).map(|()| Verdict::default()),
            };
        }
        if firewall.is_empty() {
            return Ok(Verdict::default());
        }
        if conntrack::is_loaded() {
            subject.entry = conntrack::find_entry(firewall.socket.get()?, &request.key)?;
        }
        let entry = subject.entry;
        entry.iter().try_for_each(|it| check_entry(it, request))?;
        let is_translated = entry.is_some_and(|entry| entry.is_translated());
        let mut is_volatile = match firewall.judge(subject) {
            // Some chains see other addresses than the socket's, so only the kernel can say what
            // they drop. The daemon, which alone pairs such ends, has it say so after each change.
            Err(refusal) if is_translated && refusal.cause == Cause::Firewall => false,
            judged => judged?,
        };
        // Multicast is looped back from the interface on which it came, unless it is for one socket of several.
        let group = Some(request.key.local.ip()).filter(|ip| ip.is_multicast());
        let ways = [
            group.map(|_| request.interface),
            group
                .is_none_or(|ip| ip.is_ipv4())
                .then_some(LOOPBACK_INDEX),
        ];
        for index in (ways.into_iter().flatten()).filter(|_| request.may_be_redelivered()) {
            let loopback = self::interface(&mut self.interfaces, &self.routes, index)?;
            is_volatile |= firewall.judge_redelivery(Subject {
                request,
                routes: &self.routes,
                devices: &loopback.devices,
                entry,
            })?;
        }
        Ok(Verdict { entry, is_volatile })
    }

    /// Refuses an ICMP error about an admitted flow, unless the host is sure to accept it.
    pub fn judge_icmp(&mut self, request: &Request, header: IcmpHeader) -> Result<(), Refusal> {
        let mut arriving = *request;
        arriving.key.remote.set_ip(header.source);
        let interface = interface(&mut self.interfaces, &self.routes, request.interface)?;
        if interface.checks_sources(request)
            && !self.routes.delivers(&arriving.key, request.interface)
        {
            return Err(Refusal::new(Cause::Route, "rp_filter refuses its sender"));
        }
        let Protected {
            firewall, ipsec, ..
        } = self.protected.as_mut().map_err(|it| it.clone())?;
        ipsec.judge_icmp(&arriving, header)?;
        if firewall.is_empty() {
            return Ok(());
        }
        let entry = match conntrack::is_loaded() {
            true => conntrack::find_entry(firewall.socket.get()?, &request.key)?,
            false => None,
        };
        let subject = Subject {
            request: &arriving,
            routes: &self.routes,
            devices: &interface.devices,
            entry,
        };
        firewall.judge_icmp(subject, header)
    }

    /// A listener on a ring answers a SYN without looking up the route to its sender.
    fn check_listener(&mut self, request: &Request) -> Result<(), Refusal> {
        if !request.is_for_any_peer() || request.key.transport != Transport::Tcp {
            return Ok(());
        }
        let local = request.key.local.ip();
        let rejects = match &mut self.rejects_peers[usize::from(local.is_ipv6())] {
            Some(known) => *known,
            unknown => *unknown.insert(self.routes.rejects_any(local)?),
        };
        let detail = "the kernel makes a listener's handshakes, since a route or a routing rule rejects some peers";
        match rejects {
            true => Err(Refusal::new(Cause::RejectRoute, detail)),
            false => Ok(()),
        }
    }

    /// What would keep some flows like `request`, which is for any peer, on the kernel.
    pub fn survey(&mut self, request: &Request) -> Result<Vec<Refusal>, Refusal> {
        let mut found = Vec::from_iter(self.judge(request, Cgroup::OfProcess).err());
        let interface = interface(&mut self.interfaces, &self.routes, request.interface)?;
        let Protected {
            firewall,
            ipsec,
            ipvs,
            ..
        } = self.protected.as_mut().map_err(|it| it.clone())?;
        let subject = Subject {
            request,
            routes: &self.routes,
            devices: &interface.devices,
            entry: Some(Entry::ESTABLISHED),
        };
        if ipsec.has_policies() {
            found.push(Refusal::new(Cause::Ipsec, "an IPsec policy selects it"));
        }
        found.extend(ipvs.has_services().then(Ipvs::refusal));
        if firewall.reach(subject)?.has_nat {
            found.push(translated());
        }
        found.extend(firewall.survey(subject));
        Ok(found)
    }
}

impl Protected {
    /// Reads again what the kernel announces no change of, and says whether it has changed.
    fn poll(&mut self) -> io::Result<bool> {
        let netfilter = self.firewall.socket.get().ok();
        let programs = (self.programs.as_mut())
            .is_some_and(|(programs, cgroups)| programs.poll(netfilter) | cgroups.poll());
        Ok(programs | self.firewall.poll()? | self.ipvs.poll()?)
    }
}

fn interface<'a>(
    known: &'a mut BTreeMap<u32, Interface>,
    routes: &Routes,
    index: u32,
) -> io::Result<&'a Interface> {
    use std::collections::btree_map::Entry::{Occupied, Vacant};
    Ok(match known.entry(index) {
        Occupied(interface) => interface.into_mut(),
        Vacant(place) => place.insert(Interface::read(routes, index)?),
    })
}

fn translated() -> Refusal {
    Refusal::new(Cause::Nat, "the host translates its addresses (NAT)")
}

fn check_entry(entry: &Entry, request: &Request) -> Result<(), Refusal> {
    // Shared memory has no addresses to translate.
    if entry.is_translated() && !request.is_same_host() {
        return Err(translated());
    }
    if entry.needs_its_packets() {
        let detail = "a conntrack helper or a SYN proxy has to see each of its packets";
        return Err(Refusal::new(Cause::PerPacketRule, detail));
    }
    Ok(())
}

/// Has the kernel route the flow's packets both ways, so that rules, blackholes and `rp_filter`
/// apply as they stand.
fn check_routes(routes: &Routes, request: &Request) -> Result<(), Refusal> {
    let key = &request.key;
    let refuse = |detail: String| Err(Refusal::new(Cause::Route, detail));
    let local = key.local.ip();
    // Looped-back packets are not routed again, and IPv6 has no check of a group's senders.
    let routes_inbound = request.direction.has_inbound()
        && !request.is_for_any_peer()
        && request.interface != LOOPBACK_INDEX
        && !(local.is_ipv6() && local.is_multicast());
    let is_delivered = routes_inbound && routes.delivers(key, request.interface);
    if !(is_delivered || local.is_multicast() || local.is_unspecified() || is_own(routes, request))
    {
        return refuse(format!("the host no longer has its address {local}"));
    }
    if request.is_for_any_peer() {
        return Ok(());
    }
    if request.direction.has_outbound() {
        match routes.route(key) {
            Ok(route) if request.is_same_host() && route.local => return Ok(()),
            Ok(route) if route.interface == request.interface && !route.encapsulated => {}
            Ok(_) => return refuse("its route has moved".into()),
            Err(error) => return refuse(format!("there is no route to its peer: {error}")),
        }
    }
    if routes_inbound && !is_delivered {
        return refuse(
            "routing refuses its peer's packets, as rp_filter or a routing rule does".into(),
        );
    }
    Ok(())
}

fn is_own(routes: &Routes, request: &Request) -> bool {
    let local = request.key.local;
    let mut key = RouteKey::new(request.key.transport, anywhere(local), local);
    if matches!(local.ip(), std::net::IpAddr::V6(ip) if ip.is_unicast_link_local()) {
        key.interface = request.key.interface;
        if key.interface == 0 {
            key.interface = request.interface;
        }
    }
    routes.route(&key).is_ok_and(|route| route.local)
}
