//! What runs on each driver and back end.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xlio_tests::guest::Driver;
use xlio_tests::probe::{digest, payload};
use xlio_tests::{Family, Path, Process, Signal, wait_until};

use crate::peer::{Connection, Datagrams, REQUEST};
use crate::rig::{Case, PORT, Rig, Xdp, ip, usual};
use crate::server::{DROP_ROOT, LAST_BYTES, WRITE_AND_HANG};

pub type Scenario = fn(Case) -> Result<()>;

pub const ALL: [(&str, Scenario); 13] = [
    ("redis", redis),
    ("ipv4", |case| tcp_and_udp(case, Family::V4)),
    ("ipv6", |case| tcp_and_udp(case, Family::V6)),
    ("multicast", multicast),
    ("vlan", vlan),
    ("jumbo", jumbo),
    ("several_queues", several_queues),
    ("queues_change", queues_change),
    ("link_down_and_up", link_down_and_up),
    ("sigkill", sigkill),
    ("sigstop", sigstop),
    ("dropped_root", dropped_root),
    ("new_ring_without_root", new_ring_without_root),
];

/// Whether the test of this name can show anything on this cable.
pub fn applies(name: &str, case: Case) -> bool {
    let resets_link = (case.cable.driver, case.path) == (Driver::Igb, Path::Xdp);
    resets_link || !name.ends_with("new_ring_without_root")
}

const BULK: u64 = 3 << 20;

/// The README's command, with the benchmark already running when the ring opens.
fn redis(case: Case) -> Result<()> {
    let mut rig = Rig::new(case, usual())?;
    let findings: Value = serde_json::from_str(&rig.xlio("doctor --json eth0").output()?.stdout)?;
    let verdict = &findings["interfaces"][0]["backends"][rig.path.to_string()];
    let warns = verdict["notes"].to_string().contains("resets the link");
    ensure!(
        verdict["ready"] == true && warns == (rig.resets() > 0),
        "{findings:#}"
    );

    let command = format!("redis-server --port {PORT} --protected-mode no");
    let mut server = rig.run()?.words(command).spawn()?;
    server.wait_for_stdout("Ready to accept")?;
    let target = format!("-h {} -p {PORT}", rig.net.server.ip(Family::V4));
    let benchmark = |load| {
        let command = rig.net.client.command("redis-benchmark").words(&target);
        // Six of these share the guest, and on a busy host each gets only ten answers a second.
        command
            .words(load)
            .limit(Duration::from_secs(400))
            .run()
            .map(drop)
    };
    benchmark("-q -c 2 -n 100 -t incr,set,get -d 2000")?;
    // The kernel has the first 16 requests of each connection.
    rig.prove(&server, || benchmark("-q -c 2 -n 1200 -t incr"))?;
    let count = rig
        .net
        .client
        .command("redis-cli")
        .words(target)
        .words("get counter:__rand_int__");
    ensure!(
        count.run()?.stdout == "1300\n",
        "increments were lost or repeated"
    );
    rig.check(&server, 0)
}

/// Checked bulk data both ways at once, and datagrams of `len` bytes.
fn exercise(rig: &mut Rig, address: SocketAddr, len: usize) -> Result<()> {
    let server = rig.echo(&[address])?;
    let mut connection = Connection::new(&rig.net.client, address)?;
    let mut datagrams = Datagrams::new(&rig.net.client, 0, address)?;
    rig.accelerate(&server, || connection.exchange(20))?;
    rig.prove(&server, || connection.stream(BULK))?;
    rig.accelerate(&server, || datagrams.exchange(20, len).map(drop))?;
    rig.prove(&server, || datagrams.exchange(200, len).map(drop))?;
    rig.check(&server, 0)
}

fn tcp_and_udp(case: Case, family: Family) -> Result<()> {
    let mut rig = Rig::new(case, usual())?;
    let address = rig.net.server.address(family, PORT);
    exercise(&mut rig, address, 1400)
}

fn multicast(case: Case) -> Result<()> {
    const GROUP: Ipv4Addr = Ipv4Addr::new(239, 18, 0, 1);
    let mut rig = Rig::new(case, usual())?;
    for host in [&rig.net.client, &rig.net.server] {
        ip(host, "route add 239.0.0.0/8 dev eth0")?;
    }
    let server = rig.serve(&format!("probe repeat {GROUP}:{PORT}"))?;
    let mut datagrams = Datagrams::new(&rig.net.client, PORT + 1, (GROUP, PORT).into())?;
    datagrams
        .socket
        .join_multicast_v4(&GROUP, &Ipv4Addr::UNSPECIFIED)?;
    // `xdp` cannot share a group with the kernel, so it only sends.
    let through_kernel = if rig.path == Path::Xdp { 100 } else { 0 };
    wait_until("the group bypasses the kernel", || {
        let (kernel, _) = rig.count(|| datagrams.exchange(100, 1000).map(drop))?;
        Ok((kernel.udp_in_datagrams, kernel.udp_out_datagrams) == (through_kernel, 0))
    })?;
    rig.check(&server, 0)
}

fn vlan(case: Case) -> Result<()> {
    let mut rig = Rig::new(case, usual())?;
    for (host, number) in [(&rig.net.client, 1), (&rig.net.server, 2)] {
        ip(host, "link add link eth0 name eth0.77 up type vlan id 77")?;
        ip(
            host,
            &format!("address add 198.18.77.{number}/24 dev eth0.77"),
        )?;
    }
    rig.interface = "eth0.77";
    rig.limit_xdp(Xdp::Generic);
    exercise(&mut rig, ([198, 18, 77, 2], PORT).into(), 1400)
}

fn jumbo(case: Case) -> Result<()> {
    let mut rig = Rig::new(case, usual().mtu(9000))?;
    // igb runs programs only on frames of one buffer, and virtio_net would drop these in native mode.
    rig.limit_xdp(Xdp::Generic);
    // It does that once large frames have taught it to post whole pages.
    if rig.driver == Driver::VirtioNet {
        check_the_hosts_traffic(&rig, 4, 1 << 20)?;
    }
    let address = rig.net.server.address(Family::V4, PORT);
    exercise(&mut rig, address, 8900)
}

/// An echo server, and accelerated connections to so many of its ports.
fn connect(rig: &Rig, count: u16) -> Result<(Process, Vec<Connection>)> {
    let addresses =
        Vec::from_iter((PORT..PORT + count).map(|port| rig.net.server.address(Family::V4, port)));
    let server = rig.echo(&addresses)?;
    let connect = |&address| Connection::new(&rig.net.client, address);
    let mut connections = addresses.iter().map(connect).collect::<Result<Vec<_>>>()?;
    rig.accelerate(&server, || exchange(&mut connections, 10))?;
    Ok((server, connections))
}

fn exchange(connections: &mut [Connection], times: u32) -> Result<()> {
    connections
        .iter_mut()
        .try_for_each(|connection| connection.exchange(times))
}

/// A count that grows with each of the server's receive queues' work.
fn work_by_queue(rig: &Rig) -> Result<Vec<u64>> {
    let run = |program, words| {
        Ok::<_, anyhow::Error>(rig.net.server.command(program).words(words).run()?.stdout)
    };
    if rig.driver == Driver::Igb {
        let packets = |line: &str| {
            let (name, count) = line.trim().strip_prefix("rx_queue_")?.split_once(": ")?;
            name.trim_start_matches(char::is_numeric)
                .eq("_packets")
                .then(|| count.parse().ok())?
        };
        return Ok(run("ethtool", "-S eth0")?
            .lines()
            .filter_map(packets)
            .collect());
    }
    // virtio_net shows ethtool no packets, so these are interrupts.
    let device = run("readlink", "/sys/class/net/eth0/device")?;
    let name = format!("{}-input.", device.trim().trim_start_matches(['.', '/']));
    let sum = |line: &str| line.split_whitespace().flat_map(str::parse::<u64>).sum();
    let all = run("cat", "/proc/interrupts")?;
    Ok(all
        .lines()
        .filter(|line| line.contains(&name))
        .map(sum)
        .collect())
}

/// e1000e has one queue whatever is asked, so there these are only several connections.
fn several_queues(case: Case) -> Result<()> {
    let mut rig = Rig::new(case, usual().queues(4))?;
    let (server, mut connections) = connect(&rig, 12)?;
    let mut before = work_by_queue(&rig)?;
    rig.prove(&server, || exchange(&mut connections, 20))?;
    // The host of virtio_net gives a flow the queue that the guest last sent it on, which with
    // zero-copy is always the first. It spreads only new flows, so each of these datagrams is one.
    if rig.driver == Driver::VirtioNet {
        let address = rig.net.server.address(Family::V4, PORT);
        let new_flow = |_| {
            Datagrams::new(&rig.net.client, 0, address)?
                .exchange(1, 64)
                .map(drop)
        };
        wait_until("the ring receives new flows", || {
            before = work_by_queue(&rig)?;
            let (kernel, _) = rig.count(|| (0..200).try_for_each(new_flow))?;
            Ok(kernel.udp_in_datagrams == 0)
        })
        .with_context(|| server.stderr())?;
    }
    let after = work_by_queue(&rig)?;
    let busy = (after.iter().zip(&before)).filter(|(after, before)| *after - *before >= 20);
    ensure!(
        busy.count() > 1 || rig.driver == Driver::E1000e,
        "one queue had it all: {before:?} {after:?}"
    );
    rig.check(&server, 0)
}

fn queues_change(case: Case) -> Result<()> {
    let mut rig = Rig::new(case, usual())?;
    rig.opens_in_background = true;
    let (server, mut connections) = connect(&rig, 6)?;
    ensure!(server.stderr().contains("its ring is being opened"));
    let change = |words: &str| rig.net.server.command("ethtool").words(words).output();
    let (changed, own_resets) = match rig.driver {
        Driver::Igb => (change("-L eth0 combined 4")?, 1),
        Driver::VirtioNet => (change("-L eth0 combined 6")?, 0),
        // It has one queue, so the size of that changes instead.
        Driver::E1000e => (change("-G eth0 rx 512")?, 1),
    };
    // virtio_net refuses any change while it has a program.
    let is_refused = (rig.driver, rig.path) == (Driver::VirtioNet, Path::Xdp);
    ensure!(changed.status.success() != is_refused, "{changed}");
    rig.accelerate(&server, || exchange(&mut connections, 10))?;
    rig.prove(&server, || exchange(&mut connections, 20))?;
    rig.check(&server, own_resets)
}

fn link_down_and_up(case: Case) -> Result<()> {
    let mut rig = Rig::new(case, usual())?;
    let (server, mut connections) = connect(&rig, 1)?;
    ip(&rig.net.server, "link set eth0 down")?;
    // These bytes are under way while the link is down.
    connections[0].0.write_all(b"meanwhile")?;
    ip(&rig.net.server, "link set eth0 up")?;
    ip(&rig.net.server, "route replace 198.18.0.0/24 dev eth0")?;
    let mut reply = [0; 9];
    connections[0].0.read_exact(&mut reply)?;
    ensure!(&reply == b"meanwhile");
    rig.accelerate(&server, || exchange(&mut connections, 20))?;
    rig.prove(&server, || connections[0].stream(BULK / 4))?;
    rig.check(&server, 1)
}

/// A server without the library on so many ports, which shows whether the host's traffic flows.
fn check_the_hosts_traffic(rig: &Rig, count: u16, bytes: u64) -> Result<()> {
    let addresses = (6000..6000 + count).map(|port| rig.net.server.address(Family::V4, port));
    let command = rig
        .net
        .server
        .command(std::env::current_exe()?)
        .words("probe echo");
    let mut server = command
        .args(addresses.clone().map(|it| it.to_string()))
        .spawn()?;
    server.wait_for_stdout("ready")?;
    for address in addresses {
        Connection::new(&rig.net.client, address)?.stream(bytes)?;
    }
    Ok(())
}

/// The [server](crate::server) that obeys, and so many accelerated connections to it.
fn connect_to_obedient(rig: &Rig, count: usize) -> Result<(Process, Vec<Connection>)> {
    let address = rig.net.server.address(Family::V4, PORT);
    let server = rig.serve(&format!("server {address}"))?;
    let connections = (0..count).map(|_| Connection::new(&rig.net.client, address));
    let mut connections = connections.collect::<Result<Vec<_>>>()?;
    rig.accelerate(&server, || exchange(&mut connections, 20))?;
    Ok((server, connections))
}

/// The peers see what they would on Linux, although the detach may reset the link: the bytes that
/// were written and then the end, or a reset if the server left something unread.
fn sigkill(case: Case) -> Result<()> {
    let mut rig = Rig::new(case, usual())?;
    let (mut server, connections) = connect_to_obedient(&rig, 2)?;
    rig.check(&server, 0)?;
    let (mut drained, mut unread) = (&connections[0].0, &connections[1].0);
    drained.write_all(&WRITE_AND_HANG)?;
    unread.write_all(&[WRITE_AND_HANG, [0; _]].concat())?;
    server.wait_for("it has written to both", |server| {
        server.stdout().matches("written").count() == 2
    })?;
    let arrived = rustix::io::ioctl_fionread(drained)?;
    ensure!(arrived < LAST_BYTES, "nothing was left queued");
    server.stop(Signal::KILL)?;

    // Reading or writing would make this end ask for the reset.
    let mut error = None;
    wait_until("the peer is told", || {
        error = unread.take_error()?;
        Ok(error.is_some())
    })?;
    ensure!(
        error.as_ref().map(std::io::Error::kind) == Some(ErrorKind::ConnectionReset),
        "{error:?}"
    );
    let (sent, received) = (payload(std::io::sink(), LAST_BYTES, 0)?, digest(drained)?);
    ensure!(sent == received, "sent {sent}, received {received}");

    wait_until("the program is detached", || {
        Ok(rig.attached()? == Xdp::Detached)
    })?;
    check_the_hosts_traffic(&rig, 2, 100_000)?;
    rig.expect_carrier_losses(rig.resets())
}

/// Frames for a stopped process pile up, far beyond what its ring holds.
fn sigstop(case: Case) -> Result<()> {
    /// No ring holds more than 2,048, and with zero-copy the device has 1,152 further chunks.
    const FLOOD: u64 = 6000;
    let mut rig = Rig::new(case, usual().queues(1))?;
    let (mut server, mut connections) = connect(&rig, 1)?;
    let address = rig.net.server.address(Family::V4, PORT);
    let mut datagrams = Datagrams::new(&rig.net.client, 0, address)?;
    rig.accelerate(&server, || datagrams.exchange(20, 64).map(drop))?;
    server.signal(Signal::STOP)?;
    // The emulated adapter may drop some, so it is the driver's count that matters.
    let before = rig.statistic("statistics/rx_packets")?;
    wait_until("the driver has received the flood", || {
        for round in 0..1000 {
            datagrams.socket.send_to(&[0; 64], address)?;
            if round % 50 == 0 {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        Ok(rig.statistic("statistics/rx_packets")? - before >= FLOOD)
    })?;
    check_the_hosts_traffic(&rig, 4, 100_000)?;
    server.signal(Signal::CONT)?;
    wait_until("the ring reports its overflow", || {
        let report = rig
            .xlio(&format!("stats --json -p {}", server.id()))
            .run()?;
        let report: Value = serde_json::from_str(&report.stdout)?;
        let drops = report["processes"][0]["engines"][0]["rx_drops"].as_u64();
        Ok(drops >= Some(FLOOD / 2))
    })?;
    // The first answers to the datagrams that have waited may leave through the kernel.
    rig.accelerate(&server, || exchange(&mut connections, 20))?;
    rig.prove(&server, || exchange(&mut connections, 200))?;
    rig.check(&server, 0)
}

/// The keeper opens the ring, and does not share the adapter's memory with the process.
fn dropped_root(case: Case) -> Result<()> {
    let mut rig = Rig::new(case, usual())?;
    rig.limit_xdp(Xdp::Native);
    let mut server = rig
        .run()?
        .words(format!("memcached -u nobody -t 1 -p {PORT}"))
        .spawn()?;
    server.wait_for_port(PORT)?;
    let mut stream = Connection::new(&rig.net.client, rig.net.server.address(Family::V4, PORT))?.0;
    let mut ask = |times| {
        (0..times).try_for_each(|_| {
            let mut reply = [0; 5];
            stream.write_all(b"get absent\r\n")?;
            stream.read_exact(&mut reply)?;
            ensure!(&reply == b"END\r\n");
            Ok(())
        })
    };
    rig.accelerate(&server, || ask(20))?;
    rig.prove(&server, || ask(200))?;
    rig.check(&server, 0)
}

/// The keeper's ring takes over the program that the process attached as root.
fn new_ring_without_root(case: Case) -> Result<()> {
    let mut rig = Rig::new(case, usual())?;
    let (server, mut connections) = connect_to_obedient(&rig, 1)?;
    connections[0].0.write_all(&DROP_ROOT)?;
    connections[0].0.read_exact(&mut [0; REQUEST])?;
    rig.check(&server, 0)?;
    rig.net
        .server
        .command("ethtool")
        .words("-L eth0 combined 4")
        .run()?;
    rig.limit_xdp(Xdp::Native);
    wait_until("there is a new ring", || {
        exchange(&mut connections, 20)?;
        Ok(server.stderr().contains("native, copying"))
    })
    .with_context(|| server.stderr())?;
    rig.accelerate(&server, || exchange(&mut connections, 20))?;
    rig.prove(&server, || exchange(&mut connections, 200))?;
    ensure!(rig.attached()? == Xdp::Native);
    // That of ethtool.
    rig.expect_carrier_losses(1)
}
