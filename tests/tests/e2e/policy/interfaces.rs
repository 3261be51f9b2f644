//! Queueing disciplines, tc filters, BPF programs, marks and priorities.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};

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
            subject.run("100 - sum(failures(lambda: patient(s, 0.01).recv(9), 100).values())")
        };
        subject.bypasses_in(|subject| heard(subject).map(drop))?;
        rig.sh("ip link add br0 type bridge; ip link set br0 up; ip link set veth0 master br0")?;
        rig.nft("table bridge b { chain p { type filter hook prerouting priority 0; drop; }; }")?;
        wait_until("the bridge drops them", || Ok(heard(&mut subject)? == "0"))
    })
}

/// Attaches a program that returns `verdict`, for as long as the result lives.
fn attach(program_type: u32, attach_type: u32, target: u32, verdict: i32) -> Result<OwnedFd> {
    const PROG_LOAD: u32 = 5;
    const LINK_CREATE: u32 = 28;
    let bpf = |command: u32, attributes: &[u64]| {
        // SAFETY: the addresses below outlive the call, whose result is a new descriptor.
        unsafe {
            let len = size_of_val(attributes);
            let fd = libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), len);
            ensure!(fd >= 0, std::io::Error::last_os_error());
            Ok(OwnedFd::from_raw_fd(fd as i32))
        }
    };
    let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
    // r0 = verdict; exit
    let code = [pair(0xb7, verdict as u32), 0x95];
    let mut load = [0; 9];
    load[..3].copy_from_slice(&[
        pair(program_type, 2),
        code.as_ptr() as u64,
        c"GPL".as_ptr() as u64,
    ]);
    load[8] = pair(0, attach_type);
    let program = bpf(PROG_LOAD, &load)?;
    bpf(
        LINK_CREATE,
        &[pair(program.as_raw_fd() as u32, target), attach_type.into()],
    )
}

#[test]
fn another_tcx_program_sees_every_packet() -> Result<()> {
    const SCHED_CLS: u32 = 3;
    const TCX_INGRESS: u32 = 46;
    const TCX_NEXT: i32 = -1;
    if !require_root("BPF") {
        return Ok(());
    }
    on(&[Way::Packet, Way::Xdp, Way::Mlx5], Family::V4, |rig| {
        // Without CAP_SYS_ADMIN the library cannot ask for programs' names.
        for without in [CapabilitySet::empty(), CapabilitySet::SYS_ADMIN] {
            let mut subject = rig.subject_with(|it| it.without(without))?;
            subject.run("s = tcp()")?;
            subject.bypasses("s")?;
            let index = subject.run("socket.if_nametoindex('veth0')")?.parse()?;
            let link = rig
                .host()
                .enter(|| attach(SCHED_CLS, TCX_INGRESS, index, TCX_NEXT))?;
            subject.stays("s", "an ingress tcx program on veth0")?;
            drop(link);
            subject.bypasses("s")?;
            subject.run("s.close()")?;
        }
        Ok(())
    })
}

#[test]
fn a_cgroup_program_sees_every_packet() -> Result<()> {
    const CGROUP_SKB: u32 = 8;
    const CGROUP_SOCK_ADDR: u32 = 18;
    const INET_EGRESS: u32 = 1;
    const UDP4_SENDMSG: u32 = 14;
    if !require_root("cgroups") {
        return Ok(());
    }
    let root = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"]
        .into_iter()
        .find(|root| std::fs::exists(format!("{root}/cgroup.controllers")).unwrap_or(false))
        .context("cgroup version 2 is not mounted")?;
    everywhere(|rig| {
        let cgroup = Cgroup(format!(
            "{root}/xlio-test-{}-{:?}",
            std::process::id(),
            rig.way
        ));
        std::fs::create_dir(&cgroup.0)?;
        let mut subject = rig.subject()?;
        subject.run("None")?;
        std::fs::write(
            format!("{}/cgroup.procs", cgroup.0),
            subject.process.id().to_string(),
        )?;
        subject.run("s, u = tcp(), udp()")?;
        subject.bypasses("s")?;
        subject.bypasses("u")?;
        let directory = File::open(&cgroup.0)?;
        let link = attach(CGROUP_SKB, INET_EGRESS, directory.as_raw_fd() as u32, 0)?;
        subject.stalls("s")?;
        assert_eq!(
            subject.run("failures(lambda: u.send(b'x'), 50)")?,
            "{'EPERM': 50}"
        );
        drop(link);
        subject.run("hear(s)")?;
        subject.bypasses("s")?;
        subject.bypasses("u")?;
        let _link = attach(
            CGROUP_SOCK_ADDR,
            UDP4_SENDMSG,
            directory.as_raw_fd() as u32,
            1,
        )?;
        subject.stays("u", "may rewrite its addresses")?;
        subject.bypasses("s")
    })
}

/// Removes a cgroup once its last process, which is the keeper, has gone.
struct Cgroup(String);

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = wait_until("it is empty", || Ok(std::fs::remove_dir(&self.0).is_ok()));
    }
}
