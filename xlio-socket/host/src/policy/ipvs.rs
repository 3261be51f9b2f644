//! The IP Virtual Server, which balances and translates flows without a firewall rule or a
//! conntrack entry. It announces no change, so its table is polled.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use super::proc_file::ProcFile;
use super::{Cause, Refusal, Request};

#[derive(Debug, Default, PartialEq)]
struct Table {
    /// The virtual services. Port 0 stands for every port.
    services: BTreeSet<SocketAddr>,
    /// The real servers, whose replies IPVS translates.
    servers: BTreeSet<SocketAddr>,
    /// Whether any service is chosen by a packet's mark.
    reads_marks: bool,
}

pub(super) struct Ipvs {
    file: ProcFile,
    table: Table,
}

impl Ipvs {
    pub fn new() -> Self {
        Self {
            file: ProcFile::new("/proc/thread-self/net/ip_vs".into()),
            table: Table::default(),
        }
    }

    /// Says whether the table has changed.
    pub fn poll(&mut self) -> io::Result<bool> {
        let table = match self.file.read() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Table::default(),
            text => Table::parse(&text?),
        };
        Ok(std::mem::replace(&mut self.table, table) != self.table)
    }

    pub fn has_services(&self) -> bool {
        self.table != Table::default()
    }

    pub fn judge(&self, request: &Request) -> Result<(), Refusal> {
        let (table, key) = (&self.table, &request.key);
        let has = |set: &BTreeSet<SocketAddr>, end: SocketAddr| {
            [end.port(), 0]
                .iter()
                .any(|&port| set.contains(&(end.ip(), port).into()))
        };
        let is_served = has(&table.services, key.remote)
            || has(&table.services, key.local)
            || has(&table.servers, key.local)
            || table.reads_marks && key.mark != 0;
        match is_served && !request.is_for_any_peer() {
            true => Err(Self::refusal()),
            false => Ok(()),
        }
    }

    pub fn refusal() -> Refusal {
        Refusal::new(Cause::Nat, "it belongs to an IPVS service")
    }
}

impl Table {
    fn parse(text: &str) -> Self {
        let mut table = Self::default();
        for line in text.lines() {
            let mut words = line.split_whitespace();
            match (words.next(), words.next().and_then(endpoint)) {
                (Some("FWM"), _) => table.reads_marks = true,
                (Some("->"), server) => table.servers.extend(server),
                (_, service) => table.services.extend(service),
            }
        }
        table
    }
}

/// `C6120001:0050` or `[fd00:0000:...:0001]:0050`.
fn endpoint(word: &str) -> Option<SocketAddr> {
    let (address, port) = word.rsplit_once(':')?;
    let ip = match address.strip_prefix('[') {
        Some(address) => IpAddr::V6(address.trim_end_matches(']').parse().ok()?),
        None => Ipv4Addr::from(u32::from_str_radix(address, 16).ok()?).into(),
    };
    Some((ip, u16::from_str_radix(port, 16).ok()?).into())
}

#[test]
fn the_table_is_read_in_both_families() {
    let table = Table::parse(
        "IP Virtual Server version 1.2.1 (size=4096)
         Prot LocalAddress:Port Scheduler Flags
           -> RemoteAddress:Port Forward Weight ActiveConn InActConn
         TCP  C6120001:0050 rr
           -> C6120002:1F90      Masq    1      0          0
         UDP  [fd00:0000:0000:0000:0000:0000:0000:0001]:0035 rr
         FWM  00000007 rr",
    );
    let set = |all: &[&str]| all.iter().map(|it| it.parse().unwrap()).collect();
    let expected = Table {
        services: set(&["198.18.0.1:80", "[fd00::1]:53"]),
        servers: set(&["198.18.0.2:8080"]),
        reads_marks: true,
    };
    assert_eq!(table, expected);
}
