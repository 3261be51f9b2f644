//! BPF programs on interfaces, cgroups and the lookup of sockets.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use xlio_tests::bpf::{Hook, attach};

use super::*;

const DROP: i32 = 0;
const PASS: i32 = 1;

#[test]
fn another_tcx_program_sees_every_packet() -> Result<()> {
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
                .enter(|| attach(Hook::TcxIngress, index, TCX_NEXT))?;
            subject.stays("s", "an ingress tcx program on veth0")?;
            drop(link);
            subject.bypasses("s")?;
            subject.run("s.close()")?;
        }
        Ok(())
    })
}

#[test]
fn an_sk_lookup_program_sees_every_datagram() -> Result<()> {
    if !require_root("BPF") {
        return Ok(());
    }
    on(&[Way::Packet], Family::V4, |rig| {
        let mut subject = rig.subject()?;
        subject.run(format!("s = bound({PORT})"))?;
        let sender = rig.sender(1001)?;
        let hear = |subject: &mut Subject<'_>| {
            (0..100).try_for_each(|_| sender.send(b"x").map(drop))?;
            subject.run("100 - sum(failures(lambda: with_timeout(s, 0.01).recv(9), 100).values())")
        };
        subject.bypasses_in(|subject| hear(subject).map(drop))?;
        let namespace = rig
            .host()
            .enter(|| File::open("/proc/thread-self/ns/net"))?;
        let _link = attach(Hook::SkLookup, namespace.as_raw_fd() as u32, DROP)?;
        wait_until("the program drops them", || {
            // The sender is told that the port is closed.
            Ok(hear(&mut subject).is_err() || sender.take_error()?.is_some())
        })?;
        wait_until("it says why", || {
            Ok(subject.log().contains("an sk_lookup program"))
        })
    })
}

/// A new cgroup, which goes once its last process has.
struct Cgroup(String);

impl Cgroup {
    fn new() -> Result<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let root = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"]
            .into_iter()
            .find(|root| fs::exists(format!("{root}/cgroup.controllers")).unwrap_or(false))
            .context("cgroup version 2 is not mounted")?;
        let (process, count) = (std::process::id(), COUNT.fetch_add(1, Relaxed));
        let path = format!("{root}/xlio-test-{process}-{count}");
        fs::create_dir(&path)?;
        Ok(Self(path))
    }

    fn take(&self, subject: &mut Subject<'_>) -> Result<()> {
        let process = subject.run("os.getpid()")?;
        Ok(fs::write(format!("{}/cgroup.procs", self.0), process)?)
    }

    fn attach(&self, hook: Hook, verdict: i32) -> Result<OwnedFd> {
        attach(hook, File::open(&self.0)?.as_raw_fd() as u32, verdict)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = wait_until("it is empty", || Ok(fs::remove_dir(&self.0).is_ok()));
    }
}

#[test]
fn a_cgroup_program_sees_every_packet() -> Result<()> {
    if !require_root("cgroups") {
        return Ok(());
    }
    everywhere(|rig| {
        let cgroup = Cgroup::new()?;
        let mut subject = rig.subject()?;
        cgroup.take(&mut subject)?;
        subject.run("s, u = tcp(), udp()")?;
        subject.bypasses("s")?;
        subject.bypasses("u")?;
        let link = cgroup.attach(Hook::CgroupEgress, DROP)?;
        subject.stalls("s")?;
        assert_eq!(
            subject.run("failures(lambda: u.send(b'x'), 50)")?,
            "{'EPERM': 50}"
        );
        drop(link);
        subject.run("hear(s)")?;
        subject.bypasses("s")?;
        subject.bypasses("u")?;
        let _link = cgroup.attach(Hook::Udp4Sendmsg, PASS)?;
        subject.stays("u", "may rewrite its addresses")?;
        subject.bypasses("s")?;
        let _link = cgroup.attach(Hook::SockOps, PASS)?;
        subject.stays("s", "a sock_ops program")
    })
}

/// As with systemd's socket activation.
#[test]
fn a_socket_obeys_the_cgroup_that_it_was_made_in() -> Result<()> {
    if !require_root("cgroups") {
        return Ok(());
    }
    let scenario = |rig: &Rig| {
        let (first, second) = (Cgroup::new()?, Cgroup::new()?);
        let mut subject = rig.subject()?;
        first.take(&mut subject)?;
        subject.run("s, u = tcp(), udp()")?;
        second.take(&mut subject)?;
        subject.run(format!("t, v = tcp({}), udp()", PORT + 1))?;
        let link = first.attach(Hook::CgroupEgress, PASS)?;
        for (kept, free) in [("s", "t"), ("u", "v")] {
            subject.stays(kept, "an egress program on its cgroup")?;
            subject.bypasses(free)?;
        }
        drop(link);
        let _link = second.attach(Hook::CgroupEgress, PASS)?;
        subject.stays("t", "an egress program on its cgroup")?;
        subject.bypasses("s")?;
        subject.bypasses("u")
    };
    on(&[Way::Packet], Family::V4, scenario)?;
    on(&[Way::Packet], Family::V6, scenario)
}

/// As under `ip netns exec`, which mounts a new `/sys`.
#[test]
fn a_cgroup_that_is_not_mounted_is_found_or_keeps_its_flows() -> Result<()> {
    if !require_root("cgroups") {
        return Ok(());
    }
    // CLONE_NEWNS, then MS_REC | MS_PRIVATE, then MNT_DETACH.
    let hide = "import ctypes; c = ctypes.CDLL(None); assert c.unshare(0x20000) == 0 \
                and c.mount(0, b'/', 0, 0x44000, 0) == 0 and c.umount2(b'/sys/fs/cgroup', 2) == 0";
    on(&[Way::Packet], Family::V4, |rig| {
        let (first, second) = (Cgroup::new()?, Cgroup::new()?);
        let mut subject = rig.subject_with(|it| it.env("XLIO_KEEPER", "0"))?;
        first.take(&mut subject)?;
        subject.run(format!("elsewhere = tcp({})", PORT + 1))?;
        second.take(&mut subject)?;
        subject.run(format!("{hide}; s = tcp()"))?;
        let _link = first.attach(Hook::CgroupEgress, PASS)?;
        subject.bypasses("s")?;
        subject.stays("elsewhere", "the programs on its cgroup cannot be read")?;
        let _link = second.attach(Hook::CgroupEgress, PASS)?;
        subject.stays("s", "an egress program on its cgroup")
    })
}
