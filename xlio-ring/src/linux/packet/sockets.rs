//! The privileged half of opening a `packet` ring, and its passage to another process.

use std::os::fd::RawFd;

use rustix::net::{AddressFamily, sockopt};

use super::loopback::Loopback;
use super::receiver::Receiver;
use super::sender::{self, Sender};
use crate::linux::error::OpenError;
use crate::linux::interface::Interface;
use crate::linux::sys::Fd;
use crate::{RingOptions, RingParts, Steering};

/// Starts a description. The digit changes with the layout of the description or of the ring.
const FORMAT: &[u8] = b"packet2";

pub struct Sockets {
    pub(super) rx: Fd,
    /// One AF_PACKET socket, or raw IP sockets on the loopback device.
    pub(super) tx: Vec<Fd>,
    pub(super) slots: usize,
    pub(super) ifindex: u32,
    pub(super) loopback: bool,
    pub(super) exclusive: bool,
}

impl Sockets {
    pub fn open(
        interface: &Interface,
        options: &RingOptions,
    ) -> Result<(Self, Steering), OpenError> {
        let (ifindex, loopback) = (interface.index, interface.loopback);
        let (slots, min_fd) = (Receiver::slots_for(options.rx_buffers), options.min_fd);
        let rx = Receiver::open(options, slots)?;
        let tx = match loopback {
            true => Loopback::open(ifindex)?,
            false => vec![Sender::open(ifindex)?],
        };
        let tx = tx.into_iter().map(|fd| fd.raised(min_fd)).collect();
        let steering = Steering::for_packet(&rx, ifindex, min_fd)?;
        Receiver::allocate(&rx, slots)?;
        // Only a socket for all protocols sees frames before the ingress hook drops them.
        sender::bind(&rx, ifindex, libc::ETH_P_ALL as u16)?;
        let exclusive = steering.is_exclusive();
        Ok((
            Self {
                rx,
                tx,
                slots,
                ifindex,
                loopback,
                exclusive,
            },
            steering,
        ))
    }

    pub fn into_parts(self) -> RingParts {
        let flags = [self.loopback, self.exclusive].map(u8::from);
        let slots = [self.slots.ilog2() as u8];
        RingParts {
            descriptors: [self.rx]
                .into_iter()
                .chain(self.tx)
                .map(Fd::into_owned)
                .collect(),
            description: [FORMAT, &flags, &slots, &self.ifindex.to_le_bytes()].concat(),
        }
    }

    pub fn from_parts(parts: RingParts, min_fd: RawFd) -> Result<Self, OpenError> {
        let mut tx = Fd::take_all(parts.descriptors, min_fd)?;
        let Some(
            &[
                loopback @ 0..=1,
                exclusive @ 0..=1,
                slots @ 0..32,
                a,
                b,
                c,
                d,
            ],
        ) = parts.description.strip_prefix(FORMAT)
        else {
            return Err(OpenError::InvalidParts);
        };
        let families = Vec::from_iter(tx.iter().map(sockopt::socket_domain));
        let expected = match loopback {
            0 => &[AddressFamily::PACKET; 2][..],
            // The kernel may have no IPv6.
            _ => &[
                AddressFamily::PACKET,
                AddressFamily::INET,
                AddressFamily::INET6,
            ][..families.len().clamp(2, 3)],
        };
        if !families.into_iter().eq(expected.iter().copied().map(Ok)) {
            return Err(OpenError::InvalidParts);
        }
        Ok(Self {
            rx: tx.remove(0),
            tx,
            slots: Receiver::slots_for(1 << slots),
            ifindex: u32::from_le_bytes([a, b, c, d]),
            loopback: loopback == 1,
            exclusive: exclusive == 1,
        })
    }
}
