//! The library carries a flow only while the kernel would carry it unchanged.
//!
//! Each scenario runs on the kernel and on every back end, and expects the same of all. Its
//! *subject* is a Python program on the server's host, whose policy the scenario changes; the
//! client's host has none, and runs an echo server.

mod descriptors;
mod firewall;
mod icmp;
mod interfaces;
mod no_route;
mod programs;
mod routes;
mod rulesets;
mod stock;
mod stopped;
mod tracking;
mod ultra;

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xlio_tests::{
    CapabilitySet, Command, Family, Host, Network, Path, Process, require_root, wait_until,
};

use crate::{PORT, probe, start_echo};

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Kernel,
    Packet,
    /// `packet` without eBPF, where the kernel gets a copy of every frame.
    Copying,
    Workers,
    Xdp,
    /// The software adapter.
    Mlx5,
}

const WAYS: [Way; 6] = [
    Way::Kernel,
    Way::Packet,
    Way::Copying,
    Way::Workers,
    Way::Xdp,
    Way::Mlx5,
];

/// Runs a scenario in every way at once, since they spend most of their time waiting.
fn everywhere(scenario: impl Fn(&Rig) -> Result<()> + Sync) -> Result<()> {
    on(&WAYS, Family::V4, scenario)
}

fn on(ways: &[Way], family: Family, scenario: impl Fn(&Rig) -> Result<()> + Sync) -> Result<()> {
    let can_run = |way: &&Way| **way != Way::Xdp || require_root("xdp");
    let run = |way| scenario(&Rig::new(way, family)?).with_context(|| format!("on {way:?}"));
    std::thread::scope(|scope| {
        let threads: Vec<_> = (ways.iter().filter(can_run))
            .map(|&way| scope.spawn(move || run(way)))
            .collect();
        threads.into_iter().try_for_each(|it| it.join().unwrap())
    })
}

struct Rig {
    net: Network,
    way: Way,
    family: Family,
    _echo: Process,
}

impl Rig {
    fn new(way: Way, family: Family) -> Result<Self> {
        let net = match way {
            Way::Mlx5 => Network::builder().adapters().build()?,
            _ => Network::new()?,
        };
        let [first, second] = [PORT, PORT + 1].map(|port| net.client.address(family, port));
        let _echo = start_echo(probe(&net.client, format!("echo {first} {second}")))?;
        Ok(Self {
            net,
            way,
            family,
            _echo,
        })
    }

    fn host(&self) -> &Host {
        &self.net.server
    }

    fn peer(&self) -> SocketAddr {
        self.net.client.address(self.family, PORT)
    }

    /// Runs shell commands on the subject's host.
    fn sh(&self, script: impl AsRef<str>) -> Result<String> {
        sh(self.host(), script)
    }

    fn nft(&self, script: impl AsRef<str>) -> Result<String> {
        Ok(self
            .host()
            .command("nft")
            .arg(script.as_ref())
            .run()?
            .stdout)
    }

    /// Replaces the firewall with these rules for input and output.
    fn filter(&self, input: &str, output: &str) -> Result<()> {
        self.nft(format!(
            "flush ruleset
             table inet f {{
                 chain i {{
                     type filter hook input priority 0
                     meta l4proto ipv6-icmp accept
                     {input}
                 }}
                 chain o {{
                     type filter hook output priority 0
                     meta l4proto ipv6-icmp accept
                     {output}
                 }}
             }}"
        ))
        .map(drop)
    }

    /// A program on the subject's host, run in this rig's way.
    fn preloaded<'a>(&self, command: Command<'a>) -> Result<Command<'a>> {
        let command = command.env("XLIO_TRACELEVEL", "details");
        Ok(match self.way {
            Way::Kernel => command,
            Way::Packet => command.path(Path::Packet),
            Way::Copying => {
                (command.path(Path::Packet)).without(CapabilitySet::BPF | CapabilitySet::SYS_ADMIN)
            }
            Way::Workers => command.path(Path::Packet).env("XLIO_WORKER_THREADS", "1"),
            Way::Xdp => command.path(Path::Xdp),
            Way::Mlx5 => self.net.on_adapters(command, true)?,
        })
    }

    fn subject(&self) -> Result<Subject<'_>> {
        self.subject_with(|command| command)
    }

    fn subject_with(&self, change: impl Fn(Command<'_>) -> Command<'_>) -> Result<Subject<'_>> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(TIMEOUT))?;
        let python = (self.host().command("python3"))
            .args(["-S", "-c", include_str!("subject.py")])
            .words(format!("{} {PORT}", self.peer().ip()))
            .stdin(OwnedFd::from(theirs));
        Ok(Subject {
            rig: self,
            process: change(self.preloaded(python)?).spawn()?,
            line: BufReader::new(ours),
        })
    }

    /// The process ID of the subject's keeper.
    fn keeper(&self) -> Result<u32> {
        let is_keeper = |id: &u32| {
            std::fs::read(format!("/proc/{id}/comm")).is_ok_and(|it| it.starts_with(b"xlio-keeper"))
        };
        (self.host().processes().into_iter().find(is_keeper)).context("there is no keeper")
    }

    /// A kernel socket on the peer's host that sends to the subject's port `PORT`.
    fn sender(&self, port: u16) -> Result<UdpSocket> {
        let client = &self.net.client;
        let socket = client.enter(|| UdpSocket::bind(client.address(self.family, port)))?;
        socket.connect(self.host().address(self.family, PORT))?;
        Ok(socket)
    }

    /// TCP segments and UDP datagrams that the peer's kernel has been given.
    fn arrived_at_peer(&self) -> Result<u64> {
        let script = "awk '/^(Tcp|Udp):/ && $2 ~ /^[0-9]/ { n += /^Tcp/ ? $11 : $2 } END { print n }' /proc/net/snmp";
        Ok(sh(&self.net.client, script)?.trim().parse()?)
    }
}

fn sh(host: &Host, script: impl AsRef<str>) -> Result<String> {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH")?);
    let shell = host.command("sh").args(["-ec", script.as_ref()]);
    Ok(shell.env("PATH", path).run()?.stdout)
}

struct Subject<'a> {
    rig: &'a Rig,
    process: Process,
    line: BufReader<UnixStream>,
}

impl Subject<'_> {
    /// The value of a Python expression, or `None` after a statement.
    fn run(&mut self, code: impl AsRef<str>) -> Result<String> {
        self.start(code.as_ref())?;
        self.result().with_context(|| code.as_ref().to_owned())
    }

    fn start(&mut self, code: &str) -> Result<()> {
        Ok(writeln!(self.line.get_mut(), "{code}")?)
    }

    fn result(&mut self) -> Result<String> {
        let mut answer = String::new();
        let read = self.line.read_line(&mut answer);
        ensure!(matches!(read, Ok(1..)), "{read:?}\n{}", self.log());
        Ok(answer.trim_end().into())
    }

    fn log(&self) -> String {
        self.process.stderr()
    }

    /// Packets that the subject's kernel handled during `work`: sent, or received by UDP.
    fn by_kernel(&mut self, work: &mut impl FnMut(&mut Self) -> Result<()>) -> Result<u64> {
        let before = self.rig.host().counters()?;
        work(self)?;
        let during = self.rig.host().counters()? - before;
        Ok(during.by_kernel().max(during.udp_in_datagrams))
    }

    /// Repeats `work`, which moves at least 100 packets, until they bypass the kernel.
    fn bypasses_in(&mut self, mut work: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        let is_plain = self.rig.way == Way::Kernel;
        let result = wait_until("it is accelerated", || {
            Ok((self.by_kernel(&mut work)? < 10) != is_plain)
        });
        result.with_context(|| self.log())
    }

    /// The same for exchanges on the socket with this name.
    fn bypasses(&mut self, socket: &str) -> Result<()> {
        self.bypasses_in(|it| it.run(format!("exchange({socket})")).map(drop))
    }

    /// Waits until the socket's exchanges go through the kernel for this reason, and stay there.
    fn stays(&mut self, socket: &str, reason: &str) -> Result<()> {
        let mut work = |it: &mut Self| it.run(format!("exchange({socket})")).map(drop);
        let result = wait_until(reason, || {
            let is_explained = self.rig.way == Way::Kernel || self.log().contains(reason);
            Ok(self.by_kernel(&mut work)? >= 200 && is_explained)
        });
        result.with_context(|| self.log())?;
        ensure!(self.by_kernel(&mut work)? >= 200, "{}", self.log());
        Ok(())
    }

    /// Waits until `listen` keeps giving `expected`. At a change of path, a round's last datagram
    /// can overtake others, which the next round then hears.
    fn comes_to_hear(
        &mut self,
        expected: &str,
        mut listen: impl FnMut(&mut Self) -> Result<String>,
    ) -> Result<()> {
        let mut rounds = 0;
        let result = wait_until(expected, || {
            rounds = if listen(self)? == expected {
                rounds + 1
            } else {
                0
            };
            Ok(rounds == 5)
        });
        result.with_context(|| self.log())
    }

    /// Waits until the connection with this name gets no answer. One question is then outstanding.
    fn stalls(&mut self, socket: &str) -> Result<()> {
        // On a loaded machine an answer can also be late.
        let question = format!("is_answered({socket}, 1.5)");
        wait_until("nothing passes", || Ok(self.run(&question)? == "False"))
            .with_context(|| self.log())
    }
}
