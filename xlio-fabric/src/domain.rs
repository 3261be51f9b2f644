//! Fabrics and domains.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::OFlags;
use xlio_shm::{Mapping, sealed_file};

use crate::counter::{self, Counter};
use crate::discovery::open_transport;
use crate::endpoint::{Endpoint, EndpointOptions};
use crate::engine::Engine;
use crate::engine::accounts::Bindings;
use crate::engine::queue::Queue;
use crate::error::{Doing, Error, Result, invalid};
use crate::interface::Interface;
use crate::memory::{Access, Exposed, FILE_NAME, Memory, protection};
use crate::options::{MAX_COMPLETIONS, Options};
use crate::progress::Inner;
use crate::provider::random;
use crate::queue::{self, CompletionQueue};
use crate::region::Region;
use crate::state::State;
use crate::statistics::Counters;
use crate::vector::{self, AddressVector};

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
        let transport = open_transport(&self.interface, &options)?;
        let has_thread = options.progress_thread;
        let domain = Domain::new(self.interface.clone(), State::new(transport, options));
        if has_thread {
            domain.0.start_progress_thread()?;
        }
        Ok(domain)
    }
}

/// Regions, queues and endpoints that work together, behind one lock. Any thread may use them.
/// Dropping the domain leaves them working; [`close`](Self::close) does not.
#[derive(Clone, Debug)]
pub struct Domain(Arc<Inner>);

impl Domain {
    pub(crate) fn new(interface: Interface, state: State) -> Self {
        Self(Arc::new(Inner::new(interface, state)))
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
        let index = shared.queues.insert(Queue::new(size, &shared.options));
        Ok(CompletionQueue(Arc::new(queue::Handle {
            domain: self.0.clone(),
            index,
        })))
    }

    /// Makes a counter, for [`EndpointOptions::count`] and [`Region::count_writes`].
    pub fn counter(&self) -> Result<Counter> {
        let index = self
            .0
            .open()?
            .shared
            .completion_counters
            .insert(Default::default());
        Ok(Counter(Arc::new(counter::Handle {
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
        self.endpoint_with(
            service,
            peers,
            transmit,
            receive,
            EndpointOptions::default(),
        )
    }

    /// The same, with other depths or with counters.
    pub fn endpoint_with(
        &self,
        service: Option<&str>,
        peers: &AddressVector,
        transmit: &CompletionQueue,
        receive: &CompletionQueue,
        options: EndpointOptions,
    ) -> Result<Endpoint> {
        let domains = (options
            .counters
            .iter()
            .flatten()
            .map(|counter| &counter.0.domain))
        .chain([&peers.0.domain, &transmit.0.domain, &receive.0.domain]);
        if !domains.map(|domain| domain.id).all(|id| id == self.0.id) {
            return Err(invalid(
                "the address vector, a queue or a counter belongs to another domain",
            ));
        }
        if !options
            .depths
            .iter()
            .all(|depth| (1..=MAX_COMPLETIONS).contains(depth))
        {
            return Err(invalid(format!(
                "an endpoint's depth is from 1 to {MAX_COMPLETIONS}"
            )));
        }
        let mut state = self.0.lock();
        let (address, ports) = state
            .transport
            .as_mut()
            .ok_or(Error::Closed)?
            .listen(service)?;
        let settings = &state.shared.options;
        let [max_transmits, max_receives] =
            options.depths.map(|depth| match settings.cq_overcommit {
                true => depth.max(settings.max_operations),
                false => depth,
            });
        let bound = Bindings {
            vector: peers.0.index,
            transmit_queue: transmit.0.index,
            receive_queue: receive.0.index,
            counters: options
                .counters
                .each_ref()
                .map(|counter| Some(counter.as_ref()?.0.index)),
            max_transmits,
            max_receives,
        };
        let engine = Engine::new(&address, ports, bound);
        let index = state.engines.insert(engine);
        state.wake();
        Ok(Endpoint {
            domain: self.0.clone(),
            index,
            address,
            _bound: (peers.clone(), transmit.clone(), receive.clone(), options),
        })
    }

    /// Makes a region of zeroed memory, which peers on this host can map.
    pub fn allocate(&self, len: usize, access: Access) -> Result<Region> {
        let file = sealed_file(FILE_NAME, len).doing(format_args!("allocate {len} bytes"))?;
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
        let mapping = Mapping::file(&file, len, protection(writable))
            .doing(format_args!("map {len} bytes"))?;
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
                counter: None,
            },
        );
        Ok(Region {
            domain: self.0.clone(),
            memory,
            key,
            counter: None,
        })
    }

    /// Drives every endpoint once, without taking a completion.
    pub fn progress(&self) -> Result<()> {
        self.0.open_for_progress()?.progress();
        Ok(())
    }

    /// Tells the progress thread that the program is about to sleep on a
    /// [descriptor](CompletionQueue::descriptor), so that it takes over at once.
    pub fn prepare_to_sleep(&self) {
        self.0.hand_progress_to_thread();
    }

    /// What it has done so far.
    pub fn counters(&self) -> Counters {
        self.0.lock().shared.counters
    }

    /// Closes the domain with its endpoints and keys; later calls give [`Error::Closed`]. Without
    /// [`Options::domain_cleanup`] it gives [`Error::Busy`] while anything in it is open.
    pub fn close(&self) -> Result<()> {
        self.0.open()?.close()?;
        self.0.stop_progress_thread();
        Ok(())
    }
}
