//! Routes, routing rules and addresses.

use std::os::fd::AsFd;

use rustix::net::{AddressFamily, SocketType, socket};
use xlio_host::Shadow;

use super::*;

/// Nothing leaves between `forbid` and `allow`, and afterwards the connection goes on.
fn stops_and_resumes(rig: &Rig, forbid: &str, allow: &str) -> Result<()> {
    let mut subject = rig.subject()?;
    subject.run("s, u = tcp(), udp()")?;
    subject.bypasses("s")?;
    subject.bypasses("u")?;
    rig.sh(forbid)?;
    subject.stalls("s")?;
    let before = rig.arrived_at_peer()?;
    let failures = subject.run("sum(failures(lambda: u.send(b'x'), 100).values())")?;
    // The stack would have sent its outstanding segment again by then.
    subject.run("time.sleep(1)")?;
    assert_eq!(
        (rig.arrived_at_peer()?, &*failures),
        (before, "100"),
        "{}",
        subject.log()
    );
    rig.sh(allow)?;
    subject.run("hear(s)")?;
    subject.bypasses("s")?;
    subject.bypasses("u")
}

#[test]
fn a_blackhole_route_stops_everything() -> Result<()> {
    everywhere(|rig| {
        stops_and_resumes(
            rig,
            "ip route add blackhole 198.18.0.1",
            "ip route del 198.18.0.1",
        )
    })
}

#[test]
fn a_routing_rule_stops_everything() -> Result<()> {
    on(
        &[Way::Kernel, Way::Packet, Way::Copying],
        Family::V4,
        |rig| {
            let rule = format!("dport {PORT} uidrange 0-0 prohibit");
            stops_and_resumes(
                rig,
                &format!("ip rule add {rule}"),
                &format!("ip rule del {rule}"),
            )
        },
    )
}

#[test]
fn nothing_leaves_from_an_address_that_is_removed() -> Result<()> {
    everywhere(|rig| {
        // With a second address the route stays.
        rig.sh("echo 1 >/proc/sys/net/ipv4/conf/veth0/promote_secondaries; ip addr add 198.18.0.3/24 dev veth0")?;
        let address = "198.18.0.2/24 dev veth0";
        stops_and_resumes(
            rig,
            &format!("ip addr del {address}"),
            &format!("ip addr add {address}"),
        )
    })
}

#[test]
fn martians_and_senders_that_fail_rp_filter_are_dropped() -> Result<()> {
    everywhere(|rig| {
        let client = &rig.net.client;
        let mut subject = rig.subject()?;
        subject.run(format!("s = bound({PORT})"))?;
        let target = rig.host().address(Family::V4, PORT);
        let from = |ip: &str| {
            let socket = client.enter(|| socket(AddressFamily::INET, SocketType::DGRAM, None))?;
            Shadow(socket.as_fd()).set(libc::IPPROTO_IP, libc::IP_TRANSPARENT, &1)?;
            rustix::net::bind(&socket, &SocketAddr::new(ip.parse()?, 0))?;
            anyhow::Ok(UdpSocket::from(socket))
        };
        let senders = [
            (from("198.18.0.1")?, "neighbour"),
            (from("198.18.0.2")?, "own"),
            (from("198.19.7.7")?, "unroutable"),
        ];
        let heard = |subject: &mut Subject<'_>| {
            for _ in 0..60 {
                for (socket, text) in &senders {
                    socket.send_to(text.as_bytes(), target)?;
                }
            }
            senders[0].0.send_to(b"end", target)?;
            subject.run("before(s)")
        };
        rig.sh("cd /proc/sys/net/ipv4/conf; echo 0 >all/rp_filter; echo 0 >veth0/rp_filter")?;
        subject.bypasses_in(|subject| {
            assert_eq!(heard(subject)?, "neighbour,unroutable");
            Ok(())
        })?;
        rig.sh("echo 1 >/proc/sys/net/ipv4/conf/veth0/rp_filter")?;
        subject.comes_to_hear("neighbour", heard)?;
        subject.bypasses_in(|subject| {
            assert_eq!(heard(subject)?, "neighbour");
            Ok(())
        })
    })
}
