//! The initiator's end of the SDK's protocol.
//!
//! The SDK's own initiator puts the immediate data on the payload's write. This one writes the
//! payload first and the grain's state after it, with the immediate data. So a grain that the source
//! overwrites meanwhile arrives as invalid, and the order in which writes land does not matter.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xlio_fabric::Provider;
use xlio_fabric_abi::{FI_WRITE, RmaIov, socket_address_bytes};
use xlio_shm::{Mapping, Protection};

use super::endpoint::{CmEvent, Endpoint, Sleep};
use super::fabric::{Fabric, Memory, first};
use super::grain_data;
use crate::error::{Doing, Result};
use crate::fabrics::info::{FabricAddress, RemoteRegion, description};
use crate::fabrics::link::{self, Event, Failure, RemoteRing};
use crate::fabrics::{Config, TargetInfo};
use crate::layout::{PAYLOAD, Slot, grain_header};
use crate::mapped::Mapped;
use crate::random;
use crate::{Flow, Ring};

/// The most writes that libfabric has at a time.
const MAX_POSTED: usize = 16;

/// A grain's file as libfabric has it registered.
pub struct SourceGrain {
    memory: Memory,
    /// The file itself could not be registered, so slices are copied here before they are sent.
    is_copy: bool,
}

/// A flow's grains, by slot. A write holds its own, so that it can outlast the flow.
pub type SourceGrains = Arc<[Arc<SourceGrain>]>;

/// An initiator's domain.
#[derive(Clone)]
pub struct Source {
    fabric: Arc<Fabric>,
    ring: Ring,
    description: String,
    scope: u32,
    timeout: Duration,
    has_traffic_class: bool,
}

impl Source {
    pub fn open(config: &Config, flow: &Flow) -> Result<Self> {
        let mut interface = config.interface.clone();
        if interface.provider == Provider::Shm {
            // This names the endpoints' files. libfabric would use the process's id, which
            // containers share, and its release 1.17 can crash a target whose peer returns under one name.
            interface.node = format!("mxl-initiator-{:016x}", random());
        }
        Ok(Self {
            fabric: Arc::new(
                Fabric::open(&interface, None, FI_WRITE).trying("speak the SDK's protocol")?,
            ),
            ring: flow.layout().ring,
            description: description(flow.definition()),
            scope: interface.scope,
            timeout: config.options.peer_timeout,
            has_traffic_class: config.options.traffic_class.is_some(),
        })
    }

    /// An adapter cannot pin a read-only mapping before Linux 6.2, nor EFA before libfabric 2.5.
    /// Then the file is mapped for writing, or if that is not allowed, sent from a copy.
    pub fn register(&self, flow: &Flow) -> Result<SourceGrains> {
        if self.has_traffic_class {
            tracing::warn!("FI_XLIO_TRAFFIC_CLASS does not apply to the SDK's protocol");
        }
        let register = |grain: &Mapped| {
            let register = |mapping: io::Result<Mapping>, is_copy| {
                let memory = self.fabric.register(mapping?, FI_WRITE, random())?;
                io::Result::Ok(Arc::new(SourceGrain { memory, is_copy }))
            };
            let writable = || File::options().read(true).write(true).open(&grain.path);
            register(
                Mapping::file(&grain.file, grain.len(), Protection::Read),
                false,
            )
            .or_else(|_| {
                register(
                    Mapping::file(&writable()?, grain.len(), Protection::ReadWrite),
                    false,
                )
            })
            .or_else(|_| register(Mapping::anonymous(grain.len()), true))
            .doing("register with libfabric", &grain.path)
        };
        let grains = flow.media.iter().filter(|_| flow.grains().is_ok());
        grains.map(register).collect()
    }

    /// Goes on with a flow that has replaced the old one.
    pub fn set_flow(&mut self, flow: &Flow) {
        self.ring = flow.layout().ring;
        self.description = description(flow.definition());
    }

    pub fn connect(&self, info: &TargetInfo) -> std::result::Result<Link, Failure> {
        Ok(self.open_link(info, self.check(info)?).trying("connect")?)
    }

    /// The target's ring, if the flow fits it.
    pub fn check(&self, info: &TargetInfo) -> std::result::Result<RemoteRing, Failure> {
        let ours = &self.description;
        if let Some(theirs) = info.extension.as_ref().filter(|it| it.format != *ours) {
            let theirs = theirs.format.replace(char::is_control, " ");
            let reason = format!("the flows differ: the source is {ours}, the target {theirs}");
            return Err(Failure::Mismatch(reason));
        }
        if info
            .bounce
            .is_some_and(|ring| ring.entry_count != info.regions.len() as u64)
        {
            let reason = "the target info does not have one region for each bounce entry";
            return Err(Failure::Mismatch(reason.into()));
        }
        RemoteRing::new(self.ring, &info.regions, info.bounce)
    }

    fn open_link(&self, info: &TargetInfo, ring: RemoteRing) -> io::Result<Link> {
        let (fabric, address) = (&self.fabric, &info.fabric_address);
        let peer_file = address.text().map(ShmFile::open).transpose()?;
        let stride = ring.entry_size.max(PAYLOAD);
        let staging =
            fabric.register(Mapping::anonymous(MAX_POSTED * stride)?, FI_WRITE, random())?;
        let name = match address.socket_address() {
            Some(socket) => {
                let mut name = socket_address_bytes(socket);
                // `sin6_scope_id` must be our index for the link, not the target's.
                if let SocketAddr::V6(_) = socket {
                    name[24..].copy_from_slice(&self.scope.to_ne_bytes());
                }
                name
            }
            None => address.bytes.clone(),
        };
        // The `verbs` of libfabric 1.x resolves the peer's address as the endpoint is opened.
        let described = fabric.entry()?.with_destination(&name)?;
        let mut endpoint = Endpoint::open(fabric, first(&described)?, 0)?;
        if let Some(theirs) = &peer_file {
            let name = FabricAddress {
                bytes: endpoint.name()?,
                ..*address
            };
            theirs.check_version(&ShmFile::open(name.text().unwrap_or_default())?)?;
        }
        endpoint.connect(&name)?;
        let mut link = Link {
            endpoint,
            grains: Arc::default(),
            staging,
            ring,
            regions: info.regions.clone(),
            waiting: VecDeque::new(),
            posted: VecDeque::new(),
            finished: 0,
            acknowledgements: 0,
            open: None,
            is_ordered: fabric.has_connections(),
            is_connected: false,
            is_only_choice: info.flow.is_none(),
            peer_file,
            last_progress: Instant::now(),
            timeout: self.timeout,
        };
        // Without connections only a write shows that the target is there. This one puts back the
        // version in a grain's header, or touches an entry that nothing has announced.
        if !link.is_ordered {
            link.stage(0, 1u32.to_le_bytes().into(), None, Some(Event::Connected));
        }
        Ok(link)
    }
}

/// The file of an endpoint of libfabric's `shm`, which cannot tell that a peer has gone.
struct ShmFile {
    path: PathBuf,
    inode: u64,
    /// Of the file's layout, which changes between releases of libfabric and is not checked there.
    version: u8,
}

impl ShmFile {
    fn open(address: &str) -> io::Result<Self> {
        let name = address.split_once("://").map_or(address, |(_, name)| name);
        if name.contains('/') {
            return Err(io::Error::other(format!(
                "{address:?} is not a shm address"
            )));
        }
        let (path, mut version) = (PathBuf::from("/dev/shm").join(name), [0]);
        let named = |error| io::Error::other(format!("{}: {error}", path.display()));
        let mut file = File::open(&path).map_err(named)?;
        file.read_exact(&mut version).map_err(named)?;
        Ok(Self {
            inode: file.metadata()?.ino(),
            version: version[0],
            path,
        })
    }

    fn check_version(&self, ours: &Self) -> io::Result<()> {
        match (self.version, ours.version) {
            (theirs, ours) if theirs == ours => Ok(()),
            (theirs, ours) => Err(io::Error::other(format!(
                "the target's libfabric has version {theirs} of shm, and ours {ours}: load the same libfabric.so.1 at both ends"
            ))),
        }
    }

    fn is_gone(&self) -> bool {
        !(self.path.metadata()).is_ok_and(|about| about.ino() == self.inode)
    }
}

enum Bytes {
    /// Of the source's slot, at the same offsets as the target's.
    Grain(Arc<SourceGrain>, Range<usize>),
    /// For the start of the region.
    Staged(Vec<u8>),
}

struct Write {
    bytes: Bytes,
    region: usize,
    data: Option<u32>,
    /// What to report once it and all before it have completed.
    event: Option<Event>,
    is_complete: bool,
}

/// The endpoint comes first, so that it is closed before the memory that it sends from.
pub struct Link {
    endpoint: Endpoint,
    grains: SourceGrains,
    /// One part for each write that can be posted.
    staging: Memory,
    ring: RemoteRing,
    regions: Vec<RemoteRegion>,
    waiting: VecDeque<Write>,
    posted: VecDeque<Write>,
    /// How many writes have left `posted`. A write's context is its number, from 1.
    finished: usize,
    /// Batches of samples that have landed, which is all that this protocol acknowledges.
    acknowledgements: usize,
    /// The grain whose whole header the target has.
    open: Option<u64>,
    /// Whether writes act in the order of posting, as on a connection.
    is_ordered: bool,
    is_connected: bool,
    /// The target's info has no native protocol.
    is_only_choice: bool,
    peer_file: Option<ShmFile>,
    last_progress: Instant,
    timeout: Duration,
}

impl Link {
    /// Call it before the first grain is sent.
    pub fn set_flow(&mut self, ring: RemoteRing, grains: SourceGrains) {
        (self.ring, self.grains) = (ring, grains);
    }

    /// Lets the writes of a flow that has ended finish without a report.
    pub fn forget_flow(&mut self) {
        for write in self.waiting.iter_mut().chain(&mut self.posted) {
            write
                .event
                .take_if(|event| !matches!(event, Event::Connected));
        }
        (self.grains, self.acknowledgements, self.open) = (Arc::default(), 0, None);
    }

    pub fn is_connected(&self) -> bool {
        self.is_connected
    }

    /// Whether the target has owed an answer for the whole timeout.
    pub fn is_overdue(&self) -> bool {
        let is_owed = !(self.is_connected && self.waiting.is_empty() && self.posted.is_empty());
        is_owed && self.last_progress.elapsed() > self.timeout
    }

    pub fn arm(&self, sleep: &mut Sleep) {
        self.endpoint.arm(sleep);
        if self.posted.is_empty() && !self.waiting.is_empty() {
            sleep.shorten();
        }
    }

    pub fn poll(&mut self) -> std::result::Result<Option<Event>, Failure> {
        let event = self
            .try_poll()
            .map_err(|error| Failure::Lost(error.to_string()))?;
        self.is_connected |= matches!(event, Some(Event::Connected));
        Ok(event)
    }

    fn try_poll(&mut self) -> io::Result<Option<Event>> {
        if self.acknowledgements != 0 {
            self.acknowledgements -= 1;
            return Ok(Some(Event::Acknowledged));
        }
        loop {
            while let Some(Write { event, .. }) =
                self.posted.pop_front_if(|write| write.is_complete)
            {
                self.finished += 1;
                if event.is_some() {
                    return Ok(event);
                }
            }
            self.post()?;
            let done = self.endpoint.next_completion().map_err(|error| {
                io::Error::other(format!(
                    "a write failed ({error}): the target has gone, or has restarted with other keys"
                ))
            })?;
            let Some(done) = done else { break };
            let position = done.op_context.wrapping_sub(self.finished + 1);
            if let Some(write) = self.posted.get_mut(position) {
                (write.is_complete, self.last_progress) = (true, Instant::now());
            }
        }
        // Each call to a `shm` target takes one of its 256 places for good, so the first is kept.
        let keeps_calling = self.peer_file.is_some() && !self.is_connected;
        // When its connection closes, the SDK's target listens on a new port unless it was given one.
        let keeps_connection = self.is_only_choice && self.is_ordered && self.is_connected;
        match self.endpoint.next_event() {
            Some(CmEvent::Connected) => Ok(Some(Event::Connected)),
            Some(CmEvent::Ended(error)) => Err(error),
            _ if self.is_overdue() && !keeps_calling && !keeps_connection => {
                Err(io::Error::other("the target does not answer"))
            }
            _ if self.last_progress.elapsed() > Duration::from_millis(100)
                && self.peer_file.as_ref().is_some_and(ShmFile::is_gone) =>
            {
                Err(io::Error::other("the target has closed"))
            }
            _ => Ok(None),
        }
    }

    fn post(&mut self) -> io::Result<()> {
        while self.posted.len() < MAX_POSTED
            && let Some(write) = self.waiting.front()
            // The target must see the immediate data in order.
            && (self.is_ordered || write.data.is_none() || self.posted.is_empty())
        {
            let number = self.finished + self.posted.len() + 1;
            let (memory, bytes, offset) = match &write.bytes {
                Bytes::Grain(grain, bytes) => (&grain.memory, bytes.clone(), bytes.start),
                Bytes::Staged(bytes) => {
                    let start = number % MAX_POSTED * (self.staging.len() / MAX_POSTED);
                    self.staging.write(start, bytes);
                    (&self.staging, start..start + bytes.len(), 0)
                }
            };
            let region = self.regions[write.region];
            let to = RmaIov {
                addr: region.addr.wrapping_add(offset as u64),
                len: bytes.len(),
                key: region.rkey,
            };
            // SAFETY: the link holds both kinds of memory, and drops its endpoint first.
            if !unsafe { self.endpoint.write(memory, bytes, to, write.data, number) }? {
                break;
            }
            self.posted.extend(self.waiting.pop_front());
        }
        Ok(())
    }

    fn push(&mut self, write: Write) {
        if self.waiting.is_empty() && self.posted.is_empty() {
            self.last_progress = Instant::now();
        }
        self.waiting.push_back(write);
    }

    fn stage(&mut self, region: u64, bytes: Vec<u8>, data: Option<u32>, event: Option<Event>) {
        self.push(Write {
            bytes: Bytes::Staged(bytes),
            region: region as usize,
            data,
            event,
            is_complete: false,
        });
    }

    /// The fields of a grain's header, and for a grain that is new to the target all 8 KiB of it.
    fn header(&mut self, flow: &Flow, slot: Slot) -> Result<Vec<u8>> {
        let mut header = grain_header(slot, flow.layout().ring.unit_size(), flow.grains()?.slices);
        if self.open.replace(slot.index) != Some(slot.index) {
            let fields = header.len();
            header.resize(PAYLOAD, 0);
            flow.grain_file(slot.index)
                .read(fields, &mut header[fields..]);
        }
        Ok(header)
    }
}

impl link::Link for Link {
    fn open_grain(&mut self, flow: &Flow, index: u64) -> Result<()> {
        self.open = None;
        let header = self.header(flow, Slot::opened(index))?;
        self.stage(index % self.ring.count, header, None, None);
        Ok(())
    }

    fn write_grain(
        &mut self,
        flow: &Flow,
        index: u64,
        bytes: Range<usize>,
        is_last: bool,
    ) -> Result<()> {
        let grain = self.grains[(index % self.grains.len() as u64) as usize].clone();
        if grain.is_copy {
            grain
                .memory
                .copy_from(flow.grain_file(index), bytes.clone());
        }
        let mut start = bytes.start;
        loop {
            let end = bytes.end.min(start.saturating_add(self.endpoint.max_write));
            self.push(Write {
                bytes: Bytes::Grain(grain.clone(), start..end),
                region: (index % self.ring.count) as usize,
                data: None,
                event: (is_last && end == bytes.end).then_some(Event::Landed),
                is_complete: false,
            });
            if end == bytes.end {
                return Ok(());
            }
            start = end;
        }
    }

    fn commit_grain(&mut self, flow: &Flow, slot: Slot, _: u64) -> Result<()> {
        let (header, region) = (self.header(flow, slot)?, slot.index % self.ring.count);
        let data = grain_data(region, slot.valid);
        self.stage(region, header, Some(data), Some(Event::Acknowledged));
        Ok(())
    }

    fn write_samples(&mut self, entry: u64, bytes: Vec<u8>) -> Result<()> {
        self.stage(entry, bytes, Some(entry as u32), Some(Event::Landed));
        Ok(())
    }

    fn commit_samples(&mut self, _: u64, _: u64) -> Result<()> {
        self.acknowledgements += 1;
        Ok(())
    }
}
