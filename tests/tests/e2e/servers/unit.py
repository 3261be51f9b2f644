"""Starts a packaged service with its unit's restrictions, where systemd itself cannot run.

Usage: unit.py LIBRARY UNIT DROP_IN [ARGUMENT...]. The library is installed as libxlio.so.3, and the
arguments are added to ExecStart=. Of the sandbox, this applies what bears on sockets, privileges and
system calls. The service writes only to file systems of its own.
"""
import ctypes, errno, os, pwd, re, resource, shlex, shutil, socket, subprocess, sys

library, unit, drop_in, *arguments = sys.argv[1:]
libc, seccomp = ctypes.CDLL(None, use_errno=True), ctypes.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = ctypes.c_void_p
text = open(f"/lib/systemd/system/{unit}.service").read() + "\n" + drop_in
settings = re.findall(r"^(\w+)=(.*)$", text, re.MULTILINE)


def values(key):
    found = [value for name, value in settings if name == key]
    return found[len(found) - found[::-1].index(""):] if "" in found else found


def words(key):
    return [word for value in values(key) for word in shlex.split(value)]


def is_on(key):
    return values(key)[-1:] in (["true"], ["yes"])


def check(result):
    assert result == 0, (result, os.strerror(ctypes.get_errno()))


def listed(*command):
    output = subprocess.check_output(["systemd-analyze", *command], text=True)
    return [line.split() for line in output.splitlines()]


def call_groups():
    groups = {}
    for line in listed("syscall-filter"):
        if not line:
            members = None
        elif line[0] != "#" and (not groups or members is None):
            members = groups[line[0]] = []
        elif line[0] != "#":
            members.append(line[0])
    return groups


def load_filter(default, rules):
    """Each rule is an action, a call, and comparisons of (argument, operation, value, value)."""
    context = ctypes.c_void_p(seccomp.seccomp_init(default))
    for action, name, *comparisons in rules:
        array = b"".join(
            (index | operation << 32).to_bytes(8, "little") + a.to_bytes(8, "little") + b.to_bytes(8, "little")
            for index, operation, a, b in comparisons)
        number = seccomp.seccomp_syscall_resolve_name(name.encode())
        if number >= 0:
            check(seccomp.seccomp_rule_add_array(context, action, number, len(comparisons), array))
    check(seccomp.seccomp_load(context))


ALLOW, KILL, ERRNO = 0x7FFF0000, 0x80000000, 0x50000
EQUAL, MASKED = 4, 7
filters = []
if words("RestrictAddressFamilies"):
    allowed = {getattr(socket, name, 44 if name == "AF_XDP" else None) for name in words("RestrictAddressFamilies")}
    denied = [family for family in range(1, 46) if family not in allowed]
    filters.append((ALLOW, [(ERRNO | errno.EAFNOSUPPORT, "socket", (0, EQUAL, family, 0)) for family in denied]))
if is_on("MemoryDenyWriteExecute"):
    filters.append((ALLOW, [(ERRNO | errno.EPERM, "mmap", (2, MASKED, 6, 6)),
                            (ERRNO | errno.EPERM, "mprotect", (2, MASKED, 4, 4))]))
if is_on("RestrictNamespaces"):
    filters.append((ALLOW, [(ERRNO | errno.ENOSYS, "clone3"), (ERRNO | errno.EPERM, "setns")]))
if values("SystemCallFilter"):
    groups, calls = call_groups(), set()

    def expand(name):
        return {call for member in groups[name] for call in expand(member)} if name in groups else {name}

    for value in ["@default", *values("SystemCallFilter")]:
        named = set().union(*map(expand, value.lstrip("~").split()))
        calls = calls - named if value.startswith("~") else calls | named
    filters.append((KILL, [(ALLOW, call) for call in calls]))
capabilities = {line[0].upper(): int(line[1]) for line in listed("capability") if line[0].startswith("cap_")}
user = pwd.getpwnam((values("User") or ["root"])[-1])

CLONE_NEWNS, CLONE_NEWUSER, MS_REC_PRIVATE = 0x20000, 0x10000000, 0x44000
source = open(library, "rb")
check(libc.unshare(CLONE_NEWNS))
check(libc.mount(None, b"/", None, MS_REC_PRIVATE, None))
for directory in ["/run", "/var/log", "/var/lib"]:
    check(libc.mount(b"tmpfs", directory.encode(), b"tmpfs", 0, None))
    own = f"{directory}/{unit.split('-')[0]}"
    os.mkdir(own)
    os.chown(own, user.pw_uid, user.pw_gid)
with open("/run/libxlio.so.3", "wb") as copy:
    shutil.copyfileobj(source, copy)
os.chmod("/run/libxlio.so.3", 0o644)
if values("ProtectProc"):
    check(libc.mount(b"proc", b"/proc", b"proc", 0, b"hidepid=invisible"))
for limit in values("LimitNOFILE"):
    most = min(int(limit), resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

os.setgroups([])
if is_on("PrivateUsers"):
    entered, tell = os.pipe()
    if (mapper := os.fork()) == 0:
        os.read(entered, 1)
        for kind, number in ("uid", user.pw_uid), ("gid", user.pw_gid):
            with open(f"/proc/{os.getppid()}/{kind}_map", "w") as file:
                file.write(f"0 0 1\n{number} {number} 1\n")
        os._exit(0)
    check(libc.unshare(CLONE_NEWUSER))
    os.write(tell, b"x")
    check(os.waitpid(mapper, 0)[1])

PR_SET_KEEPCAPS, PR_CAPBSET_DROP, PR_CAP_AMBIENT, RAISE = 8, 24, 47, 2
if any(name == "CapabilityBoundingSet" for name, _ in settings):
    for name, number in capabilities.items():
        if name not in words("CapabilityBoundingSet"):
            libc.prctl(PR_CAPBSET_DROP, number, 0, 0, 0)
check(libc.prctl(PR_SET_KEEPCAPS, 1, 0, 0, 0))
os.setgid(user.pw_gid)
os.setuid(user.pw_uid)
if ambient := [capabilities[name] for name in words("AmbientCapabilities")]:
    high, low = divmod(sum(1 << number for number in set(ambient)), 1 << 32)
    check(libc.capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)(low, low, low, high, high, high)))
    for number in ambient:
        check(libc.prctl(PR_CAP_AMBIENT, RAISE, number, 0, 0))

environment = {"PATH": "/usr/sbin:/usr/bin", "LD_LIBRARY_PATH": "/run", "XLIO_TRACELEVEL": "details"}
environment.update(word.split("=", 1) for word in words("Environment"))
command = [part for word in words("ExecStart") for part in (environment[word[1:]].split() if word[0] == "$" else [word])]
for default, rules in filters:
    load_filter(default, rules)
os.execve(command[0], command + arguments, environment)
