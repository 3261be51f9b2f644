//! Two network namespaces joined by veth, with no way out. They end with the thread that made them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};

use xlio_software_adapter::{Adapters, Wiring};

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
    /// The first is near's, and the second far's.
    pub adapters: Option<Adapters>,
}

impl Link {
    /// Leaves the calling thread in the near namespace.
    pub fn new(queues: u32) -> Self {
        let [far, near] = [(); 2].map(|()| {
            unshare(libc::CLONE_NEWNET).expect("a network namespace");
            File::open("/proc/thread-self/ns/net").unwrap()
        });
        let link = Self {
            near,
            far,
            adapters: None,
        };
        let queues = format!("numrxqueues {queues} numtxqueues {queues}");
        ip(&format!(
            "link add near index {} address 02:00:00:00:00:01 {queues} type veth \
             peer name far index {} address 02:00:00:00:00:02 {queues} netns /proc/{}/fd/{}",
            IFINDEX[0],
            IFINDEX[1],
            std::process::id(),
            link.far.as_raw_fd(),
        ));
        link.configured()
    }

    /// The same, with a software adapter at each end, in a third namespace.
    pub fn with_adapters() -> Self {
        let [far, near, middle] = [(); 3].map(|()| {
            unshare(libc::CLONE_NEWNET).expect("a network namespace");
            File::open("/proc/thread-self/ns/net").unwrap()
        });
        // Its kernel would greet the neighbours.
        let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
        let mut commands =
            "link add wire0 mtu 9000 up type veth peer name wire1 mtu 9000\nlink set wire1 up"
                .to_owned();
        for (side, (name, namespace)) in [("near", &near), ("far", &far)].into_iter().enumerate() {
            commands += &format!(
                "\nlink add host{side} index 3{side} mtu 9000 up type veth peer name {name} index {} \
                 address 02:00:00:00:00:0{} netns /proc/{}/fd/{}",
                IFINDEX[side],
                side + 1,
                std::process::id(),
                namespace.as_raw_fd()
            );
        }
        ip(&commands);
        let wirings = [["near", "host0", "wire0"], ["far", "host1", "wire1"]].map(
            |[interface, host_side, wire_side]| Wiring {
                interface,
                host_side,
                wire_side,
            },
        );
        let dir = std::env::var_os("SYSFS_PATH").unwrap();
        let adapters = Some(Adapters::start(dir.as_ref(), &wirings).unwrap());
        let link = Self {
            near,
            far,
            adapters,
        };
        enter(&link.near);
        let link = link.configured();
        enter(&middle);
        ["wire0", "wire1", "host0", "host1"]
            .into_iter()
            .for_each(settle);
        enter(&link.near);
        link
    }

    fn configured(self) -> Self {
        ip("link set lo up\nlink set near up");
        self.far(|| configure("far", FAR, &[NEAR, GHOST]));
        configure("near", NEAR, &[FAR]);
        self
    }

    /// Does something in the far namespace.
    pub fn far<T>(&self, action: impl FnOnce() -> T) -> T {
        enter(&self.far);
        let result = action();
        enter(&self.near);
        result
    }
}

fn enter(namespace: &File) {
    // SAFETY: no pointers.
    let result = unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) };
    assert_eq!(result, 0);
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
