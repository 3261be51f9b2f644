//! Lists the RDMA devices, and the ports under the interfaces that are named.

use xlio_verbs::{Device, topology::Topology};

fn main() -> Result<(), xlio_verbs::Error> {
    let names = Device::names()?;
    println!("{} devices", names.len());
    for name in names {
        let device = Device::open(&name)?;
        println!("{name}: {:#?}", device.attributes());
        for port in 1..=device.attributes().ports {
            println!("{name} port {port}: {:?}", device.port(port)?);
        }
    }
    for interface in std::env::args().skip(1) {
        println!("{interface}: {:#?}", Topology::of(&interface)?);
    }
    Ok(())
}
