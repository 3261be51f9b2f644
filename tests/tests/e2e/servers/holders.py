"""Passes a connection around, and checks its path. It runs preloaded, as process 1 of a PID namespace."""

import os
import select
import socket
import subprocess
import sys
import time

PYTHON = [sys.executable, "-I", "-S", __file__]
ADDRESS = ("127.0.0.1", 7000)
BATCH = 50


def kernel_segments():
    with open("/proc/net/snmp") as table:
        names, values = (line.split() for line in table if line.startswith("Tcp:"))
    return int(values[names.index("OutSegs")])


def kernel_carries(connection):
    before = kernel_segments()
    for _ in range(BATCH):
        connection.sendall(b"p")
        assert connection.recv(1) == b"p"
    return kernel_segments() - before >= BATCH


def stays_on_kernel(connection):
    # Well past the library's first search of /proc.
    end = time.monotonic() + 0.7
    while time.monotonic() < end:
        assert kernel_carries(connection), "accelerated while another process holds it"
        time.sleep(0.002)


def leaves_kernel(connection):
    end = time.monotonic() + 30
    while kernel_carries(connection):
        assert time.monotonic() < end, "never accelerated"
        time.sleep(0.002)


def fork(job):
    child = os.fork()
    if child == 0:
        job()
        sys.exit()
    return child


def join(child):
    assert os.waitpid(child, 0)[1] == 0


def send(channel, connection):
    socket.send_fds(channel, [b"x"], [connection.fileno()])


def receive(channel):
    return socket.socket(fileno=socket.recv_fds(channel, 1, 1)[1][0])


def connect():
    return socket.create_connection(ADDRESS)


def echo():
    listener = socket.create_server(ADDRESS)
    print(flush=True)
    connection = listener.accept()[0]
    while byte := connection.recv(1):
        connection.sendall(byte)


def inner(fd):
    stays_on_kernel(socket.socket(fileno=int(fd)))


def inherited_into_a_pid_namespace():
    connection = connect()
    fd = connection.fileno()
    unshare, program = ["unshare", "-pf", "--mount-proc"], [*PYTHON, "inner", str(fd)]
    # Behind a process 1 that lacks the library and closes its copy, only the marks show where it came from.
    script = f'LD_PRELOAD="$0" "$@" & exec {fd}>&-; wait $!'
    shell = ["sh", "-c", script, os.environ["LD_PRELOAD"]]
    subprocess.run([*unshare, *shell, *program], pass_fds=[fd], check=True, env={"PATH": os.defpath})
    subprocess.run([*unshare, *program], pass_fds=[fd], check=True)


def under_way_to_systemd():
    with open("/proc/self/comm", "w") as name:
        name.write("systemd")
    ours, theirs = socket.socketpair()

    def sender():
        ours.close()
        connection = connect()
        send(theirs, connection)
        stays_on_kernel(connection)

    join(fork(sender))
    leaves_kernel(receive(ours))


def helper(fd):
    channel = socket.socket(fileno=int(fd))
    connection = receive(channel)
    send(channel, connection)
    channel.recv(1)


def returned_by_a_helper_that_keeps_it():
    ours, theirs = socket.socketpair()
    fd = theirs.fileno()
    child = subprocess.Popen([*PYTHON, "helper", str(fd)], pass_fds=[fd], env={})
    with connect() as connection:
        send(ours, connection)
    connection = receive(ours)
    stays_on_kernel(connection)
    ours.close()
    child.wait()
    leaves_kernel(connection)


def hider(fd, way):
    """Lacks the library. It makes a connection, hides a copy, and passes it to the preloaded parent."""
    import ctypes
    import mmap
    import struct
    import threading

    channel, connection, libc = socket.socket(fileno=int(fd)), connect(), ctypes.CDLL(None)
    if way == "io_uring":
        setup, register, register_files = 425, 427, 2
        ring = libc.syscall(setup, 1, ctypes.create_string_buffer(120))
        assert libc.syscall(register, ring, register_files, ctypes.byref(ctypes.c_int(connection.fileno())), 1) == 0
    elif way == "request":
        setup, enter, poll_add, entries_offset = 425, 426, 6, 0x10000000
        parameters = ctypes.create_string_buffer(120)
        ring = libc.syscall(setup, 1, parameters)
        # A poll for the connection's end, as the first entry. The queue's array names that one already.
        entry = struct.pack("BxxxiQQII", poll_add, connection.fileno(), 0, 0, 0, select.POLLRDHUP)
        with mmap.mmap(ring, 64, offset=entries_offset) as entries, mmap.mmap(ring, 64) as queue:
            entries.write(entry)
            struct.pack_into("I", queue, struct.unpack_from("I", parameters, 44)[0], 1)
        assert libc.syscall(enter, ring, 1, 0, 0, None, 0) == 1
    elif way == "thread":
        clone_files, done = 0x400, threading.Event()
        threading.Thread(target=lambda: (libc.unshare(clone_files), done.set(), time.sleep(99)), daemon=True).start()
        done.wait()
    else:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.connect(way)
            send(sender, connection)
    send(channel, connection)
    connection.close()
    channel.send(b"x")
    channel.recv(1)


def from_hider(way):
    ours, theirs = socket.socketpair()
    fd = theirs.fileno()
    subprocess.Popen([*PYTHON, "hider", str(fd), way], pass_fds=[fd], env={})
    connection = receive(ours)
    ours.recv(1)
    stays_on_kernel(connection)
    return connection, ours


def kept_only_by_an_io_uring(way="io_uring"):
    connection, channel = from_hider(way)
    channel.close()
    leaves_kernel(connection)


def kept_only_by_a_pending_request():
    kept_only_by_an_io_uring("request")


def kept_only_by_a_thread():
    kept_only_by_an_io_uring("thread")


def sent_on_to_systemd_by_a_helper():
    with open("/proc/self/comm", "w") as name:
        name.write("systemd")
    store = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    store.bind("store")
    join(fork(lambda: (store.close(), from_hider("store"))))


def sent_on_to_another_network_by_a_helper():
    program = "import socket; s = socket.socket(1, 2); s.bind('store'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    store = subprocess.Popen(["unshare", "-n", sys.executable, "-c", program], env={"PATH": os.defpath}, **pipes)
    store.stdout.readline()
    connection, _channel = from_hider("store")
    store.kill()
    leaves_kernel(connection)


def pass_without_privileges(sending_end, receiving_end):
    """Neither process can search, so only their count lets the connection leave the kernel."""

    def sender():
        os.setuid(65534)
        with connect() as connection:
            send(sending_end(), connection)

    def receiver():
        os.setuid(65534)
        leaves_kernel(receive(receiving_end()))

    join(fork(sender))
    join(fork(receiver))


def passed_between_siblings():
    ends = socket.socketpair()
    pass_without_privileges(lambda: ends[0], lambda: ends[1])


def passed_before_the_channel_is_accepted():
    listener, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
    listener.bind("\0holders")
    listener.listen()
    pass_without_privileges(lambda: client.connect("\0holders") or client, lambda: listener.accept()[0])


if sys.argv[1] not in ("echo", "inner", "helper", "hider"):
    # Some of the processes could not read it later.
    import array, encodings.idna  # noqa: E401, F401

    server = subprocess.Popen([*PYTHON, "echo"], stdout=subprocess.PIPE)
    server.stdout.readline()
globals()[sys.argv[1]](*sys.argv[2:])
