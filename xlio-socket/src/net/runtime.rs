//! Setting a runtime up, and emptying it when the process exits.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use xlio_config::{Rules, Settings};
use xlio_host::sync::lock;

use super::keeper;
use crate::{Backend, Caller, Frontend, InterfaceName, Options, Reason, Role};

static GLOBAL: OnceLock<Runtime> = OnceLock::new();
static ALL: Mutex<Vec<Runtime>> = Mutex::new(Vec::new());
/// The process that made them. A forked child must leave its parent's connections alone.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Settings, and the rings, shared memory and housekeeping thread of the sockets that use them.
///
/// This is a handle, and cheap to copy. A runtime opens only its statistics until one of its sockets
/// leaves the kernel. When the process exits, whatever its sockets have queued is given to the kernel to send.
///
/// ```
/// use xlio_socket::net::{Runtime, TcpListener};
///
/// let runtime = Runtime::builder().adopt_after(0).build();
/// let listener = TcpListener::bind_in("127.0.0.1:0", runtime)?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Runtime(pub(crate) &'static crate::Runtime);

impl Runtime {
    /// Starts from the defaults, and reads no file or variable.
    pub fn builder() -> Builder {
        Builder::from(&Settings::default())
    }

    /// The runtime of sockets that name none. Unless one was [made global](Self::make_global), the
    /// first call builds it [from the environment](Builder::from_env).
    pub fn global() -> io::Result<Self> {
        if let Some(runtime) = GLOBAL.get() {
            return Ok(*runtime);
        }
        let builder = Builder::from_env()?;
        Ok(*GLOBAL.get_or_init(|| builder.build()))
    }

    /// Makes this the [global](Self::global) runtime. Fails with `AlreadyExists` once there is one.
    pub fn make_global(self) -> io::Result<()> {
        GLOBAL.set(self).map_err(|_| {
            let cause = "the global runtime is already set: do this before making a socket";
            io::Error::new(io::ErrorKind::AlreadyExists, cause)
        })
    }

    /// Closes its rings and ends its threads. Its sockets, present and future, work on through the kernel.
    pub fn shutdown(self) {
        let reason = Reason::permanent("its runtime was shut down");
        self.0.stand_down(&Caller::enter(), &reason).keep();
    }
}

/// The settings of a new [`Runtime`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    options: Options,
    rules: Rules,
    has_keeper: bool,
}

impl From<&Settings> for Builder {
    fn from(settings: &Settings) -> Self {
        let program = std::env::args_os().next().unwrap_or_default();
        Self {
            options: settings.into(),
            rules: settings.rules_for(&program.to_string_lossy()),
            has_keeper: settings.acceleration_control.keeper,
        }
    }
}

impl Builder {
    /// Starts from the `XLIO_*` variables and the configuration files that a preloaded program reads.
    /// A bad one fails with `InvalidInput`, and a message that names it.
    pub fn from_env() -> io::Result<Self> {
        let loaded = xlio_config::load()
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))?;
        (loaded.warnings.iter()).for_each(|warning| tracing::warn!("{warning}"));
        if loaded.settings.monitor.log != Settings::default().monitor.log {
            eprintln!(
                "xlio: warning: XLIO_TRACELEVEL and the other log settings are for libxlio.so; \
                 this program logs through its own `tracing` subscriber"
            );
        }
        Ok(Self::from(&loaded.settings))
    }

    /// Accelerates an interface, as `XLIO_INTERFACES` does. That needs `CAP_NET_RAW` and `CAP_NET_ADMIN`.
    /// With no back end named, an NVIDIA adapter gets `mlx5` and any other `packet`.
    pub fn interface(mut self, name: &str, backend: Option<Backend>) -> Self {
        let interfaces = &mut self.options.interfaces;
        interfaces.retain(|other| other.name != name);
        interfaces.push(InterfaceName::new(name.to_owned(), backend));
        self
    }

    /// Whether connections within this host move to shared memory. They do by default.
    pub fn shared_memory(self, enabled: bool) -> Self {
        self.options(|options| options.local = enabled)
    }

    /// How many sends and receives a socket makes before it leaves the kernel.
    pub fn adopt_after(self, calls: u32) -> Self {
        self.options(|options| options.adopt_after = calls)
    }

    /// How long a wait polls before it sleeps.
    pub fn spin(self, time: Duration) -> Self {
        self.options(|options| (options.blocking_spin, options.multiplex_spin) = (time, time))
    }

    /// Changes any other option.
    pub fn options(mut self, change: impl FnOnce(&mut Options)) -> Self {
        change(&mut self.options);
        self
    }

    /// Makes the runtime. Where an interface cannot be used, sockets stay on the kernel and their
    /// [`Path`](super::Path) says why.
    pub fn build(self) -> Runtime {
        let mut options = self.options;
        options.obey_sandbox();
        if self.has_keeper && options.keeper.is_none() {
            options.keeper = keeper::launch(&options.interfaces);
        }
        let frontend = Box::leak(Box::new(Native(self.rules)));
        let runtime = Runtime(crate::Runtime::new(options, frontend));
        let mut all = lock(&ALL);
        if all.is_empty() {
            OWNER.store(std::process::id(), Relaxed);
            // SAFETY: the handler may run on any thread.
            unsafe { libc::atexit(exiting) };
        }
        all.push(runtime);
        runtime
    }
}

struct Native(Rules);

impl Frontend for Native {
    fn allows(&self, role: Role, first: SocketAddr, second: Option<SocketAddr>) -> Option<bool> {
        role.verdict(&self.0, first, second)
    }
}

/// The kernel sends what is queued, and closes each connection as it would have.
extern "C" fn exiting() {
    if OWNER.load(Relaxed) != std::process::id() {
        return;
    }
    let runtimes = lock(&ALL).clone();
    let (caller, reason) = (Caller::enter(), Reason::transient("the process is exiting"));
    for Runtime(runtime) in runtimes {
        runtime.write_report(&caller);
        runtime.suspend(&caller, &reason).keep();
    }
}
