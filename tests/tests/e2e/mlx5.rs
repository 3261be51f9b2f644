//! The unmodified library over the real libibverbs and libmlx5, on the software adapter.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Result, ensure};
use xlio_tests::{Command, Family, Faults, Host, Network, Operation, Process, Signal, wait_until};

use crate::{PORT, echo, ping, probe, start_echo};

const RELAXED: u32 = 1 << 20;

pub fn network() -> Result<Network> {
    Network::builder().adapters().build()
}

/// No interface is named: the library finds the adapter.
fn logged<'a>(net: &Network, command: Command<'a>) -> Result<Command<'a>> {
    Ok(net
        .on_adapters(command, true)?
        .env("XLIO_TRACELEVEL", "details"))
}

/// A kernel's connection to an echo server.
pub struct Caller(TcpStream, u32);

impl Caller {
    pub fn new(host: &Host, address: SocketAddr) -> Result<Self> {
        let stream = host.enter(|| TcpStream::connect(address))?;
        stream.set_read_timeout(Some(Duration::from_secs(60)))?;
        stream.set_nodelay(true)?;
        Ok(Self(stream, 0))
    }

    /// Every sixteenth is several segments long.
    pub fn exchange(&mut self, times: u32) -> Result<()> {
        for _ in 0..times {
            self.1 += 1;
            let request =
                self.1
                    .to_be_bytes()
                    .repeat(if self.1.is_multiple_of(16) { 1500 } else { 100 });
            let mut reply = vec![0; request.len()];
            self.0.write_all(&request)?;
            self.0.read_exact(&mut reply)?;
            ensure!(reply == request, "reply {} differs", self.1);
        }
        Ok(())
    }

    /// Goes on until the server's kernel sends nothing.
    pub fn exchange_until_bypassed(&mut self, server: &Host) -> Result<()> {
        wait_until("the kernel is bypassed", || {
            let before = server.counters()?;
            self.exchange(32)?;
            Ok((server.counters()? - before).tcp_out_segs == 0)
        })
    }

    /// Goes on until the server has logged `text` so many times.
    pub fn exchange_until(&mut self, server: &Process, text: &str, times: usize) -> Result<()> {
        let done = wait_until(text, || {
            self.exchange(8)
                .map(|()| server.stderr().matches(text).count() >= times)
        });
        done.map_err(|error| error.context(server.stderr()))
    }
}

#[test]
fn redis_serves_a_kernel_peer() -> Result<()> {
    for (family, striding) in [(Family::V4, "1"), (Family::V6, "0")] {
        let net = network()?;
        let server = net
            .server
            .command("redis-server")
            .words(format!("--port {PORT} --protected-mode no"));
        let mut server = logged(&net, server)?.env("XLIO_STRQ", striding).spawn()?;
        server.wait_for_stdout("Ready to accept")?;
        let mut admin = net
            .client
            .enter(|| TcpStream::connect(net.server.address(family, PORT)))?;
        let load = format!(
            "-h {} -p {PORT} -c 4 -n 6000 -t incr,set,get -d 4000",
            net.server.ip(family)
        );
        let load = net.client.command("redis-benchmark").words(load).spawn()?;
        // A child must not disturb its parent's queues.
        server.wait_for("it is on the adapter", |server| {
            server.stderr().contains("path=mlx5 interface=veth0")
        })?;
        admin.write_all(b"BGSAVE\r\n")?;
        load.wait()?.success()?;
        server.wait_for_stdout("Background saving terminated with success")?;

        admin.write_all(b"GET counter:__rand_int__\r\nSTRLEN key:__rand_int__\r\nQUIT\r\n")?;
        let mut replies = String::new();
        admin.read_to_string(&mut replies)?;
        assert!(
            replies.ends_with("$4\r\n6000\r\n:4000\r\n+OK\r\n"),
            "{replies}"
        );
        let (record, kernel) = (
            net.adapters()?.record(0),
            net.server.counters()?.tcp_out_segs,
        );
        assert!(
            record.sent > 20_000 && kernel * 5 < record.sent,
            "{kernel} {record:?}"
        );
        assert!(
            record.segmented > 4000 && record.inlined > 8000 && record.interrupts > 0,
            "{record:?}"
        );
        assert_eq!(
            record.strided,
            if striding == "1" { record.received } else { 0 }
        );
        wait_until("the closed connections' rules are gone", || {
            Ok(net.adapters()?.record(0).taking_rules == 0)
        })?;
        server.stop(Signal::TERM)?.success()?;
    }
    Ok(())
}

#[test]
fn the_receive_queue_is_as_deep_as_asked_within_its_bounds() -> Result<()> {
    for (striding, wanted, buffers) in [("1", "100", 128), ("1", "4", 32), ("0", "99999", 16384)] {
        let net = network()?;
        let server = (net.on_adapters(crate::echo(&net), true)?)
            .env("XLIO_INTERFACES", "veth0:mlx5")
            .env("XLIO_TRACELEVEL", "debug")
            .env("XLIO_MEM_ALLOC_TYPE", "HUGE");
        let server = server.env("XLIO_STRQ", striding).env("XLIO_RX_WRE", wanted);
        let server = crate::start_echo(server)?;
        crate::ping(&net, "tcp").run()?;
        let log = server.stderr();
        assert!(log.contains(&format!("buffers: {buffers} ")), "{log}");
        assert!(net.adapters()?.record(0).received > 1000, "{log}");
    }
    Ok(())
}

#[test]
fn bulk_data_and_datagrams_arrive_intact() -> Result<()> {
    let net = network()?;
    let address = net.server.address(Family::V6, PORT);
    let server = net.on_adapters(
        probe(&net.server, format!("exchange listen 30000000 {address}")),
        true,
    )?;
    let mut server = server
        .env("XLIO_INTERFACES", "veth0:mlx5")
        .env("XLIO_ADOPT_AFTER", "0")
        .spawn()?;
    server.wait_for_port(PORT)?;
    let client = probe(&net.client, format!("exchange connect 30000000 {address}")).run()?;
    let server = server.wait()?.success()?;
    let digests = |text: &str| {
        text.split_whitespace()
            .take(2)
            .filter_map(|word| Some(word.split_once('=')?.1.to_owned()))
            .collect::<Vec<_>>()
    };
    assert!(
        digests(&client.stdout)
            .iter()
            .eq(digests(&server.stdout).iter().rev())
            && server.stderr.is_empty(),
        "{client}{server}"
    );
    let before = net.adapters()?.record(0);
    assert!(
        before.sent > 10_000 && before.received > 10_000,
        "{before:?}"
    );

    let _server = start_echo(logged(&net, echo(&net))?)?;
    wait_until("the adapter takes the flow", || {
        ping(&net, "udp")
            .run()
            .and(net.adapters())
            .map(|adapters| adapters.record(0).taking_rules == 1)
    })?;
    let (before, earlier) = (net.adapters()?.record(0), net.server.counters()?);
    ping(&net, "udp").run()?;
    let (after, kernel) = (net.adapters()?.record(0), net.server.counters()? - earlier);
    assert!(
        after.sent - before.sent > 1900
            && kernel.udp_in_datagrams.max(kernel.udp_out_datagrams) < 100,
        "{kernel:?}"
    );
    Ok(())
}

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
fn a_connections_rules_are_not_made_by_the_programs_thread() -> Result<()> {
    let script = format!(
        "import socket\nl = socket.create_server(('', {PORT}))\nprint('ready', flush=True)\n\
         s = l.accept()[0]\nwhile data := s.recv(9999): s.sendall(data)"
    );
    for workers in ["0", "2"] {
        let net = network()?;
        let server = logged(&net, net.server.command("python3").args(["-c", &script]))?;
        let _server = start_echo(server.env("XLIO_WORKER_THREADS", workers))?;
        let mut caller = Caller::new(&net.client, net.server.address(Family::V4, PORT))?;
        let adapters = net.adapters()?;
        wait_until("the adapter takes the flow", || {
            caller.exchange(8)?;
            Ok(adapters.record(0).taking_rules == 1)
        })?;
        assert_eq!(adapters.record(0).rules_by_main_thread, 0);
    }
    Ok(())
}

#[test]
fn relaxed_ordering_is_requested_logged_and_survives_an_old_library() -> Result<()> {
    let net = network()?;
    for (wanted, hidden, granted) in [
        ("0", "", false),
        ("1", "", true),
        ("1", "ibv_reg_mr_iova2", false),
    ] {
        net.adapters()?
            .look(0, |record| record.registrations.clear());
        let server = logged(&net, echo(&net))?.env("XLIO_TRACELEVEL", "debug");
        let server = start_echo(
            server
                .env("XLIO_RELAXED_ORDERING", wanted)
                .env("ADAPTER_HIDDEN_SYMBOL", hidden),
        )?;
        let mut caller = Caller::new(&net.client, net.server.address(Family::V4, PORT))?;
        caller.exchange_until(&server, "registered", 2)?;
        let (log, registrations) = (server.stderr(), net.adapters()?.record(0).registrations);
        assert!(
            registrations.len() >= 2
                && registrations
                    .iter()
                    .all(|(_, _, access)| (access & RELAXED != 0) == granted)
        );
        assert_eq!(
            log.contains("hardware_features.relaxed_ordering = true (XLIO_RELAXED_ORDERING)"),
            wanted == "1",
            "{log}"
        );
        assert!(
            log.contains(if granted {
                "access=0x100001 Access(LOCAL_WRITE | RELAXED_ORDERING)"
            } else {
                "access=0x1 "
            }),
            "{log}"
        );
        assert_eq!(
            log.matches("could not be applied").count(),
            usize::from(!hidden.is_empty()),
            "{log}"
        );
    }
    Ok(())
}

#[test]
fn its_settings_reach_the_adapter() -> Result<()> {
    let net = network()?;
    let settings = "max_inline_size=0, completion_batch_size=1, adaptive_change_frequency_msec=0, \
                    interrupt_moderation.packet_count=3, interrupt_moderation.period_usec=7, strides_num=512, stride_size=8192";
    let server = start_echo(logged(&net, echo(&net))?.env("XLIO_INLINE_CONFIG", settings))?;
    Caller::new(&net.client, net.server.address(Family::V4, PORT))?.exchange_until(
        &server,
        "path=mlx5",
        1,
    )?;
    ping(&net, "tcp").run()?;
    let record = net.adapters()?.record(0);
    // Six buffers of 4 MiB.
    assert_eq!(
        (record.moderation, record.registrations[0].1),
        ((3, 7), 24 << 20)
    );
    assert!(
        record.inlined < 500 && record.send_completions > 1000,
        "{record:?}"
    );
    Ok(())
}

#[test]
fn moderation_adapts_to_a_stream_unless_it_is_off() -> Result<()> {
    let settings = "adaptive_interrupt_per_sec=1, adaptive_count=2, adaptive_period_usec=9, adaptive_change_frequency_msec=1";
    for (enable, expected) in [("1", (2, 9)), ("0", (0, 0))] {
        let net = network()?;
        let server = logged(&net, echo(&net))?.env("XLIO_INLINE_CONFIG", settings);
        let _server = start_echo(server.env("XLIO_CQ_MODERATION_ENABLE", enable))?;
        let mut stream = net
            .client
            .enter(|| TcpStream::connect(net.server.address(Family::V4, PORT)))?;
        let start = std::time::Instant::now();
        wait_until("it has been tuned", || {
            stream
                .write_all(&[0; 30_000])
                .and_then(|()| stream.read_exact(&mut [0; 30_000]))?;
            let record = net.adapters()?.record(0);
            Ok(record.received > 500
                && record.moderation == expected
                && (enable == "1" || start.elapsed().as_secs() > 0))
        })?;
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

/// Has `fault` strike at once, or after a connection is on the adapter.
fn falls_back(at_once: bool, fault: impl Fn(&mut Faults), causes: &[&str]) -> Result<()> {
    let net = network()?;
    let (adapters, address) = (net.adapters()?, net.server.address(Family::V4, PORT));
    let server = start_echo(logged(&net, echo(&net))?)?;
    let mut caller = Caller::new(&net.client, address)?;
    if !at_once {
        wait_until("the adapter takes the flow", || {
            caller
                .exchange(8)
                .map(|()| adapters.record(0).taking_rules == 1)
        })?;
    }
    adapters.inject(0, fault);
    caller.exchange_until(&server, "its traffic stays on the kernel", 1)?;
    wait_until("the ring is closed", || Ok(adapters.record(0).objects == 0))?;

    caller.exchange(200)?;

    // Once the adapter is healthy, a later try succeeds.
    adapters.inject(0, |faults| *faults = Faults::default());
    drop(caller);
    let mut caller = Caller::new(&net.client, address)?;
    caller.exchange_until_bypassed(&net.server)?;
    let log = server.stderr();
    let warnings: Vec<_> = log
        .lines()
        .filter(|line| line.contains("stays on the kernel"))
        .collect();
    assert!(
        warnings.len() == 1
            && warnings[0].contains("veth0")
            && causes.iter().any(|cause| log.contains(cause)),
        "{log}"
    );
    Ok(())
}

#[test]
fn a_ring_that_does_not_open_is_tried_again_later() -> Result<()> {
    falls_back(
        true,
        |faults| faults.refuse = Some((Operation::Register, libc::ENOMEM)),
        &["ulimit -l"],
    )
}

#[test]
fn tries_to_open_a_ring_thin_out() -> Result<()> {
    let net = network()?;
    net.adapters()?.inject(0, |faults| {
        faults.refuse = Some((Operation::Register, libc::ENOMEM))
    });
    let server = start_echo(logged(&net, echo(&net))?.env("XLIO_TRACELEVEL", "debug"))?;
    let mut caller = Caller::new(&net.client, net.server.address(Family::V4, PORT))?;
    caller.exchange_until(&server, "the next try is in 4s", 1)?;
    assert_eq!(net.adapters()?.record(0).opened, 2, "{}", server.stderr());
    Ok(())
}

#[test]
fn tcp_does_without_icmp_until_it_stalls() -> Result<()> {
    let net = network()?;
    let adapters = net.adapters()?;
    adapters.inject(0, |faults| faults.no_icmp_rules = true);
    let server = start_echo(logged(&net, echo(&net))?)?;
    let mut caller = Caller::new(&net.client, net.server.address(Family::V4, PORT))?;
    caller.exchange_until_bypassed(&net.server)?;
    wait_until("the adapter takes the flow", || {
        Ok(adapters.record(0).taking_rules == 1)
    })?;
    // As on a path whose MTU has shrunk, nothing that the ring sends arrives.
    adapters.inject(0, |faults| faults.mute = true);
    caller.exchange_until(&server, "gets no ICMP errors", 1)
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

#[test]
fn a_ring_that_never_receives_hands_back() -> Result<()> {
    falls_back(
        true,
        |faults| faults.receives_nothing = true,
        &["has never received"],
    )
}

#[test]
fn a_ring_that_keeps_failing_hands_back() -> Result<()> {
    falls_back(
        false,
        |faults| faults.failing_sends = u32::MAX,
        &["a send queue keeps failing"],
    )
}

#[test]
fn a_fatal_event_hands_back() -> Result<()> {
    falls_back(false, |faults| faults.fatal = true, &["fatal error"])
}

#[test]
fn one_error_costs_only_a_retransmission() -> Result<()> {
    let net = network()?;
    let server = start_echo(logged(&net, echo(&net))?)?;
    let mut caller = Caller::new(&net.client, net.server.address(Family::V4, PORT))?;
    caller.exchange_until(&server, "path=mlx5", 1)?;
    let before = net.server.counters()?;
    net.adapters()?.inject(0, |faults| {
        (faults.failing_sends, faults.failing_receives) = (1, 1)
    });
    caller.exchange_until(&server, "was restarted", 2)?;
    caller.exchange(200)?;
    assert!(
        (net.server.counters()? - before).tcp_out_segs < 10,
        "{}",
        server.stderr()
    );
    Ok(())
}

#[test]
fn a_ring_whose_frames_never_leave_hands_back() -> Result<()> {
    // A peer that waits for a lost reply sends the ring nothing either.
    let causes = ["has been acknowledged", "has never received"];
    falls_back(true, |faults| faults.mute = true, &causes)
}

#[test]
fn a_ring_that_never_receives_takes_no_datagram() -> Result<()> {
    let net = network()?;
    net.adapters()?
        .inject(0, |faults| faults.receives_nothing = true);
    let _server = start_echo(logged(&net, echo(&net))?)?;
    ping(&net, "udp").run()?;
    let record = net.adapters()?.record(0);
    assert_eq!(
        (
            record.opened,
            record.taking_rules,
            net.server.counters()?.udp_in_datagrams
        ),
        (1, 0, 2000)
    );
    Ok(())
}

#[test]
fn it_can_be_told_to_leave_adapters_alone() -> Result<()> {
    let net = network()?;
    let _server = start_echo(logged(&net, echo(&net))?.env("XLIO_FIND_ADAPTERS", "0"))?;
    Caller::new(&net.client, net.server.address(Family::V4, PORT))?.exchange(200)?;
    assert_eq!(net.adapters()?.record(0).opened, 0);
    Ok(())
}
