//! Links on the user-space stack, which has no thread of its own.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use slab::Slab;
use xlio_ultra::{
    self as ultra, Errno, EventKind, Group, GroupOptions, InterfaceName, Reason, RecvBuf, Refused,
    Released, SendBuf, SocketId,
};

use crate::address::Address;
use crate::options::Options;
use crate::provider::{Link, MAX_PARTS, Port, Watch, ZeroCopy};
use crate::span::{Span, SpanMut};

/// The stack takes a send whole or not at all, so long ones are offered in pieces.
const PIECE: usize = 256 << 10;
/// From this size it costs less to lend bytes to the stack than to have it copy them.
const LEND_FROM: usize = 32 << 10;
/// How many copies of a [`PIECE`] a link has under way. They fill the largest receive window, and
/// more would only leave the cache before they are sent.
const MAX_COPIES: usize = 16;
/// How long closed connections get to deliver what they hold before the stack goes away.
const LINGER: Duration = Duration::from_secs(1);
/// The token of sockets that have no link.
const NO_LINK: u64 = u64::MAX;

struct Stream {
    socket: SocketId,
    inbox: VecDeque<RecvBuf>,
    offset: usize,
    is_open: bool,
    /// Copies that the stack has not given back.
    copies: usize,
    ended: Option<ErrorKind>,
    zero_copy_sends: u64,
    zero_copy_sends_ended: u64,
}

/// Buffers go before the group that lent them.
struct Stack {
    streams: Slab<Stream>,
    accepted: VecDeque<usize>,
    /// Closed sockets that the peer has not finished with.
    closing: Vec<SocketId>,
    /// Buffers for copies of shared bytes.
    spare: Vec<SendBuf>,
    source: IpAddr,
    traffic_class: Option<u8>,
    group: Group,
}

impl Stack {
    /// Accepted sockets inherit their listener's.
    fn set_traffic_class(&mut self, socket: SocketId) -> Result<(), ultra::Error> {
        let (level, name) = match self.source {
            IpAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_TOS),
            IpAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_TCLASS),
        };
        self.traffic_class.map_or(Ok(()), |class| {
            self.group
                .set_option(socket, level, name, &i32::from(class).to_ne_bytes())
        })
    }

    fn add(&mut self, socket: SocketId, is_open: bool) -> usize {
        let index = self.streams.insert(Stream {
            socket,
            inbox: VecDeque::new(),
            offset: 0,
            is_open,
            copies: 0,
            ended: None,
            zero_copy_sends: 0,
            zero_copy_sends_ended: 0,
        });
        let _ = self.group.set_token(socket, index as u64);
        index
    }

    /// An adapter would need the memory registered.
    fn can_lend(&mut self, socket: SocketId) -> bool {
        matches!(self.group.protection_domain(socket), Ok(None))
    }

    /// Sends a piece of bytes that others may change, which the stack must not see as a slice.
    fn send_copy(&mut self, index: usize, parts: &[Span<'_>]) -> Result<usize, ultra::Error> {
        let Stream { socket, copies, .. } = self.streams[index];
        if copies == MAX_COPIES {
            return Ok(0);
        }
        let mut buffer = self.spare.pop().unwrap_or_else(|| vec![0; PIECE].into());
        let len = SpanMut::from(&mut buffer[..]).gather(parts, 0);
        let result = if len >= LEND_FROM && self.can_lend(socket) {
            let Err(refused) = self.group.send(socket, buffer, ..len) else {
                self.streams[index].copies += 1;
                return Ok(len);
            };
            buffer = refused.value;
            Err(refused.error)
        } else {
            self.group
                .send_inline(socket, &[IoSlice::new(&buffer[..len])])
        };
        self.spare.push(buffer);
        result.map(|()| len)
    }

    /// Flushes what a send has taken. One that found no room has taken nothing.
    fn finish_send(
        &mut self,
        socket: SocketId,
        sent: Result<usize, ultra::Error>,
    ) -> io::Result<usize> {
        match sent {
            Ok(_) => self.group.flush(socket),
            Err(error) if matches!(error.errno(), Errno::NOMEM | Errno::AGAIN) => return Ok(0),
            Err(_) => {}
        }
        Ok(sent?)
    }

    fn poll(&mut self) {
        self.group.poll();
        while let Some(event) = self.group.next_event() {
            let stream = self
                .streams
                .get_mut(event.token as usize)
                .filter(|stream| stream.socket == event.socket);
            match (event.kind, stream) {
                (EventKind::Accepted(socket), _) => {
                    let index = self.add(socket, true);
                    self.accepted.push_back(index);
                }
                (EventKind::Established, Some(stream)) => stream.is_open = true,
                (EventKind::Received(bytes), Some(stream)) => stream.inbox.push_back(bytes),
                (EventKind::Completed(number), Some(stream)) => {
                    stream.zero_copy_sends_ended = number
                }
                (EventKind::Sent(buffer), Some(stream)) => {
                    stream.copies -= 1;
                    self.spare
                        .extend((self.spare.len() < MAX_COPIES).then_some(buffer));
                }
                (EventKind::Closed, Some(stream)) => stream.ended = Some(ErrorKind::UnexpectedEof),
                (EventKind::Failed(errno), Some(stream)) => stream.ended = Some(errno.kind()),
                (EventKind::Terminated, _) => self.closing.retain(|&socket| socket != event.socket),
                _ => {}
            }
        }
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        let start = Instant::now();
        while !self.closing.is_empty() && start.elapsed() < LINGER {
            let _ = self.group.wait(Some(Duration::from_millis(10)));
            self.poll();
        }
    }
}

#[derive(Clone)]
pub struct StackPort(Arc<Mutex<Stack>>);

impl StackPort {
    fn lock(&self) -> MutexGuard<'_, Stack> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn listen(
    at: SocketAddr,
    interface: InterfaceName,
    options: &Options,
) -> io::Result<(SocketAddr, StackPort)> {
    let mut group = GroupOptions::new([interface]);
    group.releases_connections = !options.always_adopt;
    let mut stack = Stack {
        streams: Slab::new(),
        accepted: VecDeque::new(),
        closing: Vec::new(),
        spare: Vec::new(),
        source: at.ip(),
        traffic_class: options.traffic_class,
        group: Group::new(group)?,
    };
    let listener = stack.group.socket(at.is_ipv6())?;
    stack.set_traffic_class(listener)?;
    let group = &mut stack.group;
    group.set_option(
        listener,
        libc::SOL_SOCKET,
        libc::SO_REUSEADDR,
        &1i32.to_ne_bytes(),
    )?;
    group.bind(listener, at)?;
    group.listen(listener)?;
    group.set_token(listener, NO_LINK)?;
    let bound = group.local_addr(listener)?;
    Ok((bound, StackPort(Arc::new(Mutex::new(stack)))))
}

impl StackPort {
    pub fn open_link(&self, to: &Address) -> io::Result<StackLink> {
        let to = to.socket_address().ok_or(ErrorKind::InvalidInput)?;
        let stack = &mut *self.lock();
        let socket = stack.group.socket(to.is_ipv6())?;
        let connected = stack
            .set_traffic_class(socket)
            .and_then(|()| stack.group.bind(socket, (stack.source, 0).into()))
            .and_then(|()| stack.group.connect(socket, to));
        if let Err(error) = connected {
            let _ = stack.group.close(socket);
            return Err(error.into());
        }
        Ok(StackLink {
            stack: self.clone(),
            index: stack.add(socket, false),
        })
    }

    pub fn accept_link(&self) -> Option<StackLink> {
        let index = self.lock().accepted.pop_front()?;
        Some(StackLink {
            stack: self.clone(),
            index,
        })
    }
}

impl Port for StackPort {
    fn connect(&mut self, to: &Address) -> io::Result<Box<dyn Link>> {
        Ok(Box::new(self.open_link(to)?))
    }

    fn accept(&mut self) -> Option<Box<dyn Link>> {
        Some(Box::new(self.accept_link()?))
    }

    fn carries_links(&self) -> bool {
        true
    }

    fn drive(&mut self) -> bool {
        let mut stack = self.lock();
        stack.poll();
        !stack.accepted.is_empty()
    }

    fn arm(&mut self, watch: &mut Watch) {
        let group = &mut self.lock().group;
        match group.arm() {
            Ok(true) => watch.read(group.as_fd().as_raw_fd()),
            Ok(false) => watch.at_most(Duration::ZERO),
            Err(_) => watch.at_most(Duration::from_millis(1)),
        }
    }
}

pub struct StackLink {
    stack: StackPort,
    index: usize,
}

impl StackLink {
    pub fn ring_copies(&self) -> bool {
        let stack = &mut *self.stack.lock();
        stack.group.ring_copies(stack.streams[self.index].socket) == Ok(true)
    }

    /// Whether `receive` has bytes to give.
    pub fn has_received(&self) -> bool {
        !self.stack.lock().streams[self.index].inbox.is_empty()
    }

    /// Gives up the connection for its bulk data, with the peer's address. What it has received stays here.
    pub fn release(&mut self) -> Result<(Released, IpAddr), ultra::Error> {
        let Stack { group, streams, .. } = &mut *self.stack.lock();
        let stream = &mut streams[self.index];
        if !stream.is_open && stream.ended.is_none() {
            return Err(Errno::AGAIN.into());
        }
        let peer = group.peer_addr(stream.socket)?.ip().to_canonical();
        let released = group.release(stream.socket, &Reason::Bulk)?;
        (stream.copies, stream.zero_copy_sends_ended) = (0, stream.zero_copy_sends);
        Ok((released, peer))
    }

    pub fn readopt(&mut self, released: Released) -> Result<(), Refused<Released>> {
        let stack = &mut *self.stack.lock();
        let socket = stack.group.readopt(released)?;
        let _ = stack.group.set_token(socket, self.index as u64);
        stack.streams[self.index].socket = socket;
        Ok(())
    }
}

impl Link for StackLink {
    fn path(&self) -> &'static str {
        "the user-space stack"
    }

    /// A rendezvous would save no copy, and costs a round trip.
    fn eager_limit(&self) -> usize {
        usize::MAX
    }

    fn send(&mut self, parts: &[Span<'_>]) -> io::Result<usize> {
        let stack = &mut *self.stack.lock();
        let Stream {
            socket, is_open, ..
        } = stack.streams[self.index];
        if !is_open {
            return Ok(0);
        }
        let (mut pieces, mut len) = ([IoSlice::new(&[]); MAX_PARTS], 0);
        for (piece, part) in pieces.iter_mut().zip(parts) {
            let Some(bytes) = part.take(PIECE - len).as_slice() else {
                let result = stack.send_copy(self.index, parts);
                return stack.finish_send(socket, result);
            };
            *piece = IoSlice::new(bytes);
            len += bytes.len();
        }
        let result = stack.group.send_inline(socket, &pieces[..parts.len()]);
        stack.finish_send(socket, result.map(|()| len))
    }

    fn zero_copy(&self) -> Option<ZeroCopy> {
        Some(ZeroCopy::UnsharedBytes { from: LEND_FROM })
    }

    unsafe fn send_zero_copy(&mut self, bytes: Span<'_>) -> Option<io::Result<(usize, u64)>> {
        let stack = &mut *self.stack.lock();
        let Stream {
            socket,
            zero_copy_sends,
            ..
        } = stack.streams[self.index];
        let piece = bytes
            .take(PIECE)
            .as_slice()
            .filter(|_| stack.can_lend(socket))?;
        let number = Some(zero_copy_sends + 1);
        // SAFETY: the caller's promise, and dropping the link resets a connection that has any.
        let result = unsafe {
            stack
                .group
                .send_raw(socket, &[IoSlice::new(piece)], 0, number)
        };
        let number = zero_copy_sends + u64::from(result.is_ok());
        stack.streams[self.index].zero_copy_sends = number;
        let sent = stack.finish_send(socket, result.map(|()| piece.len()));
        Some(sent.map(|len| (len, number)))
    }

    fn zero_copy_sends_ended(&self) -> u64 {
        self.stack.lock().streams[self.index].zero_copy_sends_ended
    }

    fn receive(&mut self, mut into: SpanMut<'_>) -> io::Result<usize> {
        let stream = &mut self.stack.lock().streams[self.index];
        let mut filled = 0;
        while into.len() != 0
            && let Some(bytes) = stream.inbox.front()
        {
            let len = into.fill(&bytes[stream.offset..]);
            filled += len;
            stream.offset += len;
            if stream.offset == bytes.len() {
                stream.offset = 0;
                stream.inbox.pop_front();
            }
        }
        match stream.ended {
            Some(kind) if filled == 0 => Err(kind.into()),
            _ => Ok(filled),
        }
    }

    fn comes_from(&self, address: &Address) -> bool {
        let stack = &mut *self.stack.lock();
        let peer = stack.group.peer_addr(stack.streams[self.index].socket).ok();
        peer.map(|peer| peer.ip().to_canonical())
            == address.socket_address().map(|address| address.ip())
    }
}

impl Drop for StackLink {
    fn drop(&mut self) {
        let stack = &mut *self.stack.lock();
        let Stream {
            socket,
            is_open,
            ended,
            zero_copy_sends,
            zero_copy_sends_ended,
            ..
        } = stack.streams.remove(self.index);
        if zero_copy_sends != zero_copy_sends_ended {
            let reset = [1i32, 0].map(i32::to_ne_bytes).concat();
            let _ = stack
                .group
                .set_option(socket, libc::SOL_SOCKET, libc::SO_LINGER, &reset);
        }
        if stack.group.close(socket).is_ok() && is_open && ended.is_none() {
            stack.closing.push(socket);
        }
        stack.group.flush_all();
    }
}
