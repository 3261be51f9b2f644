//! Mocks that are not the other end, and peers that hoard descriptors or send harmful ones.

use anyhow::Result;
use xlio_tests::{Host, require_root};

use super::preloaded;
use crate::PORT;

const MOCK_PEER: &str = include_str!("mock_peer.py");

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
    for _ in range(2):
        there.recv(1)
        for s in clients * 40: s.send(b'x')
        there.send(b'x')
    there.recv(1); os._exit(0)
resource.setrlimit(resource.RLIMIT_NOFILE, (60, 4096))
os.setuid(int(sys.argv[1]))
servers = [listener.accept()[0] for _ in range(32)]
for _ in range(2):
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
    // Each has two descriptors, so all of them would be too many.
    assert!(
        (1..30).contains(&log.matches("path=local").count()),
        "{log}"
    );
    Ok(())
}

/// The mock asks for invitations, and never reads them. Linux counts descriptors in transit for each user.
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
import encodings.idna, select, signal
os.setuid(1001)
def collect():
    hoard = []
    for _ in range(60):
        with socket.create_connection(('127.0.0.1', 5201)) as s:
            control, doorbell, layout = call(s)
            control.send(message(layout, GREETING))
            while not select.select([control], [], [], 0)[0]: s.send(b'x'), s.recv(1)
            if control.recv(24, socket.MSG_PEEK): hoard.append(control)
    return hoard
# It lets the first ones go, which their senders do not live to see.
first = len(collect())
hoard = collect()
print('invitations', first, len(hoard), flush=True); signal.pause()
";
    let host = Host::alone()?;
    let python = |program: &str| host.command("/usr/bin/python3").args(["-Sc", program]);
    let user = 60_000 + std::process::id() % 5000;
    let mut server = preloaded(python(SERVER).arg(user.to_string())).spawn()?;
    server.wait_for_port(PORT)?;
    let mut mock = python(&[MOCK_PEER, MOCK].concat()).spawn()?;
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
fn a_third_party_gets_nothing_at_the_ends_names() -> Result<()> {
    if !require_root("changing users") {
        return Ok(());
    }
    const PROGRAM: &str = "
import os, subprocess, sys
from socket import *
INTRUDER = '''
import contextlib, sys
from socket import *
names = [chr(0) + name for name in sys.argv[2:]]
places = [socket(AF_UNIX, SOCK_SEQPACKET) for _ in names]
if sys.argv[1] == 'first':
    for place, name in zip(places, names): place.bind(name); place.listen(64); place.setblocking(False)
else:
    for place in places: place.connect(names[0]); place.send(bytes(8))
print(flush=True); sys.stdin.read()
def received(place):
    try: return recv_fds(place, 999, 9)[:2]
    except ConnectionResetError: return b'', []
if sys.argv[1] == 'second': sys.exit(any(received(place) != (b'', []) for place in places))
for place in places:
    try:
        while caller := place.accept()[0]:
            caller.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                while (message := received(caller)) != (b'', []): assert message == (bytes(8), [])
    except BlockingIOError: pass
'''
listener = create_server(('127.0.0.1', 0))
a = socket(); a.connect(listener.getsockname()); b = listener.accept()[0]
inodes = tuple(os.fstat(s.fileno()).st_ino for s in (a, b))
names = ['xlio-local-3-%x-%x' % order for order in (inodes, inodes[::-1])]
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
            let python = preloaded(python).env("XLIO_TRACELEVEL", "details");
            let log = python.run()?.stderr;
            // The first shows that the intruder had the right names.
            let outcome = if turn == "first" {
                "a third process at @xlio-local"
            } else {
                "path=local"
            };
            assert!(log.contains(outcome), "{log}");
            assert_eq!(turn == "first", !log.contains("path=local"), "{log}");
        }
    }
    Ok(())
}

/// Peers of several users send the file of a FUSE server that hangs, in place of memory.
#[test]
fn a_file_whose_close_hangs_holds_up_neither_calls_nor_exit_nor_exec() -> Result<()> {
    if !require_root("mounting FUSE") {
        return Ok(());
    }
    const VICTIM: &str = "
import encodings.idna, os, resource, sys
from socket import *
listener = create_server(('127.0.0.1', 5201))
os.setuid(1000)
if sys.argv[1] == 'no children': resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
print(flush=True)
while True:
    with listener.accept()[0] as s:
        while (data := s.recv(1)) == b'x': s.send(data)
    if data and sys.argv[1] == 'exec': os.execv('/bin/true', ['true'])
    if data: break
";
    const CLIENT: &str = "
import encodings.idna, os, socket
os.setuid(1001)
s = socket.create_connection(('127.0.0.1', 5201))
for _ in range(2000): s.send(b'x'), s.recv(1)
s.send(b'q')
";
    const MOCK: &str = "
import array, encodings.idna, select, subprocess, sys
def start(program, **options):
    environment = {'LD_PRELOAD': sys.argv[4], 'XLIO_TRACELEVEL': 'details'}
    return subprocess.Popen([sys.executable, '-c', program, sys.argv[3]], env=environment, **options)
victim, client = start(sys.argv[1], stdout=subprocess.PIPE), start('input()' + sys.argv[2], stdin=subprocess.PIPE)
victim.stdout.readline()
file, server = hanging_file()
memory = os.memfd_create('rings')
try:
    for user, files in (1001, [file]), (1001, [file]), (1002, [memory, file]), (1003, [file] * 200):
        os.seteuid(user)
        with socket.create_connection(('127.0.0.1', 5201)) as s:
            control, doorbell, layout = call(s)
            socket.send_fds(control, [message(layout, INVITATION)], files)
            while not select.select([control], [], [], 0)[0]: s.send(b'x'), s.recv(1)
        os.seteuid(0)
    os.write(client.stdin.fileno(), bytes([10]))
    assert client.wait(30) == 0 == victim.wait(30)
    socket.create_server(('127.0.0.1', 5201))
    assert os.waitpid(server, os.WNOHANG) == (0, 0)
finally: os.seteuid(0), os.kill(server, signal.SIGKILL)
";
    for (ending, reason) in [
        ("exit", "not sealed memory"),
        ("exec", "not sealed memory"),
        ("no children", "RLIMIT_NPROC"),
    ] {
        let host = Host::alone()?;
        let mock = [include_str!("../hanging_file.py"), MOCK_PEER, MOCK].concat();
        let python = host
            .command("/usr/bin/python3")
            .args(["-c", &mock, VICTIM, CLIENT, ending]);
        let log = python.arg(xlio_tests::library()?).run()?.stderr;
        assert!(log.contains("path=local") && log.contains(reason), "{log}");
    }
    Ok(())
}
