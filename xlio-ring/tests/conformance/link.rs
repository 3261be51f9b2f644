//! Two network namespaces joined by veth, with no way out. They end with the thread that made them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};

/// The index of `near` and of `far`, each in its own namespace.
pub const IFINDEX: [u32; 2] = [10, 11];
pub const NEAR: u8 = 1;
pub const FAR: u8 = 2;
/// A host behind `near` that its kernel knows nothing of.
pub const GHOST: u8 = 3;

pub fn mac(host: u8) -> [u8; 6] {
    [2, 0, 0, 0, 0, if host == FAR { FAR } else { NEAR }]
}

pub fn address(host: u8, ipv6: bool) -> IpAddr {
    match ipv6 {
        true => Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, host.into()).into(),
        false => Ipv4Addr::new(198, 18, 0, host).into(),
    }
}

/// Becomes root of a user namespace, unless root already. Call it before any thread starts.
pub fn become_root() -> io::Result<()> {
    // SAFETY: no pointers.
    let (user, group) = unsafe { (libc::geteuid(), libc::getegid()) };
    if user == 0 {
        return Ok(());
    }
    unshare(libc::CLONE_NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("0 {group} 1"))
}

pub fn unshare(what: i32) -> io::Result<()> {
    // SAFETY: no pointers.
    match unsafe { libc::unshare(what) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Runs lines of `ip` commands in this thread's namespace.
pub fn ip(commands: &str) {
    batch("ip", commands);
}

/// Runs lines of commands with `ip` or `tc`.
pub fn batch(program: &str, commands: &str) {
    let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
    let mut command = Command::new(program);
    command
        .env("PATH", path)
        .args(["-batch", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::null());
    let mut child = command.spawn().expect("the package iproute2");
    writeln!(child.stdin.take().unwrap(), "{commands}").unwrap();
    assert!(child.wait().unwrap().success(), "{program} {commands}");
}

pub struct Link {
    near: File,
    far: File,
}

impl Link {
    /// Leaves the calling thread in the near namespace.
    pub fn new(queues: u32) -> Self {
        let [far, near] = [(); 2].map(|()| {
            unshare(libc::CLONE_NEWNET).expect("a network namespace");
            File::open("/proc/thread-self/ns/net").unwrap()
        });
        let link = Self { near, far };
        let queues = format!("numrxqueues {queues} numtxqueues {queues}");
        ip(&format!(
            "link add near index {} address 02:00:00:00:00:01 {queues} type veth \
             peer name far index {} address 02:00:00:00:00:02 {queues} netns /proc/{}/fd/{}",
            IFINDEX[0],
            IFINDEX[1],
            std::process::id(),
            link.far.as_raw_fd(),
        ));
        ip("link set lo up\nlink set near up");
        link.far(|| configure("far", FAR, &[NEAR, GHOST]));
        configure("near", NEAR, &[FAR]);
        link
    }

    /// Does something in the far namespace.
    pub fn far<T>(&self, action: impl FnOnce() -> T) -> T {
        let enter = |namespace: &File| {
            // SAFETY: no pointers.
            let result = unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) };
            assert_eq!(result, 0);
        };
        enter(&self.far);
        let result = action();
        enter(&self.near);
        result
    }
}

fn configure(name: &str, host: u8, neighbours: &[u8]) {
    let mut commands = format!(
        "link set {name} up\naddress add 198.18.0.{host}/24 dev {name}\n\
         address add fd00::{host}/64 dev {name} nodad\n"
    );
    for &other in neighbours {
        for ip in [false, true].map(|ipv6| address(other, ipv6)) {
            let last = mac(other)[5];
            commands += &format!("neigh add {ip} lladdr 02:00:00:00:00:0{last} dev {name}\n");
        }
    }
    ip(&commands);
    settle(name);
}

/// Asking for a link's state makes the kernel act on its carrier now, not within a second.
pub fn settle(name: &str) {
    ip(&format!("link show dev {name}"));
}
