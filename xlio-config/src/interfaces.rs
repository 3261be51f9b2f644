//! The interfaces that the user names for acceleration.

use std::fmt;

use config::{Value, ValueKind};

use crate::error::quoted;
use crate::spec::Spec;
use crate::value::{Invalid, Setting, Shape, text};

/// Linux's `ALTIFNAMSIZ`, less the terminator.
const MAX_NAME: usize = 127;
const MAX_INTERFACES: usize = 256;

/// How frames reach an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// A mapped `AF_PACKET` ring, which any number of processes can have.
    Packet,
    /// `AF_XDP` sockets, which one process has on all of the interface's queues.
    Xdp,
    /// Queues of its own on an NVIDIA adapter, which any number of processes can have.
    Mlx5,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Packet => "packet",
            Self::Xdp => "xdp",
            Self::Mlx5 => "mlx5",
        })
    }
}

/// An interface to accelerate, written `NAME` or `NAME:BACKEND`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// The kernel's name for it.
    pub name: String,
    /// `None` asks for `mlx5` on an NVIDIA adapter, and otherwise `packet`.
    pub backend: Option<Backend>,
}

impl Interface {
    fn parse(entry: &str) -> Result<Self, String> {
        let (name, backend) = entry.split_once(':').unwrap_or((entry, "auto"));
        let backend = match backend.trim().to_ascii_lowercase().as_str() {
            "auto" => None,
            "packet" => Some(Backend::Packet),
            "xdp" => Some(Backend::Xdp),
            "mlx5" => Some(Backend::Mlx5),
            _ => {
                return Err(format!(
                    "{} is not a back end; allowed: packet, xdp, mlx5",
                    quoted(backend)
                ));
            }
        };
        let name = name.trim();
        let forbidden = |c: char| c == '/' || c.is_whitespace() || c.is_control();
        if name.is_empty() || name.len() > MAX_NAME || name.contains(forbidden) {
            return Err(format!(
                "{} is not an interface name; separate names with commas",
                quoted(name)
            ));
        }
        Ok(Self {
            name: name.to_owned(),
            backend,
        })
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.backend
            .map_or(Ok(()), |backend| write!(f, ":{backend}"))
    }
}

impl Setting for Vec<Interface> {
    fn set(&mut self, raw: &Value, _: &Spec) -> Result<(), Invalid> {
        let items = match &raw.kind {
            ValueKind::Array(items) => items,
            _ => std::slice::from_ref(raw),
        };
        self.clear();
        for item in items {
            for entry in text(item)?
                .split([',', ';'])
                .filter(|entry| !entry.trim().is_empty())
            {
                let interface = Interface::parse(entry).map_err(|why| Invalid::part(item, why))?;
                if self.iter().any(|earlier| earlier.name == interface.name) {
                    let message = format!("{} is named twice", quoted(&interface.name));
                    return Err(Invalid::part(item, message));
                }
                if self.len() == MAX_INTERFACES {
                    return Err(Invalid::part(
                        item,
                        format!("over {MAX_INTERFACES} interfaces"),
                    ));
                }
                self.push(interface);
            }
        }
        Ok(())
    }

    fn shape(&self, _: &Spec) -> Shape {
        Shape::Interfaces
    }

    fn to_json(&self) -> serde_json::Value {
        self.iter().map(Interface::to_string).collect()
    }
}
