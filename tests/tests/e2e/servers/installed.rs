//! Debian's services with their own configuration, under their units' restrictions and our drop-in.

use anyhow::{Context, Result, ensure};
use xlio_tests::{Command, Family, Host, Network, Process, library, require_root, wait_until};

const DROP_IN: &str = include_str!("../../../../xlio-preload/systemd/xlio.conf");
const GUIDE: &str = include_str!("../../../../docs/systemd.md");

/// Sends its third argument over one connection and reads each answer. It prints a dot for each hundred.
const CLIENT: &str = r"
import socket, sys
_, host, port, request = sys.argv
with socket.create_connection((host, port)) as s:
    for count in range(1, 2_000_000):
        s.sendall(request.encode())
        assert s.recv(999).endswith(b'\r\n')
        if count % 100 == 0: print(end='.', flush=True)
";

fn start(host: &Host, unit: &str, lines: &str, arguments: &str, port: u16) -> Result<Process> {
    std::fs::write(host.dir().join("unit.py"), include_str!("unit.py"))?;
    let python = host
        .command("/usr/bin/python3")
        .arg("unit.py")
        .arg(library()?);
    let python = python.args([unit, &[DROP_IN, lines].concat()]);
    let mut service = python.words(arguments).spawn()?;
    service.wait_for_port(port)?;
    Ok(service)
}

fn client<'a>(host: &'a Host, user: &str, to: (impl ToString, u16), request: &str) -> Command<'a> {
    // That user may be unable to read the library, so Python changes to it once it has started.
    let script = format!(
        "import encodings.idna, os, pwd; os.setuid(pwd.getpwnam('{user}').pw_uid)\n{CLIENT}"
    );
    let arguments = [to.0.to_string(), to.1.to_string(), request.into()];
    let python = host.command("/usr/bin/python3").args(["-I", "-S", "-c"]);
    python.arg(script).args(arguments)
}

/// Waits for a thousand exchanges of which the kernel carries next to none.
fn bypasses(host: &Host, service: &Process, client: Command<'_>, path: &str) -> Result<()> {
    let mut client = client.env("XLIO_TRACELEVEL", "details").spawn()?;
    let moved = wait_until("the exchanges leave the kernel", || {
        let (before, dots) = (host.counters()?, client.stdout().len());
        client.wait_for("it gets answers", |it| it.stdout().len() > dots + 10)?;
        Ok((host.counters()? - before).tcp_out_segs < 50)
    });
    let log = service.stderr();
    ensure!(
        moved.is_ok() && log.contains(&format!("path={path}")),
        "{moved:?}\n{log}\n{}",
        client.stderr()
    );
    Ok(())
}

/// Its unit has no capability, no netlink, a user namespace, and a filter that kills.
#[test]
fn redis_on_this_host() -> Result<()> {
    if !require_root("a unit's user") {
        return Ok(());
    }
    let host = Host::alone()?;
    let redis = start(&host, "redis-server", "", "", 6379)?;
    for (user, address) in [
        ("root", "127.0.0.1"),
        ("redis", "::1"),
        ("www-data", "127.0.0.1"),
    ] {
        let client = client(&host, user, (address, 6379), "PING\r\n");
        bypasses(&host, &redis, client.preload(), "local")?;
    }
    Ok(())
}

#[test]
fn redis_on_an_interface_with_the_guides_drop_in() -> Result<()> {
    if !require_root("a unit's user") {
        return Ok(());
    }
    let net = Network::new()?;
    let lines = GUIDE
        .split("```ini\n")
        .nth(1)
        .and_then(|rest| rest.split("```").next());
    let lines = lines
        .context("the guide has no drop-in")?
        .replace("eth0", "veth0");
    let redis = start(
        &net.server,
        "redis-server",
        &lines,
        "--bind 0.0.0.0 --protected-mode no",
        6379,
    )?;
    let client = client(
        &net.client,
        "root",
        (net.server.ip(Family::V4), 6379),
        "PING\r\n",
    );
    bypasses(&net.server, &redis, client, "packet")
}

/// Its unit has no netlink, and it gives up root by itself.
#[test]
fn memcached_on_this_host() -> Result<()> {
    if !require_root("a unit's user") {
        return Ok(());
    }
    let host = Host::alone()?;
    let memcached = start(&host, "memcached", "", "", 11211)?;
    let client = client(&host, "www-data", ("127.0.0.1", 11211), "get k\r\n");
    bypasses(&host, &memcached, client.preload(), "local")
}

/// Its worker changes its root directory and its user, and then sets `RLIMIT_NPROC` to 0.
#[test]
fn haproxy_on_an_interface_and_on_this_host() -> Result<()> {
    if !require_root("a unit's user") {
        return Ok(());
    }
    let net = Network::new()?;
    let frontend = "frontend f\n bind :80\n no log\n http-request return status 200\n";
    std::fs::write(net.server.dir().join("frontend.cfg"), frontend)?;
    let lines = "Environment=XLIO_INTERFACES=veth0";
    let haproxy = start(&net.server, "haproxy", lines, "-f frontend.cfg", 80)?;
    let request = "GET / HTTP/1.1\r\nHost: h\r\n\r\n";
    let remote = client(
        &net.client,
        "root",
        (net.server.ip(Family::V4), 80),
        request,
    );
    bypasses(&net.server, &haproxy, remote, "packet")?;
    let near = client(&net.server, "www-data", ("127.0.0.1", 80), request);
    bypasses(&net.server, &haproxy, near.preload(), "local")
}

/// Without netlink a process still follows the routes, by itself.
#[test]
fn a_connection_without_netlink_leaves_with_its_address() -> Result<()> {
    if !require_root("a unit's user") {
        return Ok(());
    }
    let host = Host::alone()?;
    let address = |verb| {
        host.command("ip")
            .words(format!("address {verb} 198.18.0.9/32 dev lo"))
            .run()
    };
    address("add")?;
    let pair = "import socket, time
listener = socket.create_server(('198.18.0.9', 11211))
ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
while True:
    for a, b in ends, ends[::-1]: a.send(b'x'), b.recv(1)
    time.sleep(0.001)";
    std::fs::write(host.dir().join("pair.py"), pair)?;
    let mut both = start(
        &host,
        "memcached",
        "ExecStart=\nExecStart=/usr/bin/python3 pair.py",
        "",
        11211,
    )?;
    both.wait_for("both ends move", |it| {
        it.stderr().matches("path=local").count() >= 2
    })?;
    address("del")?;
    both.wait_for("it is handed back", |it| {
        it.stderr().contains("no longer routes 198.18.0.9")
    })
}
