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
        let shares = host.counters()?.tcp_out_segs < 2000;
        assert_eq!(shares, (server, client) != ("after", "after"), "{log}");
        assert!(
            shares || log.contains("one end must run as the owner of its socket"),
            "{log}"
        );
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
fn a_program_meets_neither_the_option_nor_the_lock_of_its_offer() -> Result<()> {
    const PROGRAM: &str = "
import fcntl, os
from socket import *
IP_MULTICAST_ALL, IP_RECVERR_RFC4884 = 49, 26
listener = create_server(('127.0.0.1', 0))
def offered():
    a, b = create_connection(listener.getsockname()), listener.accept()[0]
    for _ in range(40): a.send(b'x')
    assert 'OFDLCK' in open('/proc/self/fdinfo/%d' % a.fileno()).read()
    return a, b
for name, default in (IP_MULTICAST_LOOP, 1), (IP_MULTICAST_ALL, 1), (IP_RECVERR_RFC4884, 0):
    a, b = offered()
    a.setsockopt(IPPROTO_IP, name, 1 - default)
    assert a.getsockopt(IPPROTO_IP, name) == 1 - default
    a, b = offered()
    assert a.getsockopt(IPPROTO_IP, name) == default
a, b = offered()
fcntl.lockf(a, fcntl.LOCK_EX | fcntl.LOCK_NB)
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
fn invitations_that_idle_peers_leave_unread_let_the_program_pass_descriptors() -> Result<()> {
    if !require_root("changing users") {
        return Ok(());
    }
    // Linux counts descriptors in transit for each user, across namespaces.
    const PROGRAM: &str = "
import array, os, resource, sys
from socket import *
listener = create_server(('127.0.0.1', 0), backlog=32)
here, there = socketpair()
if os.fork() == 0:
    here.close()
    clients = [socket() for _ in range(32)]
    for s in clients: s.connect(listener.getsockname())
    there.recv(1)
    for s in clients * 40: s.send(b'x')
    there.send(b'x'); there.recv(1); os._exit(0)
resource.setrlimit(resource.RLIMIT_NOFILE, (80, 4096))
os.setuid(int(sys.argv[1]))
servers = [listener.accept()[0] for _ in range(32)]
here.send(b'x'); here.recv(1)
for s in servers * 40: s.recv(1)
send_fds(here, [b'x'], [0])
assert os.wait()[1] == 0
";
    let host = Host::alone()?;
    let user = (20_000 + std::process::id() % 40_000).to_string();
    let python = preloaded(
        host.command("/usr/bin/python3")
            .args(["-c", PROGRAM, &user]),
    );
    let log = python.env("XLIO_TRACELEVEL", "details").run()?.stderr;
    assert!(
        log.contains("path=local") && log.contains("in transit"),
        "{log}"
    );
    Ok(())
}

/// The mock listens as the library does, and never reads. Linux counts descriptors in transit for each user.
#[test]
fn a_peer_that_hoards_invitations_gets_few_and_costs_others_nothing() -> Result<()> {
    if !require_root("changing users") {
        return Ok(());
    }
    const SERVER: &str = "
import os, resource, signal, sys
from socket import *
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 4096))
os.setuid(int(sys.argv[1]))
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
listener = socket(); listener.bind((b'', 5201)); listener.listen()
while True:
    with listener.accept()[0] as s:
        if os.fork() == 0:
            while data := s.recv(64): s.send(data)
            os._exit(0)
";
    const MOCK: &str = "
import os, signal, sys
from socket import *
os.setuid(1001)
def collect():
    hoard = []
    for _ in range(60):
        with socket() as s:
            s.connect((b'127.0.0.1', 5201)); s.send(b'x'); s.recv(1)
            ends = ['0100007F:%04X' % port for port in (5201, s.getsockname()[1])]
            peer = next(line.split()[9] for line in open('/proc/net/tcp') if line.split()[1:3] == ends)
            hoard.append(socket(AF_UNIX, SOCK_SEQPACKET))
            hoard[-1].bind(chr(0) + 'xlio-local-2-%x-%x' % (os.fstat(s.fileno()).st_ino, int(peer)))
            hoard[-1].listen()
            for option, value in (34, 0), (49, 0), (26, 1): s.setsockopt(IPPROTO_IP, option, value)
            for _ in range(30): s.send(b'x'), s.recv(1)
    for place in list(hoard):
        place.setblocking(False)
        try: hoard.append(place.accept()[0])
        except BlockingIOError: pass
    return hoard
# It lets the first ones go, which their senders do not live to see.
first = len(collect())
hoard = collect()
print('invitations', first - 60, len(hoard) - 60, flush=True); signal.pause()
";
    let host = Host::alone()?;
    let python = |program| host.command("/usr/bin/python3").args(["-Sc", program]);
    let user = 60_000 + std::process::id() % 5000;
    let mut server = preloaded(python(SERVER).arg(user.to_string())).spawn()?;
    server.wait_for_port(PORT)?;
    let mut mock = python(MOCK).spawn()?;
    mock.wait_for("it has counted", |it| it.stdout().ends_with('\n'))?;
    assert_eq!(mock.stdout(), "invitations 32 32\n");
    // The hoarder's own user has to do the inviting now, and another need not.
    for user in ["1001", "1002"] {
        const CLIENT: &str = "
import os, socket, sys
os.setuid(int(sys.argv[1]))
s = socket.socket(); s.connect((b'127.0.0.1', 5201))
for _ in range(2000): s.send(b'x'), s.recv(1)
";
        let before = host.counters()?;
        preloaded(python(CLIENT).arg(user)).run()?;
        assert!((host.counters()? - before).tcp_out_segs < 2000);
    }
    Ok(())
}

/// A process of the ends' own user, or of another, takes both names first or calls before the peer does.
#[test]
fn a_third_party_gets_nothing_at_the_meeting_place() -> Result<()> {
    if !require_root("changing users") {
        return Ok(());
    }
    const PROGRAM: &str = "
import os, subprocess, sys
from socket import *
INTRUDER = '''
import fcntl, os, sys
from socket import *
names = [chr(0) + name for name in sys.argv[2:]]
places = [socket(AF_UNIX, SOCK_SEQPACKET) for _ in names]
if sys.argv[1] == 'first':
    for place, name in zip(places, names): place.bind(name); place.listen(64); place.setblocking(False)
else:
    memory = os.memfd_create('rings', os.MFD_ALLOW_SEALING)
    os.ftruncate(memory, 1 << 20)
    fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    own = socket()
    handle = os.open('/proc/self/fd/%d' % own.fileno(), os.O_PATH)
    for place in places: place.connect(names[0])
    places[1].send(bytes(8)); send_fds(places[0], [bytes(8)], [memory, memory, handle])
print(flush=True); sys.stdin.read()
if sys.argv[1] == 'second': sys.exit(any(os.pread(memory, 1 << 20, 0)))
for place in places:
    try:
        while True: assert recv_fds(place.accept()[0], 999, 9)[:2] == (b'', [])
    except BlockingIOError: pass
'''
listener = create_server(('127.0.0.1', 0))
a = socket(); a.connect(listener.getsockname()); b = listener.accept()[0]
inodes = tuple(os.fstat(s.fileno()).st_ino for s in (a, b))
names = ['xlio-local-2-%x-%x' % order for order in (inodes, inodes[::-1])]
if sys.argv[1] == 'second':
    for _ in range(40): a.send(b'x')
intruder = subprocess.Popen([sys.executable, '-c', INTRUDER, sys.argv[1], *names],
                            user=int(sys.argv[2]), env={}, cwd='/', stdin=subprocess.PIPE, stdout=subprocess.PIPE)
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
        for user in ["0", "1001"] {
            let host = Host::alone()?;
            let python = host
                .command("/usr/bin/python3")
                .args(["-c", PROGRAM, turn, user]);
            let python = python.path(Path::Local).env("XLIO_TRACELEVEL", "details");
            let log = python.run()?.stderr;
            // That shows that the intruder had the right names.
            assert_eq!(turn == "first", log.contains("has taken the name"), "{log}");
        }
    }
    Ok(())
}

/// The victim's connection has an offer open, at which a mock leaves the file of a FUSE server that hangs.
#[test]
fn a_file_whose_close_hangs_holds_up_no_call() -> Result<()> {
    if !require_root("mounting FUSE") {
        return Ok(());
    }
    const VICTIM: &str = "
import encodings.idna, os, resource, sys
from socket import *
listener = create_server(('127.0.0.1', 0))
def connection(): return create_connection(listener.getsockname()), listener.accept()[0]
def exchange(ends):
    for _ in range(200):
        for a, b in ends, ends[::-1]: a.send(b'x'), b.recv(1)
os.setuid(1000)
if sys.argv[1] == 'no threads': resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
exchange(earlier := connection())
a, b = connection()
for _ in range(40): a.send(b'x')
print('xlio-local-2-%x-%x' % tuple(os.fstat(s.fileno()).st_ino for s in (a, b)), flush=True)
def segments():
    return int([line for line in open('/proc/net/snmp') if line.startswith('Tcp')][1].split()[11])
for line in sys.stdin:
    if line == 'leave\\n' and sys.argv[1] == 'no threads': os.execv(sys.executable, ['python3', '-uc', 'print(True)'])
    if line == 'leave\\n' and os.fork() == 0:
        exchange(ends := connection())
        before = segments()
        exchange(ends)
        print(segments() - before < 200 or '', flush=True); os._exit(0)
    if line == 'leave\\n': os.wait(); continue
    for _ in range(2100): a.send(b'x')
    exchange(earlier)
    print(flush=True)
";
    const MOCK: &str = "
import socket, subprocess, sys
victim = subprocess.Popen([sys.executable, '-c', sys.argv[1], sys.argv[2]], text=True,
    env={'LD_PRELOAD': sys.argv[3], 'XLIO_TRACELEVEL': 'details'}, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
name = victim.stdout.readline().strip()
file, server = hanging_file()
path = os.open('/proc/self/fd/%d' % file, os.O_PATH)
try:
    for files in [[file], [path], [file, path, file], [file] * 200] + [[file] * 3] * 6:
        caller = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        if caller.connect_ex(chr(0) + name): break
        socket.send_fds(caller, [bytes(8)], files)
        print(file=victim.stdin, flush=True)
        assert victim.stdout.readline()
    else: sys.exit('it takes them without limit')
    # A child pairs again, and a file that was left open does not hold `exec` up.
    print('leave', file=victim.stdin, flush=True)
    assert victim.stdout.readline().strip() == 'True'
    assert os.waitpid(server, os.WNOHANG) == (0, 0)
finally: os.kill(server, signal.SIGKILL)
victim.stdin.close()
sys.exit(victim.wait())
";
    for threads in ["threads", "no threads"] {
        let host = Host::alone()?;
        let mock = [include_str!("hanging_file.py"), MOCK].concat();
        let python = host
            .command("/usr/bin/python3")
            .args(["-c", &mock, VICTIM, threads]);
        let log = python.arg(xlio_tests::library()?).run()?.stderr;
        assert!(
            log.contains("path=local") && log.contains("that it could not close"),
            "{log}"
        );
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
