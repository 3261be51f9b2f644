//! What an interface can do, as libfabric and the adapter report it.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};

use serde_json::Value;
use xlio_fabric::Interface;
use xlio_fabric_abi::system::{Entry, release};
use xlio_fabric_abi::{FI_EP_MSG, FI_MSG, FI_RMA, Fid};

use super::sdk;

/// An interface's limits and attributes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Capabilities {
    /// The most bytes in one write. Larger grains are sent in several.
    pub max_message: u64,
    /// It has remote writes.
    pub remote_write: bool,
    /// It has messages.
    pub send_receive: bool,
    /// The SDK's attributes where they are known, such as `device_name` and `link_speed`, `libfabric`
    /// for its release, and `protocols`: which of ours and the SDK's a target here listens for.
    pub attributes: BTreeMap<&'static str, Value>,
}

/// `fid_nic`.
#[repr(C)]
struct Nic {
    fid: Fid,
    /// `fi_device_attr`: the name, id, version, vendor, driver and firmware.
    device: *const [*const c_char; 6],
    bus: *const Bus,
    link: *const Link,
}

/// `fi_bus_attr`.
#[repr(C)]
struct Bus {
    is_pci: c_int,
    domain: u16,
    bus_device_function: [u8; 3],
}

/// `fi_link_attr`.
#[repr(C)]
struct Link {
    address: *const c_char,
    mtu: usize,
    speed: usize,
    state: c_int,
    network_type: *const c_char,
}

fn adapter_attributes(entry: Entry<'_>) -> Vec<(&'static str, Value)> {
    let mut found = Vec::new();
    // SAFETY: each pointer is null, or points into the entry at what its type says.
    unsafe {
        let text = |text: *const c_char| match text.is_null() {
            true => Value::Null,
            false => CStr::from_ptr(text).to_string_lossy().into(),
        };
        let Some(nic) = entry.info().nic.cast::<Nic>().as_ref() else {
            return found;
        };
        if let Some(device) = nic.device.as_ref() {
            let names = [
                "device_id",
                "device_version",
                "device_vendor_id",
                "device_driver",
                "device_firmware",
            ];
            found.extend(names.into_iter().zip(device[1..].iter().copied().map(text)));
        }
        if let Some(pci) = nic.bus.as_ref().filter(|bus| bus.is_pci == 1) {
            found.push(("pci_domain_id", pci.domain.into()));
            let names = ["pci_bus_id", "pci_device_id", "pci_function_id"];
            found.extend(
                names
                    .into_iter()
                    .zip(pci.bus_device_function.map(Value::from)),
            );
        }
        if let Some(link) = nic.link.as_ref() {
            let state = match link.state {
                1 => "down",
                2 => "up",
                _ => "unknown",
            };
            found.extend([
                ("link_address", text(link.address)),
                ("link_speed", (link.speed != 0).then_some(link.speed).into()),
                ("link_state", state.into()),
                ("link_type", text(link.network_type)),
            ]);
        }
    }
    found
}

/// Asks libfabric about an interface. Where that has none such, the figures are `xlio-fabric`'s.
pub fn capabilities(interface: &Interface) -> Capabilities {
    let mut found = Capabilities {
        max_message: xlio_fabric::MAX_TRANSFER as u64,
        remote_write: true,
        send_receive: true,
        attributes: BTreeMap::from([
            ("device_name", interface.device.clone().into()),
            ("protocols", "native".into()),
        ]),
    };
    let infos = sdk::describe(interface, None, 0).inspect_err(|error| tracing::debug!("{error}"));
    if let Some(entry) = infos.iter().flat_map(|infos| infos.iter()).next() {
        let (caps, (_, domain, endpoint)) = (entry.info().caps, entry.attributes());
        found.max_message = endpoint.max_msg_size as u64;
        (found.remote_write, found.send_receive) = (caps & FI_RMA != 0, caps & FI_MSG != 0);
        let [_, name] = entry.names();
        let kind = if endpoint.kind == FI_EP_MSG {
            "FI_EP_MSG"
        } else {
            "FI_EP_RDM"
        };
        found.attributes.extend([
            ("ep_type", kind.into()),
            (
                "libfabric",
                release()
                    .ok()
                    .map(|(major, minor)| format!("{major}.{minor}"))
                    .into(),
            ),
            ("fi_domain_name", name.into()),
            ("fi_domain_cq_cnt", domain.cq_cnt.into()),
            ("fi_domain_ep_cnt", domain.ep_cnt.into()),
            ("fi_domain_mr_cnt", domain.mr_cnt.into()),
        ]);
        found.attributes.extend(adapter_attributes(entry));
        if sdk::provider(interface).is_some() {
            found.attributes.insert("protocols", "native, sdk".into());
        }
    }
    found
        .attributes
        .retain(|_, value| !value.is_null() && value != "");
    found
}
