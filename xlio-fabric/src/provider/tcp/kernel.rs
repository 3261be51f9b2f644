//! Links on kernel sockets.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType, sockopt};

use super::splice::Splicer;
use crate::address::Address;
use crate::interface::scoped;
use crate::options::Options;
use crate::provider::listener::{FLAGS, Listener};
use crate::provider::{Link, MAX_PARTS, Port, Watch, ZeroCopy};
use crate::span::{Span, SpanMut, total};

/// Small frames are read many at a time through a buffer of this size. Large ones go around it.
const STAGE: usize = 16 << 10;
/// The kernel takes up to this much faster in one piece than as a list.
const FLATTEN: usize = 4096;
pub const ZERO_COPY: ZeroCopy = ZeroCopy::MappedPages { from: 256 << 10 };

#[derive(Clone, Copy)]
pub struct Settings {
    timeout: Duration,
    traffic_class: Option<u8>,
}

impl Settings {
    pub fn new(options: &Options) -> Self {
        Self {
            timeout: options.peer_timeout,
            traffic_class: options.traffic_class,
        }
    }

    fn keep_alive(self, socket: BorrowedFd<'_>) -> io::Result<()> {
        let probe = (self.timeout / 5).clamp(Duration::from_secs(1), Duration::from_secs(32767));
        sockopt::set_socket_keepalive(socket, true)?;
        sockopt::set_tcp_keepidle(socket, probe)?;
        sockopt::set_tcp_keepintvl(socket, probe)?;
        Ok(sockopt::set_tcp_keepcnt(socket, 4)?)
    }
}

fn socket(ip: IpAddr, settings: Settings) -> io::Result<OwnedFd> {
    let family = if ip.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let socket = net::socket_with(family, SocketType::STREAM, FLAGS, None)?;
    // Accepted sockets inherit all of this.
    sockopt::set_tcp_nodelay(&socket, true)?;
    settings.keep_alive(socket.as_fd())?;
    match settings.traffic_class {
        Some(class) if ip.is_ipv4() => sockopt::set_ip_tos(&socket, class)?,
        Some(class) => sockopt::set_ipv6_tclass(&socket, class.into())?,
        None => {}
    }
    Ok(socket)
}

/// Makes links from one address, and takes them once it listens.
pub struct KernelPort {
    listener: Listener,
    source: IpAddr,
    scope: u32,
    settings: Settings,
}

impl KernelPort {
    pub fn new(source: IpAddr, scope: u32, options: &Options) -> Self {
        Self {
            listener: Listener::default(),
            source,
            scope,
            settings: Settings::new(options),
        }
    }

    pub fn listen(mut self, at: SocketAddr) -> io::Result<(SocketAddr, Box<dyn Port>)> {
        let socket = socket(at.ip(), self.settings)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        net::bind(&socket, &scoped(at, self.scope))?;
        let bound = net::getsockname(&socket)?.try_into()?;
        self.listener = Listener::new(socket)?;
        Ok((bound, Box::new(self)))
    }
}

impl Port for KernelPort {
    fn connect(&mut self, to: &Address) -> io::Result<Box<dyn Link>> {
        let to = to.socket_address().ok_or(io::ErrorKind::InvalidInput)?;
        let socket = socket(to.ip(), self.settings)?;
        if to.is_ipv4() == self.source.is_ipv4()
            && (to.ip().is_loopback() || !self.source.is_loopback())
        {
            net::bind(&socket, &scoped((self.source, 0), self.scope))?;
        }
        match net::connect(&socket, &scoped(to, self.scope)) {
            Ok(()) | Err(Errno::INPROGRESS) => {
                Ok(Box::new(KernelLink::new(socket, to.ip(), self.settings)))
            }
            Err(error) => Err(error.into()),
        }
    }

    fn accept(&mut self) -> Option<Box<dyn Link>> {
        let (socket, from) = self.listener.accept()?;
        let peer = SocketAddr::try_from(from?).ok()?.ip().to_canonical();
        Some(Box::new(KernelLink::new(socket, peer, self.settings)))
    }

    fn descriptor(&self) -> Option<RawFd> {
        self.listener.descriptor()
    }

    fn drive(&mut self) -> bool {
        self.listener.lacks_descriptors
    }

    fn arm(&mut self, watch: &mut Watch) {
        self.listener.arm(watch);
    }
}

pub struct KernelLink<S> {
    socket: S,
    peer: IpAddr,
    timeout: Duration,
    opened: Instant,
    flat: Box<[u8]>,
    stage: Box<[u8]>,
    staged: Range<usize>,
    /// The last read emptied the socket, so the next would be wasted.
    drained: bool,
    /// Made at the first large write.
    splicer: Option<Splicer>,
}

impl<S: AsFd> KernelLink<S> {
    pub fn new(socket: S, peer: IpAddr, settings: Settings) -> Self {
        Self {
            socket,
            peer,
            timeout: settings.timeout,
            opened: Instant::now(),
            flat: vec![0; FLATTEN].into(),
            stage: vec![0; STAGE].into(),
            staged: 0..0,
            drained: false,
            splicer: None,
        }
    }

    /// For a socket that was not made here.
    pub fn keep_alive(&self, settings: Settings) -> io::Result<()> {
        settings.keep_alive(self.socket.as_fd())
    }

    /// Whether the socket itself has all the bytes that are under way.
    pub fn holds_nothing(&self) -> bool {
        self.staged.is_empty() && self.splicer.as_ref().is_none_or(Splicer::is_empty)
    }

    /// Its socket and its peer.
    pub fn into_parts(self) -> (S, IpAddr) {
        (self.socket, self.peer)
    }
}

impl<S: AsFd + Send> Link for KernelLink<S> {
    fn path(&self) -> &'static str {
        "a kernel socket"
    }

    /// A rendezvous would save no copy, and costs a round trip.
    fn eager_limit(&self) -> usize {
        usize::MAX
    }

    fn send(&mut self, parts: &[Span<'_>]) -> io::Result<usize> {
        let result = if total(parts) <= FLATTEN {
            let len = SpanMut::from(&mut self.flat[..]).gather(parts, 0);
            net::send(&self.socket, &self.flat[..len], SendFlags::NOSIGNAL)
        } else {
            let mut list = [IoSlice::new(&[]); MAX_PARTS];
            for (entry, part) in list.iter_mut().zip(parts) {
                // SAFETY: only the kernel reads through it.
                *entry = unsafe { part.as_io_slice() };
            }
            let list = &list[..parts.len()];
            net::sendmsg(
                &self.socket,
                list,
                &mut Default::default(),
                SendFlags::NOSIGNAL,
            )
        };
        match result {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            result => Ok(result?),
        }
    }

    fn zero_copy(&self) -> Option<ZeroCopy> {
        Some(ZERO_COPY)
    }

    unsafe fn send_zero_copy(&mut self, bytes: Span<'_>) -> Option<io::Result<(usize, u64)>> {
        if self.splicer.is_none() {
            self.splicer = Splicer::new();
        }
        let sent = self.splicer.as_mut()?.send(self.socket.as_fd(), bytes);
        Some(sent.map(|len| (len, 0)))
    }

    fn receive(&mut self, mut into: SpanMut<'_>) -> io::Result<usize> {
        if self.staged.is_empty() {
            if std::mem::take(&mut self.drained) {
                return Ok(0);
            }
            let direct = if into.len() < 1024 { 0 } else { into.len() };
            let result = match direct {
                0 => net::recv(&self.socket, &mut self.stage[..], RecvFlags::empty())
                    .map(|(len, _)| len),
                _ => rustix::io::readv(
                    &self.socket,
                    &mut [
                        // SAFETY: only the kernel writes through it.
                        unsafe { into.as_io_slice() },
                        IoSliceMut::new(&mut self.stage),
                    ],
                ),
            };
            let len = match result {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(0),
                result => result?,
            };
            self.drained = len < direct + STAGE;
            self.staged = 0..len.saturating_sub(direct);
            if direct != 0 {
                return Ok(len.min(direct));
            }
        }
        let len = into.fill(&self.stage[self.staged.clone()]);
        self.staged.start += len;
        Ok(len)
    }

    fn descriptor(&self) -> Option<RawFd> {
        Some(self.socket.as_fd().as_raw_fd())
    }

    fn on_readable(&mut self) {
        self.drained = false;
    }

    fn is_socket(&self) -> bool {
        true
    }

    fn arm(&mut self, sending: bool, watch: &mut Watch) {
        if sending {
            watch.write(self.socket.as_fd().as_raw_fd());
        }
    }

    fn is_flushed(&mut self) -> bool {
        // Closing with unread bytes resets the connection, and drops what has not left.
        let mut unsent: libc::c_int = 0;
        // SAFETY: this request stores one integer.
        unsafe {
            libc::ioctl(
                self.socket.as_fd().as_raw_fd(),
                libc::SIOCOUTQNSD as _,
                &mut unsent,
            )
        };
        unsent == 0
    }

    /// The peer's kernel answers for it, so a peer that is only busy is never given up.
    fn is_alive(&mut self) -> Option<bool> {
        // SAFETY: the structure is plain numbers, and the kernel writes at most `len` bytes.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let mut len = size_of_val(&info) as libc::socklen_t;
            libc::getsockopt(
                self.socket.as_fd().as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &mut len,
            );
            info
        };
        const SYN_SENT: u8 = 2;
        let is_asking =
            info.tcpi_state == SYN_SENT || info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
        let silence = match info.tcpi_state {
            SYN_SENT => self.opened.elapsed(),
            _ => Duration::from_millis(info.tcpi_last_ack_recv.into()),
        };
        Some(!is_asking || silence < self.timeout)
    }

    fn comes_from(&self, address: &Address) -> bool {
        address
            .socket_address()
            .is_some_and(|address| address.ip() == self.peer)
    }
}
