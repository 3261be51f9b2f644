//! Firewall rules and IPsec policies.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use xlio_tests::Signal;

use super::*;

/// Sends 100 datagrams from each socket, and returns what the subject's `s` heard of them.
fn heard(subject: &mut Subject<'_>, senders: &[(&UdpSocket, &str)]) -> Result<String> {
    for _ in 0..100 {
        for (socket, text) in senders {
            // A rejected sender hears of it.
            let _ = socket.send(text.as_bytes());
        }
    }
    senders[0].0.send(b"end")?;
    subject.run("before(s)")
}

#[test]
fn an_input_rule_drops_one_udp_sender() -> Result<()> {
    let scenario = |rig: &Rig| {
        rig.filter("udp sport 1002 drop", "")?;
        let mut subject = rig.subject()?;
        subject.run(format!("s = bound({PORT})"))?;
        let (good, bad) = (rig.sender(1001)?, rig.sender(1002)?);
        subject.bypasses_in(|subject| {
            assert_eq!(heard(subject, &[(&good, "good"), (&bad, "bad")])?, "good");
            Ok(())
        })?;
        assert_eq!(
            heard(&mut subject, &[(&good, "good"), (&bad, "bad")])?,
            "good"
        );
        Ok(())
    };
    everywhere(scenario)?;
    on(&[Way::Packet, Way::Copying], Family::V6, scenario)
}

#[test]
fn a_first_rule_reaches_a_socket_that_heard_everyone() -> Result<()> {
    everywhere(|rig| {
        let mut subject = rig.subject()?;
        subject.run(format!("s = bound({PORT})"))?;
        let (good, bad) = (rig.sender(1001)?, rig.sender(1002)?);
        let both = [(&good, "good"), (&bad, "bad")];
        subject.bypasses_in(|subject| heard(subject, &both).map(drop))?;
        // Where nothing filters, not even a sender's first datagram needs the kernel.
        subject.bypasses_in(|subject| {
            (0..100).try_for_each(|_| {
                rig.sender(0)?
                    .send(b"new")
                    .map(drop)
                    .map_err(anyhow::Error::from)
            })?;
            heard(subject, &both[..1]).map(drop)
        })?;

        rig.filter("udp sport 1002 drop", "")?;
        subject.comes_to_hear("good", |subject| heard(subject, &both))?;
        subject.bypasses_in(|subject| {
            assert_eq!(heard(subject, &both)?, "good");
            Ok(())
        })?;
        rig.filter("udp sport 1001 drop", "")?;
        let both = [both[1], both[0]];
        subject.comes_to_hear("bad", |subject| heard(subject, &both))
    })
}

#[test]
fn an_input_rule_drops_one_multicast_source() -> Result<()> {
    // On `xdp`, multicast always arrives through the kernel.
    let ways = [Way::Kernel, Way::Packet, Way::Copying, Way::Mlx5];
    on(&ways, Family::V4, |rig| {
        rig.filter("udp sport 1002 drop", "")?;
        let mut subject = rig.subject()?;
        subject.run(format!("s = bound({PORT}, '239.1.2.3')"))?;
        let senders = [rig.sender(1001)?, rig.sender(1002)?, rig.sender(1003)?];
        (senders.iter()).try_for_each(|it| it.connect(("239.1.2.3", PORT)))?;
        let [good, bad, late] = &senders;
        subject.bypasses_in(|subject| {
            assert_eq!(heard(subject, &[(good, "good"), (bad, "bad")])?, "good");
            Ok(())
        })?;
        // The shadow's filter drops only the copies of what the ring takes.
        late.send(b"late")?;
        wait_until("a new source is heard", || {
            Ok(heard(&mut subject, &[(good, "good")])? == "good,late")
        })
    })
}

#[test]
fn an_output_rule_bars_one_port_of_a_host() -> Result<()> {
    everywhere(|rig| {
        rig.filter("", &format!("udp dport {} drop", PORT + 1))?;
        let mut subject = rig.subject()?;
        subject.run("s = udp()")?;
        subject.bypasses("s")?;
        let barred = format!(
            "failures(lambda: s.sendto(b'x', (PEER[0], {})), 200)",
            PORT + 1
        );
        assert_eq!(subject.run(&barred)?, "{'EPERM': 200}");

        rig.filter("", &format!("udp dport {PORT} drop"))?;
        wait_until("the port in use is barred too", || {
            Ok(subject.run("failures(lambda: exchange(s, 1), 20)")? == "{'EPERM': 20}")
        })
    })
}

#[test]
fn rules_that_are_added_stop_a_connection_and_lose_no_byte() -> Result<()> {
    for (tool, family, ways) in [
        ("iptables-nft", Family::V4, &WAYS[..]),
        ("iptables-legacy", Family::V4, &WAYS),
        ("ip6tables-legacy", Family::V6, &[Way::Packet]),
    ] {
        on(ways, family, |rig| {
            let mut subject = rig.subject()?;
            subject.run("s = tcp()")?;
            subject.bypasses("s")?;
            rig.sh(format!(
                "{tool} -w -P INPUT DROP; {tool} -w -A OUTPUT -j DROP"
            ))?;
            subject.stalls("s")?;
            rig.sh(format!("{tool} -w -P INPUT ACCEPT; {tool} -w -F OUTPUT"))?;
            subject.run("hear(s)")?;
            subject.bypasses("s")
        })
        .context(tool)?;
    }
    Ok(())
}

#[test]
fn a_ban_in_a_set_stops_a_connection() -> Result<()> {
    let nftables = (
        "nft 'table ip f { set banned { type ipv4_addr; flags timeout; }; chain i { type filter hook input priority 0; ip saddr @banned drop; }; }'",
        "nft add element ip f banned { 198.18.0.1 }",
        "nft flush set ip f banned",
    );
    let ipset = (
        "ipset create banned hash:net; iptables-legacy -w -A INPUT -m set --match-set banned src -j DROP",
        "ipset add banned 198.18.0.0/24",
        "ipset flush banned",
    );
    // The ban comes from a packet, into a set that was not declared dynamic.
    let trap = (
        "nft 'table ip f { set banned { type ipv4_addr; }; }'
         nft 'table ip f { chain i { type filter hook input priority 0; udp dport 23 add @banned { ip daddr & 0.0.0.0 | 198.18.0.1 }; ip saddr @banned drop; }; }'",
        "bash -c 'echo > /dev/udp/127.0.0.1/23'",
        "nft flush set ip f banned",
    );
    [nftables, ipset, trap]
        .into_iter()
        .try_for_each(|(prepare, ban, lift)| {
            on(&[Way::Kernel, Way::Packet], Family::V4, |rig| {
                rig.sh(prepare)?;
                let mut subject = rig.subject()?;
                subject.run("s = tcp()")?;
                subject.bypasses("s")?;
                rig.sh(ban)?;
                subject.stalls("s")?;
                rig.sh(lift)?;
                subject.run("hear(s)")?;
                subject.bypasses("s")
            })
        })
}

#[test]
fn rules_that_keep_changing_cost_no_acceleration() -> Result<()> {
    everywhere(|rig| {
        rig.filter("ct state established accept; ip saddr 198.19.0.1 drop", "")?;
        let mut subject = rig.subject()?;
        subject.run("s, u = tcp(), udp()")?;
        subject.bypasses("s")?;
        subject.bypasses("u")?;
        let is_done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let changes = scope.spawn(|| {
                let changed = (2..10).try_for_each(|host| {
                    std::thread::sleep(Duration::from_millis(250));
                    rig.nft(format!(
                        "insert rule inet f i ip saddr 198.19.0.{host} drop"
                    ))
                    .map(drop)
                });
                is_done.store(true, Relaxed);
                changed
            });
            let by_kernel = subject.by_kernel(&mut |subject| {
                while !is_done.load(Relaxed) {
                    subject.run("exchange(s, 10), exchange(u, 10), time.sleep(0.02)")?;
                }
                Ok(())
            })?;
            ensure!(
                (by_kernel == 0) != (rig.way == Way::Kernel),
                "{by_kernel}: {}",
                subject.log()
            );
            changes.join().unwrap()
        })
    })
}

#[test]
fn a_rule_on_single_packets_keeps_its_flows_and_no_others() -> Result<()> {
    everywhere(|rig| {
        let mut subject = rig.subject()?;
        subject.run(format!("s, u, other = tcp(), udp(), tcp({})", PORT + 1))?;
        for (rule, reason) in [
            (
                "limit rate over 1000000/second burst 100000 packets drop",
                "limits its rate",
            ),
            ("quota over 1000 mbytes drop", "against a quota"),
            (
                "meta length > 9000 drop",
                "depending on the packet's length",
            ),
        ] {
            rig.filter(
                &format!("th sport {PORT} {rule}"),
                &format!("th dport {PORT} {rule}"),
            )?;
            subject.stays("s", reason)?;
            subject.stays("u", reason)?;
            subject.bypasses("other")?;
        }
        rig.filter("", "")?;
        subject.bypasses("s")?;
        subject.bypasses("u")
    })
}

#[test]
fn a_rule_on_options_or_extension_headers_sees_every_packet() -> Result<()> {
    let (options, headers) = ("depending on IP options", "depending on extension headers");
    let nft = |rule| {
        format!(
            "nft 'table inet f {{ chain i {{ type filter hook input priority 0; {rule}; }}; }}'"
        )
    };
    let rules = [
        (Family::V4, nft("ip hdrlength != 5 drop"), options),
        (Family::V6, nft("exthdr dst exists drop"), headers),
        (
            Family::V6,
            nft("ip6 nexthdr { tcp, udp } accept; meta l4proto != ipv6-icmp drop"),
            headers,
        ),
        (
            Family::V6,
            "ip6tables-legacy -A INPUT -m rt --rt-type 4 -j DROP".into(),
            headers,
        ),
    ];
    rules.into_iter().try_for_each(|(family, rule, reason)| {
        on(&[Way::Packet], family, |rig| {
            // This reads the same field, and decides nothing about these flows.
            rig.filter("ip6 nexthdr sctp drop", "ip6 nexthdr 60 drop")?;
            let mut subject = rig.subject()?;
            subject.run("s, u = tcp(), udp()")?;
            subject.bypasses("s")?;
            rig.sh(&rule)?;
            subject.stays("s", reason)?;
            subject.stays("u", reason)
        })
    })
}

#[test]
fn notrack_after_tracking_exempts_nothing() -> Result<()> {
    on(&[Way::Kernel, Way::Packet], Family::V4, |rig| {
        rig.filter("ct state established accept", "")?;
        let mut subject = rig.subject()?;
        subject.run("s = tcp()")?;
        subject.bypasses("s")?;
        rig.filter("notrack; ct state != untracked drop", "")?;
        subject.stalls("s")
    })
}

#[test]
fn ipsec_stops_clear_text() -> Result<()> {
    let protect = format!(
        "ip xfrm policy add dst 198.18.0.1 proto udp dport {PORT} dir out tmpl proto esp mode transport
         ip xfrm policy add dst 198.18.0.1 proto tcp dport {PORT} dir out tmpl proto esp mode transport"
    );
    let lift = "ip xfrm policy flush; ip xfrm policy setdefault out accept";
    everywhere(|rig| {
        let mut subject = rig.subject()?;
        subject.run(format!("s, u, other = tcp(), udp(), tcp({})", PORT + 1))?;
        for policy in [&protect, "ip xfrm policy setdefault out block"] {
            subject.bypasses("s")?;
            subject.bypasses("u")?;
            subject.run("u.close(); u = udp(); exchange(u)")?;
            rig.sh(policy)?;
            if policy == protect {
                subject.bypasses("other")?;
            }
            subject.stalls("s")?;
            let before = rig.arrived_at_peer()?;
            subject.run("failures(lambda: u.send(b'secret'), 100), time.sleep(0.3)")?;
            assert_eq!(rig.arrived_at_peer()?, before, "{}", subject.log());
            rig.sh(lift)?;
            subject.run("hear(s)")?;
        }
        subject.bypasses("s")
    })
}

#[test]
fn translated_flows_stay() -> Result<()> {
    everywhere(|rig| {
        rig.nft(format!(
            "table ip n {{ chain o {{ type nat hook output priority -100; meta l4proto {{ tcp, udp }} th dport 9 dnat to :{PORT}; }}; }}"
        ))?;
        let mut subject = rig.subject()?;
        subject.run(format!("s, u, other = tcp(9), udp(9), tcp({})", PORT + 1))?;
        subject.stays("s", "(NAT)")?;
        subject.stays("u", "(NAT)")?;
        subject.bypasses("other")
    })
}

#[test]
fn a_policy_that_cannot_be_read_keeps_everything() -> Result<()> {
    on(&[Way::Packet], Family::V4, |rig| {
        let mut subject = rig.subject_with(|it| it.without(CapabilitySet::NET_ADMIN))?;
        subject.run("s, u = tcp(), udp()")?;
        subject.stays("s", "lacks CAP_NET_ADMIN")?;
        subject.stays("u", "lacks CAP_NET_ADMIN")
    })
}

#[test]
fn it_is_followed_after_root_is_given_up_and_without_a_keeper() -> Result<()> {
    if !require_root("setuid") {
        return Ok(());
    }
    for (start, keeper) in [("os.setuid(65534)", "1"), ("None", "0")] {
        on(&[Way::Packet], Family::V4, |rig| {
            // Whoever was root before, the socket's owner is not.
            rig.filter("", "meta skuid 1 drop")?;
            let mut subject = rig.subject_with(|it| it.env("XLIO_KEEPER", keeper))?;
            subject.run(format!("{start}; s = tcp()"))?;
            subject.bypasses("s")?;
            rig.filter("", "meta skuid != 1 drop")?;
            subject.stalls("s")?;
            rig.filter("", "")?;
            subject.run("hear(s)")?;
            subject.bypasses("s")
        })?;
    }
    Ok(())
}

#[test]
fn a_same_host_connection_obeys_too() -> Result<()> {
    on(&[Way::Kernel, Way::Packet], Family::V4, |rig| {
        let echo = probe(rig.host(), format!("echo 127.0.0.1:{PORT}"));
        let echo = start_echo(rig.preloaded(echo)?)?;
        let mut subject = rig.subject()?;
        subject.run("s = tcp(host='127.0.0.1')")?;
        subject.bypasses("s")?;
        rig.filter("iif lo drop", "")?;
        subject.stalls("s")?;
        rig.filter("iif lo accept; drop", "")?;
        subject.run("hear(s)")?;
        subject.bypasses("s")?;
        rig.sh("tc qdisc add dev lo root tbf rate 1gbit burst 1mb latency 1s")?;
        subject.stays("s", "tbf on lo")?;
        echo.stop(Signal::KILL).map(drop)
    })
}

#[test]
fn a_same_host_connection_keeps_its_conntrack_entry_and_obeys_ipsec() -> Result<()> {
    on(&[Way::Kernel, Way::Packet], Family::V6, |rig| {
        rig.filter("ct state invalid drop", "")?;
        rig.sh("cd /proc/sys/net/netfilter; echo 0 > nf_conntrack_tcp_loose; echo 4 > nf_conntrack_tcp_timeout_established")?;
        let echo = probe(rig.host(), format!("echo [::1]:{PORT}"));
        let echo = start_echo(rig.preloaded(echo)?)?;
        let mut subject = rig.subject()?;
        subject.run("s = tcp(host='::1')")?;
        subject.bypasses("s")?;
        subject.run("for _ in range(30): exchange(s); time.sleep(0.2)")?;
        rig.filter("ct state invalid drop; quota over 1000 mbytes drop", "")?;
        subject.stays("s", "against a quota")?;
        rig.filter("", "")?;
        subject.bypasses("s")?;
        rig.sh("ip xfrm policy add dst ::1 dir out action block")?;
        subject.stalls("s")?;
        echo.stop(Signal::KILL).map(drop)
    })
}

#[test]
fn unread_datagrams_survive_a_firewall_that_does_not_accept_lo() -> Result<()> {
    let only_veth = |key| format!("{key} veth0 accept; drop");
    for (input, output) in [
        (only_veth("iifname"), String::new()),
        (String::new(), only_veth("oifname")),
    ] {
        on(&[Way::Kernel, Way::Packet], Family::V4, |rig| {
            rig.filter(&input, &output)?;
            let mut subject = rig.subject()?;
            subject.run("u = udp(); exchange(u, 2000)")?;
            subject.run("for _ in range(20): ask(u)")?;
            // The child's use of the socket hands it back.
            let child = "u.recv(8, socket.MSG_PEEK); in_child(lambda: u.send(b'last'))";
            subject.run(child)?;
            assert_eq!(subject.run("len([u.recv(8) for _ in range(21)])")?, "21");
            subject.run("u.close(); u = udp()")?;
            subject.stays("u", "a hand-back could lose unread datagrams")?;
            let lo = "iifname lo accept; oifname lo accept";
            rig.filter(&format!("{lo}; {input}"), &format!("{lo}; {output}"))?;
            subject.bypasses("u")
        })?;
    }
    Ok(())
}

#[test]
fn the_ipsec_policy_of_another_programs_listener_is_obeyed() -> Result<()> {
    on(&[Way::Kernel, Way::Packet], Family::V4, |rig| {
        let mut subject = rig.subject()?;
        subject.run("other = tcp()")?;
        subject.bypasses("other")?;
        subject.run(format!(
            "listener = foreign_listener({:?})",
            include_str!("ipsec_listener.py")
        ))?;
        let address = rig.host().address(rig.family, PORT);
        let stream = rig
            .net
            .client
            .enter(|| std::net::TcpStream::connect(address))?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        std::thread::spawn(move || std::io::copy(&mut &stream, &mut &stream));
        subject.run("s = with_timeout(listener.accept()[0])")?;
        subject.stays("s", "IPsec policy")?;
        subject.bypasses("other")
    })
}
