//! The names of endpoints.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use crate::error::{Error, invalid};

/// The longest name of a `shm` endpoint: what fits a Unix socket's address after our prefix.
const MAX_NAME: usize = 80;
/// The longest address of a libfabric provider.
pub(crate) const MAX_OFI_NAME: usize = 256;

/// A way to reach peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Provider {
    /// The system's libfabric, and through it EFA and FabreX.
    Ofi,
    /// Shared memory, between processes of one user in one network namespace.
    Shm,
    /// TCP, through the user-space stack or the kernel.
    Tcp,
    /// Reliable queue pairs on InfiniBand or RoCE.
    Verbs,
}

impl Provider {
    const NAMES: [(Self, &str); 4] = [
        (Self::Ofi, "ofi"),
        (Self::Shm, "shm"),
        (Self::Tcp, "tcp"),
        (Self::Verbs, "verbs"),
    ];
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize].1)
    }
}

impl FromStr for Provider {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found = Self::NAMES
            .iter()
            .find(|(_, name)| name.eq_ignore_ascii_case(text));
        found.map(|(provider, _)| *provider).ok_or_else(|| {
            invalid(format!(
                "{text:?} is not a provider: use ofi, shm, tcp or verbs"
            ))
        })
    }
}

/// An index into an address vector (`fi_addr_t`). An insertion takes the lowest free one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Peer(pub u64);

/// Where an endpoint can be reached.
///
/// Pass it to peers as text: `shm://NAME`, `tcp://IP:PORT`, `verbs://IP:PORT` or `ofi://HEX`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address(pub(crate) Place);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    Shm(String),
    Tcp(SocketAddr),
    Verbs(SocketAddr),
    Ofi(Vec<u8>),
}

impl Address {
    /// The address of a `tcp` endpoint.
    pub fn tcp(address: SocketAddr) -> Self {
        Self(Place::Tcp(SocketAddr::new(
            address.ip().to_canonical(),
            address.port(),
        )))
    }

    /// The address of a `verbs` endpoint.
    pub fn verbs(address: SocketAddr) -> Self {
        Self(Place::Verbs(address))
    }

    /// The provider that reaches it.
    pub fn provider(&self) -> Provider {
        match self.0 {
            Place::Shm(_) => Provider::Shm,
            Place::Tcp(_) => Provider::Tcp,
            Place::Verbs(_) => Provider::Verbs,
            Place::Ofi(_) => Provider::Ofi,
        }
    }

    /// The IP address and port of a `tcp` or `verbs` endpoint.
    pub fn socket_address(&self) -> Option<SocketAddr> {
        match self.0 {
            Place::Tcp(address) | Place::Verbs(address) => Some(address),
            Place::Shm(_) | Place::Ofi(_) => None,
        }
    }

    pub(crate) fn shm(name: &str) -> Result<Self, Error> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        if name.is_empty() || name.len() > MAX_NAME || !name.bytes().all(is_plain) {
            return Err(invalid(format!(
                "{name:?} is not a shm service: use 1 to {MAX_NAME} letters, digits, '-', '_' or '.'"
            )));
        }
        Ok(Self(Place::Shm(name.into())))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://", self.provider())?;
        match &self.0 {
            Place::Shm(name) => f.write_str(name),
            Place::Tcp(address) | Place::Verbs(address) => write!(f, "{address}"),
            Place::Ofi(name) => name.iter().try_for_each(|byte| write!(f, "{byte:02x}")),
        }
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let wrong = || {
            invalid(format!(
                "{text:?} is not shm://NAME, tcp://IP:PORT, verbs://IP:PORT or ofi://HEX"
            ))
        };
        let (scheme, rest) = text.split_once("://").ok_or_else(wrong)?;
        let socket = || rest.parse().map_err(|_| wrong());
        match scheme.parse().map_err(|_| wrong())? {
            Provider::Shm => Self::shm(rest),
            Provider::Tcp => socket().map(Self::tcp),
            Provider::Verbs => Ok(Self(Place::Verbs(socket()?))),
            Provider::Ofi => {
                let digit = |byte: u8| char::from(byte).to_digit(16);
                let pair = |pair: &[u8]| Some((digit(pair[0])? << 4 | digit(*pair.get(1)?)?) as u8);
                let name: Option<Vec<u8>> = rest.as_bytes().chunks(2).map(pair).collect();
                let name = name.filter(|name| (1..=MAX_OFI_NAME).contains(&name.len()));
                Ok(Self(Place::Ofi(name.ok_or_else(wrong)?)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_goes_there_and_back() {
        for text in [
            "shm://a-1",
            "tcp://198.18.0.1:7",
            "verbs://[fd00::1]:9",
            "ofi://00ff",
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        for text in [
            "",
            "shm://",
            "shm://a/b",
            "tcp://host",
            "ofi://0",
            "ofi://zz",
            "udp://x",
        ] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
