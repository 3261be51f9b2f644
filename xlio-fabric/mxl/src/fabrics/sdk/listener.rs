//! The target's end of the SDK's protocol.
//!
//! Anyone can connect and send immediate data, but only the keys in the target info let a caller
//! write. So a caller counts as the initiator once something has really been written for it to
//! announce, and until then it keeps nobody out.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use xlio_fabric_abi::{FI_REMOTE_CQ_DATA, FI_REMOTE_WRITE};
use xlio_shm::{Mapping, Protection};

use super::endpoint::{CmEvent, Endpoint, Passive, Sleep};
use super::fabric::{Fabric, Memory, provider};
use super::slot_and_end_slice;
use crate::error::{Doing, Result};
use crate::fabrics::info::{FabricAddress, RemoteRegion, description};
use crate::fabrics::receiver::Receiver;
use crate::fabrics::secret::Secret;
use crate::fabrics::{Arrival, Config, EntryHeader, POLL_INTERVAL, TAKEOVER};
use crate::flow::Grains;
use crate::layout::{PAYLOAD, Slot, grain_header, header_fits};

/// The most connections. Beyond it the oldest that has written nothing is closed.
const MAX_CALLERS: usize = 8;
/// The most completions that one caller is served before the others get their turn.
const BUDGET: usize = 64;
/// Where a slot's marker is: in the padding after the header, which a grain's first write covers.
const MARKER: usize = PAYLOAD - 8;
const COUNT: usize = std::mem::offset_of!(EntryHeader, count);

struct Caller {
    endpoint: Endpoint,
    address: Option<SocketAddr>,
    /// When it last delivered something, if it is the initiator.
    heard: Option<Instant>,
    /// The grain whose header it sent last.
    open: Option<u64>,
}

impl Caller {
    fn new(endpoint: Endpoint, address: Option<SocketAddr>) -> Self {
        Self {
            endpoint,
            address,
            heard: None,
            open: None,
        }
    }
}

/// The fields are in the order in which they must be closed.
pub struct Listener {
    /// Without connections, the one endpoint that everybody writes to.
    callers: Vec<Caller>,
    passive: Option<Passive>,
    /// The grains' files, or the bounce entries.
    regions: Vec<Memory>,
    fabric: Fabric,
    address: FabricAddress,
    cq_depth: usize,
    /// Put in each slot after its header has been read. A slot that lacks it has a new header.
    marker: u64,
    arrivals: VecDeque<Arrival>,
    polled: Instant,
}

impl Listener {
    /// `None` on a provider that the SDK does not know.
    pub fn open(
        config: &Config,
        usual_service: &str,
        receiver: &Receiver,
        secret: &Secret,
    ) -> Result<Option<Self>> {
        let Some(provider) = provider(&config.interface) else {
            return Ok(None);
        };
        let listen = |service| Self::listen(config, service);
        let mut listener = match config.service.as_deref() {
            // A peer learns a name only from the target info, so any will do.
            Some(name) if provider == "shm" => {
                listen(Some(name)).or_else(|_| listen(Some(usual_service)))
            }
            Some(port) => listen(Some(port)),
            None => listen(Some(usual_service)).or_else(|_| listen(None)),
        }
        .trying("listen through libfabric")?;
        let flow = receiver.flow();
        let mappings: Vec<_> = match receiver.bounce {
            Some(ring) => (0..ring.entry_count)
                .map(|_| Mapping::anonymous(ring.entry_size as usize))
                .collect(),
            None => (flow.media.iter())
                .map(|grain| Mapping::file(&grain.file, grain.len(), Protection::ReadWrite))
                .collect(),
        };
        let description = description(flow.definition());
        let register = |(number, mapping): (usize, io::Result<Mapping>)| {
            let key = secret.region_key(&description, number);
            listener.fabric.register(mapping?, FI_REMOTE_WRITE, key)
        };
        let regions: io::Result<_> = mappings.into_iter().enumerate().map(register).collect();
        listener.regions = regions.trying("register the flow with libfabric")?;
        listener.forget_unannounced(receiver)?;
        Ok(Some(listener))
    }

    fn listen(config: &Config, service: Option<&str>) -> io::Result<Self> {
        let fabric = Fabric::open(&config.interface, service, FI_REMOTE_WRITE)?;
        let (callers, passive, address) = if fabric.has_connections() {
            let passive = Passive::listen(&fabric)?;
            let address = FabricAddress::of_socket(passive.address()?);
            (Vec::new(), Some(passive), address)
        } else {
            let endpoint = Endpoint::open(&fabric, fabric.entry()?, config.cq_depth)?;
            let address = FabricAddress {
                format: fabric.entry()?.info().addr_format,
                bytes: endpoint.name()?,
            };
            (vec![Caller::new(endpoint, None)], None, address)
        };
        Ok(Self {
            callers,
            passive,
            regions: Vec::new(),
            fabric,
            address,
            cq_depth: config.cq_depth,
            marker: crate::random(),
            arrivals: VecDeque::new(),
            polled: Instant::now(),
        })
    }

    /// `public` is what peers are told of a listener on every address.
    pub fn address(&self, public: Option<IpAddr>) -> FabricAddress {
        match (self.address.socket_address(), public) {
            (Some(bound), Some(ip)) => FabricAddress::of_socket((ip, bound.port()).into()),
            _ => self.address.clone(),
        }
    }

    pub fn regions(&self) -> Vec<RemoteRegion> {
        self.regions.iter().filter_map(Memory::remote).collect()
    }

    /// Whether an initiator is feeding the flow.
    pub fn is_active(&self) -> bool {
        let mut heard = self.callers.iter().filter_map(|caller| caller.heard);
        heard.any(|heard| heard.elapsed() < TAKEOVER)
    }

    /// Whether writes are to be expected.
    pub fn has_callers(&self) -> bool {
        match self.passive {
            Some(_) => !self.callers.is_empty(),
            None => self.is_active(),
        }
    }

    /// False if a signal handler has run.
    pub fn sleep(&self, limit: Duration) -> bool {
        let mut sleep = Sleep::new(limit);
        self.passive
            .iter()
            .for_each(|passive| passive.arm(&mut sleep));
        self.callers
            .iter()
            .for_each(|caller| caller.endpoint.arm(&mut sleep));
        sleep.run()
    }

    /// For when the native protocol has taken the flow.
    pub fn close_callers(&mut self, receiver: &Receiver) -> Result<()> {
        if self.passive.is_some() {
            self.callers.clear();
        }
        self.forget_unannounced(receiver)
    }

    /// Undoes what an initiator wrote and did not announce. A header may promise slices that never came.
    fn forget_unannounced(&self, receiver: &Receiver) -> Result<()> {
        for (number, region) in self.regions.iter().enumerate() {
            if receiver.bounce.is_some() {
                region.field::<AtomicU64>(COUNT).store(0, Relaxed);
                continue;
            }
            receiver.flow().media[number].check()?;
            let is_unread = receiver.flow().slot(number as u64).index > receiver.position()?;
            if self.take_header(number) && is_unread {
                self.withdraw(number, receiver)?;
            }
        }
        Ok(())
    }

    /// Whether the slot's header has been written since the last call.
    fn take_header(&self, slot: usize) -> bool {
        let marker = self.regions[slot].field::<AtomicU64>(MARKER);
        marker.swap(self.marker, Relaxed) != self.marker
    }

    /// Gives a slot a sound header, for the invalid grain that readers may ask it for.
    fn withdraw(&self, slot: usize, receiver: &Receiver) -> Result<()> {
        let (flow, newest) = (receiver.flow(), receiver.position()?);
        let Grains { count, slices, .. } = flow.grains()?;
        let age = (newest % count + count - slot as u64) % count;
        let state = Slot::invalid(newest.saturating_sub(age));
        self.regions[slot].write(
            0,
            &grain_header(state, flow.layout().ring.unit_size(), slices),
        );
        Ok(())
    }

    /// Never blocks. While `is_taken`, the other protocol has the flow.
    pub fn poll(&mut self, receiver: &mut Receiver, is_taken: bool) -> Result<Option<Arrival>> {
        if !self.arrivals.is_empty() || (is_taken && self.polled.elapsed() < POLL_INTERVAL) {
            return Ok(self.arrivals.pop_front());
        }
        self.polled = Instant::now();
        self.answer_request(is_taken || self.is_active());
        if self.passive.is_none() {
            self.guard_regions(is_taken)?;
        }
        let mut number = 0;
        while !is_taken && number < self.callers.len() && self.arrivals.is_empty() {
            if self.serve(number, receiver)? {
                number += 1;
                continue;
            }
            let gone = &mut self.callers[number];
            gone.open = None;
            let was_initiator = gone.heard.take().is_some();
            self.arrivals.push_back(match was_initiator {
                true => Arrival::Disconnected,
                // libfabric tells a target nothing of a write that it has refused.
                false => Arrival::Refused("a caller by the SDK's protocol left without delivering anything: its target info may be old, or its grains larger".into()),
            });
            if self.passive.is_some() {
                self.callers.remove(number);
            }
            if self.callers.is_empty() || was_initiator {
                self.forget_unannounced(receiver)?;
            }
        }
        Ok(self.arrivals.pop_front())
    }

    /// Without connections nobody can be turned away, so while `is_taken` the keys are withdrawn and
    /// completions are dropped. EFA's keys stay, since it would not give the same ones again.
    fn guard_regions(&mut self, is_taken: bool) -> Result<()> {
        for region in &mut self.regions {
            match is_taken && self.address.text().is_some() {
                true => region.withdraw_key(),
                false => (self.fabric.renew(region)).trying("register the flow with libfabric")?,
            }
        }
        if is_taken {
            let endpoint = &self.callers[0].endpoint;
            (0..BUDGET).find(|_| matches!(endpoint.next_completion(), Ok(None)));
        }
        Ok(())
    }

    fn answer_request(&mut self, is_taken: bool) {
        let Some(passive) = &self.passive else { return };
        let Some(request) = passive.next_request() else {
            return;
        };
        if is_taken {
            passive.reject(request);
            let reason = "the target is taken by another initiator";
            return self.arrivals.push_back(Arrival::Refused(reason.into()));
        }
        if self.callers.len() >= MAX_CALLERS {
            let oldest = self
                .callers
                .iter()
                .position(|caller| caller.heard.is_none());
            self.callers.remove(oldest.unwrap_or(0));
        }
        let address = request.peer();
        tracing::debug!(?address, "a call by the SDK's protocol");
        match Endpoint::accept(&self.fabric, request, self.cq_depth) {
            Ok(endpoint) => self.callers.push(Caller::new(endpoint, address)),
            Err(error) => tracing::warn!("cannot accept a connection: {error}"),
        }
    }

    /// Takes a caller's completions until one is an arrival. False if the caller has gone.
    fn serve(&mut self, number: usize, receiver: &mut Receiver) -> Result<bool> {
        let has_connections = self.passive.is_some();
        for _ in 0..BUDGET {
            let caller = &mut self.callers[number];
            let ended = match caller.endpoint.next_completion() {
                Ok(Some(done)) if done.flags & FI_REMOTE_CQ_DATA != 0 => {
                    match self.on_write(number, done.data as u32, receiver)? {
                        Some(arrival) => self.admit(number, arrival),
                        None => continue,
                    }
                    break;
                }
                Ok(Some(_)) => continue,
                Err(error) if !has_connections => {
                    tracing::debug!("a write by the SDK's protocol failed: {error}");
                    continue;
                }
                Err(error) => error,
                Ok(None) if !has_connections => {
                    return Ok(caller.heard.is_none_or(|heard| heard.elapsed() < TAKEOVER));
                }
                Ok(None) => match caller.endpoint.next_event() {
                    Some(CmEvent::Ended(error)) => error,
                    _ => break,
                },
            };
            tracing::debug!(address = ?caller.address, "a connection has ended: {ended}");
            return Ok(false);
        }
        Ok(true)
    }

    /// The caller has the keys, so it is the initiator, and no other may go on writing.
    fn admit(&mut self, number: usize, arrival: Arrival) {
        if !matches!(arrival, Arrival::Refused(_)) {
            self.callers.swap(0, number);
            self.callers.truncate(1);
            let caller = &mut self.callers[0];
            if caller.heard.replace(Instant::now()).is_none() {
                self.arrivals
                    .push_back(Arrival::ConnectedBySdk(caller.address));
            }
        }
        self.arrivals.push_back(arrival);
    }

    /// `None` if nothing was written that the immediate data could announce.
    fn on_write(
        &mut self,
        number: usize,
        data: u32,
        receiver: &mut Receiver,
    ) -> Result<Option<Arrival>> {
        if receiver.bounce.is_some() {
            let Some(region) = self.regions.get(data as usize) else {
                return Ok(None);
            };
            let mut entry = vec![0; region.len()];
            region.read(0, &mut entry);
            region.field::<AtomicU64>(COUNT).store(0, Relaxed);
            return receiver.samples(&entry, None);
        }
        let (flow, (slot, end)) = (receiver.flow(), slot_and_end_slice(data));
        let Some(grain) = flow.media.get(slot) else {
            return Ok(None);
        };
        grain.check()?;
        let (size, Grains { count, slices, .. }) = (flow.layout().ring.unit_size(), flow.grains()?);
        let (is_new, header) = (self.take_header(slot), flow.slot(slot as u64));
        let caller = &mut self.callers[number];
        let fits = header_fits(grain, size, slices) && end <= slices;
        let is_announced = is_new || caller.open == Some(header.index);
        if is_announced && fits && header.index % count == slot as u64 {
            caller.open = Some(header.index);
            return receiver.grain(
                Slot {
                    valid: end,
                    ..header
                },
                None,
            );
        }
        // Slices without a header, or a grain that does not belong here, have spoilt the slot.
        caller.open = None;
        if is_new || caller.heard.is_some() {
            self.withdraw(slot, receiver)?;
        }
        Ok((is_new && !fits).then(|| {
            Arrival::Refused(format!(
                "the flows differ: the initiator's grains do not have {size} bytes in {slices} slices"
            ))
        }))
    }
}
