//! A host with two containers on a bridge.

use std::fs;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::Result;
use serde_json::json;

use crate::netlink::{End, Netlink};
use crate::{CapabilitySet, Command, Host, Path, Process, library};

/// What a container engine and kube-proxy would set up. Only addresses of the namespaces appear.
const SET_UP: &str = "
ip link add br0 type bridge
ip link set client master br0
ip link set server master br0
ip link set br0 up
ip address add 198.18.0.254/24 dev br0
echo 1 >/proc/sys/net/ipv4/ip_forward
echo 0 | tee /proc/sys/net/ipv4/conf/*/send_redirects
nft 'add table ip node
     add chain ip node published { type nat hook output priority -100; }
     add rule ip node published ip daddr 198.18.0.254 meta l4proto tcp dnat to 198.18.0.2
     add chain ip node services { type nat hook prerouting priority -100; }
     add rule ip node services ip daddr 198.19.0.1 dnat to 198.18.0.2
     add chain ip node sources { type nat hook postrouting priority 100; }
     add rule ip node sources ct status dnat masquerade'
";

/// crun refuses cgroups of both versions together, even when told to use none. Each command has its own mounts.
const RUN: &str = r#"
if [ -d /sys/fs/cgroup/unified ]; then umount /sys/fs/cgroup/unified; fi
exec crun --root "$1/state" --cgroup-manager=disabled run --bundle "$1" test
"#;

/// Three network namespaces. The containers' ends are `veth0`, and the host's `client` and `server`.
#[derive(Debug)]
pub struct Node {
    /// Has the bridge, and translates [`PUBLISHED`](Self::PUBLISHED) and [`SERVICE`](Self::SERVICE).
    pub host: Host,
    /// The container that by convention connects.
    pub client: Host,
    /// The container that by convention listens.
    pub server: Host,
}

impl Node {
    /// The host's address, whose ports lead from the host to the server.
    pub const PUBLISHED: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 254);
    /// An address that leads from a container to the server.
    pub const SERVICE: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);

    /// Needs `ip` and `nft`.
    pub fn new() -> Result<Self> {
        let (host, client, server) = (Host::alone()?, Host::new(1, 1)?, Host::new(2, 1)?);
        for (container, port) in [(&client, "client"), (&server, "server")] {
            let ends = [(container, "veth0"), (&host, port)];
            let pair = ends.map(|(host, name)| End {
                name,
                namespace: host.as_fd(),
            });
            host.enter(|| Netlink::open()?.add_veth(pair, 1, 1500))?;
            for (host, name) in ends {
                host.enter(|| Netlink::open()?.set_up(name))?;
            }
        }
        host.command("sh").args(["-ec", SET_UP]).run()?;
        for container in [&client, &server] {
            container.configure()?;
            let route = "route add 198.19.0.0/16 via 198.18.0.254 congctl cubic";
            container.command("ip").words(route).run()?;
        }
        let node = Self {
            host,
            client,
            server,
        };
        fs::create_dir(node.daemon_directory())?;
        Ok(node)
    }

    /// For `XLIO_SERVICE_NOTIFY_DIR`.
    pub fn daemon_directory(&self) -> PathBuf {
        self.host.dir().join("xlio")
    }

    /// Starts the daemon of this `xlio` command on the host, with the capabilities of its systemd unit.
    pub fn start_daemon(&self, xlio: impl AsRef<std::ffi::OsStr>) -> Result<Process> {
        let kept = CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW | CapabilitySet::SYS_ADMIN;
        let dropped = CapabilitySet::all()
            - kept
            - CapabilitySet::SYS_PTRACE
            - CapabilitySet::DAC_READ_SEARCH;
        let command = (self.host.command(xlio).words("daemon --verbose")).without(dropped);
        let mut daemon =
            (command.env("XLIO_SERVICE_NOTIFY_DIR", self.daemon_directory())).spawn()?;
        daemon.wait_for("it listens", |it| it.stderr().contains("listens"))?;
        Ok(daemon)
    }

    /// Prepares to run `words` under crun, in the network namespace of `network`. Its root has this
    /// machine's `/usr`, and the daemon's directory as `/tmp/xlio`. It has no capability and no setting.
    ///
    /// It runs as `uid`, in a user namespace if `is_remapped`. `path` is the kernel or `Local`.
    pub fn container<'a>(
        &self,
        network: &'a Host,
        user: (u32, bool),
        path: Path,
        words: &str,
    ) -> Result<Command<'a>> {
        let mounts = [(self.daemon_directory(), "/tmp/xlio".into())];
        let environment =
            Vec::from_iter((path != Path::Kernel).then(|| "LD_PRELOAD=/libxlio.so".to_owned()));
        let bundle = self.bundle(network, user, words, &mounts, &environment)?;
        if path != Path::Kernel {
            fs::copy(library()?, bundle.join("root/libxlio.so"))?;
        }
        Ok(crun(network, bundle))
    }

    /// The same as an ordinary user, who has the library and the daemon only through these variables
    /// and read-only mounts. Each mount is a source and a destination.
    pub fn container_with<'a>(
        &self,
        network: &'a Host,
        words: &str,
        mounts: &[(PathBuf, String)],
        environment: &[String],
    ) -> Result<Command<'a>> {
        let bundle = self.bundle(network, (999, false), words, mounts, environment)?;
        Ok(crun(network, bundle))
    }

    /// Writes a container's root and its OCI configuration to a new directory.
    fn bundle(
        &self,
        network: &Host,
        (uid, is_remapped): (u32, bool),
        words: &str,
        mounts: &[(PathBuf, String)],
        environment: &[String],
    ) -> Result<PathBuf> {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let bundle = (network.dir()).join(format!("bundle-{}", SERIAL.fetch_add(1, Relaxed)));
        let root = bundle.join("root");
        for directory in ["usr", "proc", "dev", "shared", "tmp/xlio"] {
            fs::create_dir_all(root.join(directory))?;
        }
        for directory in ["bin", "lib", "lib64"] {
            symlink(format!("usr/{directory}"), root.join(directory))?;
        }
        let environment = [&["PATH=/usr/bin".to_owned()], environment].concat();
        let bind = |from: &std::path::Path, to: &str, access| json!({"destination": to, "type": "bind", "source": from, "options": ["rbind", access]});
        let mut all_mounts = vec![
            json!({"destination": "/proc", "type": "proc", "source": "proc"}),
            json!({"destination": "/dev", "type": "tmpfs", "source": "tmpfs"}),
            bind("/usr".as_ref(), "/usr", "ro"),
            bind(&self.shared_directory()?, "/shared", "rw"),
        ];
        all_mounts.extend(mounts.iter().map(|(from, to)| bind(from, to, "ro")));
        let mut linux =
            json!({"namespaces": [{"type": "pid"}, {"type": "mount"}, {"type": "ipc"}]});
        if is_remapped {
            let map = json!([{"containerID": 0, "hostID": 100_000, "size": 65_536}]);
            (linux["uidMappings"], linux["gidMappings"]) = (map.clone(), map);
            (linux["namespaces"].as_array_mut().into_iter())
                .for_each(|namespaces| namespaces.push(json!({"type": "user"})));
        }
        let config = json!({
            "ociVersion": "1.0.0",
            "root": {"path": "root", "readonly": true},
            "process": {
                "cwd": "/",
                "user": {"uid": uid, "gid": uid},
                "args": Vec::from_iter(words.split_whitespace()),
                "env": environment,
                "noNewPrivileges": true,
            },
            "mounts": all_mounts,
            "linux": linux,
        });
        fs::write(bundle.join("config.json"), config.to_string())?;
        Ok(bundle)
    }

    /// What every container has as `/shared`, and may write.
    fn shared_directory(&self) -> Result<PathBuf> {
        let directory = self.host.dir().join("shared");
        fs::create_dir_all(&directory)?;
        rustix::fs::chmod(&directory, 0o1777.into())?;
        Ok(directory)
    }
}

fn crun(network: &Host, bundle: PathBuf) -> Command<'_> {
    network.command("sh").args(["-ec", RUN, "crun"]).arg(bundle)
}
