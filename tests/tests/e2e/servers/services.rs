//! HAProxy, Redis, memcached, socat and git.

use std::fs;
use std::io::Write;
use std::net::TcpListener;

use anyhow::{Context, Result};
use rustix::process::{Pid, kill_process};
use xlio_tests::{Signal, require_root, wait_until};

use super::{ask, close, echo, in_parallel};
use crate::matrix::Case;
use crate::{PORT, probe, start_echo};

servers! { haproxy_reload redis_bgsave memcached memcached_workers keeper_dies socat_exec git_daemon }

/// Both legs cross the link. The master re-executes itself and hands its listeners on.
fn haproxy_reload(case: &Case) -> Result<()> {
    let [old, new] = [PORT + 1, PORT + 2].map(|port| case.net.client.address(case.family, port));
    let _backends = start_echo(probe(&case.net.client, format!("echo {old} {new}")))?;
    let configure = |backend| {
        let timeouts = "timeout connect 30s\n timeout client 60s\n timeout server 60s";
        case.write(
            "haproxy.cfg",
            format!("listen echo\n bind :{PORT}\n mode tcp\n {timeouts}\n server one {backend}\n"),
        )
    };
    configure(old)?;
    let mut haproxy = case.serve("haproxy", "-W -f haproxy.cfg")?;
    let loaded = |times| {
        move |haproxy: &xlio_tests::Process| {
            haproxy.stderr().matches("Loading success").count() == times
        }
    };
    haproxy.wait_for("it has loaded", loaded(1))?;
    let mut before = case.connect()?;
    case.accelerated(|| echo(&mut before))?;

    configure(new)?;
    haproxy.signal(Signal::USR2)?;
    haproxy.wait_for("it has reloaded", loaded(2))?;
    haproxy.wait_for("the old worker stops accepting", |haproxy| {
        haproxy.stderr().contains("Proxy echo stopped")
    })?;
    let mut after = case.connect()?;
    case.accelerated(|| echo(&mut before))?;
    case.accelerated(|| echo(&mut after))?;
    close(before).and(close(after))
}

/// The snapshot's child holds the connection but never uses it, so it stays accelerated.
fn redis_bgsave(case: &Case) -> Result<()> {
    let mut redis = case.serve(
        "redis-server",
        &format!("--port {PORT} --protected-mode no"),
    )?;
    let mut stream = case.connect()?;
    for snapshot in 0..3 {
        case.accelerated(|| {
            (1..=1000).try_for_each(|count| {
                if count == 100 {
                    ask(&mut stream, "BGSAVE\r\n", "+Background saving started\r\n")?;
                }
                ask(
                    &mut stream,
                    "INCR n\r\n",
                    format!(":{}\r\n", snapshot * 1000 + count),
                )
            })
        })?;
        redis.wait_for("the snapshot is saved", |redis| {
            redis.stdout().matches("terminated with success").count() > snapshot
        })?;
    }
    assert!(fs::read(case.net.server.dir().join("dump.rdb"))?.starts_with(b"REDIS"));
    assert!(
        !case
            .server_log()
            .lines()
            .any(|line| line.contains("path=kernel") && !line.contains("remote=*")),
        "{}",
        case.server_log()
    );
    close(stream)
}

/// It gives up root before its first socket, and accepts on one thread for four others.
fn memcached(case: &Case) -> Result<()> {
    memcached_with(case, 0)
}

fn memcached_workers(case: &Case) -> Result<()> {
    memcached_with(case, 1)?;
    memcached_with(case, 3)?;
    let log = case.server_log();
    assert!(
        log.contains("worker=2") || !require_root("memcached -u"),
        "{log}"
    );
    Ok(())
}

fn memcached_with(case: &Case, workers: u32) -> Result<()> {
    if !require_root("memcached -u") {
        return Ok(());
    }
    let arguments = format!("XLIO_WORKER_THREADS={workers} memcached -u nobody -t 4 -p {PORT}");
    let _memcached = case.serve("env", &arguments)?;
    case.accelerated(|| {
        in_parallel(8, |client| {
            let mut stream = case.connect()?;
            for round in 0..300 {
                let value = format!("{client}.{round} ").repeat(round + 1);
                let length = value.len();
                ask(
                    &mut stream,
                    format!("set k{client} 0 0 {length}\r\n{value}\r\n"),
                    "STORED\r\n",
                )?;
                ask(
                    &mut stream,
                    format!("get k{client}\r\n"),
                    format!("VALUE k{client} 0 {length}\r\n{value}\r\nEND\r\n"),
                )?;
            }
            close(stream)
        })
    })
}

/// Without its keeper the process can neither follow the host's policy nor hand back. It must not hang.
fn keeper_dies(case: &Case) -> Result<()> {
    if !require_root("setuid") {
        return Ok(());
    }
    let script = format!(
        "import os, socket\nl = socket.create_server(('', {PORT}))\nos.setuid(65534)\n\
         s = l.accept()[0]\ntry:\n while data := s.recv(9999): s.sendall(data)\n\
         except OSError: print('failed', flush=True)"
    );
    case.write("echo.py", script)?;
    let mut server = case.serve("python3", "echo.py")?;
    let mut stream = case.connect()?;
    case.accelerated(|| echo(&mut stream))?;
    let is_keeper = |id: &u32| {
        fs::read_to_string(format!("/proc/{id}/comm")).is_ok_and(|name| name == "xlio-keeper\n")
    };
    let keeper = || case.net.server.processes().into_iter().find(is_keeper);
    let id = keeper().and_then(|id| Pid::from_raw(id as i32));
    kill_process(id.context("there is no keeper")?, Signal::KILL)?;
    wait_until("the keeper is gone", || Ok(keeper().is_none()))?;
    wait_until("the program hears of it", || {
        let _ = stream.write_all(b"x");
        Ok(server.stdout().contains("failed"))
    })?;
    server.wait_for("the log says why", |_| {
        case.server_log().contains("is lost")
    })
}

fn socat_exec(case: &Case) -> Result<()> {
    let listen = format!("TCP-LISTEN:{PORT},fork,reuseaddr");
    let relay = case.serve("socat", &format!("{listen} EXEC:cat"))?;
    case.accelerated(|| case.echoes())?;
    relay.stop(Signal::TERM)?;
    wait_until("the port is free", || {
        Ok(case
            .net
            .server
            .enter(|| TcpListener::bind(case.address()))
            .is_ok())
    })?;

    // Here the connection is sed's standard input and output, where stdio needs the kernel.
    case.write("upper.sh", "exec sed -u s/a/A/")?;
    let socat = case
        .net
        .server
        .command("socat")
        .args([&listen, "EXEC:sh upper.sh,nofork"]);
    let mut socat = case.server(socat).env("XLIO_ADOPT_AFTER", "0").spawn()?;
    socat.wait_for_port(PORT)?;
    let mut stream = case.connect()?;
    (0..200).try_for_each(|line| ask(&mut stream, format!("a{line}\n"), format!("A{line}\n")))?;
    close(stream)
}

/// The connection is adopted, and then passes through two execs as standard input and output.
fn git_daemon(case: &Case) -> Result<()> {
    let git = |host: &xlio_tests::Host, arguments: &str| {
        let git = host
            .command("git")
            .env("GIT_CONFIG_GLOBAL", "/dev/null")
            .env("GIT_CONFIG_NOSYSTEM", "1");
        git.words("-c user.name=test -c user.email=test@localhost")
            .words(arguments)
            .run()
    };
    let server = &case.net.server;
    git(server, "init repository")?;
    let digest = xlio_tests::probe::payload(
        fs::File::create(server.dir().join("repository/data"))?,
        4 << 20,
        0,
    )?;
    git(server, "-C repository add data")?;
    git(server, "-C repository commit -m data")?;

    let daemon = server
        .command("git")
        .words(format!("daemon --export-all --base-path=. --port={PORT}"));
    let mut daemon = case.server(daemon).env("XLIO_ADOPT_AFTER", "0").spawn()?;
    daemon.wait_for_port(PORT)?;
    for clone in ["first", "second"] {
        git(
            &case.net.client,
            &format!("clone git://{}/repository {clone}", case.address()),
        )?;
        let data = fs::File::open(case.net.client.dir().join(clone).join("data"))?;
        assert_eq!(xlio_tests::probe::digest(data)?, digest);
    }
    case.server_logged_its_path()
}
