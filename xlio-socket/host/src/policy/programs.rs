//! BPF programs that see a network namespace's packets: on an interface's tcx hooks, on
//! netfilter's hooks, and on the lookup of sockets.
//!
//! We cannot know what one does, so its flows stay where it sees them. The kernel announces no
//! attachment, so these are polled.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use netlink_packet_core::NLM_F_DUMP;
use xlio_ring::Transport;

use super::bpf::{self, Attachment, NetfilterHook};
use super::links::Interface;
use super::{Cause, Refusal, Request};
use crate::netlink::{self, be32, find};
use crate::{Device, PrivateFd};

/// The program with which a `packet` ring drops the kernel's copy of its own flows.
const STEERING_PROGRAM: &str = "xlio_steering";

// From linux/netfilter/nfnetlink_hook.h.
const GET_HOOKS: u16 = 12 << 8;
const HOOK_NUMBER: u16 = 1;
const HOOK_OWNER: u16 = 6;
const OWNER_TYPE: u16 = 2;
const OWNER_IS_BPF: u32 = 2;

const INBOUND_HOOKS: [i32; 2] = [libc::NF_INET_PRE_ROUTING, libc::NF_INET_LOCAL_IN];
const OUTBOUND_HOOKS: [i32; 2] = [libc::NF_INET_LOCAL_OUT, libc::NF_INET_POST_ROUTING];

/// Whether an interface has tcx programs that are not a ring's.
#[derive(Clone, Copy, PartialEq)]
struct Tcx {
    ingress: bool,
    egress: bool,
}

pub(super) struct Programs {
    namespace: Option<PrivateFd>,
    /// False once the kernel has turned out to lack nfnetlink_hook, since each question starts modprobe.
    lists_hooks: bool,
    on_netfilter: Vec<NetfilterHook>,
    on_lookup: bool,
    /// For each device that a flow has used.
    on_devices: BTreeMap<u32, Tcx>,
}

impl Programs {
    pub fn new(netfilter: Option<&PrivateFd>) -> Self {
        let namespace = File::open("/proc/thread-self/ns/net").and_then(PrivateFd::copy_of);
        let mut programs = Self {
            namespace: namespace.ok(),
            lists_hooks: true,
            on_netfilter: Vec::new(),
            on_lookup: false,
            on_devices: BTreeMap::new(),
        };
        programs.poll(netfilter);
        programs
    }

    /// Says whether anything has changed.
    pub fn poll(&mut self, netfilter: Option<&PrivateFd>) -> bool {
        let on_netfilter =
            (self.read_netfilter(netfilter)).unwrap_or_else(|_| self.on_netfilter.clone());
        let on_lookup = self.namespace.as_ref().is_some_and(|namespace| {
            let ids = bpf::attached(namespace.as_fd().as_raw_fd() as u32, Attachment::SkLookup);
            ids.is_ok_and(|ids| !ids.is_empty())
        });
        let mut changed = on_netfilter != self.on_netfilter || on_lookup != self.on_lookup;
        (self.on_netfilter, self.on_lookup) = (on_netfilter, on_lookup);
        for (&index, known) in &mut self.on_devices {
            let found = read_device(index);
            changed |= std::mem::replace(known, found) != found;
        }
        changed
    }

    fn read_netfilter(&mut self, socket: Option<&PrivateFd>) -> io::Result<Vec<NetfilterHook>> {
        if let Some(socket) = socket.filter(|_| self.lists_hooks) {
            match list_hooks(socket) {
                Ok(hooks) => return Ok(hooks),
                // That is nfnetlink's answer for a subsystem that it lacks.
                Err(error) => self.lists_hooks = error.raw_os_error() != Some(libc::EINVAL),
            }
        }
        // A link does not say which namespace it is in, so all of the host's count.
        bpf::netfilter_links()
    }

    /// Whether a program chooses the socket for a SYN.
    pub fn chooses_listeners(&self) -> bool {
        self.on_lookup
    }

    pub fn judge(&mut self, devices: &[Device], request: &Request) -> Result<(), Refusal> {
        let per_packet = |what| {
            let detail = format!("{what} has to see each of its packets");
            Err(Refusal::new(Cause::PerPacketRule, detail))
        };
        let family = netlink::family(request.key.local.ip());
        for inbound in request.direction.inbound_and_outbound() {
            if inbound && self.on_lookup && request.key.transport == Transport::Udp {
                return per_packet("an sk_lookup program");
            }
            let (side, hooks) = match inbound {
                true => ("ingress", INBOUND_HOOKS),
                false => ("egress", OUTBOUND_HOOKS),
            };
            let is_met = |it: &NetfilterHook| it.family == family && hooks.contains(&it.number);
            if self.on_netfilter.iter().any(is_met) {
                return per_packet("a BPF program on a netfilter hook");
            }
            for device in devices {
                let tcx = self.on_devices.entry(device.index);
                let tcx = tcx.or_insert_with(|| read_device(device.index));
                if if inbound { tcx.ingress } else { tcx.egress } {
                    let what = format!("an {side} tcx program on {}", device.name);
                    return Err(Interface::must_see(&what));
                }
            }
        }
        Ok(())
    }
}

/// This namespace's hooks that have BPF programs, as `nft list hooks` finds them.
fn list_hooks(socket: &PrivateFd) -> io::Result<Vec<NetfilterHook>> {
    let mut found = Vec::new();
    for family in [libc::AF_INET as u8, libc::AF_INET6 as u8] {
        for number in INBOUND_HOOKS.into_iter().chain(OUTBOUND_HOOKS) {
            netlink::Request::new(GET_HOOKS, NLM_F_DUMP, &[family, 0, 0, 0])
                .with(HOOK_NUMBER, &number.to_be())
                .ask(socket, |body| {
                    let owner = body.get(4..).and_then(|rest| find(rest, HOOK_OWNER));
                    if owner.and_then(|owner| be32(owner, OWNER_TYPE)) == Some(OWNER_IS_BPF) {
                        found.push(NetfilterHook { family, number });
                    }
                })?;
        }
    }
    Ok(found)
}

fn read_device(index: u32) -> Tcx {
    // In a user namespace nobody may ask, and only the host's owner could have attached one.
    let [ingress, egress] = [Attachment::TcxIngress, Attachment::TcxEgress]
        .map(|attachment| bpf::attached(index, attachment).unwrap_or_default());
    let is_foreign = |&id: &u32| match bpf::describe(id) {
        Ok(program) => program.name != STEERING_PROGRAM,
        Err(error) if error.kind() == io::ErrorKind::NotFound => false,
        // Without CAP_SYS_ADMIN we learn no names, but each of our programs has a packet socket.
        Err(_) => ingress.len() > crate::link::packet_sockets(index),
    };
    Tcx {
        ingress: ingress.iter().any(is_foreign),
        egress: !egress.is_empty(),
    }
}
