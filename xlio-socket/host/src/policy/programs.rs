//! BPF programs that see packets: on an interface's tcx hooks, and on the process's cgroup.
//!
//! We cannot know what one does, so its flows stay where it sees them. The kernel announces no
//! attachment, so these are polled.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use xlio_ring::Transport;

use super::bpf::{self, Attachment};
use super::links::{Device, Interface};
use super::proc_file::ProcFile;
use super::{Cause, Refusal, Request};
use crate::PrivateFd;

/// Where the unified hierarchy is mounted beside version 1, and alone.
const CGROUP_ROOTS: [&str; 2] = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"];
const CGROUP2_MAGIC: u64 = 0x6367_7270;
const PROGRAM_TYPE_CGROUP_SKB: u32 = 8;
/// The program with which a `packet` ring drops the kernel's copy of its own flows.
const STEERING_PROGRAM: &str = "xlio_steering";

#[derive(Clone, Copy, Default, PartialEq)]
enum Presence {
    #[default]
    None,
    Some,
    /// The process may not ask, or its cgroup is not mounted.
    Unknown,
}

pub(super) struct Programs {
    membership: ProcFile,
    /// The cgroup's path, and its directory if that can be found.
    cgroup: Option<(String, Option<PrivateFd>)>,
    /// On the cgroup: inbound, and outbound.
    on_cgroup: [Presence; 2],
    /// Whether the cgroup has programs that rewrite datagrams' addresses, once a UDP flow has asked.
    rewrites_datagrams: Option<bool>,
    /// For each device that a flow has used, whether others have a program there: inbound, and outbound.
    on_devices: BTreeMap<u32, [bool; 2]>,
    /// Whether each program on the host is one for cgroups' packets.
    kinds: BTreeMap<u32, bool>,
}

impl Programs {
    /// For the sockets of the process with this id, or of our own.
    pub fn new(process: Option<u32>) -> Self {
        let process = process.map_or("self".into(), |id| id.to_string());
        let mut programs = Self {
            membership: ProcFile::new(format!("/proc/{process}/cgroup")),
            cgroup: None,
            on_cgroup: Default::default(),
            rewrites_datagrams: None,
            on_devices: BTreeMap::new(),
            kinds: BTreeMap::new(),
        };
        programs.poll();
        programs
    }

    /// Says whether anything has changed.
    pub fn poll(&mut self) -> bool {
        let before = (
            self.on_cgroup,
            self.rewrites_datagrams,
            self.on_devices.clone(),
        );
        self.on_cgroup = self.read_cgroup().unwrap_or([Presence::Unknown; 2]);
        (self.on_devices.iter_mut()).for_each(|(&index, found)| *found = read_device(index));
        self.rewrites_datagrams = self
            .rewrites_datagrams
            .map(|_| self.has_datagram_programs());
        before
            != (
                self.on_cgroup,
                self.rewrites_datagrams,
                self.on_devices.clone(),
            )
    }

    fn read_cgroup(&mut self) -> io::Result<[Presence; 2]> {
        let membership = self.membership.read()?;
        // The line is missing until somebody mounts the hierarchy.
        let Some(path) = membership.lines().find_map(|line| line.strip_prefix("0::")) else {
            return Ok(Default::default());
        };
        if self.cgroup.as_ref().is_none_or(|(known, _)| known != path) {
            self.cgroup = Some((path.into(), open_cgroup(path)));
        }
        let Some((_, Some(directory))) = &self.cgroup else {
            // `ip netns exec` hides the mount. The answer is still clear if no cgroup has such a program.
            let exists = self.has_any_cgroup_program()?;
            return Ok([if exists {
                Presence::Unknown
            } else {
                Presence::None
            }; 2]);
        };
        let presence = |attachment| {
            let ids = bpf::attached(directory.as_fd().as_raw_fd() as u32, attachment)?;
            io::Result::Ok(if ids.is_empty() {
                Presence::None
            } else {
                Presence::Some
            })
        };
        Ok([
            presence(Attachment::CgroupIngress)?,
            presence(Attachment::CgroupEgress)?,
        ])
    }

    fn has_datagram_programs(&self) -> bool {
        use Attachment::{Udp4Recvmsg, Udp4Sendmsg, Udp6Recvmsg, Udp6Sendmsg};
        let Some((_, Some(directory))) = &self.cgroup else {
            return false;
        };
        let target = directory.as_fd().as_raw_fd() as u32;
        [Udp4Sendmsg, Udp6Sendmsg, Udp4Recvmsg, Udp6Recvmsg]
            .into_iter()
            .any(|attachment| bpf::attached(target, attachment).is_ok_and(|ids| !ids.is_empty()))
    }

    fn has_any_cgroup_program(&mut self) -> io::Result<bool> {
        let is_for_cgroups = |id| {
            let known = self.kinds.get(&id).copied();
            let read = || bpf::describe(id).is_ok_and(|it| it.kind == PROGRAM_TYPE_CGROUP_SKB);
            (id, known.unwrap_or_else(read))
        };
        self.kinds = bpf::loaded()?.into_iter().map(is_for_cgroups).collect();
        Ok(self.kinds.values().any(|&is_for_cgroups| is_for_cgroups))
    }

    /// Whether the cgroup may have programs that we cannot see.
    pub fn is_cgroup_hidden(&self) -> bool {
        self.on_cgroup.contains(&Presence::Unknown)
    }

    pub fn judge(&mut self, devices: &[Device], request: &Request) -> Result<(), Refusal> {
        if request.key.transport == Transport::Udp {
            let rewrites = self
                .rewrites_datagrams
                .unwrap_or_else(|| self.has_datagram_programs());
            self.rewrites_datagrams = Some(rewrites);
            if rewrites {
                let detail = "a sendmsg or recvmsg program on the process's cgroup may rewrite its addresses";
                return Err(Refusal::new(Cause::Cgroup, detail));
            }
        }
        for inbound in request.direction.inbound_and_outbound() {
            let (side, name) = if inbound {
                (0, "ingress")
            } else {
                (1, "egress")
            };
            if self.on_cgroup[side] == Presence::Some {
                return Err(Refusal::new(
                    Cause::Cgroup,
                    format!(
                        "an {name} program on the process's cgroup has to see each of its packets, as with systemd's IPAddressDeny= and IPAccounting="
                    ),
                ));
            }
            for device in devices {
                let found = self.on_devices.entry(device.index);
                if found.or_insert_with(|| read_device(device.index))[side] {
                    let what = format!("an {name} tcx program on {}", device.name);
                    return Err(Interface::must_see(&what));
                }
            }
        }
        Ok(())
    }
}

fn open_cgroup(path: &str) -> Option<PrivateFd> {
    let is_mounted = |root: &&str| {
        rustix::fs::statfs(*root).is_ok_and(|found| found.f_type.try_into() == Ok(CGROUP2_MAGIC))
    };
    let root = CGROUP_ROOTS.into_iter().find(is_mounted)?;
    PrivateFd::copy_of(File::open(format!("{root}{path}")).ok()?).ok()
}

/// Whether an interface has tcx programs that are not a ring's: inbound, and outbound.
fn read_device(index: u32) -> [bool; 2] {
    // In a user namespace nobody may ask, and only the host's owner could have attached one.
    let [ingress, egress] = [Attachment::TcxIngress, Attachment::TcxEgress]
        .map(|attachment| bpf::attached(index, attachment).unwrap_or_default());
    let mut is_foreign = false;
    for &id in &ingress {
        match bpf::describe(id) {
            Ok(program) => is_foreign |= program.name != STEERING_PROGRAM,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            // Without CAP_SYS_ADMIN we learn no names, but each of our programs has a packet socket.
            Err(_) => return [ingress.len() > packet_sockets(index), !egress.is_empty()],
        }
    }
    [is_foreign, !egress.is_empty()]
}

/// The sockets that receive all protocols from an interface, or that are yet to be bound.
fn packet_sockets(index: u32) -> usize {
    let table = std::fs::read_to_string("/proc/thread-self/net/packet").unwrap_or_default();
    let is_counted = |line: &&str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, _, _, "0003", interface, ..] => interface.parse() == Ok(index),
        [_, _, _, "0000", "0", ..] => true,
        _ => false,
    };
    table.lines().filter(is_counted).count()
}
