//! The `tcp` provider. Both kinds of socket carry the same bytes, so either talks to the other.

mod accelerated;
mod bulk;
mod kernel;
mod moving;
mod splice;

use std::net::{IpAddr, SocketAddr};

use xlio_ultra::InterfaceName;

use super::shm::Shm;
use super::{Listening, Port, Transport, port_number};
use crate::address::Address;
use crate::error::{Doing, Result, invalid};
use crate::interface::{Interface, local_addresses};
use crate::options::Options;

pub struct Tcp {
    ip: IpAddr,
    scope: u32,
    options: Options,
    accelerated: Option<InterfaceName>,
}

impl Tcp {
    pub fn new(interface: &Interface, options: &Options) -> Result<Self> {
        let names = options
            .interfaces
            .split(',')
            .map(str::trim)
            .filter(|name| !name.is_empty());
        let names: std::result::Result<Vec<InterfaceName>, _> = names.map(str::parse).collect();
        let names = names.map_err(|why| invalid(format!("XLIO_INTERFACES: {why}")))?;
        let accelerated = names
            .into_iter()
            .find(|named| interface.device.as_ref() == Some(&named.name));
        Ok(Self {
            ip: interface.ip()?,
            scope: interface.scope,
            options: options.clone(),
            accelerated,
        })
    }

    /// The address that peers are told.
    fn public_ip(&self) -> Result<IpAddr> {
        if !self.ip.is_unspecified() {
            return Ok(self.ip);
        }
        let addresses = local_addresses(false).doing("list this host's addresses")?;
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
        if self.ip.is_unspecified() && !self.options.interfaces.trim().is_empty() {
            tracing::warn!(%wanted, "an endpoint on every address is not accelerated; name one");
        }
        let accelerated = self.accelerated.clone().and_then(|interface| {
            let complain = |error: &_| tracing::warn!(%error, %wanted, "not accelerated; using kernel sockets");
            accelerated::listen(wanted, interface, &self.options).inspect_err(complain).ok()
        });
        // The stack does not hear this host's own sockets.
        let needs_shm = accelerated.is_some();
        let kernel_port = kernel::KernelPort::new(public, self.scope, &self.options);
        let (bound, mut ports) = match accelerated {
            Some((bound, stack)) => {
                let settings = kernel::Settings::new(&self.options);
                let port: Box<dyn Port> = match self.options.always_adopt {
                    true => Box::new(stack),
                    false => Box::new(moving::MovingPort { stack, settings }),
                };
                (bound, vec![port, Box::new(kernel_port)])
            }
            None => {
                let (bound, port) = kernel_port
                    .listen(wanted)
                    .doing(format_args!("listen at {wanted}"))?;
                (bound, vec![port])
            }
        };
        let listens = needs_shm || self.options.same_host_shm;
        ports.insert(
            0,
            Shm::new(&self.options).port_beside(&Address::tcp(bound), listens)?,
        );
        Ok((Address::tcp(SocketAddr::new(public, bound.port())), ports))
    }
}
