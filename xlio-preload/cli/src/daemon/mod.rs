//! `xlio daemon`: introduces the two ends of a connection to each other, and watches the host's
//! policy for them.
//!
//! Each [`client`] process has a thread, which runs in that process's network [`namespace`]. So a
//! client that floods or stalls holds up only itself. The threads meet in the table of [`flows`].
//! `xlio_local::daemon` has the messages and the client's side.

mod accounts;
mod client;
mod directory;
mod flows;
mod namespace;
mod tenant;

use std::fs::File;
use std::path::PathBuf;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::net::SocketFlags;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::CapabilitySet;
use xlio_host::Routes;
use xlio_host::policy::Changes;
use xlio_host::sync::lock;

/// How often the policy is read. With a program's own half second, a change takes under a second.
const REVIEW_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Options {
    /// The directory to listen in [default: the setting core.daemon.dir]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// Print whose quota each process uses, and each connection that is paired, refused or returned to the kernel
    #[arg(short, long)]
    verbose: bool,
}

struct Daemon {
    /// The daemon's own network namespace, which lies between the containers.
    home: namespace::Identity,
    home_routes: Mutex<Routes>,
    namespaces: namespace::Namespaces,
    accounts: accounts::Accounts,
    flows: Mutex<flows::Flows>,
}

pub fn run(options: &Options) -> Result<()> {
    let directory = match &options.dir {
        Some(directory) => directory.clone(),
        None => xlio_config::load()?.settings.core.daemon.dir.into(),
    };
    check_capabilities()?;
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    setrlimit(Resource::Nofile, Rlimit { current, maximum })?;
    let daemon: &Daemon = Box::leak(Box::new(Daemon {
        home: namespace::Identity::of(&File::open("/proc/thread-self/ns/net")?)?,
        home_routes: Mutex::new(Routes::open()?),
        namespaces: Default::default(),
        accounts: Default::default(),
        flows: Mutex::new(flows::Flows::new(options.verbose)),
    }));
    let mut changes = Changes::open().context("cannot read the host's policy")?;
    let (listener, _lock) = directory::listen(&directory)?;
    eprintln!("xlio: the daemon listens in {}", directory.display());
    thread::spawn(move || {
        loop {
            thread::sleep(REVIEW_INTERVAL);
            if changes.poll() {
                lock(&daemon.flows).recall(None);
            }
        }
    });
    loop {
        let served = rustix::net::accept_with(&listener, SocketFlags::CLOEXEC)
            .map_err(Into::into)
            .and_then(|socket| thread::Builder::new().spawn(|| client::serve(daemon, socket)));
        if let Err(error) = served {
            eprintln!("xlio: warning: cannot take another client: {error}");
            thread::sleep(Duration::from_secs(1));
        }
    }
}

fn check_capabilities() -> Result<()> {
    let needed = CapabilitySet::NET_ADMIN
        | CapabilitySet::NET_RAW
        | CapabilitySet::SYS_ADMIN
        | CapabilitySet::SYS_PTRACE;
    let missing = needed - rustix::thread::capabilities(None)?.effective;
    let names = missing.iter_names().map(|(name, _)| format!("CAP_{name}"));
    ensure!(
        missing.is_empty(),
        "the daemon lacks {}, with which it looks into other processes' namespaces; run it as root",
        Vec::from_iter(names).join(", ")
    );
    Ok(())
}
