//! Opening: a socket for each queue, and then the program, in the best mode that the driver has.

use std::io;
use std::os::fd::{AsFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::xdp::{SocketAddrXdp, SocketAddrXdpFlags, SocketAddrXdpWithSharedUmem};
use rustix::net::{self, AddressFamily, SocketType};

use super::queue::Kind;
use super::receiver::Receiver;
use super::redirects::Redirects;
use super::transmitter::{TX_CHUNKS, Transmitter};
use super::umem::{self, Layout};
use super::{CHUNK, MAX_PIECES, XdpMode, XdpRing};
use crate::linux::error::{Context, OpenError};
use crate::linux::interface::Interface;
use crate::linux::packet::receiver::Receiver as PacketReceiver;
use crate::linux::packet::sender::{self, Sender};
use crate::linux::steering::attachment::{self, XdpAttachment, or_busy, retry_while_busy};
use crate::linux::steering::bpf::Map;
use crate::linux::steering::flow_map::FlowMap;
use crate::linux::steering::program::{self, Hook};
use crate::linux::sys::{Fd, errno};
use crate::pool::mapping::{self, Mapping};
use crate::{Capabilities, OwnedPool, RingOptions, RingStats, Steering};

/// How many queues to try when the driver does not say how many it has.
const MAX_PROBED_QUEUES: u32 = 32;
/// The kernel leaves this much of a chunk free before a received frame.
const HEADROOM: usize = 256;

/// Bound sockets, one for each queue, and their memory.
pub(super) struct Sockets {
    pub(super) receivers: Vec<Receiver>,
    pub(super) tx: Transmitter,
    pub(super) umem: Arc<Mapping>,
    pub(super) layout: Layout,
    /// An AF_PACKET socket, in copy mode.
    pub(super) sender: Option<Fd>,
    /// Whether a frame may take several chunks.
    pub(super) multi_buffer: bool,
}

/// A ring whose program is attached, and which has yet to receive anything.
pub(super) struct Bound {
    pub(super) sockets: Sockets,
    /// The socket for [`XdpRing::datagrams`].
    pub(super) datagrams: Option<Fd>,
    /// The map for [`XdpRing::redirects`].
    pub(super) redirects: Option<Fd>,
    pub(super) lock: Fd,
    pub(super) mode: XdpMode,
    pub(super) interface: Interface,
}

/// The steering program, and the maps that it reads.
struct Program {
    fd: Fd,
    flows: FlowMap,
    /// The socket of each queue. The program keeps this map.
    xsks: Map<u32>,
    redirects: Option<Fd>,
}

impl Program {
    fn load(interface: &Interface, may_be_native: bool, min_fd: RawFd) -> Result<Self, OpenError> {
        let queues = interface.queues.unwrap_or(MAX_PROBED_QUEUES);
        let flows = FlowMap::new(min_fd).needing("CAP_BPF", "create a BPF map")?;
        let xsks = Map::sockets(queues, min_fd).needing("CAP_NET_ADMIN", "create a BPF map")?;
        let redirects = may_be_native.then(|| Redirects::create(queues, min_fd));
        let redirects = redirects.transpose().to("create a BPF map")?;
        let hook = Hook::Xdp {
            redirects: redirects.as_ref(),
            sockets: &xsks.0,
            address: interface.address,
        };
        let fd = program::load(hook, &flows).needing("CAP_NET_ADMIN", "load the XDP program")?;
        Ok(Self {
            fd,
            flows,
            xsks,
            redirects,
        })
    }
}

/// Maps so many bytes for the UMEM.
pub(super) type MapMemory<'a> = &'a mut dyn FnMut(usize) -> io::Result<Mapping>;

impl Bound {
    /// The steps that need privileges.
    pub(super) fn open(
        interface: &Interface,
        options: &RingOptions,
        may_share_memory: bool,
        memory: MapMemory<'_>,
    ) -> Result<(Self, Steering), OpenError> {
        if interface.loopback {
            return Err(OpenError::Unsupported("xdp on the loopback device"));
        }
        // Of all that may be missing, this is the first to report.
        drop(socket(options.min_fd)?);
        let mut earlier = (options.xdp_attachment.clone())
            .filter(|attachment| attachment.ifindex() == interface.index);
        let mut interface = *interface;
        // virtio_net keeps its link up when it gets a program, but adds a queue for each CPU if the
        // device has them, and may receive on those. So there the program comes before the sockets.
        if interface.virtio && suits_native_mode(&interface) {
            let lock = attachment::lock(interface.index)?;
            let program = Program::load(&interface, false, options.min_fd)?.fd;
            earlier = match XdpAttachment::new(&program, &interface, true, &lock, options.min_fd) {
                Err(OpenError::System { .. }) => None,
                result => Some(result?),
            };
            interface = Interface::find(interface.index)?;
        }
        Self::bind_and_attach(
            &interface,
            options,
            earlier.as_ref(),
            may_share_memory,
            memory,
        )
    }

    /// Whatever else can fail comes before attaching, which may reset the link.
    fn bind_and_attach(
        interface: &Interface,
        options: &RingOptions,
        earlier: Option<&XdpAttachment>,
        may_share_memory: bool,
        memory: MapMemory<'_>,
    ) -> Result<(Self, Steering), OpenError> {
        let (native, min_fd) = (suits_native_mode(interface), options.min_fd);
        let may_be_native = earlier.map_or(native, XdpAttachment::is_native);
        let Program {
            redirects,
            fd: program,
            flows,
            xsks,
        } = Program::load(interface, may_be_native, min_fd)?;
        let lock = match earlier {
            Some(earlier) => (earlier.lock().copy_above(min_fd)).to("lock the interface")?,
            None => attachment::lock(interface.index)?.raised(min_fd),
        };
        let attach = |native| match earlier {
            Some(earlier) => earlier.replace_program(&program),
            None => XdpAttachment::new(&program, interface, native, &lock, min_fd),
        };

        let zero_copy = (native && may_share_memory).then(|| {
            // virtio_net cannot unbind zero-copy from a queue that has gone with the program, and
            // goes on using freed memory (Linux 7.3). A process that dies cannot choose the order.
            let added = earlier.map_or(0, XdpAttachment::added_queues);
            let lasting = interface.queues.unwrap_or(0).saturating_sub(added).max(1);
            let sockets = Sockets::bind(interface, lasting, &xsks, min_fd, memory)?;
            Ok((sockets, attach(true)?, XdpMode::ZeroCopy))
        });
        let (sockets, attachment, mode) = match zero_copy {
            Some(result @ (Ok(_) | Err(OpenError::Busy))) => result?,
            _ => {
                let sockets = Sockets::bind(interface, 0, &xsks, min_fd, memory)?;
                let attachment = match attach(native) {
                    Err(OpenError::System { .. }) if native => attach(false)?,
                    result => result?,
                };
                let mode = match attachment.is_native() {
                    true => XdpMode::Native,
                    false => XdpMode::Generic,
                };
                (sockets, attachment, mode)
            }
        };
        let slots = PacketReceiver::slots_for(0);
        let datagrams = (mode == XdpMode::Generic)
            .then(|| PacketReceiver::open(options, slots))
            .transpose()?;
        let steering = Steering::for_xdp(flows, attachment, datagrams.as_ref(), min_fd)?;
        if let Some(socket) = &datagrams {
            PacketReceiver::allocate(socket, slots)?;
            sender::bind(socket, interface.index, libc::ETH_P_ALL as u16)?;
        }
        let bound = Self {
            sockets,
            datagrams,
            redirects: redirects.filter(|_| mode != XdpMode::Generic),
            lock,
            mode,
            interface: *interface,
        };
        Ok((bound, steering))
    }

    pub(super) fn start(
        self,
        steering: Option<Steering>,
        options: &RingOptions,
    ) -> Result<XdpRing, OpenError> {
        let Sockets {
            mut receivers,
            tx,
            umem,
            layout,
            sender,
            multi_buffer,
        } = self.sockets;
        let (zero_copy, queues) = (self.mode == XdpMode::ZeroCopy, receivers.len());
        // Only now is the number of queues certain, and this the process that fills them.
        if !zero_copy {
            for (queue, receiver) in receivers.iter_mut().enumerate() {
                receiver.provide(layout.of_queue(queue, queues));
            }
        }
        let sockets = Vec::from_iter(
            receivers
                .iter()
                .map(Receiver::socket)
                .chain(&self.datagrams),
        );
        let waiter = (sockets.len() > 1).then(|| Fd::epoll(sockets)).transpose();
        let datagrams = self
            .datagrams
            .map(|socket| PacketReceiver::new(socket, PacketReceiver::slots_for(0), false));
        let redirects = self.redirects.map(|map| Redirects::map(&map, queues));
        Ok(XdpRing {
            steering,
            mode: self.mode,
            waiter: waiter
                .to("create an epoll set")?
                .map(|fd| fd.raised(options.min_fd)),
            receivers,
            datagrams: datagrams.transpose()?,
            redirects: redirects.transpose().to("map a BPF map")?,
            first: 0,
            share: layout.rx_chunks / queues,
            tx,
            max_frame: if multi_buffer && zero_copy {
                4 * CHUNK
            } else {
                CHUNK
            },
            capabilities: Capabilities {
                max_tso: if zero_copy { 0 } else { sender::MAX_TSO },
                max_tx_spans: sender::MAX_SPANS,
                max_rx_pieces: MAX_PIECES,
                exclusive: true,
                outlasts_link_down: true,
                ..Capabilities::default()
            },
            sender: sender.map(Sender::new),
            backlog: false,
            unbound: false,
            pool: OwnedPool::with_chunks(options.pool_limit, umem.clone(), CHUNK, layout.rx_chunks),
            umem,
            stats: RingStats::default(),
            interface: self.interface,
            lock: self.lock,
        })
    }
}

impl Sockets {
    /// Binds a socket to each queue, and puts it in `xsks`. The first so many have zero-copy.
    fn bind(
        interface: &Interface,
        zero_copy_queues: u32,
        xsks: &Map<u32>,
        min_fd: RawFd,
        memory: MapMemory<'_>,
    ) -> Result<Self, OpenError> {
        let queues = interface.queues.unwrap_or(MAX_PROBED_QUEUES);
        let zero_copy = zero_copy_queues > 0;
        let layout = match zero_copy {
            true => Layout::zero_copy(interface, queues as usize),
            false => Layout::copying(interface),
        };
        let receiver = |socket: Fd, queue: u32| {
            let mut receiver = (Kind::Rx.create(&socket, layout.rx_entries))
                .and_then(|()| Kind::Fill.create(&socket, layout.fill_entries))
                .and_then(|()| Receiver::map(socket, &layout))
                .to("create AF_XDP queues")?;
            // From `bind` on, the queue has no other buffers, not for the host's traffic either.
            if zero_copy {
                receiver.provide(layout.of_queue(queue as usize, queues as usize));
            }
            Ok(receiver)
        };

        let first = socket(min_fd)?;
        let umem = memory(layout.len())
            .and_then(|umem| umem::register(&first, &umem).map(|()| Arc::new(umem)))
            .to("pin packet memory")?;
        let tx = (Kind::Tx.create(&first, TX_CHUNKS))
            .and_then(|()| Kind::Completion.create(&first, TX_CHUNKS))
            .and_then(|()| Transmitter::map(&first, umem.clone(), layout.rx_chunks))
            .to("create AF_XDP queues")?;
        let mut receivers = vec![receiver(first, 0)?];
        let flags = bind_first(receivers[0].socket(), interface, zero_copy)?;
        let mut owner = 0;
        for queue in 1..queues {
            let socket = socket(min_fd)?;
            // A socket has the mode of the one whose UMEM it shares. So the first that copies
            // registers the same memory again, for itself and those after it.
            let (flags, shared_with) = if queue == zero_copy_queues {
                umem::register(&socket, &umem).to("pin packet memory")?;
                owner = queue as usize;
                (libc::XDP_COPY | flags & libc::XDP_USE_SG, None)
            } else {
                (libc::XDP_SHARED_UMEM, Some(receivers[owner].socket()))
            };
            // The kernel wants one on each socket, although only the first transmits.
            (Kind::Completion.create(&socket, 1)).to("create AF_XDP queues")?;
            let receiver = receiver(socket, queue)?;
            match bind(
                receiver.socket(),
                interface.index,
                queue,
                flags,
                shared_with,
            ) {
                Err(error) if errno(&error) == libc::EINVAL && interface.queues.is_none() => break,
                result => or_busy(result, "bind an AF_XDP socket")?,
            }
            receivers.push(receiver);
        }
        for (queue, receiver) in receivers.iter().enumerate() {
            (xsks.insert(&(queue as u32), receiver.socket().raw() as u32))
                .to("register an AF_XDP socket")?;
        }
        let sender = (!zero_copy).then(|| Sender::open(interface.index));
        Ok(Self {
            receivers,
            tx,
            umem,
            layout,
            sender: sender.transpose()?.map(|sender| sender.raised(min_fd)),
            multi_buffer: flags & libc::XDP_USE_SG != 0,
        })
    }
}

impl XdpRing {
    pub fn open(interface: &Interface, options: &RingOptions) -> Result<Self, OpenError> {
        let mut memory = |len| mapping::anonymous(len).map(mapping::faulted_in);
        let (bound, steering) = Bound::open(interface, options, true, &mut memory)?;
        bound.start(Some(steering), options)
    }
}

/// The most sockets that a ring has there. virtio_net may add a queue for each processor.
pub(in crate::linux) fn max_queues(interface: &Interface) -> usize {
    // SAFETY: it only returns a number.
    let processors = || unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) }.max(1) as usize;
    let added = if interface.virtio { processors() } else { 0 };
    interface.queues.unwrap_or(MAX_PROBED_QUEUES) as usize + added
}

/// Whether the program should run in the driver, if the driver can do that.
pub(in crate::linux) fn suits_native_mode(interface: &Interface) -> bool {
    // The buffers that virtio_net has posted before it gets a program have no headroom. It copies
    // their frames to a new page, and drops those that do not fit there with the headroom and
    // `skb_shared_info` (`mergeable_xdp_get_buf`). That loses the next hundred or so jumbo frames on
    // each queue, the host's too, and TCP's retransmissions take minutes to use the buffers up.
    const VIRTIO_MAX_MTU: u32 = 3000;
    let drops_frames = interface.virtio && interface.mtu > VIRTIO_MAX_MTU;
    // Native XDP on veth turns the peer's segmentation offload off. On a bond, which reports no
    // queues, it runs on the devices below, whose frames our sockets would refuse.
    !drops_frames && !interface.veth && interface.queues.is_some()
}

fn socket(min_fd: RawFd) -> Result<Fd, OpenError> {
    match Fd::socket(AddressFamily::XDP, SocketType::RAW, None) {
        Err(error) if errno(&error) == libc::EAFNOSUPPORT => {
            Err(OpenError::Unsupported("AF_XDP in this kernel"))
        }
        result => Ok(result
            .needing("CAP_NET_RAW", "open an AF_XDP socket")?
            .raised(min_fd)),
    }
}

/// Binds queue 0, and returns the flags that the kernel accepted.
fn bind_first(socket: &Fd, interface: &Interface, zero_copy: bool) -> Result<u16, OpenError> {
    let fits_one_chunk = interface.mtu as usize + 18 <= CHUNK - HEADROOM;
    // Zero-copy does without XDP_USE_NEED_WAKEUP. With it, Intel's drivers stop the whole queue at
    // the first frame that finds the RX ring full, and the host's traffic waits behind that frame.
    let choices: &[u16] = match (zero_copy, fits_one_chunk) {
        (true, true) => &[libc::XDP_ZEROCOPY | libc::XDP_USE_SG, libc::XDP_ZEROCOPY],
        (true, false) => &[libc::XDP_ZEROCOPY | libc::XDP_USE_SG],
        // Generic XDP sees frames after they were coalesced, whatever the MTU.
        (false, _) => &[libc::XDP_COPY | libc::XDP_USE_SG | libc::XDP_USE_NEED_WAKEUP],
    };
    for &flags in choices {
        match bind(socket, interface.index, 0, flags, None) {
            Err(error) if matches!(errno(&error), libc::EOPNOTSUPP | libc::EINVAL) => {}
            result => return or_busy(result, "bind an AF_XDP socket").map(|()| flags),
        }
    }
    Err(OpenError::Unsupported(
        "multi-buffer AF_XDP before Linux 6.6",
    ))
}

/// With `XDP_SHARED_UMEM`, `owner` is the socket that registered the UMEM.
fn bind(socket: &Fd, ifindex: u32, queue: u32, flags: u16, owner: Option<&Fd>) -> io::Result<()> {
    retry_while_busy(Duration::from_secs(1), || {
        let addr = SocketAddrXdp::new(SocketAddrXdpFlags::from_bits_retain(flags), ifindex, queue);
        Ok(match owner.map(AsFd::as_fd) {
            Some(shared_umem_fd) => net::bind(
                socket,
                &SocketAddrXdpWithSharedUmem {
                    addr,
                    shared_umem_fd,
                },
            ),
            None => net::bind(socket, &addr),
        }?)
    })
}
