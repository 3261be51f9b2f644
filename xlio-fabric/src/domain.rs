//! Fabrics and domains.

use std::fmt;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::event::EventfdFlags;
use rustix::fs::OFlags;

use crate::engine::{Engine, State};
use crate::error::{Doing, Error, Result, invalid};
use crate::memory::{Mapping, Memory, sealed_file};
use crate::provider::{self, Watch, random};
use crate::queue::Queue;
use crate::region::Exposed;
use crate::{
    Access, AddressVector, CompletionQueue, Endpoint, Interface, MAX_COMPLETIONS, Options, Region,
    queue, vector,
};

/// The network that an interface is on.
#[derive(Clone, Debug)]
pub struct Fabric {
    interface: Interface,
}

impl Fabric {
    /// The fabric of `interface`.
    pub fn open(interface: &Interface) -> Self {
        Self {
            interface: interface.clone(),
        }
    }

    /// Opens a domain on it.
    pub fn domain(&self, options: Options) -> Result<Domain> {
        let transport = provider::open(&self.interface, &options)?;
        Ok(Domain::new(
            self.interface.clone(),
            State::new(transport, options),
        ))
    }
}

/// What a domain has done so far. Bytes count the reads and writes that it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Bytes that the CPU copied through a mapping of the target's region.
    pub mapped_bytes: u64,
    /// Those of them that bypassed the cache.
    pub uncached_bytes: u64,
    /// Bytes moved by the bulk mechanism: `process_vm_writev` and `process_vm_readv`, or RDMA.
    /// This includes parts of large messages on `shm`.
    pub bulk_bytes: u64,
    /// Bytes that went inside the link's frames, for the target's CPU to copy.
    pub framed_bytes: u64,
    /// Bytes of unexpected messages that are held now.
    pub unexpected_bytes: u64,
    /// Links that were dropped because of a malformed frame.
    pub protocol_errors: u64,
}

pub(crate) struct Inner {
    pub interface: Interface,
    pub id: u64,
    state: Mutex<State>,
}

impl Inner {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn open(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.lock();
        if state.transport.is_some() {
            Ok(state)
        } else {
            Err(Error::Closed)
        }
    }

    /// Sleeps without the lock until something may have happened. False if a signal handler ran.
    pub fn sleep(&self, mut state: MutexGuard<'_, State>, limit: Duration) -> Result<bool> {
        let mut watch = Watch::new(limit);
        for (_, engine) in &mut state.engines {
            engine.arm(&mut watch);
        }
        let bell = match state.spare_bells.pop() {
            Some(bell) => bell,
            None => Arc::new(
                rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
                    .doing("make an eventfd")?,
            ),
        };
        watch.read(bell.as_raw_fd());
        state.sleepers.push(bell.clone());
        drop(state);
        let undisturbed = watch.wait();
        let mut state = self.lock();
        match state
            .sleepers
            .iter()
            .position(|other| Arc::ptr_eq(other, &bell))
        {
            Some(unrung) => drop(state.sleepers.swap_remove(unrung)),
            None => drop(rustix::io::read(&bell, &mut [0; 8])),
        }
        state.spare_bells.push(bell);
        for (_, engine) in &mut state.engines {
            engine.woke();
        }
        Ok(undisturbed)
    }
}

impl fmt::Debug for Inner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.interface.fmt(f)
    }
}

/// Regions, queues and endpoints that work together, behind one lock. Any thread may use them.
/// Dropping the domain leaves them working; [`close`](Self::close) does not.
#[derive(Clone, Debug)]
pub struct Domain(Arc<Inner>);

impl Domain {
    pub(crate) fn new(interface: Interface, state: State) -> Self {
        Self(Arc::new(Inner {
            interface,
            id: random(),
            state: Mutex::new(state),
        }))
    }

    /// The interface that it is on.
    pub fn interface(&self) -> &Interface {
        &self.0.interface
    }

    /// Makes an empty address vector.
    pub fn address_vector(&self) -> Result<AddressVector> {
        let index = self.0.open()?.shared.vectors.insert(Default::default());
        Ok(AddressVector(Arc::new(vector::Handle {
            domain: self.0.clone(),
            index,
        })))
    }

    /// Makes a queue for `size` completions. Each operation reserves its room when it is posted.
    pub fn completion_queue(&self, size: usize) -> Result<CompletionQueue> {
        if !(1..=MAX_COMPLETIONS).contains(&size) {
            return Err(invalid(format!(
                "a completion queue holds 1 to {MAX_COMPLETIONS} entries, not {size}"
            )));
        }
        let shared = &mut self.0.open()?.shared;
        let index = shared
            .queues
            .insert(Queue::new(size, shared.options.cq_overcommit));
        Ok(CompletionQueue(Arc::new(queue::Handle {
            domain: self.0.clone(),
            index,
        })))
    }

    /// Opens an endpoint at `service`, a port or for `shm` a name, or else at a free one. Sends,
    /// reads and writes complete on `transmit`; receives and peers' writes on `receive`.
    pub fn endpoint(
        &self,
        service: Option<&str>,
        peers: &AddressVector,
        transmit: &CompletionQueue,
        receive: &CompletionQueue,
    ) -> Result<Endpoint> {
        if [&peers.0.domain, &transmit.0.domain, &receive.0.domain]
            .iter()
            .any(|domain| domain.id != self.0.id)
        {
            return Err(invalid(
                "the address vector or a queue belongs to another domain",
            ));
        }
        let mut state = self.0.lock();
        let (address, ports) = state
            .transport
            .as_mut()
            .ok_or(Error::Closed)?
            .listen(service)?;
        let engine = Engine::new(
            &address,
            ports,
            peers.0.index,
            transmit.0.index,
            receive.0.index,
        );
        let index = state.engines.insert(engine);
        state.wake();
        Ok(Endpoint {
            domain: self.0.clone(),
            index,
            address,
            _bound: (peers.clone(), transmit.clone(), receive.clone()),
        })
    }

    /// Makes a region of zeroed memory, which peers on this host can map.
    pub fn allocate(&self, len: usize, access: Access) -> Result<Region> {
        let file = sealed_file(len).doing(format_args!("allocate {len} bytes"))?;
        self.map(file, len, true, access)
    }

    /// Makes a region of the first `len` bytes of a file, which peers on this host can map. It is
    /// read-only if the file was opened so. As with any mapping, the file must not shrink.
    pub fn map_file(&self, file: &File, len: usize, access: Access) -> Result<Region> {
        let writable = rustix::fs::fcntl_getfl(file)
            .doing("examine the file")?
            .contains(OFlags::RDWR);
        if access.contains(Access::REMOTE_WRITE) && !writable {
            return Err(invalid(
                "peers cannot write a file that is open only for reading",
            ));
        }
        self.map(
            file.try_clone().doing("duplicate the file")?.into(),
            len,
            writable,
            access,
        )
    }

    fn map(&self, file: OwnedFd, len: usize, writable: bool, access: Access) -> Result<Region> {
        if len == 0 {
            return Err(invalid("a region needs at least one byte"));
        }
        let mapping = Mapping::new(&file, len, writable).doing(format_args!("map {len} bytes"))?;
        let memory = Memory {
            registration: None,
            address: mapping.start().expose_provenance(),
            len,
            writable,
            domain: self.0.id,
            file: (!access.is_empty()).then_some(file),
            mapping: Some(mapping),
        };
        self.expose(memory, access, None)
    }

    /// Makes a region of the caller's memory, under `key` or a random one.
    ///
    /// # Safety
    /// The bytes must stay valid until the region and all its buffers are gone. They must be
    /// writable if anything is written to them, and no reference to them may be alive then.
    pub unsafe fn register(
        &self,
        start: *mut u8,
        len: usize,
        access: Access,
        key: Option<u64>,
    ) -> Result<Region> {
        let address = start.expose_provenance().max(1);
        let memory = Memory {
            registration: None,
            address,
            len,
            writable: true,
            domain: self.0.id,
            file: None,
            mapping: None,
        };
        self.expose(memory, access, key)
    }

    fn expose(&self, mut memory: Memory, access: Access, key: Option<u64>) -> Result<Region> {
        let state = &mut *self.0.lock();
        let transport = state.transport.as_mut().ok_or(Error::Closed)?;
        let key = key.unwrap_or_else(random);
        if state.shared.regions.contains_key(&key) {
            return Err(Error::KeyInUse);
        }
        memory.registration = transport.register(&memory, Access::empty())?;
        let registration = if access.is_empty() {
            None
        } else {
            transport.register(&memory, access)?
        };
        let memory = Arc::new(memory);
        state.shared.regions.insert(
            key,
            Exposed {
                registration,
                memory: memory.clone(),
                access,
            },
        );
        Ok(Region {
            domain: self.0.clone(),
            memory,
            key,
        })
    }

    /// Drives every endpoint once, without taking a completion.
    pub fn progress(&self) -> Result<()> {
        self.0.open()?.progress();
        Ok(())
    }

    /// What it has done so far.
    pub fn counters(&self) -> Counters {
        self.0.lock().shared.counters
    }

    /// Closes the domain with its endpoints and keys; later calls give [`Error::Closed`]. Without
    /// [`Options::domain_cleanup`] it gives [`Error::Busy`] while anything in it is open.
    pub fn close(&self) -> Result<()> {
        self.0.open()?.close()
    }
}
