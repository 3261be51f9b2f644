//! nginx serving a small file to wrk.

use anyhow::{Result, ensure};

use super::setup::{Figures, PORT, Setup, tail};

/// wrk's own report ends at the 99th percentile. With only `done`, no Lua runs for a request.
const TAIL: &str = "function done(_, latency)
    print('p99_us=' .. latency:percentile(99) .. ' p999_us=' .. latency:percentile(99.9))
end";

pub fn run(setup: &Setup<'_>) -> Result<(Figures, String)> {
    measure(setup, 50, "", "root .;")
}

/// With these further directives in the `http` and `server` blocks.
pub fn measure(
    setup: &Setup<'_>,
    connections: u32,
    http: &str,
    server: &str,
) -> Result<(Figures, String)> {
    let directory = setup.net.server.dir();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path tmp;"));
    // One process, as it has one core, and a file cache so that it is not the disk that is measured.
    let configuration = format!(
        "daemon off; master_process off; pid nginx.pid; events {{}}
         http {{ access_log off; open_file_cache max=10; keepalive_requests 1000000000; {}
                 {http} server {{ listen {PORT}; {server} }} }}",
        temporary.concat()
    );
    std::fs::write(directory.join("nginx.conf"), configuration)?;
    std::fs::write(directory.join("small"), [b'x'; 612])?;
    std::fs::write(directory.join("tail.lua"), TAIL)?;
    let url = format!("http://{}:{PORT}/small", setup.ip());
    let mut nginx = setup
        .server(
            setup
                .net
                .server
                .command("nginx")
                .words("-e stderr -c nginx.conf -p")
                .arg(directory),
        )
        .spawn()?;
    // wrk has only TCP, whatever the variant.
    nginx.wait_for_port(PORT)?;
    let output = setup
        .client(
            setup
                .client_host()
                .command("wrk")
                .words(format!(
                    "-t 1 -c {connections} -d {} {url} -s",
                    setup.seconds
                ))
                .arg(directory.join("tail.lua")),
        )
        .run()?;
    let failures = ["Non-2xx", "Socket errors"];
    ensure!(
        !failures.iter().any(|sign| output.stdout.contains(sign)),
        "{output}"
    );
    let value = output.number_after("Requests/sec:")? / 1e3;
    let tail = Some(tail(&output)?);
    Ok((Figures { value, tail }, nginx.stderr() + &output.stderr))
}
