//! Runs each case in two processes, which keep step over a socket of their own.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use xlio_fabric::*;
use xlio_tests::{Host, Network, guest};

const RANK: &str = "FABRIC_TEST_RANK";
pub const TIMEOUT: Duration = Duration::from_secs(60);

pub type Case = fn(&mut Side) -> Result<()>;

pub enum Setup {
    Here,
    OneHost(Host),
    TwoHosts(Network),
}

/// The last byte of the address of the client, or of the server.
pub fn host_number(rank: usize) -> usize {
    rank + 1
}

/// Runs the suite by running the calling test twice more.
pub fn in_two_processes(
    setup: impl FnOnce() -> Result<Setup>,
    query: impl Fn(usize) -> (Query, bool),
    check: impl FnOnce([&Host; 2]) -> Result<()>,
) -> Result<()> {
    if let Some(rank) = Side::rank() {
        return play(rank, query(rank), query(1 - rank).1);
    }
    let setup = setup()?;
    let hosts = match &setup {
        Setup::Here => None,
        Setup::OneHost(host) => Some([host; 2]),
        Setup::TwoHosts(net) => Some([&net.client, &net.server]),
    };
    let mut children = Vec::new();
    for (rank, line) in <[UnixStream; 2]>::from(UnixStream::pair()?)
        .into_iter()
        .enumerate()
    {
        let mut command = Command::new(env::current_exe()?);
        command.args([
            "--exact",
            thread::current().name().context("no test")?,
            "--nocapture",
        ]);
        command
            .env(RANK, rank.to_string())
            .stdin(OwnedFd::from(line));
        command
            .stdout(std::process::Stdio::piped())
            .stderr(std::process::Stdio::piped());
        children.push(match hosts {
            Some(hosts) => hosts[rank].enter(|| command.spawn())?,
            None => command.spawn()?,
        });
    }
    let killed = format!("{}:", children[1].id());
    let outputs: Vec<_> = children
        .into_iter()
        .map(|child| child.wait_with_output())
        .collect::<std::io::Result<_>>()?;
    // libfabric's `shm` names a file after its process, and a killed one leaves it behind.
    for entry in std::fs::read_dir("/dev/shm")?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(&killed) {
            std::fs::remove_file(entry.path())?;
        }
    }
    let log: String = outputs
        .iter()
        .map(|output| {
            format!(
                "{}:\n{}",
                output.status,
                String::from_utf8_lossy(&output.stderr)
            )
        })
        .collect();
    eprintln!("{log}");
    // The second process ends by killing itself.
    ensure!(
        outputs[0].status.success() && log.matches("all cases passed").count() == 2,
        "a case failed"
    );
    hosts.map_or(Ok(()), check)
}

fn play(
    rank: usize,
    (query, is_accelerated): (Query, bool),
    is_other_accelerated: bool,
) -> Result<()> {
    let interface = interfaces(&query)?
        .into_iter()
        .next()
        .context("no such interface")?;
    let line = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let mut options = Options::default();
    if is_accelerated {
        options.interfaces = format!("{}:packet", Host::interface(0));
    }
    options.always_adopt = true;
    options.traffic_class = Some(104);
    let open = |leads, options: &Options| {
        Side::open(&interface, options.clone(), leads, line.try_clone()?)
    };
    // Only between hosts do the two directions differ.
    for leader in 0..if interface.provider == Provider::Tcp {
        2
    } else {
        1
    } {
        for (name, case) in crate::SUITE {
            let start = Instant::now();
            let mut side = open(rank == leader, &options)?;
            case(&mut side)
                .and_then(|()| side.sync(0))
                .with_context(|| format!("in {name:?}"))?;
            ensure!(side.queue.read()?.is_none(), "{name:?} left a completion");
            ensure!(side.domain.counters().protocol_errors == 0);
            drop(side);
            eprintln!("{name}: {:?}", start.elapsed());
        }
    }
    options.peer_timeout = Duration::from_secs(if guest::is_inside() { 10 } else { 3 });
    let mut side = open(rank == 0, &options)?;
    side.is_across_the_stack = is_other_accelerated;
    crate::failures::death(&mut side)?;
    eprintln!("all cases passed");
    Ok(())
}

static FORBIDDEN: AtomicBool = AtomicBool::new(false);

pub fn process_vm_calls_work() -> bool {
    !FORBIDDEN.load(Ordering::Relaxed)
}

/// Does to this thread what a container's seccomp profile does.
pub fn forbid_process_vm_calls() {
    let step = |code: u32, jt, k| libc::sock_filter {
        code: code as u16,
        jt,
        jf: 0,
        k,
    };
    let mut program = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(
            libc::BPF_JMP | libc::BPF_JEQ,
            2,
            libc::SYS_process_vm_readv as u32,
        ),
        step(
            libc::BPF_JMP | libc::BPF_JEQ,
            1,
            libc::SYS_process_vm_writev as u32,
        ),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        step(
            libc::BPF_RET,
            0,
            libc::SECCOMP_RET_ERRNO | libc::EPERM as u32,
        ),
    ];
    let filter = libc::sock_fprog {
        len: program.len() as u16,
        filter: program.as_mut_ptr(),
    };
    // SAFETY: the kernel copies the program.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(
            libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter),
            0
        );
    }
    FORBIDDEN.store(true, Ordering::Relaxed);
}

pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

pub fn at(key: u64, offset: usize) -> Remote {
    Remote {
        key,
        offset: offset as u64,
    }
}

/// One end of a case. The leader sends and initiates.
pub struct Side {
    pub leads: bool,
    /// The other side's TCP is the user-space stack, which dies with it.
    pub is_across_the_stack: bool,
    pub endpoint: Endpoint,
    pub queue: CompletionQueue,
    pub peers: AddressVector,
    pub domain: Domain,
    pub peer: Peer,
    line: UnixStream,
}

impl Side {
    pub fn rank() -> Option<usize> {
        env::var(RANK).ok()?.parse().ok()
    }

    fn open(
        interface: &Interface,
        options: Options,
        leads: bool,
        line: UnixStream,
    ) -> Result<Self> {
        let domain = Fabric::open(interface).domain(options)?;
        let (peers, queue) = (domain.address_vector()?, domain.completion_queue(4096)?);
        let endpoint = domain.endpoint(None, &peers, &queue, &queue)?;
        let mut side = Self {
            leads,
            is_across_the_stack: false,
            endpoint,
            queue,
            peers,
            domain,
            peer: Peer(0),
            line,
        };
        side.peer = side.introduce(&side.endpoint.address().clone())?;
        Ok(side)
    }

    pub fn dismiss(&self) {
        let _ = self.line.shutdown(std::net::Shutdown::Both);
    }

    pub fn provider(&self) -> Provider {
        self.domain.interface().provider
    }

    /// A size that takes many frames, and is still bearable under emulation.
    pub fn large(&self) -> usize {
        if guest::is_inside() {
            150_001
        } else {
            3_000_001
        }
    }

    /// Gives the other side an address, and inserts the one that it gives.
    pub fn introduce(&mut self, address: &Address) -> Result<Peer> {
        let theirs: [u8; 600] =
            self.swap(format!("{:600}", address.to_string()).as_bytes(), true)?;
        Ok(self
            .peers
            .insert(&str::from_utf8(&theirs)?.trim().parse()?)?)
    }

    /// Swaps a number with the other side. Progress stops as soon as that has given its own.
    pub fn sync(&mut self, value: u64) -> Result<u64> {
        self.swap(&value.to_le_bytes(), true)
            .map(u64::from_le_bytes)
    }

    /// The same without making any progress.
    pub fn sync_idle(&mut self) -> Result<()> {
        self.swap::<8>(&[0; 8], false).map(drop)
    }

    fn swap<const N: usize>(&mut self, ours: &[u8], progress: bool) -> Result<[u8; N]> {
        self.line.write_all(ours)?;
        self.line.set_nonblocking(true)?;
        let (mut theirs, start) = ([0; N], Instant::now());
        loop {
            match self.line.read(&mut theirs) {
                Ok(len) if len == N => return Ok(theirs),
                Err(error)
                    if error.kind() == ErrorKind::WouldBlock && start.elapsed() < TIMEOUT => {}
                other => bail!("the other side is gone: {other:?}"),
            }
            if progress {
                self.domain.progress()?;
            }
            thread::sleep(Duration::from_micros(50));
        }
    }

    pub fn filled(&self, bytes: &[u8], access: Access) -> Result<Region> {
        let region = self.domain.allocate(bytes.len().max(1), access)?;
        region.write(0, bytes)?;
        Ok(region)
    }

    pub fn zeroed(&self, len: usize) -> Result<Region> {
        Ok(self.domain.allocate(len, Access::empty())?)
    }

    pub fn next(&self) -> Result<Completion> {
        self.queue.wait(Some(TIMEOUT))?.context("no completion")
    }

    pub fn done(&self, context: u64) -> Result<Completion> {
        let done = self.next()?;
        ensure!(
            done.fault.is_none() && done.context == context,
            "expected {context}, got {done:?}"
        );
        Ok(done)
    }

    pub fn failed(&self, context: u64) -> Result<Fault> {
        let done = self.next()?;
        done.fault
            .filter(|_| done.context == context)
            .with_context(|| format!("expected {context} to fail, got {done:?}"))
    }

    pub fn stays_quiet(&self) -> Result<()> {
        let done = self.queue.wait(Some(Duration::from_millis(30)))?;
        ensure!(done.is_none(), "too early: {done:?}");
        Ok(())
    }

    /// Waits until a message has arrived.
    pub fn arrival(&self, which: Receive) -> Result<Envelope> {
        let start = Instant::now();
        loop {
            match self.endpoint.peek(which)? {
                Some(envelope) => return Ok(envelope),
                None => ensure!(start.elapsed() < TIMEOUT, "no message"),
            }
            thread::sleep(Duration::from_micros(100));
        }
    }
}
