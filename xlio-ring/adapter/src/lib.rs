//! A strict model of NVIDIA's mlx5 adapters, for tests only.
//!
//! A program gets [`Adapters::environment`], which preloads a shim under the real libibverbs and
//! libmlx5. The shim stands for the kernel, and passes their commands to a thread of the test. That
//! thread is the adapter: it watches the doorbell registers, reads WQEs from the program's
//! memory as DMA would, and writes frames and completions back.
//!
//! ```text
//! program's interface ==veth== host side [ adapter ] wire side ==veth== peer
//! ```
//!
//! What no rule takes passes between the two sides, so the kernel keeps its interface. Anything that
//! hardware would punish is an error completion and a [violation](Record::violations), and dropping
//! the adapters panics if there was one. The model shares no code with `xlio-ring`, but was written
//! from the same sources: it is not hardware.

mod bus;
mod command;
mod completion;
mod device;
mod objects;
mod packet;
mod receive;
mod send;
mod steering;
mod sysfs;
mod wire;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, io, process, thread};

use rustix::event::{PollFd, PollFlags, poll};

pub use bus::Bus;
pub use completion::CompletionQueue;
use device::Device;
pub use objects::Operation;
pub use send::{SendQueue, Sent};

/// How many interrupt vectors an adapter has. The shim says the same.
pub const VECTORS: u32 = 8;

/// Where one port sits.
#[derive(Clone, Copy, Debug)]
pub struct Wiring<'a> {
    /// The interface that programs know it by.
    pub interface: &'a str,
    /// The other end of that veth, in the adapters' namespace.
    pub host_side: &'a str,
    /// The veth that leads to the peer, in the adapters' namespace.
    pub wire_side: &'a str,
}

/// How an adapter departs from a healthy one.
#[derive(Clone, Debug, Default)]
pub struct Faults {
    /// This command fails, with this error number.
    pub refuse: Option<(Operation, i32)>,
    /// A process that opens it meanwhile has to wait for its first answer.
    pub defers_opening: bool,
    /// A process can register no more bytes than this, whatever its capabilities.
    pub max_pinned: Option<u64>,
    /// So many of the next WQEs that it sends end in an error.
    pub failing_sends: u32,
    /// The same for the frames that it receives.
    pub failing_receives: u32,
    /// So many of the next frames get a length error, after which the queue goes on.
    pub length_errors: u32,
    /// It refuses rules for ICMP.
    pub no_icmp_rules: bool,
    /// Its clock cannot be mapped, as where pages are larger than 4 KiB.
    pub large_pages: bool,
    /// It loses every frame that a rule gives to a queue.
    pub receives_nothing: bool,
    /// It completes sends, and loses their frames.
    pub mute: bool,
    /// It sends nothing meanwhile.
    pub paused: bool,
    /// It reports a fatal error to every process, once.
    pub fatal: bool,
    /// It has no segmentation, striding queues or pacing.
    pub basic: bool,
    /// It only [records](Record::doorbells) WQEs, and follows none of their pointers.
    pub dry: bool,
    /// Added to its clock, in ticks of 4 ns.
    pub clock_offset: u64,
}

/// A doorbell, and what it announced.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Doorbell {
    /// Which of the queue's two registers was written.
    pub register: usize,
    /// What was written.
    pub value: [u8; 8],
    /// The doorbell record.
    pub record: [u8; 8],
    /// The new WQEs.
    pub descriptors: Vec<Vec<u8>>,
}

/// What an adapter has seen.
#[derive(Clone, Debug, Default)]
pub struct Record {
    /// What hardware would have punished.
    pub violations: Vec<String>,
    /// Times that it was opened.
    pub opened: u32,
    /// Objects that exist now.
    pub objects: usize,
    /// The address, length and access flags of each registration.
    pub registrations: Vec<(u64, u64, u32)>,
    /// The rules that exist now and take frames from the kernel. Those that match nothing do not count.
    pub taking_rules: usize,
    /// The rules that exist now and copy frames.
    pub copying_rules: usize,
    /// Times that a rule found no flow table for its priority, so that Linux made one.
    pub flow_tables: u32,
    /// The interrupt vector of each completion queue, of [`VECTORS`].
    pub vectors: Vec<u32>,
    /// The rules that a process's first thread has asked for.
    pub rules_by_main_thread: u64,
    /// Packets that send queues put on the wire.
    pub sent: u64,
    /// WQEs that it cut into segments.
    pub segmented: u64,
    /// WQEs that had no pointer.
    pub inlined: u64,
    /// The address in the newest pointer.
    pub last_pointer: u64,
    /// Completions of send queues.
    pub send_completions: u64,
    /// Frames put in receive queues.
    pub received: u64,
    /// Those that went to a striding one.
    pub strided: u64,
    /// Completions that only skipped the end of a striding buffer.
    pub fillers: u64,
    /// Frames that found their queue full.
    pub overflowed: u64,
    /// Completion events.
    pub interrupts: u64,
    /// The newest moderation: frames and microseconds.
    pub moderation: (u64, u64),
    /// Kept while it is [dry](Faults::dry).
    pub doorbells: Vec<Doorbell>,
}

/// The adapters of one machine. They stop when this is dropped.
pub struct Adapters {
    dir: PathBuf,
    shared: Arc<(Mutex<Vec<Device>>, AtomicBool)>,
    thread: Option<thread::JoinHandle<Vec<String>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Adapters {
    /// Starts `mlx5_0` and so on, on interfaces of the calling thread's namespace. `dir` stands for
    /// `/sys`, and may have served earlier adapters.
    pub fn start(dir: &Path, wirings: &[Wiring<'_>]) -> io::Result<Self> {
        Self::start_cards(dir, wirings.chunks(1))
    }

    /// Starts one adapter that bonds its ports by itself. It has one RDMA device for all of them,
    /// named as udev would, and sends through the first port whose link is up.
    pub fn start_bonded(dir: &Path, wirings: &[Wiring<'_>]) -> io::Result<Self> {
        Self::start_cards(dir, [wirings].into_iter())
    }

    fn start_cards<'a>(
        dir: &Path,
        cards: impl Iterator<Item = &'a [Wiring<'a>]>,
    ) -> io::Result<Self> {
        let _ = ["class", "devices"].map(|tree| fs::remove_dir_all(dir.join(tree)));
        let mut plans = Vec::new();
        for (index, ports) in cards.enumerate() {
            sysfs::describe(dir, index, ports)?;
            let sides = |port: &Wiring<'_>| [port.host_side, port.wire_side].map(str::to_owned);
            let sides: Vec<_> = ports.iter().map(sides).collect();
            plans.push((dir.join(format!("software-uverbs{index}")), sides));
        }
        let shared = Arc::<(Mutex<Vec<Device>>, AtomicBool)>::default();
        let (theirs, (report, started)) = (shared.clone(), std::sync::mpsc::channel());
        let thread = thread::Builder::new()
            .name("adapter".into())
            .spawn(move || {
                // A table of its own keeps its descriptors from the test and from the test's children.
                // SAFETY: this thread has none yet, and it alone opens, uses and closes the devices'.
                let status = unsafe {
                    libc::syscall(
                        libc::SYS_close_range,
                        3,
                        u32::MAX,
                        libc::CLOSE_RANGE_UNSHARE,
                    )
                };
                assert_eq!(status, 0, "the software adapter needs Linux 5.9");
                let devices = plans
                    .iter()
                    .map(|(socket, sides)| Device::new(socket, sides))
                    .collect::<io::Result<_>>();
                let _ = report.send(devices.map(|devices| *lock(&theirs.0) = devices));
                let crash = std::panic::catch_unwind(|| run(&theirs.0, &theirs.1))
                    .err()
                    .map(|_| "the adapter panicked".into());
                let devices = std::mem::take(&mut *lock(&theirs.0));
                crash
                    .into_iter()
                    .chain(
                        devices
                            .into_iter()
                            .flat_map(|device| device.state.record.violations),
                    )
                    .take(10)
                    .collect()
            })?;
        let adapters = Self {
            dir: dir.into(),
            shared,
            thread: Some(thread),
        };
        started.recv().map_err(io::Error::other)?.map(|()| adapters)
    }

    /// The variables that put a program on the adapters of `dir`, with `above` preloaded first.
    pub fn environment(
        dir: &Path,
        above: Option<&Path>,
    ) -> io::Result<[(&'static str, OsString); 2]> {
        let mut preload = above
            .map(|path| path.as_os_str().to_owned())
            .unwrap_or_default();
        preload.extend([" ".as_ref(), shim()?.as_os_str()]);
        Ok([("LD_PRELOAD", preload), ("SYSFS_PATH", dir.into())])
    }

    /// The directory that stands for `/sys`.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Changes how an adapter behaves.
    pub fn inject(&self, adapter: usize, change: impl FnOnce(&mut Faults)) {
        change(&mut lock(&self.shared.0)[adapter].state.faults);
    }

    /// Looks at what an adapter has seen.
    pub fn look<T>(&self, adapter: usize, at: impl FnOnce(&mut Record) -> T) -> T {
        at(&mut lock(&self.shared.0)[adapter].state.record)
    }

    /// What an adapter has seen.
    pub fn record(&self, adapter: usize) -> Record {
        self.look(adapter, |record| record.clone())
    }
}

impl std::fmt::Debug for Adapters {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Adapters").field(&self.dir).finish()
    }
}

impl Drop for Adapters {
    fn drop(&mut self) {
        self.shared.1.store(true, Relaxed);
        let violations = self
            .thread
            .take()
            .and_then(|thread| thread.join().ok())
            .unwrap_or_default();
        if thread::panicking() {
            eprintln!("the adapter's violations: {violations:#?}");
        } else {
            assert!(violations.is_empty(), "{violations:#?}");
        }
    }
}

/// Doorbells wake nobody, so it looks often while there is traffic.
fn run(devices: &Mutex<Vec<Device>>, stopping: &AtomicBool) {
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(1000));
    let mut busy = Instant::now();
    while !stopping.load(Relaxed) {
        let mut all = lock(devices);
        if all
            .iter_mut()
            .fold(false, |worked, device| device.step() | worked)
        {
            busy = Instant::now();
        }
        let descriptors: Vec<_> = all.iter().flat_map(Device::descriptors).collect();
        drop(all);
        let borrow = |&fd| {
            // SAFETY: only this thread closes them.
            let fd = unsafe { std::os::fd::BorrowedFd::borrow_raw(fd) };
            PollFd::from_borrowed_fd(fd, PollFlags::IN)
        };
        let pause = (busy.elapsed() / 4).clamp(Duration::from_micros(20), Duration::from_millis(1));
        let _ = poll(
            &mut descriptors.iter().map(borrow).collect::<Vec<_>>(),
            pause.try_into().ok().as_ref(),
        );
    }
}

/// Compiles C next to the running executable, unless that has been done, and gives the result.
pub fn compile(name: &str, source: &str, arguments: &[&str]) -> io::Result<PathBuf> {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((source, arguments));
    let product = std::env::current_exe()?.with_file_name(format!("{hash:x}-{name}"));
    let _turn = lock(&ONE_AT_A_TIME);
    if !product.exists() {
        let [draft, text] = ["part", "c"]
            .map(|suffix| product.with_extension(format!("{}.{suffix}", process::id())));
        fs::write(&text, source)?;
        let mut cc = process::Command::new("cc");
        let status = cc
            .args(["-O2", "-Wall", "-o"])
            .args([&draft, &text])
            .args(arguments)
            .status()?;
        fs::remove_file(text)?;
        status
            .success()
            .then_some(())
            .ok_or_else(|| io::Error::other(format!("cannot compile {name}")))?;
        fs::rename(draft, &product)?;
    }
    Ok(product)
}

/// The shim, compiled at first use.
pub fn shim() -> io::Result<PathBuf> {
    compile("shim.so", include_str!("shim.c"), &["-shared", "-fPIC"])
}
