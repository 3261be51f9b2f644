//! nginx in front of gunicorn, on one host, with keep-alive on both legs.

use anyhow::Result;

use super::nginx;
use super::setup::{Figures, PORT, Setup};

const APPLICATION: &str = "
def app(environment, start):
    start('200 OK', [('Content-Length', '612')])
    return [b'x' * 612]
";

pub fn run(setup: &Setup<'_>) -> Result<(Figures, String)> {
    let (host, backend) = (&setup.net.server, PORT + 1);
    std::fs::write(host.dir().join("hello.py"), APPLICATION)?;
    // Its default worker closes each connection, and short connections stay on the kernel.
    let options = format!(
        "hello:app --threads 2 --keep-alive 60 --log-level warning --bind 127.0.0.1:{backend}"
    );
    let mut gunicorn = setup
        .server(host.command("gunicorn").words(options))
        .spawn()?;
    gunicorn.wait_for_port(backend)?;
    let upstream = format!(
        "upstream app {{ server 127.0.0.1:{backend}; keepalive 64; keepalive_requests 1000000000; }}"
    );
    let proxy = "location / { proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection ''; }";
    let (figures, log) = nginx::measure(setup, 8, &upstream, proxy)?;
    Ok((figures, log + &gunicorn.stderr()))
}
