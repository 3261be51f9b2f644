//! Steering with a classic socket filter, which needs no privilege but has no maps.
//!
//! Replacing a filter costs time for each instruction. So a few flows are matched exactly, more by
//! one port each, and when the ports are many too, all TCP or UDP is let in. The filter is replaced
//! only when it would change.

use std::collections::BTreeMap;
use std::io;

use libc::{BPF_ABS, BPF_B, BPF_H, BPF_IND, BPF_JA, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_JSET};
use libc::{BPF_IMM, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET, BPF_W, sock_filter};

use super::key::{FRAGMENT, Key, TCP, UDP};
use crate::linux::sys::Fd;

const MAX_EXACT: usize = 16;
const MAX_PORTS: usize = 32;

/// Lets a frame in if all of its conditions hold.
type Rule = Vec<Condition>;

/// A load, and the value that it must give.
#[derive(Clone, Copy, PartialEq)]
struct Condition(u32, u32, u32);

pub struct Classic {
    pub socket: Fd,
    /// How many keys have each protocol and service port.
    ports: BTreeMap<(u16, u16), usize>,
    attached: Vec<sock_filter>,
}

/// The lower port is most likely the server's, which many flows share.
fn service(key: &Key) -> (u16, u16) {
    let port = match key.has_remote() {
        true => key.local_port.min(key.remote_port),
        false => key.local_port,
    };
    (key.protocol, u16::from_be_bytes(port))
}

impl Classic {
    /// Starts with a filter that lets nothing in.
    pub fn new(socket: Fd) -> io::Result<Self> {
        let mut classic = Self {
            socket,
            ports: BTreeMap::new(),
            attached: Vec::new(),
        };
        classic.refuse_all()?;
        Ok(classic)
    }

    pub fn refuse_all(&mut self) -> io::Result<()> {
        self.attach(vec![statement(BPF_RET, 0)])
    }

    /// Follows the addition or removal of `key`, after which `keys` are steered.
    pub fn update<'a>(
        &mut self,
        key: &Key,
        added: bool,
        keys: impl ExactSizeIterator<Item = &'a Key> + Clone,
    ) -> io::Result<()> {
        let count = self.ports.entry(service(key)).or_default();
        *count = if added {
            *count + 1
        } else {
            count.saturating_sub(1)
        };
        let same_ports = *count > usize::from(added);
        if *count == 0 {
            self.ports.remove(&service(key));
        }
        if same_ports && keys.len() > MAX_EXACT + 1 {
            return Ok(());
        }
        // Old and new filter must fit `net.core.optmem_max` together, and that may be only 20 kB.
        let exact = |version| {
            let keys = keys.clone().filter(|key| key.version == version);
            keys.flat_map(exact_rules).collect()
        };
        if keys.len() <= MAX_EXACT && self.attach(assemble(exact)).is_ok() {
            return Ok(());
        }
        if self.ports.len() <= MAX_PORTS
            && self
                .attach(assemble(|version| self.coarse_rules(version, true)))
                .is_ok()
        {
            return Ok(());
        }
        self.attach(assemble(|version| self.coarse_rules(version, false)))
    }

    fn coarse_rules(&self, version: u16, by_port: bool) -> Vec<Rule> {
        let mut rules = Vec::new();
        for protocol in [TCP, UDP, FRAGMENT] {
            let mut ports = self
                .ports
                .range((protocol, 0)..=(protocol, u16::MAX))
                .peekable();
            if ports.peek().is_none() {
                continue;
            }
            if protocol == TCP {
                rules.push(vec![is_protocol(icmp(version))]);
            }
            if protocol == FRAGMENT || !by_port {
                rules.push(vec![is_protocol(protocol)]);
                continue;
            }
            for (&(_, port), _) in ports {
                rules.extend([0, 2].map(|at| vec![is_protocol(protocol), is_port(at, port)]));
            }
        }
        rules
    }

    fn attach(&mut self, mut code: Vec<sock_filter>) -> io::Result<()> {
        let fields = |step: &sock_filter| (step.code, step.jt, step.jf, step.k);
        if !code.iter().map(fields).eq(self.attached.iter().map(fields)) {
            let program = libc::sock_fprog {
                len: code.len() as u16,
                filter: code.as_mut_ptr(),
            };
            self.socket
                .set(libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &program)?;
            self.attached = code;
        }
        Ok(())
    }
}

fn icmp(version: u16) -> u16 {
    if version == 4 { 1 } else { 58 }
}

fn is_protocol(protocol: u16) -> Condition {
    Condition(BPF_LD | libc::BPF_MEM, 0, protocol.into())
}

fn is_port(at: u32, port: u16) -> Condition {
    Condition(BPF_LD | BPF_H | BPF_IND, 14 + at, port.into())
}

fn exact_rules(key: &Key) -> Vec<Rule> {
    let (source, words) = if key.version == 4 {
        (14 + 12, 1)
    } else {
        (14 + 8, 4)
    };
    let is_address = |at: u32, address: [u8; 16]| {
        (0..words).map(move |i| {
            let word = u32::from_be_bytes(address.as_chunks().0[i as usize]);
            Condition(BPF_LD | BPF_W | BPF_ABS, at + 4 * i, word)
        })
    };
    let local = is_address(source + 4 * words, key.local);
    let mut rule = vec![is_protocol(key.protocol)];
    if key.protocol != FRAGMENT {
        rule.push(is_port(2, u16::from_be_bytes(key.local_port)));
    }
    if key.has_remote() {
        rule.push(is_port(0, u16::from_be_bytes(key.remote_port)));
        rule.extend(is_address(source, key.remote));
    }
    rule.extend(local);
    match key.protocol {
        TCP => vec![rule, vec![is_protocol(icmp(key.version))]],
        _ => vec![rule],
    }
}

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt: 0,
        jf: 0,
        k,
    }
}

/// Skips `yes` or `no` instructions.
fn branch(test: u32, k: u32, yes: u8, no: u8) -> sock_filter {
    sock_filter {
        code: (BPF_JMP | test) as u16,
        jt: yes,
        jf: no,
        k,
    }
}

fn load(size: u32, at: u32) -> sock_filter {
    statement(BPF_LD | size | BPF_ABS, at)
}

fn assemble(rules: impl Fn(u16) -> Vec<Rule>) -> Vec<sock_filter> {
    let ancillary = |field: i32| load(BPF_W, (libc::SKF_AD_OFF + field) as u32);
    let ipv4 = family(ipv4_prologue(), rules(4));
    let ipv6 = family(ipv6_prologue(), rules(6));
    let link = vec![
        ancillary(libc::SKF_AD_PKTTYPE),
        branch(BPF_JGT, libc::PACKET_MULTICAST.into(), 7, 0),
        ancillary(libc::SKF_AD_VLAN_TAG_PRESENT),
        branch(BPF_JEQ, 0, 2, 0),
        ancillary(libc::SKF_AD_VLAN_TAG),
        branch(BPF_JSET, 0xfff, 3, 0),
        load(BPF_H, 12),
        branch(BPF_JEQ, 0x0800, 3, 0),
        branch(BPF_JEQ, 0x86dd, 1, 0),
        statement(BPF_RET, 0),
        statement(BPF_JMP | BPF_JA, ipv4.len() as u32),
    ];
    [link, ipv4, ipv6].concat()
}

/// A prologue leaves the IP header's length in X and the protocol in A. That is `FRAGMENT` for a
/// fragment of UDP, and ICMP only for an error.
fn family(mut code: Vec<sock_filter>, rules: Vec<Rule>) -> Vec<sock_filter> {
    code.push(statement(libc::BPF_ST, 0));
    for (index, rule) in rules.iter().enumerate() {
        if rules[..index].contains(rule) {
            continue;
        }
        for (done, &Condition(load, at, value)) in rule.iter().enumerate() {
            let rest = 2 * (rule.len() - done - 1) + 1;
            code.extend([statement(load, at), branch(BPF_JEQ, value, 0, rest as u8)]);
        }
        code.push(statement(BPF_RET, u32::MAX));
    }
    code.push(statement(BPF_RET, 0));
    code
}

fn ipv4_prologue() -> Vec<sock_filter> {
    vec![
        statement(BPF_LDX | BPF_B | BPF_MSH, 14),
        load(BPF_H, 14 + 6),
        branch(BPF_JSET, 0x3fff, 0, 4),
        // A fragment.
        load(BPF_B, 14 + 9),
        branch(BPF_JEQ, UDP.into(), 0, 8),
        statement(BPF_LD | BPF_IMM, FRAGMENT.into()),
        statement(BPF_JMP | BPF_JA, 8),
        // A whole packet.
        load(BPF_B, 14 + 9),
        branch(BPF_JEQ, icmp(4).into(), 0, 6),
        statement(BPF_LD | BPF_B | BPF_IND, 14),
        branch(BPF_JEQ, 3, 3, 0),
        branch(BPF_JEQ, 11, 2, 0),
        branch(BPF_JEQ, 12, 1, 0),
        statement(BPF_RET, 0),
        statement(BPF_LD | BPF_IMM, icmp(4).into()),
    ]
}

fn ipv6_prologue() -> Vec<sock_filter> {
    let options = [
        branch(BPF_JEQ, libc::IPPROTO_HOPOPTS as u32, 1, 0),
        branch(BPF_JEQ, libc::IPPROTO_DSTOPTS as u32, 0, 8),
        statement(BPF_LD | BPF_B | BPF_IND, 14),
        statement(libc::BPF_ST, 0),
        statement(BPF_LD | BPF_B | BPF_IND, 14 + 1),
        statement(libc::BPF_ALU | libc::BPF_ADD, 1),
        statement(libc::BPF_ALU | libc::BPF_LSH, 3),
        statement(libc::BPF_ALU | libc::BPF_ADD | libc::BPF_X, 0),
        statement(libc::BPF_MISC | libc::BPF_TAX, 0),
        statement(BPF_LD | libc::BPF_MEM, 0),
    ];
    let rest = [
        branch(BPF_JEQ, FRAGMENT.into(), 0, 4),
        statement(BPF_LD | BPF_B | BPF_IND, 14),
        branch(BPF_JEQ, UDP.into(), 0, 5),
        statement(BPF_LD | BPF_IMM, FRAGMENT.into()),
        statement(BPF_JMP | BPF_JA, 5),
        // A whole packet.
        branch(BPF_JEQ, icmp(6).into(), 0, 4),
        statement(BPF_LD | BPF_B | BPF_IND, 14),
        branch(BPF_JGT, 4, 0, 1),
        statement(BPF_RET, 0),
        statement(BPF_LD | BPF_IMM, icmp(6).into()),
    ];
    let start = [statement(BPF_LDX | BPF_IMM, 40), load(BPF_B, 14 + 6)];
    [&start[..], &options, &options, &rest].concat()
}
