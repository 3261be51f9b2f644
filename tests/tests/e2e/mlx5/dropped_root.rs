//! The steering rules that the keeper makes: all of them once a server has given up root, and otherwise
//! those of its connections.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use xlio_tests::{Command, Family, Network, Process, Signal, require_root, wait_until};

use super::{Caller, network};
use crate::{PORT, counted, ping};

/// The keeper has an empty environment. So in the program's own mount namespace the adapter's shim
/// goes into `/etc/ld.so.preload`, and its devices into `/sys`. The limit on locked memory is the
/// usual one, which a ring exceeds.
const WITH_KEEPER: &str = r#"
set -e
mkdir etc
echo "${PRELOAD#* }" >etc/ld.so.preload
mount -t overlay -o "lowerdir=$PWD/etc:/etc" etc /etc
mount --bind "$SYSFS_PATH/class" /sys/class
ulimit -l 8192
LD_PRELOAD=$PRELOAD exec "$@"
"#;

pub(super) fn server<'a>(net: &'a Network, program: &str) -> Result<Command<'a>> {
    let program = xlio_tests::programs::find(program).unwrap_or_default();
    let shell = net
        .server
        .command("unshare")
        .args(["--mount", "sh", "-c", WITH_KEEPER, "sh"]);
    let [(_, preload), (sysfs, dir)] = xlio_software_adapter::Adapters::environment(
        net.adapters()?.dir(),
        Some(xlio_tests::library()?),
    )?;
    Ok(shell
        .arg(program)
        .env("PRELOAD", preload)
        .env(sysfs, dir)
        .env("XLIO_TRACELEVEL", "details"))
}

fn assert_on_adapter(server: &Process) {
    let log = server.stderr();
    assert!(
        log.contains("path=mlx5") && !log.contains("path=packet") && !log.contains("warning"),
        "{log}"
    );
}

fn no_rule_is_left(net: &Network) -> Result<()> {
    wait_until("the rules are gone", || {
        Ok(net.adapters()?.record(0).taking_rules == 0)
    })
}

#[test]
fn memcached() -> Result<()> {
    if !require_root("setuid") {
        return Ok(());
    }
    let net = network()?;
    let mut server = server(&net, "memcached")?
        .words(format!("-u nobody -t 1 -p {PORT}"))
        .spawn()?;
    server.wait_for_port(PORT)?;
    let mut stream = net
        .client
        .enter(|| TcpStream::connect(net.server.address(Family::V6, PORT)))?;
    stream.set_read_timeout(Some(std::time::Duration::from_secs(30)))?;
    // Large enough to need memory that the process may no longer pin.
    let value: String = (0..100_000).map(|number| format!("{number:09}")).collect();
    let (header, mut round) = (format!("key 0 {}", value.len()), 0);
    let expected = format!("STORED\r\nVALUE {header}\r\n{value}\r\nEND\r\n");
    wait_until("a round bypasses the kernel", || {
        let (before, mut reply) = (net.server.counters()?, vec![0; expected.len()]);
        write!(
            stream,
            "set key 0 0 {}\r\n{value}\r\nget key\r\n",
            value.len()
        )?;
        stream.read_exact(&mut reply)?;
        assert!(reply == expected.as_bytes());
        round += 1;
        let is_taken = net.adapters()?.record(0).taking_rules == 1;
        Ok(round > 5 && is_taken && (net.server.counters()? - before).tcp_out_segs == 0)
    })?;
    assert_on_adapter(&server);
    let status = fs::read_to_string(format!("/proc/{}/status", server.id()))?;
    assert!(status.contains("CapPrm:\t0000000000000000"), "{status}");
    drop(stream);
    no_rule_is_left(&net)
}

#[test]
fn nginx() -> Result<()> {
    if !require_root("setuid") {
        return Ok(());
    }
    let net = network()?;
    let dir = net.server.dir();
    let temporary: String = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"))
        .concat();
    fs::write(dir.join("page"), "0123456789".repeat(2000))?;
    let configuration = format!(
        "daemon off; user nobody nogroup; worker_processes 2; pid pid; error_log stderr; events {{}}
         http {{ access_log off; {temporary} keepalive_requests 100000; server {{ listen {PORT}; root .; }} }}"
    );
    fs::write(dir.join("nginx.conf"), configuration)?;
    let mut server = server(&net, "nginx")?
        .words("-e stderr -c nginx.conf -p")
        .arg(dir)
        .spawn()?;
    server.wait_for_port(PORT)?;
    let pages = format!(
        "http://{}/page?[1-600]",
        net.server.address(Family::V4, PORT)
    );
    let (client, kernel) = counted(
        &net.server,
        net.client.command("curl").arg("-sf").arg(pages),
    )
    .with_context(|| server.stderr())?;
    assert!(client.stdout == "0123456789".repeat(2000 * 600));
    let sent = net.adapters()?.record(0).sent;
    assert!(
        sent > 6000 && kernel.tcp_out_segs * 10 < sent,
        "{sent} {kernel:?}"
    );
    assert_on_adapter(&server);
    no_rule_is_left(&net)?;
    server.stop(Signal::TERM)?.success().map(drop)
}

/// A Python server with these lines between binding its socket and using it.
fn python(net: &Network, kind: &str, lines: &str) -> Result<Process> {
    let script = format!(
        "import os, socket\ns = socket.socket(type=socket.SOCK_{kind})\ns.bind(('', {PORT}))\n\
         def echo(c):\n while data := c.recv(9999): c.sendall(data)\n\
         def ready(): print('ready', flush=True)\n{lines}"
    );
    crate::start_echo(server(net, "python3")?.args(["-c", &script]))
}

#[test]
fn datagrams() -> Result<()> {
    if !require_root("setuid") {
        return Ok(());
    }
    let net = network()?;
    let server = python(
        &net,
        "DGRAM",
        "os.setuid(65534)\nready()\nwhile True: s.sendto(*s.recvfrom(99))",
    )?;
    // The client fails at a datagram that is lost or comes twice.
    wait_until("the kernel is bypassed", || {
        let (_, kernel) = counted(&net.server, ping(&net, "udp"))?;
        Ok(kernel.udp_in_datagrams.max(kernel.udp_out_datagrams) < 20)
    })?;
    assert_on_adapter(&server);
    // The keeper has a descriptor of the device too.
    server.stop(Signal::KILL)?;
    wait_until("the ring is gone", || {
        Ok(net.adapters()?.record(0).objects == 0)
    })
}

#[test]
fn a_ring_that_is_in_use_carries_on() -> Result<()> {
    if !require_root("setuid") {
        return Ok(());
    }
    let net = network()?;
    let lines = "s.listen()\nready()\nc = s.accept()[0]\necho(c)\n\
                 os.setuid(65534)\nc.close()\necho(s.accept()[0])";
    let server = python(&net, "STREAM", lines)?;
    for _ in 0..2 {
        Caller::new(&net.client, net.server.address(Family::V4, PORT))?
            .exchange_until_bypassed(&net.server)?;
    }
    assert_on_adapter(&server);
    assert_eq!(net.adapters()?.record(0).opened, 1);
    Ok(())
}

#[test]
fn a_child_of_a_process_without_privileges_gets_packet_and_is_told() -> Result<()> {
    if !require_root("setuid") {
        return Ok(());
    }
    let net = network()?;
    let lines =
        "s.listen()\nos.setuid(65534)\nif os.fork(): os.wait()\nready()\necho(s.accept()[0])";
    let server = python(&net, "STREAM", lines)?;
    let mut caller = Caller::new(&net.client, net.server.address(Family::V4, PORT))?;
    caller.exchange_until(&server, "path=packet interface=veth0", 1)?;
    assert_eq!(server.stderr().matches("ambient CAP_NET_RAW").count(), 1);
    Ok(())
}

#[test]
fn the_kernel_answers_for_a_stopped_process_whether_it_is_root_or_not() -> Result<()> {
    if !require_root("setuid") {
        return Ok(());
    }
    for user in [0, 65534] {
        let net = network()?;
        let lines = format!("s.listen()\nos.setuid({user})\nready()\necho(s.accept()[0])");
        let mut server = python(&net, "STREAM", &lines)?;
        let mut caller = Caller::new(&net.client, net.server.address(Family::V4, PORT))?;
        for _ in 0..2 {
            wait_until("the adapter takes the flow", || {
                caller.exchange_until_bypassed(&net.server)?;
                Ok(net.adapters()?.record(0).taking_rules == 1)
            })?;
            server.signal(Signal::STOP)?;
            no_rule_is_left(&net)?;
            caller.0.write_all(b"while stopped")?;
            wait_until("the kernel acknowledges it", || {
                Ok(xlio_host::Shadow(caller.0.as_fd()).unacknowledged()? == 0)
            })?;
            server.signal(Signal::CONT)?;
            let mut reply = [0; 13];
            caller.0.read_exact(&mut reply)?;
            assert_eq!(&reply, b"while stopped");
        }
        assert_on_adapter(&server);
        drop(caller);
        no_rule_is_left(&net)?;
    }
    Ok(())
}
