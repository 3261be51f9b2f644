//! The interfaces of this network namespace. They come from netlink, since `/sys` may show another's.

use std::io;

use xlio_host::{Device, Routes};

pub fn all() -> io::Result<Vec<Device>> {
    let mut devices = Routes::open()?.devices()?;
    for device in &mut devices {
        device.name = device.name.replace(char::is_control, "?");
    }
    Ok(devices)
}

/// The driver, or the kind of a virtual interface.
pub fn driver(device: &Device) -> String {
    let of_hardware = || {
        let link = std::fs::read_link(format!("/sys/class/net/{}/device/driver", device.name));
        Some(link.ok()?.file_name()?.to_str()?.into())
    };
    match &*device.kind {
        _ if device.is_loopback() => "loopback".into(),
        "" => of_hardware().unwrap_or_else(|| "unknown".into()),
        kind => kind.into(),
    }
}
