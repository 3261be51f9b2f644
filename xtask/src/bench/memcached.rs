//! memcached, under gets on 32 connections.

use anyhow::Result;

use super::Variant;
use super::setup::{Figures, PORT, Setup};
use crate::probe;

/// Between two hosts the server is not pinned, so that its threads can run at once.
pub fn run(setup: &Setup<'_>, threads: u32) -> Result<(Figures, String)> {
    let endpoint = setup.endpoint(PORT);
    let listen = match setup.variant {
        Variant::Unix => format!("-s {endpoint}"),
        _ => format!("-p {PORT}"),
    };
    let server = setup.net.server.command("memcached");
    let server = server.words(format!("-u root {listen} -t {threads}"));
    let mut server = match setup.same_host {
        true => setup.server(server),
        false => setup.unpinned(server, 1),
    }
    .spawn()?;
    setup.await_listener(&mut server, PORT)?;
    let arguments = format!("memcached {} {endpoint}", setup.seconds);
    let output = setup
        .client(probe(setup.client_host(), &arguments)?)
        .run()?;
    let value = output.number_after("per_second=")? / 1e3;
    Ok((
        Figures { value, tail: None },
        server.stderr() + &output.stderr,
    ))
}
