//! Runs a scenario on each back end and family, with either or both of its ends preloaded.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Result, ensure};
use xlio_tests::{Command, Family, Host, Network, Path};

#[derive(Clone, Copy, PartialEq)]
pub enum Preloaded {
    Client,
    Server,
    Both,
}

pub struct Case {
    pub net: Network,
    pub family: Family,
    client: Path,
    pub server: Path,
}

impl Case {
    pub fn run(
        scenario: fn(&Self) -> Result<()>,
        path: Path,
        family: Family,
        preloaded: Preloaded,
    ) -> Result<()> {
        if !path.is_testable() {
            return Ok(());
        }
        let case = Self::on(Network::new()?, path, family, preloaded);
        // Servers that give up root have to be able to write it.
        File::create(case.net.server.dir().join(LOG))?
            .set_permissions(Permissions::from_mode(0o666))?;
        scenario(&case)
    }

    pub fn on(net: Network, path: Path, family: Family, preloaded: Preloaded) -> Self {
        let unless = |only| {
            if preloaded == only {
                Path::Kernel
            } else {
                path
            }
        };
        Self {
            net,
            family,
            client: unless(Preloaded::Server),
            server: unless(Preloaded::Client),
        }
    }

    pub fn client<'a>(&self, command: Command<'a>) -> Command<'a> {
        logged(command.path(self.client))
    }

    pub fn server<'a>(&self, command: Command<'a>) -> Command<'a> {
        logged(command.path(self.server))
    }

    pub fn address(&self) -> std::net::SocketAddr {
        self.net.server.address(self.family, crate::PORT)
    }

    pub fn server_log(&self) -> String {
        log(&self.net.server)
    }

    pub fn server_logged_its_path(&self) -> Result<()> {
        let log = self.server_log();
        ensure!(
            log.contains(&format!("path={}", self.server)),
            "expected path={}:\n{log}",
            self.server
        );
        Ok(())
    }

    /// Fails unless each end's traffic so far took that end's path.
    pub fn prove(&self) -> Result<()> {
        self.prove_but_for(20)
    }

    /// The same, where the kernel may have one part in `parts`.
    pub fn prove_but_for(&self, parts: u64) -> Result<()> {
        prove_but_for(&self.net.client, self.client, parts)?;
        prove_but_for(&self.net.server, self.server, parts)
    }
}

const LOG: &str = "xlio.log";

fn log(host: &Host) -> String {
    std::fs::read_to_string(host.dir().join(LOG)).unwrap_or_default()
}

pub fn logged(command: Command<'_>) -> Command<'_> {
    command
        .env("XLIO_TRACELEVEL", "details")
        .env("XLIO_LOG_FILE", LOG)
}

/// The counters show that the kernel was bypassed, and the log tells the back ends apart.
pub fn prove(host: &Host, path: Path) -> Result<()> {
    prove_but_for(host, path, 20)
}

fn prove_but_for(host: &Host, path: Path, parts: u64) -> Result<()> {
    let sent = host.counters()?;
    let log = log(host);
    ensure!(
        sent.kernel_had_under(parts) == (path != Path::Kernel),
        "expected the {path} path: {sent:?}\n{log}"
    );
    for backend in [Path::Packet, Path::Xdp] {
        ensure!(
            log.contains(&format!("path={backend}")) == (backend == path),
            "expected path={path}:\n{log}"
        );
    }
    Ok(())
}

/// Makes tests named like `scenario::xdp::v6::server`.
macro_rules! matrix {
    ($($scenario:ident: $families:tt;)+) => {$(
        mod $scenario {
            use super::$scenario as scenario;
            matrix!(@backend packet Packet $families);
            matrix!(@backend xdp Xdp $families);
        }
    )+};
    (@backend $name:ident $path:ident [$($family_name:ident $family:ident),+]) => {
        mod $name {$(
            mod $family_name {
                matrix!(@test client $path $family Client);
                matrix!(@test server $path $family Server);
                matrix!(@test both $path $family Both);
            }
        )+}
    };
    (@test $name:ident $path:ident $family:ident $preloaded:ident) => {
        #[test]
        fn $name() -> anyhow::Result<()> {
            use $crate::matrix::{Case, Preloaded};
            Case::run(super::super::scenario, xlio_tests::Path::$path, xlio_tests::Family::$family, Preloaded::$preloaded)
        }
    };
}

/// Makes tests named like `scenario::xdp`, with an IPv4 kernel client.
macro_rules! servers {
    ($($scenario:ident)+) => {$(
        mod $scenario {
            servers!(@test $scenario packet Packet);
            servers!(@test $scenario xdp Xdp);
        }
    )+};
    (@test $scenario:ident $name:ident $path:ident) => {
        #[test]
        fn $name() -> anyhow::Result<()> {
            use $crate::matrix::{Case, Preloaded};
            Case::run(super::$scenario, xlio_tests::Path::$path, xlio_tests::Family::V4, Preloaded::Server)
        }
    };
}
