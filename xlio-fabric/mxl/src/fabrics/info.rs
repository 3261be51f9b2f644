//! What an initiator must know of a target. The JSON has the shape of upstream's, with two keys
//! more; the protocol behind it is our own.

use std::net::IpAddr;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use xlio_fabric::{Address, Provider};
use xlio_fabric_abi::{
    FI_ADDR_STR, FI_SOCKADDR_IN, FI_SOCKADDR_IN6, read_socket_address, socket_address_bytes,
};

use crate::error::{Result, invalid, require};
use crate::text;

/// A target's address and the keys of its regions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TargetInfo {
    /// Names this set of keys.
    pub(super) id: u64,
    pub(super) flow: Uuid,
    pub(super) provider: String,
    pub(super) address: Address,
    /// The target's IP address, which an `ofi` address hides.
    pub(super) node: Option<IpAddr>,
    /// The size and key of each grain's slot, or of the one ring that samples pass through.
    pub(super) regions: Vec<(u64, u64)>,
    /// The number and size of that ring's entries.
    pub(super) bounce: Option<(u64, u64)>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Fields {
    address_format: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    bounce_buffer_info: Option<Bounce>,
    fabric_address: String,
    flow_id: Option<String>,
    id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<IpAddr>,
    provider: String,
    regions: Vec<Region>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Bounce {
    entry_count: String,
    entry_size: String,
}

#[derive(Serialize, Deserialize)]
struct Region {
    addr: String,
    len: String,
    rkey: String,
}

fn number(key: &str, text: &str) -> Result<u64> {
    text.parse()
        .map_err(|_| invalid(format!("the target info's {key} is {text:?}, not a number")))
}

/// Takes it wrapped, and without padding.
fn from_base64(text: &str) -> Option<Vec<u8>> {
    STANDARD_NO_PAD
        .decode(
            text.split_whitespace()
                .collect::<String>()
                .trim_end_matches('='),
        )
        .ok()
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
        let flow = fields.flow_id.ok_or_else(|| invalid("the target info has no flowId: it seems to be upstream's, whose protocol differs. Run this program on both hosts"))?;
        let bytes = from_base64(&fields.fabric_address).unwrap_or_default();
        let address = match (fields.address_format, bytes.len()) {
            (FI_SOCKADDR_IN, 16) | (FI_SOCKADDR_IN6, 28) => {
                let padded = [&bytes[..], &[0; 28]].concat();
                // SAFETY: that is long enough for either family.
                unsafe { read_socket_address(padded.as_ptr().cast()) }
                    .map(|address| format!("{}://{address}", fields.provider))
            }
            (FI_ADDR_STR, _) => String::from_utf8(bytes).ok(),
            _ => None,
        };
        let address = address.and_then(|address| address.parse().ok());
        require!(!fields.regions.is_empty(), "the target info has no regions");
        let bounce = |bounce: Bounce| {
            Ok::<_, crate::Error>((
                number("entryCount", &bounce.entry_count)?,
                number("entrySize", &bounce.entry_size)?,
            ))
        };
        Ok(Self {
            id: number("id", &fields.id)?,
            flow: flow
                .parse()
                .map_err(|_| invalid(format!("the target info's flowId {flow:?} is not a UUID")))?,
            address: address.ok_or_else(|| {
                invalid(format!(
                    "the target info's fabricAddress is not an address of {:?}",
                    fields.provider
                ))
            })?,
            provider: fields.provider,
            node: fields.node,
            regions: fields
                .regions
                .iter()
                .map(|region| Ok((number("len", &region.len)?, number("rkey", &region.rkey)?)))
                .collect::<Result<_>>()?,
            bounce: fields.bounce_buffer_info.map(bounce).transpose()?,
        })
    }

    /// As JSON on one line.
    pub fn to_json(&self) -> String {
        let (address_format, address) = match self.address.socket_address() {
            Some(address) => (
                if address.is_ipv4() {
                    FI_SOCKADDR_IN
                } else {
                    FI_SOCKADDR_IN6
                },
                socket_address_bytes(address),
            ),
            None => (FI_ADDR_STR, self.address.to_string().into()),
        };
        let fields = Fields {
            address_format,
            bounce_buffer_info: self.bounce.map(|(count, size)| Bounce {
                entry_count: count.to_string(),
                entry_size: size.to_string(),
            }),
            fabric_address: STANDARD.encode(address),
            flow_id: Some(self.flow.to_string()),
            id: self.id.to_string(),
            node: self
                .node
                .filter(|_| self.address.provider() == Provider::Ofi),
            provider: self.provider.clone(),
            regions: self
                .regions
                .iter()
                .map(|(len, key)| Region {
                    addr: "0".into(),
                    len: len.to_string(),
                    rkey: key.to_string(),
                })
                .collect(),
        };
        serde_json::json!(fields).to_string()
    }

    /// That JSON in base64.
    pub fn to_base64(&self) -> String {
        STANDARD.encode(self.to_json())
    }

    /// The [name](super::provider_name) of the target's provider.
    pub fn provider(&self) -> &str {
        &self.provider
    }

    /// The id of the target's flow.
    pub fn flow(&self) -> Uuid {
        self.flow
    }

    /// The target's address.
    pub fn address(&self) -> &Address {
        &self.address
    }

    pub(super) fn ip(&self) -> Option<IpAddr> {
        self.address
            .socket_address()
            .map(|address| address.ip())
            .or(self.node)
    }
}
