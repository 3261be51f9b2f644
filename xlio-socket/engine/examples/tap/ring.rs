//! A [`Ring`] on a TAP device (Linux's Documentation/networking/tuntap.rst).

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;

use etherparse::{ArpOperation, ArpPacket, NetHeaders, PacketBuilder, PacketHeaders};
use xlio_ring::{Capabilities, Flow, OwnedPool, Pool, Ring, RxPiece, TxError, TxFrame};

/// Our end of the link whose other end is the kernel's interface.
pub struct TapRing {
    device: File,
    address: [u8; 6],
    ip: Ipv4Addr,
    pool: OwnedPool,
    frame: Vec<u8>,
}

impl TapRing {
    /// Attaches to a TAP interface, as a host with these addresses.
    pub fn open(name: &str, address: [u8; 6], ip: Ipv4Addr) -> io::Result<Self> {
        let mut options = File::options();
        options
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK);
        let device = options.open("/dev/net/tun")?;
        // SAFETY: zeros are a valid request.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        let room = request.ifr_name.iter_mut().take(libc::IFNAMSIZ - 1);
        room.zip(name.bytes())
            .for_each(|(to, from)| *to = from as _);
        request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as _;
        // SAFETY: this call takes an `ifreq`.
        if unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &raw mut request) } < 0 {
            return Err(io::Error::last_os_error());
        }
        let (pool, frame) = (OwnedPool::new(16 << 20), Vec::new());
        Ok(Self {
            device,
            address,
            ip,
            pool,
            frame,
        })
    }

    /// The stack leaves ARP (RFC 826) to the kernel, and this end has none.
    fn answer_arp(&self, frame: &[u8]) -> Option<()> {
        let NetHeaders::Arp(asked) = PacketHeaders::from_ethernet_slice(frame).ok()?.net? else {
            return None;
        };
        if asked.operation != ArpOperation::REQUEST
            || asked.target_protocol_addr() != self.ip.octets()
        {
            return None;
        }
        let (asker, asker_ip) = (asked.sender_hw_addr(), asked.sender_protocol_addr());
        let (link, protocol) = (asked.hw_addr_type, asked.proto_addr_type);
        let answer = ArpPacket::new(
            link,
            protocol,
            ArpOperation::REPLY,
            &self.address,
            &self.ip.octets(),
            asker,
            asker_ip,
        );
        let (builder, mut reply) = (
            PacketBuilder::ethernet2(self.address, asker.try_into().ok()?),
            Vec::new(),
        );
        builder.arp(answer.ok()?).write(&mut reply).ok()?;
        (&self.device).write_all(&reply).ok()
    }
}

impl Ring for TapRing {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.exclusive = true;
        capabilities
    }

    fn pool(&self) -> &Pool {
        &self.pool
    }

    fn pool_mut(&mut self) -> &mut Pool {
        &mut self.pool
    }

    fn receive(&mut self, batch: &mut Vec<RxPiece>) {
        let mut frame = [0; 2048];
        while batch.len() < batch.capacity()
            && let Ok(len) = self.device.read(&mut frame)
        {
            // Like a device without buffers, it drops a frame for which the pool has no room.
            if self.answer_arp(&frame[..len]).is_none()
                && let Some(mut buf) = self.pool.alloc(len)
            {
                self.pool.append(&mut buf, &frame[..len]);
                batch.push(RxPiece::new(buf));
            }
        }
    }

    fn transmit(&mut self, frame: &TxFrame<'_>) -> Result<(), TxError> {
        self.frame.resize(frame.check(&self.capabilities())?, 0);
        frame.finish_to(&self.pool, &mut self.frame);
        self.device
            .write_all(&self.frame)
            .map_err(|_| TxError::Full)
    }

    /// Each frame has left already.
    fn flush(&mut self) {}

    /// Every frame on the link is ours.
    fn steer(&mut self, _flow: &Flow) -> io::Result<()> {
        Ok(())
    }

    fn unsteer(&mut self, _flow: &Flow) -> io::Result<()> {
        Ok(())
    }

    fn arm(&mut self) -> Option<RawFd> {
        Some(self.device.as_raw_fd())
    }

    fn failure(&mut self) -> Option<io::Error> {
        None
    }
}
