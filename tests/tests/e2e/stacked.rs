//! VLANs and bonds under the library, in the guest: on `packet`, `xdp` and software adapters.

use std::net::{SocketAddr, UdpSocket};

use anyhow::{Result, ensure};
use xlio_tests::{Family, Host, Network, Path, Process, guest, wait_until};

use crate::mlx5::Caller;
use crate::{PORT, probe, start_echo};

fn ip(host: &Host, lines: &str) -> Result<()> {
    std::fs::write(host.dir().join("batch"), lines)?;
    host.command("ip").words("-batch batch").run().map(drop)
}

/// Whether this kernel is new enough for `xdp` in copy mode.
fn has_xdp() -> Result<bool> {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let numbers = release.split('.').take(2).map(str::parse);
    Ok(numbers.collect::<Result<Vec<u32>, _>>()? >= vec![6, 6])
}

/// An echo server on an interface called `top`, and the kernel's connection to it.
struct Stack {
    caller: Caller,
    server: Process,
    address: SocketAddr,
    net: Network,
}

impl Stack {
    /// `top` is VLAN 77 if there is a `protocol`, over a bond of two links if there is a `mode`.
    fn new(ring: &str, protocol: Option<&str>, mode: Option<&str>) -> Result<Self> {
        let builder = Network::builder().links(1 + u8::from(mode.is_some()));
        let net = if ring == "mlx5" {
            builder.adapters()
        } else {
            builder
        }
        .build()?;
        Self::on(net, ring, protocol, mode)
    }

    fn on(net: Network, ring: &str, protocol: Option<&str>, mode: Option<&str>) -> Result<Self> {
        let lower = if protocol.is_some() {
            mode.map_or("veth0", |_| "bond")
        } else {
            "top"
        };
        let mut lines = String::new();
        if let Some(mode) = mode {
            lines += &format!("link add name {lower} type bond mode {mode} miimon 50\n");
            for member in ["veth0", "veth1"] {
                lines += &format!("link set {member} down\nlink set {member} master {lower}\n");
            }
        }
        if let Some(protocol) = protocol {
            lines += &format!(
                "link set dev {lower} up\nlink add link {lower} name top type vlan protocol {protocol} id 77\n"
            );
            // The adapter's packet sockets allow four bytes beyond the MTU only for an 802.1Q tag.
            if protocol == "802.1ad" {
                lines += "link set top mtu 1496\n";
            }
        }
        for (host, number) in [(&net.client, 1), (&net.server, 2)] {
            ip(
                host,
                &format!("{lines}link set top up\naddress add 198.18.9.{number}/24 dev top\n"),
            )?;
        }
        if mode == Some("active-backup") {
            // Each bond takes the member that it first sees up, and drops what comes on the other.
            let choose = format!("link set dev {lower} type bond active_slave veth0\n");
            for host in [&net.client, &net.server] {
                wait_until("the first member is up", || Ok(ip(host, &choose).is_ok()))?;
            }
        }

        let address = SocketAddr::from(([198, 18, 9, 2], PORT));
        let command = probe(&net.server, format!("echo {address}"));
        let command = match ring == "mlx5" {
            true => net.on_adapters(command, true)?,
            false => command
                .path(Path::Packet)
                .env("XLIO_INTERFACES", format!("top:{ring}")),
        };
        let server = start_echo(
            command
                .env("XLIO_ADOPT_AFTER", "4")
                .env("XLIO_TRACELEVEL", "details"),
        )?;
        let mut caller = None;
        wait_until("the link carries traffic", || {
            caller = Caller::new(&net.client, address).ok();
            Ok(caller.is_some())
        })?;
        let mut caller = caller.expect("it was waited for");
        let outcome = match ring {
            "xdp" if !has_xdp()? => "before Linux 6.6".to_owned(),
            _ => format!("path={ring} interface=top"),
        };
        caller.exchange_until(&server, &outcome, 1)?;
        Ok(Self {
            caller,
            server,
            address,
            net,
        })
    }

    /// The connection works, and has never been back in the kernel.
    fn prove(&mut self) -> Result<()> {
        let before = self.net.server.counters()?;
        self.caller.exchange(48)?;
        let (sent, log) = (self.net.server.counters()? - before, self.server.stderr());
        let since = log
            .split_once("interface=top")
            .map_or("", |(_, since)| since);
        ensure!(
            sent.tcp_out_segs < 3 && !since.contains("path=kernel"),
            "{sent:?} {log}"
        );
        Ok(())
    }

    fn prove_udp(&self) -> Result<()> {
        let socket = self.net.client.enter(|| UdpSocket::bind("0.0.0.0:0"))?;
        socket.set_read_timeout(Some(std::time::Duration::from_secs(30)))?;
        let before = self.net.server.counters()?;
        for round in 0..48 {
            let mut reply = [0; 1000];
            socket.send_to(&[round; 1000], self.address)?;
            ensure!(socket.recv(&mut reply)? == 1000 && reply == [round; 1000]);
        }
        let sent = self.net.server.counters()? - before;
        ensure!(
            sent.udp_in_datagrams.max(sent.udp_out_datagrams) < 16,
            "{sent:?}"
        );
        Ok(())
    }

    /// Packets that the server has put on a link.
    fn sent_on(&self, link: u8) -> Result<u64> {
        match self.net.adapters() {
            Ok(adapters) => Ok(adapters.record(link.into()).sent),
            Err(_) => Ok(self.net.server.counters_on(link)?.frames),
        }
    }

    /// Cuts the link that carries the connection, and sees it go on over the other.
    fn fail_over(&mut self) -> Result<()> {
        self.prove()?;
        let busy = u8::from(self.sent_on(1)? > self.sent_on(0)?);
        match self.net.wire() {
            Ok(wire) => ip(
                wire,
                &format!("link set server{busy} down\nlink set client{busy} down\n"),
            )?,
            Err(_) => ip(&self.net.client, &format!("link set veth{busy} down\n"))?,
        }
        let before = self.sent_on(1 - busy)?;
        self.prove()?;
        ensure!(
            self.sent_on(1 - busy)? - before >= 48,
            "the other link is not in use"
        );
        Ok(())
    }
}

#[test]
fn a_vlan_on_packet() -> Result<()> {
    guest::test_with_library(|| {
        let mut stack = Stack::new("packet", Some("802.1Q"), None)?;
        stack.prove().and_then(|()| stack.prove_udp())
    })
}

#[test]
fn a_vlan_on_xdp_or_on_a_kernel_too_old_for_it() -> Result<()> {
    guest::test_with_library(|| {
        let mut stack = Stack::new("xdp", Some("802.1Q"), None)?;
        if !has_xdp()? {
            eprintln!("the guest is too old for xdp, so only the fallback is shown");
            return stack.caller.exchange(48);
        }
        stack.prove().and_then(|()| stack.prove_udp())
    })
}

#[test]
fn bond_failover_on_packet() -> Result<()> {
    guest::test_with_library(|| Stack::new("packet", None, Some("active-backup"))?.fail_over())
}

#[test]
fn a_vlan_over_an_active_backup_bond_on_mlx5() -> Result<()> {
    xlio_software_adapter::shim()?;
    guest::test_with_library(|| {
        let mut stack = Stack::new("mlx5", Some("802.1Q"), Some("active-backup"))?;
        stack.fail_over().and_then(|()| stack.prove_udp())
    })
}

#[test]
fn an_aggregated_bond_on_mlx5() -> Result<()> {
    xlio_software_adapter::shim()?;
    guest::test_with_library(|| {
        Stack::new("mlx5", None, Some("802.3ad lacp_rate fast"))?.fail_over()
    })
}

/// The adapter's rule for an untagged address also matches frames that have a tag.
#[test]
fn mlx5_leaves_the_kernel_what_another_vlan_sends_to_its_address() -> Result<()> {
    xlio_software_adapter::shim()?;
    guest::test_with_library(|| {
        let net = Network::builder().adapters().build()?;
        for (host, number) in [(&net.client, 1), (&net.server, 2)] {
            let vlan = "link add link veth0 name other type vlan id 78\nlink set other up";
            ip(
                host,
                &format!("{vlan}\naddress add 198.18.8.{number}/24 dev other\n"),
            )?;
        }
        let address = SocketAddr::new(net.server.ip(Family::V4), PORT);
        let lines = format!(
            "rule add from 198.18.8.1 table 8\nroute add {} via 198.18.8.2 table 8\n",
            address.ip()
        );
        ip(&net.client, &lines)?;
        let echo = net.on_adapters(probe(&net.server, format!("echo {address}")), true)?;
        // The keeper has no environment, so it would not find the software adapter's sysfs.
        let _server = start_echo(echo.env("XLIO_KEEPER", "0"))?;
        let exchange = |socket: &UdpSocket| {
            socket.set_read_timeout(Some(std::time::Duration::from_secs(30)))?;
            for round in 0..16 {
                let mut reply = [0; 100];
                socket.send_to(&[round; 100], address)?;
                ensure!(socket.recv(&mut reply)? == 100 && reply == [round; 100]);
            }
            Ok(())
        };
        let untagged = net.client.enter(|| UdpSocket::bind("0.0.0.0:0"))?;
        wait_until("the ring takes the untagged sender's datagrams", || {
            let before = net.server.counters()?;
            exchange(&untagged)?;
            Ok((net.server.counters()? - before).udp_in_datagrams == 0)
        })?;
        exchange(&net.client.enter(|| UdpSocket::bind("198.18.8.1:0"))?)
    })
}

#[test]
fn a_service_vlan_on_mlx5() -> Result<()> {
    xlio_software_adapter::shim()?;
    guest::test_with_library(|| {
        let mut stack = Stack::new("mlx5", Some("802.1ad"), None)?;
        stack.prove().and_then(|()| stack.prove_udp())
    })
}

#[test]
fn a_bond_that_the_adapter_makes_under_a_name_from_udev() -> Result<()> {
    xlio_software_adapter::shim()?;
    guest::test_with_library(|| {
        let net = Network::builder().links(2).bonding_adapter().build()?;
        let mut stack = Stack::on(net, "mlx5", None, Some("active-backup"))?;
        stack.prove()?;
        ip(
            stack.net.wire()?,
            "link set server0 down\nlink set client0 down\n",
        )?;
        stack.prove()
    })
}
