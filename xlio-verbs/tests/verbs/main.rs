//! The bindings against the C headers, and the wrappers on Soft-RoCE in the guest.

mod layouts;
mod soft_roce;

use xlio_verbs::{Device, topology::Topology};

#[test]
fn a_missing_device_or_interface_is_named_as_the_cause() {
    let error = Device::open("absent_0").unwrap_err();
    assert_eq!(error.errno(), Some(libc::ENODEV));
    assert!(
        error.to_string().starts_with("cannot find the RDMA device"),
        "{error}"
    );
    for name in ["absent0", "", "a-name-that-is-far-too-long"] {
        assert_eq!(Topology::of(name).unwrap_err().errno(), Some(libc::ENODEV));
    }
    let loopback = Topology::of("lo").unwrap();
    assert!(!loopback.is_mlx5() && loopback.vlan.is_none() && loopback.bond.is_none());
}
