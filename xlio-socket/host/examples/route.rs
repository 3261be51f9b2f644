//! Prints how the kernel would reach an address. It sends nothing.

use std::error::Error;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use xlio_host::{RouteKey, Routes};
use xlio_ring::Transport;

fn main() -> Result<(), Box<dyn Error>> {
    let remote: IpAddr = std::env::args()
        .nth(1)
        .ok_or("usage: route ADDRESS")?
        .parse()?;
    let any: IpAddr = if remote.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let routes = Routes::open()?;
    let route = routes.route(&RouteKey::new(
        Transport::Udp,
        (any, 0).into(),
        (remote, 9).into(),
    ))?;
    println!(
        "{route:#?}\n{:#?}",
        routes.neighbour(route.interface, route.next_hop)
    );
    Ok(())
}
