"""Talks to an echo server with the default settings, and watches its own log for the paths taken."""
import contextlib, fcntl, glob, os, signal, socket, sys, time

address, path = (sys.argv[2], int(sys.argv[3])), sys.argv[4]


def talk_until_adopted(s, lowest=None, pause=0):
    """Returns the socket's lines of the log."""
    start, lines = os.path.getsize("log"), []
    while not any(f"path={path}" in line for line in lines):
        time.sleep(pause)
        exchange(s)
        with open("log") as log:
            assert lowest in (None, log.fileno())
            log.seek(start)
            lines = [line for line in log if f":{s.getsockname()[1]} " in line]
    return lines


def exchange(s):
    s.send(b"ping")
    assert s.recv(9) == b"ping"


def first_adoption(kind):
    s = socket.socket(type=kind)
    s.connect(address)
    lowest = os.dup(0)
    os.close(lowest)
    lines = talk_until_adopted(s, lowest)
    assert any("its ring is being opened" in line for line in lines), lines
    for _ in range(500):
        exchange(s)
    return s


def reconnect():
    s = first_adoption(socket.SOCK_DGRAM)
    s.connect((sys.argv[5], address[1]))
    assert "its ring is being opened" in open("log").readlines()[-1]
    assert "interface=veth1" in talk_until_adopted(s)[-1]
    for _ in range(500):
        exchange(s)


def retried():
    s = socket.socket(type=socket.SOCK_DGRAM)
    s.bind(("", address[1]))

    def exchange_until(text):
        while text not in open("log").read():
            # Each change of an option has it look at the interfaces again.
            s.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, 64)
            for _ in range(50):
                s.sendto(b"ping", address)
                assert s.recv(9) == b"ping"
            time.sleep(0.01)

    exchange_until(f"path={path}")
    exchange_until("the next try is in 16s" if "in 4s" in open("log").read() else "the next try is in 4s")
    since_adoption = open("log").read().split(f"path={path}", 1)[1].splitlines()
    assert not [line for line in since_adoption if " fd=" in line and "path=kernel" in line]
    for _ in range(500):
        s.sendto(b"ping", address)
        assert s.recv(9) == b"ping"


def fork():
    # The first child comes while its parent's ring is on its way, and the second once that is open.
    with socket.socket(type=socket.SOCK_DGRAM) as s:
        s.connect(address)
        for _ in range(17):
            exchange(s)
    for _ in range(2):
        if os.fork() == 0:
            first_adoption(socket.SOCK_STREAM).close()
            sys.exit()
        assert os.wait()[1] == 0
        with socket.create_connection(address) as s:
            talk_until_adopted(s)


def dropped(then=lambda: first_adoption(socket.SOCK_STREAM)):
    os.chmod(".", 0o755)
    os.chmod("log", 0o666)
    os.setuid(65534)
    then()


def has_ring():
    with open("/proc/net/packet") as table:
        return len(table.readlines()) > 1


def begin_opening():
    s = socket.create_connection(address)
    while "being opened" not in open("log").read():
        exchange(s)
    return s


def sparse():
    s = begin_opening()
    talk_until_adopted(s, pause=0.3)
    for _ in range(500):
        exchange(s)


def untaken():
    def has_opener():
        with contextlib.suppress(OSError):
            return any(open(it).read() == "xlio-opener\n" for it in glob.glob("/proc/self/task/*/comm"))

    with begin_opening() as s:
        while not has_opener() and f"path={path}" not in open("log").read():
            exchange(s)
            time.sleep(0.01)
    while not has_ring():
        time.sleep(0.01)
    while has_ring():
        time.sleep(0.1)
    first_adoption(socket.SOCK_STREAM)


def idle():
    with first_adoption(socket.SOCK_STREAM):
        assert has_ring()
    while has_ring():
        time.sleep(0.1)
    first_adoption(socket.SOCK_STREAM)


def short_connections():
    def is_adopted():
        start = os.path.getsize("log")
        with socket.create_connection(address) as s, open("log") as log:
            for _ in range(30):
                exchange(s)
            log.seek(start)
            return any(f":{s.getsockname()[1]} " in line and f"path={path}" in line for line in log)

    first_adoption(socket.SOCK_STREAM).close()
    while "ending too soon to repay" not in open("log").read():
        is_adopted()
    assert not any(is_adopted() for _ in range(10))
    while not is_adopted():
        with socket.create_connection(address) as s:
            talk_until_adopted(s)


def small_share():
    captures = [socket.socket(socket.AF_PACKET, socket.SOCK_RAW) for _ in range(4)]
    for capture in captures:
        capture.bind(("veth0", 3))
    needs_share(socket.create_connection(address))


def forked_for_a_connection(serve, earlier=0):
    """The interface has no ring at all. The peer connects to us, and echoes."""
    with socket.create_server(("", address[1])) as listener:
        s, _ = listener.accept()
        for _ in range(earlier):
            with socket.create_connection(("127.0.0.1", address[1])):
                listener.accept()[0].close()
    reader, writer = os.pipe()
    if os.fork():
        s.close()
        os.write(writer, b"closed")
        assert os.wait()[1] == 0
    else:
        os.read(reader, 1)
        serve(s)


def forked_before_accepting():
    listener = socket.socket()
    listener.bind(("", address[1]))
    if os.fork():
        assert os.wait()[1] == 0
        return
    listener.listen()
    s, _ = listener.accept()
    talk_until_adopted(s)
    assert "repay a ring" not in open("log").read()
    for _ in range(500):
        exchange(s)


def lacks_capabilities(s):
    while "reason=the process lacks CAP_NET_RAW" not in open("log").read():
        exchange(s)
    assert "repay a ring" not in open("log").read()


def needs_share(s):
    # This keeps a socket on the kernel, so its traffic is like another process's.
    other = socket.socket(type=socket.SOCK_DGRAM)
    fcntl.fcntl(other, fcntl.F_SETFL, os.O_ASYNC)
    other.connect(address)
    for _ in range(100):
        exchange(s)
        for _ in range(50):
            exchange(other)
    log = open("log").read()
    assert "too few calls to repay a ring" in log and "being opened" not in log
    talk_until_adopted(s)
    for _ in range(500):
        exchange(s)


def waits_for_2048_calls(s):
    # The first try is due after 32 calls, and the call after those makes it.
    for _ in range((32 + 2048) // 2):
        exchange(s)
    assert "its server forks for each connection" in open("log").readlines()[-1]
    assert len(os.listdir("/proc/self/task")) == 1
    talk_until_adopted(s)
    for _ in range(500):
        exchange(s)


def is_our_keeper(pid):
    try:
        is_here = os.readlink(f"/proc/{pid}/ns/net") == os.readlink("/proc/self/ns/net")
        return is_here and open(f"/proc/{pid}/comm").read() == "xlio-keeper\n"
    except OSError:
        return False


def lose_keeper():
    s = first_adoption(socket.SOCK_STREAM)
    [keeper] = filter(is_our_keeper, filter(str.isdigit, os.listdir("/proc")))
    os.kill(int(keeper), signal.SIGKILL)
    while is_our_keeper(keeper):
        pass
    talk_until_adopted(s)
    exchange(s)


{
    "tcp": lambda: first_adoption(socket.SOCK_STREAM),
    "udp": lambda: first_adoption(socket.SOCK_DGRAM),
    "reconnect": reconnect,
    "retried": retried,
    "fork": fork,
    "dropped": dropped,
    "idle": idle,
    "dropped-idle": lambda: dropped(then=idle),
    "sparse": sparse,
    "untaken": untaken,
    "share": small_share,
    "forked-share": lambda: forked_for_a_connection(needs_share),
    "forked-incapable": lambda: forked_for_a_connection(lacks_capabilities),
    "forked-often": lambda: forked_for_a_connection(waits_for_2048_calls, earlier=8),
    "preforked": forked_before_accepting,
    "short": short_connections,
    "keeper": lose_keeper,
}[sys.argv[1]]()
