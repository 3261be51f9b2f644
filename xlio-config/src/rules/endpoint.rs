//! The `ADDRESS:PORTS` patterns in a rule.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use crate::error::quoted;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Endpoint {
    /// `None` is any address of either family.
    network: Option<IpNet>,
    first_port: u16,
    last_port: u16,
}

impl Endpoint {
    pub fn matches(self, address: SocketAddr) -> bool {
        (self.first_port..=self.last_port).contains(&address.port())
            && self
                .network
                .is_none_or(|network| network.contains(&address.ip().to_canonical()))
    }

    /// Reads one pattern, and returns what follows its colon, if anything.
    pub fn parse(text: &str) -> Result<(Self, Option<&str>), String> {
        // Colons inside brackets belong to an IPv6 address.
        let skip = if text.starts_with('[') {
            text.find(']').unwrap_or(0)
        } else {
            0
        };
        let colon = text[skip..].find(':').ok_or_else(|| {
            format!(
                "{} is not ADDRESS:PORTS, such as *:53 or 10.0.0.0/8:*",
                quoted(text)
            )
        })?;
        let (address, rest) = (&text[..skip + colon], &text[skip + colon + 1..]);
        let (ports, rest) = rest
            .split_once(':')
            .map_or((rest, None), |(a, b)| (a, Some(b)));
        let network = network(address).ok_or_else(|| {
            format!(
                "{} is not an address; allowed: *, 10.0.0.0/8, [fd00::]/8",
                quoted(address)
            )
        })?;
        let (first_port, last_port) = port_range(ports).ok_or_else(|| {
            format!(
                "{} is not a port; allowed: *, N or N-M up to 65535",
                quoted(ports)
            )
        })?;
        Ok((
            Self {
                network,
                first_port,
                last_port,
            },
            rest,
        ))
    }
}

fn network(text: &str) -> Option<Option<IpNet>> {
    if text == "*" {
        return Some(None);
    }
    let bare = text.replace(['[', ']'], "");
    let network = bare
        .parse()
        .or_else(|_| bare.parse::<IpAddr>().map(IpNet::from))
        .ok()?;
    let canonical = network.addr().to_canonical();
    if canonical == network.addr() {
        return Some(Some(network));
    }
    IpNet::new(canonical, network.prefix_len().checked_sub(96)?)
        .ok()
        .map(Some)
}

fn port_range(text: &str) -> Option<(u16, u16)> {
    if text == "*" {
        return Some((0, u16::MAX));
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some((first.parse().ok()?, last.parse().ok()?)).filter(|(first, last)| first <= last)
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.network {
            None => f.write_str("*")?,
            Some(IpNet::V4(network)) => write!(f, "{network}")?,
            Some(IpNet::V6(network)) => write!(f, "[{}]/{}", network.addr(), network.prefix_len())?,
        }
        match (self.first_port, self.last_port) {
            (0, u16::MAX) => f.write_str(":*"),
            (first, last) if first == last => write!(f, ":{first}"),
            (first, last) => write!(f, ":{first}-{last}"),
        }
    }
}
