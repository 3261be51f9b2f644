//! An echo server on a back end of its own: a TAP device, under an engine.
//!
//! ```sh
//! ip tuntap add tap0 mode tap && ip address add 198.18.0.1/24 dev tap0 && ip link set tap0 up
//! cargo run -p xlio-engine --example tap -- tap0 198.18.0.2:7
//! ```
//!
//! The server is a host of its own on that link, which Linux knows nothing of. So its engine has the
//! fake host, which admits every flow.

mod ring;

use std::error::Error;
use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddrV4;

use ring::TapRing;
use slab::Slab;
use xlio_engine::{Admitted, Engine, EngineOptions, Opening};
use xlio_host::fake::FakeHost;
use xlio_host::policy::anywhere;
use xlio_host::sync::{poll, readable};
use xlio_host::{Host, RouteKey, clock};
use xlio_netstack::{Instant, Readiness, RecvMode, Stack, TcpError, TcpId, TcpStack};
use xlio_ring::Transport;

/// A locally administered Ethernet address.
const ADDRESS: [u8; 6] = [2, 0, 0, 0, 0, 1];
/// The listener's token. A connection's is its place in the slab.
const LISTENER: u64 = u64::MAX;

fn main() -> Result<(), Box<dyn Error>> {
    let (Some(name), Some(local)) = (std::env::args().nth(1), std::env::args().nth(2)) else {
        return Err("usage: tap INTERFACE ADDRESS:PORT".into());
    };
    let local: SocketAddrV4 = local.parse()?;
    let (ring, host) = (
        TapRing::open(&name, ADDRESS, *local.ip())?,
        FakeHost::new(ADDRESS),
    );
    host.state().now = clock::now();
    let mut engine = Engine::new(
        ring,
        host.clone(),
        host.link(&name)?,
        EngineOptions::default(),
    );
    let key = RouteKey::new(Transport::Tcp, local.into(), anywhere(local.into()));
    let listener = engine.listen(Opening {
        admitted: Admitted::new(&host, 0, FakeHost::request(key))?,
        path: Default::default(),
        tcp: Default::default(),
        token: LISTENER,
    })?;
    println!("listening on {local}");

    let mut connections = Slab::new();
    loop {
        let now = clock::now();
        host.state().now = now;
        engine.stack_mut().poll(now);
        while let Some((id, key)) = engine.accept(&listener, connections.vacant_key() as u64) {
            engine.admit(id, 0, FakeHost::request(key))?;
            connections.insert(id);
            echo(&mut engine, now, id);
        }
        while let Some(event) = engine.stack_mut().next_event() {
            let Some(&id) = connections.get(event.token as usize) else {
                continue;
            };
            echo(&mut engine, now, id);
            if engine
                .stack()
                .tcp_readiness(id)
                .contains(Readiness::FINISHED)
            {
                engine.remove(connections.remove(event.token as usize));
            }
        }
        engine.stack_mut().flush(now);
        let sleep = engine.arm(now);
        let timeout = (sleep.until != clock::NEVER).then(|| clock::between(now, sleep.until));
        let _ = poll(&mut [readable(sleep.descriptor)], timeout);
    }
}

/// Sends back what there is room for, and closes at the end of the stream.
fn echo(engine: &mut Engine<TapRing, FakeHost>, now: Instant, id: TcpId) {
    let (stack, mut buffer) = (engine.stack_mut(), [0; 16 << 10]);
    loop {
        let len = match stack.tcp_recv(now, id, &mut [IoSliceMut::new(&mut buffer)], RecvMode::Peek)
        {
            Err(TcpError::WouldBlock) => return,
            Ok(0) | Err(_) => return stack.tcp(id).close(now, false),
            Ok(len) => len,
        };
        let Ok(sent) = stack.tcp_send(now, id, &[IoSlice::new(&buffer[..len])], false) else {
            return;
        };
        stack.tcp(id).discard(now, sent as u32);
    }
}
