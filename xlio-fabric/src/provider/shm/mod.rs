//! The `shm` provider. A Unix socket proves who the peer is, passes files, wakes a sleeper and
//! shows the peer's death; everything else goes through shared memory.

mod direct;
mod lease;
mod segment;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use rustix::net::{self, SocketAddrUnix};
use xlio_shm::{Mapping, unix};

use self::segment::{Segment, Sides};
use super::{Direct, Link, Listening, Port, Transport, Watch, random};
use crate::address::{Address, Place};
use crate::error::{Doing, Result};
use crate::interface::local_addresses;
use crate::memory::FILE_NAME;
use crate::options::Options;
use crate::provider::listener::Listener;
use crate::span::{Span, SpanMut};
use crate::wire::HeaderWords;

/// Each packet on the socket is one number: one of these, or the lease that its file belongs to.
const WAKEUP: u64 = 0;
/// The last byte is the version of the segment's layout.
const SEGMENT: u64 = u64::from_be_bytes(*b"XLIOSHM\x02");

#[derive(Clone, Copy)]
pub struct Shm {
    timeout: Duration,
    system_memcpy: bool,
}

impl Shm {
    pub fn new(options: &Options) -> Self {
        Self {
            timeout: options.peer_timeout,
            system_memcpy: options.system_memcpy,
        }
    }

    /// The port that an endpoint of another provider tries first, for peers on this host. If it
    /// `listens`, they can do the same.
    pub fn port_beside(self, address: &Address, listens: bool) -> Result<Box<dyn Port>> {
        let complain =
            |error: &_| tracing::warn!(%error, "peers on this host cannot use shared memory");
        let listening = listens.then(|| self.port(Some(address)).inspect_err(complain).ok());
        (listening.flatten().map_or_else(|| self.port(None), Ok)).doing("prepare shared memory")
    }

    /// Connects to peers, and listens for those that know us as `address`.
    fn port(self, address: Option<&Address>) -> io::Result<Box<dyn Port>> {
        let listen = |address| {
            let socket = unix::socket()?;
            net::bind(&socket, &socket_name(address)?)?;
            Listener::new(socket)
        };
        Ok(Box::new(ShmPort {
            listener: address.map(listen).transpose()?.unwrap_or_default(),
            settings: self,
        }))
    }
}

impl Transport for Shm {
    fn listen(&mut self, service: Option<&str>) -> Result<Listening> {
        let address =
            Address::shm(&service.map_or_else(|| format!("{:016x}", random()), Into::into))?;
        let port = self
            .port(Some(&address))
            .doing(format_args!("listen at {address}"))?;
        Ok((address, vec![port]))
    }
}

/// An abstract name, which leaves nothing behind and is private to the network namespace.
fn socket_name(address: &Address) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(
        format!("xlio-fabric/{address}").as_bytes(),
    )?)
}

/// The address of a listener on every address of this host, if `address` is one of them.
fn wildcard_for(address: SocketAddr) -> Option<Address> {
    let is_ours = address.ip().is_loopback()
        || local_addresses(false)
            .ok()?
            .iter()
            .any(|(ip, _)| *ip == address.ip());
    let any: IpAddr = if address.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    is_ours.then(|| Address::tcp(SocketAddr::new(any, address.port())))
}

struct ShmPort {
    listener: Listener,
    settings: Shm,
}

impl Port for ShmPort {
    fn connect(&mut self, to: &Address) -> io::Result<Box<dyn Link>> {
        let socket = unix::socket()?;
        if let Err(error) = net::connect(&socket, &socket_name(to)?) {
            // A tcp endpoint on this host may listen on every address.
            let Place::Tcp(at) = to.0 else {
                return Err(error.into());
            };
            net::connect(&socket, &socket_name(&wildcard_for(at).ok_or(error)?)?)?;
        }
        let mut link = ShmLink::new(socket, self.settings)?;
        let (sides, file) = Sides::create(FILE_NAME)?;
        link.attach(Segment::new(sides, true));
        unix::send(&link.socket, SEGMENT, &[file.as_fd()])?;
        Ok(Box::new(link))
    }

    fn accept(&mut self) -> Option<Box<dyn Link>> {
        loop {
            match ShmLink::new(self.listener.accept()?.0, self.settings) {
                Ok(mut link) => {
                    link.on_readable();
                    return Some(Box::new(link));
                }
                Err(error) => tracing::debug!(%error, "refused a shm peer"),
            }
        }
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

struct ShmLink {
    socket: OwnedFd,
    settings: Shm,
    /// `None` until the connecting end's first packet has been read.
    segment: Option<Segment>,
    ended: Option<io::ErrorKind>,
    /// The peer's process, unless its memory has proved to be out of reach.
    process: Option<libc::pid_t>,
    /// Whether its memory has been tried.
    is_probed: bool,
    /// Shows its death even while a child of its holds the socket open.
    pidfd: Option<(libc::pid_t, OwnedFd)>,
    /// Files whose grants have not been read yet.
    files: VecDeque<(u64, OwnedFd)>,
    /// Each with its file, if that could shrink.
    mappings: HashMap<u64, (Mapping, Option<OwnedFd>)>,
    tickets: u64,
    /// A copy of the peer's that has outlasted the timeout, and is not waited for again.
    stuck: Option<u64>,
}

impl ShmLink {
    fn new(socket: OwnedFd, settings: Shm) -> io::Result<Self> {
        let peer = unix::credentials(&socket)?;
        if peer.uid != rustix::process::geteuid().as_raw() {
            return Err(io::Error::new(
                io::ErrorKind::PermissionDenied,
                "the peer is another user",
            ));
        }
        let process = peer.pid;
        let watch =
            |pid| rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty()).ok();
        let pidfd = process.zip(
            process
                .and_then(rustix::process::Pid::from_raw)
                .and_then(watch),
        );
        Ok(Self {
            socket,
            settings,
            segment: None,
            ended: None,
            process,
            is_probed: false,
            pidfd,
            files: VecDeque::new(),
            mappings: HashMap::new(),
            tickets: 0,
            stuck: None,
        })
    }

    /// Whether the peer is the process that the socket names. It is not if it has forked since it
    /// listened, or numbers processes otherwise.
    fn is_peer(&self, process: libc::pid_t) -> bool {
        self.segment
            .as_ref()
            .is_some_and(|segment| segment.theirs().process.load(Acquire) == process as u64)
    }

    fn attach(&mut self, segment: Segment) {
        segment
            .ours()
            .process
            .store(std::process::id().into(), Release);
        segment.ours().address.store(segment.address(), Release);
        segment.ours().leases[0].store(segment::WHOLE_LINK, Release);
        self.segment = Some(segment);
    }

    /// Reads one packet. False if there was none.
    fn read_packet(&mut self) -> io::Result<bool> {
        let Some(mut packet) = unix::receive(&self.socket)? else {
            return Ok(false);
        };
        match (packet.number, packet.files.pop(), self.segment.is_some()) {
            (SEGMENT, Some(file), false) => self.attach(Segment::new(Sides::open(file)?, false)),
            (lease, Some(file), true) if self.files.len() < 8 => {
                self.files.push_back((lease, file))
            }
            (_, None, true) => {}
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }
        Ok(true)
    }

    #[inline]
    fn wake_peer(&mut self) {
        if self
            .segment
            .as_mut()
            .is_some_and(|segment| std::mem::take(&mut segment.must_wake))
        {
            // A full socket wakes the peer as well, and a closed one shows when it is read.
            let _ = unix::send(&self.socket, WAKEUP, &[]);
        }
    }
}

impl Link for ShmLink {
    fn path(&self) -> &'static str {
        "shared memory"
    }

    fn send(&mut self, parts: &[Span<'_>]) -> io::Result<usize> {
        if let Some(kind) = self.ended {
            return Err(kind.into());
        }
        let sent = self
            .segment
            .as_mut()
            .map_or(0, |segment| segment.send(parts));
        self.wake_peer();
        Ok(sent)
    }

    fn receive(&mut self, into: SpanMut<'_>) -> io::Result<usize> {
        let received = self
            .segment
            .as_mut()
            .map_or(Ok(0), |segment| segment.receive(into))?;
        self.wake_peer();
        match self.ended {
            Some(kind) if received == 0 => Err(kind.into()),
            _ => Ok(received),
        }
    }

    fn descriptor(&self) -> Option<RawFd> {
        Some(self.socket.as_raw_fd())
    }

    fn on_readable(&mut self) {
        for _ in 0..1024 {
            match self.read_packet() {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => return self.ended = Some(error.kind()),
            }
        }
    }

    /// The reader is idle while the first batch is collected.
    fn batch_limit(&self) -> usize {
        2048
    }

    unsafe fn send_short(&mut self, header: &HeaderWords, body: *const [u8]) -> bool {
        let segment = self.segment.as_mut().filter(|_| self.ended.is_none());
        // SAFETY: the caller's promise.
        let is_sent = segment.is_some_and(|segment| unsafe { segment.send_short(header, body) });
        self.wake_peer();
        is_sent
    }

    fn peek(&mut self) -> Option<*const [u8]> {
        self.segment
            .as_mut()
            .filter(|_| self.ended.is_none())?
            .unread()
    }

    fn consume(&mut self, len: usize) {
        if let Some(segment) = &mut self.segment {
            segment.consume(len);
        }
        self.wake_peer();
    }

    fn exit_descriptor(&self) -> Option<RawFd> {
        let (process, pidfd) = self.pidfd.as_ref()?;
        self.is_peer(*process).then(|| pidfd.as_raw_fd())
    }

    fn on_peer_exit(&mut self) {
        self.ended = Some(io::ErrorKind::UnexpectedEof);
    }

    fn arm(&mut self, sending: bool, watch: &mut Watch) {
        if self
            .segment
            .as_mut()
            .is_some_and(|segment| !segment.arm(sending))
        {
            watch.at_most(Duration::ZERO);
        }
    }

    fn is_alive(&mut self) -> Option<bool> {
        // Its death shows on the socket or the exit_descriptor.
        Some(true)
    }

    fn direct(&mut self) -> Option<&mut dyn Direct> {
        Some(self)
    }
}
