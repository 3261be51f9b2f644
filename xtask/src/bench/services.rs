//! Services on one host as they are deployed.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xlio_tests::{Command, Node, Output, Path, Signal, build_release, library, wait_until};

use super::setup::{Figures, PORT, Setup, redis_figures};
use super::{Variant, footprint};

pub const REDIS_USERS: &str = "users-redis";
pub const REDIS_CONTAINERS: &str = "containers-redis";
pub const POSTGRES: &str = "local-postgres";

/// Debian's ids of `www-data`, and a typical one of `redis`.
const CLIENT_UID: u32 = 33;
const SERVER_UID: u32 = 999;

/// What a run of pgbench measures.
#[derive(Clone, Copy, PartialEq)]
pub enum Quantity {
    Rate,
    /// The server's, for each connection, just before the run ends.
    Memory,
}

/// Redis's server and client, with a Unix socket in `directory`.
fn redis_commands(setup: &Setup<'_>, host: impl std::fmt::Display, directory: &str) -> [String; 2] {
    let socket = format!("{directory}/redis.sock");
    let target = match setup.variant {
        Variant::Unix => format!("-s {socket}"),
        _ => format!("-h {host} -p {PORT}"),
    };
    let requests = 200_000 * setup.seconds;
    [
        format!("redis-server --port {PORT} --protected-mode no --unixsocket {socket} --unixsocketperm 777"),
        format!("redis-benchmark {target} -t get -c 50 -n {requests} --precision 3"),
    ]
    .map(|words| format!("env XLIO_INLINE_CONFIG={} {words}", setup.settings))
}

fn run_redis(
    setup: &Setup<'_>,
    server: Command<'_>,
    client: Command<'_>,
) -> Result<(Figures, String)> {
    let mut server = server.cpu(setup.cpus.server).spawn()?;
    server.wait_for_stdout("Ready to accept")?;
    let output = client.cpu(setup.cpus.client).run()?;
    Ok((redis_figures(&output)?, server.stderr() + &output.stderr))
}

/// A directory that every user can write.
fn open_directory(setup: &Setup<'_>) -> Result<String> {
    let directory = setup.net.server.dir().join("open");
    fs::create_dir(&directory)?;
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o1777))?;
    Ok(directory.display().to_string())
}

pub fn redis_between_users(setup: &Setup<'_>) -> Result<(Figures, String)> {
    let (host, path) = (&setup.net.server, setup.variant.paths()[0]);
    let [server, client] = redis_commands(setup, setup.ip(), &open_directory(setup)?);
    let server = host.command_as("redis", path, &server)?;
    run_redis(setup, server, host.command_as("www-data", path, &client)?)
}

pub fn redis_between_containers(setup: &Setup<'_>) -> Result<(Figures, String)> {
    let (node, path) = (Node::new()?, setup.variant.paths()[0]);
    let _daemon = node.start_daemon(build_release(&["xlio-cli"], "xlio")?)?;
    let [server, client] = redis_commands(setup, Node::SERVICE, "/shared");
    let server = node.container(&node.server, (SERVER_UID, false), path, &server)?;
    let client = node.container(&node.client, (CLIENT_UID, false), path, &client)?;
    let result = run_redis(setup, server, client)?;
    // Each connection stays on the kernel until the daemon has matched its ends.
    let (by_kernel, most) = (node.server.counters()?.by_kernel(), 20_000 * setup.seconds);
    ensure!(
        path == Path::Kernel || by_kernel < most.into(),
        "the kernel sent {by_kernel} segments"
    );
    Ok(result)
}

/// Debian keeps the server's programs off `PATH`.
fn postgres_programs() -> Result<PathBuf> {
    let versions = fs::read_dir("/usr/lib/postgresql")?.flatten();
    let newest = versions.map(|entry| entry.path().join("bin")).max();
    newest.context("PostgreSQL is not installed")
}

pub fn postgres(setup: &Setup<'_>) -> Result<(Figures, String)> {
    let (host, path) = (&setup.net.server, setup.variant.paths()[0]);
    let server = |words: &str| host.command_as("postgres", path, words);
    pgbench(setup, 4, Quantity::Rate, server, |words| {
        host.command_as("www-data", path, words)
    })
}

/// The server has its capabilities as a unit's `AmbientCapabilities=` gives them.
pub fn postgres_on_a_wire(setup: &Setup<'_>, quantity: Quantity) -> Result<(Figures, String)> {
    const GRANT: &str = "+net_raw,+net_admin,+bpf";
    let (net, path) = (&setup.net, setup.variant.paths()[1]);
    // That user may be unable to reach the build's directory.
    let copy = net.server.dir().join("libxlio.so");
    fs::copy(library()?, &copy)?;
    let preload = match path {
        Path::Kernel => String::new(),
        _ => format!("LD_PRELOAD={} XLIO_INTERFACES=veth0:{path}", copy.display()),
    };
    let server = |words: &str| {
        let setpriv = net
            .server
            .command("setpriv")
            .words("--reuid postgres --regid postgres --clear-groups");
        Ok(setpriv.words(format!(
            "--inh-caps {GRANT} --ambient-caps {GRANT} env {preload} {words}"
        )))
    };
    pgbench(setup, 100, quantity, server, |words| {
        Ok(setup.client(net.client.command("env").words(words)))
    })
}

/// `server` and `client` make commands of their words.
fn pgbench<'a>(
    setup: &Setup<'_>,
    connections: u32,
    quantity: Quantity,
    server: impl Fn(&str) -> Result<Command<'a>>,
    client: impl Fn(&str) -> Result<Command<'a>>,
) -> Result<(Figures, String)> {
    let (programs, directory) = (postgres_programs()?, open_directory(setup)?);
    let program = |words: String| format!("{}/{words}", programs.display());
    let plain = |words| (setup.net.server).command_as("postgres", Path::Kernel, &program(words));
    plain(format!("initdb --no-sync --auth trust -D {directory}/data"))?.run()?;
    fs::write(
        format!("{directory}/data/pg_hba.conf"),
        "local all all trust\nhost all all all trust\n",
    )?;
    let server = server(&program(format!(
        "postgres -D {directory}/data -h * -p {PORT} -k {directory} -F -N 110 -c log_min_messages=fatal"
    )))?;
    let server = server.env("XLIO_INLINE_CONFIG", setup.settings);
    let mut server = server.cpu(setup.cpus.server).spawn()?;
    let unix = format!("-h {directory} -p {PORT} -U postgres");
    wait_until("PostgreSQL is ready", || {
        Ok(plain(format!("pg_isready {unix}"))?
            .output()?
            .status
            .success())
    })?;
    plain(format!("pgbench -i {unix}"))?.run()?;
    let target = match setup.variant {
        Variant::Unix => unix,
        _ => format!("-h {} -p {PORT} -U postgres", setup.ip()),
    };
    let client = client(&program(format!(
        "pgbench {target} -n -S -M prepared -c {connections} -T {} postgres",
        setup.seconds
    )))?;
    let client = client.env("XLIO_INLINE_CONFIG", setup.settings);
    let client = client.cpu(setup.cpus.client).spawn()?;
    let memory = (quantity == Quantity::Memory).then(|| {
        sleep(Duration::from_secs(setup.seconds.into()).mul_f64(0.75));
        footprint::proportional_mib(&setup.net.server)
    });
    let output = client.wait()?.success()?;
    // Killing it would leave its shared memory behind.
    server.signal(Signal::INT)?;
    let Output { stderr, .. } = server.wait()?;
    let ours = stderr.lines().filter(|line| line.starts_with("xlio"));
    let rate = output.number_after("tps =")? / 1e3;
    let value = (memory.transpose()?).map_or(rate, |total| total / f64::from(connections));
    Ok((
        Figures { value, tail: None },
        String::from_iter(ours) + &output.stderr,
    ))
}
