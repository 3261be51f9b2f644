//! Naming a Linux interface, and opening its ring.

use xlio_host::policy::Carrier;
use xlio_ring::{AnyRing, Backend, OpenError, RingOptions};

/// An interface to accelerate.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InterfaceName {
    /// The kernel's name for it.
    pub name: String,
    /// `None` asks for `mlx5` on an NVIDIA adapter, and otherwise `packet`.
    pub backend: Option<Backend>,
}

impl InterfaceName {
    /// An interface with these fields.
    pub fn new(name: impl Into<String>, backend: Option<Backend>) -> Self {
        Self {
            name: name.into(),
            backend,
        }
    }

    /// What the host's policy is told will carry its flows.
    pub fn carrier(&self) -> Carrier {
        match self.backend {
            Some(Backend::Packet | Backend::Xdp) => Carrier::Ring,
            _ => Carrier::RingOrAdapter,
        }
    }

    /// `named`, and then on `mlx5` the other interfaces that NVIDIA adapters have now.
    pub fn with_adapters(named: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut all: Vec<_> = named.into_iter().collect();
        for name in AnyRing::mlx5_interfaces() {
            AnyRing::guard_forks();
            if all.iter().all(|other| other.name != name) {
                all.push(Self {
                    name,
                    backend: Some(Backend::Mlx5),
                });
            }
        }
        all
    }
}

/// `NAME`, `NAME:packet`, `NAME:xdp` or `NAME:mlx5`.
impl std::str::FromStr for InterfaceName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, backend) = match text.split_once(':') {
            None => (text, None),
            Some((name, "packet")) => (name, Some(Backend::Packet)),
            Some((name, "xdp")) => (name, Some(Backend::Xdp)),
            Some((name, "mlx5")) => (name, Some(Backend::Mlx5)),
            Some((_, other)) => {
                return Err(format!(
                    "{other:?} is not a back end; allowed: packet, xdp, mlx5"
                ));
            }
        };
        let name = name.to_owned();
        Ok(Self { name, backend })
    }
}

/// Opens a ring, or `packet` where another ring has the interface's `xdp` queues.
pub fn open_ring(mut options: RingOptions) -> Result<AnyRing, OpenError> {
    match AnyRing::open(&options) {
        Err(OpenError::Held) => {
            options.backend = Some(Backend::Packet);
            AnyRing::open(&options)
        }
        other => other,
    }
}
