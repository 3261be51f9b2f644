"""Opens a file on a FUSE server of its own, which then answers nothing more. It needs root."""
import ctypes
import os
import signal
import struct

LOOKUP, OPEN, INIT = 1, 14, 26


def serve(device):
    attributes = struct.pack("6Q10I", 2, *[0] * 8, 0o100666, 1, *[0] * 5)
    replies = {
        INIT: struct.pack("2I56x", 7, 31),
        LOOKUP: struct.pack("Q32x", 2) + attributes,
        OPEN: bytes(16),
    }
    operation = None
    while operation != OPEN:
        operation, unique = struct.unpack_from("4xIQ", os.read(device, 1 << 20))
        body, error = replies.get(operation, b""), 0 if operation in replies else -38
        os.write(device, struct.pack("IiQ", 16 + len(body), error, unique) + body)
    signal.pause()


def hanging_file():
    """The descriptor, and the server's process id. Every close waits until that is killed."""
    os.makedirs("fuse", exist_ok=True)
    device = os.open("/dev/fuse", os.O_RDWR)
    options = b"fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other" % device
    libc = ctypes.CDLL(None)
    assert libc.mount(b"mock", b"fuse", b"fuse", 0, options) == 0
    if (server := os.fork()) == 0:
        # Nothing stays stuck if the test fails.
        signal.alarm(100)
        serve(device)
    os.close(device)
    file = os.open("fuse/file", os.O_RDONLY)
    assert libc.umount2(b"fuse", 2) == 0
    return file, server


