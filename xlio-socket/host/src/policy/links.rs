//! An interface and the devices below it, with their queueing disciplines and tc filters.

use std::io;
use std::sync::Mutex;

use netlink_packet_core::NLM_F_DUMP;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Carrier, Cause, Refusal};
use crate::netlink::{Request, find, read, text};
use crate::sync::lock;
use crate::{Device, Routes};

/// Devices that one interface may rest on, such as a bridge's ports.
const MAX_DEVICES: usize = 1024;

// From linux/netconf.h, linux/fib_rules.h and linux/pkt_sched.h.
const NETCONFA_IFINDEX: u16 = 1;
const NETCONFA_RP_FILTER: u16 = 3;
const NETCONFA_IFINDEX_ALL: i32 = -1;
const FRA_PRIORITY: u16 = 6;
const TCA_FQ_FLOW_MAX_RATE: u16 = 7;
/// The parents of the filters on the ingress and clsact disciplines.
const INGRESS_FILTERS: u32 = 0xffff_fff2;
const EGRESS_FILTERS: u32 = 0xffff_fff3;

/// Disciplines that send each packet as soon as the device can take it, whatever its priority.
const PLAIN: [&str; 10] = [
    "noqueue", "noop", "mq", "pfifo", "bfifo", "fq_codel", "codel", "pie", "fq_pie", "sfq",
];
/// The same, but with three bands that [`DEFAULT_BAND`] chooses from.
const BANDED: [&str; 2] = ["pfifo_fast", "fq"];
/// The priorities, as bits, that Linux's default `priomap` puts in the same band as 0.
const DEFAULT_BAND: u16 = 0xff11;
/// The same, but with a map of priorities of their own.
const PRIORITISED: [&str; 3] = ["prio", "mqprio", "multiq"];

/// `struct tcmsg`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct TcHeader {
    family: u32,
    index: u32,
    handle: u32,
    parent: u32,
    info: u32,
}

/// What lies between a socket and the wire on one interface.
pub(super) struct Interface {
    /// The interface itself comes first.
    pub devices: Vec<Device>,
    /// What has to see every arriving packet, and every leaving one.
    ingress: Option<String>,
    egress: Option<String>,
    /// What sorts packets by priority, and the priorities, as bits, that it treats like 0.
    prioritiser: Option<(String, u16)>,
    /// Whether routing can refuse an arriving packet for its source: IPv4, and IPv6.
    checks_sources: [bool; 2],
}

impl Interface {
    pub fn read(routes: &Routes, index: u32) -> io::Result<Self> {
        let rp_filter = rp_filter(routes, NETCONFA_IFINDEX_ALL) || rp_filter(routes, index as i32);
        let mut interface = Self {
            devices: devices(routes, index)?,
            ingress: None,
            egress: None,
            prioritiser: None,
            checks_sources: [
                rp_filter || has_early_rules(routes, libc::AF_INET),
                has_early_rules(routes, libc::AF_INET6),
            ],
        };
        interface.read_traffic_control(routes)?;
        Ok(interface)
    }

    fn read_traffic_control(&mut self, routes: &Routes) -> io::Result<()> {
        if let Some(vlan) = self.devices.iter().find(|device| device.maps_priorities) {
            self.prioritiser = Some((format!("the egress QoS map of {}", vlan.name), 1));
        }
        let mut disciplines = Vec::new();
        Request::new(libc::RTM_GETQDISC, NLM_F_DUMP, &TcHeader::new_zeroed()).ask(
            routes,
            |body| {
                if let Ok((header, attributes)) = TcHeader::read_from_prefix(body)
                    && let Some(device) = self.devices.iter().find(|it| it.index == header.index)
                {
                    let kind = text(attributes, libc::TCA_KIND).unwrap_or_default();
                    let options = find(attributes, libc::TCA_OPTIONS).unwrap_or_default();
                    let limits_rate = kind == "fq"
                        && find(options, TCA_FQ_FLOW_MAX_RATE).and_then(read) != Some(u32::MAX);
                    disciplines.push((device.clone(), header.handle, kind, limits_rate));
                }
            },
        )?;
        for (device, handle, kind, limits_rate) in disciplines {
            let name = format!("the queueing discipline {kind} on {}", device.name);
            let filter = |parent, side: &str| {
                let found = has_filters(routes, device.index, parent)?;
                io::Result::Ok(found.then(|| format!("an {side} tc filter on {}", device.name)))
            };
            let (ingress, egress) = match kind.as_str() {
                "ingress" => (filter(INGRESS_FILTERS, "ingress")?, None),
                "clsact" => (
                    filter(INGRESS_FILTERS, "ingress")?,
                    filter(EGRESS_FILTERS, "egress")?,
                ),
                kind if limits_rate
                    || ![&PLAIN[..], &BANDED, &PRIORITISED].concat().contains(&kind) =>
                {
                    (None, Some(name.clone()))
                }
                // A default discipline has no handle, so no filter can name it.
                _ if handle == 0 => (None, None),
                _ => (None, filter(handle, "egress")?),
            };
            self.ingress = self.ingress.take().or(ingress);
            self.egress = self.egress.take().or(egress);
            if PRIORITISED.contains(&kind.as_str()) {
                self.prioritiser = Some((name, 1));
            } else if BANDED.contains(&kind.as_str()) {
                self.prioritiser.get_or_insert((name, DEFAULT_BAND));
            }
        }
        Ok(())
    }

    pub fn checks_sources(&self, request: &super::Request) -> bool {
        request.direction.has_inbound()
            && self.checks_sources[usize::from(request.key.local.is_ipv6())]
    }

    /// A rule on NVIDIA's adapter can name an 802.1Q VLAN, but not an 802.1ad one, nor the lack of a
    /// VLAN. It would take other VLANs' packets for the same address from the kernel, unless it is
    /// for one peer that lies on this interface.
    pub fn takes_other_vlans(&self, routes: &Routes, request: &super::Request) -> bool {
        let device = &self.devices[0];
        let is_on_it = |vlan: &Device| self.devices.iter().any(|it| vlan.parent == Some(it.index));
        let is_peer_here = || {
            routes
                .route(&request.key)
                .is_ok_and(|route| route.interface == device.index)
        };
        // A flow that also leaves here has had its route checked. Groups are only copied.
        (request.is_for_any_peer() || !request.direction.has_outbound())
            && !request.key.local.ip().is_multicast()
            && request.direction.has_inbound()
            && request.carrier == Carrier::RingOrAdapter
            && !device.is_customer_vlan
            && xlio_ring::AnyRing::mlx5_interfaces().contains(&device.name)
            && (request.is_for_any_peer() || !is_peer_here())
            && routes
                .vlans()
                .map_or(true, |vlans| vlans.iter().any(is_on_it))
    }

    pub fn check_master(&self) -> Result<(), Refusal> {
        let device = &self.devices[0];
        device.master.map_or(Ok(()), |_| {
            let detail = format!("{} belongs to a bridge, a bond or a VRF", device.name);
            Err(Refusal::new(Cause::Interface, detail))
        })
    }

    pub fn judge(&self, request: &super::Request) -> Result<(), Refusal> {
        let (device, direction) = (&self.devices[0], request.direction);
        let xdp = (self.devices.iter())
            .find(|device| device.has_xdp && request.carrier == Carrier::RingOrAdapter)
            .filter(|_| xlio_ring::AnyRing::mlx5_interfaces().contains(&device.name))
            .map(|device| format!("the XDP program on {}", device.name));
        let ingress = self
            .ingress
            .clone()
            .or(xdp)
            .filter(|_| direction.has_inbound());
        if let Some(what) = ingress.or(self.egress.clone().filter(|_| direction.has_outbound())) {
            return Err(Self::must_see(&what));
        }
        if !direction.has_outbound() {
            return Ok(());
        }
        let option = |detail| Err(Refusal::new(Cause::SocketOption, detail));
        let is_ordinary =
            |ordinary: u16| ordinary.checked_shr(request.priority).unwrap_or(0) & 1 != 0;
        match &self.prioritiser {
            Some((name, ordinary)) if !is_ordinary(*ordinary) => option(format!(
                "it has a priority (SO_PRIORITY or IP_TOS), which {name} acts on"
            )),
            // A tunnel routes by it again, and a bridge has chains of its own.
            _ if request.key.mark != 0
                && !["", "veth", "vlan", "bond"].contains(&&*device.kind) =>
            {
                option(format!("it has SO_MARK, which {} passes on", device.name))
            }
            _ => Ok(()),
        }
    }

    pub fn must_see(what: &str) -> Refusal {
        let detail = format!("{what} has to see each of its packets");
        Refusal::new(Cause::TrafficControl, detail)
    }
}

/// Refuses a container's flow if the other end of its veth, in the namespace of `outside`, has a
/// shaper or a tc filter.
pub fn check_far_side(
    inside: &Routes,
    outside: &Mutex<Routes>,
    request: &super::Request,
) -> Result<(), Refusal> {
    let device = inside.device_at(request.interface)?;
    let Some(peer) = device.first().and_then(|device| device.peer) else {
        return Ok(());
    };
    match Interface::read(&lock(outside), peer) {
        Ok(far) if far.devices[0].peer == Some(request.interface) => far.judge(request),
        // It lies in some other namespace.
        _ => Ok(()),
    }
}

/// A device and all that lie below it.
fn devices(routes: &Routes, index: u32) -> io::Result<Vec<Device>> {
    let mut devices = routes.device_at(index)?;
    let mut next = 0;
    while let Some(device) = devices.get(next) {
        let mut lower = device
            .parent
            .map_or(Ok(Vec::new()), |index| routes.device_at(index))?;
        if ["bond", "team", "bridge"].contains(&device.kind.as_str()) {
            lower.extend(routes.members(device.index)?);
        }
        lower.retain(|lower| devices.iter().all(|known| known.index != lower.index));
        devices.extend(lower);
        next += 1;
    }
    match devices.len() {
        1..=MAX_DEVICES => Ok(devices),
        _ => Err(io::Error::other(format!(
            "its interface rests on over {MAX_DEVICES} devices"
        ))),
    }
}

fn has_filters(routes: &Routes, index: u32, parent: u32) -> io::Result<bool> {
    let header = TcHeader {
        index,
        parent,
        ..TcHeader::new_zeroed()
    };
    let mut found = false;
    Request::new(libc::RTM_GETTFILTER, NLM_F_DUMP, &header).ask(routes, |_| found = true)?;
    Ok(found)
}

fn rp_filter(routes: &Routes, index: i32) -> bool {
    let mut is_on = false;
    // The only failure is that the device has no IPv4.
    let _ = Request::new(libc::RTM_GETNETCONF, 0, &[libc::AF_INET as u8, 0, 0, 0])
        .with(NETCONFA_IFINDEX, &index)
        .ask(routes, |body| {
            let mode = body
                .get(4..)
                .and_then(|rest| find(rest, NETCONFA_RP_FILTER));
            is_on = mode.and_then(read) != Some(0u32);
        });
    is_on
}

/// Whether a routing rule comes before the default one that looks the host's own addresses up.
fn has_early_rules(routes: &Routes, family: i32) -> bool {
    /// The length of `struct fib_rule_hdr`, whose fifth byte is the table.
    const HEADER: usize = 12;
    let (mut header, mut is_first_default) = ([0; HEADER], None);
    header[0] = family as u8;
    // The only failure is that the kernel has no routing rules.
    let _ = Request::new(libc::RTM_GETRULE, NLM_F_DUMP, &header).ask(routes, |body| {
        if let Some((header, rule)) = body.split_first_chunk::<HEADER>() {
            let is_default =
                header[4] == libc::RT_TABLE_LOCAL && find(rule, FRA_PRIORITY).is_none();
            is_first_default.get_or_insert(is_default);
        }
    });
    is_first_default == Some(false)
}
