//! A preloaded server on one end of a cable, and the kernel's evidence of what it did.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use xlio_tests::guest::{Cable, Driver};
use xlio_tests::{
    Command, Counters, Host, Network, NetworkBuilder, Path, Process, library, wait_until,
};

pub const PORT: u16 = 5201;

#[derive(Clone, Copy)]
pub struct Case {
    pub cable: Cable,
    pub path: Path,
}

/// How the kernel has attached an XDP program and its sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Xdp {
    Detached,
    Generic,
    Native,
    ZeroCopy,
}

pub struct Rig {
    pub net: Network,
    pub driver: Driver,
    pub path: Path,
    /// The interface to accelerate.
    pub interface: &'static str,
    /// What the server should get. The best that the driver has, unless a scenario knows better.
    pub xdp: Xdp,
    /// Whether the server opens its ring in the background, as it does by default.
    pub opens_in_background: bool,
    /// The server's carrier losses that are accounted for.
    losses: u32,
}

/// As many queues as a driver chooses for the guest's two CPUs.
pub fn usual() -> NetworkBuilder {
    Network::builder().queues(2)
}

pub fn ip(host: &Host, words: &str) -> Result<String> {
    Ok(host.command("ip").words(words).run()?.stdout)
}

impl Rig {
    pub fn new(Case { cable, path }: Case, shape: NetworkBuilder) -> Result<Self> {
        let mut rig = Self {
            net: shape.build_on(cable)?,
            driver: cable.driver,
            path,
            interface: "eth0",
            xdp: match (path, cable.driver) {
                (Path::Xdp, Driver::E1000e) => Xdp::Generic,
                (Path::Xdp, _) => Xdp::ZeroCopy,
                _ => Xdp::Detached,
            },
            opens_in_background: false,
            losses: 0,
        };
        rig.new_carrier_losses()?;
        Ok(rig)
    }

    /// Has the server get no better than this.
    pub fn limit_xdp(&mut self, best: Xdp) {
        if self.xdp == Xdp::ZeroCopy {
            self.xdp = best;
        }
    }

    pub fn xlio(&self, words: &str) -> Command<'_> {
        self.net
            .server
            .command(env!("CARGO_BIN_EXE_xlio"))
            .words(words)
    }

    /// `xlio run` up to the program. For `packet` it names no back end, as the README does.
    pub fn run(&self) -> Result<Command<'_>> {
        let suffix = if self.path == Path::Xdp { ":xdp" } else { "" };
        let options = format!(
            "--set log.level=debug --set always_adopt={},max_per_interface=1,check_inline_calls=false -i {}{suffix} --",
            !self.opens_in_background, self.interface
        );
        Ok(self.xlio("run --library").arg(library()?).words(options))
    }

    /// Runs this program with these arguments, until it is ready.
    pub fn serve(&self, words: &str) -> Result<Process> {
        let mut server = self
            .run()?
            .arg(std::env::current_exe()?)
            .words(words)
            .spawn()?;
        server.wait_for_stdout("ready")?;
        Ok(server)
    }

    pub fn echo(&self, addresses: &[SocketAddr]) -> Result<Process> {
        let addresses: Vec<_> = addresses.iter().map(ToString::to_string).collect();
        self.serve(&format!("probe echo {}", addresses.join(" ")))
    }

    /// A number under the server's `/sys/class/net/eth0`.
    pub fn statistic(&self, file: &str) -> Result<u64> {
        let read = self.net.server.command("cat");
        Ok(read
            .arg(format!("/sys/class/net/eth0/{file}"))
            .run()?
            .stdout
            .trim()
            .parse()?)
    }

    /// How often the server's adapter has lost its carrier since the last call.
    pub fn new_carrier_losses(&mut self) -> Result<u32> {
        let all = self.statistic("carrier_down_count")? as u32;
        Ok(all - std::mem::replace(&mut self.losses, all))
    }

    /// The carrier losses that attaching or detaching the program costs.
    pub fn resets(&self) -> u32 {
        (self.driver == Driver::Igb && matches!(self.xdp, Xdp::Native | Xdp::ZeroCopy)).into()
    }

    pub fn expect_carrier_losses(&mut self, expected: u32) -> Result<()> {
        let losses = self.new_carrier_losses()?;
        // The emulated igb rarely loses its carrier twice over one reset. Detaching and attaching
        // again would add two losses, and so still fails.
        let may_count_twice = self.driver == Driver::Igb && expected > 0;
        ensure!(
            losses == expected || may_count_twice && losses == expected + 1,
            "the link went down {losses} times, not {expected}"
        );
        Ok(())
    }

    pub fn attached(&self) -> Result<Xdp> {
        let link = ip(&self.net.server, &format!("link show {}", self.interface))?;
        let sockets = || {
            Ok::<_, anyhow::Error>(
                self.net
                    .server
                    .command("ss")
                    .words("--xdp -ae")
                    .run()?
                    .stdout,
            )
        };
        Ok(
            match link.split_whitespace().find(|word| word.starts_with("xdp")) {
                None => Xdp::Detached,
                Some("xdpgeneric") => Xdp::Generic,
                Some(_) if sockets()?.contains("zc:1") => Xdp::ZeroCopy,
                Some(_) => Xdp::Native,
            },
        )
    }

    /// What the server's kernel handled during `traffic`, and how many packets the client sent.
    pub fn count(&self, traffic: impl FnOnce() -> Result<()>) -> Result<(Counters, u64)> {
        let (server, client) = (&self.net.server, &self.net.client);
        let before = (server.counters()?, client.counters()?);
        traffic()?;
        Ok((
            server.counters()? - before.0,
            (client.counters()? - before.1).by_kernel(),
        ))
    }

    /// Repeats `traffic` until the server's kernel has no part in it.
    pub fn accelerate(
        &self,
        server: &Process,
        mut traffic: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let bypasses = || {
            let (kernel, sent) = self.count(&mut traffic)?;
            Ok(sent > 0 && kernel.by_kernel() + kernel.udp_in_datagrams == 0)
        };
        wait_until("the traffic bypasses the kernel", bypasses).with_context(|| server.stderr())
    }

    /// Fails unless the server's kernel handles under a twentieth of `traffic`.
    pub fn prove(&self, server: &Process, traffic: impl FnOnce() -> Result<()>) -> Result<()> {
        let (kernel, sent) = self.count(traffic).with_context(|| server.stderr())?;
        let share = kernel.by_kernel().max(kernel.udp_in_datagrams);
        ensure!(
            sent >= 100 && share * 20 < sent,
            "of {sent} packets: {kernel:?}\n{}",
            server.stderr()
        );
        Ok(())
    }

    /// The server is on the right back end in the right mode, has had nothing to warn of, and its
    /// link has gone down for the attach and so many `other` times.
    pub fn check(&mut self, server: &Process, other: u32) -> Result<()> {
        let (log, attached) = (server.stderr(), self.attached()?);
        let path = format!("path={} interface={}", self.path, self.interface);
        ensure!(
            log.contains(&path) && !log.contains("warning"),
            "expected {path}:\n{log}"
        );
        ensure!(
            attached == self.xdp,
            "{attached:?}, not {:?}:\n{log}",
            self.xdp
        );
        self.expect_carrier_losses(self.resets() + other)
            .context(log)
    }
}
