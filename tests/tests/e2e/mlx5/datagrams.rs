//! UDP, multicast and timestamps.

use std::time::Duration;

use anyhow::{Result, ensure};
use xlio_tests::{Family, Host, wait_until};

use super::{logged, network};
use crate::{PORT, probe, start_echo};

#[test]
fn no_datagram_is_lost_or_doubled_while_the_rules_are_made() -> Result<()> {
    const COUNT: u16 = 1500;
    if !xlio_tests::require_root("SO_RCVBUFFORCE") {
        return Ok(());
    }
    // A dual-stack wildcard has several flows. SO_RCVBUFFORCE is 33, and an empty datagram ends it.
    let script = format!(
        "import socket\ns = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)\ns.setsockopt(1, 33, 1 << 24)\n\
         s.bind(('', {PORT}))\nprint('ready', flush=True)\ngot = list(iter(lambda: s.recv(9), b''))\n\
         print(len(got), len(set(got)), 'came')"
    );
    for family in [Family::V4, Family::V6] {
        let net = network()?;
        let server = net.server.command("python3").args(["-c", &script]);
        let mut server = logged(&net, server)?.spawn()?;
        server.wait_for_stdout("ready")?;
        let from = net.client.address(family, PORT);
        let socket = net.client.enter(|| std::net::UdpSocket::bind(from))?;
        socket.connect(net.server.address(family, PORT))?;
        let mut sent = 0;
        while sent < COUNT - 100 && net.adapters()?.record(0).taking_rules == 0 {
            socket.send(&sent.to_be_bytes())?;
            sent += 1;
            std::thread::sleep(Duration::from_micros(sent.into()));
        }
        for number in sent..sent + 100 {
            socket.send(&number.to_be_bytes())?;
            std::thread::sleep(Duration::from_micros(20));
        }
        wait_until("the adapter takes the flow", || {
            Ok(net.adapters()?.record(0).taking_rules > 0)
        })?;
        // The last may overtake those that came through the kernel.
        std::thread::sleep(Duration::from_millis(300));
        socket.send(&[])?;
        let (output, total) = (server.wait()?.success()?, sent + 100);
        assert!(
            output.stdout.contains(&format!("{total} {total} came")),
            "{total} {output}"
        );
        assert_eq!(net.adapters()?.record(0).rules_by_main_thread, 0);
    }
    Ok(())
}

#[test]
fn a_datagram_has_the_adapters_timestamp() -> Result<()> {
    // SO_TIMESTAMP is 29. The adapter started a moment ago, and the kernel's stamps are since 1970.
    let script = format!(
        "import socket, struct\ns = socket.socket(type=socket.SOCK_DGRAM)\ns.setsockopt(1, 29, 1)\ns.bind(('', {PORT}))\n\
         while struct.unpack('ll', s.recvmsg(9, 64)[1][0][2])[0] > 3600: pass\nprint('early')"
    );
    let net = network()?;
    let server = logged(&net, net.server.command("python3").args(["-c", &script]))?;
    let mut server = server.env("XLIO_HW_TS_CONVERSION", "1").spawn()?;
    let socket = net
        .client
        .enter(|| std::net::UdpSocket::bind("0.0.0.0:0"))?;
    server.wait_for("it sees the adapter's clock", |server| {
        let _ = socket.send_to(b"when", net.server.address(Family::V4, PORT));
        server.stdout().contains("early")
    })
}

#[test]
fn so_timestamping_has_the_systems_time_and_the_adapters() -> Result<()> {
    // Option 37, with software and hardware stamps of what arrives. The kernel has none of the latter on veth.
    let script = format!(
        "import socket, struct, time\ns = socket.socket(type=socket.SOCK_DGRAM)\ns.setsockopt(1, 37, 0x5c)\n\
         s.bind(('', {PORT}))\nhardware = (0, 0)\nwhile hardware == (0, 0):\n \
         for _, _, data in s.recvmsg(9, 99)[1]: software, _, hardware = struct.iter_unpack('ll', data)\n\
         print(abs(time.time() - software[0]) < 60, abs(time.time() - hardware[0]) < 60, flush=True)"
    );
    for (clock, expected) in [("3", "True True"), ("1", "True False")] {
        let net = network()?;
        let server = logged(&net, net.server.command("python3").args(["-c", &script]))?;
        let mut server = server.env("XLIO_HW_TS_CONVERSION", clock).spawn()?;
        let socket = net
            .client
            .enter(|| std::net::UdpSocket::bind("0.0.0.0:0"))?;
        server.wait_for("it gets a stamp of the adapter's", |server| {
            let _ = socket.send_to(b"when", net.server.address(Family::V4, PORT));
            server.stdout().ends_with('\n')
        })?;
        assert_eq!(server.stdout().trim(), expected);
    }
    Ok(())
}

#[test]
fn multicast_from_this_host_arrives_once() -> Result<()> {
    let net = network()?;
    for host in [&net.client, &net.server] {
        host.command("ip")
            .words("route add 239.0.0.0/8 dev veth0")
            .run()?;
    }
    let group = std::net::Ipv4Addr::new(239, 18, 0, 1);
    let _server = start_echo(logged(
        &net,
        probe(&net.server, format!("repeat {group}:{PORT}")),
    )?)?;
    let far = net
        .client
        .enter(|| std::net::UdpSocket::bind(("0.0.0.0", PORT + 1)))?;
    let near = net
        .server
        .enter(|| std::net::UdpSocket::bind("0.0.0.0:0"))?;
    net.client
        .enter(|| far.join_multicast_v4(&group, &0.into()))?;
    far.set_read_timeout(Some(Duration::from_secs(30)))?;
    let repeat = |from: &std::net::UdpSocket, number: u8| {
        let mut reply = [0];
        from.send_to(&[number], (group, PORT))?;
        far.recv(&mut reply)?;
        ensure!(reply == [number], "datagram {} came again", reply[0]);
        Ok(())
    };
    wait_until("the group is on the adapter", || {
        let before = net.server.counters()?;
        (0..20).try_for_each(|number| repeat(&far, number))?;
        Ok((net.server.counters()? - before).udp_in_datagrams == 0)
    })?;
    let before = net.adapters()?.record(0).received;
    (0..100).try_for_each(|number| repeat([&near, &far][usize::from(number % 2)], number))?;
    assert_eq!(net.adapters()?.record(0).received - before, 100);
    Ok(())
}

#[test]
fn ipv6_multicast_with_its_loop_off_is_not_heard_on_this_host() -> Result<()> {
    let net = network()?;
    let script = format!(
        "import socket, time
index = socket.if_nametoindex('veth0')
s = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
s.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_LOOP, 0)
s.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_IF, index)
for _ in range(200): s.sendto(b'x', ('ff15::18', {PORT})); time.sleep(0.002)"
    );
    let subscribe = |host: &Host| {
        host.enter(|| {
            let socket = std::net::UdpSocket::bind(("::", PORT))?;
            let index = rustix::net::netdevice::name_to_index(&socket, "veth0")?;
            socket.join_multicast_v6(&"ff15::18".parse()?, index)?;
            anyhow::Ok(socket)
        })
    };
    let (near, far) = (subscribe(&net.server)?, subscribe(&net.client)?);
    let sender = logged(&net, net.server.command("python3").args(["-c", &script]))?.run()?;
    assert!(sender.stderr.contains("path=mlx5"), "{sender}");
    far.set_read_timeout(Some(Duration::from_secs(30)))?;
    (0..100).try_for_each(|_| far.recv(&mut [0]).map(drop))?;
    near.set_nonblocking(true)?;
    assert!(near.recv(&mut [0]).is_err());
    Ok(())
}
