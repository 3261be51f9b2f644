//! One run of a workload: its hosts and CPUs, and what it measures.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};
use xlio_tests::{Command, Family, Host, Network, Output, Process};

use super::Variant;
use crate::machine::Cpus;

pub const PORT: u16 = 5201;

pub struct Figures {
    pub value: f64,
    /// The 99th and 99.9th percentiles of latency in microseconds, where the tool has them.
    pub tail: Option<[f64; 2]>,
}

/// The conditions of one run.
pub struct Setup<'a> {
    pub net: Network,
    pub same_host: bool,
    pub variant: Variant,
    pub cpus: Cpus,
    pub seconds: u32,
    pub cycles: u32,
    pub settings: &'a str,
}

impl Setup<'_> {
    pub fn client<'a>(&self, command: Command<'a>) -> Command<'a> {
        self.unpinned(command, 0).cpu(self.cpus.client)
    }

    pub fn server<'a>(&self, command: Command<'a>) -> Command<'a> {
        self.unpinned(command, 1).cpu(self.cpus.server)
    }

    /// `side` is 0 for the client, and 1 for the server.
    pub fn unpinned<'a>(&self, command: Command<'a>, side: usize) -> Command<'a> {
        command
            .path(self.variant.paths()[side])
            .always_adopting(false)
            .env("XLIO_INLINE_CONFIG", self.settings)
    }

    /// Runs a client against a server, and reads the figures from the client's output.
    pub fn measure(
        &self,
        server: Command<'_>,
        client: Command<'_>,
        read: impl Fn(&Output) -> Result<Figures>,
    ) -> Result<(Figures, String)> {
        let mut server = self.server(server).spawn()?;
        self.await_listener(&mut server, PORT)?;
        let output = self.client(client).run()?;
        Ok((read(&output)?, server.stderr() + &output.stderr))
    }

    /// Where a server listens: the address with this port, or the path of a Unix socket in its place.
    pub fn endpoint(&self, port: u16) -> String {
        match self.variant {
            Variant::Unix => format!("{}/{port}.sock", self.net.server.dir().display()),
            _ => SocketAddr::new(self.ip(), port).to_string(),
        }
    }

    /// Waits until `server` listens at that [endpoint](Self::endpoint).
    pub fn await_listener(&self, server: &mut Process, port: u16) -> Result<()> {
        /// `__SO_ACCEPTCON`, among a socket's flags.
        const LISTENING: &str = " 00010000 ";
        if self.variant != Variant::Unix {
            return server.wait_for_port(port);
        }
        let (table, path) = (
            format!("/proc/{}/net/unix", server.id()),
            self.endpoint(port),
        );
        server.wait_for(&format!("it listens at {path}"), |_| {
            let table = std::fs::read_to_string(&table).unwrap_or_default();
            (table.lines()).any(|line| line.contains(LISTENING) && line.ends_with(&path))
        })
    }

    pub fn client_host(&self) -> &Host {
        if self.same_host {
            &self.net.server
        } else {
            &self.net.client
        }
    }

    pub fn ip(&self) -> IpAddr {
        if self.same_host {
            Ipv4Addr::LOCALHOST.into()
        } else {
            self.net.server.ip(Family::V4)
        }
    }
}

/// The percentiles that our own programs and scripts print.
pub fn tail(output: &Output) -> Result<[f64; 2]> {
    Ok([
        output.number_after("p99_us=")?,
        output.number_after("p999_us=")?,
    ])
}

/// What redis-benchmark prints.
pub fn redis_figures(output: &Output) -> Result<Figures> {
    // Lines read "99.219% <= 0.871 milliseconds", in two lists with different steps.
    let steps = output.stdout.lines().filter_map(|line| {
        let (share, rest) = line.split_once("% <= ")?;
        Some((
            share.parse::<f64>().ok()?,
            rest.split(' ').next()?.parse::<f64>().ok()? * 1e3,
        ))
    });
    let percentile = |rank| {
        let covering = steps.clone().filter(|&(share, _)| share >= rank);
        covering
            .map(|(_, micros)| micros)
            .min_by(f64::total_cmp)
            .context("no latency distribution")
    };
    let value = output.number_after("throughput summary:")? / 1e3;
    Ok(Figures {
        value,
        tail: Some([percentile(99.0)?, percentile(99.9)?]),
    })
}
