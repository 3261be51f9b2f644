//! What libibverbs and `xlio-verbs` read in `/sys`.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::{fs, io};

use crate::Wiring;

const PCI: &str = "pci:v000015B3d0000101Dsv000015B3sd00000016bc02sc00i00";

/// Adapter `index`, with a PCI function for each port. The first has the RDMA device.
pub fn describe(dir: &Path, index: usize, ports: &[Wiring<'_>]) -> io::Result<()> {
    let name = match ports {
        [_] => format!("mlx5_{index}"),
        _ => format!("rocep{index}s0f0"),
    };
    let function = |number: usize| format!("devices/pci0000:00/0000:{index:02x}:00.{number}");
    let (verbs, device) = (
        format!("class/infiniband_verbs/uverbs{index}"),
        format!("class/infiniband/{name}"),
    );
    let interfaces = (ports.iter().enumerate()).map(|(number, port)| {
        (
            format!("{}/net/{}/dev_port", function(number), port.interface),
            "0",
        )
    });
    let files = [
        ("class/infiniband_verbs/abi_version".to_owned(), "6"),
        (format!("{verbs}/abi_version"), "1"),
        (format!("{verbs}/dev"), "1:3"),
        (format!("{verbs}/ibdev"), &name),
        (format!("{verbs}/device/modalias"), PCI),
        (format!("{device}/node_type"), "1: CA"),
        (format!("{device}/ports/1/link_layer"), "Ethernet"),
        (format!("{}/modalias", function(0)), PCI),
        (
            format!("{}/infiniband/{name}/node_type", function(0)),
            "1: CA",
        ),
    ];
    for (file, text) in files.into_iter().chain(interfaces) {
        let path = dir.join(file);
        fs::create_dir_all(path.parent().unwrap_or(dir))?;
        fs::write(path, format!("{text}\n"))?;
    }
    symlink(dir.join(function(0)), dir.join(device).join("device"))?;
    symlink("../drivers/mlx5_core", dir.join(function(0)).join("driver"))
}
