//! The traffic class, as seen on the wire. A single Soft-RoCE device hides its packets from a tap.

use std::os::fd::OwnedFd;

use anyhow::Result;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, eth};
use xlio_fabric::*;
use xlio_tests::{Family, Host, Network, wait_until};

use crate::settings::Node;

const CLASS: u8 = 104;

/// Sees the packets of the calling thread's host, in both directions.
struct Tap(OwnedFd);

impl Tap {
    fn open() -> Result<Self> {
        let (family, flags) = (AddressFamily::PACKET, SocketFlags::NONBLOCK);
        Ok(Self(net::socket_with(
            family,
            SocketType::DGRAM,
            flags,
            Some(eth::ALL),
        )?))
    }

    /// The beginning of each IP header since the last call.
    fn packets(&self) -> Result<Vec<[u8; 20]>> {
        let mut packets = Vec::new();
        loop {
            let mut packet = [0; 20];
            match rustix::io::read(&self.0, &mut packet) {
                Err(Errno::AGAIN) => return Ok(packets),
                result => packets.push(result.map(|_| packet)?),
            }
        }
    }
}

fn node(address: impl ToString, interfaces: &str) -> Result<Node> {
    let mut options = Options::default();
    (options.traffic_class, options.interfaces) = (Some(CLASS), interfaces.into());
    options.always_adopt = true;
    Node::open(
        &Query::new()
            .provider(Provider::Tcp)
            .node(&address.to_string()),
        options,
        16,
    )
}

/// The class of a TCP segment over either family.
fn class_of_segment(packet: &[u8; 20]) -> Option<u8> {
    match (packet[0] >> 4, packet[9], packet[6]) {
        (4, 6, _) => Some(packet[1] & !3),
        (6, _, 6) => Some((packet[0] << 4 | packet[1] >> 4) & !3),
        _ => None,
    }
}

/// The server is on kernel sockets, so its tap sees all. Each host dials in turn.
#[test]
fn tcp_segments_carry_it_from_the_kernel_and_from_the_stack() -> Result<()> {
    for (family, does_stack_dial) in [(Family::V4, true), (Family::V6, false)] {
        let net = Network::new()?;
        let (tap, open) = (net.server.enter(Tap::open)?, |host: &Host, interfaces| {
            host.enter(|| node(host.ip(family), interfaces))
        });
        let mut ends = [
            (&net.client, open(&net.client, "veth0:packet")?),
            (&net.server, open(&net.server, "")?),
        ];
        ends.rotate_left(usize::from(!does_stack_dial));
        let [(host, caller), (_, callee)] = &ends;
        host.enter(|| {
            let peer = caller.peers.insert(callee.endpoint.address())?;
            caller
                .endpoint
                .inject(peer, &[], Transmit::new(1).level(Level::Transmit))?;
            wait_until("the message has arrived", || {
                callee.domain.progress()?;
                Ok(caller.queue.peek()?)
            })
        })?;
        assert_eq!(caller.next()?.fault, None);
        assert_eq!(net.client.counters()?.by_kernel(), 0);
        let classes: Vec<_> = tap.packets()?.iter().filter_map(class_of_segment).collect();
        assert!(
            classes.len() >= 4 && classes.iter().all(|&class| class == CLASS),
            "{classes:?}"
        );
    }
    Ok(())
}
