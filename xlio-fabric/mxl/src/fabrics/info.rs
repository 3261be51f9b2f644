//! What an initiator must know of a target.
//!
//! The JSON is the SDK's, and describes the endpoint for its protocol. The SDK ignores the keys
//! `flowId`, `node` and `xlio`, which describe the endpoint for the native one. Release 0.1.0 had
//! only that endpoint, put it in `fabricAddress`, and wrote no `xlio`.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use xlio_fabric::Address;
use xlio_fabric_abi::{
    FI_ADDR_EFA, FI_ADDR_STR, FI_SOCKADDR_IN, FI_SOCKADDR_IN6, read_socket_address,
    socket_address_bytes,
};

use crate::error::{Result, invalid, require};
use crate::{Definition, text};

/// The immediate data has 16 bits for a slot.
const MAX_REGIONS: usize = 1 << 16;

/// A target's addresses and keys. Whoever has it can feed the target.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TargetInfo {
    pub(super) id: u64,
    pub(super) provider: String,
    pub(super) fabric_address: FabricAddress,
    /// One for each grain's slot, or for each entry that samples pass through.
    pub(super) regions: Vec<RemoteRegion>,
    pub(super) bounce: Option<Bounce>,
    /// The native endpoint if there is one, and otherwise the SDK's.
    pub(super) address: Address,
    /// `None` if the target is the SDK's.
    pub(super) flow: Option<Uuid>,
    /// The target's IP address, which an `ofi` address hides.
    pub(super) node: Option<IpAddr>,
    pub(super) extension: Option<Extension>,
}

/// An address as libfabric has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct FabricAddress {
    pub format: u32,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct RemoteRegion {
    #[serde(with = "decimal")]
    pub addr: u64,
    #[serde(with = "decimal")]
    pub len: u64,
    #[serde(with = "decimal")]
    pub rkey: u64,
}

/// The ring that samples pass through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Bounce {
    #[serde(with = "decimal")]
    pub entry_count: u64,
    #[serde(with = "decimal")]
    pub entry_size: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Extension {
    pub address: String,
    pub secret: String,
    /// The flow's [`description`].
    pub format: String,
    /// For `shm`, whose native endpoint is reached only from this [`network_namespace`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Fields {
    address_format: text::Whole,
    #[serde(skip_serializing_if = "Option::is_none")]
    bounce_buffer_info: Option<Bounce>,
    fabric_address: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    flow_id: Option<String>,
    #[serde(with = "decimal")]
    id: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<IpAddr>,
    provider: String,
    regions: Vec<RemoteRegion>,
    #[serde(skip_serializing_if = "Option::is_none")]
    xlio: Option<Extension>,
}

/// 64-bit numbers are strings, since many JSON libraries would round them.
mod decimal {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(number: &u64, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(number)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
        let text = String::deserialize(input)?;
        (text.parse()).map_err(|_| D::Error::custom(format!("{text:?} is not a 64-bit number")))
    }
}

/// What two flows must agree in.
pub(super) fn description(flow: &Definition) -> String {
    format!("{} at {}", flow.format(), flow.rate())
}

pub(super) fn network_namespace() -> Option<String> {
    let link = std::fs::read_link("/proc/thread-self/ns/net").ok()?;
    Some(link.to_string_lossy().into_owned())
}

/// Takes it wrapped, and without padding.
fn from_base64(text: &str) -> Option<Vec<u8>> {
    let text: String = text.split_whitespace().collect();
    STANDARD_NO_PAD.decode(text.trim_end_matches('=')).ok()
}

impl FabricAddress {
    pub fn of_socket(address: SocketAddr) -> Self {
        Self {
            format: match address {
                SocketAddr::V4(_) => FI_SOCKADDR_IN,
                SocketAddr::V6(_) => FI_SOCKADDR_IN6,
            },
            bytes: socket_address_bytes(address),
        }
    }

    pub fn of_native(address: &Address) -> Self {
        let as_text = || Self {
            format: FI_ADDR_STR,
            bytes: address.to_string().into(),
        };
        (address.socket_address()).map_or_else(as_text, Self::of_socket)
    }

    pub fn socket_address(&self) -> Option<SocketAddr> {
        if matches!(self.format, FI_ADDR_STR | FI_ADDR_EFA) {
            return None;
        }
        let padded = [&self.bytes[..], &[0; 28]].concat();
        // SAFETY: that is long enough for either family.
        let address = unsafe { read_socket_address(padded.as_ptr().cast()) }?;
        (self.bytes.len() >= socket_address_bytes(address).len()).then_some(address)
    }

    pub fn text(&self) -> Option<&str> {
        let text = str::from_utf8(&self.bytes).ok()?.trim_end_matches('\0');
        (self.format == FI_ADDR_STR && !text.contains(char::is_control)).then_some(text)
    }

    fn to_address(&self, provider: &str, is_native: bool) -> Option<Address> {
        let text = match (provider, self.format) {
            ("tcp" | "verbs", _) => format!("{provider}://{}", self.socket_address()?),
            _ if is_native => self.text()?.into(),
            ("shm", FI_ADDR_STR) | ("efa", FI_ADDR_EFA) => {
                let digits = self.bytes.iter().map(|byte| format!("{byte:02x}"));
                format!("ofi://{}", digits.collect::<String>())
            }
            _ => return None,
        };
        text.parse().ok()
    }
}

impl TargetInfo {
    /// Reads it from a file, as JSON or base64.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        text::load(path.as_ref(), Self::parse)
    }

    /// Reads JSON or its base64, which may be wrapped, quoted, or still follow `Target info:`.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text::without_mark(text).trim();
        if text.starts_with('{') {
            return Self::from_json(text);
        }
        let text = text
            .rsplit("Target info:")
            .next()
            .unwrap_or(text)
            .trim()
            .trim_matches(['"', '\'']);
        let json = from_base64(text).and_then(|bytes| String::from_utf8(bytes).ok());
        Self::from_json(&json.ok_or_else(|| {
            invalid(
                "the target info is neither JSON nor complete base64; write a file's name as @FILE",
            )
        })?)
    }

    fn from_json(json: &str) -> Result<Self> {
        let fields: Fields = text::json("target info", json)?;
        let provider = fields.provider;
        require!(
            matches!(provider.as_str(), "tcp" | "verbs" | "efa" | "shm")
                || provider.starts_with("ofi:"),
            "the target info's provider {provider:?} is not tcp, verbs, efa, shm or ofi:NAME"
        );
        require!(
            (1..=MAX_REGIONS).contains(&fields.regions.len()),
            "the target info has {} regions, not 1 to {MAX_REGIONS}",
            fields.regions.len()
        );
        require!(
            fields.flow_id.is_some() || fields.xlio.is_none(),
            "the target info has lost its flowId"
        );
        let parse_flow = |flow: String| {
            (flow.parse())
                .map_err(|_| invalid(format!("the target info's flowId {flow:?} is not a UUID")))
        };
        let flow = fields.flow_id.map(parse_flow).transpose()?;
        let fabric_address = FabricAddress {
            format: fields.address_format.0,
            bytes: from_base64(&fields.fabric_address).unwrap_or_default(),
        };
        let native = fields
            .xlio
            .as_ref()
            .map(|it| it.address.parse())
            .transpose()?;
        let is_native = match &native {
            Some(native) => fabric_address == FabricAddress::of_native(native),
            None => flow.is_some(),
        };
        let described = fabric_address
            .to_address(&provider, is_native)
            .ok_or_else(|| {
                invalid(format!(
                    "the target info's fabricAddress is not an address of {provider:?}"
                ))
            })?;
        Ok(Self {
            id: fields.id,
            provider,
            fabric_address,
            regions: fields.regions,
            bounce: fields.bounce_buffer_info,
            address: native.unwrap_or(described),
            flow,
            node: fields.node,
            extension: fields.xlio,
        })
    }

    /// As JSON on one line.
    pub fn to_json(&self) -> String {
        let fields = Fields {
            address_format: text::Whole(self.fabric_address.format),
            bounce_buffer_info: self.bounce,
            fabric_address: STANDARD.encode(&self.fabric_address.bytes),
            flow_id: self.flow.map(|flow| flow.to_string()),
            id: self.id,
            node: self.node,
            provider: self.provider.clone(),
            regions: self.regions.clone(),
            xlio: self.extension.clone(),
        };
        serde_json::json!(fields).to_string()
    }

    /// That JSON in base64.
    pub fn to_base64(&self) -> String {
        STANDARD.encode(self.to_json())
    }

    /// A random number that names this start of the target.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The [name](super::provider_name) of the target's provider.
    pub fn provider(&self) -> &str {
        &self.provider
    }

    /// The id of the target's flow. The SDK's targets do not tell it, and then it is nil.
    pub fn flow(&self) -> Uuid {
        self.flow.unwrap_or_default()
    }

    /// The target's address for the native protocol, or else for the SDK's.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The target's address for the SDK's protocol, if it listens for that.
    pub fn sdk_address(&self) -> Option<String> {
        let address = &self.fabric_address;
        if self.flow.is_some()
            && (self.extension.is_none() || *address == FabricAddress::of_native(&self.address))
        {
            return None;
        }
        match address.text() {
            Some(name) => Some(name.into()),
            None => Some(address.to_address(&self.provider, false)?.to_string()),
        }
    }

    /// For audio, the bytes of samples that the target takes in one batch.
    pub fn max_batch_bytes(&self) -> Option<u64> {
        Some((self.bounce?.entry_size).saturating_sub(super::ENTRY_HEADER as u64))
    }

    pub(super) fn ip(&self) -> Option<IpAddr> {
        let address = self.address.socket_address();
        address.map(|address| address.ip()).or(self.node)
    }
}

/// The address that an initiator tries first.
impl fmt::Display for TargetInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.sdk_address().filter(|_| self.flow.is_none()) {
            Some(address) => f.write_str(&address),
            None => self.address.fmt(f),
        }
    }
}
