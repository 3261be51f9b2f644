//! Two hosts and the links between them.

use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};
use xlio_software_adapter::{Adapters, Wiring};

use crate::guest::{Cable, Driver};
use crate::netlink::{End, Netlink};
use crate::relay::Relay;
use crate::{Command, Host, library};

/// Two hosts joined by veth, with its offloads left on. Link N is `vethN` on both, in
/// 198.18.N.0/24 and fd00:N::/64, where the client is host 1 and the server host 2.
#[derive(Debug)]
pub struct Network {
    /// The host that by convention connects.
    pub client: Host,
    /// The host that by convention listens.
    pub server: Host,
    adapters: Option<Adapters>,
    wire: Option<Host>,
    pub(crate) relay: Option<Relay>,
    links: u8,
}

/// The shape of a [`Network`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct NetworkBuilder {
    links: u8,
    queues: u32,
    mtu: u32,
    loss: Option<f64>,
    adapters: bool,
    bonded: bool,
}

impl NetworkBuilder {
    /// How many links join the hosts, instead of one.
    pub fn links(self, links: u8) -> Self {
        Self { links, ..self }
    }

    /// How many queues each interface has, instead of one.
    pub fn queues(self, queues: u32) -> Self {
        Self { queues, ..self }
    }

    /// The MTU, instead of 1500.
    pub fn mtu(self, mtu: u32) -> Self {
        Self { mtu, ..self }
    }

    /// Passes the links through a third namespace that drops this percentage of TCP and UDP frames.
    /// Only there is loss the same for every path and unseen by the sender. Needs `nft`.
    pub fn loss(self, percent: f64) -> Self {
        Self {
            loss: Some(percent),
            ..self
        }
    }

    /// Puts each of the server's interfaces on a software mlx5 adapter, in a third namespace.
    pub fn adapters(self) -> Self {
        Self {
            adapters: true,
            ..self
        }
    }

    /// The same, with one adapter that bonds all of those interfaces by itself.
    pub fn bonding_adapter(self) -> Self {
        Self {
            bonded: true,
            ..self.adapters()
        }
    }

    /// In the guest, makes hosts whose `eth0` are the two ends of `cable`, with this MTU and, unless
    /// the driver has no choice, these queues.
    pub fn build_on(self, cable: Cable) -> Result<Network> {
        let mut hosts = [Host::new(1, 1)?, Host::new(2, 1)?];
        for (host, index) in hosts.iter_mut().zip(cable.interfaces()?) {
            host.has_adapter = true;
            let (name, namespace) = ("eth0", host.as_fd());
            Netlink::open()?.move_link(index, End { name, namespace }, self.mtu)?;
            if cable.driver != Driver::E1000e {
                let queues = format!("-L eth0 combined {}", self.queues);
                host.command("ethtool").words(queues).run()?;
            }
            host.enter(|| Netlink::open()?.set_up(name))?;
        }
        hosts.iter().try_for_each(Host::configure)?;
        let [client, server] = hosts;
        Ok(Network {
            client,
            server,
            adapters: None,
            wire: None,
            relay: None,
            links: 1,
        })
    }

    /// Makes the hosts, and returns once their links carry traffic.
    pub fn build(self) -> Result<Network> {
        let mut network = Network {
            client: Host::new(1, self.links)?,
            server: Host::new(2, self.links)?,
            adapters: None,
            wire: (self.loss.is_some() || self.adapters)
                .then(|| Host::new(0, 0))
                .transpose()?,
            relay: None,
            links: self.links,
        };
        for link in 0..self.links {
            let name = Host::interface(link);
            match &network.wire {
                None => self.join([(&network.client, &name), (&network.server, &name)])?,
                Some(wire) => {
                    self.join([(&network.client, &name), (wire, &format!("client{link}"))])?;
                    self.join([(&network.server, &name), (wire, &format!("server{link}"))])?;
                }
            }
        }
        if let Some(percent) = self.loss {
            network.set_loss(percent)?;
        }
        if self.adapters {
            let names: Vec<_> = (0..self.links)
                .map(|link| {
                    [
                        Host::interface(link),
                        format!("server{link}"),
                        format!("client{link}"),
                    ]
                })
                .collect();
            let wirings: Vec<_> = names
                .iter()
                .map(|[interface, host_side, wire_side]| Wiring {
                    interface,
                    host_side,
                    wire_side,
                })
                .collect();
            let wire = network.wire()?;
            network.adapters = Some(wire.enter(|| match self.bonded {
                true => Adapters::start_bonded(wire.dir(), &wirings),
                false => Adapters::start(wire.dir(), &wirings),
            })?);
        }
        network.client.configure()?;
        network.server.configure()?;
        Ok(network)
    }

    fn join(&self, ends: [(&Host, &str); 2]) -> Result<()> {
        let pair = ends.map(|(host, name)| End {
            name,
            namespace: host.as_fd(),
        });
        let added = ends[0]
            .0
            .enter(|| Netlink::open()?.add_veth(pair, self.queues, self.mtu));
        added.context("cannot make a veth pair; is the veth module available?")?;
        ends.iter()
            .try_for_each(|(host, name)| host.enter(|| Netlink::open()?.set_up(name)))
    }
}

impl Network {
    /// Two hosts on one link.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts from one link with one queue and no loss.
    pub fn builder() -> NetworkBuilder {
        NetworkBuilder {
            links: 1,
            queues: 1,
            mtu: 1500,
            loss: None,
            adapters: false,
            bonded: false,
        }
    }

    /// The third namespace of a network built with [`NetworkBuilder::loss`]. Its end of link N is
    /// `clientN` or `serverN`.
    pub fn wire(&self) -> Result<&Host> {
        self.wire
            .as_ref()
            .context("this network was built without loss")
    }

    /// The adapters of a network built with [`NetworkBuilder::adapters`], one for each link.
    pub fn adapters(&self) -> Result<&Adapters> {
        self.adapters
            .as_ref()
            .context("this network was built without adapters")
    }

    /// Lets a command on the server see the adapters, and with `preload` run on the library.
    pub fn on_adapters<'a>(&self, command: Command<'a>, preload: bool) -> Result<Command<'a>> {
        let variables =
            Adapters::environment(self.adapters()?.dir(), preload.then(library).transpose()?)?;
        let command = command.always_adopting(true);
        Ok(variables
            .into_iter()
            .fold(command, |command, (name, value)| command.env(name, value)))
    }

    /// Changes the loss of a network built with [`NetworkBuilder::loss`]. 100 cuts it.
    pub fn set_loss(&self, percent: f64) -> Result<()> {
        ensure!(
            (0.0..=100.0).contains(&percent),
            "{percent} is not a percentage"
        );
        let wire = self.wire()?;
        let chance = match (percent * 10_000.0) as u32 {
            1_000_000 => String::new(),
            lost => format!("numgen random mod 1000000 < {lost}"),
        };
        let mut rules =
            "add table netdev wire; delete table netdev wire; add table netdev wire;".to_owned();
        for link in 0..self.links {
            for (from, to) in [("client", "server"), ("server", "client")] {
                let chain = format!("netdev wire {from}{link}");
                // `fwd` would mark frames as redirected, and generic XDP skips those.
                rules += &format!(
                    "add chain {chain} {{ type filter hook ingress device {from}{link} priority 0; }};
                     add rule {chain} meta l4proto {{ tcp, udp }} {chance} drop;
                     add rule {chain} dup to {to}{link} drop;"
                );
            }
        }
        wire.command("nft").arg(rules).run().map(drop)
    }
}
