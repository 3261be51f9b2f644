//! Connection tracking stays true.

use std::io::Read;
use std::net::TcpListener;

use xlio_tests::Signal;

use super::*;

const STRICT: &str = "ct state invalid drop; ct state established accept";
/// The seconds by which the keeper extends an entry.
const LEASE: u32 = 300;

/// A connection from the subject's `s` that is accelerated, and the kernel's end of it.
fn connect(rig: &Rig, subject: &mut Subject<'_>) -> Result<std::net::TcpStream> {
    let client = &rig.net.client;
    let listener = client.enter(|| TcpListener::bind(client.address(rig.family, 0)))?;
    subject.run(format!("s = tcp({})", listener.local_addr()?.port()))?;
    let (mut stream, _) = listener.accept()?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    subject.bypasses_in(|subject| {
        subject.start("exchange(s)")?;
        for _ in 0..200 {
            let mut message = [0; 8];
            stream.read_exact(&mut message)?;
            stream.write_all(&message)?;
        }
        subject.result().map(drop)
    })?;
    Ok(stream)
}

#[test]
fn a_connection_is_accepted_after_its_hand_back() -> Result<()> {
    const LEN: u64 = 20_000_000;
    let write = format!("s.sendall(bytes({LEN}))");
    let then_exit = format!("{write}; os._exit(0)");
    let then_pass_on = format!("{write}; in_child(lambda: s.sendall(bytes({LEN}))); s.close()");
    everywhere(|rig| {
        rig.filter(&format!("{STRICT}; drop"), STRICT)?;
        for (code, len) in [(&then_pass_on, 2 * LEN), (&then_exit, LEN)] {
            let mut subject = rig.subject()?;
            let mut stream = connect(rig, &mut subject)?;
            subject.start(code)?;
            let received = std::io::copy(&mut stream, &mut std::io::sink());
            assert_eq!(received.with_context(|| subject.log())?, len);
        }
        Ok(())
    })
}

#[test]
fn a_udp_entry_lives_as_long_as_its_flow() -> Result<()> {
    everywhere(|rig| {
        rig.filter("ct state established accept; drop", "")?;
        rig.sh("cd /proc/sys/net/netfilter; echo 3 >nf_conntrack_udp_timeout; echo 3 >nf_conntrack_udp_timeout_stream")?;
        let mut subject = rig.subject()?;
        subject.run("u = udp()")?;
        subject.bypasses("u")?;
        subject.run("[(exchange(u, 1), time.sleep(0.05)) for _ in range(90)]")?;
        // The replies are fragments, which most rings leave to the kernel.
        let large = "sum(u.send(bytes(3000)) == len(u.recv(4000)) for _ in range(20))";
        assert_eq!(subject.run(large)?, "20");
        subject.bypasses("u")?;
        wait_until("the entry expires once the flow is silent", || {
            std::thread::sleep(Duration::from_millis(500));
            Ok(entries(rig, "udp")? == 0)
        })
    })
}

#[test]
fn fragmented_ipv6_datagrams_arrive() -> Result<()> {
    on(&WAYS, Family::V6, |rig| {
        rig.filter("ct state established accept; drop", "")?;
        let mut subject = rig.subject()?;
        subject.run("u = udp(); exchange(u, 2000)")?;
        if rig.way != Way::Mlx5 {
            subject.bypasses("u")?;
        }
        let large = "sum(u.send(bytes(3000)) == len(u.recv(4000)) for _ in range(20))";
        assert_eq!(subject.run(large)?, "20");
        Ok(())
    })
}

fn entries(rig: &Rig, with: &str) -> Result<usize> {
    let listed = rig.host().command("conntrack").arg("-L").run()?.stdout;
    Ok(listed.lines().filter(|line| line.contains(with)).count())
}

#[test]
fn entries_end_with_their_connections() -> Result<()> {
    everywhere(|rig| {
        rig.filter(STRICT, STRICT)?;
        let no_entry_is_left = || {
            wait_until("no entry is established", || {
                std::thread::sleep(Duration::from_millis(100));
                Ok(entries(rig, "ESTABLISHED")? == 0)
            })
        };
        let mut subject = rig.subject_with(|it| it.env("XLIO_ADOPT_AFTER", "0"))?;
        let cycles = "for _ in range(300): s = tcp(); exchange(s, 3); s.close()";
        subject.run(cycles)?;
        let adopted = subject.log().matches(" interface=veth0").count();
        ensure!(
            (adopted >= 250) != (rig.way == Way::Kernel),
            "{}",
            subject.log()
        );
        no_entry_is_left()?;

        subject.run("s = tcp()")?;
        subject.bypasses("s")?;
        assert_eq!(entries(rig, "ESTABLISHED")?, 1);
        subject.process.stop(Signal::KILL)?;
        no_entry_is_left()
    })
}

#[test]
fn tracking_that_begins_later_picks_a_connection_up() -> Result<()> {
    everywhere(|rig| {
        let mut subject = rig.subject()?;
        subject.run("s = tcp()")?;
        subject.bypasses("s")?;
        rig.filter(&format!("{STRICT}; drop"), STRICT)?;
        wait_until("it has an entry", || {
            subject.run("exchange(s)")?;
            Ok(entries(rig, "ESTABLISHED")? == 1 && entries(rig, "UNREPLIED")? == 0)
        })?;
        subject.bypasses("s")
    })
}

/// The seconds until the only established entry expires.
fn seconds_left(rig: &Rig) -> Result<u32> {
    let listed = rig.sh("conntrack -L -p tcp --state ESTABLISHED")?;
    let seconds = listed.split_whitespace().nth(2).context("no entry")?;
    Ok(seconds.parse()?)
}

/// A first adoption keeps its admission from one call to the next, while the kernel has the connection.
#[test]
fn an_exec_during_a_first_adoption_leaves_the_entry_established() -> Result<()> {
    on(&[Way::Packet], Family::V4, |rig| {
        rig.filter(STRICT, STRICT)?;
        let mut subject = rig.subject_with(|it| it.always_adopting(false))?;
        subject.run("s = tcp(); s.set_inheritable(True); exchange(s, 15); s.setblocking(False)")?;
        let has_whole_timeout = || Ok(seconds_left(rig)? > LEASE);
        wait_until("the last reply is acknowledged", has_whole_timeout)?;
        wait_until("it is leased", || {
            // This sends no packet, which would restart the entry's timer.
            subject.run("with contextlib.suppress(BlockingIOError): s.recv(1)")?;
            Ok(seconds_left(rig)? <= LEASE)
        })?;
        subject.start("os.execvp('sleep', ['sleep', '60'])")?;
        wait_until("it has the whole timeout", has_whole_timeout)
    })
}

/// So it does not stay for days if the keeper is killed too.
#[test]
fn an_entry_has_a_short_lease_while_its_connection_is_accelerated() -> Result<()> {
    on(&[Way::Packet], Family::V4, |rig| {
        let seconds_left = || {
            std::thread::sleep(Duration::from_millis(100));
            seconds_left(rig)
        };
        rig.filter(STRICT, STRICT)?;
        let mut subject = rig.subject()?;
        subject.run("s = tcp()")?;
        subject.bypasses("s")?;
        wait_until("it is leased", || Ok(seconds_left()? <= LEASE))?;

        subject.process.signal(Signal::STOP)?;
        let mut last = seconds_left()?;
        wait_until("the keeper renews it for a stopped process", || {
            let left = seconds_left()?;
            // The kernel's probe, as it stands in, brings the whole timeout back for a moment.
            Ok(left > std::mem::replace(&mut last, left) && left <= LEASE)
        })?;
        subject.process.signal(Signal::CONT)?;
        wait_until("it is back", || Ok(subject.log().contains("was stopped")))?;
        subject.bypasses("s")?;
        wait_until("it is leased again", || Ok(seconds_left()? <= LEASE))?;

        // Without a route, no packet of the kernel's restarts the timer.
        rig.sh("ip route add blackhole 198.18.0.1")?;
        wait_until("it has the whole timeout", || Ok(seconds_left()? > LEASE))
    })
}
