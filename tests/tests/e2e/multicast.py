"""A publisher, and subscribers that ask it for datagrams and check what they read."""
import collections, contextlib, ctypes, os, random, select, socket, struct, sys, time

scenario, publisher = sys.argv[1], (sys.argv[2], int(sys.argv[3]))
# It is the subscriber's own address where that has unicast.
group = (sys.argv[4], publisher[1])
BURST, STALLING = 50, b"stalls".ljust(99)
UDP_SEGMENT, UDP_GRO, SEGMENT = 103, 104, 8
VETH = struct.pack("8xi", socket.if_nametoindex("veth0"))
processors = sorted(os.sched_getaffinity(0))


def publish():
    s = socket.socket(type=socket.SOCK_DGRAM)
    s.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, VETH)
    s.bind(publisher)
    print("ready", flush=True)
    while request := s.recv(9999):
        # The sender's processor also runs the other end's receive path.
        os.sched_setaffinity(0, processors[:1] if request == STALLING else processors)
        for payload in request.split(b","):
            s.setsockopt(socket.SOL_UDP, UDP_SEGMENT, SEGMENT * payload.startswith(b"+"))
            s.sendto(payload, group)


def ask_for(payloads):
    with socket.socket(type=socket.SOCK_DGRAM) as s:
        s.sendto(b",".join(payloads), publisher)


def subscribe():
    s = socket.socket(type=socket.SOCK_DGRAM)
    s.bind(group)
    if scenario != "unicast":
        s.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, socket.inet_aton(group[0]) + VETH[4:])
    # Three bursts come close to filling the default.
    s.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
    s.settimeout(10)
    return s


def read_from_kernel():
    return int([line for line in open("/proc/net/snmp") if line.startswith("Udp:")][1].split()[1])


def read_until_accelerated(s):
    while True:
        before = read_from_kernel()
        ask_for([b"next"] * BURST)
        assert [s.recv(999) for _ in range(BURST)] == [b"next"] * BURST
        if read_from_kernel() == before:
            return


def hand_back(s):
    with contextlib.suppress(OSError):
        s.setsockopt(socket.SOL_SOCKET, 9999, 1)


def raw_socket(steps):
    """Linux runs its filter between the ring and the UDP socket. For STALLING, that first takes some steps."""
    LOAD_LENGTH, IF_EQUAL, LOAD, RETURN, PAYLOAD_OFFSET, SO_ATTACH_FILTER = 0x80, 0x15, 0x20, 6, 0xFFFFF034, 26
    code = [(LOAD_LENGTH, 0, 0, 0), (IF_EQUAL, 1, 0, 28 + len(STALLING)), (RETURN, 0, 0, 0)]
    code += [(LOAD, 0, 0, PAYLOAD_OFFSET)] * steps + [(RETURN, 0, 0, 1)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *it) for it in code))
    s = socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_UDP)
    s.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", len(code), ctypes.addressof(program)))
    return s


def stall():
    s = subscribe()
    read_until_accelerated(s)
    # Together they take some tens of milliseconds.
    raw = [raw_socket(1000) for _ in range(400)]
    os.sched_setaffinity(0, processors[-1:])
    for _ in range(3):
        hand_back(s)
        ask_for([STALLING])
        select.select([raw[0], raw[-1]], [], [])
        s.setblocking(False)
        got, deadline = None, time.monotonic() + 10
        while not got:
            assert time.monotonic() < deadline, "it was lost"
            with contextlib.suppress(BlockingIOError):
                got = s.recv(999)
        assert got == STALLING
        raw[0].recv(1), raw[-1].recv(1)
        s.settimeout(10)
        read_until_accelerated(s)


def move(payload, room=999):
    """Hands back at any step of a move. Up to three bursts are under way, which the socket has room for."""
    s, due, count, chance = subscribe(), collections.Counter(), 0, random.Random(1)
    read_until_accelerated(s)

    def read_down_to(left):
        while due.total() > left:
            if chance.random() < 0.1:
                s.recv(room, socket.MSG_PEEK)
            got = s.recv(room)
            assert due[got] > 0, f"{got} came twice"
            due.subtract([got])
            if not due[got]:
                del due[got]

    for _ in range(20):
        hand_back(s)
        end = time.monotonic() + chance.uniform(0, 0.05)
        while time.monotonic() < end:
            payloads = [payload(count := count + 1) for _ in range(BURST)]
            due.update(it[:room] for it in payloads)
            ask_for(payloads)
            read_down_to(chance.randrange(2 * BURST))
    read_down_to(0)
    read_until_accelerated(s)


def joined(is_batched):
    """The kernel joins the three datagrams of a batch for one read. The stack also joins those that came apart."""
    s, count = subscribe(), 0
    s.setsockopt(socket.SOL_UDP, UDP_GRO, 1)
    read_until_accelerated(s)
    for _ in range(5):
        hand_back(s)
        before = None
        while read_from_kernel() != before:
            before = read_from_kernel()
            form, size = (b"+%07d", 3) if is_batched else (b"%08d", 1)
            batches = [[form % (count := count + 1) for _ in range(size)] for _ in range(BURST)]
            ask_for(map(b"".join, batches))
            due = {it for batch in batches for it in batch}
            while due:
                # The pause lets several wait together.
                time.sleep(0.0001)
                got = s.recvmsg(999, 99)[0]
                for start in range(0, len(got), SEGMENT):
                    due.remove(got[start : start + SEGMENT])
    read_until_accelerated(s)


{
    "publish": publish,
    "stall": stall,
    "distinct": lambda: move(lambda number: b"%d" % number),
    "unicast": lambda: move(lambda number: b"%d" % number),
    "batched": lambda: joined(is_batched=True),
    "unbatched": lambda: joined(is_batched=False),
    "alike": lambda: move(lambda _: b"alike"),
    "truncated": lambda: move(lambda number: b"%08d and more" % number, room=8),
}[scenario]()
