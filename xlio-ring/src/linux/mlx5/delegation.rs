//! Steering rules for a process that has dropped its privileges.
//!
//! Linux wants CAP_NET_RAW for making the queues and for each rule. So the process opens its ring
//! while it still may, and then passes each rule to a [`RuleDelegate`]. Behind that, a privileged
//! process decides whether the flow is the asker's, and makes the rule with a [`RuleMaker`].

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::{fmt, io};

use xlio_verbs::raw::{Packets, Receiver};
use xlio_verbs::topology::DevicePort;
use xlio_verbs::uverbs;

use super::target::{LinkHeader, Target};
use crate::linux::OpenError;
use crate::linux::interface::Interface;
use crate::linux::steering::is_shared;
use crate::{Flow, RuleDelegate, RuleRequest, Transport};

impl RuleRequest {
    pub(super) fn new(target: Target, tag: Option<u32>, queue_pair: u32) -> Self {
        let (transport, port) = match target.packets {
            Packets::Tcp(port) => (Transport::Tcp, port),
            Packets::Udp(port) => (Transport::Udp, port),
            Packets::Icmp => (Transport::Tcp, 0),
            _ => (Transport::Udp, 0),
        };
        let flow = Flow {
            transport,
            local: SocketAddr::new(target.local, port),
            remote: target.remote,
        };
        Self {
            flow,
            tag,
            queue_pair,
        }
    }

    fn target(&self) -> Target {
        match (self.flow.local.port(), self.flow.transport) {
            (0, Transport::Tcp) => Target::whole(&self.flow, Packets::Icmp),
            (0, Transport::Udp) => Target::whole(&self.flow, Packets::All),
            _ => Target::exactly(&self.flow),
        }
    }

    /// Whether steering `flow` calls for this rule. It never does for one that would take ICMP,
    /// multicast or broadcast from the kernel.
    pub fn is_needed_by(&self, flow: &Flow) -> bool {
        let target = self.target();
        if (target.local, self.flow.transport) != (flow.local.ip(), flow.transport) {
            return false;
        }
        let is_group = flow.transport == Transport::Udp && is_shared(target.local);
        match target.packets {
            Packets::Icmp => self.tag.is_none(),
            Packets::All => self.tag.is_none() && is_group,
            _ => target == Target::exactly(flow) && !is_group,
        }
    }
}

/// The asker's side of a rule.
pub(super) struct DelegatedRule {
    delegate: Arc<dyn RuleDelegate>,
    receiver: Receiver,
    request: RuleRequest,
    handle: u32,
}

fn command_descriptor(receiver: &Receiver) -> BorrowedFd<'_> {
    // SAFETY: the receiver keeps its device open.
    unsafe { BorrowedFd::borrow_raw(receiver.device().descriptors()[0]) }
}

impl DelegatedRule {
    pub(super) fn new(
        delegate: &Arc<dyn RuleDelegate>,
        receiver: &Receiver,
        request: RuleRequest,
    ) -> io::Result<Self> {
        Ok(Self {
            handle: delegate.create(command_descriptor(receiver), &request)?,
            delegate: delegate.clone(),
            receiver: receiver.clone(),
            request,
        })
    }
}

impl Drop for DelegatedRule {
    fn drop(&mut self) {
        // The rule outlives its maker, and would keep the flow from the kernel.
        if self.delegate.destroy(&self.request, self.handle).is_err() {
            let _ = uverbs::destroy_flow(command_descriptor(&self.receiver), self.handle);
        }
    }
}

/// Makes rules for another process's `mlx5` ring on one interface. Needs CAP_NET_RAW.
#[derive(Debug)]
pub struct RuleMaker {
    ports: Vec<DevicePort>,
    link: LinkHeader,
}

impl RuleMaker {
    /// Looks the interface up. It opens no device.
    pub fn new(ifindex: u32) -> Result<Self, OpenError> {
        let interface = Interface::find(ifindex)?;
        let topology = super::topology(&interface)?;
        Ok(Self {
            link: LinkHeader {
                mac: interface.address,
                vlan: topology.vlan,
            },
            ports: (topology
                .members
                .into_iter()
                .filter_map(|member| member.port))
            .collect(),
        })
    }

    /// Refuses a `device` that is not the interface's adapter. The caller decides, with
    /// [`RuleRequest::is_needed_by`], whether the asker may have the frames.
    pub fn create(&self, device: OwnedFd, request: &RuleRequest) -> io::Result<ForeignRule> {
        let port = (self
            .ports
            .iter()
            .find(|port| port.is_opened_by(device.as_fd())))
        .ok_or_else(|| io::Error::other("the descriptor is not the interface's adapter"))?;
        let rule = request.target().rule(self.link, request.tag);
        let handle = uverbs::create_flow(device.as_fd(), request.queue_pair, port.number, &rule)?;
        Ok(ForeignRule { device, handle })
    }
}

/// The maker's side of a rule. Dropping it removes the rule.
pub struct ForeignRule {
    device: OwnedFd,
    handle: u32,
}

impl ForeignRule {
    /// The kernel's name for it, among the objects of the asker's device.
    pub fn handle(&self) -> u32 {
        self.handle
    }
}

impl Drop for ForeignRule {
    fn drop(&mut self) {
        let _ = uverbs::destroy_flow(self.device.as_fd(), self.handle);
    }
}

impl fmt::Debug for ForeignRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ForeignRule").field(&self.handle).finish()
    }
}

#[test]
fn a_flow_entitles_to_its_own_rules_and_to_no_others() {
    let flow = |transport, local: &str, remote: Option<&str>| Flow {
        transport,
        local: local.parse().unwrap(),
        remote: remote.map(|remote| remote.parse().unwrap()),
    };
    let connection = flow(Transport::Tcp, "[fd00::1]:80", Some("[fd00::2]:4000"));
    let datagrams = flow(Transport::Udp, "[fd00::1]:53", None);
    let group = flow(Transport::Udp, "[ff05::7]:53", None);
    // The request, and whether each of the three flows entitles to copying and to taking.
    for (asked, expected) in [
        (connection, [(true, true), (false, false), (false, false)]),
        (datagrams, [(false, false), (true, true), (false, false)]),
        (group, [(false, false); 3]),
        (
            flow(Transport::Tcp, "[fd00::1]:80", None),
            [(false, false); 3],
        ),
        (
            flow(Transport::Tcp, "[fd00::1]:0", None),
            [(true, false), (false, false), (false, false)],
        ),
        (
            flow(Transport::Udp, "[fd00::1]:0", None),
            [(false, false); 3],
        ),
        (
            flow(Transport::Udp, "[ff05::7]:0", None),
            [(false, false), (false, false), (true, false)],
        ),
    ] {
        let request = |tag| RuleRequest {
            flow: asked,
            tag,
            queue_pair: 0,
        };
        let found = [connection, datagrams, group].map(|own| {
            (
                request(None).is_needed_by(&own),
                request(Some(1)).is_needed_by(&own),
            )
        });
        assert_eq!(found, expected, "{asked:?}");
    }
}
