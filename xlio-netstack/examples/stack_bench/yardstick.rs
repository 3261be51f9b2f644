//! The same dialogue between two smoltcp stacks on the same ring, at their best: no checksums, no
//! timestamps, no Nagle, and only the polls that are needed.

use std::cell::RefCell;

use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, ChecksumCapabilities, Device, DeviceCapabilities};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetAddress, IpAddress, IpCidr};
use xlio_ring::memory::{MemoryOptions, MemoryRing};
use xlio_ring::{Buf, Ring, RxPiece, TxFrame};

struct Link {
    ring: RefCell<MemoryRing>,
    batch: Vec<RxPiece>,
    /// A reply may be built while the ring lends the frame that it answers.
    outgoing: Outgoing,
}

struct Outgoing {
    bytes: [u8; 1514],
    /// Not 0 while a frame waits to go to the ring.
    len: usize,
}

impl Outgoing {
    fn send(&mut self, ring: &mut MemoryRing) {
        if self.len > 0 {
            let frame = TxFrame::new(&self.bytes[..std::mem::take(&mut self.len)], &[], None);
            ring.transmit(&frame).expect("the ring has room");
            ring.flush();
        }
    }
}

struct Incoming<'a>(&'a RefCell<MemoryRing>, Buf);

impl phy::RxToken for Incoming<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        let mut ring = self.0.borrow_mut();
        let result = read(ring.pool().bytes(self.1.span()));
        ring.pool_mut().release(self.1);
        result
    }
}

impl phy::TxToken for &mut Outgoing {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        self.len = len;
        write(&mut self.bytes[..len])
    }
}

impl Device for Link {
    type RxToken<'a> = Incoming<'a>;
    type TxToken<'a> = &'a mut Outgoing;

    fn receive(&mut self, _: Instant) -> Option<(Incoming<'_>, &mut Outgoing)> {
        self.outgoing.send(self.ring.get_mut());
        self.ring.get_mut().receive(&mut self.batch);
        Some((
            Incoming(&self.ring, self.batch.pop()?.buf),
            &mut self.outgoing,
        ))
    }

    fn transmit(&mut self, _: Instant) -> Option<&mut Outgoing> {
        self.outgoing.send(self.ring.get_mut());
        Some(&mut self.outgoing)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.max_transmission_unit = 1514;
        capabilities.checksum = ChecksumCapabilities::ignored();
        capabilities
    }
}

struct Side {
    link: Link,
    interface: Interface,
    sockets: SocketSet<'static>,
    socket: SocketHandle,
}

impl Side {
    fn new(ring: MemoryRing, host: u8) -> Self {
        let mut link = Link {
            ring: RefCell::new(ring),
            batch: Vec::with_capacity(1),
            outgoing: Outgoing {
                bytes: [0; _],
                len: 0,
            },
        };
        let config = Config::new(EthernetAddress([2, 0, 0, 0, 0, host]).into());
        let mut interface = Interface::new(config, &mut link, Instant::ZERO);
        interface.update_ip_addrs(|all| all.extend([IpCidr::new(address(host), 24)]));
        let buffer = || SocketBuffer::new(vec![0; 16 << 10]);
        let (mut socket, mut sockets) =
            (Socket::new(buffer(), buffer()), SocketSet::new(Vec::new()));
        socket.set_nagle_enabled(false);
        Self {
            link,
            interface,
            socket: sockets.add(socket),
            sockets,
        }
    }

    fn socket(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.socket)
    }

    fn send(&mut self, now: Instant) {
        self.interface
            .poll_egress(now, &mut self.link, &mut self.sockets);
        self.link.outgoing.send(self.link.ring.get_mut());
    }

    fn receive(&mut self, now: Instant) {
        self.interface
            .poll_ingress_single(now, &mut self.link, &mut self.sockets);
    }
}

fn address(host: u8) -> IpAddress {
    IpAddress::v4(198, 18, 0, host)
}

pub struct Pair {
    sides: [Side; 2],
    nanos: i64,
}

impl Pair {
    pub fn new(options: &MemoryOptions) -> Self {
        let (a, b) = MemoryRing::pair(options);
        let (mut client, mut server) = (Side::new(a, 1), Side::new(b, 2));
        server.socket().listen(80).expect("a new socket");
        let socket = client.sockets.get_mut::<Socket<'_>>(client.socket);
        socket
            .connect(client.interface.context(), (address(2), 80), 1024)
            .expect("a new socket");
        // ARP, and then the handshake.
        for _ in 0..8 {
            for side in [&mut client, &mut server] {
                side.receive(Instant::ZERO);
                side.send(Instant::ZERO);
            }
        }
        Self {
            sides: [client, server],
            nanos: 0,
        }
    }

    /// One message there and back.
    pub fn exchange(&mut self, message: &mut [u8]) {
        self.nanos += 100;
        let (now, [a, b]) = (Instant::from_micros(self.nanos / 1000), &mut self.sides);
        let mut carry = |sender: &mut Side, receiver: &mut Side| {
            assert!(sender.socket().send_slice(message) == Ok(message.len()));
            sender.send(now);
            receiver.receive(now);
            // Now and then a delayed acknowledgment comes first.
            if !receiver.socket().can_recv() {
                receiver.receive(now);
            }
            assert!(receiver.socket().recv_slice(message) == Ok(message.len()));
        };
        carry(a, b);
        carry(b, a);
    }
}
