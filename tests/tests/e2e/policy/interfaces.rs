//! Queueing disciplines, tc filters, marks and priorities, bridges, VRFs and IPVS.

use xlio_tests::guest;

use super::*;

/// The number after `label` in a command's output.
fn count(rig: &Rig, command: &str, label: &str) -> Result<u64> {
    Ok(rig
        .host()
        .command("sh")
        .args(["-c", command])
        .run()?
        .number_after(label)? as u64)
}

#[test]
fn a_shaper_sees_every_byte() -> Result<()> {
    everywhere(|rig| {
        let mut subject = rig.subject()?;
        subject.run("s, u = tcp(), udp()")?;
        subject.bypasses("s")?;
        subject.bypasses("u")?;
        rig.sh("tc qdisc add dev veth0 root tbf rate 20mbit burst 32k latency 100ms")?;
        subject.stays("s", "tbf on veth0")?;
        let shaped = || count(rig, "tc -s qdisc show dev veth0", "Sent");
        let before = shaped()?;
        subject
            .run("for _ in range(50): s.sendall(bytes(9000)); s.recv(9000, socket.MSG_WAITALL)")?;
        subject.run("for _ in range(300): u.send(bytes(1000)); u.recv(1000)")?;
        assert!(shaped()? - before >= 750_000);

        rig.sh("tc qdisc replace dev veth0 root pfifo")?;
        subject.bypasses("s")?;
        subject.bypasses("u")
    })
}

#[test]
fn a_tc_filter_keeps_the_flows_that_pass_it() -> Result<()> {
    everywhere(|rig| {
        rig.sh("tc qdisc add dev veth0 clsact")?;
        let mut subject = rig.subject()?;
        subject.run("s = tcp()")?;
        for side in ["ingress", "egress"] {
            subject.bypasses("s")?;
            rig.sh(format!(
                "tc filter add dev veth0 {side} u32 match ip dport 9 0xffff flowid 1:1"
            ))?;
            subject.stays("s", &format!("an {side} tc filter on veth0"))?;
            rig.sh(format!("tc filter del dev veth0 {side}"))?;
        }
        Ok(())
    })
}

#[test]
fn marks_and_priorities_reach_whatever_reads_them() -> Result<()> {
    let marked = "[(socket.SOL_SOCKET, socket.SO_MARK, 5)]";
    let urgent = "socket.SOL_SOCKET, socket.SO_PRIORITY, 6";
    everywhere(|rig| {
        let mut subject = rig.subject()?;
        subject.run(format!(
            "s, u = tcp(options={marked}), udp(options={marked})"
        ))?;
        // Nothing on this host reads them yet.
        subject.bypasses("s")?;
        subject.bypasses("u")?;
        rig.nft("table netdev t { chain c { type filter hook egress device veth0 priority 0; meta mark 5 counter; }; }")?;
        subject.stays("s", "SO_MARK")?;
        let counted = || count(rig, "nft list ruleset", "packets");
        let before = counted()?;
        subject.run("exchange(s), exchange(u)")?;
        assert!(counted()? - before >= 400);

        rig.sh("tc qdisc add dev veth0 root pfifo_fast")?;
        subject.run(format!("plain = tcp({})", PORT + 1))?;
        subject.bypasses("plain")?;
        subject.run(format!("plain.setsockopt({urgent})"))?;
        subject.stays("plain", "pfifo_fast on veth0")
    })
}

#[test]
fn a_bridge_port_belongs_to_its_bridge() -> Result<()> {
    on(&[Way::Kernel, Way::Packet], Family::V4, |rig| {
        let mut subject = rig.subject()?;
        subject.run(format!("s = bound({PORT})"))?;
        let sender = rig.sender(1001)?;
        let heard = |subject: &mut Subject<'_>| {
            (0..100).try_for_each(|_| sender.send(b"x").map(drop))?;
            subject.run("100 - sum(failures(lambda: with_timeout(s, 0.01).recv(9), 100).values())")
        };
        subject.bypasses_in(|subject| heard(subject).map(drop))?;
        rig.sh("ip link add br0 type bridge; ip link set br0 up; ip link set veth0 master br0")?;
        rig.nft("table bridge b { chain p { type filter hook prerouting priority 0; drop; }; }")?;
        wait_until("the bridge drops them", || Ok(heard(&mut subject)? == "0"))
    })
}

#[test]
fn a_vrf_member_stays_on_the_kernel() -> Result<()> {
    guest::test_with_library(|| {
        on(&[Way::Packet], Family::V4, |rig| {
            let mut subject = rig.subject()?;
            subject.run("s = tcp()")?;
            subject.bypasses("s")?;
            rig.sh(
                "ip link add red up type vrf table 7; ip link set veth0 master red
                    ip route add 198.18.0.0/24 dev veth0 vrf red",
            )?;
            // Linux lets only sockets in the VRF use its members.
            subject.stalls("s")?;
            let red = "[(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b'red')]";
            subject.run(format!(
                "t, u = tcp({}, {red}), udp(options={red})",
                PORT + 1
            ))?;
            subject.stays("t", "belongs to a bridge, a bond or a VRF")?;
            subject.stays("u", "belongs to a bridge, a bond or a VRF")
        })
    })
}

#[test]
fn an_ipvs_service_keeps_its_flows_and_no_others() -> Result<()> {
    // `IP_VS_SO_SET_ADD` takes a `struct ip_vs_service_user`.
    let add = "socket.socket().setsockopt(0, 1154, struct.pack('H2x4s2s2xI16s3I', 6, \
               socket.inet_aton(PEER[0]), PEER[1].to_bytes(2, 'big'), 0, b'rr', 0, 0, 0))";
    guest::test_with_library(|| {
        on(&[Way::Packet], Family::V4, |rig| {
            let mut subject = rig.subject()?;
            subject.run(format!("s, other = tcp(), tcp({})", PORT + 1))?;
            subject.bypasses("s")?;
            subject.run(add)?;
            subject.stays("s", "an IPVS service")?;
            subject.bypasses("other")
        })
    })
}
