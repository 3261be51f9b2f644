//! The stock programs that the tests and the benchmark run.

use std::env;
use std::ffi::OsStr;
use std::path::PathBuf;

/// Each program, or file by its whole path, and the Debian package that has it.
pub const PACKAGES: &[(&str, &str)] = &[
    ("/etc/libibverbs.d/mlx5.driver", "ibverbs-providers"),
    ("/usr/include/infiniband/verbs.h", "libibverbs-dev"),
    ("/usr/include/liburing.h", "liburing-dev"),
    ("/usr/include/rdma/fabric.h", "libfabric-dev"),
    ("/usr/include/rdma/rdma_cma.h", "librdmacm-dev"),
    ("/usr/share/doc/libopenmpi-dev/copyright", "libopenmpi-dev"),
    ("/usr/share/doc/postgresql/copyright", "postgresql"),
    ("/usr/share/doc/busybox-static/copyright", "busybox-static"),
    (
        "/usr/lib/python3/dist-packages/dbus/__init__.py",
        "python3-dbus",
    ),
    (
        "/usr/lib/python3/dist-packages/gi/__init__.py",
        "python3-gi",
    ),
    (
        "/usr/lib/python3/dist-packages/grpc/__init__.py",
        "python3-grpcio",
    ),
    (
        "/usr/lib/python3/dist-packages/uvloop/__init__.py",
        "python3-uvloop",
    ),
    (
        "/usr/lib/python3/dist-packages/yaml/__init__.py",
        "python3-yaml",
    ),
    ("c++", "g++"),
    ("conntrack", "conntrack"),
    ("crun", "crun"),
    ("curl", "curl"),
    ("dbus-daemon", "dbus-daemon"),
    ("depmod", "kmod"),
    ("dpkg-deb", "dpkg"),
    ("erl", "erlang-base"),
    ("ethtool", "ethtool"),
    ("fi_pingpong", "libfabric-bin"),
    ("git", "git"),
    ("gunicorn", "gunicorn"),
    ("haproxy", "haproxy"),
    ("ip", "iproute2"),
    ("iperf3", "iperf3"),
    ("ipset", "ipset"),
    ("iptables-legacy", "iptables"),
    ("javac", "default-jdk-headless"),
    ("memcached", "memcached"),
    ("mpirun.openmpi", "openmpi-bin"),
    ("nft", "nftables"),
    ("nginx", "nginx"),
    ("node", "nodejs"),
    ("openssl", "openssl"),
    ("pgrep", "procps"),
    ("pkg-config", "pkgconf"),
    ("python3", "python3"),
    ("qemu-system-x86_64", "qemu-system-x86"),
    ("redis-benchmark", "redis-tools"),
    ("redis-server", "redis-server"),
    ("socat", "socat"),
    ("sockperf", "sockperf"),
    ("strace", "strace"),
    ("systemd-analyze", "systemd"),
    ("tshark", "tshark"),
    ("uvicorn", "uvicorn"),
    ("valgrind", "valgrind"),
    ("wrk", "wrk"),
    ("xz", "xz-utils"),
];

/// Looks a program up on `PATH`, and in the `sbin` directories that ordinary users lack there.
pub fn find(program: impl AsRef<OsStr>) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let directories = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    // A version manager's shim is a script, and all that it runs would be preloaded too.
    let (shims, real): (Vec<_>, Vec<_>) =
        directories.partition(|directory| directory.ends_with("shims"));
    real.iter()
        .chain(&shims)
        .map(|directory| directory.join(program.as_ref()))
        .find(|file| file.is_file())
}
