//! nginx as it is deployed: daemonized, with unprivileged workers, and reloaded under load.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use xlio_tests::{Path, require_root, wait_until};

use super::in_parallel;
use crate::matrix::Case;

servers! { reloads_under_load }

const CONFIGURATION: &str = "
user nobody nogroup;
worker_processes 2;
pid nginx.pid;
events {}
http {
    sendfile on;
    tcp_nopush on;
    access_log off;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
    server { listen 5201; root .; }
}";

/// Returns `None` when the server has closed an idle connection, as it does on reload.
fn get(stream: &mut BufReader<TcpStream>, name: &str) -> Result<Option<Vec<u8>>> {
    let sent = stream
        .get_mut()
        .write_all(format!("GET /{name} HTTP/1.1\r\nHost: test\r\n\r\n").as_bytes());
    match sent.and_then(|()| stream.fill_buf()) {
        Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => return Err(error.into()),
        Ok([]) | Err(_) => return Ok(None),
        Ok(_) => {}
    }
    let mut length = None;
    for line in stream.by_ref().lines() {
        match line?.as_str() {
            "" => break,
            line => length = length.or(line.strip_prefix("Content-Length: ").map(str::parse)),
        }
    }
    let mut body = vec![0; length.context("no length")??];
    stream.read_exact(&mut body)?;
    Ok(Some(body))
}

/// Fetches files on one connection after another, while `more` says so.
fn browse(case: &Case, large: &[u8], more: impl Fn(usize) -> bool) -> Result<()> {
    let mut stream = BufReader::new(case.connect()?);
    let (mut served, mut closed_in_a_row) = (0, 0);
    while more(served) {
        let (name, expected) = if served % 100 == 99 {
            ("large", large)
        } else {
            ("small", &large[..500])
        };
        if let Some(body) = get(&mut stream, name)? {
            ensure!(body == expected, "{name} differs");
            (served, closed_in_a_row) = (served + 1, 0);
        } else {
            closed_in_a_row += 1;
            ensure!(closed_in_a_row < 5, "nginx closes new connections");
            stream = BufReader::new(case.connect()?);
        }
    }
    Ok(())
}

/// The ids of the workers that have given up root.
fn workers(case: &Case) -> Vec<u32> {
    let is_worker = |id: &u32| {
        let read = |file| fs::read_to_string(format!("/proc/{id}/{file}")).unwrap_or_default();
        read("cmdline").starts_with("nginx: worker") && read("status").contains("Uid:\t65534")
    };
    case.net
        .server
        .processes()
        .into_iter()
        .filter(is_worker)
        .collect()
}

fn reloads_under_load(case: &Case) -> Result<()> {
    if !require_root("nginx's unprivileged workers") {
        return Ok(());
    }
    let mut large = vec![0; 2 << 20];
    fastrand::Rng::with_seed(0).fill(&mut large);
    case.write("large", &large)?;
    case.write("small", &large[..500])?;
    // On one of the two rings, each worker has a listener of its own.
    let listen = match case.server {
        Path::Xdp => "listen 5201 reuseport;",
        _ => "listen 5201;",
    };
    case.write("nginx.conf", CONFIGURATION.replace("listen 5201;", listen))?;
    let dir = case.net.server.dir();
    let nginx = || {
        case.net
            .server
            .command("nginx")
            .words("-c nginx.conf -e error.log -p")
            .arg(dir)
    };
    case.server(nginx()).run()?;
    wait_until("two workers run", || Ok(workers(case).len() == 2))?;
    let load = || in_parallel(4, |_| browse(case, &large, |served| served < 500));
    case.accelerated(load)?;

    let reload = || {
        let old = workers(case);
        nginx().words("-s reload").run()?;
        wait_until("the workers are replaced", || {
            let new = workers(case);
            Ok(new.len() == 2 && new.iter().all(|id| !old.contains(id)))
        })
    };
    let reloading = AtomicBool::new(true);
    in_parallel(5, |thread| {
        if thread > 0 {
            return browse(case, &large, |_| reloading.load(Relaxed));
        }
        let result = (0..3).try_for_each(|_| reload());
        reloading.store(false, Relaxed);
        result
    })?;
    // An old worker may have held the xdp queues when these opened their rings.
    case.bypasses_kernel(load)?;

    nginx().words("-s quit").run()?;
    wait_until("nginx and its keeper are gone", || {
        Ok(case.net.server.processes().is_empty())
    })?;
    assert_eq!(
        fs::read_to_string(dir.join("error.log"))?
            .lines()
            .find(|line| !line.contains("[notice]") && !line.starts_with("xlio")),
        None
    );
    Ok(())
}
