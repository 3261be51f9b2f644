//! An `xdp` ring's passage to another process, with its packet memory in a file.

use std::io;
use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::receiver::Receiver;
use super::setup::{Bound, Sockets};
use super::transmitter::Transmitter;
use super::umem::Layout;
use super::{XdpMode, XdpRing};
use crate::linux::error::{Context, OpenError};
use crate::linux::interface::Interface;
use crate::linux::sys::Fd;
use crate::pool::mapping;
use crate::{RingOptions, RingParts, Steering};

/// Starts a description. The digit changes with the layout of the description or of the ring.
pub const FORMAT: &[u8] = b"xdp3";

/// The rest of a description.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Description {
    ifindex: u32,
    /// The interface's receive queues, or 0 if its driver does not tell.
    queues: u32,
    is_generic: u32,
    sockets: u32,
}

impl XdpRing {
    pub fn open_split(
        interface: &Interface,
        options: &RingOptions,
    ) -> Result<(RingParts, Steering), OpenError> {
        let mut file = None;
        let (bound, steering) = Bound::open(interface, options, false, &mut |len| {
            mapping::shared(
                file.insert(Fd::from(xlio_shm::sealed_file(c"xlio-xdp", len)?)),
                0,
                len,
            )
        })?;
        let Sockets {
            receivers, sender, ..
        } = bound.sockets;
        let description = Description {
            ifindex: interface.index,
            queues: bound.interface.queues.unwrap_or(0),
            is_generic: (bound.mode == XdpMode::Generic).into(),
            sockets: receivers.len() as u32,
        };
        let descriptors = (receivers.into_iter().map(Receiver::into_socket))
            .chain(file)
            .chain([bound.lock])
            .chain(bound.datagrams)
            .chain(bound.redirects)
            .chain(sender);
        let parts = RingParts {
            descriptors: descriptors.map(Fd::into_owned).collect(),
            description: [FORMAT, description.as_bytes()].concat(),
        };
        if parts.descriptors.len() > RingParts::MAX_DESCRIPTORS {
            return Err(OpenError::Unsupported("passing on xdp with so many queues"));
        }
        Ok((parts, steering))
    }

    pub fn from_parts(parts: RingParts, options: &RingOptions) -> Result<Self, OpenError> {
        let description = (parts.description.strip_prefix(FORMAT))
            .and_then(|bytes| Description::read_from_bytes(bytes).ok())
            .ok_or(OpenError::InvalidParts)?;
        let (sockets, is_generic) = (description.sockets as usize, description.is_generic != 0);
        let interface = Interface::find(description.ifindex)?;
        // The sizes follow from the number of queues.
        if sockets == 0
            || parts.descriptors.len() != sockets + 4
            || interface.queues.unwrap_or(0) != description.queues
        {
            return Err(OpenError::InvalidParts);
        }
        let mut descriptors = Fd::take_all(parts.descriptors, options.min_fd)?;
        let mut others = descriptors.split_off(sockets).into_iter();
        let (file, lock) = (others.next().zip(others.next())).ok_or(OpenError::InvalidParts)?;
        let layout = Layout::copying(&interface);
        let umem = Arc::new(mapping::shared(&file, 0, layout.len()).to("map packet memory")?);
        let tx = Transmitter::map(&descriptors[0], umem.clone(), layout.rx_chunks);
        let receivers = descriptors.into_iter().map(|fd| Receiver::map(fd, &layout));
        let bound = Bound {
            datagrams: is_generic.then(|| others.next()).flatten(),
            redirects: (!is_generic).then(|| others.next()).flatten(),
            sockets: Sockets {
                receivers: (receivers.collect::<io::Result<_>>()).to("map AF_XDP queues")?,
                tx: tx.to("map AF_XDP queues")?,
                umem,
                layout,
                sender: others.next(),
                multi_buffer: true,
            },
            lock,
            mode: match is_generic {
                false => XdpMode::Native,
                true => XdpMode::Generic,
            },
            interface,
        };
        bound.start(None, options)
    }
}
