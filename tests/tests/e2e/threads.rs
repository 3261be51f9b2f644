//! A ring, or on one host a poll set, for each busy thread.

use std::io::{PipeWriter, Write};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use xlio_tests::{Command, Family, Network, Path, Process, Signal, wait_until};

use crate::{PORT, probe, start_echo};

/// The local ports of the connections in `threads.py`.
const FIRST: u16 = 7001;
const SECOND: u16 = 7002;
const POOLED: u16 = 7003;
const LATER: u16 = 7004;
const IDLE: u16 = 7005;

/// `threads.py` on the server's host, which may have adapters, and its peer on the client's.
struct Program {
    process: Process,
    input: PipeWriter,
    steps: u32,
    echo: Process,
    net: Network,
}

impl Program {
    /// On `packet`, with no regard to the number of processors.
    fn start(waits: &str, settings: &str) -> Result<Self> {
        Self::on(Network::new()?, waits, |_, python| {
            let python = python.path(Path::Packet).always_adopting(false);
            Ok(python.env(
                "XLIO_INLINE_CONFIG",
                format!("max_per_interface=4; {settings}"),
            ))
        })
    }

    fn on(
        net: Network,
        waits: &str,
        preload: impl for<'a> FnOnce(&Network, Command<'a>) -> Result<Command<'a>>,
    ) -> Result<Self> {
        let address = net.client.address(Family::V4, PORT);
        let server = if waits.contains("udp") {
            "echo"
        } else {
            "threads echo"
        };
        let echo = start_echo(probe(&net.client, format!("{server} {address}")))?;
        Self::with_peer(net, echo, address, waits, preload)
    }

    /// With its peer on its own host.
    fn on_one_host(waits: &str) -> Result<Self> {
        let net = Network::new()?;
        let address = net.server.address(Family::V4, PORT);
        let echo = probe(&net.server, format!("threads echo {address}")).path(Path::Local);
        let echo = start_echo(echo)?;
        Self::with_peer(net, echo, address, waits, |_, python| {
            Ok((python.path(Path::Local)).env("XLIO_RING_LIMIT_PER_INTERFACE", "4"))
        })
    }

    fn with_peer(
        net: Network,
        echo: Process,
        address: SocketAddr,
        waits: &str,
        preload: impl for<'a> FnOnce(&Network, Command<'a>) -> Result<Command<'a>>,
    ) -> Result<Self> {
        let (output, input) = std::io::pipe()?;
        let python = (net.server.command("python3"))
            .args(["-I", "-S", "-c", include_str!("threads.py"), waits])
            .words(format!("{} {PORT}", address.ip()))
            .env("XLIO_TRACELEVEL", "details");
        Ok(Self {
            process: preload(&net, python.stdin(output))?.spawn()?,
            input,
            steps: 0,
            echo,
            net,
        })
    }

    fn run(&mut self, code: &str) -> Result<()> {
        writeln!(self.input, "{code}")?;
        self.steps += 1;
        (self.process).wait_for_stdout(&format!("<{}>", self.steps - 1))
    }

    /// Waits until the log says this of the connections' present rings or poll sets. `None` is the kernel.
    fn wait_for<const N: usize>(
        &mut self,
        ports: [u16; N],
        holds: impl Fn([Option<u32>; N]) -> bool,
    ) -> Result<[Option<u32>; N]> {
        let mut rings = [None; N];
        self.process
            .wait_for("its connections have moved", |process| {
                let log = process.stderr();
                rings = ports.map(|port| {
                    let line = lines_of(&log, port).last()?;
                    let ring = (line.split_once(" ring=")).or(line.split_once(" poll_set="));
                    let ring = ring.map_or("0", |(_, ring)| ring);
                    ring.parse().ok().filter(|_| !line.contains("path=kernel"))
                });
                holds(rings)
            })?;
        Ok(rings)
    }

    /// Waits until the two threads have a ring each, and proves that those carry their traffic.
    fn wait_for_two_rings(&mut self) -> Result<[Option<u32>; 2]> {
        let are_apart = |[a, b]: [Option<u32>; 2]| a.is_some() && b.is_some() && a != b;
        wait_until("the threads have a ring each", || {
            self.wait_for([FIRST, SECOND], are_apart)?;
            let before = self.net.server.counters()?;
            self.run("talk(first, second)")?;
            Ok((self.net.server.counters()? - before).by_kernel() == 0)
        })?;
        self.wait_for([FIRST, SECOND], are_apart)
    }

    fn moves(&self, port: u16) -> usize {
        let log = self.process.stderr();
        (lines_of(&log, port).filter(|line| line.contains("the thread that uses it"))).count()
    }

    /// The frames that each ring has received, as `xlio stats` gets them.
    fn frames(&self) -> Result<Vec<u64>> {
        let mut reader = xlio_stats::Reader::open(self.process.id())?;
        reader.ask(&Default::default())?;
        let records = (reader.answer(Duration::from_secs(60))?).context("no answer")?;
        Ok(records
            .iter()
            .filter_map(|it| it.count("rx_frames"))
            .collect())
    }
}

fn lines_of(log: &str, port: u16) -> impl Iterator<Item = &str> {
    let whole = log
        .split_inclusive('\n')
        .filter_map(|line| line.strip_suffix('\n'));
    whole.filter(move |line| line.contains(&format!(":{port} remote=")))
}

#[test]
fn busy_threads_get_a_ring_each_until_they_end_and_a_pool_stays_put() -> Result<()> {
    let mut program = Program::start("blocking", "")?;
    program.wait_for([POOLED], |rings| rings == [Some(0)])?;
    program.wait_for_two_rings()?;
    let frames = program.frames()?;
    assert!(
        frames.len() >= 2 && frames.iter().filter(|&&count| count >= 50).count() >= 2,
        "{frames:?}"
    );
    assert_eq!(program.moves(POOLED), 0);
    program.run("of_a.clear()|of_b.clear()|a.join()|b.join()|for s in first, second: s.close()")?;
    wait_until("one ring is left", || Ok(program.frames()?.len() == 1))?;
    program.run("talk(pooled)")
}

#[test]
fn connections_follow_an_epoll_set_and_a_child_can_have_them() -> Result<()> {
    let mut program = Program::start("epoll", "")?;
    let [of_a, _] = program.wait_for_two_rings()?;
    program.run(&format!("later = connect({LATER})|of_b.append(later)"))?;
    program.wait_for([SECOND, LATER], |[second, later]| {
        later.is_some() && later == second
    })?;
    program.run("of_b.remove(later)|settle()|of_a.append(later)")?;
    program.wait_for([FIRST, LATER], |[first, later]| {
        later.is_some() && later == first
    })?;
    assert!(program.moves(LATER) > 0);

    // An idle connection on the first ring would have another ring's thread poll that too.
    program.run(&format!(
        "s = connect({IDLE})|idle.append(s)|for _ in range(10): exchange(s)"
    ))?;
    program.wait_for([IDLE], |rings| rings == [Some(0)])?;
    program.run(if of_a == Some(0) {
        "of_b.append(s)"
    } else {
        "of_a.append(s)"
    })?;
    program.wait_for([IDLE], |rings| rings == [None])?;

    program.run("of_a.clear()|of_b.clear()|a.join()|b.join()")?;
    program.run("if os.fork() == 0: exchange(first); exchange(second); os._exit(0)|assert os.wait()[1] == 0")
}

#[test]
fn udp_sockets_follow_their_threads_and_lose_nothing() -> Result<()> {
    let programs = ["udp", "udp with epoll"].map(|waits| Program::start(waits, ""));
    for program in programs {
        let mut program = program?;
        program.wait_for_two_rings()?;
        let frames = program.frames()?;
        assert!(
            frames.iter().filter(|&&count| count >= 50).count() >= 2,
            "{frames:?}"
        );
        assert_eq!(program.moves(POOLED), 0);
    }
    Ok(())
}

#[test]
fn busy_threads_get_a_poll_set_each_and_are_still_woken() -> Result<()> {
    for waits in ["blocking", "epoll"] {
        let mut program = Program::on_one_host(waits)?;
        program.wait_for_two_rings()?;
        // While the peer is stopped, every thread falls asleep.
        for _ in 0..3 {
            program.echo.signal(Signal::STOP)?;
            program.run("time.sleep(0.02)")?;
            program.echo.signal(Signal::CONT)?;
            program.run("talk(first, second, pooled)")?;
        }
        // Another thread than its own is woken for it too.
        program.run("of_a.clear()|a.join()|of_b.append(first)")?;
        program.run("talk(first, second)")?;
    }
    Ok(())
}

#[test]
fn the_policy_and_the_keeper_reach_every_ring() -> Result<()> {
    let mut program = Program::start("blocking", "")?;
    program.wait_for_two_rings()?;
    let tc = |program: &Program, words| program.net.server.command("tc").words(words).run();
    tc(
        &program,
        "qdisc add dev veth0 root tbf rate 1gbit burst 1mb latency 1s",
    )?;
    program.wait_for([FIRST, SECOND], |rings| rings == [None; 2])?;
    tc(&program, "qdisc del dev veth0 root")?;
    program.wait_for_two_rings()?;
    program.process.signal(Signal::KILL)?;
    wait_until("the peer has seen every connection end", || {
        let open = program
            .net
            .client
            .command("ss")
            .words("-Htn state established");
        Ok(open.run()?.stdout.is_empty())
    })
}

#[test]
fn each_thread_gets_its_own_queues_on_an_adapter() -> Result<()> {
    let mut program = Program::on(crate::mlx5::network()?, "epoll", |net, python| {
        let python = net.on_adapters(python, true)?.always_adopting(false);
        Ok(python.env("XLIO_RING_LIMIT_PER_INTERFACE", "4"))
    })?;
    program.wait_for_two_rings()?;
    let log = program.process.stderr();
    assert!(
        log.contains("path=mlx5 interface=veth0 ring=") && !log.contains("path=packet"),
        "{log}"
    );
    Ok(())
}

#[test]
fn further_threads_get_packet_rings_beside_the_xdp_one() -> Result<()> {
    if !Path::Xdp.is_testable() {
        return Ok(());
    }
    let mut program = Program::on(Network::new()?, "epoll", |_, python| {
        let python = python.path(Path::Xdp).always_adopting(false);
        Ok(python.env("XLIO_RING_LIMIT_PER_INTERFACE", "4"))
    })?;
    program.wait_for_two_rings()?;
    let log = program.process.stderr();
    assert!(
        log.contains("path=xdp interface=veth0\n")
            && log.contains("path=packet interface=veth0 ring=")
            && !log.contains("warning"),
        "{log}"
    );
    Ok(())
}

/// A program with the default settings shows how long a move takes.
#[test]
fn settings_keep_threads_on_one_ring() -> Result<()> {
    let start = |settings| {
        let mut program = Program::start("blocking", settings)?;
        program.wait_for([FIRST, SECOND], |rings| rings == [Some(0); 2])?;
        anyhow::Ok(program)
    };
    let programs = [
        start("rx.allocation_logic=per_interface")?,
        start("rx.migration_ratio=-1")?,
    ];
    Program::start("blocking", "")?.wait_for_two_rings()?;
    for program in programs {
        assert_eq!(
            (
                program.frames()?.len(),
                program.moves(FIRST) + program.moves(SECOND)
            ),
            (1, 0)
        );
    }
    Ok(())
}

#[test]
fn a_transmit_setting_counts_where_the_receive_setting_has_its_default() -> Result<()> {
    for (settings, expected) in [
        ("", (0, Some(100))),
        ("max_per_interface=3; tx.migration_ratio=7", (3, Some(7))),
        (
            "tx.allocation_logic=per_ip_address; tx.migration_ratio=-1",
            (1, None),
        ),
        (
            "tx.allocation_logic=per_interface; rx.allocation_logic=per_core",
            (0, Some(100)),
        ),
        ("tx.migration_ratio=-1; rx.migration_ratio=5", (0, Some(5))),
    ] {
        let loaded = xlio_config::load_from([("XLIO_INLINE_CONFIG", settings)])?;
        let options = xlio_socket::Options::from(&loaded.settings);
        assert_eq!(
            (options.max_engines, options.migration_calls),
            expected,
            "{settings}"
        );
    }
    Ok(())
}
