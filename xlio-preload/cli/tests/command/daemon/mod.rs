//! `xlio daemon`, with programs that have no capability.

mod guide;
mod policy;
mod trust;

use std::fmt::Display;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use anyhow::{Context, Result, ensure};
use xlio_tests::{
    CapabilitySet, Command, Family, Host, Node, Path, Process, Signal, require_root, wait_until,
};

use crate::xlio;

const XLIO: &str = env!("CARGO_BIN_EXE_xlio");
const PORT: u16 = 5201;

fn python<'a>(node: &Node, host: &'a Host, script: &str) -> Command<'a> {
    (host.command("/usr/bin/python3").args(["-Sc", script]))
        .without(CapabilitySet::all())
        .path(Path::Local)
        .env("XLIO_SERVICE_NOTIFY_DIR", node.daemon_directory())
        .env("XLIO_TRACELEVEL", "details")
}

/// One connection that is in use until this is dropped.
struct Talk<'a> {
    from: &'a Host,
    client: Process,
    server: Process,
}

impl<'a> Talk<'a> {
    /// The client connects to `address` and [`PORT`].
    fn start(
        node: &Node,
        from: &'a Host,
        (to, port): (&Host, u16),
        address: impl Display,
    ) -> Result<Self> {
        let talk = |host, words| {
            python(node, host, include_str!("talk.py"))
                .words(words)
                .spawn()
        };
        let mut server = talk(to, format!("listen {port}"))?;
        server.wait_for_port(port)?;
        let client = talk(from, format!("{address} {PORT}"))?;
        Ok(Self {
            from,
            client,
            server,
        })
    }

    fn across(node: &'a Node) -> Result<Self> {
        Self::start(node, &node.client, (&node.server, PORT), Node::SERVICE)
    }

    fn exchanges(&self) -> usize {
        self.client.stdout().len()
    }

    /// Waits for a hundred more exchanges, and says whether the kernel carried none of them.
    fn is_shared(&mut self) -> Result<bool> {
        let (before, goal) = (self.from.counters()?, self.exchanges() + 100);
        (self.client).wait_for("it goes on", |it| it.stdout().len() >= goal)?;
        Ok((self.from.counters()? - before).tcp_out_segs == 0)
    }

    fn wait_until_shared(&mut self) -> Result<()> {
        wait_until("they share memory", || self.is_shared()).with_context(|| self.logs())
    }

    fn wait_for_reason(&mut self, text: &str) -> Result<()> {
        wait_until(text, || Ok(self.logs().contains(text))).with_context(|| self.logs())
    }

    fn logs(&self) -> String {
        self.client.stderr() + &self.server.stderr()
    }
}

#[test]
fn redis_between_real_containers_by_every_kind_of_address() -> Result<()> {
    if !require_root("containers") {
        return Ok(());
    }
    const REQUESTS: u64 = 30_000;
    let node = Node::new()?;
    let daemon = node.start_daemon(XLIO)?;
    let redis = format!("redis-server --port {PORT} --protected-mode no");
    let mut server = (node.container(&node.server, (999, false), Path::Local, &redis)?).spawn()?;
    server.wait_for_port(PORT)?;
    let mut total = 0;
    for (network, is_remapped, address) in [
        (&node.client, false, node.server.ip(Family::V4)),
        (&node.client, true, node.server.ip(Family::V6)),
        (&node.client, false, Node::SERVICE.into()),
        (&node.host, false, Node::PUBLISHED.into()),
    ] {
        let run = |words: String| {
            node.container(network, (33, is_remapped), Path::Local, &words)?
                .run()
        };
        let before = node.server.counters()?;
        let output = run(format!(
            "redis-cli -h {address} -p {PORT} -r {REQUESTS} incr n"
        ))?;
        total += REQUESTS;
        ensure!(output.stdout.ends_with(&format!("\n{total}\n")), "{output}");
        let by_kernel = (node.server.counters()? - before).tcp_out_segs;
        ensure!(
            by_kernel < REQUESTS / 2,
            "{address}: {by_kernel}\n{}",
            daemon.stderr()
        );
    }
    Ok(())
}

/// The stream goes one way, in bursts that wait for no answer.
#[test]
fn a_bulk_transfer_finds_its_peer_or_else_goes_to_a_ring() -> Result<()> {
    let node = Node::new()?;
    let _daemon = node.start_daemon(XLIO)?;
    for (client_path, server_path) in [(Path::Local, Path::Local), (Path::Packet, Path::Kernel)] {
        let iperf3 = |host: &Host, path, words: String| {
            (host.command("iperf3").words(words).path(path))
                .env("XLIO_SERVICE_NOTIFY_DIR", node.daemon_directory())
                .spawn()
        };
        let mut server = iperf3(&node.server, server_path, format!("-s -p {PORT}"))?;
        server.wait_for_port(PORT)?;
        let address = node.server.ip(Family::V4);
        let words = format!("-c {address} -p {PORT} -b 4G -t 30 -i 0.1 --forceflush");
        let mut client = iperf3(&node.client, client_path, words)?;
        wait_until("the kernel carries none of it", || {
            let transfers = |it: &Process| it.stdout().matches(" MBytes").count();
            let (before, goal) = (node.client.counters()?, transfers(&client) + 2);
            client.wait_for("it goes on", |it| transfers(it) >= goal)?;
            Ok((node.client.counters()? - before).tcp_out_segs == 0)
        })?;
    }
    Ok(())
}

#[test]
fn a_sidecar_behind_a_redirect() -> Result<()> {
    let node = Node::new()?;
    let redirect = format!(
        "add table ip mesh; add chain ip mesh out {{ type nat hook output priority -100; }};
         add rule ip mesh out tcp dport {PORT} redirect to 15001"
    );
    node.client.command("nft").arg(redirect).run()?;
    let _daemon = node.start_daemon(XLIO)?;
    Talk::start(&node, &node.client, (&node.client, 15001), Node::SERVICE)?.wait_until_shared()
}

#[test]
fn the_daemon_may_come_late_stop_die_and_return() -> Result<()> {
    let node = Node::new()?;
    let mut talk = Talk::across(&node)?;
    talk.wait_for_reason("none is running there; start it")?;
    let mut daemon = node.start_daemon(XLIO)?;
    talk.wait_until_shared()?;

    daemon.signal(Signal::STOP)?;
    assert!(talk.is_shared()?);
    let loopback = (&node.host, PORT);
    Talk::start(&node, &node.host, loopback, "127.0.0.1")?.wait_until_shared()?;
    daemon.stop(Signal::KILL)?;
    talk.wait_until_shared()?;

    let mut daemon = node.start_daemon(XLIO)?;
    daemon.wait_for("it has the pair", |it| it.stderr().contains("paired"))?;
    talk.wait_until_shared()
}

#[test]
fn an_end_without_the_directory_leaves_both_with_a_reason() -> Result<()> {
    let node = Node::new()?;
    let _daemon = node.start_daemon(XLIO)?;
    let talk = |host| python(&node, host, include_str!("talk.py"));
    let server = talk(&node.server).env("XLIO_SERVICE_NOTIFY_DIR", "/nonexistent");
    let mut server = server.words(format!("listen {PORT}")).spawn()?;
    server.wait_for_port(PORT)?;
    let client = talk(&node.client).words(format!("{} {PORT}", Node::SERVICE));
    let mut talk = Talk {
        from: &node.client,
        client: client.spawn()?,
        server,
    };
    talk.wait_for_reason("its interface is not in XLIO_INTERFACES\n")?;
    talk.wait_for_reason("its peer has not come to `xlio daemon`")?;
    assert!(!talk.is_shared()?);
    Ok(())
}

#[test]
fn it_refuses_a_directory_that_others_control_or_that_is_in_use() -> Result<()> {
    let node = Node::new()?;
    let host = &node.host;
    fs::create_dir(host.dir().join("open"))?;
    fs::set_permissions(host.dir().join("open"), fs::Permissions::from_mode(0o1777))?;
    symlink("xlio", host.dir().join("link"))?;
    let _daemon = node.start_daemon(XLIO)?;
    let long = "x".repeat(120);
    for (directory, without, error) in [
        ("open", CapabilitySet::empty(), "only this user can write"),
        ("link/", CapabilitySet::empty(), "only this user can write"),
        ("xlio", CapabilitySet::empty(), "another daemon is running"),
        (&long, CapabilitySet::empty(), "too long"),
        ("new", CapabilitySet::NET_RAW, "lacks CAP_NET_RAW"),
    ] {
        let output = xlio(host, "daemon --dir")
            .arg(directory)
            .without(without)
            .output()?;
        assert!(
            !output.status.success() && output.stderr.contains(error),
            "{output}"
        );
    }
    Ok(())
}
