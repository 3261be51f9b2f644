//! Passes on the CoAP messages whose payload is a valid HS256 JSON Web Token, and drops the rest.
//!
//! `token_gate INTERFACE LOCAL_IP:5683 BACKEND_IP:PORT KBPS TENANT_IP=KEY...`
//!
//! Each tenant has a queue with an equal share of the `KBPS` kbit/s that the gate checks, so one
//! that floods loses only its own messages. The back end is reached through the same next hop.

mod common;

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use etherparse::{NetSlice, PacketBuilder, SlicedPacket, TransportSlice};
use hmac::{Hmac, Mac};
use serde_json::Value;
use sha2::Sha256;
use xlio_flex::{Inlet, Stage, Transmit};

struct Gate {
    tenants: Vec<(Ipv4Addr, Hmac<Sha256>)>,
    local: SocketAddrV4,
    backend: SocketAddrV4,
    frame: Vec<u8>,
}

/// The source and the payload.
fn datagram(frame: &[u8]) -> Option<(Ipv4Addr, &[u8])> {
    let packet = SlicedPacket::from_ethernet(frame).ok()?;
    match (packet.net?, packet.transport?) {
        (NetSlice::Ipv4(ip), TransportSlice::Udp(udp)) => {
            Some((ip.header().source_addr(), udp.payload()))
        }
        _ => None,
    }
}

/// RFC 7519 section 7.2. Nothing of the token is parsed before its signature is found good.
fn verify(message: &[u8], key: &Hmac<Sha256>) -> Option<()> {
    let token = String::from_utf8(coap_lite::Packet::from_bytes(message).ok()?.payload).ok()?;
    let (signed, signature) = token.rsplit_once('.')?;
    key.clone()
        .chain_update(signed)
        .verify_slice(&URL_SAFE_NO_PAD.decode(signature).ok()?)
        .ok()?;
    let json = |part| serde_json::from_slice::<Value>(&URL_SAFE_NO_PAD.decode(part).ok()?).ok();
    let (header, claims) = signed.split_once('.')?;
    let (header, claims, now) = (
        json(header)?,
        json(claims)?,
        SystemTime::UNIX_EPOCH.elapsed().ok()?.as_secs_f64(),
    );
    let time = |name, absent| claims.get(name).map_or(Some(absent), Value::as_f64);
    (header["alg"] == "HS256" && (time("nbf", 0.0)?..time("exp", f64::MAX)?).contains(&now))
        .then_some(())
}

impl Stage for Gate {
    fn admit(&mut self, frame: &[u8], inlet: &mut Inlet) {
        let tenant = |(source, _)| {
            self.tenants
                .iter()
                .position(|&(tenant, _)| tenant == source)
        };
        datagram(frame)
            .and_then(tenant)
            .inspect(|&queue| _ = inlet.put(queue, frame));
    }

    fn process(&mut self, queue: usize, frame: &[u8], out: &mut Transmit) {
        let Some((_, message)) = datagram(frame)
            .filter(|(_, message)| verify(message, &self.tenants[queue].1).is_some())
        else {
            return;
        };
        let [ours, next_hop] = [0, 6].map(|start| std::array::from_fn(|at| frame[start + at]));
        let packet = PacketBuilder::ethernet2(ours, next_hop).ipv4(
            self.local.ip().octets(),
            self.backend.ip().octets(),
            64,
        );
        self.frame.clear();
        if packet
            .udp(self.local.port(), self.backend.port())
            .write(&mut self.frame, message)
            .is_ok()
        {
            // Like any router, it drops what it has no room for.
            let _ = out.push(queue, &self.frame, None);
        }
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [interface, local, backend, kbps, tenants @ ..] = &arguments[..] else {
        bail!("usage: token_gate INTERFACE LOCAL_IP:5683 BACKEND_IP:PORT KBPS TENANT_IP=KEY...");
    };
    let tenant = |text: &String| {
        let (address, key) = text.split_once('=').context("a tenant is written IP=KEY")?;
        Ok((
            address.parse()?,
            Hmac::new_from_slice(key.as_bytes())
                .ok()
                .context("the key does not fit")?,
        ))
    };
    let tenants = tenants.iter().map(tenant).collect::<Result<Vec<_>>>()?;
    let gate = Gate {
        local: local.parse()?,
        backend: backend.parse()?,
        frame: Vec::new(),
        tenants,
    };
    let mut pipeline = common::open(interface, gate.local.into(), gate.tenants.len())?;
    let share = (kbps.parse::<u32>()? / gate.tenants.len() as u32).max(1);
    for queue in 0..gate.tenants.len() {
        pipeline.limit_receiving(queue, share);
        pipeline.limit_sending(queue, share);
    }
    common::run(pipeline, gate)
}
