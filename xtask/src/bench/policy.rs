//! What obeying the host's policy costs, and how soon a new rule takes effect.

use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use xlio_host::policy::{Admission, Carrier, Direction, Release, Request};
use xlio_host::{RouteKey, Routes, Shadow};
use xlio_ring::Transport;
use xlio_tests::{Family, Host, Network};

use super::Variant;
use super::setup::{Figures, PORT, Setup};
use crate::{probe, table};

/// It has no counterpart in the kernel, so it stands outside the rounds and variants.
pub const ADMISSION: &str = "admission";
const FLOWS: u32 = 1000;

fn nft(host: &Host, script: &str) -> Result<()> {
    std::fs::write(host.dir().join("rules"), script)?;
    host.command("nft").words("-f rules").run().map(drop)
}

/// A stateful firewall like a distribution's, with `bans` rules for single addresses in front.
fn firewall(host: &Host, bans: u32) -> Result<()> {
    let ban = |n: u32| format!("ip saddr 198.19.{}.{} drop\n", n >> 8, n & 255);
    let bans: String = (0..bans).map(ban).collect();
    nft(
        host,
        &format!(
            "flush ruleset
             table inet f {{
                 chain input {{
                     type filter hook input priority 0; policy drop
                     {bans}
                     ct state established,related accept
                     ct state invalid drop
                     meta l4proto ipv6-icmp accept
                     th dport {PORT} accept
                     limit rate 3/minute log
                 }}
             }}"
        ),
    )
}

fn change(host: &Host) -> Result<()> {
    nft(
        host,
        "insert rule inet f input ip saddr 198.19.255.255 drop",
    )
}

/// Runs a workload with a firewall on both hosts that changes every second.
pub fn behind_firewalls(
    setup: &Setup<'_>,
    run: fn(&Setup<'_>) -> Result<(Figures, String)>,
) -> Result<(Figures, String)> {
    let hosts = [&setup.net.client, &setup.net.server];
    hosts.iter().try_for_each(|host| firewall(host, 0))?;
    let (running, ended) = channel::<()>();
    std::thread::scope(|scope| {
        let changes = scope.spawn(move || {
            while ended.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
                hosts.into_iter().try_for_each(change)?;
            }
            anyhow::Ok(())
        });
        let result = run(setup);
        drop(running);
        changes
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        result
    })
}

/// From a rule that drops everything at the server until the last answer that a client gets.
pub fn new_rule(setup: &Setup<'_>) -> Result<(Figures, String)> {
    let (net, address) = (&setup.net, setup.net.server.address(Family::V4, PORT));
    let mut server = setup
        .server(probe(&net.server, &format!("echo {address}"))?)
        .spawn()?;
    server.wait_for_stdout("ready")?;
    let mut stream = net.client.enter(|| TcpStream::connect(address))?;
    let mut exchange = |timeout| {
        stream.set_read_timeout(Some(timeout))?;
        stream.write_all(&[0; 64])?;
        stream.read_exact(&mut [0; 64])
    };
    (0..2000).try_for_each(|_| exchange(Duration::from_secs(5)))?;
    let bypassed = net.server.counters()?.bypassed();
    ensure!(
        bypassed != (setup.variant == Variant::Kernel),
        "the server took another path"
    );
    // The rule must not always come at the same point between two reviews.
    let nanos = std::time::UNIX_EPOCH.elapsed()?.subsec_nanos();
    std::thread::sleep(Duration::from_millis((nanos % 500).into()));
    nft(
        &net.server,
        "table ip f { chain i { type filter hook input priority 0; policy drop; }; }",
    )?;
    let (start, mut last) = (Instant::now(), Duration::ZERO);
    while exchange(Duration::from_secs(1)).is_ok() {
        last = start.elapsed();
        ensure!(last < Duration::from_secs(10), "the rule had no effect");
    }
    let value = last.as_secs_f64() * 1e3;
    Ok((Figures { value, tail: None }, server.stderr()))
}

/// Times admission itself, under firewalls of three sizes.
pub fn admission() -> Result<Value> {
    let heading = [
        "firewall",
        "admit and release",
        "judge again",
        "review with no change",
    ];
    let mut rows = vec![heading.map(str::to_owned).to_vec()];
    let mut results = json!({});
    for (name, bans) in [
        ("none", None),
        ("stateful", Some(0)),
        ("1,000 rules", Some(1000)),
    ] {
        let net = Network::new()?;
        bans.map_or(Ok(()), |bans| firewall(&net.server, bans))?;
        let [admit, judge, review] = net.server.enter(|| measure(&net))?;
        results[name] = json!({"admit_us": admit, "judge_again_us": judge, "review_us": review});
        let figures = [admit, judge, review].map(|micros| format!("{micros:.1}"));
        rows.push([&[name.to_owned()][..], &figures].concat());
    }
    println!("\nAdmission in µs: for each flow, for each flow after a change, and twice a second");
    table::print(&rows);
    Ok(results)
}

fn measure(net: &Network) -> Result<[f64; 3]> {
    let (local, remote) = (
        net.server.address(Family::V4, PORT),
        net.client.address(Family::V4, PORT),
    );
    let (ours, theirs) = (
        UdpSocket::bind(local)?,
        net.client.enter(|| UdpSocket::bind(remote))?,
    );
    ours.send_to(b"", remote)
        .and_then(|_| theirs.recv(&mut []))?;
    theirs
        .send_to(b"", local)
        .and_then(|_| ours.recv(&mut []))?;
    let interface = Routes::open()?.link(&Host::interface(0))?.index;
    let key = RouteKey::new(Transport::Udp, local, remote);
    let request = Request::new(
        Shadow(ours.as_fd()),
        key,
        interface,
        Direction::Both,
        Carrier::Ring,
    );
    let micros =
        |start: Instant, count: u32| start.elapsed().as_secs_f64() * 1e6 / f64::from(count);
    let mut admission = Admission::open()?;
    (0..FLOWS).try_for_each(|ticket| admission.admit(ticket.into(), &request))?;

    let start = Instant::now();
    for _ in 0..FLOWS {
        admission.admit(FLOWS.into(), &request)?;
        admission.release(FLOWS.into(), Release::Returned);
    }
    let admit = micros(start, FLOWS);

    // Any table starts a new generation.
    nft(&net.server, "table ip unused {}")?;
    let start = Instant::now();
    while admission.review().is_unfinished {}
    let judge = micros(start, FLOWS);

    // It polls only if the last poll is some time ago.
    std::thread::sleep(Duration::from_millis(200));
    let start = Instant::now();
    let review = admission.review();
    ensure!(review.refused.is_empty(), "{review:?}");
    Ok([admit, judge, micros(start, 1)])
}
