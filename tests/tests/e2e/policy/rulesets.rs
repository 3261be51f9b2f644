//! Admission's reading of the firewall, against what the kernel does with seeded random rulesets.

use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;

use fastrand::Rng;
use xlio_host::policy::{Admission, Carrier, Cause, Direction, Release, Request};
use xlio_host::{Agent, RouteKey, Routes, Shadow};
use xlio_socket::Transport;

use super::*;

const ROUNDS: u64 = 120;

/// Matches whose result is the same for all packets of a flow, so that admission has to be exact.
/// `HERE` and `THERE` are the two hosts, `NET` their network, `IP` the family's keyword. The subject's
/// port is 1000 and its peer's 2000.
const NFT_MATCHES: &[&str] = &[
    "IP saddr THERE",
    "IP saddr != HERE",
    "IP daddr NET",
    "IP daddr { HERE, FAR }",
    "IP saddr HERE-FAR",
    "IP saddr @hosts",
    "IP daddr != @hosts",
    "IP saddr . th dport @pairs",
    "tcp dport 1000",
    "udp sport != 2000",
    "th dport < 2000",
    "th dport >= 2000",
    "th sport { 1-999, 1001-2000 }",
    "th sport { 1000-1500, 1501-1999 }",
    "th dport { 7, 2000 }",
    "meta l4proto udp",
    "meta l4proto != { tcp, icmp }",
    "meta nfproto ipv6",
    "iifname \"veth*\"",
    "iifname { lo, eth0 }",
    "oifname != veth0",
    "iif veth0",
    "oif veth0",
    "meta mark 0",
    "meta mark and 4 == 4",
    "meta pkttype host",
    "ct state established",
    "ct state { new, invalid }",
    "ct state != untracked",
    "ct direction reply",
    "ct status dnat",
    "ct mark 0",
    "ct original IP saddr HERE",
    "ct reply proto-src 1000",
    "fib daddr type local",
    "fib saddr type != { local, broadcast }",
    "tcp flags syn",
    "tcp flags & (syn | urg) == 0",
    "exthdr mh exists",
    "counter",
];
const NFT_VERDICTS: &[&str] = &[
    "accept",
    "drop",
    "drop",
    "return",
    "counter",
    "jump NEXT",
    "goto NEXT",
    "th dport vmap { 1000 : jump NEXT, 2000 : drop }",
    "meta l4proto vmap { tcp : accept, * : goto NEXT }",
];
const IPTABLES_MATCHES: &[&str] = &[
    "-m iprange --src-range HERE-FAR",
    "-m iprange ! --dst-range THERE-THERE",
    "-m conntrack --ctstate RELATED,ESTABLISHED",
    "-m conntrack ! --ctstate NEW,UNTRACKED",
    "-m state --state INVALID",
    "-m addrtype --dst-type LOCAL",
    "-m addrtype ! --src-type LOCAL",
    "-m addrtype --dst-type MULTICAST",
    "-m mark ! --mark 1/1",
    "-m connmark --mark 2",
    "-m pkttype --pkt-type unicast",
    "-m set --match-set hosts src",
    "-m set ! --match-set hosts dst",
    "-m comment --comment text",
];
/// At most one of each list is in a rule.
const IPTABLES_HEADS: [&[&str]; 3] = [
    &["", "", "-s THERE", "! -s THERE", "-d NET", "! -d HERE"],
    &["", "", "", "-i veth0", "! -i lo", "-i veth+", "-i eth0"],
    &[
        "",
        "-p udp",
        "! -p udp",
        "-p tcp --dport 1000",
        "-p tcp ! --sport 1500:2500",
        "-p udp --sport 2000",
        "-p udp ! --dport 1:1999",
        "-p tcp --syn",
        "-p tcp ! --tcp-flags SYN,URG NONE",
        "-p udp -m multiport --dports 7,900:1100",
        "-p tcp -m multiport ! --ports 7,2000",
    ],
];
const IPTABLES_TARGETS: &[&str] = &[
    "-j ACCEPT",
    "-j DROP",
    "-j DROP",
    "-j RETURN",
    "",
    "-j NEXT",
    "-g NEXT",
];

fn pick<'a>(rng: &mut Rng, list: &[&'a str]) -> &'a str {
    list[rng.usize(..list.len())]
}

/// Each chain with its rules. The first two are the base chains, and any may go to a later one.
fn chains(rng: &mut Rng, rule: impl Fn(&mut Rng) -> String) -> Vec<(&'static str, Vec<String>)> {
    let layout = [
        ("INPUT", "one"),
        ("OUTPUT", "one"),
        ("one", "two"),
        ("two", "last"),
    ];
    let mut rules = |next| {
        (0..rng.usize(..4))
            .map(|_| rule(rng).replace("NEXT", next))
            .collect()
    };
    layout.map(|(name, next)| (name, rules(next))).into()
}

fn nft_ruleset(rng: &mut Rng) -> String {
    let rule = |rng: &mut Rng| {
        let matches: Vec<_> = (0..rng.usize(1..3))
            .map(|_| pick(rng, NFT_MATCHES))
            .collect();
        format!("{} {}", matches.join(" "), pick(rng, NFT_VERDICTS))
    };
    let mut text = "table inet f\ndelete table inet f\ntable inet f {
        set hosts { type ADDRESS; flags interval; elements = { THERE }; }
        set pairs { type ADDRESS . inet_service; flags interval; elements = { NET . 900-1100 }; }
        chain last {\n}\n"
        .to_owned();
    for (name, rules) in chains(rng, rule).into_iter().rev() {
        let policy = pick(rng, &["accept", "accept", "drop"]);
        let hook = match name {
            "INPUT" | "OUTPUT" => format!(
                "type filter hook {} priority 0; policy {policy}",
                name.to_lowercase()
            ),
            _ => String::new(),
        };
        text += &format!("chain {name} {{\n{hook}\n{}\n}}\n", rules.join("\n"));
    }
    text + "}\n"
}

fn iptables_ruleset(rng: &mut Rng) -> String {
    let rule = |rng: &mut Rng| {
        let head = IPTABLES_HEADS.map(|list| pick(rng, list)).join(" ");
        let matches: Vec<_> = (0..rng.usize(..2))
            .map(|_| pick(rng, IPTABLES_MATCHES))
            .collect();
        format!(
            "{head} {} {}",
            matches.join(" "),
            pick(rng, IPTABLES_TARGETS)
        )
    };
    let [input, output] = [(); 2].map(|()| pick(rng, &["ACCEPT", "ACCEPT", "DROP"]));
    let mut text = format!("*filter\n:INPUT {input}\n:OUTPUT {output}\n:one -\n:two -\n:last -\n");
    for (name, rules) in chains(rng, rule) {
        for rule in rules {
            let rule = if name == "OUTPUT" {
                rule.replace("-i ", "-o ")
            } else {
                rule
            };
            text += &format!("-A {name} {rule}\n");
        }
    }
    text + "COMMIT\n"
}

/// A kernel socket on each host, connected to the other.
enum Pair {
    Tcp([TcpStream; 2]),
    Udp([UdpSocket; 2]),
}

impl Pair {
    /// A child that another test is starting holds copies of the last pair's sockets until its `exec`.
    fn new(net: &Network, family: Family, transport: Transport) -> Result<Self> {
        let mut pair = Self::connect(net, family, transport);
        let _ = wait_until("the ports are free", || {
            if pair.is_err() {
                pair = Self::connect(net, family, transport);
            }
            Ok(pair.is_ok())
        });
        pair
    }

    fn connect(net: &Network, family: Family, transport: Transport) -> Result<Self> {
        let (here, there) = (
            net.server.address(family, 1000),
            net.client.address(family, 2000),
        );
        if transport == Transport::Udp {
            let ours = net.server.enter(|| UdpSocket::bind(here))?;
            let theirs = net.client.enter(|| UdpSocket::bind(there))?;
            ours.connect(there).and(theirs.connect(here))?;
            return Ok(Self::Udp([ours, theirs]));
        }
        let listener = net.client.enter(|| TcpListener::bind(there))?;
        let domain = match family {
            Family::V4 => rustix::net::AddressFamily::INET,
            Family::V6 => rustix::net::AddressFamily::INET6,
        };
        let ours = (net.server)
            .enter(|| rustix::net::socket(domain, rustix::net::SocketType::STREAM, None))?;
        rustix::net::sockopt::set_socket_reuseaddr(&ours, true)?;
        rustix::net::bind(&ours, &here)?;
        rustix::net::connect(&ours, &there)?;
        let pair = [ours.into(), listener.accept()?.0];
        for stream in &pair {
            rustix::net::sockopt::set_socket_linger(stream, Some(Duration::ZERO))?;
        }
        Ok(Self::Tcp(pair))
    }

    /// Whether a byte gets through within `time`.
    fn passes(&self, inbound: bool, time: Duration) -> Result<bool> {
        let (from, to) = (usize::from(inbound), usize::from(!inbound));
        Ok(match self {
            Self::Tcp(pair) => {
                pair[to].set_read_timeout(Some(time))?;
                (&pair[from]).write_all(b"x")?;
                (&pair[to]).read(&mut [0]).is_ok()
            }
            Self::Udp(pair) => {
                pair[to].set_read_timeout(Some(time))?;
                pair[from]
                    .send(b"x")
                    .and_then(|_| pair[to].recv(&mut [0]))
                    .is_ok()
            }
        })
    }

    fn shadow(&self) -> Shadow<'_> {
        Shadow(match self {
            Self::Tcp([ours, _]) => ours.as_fd(),
            Self::Udp([ours, _]) => ours.as_fd(),
        })
    }
}

/// Loads rulesets with `tool`, under which a flow that is under way must be admitted exactly if it passes.
fn compare(family: Family, tool: &str, flush: &str, ruleset: fn(&mut Rng) -> String) -> Result<()> {
    let net = Network::new()?;
    let host = &net.server;
    let names = match family {
        Family::V4 => [
            ("IP ", "ip "),
            ("ADDRESS", "ipv4_addr"),
            ("NET", "198.18.0.0/24"),
            ("FAR", "198.18.0.9"),
        ],
        Family::V6 => [
            ("IP ", "ip6 "),
            ("ADDRESS", "ipv6_addr"),
            ("NET", "fd00::/64"),
            ("FAR", "fd00::9"),
        ],
    };
    let (here, there) = (
        host.ip(family).to_string(),
        net.client.ip(family).to_string(),
    );
    let fill = |text: String| {
        let names = names
            .into_iter()
            .chain([("THERE", &*there), ("HERE", &*here)]);
        names.fold(text, |text, (name, value)| text.replace(name, value))
    };
    let load = |text: &str| {
        std::fs::write(host.dir().join("rules"), text)?;
        let words: Vec<_> = tool.split(' ').collect();
        host.command(words[0])
            .args(&words[1..])
            .arg("rules")
            .output()
    };
    // Tracking has to see each flow begin, and neighbours must not depend on the rules.
    let set_family = if family == Family::V6 {
        "inet6"
    } else {
        "inet"
    };
    let mac = |host| sh(host, "cat /sys/class/net/veth0/address");
    sh(
        &net.client,
        format!("ip neigh replace {here} dev veth0 lladdr {}", mac(host)?),
    )?;
    sh(host, format!(
        "nft 'table inet t {{ chain c {{ type filter hook input priority 5; ct state new counter; }}; }}'
         ipset create hosts hash:ip family {set_family}; ipset add hosts {there}
         ip neigh replace {there} dev veth0 lladdr {}",
        mac(&net.client)?
    ))?;
    let interface = host.enter(Routes::open)?.link("veth0")?.index;
    let mut verdicts = [0; 2];
    for seed in 0..ROUNDS {
        let mut rng = Rng::with_seed(seed);
        load(flush)?.success()?;
        let transport = if rng.bool() {
            Transport::Tcp
        } else {
            Transport::Udp
        };
        let pair = Pair::new(&net, family, transport)?;
        ensure!(pair.passes(false, TIMEOUT)? && pair.passes(true, TIMEOUT)?);
        let rules = fill(ruleset(&mut rng));
        // The tools refuse rules that contradict themselves, such as for TCP's and UDP's ports.
        if !load(&rules)?.status.success() {
            continue;
        }
        let inbound = rng.bool();
        let key = RouteKey::new(transport, pair.shadow().local()?, pair.shadow().remote()?);
        let direction = if inbound {
            Direction::Inbound
        } else {
            Direction::Outbound
        };
        let request = Request::new(pair.shadow(), key, interface, direction, Carrier::Ring);
        let verdict = host.enter(|| {
            let mut admission = Admission::open()?;
            let verdict = admission.admit(1, &request);
            admission.release(1, Release::Returned);
            anyhow::Ok(verdict)
        })?;
        let case = format!("seed {seed}, {transport:?} {direction:?}: {verdict:?}\n{rules}");
        let passes = match verdict.as_ref().map_err(|it| it.cause) {
            Ok(()) | Err(Cause::HandBack) => true,
            Err(Cause::Firewall) => false,
            Err(_) => anyhow::bail!("{case}"),
        };
        let time = |passes| match passes {
            true => TIMEOUT / 6,
            false => Duration::from_millis(2),
        };
        ensure!(pair.passes(inbound, time(passes))? == passes, "{case}");
        if let (Pair::Udp([ours, _]), true) = (&pair, inbound && passes) {
            host.enter(|| {
                let contents = xlio_host::DatagramContents {
                    hop_limit: 64,
                    traffic_class: 0,
                    payload: vec![0],
                };
                Agent::default().redeliver(pair.shadow(), key.remote, key.local, 0, false, contents)
            });
            ours.set_read_timeout(Some(time(verdict.is_ok())))?;
            ensure!(ours.recv(&mut [0]).is_ok() == verdict.is_ok(), "{case}");
        }
        verdicts[usize::from(passes)] += 1;
        // The resets that end the pair have to pass.
        load(flush)?.success()?;
    }
    ensure!(
        verdicts.iter().all(|&count| count > ROUNDS / 6),
        "{verdicts:?}"
    );
    Ok(())
}

const NFT_FLUSH: &str = "table inet f\ndelete table inet f\n";
const IPTABLES_FLUSH: &str = "*filter\n:INPUT ACCEPT\n:OUTPUT ACCEPT\nCOMMIT\n";

#[test]
fn nftables_is_read_as_the_kernel_runs_it() -> Result<()> {
    (Family::ALL.into_iter())
        .try_for_each(|family| compare(family, "nft -f", NFT_FLUSH, nft_ruleset))
}

#[test]
fn iptables_nft_is_read_as_the_kernel_runs_it() -> Result<()> {
    compare(
        Family::V4,
        "iptables-nft-restore",
        IPTABLES_FLUSH,
        iptables_ruleset,
    )?;
    compare(
        Family::V6,
        "ip6tables-nft-restore",
        IPTABLES_FLUSH,
        iptables_ruleset,
    )
}

#[test]
fn legacy_iptables_is_read_as_the_kernel_runs_it() -> Result<()> {
    compare(
        Family::V4,
        "iptables-legacy-restore --wait 30",
        IPTABLES_FLUSH,
        iptables_ruleset,
    )?;
    compare(
        Family::V6,
        "ip6tables-legacy-restore --wait 30",
        IPTABLES_FLUSH,
        iptables_ruleset,
    )
}
