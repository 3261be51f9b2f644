//! One adapter: its two sides, and the processes that have it open.

use std::collections::BTreeMap;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SocketFlags,
};
use xlio_shm::Mapping;

use crate::bus::{Process, number};
use crate::objects::{Objects, READY_TO_SEND, REQUEST};
use crate::packet::Parsed;
use crate::receive::Arrival;
use crate::steering::{Destination, Rule, Table};
use crate::wire::Wire;
use crate::{Bus, Doorbell, Faults, Operation, Record};

pub const PAGE: usize = 4096;
/// The pages of doorbell registers come before it.
pub const CLOCK_PAGE: usize = 8;
const PAGES_LEN: usize = (CLOCK_PAGE + 1) * PAGE;
/// Most frames or WQEs from one source in one step.
const BURST: usize = 64;

/// The registers that a process maps.
pub struct Pages(OwnedFd, Mapping);

impl Pages {
    fn new() -> io::Result<Self> {
        let file =
            rustix::fs::memfd_create("/dev/infiniband/uverbs", rustix::fs::MemfdFlags::CLOEXEC)?;
        rustix::fs::ftruncate(&file, PAGES_LEN as u64)?;
        let mapping = Mapping::at(&file, 0, PAGES_LEN)?;
        Ok(Self(file, mapping))
    }

    fn register(&self, offset: usize) -> &AtomicU64 {
        self.1.field(offset)
    }

    /// What was written to a send queue's two registers since the last look.
    pub fn take_doorbells(&self, register: usize) -> [u64; 2] {
        [0, 256].map(|twin| {
            self.register(register / 4 * PAGE + 0x800 + register % 4 * 512 + twin)
                .swap(0, SeqCst)
        })
    }
}

/// One opening of the device.
pub struct Context {
    pub id: u32,
    socket: OwnedFd,
    pub process: Process,
    pub pages: Pages,
    pub objects: Objects,
}

/// What all contexts share.
#[derive(Default)]
pub struct State {
    pub faults: Faults,
    pub record: Record,
    table: Table,
}

impl State {
    fn count(&mut self, rule: &Rule, change: isize) {
        let count = match rule.takes {
            _ if rule.matches_nothing() => return,
            true => &mut self.record.taking_rules,
            false => &mut self.record.copying_rules,
        };
        *count = count.wrapping_add_signed(change);
    }

    pub fn add_rule(&mut self, rule: &Rule, destination: Destination) -> Result<(), i32> {
        if self.faults.no_icmp_rules && rule.is_for_icmp() {
            return Err(libc::EOPNOTSUPP);
        }
        self.record.flow_tables += u32::from(!self.table.has_table_for(rule));
        self.table
            .add(rule, destination)
            .map(|()| self.count(rule, 1))
    }

    pub fn remove_rule(&mut self, rule: &Rule, destination: Destination) {
        self.table.remove(rule, destination);
        self.count(rule, -1);
    }

    /// The memory of a process that has just died is no fault of its own.
    fn blame(&mut self, process: &Process, violation: Option<String>) {
        self.record
            .violations
            .extend(violation.filter(|_| !process.is_gone));
    }
}

struct Port {
    host: Wire,
    wire: Wire,
}

/// Where a frame that meets the flow table has come from.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// The wire of this port.
    Wire(usize),
    /// The kernel's own interface.
    Kernel,
    /// A send queue of this context.
    Context(u32),
}

pub struct Device {
    listener: OwnedFd,
    ports: Vec<Port>,
    contexts: BTreeMap<u32, Context>,
    last_context: u32,
    started: Instant,
    pub state: State,
}

impl Device {
    pub fn new(socket: &Path, sides: &[[String; 2]]) -> io::Result<Self> {
        let _ = std::fs::remove_file(socket);
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let listener = net::socket_with(
            net::AddressFamily::UNIX,
            net::SocketType::SEQPACKET,
            flags,
            None,
        )?;
        net::bind(&listener, &net::SocketAddrUnix::new(socket)?)?;
        net::listen(&listener, 16)?;
        let port = |[host, wire]: &[String; 2]| {
            Ok(Port {
                host: Wire::open(host)?,
                wire: Wire::open(wire)?,
            })
        };
        Ok(Self {
            listener,
            ports: sides.iter().map(port).collect::<io::Result<_>>()?,
            contexts: BTreeMap::new(),
            last_context: 0,
            started: Instant::now(),
            state: State::default(),
        })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        (self
            .ports
            .iter()
            .flat_map(|port| [&port.host.socket, &port.wire.socket]))
        .chain((!self.state.faults.defers_opening).then_some(&self.listener))
        .chain(self.contexts.values().map(|context| &context.socket))
        .map(AsRawFd::as_raw_fd)
    }

    fn ticks(&self) -> u64 {
        self.started.elapsed().as_nanos() as u64 / 4 + self.state.faults.clock_offset
    }

    /// Does what there is to do, and says whether there was anything.
    pub fn step(&mut self) -> bool {
        let mut worked = !self.state.faults.defers_opening && self.accept().is_ok();
        let (ticks, is_fatal) = (self.ticks(), std::mem::take(&mut self.state.faults.fatal));
        let (state, ports, mut looped) = (&mut self.state, &self.ports, Vec::new());
        self.contexts.retain(|_, context| {
            context
                .pages
                .register(CLOCK_PAGE * PAGE)
                .store(ticks.to_be(), SeqCst);
            if let Some(pipe) = context.objects.events.as_ref().filter(|_| is_fatal) {
                const DEVICE_FATAL: u64 = 8;
                let _ =
                    rustix::io::write(pipe, [0, DEVICE_FATAL].map(u64::to_le_bytes).as_flattened());
            }
            worked |= context.transmit(ports, ticks, &mut looped, state);
            let served = context.serve(state);
            worked |= served != Some(false);
            if served.is_none() {
                context
                    .objects
                    .rules
                    .values()
                    .for_each(|(rule, destination)| state.remove_rule(rule, *destination));
            }
            served.is_some()
        });
        state.record.objects = self
            .contexts
            .values()
            .map(|context| context.objects.len())
            .sum();

        looped
            .iter()
            .for_each(|(packet, source)| self.steer(packet, *source));
        for index in 0..self.ports.len() {
            for _ in 0..BURST {
                let port = &mut self.ports[index];
                let (outgoing, incoming) = (port.host.receive(), port.wire.receive());
                if outgoing.is_none() && incoming.is_none() {
                    break;
                }
                worked = true;
                for packet in outgoing.iter().flatten() {
                    self.ports[index].wire.send(packet);
                    if is_group(packet) {
                        self.steer(packet, Source::Kernel);
                    }
                }
                (incoming.iter().flatten())
                    .for_each(|packet| self.steer(packet, Source::Wire(index)));
            }
        }
        self.contexts
            .values_mut()
            .for_each(|context| context.interrupt(&mut self.state));
        worked
    }

    fn accept(&mut self) -> io::Result<()> {
        let socket = net::accept_with(&self.listener, SocketFlags::CLOEXEC)?;
        let id = net::sockopt::socket_peercred(&socket)?
            .pid
            .as_raw_nonzero()
            .get();
        self.last_context += 1;
        let process = Process {
            id,
            regions: BTreeMap::new(),
            is_gone: false,
        };
        let context = Context {
            id: self.last_context,
            socket,
            process,
            pages: Pages::new()?,
            objects: Objects::default(),
        };
        self.contexts.insert(context.id, context);
        Ok(())
    }

    fn steer(&mut self, frame: &[u8], source: Source) {
        // Linux blocks the loop from its own interface back to itself.
        let kernel = match source {
            Source::Wire(port) => Some(port),
            Source::Kernel => None,
            Source::Context(_) => Some(0),
        };
        let Some(parsed) = Parsed::new(frame) else {
            return kernel
                .into_iter()
                .for_each(|port| _ = self.ports[port].host.send(frame));
        };
        let ((mut destinations, goes_on), ticks) =
            (self.state.table.look_up(frame, &parsed), self.ticks());
        destinations
            .retain(|&(context, ..)| !is_group(frame) || source != Source::Context(context));
        let mark = destinations.last().map_or(0, |&(_, _, tag, _)| tag);
        for (context, queue, tag, hash) in destinations {
            let Context {
                objects, process, ..
            } = self
                .contexts
                .get_mut(&context)
                .expect("rules go with their context");
            let (queue, completions) = objects
                .receivers
                .get_mut(&queue)
                .expect("a rule keeps its queue");
            let completions = &mut objects
                .completions
                .get_mut(completions)
                .expect("a queue keeps its own")
                .queue;
            let State { faults, record, .. } = &mut self.state;
            let result = queue.deliver(
                &Arrival {
                    frame,
                    parsed,
                    tag,
                    ticks,
                    hash: crate::steering::hash(hash, frame, &parsed),
                },
                process,
                completions,
                faults,
                record,
            );
            self.state.blame(process, result.err());
        }
        if let Some(port) = kernel.filter(|_| goes_on) {
            self.ports[port].host.send(frame);
            let violation = (mark != 0).then(|| format!("the kernel's copy got skb->mark {mark}"));
            self.state.record.violations.extend(violation);
        }
    }
}

/// Multicast and broadcast leave the port, and are also looped back to its other users.
fn is_group(frame: &[u8]) -> bool {
    frame[0] & 1 != 0
}

impl Context {
    /// Answers a command, and says whether there was one. `None` when the process has closed the device.
    fn serve(&mut self, state: &mut State) -> Option<bool> {
        let (mut request, mut space) = (
            [0; REQUEST],
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
        );
        let mut control = RecvAncillaryBuffer::new(&mut space);
        match net::recvmsg(
            &self.socket,
            &mut [IoSliceMut::new(&mut request)],
            &mut control,
            RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC,
        ) {
            Err(rustix::io::Errno::AGAIN) => return Some(false),
            Ok(message) if message.bytes == REQUEST => {}
            _ => return None,
        }
        let passed = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        drop(control);
        let (operation, result) = self.execute(&request, passed, state);
        let reply = result.map_or_else(
            |errno| [errno as u64, 0, 0],
            |[first, second]| [0, first, second],
        );
        let pages = [self.pages.0.as_fd()];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if operation == Operation::Map && result.is_ok() {
            control.push(SendAncillaryMessage::ScmRights(&pages));
        }
        let reply = reply.map(u64::to_ne_bytes);
        net::sendmsg(
            &self.socket,
            &[IoSlice::new(reply.as_flattened())],
            &mut control,
            net::SendFlags::NOSIGNAL,
        )
        .ok()
        .map(|_| true)
    }

    fn transmit(
        &mut self,
        ports: &[Port],
        ticks: u64,
        looped: &mut Vec<(Vec<u8>, Source)>,
        state: &mut State,
    ) -> bool {
        let mut worked = false;
        for sender in self.objects.senders.values_mut() {
            let doorbells = self
                .pages
                .take_doorbells(sender.register)
                .into_iter()
                .enumerate();
            for (register, value) in doorbells
                .filter(|&(_, value)| value != 0)
                .map(|(index, value)| (index, value.to_ne_bytes()))
            {
                let is_sound = number(&value[4..7]) == u64::from(sender.queue.number)
                    && sender.state == READY_TO_SEND;
                let rung = if is_sound {
                    sender.queue.ring(&mut self.process)
                } else {
                    Err(format!("a stray doorbell: {value:02x?}"))
                };
                state.blame(&self.process, rung.err());
                if state.faults.dry {
                    let mut record = [0; 8];
                    self.process.read(sender.queue.record, &mut record);
                    state.record.doorbells.push(Doorbell {
                        register,
                        value,
                        record,
                        descriptors: Vec::new(),
                    });
                }
            }
            let completions = &mut self
                .objects
                .completions
                .get_mut(&sender.completions)
                .expect("a queue keeps its own")
                .queue;
            sender.queue.ticks = ticks;
            for _ in 0..BURST {
                let now = Instant::now();
                let may_send = !state.faults.paused && sender.free_at <= now;
                let Some(sent) = may_send
                    .then(|| {
                        sender
                            .queue
                            .step(&mut self.process, completions, &mut state.faults)
                    })
                    .flatten()
                else {
                    break;
                };
                worked = true;
                for packet in sent.packets.iter().filter(|_| !state.faults.mute) {
                    // A frame for the port's own address does not leave it.
                    let is_own = packet[..6] == packet[6..12];
                    if is_own || is_group(packet) {
                        looped.push((packet.clone(), Source::Context(self.id)));
                    }
                    if !is_own {
                        ports.iter().any(|port| port.wire.send(packet));
                    }
                }
                let bits = 8 * sent.packets.iter().map(Vec::len).sum::<usize>() as u64;
                sender.free_at = now
                    + Duration::from_nanos(
                        (bits * 1_000_000).checked_div(sender.kbps).unwrap_or(0),
                    );
                let record = &mut state.record;
                record.sent += sent.packets.len() as u64;
                record.segmented += u64::from(sent.packets.len() > 1);
                record.inlined += u64::from(sent.pointers.is_empty() && !sent.packets.is_empty());
                record.last_pointer = sent.pointers.last().copied().unwrap_or(record.last_pointer);
                record.send_completions += u64::from(sent.completed);
                if let Some(doorbell) = record.doorbells.last_mut().filter(|_| state.faults.dry) {
                    doorbell.descriptors.push(sent.descriptor);
                }
                state.blame(&self.process, sent.violation);
            }
        }
        worked
    }

    fn interrupt(&mut self, state: &mut State) {
        let arming = u64::from_be(self.pages.register(0x20).swap(0, SeqCst));
        if arming != 0 && !self.objects.has_made(arming as u32) {
            state
                .record
                .violations
                .push(format!("a stray arming: {arming:#x}"));
        }
        for completions in self.objects.completions.values_mut() {
            if arming != 0 {
                completions.queue.read_arming(&mut self.process);
            }
            let (channel, cookie) = completions.event;
            if let Some(pipe) = self
                .objects
                .channels
                .get(&channel)
                .filter(|_| completions.queue.takes_event())
            {
                state.record.interrupts += 1;
                let _ = rustix::io::write(pipe, &cookie.to_ne_bytes());
            }
        }
    }
}
