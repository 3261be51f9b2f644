//! Peers that die, vanish or talk nonsense.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result};
use xlio_fabric::*;
use xlio_tests::{Family, Host, Network};

use crate::settings::Node;
use crate::side::{Side, TIMEOUT, at};

/// The suite's last case: everything that waits for a killed peer fails, and so does what follows.
pub fn death(side: &mut Side) -> Result<()> {
    let region = side.domain.allocate(100_000, Access::all())?;
    let key = side.sync(region.key())?;
    if !side.leads {
        side.arrival(Receive::new(0).tag(2, 0))?;
        side.sync(0)?;
        eprintln!("all cases passed");
        if side.provider() == Provider::Shm {
            // SAFETY: the child only keeps our descriptors open for a while.
            unsafe {
                if libc::fork() == 0 {
                    libc::fcntl(0, libc::F_SETFL, 0);
                    libc::read(0, [0u8; 1].as_mut_ptr().cast(), 1);
                    libc::_exit(0);
                }
            }
        }
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)?;
    }
    side.endpoint
        .write(side.peer, region.slice(..)?, at(key, 0), Transmit::new(0))?;
    side.done(0)?;
    side.endpoint
        .send(side.peer, region.slice(..)?, Transmit::new(1))?;
    side.endpoint.inject(
        side.peer,
        &[],
        Transmit::new(2).tag(2).level(Level::Delivery),
    )?;
    side.endpoint
        .receive(Buffer::empty(), Receive::new(3).from(side.peer))?;
    side.sync(0)?;
    // Only where no kernel speaks for the peer does it take the timeout.
    let may_time_out = matches!(side.provider(), Provider::Ofi) || side.is_across_the_stack;
    let start = std::time::Instant::now();
    for context in 1..=3 {
        let fault = side.failed(context)?;
        assert!(
            fault == Fault::PeerLost || (may_time_out && fault == Fault::TimedOut),
            "{fault:?}"
        );
    }
    assert!(start.elapsed() < Duration::from_secs(20));
    if side.provider() == Provider::Shm {
        // Lets the dead peer's child go, and with it the listener.
        side.dismiss();
    }
    side.endpoint
        .receive(Buffer::empty(), Receive::new(5).from(side.peer))?;
    side.endpoint
        .write(side.peer, region.slice(..)?, at(key, 0), Transmit::new(4))?;
    for _ in 0..2 {
        assert!(matches!(
            side.next()?.fault,
            Some(Fault::Unreachable | Fault::TimedOut)
        ));
    }
    Ok(())
}

fn tcp(host: &Host, options: Options) -> Result<Node> {
    let query = Query::new()
        .provider(Provider::Tcp)
        .node(&host.ip(Family::V4).to_string());
    Node::open(&query, options, 16)
}

fn hello(version: u64) -> Vec<u8> {
    let text = b"tcp://127.0.0.1:1";
    [
        &[
            1,
            text.len() as u64,
            u64::from_le_bytes(*b"XLIOFABR"),
            version,
            0,
            0,
        ]
        .map(u64::to_le_bytes)
        .concat()[..],
        text,
    ]
    .concat()
}

#[test]
fn a_malformed_frame_or_another_version_fails_the_operation() -> Result<()> {
    let host = Host::alone()?;
    host.enter(|| {
        let (node, listener) = (
            tcp(&host, Options::default())?,
            TcpListener::bind("127.0.0.1:0")?,
        );
        let peer = node.peers.insert(&Address::tcp(listener.local_addr()?))?;
        for answer in [
            hello(1),
            [hello(2), vec![0xff; 48]].concat(),
            vec![b'?'; 48],
        ] {
            node.endpoint
                .inject_write(peer, b"data", at(1, 0), Transmit::new(1))?;
            let (mut stream, _) = listener.accept()?;
            stream.write_all(&answer)?;
            assert_eq!(node.next()?.fault, Some(Fault::Protocol));
        }
        assert_eq!(node.domain.counters().protocol_errors, 3);
        Ok(())
    })
}

#[test]
fn a_caller_that_never_greets_is_dropped() -> Result<()> {
    let host = Host::alone()?;
    host.enter(|| {
        let mut options = Options::default();
        options.peer_timeout = Duration::from_millis(200);
        let node = tcp(&host, options)?;
        let mut stream = TcpStream::connect(
            node.endpoint
                .address()
                .socket_address()
                .context("no port")?,
        )?;
        stream.set_nonblocking(true)?;
        xlio_tests::wait_until("the endpoint hangs up", || {
            node.queue.wait(Some(Duration::from_millis(20)))?;
            Ok(matches!(stream.read(&mut [0; 256]), Ok(0)))
        })
    })
}

#[test]
fn a_busy_peer_is_waited_for_and_a_vanished_host_is_not() -> Result<()> {
    let net = Network::builder().loss(0.0).build()?;
    let mut options = Options::default();
    options.peer_timeout = Duration::from_millis(700);
    let far = net.server.enter(|| tcp(&net.server, options.clone()))?;
    net.client.enter(|| {
        let near = tcp(&net.client, options.clone())?;
        let peer = near.peers.insert(far.endpoint.address())?;
        let send = |context| {
            near.endpoint
                .inject(peer, &[], Transmit::new(context).level(Level::Transmit))
        };
        send(1)?;
        assert_eq!(near.queue.wait(Some(options.peer_timeout * 2))?, None);
        net.set_loss(100.0)?;
        send(2)?;
        for _ in 0..2 {
            assert_eq!(
                near.queue.wait(Some(TIMEOUT))?.context("it hangs")?.fault,
                Some(Fault::TimedOut)
            );
        }
        Ok(())
    })
}

#[test]
fn what_a_closed_endpoint_injected_still_arrives_and_its_name_can_be_reused() -> Result<()> {
    let (mut sender, receiver) = (
        Node::shm(Options::default())?,
        Node::shm(Options::default())?,
    );
    let name = format!("reused-{}", std::process::id());
    let (inbox, peer) = (
        receiver.domain.allocate(1, Access::empty())?,
        sender.peers.insert(receiver.endpoint.address())?,
    );
    for round in 0..2 {
        sender.endpoint =
            sender
                .domain
                .endpoint(Some(&name), &sender.peers, &sender.queue, &sender.queue)?;
        assert!(
            sender
                .domain
                .endpoint(Some(&name), &sender.peers, &sender.queue, &sender.queue)
                .is_err()
        );
        sender.endpoint.inject(peer, &[round], Transmit::silent())?;
        sender.endpoint =
            sender
                .domain
                .endpoint(None, &sender.peers, &sender.queue, &sender.queue)?;
        receiver
            .endpoint
            .receive(inbox.slice(..)?, Receive::new(1))?;
        assert_eq!(
            (receiver.next()?.fault, inbox.to_vec(..)?),
            (None, vec![round])
        );
    }
    Ok(())
}
