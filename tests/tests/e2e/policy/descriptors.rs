//! A hand-back loses nothing when the process or its keeper is short of descriptors.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};

use anyhow::Result;
use xlio_tests::Family;

use super::{Rig, Subject, Way, on};
use crate::PORT;

const WAYS: [Way; 3] = [Way::Kernel, Way::Packet, Way::Copying];
const OWN_PORT: u16 = PORT + 2;

fn listen(rig: &Rig) -> Result<TcpListener> {
    let client = &rig.net.client;
    Ok(client.enter(|| TcpListener::bind(client.address(rig.family, OWN_PORT)))?)
}

/// Checks from the log that the subject has had so many hand-backs.
fn assert_handed_back(subject: &Subject<'_>, count: usize) {
    let log = subject.log();
    let expected = usize::from(subject.rig.way != Way::Kernel) * count;
    assert_eq!(log.matches("it was asked for").count(), expected, "{log}");
}

#[test]
fn segments_that_come_during_a_hand_back_draw_no_reset() -> Result<()> {
    const CONNECTIONS: usize = 20;
    on(&WAYS, Family::V4, |rig| {
        let listener = listen(rig)?;
        let mut subject = rig.subject_with(|it| it.env("XLIO_KEEPER", "0"))?;
        for _ in 0..CONNECTIONS {
            subject.run(format!("s = tcp({OWN_PORT})"))?;
            let (mut peer, _) = listener.accept()?;
            peer.set_nodelay(true)?;
            peer.write_all(&[0; 100])?;
            subject.run("[s.recv(1) for _ in range(100)]")?;
            subject.start(
                "hand_back_with_full_table(s, first=lambda: (s.send(b'!'), [s.recv(1) for _ in range(200)])), \
                 len(s.recv(1800, socket.MSG_WAITALL))",
            )?;
            peer.read_exact(&mut [0])?;
            (0..2000).try_for_each(|_| peer.write_all(b"x"))?;
            assert_eq!(subject.result()?, "(None, 1800)");
        }
        assert_handed_back(&subject, CONNECTIONS);
        Ok(())
    })
}

#[test]
fn the_peers_fin_reaches_the_kernel() -> Result<()> {
    const CLOSE_WAIT: &str = "8";
    on(&WAYS, Family::V4, |rig| {
        let listener = listen(rig)?;
        let mut subject = rig.subject_with(|it| it.env("XLIO_KEEPER", "0"))?;
        // More often than there are spares.
        for _ in 0..3 {
            subject.run(format!("s = tcp({OWN_PORT})"))?;
            let (mut peer, _) = listener.accept()?;
            peer.write_all(&[0; 100])?;
            subject.run("[s.recv(1) for _ in range(100)]")?;
            peer.shutdown(Shutdown::Write)?;
            subject.run("s.recv(1), hand_back_with_full_table(s)")?;
            let state = "s.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0]";
            assert_eq!(subject.run(state)?, CLOSE_WAIT);
        }
        assert_handed_back(&subject, 3);
        Ok(())
    })
}

#[test]
fn unread_datagrams_reach_the_kernel() -> Result<()> {
    unread_datagrams(None)
}

#[test]
fn unread_multicast_reaches_the_kernel() -> Result<()> {
    unread_datagrams(Some("239.1.2.3"))
}

fn unread_datagrams(group: Option<&str>) -> Result<()> {
    on(&WAYS, Family::V4, |rig| {
        let sender = rig.sender(7001)?;
        group.map(|it| sender.connect((it, PORT))).transpose()?;
        // Under the lower limit the spares' numbers are of no use, and the keeper steps in.
        for (keeper, limit) in [("0", 1024), ("1", 32)] {
            let mut subject = rig.subject_with(|it| it.env("XLIO_KEEPER", keeper))?;
            subject.run(format!("u = bound({PORT}, {:?})", group.unwrap_or("")))?;
            subject.bypasses_in(|it| {
                (0..100).try_for_each(|_| sender.send(b"early").map(drop))?;
                it.run("[u.recv(9) for _ in range(100)]").map(drop)
            })?;
            for text in ["a", "b", "c"] {
                sender.send(text.as_bytes())?;
            }
            subject.run(format!(
                "u.recv(9, socket.MSG_PEEK), hand_back_with_full_table(u, {limit})"
            ))?;
            sender.send(b"end")?;
            assert_eq!(subject.run("before(u)")?, "a,b,c");
            assert_handed_back(&subject, 1);
            subject.run("u.close()")?;
        }
        Ok(())
    })
}

#[test]
fn the_keeper_refuses_connections_before_its_table_is_full() -> Result<()> {
    on(&[Way::Packet, Way::Copying], Family::V4, |rig| {
        let mut subject = rig.subject()?;
        subject.run("s = tcp()")?;
        subject.bypasses("s")?;
        let keeper = rig.keeper()?;
        rig.sh(format!("prlimit --pid {keeper} --nofile=64"))?;
        let (listener, mut peers) = (listen(rig)?, Vec::new());
        subject.run("crowd = []")?;
        for _ in 0..70 {
            subject.run(format!("crowd.append(tcp({OWN_PORT}))"))?;
            let (mut peer, _) = listener.accept()?;
            peer.write_all(&[b'x'; 101])?;
            peers.push(peer);
            subject.run("[crowd[-1].recv(1) for _ in range(100)]")?;
        }
        let log = subject.log();
        assert!(log.contains("the keeper is short of descriptors"), "{log}");
        let is_free = |fd: &u32| std::fs::read_link(format!("/proc/{keeper}/fd/{fd}")).is_err();
        assert!((0..64).filter(is_free).count() >= 4);
        subject.bypasses("s")?;
        let last_bytes = "{hand_back_with_full_table(it) or it.recv(9) for it in crowd}";
        assert_eq!(subject.run(last_bytes)?, "{b'x'}");
        Ok(())
    })
}
