//! The host's firewall: nftables, iptables-nft and legacy iptables.
//!
//! The kernel judges a flow's first packets, but that says nothing of a rate limit, of a rule on
//! packet lengths, or of rules that are added later. So the rules are also read into one form
//! ([`rule`]) and evaluated for all of a flow's packets at once ([`evaluate`]), knowing only what
//! those packets have in common ([`packet`]). Whatever is not understood counts against the flow.

mod evaluate;
mod expressions;
mod ipset;
mod iptables;
mod nftables;
mod packet;
mod rule;
mod value;
mod xtables;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use rustix::net::netlink;
use xlio_netstack::IcmpHeader;

use super::conntrack::Entry;
use super::{Cause, Refusal, Request};
use crate::inject::{ACK, FIN, RST};
use crate::netlink::{OptionalSocket, protocol};
use crate::{Device, Routes};
use evaluate::{Evaluation, Findings};
use ipset::Ipsets;
use iptables::{Iptables, Ruleset};
use nftables::Nftables;
use packet::{IPV6_FRAGMENT, IPV6_SKIPPED, Packet, Tracking};
use rule::{BaseChain, ChainId, Rule, ct, family};

const PSH: u8 = 0x08;
/// The flags of the segments that follow a handshake. Urgent data sends a connection to the kernel.
const TCP_FLAGS: [u8; 6] = [ACK, ACK | PSH, ACK | FIN, ACK | PSH | FIN, ACK | RST, RST];

pub(super) struct Firewall {
    /// For all of netfilter, connection tracking included.
    pub socket: OptionalSocket,
    /// nftables' generation. It is `Some(None)` in a kernel without nftables.
    generation: Option<Option<u32>>,
    nftables: Nftables,
    nft_base_chains: Vec<BaseChain>,
    nft_chains: BTreeMap<ChainId, Arc<[Rule]>>,
    has_nft_tables: bool,
    /// Whether anything has been fetched from nftables since [`Self::take_fetched`].
    fetched: bool,
    iptables: [Iptables; 2],
    legacy: Ruleset,
    ipsets: Ipsets,
    /// Those of both kinds, in the order in which a packet meets them.
    base_chains: Arc<[BaseChain]>,
}

/// A flow, and what the host knows of it.
#[derive(Clone, Copy)]
pub(super) struct Subject<'a> {
    pub request: &'a Request,
    pub routes: &'a Routes,
    /// Its interface, and then those below that.
    pub devices: &'a [Device],
    pub entry: Option<Entry>,
}

impl Firewall {
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            socket: OptionalSocket::open(netlink::NETFILTER, "nfnetlink")?,
            generation: None,
            nftables: Nftables::default(),
            nft_base_chains: Vec::new(),
            nft_chains: BTreeMap::new(),
            has_nft_tables: false,
            fetched: false,
            iptables: Iptables::both(),
            legacy: Ruleset::default(),
            ipsets: Ipsets::default(),
            base_chains: Arc::default(),
        })
    }

    /// Says whether nftables has changed. It costs one netlink exchange if not.
    pub fn refresh(&mut self) -> io::Result<bool> {
        // Each question to a kernel without nftables would start modprobe.
        if self.generation == Some(None) && std::fs::metadata("/sys/module/nf_tables").is_err() {
            return Ok(false);
        }
        self.socket.poll()?;
        // nftables cannot be there without nfnetlink.
        let generation = self.socket.get().map_or(Ok(None), nftables::generation)?;
        if self.generation == Some(generation) {
            return Ok(false);
        }
        (self.nft_base_chains, self.has_nft_tables) = match generation {
            Some(_) => nftables::base_chains(self.socket.get()?)?,
            None => Default::default(),
        };
        self.generation = Some(generation);
        self.nftables = Nftables::default();
        self.nft_chains.clear();
        self.sort_base_chains();
        Ok(true)
    }

    /// Says whether legacy iptables has changed.
    pub fn poll(&mut self) -> io::Result<bool> {
        self.ipsets = Ipsets::default();
        let mut legacy = Ruleset::default();
        (self.iptables.iter_mut()).try_for_each(|tables| tables.read_into(&mut legacy))?;
        let changed = legacy != self.legacy;
        if changed {
            self.legacy = legacy;
            self.sort_base_chains();
        }
        Ok(changed)
    }

    fn sort_base_chains(&mut self) {
        let mut all = [&self.nft_base_chains[..], &self.legacy.base_chains].concat();
        all.sort_by_key(|chain| (chain.hook, chain.priority));
        self.base_chains = all.into();
    }

    /// Whether there are no tables, so that nothing can have turned connection tracking on.
    pub fn is_empty(&self) -> bool {
        !self.has_nft_tables && self.legacy.chains.is_empty()
    }

    /// Whether the last answers came from the kernel, where the generation may have moved on.
    pub fn take_fetched(&mut self) -> bool {
        std::mem::take(&mut self.fetched)
    }

    fn rules(&mut self, id: &ChainId) -> io::Result<Arc<[Rule]>> {
        if let Some(rules) = (self.legacy.chains.get(id)).or_else(|| self.nft_chains.get(id)) {
            return Ok(rules.clone());
        }
        self.fetched = true;
        let rules: Arc<[Rule]> = nftables::rules(self.socket.get()?, id)?.into();
        self.nft_chains.insert(id.clone(), rules.clone());
        Ok(rules)
    }

    /// The chains that can do anything to a flow in one direction, each with the device that it is on.
    fn chains_for<'a>(
        &mut self,
        subject: Subject<'a>,
        inbound: bool,
    ) -> io::Result<Vec<(BaseChain, &'a Device)>> {
        let other_family = match subject.request.key.local.is_ipv6() {
            true => family::IPV4,
            false => family::IPV6,
        };
        let mut found = Vec::new();
        for chain in self.base_chains.clone().iter() {
            if chain.hook.is_inbound() != inbound
                || chain.id.table.family == other_family
                || !chain.drops && self.rules(&chain.id)?.is_empty()
            {
                continue;
            }
            let is_on = |device: &&Device| match chain.hook.is_per_device() {
                true => chain.devices.iter().any(|name| device.is_named(name)),
                false => device.index == subject.request.interface,
            };
            let devices = subject.devices.iter().filter(is_on);
            found.extend(devices.map(|device| (chain.clone(), device)));
        }
        Ok(found)
    }

    /// Whether any rule could touch the flow, and whether any could translate it.
    pub fn reach(&mut self, subject: Subject<'_>) -> io::Result<Reach> {
        let chains = [
            self.chains_for(subject, true)?,
            self.chains_for(subject, false)?,
        ]
        .concat();
        Ok(Reach {
            has_rules: !chains.is_empty(),
            has_nat: chains.iter().any(|(chain, _)| chain.is_nat),
        })
    }

    /// Refuses a flow unless all of its packets pass unchanged. Says whether the answer is volatile.
    pub fn judge(&mut self, subject: Subject<'_>) -> Result<bool, Refusal> {
        let mut findings = Findings::default();
        self.evaluate(subject, &mut findings)?;
        Ok(findings.is_volatile)
    }

    /// The same for the peer's datagrams as a hand-back redelivers them: from a raw socket of ours,
    /// out through `lo`, or for multicast through their interface, and in again. `subject` has that device.
    pub fn judge_redelivery(&mut self, subject: Subject<'_>) -> Result<bool, Refusal> {
        let mut request = *subject.request;
        request.interface = subject.devices[0].index;
        (request.key.mark, request.key.tos, request.priority) = (0, 0, 0);
        request.key.uid = Some(rustix::process::geteuid().as_raw());
        request.gid = Some(rustix::process::getegid().as_raw());
        let subject = Subject {
            request: &request,
            ..subject
        };
        let chains = [
            self.chains_for(subject, false)?,
            self.chains_for(subject, true)?,
        ]
        .concat();
        let mut findings = Findings::default();
        // A rule that exempts the flow from tracking as it arrives does not see it leave.
        for tracking in trackings(subject.entry.or(Some(Entry::BEGUN_BY_PEER)), true)? {
            let mut packet = Packet::new(subject, tracking);
            packet.is_redelivered = true;
            self.run_chains(&chains, &mut packet, &mut findings)
                .map_err(|refusal| {
                    let detail = format!(
                        "a hand-back could lose unread datagrams, since on `{}` {refusal}",
                        subject.devices[0].name
                    );
                    Refusal::new(Cause::HandBack, detail)
                })?;
        }
        Ok(findings.is_volatile)
    }

    /// The same for one ICMP error about the flow, whose sender stands in `subject` as the peer.
    pub fn judge_icmp(&mut self, subject: Subject<'_>, header: IcmpHeader) -> Result<(), Refusal> {
        let state = ct::RELATED;
        let tracking = (subject.entry).map_or(Tracking::Missing, |entry| Tracking::Tracked {
            entry,
            state,
        });
        let (chains, mut packet) = (
            self.chains_for(subject, true)?,
            Packet::new(subject, tracking),
        );
        packet.become_icmp(header);
        self.run_chains(&chains, &mut packet, &mut Findings::default())
    }

    /// Everything that would keep some established flow on the kernel.
    pub fn survey(&mut self, subject: Subject<'_>) -> Vec<Refusal> {
        let mut findings = Findings::default();
        findings.all = Some(Vec::new());
        let failure = self.evaluate(subject, &mut findings).err();
        findings.all.into_iter().flatten().chain(failure).collect()
    }

    fn evaluate(&mut self, subject: Subject<'_>, findings: &mut Findings) -> Result<(), Refusal> {
        let request = subject.request;
        let has_nat = self.reach(subject)?.has_nat;
        for inbound in request.direction.inbound_and_outbound() {
            let chains = self.chains_for(subject, inbound)?;
            let carried = [protocol(request.key.transport)];
            let next_headers = carried
                .into_iter()
                .chain(IPV6_SKIPPED)
                .chain([IPV6_FRAGMENT]);
            for tracking in trackings(subject.entry, inbound)? {
                for next_header in next_headers.clone() {
                    let mut next_header_was_read = false;
                    for tcp_flags in TCP_FLAGS {
                        let mut packet = Packet::new(subject, tracking);
                        (packet.tcp_flags, packet.next_header) = (tcp_flags, next_header);
                        self.run_chains(&chains, &mut packet, findings)?;
                        // Only its entry can say whether NAT has chosen the flow.
                        if has_nat && matches!(packet.tracking, Tracking::Missing) {
                            return Err(Refusal::not_tracked());
                        }
                        next_header_was_read |= packet.next_header_was_read;
                        if !packet.flags_were_read {
                            break;
                        }
                    }
                    // Only a peer adds extension headers.
                    if !(inbound && next_header_was_read) {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    fn run_chains<'a>(
        &mut self,
        chains: &[(BaseChain, &'a Device)],
        packet: &mut Packet<'a>,
        findings: &mut Findings,
    ) -> Result<(), Refusal> {
        for (chain, device) in chains.iter().filter(|(chain, _)| !chain.is_nat) {
            (packet.hook, packet.priority) = (chain.hook, chain.priority);
            (packet.device, packet.family) = (device, chain.id.table.family);
            Evaluation::run(self, packet, findings, chain)?;
        }
        Ok(())
    }
}

/// What kinds of chain a flow passes.
pub(super) struct Reach {
    pub has_rules: bool,
    pub has_nat: bool,
}

/// Every state in which connection tracking may see the flow's packets from now on.
fn trackings(entry: Option<Entry>, inbound: bool) -> Result<Vec<Tracking>, Refusal> {
    let Some(entry) = entry else {
        return Ok(vec![Tracking::Missing]);
    };
    let states: &[u32] = match entry.has_seen_reply() {
        true => &[ct::ESTABLISHED],
        false if entry.began_here != inbound => &[ct::NEW, ct::ESTABLISHED],
        // The first reply changes the entry, so the kernel has to carry it.
        false => return Err(Refusal::not_tracked()),
    };
    let tracked = |&state| Tracking::Tracked { entry, state };
    Ok(states.iter().map(tracked).collect())
}
