"""Talks to an echo server while its adapter answers no command, and then does what the first argument says."""
import glob, os, socket, sys


def exchange(times):
    for _ in range(times):
        s.send(b"ping")
        assert s.recv(9) == b"ping"
        fd = os.dup(0)
        os.close(fd)
        assert fd == lowest


def openers_files():
    """The opening thread's descriptors, once it has a table of its own and some sockets in it."""
    for task in glob.glob("/proc/self/task/*"):
        try:
            with open(f"{task}/comm") as name:
                if name.read() == "xlio-opener\n" and os.readlink(f"{task}/fd/1") == "anon_inode:[eventpoll]":
                    files = {os.readlink(fd) for fd in glob.glob(f"{task}/fd/*")}
                    return files if sum("socket" in it for it in files) > 2 else None
        except (FileNotFoundError, ProcessLookupError):
            pass


def high_pipes():
    return {fd for fd in glob.glob("/proc/self/fd/???") if "pipe" in os.readlink(fd)}


def talk_until_told():
    os.set_blocking(0, False)
    while sys.stdin.buffer.read() is None:
        exchange(8)


inherited = high_pipes()
s = socket.create_connection((sys.argv[2], int(sys.argv[3])))
lowest = os.dup(0)
os.close(lowest)
while not (files := openers_files()):
    exchange(8)
assert not files & {os.readlink(f"/proc/self/fd/{fd}") for fd in range(lowest)}, files
exchange(200)
print("opening", flush=True)

action = sys.argv[1]
if action == "fork":
    if os.fork() == 0:
        # Nothing of the parent's ring is left, of which the software adapter's channels are pipes.
        assert high_pipes() == inherited, high_pipes()
        os._exit(0)
    assert os.wait()[1] == 0
elif action == "exec":
    os.execvp("true", ["true"])
elif action == "exit":
    sys.exit()
elif action == "setuid":
    os.setuid(65534)
elif action == "dup2":
    for fd in glob.glob("/proc/self/fd/???"):
        os.close(os.dup2(0, int(os.path.basename(fd))))
talk_until_told()
