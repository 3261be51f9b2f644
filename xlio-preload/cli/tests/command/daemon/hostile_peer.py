"""`hostile_peer.py ADDRESS PORT`: Redis clients that get onto shared memory and then misbehave."""
import ctypes
import os
import random
import signal
import socket
import sys


def mappings():
    lines = [line for line in open("/proc/self/maps") if "xlio-local" in line]
    return [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]


def copy(start, end):
    """A second mapping of the same memory, which the library does not take away."""
    return libc.mremap(ctypes.c_void_p(start), ctypes.c_size_t(0), ctypes.c_size_t(end - start), 1)


def scribble(seed, words):
    """The positions, flags and inboxes are all within a mapping's first pages."""
    chance = random.Random(seed)
    for start in {copy(*mapping) for mapping in mappings()} - {MAP_FAILED}:
        for _ in range(words):
            word = chance.choice([chance.getrandbits(64), chance.getrandbits(7), 2**64 - 1])
            ctypes.c_uint64.from_address(start + 8 * chance.randrange(1100)).value = word


def flood():
    """Messages on every descriptor of the library's."""
    for number in map(int, os.listdir("/proc/self/fd")):
        # libc's own `syscall` goes round the library.
        for _ in range(300 if number > 100 else 0):
            libc.syscall(SYS_WRITE, number, bytes(8), 8)


libc = ctypes.CDLL("libc.so.6")
libc.mremap.restype = ctypes.c_void_p
MAP_FAILED = 2**64 - 1
SYS_WRITE = {"x86_64": 1, "aarch64": 64}[os.uname().machine]
for seed in range(6):
    if (child := os.fork()) == 0:
        redis = socket.create_connection((sys.argv[1], int(sys.argv[2])))
        for exchange in range(100_000):
            redis.sendall(b"PING\r\n")
            assert redis.recv(7, socket.MSG_WAITALL) == b"+PONG\r\n"
            if exchange % 500 == 0 and mappings():
                break
        else:
            os._exit(1)
        for _ in range(2100):
            redis.sendall(b"PING\r\n")
            redis.recv(7, socket.MSG_WAITALL)
        redis.sendall(b"PING\r\n" * 1000)
        flood() if seed == 0 else scribble(seed, 6**seed)
        os.kill(os.getpid(), signal.SIGSTOP)
    assert os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1])
    if seed % 2:
        os.kill(child, signal.SIGKILL)
