//! The unmodified library over the real libibverbs and libmlx5, on the software adapter.

mod datagrams;
mod dropped_root;
mod faults;
mod opening;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Result, ensure};
use xlio_tests::{Command, Family, Host, Network, Process, Signal, wait_until};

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
fn it_can_be_told_to_leave_adapters_alone() -> Result<()> {
    let net = network()?;
    let _server = start_echo(logged(&net, echo(&net))?.env("XLIO_FIND_ADAPTERS", "0"))?;
    Caller::new(&net.client, net.server.address(Family::V4, PORT))?.exchange(200)?;
    assert_eq!(net.adapters()?.record(0).opened, 0);
    Ok(())
}
