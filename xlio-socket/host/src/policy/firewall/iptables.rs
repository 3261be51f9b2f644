//! Reads the tables of legacy iptables (linux/netfilter_ipv4/ip_tables.h and its IPv6 twin).
//!
//! The kernel announces no change to them, so they are read whole at each poll and compared.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use rustix::net::SocketType;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::rule::{
    BaseChain, ChainId, Condition, Expression, Field, Hook, Rule, Table, Verdict, family, meta,
};
use super::xtables::Extension;
use crate::netlink::{c_string, read};
use crate::policy::proc_file::ProcFile;
use crate::shadow::socket_for;
use crate::{PrivateFd, Shadow};

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
/// The length of `struct ipt_get_entries`, which the entries follow.
const ENTRIES_START: usize = 40;
/// The length of the header of a match or a target.
const EXTENSION_HEADER: usize = 32;
const BUILT_IN_CHAINS: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
/// Each table, and the priority of its chains.
const TABLES: [(&str, i32); 5] = [
    ("raw", -300),
    ("mangle", -150),
    ("nat", -100),
    ("filter", 0),
    ("security", 50),
];

// The verdicts of the standard target. Others are offsets to jump to.
const DROP: i32 = -1;
const ACCEPT: i32 = -2;
const RETURN: i32 = -5;

/// `struct ipt_getinfo`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Info {
    name: [u8; 32],
    valid_hooks: u32,
    hook_entry: [u32; 5],
    /// The offset of each built-in chain's policy.
    underflow: [u32; 5],
    entries: u32,
    size: u32,
}

/// Where the fields of `struct ipt_entry` or `struct ip6t_entry` are.
struct Layout {
    module: &'static str,
    table_module: &'static str,
    family: u8,
    level: i32,
    address_len: usize,
    flags: usize,
    target_offset: usize,
    len: usize,
    goto_flag: u8,
}

const IPV4: Layout = Layout {
    module: "ip_tables",
    table_module: "iptable",
    family: family::IPV4,
    level: libc::IPPROTO_IP,
    address_len: 4,
    flags: 82,
    target_offset: 88,
    len: 112,
    goto_flag: 2,
};

const IPV6: Layout = Layout {
    module: "ip6_tables",
    table_module: "ip6table",
    family: family::IPV6,
    level: libc::IPPROTO_IPV6,
    address_len: 16,
    flags: 131,
    target_offset: 140,
    len: 168,
    goto_flag: 4,
};

#[derive(Default, PartialEq)]
pub(super) struct Ruleset {
    pub base_chains: Vec<BaseChain>,
    pub chains: BTreeMap<ChainId, Arc<[Rule]>>,
}

/// The tables of one address family.
pub(super) struct Iptables {
    layout: &'static Layout,
    names: ProcFile,
    socket: Option<PrivateFd>,
}

impl Iptables {
    pub fn both() -> [Self; 2] {
        [&IPV4, &IPV6].map(|layout| Self {
            layout,
            names: ProcFile::new(format!("/proc/thread-self/net/{}_names", layout.module)),
            socket: None,
        })
    }

    /// The tables in use. Asking for any other would make the kernel create it.
    fn tables(&mut self) -> io::Result<Vec<(&'static str, i32)>> {
        let Layout {
            module,
            table_module,
            ..
        } = self.layout;
        let mut tables = TABLES.to_vec();
        match self.names.read() {
            Ok(names) => tables.retain(|(table, _)| names.lines().any(|name| name == *table)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                std::fs::metadata("/proc/thread-self/net")?;
                tables.clear();
            }
            // Only root may read the list. A table whose module is not loaded is not in use.
            Err(_) if Path::new(&format!("/sys/module/{module}/initstate")).exists() => tables
                .retain(|(table, _)| {
                    Path::new(&format!("/sys/module/{table_module}_{table}")).exists()
                }),
            Err(_) => {}
        }
        Ok(tables)
    }

    pub fn read_into(&mut self, ruleset: &mut Ruleset) -> io::Result<()> {
        for (name, priority) in self.tables()? {
            let table = Table {
                family: self.layout.family,
                name: name.into(),
                is_legacy: true,
            };
            let (info, entries) = match self.fetch(name) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                fetched => fetched?,
            };
            (self.layout)
                .parse(&table, priority, &info, &entries[ENTRIES_START..], ruleset)
                .ok_or(io::ErrorKind::InvalidData)?;
        }
        Ok(())
    }

    fn fetch(&mut self, name: &str) -> io::Result<(Info, Vec<u8>)> {
        let socket = match &mut self.socket {
            Some(socket) => socket,
            empty => {
                let any = match self.layout.family {
                    family::IPV6 => SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)),
                    _ => SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)),
                };
                empty.insert(PrivateFd::copy_of(socket_for(
                    any,
                    SocketType::DGRAM,
                    None,
                )?)?)
            }
        };
        let (socket, level) = (Shadow(PrivateFd::as_fd(socket)), self.layout.level);
        let mut tries = 0;
        loop {
            let mut info = Info::new_zeroed();
            info.name[..name.len()].copy_from_slice(name.as_bytes());
            socket.get_bytes(level, GET_INFO, info.as_mut_bytes())?;
            let mut entries = vec![0; ENTRIES_START + info.size as usize];
            entries[..32].copy_from_slice(&info.name);
            entries[32..36].copy_from_slice(&info.size.to_ne_bytes());
            tries += 1;
            match socket.get_bytes(level, GET_ENTRIES, &mut entries) {
                // The table was replaced between the two calls.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && tries < 8 => {}
                read => return read.map(|_| (info, entries)),
            }
        }
    }
}

/// One rule as the kernel stores it.
struct Entry<'a> {
    offset: usize,
    head: &'a [u8],
    matches: &'a [u8],
    target: Extension<'a>,
}

impl Layout {
    /// The match or target at the start of `bytes`, and what follows it.
    fn extension<'a>(&self, bytes: &'a [u8]) -> Option<(Extension<'a>, &'a [u8])> {
        let (whole, rest) = bytes.split_at_checked(read::<u16>(bytes)?.into())?;
        let (header, info) = whole.split_at_checked(EXTENSION_HEADER)?;
        let extension = Extension {
            name: c_string(&header[2..31]),
            revision: header[31],
            info,
            is_ipv6: self.family == family::IPV6,
        };
        Some((extension, rest))
    }

    fn entries<'a>(&self, table: &'a [u8]) -> Option<Vec<Entry<'a>>> {
        let (mut entries, mut offset) = (Vec::new(), 0);
        while let Some(bytes) = table.get(offset..).filter(|rest| !rest.is_empty()) {
            let [target, next] =
                read::<[u16; 2]>(bytes.get(self.target_offset..)?)?.map(usize::from);
            entries.push(Entry {
                offset,
                head: bytes.get(..self.len)?,
                matches: bytes.get(self.len..target)?,
                target: self.extension(bytes.get(target..next)?)?.0,
            });
            offset += next;
        }
        Some(entries)
    }

    /// A user's chain begins after an `ERROR` entry that has its name.
    fn parse(
        &self,
        table: &Table,
        priority: i32,
        info: &Info,
        bytes: &[u8],
        ruleset: &mut Ruleset,
    ) -> Option<()> {
        let entries = self.entries(bytes)?;
        let hooks = || (0..BUILT_IN_CHAINS.len()).filter(|hook| info.valid_hooks & 1 << hook != 0);
        let built_in =
            hooks().map(|hook| (info.hook_entry[hook] as usize, BUILT_IN_CHAINS[hook].into()));
        let users = entries
            .windows(2)
            .filter(|pair| pair[0].target.name == "ERROR");
        let users = users.map(|pair| (pair[1].offset, c_string(pair[0].target.info)));
        let starts: BTreeMap<usize, String> = built_in.chain(users).collect();

        let mut chains: BTreeMap<&String, Vec<Rule>> = BTreeMap::new();
        for entry in entries.iter().filter(|entry| entry.target.name != "ERROR") {
            let (_, name) = starts.range(..=entry.offset).next_back()?;
            let rules = chains.entry(name).or_default();
            let ended = hooks().find(|&hook| info.underflow[hook] as usize == entry.offset);
            if let Some(hook) = ended {
                ruleset
                    .base_chains
                    .extend(Hook::of_inet(hook as u32).map(|hook| BaseChain {
                        id: table.chain(name.clone()),
                        hook,
                        priority,
                        devices: Vec::new(),
                        is_nat: table.name == "nat",
                        drops: read(entry.target.info) != Some(ACCEPT),
                    }));
            } else {
                rules.push(Rule {
                    number: rules.len() as u64 + 1,
                    expressions: self.expressions(table, entry, &starts)?,
                });
            }
        }
        let chains = chains.into_iter();
        (ruleset.chains)
            .extend(chains.map(|(name, rules)| (table.chain(name.clone()), rules.into())));
        Some(())
    }

    fn expressions(
        &self,
        table: &Table,
        entry: &Entry<'_>,
        starts: &BTreeMap<usize, String>,
    ) -> Option<Vec<Expression>> {
        let mut expressions = vec![Expression::Test(self.head(entry.head)?)];
        let mut matches = entry.matches;
        while !matches.is_empty() {
            let (extension, rest) = self.extension(matches)?;
            expressions.extend(extension.as_match());
            matches = rest;
        }
        if !entry.target.name.is_empty() {
            expressions.extend(entry.target.as_target());
            return Some(expressions);
        }
        expressions.push(match read::<i32>(entry.target.info)? {
            ACCEPT => Expression::Verdict(Verdict::Accept),
            DROP => Expression::Verdict(Verdict::Drop),
            RETURN => Expression::Verdict(Verdict::Return),
            ..0 => super::xtables::effect("queue"),
            offset => Expression::Verdict(match starts.get(&(offset as usize)) {
                Some(name) if entry.head[self.flags] & self.goto_flag != 0 => {
                    Verdict::Goto(table.chain(name.clone()))
                }
                Some(name) => Verdict::Jump(table.chain(name.clone())),
                // A rule without a target jumps to the next.
                None => Verdict::Continue,
            }),
        });
        Some(expressions)
    }

    /// `struct ipt_ip` or `struct ip6t_ip6`: addresses, interfaces and the protocol.
    fn head(&self, head: &[u8]) -> Option<Condition> {
        const IPV4_FRAGMENTS_ONLY: u8 = 1;
        let is_ipv6 = self.family == family::IPV6;
        let (flags, inverted) = (head[self.flags], head[self.flags + 1]);
        let (addresses, rest) = head.split_at(4 * self.address_len);
        let addresses: Vec<_> = addresses.chunks(self.address_len).collect();
        let names: Vec<_> = rest.chunks(libc::IFNAMSIZ).collect();
        let protocol = [read::<u16>(names[4])? as u8];
        let protocol_mask = [if protocol == [0] { 0 } else { 0xff }];
        let fields: [(Field, &[u8], &[u8], u8); 5] = [
            (Field::Meta(meta::L4PROTO), &protocol, &protocol_mask, 0x40),
            (
                Field::address(is_ipv6, true),
                addresses[0],
                addresses[2],
                0x08,
            ),
            (
                Field::address(is_ipv6, false),
                addresses[1],
                addresses[3],
                0x10,
            ),
            (Field::Meta(meta::IIFNAME), names[0], names[2], 0x01),
            (Field::Meta(meta::OIFNAME), names[1], names[3], 0x02),
        ];
        let mut all = Vec::new();
        for (field, value, mask, inversion) in fields {
            if mask.iter().any(|&bits| bits != 0) || inverted & inversion != 0 {
                let value = value.iter().zip(mask).map(|(value, mask)| value & mask);
                let (value, mask) = (value.collect(), mask.into());
                all.push(
                    Condition::Masked { field, mask, value }.inverted_if(inverted & inversion != 0),
                );
            }
        }
        if !is_ipv6 && flags & IPV4_FRAGMENTS_ONLY != 0 {
            let is_first = Condition::Masked {
                field: Field::NetworkHeader { offset: 6, len: 2 },
                mask: vec![0x1f, 0xff],
                value: vec![0, 0],
            };
            all.push(is_first.inverted_if(inverted & 0x20 == 0));
        }
        Some(Condition::All(all))
    }
}
