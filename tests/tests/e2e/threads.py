"""Threads that talk to an echo server until they are told otherwise, by a line of Python on standard input.

Threads `a` and `b` start with a connection each. Two others use a third in turn.
"""
import os, select, socket, sys, threading, time

uses_epoll, uses_udp = ("epoll" in sys.argv[1]), ("udp" in sys.argv[1])
address = (sys.argv[2], int(sys.argv[3]))
exchanges = {}


def exchange(s, epoll=None):
    exchanges[s] = number = exchanges.get(s, 0) + 1
    s.send(b"%8d" % number)
    if epoll:
        assert (s.fileno(), select.EPOLLIN) in epoll.poll()
    # These keep the thread busy, however slow the round trips are on a loaded machine.
    for _ in range(40):
        s.recv(1, socket.MSG_PEEK)
    assert s.recv(99) == b"%8d" % number


def own(connections):
    """Watches a list that may change, and uses those that are not idle."""
    epoll, watched = uses_epoll and select.epoll(), []
    while now := list(connections):
        for s in set(now) - set(watched) if epoll else []:
            epoll.register(s, select.EPOLLIN)
        for s in set(watched) - set(now) if epoll else []:
            epoll.unregister(s)
        watched = now
        for s in now:
            if s not in idle:
                exchange(s, epoll)
        threading.current_thread().uses = now


def in_turn(mine, theirs):
    while mine.acquire():
        exchange(pooled)
        theirs.release()


def connect(port):
    s = socket.socket(type=socket.SOCK_DGRAM if uses_udp else socket.SOCK_STREAM)
    s.bind(("", port))
    s.connect(address)
    return s


def start(target, *arguments):
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


def settle():
    """Waits until both threads have followed their lists."""
    while [getattr(it, "uses", None) for it in (a, b)] != [of_a, of_b]:
        time.sleep(0.01)


def talk(*connections):
    """Waits for a hundred more exchanges on each."""
    for s, count in [(s, exchanges.get(s, 0)) for s in connections]:
        while exchanges.get(s, 0) < count + 100:
            time.sleep(0.01)


def fail(arguments):
    threading.__excepthook__(arguments)
    os._exit(1)


threading.excepthook = fail
first, second, pooled = map(connect, (7001, 7002, 7003))
of_a, of_b, idle = [first], [second], []
a, b = start(own, of_a), start(own, of_b)
turns = threading.Semaphore(1), threading.Semaphore(0)
start(in_turn, *turns), start(in_turn, *reversed(turns))
for number, line in enumerate(sys.stdin):
    exec(line.replace("|", "\n"))
    print(f"<{number}>", flush=True)
