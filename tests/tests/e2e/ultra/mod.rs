//! The Ultra API, in Rust and in C, against kernel peers and against itself.

mod connections;
mod memory;
mod programs;

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use xlio_socket::Backend;
use xlio_socket::ultra::{Event, EventKind, Group, GroupOptions, SocketId};
use xlio_tests::{CapabilitySet, Family, Host, Network, require_root};

use crate::PORT;
pub use programs::c_program;

const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ring {
    Packet,
    /// `packet` without eBPF, where the kernel gets a copy of every frame.
    Shared,
    Xdp,
}

struct Rig<'a> {
    net: &'a Network,
    ring: Ring,
}

/// Runs `test` inside the server's host on each ring, and checks that its kernel sent no segment.
fn on_every_ring(test: fn(&Rig<'_>) -> Result<()>) -> Result<()> {
    for ring in [Ring::Packet, Ring::Shared, Ring::Xdp] {
        if ring == Ring::Xdp && !require_root("xdp") {
            continue;
        }
        let net = &Network::builder().loss(0.0).build()?;
        let result = net.server.enter(|| {
            if ring == Ring::Shared {
                let mut sets = rustix::thread::capabilities(None)?;
                sets.effective -= CapabilitySet::BPF | CapabilitySet::SYS_ADMIN;
                rustix::thread::set_capabilities(None, sets)?;
            }
            test(&Rig { net, ring })
        });
        result.map_err(|error| error.context(format!("on {ring:?}")))?;
    }
    Ok(())
}

impl Rig<'_> {
    fn options(&self) -> GroupOptions {
        let backend = if self.ring == Ring::Xdp {
            "xdp"
        } else {
            "packet"
        };
        GroupOptions::new([format!("{}:{backend}", Host::interface(0)).parse().unwrap()])
    }

    fn group(&self) -> Result<Group> {
        Ok(Group::new(self.options())?)
    }

    fn peer_listener(&self, family: Family) -> Result<TcpListener> {
        let host = &self.net.client;
        Ok(host.enter(|| TcpListener::bind(host.address(family, 0)))?)
    }

    /// An outgoing connection, and the kernel's end of it.
    fn connect(&self, group: &mut Group, family: Family) -> Result<(SocketId, TcpStream)> {
        let listener = self.peer_listener(family)?;
        let socket = group.connect_to(listener.local_addr()?)?;
        assert!(matches!(next(group)?.kind, EventKind::Established));
        let backend = if self.ring == Ring::Xdp {
            Backend::Xdp
        } else {
            Backend::Packet
        };
        assert_eq!(group.backend(socket)?, backend);
        assert!(group.next_event().is_none());
        Ok((socket, patient(listener.accept()?.0)?))
    }

    /// An incoming connection to a listener on `PORT`.
    fn accept(&self, group: &mut Group, family: Family) -> Result<(SocketId, TcpStream)> {
        let (client, address) = (&self.net.client, self.net.server.address(family, PORT));
        std::thread::scope(|scope| {
            let peer =
                scope.spawn(|| client.enter(|| TcpStream::connect_timeout(&address, TIMEOUT)));
            match next(group)?.kind {
                EventKind::Accepted(socket) => Ok((socket, patient(peer.join().unwrap()?)?)),
                other => anyhow::bail!("{other:?}"),
            }
        })
    }

    fn kernel_was_silent(&self) -> Result<()> {
        let sent = self.net.server.counters()?;
        ensure!(sent.by_kernel() == 0, "{sent:?}");
        Ok(())
    }
}

fn patient(stream: TcpStream) -> Result<TcpStream> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    Ok(stream)
}

/// Sleeps until the next event.
fn next(group: &mut Group) -> Result<Event> {
    let start = Instant::now();
    loop {
        if let Some(event) = group.next_event() {
            return Ok(event);
        }
        ensure!(start.elapsed() < TIMEOUT, "no event came");
        group.wait(Some(TIMEOUT))?;
    }
}

/// Serves a group for a while, in which it must have nothing to say.
fn stays_quiet(group: &mut Group, time: Duration) -> Result<()> {
    let start = Instant::now();
    while start.elapsed() < time {
        group.wait(Some(time / 4))?;
        let event = group.next_event();
        ensure!(event.is_none(), "{event:?}");
    }
    Ok(())
}

/// Counts wake-ups, which do not depend on the machine's speed.
fn sleeps(group: &mut Group) -> Result<()> {
    let (start, mut wakes) = (Instant::now(), 0);
    while start.elapsed() < Duration::from_millis(300) {
        group.wait(None)?;
        while group.next_event().is_some() {}
        wakes += 1;
    }
    ensure!(wakes < 30, "{wakes} wake-ups");
    Ok(())
}

fn receive(group: &mut Group, len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while bytes.len() < len {
        match next(group)?.kind {
            EventKind::Received(data) => bytes.extend(&*data),
            other => anyhow::bail!("{other:?}"),
        }
    }
    Ok(bytes)
}

/// One message each way.
fn converse(group: &mut Group, socket: SocketId, peer: &mut TcpStream) -> Result<()> {
    peer.write_all(b"question")?;
    assert_eq!(receive(group, 8)?, b"question");
    group.send_inline(
        socket,
        &[b"ans", b"wer"].map(|part| std::io::IoSlice::new(part)),
    )?;
    group.flush(socket);
    assert_eq!(read(peer, 6)?, b"answer");
    Ok(())
}

fn read(peer: &mut TcpStream, len: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    peer.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn random(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}
