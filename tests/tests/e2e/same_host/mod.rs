//! Connections within one host, which need no privilege and no setting.

mod trust;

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
        // Some tests count on an offer at the 32nd call, which the search of the code would put off.
        .env("XLIO_CHECK_INLINE_CALLS", "0")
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
        xlio_tests::wait_until("the kernel has collected their Unix sockets", || {
            // Any close of a Unix socket starts the collector, unless it is running at that moment.
            drop(std::os::unix::net::UnixDatagram::unbound()?);
            let sockets = host.enter(|| fs::read_to_string("/proc/thread-self/net/unix"))?;
            Ok(!sockets.contains("xlio-local"))
        })?;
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
fn redis_and_its_client_as_two_users() -> Result<()> {
    if !require_root("changing users") {
        return Ok(());
    }
    let host = Host::alone()?;
    let as_user = |user, words: String| host.command_as(user, Path::Local, &words);
    let mut server = as_user("redis", format!("redis-server --port {PORT} --save"))?
        .arg("")
        .spawn()?;
    server.wait_for_port(PORT)?;
    let client = as_user("www-data", format!("redis-cli -p {PORT} -r 4000 incr n"))?.run()?;
    assert!(
        client.stdout.ends_with("\n4000\n") && client.stderr.is_empty(),
        "{client}"
    );
    assert!(host.counters()?.tcp_out_segs < FEW_SEGMENTS);
    Ok(())
}

#[test]
fn an_end_that_has_dropped_root_proves_that_it_holds_its_socket() -> Result<()> {
    if !require_root("changing users") {
        return Ok(());
    }
    const PROGRAM: &str = "
import encodings.idna, os, socket, sys
listener = socket.create_server(('127.0.0.1', 0))
is_server = os.fork() == 0
uid, when = (1000, sys.argv[1]) if is_server else (1001, sys.argv[2])
if when == 'before': os.setuid(uid)
s = listener.accept()[0] if is_server else socket.create_connection(listener.getsockname())
if when == 'after': os.setuid(uid)
for i in range(2000):
    s.sendall(b'%64d' % i)
    assert s.recv(64, socket.MSG_WAITALL) == b'%64d' % i
assert is_server or os.wait()[1] == 0
";
    for (server, client) in [
        ("before", "never"),
        ("after", "before"),
        ("before", "after"),
        ("after", "after"),
    ] {
        let host = Host::alone()?;
        let python = host
            .command("/usr/bin/python3")
            .args(["-c", PROGRAM, server, client]);
        let log = python
            .path(Path::Local)
            .env("XLIO_TRACELEVEL", "details")
            .run()?
            .stderr;
        assert!(host.counters()?.tcp_out_segs < 2000, "{log}");
    }
    Ok(())
}

/// The server has the descriptors for its clients and little more, as systemd's default leaves a pooler.
#[test]
fn five_hundred_client_processes() -> Result<()> {
    const PROGRAM: &str = "
import os, resource
from socket import *
limit = (600, 4096)
resource.setrlimit(resource.RLIMIT_NOFILE, limit)
listener = create_server(('127.0.0.1', 0), backlog=500)
for _ in range(500):
    if os.fork() == 0:
        s = socket(); s.connect(listener.getsockname())
        while data := s.recv(64): s.send(data)
        os._exit(0)
clients = [listener.accept()[0] for _ in range(500)]
def exchange(rounds):
    for _ in range(rounds):
        for s in clients: s.send(b'%d' % s.fileno())
        for s in clients: assert s.recv(64) == b'%d' % s.fileno()
def segments():
    return int([line for line in open('/proc/net/snmp') if line.startswith('Tcp')][1].split()[11])
exchange(4)
for _ in range(20):
    before = segments()
    exchange(2)
    if segments() == before: break
else: raise SystemExit('the kernel still sent %d segments' % (segments() - before))
assert resource.getrlimit(resource.RLIMIT_NOFILE) == limit
for s in clients: s.close()
for _ in clients: assert os.wait()[1] == 0
";
    let host = Host::alone()?;
    let python = host.command("/usr/bin/python3").args(["-S", "-c", PROGRAM]);
    preloaded(python).env("XLIO_ADOPT_AFTER", "2").run()?;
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

/// Runs a preloaded Python program under a filter like that of Debian's Redis unit.
fn run_without_netlink(program: &str) -> Result<()> {
    const LAUNCHER: &str = "
import ctypes, os, struct, sys
SOCKET, AF_NETLINK, EAFNOSUPPORT = {'x86_64': 41, 'aarch64': 198}[os.uname().machine], 16, 97
LOAD, JUMP_IF, RETURN, ERRNO, ALLOW = 0x20, 0x15, 6, 0x50000, 0x7fff0000
rules = [(LOAD, 0, 0, 0), (JUMP_IF, 0, 3, SOCKET), (LOAD, 0, 0, 16), (JUMP_IF, 0, 1, AF_NETLINK),
         (RETURN, 0, 0, ERRNO | EAFNOSUPPORT), (RETURN, 0, 0, ALLOW)]
code = ctypes.create_string_buffer(b''.join(struct.pack('HBBI', *rule) for rule in rules))
prctl, NO_NEW_PRIVS, SECCOMP = ctypes.CDLL(None).prctl, 38, 22
assert prctl(NO_NEW_PRIVS, 1, 0, 0, 0) == 0 == prctl(SECCOMP, 2, struct.pack('HP', len(rules), ctypes.addressof(code)))
os.execve(sys.executable, ['python3', '-c', sys.argv[1]], {'LD_PRELOAD': sys.argv[2]})
";
    let host = Host::alone()?;
    let python = host
        .command("/usr/bin/python3")
        .args(["-c", LAUNCHER, program]);
    python.arg(xlio_tests::library()?).run().map(drop)
}

/// The server takes turns among them, so that a reading of the kernel's table meets most in mid-exchange.
#[test]
fn many_busy_connections_without_netlink() -> Result<()> {
    run_without_netlink(
        "
import os, resource, time
from socket import *
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
listener = create_server(('127.0.0.1', 0))
if os.fork() == 0:
    ends = [listener.accept()[0] for _ in range(100)]
    while all([s.recv(1) for s in ends]):
        for s in ends: s.send(b'x')
    os._exit(0)
ends = [create_connection(listener.getsockname()) for _ in range(100)]
def segments():
    return int([line for line in open('/proc/net/snmp') if line.startswith('Tcp')][1].split()[11])
deadline, before = time.monotonic() + 40, None
while before != (before := segments()):
    assert time.monotonic() < deadline
    for _ in range(20):
        for s in ends: s.send(b'x')
        for s in ends: s.recv(1)
for s in ends: s.close()
assert os.wait()[1] == 0
",
    )
}

/// As a proxy in front of Redis, both under Debian's units. Each has keepalive settings of its own.
#[test]
fn ends_that_both_lack_netlink() -> Result<()> {
    const PROGRAM: &str = "
import os, time
from socket import *
listener = create_server(('127.0.0.1', 0))
is_server = os.fork() == 0
s = listener.accept()[0] if is_server else create_connection(listener.getsockname())
s.setsockopt(SOL_SOCKET, SO_KEEPALIVE, is_server), s.setsockopt(IPPROTO_TCP, TCP_KEEPIDLE, 300)
def segments():
    return int([line for line in open('/proc/net/snmp') if line.startswith('Tcp')][1].split()[11])
while is_server and (data := s.recv(1)) == b'x': s.send(data)
deadline, before = time.monotonic() + 30, None
while not is_server and before != (before := segments()):
    assert time.monotonic() < deadline
    for _ in range(200): s.send(b'x'), s.recv(1)
assert (s.getsockopt(SOL_SOCKET, SO_KEEPALIVE), s.getsockopt(IPPROTO_TCP, TCP_KEEPIDLE)) == (is_server, 300)
s.close()
assert is_server or os.wait()[1] == 0
";
    run_without_netlink(PROGRAM)
}

/// Each connection asks at another call, so one meets each step of the pairing.
#[test]
fn the_program_never_sees_our_keepalive_timer() -> Result<()> {
    run_without_netlink(
        "
from socket import *
listener = create_server(('127.0.0.1', 0))
for moment in range(14, 30):
    for asker in range(2):
        ends = [create_connection(listener.getsockname()), listener.accept()[0]]
        for _ in range(moment):
            for s, peer in ends, ends[::-1]: s.send(b'x'), peer.recv(1)
        assert ends[asker].getsockopt(SOL_SOCKET, SO_KEEPALIVE) == 0
        for s in ends: s.close()
",
    )
}

/// As an HTTP client may, whenever it puts a connection back into its pool.
#[test]
fn a_program_that_sets_keepalive_for_each_request_is_paired() -> Result<()> {
    const PROGRAM: &str = "
from socket import *
listener = create_server(('127.0.0.1', 0))
ends = [create_connection(listener.getsockname()), listener.accept()[0]]
for _ in range(2000):
    for s, peer in ends, ends[::-1]:
        s.setsockopt(SOL_SOCKET, SO_KEEPALIVE, 1), s.setsockopt(IPPROTO_TCP, TCP_KEEPIDLE, 60)
        s.send(b'x'), peer.recv(1)
";
    let host = Host::alone()?;
    let before = host.counters()?;
    preloaded(host.command("/usr/bin/python3").args(["-c", PROGRAM])).run()?;
    assert!((host.counters()? - before).tcp_out_segs < FEW_SEGMENTS);
    Ok(())
}

/// As two of HAProxy's workers would be.
#[test]
fn ends_that_both_lack_proc() -> Result<()> {
    if !require_root("chroot") {
        return Ok(());
    }
    const PROGRAM: &str = "
import encodings.idna, os, socket
listener = socket.create_server(('127.0.0.1', 0))
is_server = os.fork() == 0
os.chroot('.'); os.setuid(1000 + is_server)
s = listener.accept()[0] if is_server else socket.create_connection(listener.getsockname())
for i in range(2000):
    s.sendall(b'%64d' % i)
    assert s.recv(64, socket.MSG_WAITALL) == b'%64d' % i
assert is_server or os.wait()[1] == 0
";
    let host = Host::alone()?;
    let python = host.command("/usr/bin/python3").args(["-c", PROGRAM]);
    let python = python.path(Path::Local).env("XLIO_TRACELEVEL", "details");
    let log = python.run()?.stderr;
    assert!(host.counters()?.tcp_out_segs < 2000, "{log}");
    Ok(())
}

#[test]
fn a_program_never_sees_the_options_of_its_flag() -> Result<()> {
    const PROGRAM: &str = "
import subprocess
from socket import *
IP_FREEBIND, IP_BIND_ADDRESS_NO_PORT, IP_RECVERR_RFC4884, IP_MULTICAST_ALL = 15, 24, 26, 49
listener = create_server(('127.0.0.1', 0))
def is_raised(s):
    port = 'sport = %d and dport = %d' % (s.getsockname()[1], s.getpeername()[1])
    return 'mc_loop' not in subprocess.check_output(['/bin/ss', '-tn', '--inet-sockopt', port], env={}, text=True)
def calling():
    a, b = create_connection(listener.getsockname()), listener.accept()[0]
    for s in [b] * 40 + [a] * 40: s.send(b'x')
    assert is_raised(a)
    return a, b
for name, default in [(IP_MULTICAST_LOOP, 1), (IP_MULTICAST_ALL, 1), (IP_RECVERR_RFC4884, 0),
                      (IP_FREEBIND, 0), (IP_BIND_ADDRESS_NO_PORT, 0)]:
    a, b = calling()
    a.setsockopt(IPPROTO_IP, name, 1 - default)
    assert a.getsockopt(IPPROTO_IP, name) == 1 - default
    a, b = calling()
    assert a.getsockopt(IPPROTO_IP, name) == default and not is_raised(a)
for _ in range(4000): a.send(b'x'), b.recv(64), b.send(b'x'), a.recv(64)
";
    let host = Host::alone()?;
    preloaded(host.command("/usr/bin/python3").args(["-c", PROGRAM])).run()?;
    assert!(host.counters()?.tcp_out_segs < 4000);
    Ok(())
}

/// As a HAProxy at its limit of connections. Only a part of each invitation fits.
#[test]
fn a_server_without_threads_or_descriptors_to_spare_leaks_none() -> Result<()> {
    if !require_root("changing users") {
        return Ok(());
    }
    const PROGRAM: &str = "
import contextlib, encodings.idna, os, resource
from socket import *
listener = create_server(('127.0.0.1', 0))
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
os.setuid(1000); resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
for free in range(1, 7):
    a, b = create_connection(listener.getsockname()), listener.accept()[0]
    for _ in range(40): a.send(b'x')
    for _ in range(40): b.recv(1)
    held = []
    with contextlib.suppress(OSError):
        while True: held.append(os.open('/', os.O_PATH))
    for _ in range(free): os.close(held.pop())
    for _ in range(100): a.send(b'x')
    for file in held: os.close(file)
    a.close(); b.close()
for number in range(1024):
    with contextlib.suppress(FileNotFoundError):
        assert 'xlio-local' not in os.readlink('/proc/self/fd/%d' % number)
";
    let host = Host::alone()?;
    preloaded(host.command("/usr/bin/python3").args(["-c", PROGRAM])).run()?;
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
