//! A policy that changes while the program is stopped holds from its first call afterwards.

use std::time::Duration;

use anyhow::Result;
use xlio_tests::{Family, Signal};

use super::{Way, everywhere, on};
use crate::PORT;

/// Longer than an engine can go unpolled in a running process.
const STOP: Duration = Duration::from_millis(1500);

#[test]
fn nothing_passes_a_rule_that_came_during_a_stop() -> Result<()> {
    everywhere(|rig| {
        let mut subject = rig.subject()?;
        subject.run(format!("s, u, heard = tcp(), udp(), bound({PORT})"))?;
        subject.bypasses("s")?;
        subject.bypasses("u")?;
        let (banned, allowed) = (rig.sender(7001)?, rig.sender(7002)?);
        subject.bypasses_in(|it| {
            (0..100).try_for_each(|_| banned.send(b"early").map(drop))?;
            it.run("[heard.recv(9) for _ in range(100)]").map(drop)
        })?;

        subject.process.signal(Signal::STOP)?;
        rig.filter(
            "udp sport 7001 drop",
            "oif != lo meta l4proto { tcp, udp } drop",
        )?;
        (0..50).try_for_each(|_| banned.send(b"banned").map(drop))?;
        subject.start("s.send(b'x'), failures(lambda: u.send(b'x'), 20), time.sleep(0.3)")?;
        std::thread::sleep(STOP);
        let before = rig.arrived_at_peer()?;
        subject.process.signal(Signal::CONT)?;
        assert_eq!(subject.result()?, "(1, {'EPERM': 20}, None)");
        assert_eq!(rig.arrived_at_peer()?, before);
        allowed.send(b"end")?;
        assert_eq!(subject.run("before(heard)")?, "");
        Ok(())
    })
}

#[test]
fn what_the_kernel_received_outlives_the_keeper() -> Result<()> {
    on(&[Way::Packet], Family::V4, |rig| {
        let mut subject = rig.subject()?;
        subject.run("s = tcp()")?;
        subject.bypasses("s")?;
        // The answer is held up until the kernel stands in.
        let peer = |rules: &str| rig.net.client.command("nft").arg(rules).run();
        peer(
            "add table inet p { chain o { type filter hook output priority 0; ip protocol tcp drop; }; }",
        )?;
        subject.run("ask(s)")?;
        subject.process.signal(Signal::STOP)?;
        std::thread::sleep(STOP);
        peer("delete table inet p")?;
        xlio_tests::wait_until("the kernel has the answer", || {
            Ok(rig.sh("ss -Htn")?.split_whitespace().nth(1) == Some("8"))
        })?;
        rig.sh(format!("kill -9 {}", rig.keeper()?))?;
        subject.process.signal(Signal::CONT)?;
        subject.run("hear(s); exchange(s)").map(drop)
    })
}
