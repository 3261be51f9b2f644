//! The preloaded library against a Linux peer, across networks that mistreat its segments.

use std::{fs, io};

use anyhow::{Context, Result};
use xlio_tests::probe::payload;
use xlio_tests::{Family, Host, Impairment, Network, Path};

const PORT: u16 = 5201;
const BYTES: u64 = 8 << 20;

/// One end is preloaded: the client over IPv4, and the server over IPv6.
#[derive(Clone, Copy, Debug)]
struct Case {
    path: Path,
    family: Family,
}

impl Case {
    fn preloaded(self, net: &Network) -> &Host {
        match self.family {
            Family::V4 => &net.client,
            Family::V6 => &net.server,
        }
    }

    /// Sends both ways at once, checks the digests, and says whether the kernel was bypassed.
    fn exchange(self, net: &Network) -> Result<bool> {
        let address = net.server.address(self.family, PORT);
        let start = |host: &Host, side| {
            let preloaded = std::ptr::eq(host, self.preloaded(net));
            host.command(env!("CARGO_BIN_EXE_probe"))
                .words(format!("exchange {side} {BYTES} {address}"))
                .path(if preloaded { self.path } else { Path::Kernel })
                .env("XLIO_ADOPT_AFTER", "0")
                .env("XLIO_TRACELEVEL", "details")
                // The kernel sends what is still queued at exit, so that has to be little.
                .env("XLIO_INLINE_CONFIG", "wmem=96K")
                .spawn()
        };
        let mut server = start(&net.server, "listen")?;
        server.wait_for_port(PORT)?;
        let client = start(&net.client, "connect")?.wait()?.success()?;
        let server = server.wait()?.success()?;
        for (receiver, seed) in [(&client, 1), (&server, 2)] {
            let expected = format!("received={} ", payload(io::sink(), BYTES, seed)?);
            assert!(receiver.stdout.contains(&expected), "{client}\n{server}");
        }
        let adopted = (client.stderr + &server.stderr).contains(&format!("path={} ", self.path));
        Ok(adopted && self.preloaded(net).counters()?.bypassed())
    }

    fn exchange_in_user_space(self, net: &Network) -> Result<()> {
        let bypassed = self.exchange(net)?;
        assert!(bypassed, "{self:?}: {:?}", self.preloaded(net).counters()?);
        Ok(())
    }
}

fn each_case(check: impl Fn(Case) -> Result<()>) -> Result<()> {
    for path in [Path::Packet, Path::Xdp] {
        for family in Family::ALL.into_iter().filter(|_| path.is_testable()) {
            let case = Case { path, family };
            check(case).with_context(|| format!("{case:?}"))?;
        }
    }
    Ok(())
}

/// Also checks that the wire saw single segments, and harmed this share of them in each direction.
fn survives(impairment: Impairment, percent: std::ops::Range<f64>) -> Result<()> {
    each_case(|case| {
        let net = Network::impaired(impairment)?;
        case.exchange_in_user_space(&net)?;
        for tally in net.tallies()? {
            let harmed = 100.0 * tally.harmed as f64 / tally.frames as f64;
            assert!(
                tally.frames > BYTES / 1500 && tally.oversized == 0 && percent.contains(&harmed),
                "{case:?}: {tally:?}"
            );
        }
        Ok(())
    })
}

#[test]
fn loss_of_two_percent_each_way() -> Result<()> {
    survives(Impairment::Loss(2.0), 0.7..4.0)
}

#[test]
fn delay_and_reordering() -> Result<()> {
    survives(Impairment::Reordering, 0.5..8.0)
}

/// Hosts whose links have an MTU of 1500, with a router between them that forwards less: `mtus`
/// are from the preloaded host, and to it.
fn routed(case: Case, mtus: [u32; 2]) -> Result<Network> {
    let net = Network::builder().loss(0.0).build()?;
    let router = net.wire()?;
    let (gateway, flags, forwarding, protocol) = match case.family {
        Family::V4 => ("198.18.0.254", "", "ipv4/ip_forward", "ip"),
        Family::V6 => ("fd00::fe", "nodad", "ipv6/conf/all/forwarding", "ip6"),
    };
    router.enter(|| fs::write(format!("/proc/sys/net/{forwarding}"), "1"))?;
    let ip = |host: &Host, line: String| host.command("ip").words(line).run().map(drop);
    for (host, peer, port) in [
        (&net.client, &net.server, "client0"),
        (&net.server, &net.client, "server0"),
    ] {
        let [own, peer] = [host, peer].map(|host| host.ip(case.family));
        ip(router, format!("address add {gateway} dev {port} {flags}"))?;
        let mtu = mtus[usize::from(std::ptr::eq(host, case.preloaded(&net)))];
        ip(router, format!("route add {own} dev {port} mtu lock {mtu}"))?;
        ip(host, format!("route add {peer} via {gateway}"))?;
    }
    let preloaded = case.preloaded(&net).ip(case.family);
    let rules = format!(
        "delete table netdev wire; add table inet router;
         add chain inet router out {{ type filter hook output priority 0;
             {protocol} daddr {preloaded} jump {{
                 icmp type destination-unreachable counter name too_big;
                 icmpv6 type packet-too-big counter name too_big;
             }};
         }}"
    );
    let counter = "add table inet router; add counter inet router too_big;";
    router.command("nft").arg(counter).run()?;
    router.command("nft").arg(rules).run()?;
    Ok(net)
}

fn discovers(case: Case, mtus: [u32; 2]) -> Result<()> {
    let net = routed(case, mtus)?;
    case.exchange_in_user_space(&net)?;
    let listing = net.wire()?.command("nft").words("list counters").run()?;
    assert!(listing.number_after("packets")? > 0.0, "{listing}");
    Ok(())
}

/// RFC 1191 and RFC 8201.
#[test]
fn a_smaller_mtu_in_mid_path() -> Result<()> {
    each_case(|case| discovers(case, [1300; 2]))
}

/// Segments stay at 552 bytes, and the router has to be allowed to fragment them. The way back is
/// wide, because fragments of TCP do not reach a ring, and would send the connection to the kernel.
#[test]
fn an_mtu_below_the_floor() -> Result<()> {
    let (path, family) = (Path::Packet, Family::V4);
    discovers(Case { path, family }, [400, 1500])
}

/// RFC 3168's ECN is adopted. Accurate ECN gives the same flags another meaning, so it is not.
#[test]
fn only_classic_ecn_leaves_the_kernel() -> Result<()> {
    let (path, family) = (Path::Packet, Family::V4);
    for (mode, bypassed) in [("1", true), ("3", false)] {
        let net = Network::new()?;
        let set = |host: &Host| host.enter(|| fs::write("/proc/sys/net/ipv4/tcp_ecn", mode));
        // Before 6.18, Linux has no Accurate ECN, and refuses the value.
        if bypassed || set(&net.client).is_ok() {
            set(&net.client).and(set(&net.server))?;
            assert_eq!(Case { path, family }.exchange(&net)?, bypassed, "{mode}");
        }
    }
    Ok(())
}
