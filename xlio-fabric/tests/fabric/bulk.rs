//! Bulk data leaves a ring that copies, and small messages return to it.

use std::io::Write;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use xlio_fabric::*;
use xlio_host::Shadow;
use xlio_tests::{Family, Host, Network, Path, wait_until};
use xlio_ultra::{EventKind, Group, GroupOptions, Reason};

use crate::settings::Node;
use crate::side::{TIMEOUT, pattern};

/// One such message within a quarter of a second is bulk, however slow the machine.
const HUGE: usize = 64 << 20;
/// Each batch is under way at once, so a move finds data in both directions and in every queue.
const SMALL: &[usize] = &[64; 8];
const LARGE: &[usize] = &[1 << 20, 100, 300_000, 40_000, 1 << 20];
const MIXED: &[usize] = &[100, 300_000, HUGE, 64, 40_000, 1 << 20];

/// The tag of the server's receive that has room for a message.
fn tag_for(size: usize) -> u64 {
    u64::from(size == HUGE)
}

/// Sends each message back from the region that received it.
fn echo(node: &Node, to: &Address, is_over: &AtomicBool) -> Result<()> {
    let peer = node.peers.insert(to)?;
    let sizes = [HUGE].into_iter().chain([1 << 20; SMALL.len()]);
    let regions = sizes.map(|size| node.domain.allocate(size, Access::empty()));
    let regions = regions.collect::<Result<Vec<_>, _>>()?;
    let receive = |index: u64| {
        let buffer = regions[index as usize].slice(..)?;
        let which = Receive::new(index).tag(tag_for(buffer.len()), 0);
        node.endpoint.receive(buffer, which)
    };
    (0..regions.len() as u64).try_for_each(receive)?;
    // Receives can complete out of order, so each message carries its number.
    while !is_over.load(Relaxed) {
        let Some(done) = node.queue.wait(Some(Duration::from_millis(10)))? else {
            continue;
        };
        ensure!(done.fault.is_none(), "{done:?}");
        if done.kind == Kind::Receive {
            let buffer = regions[done.context as usize].slice(..done.len)?;
            let how = Transmit::new(done.context).tag(done.data.unwrap_or(0));
            node.endpoint.send(peer, buffer, how)?;
        } else {
            receive(done.context)?;
        }
    }
    Ok(())
}

struct Client<'a> {
    net: &'a Network,
    node: Node,
    peer: Peer,
    source: Vec<u8>,
    sent: usize,
}

impl Client<'_> {
    /// Has a batch echoed, and checks each byte. Gives the segments that each host's kernel sent.
    fn exchange(&mut self, sizes: &[usize]) -> Result<[u64; 2]> {
        let by_kernel = || {
            let [client, server] = [&self.net.client, &self.net.server].map(Host::counters);
            anyhow::Ok([client?.by_kernel(), server?.by_kernel()])
        };
        let (before, mut expected) = (by_kernel()?, Vec::new());
        let endpoint = &self.node.endpoint;
        for &size in sizes {
            self.sent += 1;
            let (number, bytes) = (self.sent as u64, &self.source[self.sent % 4096..][..size]);
            let inbox = self.node.domain.allocate(size, Access::empty())?;
            endpoint.receive(inbox.slice(..)?, Receive::new(0).tag(number, 0))?;
            // The stack sends such memory in place, and the server's regions are copied or spliced.
            // SAFETY: the source is never changed, and outlives the endpoint.
            let buffer = unsafe { Buffer::from_raw(bytes.as_ptr(), size) };
            let how = Transmit::new(0).tag(tag_for(size)).data(number);
            endpoint.send(self.peer, buffer, how)?;
            expected.push((inbox, bytes));
        }
        for _ in 0..2 * sizes.len() {
            assert_eq!(self.node.next()?.fault, None);
        }
        for (inbox, bytes) in expected {
            ensure!(inbox.to_vec(..)? == bytes, "{} bytes differ", bytes.len());
        }
        let after = by_kernel()?;
        Ok([0, 1].map(|host| after[host] - before[host]))
    }

    /// Which hosts' kernels carry small messages now.
    fn on_kernel(&mut self) -> Result<[bool; 2]> {
        Ok(self.exchange(SMALL)?.map(|segments| segments != 0))
    }

    fn repeat_until(&mut self, sizes: &[usize], on_kernel: [bool; 2]) -> Result<()> {
        let start = Instant::now();
        while self.on_kernel()? != on_kernel {
            ensure!(
                start.elapsed() < TIMEOUT,
                "never on the kernel: {on_kernel:?}"
            );
            self.exchange(sizes)?;
        }
        Ok(())
    }

    /// Each of several batches must be the kernel's work entirely, at both ends.
    fn stays_on_kernel(&mut self) -> Result<()> {
        let least = (LARGE.iter().sum::<usize>() / 1500) as u64;
        for _ in 0..20 {
            let segments = self.exchange(LARGE)?;
            ensure!(segments.iter().all(|&it| it >= least), "{segments:?}");
        }
        Ok(())
    }
}

/// Runs a client against an echo server, on one link. `paths` is for the client, then the server.
fn run(
    family: Family,
    paths: [Path; 2],
    always_adopt: bool,
    case: impl FnOnce(&mut Client<'_>) -> Result<()> + Send,
) -> Result<()> {
    let (net, is_over) = (Network::new()?, AtomicBool::new(false));
    let open = |host: &Host, path| {
        let mut options = Options::default();
        if path != Path::Kernel {
            options.interfaces = format!("{}:{path}", Host::interface(0));
        }
        (options.always_adopt, options.peer_timeout) = (always_adopt, TIMEOUT);
        let query = Query::new().provider(Provider::Tcp);
        host.enter(|| Node::open(&query.node(&host.ip(family).to_string()), options, 64))
    };
    let (node, server) = (open(&net.client, paths[0])?, open(&net.server, paths[1])?);
    let address = node.endpoint.address().clone();
    let mut client = Client {
        net: &net,
        peer: node.peers.insert(server.endpoint.address())?,
        node,
        source: pattern(0, (1 << 20) + 7).repeat((HUGE >> 20) + 1),
        sent: 0,
    };
    thread::scope(|scope| {
        let serving = scope.spawn(|| net.server.enter(|| echo(&server, &address, &is_over)));
        let result = scope
            .spawn(|| net.client.enter(|| case(&mut client)))
            .join();
        is_over.store(true, Relaxed);
        serving.join().unwrap().and(result.unwrap())
    })?;
    assert_eq!(server.domain.counters().links, 1);
    Ok(())
}

/// Generic `xdp` has a packet socket too.
fn has_ring(host: &Host) -> bool {
    let table = host.enter(|| std::fs::read_to_string("/proc/thread-self/net/packet"));
    table.unwrap().lines().count() > 1
}

/// Leaves with its first frame, returns, leaves in the middle of a transfer, and returns.
fn follows_the_traffic(family: Family, paths: [Path; 2]) -> Result<()> {
    let for_small_messages = paths.map(|path| path == Path::Kernel);
    run(family, paths, false, |client| {
        client.exchange(LARGE)?;
        client.stays_on_kernel()?;
        wait_until("no ring is left", || {
            Ok([&client.net.client, &client.net.server].map(has_ring) == [false; 2])
        })?;
        client.repeat_until(SMALL, for_small_messages)?;
        client.repeat_until(MIXED, [true; 2])?;
        client.stays_on_kernel()?;
        client.repeat_until(SMALL, for_small_messages)?;
        // A link that had left would stay away for far longer than a stray segment from a move takes.
        let samples = (0..200).map(|_| client.on_kernel());
        let samples = samples.collect::<Result<Vec<_>>>()?;
        let differing = samples.iter().filter(|&&it| it != for_small_messages);
        ensure!(differing.count() < 10, "{samples:?}");
        Ok(())
    })
}

#[test]
fn both_ends_follow_the_traffic_on_packet() -> Result<()> {
    follows_the_traffic(Family::V4, [Path::Packet; 2])
}

#[test]
fn a_server_follows_the_traffic_on_xdp() -> Result<()> {
    if !Path::Xdp.is_testable() {
        return Ok(());
    }
    follows_the_traffic(Family::V6, [Path::Kernel, Path::Xdp])
}

#[test]
fn always_adopt_keeps_it_on_the_ring() -> Result<()> {
    run(Family::V4, [Path::Packet; 2], true, |client| {
        for _ in 0..20 {
            assert_eq!(client.exchange(LARGE)?, [0; 2]);
        }
        Ok(())
    })
}

/// The peer's persist timer is set beyond the wait, so only a window update can move it on.
#[test]
fn a_peer_that_the_window_has_stopped_goes_on_after_the_move() -> Result<()> {
    let net = Network::new()?;
    let route = format!("{} dev veth0 rto_min 100s", net.client.ip(Family::V4));
    (net.server.command("ip").words("route replace").words(route)).run()?;
    let address = net.server.address(Family::V4, 7000);
    let listener = net.server.enter(|| TcpListener::bind(address))?;
    net.client.enter(|| {
        let mut group = Group::new(GroupOptions::new(["veth0:packet".parse().unwrap()]))?;
        let socket = group.socket(false)?;
        group.set_option(
            socket,
            libc::SOL_SOCKET,
            libc::SO_RCVBUF,
            &4096i32.to_ne_bytes(),
        )?;
        group.connect(socket, address)?;
        wait_until("it is connected", || {
            group.poll();
            Ok((group.next_event()).is_some_and(|it| matches!(it.kind, EventKind::Established)))
        })?;
        group.flush_all();
        let (mut peer, _) = listener.accept()?;
        peer.set_nonblocking(true)?;
        let written = peer.write(&[1; 40_000])?;
        let queued = || Shadow(peer.as_fd()).unacknowledged();
        wait_until("the window has closed", || {
            group.poll();
            Ok(queued()? < written && Shadow(peer.as_fd()).tcp_info()?.unacked == 0)
        })?;
        let before = queued()?;
        ensure!(before > 0, "the window took all {written} bytes");
        let _released = group.release(socket, &Reason::Bulk)?;
        wait_until("the peer has sent more", || Ok(queued()? < before))
    })
}

#[test]
fn a_group_that_has_closed_its_ring_opens_another_to_connect() -> Result<()> {
    let net = Network::new()?;
    let address = net.server.address(Family::V4, 7000);
    let _listener = net.server.enter(|| TcpListener::bind(address))?;
    net.client.enter(|| {
        let mut group = Group::new(GroupOptions::new(["veth0:packet".parse().unwrap()]))?;
        let connect =
            |group: &mut Group| {
                let socket = group.connect_to(address)?;
                wait_until("it is connected", || {
                    group.poll();
                    Ok((group.next_event())
                        .is_some_and(|it| matches!(it.kind, EventKind::Established)))
                })?;
                assert_eq!(group.kernel_reason(socket)?, None);
                anyhow::Ok(socket)
            };
        let first = connect(&mut group)?;
        let released = group.release(first, &Reason::Bulk)?;
        wait_until("its ring has closed", || {
            group.poll();
            Ok(!has_ring(&net.client))
        })?;
        let refused = group.readopt(released).unwrap_err();
        assert_eq!(refused.error.errno(), xlio_ultra::Errno::AGAIN);
        connect(&mut group)?;
        let readopted = group.readopt(refused.value).map_err(|it| it.error)?;
        assert_eq!(group.kernel_reason(readopted)?, None);
        Ok(())
    })
}
