//! Opening: the lock, the shared memory, a socket for each queue, and the program.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use super::queue::{Kind, Queue};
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

impl XdpRing {
    /// Without a back end named in `options`, it opens with zero-copy or not at all.
    pub fn open(interface: &Interface, options: &RingOptions) -> Result<Self, OpenError> {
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

        let chunks = RX_CHUNKS.max(interface.queues.unwrap_or(1) as usize * MIN_QUEUE_CHUNKS);
        let umem = register(&first, chunks + TX_CHUNKS).to("pin packet memory")?;
        let most = chunks / interface.queues.unwrap_or(1) as usize;
        let tx = Transmitter::new(&first, umem.clone(), chunks).to("create AF_XDP queues")?;
        let mut receivers = vec![Receiver::new(first, most).to("create AF_XDP queues")?];
        let mode = bind_first(receivers[0].socket(), interface, options.backend.is_none())?;
        for queue in 1..queues {
            let socket = socket(min_fd)?;
            // The kernel wants one on each socket, although only the first transmits.
            let receiver = Queue::<u64>::new(&socket, Kind::Completion, 1)
                .and_then(|_| Receiver::new(socket, most))
                .to("create AF_XDP queues")?;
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

        let share = chunks / receivers.len();
        for (queue, receiver) in receivers.iter_mut().enumerate() {
            receiver.provide(queue * share..(queue + 1) * share);
            (sockets.insert(&(queue as u32), receiver.socket().raw() as u32))
                .to("register an AF_XDP socket")?;
        }
        let zero_copy = mode & libc::XDP_ZEROCOPY != 0;
        let (link, generic) = attach(interface, &flows.0, &sockets.0, zero_copy)?;
        let sender = match zero_copy {
            true => None,
            false => Some(Sender::new(Sender::open(interface.index)?.raised(min_fd))),
        };
        let waiter = (receivers.len() > 1)
            .then(|| waiter(&receivers))
            .transpose();
        Ok(Self {
            steering: Steering::for_xdp(flows, link.raised(min_fd)),
            generic,
            waiter: waiter
                .to("create an epoll set")?
                .map(|fd| fd.raised(min_fd)),
            receivers,
            first: 0,
            share,
            tx,
            max_frame: if mode & libc::XDP_USE_SG != 0 && zero_copy {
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
            sender,
            backlog: false,
            unbound: false,
            pool: Pool::with_chunks(options.pool_limit, umem.clone(), CHUNK, chunks),
            umem,
            stats: RingStats::default(),
            interface: *interface,
            sockets: sockets.0,
            lock,
        })
    }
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

fn register(socket: &Fd, chunks: usize) -> io::Result<Arc<Mapping>> {
    /// The first version of `struct xdp_umem_reg`.
    #[repr(C)]
    struct Registration {
        start: u64,
        len: u64,
        chunk_size: u32,
        headroom: u32,
    }
    let umem = Mapping::anonymous(chunks * CHUNK)?;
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
fn bind_first(socket: &Fd, interface: &Interface, zero_copy_only: bool) -> Result<u16, OpenError> {
    let one_chunk = interface.mtu as usize + 18 <= CHUNK - HEADROOM;
    let modes = [
        (libc::XDP_ZEROCOPY | libc::XDP_USE_SG, true),
        (libc::XDP_ZEROCOPY, one_chunk),
        // Generic XDP sees frames after they were coalesced, whatever the MTU.
        (libc::XDP_COPY | libc::XDP_USE_SG, !zero_copy_only),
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
