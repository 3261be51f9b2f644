//! Frames made and checked by an independent library, and ways to wait for them.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use etherparse::{
    IpHeaders, NetSlice, PacketBuilder, PacketBuilderStep, SlicedPacket, TransportSlice,
};
use xlio_ring::checksum::Checksum;
use xlio_ring::{Flow, Offload, Ring, Transport, TxFrame};

use crate::link::{address, mac};

pub const TIME_LIMIT: Duration = Duration::from_secs(10);

pub fn at(host: u8, ipv6: bool, port: u16) -> SocketAddr {
    SocketAddr::new(address(host, ipv6), port)
}

pub fn udp_flow(local: SocketAddr, remote: Option<SocketAddr>) -> Flow {
    Flow {
        transport: Transport::Udp,
        local,
        remote,
    }
}

pub fn tcp_flow(local: SocketAddr, remote: SocketAddr) -> Flow {
    Flow {
        transport: Transport::Tcp,
        local,
        remote: Some(remote),
    }
}

pub fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

pub fn network(from: IpAddr, to: IpAddr) -> PacketBuilderStep<IpHeaders> {
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let (from, to) = (from.octets(), to.octets());
            PacketBuilder::ethernet2(mac(from[3]), mac(to[3])).ipv4(from, to, 64)
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let (from, to) = (from.octets(), to.octets());
            PacketBuilder::ethernet2(mac(from[15]), mac(to[15])).ipv6(from, to, 64)
        }
        _ => panic!("mixed families"),
    }
}

pub fn udp(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    let builder = network(from.ip(), to.ip()).udp(from.port(), to.port());
    builder.write(&mut frame, payload).unwrap();
    frame
}

pub fn tcp(from: SocketAddr, to: SocketAddr, sequence: u32, ack: u32, payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    let builder = network(from.ip(), to.ip()).tcp(from.port(), to.port(), sequence, 0xffff);
    builder.ack(ack).psh().write(&mut frame, payload).unwrap();
    frame
}

/// Sends a frame as it is.
pub fn send(ring: &mut impl Ring, frame: &[u8]) {
    ring.transmit(&TxFrame::new(frame, &[], None)).unwrap();
    ring.flush();
}

/// Queues a frame as a stack would: checksum unfinished, payload in odd spans that it then lets go.
pub fn queue_offloaded(ring: &mut impl Ring, frame: &[u8], segment_size: u16) {
    let packet = SlicedPacket::from_ethernet(frame).unwrap();
    let (from, to, start): (IpAddr, IpAddr, usize) = match packet.net.unwrap() {
        NetSlice::Ipv4(ip) => (
            ip.header().source().into(),
            ip.header().destination().into(),
            34,
        ),
        NetSlice::Ipv6(ip) => (
            ip.header().source().into(),
            ip.header().destination().into(),
            54,
        ),
        _ => panic!("not IP"),
    };
    let start = start + 4 * packet.link_exts.len();
    let (transport, protocol, field, header) = match packet.transport.unwrap() {
        TransportSlice::Tcp(tcp) => (Transport::Tcp, 6, 16, tcp.header_len()),
        _ => (Transport::Udp, 17, 6, 8),
    };
    let mut head = frame[..start + header].to_vec();
    let sum = Checksum::pseudo_header(from, to, protocol, (frame.len() - start) as u32);
    head[start + field..][..2].copy_from_slice(&sum.fold().to_be_bytes());

    let payload = &frame[head.len()..];
    let mut bufs = Vec::new();
    for piece in payload.chunks((payload.len() / 3) | 1) {
        let mut buf = ring.pool_mut().alloc(piece.len()).unwrap();
        ring.pool_mut().append(&mut buf, piece);
        bufs.push(buf);
    }
    let spans: Vec<_> = bufs.iter().map(|buf| buf.span()).collect();
    let offload = Some(Offload::new(
        transport,
        from.is_ipv6(),
        start as u16,
        head.len() as u16,
        segment_size,
    ));
    ring.transmit(&TxFrame::new(&head, &spans, offload))
        .unwrap();
    bufs.into_iter()
        .for_each(|buf| ring.pool_mut().release(buf));
}

#[derive(Debug)]
pub struct Frame {
    pub bytes: Vec<u8>,
    pub checksum_ok: bool,
    pub segment_size: u16,
}

impl Frame {
    /// The TCP or UDP payload, once the checksums are found good.
    pub fn payload(&self) -> &[u8] {
        let packet = SlicedPacket::from_ethernet(&self.bytes).unwrap();
        let (field, right, payload) = match (packet.net.unwrap(), packet.transport.unwrap()) {
            (NetSlice::Ipv4(ip), transport) => {
                let ip = ip.header().to_header();
                assert_eq!(ip.header_checksum, ip.calc_header_checksum());
                match transport {
                    TransportSlice::Tcp(tcp) => (
                        tcp.checksum(),
                        tcp.calc_checksum_ipv4(ip.source, ip.destination),
                        tcp.payload(),
                    ),
                    TransportSlice::Udp(udp) => (
                        udp.checksum(),
                        udp.to_header().calc_checksum_ipv4(&ip, udp.payload()),
                        udp.payload(),
                    ),
                    other => panic!("{other:?}"),
                }
            }
            (NetSlice::Ipv6(ip), TransportSlice::Tcp(tcp)) => {
                let sum = tcp.calc_checksum_ipv6(ip.header().source(), ip.header().destination());
                (tcp.checksum(), sum, tcp.payload())
            }
            (NetSlice::Ipv6(ip), TransportSlice::Udp(udp)) => {
                let sum = udp
                    .to_header()
                    .calc_checksum_ipv6(&ip.header().to_header(), udp.payload());
                (udp.checksum(), sum, udp.payload())
            }
            other => panic!("{other:?}"),
        };
        assert!(self.checksum_ok || field == right.unwrap(), "bad checksum");
        payload
    }

    pub fn tcp(&self) -> etherparse::TcpHeader {
        match SlicedPacket::from_ethernet(&self.bytes).unwrap().transport {
            Some(TransportSlice::Tcp(tcp)) => tcp.to_header(),
            other => panic!("{other:?}"),
        }
    }
}

/// The frames of one call to `receive`.
pub fn poll(ring: &mut impl Ring) -> Vec<Frame> {
    let mut batch = Vec::with_capacity(ring.capabilities().max_rx_pieces.max(24));
    let capacity = batch.capacity();
    ring.receive(&mut batch);
    assert_eq!(batch.capacity(), capacity);
    let (mut frames, mut more) = (Vec::<Frame>::new(), false);
    for piece in batch {
        if !more {
            let (checksum_ok, segment_size) = (piece.checksum_ok, piece.segment_size);
            frames.push(Frame {
                bytes: Vec::new(),
                checksum_ok,
                segment_size,
            });
        }
        frames
            .last_mut()
            .unwrap()
            .bytes
            .extend(ring.pool().bytes(piece.buf.span()));
        more = piece.more;
        ring.pool_mut().release(piece.buf);
    }
    assert!(!more, "a batch ended inside a frame");
    frames
}

#[track_caller]
pub fn until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < TIME_LIMIT, "waited in vain");
        std::thread::yield_now();
    }
}

/// A device may report a frame as sent after it has arrived.
#[track_caller]
pub fn until_all_is_sent(ring: &mut impl Ring) {
    until(|| poll(ring).is_empty() && ring.pool().in_use() == 0);
}

/// Waits for `count` frames, and finds no more.
#[track_caller]
pub fn expect(ring: &mut impl Ring, count: usize) -> Vec<Frame> {
    let mut frames = Vec::new();
    until(|| {
        frames.extend(poll(ring));
        frames.len() >= count
    });
    assert_eq!(frames.len(), count);
    frames
}

#[track_caller]
pub fn expect_payloads(ring: &mut impl Ring, payloads: &[&[u8]]) {
    let frames = expect(ring, payloads.len());
    let mut found: Vec<_> = frames.iter().map(Frame::payload).collect();
    let mut payloads = payloads.to_vec();
    // Different flows may arrive on different queues.
    found.sort();
    payloads.sort();
    assert_eq!(found, payloads);
}

pub fn kernel_socket(address: SocketAddr) -> UdpSocket {
    let socket = UdpSocket::bind(address).unwrap();
    socket.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    socket
}

#[track_caller]
pub fn read(socket: &UdpSocket) -> Vec<u8> {
    let mut bytes = vec![0; 1 << 16];
    let len = socket.recv(&mut bytes).unwrap();
    bytes.truncate(len);
    bytes
}

/// Runs `action` without these capabilities, given by number, in this thread.
pub fn without<T>(capabilities: &[u32], action: impl FnOnce() -> T) -> T {
    let header = [0x2008_0522u32, 0];
    // Effective, permitted and inheritable, for the low and the high 32.
    let mut before = [[0u32; 3]; 2];
    // SAFETY: version 3 of the call takes two sets.
    let result = unsafe { libc::syscall(libc::SYS_capget, &header, &mut before) };
    assert_eq!(result, 0);
    let set = |sets: &[[u32; 3]; 2]| {
        // SAFETY: as above.
        assert_eq!(unsafe { libc::syscall(libc::SYS_capset, &header, sets) }, 0);
    };
    let mut fewer = before;
    for capability in capabilities {
        fewer[*capability as usize / 32][0] &= !(1 << (capability % 32));
    }
    set(&fewer);
    let result = action();
    set(&before);
    result
}

pub const NET_ADMIN: u32 = 12;
pub const NET_RAW: u32 = 13;
pub const SYS_ADMIN: u32 = 21;
pub const BPF: u32 = 39;
