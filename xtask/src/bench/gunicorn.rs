//! nginx in front of gunicorn, on one host, with keep-alive on both legs.
//!
//! The Unix variant has its Unix socket between those two, as such a service is usually deployed.

use anyhow::Result;

use super::setup::{Figures, PORT, Setup};
use super::{Variant, nginx};

const APPLICATION: &str = "
def app(environment, start):
    start('200 OK', [('Content-Length', '612')])
    return [b'x' * 612]
";

pub fn run(setup: &Setup<'_>) -> Result<(Figures, String)> {
    let (host, backend) = (&setup.net.server, PORT + 1);
    std::fs::write(host.dir().join("hello.py"), APPLICATION)?;
    let scheme = if setup.variant == Variant::Unix {
        "unix:"
    } else {
        ""
    };
    let address = format!("{scheme}{}", setup.endpoint(backend));
    // Its default worker closes each connection, and short connections stay on the kernel.
    let options =
        format!("hello:app --threads 2 --keep-alive 60 --log-level warning --bind {address}");
    let mut gunicorn = setup
        .server(host.command("gunicorn").words(options))
        .spawn()?;
    setup.await_listener(&mut gunicorn, backend)?;
    let upstream = format!(
        "upstream app {{ server {address}; keepalive 64; keepalive_requests 1000000000; }}"
    );
    let proxy = "location / { proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection ''; }";
    let (figures, log) = nginx::measure(setup, 8, &upstream, proxy)?;
    Ok((figures, log + &gunicorn.stderr()))
}
