"""Evaluates each line that arrives on standard input, a socket, and answers there with the result."""
import contextlib
import errno
import os
import resource
import socket
import struct
import sys
import time

PEER = sys.argv[1], int(sys.argv[2])
FAMILY = socket.AF_INET6 if ":" in PEER[0] else socket.AF_INET
serial = 0


def with_timeout(s, seconds=30):
    s.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(seconds), int(seconds % 1 * 1e6)))
    return s


def tcp(port=PEER[1], options=(), kind=socket.SOCK_STREAM, host=PEER[0]):
    s = with_timeout(socket.socket(FAMILY, kind))
    for option in options:
        s.setsockopt(*option)
    s.connect((host, port))
    return s


def udp(port=PEER[1], options=()):
    return tcp(port, options, socket.SOCK_DGRAM)


def bound(port, group=None):
    s = with_timeout(socket.socket(FAMILY, socket.SOCK_DGRAM))
    s.bind(("", port))
    if group:
        request = socket.inet_aton(group) + bytes(4) + struct.pack("i", socket.if_nametoindex("veth0"))
        s.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, request)
    return s


def ask(s):
    global serial
    serial += 1
    s.send(b"%8d" % serial)


def hear(s):
    assert s.recv(8, socket.MSG_WAITALL) == b"%8d" % serial


def exchange(s, count=200):
    for _ in range(count):
        ask(s)
        hear(s)


def is_answered(s, seconds=0.3):
    """If not, `hear` takes the answer later."""
    ask(s)
    try:
        hear(with_timeout(s, seconds))
    except BlockingIOError:
        return False
    finally:
        with_timeout(s)
    return True


def before(s, last=b"end"):
    """The distinct datagrams that come before `last`."""
    return b",".join(sorted(set(iter(lambda: s.recv(100), last)))).decode()


def failures(send, count):
    """How often a call gives each error."""
    found = {}
    for _ in range(count):
        try:
            send()
        except OSError as error:
            name = errno.errorcode[error.errno]
            found[name] = found.get(name, 0) + 1
    return found


def hand_back_with_full_table(s, limit=1024, first=lambda: None):
    """Sets an unknown option, which moves the socket to the kernel."""
    limits, copies = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    while not failures(lambda: copies.append(os.dup(1)), 1):
        pass
    first()
    assert failures(lambda: s.setsockopt(socket.SOL_SOCKET, 9999, 1), 1) == {"ENOPROTOOPT": 1}
    for copy in copies:
        os.close(copy)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def in_child(work):
    if (child := os.fork()) == 0:
        work()
        os._exit(0)
    return os.waitpid(child, 0)[1]


def foreign_listener(program):
    """The socket that a Python program passes on, which runs without the library."""
    import subprocess

    ours, theirs = socket.socketpair()
    subprocess.run([sys.executable, "-S", "-c", program, str(PEER[1])], stdin=theirs, env={}, check=True)
    return socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])


for line in sys.stdin:
    try:
        result = eval(line)
    except SyntaxError:
        result = exec(line)
    os.write(0, f"{result}\n".encode())
