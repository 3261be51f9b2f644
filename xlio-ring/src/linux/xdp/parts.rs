//! An `xdp` ring's passage to another process, with its packet memory in a file.

use std::io;
use std::sync::Arc;

use super::receiver::Receiver;
use super::setup::{Bound, Sockets};
use super::transmitter::Transmitter;
use super::umem::Layout;
use super::{XdpMode, XdpRing};
use crate::linux::error::{Context, OpenError};
use crate::linux::interface::Interface;
use crate::linux::mapping;
use crate::linux::sys::{Fd, syscall};
use crate::{RingOptions, RingParts, Steering};

/// Starts a description. The digit changes with the layout of the description or of the ring.
pub const FORMAT: &[u8] = b"xdp2";

impl XdpRing {
    pub fn open_split(
        interface: &Interface,
        options: &RingOptions,
    ) -> Result<(RingParts, Steering), OpenError> {
        let mut file = None;
        let (bound, steering) = Bound::open(interface, options, false, &mut |len| {
            mapping::shared(file.insert(memory_file(len)?), 0, len)
        })?;
        let Sockets {
            receivers, sender, ..
        } = bound.sockets;
        let words = [
            interface.index,
            bound.interface.queues.unwrap_or(0),
            (bound.mode == XdpMode::Generic).into(),
            receivers.len() as u32,
        ];
        let descriptors = (receivers.into_iter().map(Receiver::into_socket))
            .chain(file)
            .chain([bound.lock])
            .chain(bound.datagrams)
            .chain(sender);
        let parts = RingParts {
            descriptors: descriptors.map(Fd::into_owned).collect(),
            description: [FORMAT, words.map(u32::to_le_bytes).as_flattened()].concat(),
        };
        if parts.descriptors.len() > RingParts::MAX_DESCRIPTORS {
            return Err(OpenError::Unsupported("passing on xdp with so many queues"));
        }
        Ok((parts, steering))
    }

    pub fn from_parts(parts: RingParts, options: &RingOptions) -> Result<Self, OpenError> {
        let words = parts
            .description
            .strip_prefix(FORMAT)
            .map(<[u8]>::as_chunks);
        let Some((&[index, queues, generic, sockets], [])) = words else {
            return Err(OpenError::InvalidParts);
        };
        let [index, queues, generic, sockets] =
            [index, queues, generic, sockets].map(u32::from_le_bytes);
        let sockets = sockets as usize;
        let interface = Interface::find(index)?;
        // The sizes follow from the number of queues.
        if sockets == 0
            || parts.descriptors.len() != sockets + 3 + usize::from(generic != 0)
            || interface.queues.unwrap_or(0) != queues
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
            datagrams: (generic != 0).then(|| others.next()).flatten(),
            sockets: Sockets {
                receivers: (receivers.collect::<io::Result<_>>()).to("map AF_XDP queues")?,
                tx: tx.to("map AF_XDP queues")?,
                umem,
                layout,
                sender: others.next(),
                multi_buffer: true,
            },
            lock,
            mode: match generic {
                0 => XdpMode::Native,
                _ => XdpMode::Generic,
            },
            interface,
        };
        bound.start(None, options)
    }
}

fn memory_file(len: usize) -> io::Result<Fd> {
    // SAFETY: the name is a C string, and the result is a new descriptor.
    unsafe {
        let name = c"xlio-xdp".as_ptr();
        let file = Fd::new(syscall!(SYS_memfd_create, name, libc::MFD_CLOEXEC)?);
        syscall!(SYS_ftruncate, file.raw(), len)?;
        Ok(file)
    }
}
