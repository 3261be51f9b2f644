"""The true other end of a connection, which goes through the library's steps by itself."""
import os
import socket

IP_MULTICAST_LOOP, IP_MULTICAST_ALL, IP_RECVERR_RFC4884 = 34, 49, 26


def call(connection):
    """Calls the echo server at its other end. Gives the control socket, the doorbell and the server's layout."""

    def exchange():
        connection.send(b"x")
        assert connection.recv(1) == b"x"

    exchange()
    ends = ["0100007F:%04X" % port for _, port in (connection.getpeername(), connection.getsockname())]
    peer = next(line.split()[9] for line in open("/proc/net/tcp") if line.split()[1:3] == ends)
    name = "\0xlio-local-3-%x-%x" % (int(peer), os.fstat(connection.fileno()).st_ino)
    sockets = [socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(2)]
    for unix in sockets:
        while unix.connect_ex(name):
            exchange()
        unix.send(bytes(8))
        unix.setblocking(False)
    for option, value in (IP_MULTICAST_LOOP, 0), (IP_MULTICAST_ALL, 0), (IP_RECVERR_RFC4884, 1):
        connection.setsockopt(socket.IPPROTO_IP, option, value)
    while True:
        try:
            return *sockets, sockets[0].recv(24)[:8]
        except BlockingIOError:
            exchange()


def message(layout, kind):
    return layout + kind.to_bytes(8, "little") + bytes(8)


GREETING, INVITATION = 1, 3
