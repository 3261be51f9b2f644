//! The `tcp` provider. Both kinds of socket carry the same bytes, so either talks to the other.

mod kernel;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::shm::Shm;
use super::{Listening, Port, Transport, port_number};
use crate::error::{Doing, Result};
use crate::interface::local_addresses;
use crate::{Address, Interface, Options};

pub struct Tcp {
    ip: IpAddr,
    options: Options,
}

impl Tcp {
    pub fn new(interface: &Interface, options: &Options) -> Result<Self> {
        Ok(Self {
            ip: interface.ip()?,
            options: options.clone(),
        })
    }

    /// The address that peers are told.
    fn public_ip(&self) -> Result<IpAddr> {
        if !self.ip.is_unspecified() {
            return Ok(self.ip);
        }
        let addresses = local_addresses().doing("list this host's addresses")?;
        Ok(addresses
            .iter()
            .map(|(ip, _)| *ip)
            .find(|ip| ip.is_ipv4() == self.ip.is_ipv4())
            .unwrap_or(self.ip))
    }
}

impl Transport for Tcp {
    fn listen(&mut self, service: Option<&str>) -> Result<Listening> {
        let (wanted, public) = (
            SocketAddr::new(self.ip, port_number(service)?),
            self.public_ip()?,
        );
        let (bound, port) = kernel::listen(wanted, public, &self.options)
            .doing(format_args!("listen at {wanted}"))?;
        let mut ports: Vec<Box<dyn Port>> = vec![port];
        if self.options.same_host_shm {
            match Shm::new(&self.options).port(&Address::tcp(bound)) {
                Ok(port) => ports.insert(0, port),
                Err(error) => tracing::warn!(%error, "peers on this host will use TCP"),
            }
        }
        Ok((Address::tcp(SocketAddr::new(public, bound.port())), ports))
    }
}

/// The address of a listener on every address of this host, if `address` is one of them.
pub fn wildcard_for(address: SocketAddr) -> Option<Address> {
    let is_ours = address.ip().is_loopback()
        || local_addresses()
            .ok()?
            .iter()
            .any(|(ip, _)| *ip == address.ip());
    let any: IpAddr = if address.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    is_ours.then(|| Address::tcp(SocketAddr::new(any, address.port())))
}
