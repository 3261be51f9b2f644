//! What being preloaded costs: start-up time, and a connection's CPU, memory and descriptors.

use std::fs;
use std::io::Write;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use xlio_tests::probe::CROWD_EXCHANGES;
use xlio_tests::{Family, Host, Process, Signal};

use super::setup::{Figures, PORT, Setup, tail};
use crate::probe;

/// Long enough for closes to finish and spinning to stop.
const SETTLE: Duration = Duration::from_secs(2);
const BATCH: u32 = 10_000;

/// The total over a host's processes, so that the keeper counts too.
#[derive(Default)]
pub struct Usage {
    pub cpu: Duration,
    resident_kib: f64,
    descriptors: usize,
}

impl Usage {
    pub fn of(host: &Host) -> Result<Self> {
        let mut usage = Self::default();
        for id in host.processes() {
            usage.cpu += cpu_time(id)?;
            let memory = fs::read_to_string(format!("/proc/{id}/smaps_rollup"))?;
            usage.resident_kib +=
                first_number(memory.split_once("Rss:").context("no Rss")?.1)? as f64;
            usage.descriptors += fs::read_dir(format!("/proc/{id}/fd"))?.count();
        }
        Ok(usage)
    }
}

/// The memory of a host's processes, in which a page that they share counts once. `packet` rings belong
/// to the kernel, and count as mapped.
pub fn proportional_mib(host: &Host) -> Result<f64> {
    let kib = |id| {
        let memory = fs::read_to_string(format!("/proc/{id}/smaps_rollup")).ok()?;
        first_number(memory.split_once("Pss:")?.1).ok()
    };
    // A process may end meanwhile.
    let total: u64 = host.processes().into_iter().filter_map(kib).sum();
    ensure!(total > 0, "no process shows its memory");
    Ok(total as f64 / 1024.0)
}

/// How long a process's threads have run.
pub fn cpu_time(id: u32) -> Result<Duration> {
    let mut nanos = 0;
    for task in fs::read_dir(format!("/proc/{id}/task"))? {
        nanos += first_number(&fs::read_to_string(task?.path().join("schedstat"))?)?;
    }
    Ok(Duration::from_nanos(nanos))
}

fn first_number(text: &str) -> Result<u64> {
    Ok(text
        .split_whitespace()
        .next()
        .context("no number")?
        .parse()?)
}

/// An echo server, and a client that works only when told to.
struct Pair {
    server: Process,
    client: Process,
    orders: std::io::PipeWriter,
    given: usize,
}

impl Pair {
    fn start(setup: &Setup<'_>) -> Result<Self> {
        let address = setup.net.server.address(Family::V4, PORT);
        let mut server = setup
            .server(probe(&setup.net.server, &format!("echo {address}"))?)
            .spawn()?;
        server.wait_for_stdout("ready")?;
        let (input, orders) = std::io::pipe()?;
        let client = setup
            .client(probe(&setup.net.client, &format!("obey {address}"))?)
            .stdin(input)
            .spawn()?;
        Ok(Self {
            server,
            client,
            orders,
            given: 0,
        })
    }

    fn order(&mut self, order: &str) -> Result<()> {
        writeln!(self.orders, "{order}")?;
        self.given += 1;
        self.client.wait_for("the order is done", |client| {
            client.stdout().lines().count() == self.given
        })
    }

    fn result(&self, value: f64) -> (Figures, String) {
        (
            Figures { value, tail: None },
            self.server.stderr() + &self.client.stderr(),
        )
    }
}

pub fn start_up(setup: &Setup<'_>) -> Result<(Figures, String)> {
    let output = setup
        .client(probe(
            &setup.net.client,
            &format!("spawn {} true", setup.seconds),
        )?)
        .run()?;
    Ok((
        Figures {
            value: output.number_after("p50_us=")?,
            tail: Some(tail(&output)?),
        },
        output.stderr,
    ))
}

fn idle_connection(setup: &Setup<'_>) -> Result<Pair> {
    let mut pair = Pair::start(setup)?;
    pair.order("exchange 2000")?;
    sleep(SETTLE);
    Ok(pair)
}

pub fn idle_cpu(setup: &Setup<'_>) -> Result<(Figures, String)> {
    let pair = idle_connection(setup)?;
    let (before, start) = (Usage::of(&setup.net.server)?, Instant::now());
    sleep(Duration::from_secs(setup.seconds.into()));
    let used = Usage::of(&setup.net.server)?.cpu - before.cpu;
    Ok(pair.result(100.0 * used.div_duration_f64(start.elapsed())))
}

pub fn idle_memory(setup: &Setup<'_>) -> Result<(Figures, String)> {
    let pair = idle_connection(setup)?;
    Ok(pair.result(Usage::of(&setup.net.server)?.resident_kib / 1024.0))
}

/// From the server's SIGKILL until a read at the client returns, to within the 5 ms of a poll.
pub fn killed(setup: &Setup<'_>) -> Result<(Figures, String)> {
    let mut pair = Pair::start(setup)?;
    pair.order("exchange 2000")?;
    let start = Instant::now();
    pair.server.signal(Signal::KILL)?;
    pair.order("await end")?;
    Ok(pair.result(start.elapsed().as_secs_f64() * 1e3))
}

pub fn idle_crowd(setup: &Setup<'_>) -> Result<(Figures, String)> {
    const COUNT: u64 = 10_000;
    let host = &setup.net.server;
    let end = |side| probe(host, &format!("crowd {side} {COUNT} 127.0.0.1:{PORT}"));
    let mut server = setup.server(end("listen")?).spawn()?;
    server.wait_for_port(PORT)?;
    let mut client = setup.client(end("connect")?).spawn()?;
    // The kernel may need longer than one wait allows.
    (0..4)
        .find_map(|_| client.wait_for_stdout("idle").ok())
        .context("the connections were not made")?;
    sleep(SETTLE);
    let by_kernel = host.counters()?.tcp_out_segs;
    ensure!(
        setup.variant == super::Variant::Kernel || by_kernel < COUNT * CROWD_EXCHANGES,
        "the kernel sent {by_kernel} segments"
    );
    let value = Usage::of(host)?.resident_kib * 1.024 / (2 * COUNT) as f64;
    Ok((
        Figures { value, tail: None },
        server.stderr() + &client.stderr(),
    ))
}

pub fn closed_crowd(setup: &Setup<'_>) -> Result<(Figures, String)> {
    let (net, address) = (&setup.net, setup.net.server.address(Family::V4, PORT));
    let end = |host, side| probe(host, &format!("burst {side} 10000 {address}"));
    let mut server = setup.server(end(&net.server, "listen")?).spawn()?;
    server.wait_for_port(PORT)?;
    let client = setup.client(end(&net.client, "connect")?).spawn()?;
    (0..8)
        .find_map(|_| server.wait_for_stdout("idle").ok())
        .context("the connections were not made")?;
    // Housekeeping looks less often while there are many sockets.
    sleep(5 * SETTLE);
    let value = Usage::of(&net.server)?.resident_kib / 1024.0;
    let log = server.stderr() + &client.stderr();
    Ok((Figures { value, tail: None }, log))
}

/// The growth of both hosts' memory after a first batch. A leaked descriptor fails the run.
pub fn cycles(setup: &Setup<'_>) -> Result<(Figures, String)> {
    let mut pair = Pair::start(setup)?;
    let mut usage_after = |batches: u32| {
        (0..batches).try_for_each(|_| pair.order(&format!("cycle {BATCH}")))?;
        sleep(SETTLE);
        let (client, server) = (Usage::of(&setup.net.client)?, Usage::of(&setup.net.server)?);
        anyhow::Ok((
            client.resident_kib + server.resident_kib,
            client.descriptors + server.descriptors,
        ))
    };
    let (before, after) = (usage_after(1)?, usage_after(setup.cycles.div_ceil(BATCH))?);
    ensure!(
        after.1 <= before.1,
        "descriptors grew from {} to {}",
        before.1,
        after.1
    );
    Ok(pair.result(after.0 - before.0))
}

pub fn ordinary(setup: &Setup<'_>) -> Result<(Figures, String)> {
    let output = setup.client(probe(&setup.net.client, "ordinary")?).run()?;
    let value = output.number_after("ns=")?;
    Ok((Figures { value, tail: None }, output.stderr))
}

/// Each pair is pinned to nothing, so there are more threads than cores.
pub fn crowded(setup: &Setup<'_>) -> Result<(Figures, String)> {
    let (host, path) = (&setup.net.server, setup.variant.paths()[0]);
    let addresses = (0..8).map(|pair| setup.endpoint(PORT + pair));
    let all = addresses.clone().collect::<Vec<_>>().join(" ");
    let start = |arguments: String| {
        let command = probe(host, &arguments)?.path(path);
        command.env("XLIO_INLINE_CONFIG", setup.settings).spawn()
    };
    let mut server = start(format!("echo {all}"))?;
    server.wait_for_stdout("ready")?;
    let ping = |address| start(format!("ping tcp {} {address}", setup.seconds));
    let (mut value, mut log) = (0.0, String::new());
    for client in addresses.map(ping).collect::<Result<Vec<_>>>()? {
        let output = client.wait()?.success()?;
        value += output.number_after("per_second=")? / 1e3;
        log += &output.stderr;
    }
    Ok((Figures { value, tail: None }, log + &server.stderr()))
}
