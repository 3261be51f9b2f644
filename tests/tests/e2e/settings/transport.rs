//! Keys that change what is sent, and how much is held.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::Result;
use xlio_tests::{Counters, require_root};

use super::Program;

/// Writes until the socket has stayed full for a while, and gives the total.
const FILL: &str = "s.setblocking(False)|result = 0|while select.select([], [s], [], 0.3)[1]:| result += s.send(bytes(16384))";

/// How much a connection takes when nothing is acknowledged.
fn held(settings: &str) -> Result<u64> {
    let mut program = Program::start(settings)?;
    let _peer = program.connect()?;
    program.net.set_loss(100.0)?;
    Ok(program.run(FILL)?.parse()?)
}

/// What `code` puts on the wire when nothing is acknowledged.
fn sent_unacknowledged(settings: &str, code: &str) -> Result<Counters> {
    let mut program = Program::start(settings)?;
    let _peer = program.connect()?;
    program.net.set_loss(100.0)?;
    let before = program.net.client.counters()?;
    program.run(code)?;
    Ok(program.net.client.counters()? - before)
}

#[test]
fn wmem() -> Result<()> {
    for limit in [256 << 10, 1 << 20] {
        let held = held(&format!("wmem={limit}"))?;
        assert!((limit / 2..=limit).contains(&held), "{held} of {limit}");
    }
    Ok(())
}

#[test]
fn nginx_workers_num_selects_the_profile() -> Result<()> {
    let held = held("workers_num=2")?;
    assert!((1..=2 << 20).contains(&held), "{held}");
    Ok(())
}

#[test]
fn memory_limit() -> Result<()> {
    if !require_root("a send queue beyond the kernel's limit") {
        return Ok(());
    }
    let (limited, free) = (held("wmem=64M, memory_limit=16M")?, held("wmem=64M")?);
    assert!(
        limited <= 16 << 20 && free > 32 << 20,
        "{limited} and {free}"
    );
    Ok(())
}

#[test]
fn mtu_and_mss() -> Result<()> {
    // Timestamps take 12 bytes of each segment.
    for (settings, payload) in [
        ("", 1448..=1460),
        ("mtu=1000", 948..=960),
        ("mss=700", 688..=700),
    ] {
        let mut program = Program::start(settings)?;
        let mut peer = program.connect()?;
        program.run("s.sendall(bytes(8000))")?;
        peer.read_exact(&mut [0; 8000])?;
        // SAFETY: the struct is plain numbers, and the kernel writes at most `length` bytes of it.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let mut length = size_of_val(&info) as u32;
            libc::getsockopt(
                peer.as_raw_fd(),
                libc::SOL_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &mut length,
            );
            info
        };
        assert!(
            payload.contains(&info.tcpi_rcv_mss),
            "{settings:?}: segments of {}",
            info.tcpi_rcv_mss
        );
    }
    Ok(())
}

#[test]
fn nodelay() -> Result<()> {
    let writes = "for _ in range(8): s.send(b'x'); select.select([s], [], [], 0.002)";
    let nagle = sent_unacknowledged("", writes)?.frames;
    let nodelay = sent_unacknowledged("nodelay.enable=on", writes)?.frames;
    assert!(nagle < 8 && nodelay >= 8, "{nagle} and {nodelay} frames");
    Ok(())
}

#[test]
fn nodelay_byte_threshold() -> Result<()> {
    let frames = |len: u32| {
        let writes = format!("for _ in range(20): s.send(bytes({len}))");
        let settings = "nodelay.enable=on, byte_threshold=100, autocork=off";
        sent_unacknowledged(settings, &writes).map(|sent| sent.frames)
    };
    let (short, long) = (frames(1)?, frames(100)?);
    assert!(short < 20 && long >= 20, "{short} and {long} frames");
    Ok(())
}

#[test]
fn congestion_control() -> Result<()> {
    let burst = "s.send(bytes(60000))|select.select([s], [], [], 0.02)";
    for (algorithm, expected) in [
        ("cubic", 14_000..30_000),
        ("lwip", 14_000..30_000),
        ("disable", 55_000..90_000),
    ] {
        let sent = sent_unacknowledged(&format!("congestion_control={algorithm}"), burst)?.bytes;
        assert!(expected.contains(&sent), "{algorithm}: {sent} bytes");
    }
    Ok(())
}

#[test]
fn quickack() -> Result<()> {
    // In a conversation, acknowledgements otherwise ride on the replies.
    for (settings, expected) in [("quickack=off", 200..300), ("quickack=on", 380..450)] {
        let mut program = Program::start(settings)?;
        let mut peer = program.connect()?;
        let before = program.net.client.counters()?;
        program.begin("for _ in range(200): s.recv(1); s.send(b'x')")?;
        for _ in 0..200 {
            peer.write_all(b"x")?;
            peer.read_exact(&mut [0])?;
        }
        let frames = (program.net.client.counters()? - before).frames;
        assert!(expected.contains(&frames), "{settings}: {frames} frames");
    }
    Ok(())
}

#[test]
fn linger_0() -> Result<()> {
    for (settings, expected) in [
        ("linger_0=off", Ok(0)),
        ("linger_0=on", Err(ErrorKind::ConnectionReset)),
    ] {
        let mut program = Program::start(settings)?;
        let mut peer = program.connect()?;
        peer.set_read_timeout(Some(Duration::from_secs(30)))?;
        program.run("s.close()")?;
        assert_eq!(peer.read(&mut [0]).map_err(|error| error.kind()), expected);
    }
    Ok(())
}

#[test]
fn override_rcvbuf_limit() -> Result<()> {
    for (floor, expected) in [("0", 1..20), ("200000", 40..41)] {
        let mut program = Program::start(&format!("override_rcvbuf_limit={floor}"))?;
        let peer = program.bind_udp()?;
        program.run("s.setsockopt(SOL_SOCKET, SO_RCVBUF, 4096)")?;
        for _ in 0..40 {
            peer.send(&[0; 1000])?;
        }
        let drain = "time.sleep(0.2)|result = 0|while select.select([s], [], [], 0.2)[0]: s.recv(2000); result += 1";
        let kept: u32 = program.run(drain)?.parse()?;
        assert!(
            expected.contains(&kept),
            "{kept} datagrams with a floor of {floor}"
        );
    }
    Ok(())
}

#[test]
fn a_vlan_tag_goes_on_a_sockets_frames() -> Result<()> {
    let mut program = Program::start("")?;
    let mut peer = program.connect()?;
    let rules = "add table netdev t; add chain netdev t c { type filter hook ingress device veth0 priority 0; };
                 add rule netdev t c vlan id 5 counter drop";
    program.net.server.command("nft").arg(rules).run()?;
    program.run("s.setsockopt(SOL_SOCKET, 2824, 5)|s.send(b'tagged')")?;
    xlio_tests::wait_until("a tagged frame comes", || {
        let listing = program
            .net
            .server
            .command("nft")
            .words("list ruleset")
            .run()?;
        Ok(listing.number_after("packets")? > 0.0)
    })?;
    program.run("s.setsockopt(SOL_SOCKET, 2824, 0)")?;
    Ok(peer.read_exact(&mut [0; 6])?)
}

#[test]
fn a_connection_at_rest_is_handed_back_in_silence() -> Result<()> {
    let mut program = Program::start("quickack=true")?;
    let mut peer = program.connect()?;
    let before = program.net.client.counters()?;
    // SO_ZEROCOPY, which only the kernel implements.
    program.run("s.setsockopt(SOL_SOCKET, 60, 1)")?;
    assert_eq!((program.net.client.counters()? - before).tcp_out_segs, 0);
    program.run("s.send(b'!')")?;
    peer.read_exact(&mut [0])?;
    assert_eq!((program.net.client.counters()? - before).tcp_out_segs, 1);
    Ok(())
}

/// The program makes no call after its flood, and housekeeping would otherwise take a minute.
#[test]
fn autocork() -> Result<()> {
    const WRITES: usize = 20_000;
    let frames = |autocork: bool| {
        let settings = "nodelay.enable=true; congestion_control=disable; periodic_drain_msec=60000";
        let mut program = Program::start(&format!("{settings}; autocork={autocork}"))?;
        let mut peer = program.connect()?;
        let before = program.net.client.counters()?;
        program.run(&format!("list(map(s.send, [b'x'] * {WRITES}))"))?;
        peer.set_read_timeout(Some(std::time::Duration::from_secs(20)))?;
        peer.read_exact(&mut [0; WRITES])?;
        anyhow::Ok((program.net.client.counters()? - before).frames)
    };
    let without = frames(false)?;
    assert!(without > WRITES as u64 / 2, "{without}");
    // A writer that loses its processor has left a write waiting, and its next ones are not held.
    xlio_tests::wait_until("writes are joined", || Ok(frames(true)? * 2 < without))
}

#[test]
fn autocork_holds_an_answer_only_among_several_and_never_for_good() -> Result<()> {
    // `answer` says whether its frame was still to leave when the call returned.
    let prepare = "poller = select.epoll()|poller.register(first, 1)|poller.register(s, 1)|\
        frames = lambda: open('/proc/self/net/dev').read().split('veth0:')[1].split()[9]|\
        def answer(ready):| while len(poller.poll()) < len(ready): pass| for it in ready: it.recv(1)|\
        \x20before = frames()| s.send(b'!')| return before == frames()";
    let ever_holds = |autocork: u8, several: bool| -> Result<bool> {
        let mut program = Program::start(&format!("nodelay.enable=true; autocork={autocork}"))?;
        let mut first = program.connect()?;
        program.run("first = s")?;
        let mut second = program.connect()?;
        program.run(prepare)?;
        for _ in 0..100 {
            first.write_all(if several { b"?" } else { b"" })?;
            second.write_all(b"?")?;
            let ready = if several { "[first, s]" } else { "[s]" };
            let held = program.run(&format!("result = answer({ready})"))? == "True";
            // The program makes no further call.
            second.set_read_timeout(Some(std::time::Duration::from_secs(20)))?;
            second.read_exact(&mut [0])?;
            if held {
                return Ok(true);
            }
        }
        Ok(false)
    };
    assert!(!ever_holds(1, false)? && !ever_holds(0, true)?);
    // A thread that has left an answer waiting is soon given no more tries, so each is a new program.
    xlio_tests::wait_until("an answer is held", || ever_holds(1, true))?;
    Ok(())
}
