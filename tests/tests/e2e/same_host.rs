//! Connections within one host, which need no privilege and no setting.

use std::fs;
use std::net::SocketAddr;

use anyhow::Result;
use rustix::thread::CapabilitySet;
use xlio_tests::probe::payload;
use xlio_tests::{Command, Family, Host, Network, Path, require_root};

use crate::{PORT, probe, start_echo};

/// A ping makes at least 2000 round trips, which on the kernel is twice as many segments.
const FEW_SEGMENTS: u64 = 400;

/// Runs a ping, and says whether it bypassed the kernel.
fn ping(
    host: &Host,
    address: SocketAddr,
    server: impl Fn(Command<'_>) -> Command<'_>,
    client: impl Fn(Command<'_>) -> Command<'_>,
) -> Result<bool> {
    let before = host.counters()?;
    let server = start_echo(server(probe(host, format!("echo {address}"))))?;
    let output = client(probe(host, format!("ping tcp 0 {address}"))).run()?;
    assert_eq!(server.stderr() + &output.stderr, "");
    Ok((host.counters()? - before).tcp_out_segs < FEW_SEGMENTS)
}

fn preloaded(command: Command<'_>) -> Command<'_> {
    command
        .path(Path::Local)
        .without(CapabilitySet::NET_RAW | CapabilitySet::NET_ADMIN | CapabilitySet::BPF)
}

fn plain(command: Command<'_>) -> Command<'_> {
    command
}

#[test]
fn loopback_and_the_hosts_own_addresses_in_both_families() -> Result<()> {
    let (alone, net) = (Host::alone()?, Network::new()?);
    for host in [&alone, &net.server] {
        for family in Family::ALL {
            assert!(
                ping(host, host.address(family, PORT), preloaded, preloaded)?,
                "{family:?}"
            );
        }
        assert!(
            !host
                .enter(|| fs::read_to_string("/proc/thread-self/net/unix"))?
                .contains("xlio-local")
        );
    }
    Ok(())
}

#[test]
fn a_peer_that_is_not_preloaded_gets_plain_tcp() -> Result<()> {
    let host = Host::alone()?;
    assert!(!ping(
        &host,
        host.address(Family::V4, PORT),
        preloaded,
        plain
    )?);
    assert!(!ping(
        &host,
        host.address(Family::V6, PORT),
        plain,
        preloaded
    )?);
    Ok(())
}

#[test]
fn it_can_be_turned_off() -> Result<()> {
    let host = Host::alone()?;
    assert!(!ping(
        &host,
        host.address(Family::V4, PORT),
        preloaded,
        |command| preloaded(command).env("XLIO_LOCAL", "0")
    )?);
    Ok(())
}

#[test]
fn only_a_peer_of_the_same_user_shares_memory() -> Result<()> {
    if !require_root("changing users") {
        return Ok(());
    }
    const CLIENT: &str = "
import os, socket, sys
os.setuid(int(sys.argv[1]))
s = socket.create_connection(('127.0.0.1', 5201))
for i in range(2000):
    s.sendall(b'%64d' % i)
    assert s.recv(64, socket.MSG_WAITALL) == b'%64d' % i
";
    const SERVER: &str = "
import os, socket
os.setuid(1000)
l = socket.create_server(('127.0.0.1', 5201))
while True:
    s = l.accept()[0]
    while data := s.recv(64):
        s.sendall(data)
";
    let host = Host::alone()?;
    let python = |script| {
        host.command("/usr/bin/python3")
            .args(["-c", &format!("import encodings.idna\n{script}")])
            .path(Path::Local)
    };
    let mut server = python(SERVER).spawn()?;
    server.wait_for_port(PORT)?;
    for (user, shares) in [("1001", false), ("1000", true), ("0", false)] {
        let before = host.counters()?;
        python(CLIENT).arg(user).run()?;
        assert_eq!(
            (host.counters()? - before).tcp_out_segs < FEW_SEGMENTS,
            shares,
            "user {user}"
        );
    }
    Ok(())
}

#[test]
fn a_gibibyte_each_way() -> Result<()> {
    const BYTES: u64 = 1 << 30;
    let host = Host::alone()?;
    let end = |side| {
        preloaded(probe(
            &host,
            format!("exchange {side} {BYTES} {}", host.address(Family::V4, PORT)),
        ))
    };
    let mut server = end("listen").spawn()?;
    server.wait_for_port(PORT)?;
    let (client, server) = (end("connect").run()?, server.wait()?.success()?);
    for (output, seed) in [(client, 1), (server, 2)] {
        let digest = payload(std::io::sink(), BYTES, seed)?;
        assert!(
            output.stdout.contains(&format!("received={digest} ")),
            "{output}"
        );
    }
    // On a loaded machine a reader can stall, and the kernel then carries a stretch.
    let by_kernel = host.counters()?.bytes;
    assert!(by_kernel < BYTES, "the kernel carried {by_kernel} bytes");
    Ok(())
}

#[test]
fn redis_with_fifty_clients() -> Result<()> {
    let host = Host::alone()?;
    let mut server = preloaded(
        host.command("redis-server")
            .words(format!("--port {PORT} --save"))
            .arg(""),
    )
    .spawn()?;
    server.wait_for_port(PORT)?;
    preloaded(
        host.command("redis-benchmark")
            .words(format!("-p {PORT} -t incr -c 50 -n 100000 -q")),
    )
    .run()?;
    let by_kernel = host.counters()?.tcp_out_segs;
    assert!(by_kernel < 20_000, "the kernel sent {by_kernel} segments");
    let count = preloaded(
        host.command("redis-cli")
            .words(format!("-p {PORT} get counter:__rand_int__")),
    )
    .run()?;
    assert_eq!(count.stdout.trim(), "100000");
    Ok(())
}

/// Another user takes the rendezvous socket first, or comes to it before the peer does.
#[test]
fn a_third_party_gets_nothing_at_the_meeting_place() -> Result<()> {
    if !require_root("changing users") {
        return Ok(());
    }
    const PROGRAM: &str = "
import subprocess, sys
from socket import *
INTRUDER = '''
import sys
from socket import *
place, name = socket(AF_UNIX, SOCK_SEQPACKET), chr(0) + sys.argv[2]
if sys.argv[1] == 'first':
    place.bind(name); place.listen(64)
else:
    place.connect(name); place.send(bytes(64))
print(flush=True); sys.stdin.read(); place.setblocking(False)
try:
    while True:
        data, descriptors, _, _ = recv_fds(place.accept()[0] if sys.argv[1] == 'first' else place, 999, 9)
        assert not data and not descriptors
        if sys.argv[1] != 'first': break
except (BlockingIOError, ConnectionError): pass
'''
listener = create_server(('127.0.0.1', 0))
a = socket(); a.connect(listener.getsockname()); b = listener.accept()[0]
cookies = sorted(int.from_bytes(s.getsockopt(SOL_SOCKET, 57, 8), sys.byteorder) for s in (a, b))
if sys.argv[1] == 'second':
    for _ in range(40): a.send(b'x')
intruder = subprocess.Popen([sys.executable, '-c', INTRUDER, sys.argv[1], 'xlio-local-1-%x-%x' % tuple(cookies)],
                            user=1001, env={}, cwd='/', stdin=subprocess.PIPE, stdout=subprocess.PIPE)
assert intruder.stdout.readline()
if sys.argv[1] == 'second':
    b.recv(40, MSG_WAITALL)
for i in range(2000):
    a.sendall(b'%64d' % i)
    assert b.recv(64, MSG_WAITALL) == b'%64d' % i
intruder.stdin.close()
sys.exit(intruder.wait())
";
    for turn in ["first", "second"] {
        let host = Host::alone()?;
        host.command("/usr/bin/python3")
            .args(["-c", PROGRAM, turn])
            .path(Path::Local)
            .run()?;
        // That shows that the intruder had the right name.
        assert!(turn != "first" || host.counters()?.tcp_out_segs > FEW_SEGMENTS);
    }
    Ok(())
}

#[test]
fn ends_that_are_awake_make_no_system_call_and_no_file() -> Result<()> {
    const PROGRAM: &str = "
import os
from socket import *
listener = create_server(('127.0.0.1', 0))
os.write(1, b'')
a = socket(); a.connect(listener.getsockname()); b = listener.accept()[0]
def exchange(rounds):
    for _ in range(rounds):
        a.send(b'question'); b.recv(64); b.send(b'answer'); a.recv(64)
exchange(1000)
os.write(1, b'')
exchange(10000)
os.write(1, b'')
";
    let host = Host::alone()?;
    let preload = format!("LD_PRELOAD={}", xlio_tests::library()?.display());
    let strace = host
        .command("strace")
        .args(["-E", &preload, "/usr/bin/python3", "-c", PROGRAM]);
    let trace = strace.run()?.stderr;
    let [_, pairing, awake, _] = trace.split("write(1, \"\", 0)").collect::<Vec<_>>()[..] else {
        anyhow::bail!("{trace}");
    };
    // Housekeeping may hold a lock, or be asked to watch for a stall.
    let is_call = |line: &&str| line.contains('(') && !line.starts_with("futex");
    assert!(awake.lines().filter(is_call).count() < 10, "{awake}");
    assert!(awake.matches("futex(").count() < 1000, "{awake}");
    let makes_file = |line: &&str| {
        let named = line.starts_with("bind") && line.contains("sun_path=\"");
        named
            || ["O_CREAT", "O_TMPFILE", "mkdir", "mknod", "link("]
                .iter()
                .any(|sign| line.contains(sign) && !line.starts_with("readlink"))
    };
    assert!(
        pairing.contains("memfd_create") && !pairing.lines().any(|line| makes_file(&line)),
        "{pairing}"
    );
    Ok(())
}
