//! A connection that must return to the kernel while it has no route waits there, as on Linux.

use std::io::Read;
use std::net::{Shutdown, TcpListener, TcpStream};

use super::*;

const PEER_PORT: u16 = PORT + 2;
/// More than the peer's window takes.
const WRITTEN: usize = 250_000;

/// Commands that take the route away, and that bring it back.
const OUTAGES: [(Family, &str, &str); 4] = [
    (
        Family::V4,
        "ip route add blackhole 198.18.0.1",
        "ip route del 198.18.0.1",
    ),
    (
        Family::V4,
        "ip address del 198.18.0.2/24 dev veth0",
        "ip address add 198.18.0.2/24 dev veth0",
    ),
    (
        Family::V6,
        "ip route add prohibit fd00::1",
        "ip route del fd00::1",
    ),
    (
        Family::V6,
        "ip link set veth0 down",
        "ip link set veth0 up; ip address add fd00::2/64 dev veth0 nodad",
    ),
];

/// Gives the subject an accelerated connection `s`, and returns its other end.
fn connect(subject: &mut Subject<'_>) -> Result<TcpStream> {
    let (client, family) = (&subject.rig.net.client, subject.rig.family);
    let listener = client.enter(|| TcpListener::bind(client.address(family, PEER_PORT)))?;
    let room = "(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)";
    subject.run(format!("s = tcp({PEER_PORT}, [{room}])"))?;
    let (mut peer, _) = listener.accept()?;
    peer.set_read_timeout(Some(TIMEOUT))?;
    subject.bypasses_in(|subject| {
        subject.start("exchange(s)")?;
        for _ in 0..200 {
            let mut question = [0; 8];
            peer.read_exact(&mut question)?;
            peer.write_all(&question)?;
        }
        subject.result().map(drop)
    })?;
    Ok(peer)
}

/// The subject writes, loses its route and runs `code`. All of it must arrive once the route is back.
fn loses_nothing(code: &str, has_peer_finished: bool) -> Result<()> {
    let scenario = |rig: &Rig, begin, end| {
        let mut subject = rig.subject()?;
        let mut peer = connect(&mut subject)?;
        subject.run(format!("s.sendall(bytes({WRITTEN}))"))?;
        if has_peer_finished {
            peer.shutdown(Shutdown::Write)?;
            assert_eq!(subject.run("s.recv(1)")?, "b''");
        }
        rig.sh(begin)?;
        subject.start(code)?;
        wait_until("the kernel has the rest", || {
            let line = rig.sh(format!("ss -Htn dport = {PEER_PORT}"))?;
            let send_queue = line.split_whitespace().nth(2);
            Ok(send_queue.is_some_and(|it| it != "0"))
        })
        .with_context(|| subject.log())?;
        rig.sh(end)?;
        let mut received = Vec::new();
        (peer.read_to_end(&mut received)).with_context(|| subject.log())?;
        ensure!(received == [0; WRITTEN], "{} bytes", received.len());
        Ok(())
    };
    OUTAGES.into_iter().try_for_each(|(family, begin, end)| {
        let ways = [Way::Kernel, Way::Packet, Way::Copying];
        on(&ways, family, |rig| scenario(rig, begin, end)).context(begin)
    })
}

#[test]
fn a_writer_exits_after_its_peer_has_finished() -> Result<()> {
    loses_nothing("os._exit(0)", true)
}

#[test]
fn a_writer_is_killed() -> Result<()> {
    loses_nothing("os.kill(os.getpid(), 9)", false)
}

#[test]
fn a_writer_sets_an_option_that_only_the_kernel_has() -> Result<()> {
    loses_nothing(
        "failures(lambda: s.setsockopt(1, 9999, 1), 1), s.shutdown(socket.SHUT_WR)",
        true,
    )
}
