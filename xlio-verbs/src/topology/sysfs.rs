//! The RDMA devices in `/sys`, and the interfaces of their ports.

use std::fs;
use std::path::{Path, PathBuf};

use super::DevicePort;

fn entries(directory: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
}

/// An Ethernet interface that has an RDMA port, as `/sys` shows it.
pub(super) struct Known {
    pub(super) name: String,
    /// Its index and its address, where `/sys` has them.
    identity: [String; 2],
    pub(super) port: DevicePort,
    /// The port is not its own, but that of another PCI function of the same adapter.
    pub(super) is_sibling: bool,
}

impl Known {
    /// `/sys` may show another namespace, whose `eth0` is not ours.
    pub(super) fn is(&self, identity: [String; 2]) -> bool {
        self.identity
            .iter()
            .zip(identity)
            .all(|(known, own)| known.is_empty() || *known == own)
    }
}

fn root() -> PathBuf {
    // SAFETY: no arguments.
    let is_trusted = unsafe { libc::getauxval(libc::AT_SECURE) == 0 };
    let root = std::env::var_os("SYSFS_PATH").filter(|_| is_trusted);
    root.map_or("/sys".into(), PathBuf::from)
}

fn read(path: PathBuf) -> String {
    fs::read_to_string(path)
        .unwrap_or_default()
        .trim()
        .to_owned()
}

/// `MAJOR:MINOR` of a device's node in `/dev/infiniband`.
pub(super) fn device_number(device: &str) -> Option<String> {
    entries(&root().join("class/infiniband_verbs"))
        .find(|(_, path)| read(path.join("ibdev")) == device)
        .map(|(_, path)| read(path.join("dev")))
}

/// The other PCI functions in the slot of `function` that have no RDMA device.
fn functions_without_device(function: &Path) -> Vec<PathBuf> {
    let function = fs::canonicalize(function).unwrap_or_default();
    let address = function.file_name().and_then(|name| name.to_str());
    let Some(((slot, _), bus)) = address
        .and_then(|it| it.rsplit_once('.'))
        .zip(function.parent())
    else {
        return Vec::new();
    };
    entries(bus)
        .filter(|(name, _)| {
            name.rsplit_once('.')
                .is_some_and(|(other, _)| other == slot)
        })
        .map(|(_, path)| path)
        .filter(|path| *path != function && entries(&path.join("infiniband")).next().is_none())
        .collect()
}

/// A PCI function's own interfaces, unlike the representors of its virtual functions, with their
/// identities.
fn interfaces(function: &Path, port: u8) -> Vec<(String, [String; 2])> {
    let is_own = |(_, path): &(String, PathBuf)| {
        let role = read(path.join("phys_port_name"));
        read(path.join("dev_port")).parse().unwrap_or(0) == u32::from(port) - 1
            && !role.contains("vf")
            && !role.contains("sf")
    };
    entries(&function.join("net"))
        .filter(is_own)
        .map(|(name, path)| {
            (
                name,
                ["ifindex", "address"].map(|file| read(path.join(file))),
            )
        })
        .collect()
}

pub(super) fn ports() -> Vec<Known> {
    ports_under(&root())
}

pub(super) fn ports_under(root: &Path) -> Vec<Known> {
    let mut found = Vec::new();
    for (device, path) in entries(&root.join("class/infiniband")) {
        let driver = fs::read_link(path.join("device/driver")).unwrap_or_default();
        let mlx5 = driver
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"mlx5_core"));
        for (number, port) in entries(&path.join("ports")) {
            let (Ok(number), "Ethernet") = (number.parse::<u8>(), &*read(port.join("link_layer")))
            else {
                continue;
            };
            let mut names = interfaces(&path.join("device"), number);
            // A software device has no PCI function. For an adapter this would name the host's
            // interface inside a container.
            if names.is_empty() && !mlx5 {
                names.push((read(port.join("gid_attrs/ndevs/0")), Default::default()));
            }
            let port = DevicePort {
                device: device.clone(),
                number,
                mlx5,
            };
            let siblings = (functions_without_device(&path.join("device")).into_iter())
                .flat_map(|function| interfaces(&function, number));
            let all = (names.into_iter().map(|own| (own, false)))
                .chain(siblings.map(|sibling| (sibling, true)));
            found.extend(all.map(|((name, identity), is_sibling)| Known {
                name,
                identity,
                port: port.clone(),
                is_sibling,
            }));
        }
    }
    found
}
