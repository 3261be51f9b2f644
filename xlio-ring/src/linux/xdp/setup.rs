//! Opening: the lock, the shared memory, a socket for each queue, and the program.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use super::queue::Kind;
use super::receiver::Receiver;
use super::transmitter::{TX_CHUNKS, Transmitter};
use super::{CHUNK, MAX_PIECES, XdpRing};
use crate::linux::error::{Context, OpenError};
use crate::linux::interface::Interface;
use crate::linux::mapping::Mapping;
use crate::linux::packet::sender::{self, Sender};
use crate::linux::steering::bpf::{self, Map};
use crate::linux::steering::program::Hook;
use crate::linux::sys::{Fd, errno, syscall};
use crate::{Capabilities, Pool, RingOptions, RingStats, Steering};

/// Receive chunks for all queues together: a 4 MB window fits beside those that are lent.
const RX_CHUNKS: usize = 2048;
/// A driver needs about this many to keep a queue running.
const MIN_QUEUE_CHUNKS: usize = 512;
/// How many queues to try when the driver does not say how many it has.
const MAX_PROBED_QUEUES: u32 = 32;
/// The kernel leaves this much of a chunk free before a received frame.
const HEADROOM: usize = 256;

const SKB_MODE: u32 = 1 << 1;
const DRV_MODE: u32 = 1 << 2;

/// A ring whose sockets are bound, and which has yet to receive anything.
pub(super) struct Bound {
    pub(super) receivers: Vec<Receiver>,
    pub(super) tx: Transmitter,
    pub(super) umem: Arc<Mapping>,
    pub(super) sender: Option<Fd>,
    pub(super) lock: Fd,
    /// The flags of the first socket's binding.
    pub(super) mode: u16,
    pub(super) generic: bool,
}

/// Which modes a ring may have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Copying {
    Never,
    IfNeeded,
    Always,
}

/// The receive chunks in all, and the most that one queue can get.
pub(super) fn chunks(interface: &Interface) -> (usize, usize) {
    let queues = interface.queues.unwrap_or(1) as usize;
    let all = RX_CHUNKS.max(queues * MIN_QUEUE_CHUNKS);
    (all, all / queues)
}

pub(super) fn memory_len(interface: &Interface) -> usize {
    (chunks(interface).0 + TX_CHUNKS) * CHUNK
}

impl Bound {
    /// The steps that need privileges. `memory` maps so many bytes.
    pub(super) fn open(
        interface: &Interface,
        options: &RingOptions,
        copying: Copying,
        memory: impl FnOnce(usize) -> io::Result<Mapping>,
    ) -> Result<(Self, Steering), OpenError> {
        if interface.loopback {
            return Err(OpenError::Unsupported("xdp on the loopback device"));
        }
        let min_fd = options.min_fd;
        let first = socket(min_fd)?;
        let queues = interface.queues.unwrap_or(MAX_PROBED_QUEUES);
        let flows = Steering::flow_map(min_fd).needing("CAP_BPF", "create a BPF map")?;
        let sockets =
            Map::<u32>::sockets(queues, min_fd).needing("CAP_NET_ADMIN", "create a BPF map")?;
        let lock = lock(interface.index)?.raised(min_fd);

        let (chunks, most) = chunks(interface);
        let umem = memory(memory_len(interface))
            .and_then(|umem| register(&first, umem))
            .to("pin packet memory")?;
        let tx = (Kind::Tx.create(&first, TX_CHUNKS))
            .and_then(|()| Kind::Completion.create(&first, TX_CHUNKS))
            .and_then(|()| Transmitter::map(&first, umem.clone(), chunks))
            .to("create AF_XDP queues")?;
        let mut receivers = vec![receiver(first, most)?];
        let mode = bind_first(receivers[0].socket(), interface, copying)?;
        for queue in 1..queues {
            let socket = socket(min_fd)?;
            // The kernel wants one on each socket, although only the first transmits.
            (Kind::Completion.create(&socket, 1)).to("create AF_XDP queues")?;
            let receiver = receiver(socket, most)?;
            let owner = receivers[0].socket().raw();
            match bind(
                receiver.socket(),
                interface.index,
                queue,
                libc::XDP_SHARED_UMEM,
                owner,
            ) {
                Err(error) if errno(&error) == libc::EINVAL && interface.queues.is_none() => break,
                result => or_busy(result, "bind an AF_XDP socket")?,
            }
            receivers.push(receiver);
        }
        for (queue, receiver) in receivers.iter().enumerate() {
            (sockets.insert(&(queue as u32), receiver.socket().raw() as u32))
                .to("register an AF_XDP socket")?;
        }
        let zero_copy = mode & libc::XDP_ZEROCOPY != 0;
        // The program keeps the map of sockets.
        let (link, generic) = attach(interface, &flows.0, &sockets.0, zero_copy)?;
        let sender = (!zero_copy).then(|| Sender::open(interface.index));
        let bound = Self {
            receivers,
            tx,
            umem,
            sender: sender.transpose()?.map(|sender| sender.raised(min_fd)),
            lock,
            mode,
            generic,
        };
        Ok((bound, Steering::for_xdp(flows, link.raised(min_fd))))
    }

    pub(super) fn start(
        mut self,
        interface: &Interface,
        steering: Option<Steering>,
        options: &RingOptions,
    ) -> Result<XdpRing, OpenError> {
        let (chunks, _) = chunks(interface);
        let share = chunks / self.receivers.len();
        for (queue, receiver) in self.receivers.iter_mut().enumerate() {
            receiver.provide(queue * share..(queue + 1) * share);
        }
        let zero_copy = self.mode & libc::XDP_ZEROCOPY != 0;
        let waiter = (self.receivers.len() > 1)
            .then(|| waiter(&self.receivers))
            .transpose();
        Ok(XdpRing {
            steering,
            generic: self.generic,
            waiter: waiter
                .to("create an epoll set")?
                .map(|fd| fd.raised(options.min_fd)),
            receivers: self.receivers,
            first: 0,
            share,
            tx: self.tx,
            max_frame: if self.mode & libc::XDP_USE_SG != 0 && zero_copy {
                4 * CHUNK
            } else {
                CHUNK
            },
            capabilities: Capabilities {
                max_tso: if zero_copy { 0 } else { sender::MAX_TSO },
                max_tx_spans: sender::MAX_SPANS,
                max_rx_pieces: MAX_PIECES,
                exclusive: true,
            },
            sender: self.sender.map(Sender::new),
            backlog: false,
            unbound: false,
            pool: Pool::with_chunks(options.pool_limit, self.umem.clone(), CHUNK, chunks),
            umem: self.umem,
            stats: RingStats::default(),
            interface: *interface,
            lock: self.lock,
        })
    }
}

impl XdpRing {
    /// Without a back end named in `options`, it opens with zero-copy or not at all.
    pub fn open(interface: &Interface, options: &RingOptions) -> Result<Self, OpenError> {
        let copying = options
            .backend
            .map_or(Copying::Never, |_| Copying::IfNeeded);
        let (bound, steering) = Bound::open(interface, options, copying, Mapping::anonymous)?;
        bound.start(interface, Some(steering), options)
    }
}

fn receiver(socket: Fd, chunks: usize) -> Result<Receiver, OpenError> {
    (Kind::Rx.create(&socket, chunks))
        .and_then(|()| Kind::Fill.create(&socket, chunks))
        .and_then(|()| Receiver::map(socket, chunks))
        .to("create AF_XDP queues")
}

fn socket(min_fd: RawFd) -> Result<Fd, OpenError> {
    match Fd::socket(libc::AF_XDP, libc::SOCK_RAW, 0) {
        Err(error) if errno(&error) == libc::EAFNOSUPPORT => {
            Err(OpenError::Unsupported("AF_XDP in this kernel"))
        }
        result => Ok(result
            .needing("CAP_NET_RAW", "open an AF_XDP socket")?
            .raised(min_fd)),
    }
}

/// An abstract socket's name belongs to one network namespace, and is freed when its holder dies.
fn lock(ifindex: u32) -> Result<Fd, OpenError> {
    let socket = Fd::socket(libc::AF_UNIX, libc::SOCK_STREAM, 0).to("open a socket")?;
    let name = format!("\0xlio-ring/xdp/{ifindex}");
    let address = [&(libc::AF_UNIX as u16).to_ne_bytes(), name.as_bytes()].concat();
    match socket.bind(&address[..]) {
        Err(error) if errno(&error) == libc::EADDRINUSE => Err(OpenError::Held),
        result => result.map(|()| socket).to("lock the interface"),
    }
}

fn register(socket: &Fd, umem: Mapping) -> io::Result<Arc<Mapping>> {
    /// The first version of `struct xdp_umem_reg`.
    #[repr(C)]
    struct Registration {
        start: u64,
        len: u64,
        chunk_size: u32,
        headroom: u32,
    }
    let (start, len) = (umem.start() as u64, umem.len() as u64);
    let registration = Registration {
        start,
        len,
        chunk_size: CHUNK as u32,
        headroom: 0,
    };
    socket.set(libc::SOL_XDP, libc::XDP_UMEM_REG, &registration)?;
    Ok(Arc::new(umem))
}

/// Binds in the best mode that works, and returns its flags.
fn bind_first(socket: &Fd, interface: &Interface, copying: Copying) -> Result<u16, OpenError> {
    let one_chunk = interface.mtu as usize + 18 <= CHUNK - HEADROOM;
    let modes = [
        (
            libc::XDP_ZEROCOPY | libc::XDP_USE_SG,
            copying != Copying::Always,
        ),
        (libc::XDP_ZEROCOPY, copying != Copying::Always && one_chunk),
        // Generic XDP sees frames after they were coalesced, whatever the MTU.
        (libc::XDP_COPY | libc::XDP_USE_SG, copying != Copying::Never),
    ];
    for (mode, _) in modes.into_iter().filter(|&(_, usable)| usable) {
        match bind(
            socket,
            interface.index,
            0,
            mode | libc::XDP_USE_NEED_WAKEUP,
            0,
        ) {
            Err(error) if matches!(errno(&error), libc::EOPNOTSUPP | libc::EINVAL) => {}
            result => return or_busy(result, "bind an AF_XDP socket").map(|()| mode),
        }
    }
    Err(OpenError::Unsupported(
        "multi-buffer AF_XDP before Linux 6.6",
    ))
}

fn bind(socket: &Fd, ifindex: u32, queue: u32, flags: u16, owner: RawFd) -> io::Result<()> {
    let address = libc::sockaddr_xdp {
        sxdp_family: libc::AF_XDP as u16,
        sxdp_flags: flags,
        sxdp_ifindex: ifindex,
        sxdp_queue_id: queue,
        sxdp_shared_umem_fd: owner as u32,
    };
    patiently(Duration::from_secs(1), || socket.bind(&address))
}

/// The link, and whether the program runs in generic mode.
fn attach(
    interface: &Interface,
    flows: &Fd,
    sockets: &Fd,
    zero_copy: bool,
) -> Result<(Fd, bool), OpenError> {
    let program = bpf::load(Hook::xdp(sockets, interface), flows)
        .needing("CAP_NET_ADMIN", "load the XDP program")?;
    let link = |mode| {
        let attempt = || bpf::link(&program, interface.index, bpf::ATTACH_XDP, mode);
        patiently(Duration::from_millis(100), attempt).map(|link| (link, mode == SKB_MODE))
    };
    // Native XDP on veth turns the peer's segmentation offload off. On a bond, which reports no
    // queues, it runs on the devices below, whose frames our sockets would refuse.
    let native = zero_copy || !interface.veth && interface.queues.is_some();
    let result = match link(if native { DRV_MODE } else { SKB_MODE }) {
        Err(error) if native && !zero_copy && !is_busy(&error) => link(SKB_MODE),
        result => result,
    };
    or_busy(result, "attach the XDP program")
}

fn is_busy(error: &io::Error) -> bool {
    matches!(errno(error), libc::EBUSY | libc::EEXIST)
}

fn or_busy<T>(result: io::Result<T>, action: &'static str) -> Result<T, OpenError> {
    match result {
        Err(error) if is_busy(&error) => Err(OpenError::Busy),
        result => result.to(action),
    }
}

/// The kernel frees a closed socket's queue, or a dead process's program, a moment later.
fn patiently<T>(limit: Duration, attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let start = std::time::Instant::now();
    loop {
        match attempt() {
            Err(error) if is_busy(&error) && start.elapsed() < limit => {
                let pause = libc::timespec {
                    tv_sec: 0,
                    tv_nsec: 2_000_000,
                };
                // SAFETY: the kernel only reads `pause`.
                let _ = unsafe { syscall!(SYS_nanosleep, &raw const pause, 0) };
            }
            result => return result,
        }
    }
}

/// One descriptor that is readable when any of the sockets is.
fn waiter(receivers: &[Receiver]) -> io::Result<Fd> {
    // SAFETY: no pointers, and the result is a new descriptor.
    let set = unsafe { Fd::new(syscall!(SYS_epoll_create1, libc::EPOLL_CLOEXEC)?) };
    let event = libc::epoll_event {
        events: libc::EPOLLIN as u32,
        u64: 0,
    };
    for socket in receivers.iter().map(|receiver| receiver.socket().raw()) {
        // SAFETY: the kernel only reads `event`.
        unsafe {
            syscall!(
                SYS_epoll_ctl,
                set.raw(),
                libc::EPOLL_CTL_ADD,
                socket,
                &raw const event
            )?
        };
    }
    Ok(set)
}
